"""Requests that have a volume write a checkpoint's files, or read them."""

from collections.abc import Sequence

from msgspec import Struct

from ..copying.plan import Rows
from ..digests import Check
from .records import VolumeInfo
from .requests import Request


class CloudSettings(Struct, frozen=True):
    """All that a process needs to reach one kind of object storage. It holds secrets.

    Attributes:
        variables: The caller's environment variables for it, such as `AWS_REGION`.
        config: obstore's configuration, which overrides the variables.
        options: The options of obstore's HTTP client.
        endpoint: The server's URL that those give, or "" for the cloud's own.
    """

    variables: dict[str, str] = {}
    config: dict[str, str] = {}
    options: dict[str, str] = {}
    endpoint: str = ""

    def __repr__(self) -> str:
        return "CloudSettings(...)"

    def __hash__(self) -> int:
        return hash((frozenset(self.variables.items()), frozenset(self.config.items())))


class Gather(Struct, array_like=True):
    """A copy plan from some extents of one volume into a `FileBatch`."""

    volume: VolumeInfo
    extents: list[int]
    source: Rows
    target: Rows


class FileBatch(Struct, array_like=True):
    """One batch of a file's bytes, described by where they are stored.

    The `gathers` fill the batch. Their target buffers are its `windows`, each an offset and a size
    in the batch. `sections` lists the sizes of consecutive ranges that are hashed separately.
    """

    sections: list[int]
    windows: list[tuple[int, int]]
    gathers: list[Gather]


# Saving


class BeginFile(Request[None]):
    """Start a file with its header. It is discarded if the connection closes before `EndFile`."""

    file: int  # names it in the requests that follow
    path: str
    settings: CloudSettings | None
    size: int
    header: bytes


class Export(Request[list[list[bytes]]]):
    """Write a batch once all before `offset` is written. Returns each section's block hashes."""

    file: int
    offset: int
    batch: FileBatch


class EndFile(Request[None]):
    """Make the file durable if `keep` is set, or else discard it."""

    file: int
    keep: bool


# Loading


class Piece(Struct, array_like=True, gc=False):
    """A range of a file, which has one checksum.

    After the first `skipped` bytes, `kept` bytes go to the extent. The others are read only because
    the checksum covers them. `target` holds the rows of a selection, whose buffer 0 is the extent.
    """

    offset: int
    size: int
    check: Check
    skipped: int = 0
    kept: int = 0
    target: Sequence[Sequence[int]] = ()


class Imported(Struct, array_like=True):
    checksums: list[bytes]
    refusal: str = ""  # why the volume could not read the file; it has stopped trying


class Import(Request[Imported]):
    """Read pieces of one file into the extent of a put in progress."""

    lease: int
    path: str
    settings: CloudSettings | None
    tag: str  # of the file that the caller opened
    pieces: list[Piece]


class HashBatch(Request[list[list[bytes]]]):
    """Return each section's block hashes. A load uses it for blocks that span several volumes."""

    batch: FileBatch


FileRequest = BeginFile | Export | EndFile | Import | HashBatch
