"""Converts a training state to a state dict for a put, and to a destination for a get.

The user's state holds stateful objects: modules, optimizers, random generators, and anything else
that has `state_dict` and `load_state_dict`. What is stored for them must not depend on the mesh,
so:

- A module's names lose the prefixes that DDP, `torch.compile` and activation checkpointing add.
- An optimizer's state is keyed by its parameters' names, and not by their positions.
- Each rank's `PerRank` value gets an entry of its own. On rank 1 of 4, `{"data": PerRank(x)}` is
  stored as `{"data": {"__ranks__": 4, "rank1": x}}`.
"""

import random
from collections import OrderedDict
from collections.abc import Callable, Mapping, MutableMapping
from types import ModuleType
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np
import torch
import xxhash
from torch import nn

from meshstore_core.errors import InvalidTypeError, InvalidValueError
from meshstore_core.planner.contents import Contents
from meshstore_core.schema import Path, entry_name, unwrapped_name

from ..._dtensor.tensors import is_dtensor
from ..._values.tree import is_stateful, module_state, walk

RANKS = "__ranks__"

Value = TypeVar("Value")


class PerRank(Generic[Value]):
    """Marks a part of a `Checkpointer`'s state that differs between ranks.

    Wrap a data loader's position or a random generator in it, on each rank that has one. Without
    it, one rank's value is saved and every rank restores that. With it, each rank's value is saved,
    and goes back to the rank of the same number. If the run resumes on another number of ranks, a
    warning says which ranks got nothing and which saved values went unused.

    An entry that was saved in a `PerRank` must be restored in one. Do not wrap DTensors or sharded
    modules, which already know what each rank holds: `save` refuses that.

    Args:
        value: An object with `state_dict` and `load_state_dict`, a random generator of torch, NumPy
            or Python, a tensor, or a plain value.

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


def _as_stateful(value: Any) -> Any:
    """Return the object whose state dict is saved for `value`, or None if it is just data."""
    if isinstance(value, torch.Generator | np.random.RandomState) or value is np.random:
        return _RandomState(value.get_state, value.set_state)
    if isinstance(value, random.Random) or value is random:
        return _RandomState(value.getstate, value.setstate)
    if isinstance(value, np.random.Generator):
        bits = value.bit_generator
        return _RandomState(lambda: bits.state, lambda state: setattr(bits, "state", state))
    while isinstance(value, nn.Module):
        if isinstance(value, nn.parallel.DistributedDataParallel | nn.DataParallel):
            value = value.module
        elif (compiled := dict(value.named_children()).get("_orig_mod")) is not None:
            value = compiled
        else:
            break
    return value if is_stateful(value) else None


def _is_stateful_or_per_rank(value: object) -> bool:
    return isinstance(value, PerRank) or _as_stateful(value) is not None


def _children(value: object) -> list[tuple[Any, Any]]:
    if isinstance(value, Mapping):
        return list(value.items())
    return list(enumerate(value)) if isinstance(value, list | tuple) else []


def _should_descend(path: Path, value: object) -> bool:
    """Whether `value` is a container whose items must be converted one by one.

    That is so if it holds tensors or stateful objects. Any other value is saved whole, and replaced
    by a restore. So this raises if such a value has a stateful object inside, which a restore would
    not fill.
    """
    children = _children(value)
    if children and all(type(name) in (str, int) for name, _ in children):
        return any(
            isinstance(each, torch.Tensor) or _contains_stateful(each) for each in walk(value)
        )
    if not isinstance(value, torch.Tensor) and any(map(_contains_stateful, walk(value))):
        raise InvalidTypeError(
            f"{entry_name(path)!r} is a {type(value).__name__} that contains a parameter or a "
            "stateful object, such as a module, which a restore could not fill there. Put that in "
            "the state directly, or in a list, a tuple, or a dict whose keys are str or int."
        )
    return False


def _contains_stateful(value: object) -> bool:
    """Whether `value` is a stateful object or a parameter, or has one as an attribute."""
    is_bare = isinstance(value, torch.Tensor | type | ModuleType) or _is_stateful_or_per_rank(value)
    inside = [value] if is_bare else walk(getattr(value, "__dict__", None))
    return any(_is_stateful_or_per_rank(each) or isinstance(each, nn.Parameter) for each in inside)


def _rebuilt(container: object, children: dict[Any, Any]) -> Any:
    """Return a plain dict, list or tuple, as `container` is, with these children."""
    if isinstance(container, Mapping):
        return children
    return (tuple if isinstance(container, tuple) else list)(children.values())


# Saving


class StoredForm(NamedTuple):
    """One rank's state as a state dict, with what `replicas.py` must know about its entries."""

    state_dict: dict[Any, Any]
    per_rank: list[Path]
    optimizers: dict[Path, dict[str, Any]]  # the state dicts of those that are keyed by name
    broadcast: set[Path]  # DDP's buffers, which may differ until it next broadcasts rank 0's


