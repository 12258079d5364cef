"""Requests to the controller, and their replies.

A *ticket* is a client's own number for one operation. The controller answers a repeated ticket as
it did the first time, so a client may send a request again after its connection broke.

A put is `Begin` and then `Commit` or `Abort`. A get is `Lookup` and then `Done`. A small value
travels inline, so its put is a `Commit` alone, and its get a `Lookup` or a `Peek` alone.
"""

from collections.abc import Sequence

from msgspec import Raw, Struct

from ..regions import Shape
from ..schema import Coordinates
from .records import (
    HolderStat,
    KeyRow,
    MeshRanks,
    PendingStat,
    Settings,
    StoredBytes,
    VersionInfo,
    VolumeInfo,
    VolumeUsage,
    Writer,
)
from .requests import Request


class PutItem(Struct, array_like=True, gc=False):
    """One value of a put: its key, its schema's digest, and the writer's place on each mesh."""

    key: str
    schema: bytes
    coordinates: Coordinates = ()
    meshes: tuple[MeshRanks, ...] = ()


AFTER_FAILURE = -1  # the origin of a rank whose last part of the key failed
UNSHARDED = ((0,),)  # as `Put.meshes`: the sequence of the state dicts that have no sharded entry

# For each kind of entry that a part has compared (see `Entry.kind`), 8 bytes for each slot. Zeros
# stand for an entry that may differ between ranks.
Digests = dict[int, bytes]


class Put(Struct, array_like=True):
    """The values of one put call.

    `meshes` has the shapes of their meshes, which select the sequence that the put is counted in
    (see `catalog/numbering.py`). It is None for values that are complete by themselves.

    `origins` say where the rank stood in an earlier store of the same name. A new store counts
    every rank's puts from one, so only ranks that stood at the same step may be matched by count.
    Each item has a number that is equal for such ranks, or 0 for no past.

    `peers` is None, except for a state dict whose writers the store must work out (see
    `catalog/teams.py`). It then has the meshes whose ranks are all expected to put.
    """

    writer: Writer
    items: list[PutItem]
    meshes: tuple[Shape, ...] | None = None
    version: int | None = None
    keep: int = 1
    writers: int | None = None
    definitions: list[bytes] = []  # schemas that the controller may not know yet
    origins: list[int] | None = None
    is_cache: bool = False  # whether `MakeRoom` may delete its keys
    peers: tuple[MeshRanks, ...] | None = None


class Numbered(Struct, array_like=True):
    """The reply to `Begin`. Each list has an element for each value."""

    versions: list[int]
    wanted: list[bool]  # False for a late replica, whose bytes need not be written
    generations: list[int]
    notice: str = ""  # for the log, if earlier versions still wait for some ranks


class Welcome(Struct):
    resumed: bool  # whether the controller still knows the session's tickets
    settings: Settings
    volumes: list[VolumeInfo]


class Status(Struct):
    """All about one key. `newest` is an encoded `VersionInfo`, or None."""

    versions: list[int]
    pending: list[PendingStat]
    newest: Raw


class Hello(Request[Welcome]):
    """Open a session, or resume one after a broken connection. A client sends this first."""

    session: str
    process: str = ""  # see `HolderStat.process`


class Attach(Request[None]):
    """Make this connection a shortcut of a session: see `meshstore/_tensors/client/shortcut.py`."""

    session: str


class Begin(Request[Numbered]):
    """Number and check a part before its first byte is written."""

    ticket: int
    put: Put


class Commit(Request[list[int]]):
    """Add written bytes to their versions. A whole value with no `version=` needs no `Begin`."""

    ticket: int
    stored: list[StoredBytes | None]
    put: Put | None = None
    answered: Sequence[int] = ()  # earlier tickets, whose replies may be forgotten
    seconds: float = 0.0  # since the put began, for the metrics
    digests: Sequence[Digests] = ()  # for each value, unless none has any


class Abort(Request[None]):
    """Report that a put failed at the client, whether or not it did at the controller."""

    ticket: int
    writer: Writer
    keys: list[str]
    is_part: bool


