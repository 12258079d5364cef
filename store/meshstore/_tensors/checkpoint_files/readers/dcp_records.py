"""Finds DCP's records, and a tensor's bytes inside one, without torch and without running a pickle.

`.metadata` is a pickle that lists each entry's records. Frameworks subclass DCP's classes and add
their own fields, so it may name any class. No class is imported. Each is replaced by an inert one
that only keeps its fields, and we read only the fields that DCP itself defines.
"""

import io
import pickle
import struct
import zipfile
from dataclasses import dataclass, field
from functools import lru_cache
from math import prod
from typing import Any, NamedTuple

from meshstore._tensors.checkpoint_files.expansion import check_pickle
from meshstore._tensors.checkpoint_files.files import (
    MAX_JSON_BYTES,
    ZIP_START,
    damaged,
    file_size,
    member,
    read_all,
    read_range,
    unsupported,
)
from meshstore._tensors.checkpoint_files.model import ITEMSIZES, RawRange, checked_shape, too_large
from meshstore_core.errors import DiskError, StoreError
from meshstore_core.limits import MAX_NESTING
from meshstore_core.regions import Region, Shape, box_region, packed_strides
from meshstore_core.schema import Path as EntryPath
from meshstore_core.storage import Location, for_each


class Record(NamedTuple):
    """Where `torch.save` wrote one chunk of a tensor, or one value that is not a tensor."""

    file: Location
    offset: int
    length: int

    def read(self) -> bytes:
        return read_range(self.file, self.offset, self.length)


@dataclass
class ListedTensor:
    """A tensor as the metadata lists it, with the record of each chunk."""

    dtype: str
    shape: Shape
    chunks: dict[Region, Record] = field(default_factory=dict)


class Metadata(NamedTuple):
    """The contents of one metadata file, and the sizes of the data files that it names."""

    entries: dict[EntryPath, ListedTensor | Record]
    file_sizes: dict[Location, int]


class _Inert:
    """Replaces any class, function or instance in the pickle. It keeps what it is given."""

    arguments: tuple[Any, ...] = ()
    fields: Any = None

    def __init__(self, *arguments: object, **ignored: object) -> None:
        self.arguments = arguments

    def __setstate__(self, fields: object) -> None:
        self.fields = fields

    def _ignore(self, *args: object) -> None:
        pass

    # What the unpickler calls on a method, and on subclasses of dict, list and set.
    __call__ = __setitem__ = append = extend = add = _ignore


class _InertUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if module == "torch" and name in ITEMSIZES:
            return name
        if (module, name) == ("torch", "Size"):
            return tuple
        if module == "collections" and name in ("OrderedDict", "defaultdict"):
            return lambda *ignored: {}
        return type(f"{module}.{name}", (_Inert,), {})

    def persistent_load(self, saved: Any) -> Any:
        return saved


def _load_inert(pickled: bytes, file: Location) -> Any:
    """Unpickle without importing or running anything. Each class's name is its full dotted one."""
    check_pickle(io.BytesIO(pickled), len(pickled), file)
    return _InertUnpickler(io.BytesIO(pickled)).load()


def read_metadata(file: Location) -> Metadata:
    data = read_all(file, MAX_JSON_BYTES)
    try:
        root = _load_inert(data, file)
        fields = getattr(root, "fields", None)
        if not isinstance(fields, dict) or "state_dict_metadata" not in fields:
            raise unsupported(file, f"a {type(root).__name__:.200} in place of DCP's Metadata")
        records, file_sizes = _records(fields["storage_data"], file)
        paths = fields.get("planner_data") or {}
        if not isinstance(paths, dict):  # a custom planner may keep anything there
            paths = {}
        entries = {}
        for name, listed in fields["state_dict_metadata"].items():
            path = _path(name, paths.get(name), file)
            entries[path] = _entry(name, listed, records, file)
    except StoreError:
        raise
    except Exception as error:
        raise damaged(file, f"it is not valid DCP metadata ({error!r:.200})") from None
    if len(entries) < len(fields["state_dict_metadata"]):
        raise damaged(file, "two of its entries have the same path")
    return Metadata(entries, file_sizes)


_Records = dict[tuple[str, Shape | None], Record]  # by an entry's name and a chunk's offsets


