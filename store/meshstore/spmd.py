"""The place of a process in a job that torchrun, or a launcher like it, started."""

import os
from dataclasses import dataclass

from meshstore_core.errors import InvalidValueError

__all__ = ["SPMDEnv"]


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
    def from_env(cls) -> "SPMDEnv":
        return cls(
            _number("RANK"),
            _number("LOCAL_RANK"),
            _number("WORLD_SIZE"),
            _number("LOCAL_WORLD_SIZE" if "LOCAL_WORLD_SIZE" in os.environ else "WORLD_SIZE"),
            _text("MASTER_ADDR"),
            _number("MASTER_PORT"),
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
