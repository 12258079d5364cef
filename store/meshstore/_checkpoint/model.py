"""A checkpoint of any format, opened: its structure, and a way to read each tensor's bytes."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from math import prod
from pathlib import Path as FilePath
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from meshstore_core.copying.arrays import Ints, selection, table
from meshstore_core.copying.engine import copy_now
from meshstore_core.copying.plan import Buffers, Selection, Span, block
from meshstore_core.errors import CheckpointError, DiskError
from meshstore_core.limits import MAX_ENTRIES, MAX_NESTING, MAX_TENSOR_DIMS
from meshstore_core.planner.flat import flat_boxes
from meshstore_core.planner.pieces import Pieces, find_pieces
from meshstore_core.regions import Region, Shape, local_shape, numel, packed_strides
from meshstore_core.schema import METADATA, Kind, Path

from .dtypes import ITEMSIZES
from .files import ReplacedError, Stamp, damaged, disk_errors, read_into, stamp, unsupported

Rows = NDArray[np.void]  # elements as opaque bytes
Reader = Callable[[int, memoryview], None]  # fills a buffer from a byte offset of the tensor


@dataclass(eq=False)
class Chunk:
    """A box of a tensor. It lies row-major at `offset` in `file`, unless it takes a `load`."""

    region: Region
    file: FilePath
    offset: int = 0
    load: Callable[[], Rows] | None = None


@dataclass(eq=False)
class Tensor:
    """Tied entries share one."""

    dtype: str
    shape: Shape
    chunks: list[Chunk] = field(default_factory=list)
    digest: str | None = None
    has_crc: bool = False  # known for sure only once it has been read

    @property
    def itemsize(self) -> int:
        return ITEMSIZES[self.dtype]

    @property
    def nbytes(self) -> int:
        return prod(self.shape) * self.itemsize

    def reader(self) -> Reader:
        """Keeps only the chunks that its last read needed."""
        if len(self.chunks) == 1 and self.chunks[0].load is None:
            only = self.chunks[0]
            return lambda start, into: read_into(only.file, only.offset + start, into)
        chunks = list({chunk.region: chunk for chunk in reversed(self.chunks)}.values())
        loaded: dict[Chunk, Rows] = {}

        def elements(chunk: Chunk) -> Rows:
            if chunk.load is not None and chunk not in loaded:
                loaded[chunk] = chunk.load()
            return loaded[chunk] if chunk in loaded else self._mapped(chunk)

        def read(start: int, into: memoryview) -> None:
            if len(chunks) == 1:
                whole = _span(elements(chunks[0]))
                return copy_now(whole.part(start, start + len(into)), Span.of(into))
            first, needed = start // self.itemsize, set[Chunk]()
            for region in flat_boxes(self.shape, first, first + len(into) // self.itemsize):
                pieces = find_pieces([chunk.region for chunk in chunks], [region])
                sources = [chunks[at] for at in pieces.source]  # a box has one piece in a box
                size = numel(region) * self.itemsize
                _gather(list(map(elements, sources)), pieces, local_shape(region), into[:size])
                into = into[size:]
                needed.update(sources)
            for chunk in loaded.keys() - needed:
                del loaded[chunk]

        return read

    def check_digest(self, found: str, name: str) -> None:
        if self.digest not in (None, found):
            raise damaged(
                self.chunks[0].file, f"the bytes of {name!r} are not those that were saved"
            )

    def check_coverage(self, name: str, listed_in: FilePath) -> None:
        """Raise unless the chunks lie inside the tensor and cover it once."""
        self.chunks = [chunk for chunk in self.chunks if all(chunk.region)]
        boxes = list({chunk.region: None for chunk in self.chunks})
        if any(len(box) != len(self.shape) for box in boxes):
            raise damaged(listed_in, f"the shards of {name!r} differ in their dims")
        if any(
            runs[0][1] > size for box in boxes for runs, size in zip(box, self.shape, strict=True)
        ):
            raise damaged(listed_in, f"a shard of {name!r} lies outside its shape {self.shape}")
        covered = sum(map(numel, boxes))
        if covered < prod(self.shape):
            raise CheckpointError(
                f"{listed_in}: the shards of {name!r} cover {covered:,} of its "
                f"{prod(self.shape):,} elements. Is a file missing?"
            )
        if covered > prod(self.shape) or _any_overlap(boxes):
            raise damaged(listed_in, f"the shards of {name!r} overlap, as if from two saves")

    def _mapped(self, chunk: Chunk) -> Rows:
        size = numel(chunk.region)
        with disk_errors("read", chunk.file):
            try:
                flat = np.memmap(chunk.file, f"V{self.itemsize}", "r", chunk.offset, (size,))
            except ValueError:
                raise damaged(chunk.file, "it is truncated") from None
        return flat.reshape(local_shape(chunk.region))


class Item(NamedTuple):
    path: Path
    kind: Kind | None  # None for a tensor
    value: Any  # a `Tensor`, an object in the JSON form of `plain_values`, or None


@dataclass
class Checkpoint:
    format: str
    items: list[Item]  # the root first, and parents before children
    files: list[FilePath]
    has_digests: bool = False
    warnings: list[str] = field(default_factory=list)  # what was left out, or had to be chosen
    stamps: dict[FilePath, Stamp | None] = field(default_factory=dict)  # from before any read

    @property
    def tensors(self) -> list[Tensor]:
        return list(dict.fromkeys(item.value for item in self.items if item.kind is None))

    @property
    def has_checksums(self) -> bool:
        return all(tensor.digest is not None or tensor.has_crc for tensor in self.tensors)

    def leaves(self) -> Iterator[Item]:
        return (item for item in self.items if item.kind in (None, Kind.OBJECT))

    def check_unchanged(self) -> None:
        """Call after the last read, and before its result is used.

        Without digests, nothing else would show that some bytes came from a later save.
        """
        if not self.has_digests:
            self._raise_if_replaced()

    @contextmanager
    def reading(self) -> Iterator[None]:
        """Keeps a read that a save overtook from being reported as damage."""
        try:
            yield
        except (CheckpointError, DiskError):
            self._raise_if_replaced()
            raise

    def _raise_if_replaced(self) -> None:
        for file, before in self.stamps.items():
            if stamp(file) != before:
                raise ReplacedError(
                    f"{file} changed while it was read. Try again once its writer has finished."
                ) from None


def checked_shape(shape: object, name: str, file: FilePath) -> Shape:
    if (
        not isinstance(shape, list | tuple)
        or not all(type(size) is int and size >= 0 for size in shape)
        or prod(max(size, 1) for size in shape[:MAX_TENSOR_DIMS]) >= 2**59
    ):
        raise damaged(file, f"{name!r:.200} has an impossible shape or offset, {shape!r:.200}")
    if len(shape) > MAX_TENSOR_DIMS:
        raise unsupported(file, f"{name!r:.200}, a tensor of over {MAX_TENSOR_DIMS} dims,")
    return tuple(shape)


def check_tree(items: list[Item], file: FilePath) -> None:
    """Raise unless the items are one nested value that the store can hold."""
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
            raise damaged(file, f"its entry {path!r:.200} has no place in its structure")
        kinds[path] = kind


def too_large(file: FilePath) -> CheckpointError:
    what = f"a value of over {MAX_ENTRIES:,} entries, or nested over {MAX_NESTING} deep,"
    return unsupported(file, what)


def _is_name(name: object) -> bool:
    if type(name) is str:
        return name.isascii() or name.encode(errors="replace").decode() == name
    return type(name) is int and abs(name) < 2**63


def _span(array: Rows) -> Span:
    """An array's elements in row-major order."""
    strides = tuple(stride // array.itemsize for stride in array.strides)
    row = 0, 1, 0, *block(array.shape, strides, array.itemsize)
    return Span(Selection.of([row]), _memory([array]))


def _gather(arrays: list[Rows], pieces: Pieces, shape: Shape, into: memoryview) -> None:
    """Copy the n-th piece out of the n-th array, into a packed tensor of this shape."""

    def side(buffer: Ints | int, corner: Ints, strides: Ints) -> Selection:
        offset = (corner * strides).sum(axis=1)
        return selection(table(buffer, 1, offset, arrays[0].itemsize, pieces.shape, strides))

    theirs = np.array([array.strides for array in arrays])
    source = side(np.arange(len(arrays)), pieces.source_corner, theirs)
    target = side(0, pieces.target_corner, np.array(packed_strides(shape, arrays[0].itemsize)))
    copy_now(Span(source, _memory(arrays)), Span(target, Span.of(into).buffers))


def _memory(arrays: list[Rows]) -> Buffers:
    bounds = map(np.lib.array_utils.byte_bounds, arrays)
    return Buffers([value for low, high in bounds for value in (low, high - low)], arrays)


def _any_overlap(boxes: list[Region]) -> bool:
    if len(boxes) < 2:
        return False
    bounds = np.array([[runs[0] for runs in box] for box in boxes])
    starts, stops = bounds[..., 0], bounds[..., 1]
    return any(
        ((starts[:at] < stops[at]) & (starts[at] < stops[:at])).all(axis=1).any()
        for at in range(1, len(boxes))
    )
