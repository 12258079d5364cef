"""Keeps the ranks' parts matched by count through a restart of the store.

Suppose that a store restarts after rank 0 has put step 2, and before rank 1 has. Its successor
counts from the start, and would pair rank 0's step 3 with rank 1's step 2. So this process
remembers the version that each of its ranks last began. A rank's first part in a new store carries
a hash of that, its *origin*, and the store matches only ranks whose origins are equal.
"""

from collections import OrderedDict
from typing import NamedTuple

import xxhash

from meshstore._tensors.client import stores
from meshstore_core.messages.records import Writer
from meshstore_core.messages.to_controller import AFTER_FAILURE, Numbered, Put
from meshstore_core.regions import Shape

MAX_REMEMBERED = 65_536  # pairs of a rank and a key in `_steps`; the oldest are forgotten


class _LastBegun(NamedTuple):
    """The last version that a rank began."""

    secret: bytes  # of the store that counted it
    generation: int
    version: int  # or AFTER_FAILURE

    def origin(self) -> int:
        """Return a positive hash that is equal for ranks at the same step, or `AFTER_FAILURE`."""
        if self.version == AFTER_FAILURE:
            return AFTER_FAILURE
        return xxhash.xxh3_64_intdigest(repr(self).encode()) >> 1 | 1


# A rank's last step for each set of meshes. A put with `version=`, or a failure, applies to all
# meshes, and is kept under None.
_Steps = dict[tuple[Shape, ...] | None, _LastBegun]
_Name = tuple[str, Writer, str]  # of a store, a rank and a key
_steps: OrderedDict[_Name, _Steps] = OrderedDict()

Notes = list[tuple[_Name, _Steps, _Steps]]  # each record that a part changed, before and after


def origins_of(store_name: str, secret: bytes, put: Put) -> list[int] | None:
    """Return the put's origins, or None if the rank's last steps were not in an earlier store."""
    if put.meshes is None:
        return None
    origins = [0] * len(put.items)
    for index, item in enumerate(put.items):
        steps = _steps.get((store_name, put.writer, item.key), {})
        step = steps.get(put.meshes) or steps.get(None)
        if step is not None and step.secret != secret:
            origins[index] = step.origin()
    return origins if any(origins) else None


def note_begun(store_name: str, secret: bytes, put: Put, numbered: Numbered) -> Notes:
    """Record the versions that a part has joined. Return what `take_back` needs to undo that."""
    if put.meshes is None or not put.writer.job:
        return []  # the parts of a writer with no job always have `version=`
    meshes = put.meshes if put.version is None else None
    notes = []
    for index, item in enumerate(put.items):
        step = _LastBegun(secret, numbered.generations[index], numbered.versions[index])
        notes.append(_note((store_name, put.writer, item.key), meshes, step))
    return notes


def take_back(notes: Notes) -> bool:
    """Undo `note_begun`. Return False, and change nothing, if the rank has put a key since."""
    if any(_steps.get(name) is not after for name, _, after in notes):
        return False
    for name, before, _ in notes:
        _steps[name] = before
    return True


def note_failed(store_name: str, secret: bytes, writer: Writer, keys: list[str]) -> None:
    """Record that a rank's part failed. `secret` is that of the running store, or empty if none."""
    if writer.job and stores.was_found(store_name):  # before the first store, no rank can have put
        for key in keys:
            _note((store_name, writer, key), None, _LastBegun(secret, 0, AFTER_FAILURE))


def _note(
    name: _Name, meshes: tuple[Shape, ...] | None, step: _LastBegun
) -> tuple[_Name, _Steps, _Steps]:
    before = _steps.pop(name, {})
    after = _steps[name] = {None: step} if meshes is None else {**before, meshes: step}
    if len(_steps) > MAX_REMEMBERED:
        _steps.popitem(last=False)
    return name, before, after
