"""What a run measures: which module, at which size, how often."""

import inspect
import os
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from dataclasses import dataclass
from functools import partial
from importlib import import_module
from typing import Any

MIB = 1 << 20


def size_text(nbytes: int) -> str:
    shift, unit = (
        (30, "GiB") if nbytes >= 1 << 30 else (20, "MiB") if nbytes >= MIB else (10, "KiB")
    )
    return f"{nbytes / (1 << shift):g} {unit}"


@dataclass(frozen=True)
class Store:
    """A module's functions, bound to one store's name. It can be sent to actors."""

    module: str
    name: str

    def __getattr__(self, function: str) -> Callable[..., Awaitable[Any]]:
        if function.startswith("_"):  # pickle looks for its hooks before the fields are set
            raise AttributeError(function)
        return partial(getattr(import_module(self.module), function), store_name=self.name)


@dataclass(frozen=True)
class Setup:
    module: str = "meshstore"
    nbytes: int = 512 * MIB  # of the large tensor; the targets were set for this size
    rounds: int = 9

    @property
    def size(self) -> str:
        return size_text(self.nbytes)

    @property
    def slow_rounds(self) -> int:
        """For rows that start a store for each sample."""
        return -(-self.rounds // 3)

    def lacks(self, function: str, keyword: str | None = None) -> str | None:
        """The reason to skip a row that needs this function and keyword, if there is one."""
        found = getattr(import_module(self.module), function, None)
        if found is None:
            return f"{self.module} has no {function}"
        if keyword and keyword not in inspect.signature(found).parameters:
            return f"{self.module}.{function} takes no {keyword}="
        return None

    @asynccontextmanager
    async def store(
        self, volumes: int = 1, transport: object = None, **options: Any
    ) -> AsyncIterator[Store]:
        """A fresh store, so that no row inherits another's warm memory."""
        store = Store(self.module, f"bench_{os.urandom(4).hex()}")
        strategy = import_module(self.module).LocalRankStrategy(*([transport] if transport else []))
        _ = store.put  # meshstore imports it on first use, which no row should time
        await store.initialize(num_storage_volumes=volumes, strategy=strategy, **options)
        try:
            yield store
        finally:
            await store.shutdown()
