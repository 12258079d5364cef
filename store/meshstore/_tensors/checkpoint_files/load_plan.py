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

from collections import defaultdict
from collections.abc import Collection, Iterator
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
from meshstore_core.schema import Coordinates, Kind, Tile
from meshstore_core.storage import Location

from .model import Checkpoint, Chunk, RawRange, SavedTensor, TensorGroups, schema_of
from .plain_values import stored_object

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
        start -= self.start
        stop -= self.start
        itemsize = self.itemsize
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

    tensor: SavedTensor
    chunk: Chunk
    shares: list[Share]
    raw: RawRange | None = None  # where its bytes lie in its file, unless torch must decode it

    @property
    def nbytes(self) -> int:
        return numel(self.chunk.region) * self.tensor.itemsize


@dataclass(eq=False)
class Verifier:
    """Collects the checksums that were computed for one chunk, and compares them.

    Attributes:
        needed: The chunk.
        raw: Where its bytes lie in the file.
        checksums: For each, its start in the chunk, the size that it covers, and its value.
    """

    needed: NeededChunk
    raw: RawRange
    checksums: list[tuple[int, int, bytes]] = field(default_factory=list)

    def check(self) -> None:
        """Raise `DamagedError` unless the checksums match those that were saved."""
        tensor = self.needed.tensor
        checksums = sorted(self.checksums)
        if tensor.digest is None:
            crc = joined_crc((value, size) for _, size, value in checksums)
            is_intact = self.raw.crc in (None, crc)
        else:
            if tensor.block_hashes is None:  # then every block was read, some perhaps twice
                by_start = {start: value for start, _, value in checksums}
                tensor.check_hashes(list(by_start.values()))
            saved = tensor.block_hashes
            assert saved is not None
            is_intact = all(value == saved[start // BLOCK] for start, _, value in checksums)
        if not is_intact:
            raise tensor.changed(self.needed.chunk)


class FileRead(NamedTuple):
    """One piece of a file, and what collects its checksum."""

    piece: Piece
    verifier: Verifier

    @property
    def file(self) -> Location:
        return self.verifier.needed.chunk.file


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
        chunks: The chunks to read.
    """

    def __init__(self, checkpoint: Checkpoint, volumes: int, allow_pickle: bool) -> None:
        self.volumes = volumes
        self.meshes = (*(MeshRanks((), n) for n in range(volumes)), MeshRanks((volumes,), 0, (1,)))
        groups = _place(checkpoint.tensors, volumes)
        self.schema = schema_of(checkpoint.items, groups)
        pickles = []
        for item in checkpoint.items:
            if item.kind is Kind.OBJECT:
                pickles.append(stored_object(item, checkpoint.files[0], allow_pickle))
        self.objects = bytearray(msgpack.encode(pickles) if pickles else b"")
        self.chunks = list(self._needed_chunks(groups))

    def coordinates(self, rank: int) -> Coordinates:
        """Return a rank's coordinate in each mesh, or None where it is not a member."""
        coordinates: list[tuple[int, ...] | None] = [None] * self.volumes
        coordinates[rank] = ()
        return (*coordinates, (rank,))

    def _needed_chunks(self, groups: TensorGroups) -> Iterator[NeededChunk]:
        tiles: list[dict[int, Tile]] = [{} for _ in groups]  # of each group, by rank
        for rank in range(self.volumes):
            for group, tile in enumerate(self.schema.packing(self.coordinates(rank)).tiles):
                if tile:
                    tiles[group][rank] = tile
        for tensors, by_rank in zip(groups.values(), tiles, strict=True):
            for slot, tensor in enumerate(tensors):
                for chunk in tensor.distinct_chunks:
                    shares = list(_shares(tensor, chunk, by_rank, slot))
                    if shares:
                        raw = None if chunk.load else RawRange(chunk.offset)
                        yield NeededChunk(tensor, chunk, shares, raw)


def _place(tensors: list[SavedTensor], volumes: int) -> TensorGroups:
    """Give each tensor a layout and a mesh."""
    # Split a tensor that is over a quarter of a volume's even share, to keep them balanced.
    large = max(sum(tensor.nbytes for tensor in tensors) // (4 * volumes), MIN_CUT_BYTES)

    def is_split(tensor: SavedTensor) -> bool:
        return volumes > 1 and tensor.nbytes > large and tensor.shape[0] >= volumes

    whole_bytes = sum(tensor.nbytes for tensor in tensors if not is_split(tensor))
    dealt_bytes = 0
    groups: TensorGroups = defaultdict(list)
    for tensor in sorted(tensors, key=_place_in_files):
        if is_split(tensor):
            layout = Layout(tensor.shape, (volumes,), (Step(0, 0),))
            mesh = volumes
        else:  # divide the bytes evenly, and choose the volume that gets this tensor's middle
            layout = Layout(tensor.shape)
            mesh = (dealt_bytes + tensor.nbytes // 2) * volumes // (whole_bytes + 1)
            dealt_bytes += tensor.nbytes
        groups[tensor.dtype, layout, mesh].append(tensor)
    return groups


def _place_in_files(tensor: SavedTensor) -> tuple[str, int]:
    if not tensor.chunks:
        return "", 0
    return str(tensor.chunks[0].file), tensor.chunks[0].offset


def _shares(
    tensor: SavedTensor, chunk: Chunk, tiles: dict[int, Tile], slot: int
) -> Iterator[Share]:
    """Yield the volumes' shares of a chunk, given what each holds of the tensor's group."""
    if not tensor.nbytes:
        return
    one_row = (((0, 1),),)  # which stands for a scalar
    (top, bottom), *inner = [runs[0] for runs in chunk.region or one_row]
    row_corner = [start for start, _ in inner]
    row_shape = [stop - start for start, stop in inner]
    row_bytes = prod(row_shape) * tensor.itemsize
    strides = packed_strides(tensor.shape or (1,))
    for rank, tile in tiles.items():
        tile_top, tile_bottom = (tile.region or one_row)[0][0]
        first = max(top, tile_top)
        last = min(bottom, tile_bottom)
        if first < last:
            in_tile = tensor.itemsize * distance((first - tile_top, *row_corner), strides)
            yield Share(
                rank,
                rows=slice(first - top, last - top),
                start=(first - top) * row_bytes,
                stop=(last - top) * row_bytes,
                offset=tile.offset + slot * tile.pitch + in_tile,
                shape=(last - first, *row_shape),
                strides=strides,
                itemsize=tensor.itemsize,
            )


class FileReads:
    """The reads that fill the extents of some ranks."""

    def __init__(self, chunks: list[NeededChunk], ranks: Collection[int]) -> None:
        self.reads: dict[int, list[FileRead]] = defaultdict(list)  # by rank
        self.shared: list[SharedBlock] = []
        self.verifiers: list[Verifier] = []
        self.decoded: list[tuple[NeededChunk, list[Share]]] = []  # the caller decodes these
        for needed in chunks:
            shares = [share for share in needed.shares if share.rank in ranks]
            if not shares:
                continue
            if needed.raw is None:
                self.decoded.append((needed, shares))
                continue
            verifier = Verifier(needed, needed.raw)
            self.verifiers.append(verifier)
            if needed.tensor.digest is not None:
                self._with_digest(verifier, shares)
            elif needed.raw.crc is not None:
                self._with_crc(verifier, shares)
            else:
                for share in shares:
                    self._add(verifier, share, share.start, share.stop, Check.NONE)

    def check(self) -> None:
        """Verify every chunk. Call it once all reads and shared blocks have been hashed."""
        for verifier in self.verifiers:
            verifier.check()

    def _with_crc(self, verifier: Verifier, shares: list[Share]) -> None:
        """Plan a chunk that has a CRC, for which the bytes between the shares must be read too."""
        start = 0
        for share in shares:
            stop = verifier.needed.nbytes if share is shares[-1] else share.stop
            self._add(verifier, share, start, stop, Check.CRC)
            start = stop

    def _with_digest(self, verifier: Verifier, shares: list[Share]) -> None:
        """Plan a chunk of our own format, which is verified one digest block at a time."""
        nbytes = verifier.needed.nbytes
        by_block: dict[int, list[Share]] = defaultdict(list)
        for share in shares:
            for start in range(share.start - share.start % BLOCK, share.stop, BLOCK):
                by_block[start].append(share)
        if verifier.needed.tensor.block_hashes is None:  # the digest can only be checked as a whole
            for start in range(0, nbytes, BLOCK):
                by_block.setdefault(start, [shares[start * len(shares) // nbytes]])
        for start, readers in by_block.items():
            stop = min(start + BLOCK, nbytes)
            ranges = [(max(start, share.start), min(stop, share.stop)) for share in readers]
            # If the volumes will not store all of a block between them, each reads it whole.
            if len(readers) == 1 or sum(last - first for first, last in ranges) < stop - start:
                for share in readers:
                    self._add(verifier, share, start, stop, Check.BLOCK_HASH)
                continue
            parts = []
            for share, (first, last) in zip(readers, ranges, strict=True):
                self._add(verifier, share, first, last, Check.NONE)
                parts.append((share.rank, share.offset + first - share.start, last - first))
            self.shared.append(SharedBlock(verifier, start, parts))

    def _add(self, verifier: Verifier, share: Share, begin: int, end: int, check: Check) -> None:
        """Have a share's volume read bytes `begin:end` of the chunk, and keep its own."""
        for start in range(begin, end, BLOCK):
            stop = min(start + BLOCK, end)
            piece = Piece(verifier.raw.offset + start, stop - start, check)
            first = max(start, share.start)
            last = min(stop, share.stop)
            if first < last:
                piece.skipped = first - start
                piece.kept = last - first
                piece.target = share.target(first, last)
            self.reads[share.rank].append(FileRead(piece, verifier))
