"""What requests and replies speak of: stores, volumes, writers and what they stored."""

from msgspec import Struct

from ..regions import Coordinate, Shape, distance, packed_strides
from ..schema import Coordinates

PROTOCOL = 2  # raise it with any change to a request, a reply or a frame


class Endpoint(Struct, frozen=True):
    """Where a service process listens."""

    domain: str  # processes of one domain can share sockets and memory
    unix: str
    tcp: tuple[str, int] | None = None  # what other hosts dial: an IP address or a name, and a port
    is_tls: bool = False


class Address(Struct, frozen=True):
    """All that a process needs to reach a store."""

    name: str
    secret: bytes
    controller: Endpoint
    timeout: float
    protocol: int = PROTOCOL

    def __repr__(self) -> str:
        return f"Address({self.name!r})"


class Settings(Struct, frozen=True):
    """What `initialize` was told, for the service and for every client."""

    capacity: int | None = None
    reserve: int = 0
    replicas: int = 1
    transport: str = "Unset"
    strategy: bytes = b""  # pickled by the initializer; only clients load it
    metrics_port: int | None = None
    default_writers: int | None = None


class VolumeInfo(Struct, frozen=True):
    id: int  # new at every start, so that nothing mistakes a replacement for the original
    rank: int
    name: str  # what a custom strategy calls it
    host: str
    pid: int
    endpoint: Endpoint
    arena_bytes: int
    monarch_scheme: str = "ipc"


def next_replica(chosen: list[VolumeInfo], volumes: list[VolumeInfo]) -> VolumeInfo:
    """Where a further copy goes: on another host if there is one, and spread out by rank."""
    hosts = {volume.endpoint.domain for volume in chosen}
    others = [volume for volume in volumes if all(volume.id != each.id for each in chosen)]
    others = [volume for volume in others if volume.endpoint.domain not in hosts] or others
    return others[chosen[0].rank % len(others)]


class ExtentRef(Struct, frozen=True, array_like=True, gc=False):
    volume: int
    extent: int


class StoredBytes(Struct, array_like=True, gc=False):
    """The bytes of one part. With `nbytes` and no locations, they are lost."""

    nbytes: int
    locations: tuple[ExtentRef, ...]


class Writer(Struct, frozen=True, array_like=True, gc=False):
    job: str
    rank: int
    name: str = ""  # tells apart writers that belong to no job


class MeshRanks(Struct, frozen=True, array_like=True):
    """A mesh's global ranks, so that errors can name the missing ones. Strides keep it short."""

    shape: Shape
    first: int
    strides: Shape = ()
    table: Shape = ()  # row-major, for a mesh that no strides describe

    def rank(self, coordinate: Coordinate) -> int:
        if self.table:
            return self.table[distance(coordinate, packed_strides(self.shape, 1))]
        return self.first + distance(coordinate, self.strides)


class PartInfo(Struct, frozen=True, array_like=True, gc=False):
    """Who brought a part, and what it holds."""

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
    """A version that readers do not see yet."""

    version: int
    writers: tuple[int, ...]
    missing: tuple[int, ...]  # the ranks it waits for, as far as they can be told
    nbytes: int


class KeyRow(Struct, gc=False):
    key: str
    version: int | None
    nbytes: int  # of the newest version
    pending_count: int


class VolumeUsage(Struct, frozen=True):
    rank: int
    host: str
    pid: int
    capacity: int
    used_bytes: int
    cached_bytes: int  # other hosts' bytes, which give way to puts
    reserved_bytes: int
    written_bytes: int  # by puts and gets, on any transport
    read_bytes: int
    sent_bytes: int  # other than through shared memory
    received_bytes: int
    transport: str = ""  # by which the asking process reaches it
