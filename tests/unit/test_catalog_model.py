"""The catalog against the promises that the manual makes, under seeded random traffic and faults.

The model is the users' view, and knows nothing of sequences, name groups or pending versions.
Each rank knows which step it is really at, and writes that into real arenas. After every event the
model reads what a reader would get, and asks four things:

- Is each version right? One step of one job, every element, and readable when it appeared.
- Is it what all ranks hold? A step in which a rank brings another value, or a late entry, must not
  stay, and a state dict must wait for every rank that has put it before.
- Is anything owed? A step whose parts can all be read must have appeared.
- Is each refusal, each dropped version and each extent in use accounted for?

A twin of the controller is fed the same events, and must never differ from it after a restart.
"""

import itertools
import pickle
import random
from collections import Counter, defaultdict
from types import SimpleNamespace

import pytest
from msgspec import msgpack

from meshstore import ConflictError, NotFoundError, StoreError
from meshstore._tensors.client import stores
from meshstore._tensors.put import origins
from meshstore_actors.catalog.catalog import RefusedError
from meshstore_actors.catalog.state import Close, Copied, Event, Fence, Lose, Silence, State
from meshstore_actors.volume.arena import Arena
from meshstore_core.errors import VolumeLostError
from meshstore_core.messages.records import (
    Endpoint,
    ExtentRef,
    MeshRanks,
    StoredBytes,
    VolumeInfo,
    Writer,
)
from meshstore_core.messages.to_controller import (
    UNSHARDED,
    Abort,
    Begin,
    Commit,
    Delete,
    EndJob,
    Hello,
    Join,
    Lookup,
    MakeRoom,
    Pin,
    Put,
    PutItem,
    Unpin,
)
from meshstore_core.regions import Layout, Step, box_region
from meshstore_core.schema import Entry, Group, Kind, Schema

SEEDS, ACTIONS = 80, 160
KEYS = ("a", "b")
SIZE = 6  # elements in each value
NBYTES = 64
MAX_LEAD = 4  # of one rank over another, in steps

decode = msgpack.Decoder(Event).decode


class Record(SimpleNamespace):
    """A job, rank, put, part or version of the model. Two are equal only if they are one."""

    __eq__, __hash__ = object.__eq__, object.__hash__


def schema_of(layout, mesh=None, has_extra=False):
    entries = [Entry((), int(Kind.DICT), 0), Entry(("w",), 0, 0)]
    entries += [Entry(("lr",), int(Kind.OBJECT), 0)]
    entries += [Entry(("extra",), int(Kind.OBJECT), 1)] * has_extra
    return Schema(entries, [Group("float32", 4, layout, mesh, 1)])


def halves(rank, has_extra):
    layout = Layout((SIZE,), (2,), (Step(0, 0),))
    return schema_of(layout, 0, has_extra), ((rank,),), range(3 * rank, 3 * rank + 3)


def hsdp(rank, has_extra):
    layout, half = Layout((SIZE,), (2, 2), (Step(1, 0),)), rank % 2
    return schema_of(layout, 0, has_extra), (divmod(rank, 2),), range(3 * half, 3 * half + 3)


def slices(rank, has_extra):
    start, stop = [(0, 1), (1, SIZE), (0, 1)][rank]
    layout = Layout((SIZE,), box=box_region([start], [stop - start]))
    return schema_of(layout, None, has_extra), (), range(start, stop)


def ddp(rank, has_extra):
    return schema_of(Layout((SIZE,)), None, has_extra), (), range(SIZE)


WHOLE = schema_of(Layout((SIZE,)))
# How a job shards: a function of the rank, the number of ranks, and the mesh's shape.
SHARDINGS = [(halves, 2, (2,)), (hsdp, 4, (2, 2)), (hsdp, 4, (2, 2)), (slices, 3, ()), (ddp, 3, ())]


def answer(state, session, encoded):
    try:
        return state.apply(session, decode(encoded))
    except StoreError as error:
        return error


def summary(state):
    revision = state.catalog.extent_table.revision
    return {
        name: (
            [(version.manifest(revision), version.pins) for version in key.versions],
            {at: pending.stat() for at, pending in key.pending.items()},
        )
        for name, key in state.catalog.keys.items()
    }


