"""The place of a process in a job that torchrun, or a similar launcher, started."""

import os
from dataclasses import dataclass
from importlib import import_module
from typing import Any

from meshstore_core.errors import InvalidValueError

__all__ = ["SPMDEnv", "initialize"]


async def initialize(*args: Any, **options: Any) -> None:
    """Start a store from every rank of a job. This is TorchStore's name for `initialize_spmd`.

    It is always a coroutine. The blocking form is `meshstore.sync.initialize_spmd`.

    Args:
        *args: The positional arguments of `initialize_spmd`.
        **options: Its keyword arguments.

    Example:
        >>> await ts.spmd.initialize(ts.HostStrategy())  # on every rank
        >>> await ts.shutdown()
    """
    await import_module("meshstore").initialize_spmd(*args, **options)


@dataclass(frozen=True)
class SPMDEnv:
    """One process's place in a job, for the `env` of `initialize_spmd`.

    You need it only if the launcher does not set torchrun's variables, or to override them. Each
    rank makes its own. The ranks of each node must be numbered consecutively.

    Attributes:
        rank: This process's rank in the job.
        local_rank: Its rank among the processes on its node.
        world_size: The number of ranks in the job.
        local_world_size: The number of ranks on its node.
        master_addr: The host at which the ranks meet, which is rank 0's.
        master_port: The port at which they meet.

    Raises:
        InvalidValueError: The ranks and sizes contradict each other.

    Example:
        >>> env = ts.spmd.SPMDEnv(
        ...     rank=9, local_rank=1, world_size=16, local_world_size=8,
        ...     master_addr="node-0", master_port=29500,
        ... )
        >>> env.num_hosts, env.group_rank
        (2, 1)
    """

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
                f"the ranks in {self} contradict each other: local_rank must be below "
                "local_world_size, and the ranks of each node must be consecutive numbers from 0 "
                "to world_size - 1"
            )

    @classmethod
    def from_env(
        cls, *, master_addr: str | None = None, master_port: int | None = None
    ) -> "SPMDEnv":
        """Read this process's place from the variables that torchrun sets.

        They are `RANK`, `LOCAL_RANK`, `WORLD_SIZE`, `LOCAL_WORLD_SIZE`, `MASTER_ADDR` and
        `MASTER_PORT`. Without `LOCAL_WORLD_SIZE`, all ranks are taken to be on one node.

        Args:
            master_addr: Use this in place of `MASTER_ADDR`.
            master_port: Use this in place of `MASTER_PORT`.

        Returns:
            This process's place.

        Raises:
            InvalidValueError: A variable is missing or malformed.

        Example:
            >>> ts.spmd.SPMDEnv.from_env(master_port=29501).master_port
            29501
        """
        address = _env_text("MASTER_ADDR") if master_addr is None else master_addr
        port = _env_number("MASTER_PORT") if master_port is None else master_port
        if not isinstance(address, str) or not address:
            raise InvalidValueError(f"master_addr must be a host name or address, got {address!r}")
        if type(port) is not int or not 0 <= port <= 65_535:
            raise InvalidValueError(f"master_port must be an int from 0 to 65535, got {port!r}")
        return cls(
            _env_number("RANK"),
            _env_number("LOCAL_RANK"),
            _env_number("WORLD_SIZE"),
            _env_number("LOCAL_WORLD_SIZE" if "LOCAL_WORLD_SIZE" in os.environ else "WORLD_SIZE"),
            address,
            port,
        )

    @property
    def num_hosts(self) -> int:
        """The number of nodes, assuming that each has as many ranks as this one."""
        return self.world_size // self.local_world_size

    @property
    def group_rank(self) -> int:
        """This node's index, assuming that each has as many ranks as this one."""
        return self.rank // self.local_world_size


def _env_text(name: str) -> str:
    if not os.environ.get(name, "").strip():
        raise InvalidValueError(
            f"the environment variable {name} is not set. Set it, start the job with torchrun, or "
            "pass env=ts.spmd.SPMDEnv(...). A single process can call ts.initialize() instead."
        )
    return os.environ[name].strip()


def _env_number(name: str) -> int:
    if not _env_text(name).isdecimal():
        raise InvalidValueError(
            f"the environment variable {name} must be a whole number, got {_env_text(name)!r}"
        )
    return int(_env_text(name))
