"""The description of an opened checkpoint, which is the same for every format.

A `Checkpoint` is a flat list of entries that describes one nested value. Each tensor entry refers
to a `SavedTensor`, which consists of `Chunk`s: boxes of the tensor, each at one place in one file.
Our own format has one chunk for each tensor, and DCP has one for each shard that a rank saved.

The description says where tensor data is, and the data is read only when a load, a conversion or a
verification asks for it.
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
from meshstore_core.digests import tensor_digest
from meshstore_core.errors import CheckpointError, DiskError
from meshstore_core.limits import MAX_ENTRIES, MAX_NESTING, MAX_TENSOR_DIMS
from meshstore_core.planner.flat import flat_boxes
from meshstore_core.planner.pieces import Pieces, find_pieces
from meshstore_core.regions import Region, Shape, distance, local_shape, numel, packed_strides
from meshstore_core.schema import METADATA, Kind, Path
from meshstore_core.storage import Info, Location

from .dtypes import ITEMSIZES
from .files import DamagedError, ReplacedError, damaged, read_into, stamps, unsupported

Elements = NDArray[np.void]  # a tensor's elements as opaque items, which suits any dtype
Reader = Callable[[int, memoryview], None]  # fills a buffer from a byte offset of the tensor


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
    """

    dtype: str
    shape: Shape
    chunks: list[Chunk] = field(default_factory=list)
    digest: str | None = None
    has_crc: bool = False
    block_hashes: list[bytes] | None = None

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

    def reader(self) -> Reader:
        """Return a function that reads any range of the tensor's row-major bytes.

        It caches only the decoded chunks that its last call needed, so read in ascending order.
        """
        chunks = self.distinct_chunks
        if len(chunks) == 1 and chunks[0].load is None:
            return lambda start, into: read_into(chunks[0].file, chunks[0].offset + start, into)
        loaded: dict[Chunk, Elements] = {}

        def elements(chunk: Chunk, corner: Shape, shape: Shape) -> Elements:
            if chunk.load is None:
                # Consecutive elements of the tensor are consecutive in a chunk too.
                piece = np.empty(prod(shape) * self.itemsize, np.uint8)
                strides = packed_strides(local_shape(chunk.region), self.itemsize)
                read_into(chunk.file, chunk.offset + distance(corner, strides), piece.data)
                return piece.view(f"V{self.itemsize}").reshape(shape)
            if chunk not in loaded:
                loaded[chunk] = chunk.load()
            box: Any = (*map(slice, corner, np.add(corner, shape)), ...)
            return np.asarray(loaded[chunk][box])

        def read(start: int, into: memoryview) -> None:
            first, needed = start // self.itemsize, set[Chunk]()
            for region in flat_boxes(self.shape, first, first + len(into) // self.itemsize):
                size = numel(region) * self.itemsize
                if len(chunks) == 1:
                    corner = tuple(runs[0][0] for runs in region)
                    sources, arrays = chunks, [elements(chunks[0], corner, local_shape(region))]
                    target = Span.of(into[:size])
                else:
                    pieces = find_pieces([chunk.region for chunk in chunks], [region])
                    sources = [chunks[at] for at in pieces.source]  # one piece from each chunk
                    corners, shapes = pieces.source_corner.tolist(), pieces.shape.tolist()
                    arrays = list(map(elements, sources, corners, shapes))
                    target = _places(pieces, local_shape(region), self.itemsize, into[:size])
                copy_now(span_of(arrays), target)
                into = into[size:]
                needed.update(sources)
            for chunk in loaded.keys() - needed:
                del loaded[chunk]

        return read

    def check_hashes(self, found: list[bytes], name: str) -> None:
        """Raise `DamagedError` if the tensor has a digest and these block hashes differ."""
        if self.digest not in (None, tensor_digest(found)):
            raise self.changed(name)

    def changed(self, name: str, chunk: Chunk | None = None) -> DamagedError:
        """Return the error for a checksum that does not match."""
        file = (chunk or self.chunks[0]).file
        return damaged(file, f"the bytes of {name!r} are not those that were saved")

    def check_coverage(self, name: str, listed_in: Location) -> None:
        """Drop empty chunks, and raise unless the rest cover the tensor exactly once."""
        self.chunks = [chunk for chunk in self.chunks if all(chunk.region)]
        boxes = list({chunk.region: None for chunk in self.chunks})
        if any(len(box) != len(self.shape) for box in boxes):
            raise damaged(listed_in, f"the shards of {name!r} have different numbers of dims")
        if any(
            runs[0][1] > size for box in boxes for runs, size in zip(box, self.shape, strict=True)
        ):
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
    def has_checksums(self) -> bool:
        return all(tensor.digest is not None or tensor.has_crc for tensor in self.tensors)

    def leaves(self) -> Iterator[CheckpointEntry]:
        return (item for item in self.items if item.kind in (None, Kind.OBJECT))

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
    if len(items) > MAX_ENTRIES or any(len(item.path) > MAX_NESTING for item in items):
        raise too_large(file)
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
    rows, places = [], list[int]()
    for number, array in enumerate(arrays):
        strides = tuple(stride // array.itemsize for stride in array.strides)
        rows.append((number, 1, 0, *block(array.shape, strides, array.itemsize)))
        low, high = np.lib.array_utils.byte_bounds(array)
        places += low, high - low
    return Span(Selection.of(rows), Buffers(places, arrays))


def _places(pieces: Pieces, shape: Shape, itemsize: int, memory: memoryview) -> Span:
    """Return the pieces' places in a contiguous tensor of this shape, as the target of a copy."""
    strides = np.array(packed_strides(shape, itemsize))
    offsets = (pieces.target_corner * strides).sum(axis=1)
    rows = table(0, 1, offsets, itemsize, pieces.shape, strides)
    return Span(selection(rows), Span.of(memory).buffers)


def _any_overlap(boxes: list[Region]) -> bool:
    if len(boxes) < 2:
        return False
    bounds = np.array([[runs[0] for runs in box] for box in boxes])
    starts, stops = bounds[..., 0], bounds[..., 1]
    return any(
        ((starts[:at] < stops[at]) & (starts[at] < stops[:at])).all(axis=1).any()
        for at in range(1, len(boxes))
    )
