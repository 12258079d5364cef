"""Plans a load: where each tensor goes, which volume reads which bytes, and how they are checked.

Large tensors are cut by rows over all volumes. The others go whole, in the order of their files,
so that each volume reads long runs. What a volume takes of a chunk is always one range of a file,
as both are cut from the same row-major order. That range is read in *pieces*, each with a checksum.

A checksum may cover more than one volume's bytes. Say a tensor of 10 MiB, whose digest has blocks
of 4 MiB, is cut in two:

    blocks     0-4       4-8          8-10
    volume 0   0-4       4-5
    volume 1                 5-8      8-10

Each volume hashes the block that it has whole as it reads it. The middle block is *shared*: both
read their own bytes of it, and then one hashes what the two have stored. DCP's CRCs need no such
step, as those of the pieces can be joined. If only some rows are loaded, the rest of their blocks,
or of their record, is read for its checksum and not kept.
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

from .model import Checkpoint, Chunk, Raw, SavedTensor
from .plain_values import to_pickle

MIN_CUT_BYTES = 1 << 20


class Share(NamedTuple):
    """What one volume takes of a chunk: some of its rows."""

    rank: int
    rows: slice
    start: int  # and `stop`, among the chunk's bytes
    stop: int
    offset: int  # of the first element, in the extent
    shape: Shape
    strides: Shape  # in the extent, in elements
    itemsize: int

    def target(self, start: int, stop: int) -> list[tuple[int, ...]]:
        """The rows of a selection, for the places of some of the chunk's bytes."""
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
    """A chunk that the load needs, and the shares of it, in the order of its rows."""

    name: str
    tensor: SavedTensor  # whole, as the checkpoint has it
    chunk: Chunk
    shares: list[Share]

    @property
    def nbytes(self) -> int:
        return numel(self.chunk.region) * self.tensor.itemsize