class EndJob(Request[None]):
    """Declare a job dead, although its processes are still connected."""

    job: str


class MakeRoom(Request[None]):
    """A volume is full: drop caches and dead jobs' parts. Answered once they are freed."""


class Delete(Request[list[int]]):
    """Delete keys. Returns the indices of those that existed."""

    ticket: int
    keys: list[str]
    missing_ok: bool
    answered: Sequence[int] = ()


class Lookup(Request[list[list[VersionInfo]]]):
    """Find versions, and keep their bytes until `Done`.

    The reply has a list for each name. It holds that key's version or, if there is no such key, the
    version of each key that "key/entry" could refer to.
    """

    ticket: int
    keys: list[str]
    version: int | None
    is_done_if_inline: bool = False  # whether to keep nothing if the reply has all the bytes


class Peek(Request[list[list[VersionInfo]] | None]):
    """As `Lookup`, but keep nothing. The reply is None unless it has all the bytes, inline."""

    keys: list[str]
    version: int | None


class Done(Request[None]):
    """End the get that began with the `Lookup` or `GetStatus` of this ticket."""

    ticket: int
    seconds: float | None = None  # that a get took, for the metrics


class Pin(Request[tuple[int, int]]):
    """Keep a version until `Unpin`. Returns the key's generation and the version."""

    ticket: int
    key: str
    version: int | None


class Unpin(Request[None]):
    ticket: int


class Follow(Request[None]):
    """Say which version a follower holds, in place of what this ticket said before."""

    ticket: int
    key: str
    version: tuple[int, int] | None  # the key's generation, and the number
    seconds: float = 0.0  # for which it has held that already


class Unfollow(Request[None]):
    ticket: int


class ListHolders(Request[list[HolderStat]]):
    key: str | None  # None for all keys


class Waited(Struct, array_like=True):
    generation: int | None
    newest: int | None  # not above `after` if the time ran out
    # For a key that is below `after`: whether it was at that very version when it was deleted, and
    # the highest version that it reached before any delete.
    was_deleted_at: bool = False
    reached: int = -1
    is_below: bool = False  # whether no version as high as `after` has appeared since any delete
    obstacle: str = ""  # which ranks the next version waits for, or why it was refused


class Wait(Request[Waited]):
    """Answered once the key has a version above `after`, or when `seconds` have passed."""

    key: str
    after: int | None
    generation: int | None
    seconds: float
    unless_below: bool = False  # answer at once if the key has not even reached `after`


class Schemas(Request[list[bytes]]):
    """Fetch encoded schemas by their digests."""

    digests: list[bytes]


class Exists(Request[bool]):
    key: str


class UnusedVersion(Request[int]):
    """Return a number above all that the key has had, and all that any put of it has begun."""

    key: str


class Keys(Request[list[str]]):
    prefix: str | None
    pattern: str | None


class Listing(Request[list[KeyRow]]):
    """As `Keys`, with a row of details for each, and including keys that are only pending."""

    prefix: str | None
    pattern: str | None


class GetStatus(Request[Status]):
    ticket: int
    key: str


class GetUsage(Request[list[VolumeUsage]]):
    pass


class ListVolumes(Request[list[VolumeInfo] | None]):
    """Return the volumes that are up, or None if unchanged: if their ids add up to `known`."""

    known: int


class ReserveRanks(Request[tuple[Settings, int]]):
    """Reserve ranks for more volumes. Returns the store's settings and the first rank."""

    count: int
    first_rank: int | None


class Join(Request[None]):
    """Add a volume to the store. `replaces` is the id of a dead one whose place it takes."""

    volume: VolumeInfo
    replaces: int | None = None


ControllerRequest = (
    Hello
    | Attach
    | Begin
    | Commit
    | Abort
    | EndJob
    | MakeRoom
    | Delete
    | Lookup
    | Peek
    | Done
    | Pin
    | Unpin
    | Follow
    | Unfollow
    | ListHolders
    | Wait
    | Schemas
    | Exists
    | UnusedVersion
    | Keys
    | Listing
    | GetStatus
    | GetUsage
    | ListVolumes
    | ReserveRanks
    | Join
)
