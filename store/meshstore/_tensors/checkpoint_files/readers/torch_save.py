"""Reads `torch.save` files, and DCP's records, with torch's own `weights_only` unpickler.

Before torch sees a file, this checks its CRCs and that its pickle will not expand without bound. If
torch then refuses it, the error says whether the file is damaged or needs `allow_pickle=True`.
"""

import io
import pickle
import re
import tempfile
import warnings
import zipfile
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import IO, Any, NamedTuple

import torch
from torch.distributed.tensor import DTensor

from meshstore._tensors.checkpoint_files.expansion import FREE_OBJECT_BYTES, Allowance, check_pickle
from meshstore._tensors.checkpoint_files.files import (
    ZIP_START,
    check_file_type,
    damaged,
    disk_errors,
    file_size,
    read_range,
    unsupported,
)
from meshstore._tensors.checkpoint_files.model import (
    ITEMSIZES,
    Checkpoint,
    CheckpointEntry,
    Chunk,
    Elements,
    SavedTensor,
    check_tree,
    checked_shape,
    too_large,
)
from meshstore._tensors.checkpoint_files.plain_values import (
    NeedsPickleError,
    expanded_size,
    to_json,
)
from meshstore._tensors.dtensor.private import without_subclass_functions
from meshstore._tensors.dtensor.tensors import local_data
from meshstore._tensors.dtensor.wrappers import decode, is_wrapper
from meshstore._tensors.values.dtypes import dtype_name
from meshstore._tensors.values.plain import as_rows
from meshstore._tensors.values.tree import Node, flatten, flatten_at
from meshstore_core.errors import CheckpointError, InvalidValueError, StoreError
from meshstore_core.regions import whole_region
from meshstore_core.schema import Kind, entry_name
from meshstore_core.schema import Path as EntryPath
from meshstore_core.storage import Location
from meshstore_core.storage.local import LocalPath

from .safe_globals import load_ordinary

DOWNLOAD_BYTES = 16 << 20  # held in memory at a time by `on_disk`

_OLD_MAGIC = torch.serialization.MAGIC_NUMBER.to_bytes(10, "little")
_OLD_PICKLES = 5  # the magic number, a version, the writer's system, the value, its storages
_TRUST = "If you trust the file, pass allow_pickle=True."


class Loaded(NamedTuple):
    """A loaded value, and whether its bytes were verified by CRCs."""

    value: Any
    has_crc: bool


def read_torch_save(file: Location, allow_pickle: bool) -> Checkpoint:
    with on_disk(file) as path, disk_errors("read", file), open(path, "rb") as stream:
        size = stream.seek(0, io.SEEK_END)
        value, has_crc = safe_load(path, file, allow_pickle)
    items = value_items((), value, file, allow_pickle, Allowance(size, FREE_OBJECT_BYTES))
    check_tree(items, file)
    checkpoint = Checkpoint("torch.save", items, [file])
    for tensor in checkpoint.tensors:
        tensor.has_crc = has_crc
    return checkpoint


@contextmanager
def on_disk(file: Location) -> Iterator[Path]:
    """Yield a local path to a file, for a reader that maps it into memory.

    A remote file is downloaded to the temporary directory, and deleted when the block ends.
    """
    size = file_size(file)
    if isinstance(file, LocalPath):
        yield file.path
        return
    with disk_errors("download", file), tempfile.NamedTemporaryFile(prefix="meshstore-") as copy:
        for offset in range(0, size, DOWNLOAD_BYTES):
            copy.write(read_range(file, offset, min(DOWNLOAD_BYTES, size - offset)))
        copy.flush()
        yield Path(copy.name)


def safe_load(
    source: Path | bytes,
    file: Location,
    allow_pickle: bool,
    *,
    is_tensor: bool = False,
    unknown: Iterable[str] = (),
) -> Loaded:
    """Load a file, or the bytes of one record. `file` names it in errors.

    Pass `is_tensor` for a record that should hold only a tensor. That needs none of our additions
    to torch's safe globals, and so no lock, which lets several threads load at once. See
    `load_ordinary` for `unknown`.

    Raises:
        NeedsPickleError: It is intact, but holds something that may not or cannot be unpickled
            here.
    """
    has_crc = False
    try:
        with open(source, "rb") if isinstance(source, Path) else io.BytesIO(source) as stream:
            start = stream.read(32)
            size = stream.seek(0, io.SEEK_END)
            stream.seek(0)
            is_zip = start.startswith(ZIP_START)
            if is_zip:
                has_crc = _check_zip(stream, size, file, allow_pickle)
            else:
                _check_old_format(stream, start, size, file, allow_pickle)
        load = partial(
            torch.load,
            source if isinstance(source, Path) else io.BytesIO(source),
            "cpu",
            weights_only=not allow_pickle,
            mmap=is_zip and isinstance(source, Path),
        )
        value = load() if is_tensor or allow_pickle else load_ordinary(load, unknown)
    except StoreError:
        raise
    except Exception as error:
        raise _explained(error, file, allow_pickle, has_crc) from error
    return Loaded(value, has_crc)


