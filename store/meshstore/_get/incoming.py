"""Matches what a get asks for with what a version holds."""

import warnings
from collections.abc import Callable, Iterator
from typing import Any

import torch
from msgspec import Struct

from meshstore_core.errors import InvalidTypeError, InvalidValueError, NotFoundError
from meshstore_core.regions import Layout
from meshstore_core.schema import METADATA, Kind, Path, entry_name, label

from .._dtensor.tensors import Local, Unwrapper
from .._values.shares import unwrap, with_box
from .._values.tree import Node, replace_leaves, unflatten
from .entries import EntryName, find_entry
from .filling import Filling, check_writable
from .mapper import Mapper, NameMapping
from .snapshot import Held

Result = Callable[[], Any]  # gives the value once the filling has run


class Ready(Struct, gc=False):
    """A `Result` that is known before the filling runs."""

    value: object

    def __call__(self) -> object:
        return self.value


class Want:
    """One key of a get, and the caller's destination for it."""

    def __init__(
        self,
        key: str,
        nodes: list[Node] | None = None,
        *,
        box: Layout | None = None,
        entry: EntryName | None = None,
        strict: bool = True,
        is_state_dict: bool = False,
        mapping: NameMapping | None = None,
    ) -> None:
        self.key = key
        self.nodes = nodes
        self.unread: list[Path] = []  # the destination's entries that the version lacks
        self._box = box
        self._entry = entry
        self._strict = strict
        self._is_state_dict = is_state_dict
        self._mapper = None if mapping is None else Mapper(key, mapping)
        self._locals: dict[Path, list[Local]] = {}

    def unwrap(self, unwrappers: list[Unwrapper]) -> None:
        """Find each played rank's share of the destination's tensors."""
        for path, kind, value in self.nodes or ():
            if kind is None:
                found = [unwrap(unwrapper, self.key, path, value) for unwrapper in unwrappers]
                if self._box is not None:
                    found = [with_box(local, self._box, label(self.key)) for local in found]
                for local in found:
                    check_writable(local.tensor, self.key, path)
                self._locals[path] = found

    def tensors(self) -> Iterator[torch.Tensor]:
        """The plain tensors to fill."""
        return (local.tensor for shares in self._locals.values() for local in shares)

    @property
    def is_outside_mesh(self) -> bool:
        return () in self._locals and all(local.coordinate is None for local in self._locals[()])

    def bind(self, candidates: list[Held], filling: Filling) -> Result:
        held, root = self.locate(candidates)
        alike = held.contents.entries[root].alike
        if self._is_state_dict and alike.kind not in (Kind.DICT, Kind.ORDERED_DICT):
            raise InvalidTypeError(
                f"{label(self.key)} holds {alike.description}, not a state dict; use ts.get"
            )
        if self.nodes is None:
            if self._box is None and alike.kind < 0:
                return fresh_value(held, root, filling)
            tensor = filling.new_tensor(held, root, self._box)
            return Ready(tensor)
        if self.nodes[0].kind is None:
            for local in self._locals[()]:
                filling.into(held, root, local)
            return Ready(self.nodes[0].value)
        return self._bind_tree(self.nodes, held, root, filling)

    def locate(self, candidates: list[Held]) -> tuple[Held, Path]:
        """The version and the entry that the key, and `entry=`, name."""
        if candidates[0].manifest.key == self.key:
            if self._entry is None:
                return candidates[0], ()
            options = [(candidates[0], self._entry)]
        elif self._entry is None:
            options = [(held, self.key[len(held.manifest.key) + 1 :]) for held in candidates]
        else:
            raise NotFoundError(f"{label(self.key)} is not in the store; ts.keys() lists what is.")
        return find_entry(options, self.key)

    def _bind_tree(self, nodes: list[Node], held: Held, root: Path, filling: Filling) -> Result:
        entries = held.contents.entries
        results: dict[Path, Result] = {}
        used: set[Path] = set()
        self.unread = missing = []
        leaves = [node for node in nodes if _is_leaf(node.path, node.kind)]
        mapper = self._mapper
        if mapper and self._strict:
            mapper.check_names([node.path for node in leaves])
        for path, kind, _ in leaves:
            recipe = mapper.recipe(path) if mapper else None
            if mapper and recipe is not None and kind is None:
                sources = mapper.fill(held, path, recipe, self._locals[path], filling)
                used.update(sources)
                missing += [] if sources else [path]
                continue
            source: Path | None = root + path
            if mapper and recipe is not None:
                source = mapper.renamed(held, path, recipe)
            if source is None or source not in entries:
                missing.append(path)
            elif kind is None:
                for local in self._locals[path]:
                    filling.into(held, source, local)
                used.add(source)
            else:  # a placeholder takes whatever is there
                results[path] = fresh_value(held, source, filling)
                used.update(held.contents.below(source))
        missing[:] = [path for path in missing if not self._is_filled_by_tie(path, filling)]
        if self._strict:
            stored = (p for p in held.contents.below(root) if _is_leaf(p, entries[p].alike.kind))
            unexpected = [path[len(root) :] for path in stored if path not in used]
            if missing or unexpected:
                absent = [name for path in missing for name in self._stored_names(path)]
                raise _mismatch(self.key, absent, list(map(entry_name, unexpected)))
        elif leaves and len(missing) == len(leaves):
            example = next((p for p in entries if p and _is_leaf(p, entries[p].alike.kind)), ())
            warnings.warn(
                f"{label(self.key)}: no name matches, so nothing was read. The destination has "
                f"{entry_name(missing[0])!r}; the store has {entry_name(example)!r}.",
                stacklevel=6,
            )
        return lambda: replace_leaves(nodes, {path: get() for path, get in results.items()})

    def _is_filled_by_tie(self, path: Path, filling: Filling) -> bool:
        """Hugging Face checkpoints leave out a head that is tied to the embedding."""
        return path in self._locals and all(map(filling.fills, self._locals[path]))

    def _stored_names(self, path: Path) -> list[str]:
        return self._mapper.stored_names(path) if self._mapper else [entry_name(path)]


def fresh_value(held: Held, root: Path, filling: Filling) -> Result:
    """A new copy of the value at `root`."""
    nodes = []
    for path in held.contents.below(root):
        kind = held.contents.entries[path].alike.kind
        if kind >= 0:
            nodes.append(Node(path, None, filling.new_tensor(held, path)))
        else:
            value = filling.new_object(held, path) if kind == Kind.OBJECT else None
            nodes.append(Node(path, Kind(kind), value))
    return lambda: unflatten(Node(p, kind, filling.resolve(value)) for p, kind, value in nodes)


def _is_leaf(path: Path, kind: int | None) -> bool:
    return (kind is None or kind >= Kind.OBJECT) and path[-1:] != (METADATA,)


def _mismatch(key: str, missing: list[str], unexpected: list[str]) -> InvalidValueError:
    def listed(names: list[str]) -> str:
        more = f" and {len(names) - 50} more" if len(names) > 50 else ""
        return f"{names[:50]}{more}"

    return InvalidValueError(
        f"{label(key)} does not match the destination. Missing from the store: {listed(missing)}. "
        f"Unexpected, with no destination: {listed(unexpected)}. Pass strict=False to read the "
        "names that match, or mapping= to rename."
    )


def destination_tensors(wants: list[Want]) -> list[torch.Tensor]:
    return [value for want in wants for _, kind, value in want.nodes or () if kind is None]
