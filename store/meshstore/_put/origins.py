"""Where this process's ranks stand in each key, for the store that may succeed this one.

Parts without `version=` are matched by count, and only the store counts. If it restarts after
rank 0 has put step 2 and before rank 1 has, its successor would pair rank 0's step 3 with rank 1's
step 2. So a rank's first part in a new store says which version it last began in the old one, and
the store matches only ranks that say the same.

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
_steps: OrderedDict[tuple[str, Writer, str], _Steps] = OrderedDict()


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


def note_begun(store_name: str, secret: bytes, put: Put, numbered: Numbered) -> None:
    lane = put.lane if put.version is None else None
    for item, life, version in zip(put.items, numbered.lives, numbered.versions, strict=True):
        _note((store_name, put.writer, item.key), lane, _Step(secret, life, version))


def note_failed(store_name: str, secret: bytes, writer: Writer, keys: list[str]) -> None:
    """`secret` is that of the store which is being told, or empty if there is none."""
    if stores.was_found(store_name):  # before the first store, no rank can have put
        for key in keys:
            _note((store_name, writer, key), None, _Step(secret, 0, AFTER_FAILURE))


def _note(name: tuple[str, Writer, str], lane: tuple[Shape, ...] | None, step: _Step) -> None:
    if not name[1].job:
        return  # its parts always carry a version
    steps = _steps.pop(name, None)
    if steps is None or lane is None:
        steps = {}
    steps[lane] = step
    _steps[name] = steps
    if len(_steps) > MAX_REMEMBERED:
        _steps.popitem(last=False)
