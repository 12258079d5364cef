"""Plans a load: where each tensor goes, which volume reads which bytes, and how they are verified.

The goal is that each byte is read once, by the volume that stores it, and that every stored byte is
covered by a checksum if the format has any. This module does no I/O; `loading` runs the plan.

`LoadLayout` places the tensors. A large tensor is split by rows over all volumes. The others stay
whole and are dealt out in file order, so that each volume reads long runs. The rows that one volume
takes of a chunk are its *share*. A share is always one range of a file, because both the file and
the volume's extent are row-major.

`FileReads` cuts the shares into *pieces*, each with at most one checksum. The difficulty is that a
saved checksum may cover the bytes of several volumes. Say a tensor of 10 MiB, whose digest has
blocks of 4 MiB, is split in two:

    blocks     0-4       4-8          8-10
    volume 0   0-4       4-5
    volume 1                 5-8      8-10

Each volume hashes its own whole block as it reads it. The middle block is *shared*: each volume
reads its own bytes of it, and then one of them hashes what the two have stored. DCP's CRCs need no
such step, because the CRCs of the pieces can be joined. If one volume must be filled alone, as
after a fault, it reads the rest of its blocks or records for the checksum, and drops that.
"""

from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field
from math import prod
from typing import NamedTuple

from msgspec import msgpack

from meshstore_core.copying.plan import block
from meshstore_core.digests import BLOCK, Check, joined_crc
from meshstore_core.messages.files import Piece
from meshstore_core.messages.records import MeshRanks
from meshstore_core.planner.flat import flat_boxes
from meshstore_core.regions import Layout, Shape, Step, distance, local_shape, numel, packed_strides
from meshstore_core.schema import Coordinates, Entry, Group, Kind, Schema, entry_name

from .model import Checkpoint, Chunk, RawRange, SavedTensor
from .plain_values import to_pickle

MIN_CUT_BYTES = 1 << 20  # a tensor up to this size is never split between volumes


