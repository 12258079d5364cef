"""Decides which version a rank's put belongs to.

Ranks do not talk to each other when they put, so without `version=` their puts are matched by
count: every rank's n-th put of a key joins the same version. The count is kept for each *sequence*,
which is a job and the shapes of the value's meshes. The first rank to reach a step draws a new
number and appends it to the sequence. Each other rank takes the sequence's first number above the
last one that it took. Jobs share no sequence, so the parts of an earlier run never join a later
one.

Counting can go wrong in three ways, and all are detected:

- After a failed put, the rank's next one could be a retry or the next step. It is refused.
- A restarted store counts from one again, while the ranks that outlived the old store may be a step
  apart. So each rank sends its *origin*, which says where it stood in the old store, and takes only
  numbers that were drawn by a rank of the same origin.
- A key is deleted when only some ranks have put a step. The others' next put could be that step or
  the next one. It is refused, until the key is deleted again.

In each case, an explicit `version=` on every rank brings the ranks back in step. A rank that puts
unsharded state dicts alone has nobody to be out of step with, so it may go on after a failure.
"""

from bisect import bisect_right
from collections.abc import Container
from typing import NamedTuple

from meshstore_core.errors import ConflictError
from meshstore_core.messages.records import Writer
from meshstore_core.messages.to_controller import AFTER_FAILURE, UNSHARDED, Put
from meshstore_core.regions import Shape
from meshstore_core.schema import label

from .coverage import Published
from .replicas import Replicas
from .teams import Team

MAX_JOBS = 64  # beyond these, a key forgets the dead ones
MAX_LAG = 1024  # how many versions a replica may trail its job by
CHECKED_LAG = 32  # how many versions' schemas are kept for checking late parts

Meshes = tuple[Shape, ...]


class Record(NamedTuple):
    """What is kept of a published version, for checking the parts that arrive after it."""

    schemas: Published
    replicas: Replicas


class _Progress:
    """How far one writer has got with one key."""

    __slots__ = ("cursors", "failed", "floor", "newest", "origins")

    def __init__(self) -> None:
        self.newest = -1
        self.floor = -1  # its last explicit version, from which every sequence counts on
        # The last number that it took in each sequence.
        self.cursors: dict[Meshes, int] = {}
        self.failed = False
        self.origins: dict[Meshes, int] | None = None


class _Sequence:
    """The version numbers that a job has drawn for one key and one set of mesh shapes."""

    __slots__ = ("forgotten", "numbers", "origins")

    def __init__(self) -> None:
        self.numbers: list[int] = []
        self.forgotten = -1  # the highest number that was dropped from `numbers`
        # By number: the origin of the rank that drew it, unless that is 0.
        self.origins: dict[int, int] = {}


