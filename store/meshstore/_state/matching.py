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
from functools import cached_property
from typing import Any, Literal, NamedTuple

from meshstore._tensors.dtensor.tensors import PLAIN_TYPES, Local
from meshstore._tensors.get.mismatch import Mismatch
from meshstore._tensors.get.names import (
    NameMapping,
    find_entry,
    mapped_container,
    paths_named,
    recipe_for,
    unknown_names,
)
from meshstore._tensors.get.reads import ReadCollector, Result, memory_key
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
    """Pairs the entries of one destination with those of one version.

    `moved` gives the stored path for the parts of the destination that are known to have another.

    Attributes:
        missing: The destination's leaves that found no stored entry.
        taken: Its placeholders that found one.
        used: The stored entries that some leaf reads.
    """

    def __init__(
        self,
        key: str,
        collector: ReadCollector,
        version: HeldVersion,
        root: Path,
        *,
        nodes: list[Node],
        shares: dict[Path, list[Local]],
        loaders: dict[Path, StatefulLoader],
        moved: dict[Path, Path],
        mapping: NameMapping | None,
        strict: Strictness,
    ) -> None:
        self.missing: list[Path] = []
        self.taken: list[Taken] = []
        self.used: set[Path] = set()
        self._key = key
        self._collector = collector
        self._version = version
        self._root = root
        self._nodes = nodes
        self._shares = shares
        self._loaders = loaders
        self._moved = dict(moved)
        self._mapping = mapping
        self._strict = strict
        self._entries = version.contents.entries
        self._recipes: dict[Path, Recipe] = {}

    def run(self, is_step: bool) -> None:
        """Go through the destination, parents first, and add a read for each leaf that matches.

        With `is_step`, every container that has nothing to fill in place is replaced whole.
        """
        if self._mapping is not None:
            self._apply_mapping()
        replaced = None  # the last container that is taken whole, whose children come next
        for node in self._nodes:
            path, kind, _ = node
            if replaced is not None and path[: len(replaced)] == replaced:
                continue
            if kind is None:
                self._fill(path)
            elif is_leaf(node):
                self._take(node)
            elif kind is Kind.OBJECT or self._must_stay(path):
                continue
            elif is_step or self._takes_all(node):
                self._take(node)
                replaced = path
        self.missing = [path for path in self.missing if not self._is_filled_by_tie(path)]

    def check_leftovers(self) -> list[Warning]:
        """Raise for unmatched entries as `strict` demands, or return the warnings to give."""
        warnings = self._check_mapped_names()
        if not self.missing and self._strict is not True:
            return warnings
        stored = self._version.contents.leaves(self._root)
        unexpected = [path for path in stored if path not in self.used]
        if not unexpected and (not self.missing or self._is_partial_update()):
            return warnings
        mismatch = Mismatch(
            self._key,
            missing=self._missing_names(),
            unexpected=[entry_name(path[len(self._root) :]) for path in unexpected],
            has_matches=bool(self.used),
        )
        if self._mapping is None and self.missing and unexpected:
            wanted, offered = self._shapes(stored)
            mismatch.explain(wanted, offered, self._ties())
        if self._strict:
            raise mismatch.error()
        return [*warnings, mismatch.warning()]

    def has_int_keys(self, path: Path) -> bool:
        """Whether this is the `state` of an optimizer whose parameters are numbered.

        Its keys must then be ints, although DCP saves them as strings.
        """
        if path[-1:] != ("state",):
            return False
        members = self.values.get((*path[:-1], "param_groups", 0, "params"))
        return isinstance(members, list) and members[:1] == [0]

    @cached_property
    def values(self) -> dict[Path, Any]:
        """What the destination has at each path."""
        return {node.path: node.value for node in self._nodes}

    # Finding the stored entries

    def _apply_mapping(self) -> None:
        """Ask the mapping about each leaf, and about each container that has none yet."""
        for node in self._nodes:
            path, kind, value = node
            if not path:
                continue
            if _goes_by_name(node):
                recipe = recipe_for(self._mapping, path)
                if recipe is not None:
                    self._recipes[path] = recipe
            elif kind not in (None, Kind.OBJECT) and not _names(value):
                source = mapped_container(self._version, self._mapping, path)
                if source:
                    self._moved[path] = source

    def _source(self, path: Path) -> Path | None:
        """Return the stored entry for a path of the destination that has no recipe, if any."""
        source = self._root + path
        moved = owner(path, self._moved) if self._moved else None
        if moved is not None:
            source = self._moved[moved] + path[len(moved) :]
        if source in self._entries:
            return source
        namesakes = paths_named(self._version, entry_name(source))
        if len(namesakes) != 1:
            return None
        # An entry whose own path is in the destination goes there, and not to a second place too.
        if moved is None and namesakes[0][len(self._root) :] in self.values:
            return None
        return namesakes[0]

    def _fill(self, path: Path) -> None:
        """Plan to fill one of the destination's tensors in place."""
        if self._recipes and path in self._recipes:
            return self._fill_by_recipe(path, self._recipes[path])
        source = self._source(path)
        if source is None:
            return self.missing.append(path)
        for share in self._shares[path]:
            self._collector.into(self._version, source, share, path)
        self.used.add(source)

    def _fill_by_recipe(self, path: Path, recipe: Recipe) -> None:
        names = stored_names(recipe)
        if names and not any(paths_named(self._version, name) for name in names):
            return self.missing.append(path)
        sources = {name: self._entry_named(name) for name in names}
        for share in self._shares[path]:
            self._collector.into_by_recipe(self._version, recipe, sources, share, path)
        self.used.update(sources.values())

    def _take(self, node: Node) -> None:
        """Plan to replace a placeholder by a new copy of its stored entry."""
        recipe = self._recipes.get(node.path)
        source = None
        if type(node.value) is Take:
            source = node.value.source
        elif recipe is None:
            source = self._source(node.path)
        elif not isinstance(recipe, str | tuple):
            raise InvalidTypeError(
                f"{label(self._key, node.path)} is not a tensor in the destination, so its mapping "
                f"must be a name, not {recipe!r:.80}"
            )
        elif paths_named(self._version, recipe):
            source = self._entry_named(recipe)
        if source is None:
            return self.missing.append(node.path)
        self.taken.append(Taken(node, source, self._collector.new_value(self._version, source)))
        self.used.update(self._version.contents.below(source))

    def _entry_named(self, name: object) -> Path:
        _, path = find_entry([(self._version, name)], self._key)
        return path

    # Containers

    def _must_stay(self, container: Path) -> bool:
        """Whether a container must not be replaced whole."""
        if not container and () not in self._loaders:  # the caller's own
            return True
        return container in self._fixed_containers

    @cached_property
    def _fixed_containers(self) -> set[Path]:
        """The containers that hold a tensor, a stateful object or a mapped name."""
        fixed = {path for path, loader in self._loaders.items() if loader.is_matched_by_name}
        filled = [path for path, kind, value in self._nodes if kind is None or type(value) is Take]
        for path in (*filled, *self._loaders, *self._recipes):
            while path and path[:-1] not in fixed:
                path = path[:-1]
                fixed.add(path)
        return fixed

    def _takes_all(self, node: Node) -> bool:
        """Whether a container with no tensor is replaced whole, rather than leaf by leaf.

        It is if it is empty, or inside a stateful object. With `strict=True` it also is if the
        stored one has other keys and holds no tensor.
        """
        source = self._source(node.path)
        if source is None:
            return False
        own_names = _names(node.value)
        if not own_names or owner(node.path, self._loaders) is not None:
            return True
        if self._strict is not True:
            return False
        contents = self._version.contents
        names = {str(path[-1]) for path in contents.children.get(source, ())} - {METADATA}
        if names == set(map(str, own_names)):
            return False
        return not holds_stored_tensor(self._version, source)

    # Leftovers

    def _is_filled_by_tie(self, path: Path) -> bool:
        """Whether a tensor with no stored entry is tied to one that is filled.

        Hugging Face checkpoints, for example, leave out a head that is tied to the embedding.
        """
        return path in self._shares and all(map(self._collector.fills, self._shares[path]))

    def _is_partial_update(self) -> bool:
        """Whether the missing entries need no warning, given that all the stored ones are read.

        That is what `strict=False` is for. But a name that the mapping lists was meant to be there.
        """
        if self._strict or not self.used:
            return False
        is_listed = isinstance(self._mapping, Mapping) and self._recipes.keys() & self.missing
        return not is_listed

    def _check_mapped_names(self) -> list[Warning]:
        """Raise or warn if the mapping lists names that the destination does not have."""
        if not self._mapping:
            return []
        leaves = [node.path for node in self._nodes if is_leaf(node)]
        unknown = unknown_names(self._mapping, [*leaves, *self._loaders, *self._moved])
        if not unknown:
            return []
        message = (
            f"{label(self._key)}: mapping= has the names {unknown[:8]}, but the destination has no "
            "such entries. A mapping goes from the destination's names to the stored ones."
        )
        if self._strict:
            raise InvalidValueError(message)
        return [UserWarning(message)]

    def _missing_names(self) -> list[str]:
        """Return the stored names that the missing entries looked for."""
        names = []
        for path in self.missing:
            for name in stored_names(self._recipes.get(path)) or [path]:
                names.append(name if isinstance(name, str) else entry_name(name))
        return names

    def _shapes(self, stored: list[Path]) -> tuple[dict[str, Shape], dict[str, Shape]]:
        """Return the shapes of the leaves that go by name, on each side. An object's is (-1,)."""
        wanted = {}
        for node in filter(_goes_by_name, self._nodes):
            shares = self._shares.get(node.path)
            wanted[entry_name(node.path)] = shares[0].layout.shape if shares else (-1,)
        offered = {}
        for path in stored:
            name = entry_name(path)
            if path not in self.used or unwrapped_name(name) in wanted or name in wanted:
                info = self._entries[path].info
                offered[name] = info.group.layout.shape if info.is_tensor else (-1,)
        return wanted, offered

    def _ties(self) -> list[list[str]]:
        """Group the destination's names by the memory that their tensors have."""
        names: dict[object, list[str]] = {}
        for path, shares in self._shares.items():
            tensor = shares[0].tensor
            if type(tensor) in PLAIN_TYPES and tensor.numel():
                names.setdefault(memory_key(tensor), []).append(entry_name(path))
        return list(names.values())


def holds_stored_tensor(version: HeldVersion, source: Path) -> bool:
    contents = version.contents
    return any(contents.entries[path].info.is_tensor for path in contents.below(source))


def is_leaf(node: Node) -> bool:
    return node.kind is None or (node.kind is Kind.OBJECT and node.path[-1:] != (METADATA,))


def _goes_by_name(node: Node) -> bool:
    return is_leaf(node) and type(node.value) is not Take


def _names(container: Any) -> Collection[Any]:
    return container.keys() if isinstance(container, Mapping) else range(len(container))