class Share(NamedTuple):
    """The rows of a chunk that one volume takes, and their place in that volume's extent."""

    rank: int
    rows: slice  # within the chunk
    start: int  # `start:stop` is the same range in bytes
    stop: int
    offset: int  # of the first element, in the extent
    shape: Shape
    strides: Shape  # in the extent, in elements
    itemsize: int

    def target(self, start: int, stop: int) -> list[tuple[int, ...]]:
        """Return where bytes `start:stop` of the chunk go, as the rows of a `Selection`."""
        start, stop, itemsize = start - self.start, stop - self.start, self.itemsize
        if self.strides == packed_strides(self.shape):
            return [(0, 1, self.offset + start, stop - start)]
        rows = []
        for box in flat_boxes(self.shape, start // itemsize, stop // itemsize):
            offset = self.offset + itemsize * distance((runs[0][0] for runs in box), self.strides)
            rows.append((0, 1, offset, *block(local_shape(box), self.strides, itemsize)))
        return rows


@dataclass(eq=False)
class NeededChunk:
    """A chunk that the load needs, with the volumes' shares of it in row order."""

    name: str
    tensor: SavedTensor
    chunk: Chunk
    shares: list[Share]

    @property
    def nbytes(self) -> int:
        return numel(self.chunk.region) * self.tensor.itemsize


@dataclass(eq=False)
class Verifier:
    """Collects the checksums that were computed for one chunk, and compares them.

    Attributes:
        source: The chunk.
        raw: Where its bytes lie in the file.
        found: For each checksum, its start in the chunk, the size that it covers, and its value.
    """

    source: NeededChunk
    raw: RawRange
    found: list[tuple[int, int, bytes]] = field(default_factory=list)

    def check(self) -> None:
        """Raise `DamagedError` unless the checksums match those that were saved."""
        tensor, found = self.source.tensor, sorted(self.found)
        if tensor.digest is not None:
            known = tensor.block_hashes or list({at: each for at, _, each in found}.values())
            if not tensor.block_hashes:
                tensor.check_hashes(known, self.source.name)
            is_intact = all(known[start // BLOCK] == each for start, _, each in found)
            if is_intact:
                tensor.block_hashes = known  # so a later load of other rows reads only their blocks
        else:
            is_intact = self.raw.crc in (None, joined_crc((crc, size) for _, size, crc in found))
        if not is_intact:
            raise tensor.changed(self.source.name, self.source.chunk)


class FileRead(NamedTuple):
    """One piece of a file, and the rank of the volume that reads it."""

    rank: int
    piece: Piece
    verifier: Verifier


class SharedBlock(NamedTuple):
    """A digest block whose bytes are stored in several volumes."""

    verifier: Verifier
    start: int  # in the chunk's bytes
    parts: list[tuple[int, int, int]]  # each is a rank, an offset in its extent, and a size


class LoadLayout:
    """Describes a checkpoint as a put with one part for each volume.

    A load acts like a job whose rank `n` writes to volume `n`. Mesh `n` holds only that rank, and
    is used for the tensors that stay whole. The last mesh holds all ranks, for the split ones.

    Attributes:
        schema: The schema of the put.
        objects: The pickles of the entries that are not tensors, as the store keeps them.
        sources: The chunks to read.
    """

    def __init__(self, checkpoint: Checkpoint, volumes: int, allow_pickle: bool) -> None:
        self.volumes = volumes
        self.meshes = (*(MeshRanks((), n) for n in range(volumes)), MeshRanks((volumes,), 0, (1,)))
        self._groups: dict[tuple[str, Layout, int], list[SavedTensor]] = {}
        self.schema, self.objects = self._describe(checkpoint, allow_pickle)
        tensors = (item for item in reversed(checkpoint.items) if item.kind is None)
        self.sources = list(self._sources({item.value: entry_name(item.path) for item in tensors}))

    def coordinates(self, rank: int) -> Coordinates:
        """Return a rank's coordinate in each mesh, or None where it is not a member."""
        return (*(() if n == rank else None for n in range(self.volumes)), (rank,))

    def _describe(self, checkpoint: Checkpoint, allow_pickle: bool) -> tuple[Schema, bytearray]:
        places = self._place(checkpoint.tensors)
        entries, pickles = [], list[bytes]()
        for path, kind, value in checkpoint.items:
            if kind is None:
                entries.append(Entry(path, *places[value]))
                continue
            entries.append(Entry(path, int(kind), len(pickles) if kind is Kind.OBJECT else 0))
            if kind is Kind.OBJECT:
                what = f"{checkpoint.files[0]}: entry {entry_name(path)!r}"
                pickles.append(to_pickle(value, what, allow_pickle))
        groups = [
            Group(dtype, tensors[0].itemsize, layout, mesh, len(tensors))
            for (dtype, layout, mesh), tensors in self._groups.items()
        ]
        return Schema(entries, groups), bytearray(msgpack.encode(pickles) if pickles else b"")

    def _place(self, tensors: list[SavedTensor]) -> dict[SavedTensor, tuple[int, int]]:
        """Give each tensor a layout and a mesh, and return its group and slot in the schema."""
        count = self.volumes
        # Split a tensor that is over a quarter of a volume's even share, to keep them balanced.
        large = max(sum(each.nbytes for each in tensors) // (4 * count), MIN_CUT_BYTES)
        cut = {t for t in tensors if count > 1 and t.nbytes > large and t.shape[0] >= count}
        total, before = sum(each.nbytes for each in tensors if each not in cut), 0
        for tensor in sorted(tensors, key=_place_in_files):
            if tensor in cut:
                layout, mesh = Layout(tensor.shape, (count,), (Step(0, 0),)), count
            else:  # divide the bytes evenly, and choose the volume that gets this tensor's middle
                layout = Layout(tensor.shape)
                mesh = (before + tensor.nbytes // 2) * count // (total + 1)
                before += tensor.nbytes
            self._groups.setdefault((tensor.dtype, layout, mesh), []).append(tensor)
        groups = enumerate(self._groups.values())
        return {each: (group, slot) for group, found in groups for slot, each in enumerate(found)}

    def _sources(self, names: Mapping[SavedTensor, str]) -> Iterator[NeededChunk]:
        packings = [self.schema.packing(self.coordinates(n)).tiles for n in range(self.volumes)]
        for group, tensors in enumerate(self._groups.values()):
            tiles = [(rank, tile) for rank, each in enumerate(packings) if (tile := each[group])]
            for slot, tensor in enumerate(tensors if tiles else ()):
                for chunk in tensor.distinct_chunks:
                    shares = []
                    for rank, tile in tiles:
                        rows = tile.region[0][0] if tile.region else (0, 1)
                        offset = tile.offset + slot * tile.pitch
                        if share := _share(tensor, chunk, rank, rows, offset):
                            shares.append(share)
                    if shares:
                        yield NeededChunk(names[tensor], tensor, chunk, shares)


class FileReads:
    """The reads that fill the extents of some ranks.

    `sources` says for each chunk where its bytes lie in its file, or None if torch must decode it.
    """

    def __init__(
        self, sources: Mapping[NeededChunk, RawRange | None], ranks: Collection[int]
    ) -> None:
        self.reads: list[FileRead] = []
        self.shared: list[SharedBlock] = []
        self.verifiers: list[Verifier] = []
        self.decoded: list[tuple[NeededChunk, list[Share]]] = []  # the caller decodes these
        for source, raw in sources.items():
            if not (shares := [share for share in source.shares if share.rank in ranks]):
                continue
            if raw is None:
                self.decoded.append((source, shares))
                continue
            self.verifiers.append(verifier := Verifier(source, raw))
            (self._by_range if source.tensor.digest is None else self._by_block)(verifier, shares)

    def check(self) -> None:
        """Verify every chunk. Call it once all reads and shared blocks have been hashed."""
        for verifier in self.verifiers:
            verifier.check()

    def _by_range(self, verifier: Verifier, shares: list[Share]) -> None:
        """Plan a chunk that has a CRC or no checksum. A CRC needs every byte to be read."""
        check, end = Check.NONE if verifier.raw.crc is None else Check.CRC, 0
        for share in shares:
            if check:
                for start, stop in _in_blocks(end, share.start):
                    self._add(verifier, share, start, stop, check)
            for start, stop in _in_blocks(share.start, share.stop):
                self._add(verifier, share, start, stop, check)
            end = share.stop
        if check:
            for start, stop in _in_blocks(end, verifier.source.nbytes):
                self._add(verifier, shares[-1], start, stop, check)

    def _by_block(self, verifier: Verifier, shares: list[Share]) -> None:
        """Plan a chunk of our own format, which is verified one digest block at a time."""
        nbytes, readers = verifier.source.nbytes, dict[int, list[Share]]()
        for share in shares:
            for start in range(share.start - share.start % BLOCK, share.stop, BLOCK):
                readers.setdefault(start, []).append(share)
        if verifier.source.tensor.block_hashes is None:  # the digest can only be checked as a whole
            for start in range(0, nbytes, BLOCK):
                readers.setdefault(start, [shares[start * len(shares) // nbytes]])
        for start, among in readers.items():
            stop = min(start + BLOCK, nbytes)
            ranges = [(max(start, each.start), min(stop, each.stop)) for each in among]
            # If the volumes will not store all of a block between them, each reads it whole.
            if len(among) == 1 or sum(last - first for first, last in ranges) < stop - start:
                for share in among:
                    self._add(verifier, share, start, stop, Check.BLOCK_HASH)
                continue
            self.shared.append(shared := SharedBlock(verifier, start, []))
            for share, (first, last) in zip(among, ranges, strict=True):
                self._add(verifier, share, first, last, Check.NONE)
                shared.parts.append((share.rank, share.offset + first - share.start, last - first))

    def _add(self, verifier: Verifier, share: Share, start: int, stop: int, check: Check) -> None:
        """Have a share's volume read bytes `start:stop` of the chunk, and keep its own."""
        piece = Piece(verifier.raw.offset + start, stop - start, check)
        first, last = max(start, share.start), min(stop, share.stop)
        if first < last:
            piece.skipped, piece.kept = first - start, last - first
            piece.target = share.target(first, last)
        self.reads.append(FileRead(share.rank, piece, verifier))


def _share(
    tensor: SavedTensor, chunk: Chunk, rank: int, rows: tuple[int, int], offset: int
) -> Share | None:
    """Return a volume's share of a chunk, or None if it has none.

    The volume holds `rows` of the tensor, starting at `offset` in its extent.
    """
    (top, bottom), *inner = [runs[0] for runs in chunk.region] or [(0, 1)]
    first, last = max(top, rows[0]), min(bottom, rows[1])
    if first >= last:
        return None
    shape = (last - first, *(stop - start for start, stop in inner))
    strides, itemsize = packed_strides(tensor.shape or (1,)), tensor.itemsize
    offset += itemsize * distance((first - rows[0], *(start for start, _ in inner)), strides)
    own, row_bytes = slice(first - top, last - top), prod(shape[1:]) * itemsize
    return Share(
        rank, own, own.start * row_bytes, own.stop * row_bytes, offset, shape, strides, itemsize
    )


def _in_blocks(start: int, stop: int) -> Iterator[tuple[int, int]]:
    return ((at, min(at + BLOCK, stop)) for at in range(start, stop, BLOCK))


def _place_in_files(tensor: SavedTensor) -> tuple[str, int]:
    chunks = tensor.chunks
    return (str(chunks[0].file), chunks[0].offset) if chunks else ("", 0)
