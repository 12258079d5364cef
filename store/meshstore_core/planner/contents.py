"""A version as a reader sees it: all its parts' entries, and which part holds which region.

Parts may have different entries, as pipeline stages do, so their schemas are merged here. The
result depends only on which rank put which schema at which coordinates. In a training loop that
stays the same, so one `Contents` serves every version.
"""

from functools import cached_property
from itertools import count
from typing import NamedTuple

from msgspec import Struct

from ..limits import MAX_VERSION
from ..messages.records import PartInfo
from ..regions import Layout, Region, whole_region
from ..schema import CODES, METADATA, Entry, Group, Kind, Path, Schema, entry_name, unwrapped_name
from ..subtrees import nest

# Where a group of entries occurs. For each schema that has them: the schema's index, their kind in
# it, and how far their slots there are from their slots in the first such schema.
_Members = tuple[tuple[int, int, int], ...]


_new_number = count().__next__  # identifies an `EntryGroup` without keeping it alive


class Holder(NamedTuple):
    """A part that holds a region of a group. Slot n is at `offset + n * pitch` in its extent."""

    part: int
    offset: int
    pitch: int


class Shards(NamedTuple):
    """The distinct regions of one tensor, or of one term of a Partial one, and who holds each."""

    regions: list[Region]
    holders: list[list[Holder]]


class EntryGroup:
    """Entries that every part lays out alike, and which are therefore planned together."""

    def __init__(self, contents: "Contents", members: _Members) -> None:
        self.number = _new_number()
        self._sources = contents.sources
        self._members = [(*contents.schemas[index], kind, shift) for index, kind, shift in members]
        schema, parts, kind, _ = self._members[0]
        self.kind: int = kind  # a `Kind`, or for tensors the index of their group in the schema
        self.is_tensor = kind >= 0
        self.description = schema.describe(kind)
        self.first_part: int = parts[0]  # of the lowest rank
        if self.is_tensor:
            self.group: Group = schema.groups[kind]

    @cached_property
    def whole(self) -> Region:
        """All the elements of one of the tensors."""
        return whole_region(self.group.layout.shape)

    @cached_property
    def shards(self) -> list[Shards]:
        """The regions and their holders, for each Partial term. Other tensors have one term."""
        terms: list[dict[Region, list[Holder]]] = [{} for _ in range(self.group.layout.terms)]
        for schema, parts, kind, shift in self._members:
            group = schema.groups[kind]
            # Plain tensors need not be equal across ranks, so only the lowest rank's counts.
            is_plain = group.mesh is None and not group.layout.is_sharded
            if is_plain and any(terms):
                continue
            for part in parts[:1] if is_plain else parts:
                if tile := schema.packing(self._sources[part].coordinates).tiles[kind]:
                    holder = Holder(part, tile.offset + shift * tile.pitch, tile.pitch)
                    terms[tile.term].setdefault(tile.region, []).append(holder)
            if is_plain:
                break
        return [Shards(list(term), list(term.values())) for term in terms]

    @cached_property
    def pitches(self) -> dict[int, int] | None:
        """The bytes from one slot to the next in each part, if slot 0's plan can serve all slots.

        It cannot if a part has several pitches, or has its entries in an order that would put slot
        0 before the start of its extent.
        """
        pitches: dict[int, int] = {}
        for holders in self.shards[0].holders:
            for part, offset, pitch in holders:
                if offset < 0 or pitches.setdefault(part, pitch) != pitch:
                    return None
        return pitches


class _PartBytes(EntryGroup):
    """All the bytes of one part, as if they were a tensor."""

    def __init__(self, part: int) -> None:
        self.number = _new_number()
        self.group = Group("uint8", 1, Layout((MAX_VERSION,)), None, 1)
        self.shards = [Shards([self.group.layout.region(())], [[Holder(part, 0, 0)]])]


class Found(Struct, frozen=True, gc=False):
    """One entry of a version: what it shares with its group, and its slot there.

    Tied tensors compare equal.
    """

    info: EntryGroup
    slot: int


