"""Fills a transformers model, which may be sharded and on the meta device, from a hub folder.

It is a get from files, with a `mapping=` that transformers' conversion table gives. Around that get
it does what else `from_pretrained` does: it gives tensors memory, ties those that the folder ties,
and computes those that no folder holds. Each rank works alone.
"""

import re
import threading
from dataclasses import replace
from functools import lru_cache, partial
from typing import Any

import torch
from torch import nn

from meshstore._tensors.checkpoint_files.casting import float32_pattern
from meshstore._tensors.checkpoint_files.files import first_few, optional_json
from meshstore._tensors.checkpoint_files.model import (
    Checkpoint,
    CheckpointEntry,
    Chunk,
    Elements,
    Reader,
    SavedTensor,
)
from meshstore._tensors.checkpoint_files.opening import open_checkpoint
from meshstore._tensors.checkpoint_files.reading import FileSource
from meshstore._tensors.checkpoint_files.rewriting import Computation
from meshstore._tensors.dtensor.tensors import is_dtensor
from meshstore._tensors.get.get import GetRequest, get_values
from meshstore._tensors.values.dtypes import dtype_name
from meshstore._tensors.values.plain import as_rows
from meshstore_core.errors import InvalidTypeError, MismatchError, StoreError
from meshstore_core.planner.mapping import Recipe
from meshstore_core.regions import whole_region
from meshstore_core.schema import METADATA, Kind, entry_name, unwrapped_name
from meshstore_core.storage import Location
from meshstore_core.workers import in_thread

from .blueprints import Fit, fit_of
from .conversions import Converted
from .destination import Destination
from .exporting import GENERATION_CONFIG
from .huggingface import declared_ties, float32_patterns, is_transformers_model
from .module_copies import meta_copy
from .objects import module_state, prefix_of, unwrapped
from .peft_models import has_adapter
from .unstored import copy_into, initial_values, unstored_buffers

_Slots = dict[str, tuple[nn.Module, str]]  # for each tensor's name, its module and its name there


async def fill_from_folder(model: Any, folder: Location) -> None:
    """The work of `ts.load_pretrained`."""
    if isinstance(model, nn.Module):
        model = unwrapped(model)
    if not is_transformers_model(model) or has_adapter(model):
        raise InvalidTypeError(
            f"load_pretrained takes a model of transformers 5 with no adapter, and got a "
            f"{type(model).__name__}. Add any adapter afterwards. For another kind of model, use "
            "ts.load and ts.get_state_dict."
        )
    checkpoint = await in_thread(open_checkpoint, folder, False)
    tensors = {}
    for path, kind, value in checkpoint.items:
        if kind is None and METADATA not in path:
            tensors[unwrapped_name(entry_name(path))] = value
    blueprint = meta_copy(model)
    fit = fit_of(blueprint, tensors)
    _check_fit(blueprint, fit, folder)
    unstored = unstored_buffers(model)
    computed = initial_values(meta_copy(model), [*unstored, *fit.computed])
    unfilled = [name for name, (_, buffer) in unstored.items() if buffer.is_meta]
    unfilled = [name for name in (*unfilled, *fit.computed) if name not in computed]
    if unfilled:
        raise MismatchError(
            f"{folder} does not hold {first_few(unfilled)}, and transformers does not compute "
            "them. If they are your own buffers, give them their values before this call."
        )

    slots = _slots(model)
    ties = _ties(model, slots)
    _allocate(model, slots)
    _widen_buffers(model, slots)
    for name, partner in ties:
        _set_tie(slots, name, partner, is_tied=not fit.has_both(name, partner))
    try:
        await _read(model, checkpoint, tensors, fit, str(folder))
    except StoreError as error:
        _explain_sharded_ties(error, slots, ties, fit)
        raise
    for name, values in computed.items():
        copy_into(_tensor(slots, name), values)
    for name, partner in ties:
        first, second = _tensor(slots, name), _tensor(slots, partner)
        if not is_dtensor(first) and not is_dtensor(second) and torch.equal(first, second):
            _set_tie(slots, name, partner, is_tied=True)
    for module in model.modules():
        module._is_hf_initialized = True  # or a later `init_weights` would draw new weights
    await _read_generation_config(model, checkpoint.files[0].parent)


def _check_fit(blueprint: Any, fit: Fit, folder: Location) -> None:
    """Raise unless the folder fills the model, and what it has besides makes no difference.

    It may have other heads, and the layers of other pipeline stages.
    """
    faults = list(fit.faults)
    for name in fit.unused.values():
        layer, _, leaf = name.rpartition(".")
        if f"{layer}.weight" in fit.filled and (leaf == "bias" or "scale" in leaf):
            faults.append(f"{name} has no place in the model")
    # A pipeline stage that numbers its layers from 0 would get the weights of the first stage.
    for name, module in blueprint.named_modules():
        number = re.search(r"\.(\d+)\.\D*$", f"{name}.")
        index = getattr(module, "layer_idx", None)
        if number and isinstance(index, int) and index != int(number[1]):
            true_name = f"{name[: number.start()]}.{index}."
            if any(spare.startswith(true_name) for spare in fit.unused.values()):
                faults.append(f"{name} was built as layer {index}, and has been numbered anew")
    if faults:
        error = MismatchError(
            f"{folder} does not fit this {type(blueprint).__name__}: {first_few(faults, 8)}. Build "
            "the model from the folder's own config, as the class that it names."
        )
        error.missing = sorted(blueprint.state_dict().keys() - {*fit.filled, *fit.computed})
        error.unexpected = list(fit.unused)
        raise error


# The model's tensors


