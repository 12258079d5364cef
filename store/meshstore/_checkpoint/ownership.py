"""Which files in a folder are a checkpoint's own, whether a save may go there, and their removal.

A checkpoint counts as committed while its manifest is there. A removal first writes the names of
its files to a marker, then deletes the manifest, then the other files, and the marker last. So a
kill never leaves a committed checkpoint that lacks a file, and whoever finds the marker can finish.
"""

import json
import re
from collections.abc import Collection

from meshstore_core.errors import CheckpointError
from meshstore_core.storage import Location, for_each

from .files import MAX_INDEX_BYTES, parse_json, read_all
from .manifest import INDEX, MANIFEST, listed_files
from .names import OUR_DATA, save_id, unread

REMOVING = ".meshstore-removing"

_MODEL_FILES = {"config.json", "adapter_config.json", "tokenizer_config.json"}
_ANY_SERIES = re.compile(r"model-.*-of-.*\.safetensors")


def check_replaceable(folder: Location, names: Collection[str], is_claimed: bool) -> None:
    """Raise unless the folder, which has these names in it, is empty, ours, or waiting for weights.

    One that waits has a `config.json`, or the like, and no weights. One that `is_claimed`, as a
    `Checkpointer` claims its steps, needs no such file.
    """
    if MANIFEST in names:
        # A damaged checkpoint counts; a user's own file of the manifest's name does not.
        is_free = any(map(_ANY_SERIES.fullmatch, names)) or listed_files(folder) is not None
    elif not names or (folder.is_remote and all(map(save_id, names))):  # as a killed save leaves it
        is_free = True
    else:
        is_free = (is_claimed or _is_a_models(folder)) and not unread(folder, [])
    if not is_free:
        raise not_ours(folder)


def _is_a_models(folder: Location) -> bool:
    """Not a project's or a run's, which may have a config.json too, and which a save would swap."""
    children = folder.children()
    folders = {name for name, info in children.items() if info.kind == "folder" and name[0] != "."}
    return not _MODEL_FILES.isdisjoint(children) and folders <= {"additional_chat_templates"}


def not_ours(target: Location) -> CheckpointError:
    return CheckpointError(
        f"{target} exists and is not a checkpoint of meshstore's, so a save will not replace it. "
        "Save to a new or empty directory, or to a model's with a config.json and no weights."
    )


def data_files(folder: Location) -> list[str]:
    """The names of a committed checkpoint's data files, also if its manifest is damaged."""
    return sorted(filter(OUR_DATA.fullmatch, listed_files(folder) or folder.children()))


def begin_removal(folder: Location) -> None:
    """Have a committed checkpoint stop counting as one. `finish_removal` does the rest."""
    (folder / REMOVING).put(json.dumps([*data_files(folder), INDEX]).encode())
    (folder / MANIFEST).delete()


def finish_removal(folder: Location, names: Collection[str], *, keep_marker: bool = False) -> bool:
    """Delete what a removal has yet to, among a folder's names. Returns whether one had begun."""
    marker = folder / REMOVING
    if REMOVING not in names:
        return False
    if MANIFEST in names:  # it was killed before its manifest went
        marker.delete()
        return False
    listed = parse_json(read_all(marker, MAX_INDEX_BYTES), marker)
    ours = [name for name in names if name == INDEX or OUR_DATA.fullmatch(name)]
    doomed = [folder / name for name in ours if isinstance(listed, list) and name in listed]
    for_each(folder, lambda file: file.delete(), doomed)
    if not keep_marker:
        marker.delete()
    return True
