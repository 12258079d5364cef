"""The records that requests and replies carry: stores, volumes, writers and what they stored."""

from typing import Literal

from msgspec import Struct

from ..regions import Coordinate, Shape, distance, packed_strides
from ..schema import Coordinates

PROTOCOL = 8  # increase it with any change to a request, a reply or a frame


class Endpoint(Struct, frozen=True):
    """Where a service process listens."""

    domain: str  # processes with the same domain can share Unix sockets and memory
    unix: str
    tcp: tuple[str, int] | None = None  # the IP address or name, and the port, for other hosts
    is_tls: bool = False  # on that port


class OwnChoices(Struct, frozen=True, omit_defaults=True):
    """How this job uses a store. Either may run code, so neither comes from an address's text."""

    allow_pickle: bool = False
    strategy: bytes = b""  # the pickle of a custom one


class Address(Struct, frozen=True):
    """Everything that a process needs to reach a store. Its `repr` leaves out the secret."""

    name: str
    secret: bytes
    controller: Endpoint
    timeout: float
    protocol: int = PROTOCOL
    own: OwnChoices = OwnChoices()

    def __repr__(self) -> str:
        return f"Address({self.name!r})"


class Settings(Struct, frozen=True):
    """The arguments that the store was started with, which the service and every client need."""

    capacity: int | None = None
    reserve: int = 0
    replicas: int = 1
    transport: str = "Unset"
    puts_to_first_volume: bool = False  # and not to that of the client's rank
    metrics_port: int | None = None
    metrics_name_keys: bool = False
    default_writers: int | None = None
    is_standing: bool = False  # run by `meshstore serve`, for whoever has its secret

    @property
    def needs_monarch(self) -> bool:
        return self.transport in ("MonarchRPC", "MonarchRDMA")


class VolumeInfo(Struct, frozen=True):
    """A running volume, as the controller describes it to clients."""

    id: int  # new at every start, so that nothing mistakes a replacement for the original
    rank: int
    name: str  # its id for a custom strategy, from `get_volume_id`
    host: str
    pid: int
    endpoint: Endpoint
    arena_bytes: int
    monarch_scheme: str = "ipc"
    capacity: int = 0
    # The folders and buckets in which it opens files for clients. None is for a job's own volume,
    # which opens any.
    allowed: tuple[str, ...] | None = None


def next_replica(chosen: list[VolumeInfo], volumes: list[VolumeInfo]) -> VolumeInfo:
    """Pick the volume for one more copy: on another host if possible, and spread out by rank."""
    hosts = {volume.endpoint.domain for volume in chosen}
    others = [volume for volume in volumes if all(volume.id != taken.id for taken in chosen)]
    others = [volume for volume in others if volume.endpoint.domain not in hosts] or others
    return others[chosen[0].rank % len(others)]


class ExtentRef(Struct, frozen=True, array_like=True, gc=False):
    """One allocation in one volume, by their ids."""

    volume: int
    extent: int


class Inline(Struct, array_like=True, gc=False):
    """The bytes of a small value, which the catalog keeps itself, and which travel in messages."""

    volume_rank: int  # of the volume whose capacity they count against
    data: bytearray


class StoredBytes(Struct, array_like=True, gc=False, omit_defaults=True):
    """Where the bytes of one part are: in an extent for each replica, or else inline."""

    nbytes: int
    locations: tuple[ExtentRef, ...]
    inline: Inline | None = None

    @property
    def is_lost(self) -> bool:
        return not self.locations and self.inline is None and self.nbytes > 0


class Writer(Struct, frozen=True, array_like=True, gc=False):
    """The identity of a process that puts. Only parts from the same job can form a version."""

    job: str
    rank: int
    name: str = ""  # tells apart writers that belong to no job


class MeshRanks(Struct, frozen=True, array_like=True):
    """A mesh's global ranks, so that errors can name the missing ones.

    Most meshes are regular, and are described by a first rank and strides, however large they are.
    """

    shape: Shape
    first: int
    strides: Shape = ()
    table: Shape = ()  # row-major, for a mesh that no strides describe

    def rank(self, coordinate: Coordinate) -> int:
        if self.table:
            return self.table[distance(coordinate, packed_strides(self.shape, 1))]
        return self.first + distance(coordinate, self.strides)


class PartInfo(Struct, frozen=True, array_like=True, gc=False):
    """The rank that put a part, its schema's digest, and that rank's coordinates on its meshes."""

    rank: int
    schema: bytes
    coordinates: Coordinates


class VersionInfo(Struct, array_like=True, gc=False):
    """One version: its parts by ascending rank, and where the bytes of each are."""

    key: str
    generation: int  # changes when the key is deleted
    version: int
    sources: tuple[PartInfo, ...]
    stored: tuple[StoredBytes, ...]


class PendingStat(Struct, frozen=True):
    """A version that is still waiting for some ranks, as listed in `Stat.pending`.

    Readers cannot see it yet.

    Attributes:
        version: The number that it will have.
        writers: The ranks that have put their parts.
        missing: The ranks that it is waiting for, as far as the store can tell.
        nbytes: The size of the parts that have arrived.
    """

    version: int
    writers: tuple[int, ...]
    missing: tuple[int, ...]
    nbytes: int


class HolderStat(Struct, frozen=True):
    """A follower of a key or a pin on it, as listed in `Stat.holders`.

    Attributes:
        key: The key.
        kind: `"follower"` for a rank of a `Follower`, or for a process that has loaded the key
            through `weights`, as vLLM's workers do. `"pin"` for a pin.
        process: Its host's name and its pid, as `"host:pid"`.
        version: The version that it holds. It is None for a follower that has none yet, or whose
            update failed halfway.
        newest: The key's newest version, or None if it has none.
        held_seconds: How long it has held that version.
        behind_seconds: How long ago that version ceased to be the newest, or 0 if it still is.
            After a rollback this can be above 0 although both numbers are equal.

    Example:
        >>> await ts.put("policy", torch.ones(2))
        1
        >>> async with ts.pin("policy"):
        ...     _ = await ts.put("policy", torch.zeros(2))
        ...     [holder] = (await ts.stat("policy")).holders
        >>> holder.kind, holder.version, holder.newest
        ('pin', 1, 2)
    """

    key: str
    kind: Literal["follower", "pin"]
    process: str
    version: int | None
    newest: int | None
    held_seconds: float
    behind_seconds: float


class KeyRow(Struct, gc=False):
    """One key in a listing of the store."""

    key: str
    version: int | None
    nbytes: int  # of the newest version
    pending_count: int


class VolumeUsage(Struct, frozen=True):
    """The memory and traffic of one volume, as listed in `Usage.volumes`.

    Attributes:
        rank: The volume's number in the store.
        host: The name of its host.
        pid: The id of its process.
        capacity: The most bytes that it may hold.
        used_bytes: The memory that stored values take. It includes the small values that the
            controller keeps for this volume, which the figures below leave out.
        cached_bytes: Copies of other hosts' data, kept for readers on this host. They are dropped
            when a put needs the room.
        reserved_bytes: The memory that it holds, whether in use or kept ready for later puts.
        written_bytes: The total put into it since it started, by any transport.
        read_bytes: The total read from it since it started, by any transport.
        sent_bytes: The total that it has sent other than through shared memory.
        received_bytes: The total that it has received other than through shared memory.
        transport: The name of the `TransportType` by which the calling process reaches it.
    """

    rank: int
    host: str
    pid: int
    capacity: int
    used_bytes: int
    cached_bytes: int
    reserved_bytes: int
    written_bytes: int
    read_bytes: int
    sent_bytes: int
    received_bytes: int
    transport: str = ""