@dataclass(eq=False)
class Proof:
    """The checksums that came back for one source, each after its start in the chunk and size."""

    source: NeededChunk
    raw: Raw
    found: list[tuple[int, int, bytes]] = field(default_factory=list)

    def check(self) -> None:
        """Raise unless they are those that were saved."""
        tensor, found = self.source.tensor, sorted(self.found)
        if tensor.digest is not None:
            known = tensor.block_hashes or list({at: each for at, _, each in found}.values())
            if not tensor.block_hashes:
                tensor.check_hashes(known, self.source.name)
            is_intact = all(known[start // BLOCK] == each for start, _, each in found)
            if is_intact:
                tensor.block_hashes = known  # a later load of other rows need not read all again
        else:
            is_intact = self.raw.crc in (None, joined_crc((crc, size) for _, size, crc in found))
        if not is_intact:
            raise tensor.changed(self.source.name, self.source.chunk)


class FileRead(NamedTuple):
    rank: int
    piece: Piece
    proof: Proof


class SharedBlock(NamedTuple):
    """A digest block that lies in several volumes."""

    proof: Proof
    start: int
    parts: list[tuple[int, int, int]]  # each a rank, an offset in its extent, and a size


class LoadLayout:
    """The checkpoint as the parts of a put. Mesh `n` is volume `n` alone, and the last is all."""

    def __init__(self, checkpoint: Checkpoint, volumes: int, allow_pickle: bool) -> None:
        self.volumes = volumes
        self.meshes = (*(MeshRanks((), n) for n in range(volumes)), MeshRanks((volumes,), 0, (1,)))
        self._groups: dict[tuple[str, Layout, int], list[SavedTensor]] = {}
        self.schema, self.objects = self._describe(checkpoint, allow_pickle)
        tensors = (item for item in reversed(checkpoint.items) if item.kind is None)
        self.sources = list(self._sources({item.value: entry_name(item.path) for item in tensors}))

    def coordinates(self, rank: int) -> Coordinates:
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
        """Each tensor's group and slot."""
        count = self.volumes
        large = max(sum(each.nbytes for each in tensors) // (4 * count), MIN_CUT_BYTES)
        cut = {t for t in tensors if count > 1 and t.nbytes > large and t.shape[0] >= count}
        total, before = sum(each.nbytes for each in tensors if each not in cut), 0
        for tensor in sorted(tensors, key=_place_in_files):
            if tensor in cut:
                layout, mesh = Layout(tensor.shape, (count,), (Step(0, 0),)), count
            else:  # the volume in whose even share its middle lies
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
                whole, first = tensor.part_of or (tensor, 0)
                for chunk in whole.distinct_chunks:
                    shares = []
                    for rank, tile in tiles:
                        start, stop = tile.region[0][0] if tile.region else (0, 1)
                        rows, offset = (
                            (first + start, first + stop),
                            tile.offset + slot * tile.pitch,
                        )
                        if share := _share(whole, chunk, rank, rows, offset):
                            shares.append(share)
                    if shares:
                        yield NeededChunk(names[tensor], whole, chunk, shares)


class FileReads:
    """What fills some volumes' extents, given where each source lies raw, if it does."""

    def __init__(self, sources: Mapping[NeededChunk, Raw | None], ranks: Collection[int]) -> None:
        self.reads: list[FileRead] = []
        self.shared: list[SharedBlock] = []
        self.proofs: list[Proof] = []
        self.decoded: list[tuple[NeededChunk, list[Share]]] = []  # by the caller, which has torch
        for source, raw in sources.items():
            if not (shares := [share for share in source.shares if share.rank in ranks]):
                continue
            if raw is None:
                self.decoded.append((source, shares))
                continue
            self.proofs.append(proof := Proof(source, raw))
            (self._by_range if source.tensor.digest is None else self._by_block)(proof, shares)

    def check(self) -> None:
        """Once every read and shared block has added its checksum to its proof."""
        for proof in self.proofs:
            proof.check()

    def _by_range(self, proof: Proof, shares: list[Share]) -> None:
        check, end = Check.NONE if proof.raw.crc is None else Check.CRC, 0
        for share in shares:
            if check:
                for start, stop in _in_blocks(end, share.start):
                    self._add(proof, share, start, stop, check)
            for start, stop in _in_blocks(share.start, share.stop):
                self._add(proof, share, start, stop, check)
            end = share.stop
        if check:
            for start, stop in _in_blocks(end, proof.source.nbytes):
                self._add(proof, shares[-1], start, stop, check)

    def _by_block(self, proof: Proof, shares: list[Share]) -> None:
        nbytes, readers = proof.source.nbytes, dict[int, list[Share]]()
        for share in shares:
            for start in range(share.start - share.start % BLOCK, share.stop, BLOCK):
                readers.setdefault(start, []).append(share)
        if proof.source.tensor.block_hashes is None:  # so only the whole tensor can be checked
            for start in range(0, nbytes, BLOCK):
                readers.setdefault(start, [shares[start * len(shares) // nbytes]])
        for start, among in readers.items():
            stop = min(start + BLOCK, nbytes)
            ranges = [(max(start, each.start), min(stop, each.stop)) for each in among]
            if len(among) == 1 or sum(last - first for first, last in ranges) < stop - start:
                for share in among:
                    self._add(proof, share, start, stop, Check.BLOCK_HASH)
                continue
            self.shared.append(shared := SharedBlock(proof, start, []))
            for share, (first, last) in zip(among, ranges, strict=True):
                self._add(proof, share, first, last, Check.NONE)
                shared.parts.append((share.rank, share.offset + first - share.start, last - first))

    def _add(self, proof: Proof, share: Share, start: int, stop: int, check: Check) -> None:
        """Have the share's volume read these bytes of the chunk, and keep its own of them."""
        piece = Piece(proof.raw.offset + start, stop - start, check)
        first, last = max(start, share.start), min(stop, share.stop)
        if first < last:
            piece.skipped, piece.kept = first - start, last - first
            piece.target = share.target(first, last)
        self.reads.append(FileRead(share.rank, piece, proof))


def _share(
    tensor: SavedTensor, chunk: Chunk, rank: int, rows: tuple[int, int], offset: int
) -> Share | None:
    """Of a volume that holds these rows of the tensor, at this offset in its extent."""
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
    chunks = (tensor.part_of[0] if tensor.part_of else tensor).chunks
    return (str(chunks[0].file), chunks[0].offset) if chunks else ("", 0)
