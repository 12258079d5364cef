"""Nested containers as flat entries, and back."""

from collections import OrderedDict
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import torch

from meshstore_core.errors import InvalidTypeError, InvalidValueError
from meshstore_core.limits import MAX_ENTRIES, MAX_NESTING
from meshstore_core.schema import METADATA, Kind, Path, label


class Node(NamedTuple):
    path: Path
    kind: Kind | None  # None for a tensor
    value: Any


def flatten(key: str, value: object, *, is_state_dict: bool) -> list[Node]:
    """Depth first. What holds no tensor stays one object, unless it is a state dict."""
    if isinstance(value, torch.Tensor):
        return [Node((), None, value)]
    if not is_state_dict and not _holds(value, torch.Tensor):
        return [Node((), Kind.OBJECT, value)]
    if is_state_dict and not (isinstance(value, Mapping) and _has_plain_keys(value)):
        raise InvalidTypeError(
            f"{label(key)}: a state dict is a mapping with str or int keys; this "
            f"{type(value).__name__} is not. Pass module.state_dict(), or use ts.put."
            + (" None needs an earlier put with direct_rdma=True." if value is None else "")
        )
    nodes: list[Node] = []
    _visit(key, (), value, is_state_dict, nodes)
    return nodes


def _visit(key: str, path: Path, value: Any, is_state_dict: bool, nodes: list[Node]) -> None:
    kind = None if isinstance(value, torch.Tensor) else _kind(value, is_state_dict, not path)
    is_leaf = kind is None or kind is Kind.OBJECT
    if len(path) > MAX_NESTING or len(nodes) + (0 if is_leaf else len(value)) >= MAX_ENTRIES:
        raise InvalidValueError(
            f"{label(key, path[:4])}: a value has at most {MAX_ENTRIES:,} entries, nested at "
            f"most {MAX_NESTING} deep. Split it over several keys, and remove any cycle."
        )
    nodes.append(Node(path, kind, value))
    if is_leaf:
        return
    for name, child in value.items() if isinstance(value, Mapping) else enumerate(value):
        _visit(key, (*path, name), child, is_state_dict, nodes)
    if kind is Kind.ORDERED_DICT and hasattr(value, "_metadata"):
        nodes.append(Node((*path, METADATA), Kind.OBJECT, value._metadata))


def unflatten(nodes: Iterable[Node]) -> Any:
    """The inverse of `flatten`. The first node is the root, and parents come before children."""
    ordered = list(nodes)
    children: dict[Path, list[Node]] = {}
    for node in ordered[1:]:
        children.setdefault(node.path[:-1], []).append(node)
    return _build(ordered[0], children)


def replace_leaves(nodes: list[Node], leaves: dict[Path, object]) -> Any:
    """Put `leaves` into the flattened value's own containers; only tuples are made anew."""
    changes: dict[Path, dict[Any, object]] = {}
    for path, kind, value in reversed(nodes):
        new = leaves.get(path, value)
        if edits := changes.pop(path, None):
            new = list(value) if kind is Kind.TUPLE else value
            for name, child in edits.items():
                new[name] = child
            new = tuple(new) if kind is Kind.TUPLE else new
        if not path:
            return new
        if new is not value:
            changes.setdefault(path[:-1], {})[path[-1]] = new


def walk(value: object) -> Iterator[object]:
    """Everything in nested containers, whatever their keys, depth or cycles."""
    stack, seen = [value], set()
    while stack:
        found = stack.pop()
        yield found
        if isinstance(found, list | tuple | Mapping) and id(found) not in seen:
            seen.add(id(found))
            children = found.values() if isinstance(found, Mapping) else found
            stack.extend(child for child in children if type(child) not in _SCALARS)


_SCALARS = frozenset({int, float, str, bool, bytes, type(None)})


def _holds(value: object, types: type | tuple[type, ...]) -> bool:
    return any(isinstance(found, types) for found in walk(value))


def _has_plain_keys(mapping: Mapping[Any, Any]) -> bool:
    return all(
        (type(name) is str and name != METADATA) or (type(name) is int and abs(name) < 2**63)
        for name in mapping
    )


def _kind(value: Any, is_state_dict: bool, is_root: bool) -> Kind:
    if type(value) in _SCALARS:
        return Kind.OBJECT
    if type(value) in (list, tuple):
        if _holds(value, (torch.Tensor, dict)):
            return Kind.LIST if type(value) is list else Kind.TUPLE
    elif isinstance(value, Mapping) and _has_plain_keys(value):
        # Other mappings lose their type as entries, which is worth it only to reach their tensors.
        is_exact = type(value) in (dict, OrderedDict)
        if is_exact or (is_state_dict and (is_root or _holds(value, torch.Tensor))):
            return Kind.ORDERED_DICT if isinstance(value, OrderedDict) else Kind.DICT
    return Kind.OBJECT


def _build(node: Node, children: dict[Path, list[Node]]) -> Any:
    if node.kind is None or node.kind is Kind.OBJECT:
        return node.value
    items = {child.path[-1]: _build(child, children) for child in children.get(node.path, ())}
    if node.kind in (Kind.LIST, Kind.TUPLE):
        values = [items[index] for index in range(len(items))]
        return values if node.kind is Kind.LIST else tuple(values)
    metadata = items.pop(METADATA, None)
    if node.kind is Kind.DICT:
        return items
    ordered: Any = OrderedDict(items)
    if metadata is not None:
        ordered._metadata = metadata
    return ordered
