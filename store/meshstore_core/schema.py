"""The description of a value: its entries' names, dtypes and layouts.

A schema does not depend on the rank, so all ranks of a job name the same one by its digest. A
rank's bytes follow from the schema and its mesh coordinates: tensors of one dtype and layout
form a group and lie side by side, group after group, and the pickled objects come last. So
whatever is worked out per rank costs O(groups), however many tensors there are.
"""

import re
from enum import IntEnum
from functools import cached_property
from typing import NamedTuple

import xxhash
from msgspec import Struct, msgpack

from .regions import Coordinate, Layout, Region, numel

ALIGNMENT = 64
METADATA = "\0metadata"  # names the entry for a module state dict's `_metadata` attribute
CODES = "\0codes"  # names the hidden entries, at a value's top, that hold its wrappers' codes

# What `torch.compile`, activation checkpointing and FSDP add to the names inside a module.
_WRAPPER_NAMES = re.compile(
    r"(?<![^.])(_orig_mod|_checkpoint_wrapped_module|_fsdp_wrapped_module)\."
)

Path = tuple[str | int, ...]
Coordinates = tuple[Coordinate | None, ...]  # one per mesh; None outside it


class Kind(IntEnum):
    """What an entry is where it is no tensor. A tensor's kind is its group's index."""

    OBJECT = -1
    DICT = -2
    ORDERED_DICT = -3
    LIST = -4
    TUPLE = -5


class Entry(NamedTuple):
    path: Path
    kind: int
    slot: int  # its place in its group, or among the objects; tied tensors share one


class Group(Struct, frozen=True, array_like=True):
    dtype: str
    itemsize: int
    layout: Layout
    mesh: int | None  # an index into a part's coordinates; None for a tensor on no mesh
    count: int

    def coordinate(self, coordinates: Coordinates) -> Coordinate | None:
        return () if self.mesh is None else coordinates[self.mesh]


class Tile(NamedTuple):
    """What one rank holds of each tensor in a group, and where."""

    region: Region
    term: int
    numel: int
    offset: int
    pitch: int  # bytes from one slot to the next
    mark: bytes  # equal for equal regions and terms, and quick to hash


class Packing(NamedTuple):
    tiles: tuple[Tile | None, ...]  # by group; None where the rank holds nothing
    tensor_bytes: int


_encode = msgpack.Encoder().encode
_decode = msgpack.Decoder(tuple[list[Entry], list[Group]]).decode


def aligned(size: int, alignment: int = ALIGNMENT) -> int:
    return -(-size // alignment) * alignment


class Schema:
    """Entries in depth-first order; the first is the value itself, with the empty path."""

    def __init__(self, entries: list[Entry], groups: list[Group], encoded: bytes = b"") -> None:
        self.entries = entries
        self.groups = groups
        self.encoded = encoded or _encode((entries, groups))
        self.digest = self.digest_of(self.encoded)
        self._packings: dict[Coordinates, Packing] = {}

    @staticmethod
    def digest_of(encoded: bytes) -> bytes:
        return xxhash.xxh3_128_digest(encoded)

    @classmethod
    def decode(cls, encoded: bytes) -> "Schema":
        return cls(*_decode(encoded), encoded)

    def __reduce__(self) -> tuple[object, tuple[bytes]]:
        return Schema.decode, (self.encoded,)

    @property
    def footprint(self) -> int:
        """Roughly the bytes that it takes in a reader, with the tables made from it."""
        return 4 * len(self.encoded) + 400 * len(self.entries) + 1000 * len(self.groups)

    @cached_property
    def kinds(self) -> dict[Path, int]:
        return {path: kind for path, kind, _ in self.entries}

    def packing(self, coordinates: Coordinates) -> Packing:
        packing = self._packings.get(coordinates)
        if packing is None:
            packing = self._packings[coordinates] = self._pack(coordinates)
        return packing

    def _pack(self, coordinates: Coordinates) -> Packing:
        tiles: list[Tile | None] = []
        offset = 0
        for group in self.groups:
            coordinate = group.coordinate(coordinates)
            tile = None
            if coordinate is not None:
                region = group.layout.region(coordinate)
                if size := numel(region):
                    pitch = aligned(size * group.itemsize)
                    term = group.layout.term(coordinate)
                    tile = Tile(region, term, size, offset, pitch, _encode((region, term)))
                    offset += pitch * group.count
            tiles.append(tile)
        return Packing(tuple(tiles), offset)

    def signature(self, kind: int) -> object:
        """What two parts must agree on about an entry that both bring."""
        if kind < 0:
            return Kind.DICT if kind == Kind.ORDERED_DICT else kind
        group = self.groups[kind]
        return group.dtype, group.layout.shape, group.layout.reduction

    def describe(self, kind: int) -> str:
        if kind < 0:
            return "an object" if kind == Kind.OBJECT else f"a {Kind(kind).name.lower()}"
        group = self.groups[kind]
        partial = "".join(f", Partial({op}) over {size}" for size, op in group.layout.reduction)
        return f"{group.dtype} of shape {group.layout.shape}{partial}"


def entry_name(path: Path) -> str:
    return ".".join(map(str, path))


def unwrapped_name(name: str) -> str:
    return _WRAPPER_NAMES.sub("", name)


def label(key: str, path: Path = ()) -> str:
    """How an error names a key, or an entry in it."""
    return f"key {key!r}, entry {entry_name(path)!r}" if path else f"key {key!r}"
