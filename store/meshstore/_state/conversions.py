"""Applies transformers' conversion table, between the names on disk and a model's own.

transformers 5 fuses Mixtral's experts and renames GPT-NeoX's head as it loads, and undoes that as
it saves. Its code for that takes whole tensors, which no rank of a large job can hold. So it is run
on meta tensors here, under a `_Tracer` that notes what each result was made from.

For example, `gate_up_proj` turns out to be `Concat([Stack(w1 of each expert), Stack(w3 of each)],
dim=1)`. That is a recipe for `mapping=`, by which a rank reads only its own experts. A result that
no recipe describes, such as a transposed one, is computed by transformers from whole tensors.

`to_disk` and `from_disk` take a transformers model with no wrappers, on the meta device.
"""

import copy
from collections.abc import Mapping
from functools import partial
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch.overrides import TorchFunctionMode

from meshstore._tensors.checkpoint_files.model import SavedTensor
from meshstore._tensors.checkpoint_files.rewriting import Computation
from meshstore._tensors.values.dtypes import dtype_name
from meshstore._tensors.values.tree import walk
from meshstore_core.planner.mapping import Concat, Recipe, Slice, Stack

from .module_copies import meta_copy

# The operations that only move elements, with calls that `_Tracer` sees.
_TRACEABLE = {"Chunk", "Split", "Concatenate", "MergeModulelist", "Transpose"}

_needs = WeakKeyDictionary[Any, str | None]()  # by model, as every publish asks


class Converted(NamedTuple):
    """One result of a conversion.

    Attributes:
        name: Its name among the results of `computation`.
        tensor: Its dtype and shape. It is the source itself if that was only renamed.
        computation: Makes it from whole tensors, which its `sources` name.
        recipe: Makes it from parts of those, or None if no recipe can.
    """

    name: str
    tensor: SavedTensor
    computation: Computation
    recipe: Recipe | None


def need_of_conversion(model: Any) -> str | None:
    """Return the fact `conversion`, which `huggingface.py` explains. The model may be sharded."""
    from transformers.conversion_mapping import get_model_conversion_mapping
    from transformers.core_model_loading import WeightConverter

    if model not in _needs:
        table = get_model_conversion_mapping(meta_copy(model), add_legacy=False)
        _needs[model] = "optional" if table else None
        for rule in table:
            # A rule that keeps a name changes the layout, and would change it a second time.
            keeps_name = any(map(rule.compiled_sources.search, rule.target_patterns))
            if keeps_name and isinstance(rule, WeightConverter):
                _needs[model] = "required"
    return _needs[model]


def to_disk(model: Any, tensors: Mapping[str, SavedTensor]) -> dict[str, Converted]:
    """Convert tensors from the model's own names to those that `save_pretrained` writes."""
    from transformers.core_model_loading import revert_weight_conversion

    revert = partial(revert_weight_conversion, model)
    with _Tracer(tensors) as tracer:
        results = revert(tracer.placeholders)
    computations: dict[frozenset[str], Computation] = {}
    converted = {}
    for name, result in results.items():
        sources, recipe = tracer.origin(result)
        if sources not in computations:
            computations[sources] = Computation({own: tensors[own] for own in sources}, revert)
        converted[name] = _converted(name, result, computations[sources], recipe)
    return converted


def from_disk(
    model: Any, tensors: Mapping[str, SavedTensor]
) -> tuple[dict[str, Converted], dict[str, str]]:
    """Convert a folder's tensors to the model's own names, as `from_pretrained` would.

    Also returns those that the model has no place for, each with the name that it would have there.
    """
    from transformers import core_model_loading as loading
    from transformers.conversion_mapping import get_model_conversion_mapping

    table = get_model_conversion_mapping(model)
    own = model.state_dict()
    renamings = [rule for rule in table if isinstance(rule, loading.WeightRenaming)]
    converters = [rule for rule in table if isinstance(rule, loading.WeightConverter)]
    rename = partial(
        loading.rename_source_key, base_model_prefix=model.base_model_prefix, meta_state_dict=own
    )
    converted = {}
    unused = {}
    groups: dict[str, dict[str, str]] = {}  # by a group's first result: each source's pattern
    for name in sorted(tensors, key=loading.dot_natural_key):  # expert 2 comes before expert 10
        target, pattern = rename(name, renamings, converters)
        if target not in own and name in own:
            target, pattern = rename(name, [], [])
        if target not in own:
            unused[name] = target
        elif pattern is not None:
            groups.setdefault(target, {})[name] = pattern
        elif target not in converted:
            converted[target] = unchanged(name, tensors[name])
    by_pattern = {pattern: rule for rule in converters for pattern in rule.source_patterns}
    for target, patterns in groups.items():
        rule = by_pattern[next(iter(patterns.values()))]
        function = partial(_apply_rule, model, rule, target, patterns)
        computation = Computation({name: tensors[name] for name in patterns}, function)
        try:
            with _Tracer(computation.sources) as tracer:
                results = function(tracer.placeholders)
        except (RuntimeError, ValueError, KeyError):  # as when one expert lacks a weight
            unused.update(dict.fromkeys(patterns, target))
            continue
        is_traceable = all(type(step).__name__ in _TRACEABLE for step in rule.operations)
        for name, result in results.items():
            recipe = tracer.origin(result).recipe if is_traceable else None
            converted[name] = _converted(name, result, computation, recipe)
    return converted, unused


