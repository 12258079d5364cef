"""What other tools call their files, and which of them their own loaders read."""

import contextlib
import json
import re
from collections.abc import Collection

from meshstore_core.errors import CheckpointError
from meshstore_core.storage import Location, for_each

from .files import MAX_INDEX_BYTES, optional_setting, parse_json, read_all
from .manifest import INDEX, MANIFEST, listed_files

DCP_METADATA = ".metadata"
DCP_RANK_METADATA = re.compile(r"__(\d+)\.metadata")
DCP_DATA = re.compile(r"__(\d+)_\d+\.distcp")
MEGATRON_COMMON = "common.pt"

# Our own data files. In object storage their names hold the id of their save.
OUR_DATA = re.compile(r"model-(?:(?P<save>[0-9a-f]{16})-)?\d{5,}-of-\d{5,}\.safetensors")

# As in model.safetensors.index.json, and with a variant before or after "index".
ANY_INDEX = re.compile(r".+\.(safetensors|bin)(\.\w+)?\.index(\.\w+)?\.json")
_VARIANT = re.compile(r"(?<=.)\.[A-Za-z]\w*(?=(-\d+-of-\d+)?\.(safetensors|json)$)(?<!\.index)")

# The order in which transformers looks, and then diffusers.
PREFERRED = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
    "diffusion_pytorch_model.safetensors.index.json",
    "diffusion_pytorch_model.safetensors",
    "diffusion_pytorch_model.bin.index.json",
    "diffusion_pytorch_model.bin",
)
# peft's order. An adapter is the checkpoint only where there is no model.
ADAPTERS = ("adapter_model.safetensors", "adapter_model.bin")

_STATE_SUFFIXES = (".safetensors", ".bin", ".pt", ".pth", ".ckpt", ".pkl", ".distcp")


def holds_state(name: str) -> bool:
    """Whether a file looks like part of a PyTorch checkpoint."""
    if name == DCP_METADATA or DCP_RANK_METADATA.fullmatch(name):
        return True
    # Hidden files are a file system's or an editor's. training_args.bin has only settings.
    return name.endswith(_STATE_SUFFIXES) and name[0] != "." and name != "training_args.bin"


def megatron_backend(folder: Location) -> object:
    """Such as "torch_dist"; None for a folder that Megatron did not write."""
    return optional_setting(folder / "metadata.json", "sharded_backend")


def without_variants(names: list[str]) -> list[str]:
    """Drops such as `unet.fp16.safetensors`, where `unet.safetensors` is there too."""
    present = set(names)
    return [name for name in names if _VARIANT.sub("", name) not in present - {name}]


def unread(folder: Location, read: list[Location]) -> list[str]:
    """The files in a folder, and its subfolders, that seem to hold state and are not in `read`.

    Indexes come first, as each is the way to load a whole series of the others.
    """
    prefix = str(folder).rstrip("/") + "/"
    inside = (str(file)[len(prefix) :] for file in read if str(file).startswith(prefix))
    children = folder.children()
    names = sorted(children.keys() - {name.partition("/")[0] for name in inside})
    found = []
    for name in names:
        with contextlib.suppress(OSError):  # as for a subfolder of another user's
            kind, size = children[name].kind, children[name].size
            if kind != "folder":
                # A rank that had nothing to write leaves an empty file.
                if holds_state(name) and (size or kind != "file") and not save_id(name):
                    found.append(name)
            elif not name.startswith(".") and any(map(holds_state, (folder / name).children())):
                found.append(f"{name}/")
    return [*filter(ANY_INDEX.fullmatch, names), *found] if found else []


def save_id(name: str) -> str | None:
    """Of the save to object storage that wrote a file of this name."""
    return found["save"] if (found := OUR_DATA.fullmatch(name)) else None


# Which files in a folder are a checkpoint's own, whether a save may go there, and their removal.
#
# A checkpoint counts as committed while its manifest is there. A removal first writes the names of
# its files to a marker, then deletes the manifest, then the other files, and the marker last. So a
# kill never leaves a committed checkpoint that lacks a file, and whoever finds the marker can
# finish.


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
