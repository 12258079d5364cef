"""Requests to a volume, and their replies.

Bytes are read and written under a lease, whose extents are the buffers of the request's rows.
"""

from collections.abc import Sequence

from msgspec import Struct

from ..copying.plan import Rows
from .files import FileRequest
from .records import VolumeInfo, VolumeUsage
from .requests import Request


class Extents(Struct, array_like=True):
    """Leased extents, and where each lies in the arena."""

    ids: list[int]
    offsets: list[int]
    sizes: list[int]


class Heartbeat(Struct):
    usage: VolumeUsage
    unclaimed: list[int]  # extents whose writers have left since the last pulse


# From clients


class Allocate(Request[Extents]):
    """Make extents, and lease them for writing."""

    lease: int
    sizes: list[int]
    bases: Sequence[int] = ()  # with `delta`: the extent that each one follows, or 0


class Hold(Request[Extents]):
    """Lease extents for reading."""

    lease: int
    extents: list[int]


class Release(Request[None]):
    lease: int
    discard: bool = False  # the writer never tried to commit
    read_bytes: int = 0  # a volume cannot see what is read from its memory


class ReadBytes(Request[None]):
    """The reply's payload is the selected bytes, end to end."""

    lease: int
    rows: list[Rows]


class Exposed(Struct, array_like=True):
    description: bytes  # NIXL's, of the volume's agent and of these registrations
    addresses: list[int]  # of each extent, in that agent's process
    numbers: list[int]  # of each extent's registration


class Expose(Request[Exposed]):
    """Let NIXL read a lease's extents."""

    lease: int
    nbytes: int = 0  # how many it will read, which the volume cannot see


class WriteBytes(Request[None]):
    """The request's payload is the selected bytes, end to end."""

    lease: int
    rows: Rows


class GetActor(Request[bytes]):
    """The volume's pickled Monarch actor. It is large, and only Monarch's transports need it."""


# For the host cache


class Mirror(Request[Extents]):
    """Have bytes of another volume's extents in this one's cache, end to end, and lease them."""

    lease: int
    origin: VolumeInfo
    extents: list[int]
    rows: Rows
    may_fetch: bool = True


class Located(Struct, array_like=True):
    bases: list[int] | None  # the extents that `Compare` compares with
    supplier: VolumeInfo | None  # a cache to take the bytes from


class Locate(Request[Located]):
    """From a cache to the origin, before it fetches the rows with this digest."""

    extents: list[int]
    digest: bytes
    nbytes: int
    asker: VolumeInfo


class Changes(Struct, array_like=True):
    positions: bytes
    values: bytes
    digest: bytes  # of the new bytes

    @property
    def nbytes(self) -> int:
        return len(self.positions) + len(self.values) + len(self.digest)


class Compare(Request[Changes | None]):
    lease: int
    rows: Rows


class Alive(Request[list[int]]):
    """Those of the extents that are still there."""

    extents: list[int]


# From the controller and the supervisor


class Free(Request[None]):
    extents: list[int]


class Ping(Request[Heartbeat]):
    audit: bool = False  # report every extent that no writer holds, as frees may have been missed


class Replicate(Request[list[int]]):
    """Copy another volume's extents. Returns the copies, which are leased; 0 for one gone."""

    lease: int
    source: VolumeInfo
    extents: list[int]
    sizes: list[int]


class ReturnMemory(Request[None]):
    """The store is stopping: return all memory that no view holds."""


VolumeRequest = (
    Allocate
    | Hold
    | Release
    | ReadBytes
    | Expose
    | WriteBytes
    | GetActor
    | FileRequest
    | Mirror
    | Locate
    | Compare
    | Alive
    | Free
    | Ping
    | Replicate
    | ReturnMemory
)
