"""The store as a target of `torch.distributed.checkpoint` (DCP).

DCP describes a shard as one box, which is wrong for `_StridedShard`. So its planners only name
the entries here, and the tensors themselves go through the store's own put and get.
"""

from ._reader import StoreReader
from ._writer import StoreWriter

__all__ = ["StoreReader", "StoreWriter"]
