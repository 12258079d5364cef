"""A thin wrapper around NIXL: an agent that registers memory, and reads that of other agents.

NIXL identifies a registration by its "device" number and its address. For host memory the number
has no meaning, so we give each registration its own. Registrations may then overlap, and a peer's
stale key for an earlier one is never mistaken for a later one at the same address.
"""

import logging.config
import os
import sys
from importlib import import_module
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

from .errors import UnavailableError
from .messages.records import Endpoint

if TYPE_CHECKING:
    from .copying.arrays import Ints

# NIXL has a package for each platform. Its `nixl` package picks one, but may import torch to do so.
BUILDS = ("nixl_cu12", "nixl_cu13", "nixl_rocm")
NOT_INSTALLED = "NIXL is not installed; install meshstore's `nixl` extra, or run: pip install nixl"

# How long the progress thread sleeps between events. At NIXL's default of 0 it takes a whole core.
_IDLE_MICROSECONDS = 100_000

_started_in: int | None = None


def installed_build() -> str | None:
    """Return the NIXL build that is loaded, or else prefer the one for torch's CUDA version."""
    cuda = getattr(getattr(sys.modules.get("torch"), "version", None), "cuda", None) or ""
    installed = [name for name in BUILDS if find_spec(name)]
    matching = f"nixl_cu{cuda.partition('.')[0]}"
    return min(
        installed, key=lambda name: (name not in sys.modules, name != matching), default=None
    )


def can_start() -> bool:
    """False in a fork of a process that used NIXL, since UCX's threads do not survive a fork."""
    return _started_in in (None, os.getpid())


def is_loopback(endpoint: Endpoint) -> bool:
    """Whether a volume serves its own host only. UCX then listens on no other interface either."""
    address = endpoint.tcp[0] if endpoint.tcp else "localhost"
    return address in ("localhost", "::1") or address.startswith("127.")


class Agent:
    """A NIXL agent. Use it from one thread at a time.

    Its methods take memory as a table, with a row of address, size and registration number for each
    range.
    """

    def __init__(self, *, serves: bool, is_local: bool) -> None:
        """An agent that `serves` has a thread. Any other moves bytes only while it is polled."""
        global _started_in
        self._nixl = nixl = _bindings()
        _started_in = os.getpid()
        config = nixl.nixlAgentConfig()
        config.useProgThread, config.pthrDelay = serves, _IDLE_MICROSECONDS
        config.useListenThread = False  # metadata travels on our own, authenticated connections
        config.syncMode = nixl.NIXL_THREAD_SYNC_STRICT
        # UCX's cache would keep pages registered after we have let go of them.
        options = ["RCACHE_ENABLE=n", "TCP_CONN_NB=y", *["NET_DEVICES=lo"] * is_local]
        self._agent = nixl.nixlAgent(f"meshstore-{os.urandom(8).hex()}", config)
        self._agent.createBackend("UCX", {"engine_config": ",".join(options)})

    def register(self, table: "Ints") -> None:
        self._agent.registerMem(self._registrations(table), [])

    def deregister(self, table: "Ints") -> None:
        self._agent.deregisterMem(self._registrations(table), [])

    def describe(self, table: "Ints") -> bytes:
        """Return what a peer needs to reach this agent and read these registrations."""
        return bytes(self._agent.getLocalPartialMD(self._registrations(table), True, []))

    def learn(self, description: bytes) -> bytes:
        """Load what a peer's `describe` returned, and return the peer's name."""
        return bytes(self._agent.loadRemoteMD(description))

    def prepare_read(self, peer: bytes, source: "Ints", target: "Ints") -> int:
        ours, theirs = (self._nixl.nixlXferDList(self._nixl.DRAM_SEG, t) for t in (target, source))
        return int(self._agent.createXferReq(self._nixl.NIXL_READ, ours, theirs, peer, b"", []))

    def start(self, transfer: int) -> None:
        self._agent.postXferReq(transfer, b"")

    def is_done(self, transfer: int) -> bool:
        """Whether a transfer has finished. Raise if it failed."""
        return bool(self._agent.getXferStatus(transfer) == self._nixl.NIXL_SUCCESS)

    def release(self, transfer: int) -> None:
        """Free a transfer's handle. This does not stop a running transfer: only `close` does."""
        self._agent.releaseXferReq(transfer)

    def close(self) -> None:
        """Destroy all its connections and registrations, so that no further byte can arrive."""
        self._agent = None  # NIXL's destructor runs here: nothing else refers to it

    def _registrations(self, table: "Ints") -> Any:
        return self._nixl.nixlRegDList(self._nixl.DRAM_SEG, table)


def probe() -> str:
    """Check that NIXL can register memory, and return its build. For `meshstore doctor`."""
    import numpy as np

    memory = np.zeros(4096, np.uint8)
    agent = Agent(serves=False, is_local=True)
    agent.register(np.array([[memory.ctypes.data, memory.nbytes, 1]]))
    agent.close()
    return str(installed_build())


def _bindings() -> Any:
    """Import NIXL's C++ API. Its Python API keeps a core busy, and logs to stdout."""
    if (build := installed_build()) is None:
        raise UnavailableError(NOT_INSTALLED)
    if loaded := sys.modules.get(f"{build}._bindings"):
        return loaded
    # Importing it calls `dictConfig`, which would close every log file of the user's program.
    configure, logging.config.dictConfig = logging.config.dictConfig, lambda config: None
    try:
        return import_module(f"{build}._bindings")
    finally:
        logging.config.dictConfig = configure
