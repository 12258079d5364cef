"""Checks that the parts of a version which hold the same thing have the same bytes.

A reader gets one copy of an entry, so if ranks put different values under one name, all but one
would be lost. Each part therefore brings digests (see the client's `put/replicas.py`). The first
part to bring a region of some entries sets what every later one must have.

As in `coverage.py`, the work is done for groups of names. A replica with the same schema costs one
comparison of bytes for each group, and a part with regions of its own costs none.
"""

from collections.abc import Iterator
from typing import NamedTuple

from meshstore_core.errors import ConflictError
from meshstore_core.messages.to_controller import Digests
from meshstore_core.schema import Coordinates, Path, Schema, label

from .coverage import NameGroups

_Place = tuple[int, bytes]  # a group of names, and the mark of a region of its tensors


class Claim(NamedTuple):
    """What one part says that it holds."""

    rank: int
    schema: Schema
    coordinates: Coordinates
    digests: Digests


class Replicas:
    """The digests of one version."""

    def __init__(self, key: str, name_groups: NameGroups) -> None:
        self._key = key
        self._name_groups = name_groups
        self._splits = name_groups.splits
        self._claims: list[Claim] = []  # those that were the first at some place
        self._firsts: dict[_Place, tuple[Claim, int]] = {}  # with the entries' kind in its schema

    def add(self, claim: Claim) -> None:
        """Take in a part's digests. Raise if an earlier part has others for the same elements."""
        if not claim.digests:
            return
        self._name_groups.admit(claim.schema)
        if self._splits != self._name_groups.splits:
            self._regroup()
        is_first = False
        for place, kind in self._places(claim):
            first, first_kind = self._firsts.setdefault(place, (claim, kind))
            if first is claim:
                is_first = True
                continue
            is_alike = first.schema is claim.schema and first_kind == kind
            if not is_alike or first.digests[kind] != claim.digests[kind]:
                self._compare(place[0], first, first_kind, claim, kind)
        if is_first:
            self._claims.append(claim)

    def _regroup(self) -> None:
        self._splits = self._name_groups.splits
        self._firsts = {}
        for claim in self._claims:
            for place, kind in self._places(claim):
                self._firsts.setdefault(place, (claim, kind))

    def _places(self, claim: Claim) -> Iterator[tuple[_Place, int]]:
        tiles = claim.schema.packing(claim.coordinates).tiles
        for group, kinds in self._name_groups.members[claim.schema].items():
            for kind in kinds:
                if kind not in claim.digests:
                    continue
                if kind < 0:
                    yield (group, b""), kind
                elif tile := tiles[kind]:
                    yield (group, tile.mark), kind

    def _compare(self, group: int, first: Claim, first_kind: int, claim: Claim, kind: int) -> None:
        """Compare a group's entries one by one, as the parts may keep them in different slots."""
        their_slots = self._name_groups.slots(first.schema)[group, first_kind]
        our_slots = self._name_groups.slots(claim.schema)[group, kind]
        theirs = memoryview(first.digests[first_kind]).cast("Q")
        ours = memoryview(claim.digests[kind]).cast("Q")
        for path, slot in our_slots.items():
            our_digest, their_digest = ours[slot], theirs[their_slots[path]]
            if our_digest != their_digest and our_digest and their_digest:
                raise _difference(self._key, path, first.rank, claim.rank)


def _difference(key: str, path: Path, *ranks: int) -> ConflictError:
    return ConflictError(
        f"{label(key, path)} differs between ranks {min(ranks)} and {max(ranks)}, and a version "
        "has room for only one. If it is meant to differ, give it a name of its own on each rank "
        "(for pipeline stages and experts, the name that it has in the whole model), make it a "
        "DTensor over those ranks, or save it with a Checkpointer. If each rank's put is a whole "
        "value that should replace the last, pass writers=1 and no version=."
    )