def _slots(model: nn.Module) -> _Slots:
    slots = {}
    for owner_name, owner in model.named_modules(remove_duplicate=False):
        for leaf, tensor in (*owner._parameters.items(), *owner._buffers.items()):
            if tensor is not None:
                slots[unwrapped_name(prefix_of(owner_name) + leaf)] = owner, leaf
    return slots


def _tensor(slots: _Slots, name: str) -> torch.Tensor:
    tensor: torch.Tensor = getattr(*slots[name])
    return tensor


def _ties(model: Any, slots: _Slots) -> list[tuple[str, str]]:
    """Return the pairs of names that the model shares or its config ties. `to_empty` parts them."""
    ties = {name: to for name, to in declared_ties(model).items() if {name, to} <= slots.keys()}
    first_names: dict[int, str] = {}
    for name in slots:
        first_name = first_names.setdefault(id(_tensor(slots, name)), name)
        if first_name != name and slots[first_name] != slots[name] and first_name not in ties:
            ties.setdefault(name, first_name)
    return list(ties.items())


def _set_tie(slots: _Slots, name: str, partner: str, is_tied: bool) -> None:
    """Make two names share a tensor or not. Sharded ones are left, as FSDP2 has registered them."""
    tensor, other = _tensor(slots, name), _tensor(slots, partner)
    if is_dtensor(tensor) or is_dtensor(other) or slots[name] == slots[partner]:
        return
    if is_tied and tensor.device == other.device:
        setattr(*slots[name], other)
    elif tensor is other and isinstance(tensor, nn.Parameter):
        setattr(*slots[name], nn.Parameter(torch.empty_like(tensor), tensor.requires_grad))


def _explain_sharded_ties(
    error: StoreError, slots: _Slots, ties: list[tuple[str, str]], fit: Fit
) -> None:
    for name, partner in ties:
        is_shared = _tensor(slots, name) is _tensor(slots, partner)
        if is_shared and fit.has_both(name, partner):
            error.add_note(
                f"The folder holds both {name} and {partner}, which the model ties. If they "
                f"differ, give {name} a parameter of its own before you shard the model."
            )


def _allocate(model: nn.Module, slots: _Slots) -> None:
    """Give memory to the tensors on the meta device, as `to_empty` would to all."""
    tensors: list[Any] = [_tensor(slots, name) for name in slots]
    if not any(tensor.is_meta for tensor in tensors):
        return
    devices = [tensor.device_mesh.device_type for tensor in tensors if is_dtensor(tensor)]
    devices += [tensor.device for tensor in model.parameters() if not tensor.is_meta]
    if torch.get_default_device().type != "meta":
        devices.append(torch.get_default_device())
    devices.append("cpu")
    model._apply(partial(_with_memory, device=devices[0]))


def _with_memory(tensor: torch.Tensor, device: Any) -> torch.Tensor:
    return torch.empty_like(tensor, device=device) if tensor.is_meta else tensor


def _widen_buffers(model: Any, slots: _Slots) -> None:
    """Undo `model.to(dtype)` for the buffers that `from_pretrained` keeps in float32."""
    patterns = float32_patterns(model)
    precise = {dtype: float32_pattern([*names, "inv_freq"]) for dtype, names in patterns.items()}
    for name, (owner, leaf) in slots.items():
        pattern = precise.get(dtype_name(_tensor(slots, name).dtype))
        if leaf in owner._buffers and pattern and pattern.search(name):
            setattr(owner, leaf, _tensor(slots, name).float())


# The folder's tensors


async def _read(
    model: nn.Module, checkpoint: Checkpoint, tensors: dict[str, SavedTensor], fit: Fit, what: str
) -> None:
    """Get the model's tensors from the files, and from results that transformers computes."""
    tensors = dict(tensors)
    results = _Results(checkpoint)
    destination = {}
    mapping: dict[str, Recipe] = {}
    for wrapped_name, tensor in module_state(model).items():
        name = unwrapped_name(wrapped_name)
        if name not in fit.filled:
            continue
        destination[name] = tensor
        converted = fit.filled[name]
        mapping[name] = converted.recipe or f"{name}, converted"
        if converted.recipe is None:
            tensors[f"{name}, converted"] = results.tensor(converted)
    items = [CheckpointEntry((), Kind.DICT, None)]
    items += [CheckpointEntry((name,), None, tensor) for name, tensor in tensors.items()]
    container = Destination(
        what, destination, is_state_dict=True, strict="destination", mapping=mapping
    )
    request = GetRequest(what, container=container, is_state_dict=True)
    await get_values("", [request], None, source=FileSource(replace(checkpoint, items=items)))


class _Results:
    """Runs the conversions that no recipe describes, when a read reaches them, and keeps two."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        self._file = checkpoint.files[0]
        self._run = lru_cache(2)(_run)
        self._lock = threading.Lock()

    def tensor(self, converted: Converted) -> SavedTensor:
        load = partial(self._elements, converted.computation, converted.name)
        chunk = Chunk(whole_region(converted.tensor.shape), self._file, load=load)
        return replace(converted.tensor, chunks=[chunk])

    def _elements(self, computation: Computation, name: str) -> Elements:
        with self._lock:
            elements: Elements = as_rows(self._run(computation)[name])
        return elements


def _run(computation: Computation) -> dict[str, Any]:
    windows = computation.new_windows()
    for window in windows:
        Reader().read(*window)
    return computation.run(windows)


async def _read_generation_config(model: Any, folder: Location) -> None:
    """Take over the folder's settings for `generate`, such as its stop tokens."""
    fields = await in_thread(optional_json, folder / GENERATION_CONFIG)
    if fields and getattr(model, "generation_config", None) is not None:
        model.generation_config = type(model.generation_config).from_dict(fields)
