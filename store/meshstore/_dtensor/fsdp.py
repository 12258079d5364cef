"""The shards behind the parameters that FSDP2 has gathered."""

import sys

import torch


def gathered_parameters() -> list[tuple[torch.Tensor, torch.Tensor]]:
    """Each parameter that FSDP2 now holds unsharded, and the DTensor that it was gathered from.

    After a forward pass, `named_parameters()` hands out the former. The next reshard drops it.
    """
    states = sys.modules.get("torch.distributed._composable_state")
    found = (
        (reference() for reference in list(states._module_state_mapping.values())) if states else ()
    )
    return [
        (each.unsharded_param, each.sharded_param)
        for state in found
        for group in getattr(state, "_fsdp_param_groups", ())
        if group.is_unsharded
        for each in group.fsdp_params
    ]
