"""Finds a tensor's elements inside one of DCP's records, so that a volume can read them itself.

A record is what `torch.save` writes: a zip archive with a short pickle, and the tensor's storage
as it lay in memory. This reads only the two ends of the archive. It accepts the one plain case, a
dense row-major tensor of the listed dtype and shape. Anything else, damage included, is left for
`torch.load` to read or to refuse.
"""

import io
import pickle
import struct
import zipfile
from functools import lru_cache
from math import prod
from typing import Any

from meshstore_core.errors import DiskError
from meshstore_core.regions import Shape, packed_strides
from meshstore_core.storage import Location

from ..dtypes import ITEMSIZES
from ..expansion import check_pickle
from ..files import read_range
from ..model import Raw
from .dcp_metadata import Record

END_BYTES = 2048  # at each end of a record: they hold all but the elements
MIN_RECORD_BYTES = 8 * END_BYTES  # a smaller one costs no more to read whole

_LOCAL_HEADER = struct.Struct("<4s22xHH")  # its mark, and the lengths of the two fields after it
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


def locate(record: Record, dtype: str, shape: Shape) -> Raw | None:
    """Where the record's elements lie in its file, if it is the plain case."""
    if record.length < MIN_RECORD_BYTES:
        return None
    try:
        return _locate(record, dtype, shape)
    except DiskError:
        raise
    except Exception:
        return None


def _locate(record: Record, dtype: str, shape: Shape) -> Raw | None:
    stream = _Ends(record)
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
    if mark != b"PK\x03\x04" or data.file_size != nbytes or start + nbytes > record.length:
        return None
    return Raw(record.offset + start, data.CRC if has_crc else None)


@lru_cache(maxsize=1024)  # all layers' records have the same few pickles
def _storage_key(pickled: bytes, dtype: str, shape: Shape, file: Location) -> str:
    """The name of the tensor's storage in the archive. Raises unless it is the plain case."""
    check_pickle(io.BytesIO(pickled), len(pickled), file)
    match _TensorUnpickler(io.BytesIO(pickled)).load():
        # A further argument would mark the tensor as conjugated or negated.
        case "v2", ("storage", storage, str(key), _, _), 0, size, strides, _, _:
            found = _STORAGES[storage]
        case "v3", ("storage", "UntypedStorage", str(key), _, _), 0, size, strides, _, _, found:
            pass
        case _:
            raise ValueError("it is no plain tensor")
    dims = zip(shape, strides, packed_strides(shape), strict=True)
    if (found, size) != (dtype, shape) or any(n > 1 and has != wants for n, has, wants in dims):
        raise ValueError("it is not the listed tensor, row-major")
    return key


class _TensorUnpickler(pickle.Unpickler):
    """Gives the arguments that would rebuild a tensor. It knows no other global, and runs none."""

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


class _Ends(io.RawIOBase):
    """A record as a stream of which only the two ends can be read. It takes two requests."""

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