def unchanged(name: str, tensor: SavedTensor) -> Converted:
    return Converted(name, tensor, Computation({name: tensor}, dict), name)


def _apply_rule(
    model: Any, rule: Any, target: str, patterns: dict[str, str], tensors: dict[str, Any]
) -> dict[str, Any]:
    rule = copy.deepcopy(rule)  # it collects the tensors in itself
    for name, pattern in patterns.items():
        rule.add_tensor(target, name, pattern, tensors[name])
    results = rule.convert(target, model=model, config=model.config)
    return {name: value[0] if isinstance(value, list) else value for name, value in results.items()}


def _converted(
    name: str, result: torch.Tensor, computation: Computation, recipe: Recipe | None
) -> Converted:
    if isinstance(recipe, str):
        return Converted(name, computation.sources[recipe], computation, recipe)
    tensor = SavedTensor(dtype_name(result.dtype), tuple(result.shape))
    return Converted(name, tensor, computation, recipe)


class _Origin(NamedTuple):
    sources: frozenset[str]
    recipe: Any  # None after a call that no recipe describes


class _Tracer(TorchFunctionMode):
    """Follows meta tensors through torch's calls, to tell what each result was made from."""

    def __init__(self, tensors: Mapping[str, SavedTensor]) -> None:
        super().__init__()
        self.placeholders = {}
        self._origins: dict[int, tuple[torch.Tensor, _Origin]] = {}  # keeps each id in use
        for name, tensor in tensors.items():
            dtype = getattr(torch, tensor.dtype)
            placeholder = torch.empty(tensor.shape, dtype=dtype, device="meta")
            self.placeholders[name] = placeholder
            self._origins[id(placeholder)] = placeholder, _Origin(frozenset([name]), name)

    def origin(self, tensor: object) -> _Origin:
        return self._origins[id(tensor)][1]

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        result = func(*args, **kwargs)
        inputs = [value for value in walk([args, kwargs]) if id(value) in self._origins]
        outputs = result if isinstance(result, list | tuple) else [result]
        outputs = [tensor for tensor in outputs if isinstance(tensor, torch.Tensor)]
        if inputs and outputs:
            sources = frozenset[str]().union(*(self.origin(tensor).sources for tensor in inputs))
            recipes = self._recipes(func, args, kwargs, outputs)
            for tensor, recipe in zip(outputs, recipes, strict=True):
                self._origins[id(tensor)] = tensor, _Origin(sources, recipe)
        return result

    def _recipes(self, func: Any, args: Any, kwargs: Any, outputs: list[Any]) -> list[Any]:
        """Return a recipe for each of a call's results, or None for each."""
        unknown = [None] * len(outputs)
        is_join = func in (torch.cat, torch.stack)
        operands = args[0] if is_join and args else args[:1]
        parts = [self.origin(tensor).recipe for tensor in operands if id(tensor) in self._origins]
        if not parts or len(parts) < len(operands) or None in parts:
            return unknown
        if func is torch.Tensor.contiguous:
            return parts
        if "dim" not in kwargs:
            return unknown
        dim = kwargs["dim"]
        if func is torch.cat:
            return [Concat(parts, dim)]
        if func is torch.stack:
            return [Stack(parts, dim)]
        if func not in (torch.chunk, torch.split):
            return unknown
        slices = []
        start = 0
        for tensor in outputs:
            slices.append(Slice(parts[0], dim, start, start + tensor.shape[dim]))
            start += tensor.shape[dim]
        return slices
