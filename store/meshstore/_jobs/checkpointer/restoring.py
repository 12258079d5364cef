"""Restores one step into the user's state, even if the step is larger than the store.

Each rank makes an ordinary get into its own state, so matching and resharding work as in any get.
But the get runs against a snapshot that has only the step's outline: its names, shapes and dtypes.
Each time that the get asks this snapshot for bytes, the ranks run a round:

1. They tell each other which entries they want.
2. Rank 0 has the volumes load as many of those as fit, as one batch.
3. Every rank reads its shards from the batch. Then the next batch replaces it, until all the
   wanted entries have been read.

So each byte is read from storage once, however many ranks want it, and an entry that no rank wants
is not read at all. The ranks' gets may ask a different number of times. A rank that has finished
therefore keeps joining rounds, wanting nothing, until no rank wants anything.

A step that is still in the store's memory is read from there, with no rounds.
"""

from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import AsyncExitStack
from typing import Any, NamedTuple

import numpy as np

from meshstore_core.errors import MismatchError, MismatchWarning, StoreFullError
from meshstore_core.messages.records import PartInfo, VersionInfo
from meshstore_core.planner.contents import Contents, Found
from meshstore_core.regions import Layout
from meshstore_core.schema import Entry, Group, Path, Schema, entry_name
from meshstore_core.workers import in_thread

from ..._api.keys import delete_batch, usage
from ..._api.tensors import get, put
from ..._checkpoint.loading import load_checkpoint
from ..._checkpoint.model import Checkpoint, SavedTensor
from ..._checkpoint.opening import open_checkpoint
from ..._checkpoint.selecting import select
from ..._client import bridge
from ..._get.get import GetRequest, get_values
from ..._get.names import listed
from ..._get.snapshot import Snapshot
from ..._get.source import HeldVersion, Source, TensorRead
from ..._state.destination import Destination
from ..._transports.staging import Streams
from ..._values.tree import flatten_state
from ..ranks import Ranks
from .run import Candidate, Run
from .state import Target

# The most that a batch takes of each volume. Batches are kept small because later ones reuse the
# first one's pages, which is faster than faulting in new ones.
BATCH_BYTES = 128 << 20
SHARE_OF_FREE_ROOM = 0.7  # a load does not fill the volumes quite evenly

Batch = dict[Path, range | None]  # for each entry, the rows that are loaded, or None for all


def restore_step(
    ranks: Ranks,
    store_name: str,
    run: Run,
    found: Candidate,
    state: Mapping[Any, Any],
    allow_pickle: bool,
) -> list[Warning]:
    """Fill `state` from one step, and return the warnings to show.

    Every rank must call it. If it raises, it does so on all ranks.
    """
    what = str(run.folder(found.step))

    async def restore() -> list[Warning]:
        async with AsyncExitStack() as stack:
            snapshot: _StepSnapshot
            if found.key:
                with ranks.together():
                    source = await stack.enter_async_context(
                        Snapshot(store_name, [found.key], found.step)
                    )
                snapshot = _InMemory(what, ranks, store_name, source)
            else:
                loader = None
                with ranks.reporting():
                    if not ranks.rank:
                        opened = await in_thread(
                            open_checkpoint, run.folder(found.step), allow_pickle
                        )
                        loader = _Loader(opened, store_name, run.scratch_key(), allow_pickle)
                        stack.push_async_callback(loader.clear)
                        # The outline may be large, so it goes through the store, not a collective.
                        await put(loader.key, _outline(opened).encoded, store_name)
                key = ranks.gather(loader and loader.key)[0] or ""
                with ranks.together():
                    outline = Schema.decode(await get(key, store_name=store_name))
                snapshot = _InStorage(what, ranks, store_name, outline, key, loader)
            return await _fill(what, ranks, snapshot, state)

    try:
        return bridge.block(restore())
    except MismatchError as error:  # its message suggests arguments that `restore` does not have
        tops = tuple(f"{name}." for name in state)
        error.unexpected = [name for name in error.unexpected if name.startswith(tops)]
        others = f" It has {listed(error.unexpected, 8)} instead." if error.unexpected else ""
        advice = found.warning or (
            "Restore without the entries that are new, and add them to the state afterwards. If "
            "entries were renamed, load the step with ts.load, and read it with ts.get_state_dict "
            "and its mapping= argument. `meshstore inspect` lists a step's entries."
        )
        error.args = (f"{what} lacks {listed(error.missing, 8)}.{others} {advice}",)
        raise


