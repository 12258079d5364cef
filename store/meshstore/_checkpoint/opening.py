"""Tells what kind of checkpoint a path holds, and opens it.

A folder often holds more than one: a model and its adapter, two precisions, or an earlier save.
We read the one that the folder's own tool would read, and warn of the rest by name.
"""

import contextlib
import warnings

from meshstore_core.errors import CheckpointError, CheckpointNotFoundError
from meshstore_core.storage import Info, Location
from meshstore_core.storage.local import LocalPath

from . import file_names as known
from .disk_save import displaced, is_vacant
from .expansion import FREE_TENSOR_BYTES, Allowance
from .files import (
    ReplacedError,
    disk_errors,
    file_size,
    member,
    optional_setting,
    read_range,
    some,
    stamps,
    unsupported,
)
from .manifest import INDEX, MANIFEST, read_ours
from .model import Checkpoint
from .readers import hugging_face
from .selecting import EntryName, subtree

MAX_ATTEMPTS = 20  # to open a checkpoint between two saves


def open_checkpoint(path: object, allow_pickle: bool, entry: EntryName | None = None) -> Checkpoint:
    """Open a checkpoint of any format, or one `entry` of it, and warn of whatever is left out.

    This checks structure and coverage. A tensor's bytes are checked as they are read: do that
    inside `Checkpoint.reading`, and then call `Checkpoint.check_unchanged`.
    """
    location = Location.of(path)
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
    found = _locate(path)
    is_folder = found.is_dir()
    before = _stamps(found, is_folder)
    try:
        checkpoint = (_open_directory if is_folder else _open_file)(found, allow_pickle, entry)
    except (CheckpointError, OSError):
        found = _locate(path)
        if _stamps(found, found.is_dir()) == before:
            raise
        return None
    # By name, as a file that is held open would never seem to change.
    files = [file.parent / file.name for file in checkpoint.files]
    after = stamps(files)
    checkpoint.stamps = {file: before.get(file) or after[file] for file in files}
    is_whole = all(after.values()) and after == checkpoint.stamps
    # Ours lists its other files, so it is of one save only if the manifest was there throughout.
    is_whole &= not checkpoint.has_digests or checkpoint.files[0] in before
    return checkpoint if is_whole else None


def _locate(location: Location) -> Location:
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
    """Of the files that may turn out to be the checkpoint at a path."""
    files = [path]
    if is_folder or _lists_others(path.name):
        folder, files = path if is_folder else path.parent, []
        with contextlib.suppress(OSError):
            listed = folder.children()
            files = [folder / n for n in listed if known.holds_state(n) or _lists_others(n)]
    return {file: found for file, found in stamps(files).items() if found}


def _lists_others(name: str) -> bool:
    is_metadata = name == known.DCP_METADATA or known.DCP_RANK_METADATA.fullmatch(name)
    return bool(name == MANIFEST or is_metadata or known.ANY_INDEX.fullmatch(name))


def _check_size(checkpoint: Checkpoint) -> None:
    file_bytes = sum(each.size for each in checkpoint.stamps.values() if each)
    allowance = Allowance(file_bytes, FREE_TENSOR_BYTES)
    for tensor in checkpoint.tensors:
        if tensor.nbytes:
            allowance.spend(tensor.nbytes, tensor.chunks[0].file)


def _open_file(file: Location, allow_pickle: bool, entry: EntryName | None = None) -> Checkpoint:
    start = read_range(file, 0, min(file_size(file), 9))
    if file.name == INDEX and (file.parent / MANIFEST).exists():
        return _open_directory(file.parent, allow_pickle)
    if index := known.ANY_INDEX.fullmatch(file.name):
        if index[1] == "safetensors":
            return hugging_face.read_indexed(file, hugging_face.read_member, "safetensors")
        return hugging_face.read_indexed(file, lambda f: _torch_save(f, allow_pickle), "torch.save")
    if file.name == MANIFEST:
        return _open_directory(file.parent, allow_pickle)
    if _lists_others(file.name):
        listed = list(file.parent.children())
        if file.name != known.DCP_METADATA:  # the caller chose the ranks' own
            listed = [name for name in listed if name != known.DCP_METADATA]
        return _warning_of_the_rest(_dcp(file.parent, listed, allow_pickle, entry), file.parent)
    if file.suffix == ".distcp":
        raise CheckpointError(f"{file} holds one rank's records; pass its directory")
    if file.suffix == ".safetensors" or (start[8:] == b"{" and not start.startswith(b"PK")):
        return hugging_face.read_single(file)
    return _torch_save(file, allow_pickle)