def value_items(
    root: EntryPath, value: object, file: Location, allow_pickle: bool, allowance: Allowance
) -> list[CheckpointEntry]:
    """Flatten a loaded value into entries below `root`, in the same way as a put would."""
    allowance.check(_size(value, count_tensors=False), file)
    items: list[CheckpointEntry] = []
    tied: dict[object, SavedTensor] = {}
    for path, kind, leaf in _nodes(root, value, file):
        name = entry_name(path)
        data = None
        if kind is None:
            tensor = readable(leaf, name, file)
            identity = _identity(tensor) or id(leaf)
            if identity not in tied:
                tied[identity] = _saved_tensor(tensor, name, file)
            data = tied[identity]
        elif kind is Kind.OBJECT:
            allowance.spend(_size(leaf, count_tensors=True), file)
            data = to_json(leaf, f"{file}: entry {name!r}", allow_pickle)
        items.append(CheckpointEntry(path, kind, data))
    return items


def _size(value: object, count_tensors: bool) -> int:
    try:
        return expanded_size(value, count_tensors=count_tensors)
    except RecursionError:  # a cycle is refused or kept as a pickle, and never expanded
        return 0


def _nodes(root: EntryPath, value: object, file: Location) -> list[Node]:
    is_state_dict = isinstance(value, Mapping) and all(type(name) in (str, int) for name in value)
    try:
        if not root:
            return flatten(str(file), value, is_state_dict=is_state_dict)
        # Inside a state dict, a list of dicts becomes entries even if it has no tensors. Up to
        # torch 2.3, DCP wrote an optimizer's whole `param_groups` as one record.
        return flatten_at(str(file), root, value)
    except InvalidValueError:
        raise too_large(file) from None


def _identity(tensor: torch.Tensor) -> object:
    """Return a key that is equal for tied tensors, or None if the data has no address."""
    if is_wrapper(tensor) or not tensor.data_ptr():
        return None
    view = tensor.dtype, tensor.shape, tensor.stride(), tensor.is_conj(), tensor.is_neg()
    return tensor.data_ptr(), view


def _saved_tensor(tensor: torch.Tensor, name: str, file: Location) -> SavedTensor:
    shape = checked_shape(tuple(tensor.shape), name, file)
    chunk = Chunk(whole_region(shape), file, load=partial(elements_of, tensor, name, file))
    return SavedTensor(dtype_name(tensor.dtype), shape, [chunk], name=name)


def _check_zip(stream: IO[bytes], size: int, file: Location, is_trusted: bool) -> bool:
    """Validate the archive and its CRCs, and return whether it has any.

    torch writes CRCs unless it is told not to, but it never checks them.
    """
    with zipfile.ZipFile(stream) as archive:
        members = archive.infolist()
        records = {member.filename.partition("/")[2]: member for member in members}
        if "constants.pkl" in records:
            advice = "Load it with torch.jit.load, and save the module's state_dict()."
            raise unsupported(file, "a TorchScript archive", advice)
        if "data.pkl" not in records:
            raise unsupported(file, "a zip archive that torch.save did not write")
        if any(member.compress_type != zipfile.ZIP_STORED for member in members):
            advice = "Load it with torch.load, and save it again."
            raise unsupported(file, "a torch.save file that was compressed afterwards", advice)
        if sum(member.compress_size for member in members) > size:
            raise damaged(file, "its records overlap")
        has_crc = any(member.CRC for member in members)
        bad = archive.testzip() if has_crc else None
        if bad is not None:
            raise damaged(file, f"its record {bad!r:.200} fails its checksum")
        if not is_trusted:
            del records["data.pkl"].CRC  # or zipfile would check one that was never written
            pickled = archive.read(records["data.pkl"])
            _check_protocol(pickled, file)
            check_pickle(io.BytesIO(pickled), size, file)
    return has_crc


def _check_old_format(
    stream: IO[bytes], start: bytes, size: int, file: Location, is_trusted: bool
) -> None:
    """Validate a file that is not a zip archive, as torch wrote them before version 1.6."""
    if not start:
        raise damaged(file, "it is empty")
    is_pickle = start[:1] == pickle.PROTO
    if not is_pickle:
        check_file_type(file, start)
    if is_pickle and _OLD_MAGIC not in start and len(start) >= 15:
        raise unsupported(file, "a pickle that torch.save did not write")
    if not is_trusted:
        if not is_pickle:
            raise CheckpointError(
                f"{file} does not start as a torch.save or safetensors file does. Either its "
                "format is not supported, or its start was overwritten."
            )
        _check_protocol(start, file)
        for _ in range(_OLD_PICKLES):
            check_pickle(stream, size, file)


