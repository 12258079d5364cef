"""The catalog and real arenas against a plain model, beside a twin that is rebuilt from events."""

import itertools
import pickle
from collections import defaultdict
from types import SimpleNamespace

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule
from msgspec import msgpack

from meshstore import ConflictError, NotFoundError, StoreError
from meshstore_actors.catalog.state import Close, Copied, Event, Fence, Lose, State
from meshstore_actors.volume.arena import Arena
from meshstore_core.messages.records import (
    Endpoint,
    Location,
    MeshRanks,
    Stored,
    VolumeInfo,
    Writer,
)
from meshstore_core.messages.to_controller import (
    Abort,
    Begin,
    Commit,
    Delete,
    Hello,
    Item,
    Join,
    Lookup,
    Numbered,
    Pin,
    Put,
    Unpin,
)
from meshstore_core.regions import Layout, Step
from meshstore_core.schema import Entry, Group, Schema
from oracle import seeded

NBYTES = 64
WHOLE = Schema([Entry((), 0, 0)], [Group("float32", 4, Layout((16,)), None, 1)])
HALF = Schema([Entry((), 0, 0)], [Group("float32", 4, Layout((32,), (2,), (Step(0, 0),)), 0, 1)])

KEYS = ["a", "b"]
keys, keeps = st.sampled_from(["a", "a", *KEYS]), st.integers(1, 3)
bits, picks = st.integers(0, 1), st.integers(0, 7)
decode = msgpack.Decoder(Event).decode


class Thing(SimpleNamespace):
    __eq__, __hash__ = object.__eq__, object.__hash__


class PlainKey:
    def __init__(self):
        self.highest, self.keep = 0, 1
        self.versions = []
        self.pending = defaultdict(dict)  # parts by (job, number), then by rank
        self.numbers = defaultdict(list)  # of each job's steps
        self.steps = defaultdict(int)  # how many each writer has begun
        self.failed = set()

    def is_ahead(self, number):
        return not self.versions or number > self.versions[-1].number


def answer(state, session, encoded):
    try:
        return state.apply(session, decode(encoded))
    except StoreError as error:
        return error


def summary(state):
    return {
        name: (
            [
                (version.manifest(state.catalog.placement.revision), version.pins)
                for version in key.versions
            ],
            {at: pending.stat() for at, pending in key.pending.items()},
        )
        for name, key in state.catalog.keys.items()
    }


def pick(things, index):
    return things[index % len(things)]