class World:
    def __init__(self, seed, store_name):
        self.random, self.store_name = random.Random(seed), store_name
        self.fresh = itertools.count(1).__next__
        self.seen = Counter()  # the situations that came up
        self.room = self.random.choice([6, 10, 1000])  # extents in a volume
        self.replicas = self.random.choice([1, 1, 2])
        self.jobs, self.puts = [], []
        self.start_store()
        self.jobs += [self.new_job(), self.new_job()]

    # The controller and the volumes

    def start_store(self):
        self.state, self.twin, self.events = State(), State(), []
        self.secret = b"%d" % self.fresh()
        self.arenas, self.down, self.memory = {}, set(), {}
        self.holds = []  # pins and reads
        self.forget_keys()
        for session in ["other", *(rank.session for job in self.jobs for rank in job.ranks)]:
            self.apply(Hello(session), session)
        for _ in range(3):
            self.add_volume()

    def forget_keys(self):
        self.era = self.fresh()
        self.versions = {name: [] for name in KEYS}  # as readers have seen them
        self.keep = dict.fromkeys(KEYS, 1)
        self.numbers = {}  # by key, job and step: what its ranks were told
        self.accepted = defaultdict(list)  # by the same: the parts whose puts returned
        self.committed = defaultdict(list)  # by the same: those puts, even if they wrote nothing
        self.refused = set()  # of the same
        self.reached = dict.fromkeys(KEYS, -1)
        self.teams = defaultdict(set)  # by job: the ranks that have tried to put

    def apply(self, event, session=""):
        self.events.append(record := (session, msgpack.encode(event)))
        result = answer(self.state, *record)
        assert repr(answer(self.twin, *record)) == repr(result)
        self.free()
        if isinstance(result, StoreError):
            raise result
        return result

    def free(self):
        for volume, extents in self.state.catalog.extent_table.take_freed().items():
            assert not any(self.arenas[volume].find(each).freed for each in extents)
            self.arenas[volume].free(extents)

    def add_volume(self):
        self.arenas[new := self.fresh()] = Arena(1 << 20)
        self.apply(Join(VolumeInfo(new, 0, "", "", 0, Endpoint("", ""), 0)))

    def up(self):
        return [volume for volume in self.arenas if volume not in self.down]

    def address(self, at):
        return at.volume, self.arenas[at.volume].find(at.extent).offset

    def write(self, part, volumes):
        places = [ExtentRef(each, self.arenas[each].allocate([NBYTES])[0]) for each in volumes]
        self.memory.update(dict.fromkeys(map(self.address, places), part))
        part.places += places
        return places

    def left(self, places):
        return [at for at in places if at.volume in self.arenas]

    def is_readable(self, part):
        return any(at.volume not in self.down for at in self.left(part.places))

    def release(self, places):
        for at in self.left(places):
            self.arenas[at.volume].release([at.extent])

    def audit(self):
        for volume, arena in self.arenas.items():
            idle = [each for each, extent in arena.extents.items() if not extent.holds]
            if orphans := self.state.catalog.extent_table.orphans(volume, idle):
                self.apply(Fence(volume, orphans))

    def find_room(self, parts):
        """Writes the parts to some volumes, unless they are full of what live jobs need."""
        volumes = self.random.sample(self.up(), min(self.replicas, len(self.up())))

        def fits():
            return all(len(self.arenas[each].extents) + len(parts) <= self.room for each in volumes)

        if not fits():
            self.apply(MakeRoom(), "other")
            self.check_extents(dead_jobs_may_hold=False)
            self.seen["room made" if fits() else "full"] += 1
            if not fits():
                return False
        for part in parts:
            self.write(part, volumes)
        return True

    # Writers

    def new_job(self):
        share, size, mesh = self.random.choice(SHARDINGS)
        job = Record(name=f"job-{self.fresh()}", share=share, mesh=mesh, explicit={})
        job.keys = self.random.choice([("a",), ("a",), ("b",), KEYS])
        job.writers = self.random.choice([None, None, size])
        job.is_state_dict = not job.writers and (share is ddp or self.chance(0.4))
        if job.is_state_dict:
            job.keys = job.keys[:1]
        job.keep = self.random.choice([1, 1, 2, 3])
        job.has_extra = self.random.random() < 0.3  # an entry that only rank 0 brings
        job.has_left = job.is_apart = False
        job.ranks = [
            Record(job=job, rank=rank, writer=Writer(job.name, rank), session=f"{job.name}/{rank}")
            for rank in range(size)
        ]
        for rank in job.ranks:
            rank.step, rank.has_failed, rank.is_member, rank.last = 1, False, False, None
            self.apply(Hello(rank.session), rank.session)
        return job

    def is_alive(self, job):
        return any(rank.is_member for rank in job.ranks)

    def newest(self, name):
        """The highest version that has appeared, even if it was withdrawn."""
        return self.reached[name]

    def next_number(self, name, asker=None):
        taken = [
            number
            for (key, job, _), number in self.numbers.items()
            if key == name and (job is asker or self.is_alive(job))
        ]
        return max([0, self.newest(name), *taken]) + 1

    def begin(self, rank, step, version):
        job = rank.job
        has_extra = job.has_extra and rank.rank == 0
        schema, coordinates, cells = job.share(rank.rank, has_extra)
        meshes = (MeshRanks(job.mesh, 0, (2, 1)[-len(job.mesh) :]),) if job.mesh else ()
        items = [PutItem(name, schema.digest, coordinates, meshes) for name in job.keys]
        meshes = () if job.writers else (job.mesh,)
        request = Put(rank.writer, items, meshes, version, job.keep, job.writers, [schema.encoded])
        if job.is_state_dict:
            request.peers = ()
            request.meshes = UNSHARDED if job.share is ddp else meshes
            self.teams[job].add(rank.rank)
        request.origins = origins.origins_of(self.store_name, self.secret, request)
        put = Record(rank=rank, step=step, version=version, ticket=self.fresh(), era=self.era)
        put.has_extra, put.parts, put.has_failed = has_extra, [], False
        put.lr = 2 if self.chance(0.03) else 1
        try:
            numbered = self.apply(Begin(put.ticket, request), rank.session)
        except ConflictError as error:
            self.check_refusal(put, str(error))
            return self.abort(put)
        is_alone = job.share is ddp and self.teams[job] == {rank.rank}
        assert version is not None or not rank.has_failed or is_alone
        origins.note_begun(self.store_name, self.secret, request, numbered)
        put.numbers, put.wanted = numbered.versions, numbered.wanted
        told = [self.numbers.get((name, job, step)) for name in job.keys]
        if job.is_apart and told[0] and told != put.numbers:
            # A restart has parted it from its job. It need not meet them, but must join no other.
            step = put.step = step, *put.numbers
        for name, number in zip(job.keys, put.numbers, strict=True):
            expected = version or self.numbers.get((name, job, step)) or self.next_number(name, job)
            assert number == self.numbers.setdefault((name, job, step), number) == expected
        # A new store keeps no record of a failure in the old one, once it has let the rank go on.
        rank.has_failed &= version is None and request.origins is None
        rank.is_member, rank.last = True, put
        put.parts = [
            Record(key=name, job=job, step=step, rank=rank.rank, cells=cells, places=[])
            for name, is_wanted in zip(job.keys, put.wanted, strict=True)
            if is_wanted
        ]
        for part in put.parts:
            part.has_extra = has_extra
        self.puts.append(put)
        if not self.find_room(put.parts):
            return self.abort(put)
        return put

    def check_refusal(self, put, message):
        rank, job = put.rank, put.rank.job
        is_late = any(
            self.numbers.get((name, job, put.step), 1 << 60) <= self.newest(name)
            for name in job.keys
        )
        has_gone_on = any(put.version and put.version <= self.newest(name) for name in job.keys)
        reasons = {
            "failed or was cancelled": (rank.has_failed or job.is_apart) and not put.version,
            "store was restarted": job.is_apart,
            "reused or lowered": has_gone_on,
            "were dropped": job.has_left,
            "comes too late": is_late and (put.has_extra or len(job.keys) > 1),
            "differs between ranks": any(
                other.lr != put.lr
                for name in job.keys
                for other in self.committed[name, job, put.step]
            ),
        }
        [reason] = [words for words in reasons if words in message]
        assert reasons[reason], message
        self.seen[reason] += 1

    def check_refused_version(self, put, message):
        """The step is gone for good. So may be the job's later ones, which lack this rank."""
        job = put.rank.job
        if self.refused.isdisjoint((name, job, put.step) for name in job.keys):
            self.check_refusal(put, message)
        for name, number in zip(job.keys, put.numbers, strict=True):
            self.refused.add((name, job, put.step))
            left = [version.number for version in self.state.catalog.keys[name].versions]
            for version in list(self.versions[name]):
                part = version.parts[0]
                if part.job is job and version.number >= number and version.number not in left:
                    self.seen["withdrawn"] += 1
                    self.refused.add((name, job, part.step))
                    self.versions[name].remove(version)
                    version.is_withdrawn = True

    def forget_spare_replicas(self, put):
        """The store need not keep a state dict's part that others make up for."""
        name, job = put.rank.job.keys[0], put.rank.job
        parts = self.accepted[name, job, put.step]
        if put.numbers[0] > self.state.catalog.keys[name].reached and not job.has_left:
            spare = [p for p in parts if not all(map(self.holds_bytes, self.left(p.places)))]
            kept = [part for part in parts if part not in spare]
            if spare:
                self.seen["spare replica"] += 1
                assert self.is_whole(list(filter(self.is_readable, kept)), among=parts)
                assert min(part.rank for part in kept) < min(part.rank for part in spare)
            parts[:] = kept

    def commit(self, put):
        parts = iter(put.parts)
        stored = [StoredBytes(NBYTES, tuple(next(parts).places)) if w else None for w in put.wanted]
        job = put.rank.job
        digests = [{int(Kind.OBJECT): put.lr.to_bytes(8) * (1 + put.has_extra)}] * len(stored)
        try:
            for _ in range(2):  # as after a broken connection
                request = Commit(put.ticket, stored, digests=digests)
                assert self.apply(request, put.rank.session) == put.numbers
        except RefusedError as error:
            self.check_refused_version(put, str(error))
            return self.abort(put, has_failed=False)
        except VolumeLostError:
            assert not all(map(self.is_readable, put.parts))
            return self.abort(put)
        except ConflictError as error:
            self.check_refusal(put, str(error))
            return self.abort(put)
        self.puts.remove(put)
        for part in put.parts:
            self.release(part.places)
            if put.era == self.era:
                self.accepted[part.key, part.job, part.step].append(part)
        if put.era == self.era:
            for name in job.keys:
                assert (name, job, put.step) not in self.refused
                self.committed[name, job, put.step].append(put)
            if job.is_state_dict:
                self.forget_spare_replicas(put)

    def abort(self, put, is_heard=True, has_failed=True):
        rank = put.rank
        if is_heard:
            self.apply(Abort(put.ticket, rank.writer, list(rank.job.keys), True), rank.session)
        if put.era == self.era and has_failed:
            rank.has_failed = put.has_failed = True
            origins.note_failed(self.store_name, self.secret, rank.writer, list(rank.job.keys))
        if put in self.puts:
            self.puts.remove(put)
        for part in put.parts:
            self.release(part.places)
        self.audit()

    def disconnect(self, rank):
        self.apply(Close(), rank.session)
        self.holds = [hold for hold in self.holds if hold.session != rank.session]
        for put in [put for put in self.puts if put.rank is rank]:
            self.abort(put, is_heard=False)
        rank.is_member = False
        rank.job.has_left |= not self.is_alive(rank.job)

    def any_rank(self):
        return self.random.choice(self.random.choice(self.jobs).ranks)

    def line_up(self, job):
        """The ranks agree on a new step, whatever each has skipped."""
        step = max(rank.step for rank in job.ranks) + 1
        for rank in job.ranks:
            rank.step, rank.last = step, None
        return step

    # What can happen next

    def put_part(self):
        ranks = self.random.choice(self.jobs).ranks
        last = min(rank.step for rank in ranks) + self.random.choice([0, 0, 0, MAX_LEAD])
        rank = self.random.choice([rank for rank in ranks if rank.step <= last])
        step, rank.step = rank.step, rank.step + 1
        waiting = sum(len(key.pending) for key in self.state.catalog.keys.values())
        if waiting + len(self.puts) >= 15:  # the limits on pending versions have their own tests
            rank.step = step
        elif (put := self.begin(rank, step, rank.job.explicit.get(step))) and self.chance(0.8):
            self.commit(put)

    def finish_a_put(self):
        if self.puts:
            (self.commit if self.chance(0.9) else self.abort)(self.random.choice(self.puts))

    def retry(self):
        """A rank whose last part failed or was lost puts it again, under its number."""
        for rank in self.random.choice(self.jobs).ranks:
            put = rank.last
            if put and put not in self.puts and put.step == rank.step - 1 and put.era == self.era:
                is_lost = put.parts and not self.left(put.parts[0].places)
                if any((name, rank.job, put.step) in self.refused for name in rank.job.keys):
                    continue
                is_due = all(put.numbers[0] > self.newest(name) for name in rank.job.keys)
                may = len(set(put.numbers)) == 1 and is_due and not rank.job.has_left
                if may and (is_lost or put.has_failed):
                    self.seen["retry"] += 1
                    if again := self.begin(rank, put.step, put.numbers[0]):
                        self.commit(again)

    def go_on_with_a_version(self):
        job = self.random.choice(self.jobs)
        if any(rank.has_failed for rank in job.ranks) or self.chance(0.2):
            taken = [*self.numbers.values(), *job.explicit.values(), *map(self.newest, KEYS)]
            job.explicit[self.line_up(job)] = max(0, *taken) + 20

    def put_whole(self):
        name, keep = self.random.choice(KEYS), self.random.choice([1, 2])
        job = Record(keys=(name,), writers=None, keep=keep, ranks=[], is_state_dict=False)
        part = Record(key=name, job=job, step=0, rank=0, cells=range(SIZE), places=[])
        part.has_extra = False
        if self.find_room([part]):
            put = Put(Writer("other", 0), [PutItem(name, WHOLE.digest)], keep=keep)
            put.definitions = [WHOLE.encoded]
            number = self.numbers[name, job, 0] = self.next_number(name)
            commit = Commit(self.fresh(), [StoredBytes(NBYTES, tuple(part.places))], put)
            assert self.apply(commit, "other") == [number]
            self.release(part.places)
            self.accepted[name, job, 0].append(part)

    def delete(self):
        for _ in range(2):  # the second says that ranks which were a step apart have lined up
            self.apply(Delete(self.fresh(), list(KEYS), True), "other")
        self.forget_keys()
        for job in self.jobs:
            self.line_up(job)
            for rank in job.ranks:
                rank.has_failed = False

    def hold_the_newest(self):
        name, session, ticket = self.random.choice(KEYS), self.any_rank().session, self.fresh()
        is_pin, lookup = self.chance(0.5), Lookup(ticket, [name], None)
        reader = self.state.sessions[session]
        if not self.versions[name]:
            with pytest.raises(NotFoundError):
                self.apply(Pin(ticket, name, None), session) if is_pin else reader.read(lookup)
            return
        hold = Record(session=session, ticket=ticket, version=self.versions[name][-1], found=None)
        if is_pin:
            assert self.apply(Pin(ticket, name, None), session)[1] == hold.version.number
        else:
            [[hold.found]] = reader.read(lookup)
        self.holds.append(hold)

    def release_a_hold(self):
        if self.holds:
            hold = self.holds.pop(self.random.randrange(len(self.holds)))
            if hold.found is None:
                self.apply(Unpin(hold.ticket), hold.session)
            else:
                self.state.sessions[hold.session].end_read(hold.ticket)
                self.free()

    def reconnect(self):
        """One rank does, or all of a job, which then seems dead for a while."""
        ranks = self.random.choice(self.jobs).ranks
        for rank in ranks if self.chance(0.6) else [self.random.choice(ranks)]:
            self.disconnect(rank)
            self.apply(Hello(rank.session), rank.session)

    def replace_a_job(self):
        job = self.jobs.pop(self.random.randrange(len(self.jobs)))
        if any(put.rank.job is job for put in self.puts) or self.chance(0.7):
            for rank in job.ranks:
                self.disconnect(rank)
        else:  # its processes go on to something else
            self.apply(EndJob(job.name), job.ranks[0].session)
            for rank in job.ranks:
                rank.is_member = False
        job.has_left = True
        self.jobs.append(self.new_job())

    def replace_a_volume(self):
        del self.arenas[lost := self.random.choice(list(self.arenas))]
        self.down.discard(lost)
        self.apply(Lose(lost))
        self.add_volume()

    def cut_or_mend_a_link(self):
        volume = self.down.pop() if self.down else None
        if volume is None:
            self.down.add(volume := self.random.choice(list(self.arenas)))
        self.apply(Silence(volume, volume in self.down))

    def repair(self):
        parts = [part for parts in self.accepted.values() for part in parts]
        for part in parts if self.replicas > 1 else ():
            places = [at for at in self.left(part.places) if self.holds_bytes(at)]
            targets = [each for each in self.up() if all(at.volume != each for at in places)]
            if len(places) == 1 and targets and len(self.arenas[targets[0]].extents) < self.room:
                [copy] = self.write(part, targets[:1])
                self.apply(Copied([(places[0], copy)]))
                self.release([copy])
                if not self.holds_bytes(copy):
                    part.places.remove(copy)

    def restart_the_controller(self):
        if self.chance(0.5):
            self.state = pickle.loads(pickle.dumps(self.state))
        else:
            self.state = State()
            for record in self.events:
                answer(self.state, *record)
        for session in self.state.sessions.values():
            session.end_reads()
        self.state.catalog.extent_table.take_freed()
        self.holds = [hold for hold in self.holds if hold.found is None]
        self.audit()
        assert summary(self.twin) == summary(self.state)

    def restart_the_store(self):
        for put in list(self.puts):
            self.abort(put, is_heard=False)
        for job in self.jobs:
            job.is_apart = True
            for rank in job.ranks:
                rank.is_member, rank.last = False, None
        self.start_store()

    WEIGHTS = (
        (put_part, 60),
        (finish_a_put, 14),
        (retry, 6),
        (go_on_with_a_version, 6),
        (put_whole, 2),
        (delete, 0.7),
        (hold_the_newest, 3),
        (release_a_hold, 4),
        (reconnect, 3),
        (replace_a_job, 3),
        (replace_a_volume, 4),
        (cut_or_mend_a_link, 4),
        (repair, 2),
        (restart_the_controller, 1),
        (restart_the_store, 0.7),
    )

    def chance(self, share):
        return self.random.random() < share

    def run(self):
        for action in self.random.choices(*zip(*self.WEIGHTS, strict=True), k=ACTIONS):
            print(action.__name__)  # shown if the test fails
            action(self)
            self.check_versions()
            self.check_nothing_is_owed()
            self.check_extents(dead_jobs_may_hold=True)
        assert summary(self.twin) == summary(self.state)

    # What must hold

    def holds_bytes(self, at):
        return at.extent in self.arenas[at.volume].extents

    def is_whole(self, parts, among):
        """Whether `parts` have every element, and every entry that any of `among` brought."""
        has_cells = {cell for part in parts for cell in part.cells} == set(range(SIZE))
        return has_cells and any(p.has_extra for p in parts) == any(p.has_extra for p in among)

    def is_lost(self, version):
        return not self.is_whole([p for p in version.parts if self.left(p.places)], version.parts)

    def check_bytes(self, found, version):
        assert found.number == version.number
        for stored, part in zip((each.stored for each in found.parts), version.parts, strict=True):
            assert list(stored.locations) == self.left(part.places)
            assert all(self.memory[self.address(at)] is part for at in stored.locations)

    def is_awaiting(self, name, job, step):
        return not self.teams[job] <= {put.rank.rank for put in self.committed[name, job, step]}

    def check_is_what_all_hold(self, name, version):
        step = name, version.parts[0].job, version.parts[0].step
        assert step not in self.refused
        assert len({put.lr for put in self.committed[step]}) <= 1
        if any(put.has_extra for put in self.committed[step]):
            assert any(part.has_extra for part in version.parts)

    def check_new_version(self, name, found):
        assert all(part.stored.locations for part in found.parts)
        parts = [self.memory[self.address(part.stored.locations[0])] for part in found.parts]
        [(key, job, step)] = {(part.key, part.job, part.step) for part in parts}
        assert (key, found.number) == (name, self.numbers[name, job, step])
        assert found.number > self.newest(name)
        assert all(map(self.is_readable, parts))
        assert self.is_whole(parts, among=self.accepted[name, job, step])
        assert len({part.rank for part in parts}) >= (job.writers or 1)
        assert not self.is_awaiting(name, job, step)
        for other in job.keys:  # a batch appears at once
            assert self.state.catalog.keys[other].reached >= self.numbers[other, job, step]
        self.seen["version"] += 1
        if not all(map(self.is_readable, self.accepted[name, job, step])):
            self.seen["version despite a lost part"] += 1
        self.versions[name].append(Record(number=found.number, parts=parts, is_withdrawn=False))
        self.reached[name] = found.number
        self.keep[name] = job.keep

    def check_versions(self):
        pinned = [hold.version for hold in self.holds if hold.found is None]
        for name, known in self.versions.items():
            key = self.state.catalog.keys.get(name)
            found = {version.number: version for version in (key.versions if key else ())}
            for number, version in found.items():
                if all(each.number != number for each in known):
                    self.check_new_version(name, version)
            kept = [version for version in known if version.number in found]
            for dropped in (version for version in known if version not in kept):
                assert dropped not in pinned and dropped is not known[-1]
                assert len(kept) >= self.keep[name]
                for other in kept[:-1]:  # lost ones go first, and then the oldest
                    ranking = [(not self.is_lost(each), each.number) for each in (dropped, other)]
                    assert other in pinned or ranking[0] < ranking[1]
                    self.seen["lost version dropped first"] += dropped.number > other.number
            assert sum(version not in pinned for version in kept) <= self.keep[name]
            known[:] = kept
            for version in kept:
                self.check_bytes(found[version.number], version)
                self.check_is_what_all_hold(name, version)
        for hold in self.holds:
            if hold.found is not None:
                self.check_bytes(hold.found, hold.version)

    def waiting_steps(self):
        for (name, job, step), parts in self.accepted.items():
            is_refused = (name, job, step) in self.refused
            if self.numbers[name, job, step] > self.newest(name) and not is_refused:
                yield job, parts, self.is_awaiting(name, job, step)

    def check_nothing_is_owed(self):
        for job, parts, is_awaiting in self.waiting_steps():
            if is_awaiting:
                self.seen["awaits a rank"] += self.is_whole(parts, among=parts)
                continue
            readable = [part for part in parts if self.is_readable(part)]
            if not job.has_left and len({part.rank for part in readable}) >= (job.writers or 1):
                assert not self.is_whole(readable, among=parts)

    def check_extents(self, dead_jobs_may_hold):
        held = [h.version for h in self.holds if h.found or not h.version.is_withdrawn]
        versions = [*itertools.chain(*self.versions.values()), *held]
        needed = [part for each in (*versions, *self.puts) for part in each.parts]
        allowed = []
        for job, parts, _ in self.waiting_steps():
            if not job.has_left:
                needed += parts
            elif dead_jobs_may_hold or self.is_alive(job):
                allowed += parts
        in_use = {
            ExtentRef(id_, each) for id_, arena in self.arenas.items() for each in arena.extents
        }
        must, may = (
            {at for p in parts for at in self.left(p.places)} for parts in (needed, allowed)
        )
        assert must <= in_use <= must | may


def test_the_catalog_keeps_its_promises(monkeypatch, key):
    monkeypatch.setattr(stores, "was_found", lambda _: True)
    seen = Counter()
    for seed in range(SEEDS):
        print(f"seed {seed}")
        world = World(seed, f"{key}-{seed}")
        world.run()
        seen += world.seen
    # The runs must get to the situations that the checks are for.
    rare = {"version despite a lost part", "lost version dropped first", "room made", "full"}
    rare |= {"retry", "store was restarted", "were dropped", "comes too late"}
    rare |= {"differs between ranks", "withdrawn", "spare replica", "awaits a rank"}
    assert {each for each in rare if not seen[each]} == set()
    assert seen["version"] > 5 * SEEDS
