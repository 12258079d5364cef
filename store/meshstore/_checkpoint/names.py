"""What other tools call their files, and which of them their own loaders read."""

import contextlib
import os
import re
from pathlib import Path

from .files import optional_setting

DCP_METADATA = ".metadata"
DCP_RANK_METADATA = re.compile(r"__(\d+)\.metadata")
DCP_DATA = re.compile(r"__(\d+)_\d+\.distcp")
MEGATRON_COMMON = "common.pt"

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


def megatron_backend(folder: Path) -> object:
    """Such as "torch_dist"; None for a folder that Megatron did not write."""
    return optional_setting(folder / "metadata.json", "sharded_backend")


def without_variants(names: list[str]) -> list[str]:
    """Drops such as `unet.fp16.safetensors`, where `unet.safetensors` is there too."""
    present = set(names)
    return [name for name in names if _VARIANT.sub("", name) not in present - {name}]


def unread(folder: Path, read: list[Path]) -> list[str]:
    """The files in a folder, and its subfolders, that seem to hold state and are not in `read`.

    Indexes come first, as each is the way to load a whole series of the others.
    """
    used = {file.relative_to(folder).parts[0] for file in read if folder in file.parents}
    names = sorted(set(os.listdir(folder)) - used)
    found = []
    for name in names:
        with contextlib.suppress(OSError):  # as for a subfolder of another user's
            if not (folder / name).is_dir():
                # A rank that had nothing to write leaves an empty file.
                if holds_state(name) and (folder / name).lstat().st_size:
                    found.append(name)
            elif not name.startswith(".") and any(map(holds_state, os.listdir(folder / name))):
                found.append(f"{name}/")
    return [*filter(ANY_INDEX.fullmatch, names), *found] if found else []
