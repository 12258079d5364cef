"""Says which values of a state are objects with a state of their own, and sees through wrappers."""

import inspect
import random
from collections import OrderedDict
from collections.abc import Callable, Container, Iterator, Mapping
from types import ModuleType
from typing import Any, Generic, NamedTuple, Protocol, TypeVar

import numpy as np
import torch
from torch import nn

from meshstore._tensors.values.tree import SCALARS, walk
from meshstore_core.schema import unwrapped_name

Value = TypeVar("Value")

_DATA = SCALARS | {dict, OrderedDict, list, tuple, torch.Tensor, nn.Parameter}


class Stateful(Protocol):
    def state_dict(self) -> Any: ...

    def load_state_dict(self, state_dict: Any, /) -> Any: ...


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


def is_stateful(value: object) -> bool:
    """Whether it has `state_dict` and `load_state_dict`, as a module or an optimizer does."""
    kind = type(value)
    if not (hasattr(kind, "state_dict") and hasattr(kind, "load_state_dict")):
        return False
    # A `TensorDict` has both methods too, but is treated as a mapping of tensors.
    is_tensor_dict = isinstance(value, Mapping) and hasattr(kind, "batch_size")
    return not is_tensor_dict and not isinstance(value, torch.Tensor)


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
        if _has_state(item):
            return True
        if isinstance(item, torch.Tensor | type | ModuleType):
            continue
        if any(map(_has_state, walk(getattr(item, "__dict__", None)))):
            return True
    return False


def _has_state(value: object) -> bool:
    return is_object(value) or isinstance(value, nn.Parameter)


# Modules and their wrappers

_DATA_PARALLEL = nn.parallel.DistributedDataParallel, nn.DataParallel


def unwrapped(module: nn.Module) -> nn.Module:
    """Return the model inside any DDP and `torch.compile` wrappers."""
    while True:
        inner = module._modules.get("module" if isinstance(module, _DATA_PARALLEL) else "_orig_mod")
        if inner is None:
            return module
        module = inner


def prefix_of(submodule_name: str) -> str:
    """Return what the names of a submodule's entries start with."""
    return f"{submodule_name}." if submodule_name else ""


def prefixes_in(name: str) -> Iterator[str]:
    """Yield a name's prefixes, longest first: "a.b.", "a." and "" for "a.b.c"."""
    name = unwrapped_name(str(name))
    while "." in name:
        name = name.rpartition(".")[0]
        yield f"{name}."
    yield ""


def longest_prefix(name: str, prefixes: Container[str]) -> str | None:
    """Return the longest of `prefixes` that the name is below, if any."""
    return next((prefix for prefix in prefixes_in(name) if prefix in prefixes), None)


class ModuleNames:
    """Takes out of a module's names what DDP, `torch.compile` and activation checkpointing add.

    DDP's part is the ordinary word "module", so it goes only where there really is a DDP.
    """

    def __init__(self, module: nn.Module) -> None:
        self._parallel: dict[str, Any] = {}  # the wrappers, by prefix
        for name, inner in module.named_modules(remove_duplicate=False):
            if isinstance(inner, _DATA_PARALLEL):
                self._parallel[prefix_of(name)] = inner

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
                    if name not in wrapper.parameters_to_ignore:
                        names.add(self.plain(f"{prefix}module.{name}"))
        return names


def accepts(method: Callable[..., Any], *args: Any, **kwargs: Any) -> bool:
    """Whether a method takes these arguments. An override may take fewer than torch's own."""
    try:
        inspect.signature(method).bind(*args, **kwargs)
    except TypeError:
        return False
    return True


def module_state(module: torch.nn.Module) -> dict[str, Any]:
    """Return a module's state dict, with its parameters themselves where possible."""
    with torch.no_grad():
        # Without keep_vars the tensors are detached, which resets a DTensor's shard order.
        if accepts(module.state_dict, keep_vars=True):
            return module.state_dict(keep_vars=True)
        return module.state_dict()


def plain_state(module: nn.Module, names: ModuleNames) -> Any:
    """Return a module's state dict under its plain names, unless two of those would be equal."""
    own = module_state(module)
    if not isinstance(own, dict) or not all(type(name) is str for name in own):
        return own
    state: Any = OrderedDict((names.plain(name), value) for name, value in own.items())
    if len(state) < len(own):
        return own
    state._metadata = OrderedDict()
    for name, facts in getattr(own, "_metadata", {}).items():
        plain_name = names.plain(prefix_of(name)).removesuffix(".")
        state._metadata[plain_name] = facts
    return state
