"""Detects which kind of checkpoint a path holds, and opens it with the right reader.

A folder often holds more than one: a model and its adapter, two precisions, or an earlier save. We
read the one that the tool which wrote the folder would read, and name the others in a warning.

A save may replace the files while they are being opened. So their stamps are compared before and
after, and the opening starts again if they differ.
"""

import contextlib
import warnings
from functools import partial

from meshstore_core.errors import CheckpointError, CheckpointNotFoundError
from meshstore_core.storage import Info, Location, location_of
from meshstore_core.storage.local import LocalPath

from . import file_names as known
from .disk_save import displaced, is_vacant
from .expansion import FREE_TENSOR_BYTES, Allowance
from .files import (
    ReplacedError,
    disk_errors,
    file_size,
    first_few,
    read_range,
    stamps,
    unsupported,
)
from .manifest import INDEX, MANIFEST, read_ours
from .model import Checkpoint
from .readers import hugging_face
from .selecting import EntryName, subtree

MAX_ATTEMPTS = 20  # to open a checkpoint that saves keep replacing


def open_checkpoint(path: object, allow_pickle: bool, entry: EntryName | None = None) -> Checkpoint:
    """Open a checkpoint of any format, or one `entry` of it, and warn of whatever is left out.

    This checks the structure, and that the chunks cover each tensor. A tensor's bytes are checked
    when they are read. Read them inside `Checkpoint.reading`, and call `Checkpoint.check_unchanged`
    afterwards.
    """
    location = location_of(path)
    for _ in range(MAX_ATTEMPTS):
        with disk_errors("read", location):
            checkpoint = _open_unless_replaced(location, allow_pickle, entry)
        if checkpoint is not None:
            if entry is not None:
                checkpoint.items = subtree(checkpoint.items, entry, str(location))
            _check_size(checkpoint)
            for text in checkpoint.warnings:
                warnings.warn(text, stacklevel=2)
            return checkpoint
    raise ReplacedError(f"{location} keeps changing. Try again once its writer has finished.")


def _open_unless_replaced(
    path: Location, allow_pickle: bool, entry: EntryName | None
) -> Checkpoint | None:
    """Open a checkpoint, or return None if its files changed in the meantime."""
    located = _locate(path)
    is_folder = located.is_dir()
    before = _stamps(located, is_folder)
    try:
        if is_folder:
            checkpoint = _open_directory(located, allow_pickle, entry)
        else:
            checkpoint = _open_file(located, allow_pickle, entry)
    except (CheckpointError, OSError):
        located = _locate(path)
        if _stamps(located, located.is_dir()) == before:
            raise
        return None
    # Look the files up by name again, because one that is held open never seems to change.
    files = [file.parent / file.name for file in checkpoint.files]
    after = stamps(files)
    checkpoint.stamps = {file: before.get(file) or after[file] for file in files}
    is_whole = all(after.values()) and after == checkpoint.stamps
    # Our files are known to come from one save only if the manifest was there all along.
    is_whole &= not checkpoint.has_digests or checkpoint.files[0] in before
    return checkpoint if is_whole else None


def _locate(location: Location) -> Location:
    """Follow a path to a displaced checkpoint, a link's target, or a hub cache's snapshot."""
    if not isinstance(location, LocalPath):
        return location
    path = location.path
    with contextlib.suppress(FileNotFoundError):  # a save moved it just now
        if is_vacant(path) and (displaced(path) / MANIFEST).exists():
            return LocalPath(displaced(path))
    if path.is_symlink() and path.is_dir():  # such as `latest`, which may move on meanwhile
        path = path.resolve()
    if (path / "snapshots").is_dir() and (path / "refs" / "main").is_file():  # in a hub cache
        revision = (path / "refs" / "main").read_text(errors="replace").strip()
        if revision.isalnum():
            path = path / "snapshots" / revision
    return LocalPath(path)


def _stamps(path: Location, is_folder: bool) -> dict[Location, Info]:
    """Return the stamps of all files that may turn out to be part of the checkpoint."""
    files = [path]
    if is_folder or _lists_others(path.name):
        folder = path if is_folder else path.parent
        files = []
        with contextlib.suppress(OSError):
            for name in folder.children():
                if known.holds_state(name) or _lists_others(name):
                    files.append(folder / name)
    return {file: stamp for file, stamp in stamps(files).items() if stamp}


def _lists_others(name: str) -> bool:
    """Whether a file of this name lists other files: a manifest, DCP's metadata or an index."""
    return bool(name == MANIFEST or known.is_dcp_metadata(name) or known.ANY_INDEX.fullmatch(name))


