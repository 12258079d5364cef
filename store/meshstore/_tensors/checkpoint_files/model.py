"""The description of an opened checkpoint, which is the same for every format.

A `Checkpoint` is a flat list of entries that describes one nested value. Each tensor entry refers
to a `SavedTensor`, which consists of `Chunk`s: boxes of the tensor, each at one place in one file.
Our own format has one chunk for each tensor, and DCP has one for each shard that a rank saved.

The description says where tensor data is. A `Reader` fetches it and checks it, for everything but a
load into the store, in which the volumes read. Dtypes are given by their torch names, such as
"bfloat16", so that this module does not import torch.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from math import prod
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from meshstore_core.copying.arrays import selection, table
from meshstore_core.copying.engine import copy_now
from meshstore_core.copying.plan import Buffers, Selection, Span, block
from meshstore_core.digests import BLOCK, block_hashes, tensor_digest
from meshstore_core.errors import CheckpointError, DiskError
from meshstore_core.limits import MAX_ENTRIES, MAX_NESTING, MAX_TENSOR_DIMS
from meshstore_core.planner.flat import flat_boxes
from meshstore_core.planner.pieces import find_pieces
from meshstore_core.regions import (
    Layout,
    Region,
    Shape,
    distance,
    local_shape,
    numel,
    packed_strides,
)
from meshstore_core.schema import METADATA, Entry, Group, Kind, Path, Schema
from meshstore_core.storage import Info, Location

from .files import DamagedError, ReplacedError, damaged, read_into, stamps, unsupported

Elements = NDArray[np.void]  # a tensor's elements as opaque items, which suits any dtype

# The dtypes that a checkpoint can hold.
ITEMSIZES = {
    "complex128": 16,
    **dict.fromkeys(["uint64", "int64", "float64", "complex64"], 8),
    **dict.fromkeys(["uint32", "int32", "float32", "complex32", "bcomplex32"], 4),
    **dict.fromkeys(["uint16", "int16", "float16", "bfloat16", "bits16"], 2),
    **dict.fromkeys(["float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2", "float8_e5m2fnuz"], 1),
    **dict.fromkeys(["float8_e5m3fnu", "float8_e8m0fnu", "float4_e2m1fn_x2"], 1),
    **dict.fromkeys(["bool", "bits8", "bits1x8", "bits2x4", "bits4x2"], 1),
    **{f"int{bits}": 1 for bits in range(1, 9)},
    **{f"uint{bits}": 1 for bits in range(1, 9)},
}


class RawRange(NamedTuple):
    """The file offset of a chunk's row-major bytes, and their CRC-32 if the file has one."""

    offset: int
    crc: int | None = None


@dataclass(eq=False)
class Chunk:
    """A box of a tensor, stored in one file.

    Attributes:
        region: The box, within the whole tensor.
        file: The file that holds it.
        offset: Where its row-major bytes start in the file, if `load` is None.
        load: Decodes the chunk, for a format that needs torch. A volume cannot call this.
        locate: For a chunk with `load`, looks whether its bytes lie row-major in the file anyway,
            so that a volume can read them directly.
    """

    region: Region
    file: Location
    offset: int = 0
    load: Callable[[], Elements] | None = None
    locate: Callable[[], RawRange | None] | None = None