def _records(storage: dict[Any, Any], file: Location) -> tuple[_Records, dict[Location, int]]:
    """Return the records and the data files' sizes. Raise if a record lies outside its file."""
    records = {}
    files: dict[str, Location] = {}
    for index, info in storage.items():
        if not {"relative_path", "offset", "length"} <= set(getattr(info, "fields", None) or ()):
            what = f"a storage writer that places its data by {type(info).__name__:.200}"
            raise unsupported(file, what, "Read it with dcp.load and that writer's own reader.")
        relative = info.fields["relative_path"]
        if relative not in files:
            files[relative] = member(file.parent, relative, file)
        data_file = files[relative]
        offset, length = info.fields["offset"], info.fields["length"]
        extensions = info.fields.get("transform_descriptors")
        if extensions:
            what = f"the DCP extension {extensions!r:.200}"
            raise unsupported(data_file, what, "Read it with dcp.load instead.")
        records[index.fields["fqn"], index.fields.get("offset")] = Record(data_file, offset, length)
    sizes = dict(zip(files.values(), for_each(file, file_size, [*files.values()]), strict=True))
    for data_file, offset, length in records.values():
        if min(offset, length) < 0 or offset + length > sizes[data_file]:
            raise damaged(data_file, f"it is shorter than {file.name} says")
    return records, sizes


def _path(name: str, path: object, file: Location) -> EntryPath:
    """Return an entry's path in the nested state dict, if the planner kept it, or else its name."""
    if not path or not isinstance(path, tuple | list):
        return (name,)
    if len(path) > MAX_NESTING:
        raise too_large(file)
    return tuple(path)


def _entry(name: str, listed: Any, records: _Records, file: Location) -> ListedTensor | Record:
    fields = listed.fields or {}
    if "chunks" not in fields:
        return records[name, None]
    properties = fields["properties"].fields
    dtype = properties["dtype"] if isinstance(properties, dict) else properties[0]
    if isinstance(dtype, type):
        raise unsupported(file, f"{name!r:.200}, a tensor of {dtype.__name__:.200},")
    if dtype not in ITEMSIZES:
        raise damaged(file, f"{name!r:.200} has no dtype")
    tensor = ListedTensor(dtype, checked_shape(fields["size"], name, file))
    for chunk in fields["chunks"]:
        offsets = checked_shape(chunk.fields["offsets"], name, file)
        sizes = checked_shape(chunk.fields["sizes"], name, file)
        if all(sizes):
            tensor.chunks[box_region(offsets, sizes)] = records[name, offsets]
    return tensor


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
        members = {member.filename.partition("/")[2]: member for member in archive.infolist()}
        if any(member.compress_type != zipfile.ZIP_STORED for member in members.values()):
            return None
        has_crc = any(member.CRC for member in members.values())
        if not has_crc:
            del members["data.pkl"].CRC, members["byteorder"].CRC  # or zipfile would check them
        if archive.read(members["byteorder"]) != b"little":
            return None
        key = _storage_key(archive.read(members["data.pkl"]), dtype, shape, record.file)
    data = members[f"data/{key}"]
    stream.seek(data.header_offset)
    mark, *lengths = _LOCAL_HEADER.unpack(stream.read(_LOCAL_HEADER.size))
    start = stream.tell() + sum(lengths)
    nbytes = prod(shape) * ITEMSIZES[dtype]
    if mark != ZIP_START or data.file_size != nbytes or start + nbytes > record.length:
        return None
    return RawRange(record.offset + start, data.CRC if has_crc else None)


@lru_cache(maxsize=1024)  # the records of all layers repeat the same few pickles
def _storage_key(pickled: bytes, dtype: str, shape: Shape, file: Location) -> str:
    """Return the name of the tensor's storage in the archive. Raise unless `locate` accepts it."""
    call = _load_inert(pickled, file)
    match type(call).__name__.removeprefix("torch._utils._rebuild_tensor_"), *call.arguments:
        # A further argument would mark the tensor as conjugated or negated.
        case "v2", ("storage", storage, str(key), _, _), 0, size, strides, _, _:
            saved_dtype = _STORAGES[storage.__name__.removeprefix("torch.")]
        case "v3", ("storage", storage, str(key), _, _), 0, size, strides, _, _, saved_dtype:
            if storage.__name__ != "torch.storage.UntypedStorage":
                raise ValueError("its storage has a dtype of its own")
        case _:
            raise ValueError("it is not a plain tensor")
    if (saved_dtype, size) != (dtype, shape):
        raise ValueError("it is not the listed tensor")
    for length, stride, packed in zip(shape, strides, packed_strides(shape), strict=True):
        if length > 1 and stride != packed:
            raise ValueError("it is not row-major")
    return key


class _RecordEnds(io.RawIOBase):
    """A record as a stream in which only the two ends can be read, which costs two requests."""

    def __init__(self, record: Record) -> None:
        self._length = record.length
        self._position = 0
        self._ends = {}
        for start in 0, record.length - END_BYTES:
            self._ends[start] = read_range(record.file, record.offset + start, END_BYTES)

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
