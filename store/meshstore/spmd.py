"""The place of a process in a job that torchrun, or a launcher like it, started."""

import os
from dataclasses import dataclass
from importlib import import_module
from typing import Any

from meshstore_core.errors import InvalidValueError

__all__ = ["SPMDEnv", "initialize"]


async def initialize(*args: Any, **options: Any) -> None:
    """TorchStore's other name for `ts.initialize_spmd`, which see."""
    await import_module("meshstore").initialize_spmd(*args, **options)


@dataclass(frozen=True)
class SPMDEnv:
    rank: int
    local_rank: int
    world_size: int
    local_world_size: int
    master_addr: str
    master_port: int

    def __post_init__(self) -> None:
        first = self.rank - self.local_rank
        is_on_node = 0 <= self.local_rank < self.local_world_size
        if not is_on_node or first < 0 or first + self.local_world_size > self.world_size:
            raise InvalidValueError(
                f"{self} is no rank of a job whose nodes number theirs in a row"
            )

    @classmethod
    def from_env(
        cls, *, master_addr: str | None = None, master_port: int | None = None
    ) -> "SPMDEnv":
        """From the launcher's variables. The arguments replace `MASTER_ADDR` and `MASTER_PORT`."""
        address = _text("MASTER_ADDR") if master_addr is None else master_addr
        port = _number("MASTER_PORT") if master_port is None else master_port
        if not isinstance(address, str) or not address:
            raise InvalidValueError(f"master_addr must be a host name or address, got {address!r}")
        if type(port) is not int or not 0 <= port <= 65_535:
            raise InvalidValueError(f"master_port must be a number up to 65535, got {port!r}")
        return cls(
            _number("RANK"),
            _number("LOCAL_RANK"),
            _number("WORLD_SIZE"),
            _number("LOCAL_WORLD_SIZE" if "LOCAL_WORLD_SIZE" in os.environ else "WORLD_SIZE"),
            address,
            port,
        )

    @property
    def num_hosts(self) -> int:
        return self.world_size // self.local_world_size

    @property
    def group_rank(self) -> int:
        return self.rank // self.local_world_size


def _text(name: str) -> str:
    if not os.environ.get(name, "").strip():
        raise InvalidValueError(f"{name} is not set; start the job with torchrun, or pass env=")
    return os.environ[name].strip()


def _number(name: str) -> int:
    if not _text(name).isdecimal():
        raise InvalidValueError(f"{name} must be a number, got {_text(name)!r}")
    return int(_text(name))
