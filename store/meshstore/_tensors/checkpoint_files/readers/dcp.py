"""Reads the folders of `torch.distributed.checkpoint` (DCP).

A folder has a `.metadata` file that lists *records* in `.distcp` files. A record is the output of
`torch.save` for one chunk of a tensor, or for one other value. Opening reads the other values. The
chunks are read later: by a volume if `locate` finds their bytes in the record, and otherwise by
`torch.load` in the caller.

A save with `use_collectives=False` leaves one metadata file for each rank instead. Each lists that
rank's chunks, and its own copy of whatever is not sharded.
"""

import io
import pickle
import struct
import zipfile
from functools import lru_cache, partial
from math import prod
from typing import Any

import torch
import xxhash

from meshstore._tensors.checkpoint_files.dtypes import ITEMSIZES
from meshstore._tensors.checkpoint_files.expansion import FREE_OBJECT_BYTES, Allowance, check_pickle
from meshstore._tensors.checkpoint_files.file_names import (
    DCP_DATA,
    DCP_METADATA,
    DCP_RANK_METADATA,
    MEGATRON_COMMON,
    megatron_backend,
)
from meshstore._tensors.checkpoint_files.files import (
    ZIP_START,
    MissingFileError,
    damaged,
    file_size,
    first_few,
    read_range,
    unsupported,
)
from meshstore._tensors.checkpoint_files.model import (
    Checkpoint,
    CheckpointEntry,
    Chunk,
    Elements,
    RawRange,
    SavedTensor,
    check_tree,
    too_large,
)
from meshstore._tensors.checkpoint_files.plain_values import NeedsPickleError
from meshstore._tensors.checkpoint_files.selecting import EntryName, may_hold
from meshstore._tensors.values.dtypes import dtype_name
from meshstore_core.errors import CheckpointError, DiskError
from meshstore_core.limits import MAX_ENTRIES
from meshstore_core.regions import Shape, local_shape, packed_strides
from meshstore_core.schema import Kind, entry_name
from meshstore_core.schema import Path as EntryPath
from meshstore_core.storage import Location, for_each

from .dcp_metadata import ListedTensor, Metadata, Record, read_metadata
from .megatron import common_entries
from .torch_save import elements_of, readable, safe_load, value_items


def read_dcp(
    folder: Location, names: list[str], allow_pickle: bool, entry: EntryName | None
) -> Checkpoint:
    """Open a DCP folder whose listing is `names`. Records outside `entry` may be skipped."""
    files = _metadata_files(folder, names)
    listings = for_each(folder, read_metadata, files)
    if entry is not None and any(may_hold(p, entry) for each in listings for p in each.entries):
        for each in listings:
            for path, listed in list(each.entries.items()):
                if not may_hold(path, entry) and not _is_beside(path, listed, entry):
                    del each.entries[path]
    entries, differing = _merged(listings)
    differing = [path for path in differing if entry is None or may_hold(path, entry)]
    if differing:
        raise CheckpointError(
            f"{folder}: the ranks saved different values of "
            f"{first_few(list(map(entry_name, differing)))}, and a key holds only one. Pass "
            "entry= to load a part that they agree on, or read the folder with dcp.load."
        )
    file_sizes = {file: size for each in listings for file, size in each.file_sizes.items()}
    listed_in, common = files[0] if len(files) == 1 else folder, folder / MEGATRON_COMMON
    if has_common := MEGATRON_COMMON in names:
        file_sizes[common] = file_size(common)
    allowance = Allowance(sum(file_sizes.values()), FREE_OBJECT_BYTES)

    leaves: dict[EntryPath, list[CheckpointEntry]] = {}
    left_out: list[str] = []
    records = [each for each in entries.values() if isinstance(each, Record)]
    fetched = dict(zip(records, for_each(folder, Record.read, records), strict=True))
    for path, listed in entries.items():
        if isinstance(listed, ListedTensor):
            tensor = _tensor(entry_name(path), listed, listed_in, allow_pickle)
            leaves[path] = [CheckpointEntry(path, None, tensor)]
            continue
        try:
            value, has_crc = safe_load(fetched[listed], listed.file, allow_pickle)
            leaves[path] = value_items(path, value, listed.file, allow_pickle, allowance)
            for item in leaves[path]:
                if item.kind is None:
                    item.value.has_crc = has_crc
        except NeedsPickleError:
            # Megatron pickles its own classes into every checkpoint. Its weights must load
            # without them, as few who read those have Megatron installed.
            if megatron_backend(folder) is None:
                raise
            left_out.append(entry_name(path))
    warnings: list[str] = []
    if has_common:
        leaves |= common_entries(common, leaves.keys(), allow_pickle, allowance, left_out, warnings)
    if left_out:
        warnings.append(
            f"{folder}: these entries were not loaded, because only a full pickle can read them: "
            f"{first_few(left_out)}. That could run any code. If you trust the checkpoint, "
            "install the packages that wrote it and pass allow_pickle=True."
        )
    items = _nested(leaves, listed_in)
    check_tree(items, listed_in)
    return Checkpoint("DCP", items, [*files, *file_sizes], warnings=warnings)