class CatalogMachine(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.state, self.twin, self.events = State(), State(), []
        self.fresh = itertools.count(1).__next__
        self.arenas, self.memory = {}, {}
        self.keys = defaultdict(PlainKey)
        self.puts, self.pins, self.reads = [], [], []
        self.jobs = [self.start_job(), self.start_job()]
        self.add_volume()
        self.add_volume()

    # The world around the catalog

    def apply(self, event, writer=None):
        self.events.append(record := (repr(writer), msgpack.encode(event)))
        result = answer(self.state, *record)
        assert repr(answer(self.twin, *record)) == repr(result)
        self.act()
        if isinstance(result, StoreError):
            raise result
        return result

    def act(self):
        for volume, extents in self.state.catalog.placement.take_freed().items():
            assert not any(self.arenas[volume].find(each).freed for each in extents)
            self.arenas[volume].free(extents)

    def start_job(self):
        job = f"job-{self.fresh()}"
        writers = [Writer(job, rank) for rank in range(2)]
        for writer in writers:
            self.apply(Hello(repr(writer)), writer)
        return writers

    def add_volume(self):
        new = self.fresh()
        self.arenas[new] = Arena(1 << 16)
        self.apply(Join(VolumeInfo(new, 0, "", "", 0, Endpoint("", ""), 0, b"")))

    def address(self, at):
        return at.volume, self.arenas[at.volume].find(at.extent).offset

    def write(self, content, volumes):
        places = [Location(each, self.arenas[each].allocate([NBYTES])[0]) for each in volumes]
        self.memory.update(dict.fromkeys(map(self.address, places), content))
        return Thing(content=content, places=places)

    def live(self, places):
        return [at for at in places if at.volume in self.arenas]

    def release(self, part):
        for at in self.live(part.places):
            self.arenas[at.volume].release([at.extent])

    def audit(self):
        for volume, arena in self.arenas.items():
            idle = [each for each, extent in arena.extents.items() if not extent.holds]
            self.apply(Fence(volume, self.state.catalog.placement.orphans(volume, idle)))

    def check(self, found, expected):
        assert found.number == expected.number
        for part, wanted in zip(found.parts, expected.parts, strict=True):
            assert list(part.stored.locations) == self.live(wanted.places)
            assert all(
                self.memory[self.address(at)] == wanted.content for at in part.stored.locations
            )
        assert len({part.content[:2] for part in expected.parts}) == 1  # one job, one step

    # The model

    def publish(self, key, number, parts, keep):
        key.versions.append(Thing(number=number, parts=parts))
        key.keep = keep
        for overtaken in [at for at in key.pending if at[1] <= number]:
            del key.pending[overtaken]
        self.trim(key)

    def trim(self, key):
        kept = key.versions[-key.keep :] + [pin.version for pin in self.pins]
        key.versions = [version for version in key.versions if version in kept]

    def stored_parts(self):
        versions = [each.version for each in self.pins + self.reads]
        versions += [version for key in self.keys.values() for version in key.versions]
        pending = [parts.values() for key in self.keys.values() for parts in key.pending.values()]
        return list(itertools.chain(*(version.parts for version in versions), *pending))

    def begin(self, writer, name, keep, version=None):
        key, ticket = self.keys[name], self.fresh()
        item = Item(name, HALF.digest, ((writer.rank,),), (MeshRanks((2,), 0, (1,)),))
        request = Begin(ticket, Put(writer, [item], ((2,),), version, keep, None, [HALF.encoded]))
        if writer in key.failed:
            with pytest.raises(ConflictError, match="failed or was cancelled"):
                self.apply(request, writer)
            return None
        step, numbers = key.steps[writer], key.numbers[writer.job]
        key.steps[writer] += 1
        if step == len(numbers):
            key.highest += 1
            numbers.append(key.highest)
        number = numbers[step]
        assert self.apply(request, writer) == Numbered([number], [key.is_ahead(number)])
        part = self.write((writer.job, step, writer.rank), self.arenas)
        put = Thing(
            writer=writer, ticket=ticket, name=name, key=key, number=number, keep=keep, part=part
        )
        self.puts.append(put)
        return put

    def commit(self, put):
        key, part = put.key, put.part
        if not self.live(part.places):
            return self.abort(put)
        request = Commit(put.ticket, [Stored(NBYTES, tuple(part.places))])
        for _ in range(2):  # as after a broken connection
            assert self.apply(request, put.writer) == [put.number]
        self.puts.remove(put)
        self.release(part)
        if key is self.keys[put.name] and key.is_ahead(put.number):
            parts = key.pending[put.writer.job, put.number]
            parts[put.writer.rank], part.keep = part, put.keep
            if len(parts) == 2:
                self.publish(
                    key, put.number, [parts[0], parts[1]], max(parts[0].keep, parts[1].keep)
                )

    def abort(self, put):
        self.apply(Abort(put.ticket, put.writer, [put.name], True), put.writer)
        self.give_up(put)
        self.audit()

    def give_up(self, put):
        self.puts.remove(put)
        put.key.failed.add(put.writer)
        self.release(put.part)

    def unpin(self, pin):
        self.pins.remove(pin)
        self.trim(pin.key)

    def crash(self, writer):
        self.apply(Close(), writer)
        self.reads = [read for read in self.reads if read.writer != writer]
        for pin in [pin for pin in self.pins if pin.writer == writer]:
            self.unpin(pin)
        for put in [put for put in self.puts if put.writer == writer]:
            self.give_up(put)
        self.audit()

    # Writers

    @rule(
        job=bits, ranks=st.lists(bits, min_size=1, max_size=3), name=keys, keep=keeps, finish=bits
    )
    def put_parts(self, job, ranks, name, keep, finish):
        for rank in ranks:
            has_room = len(self.keys[name].pending) + len(self.puts) < 16
            if has_room and (put := self.begin(self.jobs[job][rank], name, keep)) and finish:
                self.commit(put)

    @precondition(lambda self: self.puts)
    @rule(index=picks, succeeds=picks)
    def finish_a_put(self, index, succeeds):
        (self.commit if succeeds else self.abort)(pick(self.puts, index))

    @precondition(lambda self: len(self.puts) < 4)
    @rule(job=bits, name=keys, keep=keeps)
    def go_on_with_a_version(self, job, name, keep):
        key, writers = self.keys[name], self.jobs[job]
        if len(key.pending) < 12:
            version = key.highest + 1
            key.steps.update(dict.fromkeys(writers, len(key.numbers[writers[0].job])))
            key.failed -= set(writers)
            for writer in writers:
                self.begin(writer, name, keep, version)

    @rule(name=keys, keep=keeps)
    def put_whole(self, name, keep):
        key, writer, ticket = self.keys[name], self.jobs[0][0], self.fresh()
        part = self.write(("whole", ticket), self.arenas)
        put = Put(writer, [Item(name, WHOLE.digest)], keep=keep, definitions=[WHOLE.encoded])
        key.highest += 1
        request = Commit(ticket, [Stored(NBYTES, tuple(part.places))], put)
        assert self.apply(request, writer) == [key.highest]
        self.release(part)
        self.publish(key, key.highest, [part], keep)

    @rule(name=st.sampled_from(KEYS))
    def delete(self, name):
        self.apply(Delete(self.fresh(), [name], True), self.jobs[0][0])
        self.keys.pop(name, None)

    # Readers

    @rule(job=bits, name=keys, is_pin=bits)
    def hold_the_newest(self, job, name, is_pin):
        key, writer, ticket = self.keys[name], self.jobs[job][1], self.fresh()
        lookup, session = (
            Lookup(ticket, [name], None),
            self.state.sessions[repr(writer)],
        )
        if not key.versions:
            with pytest.raises(NotFoundError):
                self.apply(Pin(ticket, name, None), writer) if is_pin else session.read(lookup)
            return
        held = Thing(writer=writer, ticket=ticket, key=key, version=key.versions[-1])
        if is_pin:
            assert self.apply(Pin(ticket, name, None), writer)[1] == held.version.number
            self.pins.append(held)
        else:
            [[held.found]] = session.read(lookup)
            self.reads.append(held)

    @precondition(lambda self: self.pins or self.reads)
    @rule(index=picks)
    def let_go(self, index):
        held = pick(self.pins + self.reads, index)
        if held in self.pins:
            self.apply(Unpin(held.ticket), held.writer)
            self.unpin(held)
        else:
            self.state.sessions[repr(held.writer)].end_read(held.ticket)
            self.act()
            self.reads.remove(held)

    # Faults

    @rule(job=bits, rank=st.sampled_from([0, 1, None]))
    def restart_a_rank_or_its_job(self, job, rank):
        if rank is None:
            for writer in self.jobs[job]:
                self.crash(writer)
            self.jobs[job] = self.start_job()
        else:
            self.crash(writer := self.jobs[job][rank])
            self.apply(Hello(repr(writer)), writer)

    @rule(index=bits, repair=bits)
    def replace_a_volume(self, index, repair):
        del self.arenas[lost := list(self.arenas)[index]]
        self.apply(Lose(lost))
        self.add_volume()
        for part in dict.fromkeys(self.stored_parts() if repair else ()):
            for original in self.live(part.places):
                copy = self.write(part.content, [max(self.arenas)])
                self.apply(Copied([(original, copy.places[0])]))
                self.release(copy)
                part.places += copy.places

    @rule(from_pickle=bits)
    def restart_the_controller(self, from_pickle):
        if from_pickle:
            self.state = pickle.loads(pickle.dumps(self.state))
        else:
            self.state = State()
            for record in self.events:
                answer(self.state, *record)
        for session in self.state.sessions.values():
            session.end_reads()
        self.state.catalog.placement.take_freed()
        self.reads = []
        self.audit()

    @invariant()
    def versions_are_the_models(self):
        for name in KEYS:
            key = self.state.catalog.keys.get(name) or Thing(versions=[], pending={})
            for found, expected in zip(key.versions, self.keys[name].versions, strict=True):
                self.check(found, expected)
            arrived = {at: set(parts) for at, parts in self.keys[name].pending.items()}
            assert {at: pending.ranks for at, pending in key.pending.items()} == arrived
        for read in self.reads:
            self.check(read.found, read.version)
        assert summary(self.twin) == summary(self.state)

    @invariant()
    def extents_stay_exactly_while_needed(self):
        parts = self.stored_parts() + [put.part for put in self.puts]
        needed = {(at.volume, at.extent) for part in parts for at in self.live(part.places)}
        assert needed == {
            (id_, each) for id_, arena in self.arenas.items() for each in arena.extents
        }


TestCatalog = CatalogMachine.TestCase
TestCatalog.settings = settings(seeded(50), stateful_step_count=60)
