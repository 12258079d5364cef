"""Tells what kind of checkpoint a path holds, and opens it."""

import warnings
from pathlib import Path

from meshstore_core.errors import CheckpointNotFoundError

from .directory import displaced, is_vacant
from .files import damaged, disk_errors, opened
from .manifest import INDEX, MANIFEST, read_ours
from .model import Checkpoint, Tensor
from .readers import hugging_face

_SINGLE = "model.safetensors"
_TORCH_INDEX = "pytorch_model.bin.index.json"
_TORCH_SINGLE = "pytorch_model.bin"


def open_checkpoint(path: Path, allow_pickle: bool) -> Checkpoint:
    """Checks structure and coverage. A tensor's bytes are checked as they are read."""
    with disk_errors("read", path):
        if is_vacant(path) and (displaced(path) / MANIFEST).exists():
            path = displaced(path)
        if path.is_dir():
            return _open_directory(path, allow_pickle)
        return _open_file(path, allow_pickle)


def _open_file(file: Path, allow_pickle: bool) -> Checkpoint:
    if file.name in (MANIFEST, INDEX, ".metadata") and file.exists():
        return _open_directory(file.parent, allow_pickle)
    if file.name.endswith(".safetensors.index.json"):
        return hugging_face.read_indexed(file, hugging_face.directory_member, "safetensors")
    if file.name.endswith(".bin.index.json"):
        return _torch_indexed(file, allow_pickle)
    with opened(file) as (stream, _):
        start = stream.read(9)
    if file.suffix == ".safetensors" or (start[8:] == b"{" and not start.startswith(b"PK")):
        return hugging_face.read_single(file)
    return _torch_save(file, allow_pickle)


def _open_directory(folder: Path, allow_pickle: bool) -> Checkpoint:
    names = sorted(entry.name for entry in folder.iterdir())
    visible = [name for name in names if not name.startswith(".")]
    if MANIFEST in names:
        return read_ours(folder)
    if ".metadata" in names or any(name.endswith(".distcp") for name in names):
        # The readers of pickles need torch, which the others do without.
        from .readers.dcp import read_dcp

        return read_dcp(folder, allow_pickle)
    indexes = [name for name in visible if name.endswith(".safetensors.index.json")]
    index = folder / (indexes[0] if len(indexes) == 1 else INDEX)
    if index.name in names and not _is_stale(index, names):
        return hugging_face.read_indexed(index, hugging_face.directory_member, "safetensors")
    if files := [name for name in visible if name.endswith(".safetensors")]:
        files = [_SINGLE] if _SINGLE in files else files
        return hugging_face.read_unindexed(folder, [folder / name for name in files])
    if _TORCH_INDEX in names:
        return _torch_indexed(folder / _TORCH_INDEX, allow_pickle)
    if _TORCH_SINGLE in names:
        return _torch_save(folder / _TORCH_SINGLE, allow_pickle)
    if "snapshots" in names and "refs" in names:  # a hub cache's folder for one model
        revision = (folder / "refs" / "main").read_text(errors="replace").strip()
        if revision.isalnum():
            return _open_directory(folder / "snapshots" / revision, allow_pickle)
    raise CheckpointNotFoundError(
        f"{folder} holds no checkpoint: no {MANIFEST}, .safetensors, .metadata or {_TORCH_SINGLE}. "
        f"It has {visible[:8]}; pass one of those if it is the checkpoint."
    )


def _is_stale(index: Path, names: list[str]) -> bool:
    """transformers leaves its index behind when it saves one file over several."""
    if _SINGLE not in names:
        return False
    listed = set(hugging_face.read_weight_map(index).values())
    if not any(file.exists() for file in listed):
        return True
    if index.with_name(_SINGLE) not in listed:
        warnings.warn(f"reading what {index} lists, and ignoring {_SINGLE}", stacklevel=2)
    return False


def _torch_save(file: Path, allow_pickle: bool) -> Checkpoint:
    from .readers.torch_save import read_torch_save

    return read_torch_save(file, allow_pickle)


def _torch_indexed(index: Path, allow_pickle: bool) -> Checkpoint:
    return hugging_face.read_indexed(
        index, lambda file: _torch_tensors(file, allow_pickle), "torch.save"
    )


def _torch_tensors(file: Path, allow_pickle: bool) -> dict[str, Tensor]:
    items = [item for item in _torch_save(file, allow_pickle).items if item.kind is None]
    if any(len(item.path) != 1 for item in items):
        raise damaged(file, "it is no flat dict of tensors")
    return {str(item.path[0]): item.value for item in items}