def _open_directory(
    folder: Location, allow_pickle: bool, entry: EntryName | None = None
) -> Checkpoint:
    names = sorted(folder.children())
    if MANIFEST in names:
        checkpoint = read_ours(folder)
    elif any(
        name == known.DCP_METADATA
        or known.DCP_RANK_METADATA.fullmatch(name)
        or (name.endswith(".distcp") and known.holds_state(name))
        for name in names
    ):
        checkpoint = _dcp(folder, names, allow_pickle, entry)
    else:
        visible = [name for name in names if not name.startswith(".")]
        checkpoint = _open_model(folder, visible, allow_pickle)
    return _warning_of_the_rest(checkpoint, folder)


def _open_model(folder: Location, names: list[str], allow_pickle: bool) -> Checkpoint:
    """A folder as Hugging Face's libraries leave it."""
    if file := _chosen_by_config(folder) or _chosen_by_name(folder, names):
        if file.suffix == ".safetensors":
            return hugging_face.read_member(file)
        return _open_file(file, allow_pickle)
    files = [name for name in names if name.endswith(".safetensors")]
    if files := [name for name in files if name not in known.ADAPTERS]:
        return hugging_face.read_unindexed(
            folder, [folder / name for name in known.without_variants(files)]
        )
    if adapter := next((name for name in known.ADAPTERS if name in names), None):
        return _open_file(folder / adapter, allow_pickle)
    if known.megatron_backend(folder) == "zarr":
        advice = "Have Megatron save it again as torch_dist."
        raise unsupported(folder, "Megatron's zarr format", advice)
    held = some(known.unread(folder, []) or names) or "no files"
    raise CheckpointNotFoundError(
        f"{folder} holds no checkpoint of a supported kind: no {MANIFEST}, .safetensors, "
        f".metadata or pytorch_model.bin. It has {held}; pass one of those if it is the checkpoint."
    )


def _chosen_by_config(folder: Location) -> Location | None:
    config = folder / "config.json"
    name = optional_setting(config, "transformers_weights")
    return None if name is None else member(folder, name, config)


def _chosen_by_name(folder: Location, names: list[str]) -> Location | None:
    if name := next((name for name in known.PREFERRED if name in names), None):
        index = folder / f"{name}.index.json"
        # An index that lists this very file makes it one part of several.
        if index.name in names:
            with contextlib.suppress(CheckpointError):
                if folder / name in hugging_face.read_weight_map(index).values():
                    return index
        return folder / name
    for suffix in ".safetensors.", ".bin.":
        indexes = [name for name in names if known.ANY_INDEX.fullmatch(name) and suffix in name]
        if len(indexes := known.without_variants(indexes)) == 1:
            return folder / indexes[0]
        if any(name.endswith(".safetensors") and name not in known.ADAPTERS for name in names):
            break
    return None


def _warning_of_the_rest(checkpoint: Checkpoint, folder: Location) -> Checkpoint:
    if rest := known.unread(folder, checkpoint.files):
        checkpoint.warnings.append(
            f"{folder}: reading {checkpoint.files[0].name}, and not {some(rest)}. To load one of "
            "those, pass its path."
        )
    return checkpoint


def _dcp(
    folder: Location, names: list[str], allow_pickle: bool, entry: EntryName | None
) -> Checkpoint:
    from .readers.dcp import read_dcp  # the readers of pickles need torch, and the others do not

    return read_dcp(folder, names, allow_pickle, entry)


def _torch_save(file: Location, allow_pickle: bool) -> Checkpoint:
    from .readers.torch_save import read_torch_save

    return read_torch_save(file, allow_pickle)
