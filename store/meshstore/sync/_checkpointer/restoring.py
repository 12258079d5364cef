"""A get from one step, which may be larger than the store.

Each rank makes an ordinary get into its live objects, against a snapshot that holds only the
step's outline. When the get wants bytes, the ranks tell each other which entries. Rank 0 has the
volumes load those a batch at a time, as much as fits, and every rank takes its shards from each
batch before the next replaces it. So each byte is read from storage once, however many ranks want
it, and entries that none wants are not read at all.

Ranks need not read equally often: one that has finished keeps answering until all have. A step
that is still in memory is read from there, with no such rounds.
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
from ..._get.matching import Destination
from ..._get.names import listed
from ..._get.snapshot import HeldVersion, Snapshot, TensorRead
from ..._transports.staging import Streams
from ..._values.tree import flatten_state
from .._ranks import Ranks
from .run import Candidate, Run
from .state import Target

# For each volume. Later batches reuse the first one's pages, which is faster than new ones.
BATCH_BYTES = 128 << 20
SHARE_OF_FREE_ROOM = 0.7  # a load does not fill the volumes quite evenly

Batch = dict[Path, range | None]  # entries, whole or some rows of them


def restore_step(
    ranks: Ranks,
    store_name: str,
    run: Run,
    found: Candidate,
    state: Mapping[Any, Any],
    allow_pickle: bool,
) -> list[Warning]:
    """On every rank. If it raises, it does so on all. Returns what the user should be told."""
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
                        # Through the store, as it is more than a collective should carry.
                        await put(loader.key, _outline(opened).encoded, store_name)
                key = ranks.gather(loader and loader.key)[0] or ""
                with ranks.together():
                    outline = Schema.decode(await get(key, store_name=store_name))
                snapshot = _InStorage(what, ranks, store_name, outline, key, loader)
            return await _fill(what, ranks, snapshot, state)

    try:
        return bridge.block(restore())
    except MismatchError as error:  # its own advice is for `get_state_dict`
        tops = tuple(f"{name}." for name in state)
        error.unexpected = [name for name in error.unexpected if name.startswith(tops)]
        others = f" It has {listed(error.unexpected, 8)} instead." if error.unexpected else ""
        error.args = (
            f"{what} lacks {listed(error.missing, 8)}.{others} Restore without the entries that "
            "are new, and add them to the state after. For names that have changed, ts.load the "
            "step and call ts.get_state_dict with mapping=.",
        )
        raise


async def _fill(
    what: str, ranks: Ranks, snapshot: "_StepSnapshot", state: Mapping[Any, Any]
) -> list[Warning]:
    contents = snapshot.contents
    with ranks.reporting():
        target = Target(what, state, ranks.rank, contents)
        states = {at: live.state_dict() for at, live in target.statefuls.items() if ranks.size > 1}
        troubles = target.unsharded_optimizers(states)
        own = {
            at + node.path
            for at, each in states.items()
            if not _is_below(at, target.per_rank)
            for node in flatten_state(what, each)
        }
    # A `Stateful` is handed whatever was stored for it, but not another pipeline stage's part.
    snapshot.hide(snapshot.united(own) - own)
    with ranks.reporting():
        destination = Destination(
            what, target.destination, is_state_dict=True, strict="destination"
        )
    ranks.gather(None)
    with ranks.together():
        want = GetRequest(what, container=destination, is_state_dict=True)
        try:
            [filled] = await get_values("", [want], snapshot.version, snapshot=snapshot)
        except Exception as error:
            await snapshot.finish(error)  # unless the get came far enough to do so
            raise
        target.adopt(filled)
    leaves = (path for path in contents.leaves(()) if path[0] in state)
    meant = [p for p in leaves if not _is_below(p, target.per_rank) and _has_data(contents, p)]
    unused = snapshot.united(meant) - snapshot.united(snapshot.paths_read())
    return [
        *troubles,
        *_unused(what, unused),
        *_unmatched_ranks(what, ranks.gather(target.per_rank)),
    ]


class _StepSnapshot(Snapshot, ABC):
    """A step's outline, for the get to match with. Subclasses say where the bytes come from."""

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
        self._recipe = sources, {schema.digest: schema for schema in schemas}
        self.contents = Contents(*self._recipe)
        self._paths = list(self.contents.entries)
        self._numbers = {path: number for number, path in enumerate(self._paths)}
        self._read_entries: set[Found] = set()
        self.hide(set())

    def hide(self, paths: set[Path]) -> None:
        """Keep entries from the get."""
        self._visible = Contents(*self._recipe) if paths else self.contents
        for path in paths:
            del self._visible.entries[path]
        # Tied entries are equal, so any of their paths will do.
        self._path_of = {entry: path for path, entry in self._visible.entries.items()}
        self.candidates = [
            [HeldVersion(VersionInfo(self._what, 0, self.version, (), ()), self._visible)]
        ]

    def united(self, paths: Iterable[Path]) -> set[Path]:
        """A collective: those of the step's entries that any rank passes."""
        return self._unpacked(self._ranks.gather(self._packed(paths)))

    def paths_read(self) -> Iterator[Path]:
        return (path for path, each in self._visible.entries.items() if each in self._read_entries)

    async def __aenter__(self) -> "Snapshot":
        return self

    async def __aexit__(self, *details: object) -> None:
        # Here, and not once the get has returned: `load_state_dict` may use collectives itself.
        if details[1] is None or isinstance(details[1], Exception):
            await self.finish(details[1])

    async def finish(self, error: Exception | None) -> None:
        """Say that this rank reads no more, and why."""

    async def read(self, reads: list[TensorRead], streams: Streams | None = None) -> None:
        self._read_entries.update(read.entry for read in reads)
        if reads:
            await self._serve(_Wishes(reads, streams, {}))

    async def read_objects(self, wanted: list[tuple[HeldVersion, Found]]) -> list[bytes]:
        self._read_entries.update(entry for _, entry in wanted)
        pickles = {entry: b"" for _, entry in wanted}
        if wanted:
            await self._serve(_Wishes([], None, pickles))
        return [pickles[entry] for _, entry in wanted]

    @abstractmethod
    async def _serve(self, wishes: "_Wishes") -> None: ...

    async def _take(self, source: Snapshot, batch: Batch | None, wishes: "_Wishes") -> None:
        """Read what a key has of the wishes. With no `batch` it has everything."""
        [[held]] = source.candidates
        reads, objects = list[TensorRead](), {}
        for read in wishes.reads:
            if (path := self._path_of[read.entry]) in (batch or self._numbers):
                rows = batch[path] if batch else None
                reads += _within(
                    TensorRead(held, held.contents.entries[path], read.region, read.tensor), rows
                )
        for entry in wishes.pickles:
            if (path := self._path_of[entry]) in (batch or self._numbers):
                objects[entry] = held, held.contents.entries[path]
        pickles = await source.read_objects(list(objects.values()))
        wishes.pickles.update(zip(objects, pickles, strict=True))
        try:
            await source.read(reads, wishes.streams)
        finally:
            self.has_written |= source.has_written

    def _packed(self, paths: Iterable[Path]) -> bytes:
        bits = np.zeros(len(self._paths), bool)
        bits[[self._numbers[path] for path in paths if path in self._numbers]] = True
        return np.packbits(bits).tobytes()

    def _unpacked(self, packed: Sequence[bytes]) -> set[Path]:
        united = np.bitwise_or.reduce([np.frombuffer(each, np.uint8) for each in set(packed)])
        return {self._paths[number] for number in np.flatnonzero(np.unpackbits(united))}


