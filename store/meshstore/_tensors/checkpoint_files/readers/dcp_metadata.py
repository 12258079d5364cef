"""Parses DCP's `.metadata`, a pickle that lists each entry's records, without running it.

Frameworks subclass DCP's classes and add their own fields, so the pickle may name any class. No
class is imported. Each is replaced by an inert one that only keeps its fields, and we read only the
fields that DCP itself defines.
"""

import io
import pickle
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from meshstore._tensors.checkpoint_files.dtypes import ITEMSIZES
from meshstore._tensors.checkpoint_files.expansion import check_pickle
from meshstore._tensors.checkpoint_files.files import (
    MAX_JSON_BYTES,
    damaged,
    file_size,
    member,
    read_all,
    read_range,
    unsupported,
)
from meshstore._tensors.checkpoint_files.model import checked_shape, too_large
from meshstore_core.errors import StoreError
from meshstore_core.limits import MAX_NESTING
from meshstore_core.regions import Region, Shape, box_region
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
    """Replaces any class, function or instance in the pickle. It only keeps its fields."""

    fields: Any = None

    def __init__(self, *args: object, **kwargs: object) -> None:
        pass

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


def read_metadata(file: Location) -> Metadata:
    data = read_all(file, MAX_JSON_BYTES)
    try:
        check_pickle(io.BytesIO(data), len(data), file)
        root = _InertUnpickler(io.BytesIO(data)).load()
        fields = getattr(root, "fields", None)
        if not isinstance(fields, dict) or "state_dict_metadata" not in fields:
            raise unsupported(file, f"a {type(root).__name__:.200} in place of DCP's Metadata")
        records, file_sizes = _records(fields["storage_data"], file)
        paths = fields.get("planner_data") or {}
        if not isinstance(paths, dict):  # a custom planner may keep anything there
            paths = {}
        entries = {
            _path(name, paths.get(name), file): _entry(name, listed, records, file)
            for name, listed in fields["state_dict_metadata"].items()
        }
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
    records, files = {}, dict[str, Location]()
    for index, info in storage.items():
        if not {"relative_path", "offset", "length"} <= set(getattr(info, "fields", None) or ()):
            what = f"a storage writer that places its data by {type(info).__name__:.200}"
            raise unsupported(file, what, "Read it with dcp.load and that writer's own reader.")
        if (relative := info.fields["relative_path"]) not in files:
            files[relative] = member(file.parent, relative, file)
        data_file = files[relative]
        offset, length = info.fields["offset"], info.fields["length"]
        if extensions := info.fields.get("transform_descriptors"):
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
        offsets, sizes = (checked_shape(chunk.fields[f], name, file) for f in ("offsets", "sizes"))
        if all(sizes):
            tensor.chunks[box_region(offsets, sizes)] = records[name, offsets]
    return tensor
