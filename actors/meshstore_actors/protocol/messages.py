"""The verbs of the protocol. Each request names the type of its reply.

A ticket numbers one operation of one client. The controller answers a repeated ticket as it did
the first time, so a client may send a request again after its connection broke.
"""

from functools import cache
from typing import Any, Generic, NamedTuple, TypeVar, get_args

from msgspec import Raw, Struct, msgpack

from .records import (
    Block,
    KeyRow,
    Manifest,
    MeshRanks,
    PendingStat,
    Settings,
    Span,
    Stored,
    Stretch,
    VolumeInfo,
    VolumeUsage,
    Writer,
)
from .regions import Shape
from .schema import Coordinates

Reply = TypeVar("Reply")


class Request(Struct, Generic[Reply], tag=True, array_like=True):
    pass


@cache
def reply_decoder(request: type[Request[Any]]) -> msgpack.Decoder[Any]:
    return msgpack.Decoder(get_args(request.__dict__["__orig_bases__"][0])[0])


# To the controller


class Item(Struct, array_like=True, gc=False):
    key: str
    schema: bytes
    coordinates: Coordinates = ()
    meshes: tuple[MeshRanks, ...] = ()


class Put(Struct, array_like=True):
    """One call's values. `lane` says what its number is counted by; a whole value has none."""

    writer: Writer
    items: list[Item]
    lane: tuple[Shape, ...] | None = None
    version: int | None = None
    keep: int = 1
    writers: int | None = None
    definitions: list[bytes] = []  # schemas that the controller may not know yet


class Numbered(Struct, array_like=True):
    versions: list[int]
    wanted: list[bool]  # False for a late replica, whose bytes need not be written


class Welcome(Struct):
    resumed: bool  # whether the controller still knows the session's tickets
    settings: Settings
    volumes: list[VolumeInfo]


class Status(Struct):
    """All about one key. `newest` is an encoded `Manifest`, or None."""

    versions: list[int]
    pending: list[PendingStat]
    newest: Raw


class Hello(Request[Welcome]):
    session: str


class Begin(Request[Numbered]):
    """Number and check a part before its first byte is written."""

    ticket: int
    put: Put


class Commit(Request[list[int]]):
    """Add written bytes to their versions. A whole value with no `version=` needs no `Begin`."""

    ticket: int
    stored: list[Stored | None]
    put: Put | None = None
    answered: list[int] = []  # earlier tickets, whose replies may be forgotten
    seconds: float = 0.0  # since the put began, for the metrics


class Abort(Request[None]):
    """The caller saw this put fail, whether or not the controller did."""

    ticket: int
    writer: Writer
    keys: list[str]
    is_part: bool


class Delete(Request[None]):
    ticket: int
    keys: list[str]
    missing_ok: bool
    answered: list[int] = []


class Lookup(Request[list[list[Manifest]]]):
    """Hold versions for reading until `Done`; the reply has `Manifest`s for each key.

    A key gets its own, or else that of each key which it could name an entry of.
    """

    ticket: int
    keys: list[str]
    version: int | None


class Done(Request[None]):
    ticket: int
    seconds: float | None = None  # that a get took, for the metrics


class Pin(Request[tuple[int, int]]):
    """Keep a version until `Unpin`. Returns the key's life and the version."""

    ticket: int
    key: str
    version: int | None


class Unpin(Request[None]):
    ticket: int


class Wait(Request[tuple[int | None, int | None]]):
    """Returns the key's life and newest version; the version is None if `seconds` pass first."""

    key: str
    after: int | None
    life: int | None
    seconds: float


class Schemas(Request[list[bytes]]):
    digests: list[bytes]


class Exists(Request[bool]):
    key: str


class Keys(Request[list[str]]):
    prefix: str | None
    pattern: str | None


class Listing(Request[list[KeyRow]]):
    prefix: str | None
    pattern: str | None


class Stat(Request[Status]):
    ticket: int
    key: str


class Usage(Request[list[VolumeUsage]]):
    pass


class Volumes(Request[list[VolumeInfo] | None]):
    """The volumes in use, or None if their ids add up to `known`."""

    known: int


class Enlist(Request[tuple[Settings, int]]):
    """Ranks for further volumes. Returns the store's settings and the first of them."""

    count: int
    first_rank: int | None


class Join(Request[None]):
    volume: VolumeInfo
    replaces: int | None = None


ControllerRequest = (
    Hello
    | Begin
    | Commit
    | Abort
    | Delete
    | Lookup
    | Done
    | Pin
    | Unpin
    | Wait
    | Schemas
    | Exists
    | Keys
    | Listing
    | Stat
    | Usage
    | Volumes
    | Enlist
    | Join
)


# To a volume


class Held(Struct, array_like=True):
    extents: list[int]
    offsets: list[int]
    epoch: int  # rises whenever the volume gives pages back, which makes a GPU's pins stale

    def by_extent(self) -> dict[int, int]:
        return dict(zip(self.extents, self.offsets, strict=True))


class Pulse(Struct):
    usage: VolumeUsage
    unclaimed: list[int]  # extents whose writers have left since the last pulse


class Allocate(Request[Held]):
    """Make extents, held for their writer until `Release`."""

    ticket: int
    sizes: list[int]
    bases: list[int] = []  # with `delta`: the extent that each one follows, or 0


class Hold(Request[Held]):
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