class Job:
    """One job's history with one key."""

    __slots__ = (
        "_begun",
        "_given_up",
        "_published",
        "_refused",
        "_sequences",
        "_teams",
        "_writers",
        "has_origins",
        "highest",
        "is_cut_off",
    )

    def __init__(self) -> None:
        self.highest = 0  # the highest version number that it has begun
        self.has_origins = False  # whether any of its ranks has put the key in an earlier store
        self.is_cut_off = False  # whether the key was deleted in the middle of a step
        self._given_up: tuple[int, ...] = ()
        self._writers: dict[Writer, _Progress] = {}
        self._sequences: dict[Meshes, _Sequence] = {}
        self._begun: dict[int, None] = {}
        self._published: dict[int, Record] = {}
        self._refused: dict[int, str] = {}  # the reason for each version that may never appear
        self._teams: dict[Meshes, Team] = {}

    def number(self, key: str, put: Put, newest: int) -> int | None:
        """Return the version of `put`, or None if it needs a new number. Change nothing."""
        progress = self._writers.get(put.writer) or _Progress()
        if put.version is not None:
            is_late_replica = put.version in self._begun
            if not put.writer.job and self._has_forgotten(put.version):
                is_late_replica = False  # only its digests could tell it from a later run's part
            if put.version <= progress.newest or (put.version <= newest and not is_late_replica):
                raise reused(key, put.version, max(newest, progress.newest))
            return put.version
        assert put.meshes is not None
        if self.is_cut_off:
            raise ConflictError(
                f"{label(key)} was deleted when only some ranks had put a step, so their puts can "
                "no longer be matched by count. Pass version= on every rank, or delete it again "
                "while no rank is putting it."
            )
        if progress.failed and not self._is_alone(put):
            raise ConflictError(_after_failure(key, put.writer))
        sequence = self._sequences.get(put.meshes)
        if sequence is None:
            return None
        cursor = max(progress.cursors.get(put.meshes, -1), progress.floor)
        if cursor < sequence.forgotten:
            raise ConflictError(
                f"{label(key)}: rank {put.writer.rank} is over {MAX_LAG} puts behind the other "
                "ranks, so its puts cannot be matched with theirs. Pass version= on every rank."
            )
        index = bisect_right(sequence.numbers, cursor)
        return sequence.numbers[index] if index < len(sequence.numbers) else None

    def check_origin(self, key: str, put: Put, number: int | None, origin: int) -> None:
        """Check that in an earlier store, a rank was in step with the one that drew `number`."""
        if put.meshes is None or self._is_alone(put):
            return
        if origin == AFTER_FAILURE and put.version is None:
            raise ConflictError(_after_failure(key, put.writer))
        sequence = self._sequences.get(put.meshes)
        if sequence is None or number is None or number not in sequence.numbers:
            return
        if sequence.origins.get(number, 0) != (origin or self._origin(put)):
            raise ConflictError(
                f"{label(key)}: the store was restarted when rank {put.writer.rank} was at a "
                "different step from the rest of its job, so their puts cannot be matched by "
                f"count. Pass a version= above {self.highest} on every rank."
            )

    def begin(self, put: Put, number: int, origin: int) -> None:
        """Record that `put` was given `number`."""
        progress = self._progress(put.writer)
        progress.newest = max(progress.newest, number)
        if number not in self._begun:
            self._begun[number] = None
            self.highest = max(self.highest, number)
            if len(self._begun) > MAX_LAG:
                del self._begun[next(iter(self._begun))]
        if put.meshes is None:
            return
        if put.version is not None:
            progress.floor, progress.failed, progress.origins = number, False, None
            self.is_cut_off = False
            return
        progress.cursors[put.meshes] = number
        if origin:
            self.has_origins = True
        sequence = self._sequences.get(put.meshes) or self._sequences.setdefault(
            put.meshes, _Sequence()
        )
        if not sequence.numbers or number > sequence.numbers[-1]:
            sequence.numbers.append(number)
            if origin := origin or self._origin(put):
                sequence.origins[number] = origin
            if len(sequence.numbers) > MAX_LAG:
                sequence.forgotten = sequence.numbers.pop(0)
                sequence.origins.pop(sequence.forgotten, None)
        if self.has_origins:
            progress.origins = {
                **(progress.origins or {}),
                put.meshes: sequence.origins.get(number, 0),
            }

    def is_mid_step(self, pending: Container[int]) -> bool:
        """Whether some ranks have counted a step that others have yet to, and none has failed.

        `pending` has the job's pending versions. After a failure, a delete is how ranks start over.
        """
        if self._refused or any(progress.failed for progress in self._writers.values()):
            return False
        for meshes, sequence in self._sequences.items():
            last = sequence.numbers[-1]
            if last in pending:
                return True
            for progress in self._writers.values():
                if max(progress.cursors.get(meshes, last), progress.floor) < last:
                    return True
        return False

    def enlist(self, put: Put) -> None:
        """Have the later versions of a state dict wait for this rank, and for its peers."""
        if put.peers is not None and put.meshes is not None:
            self._teams.setdefault(put.meshes, Team()).add(put)

    def teams(self, put: Put) -> list[Team]:
        """Return the team of an enlisted put, and then any that have no rank in common with it."""
        if put.peers is None or put.meshes not in self._teams:
            return []
        teams = [self._teams[put.meshes]]
        for meshes, team in self._teams.items():
            # Tensors with chunks of their own are on no mesh, so their ranks are not known.
            if () not in (*meshes, *put.meshes) and team.is_apart_from(teams[0]):
                teams.append(team)
        return teams

    def refuse(self, put: Put, origin: int) -> None:
        """Mark a refused rank as failed, and keep its origin, which it sends only once."""
        progress = self._progress(put.writer)
        progress.failed = True
        if origin and put.meshes is not None:
            self.has_origins = True
            progress.origins = {**(progress.origins or {}), put.meshes: origin}

    def fail(self, writer: Writer, number: int | None, is_part: bool) -> None:
        """Let a writer use `number` again. If it put a part, its next put needs `version=`."""
        progress = self._progress(writer)
        progress.failed |= is_part
        if progress.newest == number:
            progress.newest -= 1  # a retry may carry this number

    def publish(self, number: int, record: Record) -> None:
        self._published[number] = record
        if len(self._published) > CHECKED_LAG:
            del self._published[next(iter(self._published))]

    def lose(self, number: int) -> None:
        """Record that another job published `number`, so this job's parts are not replicas."""
        self._begun.pop(number, None)

    def give_up(self, number: int, newest: int) -> None:
        """Record that this job's parts of `number` were dropped, so that the rest are refused."""
        self._given_up = (*(given_up for given_up in self._given_up if given_up > newest), number)

    def ban(self, number: int, reason: str) -> None:
        """Record that this job's parts of `number` contradict each other."""
        self._published.pop(number, None)
        self._refused.setdefault(number, reason)
        if len(self._refused) > MAX_LAG:
            del self._refused[min(self._refused)]

    def reason_against(self, number: int) -> str | None:
        return self._refused.get(number)

    def last_begun(self, writer: Writer) -> int:
        return self._progress(writer).newest

    def gave_up(self, number: int) -> bool:
        return number in self._given_up

    def began(self, number: int) -> bool:
        return number in self._begun

    def remembers(self, number: int) -> bool:
        return number in self._published

    def published(self, number: int) -> Record | None:
        """Return what this job published as `number`, or the oldest kept if that is forgotten."""
        if self._has_forgotten(number):
            number = next(iter(self._published))
        return self._published.get(number)

    def _has_forgotten(self, number: int) -> bool:
        return len(self._published) == CHECKED_LAG and number < next(iter(self._published))

    def _is_alone(self, put: Put) -> bool:
        return put.meshes == UNSHARDED and self._writers.keys() <= {put.writer}

    def _origin(self, put: Put) -> int:
        progress = self._writers.get(put.writer)
        if progress is None or progress.origins is None or put.meshes is None:
            return 0
        return progress.origins.get(put.meshes, 0)

    def _progress(self, writer: Writer) -> _Progress:
        return self._writers.get(writer) or self._writers.setdefault(writer, _Progress())


def _after_failure(key: str, writer: Writer) -> str:
    return (
        f"{label(key)}: an earlier put by rank {writer.rank} failed or was cancelled, so the store "
        "cannot tell whether this one is a retry or the next step. Pass version= on every rank. "
        "Deleting the key also clears this, but drops all its versions."
    )


def reused(key: str, version: int, highest: int) -> ConflictError:
    return ConflictError(
        f"{label(key)}: version={version} is reused or lowered, as the key has reached {highest}. "
        "Pass a higher version. To roll back, delete the key first, which drops all its versions."
    )