async def _fill(
    what: str, ranks: Ranks, snapshot: "_StepSnapshot", state: Mapping[Any, Any]
) -> list[Warning]:
    """Run the get into `state`, then find out what no rank restored. Return the warnings."""
    contents = snapshot.contents
    with ranks.reporting():
        target = Target(what, state, ranks.rank, contents)
        states = {at: live.state_dict() for at, live in target.statefuls.items() if ranks.size > 1}
        optimizer_warnings = target.unsharded_optimizer_warnings(states)
        own = {
            at + node.path
            for at, each in states.items()
            if not _is_below(at, target.per_rank)
            for node in flatten_state(what, each)
        }
    # A `Stateful` is given all that was stored under its name. Hide the entries that only other
    # ranks' objects have, since those belong to other pipeline stages.
    snapshot.hide(snapshot.union_over_ranks(own) - own)
    with ranks.reporting():
        destination = Destination(
            what, target.destination, is_state_dict=True, strict="destination"
        )
    ranks.gather(None)
    with ranks.together():
        request = GetRequest(what, container=destination, is_state_dict=True)
        try:
            [filled] = await get_values("", [request], snapshot.version, source=snapshot)
        except Exception as error:
            await snapshot.finish(error)  # does nothing if the get has already called it
            raise
        target.write_back(filled)
    leaves = (path for path in contents.leaves(()) if path[0] in state)
    expected = [p for p in leaves if not _is_below(p, target.per_rank) and _has_data(contents, p)]
    unused = snapshot.union_over_ranks(expected) - snapshot.union_over_ranks(snapshot.paths_read())
    return [
        *optimizer_warnings,
        *_unused_entry_warnings(what, unused),
        *_unmatched_rank_warnings(what, ranks.gather(target.per_rank)),
    ]


class _StepSnapshot(Snapshot, ABC):
    """A step's outline, which a get matches with its destination. Subclasses supply the bytes."""

    version = 0

    def __init__(
        self,
        what: str,
        ranks: Ranks,
        store_name: str,
        sources: tuple[PartInfo, ...],
        schemas: list[Schema],
    ) -> None:
        super().__init__(store_name, [], None)
        self._what, self._ranks = what, ranks
        self._parts_and_schemas = sources, {schema.digest: schema for schema in schemas}
        self.contents = Contents(*self._parts_and_schemas)
        self._paths = list(self.contents.entries)
        self._numbers = {path: number for number, path in enumerate(self._paths)}
        self._read_entries: set[Found] = set()
        self.hide(set())

    def hide(self, paths: set[Path]) -> None:
        """Make the get see the step without these entries."""
        self._visible = Contents(*self._parts_and_schemas) if paths else self.contents
        for path in paths:
            del self._visible.entries[path]
        # Tied entries are equal, so any of their paths will do.
        self._path_of = {entry: path for path, entry in self._visible.entries.items()}
        self.candidates = [
            [HeldVersion(VersionInfo(self._what, 0, self.version, (), ()), self._visible)]
        ]

    def union_over_ranks(self, paths: Iterable[Path]) -> set[Path]:
        """Return the step's entries that any rank passes. This is a collective."""
        return self._unpacked(self._ranks.gather(self._packed(paths)))

    def paths_read(self) -> Iterator[Path]:
        return (path for path, each in self._visible.entries.items() if each in self._read_entries)

    __aenter__ = Source.__aenter__

    async def __aexit__(self, *details: object) -> None:
        # The rounds must end before the get calls `load_state_dict`, which may use collectives too.
        if details[1] is None or isinstance(details[1], Exception):
            await self.finish(details[1])

    async def finish(self, error: Exception | None) -> None:
        """Tell the other ranks that this one has finished reading, or has failed with `error`."""

    async def read(self, reads: list[TensorRead], streams: Streams | None = None) -> None:
        self._read_entries.update(read.entry for read in reads)
        if reads:
            await self._serve(_ReadRequest(reads, streams, {}))

    async def read_objects(self, wanted: list[tuple[HeldVersion, Found]]) -> list[bytes]:
        self._read_entries.update(entry for _, entry in wanted)
        pickles = {entry: b"" for _, entry in wanted}
        if wanted:
            await self._serve(_ReadRequest([], None, pickles))
        return [pickles[entry] for _, entry in wanted]

    @abstractmethod
    async def _serve(self, request: "_ReadRequest") -> None: ...

    async def _read_from(
        self, source: Snapshot, batch: Batch | None, request: "_ReadRequest"
    ) -> None:
        """Serve the part of `request` that `source` holds: `batch`, or with None the whole step."""
        [[held]] = source.candidates
        reads, objects = list[TensorRead](), {}
        for read in request.reads:
            if (path := self._path_of[read.entry]) in (batch or self._numbers):
                rows = batch[path] if batch else None
                reads += _clipped_to_rows(
                    TensorRead(held, held.contents.entries[path], read.region, read.tensor), rows
                )
        for entry in request.pickles:
            if (path := self._path_of[entry]) in (batch or self._numbers):
                objects[entry] = held, held.contents.entries[path]
        pickles = await source.read_objects(list(objects.values()))
        request.pickles.update(zip(objects, pickles, strict=True))
        try:
            await source.read(reads, request.streams)
        finally:
            self.has_written |= source.has_written

    def _packed(self, paths: Iterable[Path]) -> bytes:
        """Encode paths as one bit for each entry of the step, to keep the collective small."""
        bits = np.zeros(len(self._paths), bool)
        bits[[self._numbers[path] for path in paths if path in self._numbers]] = True
        return np.packbits(bits).tobytes()

    def _unpacked(self, packed: Sequence[bytes]) -> set[Path]:
        union = np.bitwise_or.reduce([np.frombuffer(each, np.uint8) for each in set(packed)])
        return {self._paths[number] for number in np.flatnonzero(np.unpackbits(union))}


