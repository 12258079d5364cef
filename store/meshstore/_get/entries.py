"""Finds the entry that a caller names, by a dotted name or by its path."""

from collections.abc import Sequence
from typing import Any

from meshstore_core.errors import InvalidTypeError, InvalidValueError, NotFoundError
from meshstore_core.schema import Path, label

from .snapshot import Held

EntryName = str | int | Sequence[str | int]


def find_entry(options: Sequence[tuple[Held, Any]], asked: str) -> tuple[Held, Path]:
    """The one entry that a name means, among some versions."""
    matches = [(held, path) for held, name in options for path in paths_named(held, name)]
    if len(matches) > 1:
        meanings = " or ".join(f"{path} of key {held.manifest.key!r}" for held, path in matches)
        raise InvalidValueError(
            f"{label(asked)}: the name is ambiguous, as it could mean entry {meanings}. "
            "Name the entry by that tuple."
        )
    if not matches:
        held, name = options[-1]
        beside = "" if held.manifest.key == asked else f"{label(asked)} is not in the store, and "
        raise NotFoundError(
            f"{beside}{label(held.manifest.key)} has no entry {name!r}; ts.stat lists its entries."
        )
    return matches[0]


def paths_named(held: Held, name: object) -> list[Path]:
    if isinstance(name, str):
        return held.contents.by_name.get(name, [])
    path = (name,) if isinstance(name, int) else name
    if not isinstance(path, list | tuple) or not all(isinstance(each, str | int) for each in path):
        raise InvalidTypeError(
            f"{label(held.manifest.key)}: an entry is a dotted name or a tuple, not {name!r}"
        )
    return [tuple(path)] if tuple(path) in held.contents.entries else []