class _Wishes(NamedTuple):
    """One call of the get's: tensors to fill, or objects whose pickles it wants."""

    reads: list[TensorRead]
    streams: Streams | None
    pickles: dict[Found, bytes]


class _InMemory(_StepSnapshot):
    def __init__(self, what: str, ranks: Ranks, store_name: str, source: Snapshot) -> None:
        contents = source.candidates[0][0].contents
        schemas = [schema for schema, _ in contents.schemas]
        super().__init__(what, ranks, store_name, contents.sources, schemas)
        self._source = source

    async def _serve(self, wishes: _Wishes) -> None:
        await self._take(self._source, None, wishes)


class _InStorage(_StepSnapshot):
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
            await self._serve(_Wishes([], None, {}))

    async def _serve(self, wishes: _Wishes) -> None:
        """One round. Whatever it raises, it raises on all ranks, so that ends the rounds."""
        ranks, self._has_finished = self._ranks, True
        entries = [*(read.entry for read in wishes.reads), *wishes.pickles]
        if not (wanted := self.united(map(self._path_of.__getitem__, entries))):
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
                        await self._take(source, batch, wishes)
        self._has_finished = False


class _Loader:
    """On rank 0: brings a checkpoint's entries into one key, a batch at a time."""

    def __init__(
        self, checkpoint: Checkpoint, store_name: str, key: str, allow_pickle: bool
    ) -> None:
        self.key = key
        self._checkpoint, self._store_name = checkpoint, store_name
        self._allow_pickle = allow_pickle
        self._tensors = {item.path: item.value for item in checkpoint.items if item.kind is None}
        self._queue: deque[tuple[Path, int]] = deque()  # each with its first row that is left
        self._budget = 0

    def expect(self, paths: list[Path]) -> None:
        self._queue = deque((path, 0) for path in paths)

    async def load_next(self) -> tuple[Batch, bool]:
        """Replace the last batch. Returns the new one, and whether it is the last."""
        await self.clear()
        if not self._budget:
            volumes = (await usage(store_name=self._store_name)).volumes
            free = min((each.capacity - each.used_bytes for each in volumes), default=0)
            self._budget = max(len(volumes) * min(int(free * SHARE_OF_FREE_ROOM), BATCH_BYTES), 1)
        while True:
            queue = self._queue.copy()
            batch, nbytes = self._cut(queue)
            try:
                with self._checkpoint.reading():
                    part = select(self._checkpoint, batch)
                    await load_checkpoint(
                        part, self._store_name, self.key, allow_pickle=self._allow_pickle
                    )
            except StoreFullError:  # the store keeps replicas, say, or others have put meanwhile
                if nbytes > self._budget or self._budget == 1:
                    raise
                self._budget = max(nbytes // 2, 1)
                await self.clear()
            else:
                self._queue = queue
                return batch, not queue

    async def clear(self) -> None:
        await delete_batch([self.key], store_name=self._store_name)

    def _cut(self, queue: deque[tuple[Path, int]]) -> tuple[Batch, int]:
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
    """Its names, shapes and dtypes, as if one rank had put it."""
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


def _within(read: TensorRead, rows: range | None) -> Iterator[TensorRead]:
    """The part of a read that lies in some rows, as reads from a tensor of just those."""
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
    alike = contents.entries[path].alike
    return alike.kind < 0 or all(alike.group.layout.shape)


def _unused(what: str, paths: set[Path]) -> Iterator[Warning]:
    if paths:
        names = sorted(map(entry_name, paths))
        warning = MismatchWarning(f"{what} also holds {listed(names, 8)}, which no rank restored")
        warning.missing, warning.unexpected = [], names
        yield warning


def _unmatched_ranks(what: str, by_rank: list[dict[Path, set[int]]]) -> Iterator[Warning]:
    cases: dict[str, list[str]] = {}
    for path, saved in {path: each for own in by_rank for path, each in own.items()}.items():
        present = {rank for rank, own in enumerate(by_rank) if path in own}
        facts = []
        if present - saved:
            facts.append(f"ranks {_shown(present - saved)} got nothing and keep their own")
        if saved - present:
            facts.append(f"what ranks {_shown(saved - present)} saved went unused")
        if facts:
            cases.setdefault(", and ".join(facts), []).append(entry_name(path))
    for case, names in cases.items():
        yield UserWarning(
            f"{what} was saved by other ranks: of the PerRank entries {names}, {case}"
        )


def _shown(ranks: set[int]) -> str:
    is_range = len(ranks) > 4 and len(ranks) == max(ranks) - min(ranks) + 1
    return f"{min(ranks)} to {max(ranks)}" if is_range else str(sorted(ranks))
