"""The state of one key: its published versions, and the pending ones that parts are joining."""

from collections.abc import Iterable

from msgspec import Struct, msgpack

from meshstore_core.errors import NotFoundError
from meshstore_core.messages.records import (
    KeyRow,
    MeshRanks,
    PartInfo,
    PendingStat,
    StoredBytes,
    VersionInfo,
    Writer,
)
from meshstore_core.schema import Schema, label

from .coverage import Coverage, NameGroups, first_ranks
from .extents import ExtentTable
from .numbering import Job
from .replicas import Replicas
from .teams import Team

_encode = msgpack.Encoder().encode


class Part(Struct, eq=False, gc=False):
    """What one rank put of one version: who put it, its schema, and where its bytes are."""

    source: PartInfo
    schema: Schema
    stored: StoredBytes

    @property
    def is_lost(self) -> bool:
        return self.stored.is_lost


class Version(Struct, eq=False, gc=False):
    """A published version of a key."""

    key: str
    generation: int
    number: int
    parts: tuple[Part, ...]
    job: str
    pins: int = 0  # from `ts.pin`; they keep the version available to new gets
    readers: int = 0  # running gets; they keep only its bytes
    dropped: bool = False
    encoded: tuple[int, bytes] | None = None

    @property
    def is_inline(self) -> bool:
        """Whether the catalog has its bytes. Only a version of one part is ever kept so."""
        return self.parts[0].stored.inline is not None

    def manifest(self, revision: int) -> bytes:
        """Return the encoded `VersionInfo` that readers are sent.

        It is encoded once for all of them, and again only when `revision`, which is
        `ExtentTable.revision`, shows that some bytes have moved.
        """
        if len(self.parts) == 1:  # quick to encode, and there may be millions of such versions
            [part] = self.parts
            return _encode((self.key, self.generation, self.number, (part.source,), (part.stored,)))
        if self.encoded and self.encoded[0] == revision:
            return self.encoded[1]
        sources = tuple([part.source for part in self.parts])
        stored = tuple([part.stored for part in self.parts])
        encoded = _encode(VersionInfo(self.key, self.generation, self.number, sources, stored))
        self.encoded = revision, encoded
        return encoded

    def is_lost(self) -> bool:
        """Whether some of its elements are only in parts that are lost."""
        if not any(part.is_lost for part in self.parts):
            return False
        whole = Coverage(self.key, NameGroups())
        for part in self.parts:
            whole.add(part.schema, part.source.coordinates, ())
        left = _covered_by(whole, (part for part in self.parts if not part.is_lost))
        return not (left.complete and left.has_entries_of(whole))


