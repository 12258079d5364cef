"""Implements `entry=`, which makes one entry of a checkpoint the root of a new value.

This happens before tensor data is read. The *codes* of the selected tensors stay with them. Those
are the quantized data and scales of a wrapper tensor, such as torchao's 8-bit optimizer state,
which lie in hidden entries below `CODES`.
"""

from collections.abc import Sequence

from meshstore_core.errors import InvalidTypeError, InvalidValueError, NotFoundError
from meshstore_core.schema import CODES, METADATA, Kind, Path, entry_name, unwrapped_name
from meshstore_core.subtrees import nest

from .files import first_few
from .model import CheckpointEntry

EntryName = str | int | Sequence[str | int]  # a dotted name, or a path


def subtree(items: list[CheckpointEntry], entry: EntryName, what: str) -> list[CheckpointEntry]:
    """Return one entry and everything below it as a value of its own.

    A dotted name may also be a prefix of flat names: "model" finds "model.bias", as "bias". `what`
    names the checkpoint or key in an error.
    """
    moved = _paths_within(items, entry, what)
    selected = [item._replace(path=moved[item.path]) for item in items if item.path in moved]
    if selected[0].path:
        selected.insert(0, CheckpointEntry((), Kind.DICT, None))
    # Codes lie at the top of the value, keyed by the repr of their tensor's path, which changed.
    renamed: dict[object, str] = {repr(old): repr(new) for old, new in moved.items()}
    codes = []
    for path, kind, value in items:
        if len(path) > 1 and path[0] == CODES and path[1] in renamed:
            codes.append(CheckpointEntry((CODES, renamed[path[1]], *path[2:]), kind, value))
    if codes and selected[0].kind in (Kind.DICT, Kind.ORDERED_DICT):
        selected += CheckpointEntry((CODES,), Kind.DICT, None), *codes
    return selected


def may_hold(path: Path, entry: EntryName) -> bool:
    """Whether the leaf at this path may overlap the entry. If not, a reader can skip it."""
    name = entry if isinstance(entry, str) else entry_name(_as_path(entry))
    ours, theirs = unwrapped_name(f"{entry_name(path)}."), unwrapped_name(f"{name}.")
    return not name or ours.startswith(theirs) or theirs.startswith(ours)


def _paths_within(items: list[CheckpointEntry], entry: EntryName, what: str) -> dict[Path, Path]:
    """Map each path inside the entry to its path relative to the entry."""
    is_tensor = {item.path: item.kind is None for item in items if item.path[:1] != (CODES,)}
    names = {path: entry_name(path) for path in is_tensor if path and path[-1] != METADATA}
    roots = _paths_named(names, entry)
    if len(roots) > 1:
        raise InvalidValueError(
            f"{what}: the entry {entry!r} is ambiguous, as it could mean "
            f"{' or '.join(map(str, roots))}. Pass one of these tuples instead."
        )
    if roots:
        depth = len(roots[0])
        return {path: path[depth:] for path in is_tensor if path[:depth] == roots[0]}
    if isinstance(entry, str):
        root, nested = nest(is_tensor, entry, what)
        if nested:
            return {old: new[len(root) :] for old, new in nested.items()}
    tops = dict.fromkeys(names[path].partition(".")[0] for path in names if len(path) == 1)
    raise NotFoundError(f"{what} has no entry {entry!r}. It has {first_few(tops) or 'none'}.")


def _paths_named(names: dict[Path, str], entry: EntryName) -> list[Path]:
    """Return the paths that the entry may mean. Failing an exact name, wrappers are ignored."""
    if not isinstance(entry, str):
        path = _as_path(entry)
        return [path] if path in names or not path else []
    exact = [path for path, name in names.items() if name == entry]
    if exact:
        return exact
    return [path for path, name in names.items() if unwrapped_name(name) == unwrapped_name(entry)]


def _as_path(entry: object) -> Path:
    path = (entry,) if isinstance(entry, int) else entry
    if not isinstance(path, list | tuple) or not all(type(name) in (str, int) for name in path):
        raise InvalidTypeError(f"entry must be a dotted name or a tuple, got {entry!r:.80}")
    return tuple(path)
