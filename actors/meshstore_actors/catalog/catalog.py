"""The catalog: which versions each key has, and when a new one becomes visible.

Many ranks put one value, each in its own time and with no collective between them. Any of them may
be slow, die or retry, and readers keep asking meanwhile. The catalog decides which puts belong
together and when they add up to a whole. It does no I/O, and holds no bytes but those of small
values (see `extents.py`).

The invariant is that readers see only complete versions. A version is published once its *parts*
(what each rank put) cover every element of every entry, and all the ranks that it waits for have
put: `writers` of them, or those that `teams.py` expects. From then on its contents never change,
and its bytes are not freed while a get reads them.

A rank's put takes three steps. `begin` gives it a version number and checks that it fits the other
parts. The rank then writes its bytes to a volume. `commit` adds the part to a *pending* version,
and publishes that if it is complete. Publishing drops the pending versions with lower numbers, and
the published ones beyond `keep` that are not pinned. A value that is complete by itself and has no
`version=` skips `begin` and goes through `put_whole`.

Say a key is at version 1, and four ranks put an (8, 4) DTensor on a 2x2 mesh with placements
(Replicate, Shard(0)). Ranks 0 and 2 hold rows 0:4, and ranks 1 and 3 hold rows 4:8:

    call                   elements missing   readers get   what else happens
    rank 0 begins          32                 version 1     it draws number 2 for its job
    rank 0 commits         16                 version 1     version 2 is pending
    rank 2 does both       16                 version 1     its rows are kept as a second copy
    rank 1 does both       0                  version 2     version 1's extents are freed
    rank 3 begins          0                  version 2     it is told to write nothing

Rank 3 is a *late replica*. Its put still counts as version 2, so that its next put joins version 3
along with the others.

Had rank 3 brought a new entry, or other bytes under a name that the version has, then the version
would not be what the job holds. Such a version is *refused*: it is dropped if it is pending, and
withdrawn if it has appeared, and every later part of it raises.

Two more rules cover faults:

- A part counts only while its bytes can be read. If its volume is lost or down, the pending version
  waits for a replica, a retry or that volume, and the previous version stays.
- A job is alive while a session that has begun a put for it is open. A dead job's pending versions
  are dropped when a live job needs their memory or their key, and no sooner, because one rank may
  put and exit before the next has even connected.

Every method either succeeds, or raises and changes nothing, except that a `RefusedError` comes
after the refusal. The controller then collects the effects: `extent_table.take_freed()` lists the
extents that volumes may reuse, and `take_changed()` the keys whose waiters must be woken.
"""

from collections import OrderedDict
from collections.abc import Collection, Container, Sequence
from fnmatch import fnmatchcase
from itertools import compress
from typing import NamedTuple

from meshstore_core.errors import ConflictError, StoreFullError, VolumeLostError
from meshstore_core.limits import MAX_KEYS, MAX_PENDING_VERSIONS
from meshstore_core.messages.records import PartInfo, StoredBytes, Writer
from meshstore_core.messages.to_controller import Digests, Numbered, Put, PutItem
from meshstore_core.schema import Schema, label

from .admission import Slot, admit, check_claims, is_bystander
from .coverage import Published
from .extents import ExtentTable
from .numbering import MAX_JOBS, Job, Record
from .schemas import SchemaTable
from .versions import Key, Part, Pending, Version, is_ready, link_batch, no_such_key

MAX_DELETED = 16_384  # keys whose last versions are remembered, for readers that wait on them


class RefusedError(ConflictError):
    """The put's version can never appear. The put itself did not fail, and counts as its step."""


class Deleted(NamedTuple):
    """What is remembered of a deleted key, so that a waiting reader can tell a rollback."""

    kept: range  # from the oldest to the newest version that it had when it was last deleted
    reached: int  # the highest version that it had before any of its deletes


class BegunPut(NamedTuple):
    """A put that has begun, with all that `commit` needs to finish it."""

    session: str
    put: Put
    slots: list[Slot]
    numbered: Numbered