def stored_form(state: Mapping[Any, Any], rank: int, size: int) -> StoredForm:
    """Convert the state of rank `rank` out of `size`. No tensor is copied."""
    form, modules = StoredForm({}, [], {}, set()), _modules(state)

    def convert(path: Path, value: Any) -> Any:
        if isinstance(value, PerRank):
            form.per_rank.append(path)
            own = convert((*path, f"rank{rank}"), value.value)
            if any(map(is_dtensor, walk(own))):
                raise InvalidTypeError(
                    f"{entry_name(path)!r} is a PerRank that holds DTensors. Remove the PerRank, "
                    "as each rank's shards are saved without it. If the ranks are pipeline stages, "
                    "give their parameters the names that they have in the whole model."
                )
            return {RANKS: size, f"rank{rank}": own}
        if (stateful := _as_stateful(value)) is None:
            if not _should_descend(path, value):
                return value
            return _rebuilt(value, {n: convert((*path, n), each) for n, each in _children(value)})
        if isinstance(stateful, nn.Module):
            if any(getattr(each, "broadcast_buffers", False) for each in value.modules()):
                form.broadcast.update(
                    (*path, unwrapped_name(n)) for n, _ in stateful.named_buffers()
                )
            return _module_form(stateful)
        own = stateful.state_dict()
        if isinstance(stateful, torch.optim.Optimizer) and (
            named := _by_name(stateful, own, modules)
        ):
            form.optimizers[path] = own = named
        if any(isinstance(each, PerRank) for each in walk(own)):
            raise InvalidTypeError(
                f"{entry_name(path)!r} has a PerRank inside its state_dict(), where it has no "
                "effect. Make that PerRank an entry of the state itself."
            )
        return own

    form.state_dict.update({name: convert((name,), value) for name, value in state.items()})
    return form


def _modules(value: object) -> list[nn.Module]:
    found = []
    for each in walk(value):
        if isinstance(each, PerRank):
            found += _modules(each.value)
        elif isinstance(each, nn.Module):
            found.append(_as_stateful(each))
    return found


def _module_form(module: nn.Module) -> Any:
    """Return a module's state dict without its wrappers' prefixes, unless names would clash."""
    own = module_state(module)
    plain: Any = OrderedDict((unwrapped_name(str(name)), each) for name, each in own.items())
    if len(plain) < len(own) or plain.keys() == own.keys():
        return own
    metadata = getattr(own, "_metadata", {})
    plain._metadata = {unwrapped_name(f"{name}.")[:-1]: each for name, each in metadata.items()}
    return plain


def _by_name(
    optimizer: torch.optim.Optimizer, own: Any, modules: list[nn.Module]
) -> dict[str, Any] | None:
    """Return an optimizer's state dict with parameter names in place of parameter indices.

    Returns None unless every parameter has a name of its own in `modules`. The state dict is then
    saved as it is, and restored by position.
    """
    groups = own.get("param_groups") if isinstance(own, dict) and "state" in own else None
    numbers = [number for group in groups or () for number in group["params"]]
    parameters = [each for group in optimizer.param_groups for each in group["params"]]
    if (
        not groups
        or numbers != list(range(len(parameters)))
        or not set(own["state"]) <= set(numbers)
    ):
        return None
    known = {id(each): name for module in modules for name, each in module.named_parameters()}
    names = [unwrapped_name(known.get(id(each), "")) for each in parameters]
    if "" in names or len(set(names)) < len(names):
        return None
    return {
        **own,
        "state": {names[number]: each for number, each in own["state"].items()},
        "param_groups": [{**g, "params": [names[n] for n in g["params"]]} for g in groups],
    }


def groups_by_digest(groups: list[dict[str, Any]]) -> dict[str, dict[str, Any]]:
    """Turn `param_groups` into a dict, so that different pipeline stages' groups are merged."""
    return {
        xxhash.xxh3_64_hexdigest(ascii((at, group["params"])).encode()): group
        for at, group in enumerate(groups)
    }


# Restoring


