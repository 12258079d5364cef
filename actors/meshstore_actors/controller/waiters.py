"""Parked `ts.wait` calls."""

import asyncio
import contextlib

from meshstore_core.errors import NotFoundError
from meshstore_core.messages.to_controller import Wait
from meshstore_core.schema import label

from ..catalog.catalog import Catalog


class Waiters:
    def __init__(self, catalog: Catalog) -> None:
        self._catalog = catalog
        self._parked: dict[str, set[asyncio.Event]] = {}

    def wake(self, keys: list[str]) -> None:
        if self._parked:
            for key in keys:
                for event in self._parked.get(key, ()):
                    event.set()

    async def wait(self, request: Wait) -> tuple[int | None, int | None]:
        changed = asyncio.Event()
        parked = self._parked.setdefault(request.key, set())
        parked.add(changed)
        try:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(request.seconds):
                    while not self._is_over(request):
                        await changed.wait()
                        changed.clear()
        finally:
            parked.discard(changed)
            if not parked:
                del self._parked[request.key]
        return self._is_over(request) or (request.life, None)

    def _is_over(self, request: Wait) -> tuple[int, int] | None:
        key = self._catalog.keys.get(request.key)
        if request.life is not None and (key is None or key.life != request.life):
            raise NotFoundError(
                f"{label(request.key)} was deleted, so its versions start afresh and "
                f"after={request.after} means nothing now. Wait again with after=None."
            )
        if key and key.newest > (-1 if request.after is None else request.after):
            return key.life, key.newest
        if key and request.after is not None:
            request.life = key.life
        return None
