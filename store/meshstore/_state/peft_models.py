"""A PEFT model's adapter under its names on disk, and its weights with the adapter merged in.

PEFT has a call for each, but neither suits a running trainer. `get_peft_model_state_dict` gathers
sharded tensors, so it is run on placeholders, which shows which entry it saves under which name.
`merge_and_unload` changes the model, so each layer's own `merge` is run on a copy of that layer.
"""

import json
import os
import re
import sys
import warnings
from collections.abc import Iterator, Mapping
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import nn

from meshstore._tensors.dtensor.tensors import is_dtensor
from meshstore_core.errors import InvalidValueError
from meshstore_core.schema import unwrapped_name

from .module_copies import copy_module, own_class, own_shard
from .objects import longest_prefix, module_state

_PREFIX = "base_model.model."  # what a `PeftModel` puts before the base model's names
# Settings that scale an adapter's output, or say where its values go. Weights that were trained
# with others have the same names and shapes, but are wrong.
_MUST_MATCH = re.compile(
    "peft_type|alpha|lambda|scaling|use_rslora|seed|prng|token_indices|alora|cayley|coft|variant"
    "|group_size|apply_GS|wavelet|idwt"
)
# The values of `init_lora_weights` that change the base model, which is not sent with an adapter.
_CHANGES_BASE = re.compile("pissa|olora|corda|loftq|lora_ga|astra")

_answers = WeakKeyDictionary[Any, tuple[object, dict[str, str] | None]]()  # see `_names_on_disk`


def has_adapter(module: object) -> bool:
    """Whether it is a `PeftModel`, or a transformers model after `add_adapter`."""
    return _is_peft_model(module) or bool(getattr(module, "_hf_peft_config_loaded", False))


def base_model(module: Any) -> Any:
    return module.get_base_model() if _is_peft_model(module) else module


def describe_adapter(model: Any) -> dict[str, Any]:
    """Return the facts of the active adapter.

    `config` is the content of `adapter_config.json`, and `is_resized` says whether the embeddings
    differ in size from the base model's on disk. `names` gives the name on disk of each entry that
    PEFT saves. It is None if PEFT computes what it saves, or if several adapters are active.
    """
    config = _config(model).to_dict()
    config["inference_mode"] = True
    base = base_model(model)
    if not config.get("base_model_name_or_path"):
        config["base_model_name_or_path"] = getattr(base, "name_or_path", None) or None
    if config.get("task_type") is None:
        config["auto_mapping"] = {
            "base_model_class": own_class(base).__name__,
            "parent_library": own_class(base).__module__,
        }
    is_resized = _is_resized(base, config["base_model_name_or_path"])
    return {
        "config": json.loads(json.dumps(config, default=sorted)),  # a set's order varies by rank
        "is_resized": is_resized,
        "names": _names_on_disk(model, is_resized),
    }


def adapter_state(
    model: Any, state_dict: Mapping[str, Any], facts: dict[str, Any]
) -> dict[str, Any]:
    """Return what PEFT would save, given the facts from `describe_adapter`."""
    if len(_active_adapters(model)) > 1:
        raise InvalidValueError(
            f"the adapters {_active_adapters(model)} are all active, and a folder holds only one. "
            'Choose one with set_adapter, or publish with peft="merged".'
        )
    if facts["names"] is None:
        return _saved_by_peft(model, state_dict, facts["is_resized"])
    return {saved: state_dict[own] for own, saved in facts["names"].items()}


def names_to_fill(model: Any, stored: dict[str, Any]) -> dict[str, str]:
    """Return the stored name of each of the adapter's entries, if the stored adapter fits it."""
    if any(getattr(module, "merged_adapters", None) for module in model.modules()):
        raise InvalidValueError(
            "the model's adapter is merged into its weights, so new values for it would have no "
            "effect. Call unmerge_adapter() first."
        )
    own_config = describe_adapter(model)["config"]
    for setting, value in stored["config"].items():
        own = own_config.get(setting)
        changes_base = setting == "init_lora_weights" and _CHANGES_BASE.search(f"{value} {own}")
        if own != value and (changes_base or _MUST_MATCH.search(setting)):
            raise InvalidValueError(
                f"the stored adapter has {setting}={value!r}, and the model's has {own!r}. Build "
                "the model with the trainer's PEFT config."
            )
    names = _names_on_disk(model, stored["is_resized"])
    if names is None:
        raise InvalidValueError(
            f"PEFT computes what it saves of a {own_config['peft_type']} adapter, so that cannot "
            "be read in place. Publish the model without peft=, or load an export with PEFT."
        )
    return names


def merged_state(model: Any, state_dict: Mapping[str, Any]) -> dict[str, Any]:
    """Return the base model's state dict, with the active adapters merged into new tensors.

    Sharded layers are gathered one at a time, and each result is sharded as its weight was.
    """
    if _config(model).is_prompt_learning:
        raise InvalidValueError(
            'a learned prompt cannot be merged into weights. Publish it with peft="adapter".'
        )
    state = below_base(model, state_dict)
    layers = dict(_adapted_layers(base_model(model), ""))
    merged: dict[str, Any] = {}
    for name, value in state.items():
        prefix = longest_prefix(name, layers)
        if prefix is None:
            merged[name] = value
        elif layers[prefix] is not None:
            merged.update(_merged_layer(layers[prefix], prefix))
            layers[prefix] = None
    return merged


