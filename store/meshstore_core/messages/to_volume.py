"""Requests to a volume, and their replies.

Bytes are read and written under a *lease*, whose id the client chooses. A put starts one with
`Allocate` and a get with `Hold`, and both end it with `Release`. In a request's `rows`, buffer n is
the n-th extent of the lease. A client on the volume's host sends no `ReadBytes` or `WriteBytes`,
because it copies through its own mapping of the arena.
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
    unclaimed: list[int]  # extents that their writers have released since the last `Ping`


# From clients


class Allocate(Request[Extents]):
    """Make extents, and lease them for writing."""

    lease: int
    sizes: list[int]
    bases: Sequence[int] = ()  # with `delta`: each extent's previous version, or 0


class Hold(Request[Extents]):
    """Lease extents for reading."""

    lease: int
    extents: list[int]


class Release(Request[None]):
    """End a lease."""

    lease: int
    discard: bool = False  # free the extents, as the writer never tried to commit them
    read_bytes: int = 0  # for the metrics: a volume cannot see reads of its memory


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
    nbytes: int = 0  # how many bytes will be read, for the metrics


class WriteBytes(Request[None]):
    """The request's payload is the selected bytes, end to end."""

    lease: int
    rows: Rows


class CopyExtents(Request[list[bool]]):
    """Fill a lease's new extents from another volume's. Returns whether each of those existed."""

    lease: int
    source: VolumeInfo
    extents: list[int]
    sizes: list[int]


class GetActor(Request[bytes]):
    """Fetch the volume's pickled Monarch actor, which only Monarch's transports need."""


# For the host cache


class Mirror(Request[Extents]):
    """Have this volume cache a batch of another volume's bytes, and lease the cached copy.

    Another host's cache sets `may_fetch` to False, to ask only for what this one already has.
    """

    lease: int
    origin: VolumeInfo
    extents: list[int]
    rows: Rows
    may_fetch: bool = True


class Located(Struct, array_like=True):
    bases: list[int] | None  # the extents that `Compare` compares with
    supplier: VolumeInfo | None  # a cache to take the bytes from


class Locate(Request[Located]):
    """Ask the origin where a cache should get a batch. `digest` identifies the batch's rows."""

    extents: list[int]
    digest: bytes
    nbytes: int
    asker: VolumeInfo


class Changes(Struct, array_like=True):
    """The 2-byte words in which a batch differs from its previous version."""

    positions: bytes
    values: bytes
    digest: bytes  # of the new bytes

    @property
    def nbytes(self) -> int:
        return len(self.positions) + len(self.values) + len(self.digest)


class Compare(Request[Changes | None]):
    """Return how the selected bytes changed since their bases, or None to have them read whole."""

    lease: int
    rows: Rows


class Alive(Request[list[int]]):
    """Return those of the extents that still exist. With none, it serves as a ping."""

    extents: list[int]


# From the controller and the supervisor


class Free(Request[None]):
    """Free extents. Each one's memory is reused once its last lease has ended."""

    extents: list[int]


class Ping(Request[Heartbeat]):
    audit: bool = False  # report every extent that no writer holds, as frees may have been missed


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
    | CopyExtents
    | ReturnMemory
)
