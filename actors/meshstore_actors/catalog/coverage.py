"""Whether the parts of a version agree with each other and cover every element.

Work is done per cohort, not per entry: a cohort is the names that every schema treats alike. A
model has a few dozen, so a step costs O(ranks) once its schemas have been seen.
"""

from collections.abc import Iterator
from math import prod

from meshstore_core.errors import ConflictError
from meshstore_core.messages.records import MeshRanks
from meshstore_core.regions import Layout, Region, intersects
from meshstore_core.schema import Coordinates, Kind, Path, Schema, Tile, label

MAX_NAMED_RANKS = 65_536


class Roster:
    """Sorts the names of some schemas into cohorts. The versions of a key share one."""

    def __init__(self) -> None:
        self.splits = 0
        self.members: dict[Schema, dict[int, int]] = {}  # cohort -> its kind in that schema
        self._cohort_of: dict[Path, int] = {}
        self._sizes: list[int] = []

    def admit(self, schema: Schema) -> dict[int, int]:
        if schema in self.members:
            return self.members[schema]
        alike: dict[tuple[int | None, int], list[Path]] = {}
        for path, kind, _ in schema.entries:
            alike.setdefault((self._cohort_of.get(path), kind), []).append(path)
        members = {}
        for (cohort, kind), paths in alike.items():
            if cohort is None or len(paths) < self._sizes[cohort]:
                cohort = self._split_off(cohort, paths)
            members[cohort] = kind
        self.members[schema] = members
        return members

    def example(self, cohort: int) -> Path:
        return next(path for path, found in self._cohort_of.items() if found == cohort)

    def _split_off(self, old: int | None, paths: list[Path]) -> int:
        new = len(self._sizes)
        self._sizes.append(len(paths))
        self._cohort_of.update(dict.fromkeys(paths, new))
        if old is not None:
            self._sizes[old] -= len(paths)
            self.splits += 1
            for members in self.members.values():
                if old in members:
                    members[new] = members[old]
        return new


class _Cover:
    """The distinct regions that have arrived for one cohort."""

    __slots__ = ("kind", "layout", "schema", "tiles")

    def __init__(self, schema: Schema, kind: int) -> None:
        self.schema = schema
        self.kind = kind
        self.tiles: dict[bytes, Tile] = {}  # by mark
        # Regions of one layout never overlap in part, so they need no check. None once mixed.
        self.layout: Layout | None = schema.groups[kind].layout if kind >= 0 else None


class Coverage:
    def __init__(self, key: str, roster: Roster) -> None:
        self.roster = roster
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
        for cohort, kind in self._members(schema).items():
            cover = self._covers.get(cohort)
            if cover is None:
                continue
            if schema.signature(kind) != cover.schema.signature(cover.kind):
                path = self.roster.example(cohort)
                raise _disagreement(self._key, path, schema, cover.schema)
            if kind < 0 or cover.layout == schema.groups[kind].layout:
                continue
            tile = tiles[kind]
            if tile is None or tile.mark in cover.tiles:
                continue
            for region, term, *_ in cover.tiles.values():
                if term == tile.term and intersects(region, tile.region):
                    path = self.roster.example(cohort)
                    raise _overlap(self._key, path, tile.region, f"another rank's {region}")

    def add(self, schema: Schema, coordinates: Coordinates, meshes: tuple[MeshRanks, ...]) -> None:
        members = self._members(schema)
        self.schemas.setdefault(schema, meshes)
        self._parts.append((schema, coordinates))
        self._count(schema, coordinates, members)

    def missing_ranks(self) -> set[int]:
        """The ranks whose regions are absent. Writers of boxes are taken to count from 0."""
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

    def _members(self, schema: Schema) -> dict[int, int]:
        members = self.roster.admit(schema)
        if self._splits != self.roster.splits:
            self._recount()
        return members

    def _recount(self) -> None:
        self._splits = self.roster.splits
        self._covers: dict[int, _Cover] = {}
        self._counted: set[Schema] = set()
        self._missing = 0
        self._mixed = False
        for schema, coordinates in self._parts:
            self._count(schema, coordinates, self.roster.members[schema])

    def _count(self, schema: Schema, coordinates: Coordinates, members: dict[int, int]) -> None:
        if schema not in self._counted:
            self._counted.add(schema)
            self._expect(schema, members)
        tiles = schema.packing(coordinates).tiles
        for cohort, kind in members.items():
            if kind >= 0 and (tile := tiles[kind]):
                seen = self._covers[cohort].tiles
                if tile.mark not in seen:
                    seen[tile.mark] = tile
                    self._missing -= tile.numel

    def _expect(self, schema: Schema, members: dict[int, int]) -> None:
        for cohort, kind in members.items():
            cover = self._covers.get(cohort)
            if cover is None:
                self._covers[cohort] = cover = _Cover(schema, kind)
                if cover.layout is not None:
                    self._missing += prod(cover.layout.shape) * cover.layout.terms
            elif kind >= 0 and cover.layout != schema.groups[kind].layout:
                cover.layout = None
                self._mixed = True


def first_ranks(count: int) -> range:
    """Ranks to name as missing. The count is the caller's word, and may be absurd."""
    return range(min(count, MAX_NAMED_RANKS))


def check_late_part(key: str, version: int, late: Schema, published: tuple[Schema, ...]) -> None:
    """Raise unless `late` has only entries that its version has, and agrees on them."""
    if late in published:
        return
    for path, kind, _ in late.entries:
        other = next(_having(path, published), None)
        if other is None:
            if kind >= Kind.OBJECT:
                raise late_entry(key, version, path)
        elif late.signature(kind) != other.signature(other.kinds[path]):
            raise _disagreement(key, path, late, other)


def check_late_regions(
    key: str, version: int, late: Schema, coordinates: Coordinates, published: tuple[Schema, ...]
) -> None:
    """Raise unless each of a late part's regions is one that its version's layouts give."""
    if late in published:
        return
    tiles = late.packing(coordinates).tiles
    fitting = {(kind, group.layout) for kind, group in enumerate(late.groups)}
    for path, kind, _ in late.entries:
        if kind >= 0 and (tile := tiles[kind]):
            for schema in _having(path, published):
                layout = schema.groups[schema.kinds[path]].layout
                if (kind, layout) in fitting or _has_region(layout, tile.region):
                    fitting.add((kind, layout))
                    break
            else:
                raise _overlap(key, path, tile.region, f"those of version {version}")


def _having(path: Path, schemas: tuple[Schema, ...]) -> Iterator[Schema]:
    return (schema for schema in schemas if path in schema.kinds)


def _has_region(layout: Layout, region: Region) -> bool:
    if layout.box is not None:
        return layout.box == region
    return region in map(layout.region, layout.coordinates())


def late_entry(key: str, version: int, path: Path = ()) -> ConflictError:
    return ConflictError(
        f"{label(key, path)} comes too late: version {version} appeared without it. Where ranks "
        "bring different entries, pass writers=N so that the version waits for all N of them."
    )


def _disagreement(key: str, path: Path, ours: Schema, theirs: Schema) -> ConflictError:
    return ConflictError(
        f"{label(key, path)}: this rank brings {ours.describe(ours.kinds[path])}, but another "
        f"part of the same version has {theirs.describe(theirs.kinds[path])}. "
        "All ranks must agree on shape and dtype."
    )


def _overlap(key: str, path: Path, region: Region, theirs: str) -> ConflictError:
    return ConflictError(
        f"{label(key, path)}: this rank's region {region} overlaps {theirs} in part. "
        "Shards of one version must be equal or disjoint."
    )
