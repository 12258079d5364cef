"""Moves stored values into the caller's own containers, once a get has read them.

A *placeholder* is any part of a destination that is neither a tensor nor a stateful object: a `0`,
a list of losses, or a dict whose keys cannot be paths. It is read as a new value. But the caller
may hold other references into it, so dicts keep their identity and tensors inside are filled.
"""

import copy
from collections import OrderedDict
from collections.abc import Iterator, Mapping, MutableMapping
from typing import Any

import numpy as np
import torch

from meshstore._tensors.dtensor.tensors import PLAIN_TYPES
from meshstore._tensors.values.dtypes import can_cast, overflows
from meshstore._tensors.values.tree import Node, holds_tensor
from meshstore_core.schema import Kind, Path

from .objects import PerRank


def unfillable_tensor(own: Any, new: Any) -> torch.Tensor | None:
    """Return a tensor in a placeholder that what is at its place in the new value cannot fill."""
    for tensor, new_value in _tensor_pairs(own, new):
        if not _can_fill(tensor, new_value):
            return tensor
    return None


def _tensor_pairs(own: Any, new: Any) -> Iterator[tuple[torch.Tensor, Any]]:
    if isinstance(own, torch.Tensor):
        yield own, new
    elif holds_tensor(own):
        new_items = _items(new)
        for name, value in _items(own).items():
            yield from _tensor_pairs(value, new_items.get(name))


def _items(container: object) -> Mapping[Any, Any]:
    if isinstance(container, list | tuple):
        return dict(enumerate(container))
    return container if isinstance(container, Mapping) else {}


def _can_fill(own: torch.Tensor, new: object) -> bool:
    """Whether `own.copy_(new)` would leave it with the new value."""
    if type(own) not in PLAIN_TYPES or not isinstance(new, torch.Tensor) or own.shape != new.shape:
        return False
    if own.dtype is new.dtype:
        return True
    return can_cast(new.dtype, own.dtype) and own.itemsize > 1 and not overflows(new, own.dtype)


class Adopter:
    """Gives new values the identity and the types of the placeholders that they replace.

    Args:
        in_place: Whether the placeholders may be changed. Those in an object's state dict may not,
            as they can be the object's own, which its `load_state_dict` expects to find as it was.
            It requires that `unfillable_tensor` has found none.
        refills: Whether lists and NumPy arrays keep their identity too, as in a restore.
    """

    def __init__(self, *, in_place: bool, refills: bool = False) -> None:
        self._in_place = in_place
        self._refills = refills
        self._used: set[int] = set()  # the same container may stand in several places

    def adopt(self, own: Any, new: Any, has_int_keys: bool = False) -> Any:
        """Return `new`, or `own` with its contents. DCP's int keys, saved as str, become ints."""
        if self._in_place:  # also where the stored containers are of other types, and replace them
            for tensor, values in _tensor_pairs(own, new):
                tensor.detach().copy_(values)
        return self._merged(own, new, has_int_keys)

    def _merged(self, own: Any, new: Any, has_int_keys: bool = False) -> Any:
        if isinstance(own, torch.Tensor):
            return own if self._in_place else new
        if isinstance(own, np.ndarray) and type(new) is type(own):
            is_alike = (own.shape, own.dtype) == (new.shape, new.dtype) and own.flags.writeable
            if not (self._refills and is_alike and self._claim(own)):
                return new
            own[...] = new
            return own
        if isinstance(own, list | tuple) and type(new) is type(own):
            return self._sequence(own, new)
        if isinstance(own, MutableMapping) and isinstance(new, dict):
            return self._mapping(own, new, has_int_keys)
        return new

    def _claim(self, own: object) -> bool:
        is_free = self._in_place and id(own) not in self._used
        self._used.add(id(own))
        return is_free

    def _sequence(self, own: Any, new: Any) -> Any:
        has_parts = holds_tensor(own) or any(isinstance(item, Mapping) for item in own)
        if has_parts:
            adopted = list(map(self._merged, own, new))
            new = _like(new, [*adopted, *new[len(own) :]])
        if isinstance(own, list) and (has_parts or self._refills) and self._claim(own):
            own[:] = new
            return own
        return new

    def _mapping(self, own: Any, new: Any, has_int_keys: bool) -> Any:
        own_names = list(own.keys())
        is_plain = type(new) in (dict, OrderedDict)
        if not isinstance(own, dict) and all(type(name) is str for name in own_names):
            return new  # such as an empty TensorDict
        if not is_plain and type(own) is not type(new):
            return new
        spelled = {str(name): name for name in own_names}
        has_int_keys |= bool(own_names) and all(type(name) is int for name in own_names)
        entries = {}
        for name, value in new.items():
            if isinstance(name, str) and name not in own and not self._refills:
                if has_int_keys and name.removeprefix("-").isdecimal():
                    name = int(name)
                else:
                    name = spelled.get(name, name)
            entries[name] = self._merged(own[name], value) if name in own else value
        for name, value in own.items():
            if type(value) is dict and not value and not self._refills:
                entries.setdefault(name, value)  # DCP saves no trace of an empty dict
        target = own if self._claim(own) else copy.copy(own)
        target.clear()
        for name, value in entries.items():
            target[name] = value
        if hasattr(new, "_metadata") and isinstance(target, OrderedDict):
            target._metadata = new._metadata  # type: ignore[attr-defined]
        return target


def replace_leaves(
    nodes: list[Node], leaves: dict[Path, object], marked: Mapping[Path, PerRank[Any]]
) -> Any:
    """Write `leaves` into the flattened value's own containers. Read-only ones are rebuilt."""
    changes: dict[Path, dict[Any, object]] = {}
    for path, kind, value in reversed(nodes):
        new = leaves.get(path, value)
        if path in changes:
            new = _edited(value, kind, changes.pop(path))
        if path == nodes[0].path:
            return new
        if path in marked:
            marked[path].value = new
        elif new is not value:
            changes.setdefault(path[:-1], {})[path[-1]] = new


def _edited(container: Any, kind: Kind | None, edits: dict[Any, object]) -> Any:
    if kind is Kind.TUPLE:
        return _like(container, [edits.get(index, item) for index, item in enumerate(container)])
    if not isinstance(container, list | MutableMapping):
        container = dict(container)
    for name, value in edits.items():
        container[name] = value
    return container


def _like(sequence: Any, items: list[Any]) -> Any:
    if hasattr(sequence, "_make"):  # a namedtuple
        return sequence._make(items)
    return items if isinstance(sequence, list) else tuple(items)
