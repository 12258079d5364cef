"""Pairs the entries of a destination with those of a stored version.

Each leaf of the destination looks for its stored entry in this order:

1. what `mapping=` says;
2. the entry with the same path;
3. the one entry with the same dotted name, ignoring what torch's module wrappers add to names. This
   also lets the key `2` find the `"2"` that DCP saved.

A tensor is filled in place. Any other leaf is a placeholder, and is replaced by the stored value.
So is a container that has nothing to fill in place. Whatever is left over on either side is a
mismatch, and `strict` decides whether that raises.
"""

from collections.abc import Collection, Mapping
from typing import Any, Literal, NamedTuple

from meshstore._tensors.dtensor.tensors import PLAIN_TYPES, Local
from meshstore._tensors.get.aliases import memory_key
from meshstore._tensors.get.mismatch import Mismatch
from meshstore._tensors.get.names import (
    NameMapping,
    find_entry,
    mapped_container,
    paths_named,
    recipe_for,
    unknown_names,
)
from meshstore._tensors.get.reads import ReadCollector, Result
from meshstore._tensors.get.source import HeldVersion
from meshstore._tensors.values.tree import Node, owner
from meshstore_core.errors import InvalidTypeError, InvalidValueError
from meshstore_core.planner.mapping import Recipe, stored_names
from meshstore_core.regions import Shape
from meshstore_core.schema import METADATA, Kind, Path, entry_name, label, unwrapped_name

from .stateful import StatefulLoader, Take

Strictness = bool | Literal["destination"]


class Taken(NamedTuple):
    """A placeholder, its stored entry, and that entry's value once the reads have run."""

    node: Node
    source: Path
    result: Result


