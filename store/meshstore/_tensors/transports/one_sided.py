"""The `NIXL` transport: one-sided RDMA reads from a volume's memory, straight into the tensors.

A one-sided transfer continues whatever the two processes do meanwhile. That brings two dangers.

**It could write to a destination after the get has ended.** NIXL cannot cancel a transfer. So a
read that is cancelled waits briefly for its last batches. If they do not end, or one has failed, it
destroys this process's NIXL agent, and with it every connection and registration. Other reads that
were using the agent continue with a new one.

**It could read memory that the volume has reused.** The lease prevents that, but a lease ends with
the connection to the volume, and the transfer does not. So a read succeeds only if that connection
still answers after the last byte has arrived.

Puts never use NIXL, since no check afterwards could undo a write that outlived its lease.
"""

import asyncio
import contextlib
import itertools
import os
import time
from collections import Counter, deque
from collections.abc import Iterator

import numpy as np

from meshstore_core import nixl
from meshstore_core.copying.arrays import Ints, intersect, wide_runs
from meshstore_core.copying.plan import WIDTH, Buffers, Rows, Selection, Span
from meshstore_core.errors import DeadlineError, NotFoundError, UnavailableError
from meshstore_core.messages.to_volume import Alive, Expose, Exposed, Extents
from meshstore_core.net.batches import Pace
from meshstore_core.net.leases import Lease
from meshstore_core.net.link import BrokenLinkError, Link
from meshstore_core.workers import in_thread

from .base import Transport

PACE = Pace(8 << 20, 2)
# Each run of bytes is one network operation, so many short runs are faster if the volume gathers
# them. NIXL is used for up to FEW_RUNS runs, and one more for every MIN_MEAN_RUN bytes.
MIN_MEAN_RUN = 512
FEW_RUNS = 1024
ATTEMPTS = 3  # in a row without progress
RETRY_SECONDS = 0.1
START_SECONDS = 5.0  # beyond the timeout, for the volume to start NIXL
PINNED_PER_SECOND = 1e9  # bytes; no host registers memory more slowly
DRAIN_SECONDS = 1.0
SPIN_SECONDS = 0.1  # a batch that takes longer is polled less eagerly
POLLS = 16  # between two turns of the event loop
MAX_PEER_REGISTRATIONS = 65_536  # NIXL keeps each key that it is told until its agent ends


class OneSided(Transport):
    """Reads by NIXL. Puts, and reads of many short runs, use the transport `other`."""

    def __init__(self, other: Transport) -> None:
        super().__init__(other.volume, other.link)
        self._other = other
        self._is_local = nixl.is_loopback(other.volume.endpoint)
        self.link.on_close.append(self._retire)

    async def write(self, lease: Lease, extents: Extents, source: Span, target: Selection) -> None:
        await self._other.write(lease, extents, source, target)

    async def read(self, lease: Lease, extents: Extents, source: Selection, target: Span) -> None:
        runs = max(_count_runs(source.rows(0, target.nbytes)), _count_runs(_rows_of(target)))
        if not target.nbytes or runs > FEW_RUNS + target.nbytes // MIN_MEAN_RUN:
            return await self._other.read(lease, extents, source, target)
        with target.buffers.guard:
            await self._read(lease, extents, _Read(self.link, source, target))
        await self.link.call(Alive([]))  # proves that the lease held throughout

    async def _read(self, lease: Lease, extents: Extents, read: "_Read") -> None:
        request, failures = Expose(lease.id, read.target.nbytes), 0
        patience = START_SECONDS + sum(extents.sizes) / PINNED_PER_SECOND
        while True:
            done = read.done
            try:
                exposed = await self.link.call(request, patience=patience)
                request = Expose(lease.id)
                return await read.run(await _SharedAgent.current(self._is_local), exposed)
            except _ClosedError:
                pass
            except (BrokenLinkError, DeadlineError, NotFoundError):
                raise
            except Exception as error:
                # Another reader's death may have ended the volume's NIXL process, which restarts.
                failures = 1 if read.done > done else failures + 1
                if failures == ATTEMPTS:
                    raise UnavailableError(str(error)) from None
                await asyncio.sleep(RETRY_SECONDS)

    def _retire(self) -> None:
        """Replace the agent once this volume is gone, as it cannot drop a peer while it reads."""
        if (shared := _agents.get(self._is_local)) is not None:
            shared.retire()


