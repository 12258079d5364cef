"""Runs a copy plan across a connection, in batches of bounded size with a few in flight.

On the wire a batch is its bytes end to end. The sender gathers them with its half of the plan, and
the receiver scatters them with the other half. Where a batch is one run of memory, the socket uses
that memory directly. Batches are copied on the event loop, because one takes under a millisecond
and its bytes are then still in that core's cache.
"""

from collections.abc import Awaitable, Callable, Iterable, Iterator
from typing import NamedTuple

from ..copying.engine import copy_now, method_for
from ..copying.plan import Rows, Selection, Span
from ..workers import together

Range = tuple[int, int]  # start and stop, among a plan's bytes
Fetch = Callable[[list[Rows], memoryview], Awaitable[None]]
Send = Callable[[Rows, memoryview], Awaitable[None]]

MAX_RANGES = 1024  # in a batch
MIN_SENT_WIDTH = 4096  # narrower runs are quicker to gather than to hand to a socket one by one


class Pace(NamedTuple):
    batch_bytes: int
    in_flight: int


SOCKET_PACE = Pace(2 << 20, 3)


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
    remaining = _batches([(0, target.nbytes)] if ranges is None else ranges, pace.batch_bytes)
    method = method_for(target.nbytes)

    async def worker() -> None:
        spare = None
        for batch in remaining:
            rows = [source.rows(start + first, start + stop) for first, stop in batch]
            parts = [target.part(*each) for each in batch]
            if len(parts) == 1 and (window := parts[0].window()):
                await fetch(rows, window)
                continue
            spare = spare or memoryview(bytearray(min(target.nbytes, pace.batch_bytes)))
            await fetch(rows, spare[: sum(part.nbytes for part in parts)])
            arrived, at = Span.of(spare), 0
            for part in parts:
                copy_now(arrived.part(at, at + part.nbytes), part, method)
                at += part.nbytes

    await _run(worker, target.nbytes, pace)


async def push(send: Send, source: Span, target: Selection, pace: Pace = SOCKET_PACE) -> None:
    """Send all of `source` to the place that `target` selects at the other end."""
    remaining = _batches([(0, source.nbytes)], pace.batch_bytes)

    async def worker() -> None:
        spare = None
        for [(start, stop)] in remaining:
            part = source.part(start, stop)
            if not (payload := part.window()):
                spare = spare or memoryview(bytearray(min(source.nbytes, pace.batch_bytes)))
                payload = spare[: part.nbytes]
                copy_now(part, Span.of(payload))
            await send(target.rows(start, stop), payload)

    await _run(worker, source.nbytes, pace)


def to_send(spans: list[Span]) -> list[memoryview]:
    """Return the spans' bytes for a socket: in place if their runs are wide, or else gathered."""
    windows = spans[0].windows(1 + spans[0].nbytes // MIN_SENT_WIDTH) if len(spans) == 1 else None
    return windows or [packed(spans)]


def packed(spans: list[Span]) -> memoryview:
    """Return the spans' bytes end to end. They are copied unless they are one run already."""
    if len(spans) == 1 and (window := spans[0].window()):
        return window
    import numpy  # unlike a bytearray, its memory is not cleared first

    memory = numpy.empty(sum(span.nbytes for span in spans), "u1").data
    whole, at = Span.of(memory), 0
    for span in spans:
        copy_now(span, whole.part(at, at + span.nbytes))
        at += span.nbytes
    return memory


async def _run(worker: Callable[[], Awaitable[None]], nbytes: int, pace: Pace) -> None:
    count = min(pace.in_flight, -(-nbytes // pace.batch_bytes))
    await together(*(worker() for _ in range(count)))  # type: ignore[arg-type]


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
