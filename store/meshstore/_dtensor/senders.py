"""DTensors that another process has sent."""

import torch
from torch.distributed.tensor import DTensor


def sender_rank(tensor: torch.Tensor) -> int | None:
    """The global rank of the process that made a DTensor's mesh. None for any other tensor."""
    return tensor._spec.mesh._rank if isinstance(tensor, DTensor) else None
