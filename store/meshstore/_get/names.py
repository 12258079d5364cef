"""Finds the stored entry that a name means, and applies a get's `mapping=`."""

import contextlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from meshstore_core.errors import InvalidTypeError, InvalidValueError, NotFoundError
from meshstore_core.planner.mapping import Recipe
from meshstore_core.schema import Path, entry_name, label, unwrapped_name

from .snapshot import Held

EntryName = str | int | Sequence[str | int]
NameMapping = Mapping[Any, Recipe] | Callable[[str], Recipe | None]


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
    """By a path or a dotted name; failing that, by the name without what torch's wrappers add."""
    contents = held.contents
    if isinstance(name, str):
        return contents.by_name.get(name) or contents.by_unwrapped_name.get(
            unwrapped_name(name), []
        )
    path = (name,) if isinstance(name, int) else name
    if not isinstance(path, list | tuple) or not all(isinstance(each, str | int) for each in path):
        raise InvalidTypeError(
            f"{label(held.manifest.key)}: an entry is a dotted name or a tuple, not {name!r}"
        )
    return [tuple(path)] if tuple(path) in contents.entries else []


def check_mapping(key: str, mapping: object) -> None:
    if not (mapping is None or isinstance(mapping, Mapping) or callable(mapping)):
        raise InvalidTypeError(
            f"{label(key)}: mapping must be a dict or a function, got {mapping!r:.80}"
        )


def recipe_for(mapping: NameMapping | None, path: Path) -> Recipe | None:
    if isinstance(mapping, Mapping):
        return mapping.get(path, mapping.get(entry_name(path)))
    return None if mapping is None else mapping(entry_name(path))


def mapped_container(held: Held, mapping: NameMapping | None, path: Path) -> Path | None:
    """The stored entry that a mapping gives for a container, which it need not expect."""
    with contextlib.suppress(Exception):
        if isinstance(recipe := recipe_for(mapping, path), str | tuple):
            [found] = paths_named(held, recipe)
            return found
    return None


def unknown_names(mapping: NameMapping | None, destination: list[Path]) -> list[Any]:
    """The names that a mapping has and the destination has not."""
    if not isinstance(mapping, Mapping):
        return []
    known = {*destination, *map(entry_name, destination)}
    return [name for name in mapping if name not in known]