def _check_size(checkpoint: Checkpoint) -> None:
    """Refuse tensors that are far larger than the files which describe them."""
    file_bytes = sum(stamp.size for stamp in checkpoint.stamps.values() if stamp)
    allowance = Allowance(file_bytes, FREE_TENSOR_BYTES)
    for tensor in checkpoint.tensors:
        if tensor.nbytes:
            allowance.spend(tensor.nbytes, tensor.chunks[0].file)


def _open_file(file: Location, allow_pickle: bool, entry: EntryName | None = None) -> Checkpoint:
    start = read_range(file, 0, min(file_size(file), 9))
    if file.name == MANIFEST or (file.name == INDEX and (file.parent / MANIFEST).exists()):
        return _open_directory(file.parent, allow_pickle, entry)
    index = known.ANY_INDEX.fullmatch(file.name)
    if index and index[1] == "safetensors":
        return hugging_face.read_indexed(file, hugging_face.read_member, "safetensors")
    if index:
        read_member = partial(_torch_save, allow_pickle=allow_pickle)
        return hugging_face.read_indexed(file, read_member, "torch.save")
    if known.is_dcp_metadata(file.name):
        listed = list(file.parent.children())
        if file.name != known.DCP_METADATA:  # the user chose the per-rank metadata
            listed = [name for name in listed if name != known.DCP_METADATA]
        return _warn_of_unread(_dcp(file.parent, listed, allow_pickle, entry), file.parent)
    if file.suffix == ".distcp":
        raise CheckpointError(f"{file} is only one rank's part of a checkpoint; pass its directory")
    if file.suffix == ".safetensors" or (start[8:] == b"{" and not start.startswith(b"PK")):
        return hugging_face.read_single(file)
    return _torch_save(file, allow_pickle)


def _open_directory(folder: Location, allow_pickle: bool, entry: EntryName | None) -> Checkpoint:
    names = sorted(folder.children())
    visible = [name for name in names if not name.startswith(".")]
    has_dcp_data = any(name.endswith(".distcp") for name in visible)
    if MANIFEST in names:
        checkpoint = read_ours(folder)
    elif has_dcp_data or any(map(known.is_dcp_metadata, names)):
        checkpoint = _dcp(folder, names, allow_pickle, entry)
    else:
        checkpoint = _open_model(folder, visible, allow_pickle)
    return _warn_of_unread(checkpoint, folder)


def _open_model(folder: Location, names: list[str], allow_pickle: bool) -> Checkpoint:
    """Open a folder that Hugging Face's libraries wrote, choosing files as they would."""
    file = hugging_face.main_file(folder, names)
    if file and file.suffix == ".safetensors":
        return hugging_face.read_member(file)
    if file:
        return _open_file(file, allow_pickle)
    files = hugging_face.weight_files(folder, names)
    if files:
        return hugging_face.read_unindexed(folder, files)
    for adapter in known.ADAPTERS:
        if adapter in names:
            return _open_file(folder / adapter, allow_pickle)
    if known.megatron_backend(folder) == "zarr":
        advice = "Save it again from Megatron, in the torch_dist format."
        raise unsupported(folder, "Megatron's zarr format", advice)
    contents = "It has no visible files."
    others = first_few(known.unread(folder, []) or names)
    if others:
        contents = f"It has {others}. If one of those is the checkpoint, pass its path."
    raise CheckpointNotFoundError(
        f"{folder} holds no checkpoint of a supported kind: no {MANIFEST}, .safetensors, "
        f".metadata or pytorch_model.bin. {contents}"
    )


def _warn_of_unread(checkpoint: Checkpoint, folder: Location) -> Checkpoint:
    rest = known.unread(folder, checkpoint.files)
    if checkpoint.has_digests and folder.is_remote:  # a save to a bucket copies an adapter's file
        rest = [name for name in rest if name != known.ADAPTERS[0]]
    if rest:
        checkpoint.warnings.append(
            f"{folder}: reading {checkpoint.files[0].name}, and not {first_few(rest)}. To load "
            "one of those, pass its path."
        )
    return checkpoint


def _dcp(
    folder: Location, names: list[str], allow_pickle: bool, entry: EntryName | None
) -> Checkpoint:
    from .readers.dcp import read_dcp  # imported here, because it needs torch

    return read_dcp(folder, names, allow_pickle, entry)


def _torch_save(file: Location, allow_pickle: bool) -> Checkpoint:
    from .readers.torch_save import read_torch_save  # imported here, because it needs torch

    return read_torch_save(file, allow_pickle)