class Pending:
    """A version that is still collecting parts. Only parts whose bytes can be read count."""

    def __init__(self, key: "Key", job: str, number: int, coverage: Coverage) -> None:
        self.key = key
        self.job = job
        self.number = number
        # This covers every part that ever joined, including lost ones. It says what a new part must
        # agree with, and which entries the version must have.
        self.coverage = coverage
        self.replicas = Replicas(key.name, coverage.name_groups)
        self.parts: dict[Writer, Part] = {}
        self.unreachable: dict[Writer, Part] = {}  # on volumes that are down
        self.sessions: set[str] = set()  # of the writers that belong to no job
        self.writers = 0
        self.teams: set[Team] = set()  # whose ranks it waits to hear from
        self.heard: set[int] = set()  # the ranks that have committed, with or without their bytes
        self.keep = 1
        self.batch: dict[Pending, None] | None = None  # versions to be published together
        self._counted = coverage  # the coverage of the readable parts alone
        self._lost_ranks: tuple[int, ...] = ()
        self._lowest: dict[Schema, Writer] = {}  # of the parts that have each schema

    @property
    def ranks(self) -> set[int]:
        return {writer.rank for writer in self.parts}

    @property
    def is_covered(self) -> bool:
        counted = self._counted
        return counted.complete and (
            counted is self.coverage or counted.has_entries_of(self.coverage)
        )

    @property
    def has_heard_all(self) -> bool:
        return all(team.ranks <= self.heard for team in self.teams)

    def has_replica(self, writer: Writer, schema: Schema) -> bool:
        """Whether a part would add nothing. A reader takes plain entries from the lowest rank."""
        lowest = self._lowest.get(schema)
        return lowest in self.parts and lowest.rank < writer.rank and self.is_covered

    def take_replica(self, writer: Writer, part: Part) -> Part | None:
        """Remove and return the part that a lower rank's, about to be added, makes needless."""
        lowest = self._lowest.get(part.schema)
        if lowest not in self.parts or lowest.rank < writer.rank or not self.is_covered:
            return None
        theirs = part.schema.packing(self.parts[lowest].source.coordinates)
        if theirs != part.schema.packing(part.source.coordinates):
            return None
        return self.parts.pop(lowest)

    def add(self, writer: Writer, part: Part, meshes: tuple[MeshRanks, ...]) -> None:
        self.coverage.add(part.schema, part.source.coordinates, meshes)
        if self._counted is not self.coverage:
            self._counted.add(part.schema, part.source.coordinates, meshes)
        self.parts[writer] = part
        lowest = self._lowest.get(part.schema)
        if lowest not in self.parts or writer.rank < lowest.rank:
            self._lowest[part.schema] = writer

    def recount(self, extent_table: ExtentTable) -> list[Writer]:
        """Sort the parts again after a volume changed state. Return the writers of lost ones."""
        all_parts = self.parts | self.unreachable
        lost = [writer for writer, part in all_parts.items() if part.is_lost]
        parts = {
            by: part for by, part in all_parts.items() if extent_table.is_reachable(part.stored)
        }
        self.unreachable = {
            by: part for by, part in all_parts.items() if by not in parts and not part.is_lost
        }
        self._lost_ranks = tuple({*self._lost_ranks, *(writer.rank for writer in lost)})
        if parts.keys() != self.parts.keys():
            self.parts = parts
            self._counted = _covered_by(self.coverage, parts.values())
        return lost

    def stat(self) -> PendingStat:
        """Describe which ranks have arrived and which are missing."""
        arrived = self.ranks
        missing: set[int] = set()
        for pending in self.batch or (self,):
            if not pending.is_covered:
                absent = {*pending._lost_ranks, *(writer.rank for writer in pending.unreachable)}
                missing |= (pending._counted.missing_ranks() | absent) - pending.ranks
        if len(self.parts) < self.writers and max(arrived, default=0) < self.writers:
            missing |= set(first_ranks(self.writers)) - arrived
        for team in self.teams:
            missing |= team.ranks - self.heard
        if self.teams:
            arrived |= self.heard - missing
        nbytes = sum(part.stored.nbytes for part in self.parts.values())
        return PendingStat(self.number, tuple(sorted(arrived)), tuple(sorted(missing)), nbytes)


def _covered_by(whole: Coverage, parts: Iterable[Part]) -> Coverage:
    return whole.of_only((part.schema, part.source.coordinates) for part in parts)


