"""The whole API as blocking calls, for programs that have no event loop.

    import meshstore.sync as ts

Each function is the one in `meshstore`, run to its end on the calling thread: leave out `await`,
and write `with` for `async with`. So it follows that thread's CUDA stream, Ctrl-C cancels it, and
it works in a notebook, whose loop is running. Both APIs can be used in one process.

`Checkpointer`, `Follower` and `weights` are only here. From async code, call them in a thread.
"""

import meshstore as _async
from meshstore import (
    DEFAULT_TORCHSTORE_NAME,
    CheckpointError,
    CheckpointNotFoundError,
    ClientType,
    Concat,
    ConflictError,
    ControllerStorageVolumes,
    DataLostError,
    DeadlineError,
    DiskError,
    EntryStat,
    HostStrategy,
    InvalidTypeError,
    InvalidValueError,
    LocalRankStrategy,
    MismatchError,
    MismatchWarning,
    NotFoundError,
    Pad,
    PendingStat,
    Plan,
    RankRole,
    ShardStat,
    Slice,
    Stack,
    Stat,
    StoreError,
    StoreFullError,
    TensorSlice,
    TorchStoreStrategy,
    Transfer,
    TransportType,
    UnavailableError,
    Usage,
    VolumeUsage,
    init_logging,
    plan,
    reset_client,
)
from meshstore import __version__ as __version__
from meshstore import spmd as spmd

from ._blocking import blocking, blocking_context, connected
from ._checkpointer.checkpointer import Checkpointer
from ._checkpointer.state import PerRank
from ._follower import Follower
from ._weights import weights

address = blocking(_async.address)
client = connected(_async.client)
connect = blocking(_async.connect)
delete = blocking(_async.delete)
delete_batch = blocking(_async.delete_batch)
exists = blocking(_async.exists)
get = blocking(_async.get)
get_batch = blocking(_async.get_batch)
get_state_dict = blocking(_async.get_state_dict)
initialize = blocking(_async.initialize)
initialize_spmd = blocking(_async.initialize_spmd)
keys = blocking(_async.keys)
load = blocking(_async.load)
pin = blocking_context(_async.pin)
put = blocking(_async.put)
put_batch = blocking(_async.put_batch)
put_state_dict = blocking(_async.put_state_dict)
save = blocking(_async.save)
shutdown = blocking(_async.shutdown)
spawn_actors = blocking(_async.spawn_actors)
stat = blocking(_async.stat)
usage = blocking(_async.usage)
view = blocking_context(_async.view)
wait = blocking(_async.wait)

__all__ = [
    "DEFAULT_TORCHSTORE_NAME",
    "CheckpointError",
    "CheckpointNotFoundError",
    "Checkpointer",
    "ClientType",
    "Concat",
    "ConflictError",
    "ControllerStorageVolumes",
    "DataLostError",
    "DeadlineError",
    "DiskError",
    "EntryStat",
    "Follower",
    "HostStrategy",
    "InvalidTypeError",
    "InvalidValueError",
    "LocalRankStrategy",
    "MismatchError",
    "MismatchWarning",
    "NotFoundError",
    "Pad",
    "PendingStat",
    "PerRank",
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
    "weights",
]
