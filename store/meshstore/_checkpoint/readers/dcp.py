"""DCP directories: a pickled `.metadata`, and `torch.save` records."""

import io
import pickle
import pickletools
from functools import partial
from pathlib import Path
from typing import Any

import torch

from meshstore_core.errors import CheckpointError, StoreError
from meshstore_core.limits import MAX_ENTRIES
from meshstore_core.regions import Shape, box_region
from meshstore_core.schema import Kind
from meshstore_core.schema import Path as EntryPath

from ..._values.dtypes import dtype_name
from ..dtypes import ITEMSIZES
from ..files import MAX_JSON_BYTES, damaged, member, opened, read_all
from ..model import Checkpoint, Chunk, Item, Rows, Tensor, check_tree, checked_shape
from ..plain_values import as_rows
from .safe_globals import ordinary_globals
from .torch_save import safe_load, value_items

DCP_METADATA = ".metadata"

_Place = tuple[Path, int, int]  # a record's file, offset and length


class _Inert:
    """Stands for any class or function in the metadata: it keeps its fields and runs nothing."""

    def __init__(self, *args: object) -> None:
        self.fields: Any = args

    def __setstate__(self, fields: object) -> None:
        self.fields = fields


class _InertUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if module == "torch" and name in ITEMSIZES:
            return name
        if (module, name) == ("torch", "Size"):
            return tuple
        if module.startswith(("torch.distributed.", "torch.serialization", "pathlib")):
            return _Inert
        raise pickle.UnpicklingError(f"it refers to {module}.{name}")


def read_dcp(folder: Path, allow_pickle: bool) -> Checkpoint:
    file = folder / DCP_METADATA
    data = read_all(file, MAX_JSON_BYTES)
    try:
        _check_memo(data)
        metadata = _InertUnpickler(io.BytesIO(data)).load().fields
        places = _places(metadata["storage_data"], file)
        paths = metadata.get("planner_data") or {}
        leaves = [
            _leaf(name, tuple(paths.get(name, (name,))), each, places, file, allow_pickle)
            for name, each in metadata["state_dict_metadata"].items()
        ]
        items = _nested(leaves, file)
    except StoreError:
        raise
    except Exception as error:
        raise damaged(file, f"it is no metadata of DCP ({error!r:.200})") from None
    check_tree(items, file)
    return Checkpoint("DCP", items, [file, *dict.fromkeys(each[0] for each in places.values())])


def _check_memo(data: bytes) -> None:
    """The unpickler sizes its memo by the largest index, so five bytes could claim gigabytes."""
    for opcode, index, _ in pickletools.genops(data):
        if opcode.name in ("PUT", "LONG_BINPUT") and int(index or 0) > len(data):
            raise pickle.UnpicklingError("it numbers more objects than it holds")


def _places(storage: dict[Any, Any], file: Path) -> dict[tuple[str, Shape | None], _Place]:
    places, sizes = {}, dict[Path, int]()
    for index, info in storage.items():
        data_file = member(file.parent, info.fields["relative_path"], file)
        offset, length = info.fields["offset"], info.fields["length"]
        if info.fields.get("transform_descriptors"):
            raise CheckpointError(f"{data_file} was written through a DCP extension; use dcp.load")
        if data_file not in sizes:
            with opened(data_file) as (_, sizes[data_file]):
                pass
        if min(offset, length) < 0 or offset + length > sizes[data_file]:
            raise damaged(data_file, f"it is shorter than {file.name} says")
        places[index.fields["fqn"], index.fields.get("offset")] = data_file, offset, length
    return places


def _leaf(
    name: str,
    path: EntryPath,
    described: Any,
    places: dict[tuple[str, Shape | None], _Place],
    file: Path,
    allow_pickle: bool,
) -> list[Item]:
    fields = getattr(described, "fields", None)
    if not fields:
        place = places[name, None]
        with ordinary_globals():
            value, _ = _record(place, allow_pickle)
        return value_items(path, value, place[0], allow_pickle)
    dtype = fields["properties"].fields[0]
    if dtype not in ITEMSIZES:
        raise damaged(file, f"{name!r:.200} has no known dtype")
    tensor = Tensor(dtype, checked_shape(fields["size"], name, file), has_crc=True)
    for chunk in fields["chunks"]:
        offsets, sizes = (checked_shape(chunk.fields[f], name, file) for f in ("offsets", "sizes"))
        if all(sizes):
            place = places[name, offsets]
            load = partial(_load_chunk, place, tensor, sizes)
            tensor.chunks.append(Chunk(box_region(offsets, sizes), place[0], load=load))
    tensor.check_coverage(name, file)
    return [Item(path, None, tensor)]


def _record(place: _Place, allow_pickle: bool) -> tuple[Any, bool]:
    file, offset, length = place
    with opened(file) as (stream, _):
        stream.seek(offset)
        return safe_load(stream.read(length), file, allow_pickle)


def _load_chunk(place: _Place, tensor: Tensor, shape: Shape) -> Rows:
    found, has_crc = _record(place, allow_pickle=False)
    tensor.has_crc &= has_crc
    dtype = tensor.dtype
    is_tensor = isinstance(found, torch.Tensor) and found.layout is torch.strided
    if not is_tensor or found.is_meta or (dtype_name(found.dtype), found.shape) != (dtype, shape):
        raise damaged(place[0], f"its record at byte {place[1]:,} is not the {shape} shard listed")
    rows: Rows = as_rows(found)
    return rows


def _nested(leaves: list[list[Item]], file: Path) -> list[Item]:
    """DCP keeps each leaf's path, in which an int indexes a list. A skipped index becomes None."""
    items = [Item((), Kind.DICT, None)]
    children: dict[EntryPath, dict[str | int, None]] = {}
    by_path = {leaf[0].path: leaf for leaf in leaves}
    for path in by_path:
        for depth, name in enumerate(path):
            children.setdefault(path[:depth], {})[name] = None
    if len(by_path) < len(leaves) or not children.keys().isdisjoint(by_path):
        raise damaged(file, "two of its entries have one place")

    def add_children(parent: EntryPath) -> None:
        names: Any = children.get(parent, {})
        if parent and _is_list(names):
            names = range(max(names) + 1)
        for name in names:
            path = (*parent, name)
            if path in children:
                items.append(Item(path, Kind.LIST if _is_list(children[path]) else Kind.DICT, None))
                add_children(path)
            else:
                items.extend(by_path.get(path) or [Item(path, Kind.OBJECT, None)])
            if len(items) > MAX_ENTRIES:
                raise damaged(file, f"it lists over {MAX_ENTRIES:,} entries")

    add_children(())
    return items


def _is_list(names: dict[str | int, None]) -> bool:
    return all(type(name) is int and name >= 0 for name in names)