class _ReadRequest(NamedTuple):
    """What the get asks for in one call: tensors to fill, or the pickles of objects."""

    reads: list[TensorRead]
    streams: Streams | None
    pickles: dict[Found, bytes]


class _InMemory(_StepSnapshot):
    """A step that is still in the store. Each rank reads from it on its own."""

    def __init__(self, what: str, ranks: Ranks, store_name: str, source: Snapshot) -> None:
        contents = source.candidates[0][0].contents
        schemas = [schema for schema, _ in contents.schemas]
        super().__init__(what, ranks, store_name, contents.sources, schemas)
        self._source = source

    async def _serve(self, request: _ReadRequest) -> None:
        await self._read_from(self._source, None, request)


class _InStorage(_StepSnapshot):
    """A step that is loaded from storage in batches. Only rank 0 has a `loader`."""

    def __init__(
        self,
        what: str,
        ranks: Ranks,
        store_name: str,
        outline: Schema,
        key: str,
        loader: "_Loader | None",
    ) -> None:
        super().__init__(what, ranks, store_name, (PartInfo(0, outline.digest, ()),), [outline])
        self._key, self._loader = key, loader
        self._has_finished = False

    async def finish(self, error: Exception | None) -> None:
        if error is not None and not self._has_finished:
            self._has_finished = True
            with self._ranks.reporting():
                raise error
        while not self._has_finished:
            await self._serve(_ReadRequest([], None, {}))

    async def _serve(self, request: _ReadRequest) -> None:
        """Run one round. An error in it is raised on all ranks, so no further round follows."""
        ranks, self._has_finished = self._ranks, True
        entries = [*(read.entry for read in request.reads), *request.pickles]
        if not (wanted := self.union_over_ranks(map(self._path_of.__getitem__, entries))):
            return
        if self._loader:
            self._loader.expect(sorted(wanted, key=self._numbers.__getitem__))
        is_last = False
        while not is_last:
            with ranks.reporting():
                loaded = await self._loader.load_next() if self._loader else None
            answer = ranks.gather(loaded)[0]
            assert answer is not None
            batch, is_last = answer
            with ranks.together():
                if entries:
                    async with Snapshot(self._store_name, [self._key], None) as source:
                        await self._read_from(source, batch, request)
        self._has_finished = False


