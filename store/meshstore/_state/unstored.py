"""Computes what a transformers model needs and no checkpoint holds, such as rotary frequencies.

Those are buffers that a model computes as it is built. On the meta device it computes nothing, and
after `to_empty` they hold whatever was in memory: the model runs, and its logits are wrong.

Every model can compute them again in `_init_weights`, which `from_pretrained` relies on. But that
also draws new weights. So it runs on a copy in which only the wanted tensors have memory.
"""

from collections.abc import Iterable
from typing import Any

import torch
from torch import nn

from meshstore_core.schema import unwrapped_name

from .huggingface import is_transformers_model
from .module_copies import meta_copy, own_shard
from .objects import prefix_of


def fill_unstored(module: nn.Module) -> None:
    """Compute the unstored buffers of each transformers model in a module, if it never did.

    Call it after filling a module. transformers marks each submodule that it has initialized, so a
    model that was built on a real device is left as it is, and so is any model at the next call.
    """
    if not is_transformers_model(module):
        for child in module.children():
            fill_unstored(child)
        return
    buffers = {}
    for name, (owner, buffer) in unstored_buffers(module).items():
        if not getattr(owner, "_is_hf_initialized", False) and not buffer.is_meta:
            buffers[name] = owner, buffer
    if not buffers:
        return
    for name, values in initial_values(meta_copy(module), buffers).items():
        copy_into(buffers[name][1], values)
    for owner, _ in buffers.values():
        vars(owner)["_is_hf_initialized"] = True


def unstored_buffers(model: nn.Module) -> dict[str, tuple[nn.Module, torch.Tensor]]:
    """Return the buffers that the state dict leaves out, each with its module, by name."""
    buffers = {}
    for owner_name, owner in model.named_modules(remove_duplicate=False):
        for name in owner._non_persistent_buffers_set:
            buffer = owner._buffers.get(name)
            if buffer is not None and buffer.numel():
                buffers[unwrapped_name(prefix_of(owner_name) + name)] = owner, buffer
    return buffers


def initial_values(blueprint: Any, names: Iterable[str]) -> dict[str, torch.Tensor]:
    """Return the values that transformers gives to these tensors, without those that it skips.

    `blueprint` is a `meta_copy` of the model, and is changed.
    """
    for module in blueprint.modules():
        module._is_hf_initialized = True
    blanks = {}
    # Only tensors made outside inference mode count their writes.
    with torch.inference_mode(False), torch.device("cpu"), torch.random.fork_rng(devices=[]):
        for name in names:
            *path, leaf = name.split(".")
            owner = blueprint
            owner._is_hf_initialized = False  # a module may be initialized by any module above it
            for step in path:
                owner = getattr(owner, step)
                owner._is_hf_initialized = False
            blank = torch.empty_like(getattr(owner, leaf), device="cpu")
            if leaf in owner._parameters:
                blank = nn.Parameter(blank, False)
            elif "inv_freq" in leaf:
                blank = blank.float()  # as it was before any `model.to(dtype)`
            setattr(owner, leaf, blank)
            blanks[name] = owner, leaf, blank, blank._version
        blueprint.initialize_weights()
    values = {}
    for name, (owner, leaf, blank, version) in blanks.items():
        tensor = getattr(owner, leaf)
        if tensor is not blank or blank._version != version:
            values[name] = tensor.detach()
    return values


@torch.no_grad()
def copy_into(tensor: torch.Tensor, values: torch.Tensor) -> None:
    """Fill a tensor, which may be sharded, from the whole values."""
    tensor.copy_(own_shard(tensor, values.to(tensor.device)))
