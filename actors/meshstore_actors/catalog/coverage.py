"""Checks that the parts of a version agree with each other and cover every element.

The regions of one tensor must be equal or disjoint. So completeness is a count: each distinct
region that arrives takes its elements off the number that are missing, until that is 0.

The counting is done for groups of entries, where a group is the names that every schema treats
alike. A model has a few dozen groups however many tensors it has, so a training step costs O(ranks)
once its schemas have been seen. That also holds where each rank has a schema of its own, as writers
of `TensorSlice`s do, because nothing here compares a part with every other.
"""

from bisect import bisect_left, bisect_right
from collections.abc import Iterable
from functools import cached_property, reduce
from math import prod
from operator import or_

from meshstore_core.errors import ConflictError
from meshstore_core.messages.records import MeshRanks
from meshstore_core.regions import Layout, Region, Runs
from meshstore_core.schema import Coordinates, Kind, Path, Schema, Tile, label

MAX_NAMED_RANKS = 65_536

_Slots = dict[tuple[int, int], dict[Path, int]]


class NameGroups:
    """Sorts entry names into groups that have the same dtype and layout within each schema.

    The versions of a key share one instance. A new schema may treat the names of a group
    differently, and then splits it. `splits` counts these, so that a `Coverage` knows when to count
    again.
    """

    def __init__(self) -> None:
        self.splits = 0
        # For each schema, the kinds that each group has in it. That is one kind, or one for each
        # chunk where a rank puts several chunks of a tensor.
        self.members: dict[Schema, dict[int, tuple[int, ...]]] = {}
        self._group_of: dict[Path, int] = {}
        self._sizes: list[int] = []
        self._slots: dict[Schema, _Slots] = {}

    def admit(self, schema: Schema) -> dict[int, tuple[int, ...]]:
        """Take in a schema, and return the kinds that each group has in it."""
        if schema in self.members:
            return self.members[schema]
        kinds_of: dict[Path, tuple[int, ...]] = {}
        for path, kind, _ in schema.entries:
            kinds_of[path] = (*kinds_of.get(path, ()), kind)
        alike: dict[tuple[int | None, tuple[int, ...]], list[Path]] = {}
        for path, kinds in kinds_of.items():
            alike.setdefault((self._group_of.get(path), kinds), []).append(path)
        members = {}
        for (group, kinds), paths in alike.items():
            if group is None or len(paths) < self._sizes[group]:
                group = self._split_off(group, paths)
            members[group] = kinds
        self.members[schema] = members
        return members

    def slots(self, schema: Schema) -> _Slots:
        """Return the slot of each entry of an admitted schema, by its group and its kind."""
        if schema not in self._slots:
            slots = self._slots[schema] = {}
            for path, kind, slot in schema.entries:
                slots.setdefault((self._group_of[path], kind), {})[path] = slot
        return self._slots[schema]

    def example(self, group: int) -> Path:
        """Return one name of a group, for an error message."""
        return next(path for path, its_group in self._group_of.items() if its_group == group)

    def _split_off(self, old: int | None, paths: list[Path]) -> int:
        new = len(self._sizes)
        self._sizes.append(len(paths))
        self._group_of.update(dict.fromkeys(paths, new))
        if old is not None:
            self._sizes[old] -= len(paths)
            self.splits += 1
            self._slots.clear()
            for members in self.members.values():
                if old in members:
                    members[new] = members[old]
        return new


class _Cover:
    """The distinct regions that have arrived for one group."""

    __slots__ = ("index", "kind", "layout", "schema", "signature", "tiles")

    def __init__(self, schema: Schema, kind: int) -> None:
        self.schema = schema
        self.kind = kind
        self.signature = schema.signature(kind)
        self.tiles: dict[bytes, Tile] = {}  # by `Tile.mark`
        self.index: OverlapIndex | None = None  # built when a tile first needs checking
        # Two regions of one layout are always equal or disjoint, so they need no check. This
        # becomes None once parts with different layouts have arrived.
        self.layout: Layout | None = schema.groups[kind].layout if kind >= 0 else None


