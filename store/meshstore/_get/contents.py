"""A version as a reader sees it: its parts' entries united, and cached plans for reading them.

All of it follows from who brought which schema, so the next step's version reuses it whole.
"""

from collections import OrderedDict
from functools import cached_property
from typing import NamedTuple

import torch

from meshstore_core.messages.records import Source
from meshstore_core.planner.copies import Copy, plan_copies
from meshstore_core.regions import Region, Shape, local_shape
from meshstore_core.schema import Group, Kind, Path, Schema, entry_name
from meshstore_core.strides import distance, packed_strides

MAX_CACHED_ENTRIES = 1_000_000
MAX_PLANS = 64  # target regions per cohort


class Holder(NamedTuple):
    """A part that has a source region, and where that of slot `n` starts: `offset + n * pitch`."""

    part: int
    member: int  # which of an entry's slots counts in this part
    offset: int
    pitch: int


class Route(NamedTuple):
    """A planned copy, in bytes."""

    holders: tuple[Holder, ...]
    strides: Shape
    boxes: list[tuple[int, Shape, Shape]]  # byte offset in the source, shape, corner in the target


class Cohort:
    """Entries that every part lays out alike, and which therefore share their plans."""

    def __init__(self, contents: "Contents", members: tuple[tuple[int, int], ...]) -> None:
        self.members = members  # each schema that has these entries, and their kind in it
        self._sources = contents.sources
        self._members = [(*contents.schemas[schema], kind) for schema, kind in members]
        self._plans: dict[Region, list[list[Route]]] = {}
        schema, parts, self.kind = self._members[0]
        self.description = schema.describe(self.kind)
        self.first_part = parts[0]  # of the lowest rank
        self.objects_offset = schema.packing(self._sources[parts[0]].coordinates).tensor_bytes
        if self.kind >= 0:
            self.group: Group = schema.groups[self.kind]
            self.dtype: torch.dtype = getattr(torch, self.group.dtype)

    def plan(self, target: Region) -> list[list[Route]]:
        """For each Partial term, the routes that fill `target`."""
        plan = self._plans.get(target)
        if plan is None:
            if len(self._plans) >= MAX_PLANS:
                self._plans.clear()
            plan = [[] for _ in range(self.group.layout.terms)]
            for copy in plan_copies(self._holdings(), target):
                plan[copy.term].append(self._route(copy))
            self._plans[target] = plan
        return plan

    def _holdings(self) -> list[tuple[Holder, Region, int]]:
        holdings: list[tuple[Holder, Region, int]] = []
        for member, (schema, parts, kind) in enumerate(self._members):
            group = schema.groups[kind]
            # Plain tensors need not be equal across ranks, so only the lowest rank's counts.
            is_plain = group.mesh is None and not group.layout.is_sharded
            if is_plain and holdings:
                continue
            for part in parts[:1] if is_plain else parts:
                if tile := schema.packing(self._sources[part].coordinates).tiles[kind]:
                    holder = Holder(part, member, tile.offset, tile.pitch)
                    holdings.append((holder, tile.region, tile.term))
            if is_plain:
                break
        return holdings

    def _route(self, copy: Copy[Holder]) -> Route:
        strides = packed_strides(local_shape(copy.region), self.group.itemsize)
        boxes = [(distance(box.source, strides), box.shape, box.target) for box in copy.boxes()]
        return Route(copy.holders, strides, boxes)


class Found(NamedTuple):
    """One entry of a version. Tied tensors are equal."""

    cohort: Cohort
    slots: tuple[int, ...]


class Contents:
    def __init__(self, sources: tuple[Source, ...], schemas: dict[bytes, Schema]) -> None:
        self.sources = sources
        parts: dict[bytes, list[int]] = {}
        for index, source in enumerate(sources):
            parts.setdefault(source.schema, []).append(index)
        self.schemas = [(schemas[digest], indices) for digest, indices in parts.items()]
        self.entries = self._unite()

    @cached_property
    def by_name(self) -> dict[str, list[Path]]:
        """Dotted names, of which `{"a.b": x, "a": {"b": y}}` has one for two paths."""
        names: dict[str, list[Path]] = {}
        for path in self.entries:
            if path:
                names.setdefault(entry_name(path), []).append(path)
        return names

    def below(self, root: Path) -> list[Path]:
        """`root` and all that is in it, parents first."""
        if not root:
            return list(self.entries)
        if self.entries[root].cohort.kind >= Kind.OBJECT:
            return [root]
        return [path for path in self.entries if path[: len(root)] == root]

    def _unite(self) -> dict[Path, Found]:
        entries: dict[Path, Found] = {}
        # A cohort is found from the one that its entries had before this schema, and their kind.
        cohorts: dict[tuple[Cohort | None, int, int], Cohort] = {}
        for index, (schema, _) in enumerate(self.schemas):
            for path, kind, slot in schema.entries:
                before, slots = entries.get(path) or (None, ())
                cohort = cohorts.get((before, index, kind))
                if cohort is None:
                    members = (*(before.members if before else ()), (index, kind))
                    cohort = cohorts[before, index, kind] = Cohort(self, members)
                entries[path] = Found(cohort, (*slots, slot))
        return entries


class ContentsCache:
    def __init__(self) -> None:
        self._cached: OrderedDict[tuple[Source, ...], Contents] = OrderedDict()
        self._weight = 0

    def get(self, sources: tuple[Source, ...]) -> Contents | None:
        contents = self._cached.get(sources)
        if contents is not None:
            self._cached.move_to_end(sources)
        return contents

    def add(self, contents: Contents) -> Contents:
        if contents.sources not in self._cached:
            self._cached[contents.sources] = contents
            self._weight += _weight(contents)
        while self._weight > MAX_CACHED_ENTRIES and len(self._cached) > 1:
            self._weight -= _weight(self._cached.popitem(last=False)[1])
        return contents


def _weight(contents: Contents) -> int:
    return 2 * len(contents.entries) + 50 * len(contents.sources) + 50
