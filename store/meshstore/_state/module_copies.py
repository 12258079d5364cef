"""Copies a module's structure around other tensors, so that a library's code can run on the copy.

PEFT's `merge` and transformers' `_init_weights` write into the module that they are given, and know
nothing of shards. `copy.deepcopy` would copy every weight, and FSDP2 forbids it.
"""

import copy
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from meshstore_core.schema import unwrapped_name

# Given a module of the copy, and the name and original of one of its tensors, returns the new one.
Replace = Callable[[nn.Module, str, torch.Tensor], torch.Tensor]


def copy_module(module: nn.Module, replace: Replace) -> Any:
    """Return a copy without torch's wrappers, such as those for activation checkpointing."""
    for name, child in module._modules.items():
        if child is not None and not unwrapped_name(f"{name}."):
            return copy_module(child, replace)
    clone = object.__new__(own_class(module))
    for name, value in vars(module).items():
        vars(clone)[name] = copy.copy(value) if isinstance(value, dict | list | set) else value
    for name, child in module._modules.items():
        if child is not None:
            clone._modules[name] = copy_module(child, replace)
    for name, parameter in module._parameters.items():
        if parameter is not None:
            clone._parameters[name] = nn.Parameter(replace(clone, name, parameter), False)
    for name, buffer in module._buffers.items():
        if buffer is not None:
            clone._buffers[name] = replace(clone, name, buffer)
    return clone


def own_class(module: nn.Module) -> type[Any]:
    """Return a module's class from before FSDP2 gave it a subclass with another name."""
    kind = type(module)
    is_subclass = kind.__module__.startswith("torch.distributed") and len(kind.__bases__) == 2
    return kind.__bases__[1] if is_subclass and kind.__name__.startswith("FSDP") else kind


def meta_copy(module: nn.Module) -> Any:
    """Return a copy whose tensors are whole, and on the meta device."""

    def on_meta(owner: nn.Module, name: str, tensor: torch.Tensor) -> torch.Tensor:
        return torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")

    return copy_module(module, on_meta)


def own_shard(like: Any, whole: torch.Tensor) -> torch.Tensor:
    """Return a whole tensor sharded as `like` is, if that is a DTensor. It needs no collective."""
    from torch.distributed.tensor import DTensor, distribute_tensor

    if not isinstance(like, DTensor):
        return whole
    # The clone lets go of the whole tensor, of which a shard may be a view.
    return distribute_tensor(whole, like.device_mesh, like.placements, src_data_rank=None).clone()