@dataclass(eq=False)
class SavedTensor:
    """A tensor in a checkpoint. Tied entries share one instance, which compares by identity.

    Attributes:
        dtype: Torch's name for the dtype, such as "bfloat16".
        shape: The shape of the whole tensor.
        chunks: Where its data is. A tensor that is about to be written has none.
        digest: The digest in the manifest, in our own format.
        has_crc: Whether its file has CRCs. For DCP this is certain only after it has been read.
        block_hashes: The hashes that the digest was computed from, where they are known.
        name: What errors call it.
    """

    dtype: str
    shape: Shape
    chunks: list[Chunk] = field(default_factory=list)
    digest: str | None = None
    has_crc: bool = False
    block_hashes: list[bytes] | None = None
    name: str = ""

    @property
    def itemsize(self) -> int:
        return ITEMSIZES[self.dtype]

    @property
    def nbytes(self) -> int:
        return prod(self.shape) * self.itemsize

    @property
    def distinct_chunks(self) -> list[Chunk]:
        """The chunks, with only the first copy of a box that was saved several times."""
        first: dict[Region, Chunk] = {}
        for chunk in self.chunks:
            first.setdefault(chunk.region, chunk)
        return list(first.values())

    def boxes(self, start: int, nbytes: int) -> Iterator[tuple[Region, int, int]]:
        """Split a range of the row-major bytes into boxes, each with its offset in it and size."""
        itemsize = self.itemsize
        offset = 0
        for box in flat_boxes(self.shape, start // itemsize, (start + nbytes) // itemsize):
            size = numel(box) * itemsize
            yield box, offset, size
            offset += size

    def check_blocks(self, start: int, data: memoryview) -> None:
        """Raise `DamagedError` if the tensor has a digest and these whole blocks differ."""
        if self.digest is None:
            return
        hashes = block_hashes(data)
        if len(data) == self.nbytes:
            return self.check_hashes(hashes)
        if self.block_hashes is None:  # the oldest manifests lack them
            self.check_hashes(list(Reader().hash_blocks(self)))
        assert self.block_hashes is not None
        first = start // BLOCK
        if hashes != self.block_hashes[first : first + len(hashes)]:
            raise self.changed()

    def check_hashes(self, hashes: list[bytes]) -> None:
        """Like `check_blocks`, given the hashes of all blocks. They are kept for later checks."""
        if self.digest not in (None, tensor_digest(hashes)):
            raise self.changed()
        self.block_hashes = hashes

    def changed(self, chunk: Chunk | None = None) -> DamagedError:
        """Return the error for a checksum that does not match."""
        file = (chunk or self.chunks[0]).file
        return damaged(file, f"the bytes of {self.name!r} are not those that were saved")

    def check_coverage(self, listed_in: Location) -> None:
        """Drop empty chunks, and raise unless the rest cover the tensor exactly once."""
        name = self.name
        self.chunks = [chunk for chunk in self.chunks if all(chunk.region)]
        boxes = [chunk.region for chunk in self.distinct_chunks]
        for box in boxes:
            if len(box) != len(self.shape):
                raise damaged(listed_in, f"the shards of {name!r} have different numbers of dims")
            if any(stop > size for [(_, stop)], size in zip(box, self.shape, strict=True)):
                raise damaged(listed_in, f"a shard of {name!r} lies outside its shape {self.shape}")
        covered = sum(map(numel, boxes))
        if covered < prod(self.shape):
            raise DamagedError(
                f"{listed_in}: the shards of {name!r} cover {covered:,} of its "
                f"{prod(self.shape):,} elements. Is a file missing?"
            )
        if covered > prod(self.shape) or _any_overlap(boxes):
            raise damaged(
                listed_in, f"the shards of {name!r} overlap, so they may be from two saves"
            )


class Reader:
    """Reads tensors' row-major bytes, whatever chunks they lie in, on one thread at a time.

    It keeps the decoded chunks that its last read needed, so read a tensor in ascending order.
    """

    def __init__(self) -> None:
        self._tensor: SavedTensor | None = None
        self._decoded: dict[Chunk, Elements] = {}

    def read(self, tensor: SavedTensor, start: int, into: memoryview) -> None:
        """Fill a buffer from byte `start`, and check it. With a digest, ask for whole blocks."""
        self._read_unchecked(tensor, start, into)
        tensor.check_blocks(start, into)

    def hash_blocks(self, tensor: SavedTensor) -> Iterator[bytes]:
        """Yield the hash of each block as it is in the file, without checking it."""
        buffer = np.empty(min(tensor.nbytes, 4 * BLOCK), np.uint8).data
        for start in range(0, tensor.nbytes, 4 * BLOCK):
            window = buffer[: tensor.nbytes - start]
            self._read_unchecked(tensor, start, window)
            yield from block_hashes(window)

    def _read_unchecked(self, tensor: SavedTensor, start: int, into: memoryview) -> None:
        if tensor is not self._tensor:
            self._tensor = tensor
            self._decoded.clear()
        chunks = tensor.distinct_chunks
        if len(chunks) == 1 and chunks[0].load is None:
            return read_into(chunks[0].file, chunks[0].offset + start, into)
        unneeded = set(self._decoded)
        for box, offset, size in tensor.boxes(start, len(into)):
            used = self._read_box(chunks, box, tensor.itemsize, into[offset : offset + size])
            unneeded.difference_update(used)
        for chunk in unneeded:
            del self._decoded[chunk]

    def _read_box(
        self, chunks: list[Chunk], box: Region, itemsize: int, into: memoryview
    ) -> list[Chunk]:
        """Fill a buffer with a box of a tensor, and return the chunks that hold it."""
        if len(chunks) == 1:  # planning would take longer than copying a small tensor
            corner = tuple(runs[0][0] for runs in box)
            elements = self._elements(chunks[0], corner, local_shape(box), itemsize)
            copy_now(span_of([elements]), Span.of(into))
            return chunks
        pieces = find_pieces([chunk.region for chunk in chunks], [box])
        used = [chunks[index] for index in pieces.source]  # one piece from each
        arrays = []
        for chunk, corner, shape in zip(
            used, pieces.source_corner.tolist(), pieces.shape.tolist(), strict=True
        ):
            arrays.append(self._elements(chunk, corner, shape, itemsize))
        strides = np.array(packed_strides(local_shape(box), itemsize))
        offsets = (pieces.target_corner * strides).sum(axis=1)
        places = selection(table(0, 1, offsets, itemsize, pieces.shape, strides))
        copy_now(span_of(arrays), Span(places, Span.of(into).buffers))
        return used

    def _elements(self, chunk: Chunk, corner: Shape, shape: Shape, itemsize: int) -> Elements:
        """Return a box of a chunk, whose elements are among some consecutive ones of the tensor."""
        if chunk.load is None:  # they are consecutive in the chunk too
            data = np.empty(prod(shape) * itemsize, np.uint8)
            strides = packed_strides(local_shape(chunk.region), itemsize)
            read_into(chunk.file, chunk.offset + distance(corner, strides), data.data)
            return data.view(f"V{itemsize}").reshape(shape)
        if chunk not in self._decoded:
            self._decoded[chunk] = chunk.load()
        box: Any = (*map(slice, corner, np.add(corner, shape)), ...)
        return np.asarray(self._decoded[chunk][box])


class CheckpointEntry(NamedTuple):
    """One node of the saved value: a container, a tensor or another object."""

    path: Path
    kind: Kind | None  # None for a tensor
    value: Any  # a `SavedTensor`, an object in the JSON form of `plain_values`, or None


@dataclass
class Checkpoint:
    """An opened checkpoint.

    Attributes:
        format: The name of its format, for display.
        items: Its entries, with the root first and parents before their children.
        files: The files that it consists of. The first names it in messages.
        has_digests: Whether it is in our own format, in which every tensor has a digest.
        warnings: What the reader left out or had to choose.
        stamps: The state of each file before it was read, to detect a save that replaces it.
        version: The version of the key that it was saved from, if it records that.
    """

    format: str
    items: list[CheckpointEntry]
    files: list[Location]
    has_digests: bool = False
    warnings: list[str] = field(default_factory=list)
    stamps: dict[Location, Info | None] = field(default_factory=dict)
    version: int | None = None

    @property
    def tensors(self) -> list[SavedTensor]:
        return list(dict.fromkeys(item.value for item in self.items if item.kind is None))

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in self.tensors)

    @property
    def has_checksums(self) -> bool:
        return all(tensor.digest is not None or tensor.has_crc for tensor in self.tensors)

    def leaves(self) -> Iterator[CheckpointEntry]:
        """Yield the tensors and objects that a user would list."""
        for item in self.items:
            if item.kind in (None, Kind.OBJECT) and item.path[-1:] != (METADATA,):
                yield item

    def check_unchanged(self) -> None:
        """Raise `ReplacedError` if a save may have mixed its bytes into what was read.

        Call it after the last read and before using the result. A checkpoint with digests needs no
        such check, because bytes from a later save would not match them.
        """
        if not self.has_digests:
            self.raise_if_replaced()

    @contextmanager
    def reading(self) -> Iterator[None]:
        """Report a failed read as `ReplacedError`, not as damage, if a file has changed."""
        try:
            yield
        except (CheckpointError, DiskError):
            with suppress(DiskError):  # the original error is more useful
                self.raise_if_replaced()
            raise

    def raise_if_replaced(self) -> None:
        for file, now in stamps(list(self.stamps)).items():
            if now != self.stamps[file]:
                raise ReplacedError(
                    f"{file} changed while it was read. Try again once its writer has finished."
                ) from None


