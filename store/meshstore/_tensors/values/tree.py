"""Flattens nested containers into a list of nodes, and rebuilds them.

`{"model": {"w": tensor}, "step": 3}` becomes four nodes, parents first:

    ()              DICT
    ("model",)      DICT
    ("model", "w")  a tensor
    ("step",)       OBJECT

Each node becomes one entry of the stored value. An `OBJECT` is pickled whole. That includes any
container that cannot be rebuilt from paths, such as a dict with tuples for keys, or a namedtuple.
"""

from collections import OrderedDict
from collections.abc import Callable, Container, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import torch

from meshstore_core.errors import InvalidTypeError, InvalidValueError
from meshstore_core.limits import MAX_ENTRIES, MAX_NESTING
from meshstore_core.schema import CODES, METADATA, Kind, Path, label

SCALARS = frozenset({int, float, str, bool, bytes, type(None)})
RANKS = "__ranks__"  # marks an entry of a step that is kept for each rank


class Node(NamedTuple):
    path: Path
    kind: Kind | None  # None for a tensor
    value: Any


class Flat(NamedTuple):
    """A flattened value, as a put takes it."""

    nodes: list[Node]
    # The entries that may differ between ranks, as torch itself takes them from the first.
    from_first_rank: frozenset[Path] = frozenset()


def owner(path: Path, roots: Container[Path]) -> Path | None:
    """Return the innermost of `roots` that is the path or contains it, if any."""
    for depth in range(len(path), -1, -1):
        if path[:depth] in roots:
            return path[:depth]
    return None


def _never(value: object) -> bool:
    return False


def flatten(
    key: str,
    value: object,
    *,
    is_state_dict: bool,
    opens: Callable[[object], bool] = _never,
    is_step: bool = False,
) -> list[Node]:
    """List a value's nodes, depth first.

    A value that holds no tensor stays one object, unless it is a state dict. Objects for which
    `opens` is true count like tensors in that: the containers around them are flattened, so that
    each gets a node of its own.

    `is_step` is for a `Checkpointer`'s state. That always comes back into the caller's own
    containers, so a namedtuple can be flattened too, although its class is not stored.
    """
    if isinstance(value, torch.Tensor):
        return [Node((), None, value)]
    flattener = _Flattener(key, is_state_dict, opens, is_step)
    if not is_state_dict and not flattener.holds(value, torch.Tensor):
        return [Node((), Kind.OBJECT, value)]
    if is_state_dict and not (isinstance(value, Mapping) and flattener.has_plain_keys(value)):
        raise InvalidTypeError(
            f"{label(key)}: a state dict is a module, or a mapping whose keys are ordinary strings "
            f"or 64-bit ints; this {type(value).__name__} is not. Nest it in a dict, or use ts.put "
            "and ts.get for other values."
            + (" None needs an earlier put with direct_rdma=True." if value is None else "")
        )
    flattener.visit((), value)
    return flattener.nodes


def flatten_at(
    key: str,
    path: Path,
    value: object,
    opens: Callable[[object], bool] = _never,
    is_step: bool = False,
) -> list[Node]:
    """Flatten one entry of a state dict, such as what some object's `state_dict()` returned."""
    if isinstance(value, torch.Tensor):
        return [Node(path, None, value)]
    flattener = _Flattener(key, True, opens, is_step)
    flattener.visit(path, value)
    return flattener.nodes


class _Flattener:
    def __init__(
        self, key: str, is_state_dict: bool, opens: Callable[[object], bool], is_step: bool
    ) -> None:
        self.nodes: list[Node] = []
        self._key = key
        self._is_state_dict = is_state_dict
        self._opens = opens
        self._is_step = is_step

    def holds(self, container: object, types: type | tuple[type, ...]) -> bool:
        return any(isinstance(item, types) or self._opens(item) for item in walk(container))

    def has_plain_keys(self, mapping: Mapping[Any, Any]) -> bool:
        """Whether every key can be part of a path: a str that is not reserved, or a 64-bit int."""
        names = set(mapping.keys())
        if METADATA in names or CODES in names or (self._is_step and RANKS in names):
            return False
        types = set(map(type, names))
        if int in types and any(abs(name) >= 2**63 for name in names if type(name) is int):
            return False
        return types <= {str, int}

    def visit(self, path: Path, value: Any) -> None:
        nodes = self.nodes
        kind = self._kind(value, is_root=not path)
        nodes.append(Node(path, kind, value))
        if kind is Kind.OBJECT:
            return
        # A `TensorDict` is a mapping, but its length and its iteration are over its batch.
        children = list(value.items() if isinstance(value, Mapping) else enumerate(value))
        if len(path) + bool(children) > MAX_NESTING or len(nodes) + len(children) > MAX_ENTRIES:
            raise InvalidValueError(
                f"{label(self._key, path[:4])}: a value has at most {MAX_ENTRIES:,} entries, "
                f"nested at most {MAX_NESTING} deep. Split it over several keys, and remove any "
                "cycle."
            )
        for name, child in children:
            if isinstance(child, torch.Tensor):
                nodes.append(Node((*path, name), None, child))
            else:
                self.visit((*path, name), child)
        if kind is Kind.ORDERED_DICT and hasattr(value, "_metadata"):
            nodes.append(Node((*path, METADATA), Kind.OBJECT, value._metadata))

    def _kind(self, value: Any, is_root: bool) -> Kind:
        """Return the kind of container to flatten the value as, or `OBJECT` to pickle it whole."""
        if type(value) in SCALARS or self._opens(value):
            return Kind.OBJECT
        if type(value) in (list, tuple):
            if self.holds(value, (torch.Tensor, dict)):
                return Kind.LIST if type(value) is list else Kind.TUPLE
        elif isinstance(value, list | tuple):
            if self._is_step and self.holds(value, torch.Tensor):
                return Kind.LIST if isinstance(value, list) else Kind.TUPLE
        elif isinstance(value, Mapping) and self.has_plain_keys(value):
            # Any other mapping comes back as a plain dict, so it is flattened only if it is the
            # state dict itself or holds tensors.
            is_exact = type(value) in (dict, OrderedDict)
            if is_exact or (self._is_state_dict and (is_root or self.holds(value, torch.Tensor))):
                return Kind.ORDERED_DICT if isinstance(value, OrderedDict) else Kind.DICT
        return Kind.OBJECT


def unflatten(nodes: Iterable[Node]) -> Any:
    """The inverse of `flatten`. The first node is the root, and parents come before children."""
    ordered = list(nodes)
    children: dict[Path, list[Node]] = {}
    for node in ordered[1:]:
        children.setdefault(node.path[:-1], []).append(node)
    return _build(ordered[0], children)


def walk(value: object) -> Iterator[object]:
    """Yield everything in nested containers, whatever their keys, depth or cycles.

    Scalars inside containers are skipped.
    """
    stack = [value]
    seen = set()
    while stack:
        item = stack.pop()
        yield item
        if isinstance(item, list | tuple | Mapping) and id(item) not in seen:
            seen.add(id(item))
            children = item.values() if isinstance(item, Mapping) else item
            stack.extend(child for child in children if type(child) not in SCALARS)


def holds_tensor(value: object) -> bool:
    return any(isinstance(item, torch.Tensor) for item in walk(value))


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