class Target:
    """The user's state as the destination of a get from a step that has these contents."""

    def __init__(self, what: str, state: Mapping[Any, Any], rank: int, contents: Contents) -> None:
        self.per_rank: dict[Path, set[int]] = {}  # each `PerRank`, and the ranks that saved it
        self.statefuls: dict[Path, Any] = {}  # other than modules and optimizers
        self._what, self._state, self._rank, self._contents = what, state, rank, contents
        self._marked = {path[:-1] for path in contents.entries if path[-1:] == (RANKS,)}
        self._above_marked = {at[:depth] for at in self._marked for depth in range(len(at))}
        self.destination = {name: self._convert((name,), each) for name, each in state.items()}

    def write_back(self, filled: dict[Any, Any]) -> None:
        """Put the plain values that the get has read into the user's own containers."""
        self._written_back((), self._state, filled)

    def unsharded_optimizer_warnings(self, states: dict[Path, Any]) -> list[Warning]:
        """Warn of each empty optimizer state dict in the state of a sharded model.

        An optimizer that has not stepped has no state tensors. Only the optimizer itself, through
        its parameters, shows how the restored ones must be sharded.
        """
        if not any(is_dtensor(p) for each in _modules(self._state) for p in each.parameters()):
            return []
        found = states | {
            (name,): each for name, each in self._state.items() if not _as_stateful(each)
        }
        return [
            UserWarning(
                f"{self._what}: {entry_name(path)!r} has the state dict of an optimizer that has "
                "not stepped, so its state comes back as whole tensors and not as shards. Put the "
                "optimizer itself in the state, or use DCP's get_state_dict."
            )
            for path, own in found.items()
            if any(
                isinstance(e, dict) and "param_groups" in e and e.get("state") == {}
                for e in walk(own)
            )
        ]

    def _convert(self, path: Path, value: Any) -> Any:
        is_marked = isinstance(value, PerRank)
        if is_marked != (path in self._marked) and path in self._contents.entries:
            how = (
                "without PerRank. Remove the PerRank around it"
                if is_marked
                else "as PerRank. Wrap it in ts.PerRank"
            )
            raise InvalidValueError(
                f"{self._what}: {entry_name(path)!r} was saved {how} to restore it."
            )
        if is_marked:
            names = (str(at[-1]) for at in self._contents.children.get(path, ()))
            saved = self.per_rank[path] = {int(name[4:]) for name in names if name != RANKS}
            if self._rank not in saved:
                return {RANKS: None}
            name = f"rank{self._rank}"
            return {name: self._convert((*path, name), value.value)}
        if (stateful := _as_stateful(value)) is not None:
            if not isinstance(stateful, nn.Module | torch.optim.Optimizer):
                self.statefuls[path] = stateful
            return stateful
        if self._descends_into(path, value):
            return _rebuilt(
                value, {n: self._convert((*path, n), each) for n, each in _children(value)}
            )
        # None asks the get for the whole stored value, so a list that has grown comes back whole.
        return value if isinstance(value, torch.Tensor) else None

    def _descends_into(self, path: Path, value: object) -> bool:
        return (
            not path
            or _should_descend(path, value)
            or bool(path in self._above_marked and _children(value))
        )

    def _written_back(self, path: Path, own: Any, filled: Any) -> Any:
        if isinstance(own, PerRank):
            if (name := f"rank{self._rank}") in filled:
                own.value = self._written_back((*path, name), own.value, filled[name])
            return own
        if isinstance(own, torch.Tensor) or _as_stateful(own) is not None:
            return own
        if not self._descends_into(path, own):
            return _refilled(own, filled)
        pairs = [
            (n, each, self._written_back((*path, n), each, filled[n])) for n, each in _children(own)
        ]
        changed = {name: new for name, old, new in pairs if new is not old}
        if changed and not isinstance(own, MutableMapping | list):
            if not path:
                raise InvalidTypeError(
                    f"{self._what}: the state is a read-only mapping, so its plain values cannot "
                    "be replaced. Pass a dict."
                )
            new = _rebuilt(own, {name: each for name, _, each in pairs})
            return own._make(new) if hasattr(own, "_make") else new
        for name, each in changed.items():
            own[name] = each
        return own


def _refilled(own: Any, new: Any) -> Any:
    """Copy `new` into `own` where possible, as the user may hold other references to `own`.

    Returns whichever of the two then has the restored value.
    """
    if type(own) is not type(new):
        return new
    if isinstance(own, list):
        own[:] = new
    elif isinstance(own, dict):
        # Only arrays are filled in place. Two entries may refer to the same list, and filling it
        # would give both the same value, although different ones were saved.
        arrays = {n: e for n, e in own.items() if isinstance(e, np.ndarray | torch.Tensor)}
        entries = {name: _refilled(arrays.get(name), each) for name, each in new.items()}
        own.clear()
        for name, each in entries.items():
            own[name] = each
    elif (
        isinstance(own, np.ndarray)
        and (own.shape, own.dtype) == (new.shape, new.dtype)
        and own.flags.writeable
    ):
        own[...] = new
    elif isinstance(own, torch.Tensor) and (own.shape, own.dtype) == (new.shape, new.dtype):
        own.detach().copy_(new)
    else:
        return new
    return own