class Contents:
    """The merged entries of one version. `sources` are its parts, by ascending rank."""

    def __init__(self, sources: tuple[PartInfo, ...], schemas: dict[bytes, Schema]) -> None:
        self.sources = sources
        parts: dict[bytes, list[int]] = {}
        for index, source in enumerate(sources):
            parts.setdefault(source.schema, []).append(index)
        self.schemas = [(schemas[digest], indices) for digest, indices in parts.items()]
        self.entries = self._unite()
        self._nested: dict[str, Contents] = {}
        self._pickles: dict[int, tuple[Found, int]] = {}
        # A rough size for the cache, including what is computed later.
        self.nbytes = sum(
            schema.footprint + 700 * len(indices) * (len(schema.groups) + 1)
            for schema, indices in self.schemas
        )

    def with_entries(self, entries: dict[Path, Found]) -> "Contents":
        """Return the same parts with only some of their entries, or those under other paths."""
        other = object.__new__(Contents)
        other.sources, other.schemas, other.nbytes = self.sources, self.schemas, self.nbytes
        other.entries, other._pickles, other._nested = entries, self._pickles, {}
        return other

    @cached_property
    def by_name(self) -> dict[str, list[Path]]:
        """The paths for each dotted name. In `{"a.b": x, "a": {"b": y}}`, one name has two."""
        names: dict[str, list[Path]] = {}
        for path in self._visible:
            if path:
                names.setdefault(entry_name(path), []).append(path)
        return names

    @cached_property
    def by_unwrapped_name(self) -> dict[str, list[Path]]:
        """As `by_name`, without the prefixes that `torch.compile` and other wrappers add."""
        names: dict[str, list[Path]] = {}
        for name, paths in self.by_name.items():
            names.setdefault(unwrapped_name(name), []).extend(paths)
        return names

    @cached_property
    def scales(self) -> dict[str, list[Path]]:
        """For each layer, such as "mlp.up", its entries that have "scale" in their names."""
        scales: dict[str, list[Path]] = {}
        for name, paths in self.by_name.items():
            layer, _, last = name.rpartition(".")
            if "scale" in last:
                scales.setdefault(layer, []).extend(paths)
        return scales

    @cached_property
    def children(self) -> dict[Path, list[Path]]:
        children: dict[Path, list[Path]] = {}
        for path in self.entries:
            if path and path != (CODES,):
                children.setdefault(path[:-1], []).append(path)
        return children

    def nested(self, prefix: str, what: str) -> "Contents":
        """Return these contents with a dict around the flat names that start with `prefix`."""
        if prefix not in self._nested:
            is_tensor = {path: entry.info.is_tensor for path, entry in self.entries.items()}
            root, moved = nest(is_tensor, prefix, what)
            if not moved:
                return self
            entries: dict[Path, Found] = {}
            for path, entry in self.entries.items():
                if path in moved:
                    entries.setdefault(root, self.entries[root[:-1]])  # also a dict
                entries[moved.get(path, path)] = entry
            self._nested[prefix] = self.with_entries(entries)
        return self._nested[prefix]

    def below(self, root: Path) -> list[Path]:
        """Return `root` and every path inside it, parents first."""
        if not root:
            return self._visible
        paths = [root]
        if self.entries[root].info.kind < Kind.OBJECT:
            for path in paths:
                paths += self.children.get(path, ())
        return paths

    def leaves(self, root: Path) -> list[Path]:
        """Return the tensors and objects at or below `root`."""
        return self._leaves_among(self.below(root)) if root else self._leaves

    @cached_property
    def _visible(self) -> list[Path]:
        return [path for path in self.entries if path[:1] != (CODES,)]

    @cached_property
    def _leaves(self) -> list[Path]:
        return self._leaves_among(self._visible)

    def _leaves_among(self, paths: list[Path]) -> list[Path]:
        leaves = (path for path in paths if self.entries[path].info.kind >= Kind.OBJECT)
        return [path for path in leaves if path[-1:] != (METADATA,)]

    def pickles(self, part: int) -> tuple[Found, int]:
        """Return a part's whole extent as an entry, and the offset of its pickled objects."""
        if part not in self._pickles:
            source = self.sources[part]
            schema = next(known for known, _ in self.schemas if known.digest == source.schema)
            start = schema.packing(source.coordinates).tensor_bytes
            self._pickles[part] = Found(_PartBytes(part), 0), start
        return self._pickles[part]

    def _unite(self) -> dict[Path, Found]:
        """Merge the schemas' entries, and group those that every schema treats alike."""
        # An entry's members form a linked list, and entries with the same members so far share the
        # number of its last link. So adding a member costs the same however many schemas came
        # before.
        links: dict[tuple[int, int, int, int], int] = {}
        numbers: dict[Path, int] = {}
        firsts: dict[Path, Entry] = {}
        for index, (schema, _) in enumerate(self.schemas):
            for entry in schema.entries:
                path, kind, slot = entry
                shift = slot - firsts.setdefault(path, entry).slot
                link = numbers.get(path, -1), index, kind, shift if kind >= 0 else 0
                numbers[path] = links.setdefault(link, len(links))
        chain, groups = list(links), {}
        for last in set(numbers.values()):
            members, number = [], last
            while number >= 0:
                members.append(chain[number][1:])
                number = chain[number][0]
            groups[last] = EntryGroup(self, tuple(reversed(members)))
        return {path: Found(groups[numbers[path]], entry.slot) for path, entry in firsts.items()}