class _Loader:
    """Loads a checkpoint's entries into one key, a batch at a time. It runs on rank 0."""

    def __init__(
        self, checkpoint: Checkpoint, store_name: str, key: str, allow_pickle: bool
    ) -> None:
        self.key = key
        self._checkpoint, self._store_name = checkpoint, store_name
        self._allow_pickle = allow_pickle
        self._tensors = {item.path: item.value for item in checkpoint.items if item.kind is None}
        self._queue: deque[tuple[Path, int]] = deque()  # each with its first row not yet loaded
        self._budget = 0  # bytes for one batch, worked out at the first load

    def expect(self, paths: list[Path]) -> None:
        """Queue the entries that the ranks want in this round."""
        self._queue = deque((path, 0) for path in paths)

    async def load_next(self) -> tuple[Batch, bool]:
        """Replace the previous batch with the next. Return it, and whether it is the last."""
        await self.clear()
        if not self._budget:
            volumes = (await usage(store_name=self._store_name)).volumes
            free = min((each.capacity - each.used_bytes for each in volumes), default=0)
            self._budget = max(len(volumes) * min(int(free * SHARE_OF_FREE_ROOM), BATCH_BYTES), 1)
        while True:
            queue = self._queue.copy()
            batch, nbytes = self._next_batch(queue)
            try:
                with self._checkpoint.reading():
                    part = select(self._checkpoint, batch)
                    await load_checkpoint(
                        part, self._store_name, self.key, allow_pickle=self._allow_pickle
                    )
            except StoreFullError:  # as when the store keeps replicas, or another job has put since
                if nbytes > self._budget or self._budget == 1:
                    raise
                self._budget = max(nbytes // 2, 1)
                await self.clear()
            else:
                self._queue = queue
                return batch, not queue

    async def clear(self) -> None:
        await delete_batch([self.key], store_name=self._store_name)

    def _next_batch(self, queue: deque[tuple[Path, int]]) -> tuple[Batch, int]:
        """Take a batch off the queue: whole entries, or rows of one that exceeds the budget."""
        batch: Batch = {}
        nbytes, seen = 0, set[SavedTensor]()
        while queue:
            path, first = queue[0]
            tensor = self._tensors.get(path)
            size = 0 if tensor is None or tensor in seen else tensor.nbytes
            if batch and (first or nbytes + size > self._budget):
                break
            queue.popleft()
            if tensor is not None and tensor.shape and (first or size > self._budget):
                row = size // tensor.shape[0]
                rows = range(first, min(first + max(self._budget // row, 1), tensor.shape[0]))
                if rows.stop < tensor.shape[0]:
                    queue.appendleft((path, rows.stop))
                return {path: rows}, len(rows) * row
            batch[path] = None
            nbytes += size
            if tensor is not None:
                seen.add(tensor)
        return batch, nbytes


def _outline(checkpoint: Checkpoint) -> Schema:
    """Return a checkpoint's names, shapes and dtypes, as the schema of a put by one rank."""
    groups: dict[tuple[str, int, Layout], dict[SavedTensor, int]] = {}
    numbers: dict[tuple[str, int, Layout], int] = {}
    entries = []
    for at, (path, kind, value) in enumerate(checkpoint.items):
        if kind is not None:
            entries.append(Entry(path, int(kind), at))
            continue
        alike = value.dtype, value.itemsize, Layout(value.shape)
        slots = groups.setdefault(alike, {})
        entries.append(
            Entry(
                path, numbers.setdefault(alike, len(numbers)), slots.setdefault(value, len(slots))
            )
        )
    return Schema(entries, [Group(*alike, None, len(slots)) for alike, slots in groups.items()])


def _clipped_to_rows(read: TensorRead, rows: range | None) -> Iterator[TensorRead]:
    """Yield the parts of a read that lie in `rows`, as reads from a tensor of only those rows."""
    if rows is None:
        yield read
        return
    done = 0
    for start, stop in read.region[0]:
        first, last = max(start, rows.start), min(stop, rows.stop)
        if first < last:
            region = ((first - rows.start, last - rows.start),), *read.region[1:]
            tensor = read.tensor.detach().narrow(0, done + first - start, last - first)
            yield TensorRead(read.held, read.entry, region, tensor)
        done += stop - start


def _is_below(path: Path, roots: Mapping[Path, object]) -> bool:
    return any(path[:depth] in roots for depth in range(len(path) + 1))


def _has_data(contents: Contents, path: Path) -> bool:
    info = contents.entries[path].info
    return not info.is_tensor or all(info.group.layout.shape)


def _unused_entry_warnings(what: str, paths: set[Path]) -> Iterator[Warning]:
    if paths:
        names = sorted(map(entry_name, paths))
        warning = MismatchWarning(f"{what} also holds {listed(names, 8)}, which no rank restored")
        warning.missing, warning.unexpected = [], names
        yield warning


def _unmatched_rank_warnings(what: str, by_rank: list[dict[Path, set[int]]]) -> Iterator[Warning]:
    cases: dict[str, list[str]] = {}
    for path, saved in {path: each for own in by_rank for path, each in own.items()}.items():
        present = {rank for rank, own in enumerate(by_rank) if path in own}
        facts = []
        if present - saved:
            facts.append(
                f"ranks {_rank_list(present - saved)} got nothing and keep their current values"
            )
        if saved - present:
            facts.append(f"what ranks {_rank_list(saved - present)} saved went unused")
        if facts:
            cases.setdefault(", and ".join(facts), []).append(entry_name(path))
    for case, names in cases.items():
        yield UserWarning(
            f"{what} was saved by a different set of ranks. For the PerRank entries {names}, "
            f"{case}. If they must carry over, as a position in the data does, save one value for "
            "the whole job, and derive each rank's from it."
        )


def _rank_list(ranks: set[int]) -> str:
    is_range = len(ranks) > 4 and len(ranks) == max(ranks) - min(ranks) + 1
    return f"{min(ranks)} to {max(ranks)}" if is_range else str(sorted(ranks))
