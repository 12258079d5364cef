"""Runs a copy plan across a connection, in batches of bounded size with a few in flight.

On the wire a batch is its bytes end to end. The sender gathers them with its half of the plan, and
the receiver scatters them with the other half. Where a batch is one run of memory, the socket uses
that memory directly, and a volume also sends wide runs from where they lie. Batches are copied on
the event loop, because one takes under a millisecond and its bytes are then still in the cache.
"""

from collections.abc import Awaitable, Callable, Iterable, Iterator
from itertools import groupby
from typing import NamedTuple

from ..copying.engine import copy_now, method_for
from ..copying.plan import WIDTH, Rows, Selection, Span
from ..workers import together
from .spares import borrow

Range = tuple[int, int]  # start and stop, among a plan's bytes
Fetch = Callable[[list[Rows], memoryview], Awaitable[None]]
Send = Callable[[Rows, memoryview], Awaitable[None]]

MAX_RANGES = 1024  # in a batch
MIN_SENT_WIDTH = 4096  # narrower runs are quicker to gather than to hand to a socket one by one
MIN_MIXED_WIDTH = 256 << 10  # the same among several rows, each of which takes long to look up


class Pace(NamedTuple):
    batch_bytes: int
    in_flight: int


SOCKET_PACE = Pace(4 << 20, 2)


async def pull(
    fetch: Fetch,
    source: Selection,
    target: Span,
    pace: Pace = SOCKET_PACE,
    ranges: Iterable[Range] | None = None,
    start: int = 0,
) -> None:
    """Fill `target`, or only some `ranges` of it, with the source's bytes from `start` on.

    Once this has returned or raised, nothing more is written to the target.
    """
    batches = _batches([(0, target.nbytes)] if ranges is None else ranges, pace.batch_bytes)
    method = method_for(target.nbytes)

    async def move(batch: list[Range]) -> None:
        rows = [source.rows(start + first, start + stop) for first, stop in batch]
        parts = [target.part(first, stop) for first, stop in batch]
        if len(parts) == 1 and (window := parts[0].window()):
            await fetch(rows, window)
            return
        spare = borrow(sum(part.nbytes for part in parts))
        await fetch(rows, spare)
        arrived, position = Span.of(spare), 0
        for part in parts:
            copy_now(arrived.part(position, position + part.nbytes), part, method)
            position += part.nbytes

    await _run(move, batches, target.nbytes, pace)


async def push(send: Send, source: Span, target: Selection, pace: Pace = SOCKET_PACE) -> None:
    """Send all of `source` to the place that `target` selects at the other end."""

    async def move(batch: list[Range]) -> None:
        [(start, stop)] = batch
        part = source.part(start, stop)
        payload = part.window() or _gathered([part])
        await send(target.rows(start, stop), payload)

    await _run(move, _batches([(0, source.nbytes)], pace.batch_bytes), source.nbytes, pace)


def to_send(spans: list[Span]) -> list[memoryview]:
    """Return the spans' bytes for a socket: wide runs in place, and the others gathered."""
    if len(spans) != 1:
        return [_gathered(spans)]
    payload: list[memoryview] = []
    for part, is_wide in _split_by_width(spans[0]):
        windows = part.windows(1 + part.nbytes // MIN_SENT_WIDTH) if is_wide else None
        payload += windows or [_gathered([part])]
    return payload


def gather(spans: list[Span], memory: memoryview) -> memoryview:
    """Fill `memory` with the spans' bytes end to end, and return it."""
    whole, position = Span.of(memory), 0
    for span in spans:
        copy_now(span, whole.part(position, position + span.nbytes))
        position += span.nbytes
    return memory


def _gathered(spans: list[Span]) -> memoryview:
    return gather(spans, borrow(sum(span.nbytes for span in spans)))


def _split_by_width(span: Span) -> Iterator[tuple[Span, bool]]:
    """Cut a span between its rows, into parts that may be worth sending in place and the rest."""
    selection = span.selection
    if len(selection.ends) == 1:
        yield span, True
        return
    widths = memoryview(selection.cells).cast("q")[WIDTH :: selection.columns]
    start = row_count = 0
    for is_wide, rows in groupby(width >= MIN_MIXED_WIDTH for width in widths):
        row_count += len(list(rows))
        stop = min(selection.ends[row_count - 1] - span.start, span.nbytes)
        if stop > start:
            yield span.part(start, stop), is_wide
            start = stop


async def _run(
    move: Callable[[list[Range]], Awaitable[None]],
    batches: Iterator[list[Range]],
    nbytes: int,
    pace: Pace,
) -> None:
    async def worker() -> None:
        for batch in batches:
            await move(batch)

    count = min(pace.in_flight, -(-nbytes // pace.batch_bytes))
    await together(*(worker() for _ in range(count)))


def _batches(ranges: Iterable[Range], limit: int) -> Iterator[list[Range]]:
    batch: list[Range] = []
    room = limit
    for start, stop in ranges:
        while start < stop:
            size = min(stop - start, room)
            batch.append((start, start + size))
            start, room = start + size, room - size
            if not room or len(batch) == MAX_RANGES:
                yield batch
                batch, room = [], limit
    if batch:
        yield batch
