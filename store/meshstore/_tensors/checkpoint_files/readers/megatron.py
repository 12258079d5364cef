"""Reads Megatron's `common.pt`, which lies in a DCP folder and holds all that is not sharded.

Megatron's loader merges this file into the state dict, and so do we. It holds plain values such as
the step, but also the run's arguments, which need an unrestricted pickle and Megatron's classes. So
its entries are converted one by one, and those that cannot be read are left out.
"""

from collections.abc import Iterable
from typing import Any

from meshstore._tensors.checkpoint_files.expansion import ITEM_BYTES, Allowance
from meshstore._tensors.checkpoint_files.file_names import megatron_backend
from meshstore._tensors.checkpoint_files.files import first_few, on_disk
from meshstore._tensors.checkpoint_files.model import CheckpointEntry
from meshstore._tensors.checkpoint_files.plain_values import NeedsPickleError
from meshstore_core.errors import CheckpointError
from meshstore_core.limits import MAX_NESTING
from meshstore_core.schema import Path as EntryPath
from meshstore_core.schema import entry_name
from meshstore_core.storage import Location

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
    """Return the entries that the file adds to the `sharded` ones.

    The names of entries that need a pickle are appended to `needs_pickle`. A file of this name that
    is not Megatron's and holds no state dict is named in `warnings`.
    """
    try:
        state, is_complete = _load(file, allow_pickle)
    except NeedsPickleError:
        needs_pickle.append(file.name)
        return {}
    except CheckpointError as error:
        if megatron_backend(file.parent) is not None:
            raise
        warnings.append(f"{file.name} is not loaded. {error}")
        return {}
    if not _has_names(state):
        warnings.append(
            f"{file} is not loaded, because it holds no state dict. Pass its path to load it."
        )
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
        raise CheckpointError(
            f"{file} and the DCP checkpoint beside it both have {first_few(clashes)}, so they may "
            "be from different saves. Move the one that you do not want to another folder."
        )
    return entries


def _load(file: Location, allow_pickle: bool) -> tuple[Any, bool]:
    """Return the file's value, and whether it is complete. If not, it may hold `Unknown`s."""
    with on_disk(file) as path:
        try:
            return safe_load(path, file, allow_pickle).value, allow_pickle
        except NeedsPickleError as refusal:
            try:
                return safe_load(path, file, False, unknown=unknown_globals(path)).value, False
            except Exception:
                raise refusal from None


def _has_names(value: object) -> bool:
    """Whether a value is a dict whose keys are all strings."""
    return isinstance(value, dict) and all(type(name) is str for name in value)
