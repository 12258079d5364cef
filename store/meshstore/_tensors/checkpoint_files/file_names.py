"""Tells, mostly from names, which files in a folder belong to a checkpoint.

A load uses this to choose the files to read, and to warn of the others. A save uses it to decide
whether it may replace a folder. A removal uses it to delete our files and leave the user's.

A checkpoint counts as committed while its manifest exists. So a removal first writes the names of
the files to a marker, then deletes the manifest, then those files, and the marker last. A kill
never leaves a committed checkpoint that lacks a file, and any process that finds the marker can
finish the removal. `series.remove` begins one.
"""

import contextlib
import re
from collections.abc import Collection, Iterable

from meshstore_core.errors import CheckpointError
from meshstore_core.storage import Location, for_each

from .files import MAX_INDEX_BYTES, optional_json, parse_json, read_all
from .manifest import INDEX, MANIFEST, listed_files

DCP_METADATA = ".metadata"
DCP_RANK_METADATA = re.compile(r"__(\d+)\.metadata")
DCP_DATA = re.compile(r"__(\d+)_\d+\.distcp")
MEGATRON_COMMON = "common.pt"

# Our own data files. In object storage their names hold the id of their save.
OUR_DATA = re.compile(r"model-(?:(?P<save>[0-9a-f]{16})-)?\d{5,}-of-\d{5,}\.safetensors")

# An index such as model.safetensors.index.json. A variant, such as "fp16", is Hugging Face's name
# for another set of the same weights, and may come before or after "index".
ANY_INDEX = re.compile(r".+\.(safetensors|bin)(\.\w+)?\.index(\.\w+)?\.json")

# peft's order. An adapter is the checkpoint only where there is no model.
ADAPTERS = ("adapter_model.safetensors", "adapter_model.bin")

REMOVING = ".meshstore-removing"  # the marker of a removal that has begun

_MODEL_FILES = {"config.json", "adapter_config.json", "tokenizer_config.json"}
_ANY_SERIES = re.compile(r"model-.*-of-.*\.safetensors")
_STATE_SUFFIXES = (".safetensors", ".bin", ".pt", ".pth", ".ckpt", ".pkl", ".distcp")


def is_dcp_metadata(name: str) -> bool:
    """Whether this is the name of DCP's metadata, for all ranks or for one."""
    return name == DCP_METADATA or DCP_RANK_METADATA.fullmatch(name) is not None


def holds_state(name: str) -> bool:
    """Whether a file looks like part of a PyTorch checkpoint."""
    if is_dcp_metadata(name):
        return True
    # Hidden files come from a file system or an editor, and training_args.bin has only settings.
    return name.endswith(_STATE_SUFFIXES) and name[0] != "." and name != "training_args.bin"


def megatron_backend(folder: Location) -> object:
    """Return Megatron's format, such as "torch_dist", or None if it did not write this."""
    return optional_json(folder / "metadata.json").get("sharded_backend")


def unread(folder: Location, read: list[Location]) -> list[str]:
    """Return the names in a folder that seem to hold state and are not in `read`.

    A subfolder with such files is listed as "name/". Indexes come first, because passing an index
    is how the user loads all the files that it lists.
    """
    prefix = str(folder).rstrip("/") + "/"
    children = folder.children()
    unread_names = set(children)
    for file in map(str, read):
        if file.startswith(prefix):
            unread_names.discard(file.removeprefix(prefix).partition("/")[0])
    with_state = []
    for name in sorted(unread_names):
        info = children[name]
        if info.kind != "folder":
            is_empty = info.kind == "file" and not info.size  # from a rank with nothing to write
            if holds_state(name) and not is_empty and not save_id(name):
                with_state.append(name)
        elif not name.startswith("."):
            with contextlib.suppress(OSError):  # it may belong to another user
                if any(map(holds_state, (folder / name).children())):
                    with_state.append(f"{name}/")
    if not with_state:
        return []
    return [*sorted(filter(ANY_INDEX.fullmatch, unread_names)), *with_state]


def save_id(name: str) -> str | None:
    """Return the save id in a data file's name, or None. Only saves to a bucket have one."""
    match = OUR_DATA.fullmatch(name)
    return match["save"] if match else None


def check_replaceable(folder: Location, names: Collection[str], is_claimed: bool) -> None:
    """Raise `CheckpointError` unless a save may write to this folder.

    It may if the folder is empty, holds a meshstore checkpoint, or is a model's folder that has a
    `config.json` or the like and no weights yet.

    Args:
        folder: The target of the save.
        names: The folder's listing.
        is_claimed: The caller manages this folder, as a `Checkpointer` manages its steps. Then the
            folder needs no `config.json`, but it still must not hold another tool's weights.
    """
    if MANIFEST in names:
        # A damaged checkpoint may be replaced, but not a user's own file with the manifest's name.
        may_replace = any(map(_ANY_SERIES.fullmatch, names)) or listed_files(folder) is not None
    elif not names or (folder.is_remote and all(map(save_id, names))):
        may_replace = True  # it is empty, or has only what a killed save left
    else:
        may_replace = (is_claimed or _is_model_folder(folder)) and not unread(folder, [])
    if not may_replace:
        raise not_replaceable(folder)


def _is_model_folder(folder: Location) -> bool:
    """Whether a folder has a model's configuration and no subfolders of the user's.

    A project's or a run's folder may have a `config.json` too, and a save must not swap those.
    """
    children = folder.children()
    folders = {name for name, info in children.items() if info.kind == "folder" and name[0] != "."}
    return not _MODEL_FILES.isdisjoint(children) and folders <= {"additional_chat_templates"}


def not_replaceable(target: Location) -> CheckpointError:
    return CheckpointError(
        f"{target} exists and is not a checkpoint that meshstore wrote, so a save will not "
        "replace it. Save to a new or empty directory, or to a model's directory that has a "
        "config.json and no weights or subdirectories."
    )


def data_files(folder: Location) -> list[str]:
    """Return the names of a checkpoint's data files, even if its manifest is damaged."""
    return sorted(filter(OUR_DATA.fullmatch, listed_files(folder) or folder.children()))


def delete_files(folder: Location, names: Iterable[str]) -> None:
    for_each(folder, lambda name: (folder / name).delete(), list(names))


def finish_removal(folder: Location, names: Collection[str], *, keep_marker: bool = False) -> bool:
    """Delete the files that the marker lists, and return whether a removal had begun.

    `names` is the folder's listing.
    """
    marker = folder / REMOVING
    if REMOVING not in names:
        return False
    if MANIFEST in names:  # the removal was killed before it deleted anything, so cancel it
        marker.delete()
        return False
    listed = parse_json(read_all(marker, MAX_INDEX_BYTES), marker)
    if isinstance(listed, list):
        ours = [name for name in names if name == INDEX or OUR_DATA.fullmatch(name)]
        delete_files(folder, [name for name in ours if name in listed])
    if not keep_marker:
        marker.delete()
    return True
