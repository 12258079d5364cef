"""The shards behind the parameters that FSDP2 has gathered."""

from typing import Any

import torch

from .private import module_states


def gathered_parameters() -> list[tuple[torch.Tensor, torch.Tensor]]:
    """Each parameter that FSDP2 now holds unsharded, and the DTensor that it was gathered from.

    After a forward pass, `named_parameters()` hands out the former. The next reshard drops it.
    """
    return [
        (each.unsharded_param, each.sharded_param)
        for reference in list(module_states.values())
        for group in _groups(reference())
        if getattr(group, "is_unsharded", False)
        for each in group.fsdp_params
    ]


def _groups(state: Any) -> Any:
    """In older releases of torch, a module has one group of parameters at most."""
    return getattr(state, "_fsdp_param_groups", None) or [getattr(state, "_fsdp_param_group", None)]