# Tensors by their dtype, layout and mesh, as a schema groups them.
TensorGroups = dict[tuple[str, Layout, int | None], list[SavedTensor]]


def schema_of(items: list[CheckpointEntry], tensor_groups: TensorGroups) -> Schema:
    """Describe the entries as a put would. The objects are numbered in their order."""
    groups: list[Group] = []
    places = {}
    for (dtype, layout, mesh), tensors in tensor_groups.items():
        for slot, tensor in enumerate(tensors):
            places[tensor] = len(groups), slot
        groups.append(Group(dtype, ITEMSIZES[dtype], layout, mesh, len(tensors)))
    entries = []
    objects = 0
    for path, kind, value in items:
        if kind is None:
            entries.append(Entry(path, *places[value]))
        elif kind is Kind.OBJECT:
            entries.append(Entry(path, int(kind), objects))
            objects += 1
        else:
            entries.append(Entry(path, int(kind), 0))
    return Schema(entries, groups)


def checked_shape(shape: object, name: str, file: Location) -> Shape:
    """Validate a shape, or a list of offsets, that was read from a file."""
    if (
        not isinstance(shape, list | tuple)
        or not all(type(size) is int and size >= 0 for size in shape)
        or prod(max(size, 1) for size in shape[:MAX_TENSOR_DIMS]) >= 2**59
    ):
        raise damaged(file, f"{name!r:.200} has an impossible shape or offset, {shape!r:.200}")
    if len(shape) > MAX_TENSOR_DIMS:
        raise unsupported(file, f"{name!r:.200}, a tensor of over {MAX_TENSOR_DIMS} dims,")
    return tuple(shape)


