"""meshstore: a distributed tensor store for PyTorch.

Processes `put` tensors, DTensors, state dicts and Python objects under string keys, and other
processes `get` them in whatever sharding they need. Each rank moves only its own shards, and
neither call uses a collective. Every put makes a new, numbered version of its key, and readers see
a version only once it is complete.

A store consists of **volumes**, which are processes that hold the bytes in memory, and one
**controller**, which knows where everything is. Start one with `initialize` (in a script or a
Monarch job), `initialize_spmd` (under torchrun or srun) or the command `meshstore serve`. Join one
that another job runs with `connect`. Every function that reaches a store takes `store_name`, which
matters only if you use several. Its default is `DEFAULT_TORCHSTORE_NAME`.

**You do not need asyncio.** With `import meshstore as ts`, the functions that reach a store are
coroutines or async context managers, and their examples are written that way. With
`import meshstore.sync as ts`, the same functions block: leave out `await`, and write `with` for
`async with`. That module also has `Checkpointer` and `Follower`, which are the easiest way to
checkpoint a training run and to keep a generator's weights up to date.

Any call that reaches a store may raise these errors, in addition to those that it lists:

- `UnavailableError`: the store is not running, or cannot be reached.
- `DeadlineError`: the call made no progress for the store's `timeout`.
- `InvalidTypeError` or `InvalidValueError`: an argument is wrong.

Example:
    A whole program. The other examples assume that `torch` and `ts` are imported, and that an
    empty store is running.

    >>> import torch
    >>> import meshstore.sync as ts
    >>> ts.initialize()
    >>> ts.put("weight", torch.ones(2))
    1
    >>> ts.get("weight")
    tensor([1., 1.])
    >>> ts.shutdown()
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from meshstore import spmd as spmd
from meshstore._api.clients import ClientType, RankRole, client, reset_client
from meshstore._api.following import pin, wait
from meshstore._api.keys import (
    EntryStat,
    ShardStat,
    Stat,
    Usage,
    delete,
    delete_batch,
    exists,
    keys,
    stat,
    usage,
)
from meshstore._api.lifecycle import address, connect, initialize, shutdown
from meshstore._arguments import DEFAULT_STORE as DEFAULT_TORCHSTORE_NAME
from meshstore.logging import init_logging
from meshstore.strategy import (
    ControllerStorageVolumes,
    HostStrategy,
    LocalRankStrategy,
    TorchStoreStrategy,
)
from meshstore.transport import TransportType
from meshstore.transport.types import TensorSlice
from meshstore.utils import spawn_actors
from meshstore_core.errors import (
    CheckpointError,
    CheckpointNotFoundError,
    ConflictError,
    DataLostError,
    DeadlineError,
    DiskError,
    InvalidTypeError,
    InvalidValueError,
    MismatchError,
    MismatchWarning,
    NotFoundError,
    StoreError,
    StoreFullError,
    UnavailableError,
)
from meshstore_core.messages.records import HolderStat, PendingStat, VolumeUsage
from meshstore_core.planner.mapping import Concat, Pad, Slice, Stack
from meshstore_core.planner.reshard import Plan, Transfer

if TYPE_CHECKING:
    from meshstore._api.checkpoints import load, load_pretrained, save
    from meshstore._api.state_dicts import get_state_dict, put_state_dict, view
    from meshstore._api.store_actor import StoreActor as StoreActor
    from meshstore._api.tensors import get, get_batch, put, put_batch
    from meshstore._api.torchrun import initialize_spmd
    from meshstore._plan import plan

__version__ = "0.1.0"
"""The release of meshstore."""

# These are imported on first use. They need torch, which takes seconds to import, and most commands
# of the command line never use it.
_ON_FIRST_USE = {
    "._api.checkpoints": ("load", "load_pretrained", "save"),
    "._api.state_dicts": ("get_state_dict", "put_state_dict", "view"),
    "._api.store_actor": ("StoreActor",),
    "._api.tensors": ("get", "get_batch", "put", "put_batch"),
    "._api.torchrun": ("initialize_spmd",),
    "._plan": ("plan",),
}

# `StoreActor` is left out, so that `from meshstore import *` does not import Monarch.
__all__ = [
    "DEFAULT_TORCHSTORE_NAME",
    "CheckpointError",
    "CheckpointNotFoundError",
    "ClientType",
    "Concat",
    "ConflictError",
    "ControllerStorageVolumes",
    "DataLostError",
    "DeadlineError",
    "DiskError",
    "EntryStat",
    "HolderStat",
    "HostStrategy",
    "InvalidTypeError",
    "InvalidValueError",
    "LocalRankStrategy",
    "MismatchError",
    "MismatchWarning",
    "NotFoundError",
    "Pad",
    "PendingStat",
    "Plan",
    "RankRole",
    "ShardStat",
    "Slice",
    "Stack",
    "Stat",
    "StoreError",
    "StoreFullError",
    "TensorSlice",
    "TorchStoreStrategy",
    "Transfer",
    "TransportType",
    "UnavailableError",
    "Usage",
    "VolumeUsage",
    "address",
    "client",
    "connect",
    "delete",
    "delete_batch",
    "exists",
    "get",
    "get_batch",
    "get_state_dict",
    "init_logging",
    "initialize",
    "initialize_spmd",
    "keys",
    "load",
    "load_pretrained",
    "pin",
    "plan",
    "put",
    "put_batch",
    "put_state_dict",
    "reset_client",
    "save",
    "shutdown",
    "spawn_actors",
    "stat",
    "usage",
    "view",
    "wait",
]

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        for module, names in _ON_FIRST_USE.items():
            if name in names:
                globals()[name] = getattr(import_module(module, __name__), name)
                return globals()[name]
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

    def __dir__() -> list[str]:
        return __all__