class Catalog:
    """All the keys of a store.

    A key's *generation* is a number that changes when the key is deleted and put again. It tells
    apart two versions that have the same key and number. A `Key` of generation 0 is a draft that is
    not in `keys` yet, so that a refused put need not leave a key behind.
    """

    def __init__(self) -> None:
        self.schemas = SchemaTable()
        self.extent_table = ExtentTable()
        self.keys: dict[str, Key] = {}
        self.deleted: OrderedDict[str, Deleted] = OrderedDict()
        self.published = 0
        self.failures = 0
        self._generations = 0
        self._members: dict[str, set[str]] = {}  # the open sessions of each live job
        self._pending: dict[Pending, None] = {}  # an ordered set, over all keys
        self._changed: list[str] = []
        self._pinned_after_delete: dict[str, list[Version]] = {}

    # Putting

    def begin(self, put: Put, session: str) -> BegunPut:
        """Give each value of a put its version number, and check that it may join."""
        name, slots = put.writer.job, list[Slot]()
        for item, schema in zip(put.items, self._schemas(put), strict=True):
            key = self.keys.get(item.key) or Key(item.key, 0)
            job = key.jobs.get(name) or Job()
            number = job.number(key.name, put, key.reached)
            if put.origins or job.has_origins:
                job.check_origin(key.name, put, number, _origin(put, len(slots)))
            if number is None:
                number = self._unused(key, name)
            slots.append(Slot(key, number, item, schema))
        numbered = Numbered([], admit(self.keys, put, slots), [], _notice(put, slots[0]))
        # All checks have passed. Only from here on does anything change.
        self._members.setdefault(name, set()).add(session)
        for index, (key, number, _, _) in enumerate(slots):
            key.is_cache = put.is_cache
            numbered.versions.append(number)
            numbered.generations.append(key.generation or self._register(key).generation)
            self._job(key, name).begin(put, number, _origin(put, index))
        if put.peers is not None and not is_bystander(put, slots):
            slots[0].key.job(name).enlist(put)
        return BegunPut(session, put, slots, numbered)

    def commit(
        self, begun: BegunPut, stored: list[StoredBytes | None], digests: Sequence[Digests] = ()
    ) -> None:
        """Add the written bytes to their pending versions, and publish those that are complete.

        `stored` has None for each value that the writer was told not to write.
        """
        session, put, slots, _ = begun
        digests = digests or [{}] * len(slots)
        wanted = admit(self.keys, put, slots)
        self._check_stored(put, stored)
        if not is_bystander(put, slots):
            self._check_version(put, slots, digests)
        joined = []
        for slot, is_wanted, written, claimed in zip(slots, wanted, stored, digests, strict=True):
            if written is not None and is_wanted:
                self._join(session, put, slot, written, claimed)
            elif written is not None:
                self.extent_table.free(written.locations)
            pending = slot.key.pending.get((put.writer.job, slot.number))
            if pending is not None:
                pending.heard.add(put.writer.rank)
                pending.teams.update(slot.key.job(put.writer.job).teams(put))
                joined.append(pending)
        for batch in (
            [link_batch(joined)] if put.meshes is not None else [[member] for member in joined]
        ):
            self._publish_if_ready(batch)

    def put_whole(self, put: Put, stored: list[StoredBytes | None]) -> list[int]:
        """Publish values that are complete by themselves, and return their version numbers."""
        schemas = self._schemas(put)
        self._check_stored(put, stored)
        numbers = []
        for item, schema, written in zip(put.items, schemas, stored, strict=True):
            assert written is not None
            key = self.keys.get(item.key) or self._register(Key(item.key, 0))
            key.is_cache = put.is_cache
            number = self._unused(key, put.writer.job)
            parts = (self._part(put, item, schema, written),)
            self._publish(key, put.writer.job, number, parts, put.keep)
            numbers.append(number)
        return numbers

    def refuse(self, put: Put) -> None:
        """Record that `begin` raised for this put, so that its rank counts as having failed."""
        for index, item in enumerate(put.items):
            job = self._job(self.key(item.key), put.writer.job)
            job.refuse(put, _origin(put, index))
            if None not in item.coordinates:
                job.enlist(put)  # or the other stages would make a version without this one

    def fail(self, writer: Writer, key: Key, number: int | None, is_part: bool) -> None:
        """Record that a writer's put failed. See `Job.fail`."""
        self._job(key, writer.job).fail(writer, number, is_part)

    def key(self, name: str) -> Key:
        """Find or create a key to record a failure in. At `MAX_KEYS`, a new one is not kept."""
        key = self.keys.get(name) or Key(name, 0)
        return self._register(key) if len(self.keys) < MAX_KEYS else key

    def delete(self, names: list[str], missing_ok: bool) -> list[int]:
        """Delete keys, and return the indices in `names` of those that existed."""
        for name in names:
            if not missing_ok and name not in self.keys:
                raise no_such_key(name)
        existing = [index for index, name in enumerate(names) if name in self.keys]
        for name in names:
            key = self.keys.pop(name, None)
            if key is None:
                continue
            for job_name, job in key.jobs.items():
                numbers = {number for owner, number in key.pending if owner == job_name}
                if job_name in self._members and job.is_mid_step(numbers):
                    self.key(name).job(job_name).is_cut_off = True
            for pending in list(key.pending.values()):
                self._drop_pending(pending)
            for version in key.versions:
                if version.pins:
                    self._pinned_after_delete.setdefault(name, []).append(version)
                else:
                    self._drop(version)
            if key.versions:
                self._remember_deleted(key)
            self._changed.append(name)
        return existing

    # Jobs and volumes that come and go

    def leave(self, job: str, session: str) -> None:
        """Take a closed session out of a job. The job ends with its last session."""
        members = self._members.get(job, set())
        members.discard(session)
        if not members:
            self.end_job(job)

    def end_job(self, job: str) -> None:
        self._members.pop(job, None)

    def make_room(self, under_way: Collection[BegunPut]) -> None:
        """Drop dead jobs' pending versions and idle caches, except what a running put will join."""
        joining = {
            slot.key.pending.get((begun.put.writer.job, slot.number))
            for begun in under_way
            for slot in begun.slots
        }
        for pending in list(self._pending):
            batch = pending.batch or (pending,)
            if pending in self._pending and all(
                member not in joining and self._is_abandoned(member) for member in batch
            ):
                self._give_up(pending)
        written = {slot.key for begun in under_way for slot in begun.slots}
        caches = [key for key in self.keys.values() if key.is_cache and key not in written]
        idle = [key for key in caches if not key.pending and not key.is_pinned]
        self.delete([key.name for key in idle], missing_ok=False)

    def recount(self) -> None:
        """Check the pending versions again after a volume was lost, went down or came back."""
        regained = []
        for pending in self._pending:
            away = list(pending.unreachable)
            for writer in pending.recount(self.extent_table):
                self.fail(writer, pending.key, pending.number, False)  # so that it may retry
            if any(writer in pending.parts for writer in away):
                regained.append(pending)
        checked: set[Pending] = set()
        for pending in regained:
            if pending in self._pending and pending not in checked:
                batch = list(pending.batch or (pending,))
                checked.update(batch)
                self._publish_if_ready(batch)

    # Reading

    def find(self, name: str, number: int | None) -> Version:
        """Return a version of a key, or its newest. A pinned one outlasts the key's deletion."""
        key = self.keys.get(name)
        version = key.find(number) if key else None
        for pinned in self._pinned_after_delete.get(name, ()):
            if pinned.number == number:
                if version is not None:
                    raise ConflictError(
                        f"{label(name)}: version {number} is ambiguous, as the key was deleted "
                        "and put again while that version was pinned. Release the pin to read "
                        "the new one."
                    )
                version = pinned
        if version is None:
            raise key.not_found(number) if key else no_such_key(name)
        return version

    def candidates(self, name: str, number: int | None) -> list[Version]:
        """Return the versions that `name` could refer to.

        If `name` is a key, that is its own version. Otherwise "a/b/c" may mean an entry of the key
        "a" or of the key "a/b", and the client looks in each.
        """
        key = self.keys.get(name)
        if number is None and key is not None and key.versions:
            return key.versions[-1:]
        is_key = key is not None and (key.versions or key.pending or key.refusal)
        is_pinned = any(old.number == number for old in self._pinned_after_delete.get(name, ()))
        if not is_key and not is_pinned:
            parents = [name[:end] for end, char in enumerate(name) if char == "/"]
            known = [self.keys[parent] for parent in parents if parent in self.keys]
            if numbered := [version for key in known if (version := key.find(number))]:
                return numbered
            if known:
                raise known[-1].not_found(number)
        return [self.find(name, number)]

    def exists(self, name: str) -> bool:
        return name in self.keys and bool(self.keys[name].versions)

    def unused_version(self, name: str) -> int:
        key = self.keys.get(name) or Key(name, 0)
        return max(0, key.reached, *(job.highest for job in key.jobs.values())) + 1

    def names(self, prefix: str | None, pattern: str | None, pending: bool = False) -> list[str]:
        names = [
            name for name, key in self.keys.items() if key.versions or (pending and key.pending)
        ]
        if prefix is not None:
            below = (prefix,) if prefix.endswith((".", "/")) else (prefix + ".", prefix + "/")
            names = [name for name in names if name == prefix or name.startswith(below)]
        if pattern is not None:
            names = [name for name in names if fnmatchcase(name, pattern)]
        return sorted(names)

    def unpin(self, version: Version) -> None:
        version.pins -= 1
        if version.dropped:  # it was withdrawn
            return
        key = self.keys.get(version.key)
        if key is not None and key.generation == version.generation:
            self._trim(key)
        elif not version.pins:
            self._pinned_after_delete[version.key].remove(version)
            if not self._pinned_after_delete[version.key]:
                del self._pinned_after_delete[version.key]
            self._drop(version)

    def end_read(self, version: Version) -> None:
        """End one get's hold on a version, and free its bytes if it was dropped meanwhile."""
        version.readers -= 1
        if version.dropped:
            self._drop(version)

    def take_changed(self) -> list[str]:
        """Return the keys that were published or deleted since the last call."""
        changed, self._changed = self._changed, []
        return changed

    # Checks

    def _schemas(self, put: Put) -> list[Schema]:
        """Return each value's schema. Raise if the put would take the store past `MAX_KEYS`."""
        if len(self.keys) + len(put.items) > MAX_KEYS:
            new = [item.key for item in put.items if item.key not in self.keys]
            if new and len(self.keys) + len(new) > MAX_KEYS:
                raise StoreFullError(
                    f"{label(new[0])}: a store holds at most {MAX_KEYS:,} keys. Delete some, or "
                    "put related tensors as one state dict."
                )
        if not put.definitions:
            return [self.schemas[item.schema] for item in put.items]
        known = self.schemas.define_all(put.definitions, {item.schema for item in put.items})
        return [known[item.schema] for item in put.items]

    def _check_stored(self, put: Put, stored: list[StoredBytes | None]) -> None:
        """Strike out the locations that can no longer be used. Raise if a value has none left."""
        extent_table = self.extent_table
        for item, written in zip(put.items, stored, strict=True):
            if written is not None and written.nbytes and written.inline is None:
                written.locations = extent_table.usable(written)
                if not written.locations or (
                    extent_table.down and not extent_table.is_reachable(written)
                ):
                    raise VolumeLostError(f"{label(item.key)}: its volume was lost during the put")

    def _check_version(self, put: Put, slots: list[Slot], digests: Sequence[Digests]) -> None:
        """Refuse the put's versions if it contradicts them. Raise if they are or were refused."""
        if any(self.keys.get(slot.key.name) is not slot.key for slot in slots):
            # Only the keys that were not deleted during the put still matter.
            kept = [self.keys.get(slot.key.name) is slot.key for slot in slots]
            slots, digests = list(compress(slots, kept)), list(compress(digests, kept))
        for key, number, _, _ in slots:
            job = key.job(put.writer.job)
            if reason := job.reason_against(number):
                raise self._refuse(put, slots, reason)
            if put.version is None and len(teams := job.teams(put)) > 1:
                reason = _apart(key.name, put.writer.rank, min(teams[1].ranks))
                self._withdraw(key, put.writer.job, [key.newest], reason)
                raise self._refuse(put, slots, reason)
        try:
            check_claims(put, slots, digests)
        except ConflictError as error:
            # Writers outside any job may be strangers to the version that has their number.
            if not put.writer.job and any(slot.number <= slot.key.reached for slot in slots):
                raise
            raise self._refuse(put, slots, str(error)) from None

    def _unused(self, key: Key, asker: str) -> int:
        """Return the next version number: above the key's, and above all that live jobs began."""
        highest = max(key.reached, 0)
        for name, job in key.jobs.items():
            if job.highest > highest and (name == asker or name in self._members):
                highest = job.highest
        return highest + 1

    def _is_abandoned(self, pending: Pending) -> bool:
        members = self._members.get(pending.job)
        # All writers outside any job share the job name "". So a version of theirs is abandoned
        # once its own writers have left, even if other such writers are connected.
        return not members or (not pending.job and pending.sessions.isdisjoint(members))

    # Transitions

    def _register(self, key: Key) -> Key:
        if not key.generation:
            self._generations += 1
            key.generation = self._generations
            self.keys[key.name] = key
        return key

    def _job(self, key: Key, name: str) -> Job:
        """Return a job's history with a key, and forget dead jobs if the key has too many."""
        if len(key.jobs) >= MAX_JOBS and name not in key.jobs:
            waiting = {pending.job for pending in key.pending.values()}
            dead = [
                known_job
                for known_job in key.jobs
                if known_job not in self._members and known_job not in waiting
            ]
            for dead_job in dead[: len(key.jobs) + 1 - MAX_JOBS]:
                del key.jobs[dead_job]
        return key.job(name)

    def _part(self, put: Put, item: PutItem, schema: Schema, stored: StoredBytes) -> Part:
        self.extent_table.claim(stored)
        return Part(PartInfo(put.writer.rank, schema.digest, item.coordinates), schema, stored)

    def _join(
        self, session: str, put: Put, slot: Slot, stored: StoredBytes, digests: Digests
    ) -> None:
        """Add one part to its pending version, which is created if this is its first part."""
        key, number, item, schema = slot
        job = put.writer.job
        pending = key.pending.get((job, number))
        if pending is None:
            # One job may have only half this many, so earlier runs must have left the rest.
            if len(key.pending) >= 2 * MAX_PENDING_VERSIONS:
                others = [other for other in key.pending.values() if other.job != job]
                self._give_up(next(filter(self._is_abandoned, others), others[0]))
            pending = key.pending[job, number] = Pending(key, job, number, key.new_coverage(schema))
            self._pending[pending] = None
            pending.replicas.add(slot.claim(put, digests))
        part = self._part(put, item, schema, stored)
        if put.peers is not None and (replica := pending.take_replica(put.writer, part)):
            self.extent_table.free(replica.stored.locations)
        pending.add(put.writer, part, item.meshes)
        pending.writers = max(pending.writers, put.writers or 0)
        pending.keep = max(pending.keep, put.keep)
        if not job:
            pending.sessions.add(session)

    def _refuse(self, put: Put, slots: list[Slot], reason: str) -> RefusedError:
        """See to it that no reader takes the put's versions from now on, and return its error."""
        name = put.writer.job
        for key, number, _, _ in slots:
            job = key.job(name)
            pending = key.pending.get((name, number))
            for member in list(pending.batch or (pending,)) if pending else ():
                self._ban(member.key, name, member.number, reason)
                self._drop_pending(member)
            if job.reason_against(number) is None:
                # The later versions that appeared without this rank are as likely to be wrong.
                later = range(job.last_begun(put.writer) + 1, key.reached + 1)
                self._withdraw(key, name, later, reason)
                self._withdraw(key, name, [number], reason)
                self._ban(key, name, number, reason)
        return RefusedError(_refusal(slots[0].number, reason))

    def _withdraw(self, key: Key, job: str, numbers: Container[int], reason: str) -> None:
        """Drop those of a job's published versions that have these numbers, even if pinned."""
        for version in list(key.versions):
            if version.job == job and version.number in numbers:
                key.versions.remove(version)
                self._drop(version)
                self._ban(key, job, version.number, reason)

    def _ban(self, key: Key, job: str, number: int, reason: str) -> None:
        key.job(job).ban(number, reason)
        if number > key.newest:
            key.refusal = _refusal(number, reason)

    def _publish_if_ready(self, batch: list[Pending]) -> None:
        if is_ready(batch):
            for pending in batch:
                # Publishing a later version in this batch may have dropped this one.
                if pending in self._pending:
                    self._publish_pending(pending)

    def _publish_pending(self, pending: Pending) -> None:
        key, number = pending.key, pending.number
        parts = sorted(pending.parts.values(), key=lambda part: part.source.rank)
        pending.parts = {}  # the version takes them over, so they must not be freed
        self._drop_pending(pending)
        record = Record(Published(pending.coverage.schemas), pending.replicas)
        key.job(pending.job).publish(number, record)
        # The next version reuses the grouping of names, unless it is mostly of old schemas.
        name_groups = pending.coverage.name_groups
        is_stale = len(name_groups.members) > 2 * len(pending.coverage.schemas) + 16
        key.name_groups = None if is_stale else name_groups
        self._publish(key, pending.job, number, tuple(parts), pending.keep)

    def _publish(self, key: Key, by: str, number: int, parts: tuple[Part, ...], keep: int) -> None:
        key.versions.append(Version(key.name, key.generation, number, parts, by))
        key.keep, key.reached, key.refusal = keep, number, ""
        self.published += 1
        if key.jobs:
            self._overtake(key, by, number)
        self._trim(key)
        self._changed.append(key.name)

    def _overtake(self, key: Key, by: str, number: int) -> None:
        """Drop the pending versions that are obsolete now that job `by` has published `number`."""
        for name, job in key.jobs.items():
            if name != by:
                job.lose(number)
        for pending in list(key.pending.values()):
            if pending not in self._pending:
                continue  # it was dropped along with its batch
            if pending.number <= number:
                self._drop_pending(pending)
            elif pending.job != by and pending.job not in self._members:
                self._give_up(pending)

    def _trim(self, key: Key) -> None:
        """Drop the versions beyond `keep` that are not pinned."""
        if key.keep == 1 and len(key.versions) == 2:  # the usual case, and much of a batch's cost
            if not key.versions[0].pins:
                self._drop(key.versions.pop(0))
        elif len(key.versions) > key.keep:
            for version in key.surplus(self.extent_table.losses):
                if not version.pins:
                    key.versions.remove(version)
                    self._drop(version)

    def _remember_deleted(self, key: Key) -> None:
        earlier = self.deleted.pop(key.name, None)
        reached = max(key.newest, earlier.reached) if earlier else key.newest
        self.deleted[key.name] = Deleted(range(key.versions[0].number, key.newest + 1), reached)
        if len(self.deleted) > MAX_DELETED:
            self.deleted.popitem(last=False)

    def _drop(self, version: Version) -> None:
        """Free a version's bytes. If a get is reading them, `end_read` does so later."""
        version.dropped = True
        if not version.readers:
            for part in version.parts:
                self.extent_table.release(part.stored)

    def _give_up(self, pending: Pending) -> None:
        """Drop a pending version that could still have been completed, and its whole batch."""
        for member in list(pending.batch or (pending,)):
            if member.job:  # writers outside any job may simply put that version again
                member.key.job(member.job).give_up(member.number, member.key.reached)
            self._drop_pending(member)

    def _drop_pending(self, pending: Pending) -> None:
        del pending.key.pending[pending.job, pending.number], self._pending[pending]
        if pending.batch is not None:
            del pending.batch[pending]
            pending.batch = None
        for part in (*pending.parts.values(), *pending.unreachable.values()):
            self.extent_table.free(part.stored.locations)


def _origin(put: Put, index: int) -> int:
    return put.origins[index] if put.origins else 0


def _notice(put: Put, slot: Slot) -> str:
    """Tell a state dict's writer if it has left two versions behind, as a rank may have stopped."""
    if put.peers is None or len(slot.key.pending) < 2:
        return ""
    earlier = [n for job, n in slot.key.pending if job == put.writer.job and n < slot.number]
    if len(earlier) < 2 or slot.key.pending[put.writer.job, min(earlier)].has_heard_all:
        return ""
    return (
        f"{slot.key.obstacle(min(earlier))} If they no longer put it, and the other ranks hold the "
        "whole value, pass the number of those as writers=."
    )


def _apart(key: str, rank: int, other: int) -> str:
    return (
        f"{label(key)}: ranks {other} and {rank} put state dicts that are sharded in different "
        "ways, so one would replace the other. If they are stages of one model, pass writers=N on "
        "all N ranks. If the later one is meant to replace the other, delete the key first."
    )


def _refusal(number: int, reason: str) -> str:
    return f"{reason} Version {number} is refused on all ranks; do not put that step again."