class Coverage:
    """Counts the elements that the parts of one version have yet to cover."""

    def __init__(self, key: str, name_groups: NameGroups) -> None:
        self.name_groups = name_groups
        self.schemas: dict[Schema, tuple[MeshRanks, ...]] = {}
        self._key = key
        self._parts: list[tuple[Schema, Coordinates]] = []
        self._recount()

    @property
    def complete(self) -> bool:
        return self._missing == 0

    def check(self, schema: Schema, coordinates: Coordinates) -> None:
        """Raise if this part cannot join those added so far."""
        if schema in self.schemas and not self._mixed:
            return
        tiles = schema.packing(coordinates).tiles
        for group, kind in self._members(schema):
            cover = self._covers.get(group)
            if cover is None:
                continue
            if schema.signature(kind) != cover.signature:
                path = self.name_groups.example(group)
                raise _disagreement(self._key, path, schema, cover.schema)
            if kind < 0 or cover.layout == schema.groups[kind].layout:
                continue
            tile = tiles[kind]
            if tile is None or tile.mark in cover.tiles:
                continue
            if cover.index is None:
                cover.index = OverlapIndex(len(tile.region), cover.tiles.values())
            if (region := cover.index.find(tile)) is not None:
                path = self.name_groups.example(group)
                raise _overlap(self._key, path, tile.region, f"another rank's {region}")

    def add(self, schema: Schema, coordinates: Coordinates, meshes: tuple[MeshRanks, ...]) -> None:
        members = self._members(schema)
        self.schemas.setdefault(schema, meshes)
        self._parts.append((schema, coordinates))
        self._count(schema, coordinates, members)

    def of_only(self, parts: Iterable[tuple[Schema, Coordinates]]) -> "Coverage":
        """Return the coverage of only some of this version's parts."""
        some = Coverage(self._key, self.name_groups)
        for schema, coordinates in parts:
            some.add(schema, coordinates, self.schemas[schema])
        return some

    def has_entries_of(self, whole: "Coverage") -> bool:
        """Whether these parts, from `whole.of_only`, still have every entry of `whole`."""
        for coverage in (self, whole):
            if coverage._splits != self.name_groups.splits:
                coverage._recount()
        return len(self._covers) == len(whole._covers)

    def missing_ranks(self) -> set[int]:
        """Return the ranks whose regions have not arrived.

        A `TensorSlice` does not say which ranks its mesh has, so they are assumed to be 0, 1, ...
        All of those are returned, and the caller takes away the ones that have arrived.
        """
        ranks: set[int] = set()
        for cover in self._covers.values():
            if cover.kind < 0:
                continue
            group = cover.schema.groups[cover.kind]
            layout = group.layout
            if layout.box is not None:
                ranks.update(first_ranks(prod(layout.mesh_shape) if layout.mesh_shape else 0))
            elif group.mesh is not None:
                mesh = self.schemas[cover.schema][group.mesh]
                arrived = {tile[:2] for tile in cover.tiles.values()}
                for coordinate in layout.coordinates():
                    region = layout.region(coordinate)
                    if all(region) and (region, layout.term(coordinate)) not in arrived:
                        ranks.add(mesh.rank(coordinate))
        return ranks

    def _members(self, schema: Schema) -> list[tuple[int, int]]:
        members = self.name_groups.admit(schema)
        if self._splits != self.name_groups.splits:
            self._recount()
        return _pairs(members)

    def _recount(self) -> None:
        self._splits = self.name_groups.splits
        self._covers: dict[int, _Cover] = {}
        self._counted: set[Schema] = set()
        self._missing = 0
        self._mixed = False
        for schema, coordinates in self._parts:
            self._count(schema, coordinates, _pairs(self.name_groups.members[schema]))

    def _count(
        self, schema: Schema, coordinates: Coordinates, members: list[tuple[int, int]]
    ) -> None:
        if schema not in self._counted:
            self._counted.add(schema)
            self._expect(schema, members)
        tiles = schema.packing(coordinates).tiles
        for group, kind in members:
            if kind >= 0 and (tile := tiles[kind]):
                cover = self._covers[group]
                if tile.mark not in cover.tiles:
                    cover.tiles[tile.mark] = tile
                    self._missing -= tile.numel
                    if cover.index is not None:
                        cover.index.add(tile)

    def _expect(self, schema: Schema, members: list[tuple[int, int]]) -> None:
        for group, kind in members:
            cover = self._covers.get(group)
            if cover is None:
                self._covers[group] = cover = _Cover(schema, kind)
                if cover.layout is not None:
                    self._missing += prod(cover.layout.shape) * cover.layout.terms
            elif cover.layout is not None and cover.layout != schema.groups[kind].layout:
                cover.layout = None
                self._mixed = True


def _pairs(members: dict[int, tuple[int, ...]]) -> list[tuple[int, int]]:
    return [(group, kind) for group, kinds in members.items() for kind in kinds]


def first_ranks(count: int) -> range:
    """Return the first `count` ranks, but no more than a limit, as `count` is user input."""
    return range(min(count, MAX_NAMED_RANKS))