def _is_beside(path: EntryPath, listed: object, entry: EntryName) -> bool:
    """Whether it is a tensor in a dict above the entry. It may show that to be half a model."""
    return isinstance(listed, ListedTensor) and (len(path) == 1 or may_hold(path[:-1], entry))


def _metadata_files(folder: Location, names: list[str]) -> list[Location]:
    """Return `.metadata` if it exists, as `dcp.load` does, and otherwise each rank's file."""
    if DCP_METADATA in names or not any(map(DCP_RANK_METADATA.fullmatch, names)):
        return [folder / DCP_METADATA]
    found = (DCP_RANK_METADATA.fullmatch(name) or DCP_DATA.fullmatch(name) for name in names)
    ranks = {int(each[1]) for each in found if each}
    files = [folder / f"__{rank}{DCP_METADATA}" for rank in range(len(ranks))]
    if missing := next((file for file in files if file.name not in names), None):
        raise MissingFileError(f"{missing} is missing. Did that rank finish its save?")
    return files


def _merged(
    listings: list[Metadata],
) -> tuple[dict[EntryPath, ListedTensor | Record], list[EntryPath]]:
    """Merge the ranks' entries, and also return the paths of those whose copies differ."""
    entries: dict[EntryPath, ListedTensor | Record] = {}
    differing: dict[EntryPath, None] = {}
    digests: dict[Record, bytes] = {}

    def are_equal(*records: Record) -> bool:
        for record in set(records) - digests.keys():
            digests[record] = xxhash.xxh3_128_digest(record.read())
        return len({digests[record] for record in records}) == 1

    for listing in listings:
        for path, listed in listing.entries.items():
            first = entries.setdefault(path, listed)
            if first is listed:
                continue
            if isinstance(first, Record) and isinstance(listed, Record):
                copies = [(first, listed)]
            elif (
                isinstance(first, ListedTensor)
                and isinstance(listed, ListedTensor)
                and (first.dtype, first.shape) == (listed.dtype, listed.shape)
            ):
                chunks = listed.chunks.items()
                copies = [(first.chunks.setdefault(box, record), record) for box, record in chunks]
            else:
                differing[path] = None
                continue
            if path not in differing and not all(a == b or are_equal(a, b) for a, b in copies):
                differing[path] = None
    return entries, list(differing)


def _tensor(
    name: str, listed: ListedTensor, listed_in: Location, allow_pickle: bool
) -> SavedTensor:
    tensor = SavedTensor(listed.dtype, listed.shape, has_crc=True)
    for box, record in listed.chunks.items():
        load = partial(_load_chunk, record, name, tensor, local_shape(box), allow_pickle)
        find = partial(locate, record, listed.dtype, local_shape(box))
        tensor.chunks.append(Chunk(box, record.file, record.offset, load, find))
    tensor.check_coverage(name, listed_in)
    return tensor


