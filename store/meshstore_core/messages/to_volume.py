"""Requests to a volume, and their replies."""

from collections.abc import Sequence
from typing import NamedTuple

from msgspec import Struct

from ..regions import Shape
from .records import VolumeInfo, VolumeUsage
from .requests import Request
from .spans import Block, Span, Stretch


class Extents(Struct, array_like=True):
    """Held extents, and where each lies in the arena."""

    ids: list[int]
    offsets: list[int]
    epoch: int  # rises whenever the volume gives pages back, which makes a GPU's pins stale

    def by_extent(self) -> dict[int, int]:
        return dict(zip(self.ids, self.offsets, strict=True))


class Pulse(Struct):
    usage: VolumeUsage
    unclaimed: list[int]  # extents whose writers have left since the last pulse


class Allocate(Request[Extents]):
    """Make extents, held for their writer until `Release`."""

    ticket: int
    sizes: list[int]
    bases: Sequence[int] = ()  # with `delta`: the extent that each one follows, or 0


class Hold(Request[Extents]):
    """Keep extents from being reused until `Release`, or until the connection closes."""

    ticket: int
    extents: list[int]


class Release(Request[None]):
    ticket: int
    discard: bool = False  # the writer never tried to commit
    read_bytes: int = 0  # a volume cannot see what is read from its memory


class Read(Request[None]):
    """The reply's payload is the spans' bytes, end to end."""

    spans: list[Span]


class Write(Request[None]):
    """The request's payload is the spans' bytes, end to end."""

    spans: list[Span]


class Export(Request[list[list[bytes]]]):
    """Write stretches of a file that the caller has made. Returns each one's block hashes."""

    path: str
    header: bytes
    stretches: list[Stretch]
    peers: list[VolumeInfo]
    sync: bool = False


class Fragment(NamedTuple):
    """Part of a block, in a host cache's `extent`, which lies at `base` in its arena."""

    extent: int
    base: int
    offset: int
    strides: Shape
    start: Shape
    shape: Shape


class Located(NamedTuple):
    base: int | None  # the extent that `Compare` compares with
    suppliers: list[VolumeInfo | None]  # for each block, a cache to take it from


class Changes(Struct, array_like=True):
    positions: bytes
    values: bytes
    digest: bytes  # of the new bytes

    @property
    def nbytes(self) -> int:
        return len(self.positions) + len(self.values) + len(self.digest)


class Mirror(Request[list[list[Fragment]]]):
    """Have another volume's blocks in this one's cache, and hold them until `Release`."""

    ticket: int
    origin: VolumeInfo
    blocks: list[Block]
    may_fetch: bool = True


class Locate(Request[Located]):
    """From a cache to the origin, before it fetches."""

    extent: int
    blocks: list[Block]
    asker: VolumeInfo


class Compare(Request[Changes | None]):
    spans: list[Span]


class Alive(Request[list[int]]):
    """Those of the extents that are still there."""

    extents: list[int]


class Free(Request[None]):
    extents: list[int]


class Ping(Request[Pulse]):
    audit: bool = False  # report every extent that no writer holds, as frees may have been missed


class Replicate(Request[list[int]]):
    """Copy another volume's extents. Returns the copies, held until `Release`; 0 for one gone."""

    ticket: int
    source: VolumeInfo
    extents: list[int]
    sizes: list[int]


class Vacate(Request[None]):
    """The store is stopping: return all memory that no view holds."""


VolumeRequest = (
    Allocate
    | Hold
    | Release
    | Read
    | Write
    | Export
    | Mirror
    | Locate
    | Compare
    | Alive
    | Free
    | Ping
    | Replicate
    | Vacate
)