class Published:
    """The schemas of a published version, kept for checking the parts that arrive after it.

    Most late parts have one of these same schemas and pass at once. The tables for checking any
    other are built when they are first needed.
    """

    def __init__(self, schemas: Iterable[Schema]) -> None:
        self._schemas = dict.fromkeys(schemas)
        self._regions: dict[Layout, frozenset[Region]] = {}

    def check_entries(self, key: str, version: int, late: Schema) -> None:
        """Raise unless `late` has only entries that the version has, and agrees on them."""
        if late in self._schemas:
            return
        for path, kind, _ in late.entries:
            other = self._schema_with.get(path)
            if other is None:
                if kind >= Kind.OBJECT:
                    raise late_entry(key, version, path)
            elif late.signature(kind) != other.signature(other.kinds[path]):
                raise _disagreement(key, path, late, other)

    def check_regions(self, key: str, version: int, late: Schema, coordinates: Coordinates) -> None:
        """Raise unless each of a late part's regions is one that the version's layouts give."""
        if late in self._schemas:
            return
        tiles = late.packing(coordinates).tiles
        for path, kind, _ in late.entries:
            if kind >= 0 and (tile := tiles[kind]) and not self._has_region(path, tile.region):
                raise _overlap(key, path, tile.region, f"the shards of version {version}")

    def _has_region(self, path: Path, region: Region) -> bool:
        for box in (region, None):
            for schema in self._by_box.get(box, ()):
                if path in schema.kinds:
                    layout = schema.groups[schema.kinds[path]].layout
                    if region in self._regions_of(layout):
                        return True
        return False

    def _regions_of(self, layout: Layout) -> Iterable[Region]:
        if layout.box is not None:
            return (layout.box,)
        if layout not in self._regions:
            self._regions[layout] = frozenset(map(layout.region, layout.coordinates()))
        return self._regions[layout]

    @cached_property
    def _schema_with(self) -> dict[Path, Schema]:
        return {path: schema for schema in self._schemas for path, _, _ in schema.entries}

    @cached_property
    def _by_box(self) -> dict[Region | None, list[Schema]]:
        """The schemas that have each `TensorSlice` box. Those with other layouts are under None."""
        by_region: dict[Region | None, list[Schema]] = {}
        for schema in self._schemas:
            for box in {group.layout.box for group in schema.groups}:
                by_region.setdefault(box, []).append(schema)
        return by_region


def late_entry(key: str, version: int, path: Path = ()) -> ConflictError:
    return ConflictError(
        f"{label(key, path)} comes too late: version {version} was published without it. If ranks "
        "put different entries, as pipeline stages do, pass writers=N on every rank so that the "
        "version waits for all N of them."
    )


def _disagreement(key: str, path: Path, ours: Schema, theirs: Schema) -> ConflictError:
    return ConflictError(
        f"{label(key, path)}: this rank puts {ours.describe(ours.kinds[path])}, but another "
        f"part of the same version has {theirs.describe(theirs.kinds[path])}. "
        "All ranks must agree on shape and dtype."
    )


def _overlap(key: str, path: Path, region: Region, theirs: str) -> ConflictError:
    return ConflictError(
        f"{label(key, path)}: this rank's region {region} partly overlaps {theirs}. "
        "Shards of one version must be equal or disjoint."
    )


class _Dim:
    """One dim of an `OverlapIndex`: its pieces, and a bit mask of the regions on each."""

    __slots__ = ("_masks", "_starts")

    def __init__(self) -> None:
        self._starts = [0]  # of each piece; the last has no end
        self._masks = [0]

    def meeting(self, runs: Runs) -> int:
        """Return the mask of the regions that share an index with `runs`."""
        starts, mask = self._starts, 0
        for start, stop in runs:
            pieces = self._masks[bisect_right(starts, start) - 1 : bisect_left(starts, stop)]
            mask = reduce(or_, pieces, mask)
        return mask

    def add(self, runs: Runs, bit: int) -> None:
        masks = self._masks
        for start, stop in runs:
            for piece in range(self._cut(start), self._cut(stop)):
                masks[piece] |= bit

    def _cut(self, index: int) -> int:
        """The piece that starts at `index`, made by splitting one if need be."""
        piece = bisect_left(self._starts, index)
        if piece == len(self._starts) or self._starts[piece] != index:
            self._starts.insert(piece, index)
            self._masks.insert(piece, self._masks[piece - 1])
        return piece


class OverlapIndex:
    """Finds which of a tensor's many regions a new one overlaps, without comparing it with each.

    Two regions overlap if they share an index in every dim. So each dim is cut wherever a region
    starts or stops, and each piece records the regions that lie on it, as the bits of an int:

        rows     0 [a b] 4 [c] 8          a = rows 0:4, columns 0:2
        columns  0 [a c] 2 [b c] 6        b = rows 0:4, columns 2:6
                                          c = rows 4:8, columns 0:6

    Rows 1:3 meet {a, b} and columns 3:5 meet {b, c}, so that box overlaps b. A shard of a regular
    grid lies on one piece of each dim, and an uneven one on a few. Tiles of different Partial terms
    never count as overlapping.
    """

    __slots__ = ("_dims", "_regions", "_terms")

    def __init__(self, ndim: int, tiles: Iterable[Tile]) -> None:
        self._dims = [_Dim() for _ in range(ndim)]
        self._terms: dict[int, int] = {}
        self._regions: list[Region] = []
        for tile in tiles:
            self.add(tile)

    def add(self, tile: Tile) -> None:
        bit = 1 << len(self._regions)
        self._regions.append(tile.region)
        self._terms[tile.term] = self._terms.get(tile.term, 0) | bit
        for dim, runs in zip(self._dims, tile.region, strict=True):
            dim.add(runs, bit)

    def find(self, tile: Tile) -> Region | None:
        """A region that shares an element with `tile`, if there is one."""
        mask = self._terms.get(tile.term, 0)
        for dim, runs in zip(self._dims, tile.region, strict=True):
            mask &= dim.meeting(runs)
            if not mask:
                break
        return self._regions[mask.bit_length() - 1] if mask else None
