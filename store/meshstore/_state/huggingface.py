"""What transformers and PEFT know about a model, for a publish and for a later export.

A state dict does not say which config it belongs to, which of its ties that config declares, or
which tensors must stay in float32. So `describe` asks the live model, and the *facts* travel with
the weights, in the state dict's `_metadata[""]["meshstore"]`. They are plain JSON:

    config             The content of `config.json`.
    generation_config  The content of `generation_config.json`, if the model generates.
    ties               For each name that the config ties, the name that it is tied to.
    float32            For "float16" and "bfloat16", patterns of the names that stay in float32.
    conversion         If transformers has other names on disk: "optional" where it also reads the
                       model's own, and "required" where it would misread those.
    adapter            In place of all those for a PEFT model: see `peft_models.describe_adapter`.
    names              "disk" if the entries have the names on disk, and not the model's own.

Neither library is imported until a model of theirs turns up, so both stay optional.
"""

import json
import logging
import sys
from collections import OrderedDict
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from meshstore._tensors.checkpoint_files.casting import kept_in_float32
from meshstore._tensors.values.dtypes import dtype_name
from meshstore_core.errors import InvalidValueError

from . import conversions, peft_models
from .module_copies import own_class

logger = logging.getLogger("meshstore")

Facts = dict[str, Any]


def is_transformers_model(module: object) -> bool:
    """Whether it is a model of a release of transformers that can answer what is asked here."""
    modeling = sys.modules.get("transformers.modeling_utils")
    if modeling is None or not isinstance(module, modeling.PreTrainedModel):
        return False
    return hasattr(module, "get_expanded_tied_weights_keys") and hasattr(module, "_get_dtype_plan")


def describe(module: nn.Module) -> Facts | None:
    """Return the facts of a transformers or PEFT model, or None for any other module."""
    try:
        if peft_models.has_adapter(module):
            return {"adapter": peft_models.describe_adapter(module)}
        return _describe_base(module)
    except Exception as error:  # as for a config that is not JSON, which must not stop a checkpoint
        logger.info("a %s is stored without its config: %r", type(module).__name__, error)
        return None


def peft_form(
    module: nn.Module, state_dict: Mapping[str, Any], peft: str
) -> tuple[Any, Facts | None]:
    """Return a PEFT model's state dict as its "adapter" or "merged", and the facts of that form.

    With "merged", every rank of a sharded model must call this.
    """
    if not peft_models.has_adapter(module):
        raise InvalidValueError(
            f"peft={peft!r} needs a PEFT model, and this {type(module).__name__} has no adapter. "
            "Pass what get_peft_model returned, or leave peft out."
        )
    state: Any
    if peft == "merged":
        state = OrderedDict(peft_models.merged_state(module, state_dict))
        state._metadata = peft_models.below_base(module, getattr(state_dict, "_metadata", {}))
        return state, _describe_base(peft_models.base_model(module))
    adapter = peft_models.describe_adapter(module)
    state = OrderedDict(peft_models.adapter_state(module, state_dict, adapter))
    state._metadata = {}
    del adapter["names"]
    return state, {"adapter": adapter, "names": "disk"}


def stored_names(module: nn.Module, stored_metadata: Any) -> dict[str, str] | None:
    """Return the stored name of each entry to fill, or None if all are stored under their own.

    `stored_metadata` is the `_metadata` of the stored state dict, or None.
    """
    facts = (stored_metadata or {}).get("", {}).get("meshstore") or {}
    if facts.get("names") != "disk":
        return None
    if "adapter" in facts and peft_models.has_adapter(module):
        return peft_models.names_to_fill(module, facts["adapter"])
    if "adapter" not in facts and is_transformers_model(module):
        raise InvalidValueError(
            "the stored weights are an export, in the names and layout that transformers uses on "
            "disk, which are not the model's own. Fill the model from the export's folder with "
            "ts.load_pretrained."
        )
    return None


def _describe_base(model: Any) -> Facts | None:
    if not is_transformers_model(model):
        return None
    config = json.loads(model.config.to_json_string())
    config["architectures"] = [own_class(model).__name__]
    config.pop("transformers_weights", None)  # it names a file of the folder that it came from
    facts = {"config": config, "ties": declared_ties(model), "float32": float32_patterns(model)}
    facts["conversion"] = conversions.need_of_conversion(model)
    if getattr(model, "generation_config", None) is not None:
        text = model.generation_config.to_json_string(keys_to_pop=["compile_config"])
        facts["generation_config"] = json.loads(text)
    return facts


def declared_ties(model: Any) -> dict[str, str]:
    """Return, for each name that the model's config ties, the name that it is tied to."""
    try:
        return dict(model.get_expanded_tied_weights_keys(all_submodels=True))
    except ValueError:  # a pipeline stage lacks some of the modules that the patterns name
        return dict(model.all_tied_weights_keys)


def float32_patterns(model: Any) -> dict[str, list[str]]:
    """Return, for each dtype of 16 bits, patterns of the names that stay in float32."""
    halves = torch.float16, torch.bfloat16
    return {dtype_name(dtype): sorted(model._get_dtype_plan(dtype)) for dtype in halves}


def kept_precise(
    module: nn.Module, state_dict: Mapping[str, Any], dtype: torch.dtype, is_merged: bool = False
) -> set[str]:
    """Return the names of the float32 buffers, and of the weights that are float32 on purpose."""
    base = peft_models.base_model(module)
    has_adapter = peft_models.has_adapter(module) and not is_merged
    patterns: list[str] = []
    if is_transformers_model(base):
        patterns = float32_patterns(base).get(dtype_name(dtype), [])
    tensors = {name: value for name, value in state_dict.items() if torch.is_tensor(value)}
    sizes = {name: (dtype_name(tensor.dtype), tensor.numel()) for name, tensor in tensors.items()}
    # PEFT trains an adapter in float32 beside a base model of 16 bits, only to train it well.
    kept = kept_in_float32(sizes, dtype_name(dtype), patterns, is_one_model=not has_adapter)
    # A buffer is a statistic or a bias that the model updates in steps too small for 16 bits.
    buffers = {buffer.data_ptr() for buffer in base.buffers() if type(buffer) is torch.Tensor}
    buffer_ids = set(map(id, base.buffers()))
    for name, tensor in tensors.items():
        is_alias = type(tensor) is torch.Tensor and tensor.data_ptr() in buffers
        if tensor.dtype == torch.float32 and (is_alias or id(tensor) in buffer_ids):
            kept.add(name)
    return kept