def _load_chunk(
    record: Record, name: str, tensor: SavedTensor, shape: Shape, allow_pickle: bool
) -> Elements:
    """Decode one record with torch, and check that it is the chunk that the metadata lists."""
    data = record.read()
    if data[4:10] == b'\0\0\0\0{"':
        what = "DCP's SerializationFormat.SAFETENSORS"
        raise unsupported(record.file, what, "dcp.load does not read it either.")
    found, has_crc = safe_load(data, record.file, allow_pickle, is_tensor=True)
    tensor.has_crc &= has_crc
    if isinstance(found, torch.Tensor):
        found = readable(found, name, record.file)
        if (dtype_name(found.dtype), found.shape) == (tensor.dtype, shape):
            return elements_of(found, name, record.file)
        if found.shape == shape:  # a custom planner may cast what it writes
            what = f"{name!r:.200}, listed as {tensor.dtype} and written as {found.dtype},"
            raise unsupported(record.file, what, "Read it with dcp.load instead.")
    why = f"its record at byte {record.offset:,} is not the {shape} shard of {name!r:.200}"
    raise damaged(record.file, why)


def _nested(
    leaves: dict[EntryPath, list[CheckpointEntry]], file: Location
) -> list[CheckpointEntry]:
    """Rebuild the containers around the leaves, from the path that DCP keeps for each leaf.

    An int in a path indexes a list, and a skipped index becomes None. DCP turns dict keys into
    strings, and they stay strings here. Only the destination of a get can tell that "2" was an int.
    """
    items = [CheckpointEntry((), Kind.DICT, None)]
    children: dict[EntryPath, dict[str | int, None]] = {}
    for path in leaves:
        for depth, name in enumerate(path):
            children.setdefault(path[:depth], {})[name] = None
    if not children.keys().isdisjoint(leaves):
        raise damaged(file, "one of its entries lies inside another")

    def add_children(parent: EntryPath) -> None:
        names: Any = children.get(parent, {})
        if parent and _is_list(names):
            if len(items) + max(names) >= MAX_ENTRIES:
                raise too_large(file)
            names = range(max(names) + 1)
        for name in names:
            path = (*parent, name)
            if path in children:
                items.append(
                    CheckpointEntry(
                        path, Kind.LIST if _is_list(children[path]) else Kind.DICT, None
                    )
                )
                add_children(path)
            else:
                items.extend(leaves.get(path) or [CheckpointEntry(path, Kind.OBJECT, None)])

    add_children(())
    return items


def _is_list(names: dict[str | int, None]) -> bool:
    return all(type(name) is int and name >= 0 for name in names)


# Finding a tensor's bytes inside a record

END_BYTES = 2048  # this much at each end of a record covers everything but the tensor's bytes
MIN_RECORD_BYTES = 8 * END_BYTES  # a smaller one costs no more to read whole

_LOCAL_HEADER = struct.Struct("<4s22xHH")  # a zip member's signature, and two field lengths
_STORAGES = {
    "DoubleStorage": "float64",
    "FloatStorage": "float32",
    "HalfStorage": "float16",
    "BFloat16Storage": "bfloat16",
    "LongStorage": "int64",
    "IntStorage": "int32",
    "ShortStorage": "int16",
    "CharStorage": "int8",
    "ByteStorage": "uint8",
    "BoolStorage": "bool",
    "ComplexFloatStorage": "complex64",
    "ComplexDoubleStorage": "complex128",
}