def below_base(model: Any, by_name: Mapping[str, Any]) -> dict[str, Any]:
    """Return the items that belong to the base model, under the names that it gives them."""
    prefix = _PREFIX if _is_peft_model(model) else ""
    return {
        name.removeprefix(prefix): value
        for name, value in by_name.items()
        if name.startswith(prefix)
    }


def _is_peft_model(module: object) -> bool:
    peft = sys.modules.get("peft.peft_model")
    return peft is not None and isinstance(module, peft.PeftModel)


def _active_adapters(model: Any) -> list[str]:
    return list(model.active_adapters if _is_peft_model(model) else model.active_adapters())


def _config(model: Any) -> Any:
    return model.peft_config[_active_adapters(model)[0]]


def _is_resized(base: Any, source: str | None) -> bool:
    """Whether the vocabulary has changed since the base model was loaded.

    PEFT would ask the hub, at every step and on every rank. The copy that was loaded is enough.
    """
    from huggingface_hub import try_to_load_from_cache

    vocab_size = getattr(getattr(base, "config", None), "vocab_size", None)
    if not source or not vocab_size:
        return False
    file: object = os.path.join(source, "config.json")
    if not os.path.isdir(source):
        try:
            file = try_to_load_from_cache(source, "config.json")
        except ValueError:  # a folder that has gone
            return False
    if not isinstance(file, str) or not os.path.exists(file):
        return False
    return bool(type(base.config).from_json_file(file).vocab_size != vocab_size)


def _names_on_disk(model: Any, is_resized: bool) -> dict[str, str] | None:
    """Return the name on disk of each entry that PEFT saves. Asking is too slow for every step."""
    parameter_names = [name for name, _ in model.named_parameters()]
    question = _active_adapters(model), is_resized, parameter_names
    if model not in _answers or _answers[model][0] != question:
        _answers[model] = question, _ask_for_names(model, is_resized)
    return _answers[model][1]


def _ask_for_names(model: Any, is_resized: bool) -> dict[str, str] | None:
    if _config(model).is_prompt_learning or len(_active_adapters(model)) > 1:
        return None
    placeholders = {}
    for name, value in module_state(model).items():
        if torch.is_tensor(value):
            placeholders[unwrapped_name(name)] = torch.empty(value.shape, device="meta")
    own_names = {id(tensor): name for name, tensor in placeholders.items()}
    try:
        saved = _saved_by_peft(model, placeholders, is_resized)
    except (RuntimeError, NotImplementedError):  # it needs the values
        return None
    if not all(id(tensor) in own_names for tensor in saved.values()):
        return None
    # PEFT lists a resized embedding in `modules_to_save` twice, and loads it by the first name.
    names: dict[str, str] = {}
    for name, tensor in saved.items():
        names.setdefault(own_names[id(tensor)], name)
    return names


def _saved_by_peft(model: Any, state_dict: Mapping[str, Any], is_resized: bool) -> dict[str, Any]:
    from peft import get_peft_model_state_dict

    config = _config(model)
    source = config.base_model_name_or_path
    config.base_model_name_or_path = None  # so that "auto" does not ask the hub
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Setting `save_embedding_layers`")
            saved = get_peft_model_state_dict(
                model,
                dict(state_dict),
                _active_adapters(model)[0],
                save_embedding_layers=is_resized or "auto",
            )
    finally:
        config.base_model_name_or_path = source
    prefix = "" if _is_peft_model(model) else _PREFIX
    return {prefix + name: tensor for name, tensor in saved.items()}


def _adapted_layers(module: nn.Module, prefix: str) -> Iterator[tuple[str, Any]]:
    """Yield the outermost modules that PEFT put in, each with the prefix of its names."""
    from peft.tuners.tuners_utils import BaseTunerLayer
    from peft.utils import AuxiliaryTrainingWrapper

    if isinstance(module, BaseTunerLayer | AuxiliaryTrainingWrapper):
        yield unwrapped_name(prefix), module
        return
    for name, child in module._modules.items():
        if child is not None:
            yield from _adapted_layers(child, f"{prefix}{name}.")


@torch.no_grad()
def _merged_layer(layer: nn.Module, prefix: str) -> dict[str, torch.Tensor]:
    if any(weight.itemsize == 1 or not weight.is_floating_point() for weight in layer.parameters()):
        raise InvalidValueError(
            f"{prefix[:-1]!r} is quantized, so merging would round the adapter away. Publish it "
            'with peft="adapter".'
        )
    originals: dict[tuple[nn.Module, str], Any] = {}

    def gathered(owner: nn.Module, name: str, tensor: Any) -> torch.Tensor:
        originals[owner, name] = tensor
        values: torch.Tensor = tensor.full_tensor() if is_dtensor(tensor) else tensor
        return values.detach().clone()

    whole = copy_module(layer, gathered)
    try:
        if hasattr(whole, "unload_and_optionally_merge_module"):
            plain = whole.unload_and_optionally_merge_module(True, False, None)
        else:
            whole.merge()
            plain = whole.get_base_layer()
    except NotImplementedError as error:
        raise InvalidValueError(
            f'PEFT cannot merge {prefix[:-1]!r}: {error} Publish it with peft="adapter".'
        ) from error
    tensors = {}
    for name, tensor in plain.state_dict().items():
        owner, _, leaf = name.rpartition(".")
        original = originals.get((plain.get_submodule(owner), leaf))
        tensors[unwrapped_name(prefix + name)] = own_shard(original, tensor)
    return tensors
