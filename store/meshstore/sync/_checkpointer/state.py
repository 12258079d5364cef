"""A training state as a state dict to put, and as a destination to get into.

The stored form must not depend on the mesh. So a module's names lose what its wrappers added, an
optimizer's state goes by its parameters' names, and each rank's `PerRank` value gets an entry of
its own: `{"data": PerRank(x)}` on rank 1 of 4 is `{"data": {"__ranks__": 4, "rank1": x}}`.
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

    Each rank's value is saved, and goes back to the rank of the same number. On another number of
    ranks, a warning says which got nothing and which saved ones went unused.

    Args:
        value: A live object such as a data loader, a random generator of torch, NumPy or Python,
            a tensor, or a plain value. A restore fills it, or replaces the attribute `value`.

    Example:
        >>> state = {"data": ts.PerRank(loader), "random": ts.PerRank(torch.default_generator)}
    """

    def __init__(self, value: Value) -> None:
        self.value = value

    def __repr__(self) -> str:
        return f"PerRank({self.value!r})"


class _Generator(NamedTuple):
    """A random generator as a live object."""

    get: Callable[[], Any]
    set: Callable[[Any], object]

    def state_dict(self) -> dict[str, Any]:
        return {"state": self.get()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.set(state["state"])


def _live(value: Any) -> Any:
    """The object whose state dict stands for a value. None for a value that is just data."""
    if isinstance(value, torch.Generator | np.random.RandomState) or value is np.random:
        return _Generator(value.get_state, value.set_state)
    if isinstance(value, random.Random) or value is random:
        return _Generator(value.getstate, value.setstate)
    if isinstance(value, np.random.Generator):
        bits = value.bit_generator
        return _Generator(lambda: bits.state, lambda state: setattr(bits, "state", state))
    while isinstance(value, nn.Module):
        if isinstance(value, nn.parallel.DistributedDataParallel | nn.DataParallel):
            value = value.module
        elif (compiled := dict(value.named_children()).get("_orig_mod")) is not None:
            value = compiled
        else:
            break
    return value if is_stateful(value) else None


def _is_special(value: object) -> bool:
    return isinstance(value, PerRank) or _live(value) is not None


def _children(value: object) -> list[tuple[Any, Any]]:
    if isinstance(value, Mapping):
        return list(value.items())
    return list(enumerate(value)) if isinstance(value, list | tuple) else []


def _opens(path: Path, value: object) -> bool:
    """Whether a value that is not live itself is a container of live objects or of tensors.

    It raises for one that hides a live object, as a restore would replace it and fill nothing.
    """
    children = _children(value)
    if children and all(type(name) in (str, int) for name, _ in children):
        return any(isinstance(each, torch.Tensor) or _hides_live(each) for each in walk(value))
    if not isinstance(value, torch.Tensor) and any(map(_hides_live, walk(value))):
        raise InvalidTypeError(
            f"{entry_name(path)!r} is a {type(value).__name__} with a live object or a parameter "
            "in it. Hold those in lists, tuples, or dicts whose keys are str or int."
        )
    return False


def _hides_live(value: object) -> bool:
    """Whether it is a live object or a parameter, or has one as an attribute."""
    is_bare = isinstance(value, torch.Tensor | type | ModuleType) or _is_special(value)
    inside = [value] if is_bare else walk(getattr(value, "__dict__", None))
    return any(_is_special(each) or isinstance(each, nn.Parameter) for each in inside)


def _like(container: object, children: dict[Any, Any]) -> Any:
    if isinstance(container, Mapping):
        return children
    return (tuple if isinstance(container, tuple) else list)(children.values())


# To put


class StoredForm(NamedTuple):
    state_dict: dict[Any, Any]
    per_rank: list[Path]
    optimizers: dict[Path, dict[str, Any]]  # those that go by name
    broadcast: set[Path]  # DDP's buffers, which differ until it next sends rank 0's to all


def stored_form(state: Mapping[Any, Any], rank: int, size: int) -> StoredForm:
    form, modules = StoredForm({}, [], {}, set()), _modules(state)

    def convert(path: Path, value: Any) -> Any:
        if isinstance(value, PerRank):
            form.per_rank.append(path)
            own = convert((*path, f"rank{rank}"), value.value)
            if any(map(is_dtensor, walk(own))):
                raise InvalidTypeError(
                    f"{entry_name(path)!r} holds DTensors, which know what each rank has. Leave "
                    "PerRank out, and give pipeline stages' parameters different names."
                )
            return {RANKS: size, f"rank{rank}": own}
        if (live := _live(value)) is None:
            if not _opens(path, value):
                return value
            return _like(value, {n: convert((*path, n), each) for n, each in _children(value)})
        if isinstance(live, nn.Module):
            if any(getattr(each, "broadcast_buffers", False) for each in value.modules()):
                form.broadcast.update((*path, unwrapped_name(n)) for n, _ in live.named_buffers())
            return _module_form(live)
        own = live.state_dict()
        if isinstance(live, torch.optim.Optimizer) and (named := _by_name(live, own, modules)):
            form.optimizers[path] = own = named
        if any(isinstance(each, PerRank) for each in walk(own)):
            raise InvalidTypeError(
                f"{entry_name(path)!r} has a PerRank inside its state_dict(), where it marks "
                "nothing. Make that value an entry of the state itself."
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
            found.append(_live(each))
    return found


def _module_form(module: nn.Module) -> Any:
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
    """An optimizer's state dict with names for its numbers. None unless each has just one."""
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
    """`param_groups` as a dict, in which those of different pipeline stages unite."""
    return {
        xxhash.xxh3_64_hexdigest(ascii((at, group["params"])).encode()): group
        for at, group in enumerate(groups)
    }


# To get


class Target:
    """The user's state as the destination of a get from a step with these contents."""

    def __init__(self, what: str, state: Mapping[Any, Any], rank: int, contents: Contents) -> None:
        self.per_rank: dict[Path, set[int]] = {}  # the state's, with the ranks that saved each
        self.statefuls: dict[Path, Any] = {}  # live objects that are no module and no optimizer
        self._what, self._state, self._rank, self._contents = what, state, rank, contents
        self._marked = {path[:-1] for path in contents.entries if path[-1:] == (RANKS,)}
        self._above_marked = {at[:depth] for at in self._marked for depth in range(len(at))}
        self.destination = {name: self._convert((name,), each) for name, each in state.items()}

    def adopt(self, filled: dict[Any, Any]) -> None:
        """Put the plain values that the get has read into the user's own containers."""
        self._adopted((), self._state, filled)

    def unsharded_optimizers(self, states: dict[Path, Any]) -> list[Warning]:
        """Only a live optimizer shows how state that it does not have yet is to be sharded."""
        if not any(is_dtensor(p) for each in _modules(self._state) for p in each.parameters()):
            return []
        found = states | {(name,): each for name, each in self._state.items() if not _live(each)}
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
                "without PerRank, so leave it out" if is_marked else "as PerRank, so wrap it in one"
            )
            raise InvalidValueError(f"{self._what}: {entry_name(path)!r} was saved {how} here too")
        if is_marked:
            names = (str(at[-1]) for at in self._contents.children.get(path, ()))
            saved = self.per_rank[path] = {int(name[4:]) for name in names if name != RANKS}
            if self._rank not in saved:
                return {RANKS: None}
            name = f"rank{self._rank}"
            return {name: self._convert((*path, name), value.value)}
        if (live := _live(value)) is not None:
            if not isinstance(live, nn.Module | torch.optim.Optimizer):
                self.statefuls[path] = live
            return live
        if self._is_opened(path, value):
            return _like(
                value, {n: self._convert((*path, n), each) for n, each in _children(value)}
            )
        # With no tensor to fill it takes all that is stored, however that has grown.
        return value if isinstance(value, torch.Tensor) else None

    def _is_opened(self, path: Path, value: object) -> bool:
        return (
            not path or _opens(path, value) or bool(path in self._above_marked and _children(value))
        )

    def _adopted(self, path: Path, own: Any, filled: Any) -> Any:
        if isinstance(own, PerRank):
            if (name := f"rank{self._rank}") in filled:
                own.value = self._adopted((*path, name), own.value, filled[name])
            return own
        if isinstance(own, torch.Tensor) or _live(own) is not None:
            return own
        if not self._is_opened(path, own):
            return _refilled(own, filled)
        pairs = [
            (n, each, self._adopted((*path, n), each, filled[n])) for n, each in _children(own)
        ]
        changed = {name: new for name, old, new in pairs if new is not old}
        if changed and not isinstance(own, MutableMapping | list):
            if not path:
                raise InvalidTypeError(f"{self._what}: the state is read-only; pass a dict")
            new = _like(own, {name: each for name, _, each in pairs})
            return own._make(new) if hasattr(own, "_make") else new
        for name, each in changed.items():
            own[name] = each
        return own


def _refilled(own: Any, new: Any) -> Any:
    """A stored value in the container that it replaces, which the user may hold elsewhere too."""
    if type(own) is not type(new):
        return new
    if isinstance(own, list):
        own[:] = new
    elif isinstance(own, dict):
        # Only arrays are filled: two entries may hold one list, and must not end up equal.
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