class Match:
    """Pairs the entries of one destination with those of one version."""

    def __init__(
        self,
        key: str,
        collector: ReadCollector,
        held: HeldVersion,
        root: Path,
        nodes: list[Node],
        shares: dict[Path, list[Local]],
        moved: dict[Path, Path],
    ) -> None:
        self.missing: list[Path] = []  # the destination's leaves that found no stored entry
        self.taken: list[Taken] = []
        self._key, self._collector, self._held, self._root = key, collector, held, root
        self._nodes, self._shares, self._moved = nodes, shares, moved
        self._entries = held.contents.entries
        self._recipes: dict[Path, Recipe] = {}
        self.used: set[Path] = set()  # the stored entries that some leaf reads
        self._by_path: dict[Path, Node] = {}

    def run(
        self,
        mapping: NameMapping | None,
        strict: Strictness,
        loaders: dict[Path, StatefulLoader],
        is_step: bool,
    ) -> None:
        """Go through the destination, parents first, and add a read for each leaf that matches.

        With `is_step`, every container that has nothing to fill in place is replaced whole.
        """
        if mapping is not None:
            leaves = (n for n in self._nodes if is_leaf(*n[:2]) and type(n.value) is not Take)
            found = {node.path: recipe_for(mapping, node.path) for node in leaves if node.path}
            self._recipes = {path: each for path, each in found.items() if each is not None}
            for path, kind, value in self._nodes:
                is_empty = path and kind not in (None, Kind.OBJECT) and not _names(value)
                if is_empty and (source := mapped_container(self._held, mapping, path)):
                    self._moved = self._moved | {path: source}
        recipes, used = self._recipes, self.used
        into, held, shares = self._collector.into, self._held, self._shares
        fixed, replaced = None, None
        for node in self._nodes:
            path, kind, _ = node
            if replaced is not None and _is_in(path, replaced):
                continue
            if kind is None:
                if recipes and path in recipes:
                    self._fill_by_recipe(path, recipes[path])
                elif (source := self._source(path)) is not None:
                    for share in shares[path]:
                        into(held, source, share, path)
                    used.add(source)
                else:
                    self.missing.append(path)
            elif kind is Kind.OBJECT:
                if path[-1:] != (METADATA,):
                    self._take(node)
            elif path or () in loaders:
                fixed = self._fixed_containers(loaders) if fixed is None else fixed
                if path in fixed:
                    continue
                is_stateful_entry = owner(path, loaders) is not None
                if is_step or self._takes_all(node, strict is True, is_stateful_entry):
                    self._take(node)
                    replaced = path
        self.missing = [path for path in self.missing if not self._is_filled_by_tie(path)]

    def check_leftovers(
        self, strict: Strictness, mapping: NameMapping | None, loaders: list[Path]
    ) -> list[Warning]:
        """Raise for unmatched entries as `strict` demands, or return the warnings to give."""
        contents = self._held.contents
        leaves = [node.path for node in self._nodes if is_leaf(*node[:2])] if mapping else []
        if (unknown := unknown_names(mapping, [*leaves, *loaders, *self._moved])) and strict:
            raise InvalidValueError(_unknown_names(self._key, unknown))
        found: list[Warning] = [UserWarning(_unknown_names(self._key, unknown))] if unknown else []
        is_strict = bool(strict) and strict != "destination"
        if not self.missing and not is_strict:
            return found
        stored = contents.leaves(self._root)
        unexpected = (
            [] if self.used.issuperset(stored) else [p for p in stored if p not in self.used]
        )
        is_named = isinstance(mapping, Mapping) and not self._recipes.keys().isdisjoint(
            self.missing
        )
        if not (self.missing or unexpected) or not (
            strict or unexpected or is_named or not self.used
        ):
            return found
        mismatch = Mismatch(
            self._key,
            missing=[name for path in self.missing for name in self._stored_names(path)],
            unexpected=[entry_name(path[len(self._root) :]) for path in unexpected],
            has_matches=bool(self.used),
        )
        if mapping is None and self.missing and unexpected:
            wanted, offered = self._outlines(stored)
            mismatch.explain(wanted, offered, self._ties())
        if strict:
            raise mismatch.error()
        return [*found, mismatch.warning()]

    def add_leftovers(self, missing: list[Path], unused: list[Path]) -> None:
        self.missing = self.missing + missing
        self.used.difference_update(unused)

    def has_int_keys(self, path: Path) -> bool:
        """Whether this is the `state` of an optimizer whose parameters are numbered.

        Its keys must then be ints, although DCP saves them as strings.
        """
        first = (
            self._node((*path[:-1], "param_groups", 0, "params"))
            if path[-1:] == ("state",)
            else None
        )
        return first is not None and isinstance(first.value, list) and first.value[:1] == [0]

    def _node(self, path: Path) -> Node | None:
        self._by_path = self._by_path or {node.path: node for node in self._nodes}
        return self._by_path.get(path)

    def _source(self, path: Path) -> Path | None:
        """Return the stored entry for a path of the destination that has no recipe, if any."""
        if self._moved and (at := owner(path, self._moved)) is not None:
            found = paths_named(self._held, entry_name(source := self._moved[at] + path[len(at) :]))
            return source if source in self._entries else found[0] if len(found) == 1 else None
        return source if (source := self._root + path) in self._entries else self._respelled(path)

    def _respelled(self, path: Path) -> Path | None:
        """Find an entry by its dotted name, unless the destination has that entry's own path."""
        found = paths_named(self._held, entry_name(self._root + path))
        is_free = len(found) == 1 and self._node(found[0][len(self._root) :]) is None
        return found[0] if is_free else None

    def _fill_by_recipe(self, path: Path, recipe: Recipe) -> None:
        names = stored_names(recipe)
        if names and not any(paths_named(self._held, name) for name in names):
            return self.missing.append(path)
        sources = {name: find_entry([(self._held, name)], self._key)[1] for name in names}
        for share in self._shares[path]:
            self._collector.into_by_recipe(self._held, recipe, sources, share, path)
        self.used.update(sources.values())

    def _take(self, node: Node) -> None:
        """Plan to replace a placeholder by a new copy of its stored entry."""
        recipe = self._recipes.get(node.path)
        if type(node.value) is Take:
            source: Path | None = node.value.source
        elif recipe is None:
            source = self._source(node.path)
        elif not isinstance(recipe, str | tuple):
            raise InvalidTypeError(
                f"{label(self._key, node.path)} is not a tensor in the destination, so its mapping "
                f"must be a name, not {recipe!r:.80}"
            )
        else:
            is_there = paths_named(self._held, recipe)
            source = find_entry([(self._held, recipe)], self._key)[1] if is_there else None
        if source is None:
            return self.missing.append(node.path)
        self.taken.append(Taken(node, source, self._collector.new_value(self._held, source)))
        self.used.update(self._held.contents.below(source))

    def _fixed_containers(self, loaders: dict[Path, StatefulLoader]) -> set[Path]:
        """Return the containers that must not be replaced whole.

        They hold a tensor, a stateful object or a mapped name.
        """
        kept = (n.path for n in self._nodes if n.kind is None or type(n.value) is Take)
        fixed = {path for path, loader in loaders.items() if loader.is_matched_by_name}
        fixed |= {node.path for node in self._nodes[:1] if node.path not in loaders}
        for path in (*kept, *loaders, *self._recipes):
            while path and (path := path[:-1]) not in fixed:
                fixed.add(path)
        return fixed

    def _takes_all(self, node: Node, is_strict: bool, is_stateful_entry: bool) -> bool:
        """Whether a container with no tensor is replaced whole, rather than leaf by leaf.

        It is if it is empty, or inside a stateful object. With `strict=True` it also is if the
        stored one has other keys and holds no tensor.
        """
        if (source := self._source(node.path)) is None:
            return False
        contents, own = self._held.contents, node.value
        if is_stateful_entry or not (names := _names(own)):
            return True
        if not is_strict:
            return False
        stored = {str(path[-1]) for path in contents.children.get(source, ())} - {METADATA}
        return stored != set(map(str, names)) and all(
            not self._entries[path].info.is_tensor for path in contents.below(source)
        )

    def _is_filled_by_tie(self, path: Path) -> bool:
        """Whether a tensor with no stored entry is tied to one that is filled.

        Hugging Face checkpoints, for example, leave out a head that is tied to the embedding.
        """
        return path in self._shares and all(map(self._collector.fills, self._shares[path]))

    def _outlines(self, stored: list[Path]) -> tuple[dict[str, Shape], dict[str, Shape]]:
        """Return the shapes of the leaves that go by name, on each side. An object's is (-1,)."""
        shapes = {path: shares[0].layout.shape for path, shares in self._shares.items() if shares}
        own = (n.path for n in self._nodes if is_leaf(*n[:2]) and type(n.value) is not Take)
        wanted = {entry_name(path): shapes.get(path, (-1,)) for path in own}
        offered = {}
        for path in stored:
            name, info = entry_name(path), self._entries[path].info
            if path not in self.used or unwrapped_name(name) in wanted or name in wanted:
                offered[name] = info.group.layout.shape if info.is_tensor else (-1,)
        return wanted, offered

    def _ties(self) -> list[list[str]]:
        """Group the destination's names by the memory that their tensors have."""
        names: dict[object, list[str]] = {}
        for path, shares in self._shares.items():
            if shares and type(tensor := shares[0].tensor) in PLAIN_TYPES and tensor.numel():
                names.setdefault(memory_key(tensor), []).append(entry_name(path))
        return list(names.values())

    def _stored_names(self, path: Path) -> list[str]:
        names = stored_names(self._recipes.get(path)) or [path]
        return [name if isinstance(name, str) else entry_name(name) for name in names]


def _names(container: Any) -> Collection[Any]:
    return container.keys() if isinstance(container, Mapping) else range(len(container))


def is_leaf(path: Path, kind: int | None) -> bool:
    return kind is None or (kind is Kind.OBJECT and path[-1:] != (METADATA,))


def _is_in(path: Path, root: Path) -> bool:
    return path[: len(root)] == root


def _unknown_names(key: str, names: list[Any]) -> str:
    return (
        f"{label(key)}: mapping= has the names {names[:8]}, but the destination has no such "
        "entries. A mapping goes from the destination's names to the stored ones."
    )
