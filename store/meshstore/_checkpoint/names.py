"""What other tools call their files, and which of them their own loaders read."""

import contextlib
import re

from meshstore_core.storage import Location

from .files import optional_setting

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
