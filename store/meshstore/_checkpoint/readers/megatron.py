"""Megatron's `common.pt`, which lies beside a DCP checkpoint and holds all that is not sharded.

Megatron's loader merges it into the state dict. It has the step, and next to that the run's
arguments, which only a full pickle can read. So its entries are taken one by one.
"""

from collections.abc import Iterable
from typing import Any

from meshstore_core.errors import CheckpointError
from meshstore_core.limits import MAX_NESTING
from meshstore_core.schema import Path as EntryPath
from meshstore_core.schema import entry_name
from meshstore_core.storage import Location

from ..expansion import ITEM_BYTES, Allowance
from ..files import on_disk, some
from ..model import CheckpointEntry
from ..plain_values import NeedsPickleError
from .safe_globals import unknown_globals
from .torch_save import safe_load, value_items


def common_entries(
    file: Location,
    sharded: Iterable[EntryPath],
    allow_pickle: bool,
    allowance: Allowance,
    needs_pickle: list[str],
    warnings: list[str],
) -> dict[EntryPath, list[CheckpointEntry]]:
    """What the file adds to the `sharded` entries.

    The names of what it cannot add go to `needs_pickle`, and any other trouble to `warnings`.
    """
    try:
        state, is_complete = _load(file, allow_pickle)
    except NeedsPickleError:
        needs_pickle.append(file.name)
        return {}
    except CheckpointError as error:  # the tensors are of use without it
        warnings.append(f"{file.name} is not loaded. {error}")
        return {}
    if not _has_names(state):
        warnings.append(f"{file} is not loaded, as it holds no state dict. Load it by itself.")
        return {}
    taken = set(sharded)
    parents = {path[:depth] for path in taken for depth in range(1, len(path))}
    entries: dict[EntryPath, list[CheckpointEntry]] = {}
    clashes: list[str] = []

    def add(path: EntryPath, value: Any) -> None:
        allowance.spend(ITEM_BYTES, file)
        if path in taken or (path in parents and not _has_names(value)):
            clashes.append(entry_name(path))
            return
        if path not in parents:
            try:
                entries[path] = value_items(path, value, file, is_complete, allowance)
                return
            except NeedsPickleError:
                if not _has_names(value) or len(path) == MAX_NESTING:
                    needs_pickle.append(entry_name(path))
                    return
        for name, child in value.items():
            add((*path, name), child)

    for name, value in state.items():
        add((name,), value)
    if clashes:
        warnings.append(
            f"{file}: not loaded, as the DCP checkpoint has entries of these names: {some(clashes)}"
        )
    return entries


def _load(file: Location, allow_pickle: bool) -> tuple[Any, bool]:
    """The file's value, and whether a full pickle read it. If not, it may hold `Unknown`s."""
    with on_disk(file) as path:
        try:
            return safe_load(path, file, allow_pickle).value, allow_pickle
        except NeedsPickleError as refusal:
            try:
                return safe_load(path, file, False, unknown=unknown_globals(path)).value, False
            except Exception:
                raise refusal from None


def _has_names(value: object) -> bool:
    return isinstance(value, dict) and all(type(name) is str for name in value)
