"""Use the store as the storage of `torch.distributed.checkpoint` (DCP).

Code that already calls `dcp.save`, `dcp.async_save` or `dcp.load` can pass a `StoreWriter` or a
`StoreReader`, and so keep its state in the store's memory. `meshstore.save` writes it to disk.

DCP describes a shard as one block, which is wrong for `_StridedShard`. So its planner is used only
to name the entries, and the tensors go through the store's own put and get. A custom planner must
therefore subclass DCP's default one, and may change the state dict in `set_up_planner`, but must
not override the methods that plan, resolve or transform the data.
"""

from ._reader import StoreReader
from ._writer import StoreWriter

__all__ = ["StoreReader", "StoreWriter"]
