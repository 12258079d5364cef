"""Says which values of a state are objects with a state of their own, and sees through wrappers."""

import inspect
import random
from collections import OrderedDict
from collections.abc import Callable
from types import ModuleType
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np
import torch
from torch import nn

from meshstore._tensors.values.tree import SCALARS, is_stateful, walk
from meshstore_core.schema import unwrapped_name

Value = TypeVar("Value")

_DATA = SCALARS | {dict, OrderedDict, list, tuple, torch.Tensor, nn.Parameter}


class PerRank(Generic[Value]):
    """Marks a part of a `Checkpointer`'s state that may start afresh on a rank that is new.

    What differs between ranks, such as a random generator, is saved for each rank whether it is
    marked or not. But on another number of ranks there is no right way to hand it out, so `restore`
    raises. The mark says that going by rank number is good enough: each rank gets what the rank of
    its number saved, a new rank keeps the value that it has, and a warning says so.

    It is enough to add the mark when you restore.

    Args:
        value: A module, an optimizer, any other object with `state_dict` and `load_state_dict`, a
            random generator of torch, NumPy or Python, a tensor, or a plain value.

    Attributes:
        value: What was wrapped. A restore fills an object or a tensor in place, and replaces a
            plain value, so read a plain value from here afterwards.

    Example:
        >>> state = {"position": ts.PerRank(128), "random": ts.PerRank(torch.default_generator)}
        >>> with ts.Checkpointer("runs/per-rank") as checkpoints:
        ...     checkpoints.save(1, state)
        ...     state["position"].value, drawn = 256, torch.rand(3)
        ...     checkpoints.restore(state)
        1
        >>> state["position"].value, torch.equal(torch.rand(3), drawn)
        (128, True)
    """

    def __init__(self, value: Value) -> None:
        self.value = value

    def __repr__(self) -> str:
        return f"PerRank({self.value!r})"


class _RandomState(NamedTuple):
    """Gives a random generator the methods `state_dict` and `load_state_dict`."""

    get: Callable[[], Any]
    set: Callable[[Any], object]

    def state_dict(self) -> dict[str, Any]:
        return {"state": self.get()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.set(state["state"])


def stateful_of(value: Any) -> Any:
    """Return the object whose state dict stands for `value`, or None if it is just data."""
    if type(value) in _DATA:  # most values are, and the checks below are slow
        return None
    if isinstance(value, torch.Generator | np.random.RandomState) or value is np.random:
        return _RandomState(value.get_state, value.set_state)
    if isinstance(value, random.Random) or value is random:
        return _RandomState(value.getstate, value.setstate)
    if isinstance(value, np.random.Generator):
        bits = value.bit_generator
        return _RandomState(lambda: bits.state, lambda state: setattr(bits, "state", state))
    return value if is_stateful(value) else None


def is_object(value: object) -> bool:
    """Whether the adapter looks into this value, rather than storing it as it is."""
    return isinstance(value, PerRank) or stateful_of(value) is not None


def hides_objects(value: object) -> bool:
    """Whether a value that is stored whole has a parameter or a stateful object inside."""
    for item in walk(value):
        is_bare = isinstance(item, torch.Tensor | type | ModuleType) or is_object(item)
        for part in [item] if is_bare else walk(getattr(item, "__dict__", None)):
            if is_object(part) or isinstance(part, nn.Parameter):
                return True
    return False


# Modules and their wrappers

_DATA_PARALLEL = nn.parallel.DistributedDataParallel, nn.DataParallel


def unwrapped(module: nn.Module) -> nn.Module:
    """Return the model inside any DDP and `torch.compile` wrappers."""
    while True:
        inner = module._modules.get("module" if isinstance(module, _DATA_PARALLEL) else "_orig_mod")
        if inner is None:
            return module
        module = inner


class ModuleNames:
    """Takes out of a module's names what DDP, `torch.compile` and activation checkpointing add.

    DDP's part is the ordinary word "module", so it goes only where there really is a DDP.
    """

    def __init__(self, module: nn.Module) -> None:
        self._parallel = {
            f"{name}." if name else "": inner
            for name, inner in module.named_modules(remove_duplicate=False)
            if isinstance(inner, _DATA_PARALLEL)
        }

    @property
    def has_data_parallel(self) -> bool:
        return bool(self._parallel)

    def plain(self, name: str) -> str:
        """Return a name, or a prefix that ends in a dot, as the bare model has it."""
        for prefix in reversed(self._parallel):  # the innermost first
            if name.startswith(f"{prefix}module."):
                name = prefix + name.removeprefix(f"{prefix}module.")
        return unwrapped_name(name)

    def broadcast_buffers(self) -> set[str]:
        """Return the plain names of the buffers that DDP overwrites with rank 0's at each step."""
        names = set()
        for prefix, wrapper in self._parallel.items():
            if getattr(wrapper, "broadcast_buffers", False):
                for name, _ in wrapper.module.named_buffers():
                    if name not in wrapper.parameters_to_ignore:  # type: ignore[operator]
                        names.add(self.plain(f"{prefix}module.{name}"))
        return names


def module_state(module: torch.nn.Module) -> dict[str, Any]:
    """Return a module's state dict, with its parameters themselves where possible."""
    with torch.no_grad():
        # Without keep_vars the tensors are detached, which resets a DTensor's shard order.
        try:
            inspect.signature(module.state_dict).bind(keep_vars=True)
        except TypeError:  # an override that has no `keep_vars`
            return module.state_dict()
        return module.state_dict(keep_vars=True)


def plain_state(module: nn.Module, names: ModuleNames) -> Any:
    """Return a module's state dict under its plain names, unless two of those would be equal."""
    own = module_state(module)
    if not isinstance(own, dict) or not all(type(name) is str for name in own):
        return own
    state: Any = OrderedDict((names.plain(name), value) for name, value in own.items())
    if len(state) < len(own):
        return own
    state._metadata = OrderedDict()
    for prefix, facts in getattr(own, "_metadata", {}).items():
        state._metadata[names.plain(f"{prefix}." if prefix else "")[:-1]] = facts
    return state
