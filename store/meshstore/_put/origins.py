"""Where this process's ranks stand in each key, for the store that may succeed this one.

Parts without `version=` are matched by count, and only the store counts. If it restarts after
rank 0 has put step 2 and before rank 1 has, its successor would pair rank 0's step 3 with rank 1's
step 2. So a rank's first part in a new store says which version it last began in the old one, and
the store matches only ranks that say the same. A part that the restart cut short is taken back,
and put again in the new store.

Everything here runs on the client's loop.
"""

from collections import OrderedDict
from typing import NamedTuple

import xxhash

from meshstore_core.messages.records import Writer
from meshstore_core.messages.to_controller import AFTER_FAILURE, Numbered, Origins, Put
from meshstore_core.regions import Shape

from .._client import stores

MAX_REMEMBERED = 65_536  # pairs of a rank and a key; those put longest ago are forgotten


class _Step(NamedTuple):
    secret: bytes  # of the store that counted it
    life: int
    version: int  # or AFTER_FAILURE

    def origin(self) -> int:
        if self.version == AFTER_FAILURE:
            return AFTER_FAILURE
        return xxhash.xxh3_64_intdigest(repr(self).encode()) >> 1 | 1


# By lane. An explicit version or a failure holds for all lanes, and is under None.
_Steps = dict[tuple[Shape, ...] | None, _Step]
_Name = tuple[str, Writer, str]  # of a store, a rank and a key
_steps: OrderedDict[_Name, _Steps] = OrderedDict()

Notes = list[tuple[_Name, _Steps, _Steps]]  # what one part changed: from what, and to what


def of(store_name: str, secret: bytes, put: Put) -> Origins | None:
    """None unless `put` is the rank's first part of some key in this store."""
    if put.lane is None:
        return None
    found = []
    for item in put.items:
        steps = _steps.get((store_name, put.writer, item.key))
        step = steps and (steps.get(put.lane) or steps.get(None))
        found.append(step.origin() if step and step.secret != secret else 0)
    return Origins(found, stores.is_foreign(store_name)) if any(found) else None


def note_begun(store_name: str, secret: bytes, put: Put, numbered: Numbered) -> Notes:
    if not put.writer.job:
        return []  # its parts always carry a version
    lane = put.lane if put.version is None else None
    return [
        _note((store_name, put.writer, item.key), lane, _Step(secret, life, version))
        for item, life, version in zip(put.items, numbered.lives, numbered.versions, strict=True)
    ]


def take_back(notes: Notes) -> bool:
    """Stand where the rank stood before a part. False if it has put or failed on a key since."""
    if any(_steps.get(name) is not after for name, _, after in notes):
        return False
    for name, before, _ in notes:
        _steps[name] = before
    return True


def note_failed(store_name: str, secret: bytes, writer: Writer, keys: list[str]) -> None:
    """`secret` is that of the store which is being told, or empty if there is none."""
    if writer.job and stores.was_found(store_name):  # before the first store, no rank can have put
        for key in keys:
            _note((store_name, writer, key), None, _Step(secret, 0, AFTER_FAILURE))


def _note(name: _Name, lane: tuple[Shape, ...] | None, step: _Step) -> tuple[_Name, _Steps, _Steps]:
    before = _steps.pop(name, {})
    after = _steps[name] = {None: step} if lane is None else {**before, lane: step}
    if len(_steps) > MAX_REMEMBERED:
        _steps.popitem(last=False)
    return name, before, after
