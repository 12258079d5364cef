"""`torch.save` files, through torch's own `weights_only` unpickler."""

import io
import pickle
import re
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from meshstore_core.errors import CheckpointError, StoreError
from meshstore_core.regions import whole_region
from meshstore_core.schema import Kind, entry_name
from meshstore_core.schema import Path as EntryPath

from ..._dtensor.tensors import Unwrapper
from ..._values.dtypes import dtype_name
from ..._values.tree import flatten
from ..dtypes import ITEMSIZES
from ..files import damaged, opened
from ..model import Checkpoint, Chunk, Item, Tensor, check_tree
from ..plain_values import as_rows, to_json
from .safe_globals import ordinary_globals


def safe_load(source: Path | bytes, file: Path, allow_pickle: bool) -> tuple[Any, bool]:
    """The value, and whether CRCs vouched for it."""
    stream = source if isinstance(source, Path) else io.BytesIO(source)
    try:
        is_zip = zipfile.is_zipfile(stream)
        has_crc = is_zip and _check_sums(stream, file)
        if isinstance(stream, io.BytesIO):
            stream.seek(0)
        mapped = is_zip and isinstance(source, Path)
        return torch.load(stream, "cpu", weights_only=not allow_pickle, mmap=mapped), has_crc
    except StoreError:
        raise
    except Exception as error:
        found = re.search(r"GLOBAL (\S+)", str(error))
        if isinstance(error, pickle.UnpicklingError) and found and not allow_pickle:
            raise CheckpointError(
                f"{file} holds a {found[1]}, which only a full pickle can load, and that could run "
                "any code. If you trust the file, pass allow_pickle=True."
            ) from None
        if isinstance(error, pickle.UnpicklingError) and not allow_pickle:
            raise CheckpointError(
                f"{file} is damaged, is no checkpoint, or takes a full pickle, which could run "
                "any code. If you trust the file, pass allow_pickle=True."
            ) from error
        raise damaged(file, f"torch cannot load it ({type(error).__name__})") from error


def read_torch_save(file: Path, allow_pickle: bool) -> Checkpoint:
    with opened(file), ordinary_globals():
        value, has_crc = safe_load(file, file, allow_pickle)
    items = value_items((), value, file, allow_pickle)
    check_tree(items, file)
    checkpoint = Checkpoint("torch.save", items, [file])
    for tensor in checkpoint.tensors:
        tensor.has_crc = has_crc
    return checkpoint


def value_items(root: EntryPath, value: object, file: Path, allow_pickle: bool) -> list[Item]:
    """A loaded value's entries, below `root`."""
    is_state_dict = isinstance(value, Mapping) and all(type(name) in (str, int) for name in value)
    items, unwrapper = [], Unwrapper()
    tied: dict[object, Tensor] = {}
    for path, kind, leaf in flatten(str(file), value, is_state_dict=is_state_dict):
        what = f"{file}: entry {entry_name(root + path)!r}"
        if kind is not None:
            data = to_json(leaf, what, allow_pickle) if kind is Kind.OBJECT else None
            items.append(Item(root + path, kind, data))
            continue
        try:
            tensor, layout, _, _ = unwrapper.local(leaf)
        except StoreError as error:
            raise CheckpointError(f"{what}: {error}") from None
        if layout.is_sharded or dtype_name(tensor.dtype) not in ITEMSIZES:
            raise CheckpointError(f"{what} is one rank's shard, or of an unknown dtype")
        place = tensor.data_ptr() or id(leaf), tensor.dtype, tensor.shape, tensor.stride()
        described = tied.setdefault(
            (*place, tensor.is_conj(), tensor.is_neg()), _held(tensor, file)
        )
        items.append(Item(root + path, None, described))
    return items


def _held(tensor: torch.Tensor, file: Path) -> Tensor:
    shape = tuple(tensor.shape)
    chunk = Chunk(whole_region(shape), file, load=lambda: as_rows(tensor))
    return Tensor(dtype_name(tensor.dtype), shape, [chunk])


def _check_sums(stream: Path | io.BytesIO, file: Path) -> bool:
    """torch writes CRCs, unless told not to, but never checks them. False if there are none."""
    with zipfile.ZipFile(stream) as archive:
        records = archive.infolist()
        if any(each.compress_type != zipfile.ZIP_STORED for each in records):
            raise damaged(file, "it is compressed, as torch.save never leaves it")
        has_crc = any(each.CRC for each in records)
        if has_crc and (bad := archive.testzip()) is not None:
            raise damaged(file, f"its record {bad!r:.200} fails its checksum")
    return has_crc
