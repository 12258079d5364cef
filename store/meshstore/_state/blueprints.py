"""Builds a transformers model on the meta device from a config, to ask it what an export needs.

Such a model takes no memory. Only classes that transformers itself has are built, so a config never
runs code of its own.
"""

import copy
import re
import sys
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import torch

from meshstore._tensors.checkpoint_files.casting import float32_pattern
from meshstore._tensors.checkpoint_files.files import first_few
from meshstore._tensors.checkpoint_files.model import SavedTensor
from meshstore_core.errors import CheckpointError
from meshstore_core.storage import Location

from .conversions import Converted, from_disk, unchanged
from .huggingface import declared_ties, float32_patterns


class Fit(NamedTuple):
    """How a folder's tensors fit a model.

    Attributes:
        filled: What fills each of the model's names. A tied name has what its partner has.
        computed: The names that are missing, but that transformers computes.
        faults: A description of each name that stays unfilled, or whose shape differs.
        unused: The tensors that it has no place for, each with the name that it would have there.
    """

    filled: dict[str, Converted]
    computed: list[str]
    faults: list[str]
    unused: dict[str, str]

    def has_both(self, name: str, partner: str) -> bool:
        """Whether the folder has a tensor for each of two tied names, so that they may differ."""
        if name not in self.filled or partner not in self.filled:
            return False
        return self.filled[name].recipe != self.filled[partner].recipe


def fit_of(model: Any, tensors: Mapping[str, SavedTensor]) -> Fit:
    filled, unused = from_disk(model, tensors)
    ties = declared_ties(model)
    for name, own_name in unused.items():
        if own_name in ties.values():  # another pipeline stage has the embedding of this one's head
            filled[own_name] = unchanged(name, tensors[name])
    for _ in range(2):  # the first round may fill only the name that the others are tied to
        for name, partner in ties.items():
            if partner in filled:
                filled.setdefault(name, filled[partner])
            elif name in filled:
                filled[partner] = filled[name]
    optional = [*(model._keys_to_ignore_on_load_missing or ()), r"\.num_batches_tracked$"]
    optional += map(re.escape, model._keys_to_ignore_on_save or ())
    computed = []
    faults = []
    for name, tensor in model.state_dict().items():
        if name in filled:
            stored_shape = filled[name].tensor.shape
            if stored_shape != tuple(tensor.shape):
                faults.append(f"{name} is {stored_shape} and not {tuple(tensor.shape)}")
        elif any(re.search(pattern, name) for pattern in optional):
            computed.append(name)
        else:
            faults.append(f"{name} is missing")
    return Fit(filled, computed, faults, unused)


def build_model(config: dict[str, Any], architecture: str) -> Any:
    """Return the model, or None if transformers is not installed or cannot build it."""
    try:
        import transformers

        model_class = getattr(transformers, architecture)
        config_class = model_class.config_class
        fields = config_class._decode_special_floats(copy.deepcopy(config))
        with torch.device("meta"):
            return model_class(config_class.from_dict(fields))
    except Exception:  # a model's constructor may raise anything for a config that is not its own
        return None


def check_whole(config: dict[str, Any], tensors: Mapping[str, SavedTensor]) -> None:
    """Raise if a model has lost or renamed weights that its own config describes."""
    if "quantization_config" in config or "auto_map" in config:  # other code then names them
        return
    model = build_model(config, config["architectures"][0])
    if model is None:
        return
    # A pooler is left out by an argument, which the config does not record.
    missing = [name for name in model.state_dict().keys() - tensors if "pooler." not in name]
    if missing:
        raise CheckpointError(
            f"the model lacks {first_few(sorted(missing), 6)}, which from_pretrained would draw at "
            f"random for the {type(model).__name__} that its config describes. If it has an "
            "adapter, store what get_peft_model returned. If you changed its layers, change its "
            "config too, or store its state_dict()."
        )


def facts_for_tensors(
    config: dict[str, Any], tensors: Mapping[str, SavedTensor], folder: Location, is_from_disk: bool
) -> dict[str, Any]:
    """Return the facts that transformers can add to a config, in terms of these tensors' names.

    `is_from_disk` says that the tensors are known to have transformers' layout on disk.

    Raises:
        CheckpointError: `from_pretrained` would leave part of the model unfilled, or might misread
            it.
    """
    model, fit = _best_fit(config, tensors)
    if model is None:
        return {"ties": _likely_tie(config, tensors)}
    if fit.faults and "quantization_config" not in config:  # which changes names and shapes
        raise CheckpointError(
            f"the weights do not fit the {type(model).__name__} that {folder}/config.json "
            f"describes: {first_few(fit.faults, 6)}. Pass the entry that holds the whole model, "
            "and write its own config there with model.config.save_pretrained."
        )
    for name, converted in fit.filled.items():
        looks_the_same = name in tensors and converted.tensor.shape == tensors[name].shape
        if looks_the_same and converted.recipe is None and not is_from_disk:
            raise CheckpointError(
                f"transformers rearranges {name!r} as it loads, and a state dict does not say "
                "whether that has been done. Store the model itself, and export that."
            )
    ties = {}
    for name, partner in declared_ties(model).items():
        if fit.has_both(name, partner):
            ties[fit.filled[name].recipe] = fit.filled[partner].recipe
    float32: dict[str, list[str]] = {}
    for dtype, patterns in float32_patterns(model).items():
        float32[dtype] = []
        for name in filter(float32_pattern(patterns).search, fit.filled):
            sources = fit.filled[name].computation.sources
            float32[dtype] += [f"^{re.escape(source)}$" for source in sources]
    architectures = [type(model).__name__]
    return {"config": config | {"architectures": architectures}, "ties": ties, "float32": float32}


def _best_fit(config: dict[str, Any], tensors: Mapping[str, SavedTensor]) -> tuple[Any, Fit]:
    """Return the model that the tensors are for.

    That is the config's architecture, unless they have another head, as after a fine-tuning of the
    model whose config was copied.
    """
    best_model = None
    best_fit = Fit({}, [], [], {})
    stated = (config.get("architectures") or [])[:1]
    for architecture in _architectures(config, stated):
        model = build_model(config, architecture)
        if model is None and architecture in stated:
            break
        if model is None:
            continue
        fit = fit_of(model, tensors)
        if best_model is None or _misfit(fit) < _misfit(best_fit):
            best_model = model
            best_fit = fit
        has_other_head = fit.faults and fit.unused and "quantization_config" not in config
        if _misfit(fit) == (0, 0) or (architecture in stated and not has_other_head):
            break
    return best_model, best_fit


def _misfit(fit: Fit) -> tuple[int, int]:
    return len(fit.faults), len(fit.unused)


def _architectures(config: dict[str, Any], stated: list[str]) -> Iterator[str]:
    yield from stated
    try:
        from transformers import CONFIG_MAPPING

        package = CONFIG_MAPPING[config["model_type"]].__module__.rpartition(".")[0]
    except (ImportError, KeyError):
        return
    for name in sorted(sys.modules[package].__all__):
        if re.search("For[A-Z]|Model$", name) and "PreTrained" not in name:
            yield name


def _likely_tie(config: dict[str, Any], tensors: Mapping[str, SavedTensor]) -> dict[str, str]:
    """Return the tie of the head, as most models name it, if the config says that there is one."""
    embeddings = [name for name in tensors if name.endswith(".embed_tokens.weight")]
    if config.get("tie_word_embeddings") and len(embeddings) == 1:
        return {"lm_head.weight": embeddings[0]}
    return {}
