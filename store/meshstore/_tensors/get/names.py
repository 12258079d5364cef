"""Finds the stored entry that a name means, and applies `mapping=`.

An entry's *path* is the tuple of keys that leads to it, such as `("model", "0.weight")`. Its
*dotted name* joins those with dots. Users may give either.
"""

import contextlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from meshstore_core.errors import (
    InvalidTypeError,
    InvalidValueError,
    NotFoundError,
)
from meshstore_core.planner.mapping import Recipe
from meshstore_core.schema import Path, entry_name, label, unwrapped_name

from .source import HeldVersion

EntryName = str | int | Sequence[str | int]
NameMapping = Mapping[Any, Recipe] | Callable[[str], Recipe | None]


def find_entry(options: Sequence[tuple[HeldVersion, Any]], asked: str) -> tuple[HeldVersion, Path]:
    """Return the one entry that a name means, or raise if there is none or several.

    `options` pairs each version to search with the name to look for in it. `asked` is the key that
    the caller gave. In that key's own version, a name may also be a prefix of flat names, and the
    version's contents then change to have those in a dict.
    """
    version, name = options[0]
    if version.is_of(asked) and isinstance(name, str) and not paths_named(version, name):
        version.contents = version.contents.nested(name, label(asked))
    matches = []
    for version, name in options:
        matches += [(version, path) for path in paths_named(version, name)]
    if len(matches) > 1:
        meanings = " or ".join(
            f"{path} of key {version.manifest.key!r}" for version, path in matches
        )
        raise InvalidValueError(
            f"{label(asked)}: the name is ambiguous, as it could mean entry {meanings}. Name the "
            "entry by the tuple that you mean."
        )
    if not matches:
        version, name = options[-1]
        key = version.manifest.key
        message = f"{label(key)} has no entry {name!r}; ts.stat lists its entries."
        if key != asked:
            message = f"{label(asked)} is not in the store, and {message}"
        raise NotFoundError(message)
    return matches[0]


def paths_named(version: HeldVersion, name: object) -> list[Path]:
    """Return the entries that have this path or dotted name.

    If a dotted name finds none, it is compared again without what torch's module wrappers add, such
    as `_orig_mod.`.
    """
    contents = version.contents
    if isinstance(name, str):
        if name in contents.by_name:
            return contents.by_name[name]
        return contents.by_unwrapped_name.get(unwrapped_name(name), [])
    path = (name,) if isinstance(name, int) else name
    if not isinstance(path, list | tuple) or not all(isinstance(key, str | int) for key in path):
        raise InvalidTypeError(
            f"{label(version.manifest.key)}: an entry is a dotted name or a tuple, not {name!r}"
        )
    return [tuple(path)] if tuple(path) in contents.entries else []


def check_mapping(key: str, mapping: object) -> None:
    if not (mapping is None or isinstance(mapping, Mapping) or callable(mapping)):
        raise InvalidTypeError(
            f"{label(key)}: mapping must be a dict or a function, got {mapping!r:.80}"
        )


def recipe_for(mapping: NameMapping | None, path: Path) -> Recipe | None:
    """Return what the mapping gives for a destination's entry, or None if it gives nothing."""
    if isinstance(mapping, Mapping):
        return mapping.get(path, mapping.get(entry_name(path)))
    return None if mapping is None else mapping(entry_name(path))


def mapped_container(version: HeldVersion, mapping: NameMapping | None, path: Path) -> Path | None:
    """Return the stored entry that the mapping gives for a container, if it gives exactly one.

    A mapping function may have been written for the names of tensors only, so its errors are
    ignored.
    """
    with contextlib.suppress(Exception):
        recipe = recipe_for(mapping, path)
        if isinstance(recipe, str | tuple):
            [stored_path] = paths_named(version, recipe)
            return stored_path
    return None


def unknown_names(mapping: NameMapping | None, destination: list[Path]) -> list[Any]:
    """Return the keys of a dict mapping that name nothing in the destination."""
    if not isinstance(mapping, Mapping):
        return []
    known = {*destination, *map(entry_name, destination)}
    return [name for name in mapping if name not in known]