class Key:
    """One key: its published and pending versions, and each job's history with it."""

    __slots__ = (
        "_lost",
        "generation",
        "is_cache",
        "jobs",
        "keep",
        "name",
        "name_groups",
        "pending",
        "reached",
        "refusal",
        "versions",
    )

    def __init__(self, name: str, generation: int) -> None:
        self.name = name
        self.generation = generation
        self.keep = 1
        self.is_cache = False  # as its last put said
        self.versions: list[Version] = []  # ascending
        # The highest number that has appeared. It is above `newest` if that version was withdrawn.
        self.reached = -1
        self.refusal = ""  # why a version was refused, until the next one appears
        self.pending: dict[tuple[str, int], Pending] = {}
        self.jobs: dict[str, Job] = {}  # least recently used first
        self.name_groups: NameGroups | None = None
        # Cached for `surplus`: a count of lost volumes, and the versions that were lost by then.
        self._lost: tuple[int, list[Version]] | None = None

    @property
    def newest(self) -> int:
        return self.versions[-1].number if self.versions else -1

    @property
    def is_pinned(self) -> bool:
        return any(version.pins for version in self.versions)

    def surplus(self, losses: int) -> list[Version]:
        """Return the versions beyond `keep`: first any that have lost data, then the oldest."""
        if losses and self.keep > 1:
            if self._lost is None or self._lost[0] != losses:
                self._lost = losses, [version for version in self.versions if version.is_lost()]
            lost = self._lost[1]
            lost[:] = [version for version in lost if not version.dropped]
            if lost:
                older = sorted(self.versions[:-1], key=lambda version: version not in lost)
                return older[: len(self.versions) - self.keep]
        return self.versions[: -self.keep]

    def row(self) -> KeyRow:
        newest = self.find(None)
        nbytes = sum(part.stored.nbytes for part in newest.parts) if newest else 0
        return KeyRow(self.name, newest.number if newest else None, nbytes, len(self.pending))

    def job(self, name: str) -> Job:
        """Return a job's history with this key, and mark it as the most recently used."""
        job = self.jobs[name] = self.jobs.pop(name) if name in self.jobs else Job()
        return job

    def find(self, number: int | None) -> Version | None:
        if number is None:
            return self.versions[-1] if self.versions else None
        return next(
            (version for version in reversed(self.versions) if version.number == number), None
        )

    def new_coverage(self, first: Schema) -> Coverage:
        if self.name_groups is None or first not in self.name_groups.members:
            self.name_groups = NameGroups()
        return Coverage(self.name, self.name_groups)

    def obstacle(self, number: int | None = None) -> str:
        """Say why a version, or by default the next, has not appeared, if any rank has put it."""
        waiting = [pending for pending in self.pending.values() if number in (None, pending.number)]
        if not waiting:
            return self.refusal
        # The job that put last is the one to wait for; the others may be dead.
        recency = {job: position for position, job in enumerate(self.jobs)}
        pending = min(
            waiting, key=lambda candidate: (-recency.get(candidate.job, -1), candidate.number)
        )
        stat = pending.stat()
        parts = f"{len(pending.parts)} part{'s' * (len(pending.parts) != 1)}"
        wanted = f" of writers={pending.writers}" if pending.writers else ""
        missing = f"ranks {_abridged(stat.missing)} are" if stat.missing else "others are"
        return (
            f"{label(self.name)} is partially committed: version {stat.version} has "
            f"{parts}{wanted}, and {missing} missing."
        )

    def not_found(self, number: int | None) -> NotFoundError:
        """Return an error that explains why the key has no such version to read."""
        if any(number in (None, pending.number) for pending in self.pending.values()):
            advice = "Put it from every rank, or await ts.wait(key)."
            return NotFoundError(f"{self.obstacle(number)} {advice}")
        if self.refusal and (number is None or number > self.newest):
            return NotFoundError(self.refusal)
        if not self.versions:
            return no_such_key(self.name)
        kept = _abridged(tuple(version.number for version in self.versions))
        return NotFoundError(
            f"{label(self.name)} has no version {number}; it has {kept}. "
            + (
                "The key has not reached that version yet."
                if number is not None and number > self.newest
                else "To keep older versions, hold them with ts.pin, or put with a larger keep=."
            )
        )


def no_such_key(name: str) -> NotFoundError:
    return NotFoundError(f"{label(name)} is not in the store; ts.keys() lists the keys that are.")


def _abridged(numbers: tuple[int, ...]) -> str:
    return str(list(numbers)) if len(numbers) <= 16 else f"{list(numbers[:16])} and more"


def link_batch(joined: list[Pending]) -> list[Pending]:
    """Tie the versions of one batch together, so that they are published at the same moment.

    Batches that share a pending version are merged. Returns all the members of the result.
    """
    if len(joined) > 1:
        batch = max((pending.batch or {} for pending in joined), key=len)
        for pending in joined:
            if pending.batch is not batch:
                for member in pending.batch or (pending,):
                    batch[member] = None
                    member.batch = batch
    return list(joined[0].batch or joined) if joined else []


def is_ready(batch: list[Pending]) -> bool:
    """Whether every version of a batch is covered, and enough writers have arrived."""
    if not batch or not all(pending.is_covered and pending.has_heard_all for pending in batch):
        return False
    if len(batch) == 1:
        return len(batch[0].parts) >= batch[0].writers
    writers = {writer for pending in batch for writer in pending.parts}
    return len(writers) >= max(pending.writers for pending in batch)