def locate(record: Record, dtype: str, shape: Shape) -> RawRange | None:
    """Find a tensor's bytes inside a record, so that a volume can read them without torch.

    A record is a zip archive with a short pickle and the tensor's storage, uncompressed. This reads
    only the two ends of the archive, and accepts only a dense row-major tensor of the listed dtype
    and shape. For anything else, including damage, it returns None and leaves the record for
    `torch.load` to read or refuse.
    """
    if record.length < MIN_RECORD_BYTES:
        return None
    try:
        return _locate(record, dtype, shape)
    except DiskError:
        raise
    except Exception:
        return None


def _locate(record: Record, dtype: str, shape: Shape) -> RawRange | None:
    stream = _RecordEnds(record)
    with zipfile.ZipFile(stream) as archive:
        members = {each.filename.partition("/")[2]: each for each in archive.infolist()}
        if any(each.compress_type != zipfile.ZIP_STORED for each in members.values()):
            return None
        if not (has_crc := any(each.CRC for each in members.values())):
            del members["data.pkl"].CRC, members["byteorder"].CRC  # or zipfile would check them
        if archive.read(members["byteorder"]) != b"little":
            return None
        key = _storage_key(archive.read(members["data.pkl"]), dtype, shape, record.file)
    data = members[f"data/{key}"]
    stream.seek(data.header_offset)
    mark, *lengths = _LOCAL_HEADER.unpack(stream.read(_LOCAL_HEADER.size))
    start, nbytes = stream.tell() + sum(lengths), prod(shape) * ITEMSIZES[dtype]
    if mark != ZIP_START or data.file_size != nbytes or start + nbytes > record.length:
        return None
    return RawRange(record.offset + start, data.CRC if has_crc else None)


@lru_cache(maxsize=1024)  # the records of all layers repeat the same few pickles
def _storage_key(pickled: bytes, dtype: str, shape: Shape, file: Location) -> str:
    """Return the name of the tensor's storage in the archive. Raise unless `locate` accepts it."""
    check_pickle(io.BytesIO(pickled), len(pickled), file)
    match _TensorUnpickler(io.BytesIO(pickled)).load():
        # A further argument would mark the tensor as conjugated or negated.
        case "v2", ("storage", storage, str(key), _, _), 0, size, strides, _, _:
            found = _STORAGES[storage]
        case "v3", ("storage", "UntypedStorage", str(key), _, _), 0, size, strides, _, _, found:
            pass
        case _:
            raise ValueError("it is not a plain tensor")
    dims = zip(shape, strides, packed_strides(shape), strict=True)
    if (found, size) != (dtype, shape) or any(n > 1 and has != wants for n, has, wants in dims):
        raise ValueError("it is not the listed tensor, row-major")
    return key


class _TensorUnpickler(pickle.Unpickler):
    """Returns the arguments that would rebuild a tensor. It imports and runs nothing."""

    def find_class(self, module: str, name: str) -> Any:
        if module == "torch._utils" and name in ("_rebuild_tensor_v2", "_rebuild_tensor_v3"):
            return lambda *arguments: (name[-2:], *arguments)
        if (module, name) == ("collections", "OrderedDict"):
            return lambda: None
        if module in ("torch", "torch.storage"):
            return name
        raise pickle.UnpicklingError(name)

    def persistent_load(self, saved: Any) -> Any:
        return saved


class _RecordEnds(io.RawIOBase):
    """A record as a stream in which only the two ends can be read, which costs two requests."""

    def __init__(self, record: Record) -> None:
        self._length = record.length
        self._position = 0
        self._ends = {
            start: read_range(record.file, record.offset + start, END_BYTES)
            for start in (0, record.length - END_BYTES)
        }

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self._length)[whence]
        return self._position

    def read(self, size: int = -1) -> bytes:
        first = self._position
        last = self._length if size < 0 else min(first + size, self._length)
        for start, data in self._ends.items():
            if start <= first <= last <= start + END_BYTES:
                self._position = last
                return data[first - start : last - start]
        raise ValueError("the archive has more than a tensor in it")