def check_tree(items: list[CheckpointEntry], file: Location) -> None:
    """Raise unless the entries form one nested value that the store can hold."""
    if not items or items[0].path:
        raise damaged(file, "it lists no value")
    check_limits(items, file)
    kinds: dict[Path, Kind | None] = {(): items[0].kind}
    lengths: dict[Path, int] = {}
    for path, kind, _ in items[1:]:
        parent = kinds.get(path[:-1])
        is_placed = parent not in (None, Kind.OBJECT) and len(path) > 0
        if is_placed and parent in (Kind.LIST, Kind.TUPLE):
            is_placed = path[-1] == lengths.get(path[:-1], 0)
            lengths[path[:-1]] = lengths.get(path[:-1], 0) + 1
        if path[-1:] == (METADATA,):  # a get would drop it from any other container
            is_placed = is_placed and parent is Kind.ORDERED_DICT
        if not is_placed or path in kinds or not _is_name(path[-1]):
            raise damaged(file, f"its entry {path!r:.200} does not fit into its structure")
        kinds[path] = kind


def check_limits(items: list[CheckpointEntry], file: Location) -> None:
    if len(items) > MAX_ENTRIES or any(len(item.path) > MAX_NESTING for item in items):
        raise too_large(file)


def too_large(file: Location) -> CheckpointError:
    what = f"a value of over {MAX_ENTRIES:,} entries, or nested over {MAX_NESTING} deep,"
    return unsupported(file, what)


def _is_name(name: object) -> bool:
    """Whether a key can be part of a path: valid Unicode, or an int of 64 bits."""
    if type(name) is str:
        return name.isascii() or name.encode(errors="replace").decode() == name
    return type(name) is int and abs(name) < 2**63


def span_of(arrays: list[Elements]) -> Span:
    """Return the elements of some arrays, each in row-major order, as the source of a copy."""
    rows = []
    places: list[int] = []
    for number, array in enumerate(arrays):
        strides = tuple(stride // array.itemsize for stride in array.strides)
        rows.append((number, 1, 0, *block(array.shape, strides, array.itemsize)))
        low, high = np.lib.array_utils.byte_bounds(array)
        places += low, high - low
    return Span(Selection.of(rows), Buffers(places, arrays))


def _any_overlap(boxes: list[Region]) -> bool:
    if len(boxes) < 2:
        return False
    bounds = np.array(boxes)[:, :, 0]  # a box has one run in each dim
    starts, stops = bounds[..., 0], bounds[..., 1]
    for index in range(1, len(boxes)):
        meets_in_dim = (starts[:index] < stops[index]) & (starts[index] < stops[:index])
        if meets_in_dim.all(axis=1).any():
            return True
    return False
