"""Selects part of a checkpoint's entries. This happens before tensor data is read.

`subtree` implements `entry=`, which makes one entry the root of a new value. `select` keeps entries
at their own paths, and is how a `Checkpointer` restores a batch at a time.

Both keep the *codes* of the tensors that they select. Those are the quantized data and scales of a
wrapper tensor, such as torchao's 8-bit optimizer state, which lie in hidden entries below `CODES`.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from meshstore_core.errors import InvalidTypeError, InvalidValueError, NotFoundError
from meshstore_core.schema import CODES, METADATA, Kind, Path, entry_name, unwrapped_name
from meshstore_core.subtrees import nest

from .files import first_few
from .model import Checkpoint, CheckpointEntry, SavedTensor

EntryName = str | int | Sequence[str | int]  # a dotted name, or a path


def select(checkpoint: Checkpoint, wanted: Mapping[Path, range | None]) -> Checkpoint:
    """Return a checkpoint with only some entries, at their original paths.

    The parents of those entries are kept, and so are the codes of a tensor that is taken whole. A
    list or tuple that loses some of its items becomes a dict with int keys.

    Args:
        checkpoint: An opened checkpoint.
        wanted: The paths to keep. None takes the entry with everything below it. A range takes
            those rows of a tensor, as a smaller tensor.
    """
    by_path = {item.path: item for item in checkpoint.items}
    if unknown := wanted.keys() - by_path.keys():
        raise NotFoundError(f"{checkpoint.files[0]} has no entry {first_few(unknown)}")
    whole = {path for path, rows in wanted.items() if rows is None}
    for path in by_path:  # parents come first
        if path and path[:-1] in whole and wanted.get(path) is None:
            whole.add(path)
    if (CODES,) in by_path:
        encoded = set(map(repr, whole))
        whole |= {p for p in by_path if len(p) > 1 and p[0] == CODES and p[1] in encoded}
    kept = {path[:depth] for path in (*whole, *wanted, ()) for depth in range(len(path) + 1)}
    kept |= {(*path, METADATA) for path in kept} & by_path.keys()
    with_gaps = {path[:-1] for path in by_path.keys() - kept}
    items, parts = [], dict[tuple[SavedTensor, range], SavedTensor]()
    for path, kind, value in checkpoint.items:
        if path not in kept:
            continue
        if (rows := wanted.get(path)) is not None:
            part = _rows(by_path[path], rows)
            value = parts.setdefault((value, rows), part)
        elif kind in (Kind.LIST, Kind.TUPLE) and path in with_gaps:
            kind = Kind.DICT
        items.append(CheckpointEntry(path, kind, value))
    return replace(checkpoint, items=items)


def subtree(items: list[CheckpointEntry], entry: EntryName, what: str) -> list[CheckpointEntry]:
    """Return one entry and everything below it as a value of its own.

    A dotted name may also be a prefix of flat names: "model" finds "model.bias", as "bias". `what`
    names the checkpoint or key in an error.
    """
    moved = _paths_within(items, entry, what)
    found = [item._replace(path=moved[item.path]) for item in items if item.path in moved]
    if found[0].path:
        found.insert(0, CheckpointEntry((), Kind.DICT, None))
    # Codes lie at the top of the value, keyed by the repr of their tensor's path, which changed.
    renamed = {repr(old): repr(new) for old, new in moved.items()}
    codes = [
        item._replace(path=(CODES, renamed[str(item.path[1])], *item.path[2:]))
        for item in items
        if len(item.path) > 1 and item.path[0] == CODES and item.path[1] in renamed
    ]
    if codes and found[0].kind in (Kind.DICT, Kind.ORDERED_DICT):
        found += CheckpointEntry((CODES,), Kind.DICT, None), *codes
    return found


def may_hold(path: Path, entry: EntryName) -> bool:
    """Whether the leaf at this path may overlap the entry. If not, a reader can skip it."""
    name = entry if isinstance(entry, str) else entry_name(_as_path(entry))
    ours, theirs = unwrapped_name(f"{entry_name(path)}."), unwrapped_name(f"{name}.")
    return not name or ours.startswith(theirs) or theirs.startswith(ours)


def _paths_within(items: list[CheckpointEntry], entry: EntryName, what: str) -> dict[Path, Path]:
    """Map each path inside the entry to its path relative to the entry."""
    paths = [item.path for item in items if item.path[:1] != (CODES,)]
    names = {path: entry_name(path) for path in paths if path and path[-1] != METADATA}
    if isinstance(entry, str):
        roots = [path for path, name in names.items() if name == entry] or [
            path for path, name in names.items() if unwrapped_name(name) == unwrapped_name(entry)
        ]
    else:
        roots = [path for path in [_as_path(entry)] if path in names or not path]
    if len(roots) > 1:
        raise InvalidValueError(
            f"{what}: the entry {entry!r} is ambiguous, as it could mean "
            f"{' or '.join(map(str, roots))}. Pass one of these tuples instead."
        )
    if roots:
        depth = len(roots[0])
        return {path: path[depth:] for path in paths if path[:depth] == roots[0]}
    root: Path = ()
    nested: dict[Path, Path] = {}
    if isinstance(entry, str):
        is_tensor = {item.path: item.kind is None for item in items if item.path[:1] != (CODES,)}
        root, nested = nest(is_tensor, entry, what)
    if not nested:
        tops = dict.fromkeys(names[path].partition(".")[0] for path in names if len(path) == 1)
        raise NotFoundError(f"{what} has no entry {entry!r}. It has {first_few(tops) or 'none'}.")
    return {old: new[len(root) :] for old, new in nested.items()}


def _as_path(entry: object) -> Path:
    path = (entry,) if isinstance(entry, int) else entry
    if not isinstance(path, list | tuple) or not all(type(each) in (str, int) for each in path):
        raise InvalidTypeError(f"entry must be a dotted name or a tuple, got {entry!r:.80}")
    return tuple(path)


def _rows(item: CheckpointEntry, rows: range) -> SavedTensor:
    """Return a range of a tensor's rows as a tensor of its own."""
    tensor: SavedTensor = item.value
    has_rows = item.kind is None and tensor.shape and rows.step == 1
    if not has_rows or not 0 <= rows.start <= rows.stop <= tensor.shape[0]:
        raise InvalidValueError(f"entry {entry_name(item.path)!r} has no rows {rows}")
    source, first = tensor.part_of or (tensor, 0)
    shape = (len(rows), *tensor.shape[1:])
    return SavedTensor(tensor.dtype, shape, part_of=(source, first + rows.start))