class _Read:
    """The run of one copy plan. It can resume with a new agent, after its last complete batch."""

    def __init__(self, link: Link, source: Selection, target: Span) -> None:
        self.done = 0
        self.target = target
        self._link = link
        self._source = source

    async def run(self, shared: "_SharedAgent", exposed: Exposed) -> None:
        """Transfer the remaining batches. However this ends, none of them is left running."""
        transfers: deque[tuple[int, int]] = deque()  # each with the byte that it stops at
        with shared.registered(self.target.buffers) as ours:
            peer = shared.learn(exposed)
            theirs = np.array([exposed.addresses, exposed.numbers]).T
            try:
                for start in range(self.done, self.target.nbytes, PACE.batch_bytes):
                    if len(transfers) == PACE.in_flight:
                        await self._finish_first(shared, transfers)
                    stop = min(start + PACE.batch_bytes, self.target.nbytes)
                    rows = self._source.rows(start, stop), _rows_of(self.target.part(start, stop))
                    tables = descriptors(*rows, theirs, ours[:, ::2])
                    transfers.append((shared.agent.prepare_read(peer, *tables), stop))
                    shared.agent.start(transfers[-1][0])
                while transfers:
                    await self._finish_first(shared, transfers)
            except asyncio.CancelledError:
                # A second cancellation, or any failure, only cuts this short.
                with contextlib.suppress(Exception, asyncio.CancelledError):
                    async with asyncio.timeout(DRAIN_SECONDS):
                        while transfers:
                            await self._finish_first(shared, transfers)
                raise
            finally:
                if transfers:
                    shared.close()

    async def _finish_first(
        self, shared: "_SharedAgent", transfers: deque[tuple[int, int]]
    ) -> None:
        """Wait for the oldest transfer, and record its bytes as done."""
        (transfer, stop), started, link = transfers[0], time.monotonic(), self._link
        while True:
            await asyncio.sleep(0 if time.monotonic() - started < SPIN_SECONDS else 0.001)
            if any(shared.agent.is_done(transfer) for _ in range(POLLS)):
                break
            if link.closed:
                raise link.broken()
            if time.monotonic() - started > link.timeout:
                raise DeadlineError(f"{link.peer} sent nothing by NIXL for {link.timeout:g} s")
        shared.agent.release(transfer)
        transfers.popleft()
        self.done = stop


def descriptors(source: Rows, target: Rows, theirs: Ints, ours: Ints) -> tuple[Ints, Ints]:
    """Convert a plan to NIXL's form: for each side, an address, size and number for each piece.

    A piece is contiguous on both sides. `theirs` and `ours` have each buffer's address, and the
    number of its registration.
    """
    runs = wide_runs(source, 1), wide_runs(target, 1)
    *indices, position, size = intersect(
        *(edge for side in runs for edge in (side.position, side.position + side.length))
    )
    first, second = (
        np.column_stack(
            (
                buffers[side.buffer[index], 0]
                + side.offset[index]
                + position
                - side.position[index],
                size,
                buffers[side.buffer[index], 1],
            )
        )
        for side, index, buffers in zip(runs, indices, (theirs, ours), strict=True)
    )
    return first, second


def _rows_of(span: Span) -> Rows:
    return span.selection.rows(span.start, span.start + span.nbytes)


def _count_runs(rows: Rows) -> int:
    widths = np.frombuffer(rows.cells, np.int64)[WIDTH :: rows.columns]
    ends = np.clip(Selection(rows.cells, rows.columns).ends, rows.start, rows.stop)
    return int((np.diff(ends, prepend=rows.start) // np.maximum(widths, 1)).sum())


class _ClosedError(Exception):
    """Another read has destroyed the agent."""


class _SharedAgent:
    """This process's NIXL agent, which all its reads share. Use it on the client's loop."""

    def __init__(self, agent: nixl.Agent) -> None:
        self._agent: nixl.Agent | None = agent
        self._numbers = itertools.count(1)
        self._tables: dict[Buffers, Ints] = {}
        self._users: Counter[Buffers] = Counter()
        self._learned: set[tuple[bytes, int]] = set()

    @classmethod
    async def current(cls, is_local: bool) -> "_SharedAgent":
        async with _starting:
            if is_local not in _agents:
                agent = await in_thread(lambda: nixl.Agent(serves=False, is_local=is_local))
                _agents[is_local] = cls(agent)
            return _agents[is_local]

    @property
    def agent(self) -> nixl.Agent:
        if self._agent is None:
            raise _ClosedError
        return self._agent

    def learn(self, exposed: Exposed) -> bytes:
        """Tell the agent of a volume's registered memory, and return that peer's name."""
        peer = self.agent.learn(exposed.description)
        self._learned.update((peer, number) for number in exposed.numbers)
        if len(self._learned) > MAX_PEER_REGISTRATIONS:
            self.retire()
        return peer

    @contextlib.contextmanager
    def registered(self, buffers: Buffers) -> Iterator[Ints]:
        """Register a destination for the length of the block. A get's reads all share that.

        No registration is kept for the next get, as torch may free the memory at any time.
        """
        if buffers not in self._tables:
            places = np.frombuffer(buffers.places, np.int64).reshape(-1, 2)
            table = np.column_stack((places, list(itertools.islice(self._numbers, len(places)))))
            self.agent.register(table[table[:, 1] > 0])
            self._tables[buffers] = table
        self._users[buffers] += 1
        try:
            yield self._tables[buffers]
        finally:
            self._users -= Counter([buffers])
            if buffers not in self._users:
                table = self._tables.pop(buffers)
                if self._agent is not None:
                    self._agent.deregister(table[table[:, 1] > 0])
            if not self._users and self not in _agents.values():
                self.close()

    def retire(self) -> None:
        """Take no more reads, and close once those under way have ended."""
        for is_local in [scope for scope, shared in _agents.items() if shared is self]:
            del _agents[is_local]
        if not self._users and self._agent is not None:
            self.close()

    def close(self) -> None:
        agent, self._agent = self._agent, None
        if agent is not None:
            agent.close()
        self.retire()


def _after_fork() -> None:
    _inherited.extend(_agents.values())  # their destructors would end the parent's connections
    _agents.clear()


_agents: dict[bool, _SharedAgent] = {}  # by whether the agent uses only loopback
_starting = asyncio.Lock()
_inherited: list[_SharedAgent] = []
os.register_at_fork(after_in_child=_after_fork)
