"""The description of a stored value: its entries' names, dtypes and layouts.

A schema does not depend on the rank or on the tensors' contents. So all ranks of a job have the
same one at every step, and name it by its digest.

Where each tensor lies in a rank's extent follows from the schema and the rank's mesh coordinates.
Tensors of one dtype and layout form a *group*, in which each has a *slot*. The slots of a group lie
side by side, aligned to 64 bytes. The groups follow each other, and the pickled objects come last.
So whatever is worked out for each rank costs O(groups), however many tensors there are.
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
# Names the hidden top-level entry that holds the codes of wrapper tensors, such as quantized ones.
CODES = "\0codes"

# What `torch.compile`, activation checkpointing and FSDP add to the names inside a module.
_WRAPPER_NAMES = re.compile(
    r"(?<![^.])(_orig_mod|_checkpoint_wrapped_module|_fsdp_wrapped_module)\."
)

Path = tuple[str | int, ...]
Coordinates = tuple[Coordinate | None, ...]  # one per mesh; None outside it


class Kind(IntEnum):
    """The kind of an entry that is not a tensor. A tensor's kind is its group's index, from 0."""

    OBJECT = -1
    DICT = -2
    ORDERED_DICT = -3
    LIST = -4
    TUPLE = -5


class Entry(NamedTuple):
    """One node of a nested value: a tensor, an object or a container."""

    path: Path
    kind: int
    slot: int  # its place in its group, or among the objects; tied tensors share one


class Group(Struct, frozen=True, array_like=True):
    """The `count` tensors of a value that have the same dtype, layout and mesh."""

    dtype: str
    itemsize: int
    layout: Layout
    mesh: int | None  # an index into a part's coordinates; None for a tensor on no mesh
    count: int

    def coordinate(self, coordinates: Coordinates) -> Coordinate | None:
        return () if self.mesh is None else coordinates[self.mesh]


class Tile(NamedTuple):
    """What one rank holds of each tensor in a group, and where that is in the rank's extent."""

    region: Region
    term: int
    numel: int
    offset: int
    pitch: int  # bytes from one slot to the next
    mark: bytes  # equal for equal regions and terms, and quick to hash


class Packing(NamedTuple):
    """The arrangement of one rank's extent. Pickled objects start at `tensor_bytes`."""

    tiles: tuple[Tile | None, ...]  # by group; None where the rank holds nothing
    tensor_bytes: int


_encode = msgpack.Encoder().encode
_decode = msgpack.Decoder(tuple[list[Entry], list[Group]]).decode


def aligned(size: int, alignment: int = ALIGNMENT) -> int:
    return -(-size // alignment) * alignment


class Schema:
    """A value's entries in depth-first order. The first is the value itself, with an empty path."""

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
        """A rough size in bytes, with the tables that a reader makes from it, for caches."""
        return 4 * len(self.encoded) + 400 * len(self.entries) + 1000 * len(self.groups)

    @cached_property
    def kinds(self) -> dict[Path, int]:
        return {path: kind for path, kind, _ in self.entries}

    def packing(self, coordinates: Coordinates) -> Packing:
        """Return where the rank at these mesh coordinates keeps each group."""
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
        """Return what two parts must agree on about an entry that both have."""
        if kind < 0:
            return Kind.DICT if kind == Kind.ORDERED_DICT else kind
        group = self.groups[kind]
        return group.dtype, group.layout.shape, group.layout.reduction

    def describe(self, kind: int) -> str:
        """Describe an entry's kind for an error message."""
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
    """Name a key, or an entry in it, for an error message."""
    return f"key {key!r}, entry {entry_name(path)!r}" if path else f"key {key!r}"