def _check_protocol(start: bytes, file: Location) -> None:
    """Refuse the pickle protocols that torch's `weights_only` unpickler cannot read."""
    if start[:2] in (pickle.PROTO + b"\x04", pickle.PROTO + b"\x05"):
        raise NeedsPickleError(
            f"{file} uses pickle protocol {start[1]}, which only a full pickle can load, and that "
            f"could run any code. {_TRUST}"
        )


def _explained(
    error: Exception, file: Location, allow_pickle: bool, has_crc: bool
) -> CheckpointError:
    """Return the error to raise for a failed `torch.load`. A file with valid CRCs is intact."""
    if isinstance(error, MemoryError):
        return CheckpointError(f"{file} needs more memory to load than this process can get")
    if allow_pickle and (has_crc or isinstance(error, ImportError | AttributeError)):
        return NeedsPickleError(
            f"{file} cannot be unpickled here ({error!r:.200}). Install the packages that wrote "
            "it, in the same versions."
        )
    if not allow_pickle and isinstance(error, pickle.UnpicklingError):
        match = re.search(r"GLOBAL (\S+)", str(error))
        if match:
            return NeedsPickleError(
                f"{file} holds a {match[1]}, which only a full pickle can load, and that could run "
                f"any code. {_TRUST}"
            )
        if "not in the zipfile format" in str(error):
            return NeedsPickleError(
                f"{file} is in torch.save's old format, which torch {torch.__version__} loads only "
                f"as a full pickle, and that could run any code. {_TRUST}"
            )
        if has_crc:
            return NeedsPickleError(
                f"{file} needs a full pickle, which could run any code. {_TRUST}"
            )
        if "weights_only" in str(error):  # torch's error does not tell these cases apart
            return CheckpointError(
                f"{file} is damaged, or needs a full pickle, which could run any code. {_TRUST}"
            )
    return damaged(file, f"torch cannot load it ({type(error).__name__})")


def readable(tensor: torch.Tensor, name: str, file: Location) -> torch.Tensor:
    """Return a loaded tensor as a plain tensor or a wrapper. Raise if it has no dense values."""
    if isinstance(tensor, DTensor):
        for placement, size in zip(tensor.placements, tensor.device_mesh.shape, strict=True):
            if size > 1 and not placement.is_replicate():
                what = f"{name!r:.200}, which is one rank's shard of a DTensor,"
                raise unsupported(file, what, "Save its full_tensor(), or use dcp.save.")
        tensor = local_data(tensor)
    with without_subclass_functions():
        if tensor.is_meta or torch.nn.parameter.is_lazy(tensor):
            kind, advice = "tensor that was saved without data", ""
        elif tensor.is_nested:
            kind, advice = "nested tensor", "Save the list from its unbind()."
        elif tensor.layout is not torch.strided:
            kind, advice = f"tensor of layout {tensor.layout}", "Save its to_dense()."
        elif dtype_name(tensor.dtype) not in ITEMSIZES:
            kind, advice = f"tensor of {tensor.dtype}", "Save its dequantize() or int_repr()."
        else:
            return tensor if is_wrapper(tensor) else tensor.as_subclass(torch.Tensor)
    raise unsupported(file, f"{name!r:.200}, a {kind},", advice)


def elements_of(tensor: torch.Tensor, name: str, file: Location) -> Elements:
    """Return the elements of a `readable` tensor, as `dcp.load` would copy them to a plain one."""
    rows: Elements = as_rows(_unwrap(tensor, name, file) if is_wrapper(tensor) else tensor)
    return rows


def _unwrap(wrapper: torch.Tensor, name: str, file: Location) -> torch.Tensor:
    """Return the values of a wrapper subclass, and warn if it was quantized."""
    kind = f"{type(wrapper).__module__}.{type(wrapper).__qualname__}"
    refusal = unsupported(
        file,
        f"{name!r:.200}, a {kind} that does not copy its values to a plain tensor,",
        "Load it with PyTorch into the model that it was saved from.",
    )
    try:
        values = decode(wrapper)
    except Exception as error:
        raise refusal from error
    inner = [part for part in vars(wrapper).values() if isinstance(part, torch.Tensor)]
    if not any((part.dtype, part.shape) == (wrapper.dtype, wrapper.shape) for part in inner):
        warnings.warn(
            f"{file.parent}: tensors of {kind} are loaded as dequantized {wrapper.dtype} values, "
            "without their codes and scales. Quantizing them again may round differently.",
            stacklevel=1,
        )
    return values
