"""The whole API as blocking calls, for programs that have no event loop.

Most training scripts are such programs. Write `import meshstore.sync as ts`, and you have every
name of `meshstore`, with the same arguments. Leave out `await`, and write `with` in place of
`async with`. `help()` on a function shows the async function's docstring, which holds for both.

A call runs on the thread that makes it. Its copies therefore follow that thread's GPU stream, and
Ctrl-C cancels it. It also works where an event loop is already running, as in a notebook. One
process may use both the blocking API and the async one.

These names exist only here. To use them from async code, make their calls in a thread.

- `Checkpointer` saves and restores the state of a training loop.
- `PerRank` marks a part of that state that a new rank may start afresh.
- `Publisher` publishes a trainer's model.
- `Follower` keeps the ranks of a generator on the newest weights.
- `weights` hands stored weights to an inference engine's own loader.

Example:
    >>> import meshstore.sync as ts
    >>> ts.put("counts", torch.arange(4))  # into a store that is running; see `initialize`
    1
    >>> with ts.pin("counts") as version:
    ...     ts.get("counts", version=version)
    tensor([0, 1, 2, 3])
"""

import meshstore as _async
from meshstore import DEFAULT_TORCHSTORE_NAME as DEFAULT_TORCHSTORE_NAME
from meshstore import CheckpointError as CheckpointError
from meshstore import CheckpointNotFoundError as CheckpointNotFoundError
from meshstore import ClientType as ClientType
from meshstore import Concat as Concat
from meshstore import ConflictError as ConflictError
from meshstore import ControllerStorageVolumes as ControllerStorageVolumes
from meshstore import DataLostError as DataLostError
from meshstore import DeadlineError as DeadlineError
from meshstore import DiskError as DiskError
from meshstore import EntryStat as EntryStat
from meshstore import HolderStat as HolderStat
from meshstore import HostStrategy as HostStrategy
from meshstore import InvalidTypeError as InvalidTypeError
from meshstore import InvalidValueError as InvalidValueError
from meshstore import LocalRankStrategy as LocalRankStrategy
from meshstore import MismatchError as MismatchError
from meshstore import MismatchWarning as MismatchWarning
from meshstore import NotFoundError as NotFoundError
from meshstore import Pad as Pad
from meshstore import PendingStat as PendingStat
from meshstore import Plan as Plan
from meshstore import RankRole as RankRole
from meshstore import ShardStat as ShardStat
from meshstore import Slice as Slice
from meshstore import Stack as Stack
from meshstore import Stat as Stat
from meshstore import StoreError as StoreError
from meshstore import StoreFullError as StoreFullError
from meshstore import TensorSlice as TensorSlice
from meshstore import TorchStoreStrategy as TorchStoreStrategy
from meshstore import Transfer as Transfer
from meshstore import TransportType as TransportType
from meshstore import UnavailableError as UnavailableError
from meshstore import Usage as Usage
from meshstore import VolumeUsage as VolumeUsage
from meshstore import __version__ as __version__
from meshstore import init_logging as init_logging
from meshstore import plan as plan
from meshstore import reset_client as reset_client
from meshstore import spmd as spmd
from meshstore._jobs.checkpoints.checkpointer import Checkpointer
from meshstore._jobs.checkpoints.writer import SaveReport
from meshstore._jobs.weight_sync.follower import Follower
from meshstore._jobs.weight_sync.publisher import Publisher
from meshstore._state.objects import PerRank
from meshstore._tensors.checkpoint_files.run_folder import SavedStep

from ._blocking import blocking, blocking_client, blocking_context
from ._weights import weights

address = blocking(_async.address)
client = blocking_client(_async.client)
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
load_pretrained = blocking(_async.load_pretrained)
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

__all__ = ["Checkpointer", "Follower", "PerRank", "Publisher", "SaveReport", "SavedStep", "weights"]
__all__ += _async.__all__
