"""The kernel's ways to move bytes, and how a host finds its fastest.

No method wins everywhere. The interleave is the fastest on an Ice Lake Xeon and the slowest on a
Zen 3 EPYC, and a Skylake Xeon does best with no streaming stores at all. So the first large copy on
a host times them all, which takes some tens of milliseconds. Every method moves the same bytes, so
a wrong choice can cost only time.

A *trial* copies a few megabytes on one thread, in one of the layouts that puts and gets have. Both
ends are taken out of the caches first, so it behaves like a part of a far larger copy. A busy host
can make a trial slower but never faster, so only the shortest time of each trial is kept.

The times go in a file in this user's private folder, where the user's other processes find them
until the host reboots. In case all of a measurement fell in a busy moment, a large copy repeats it
a minute later, and then ever more rarely. Each repeat can only shorten the times.
"""

import contextlib
import fcntl
import math
import os
import time
from collections.abc import Iterator
from enum import IntEnum
from pathlib import Path
from typing import NamedTuple

import msgspec

from ..addresses import private_folder
from ..disk import try_lock
from ..errors import UnavailableError
from ..host import boot_id
from ..memory import PAGE, scratch
from .plan import Selection, Span, runner


class Method(IntEnum):
    """How the kernel moves bytes."""

    BEST = -1  # whichever of the others is this host's fastest for more bytes than its cache holds
    MEMCPY = 0
    PREFETCHED = 1  # ordinary stores, with both sides prefetched across runs and pages
    STREAMED = 2  # stores that bypass the cache, in one straight line
    INTERLEAVED = 3  # the same, to four pages of a long run in turn

    @property
    def description(self) -> str:
        return _DESCRIPTIONS[self]


_DESCRIPTIONS = {
    Method.BEST: "the fastest method",
    Method.MEMCPY: "memcpy",
    Method.PREFETCHED: "prefetched stores",
    Method.STREAMED: "straight streaming stores",
    Method.INTERLEAVED: "interleaved streaming stores",
}

METHODS = [Method(number) for number in range(runner.method_count())]  # those that can run here


class Layout(NamedTuple):
    """Where a copy's bytes lie, relative to the start of a page."""

    name: str
    source_offset: int
    target_offset: int
    run_bytes: int = 0  # if not 0, the source is runs this long, with gaps as long between them

    def spans(self, source: memoryview, target: memoryview, nbytes: int) -> tuple[Span, Span]:
        """Return the two ends of such a copy, in memory that starts at a page."""
        width = self.run_bytes or nbytes
        runs = Selection.of([(0, 1, self.source_offset, width, nbytes // width, 2 * width)])
        whole = Selection.of([(0, 1, self.target_offset, nbytes)])
        return Span(runs, Span.of(source).buffers), Span(whole, Span.of(target).buffers)


# A large torch tensor starts 64 bytes into a page, and an extent at its start. Some methods are
# three times slower when the two ends differ like that.
LAYOUTS = (
    Layout("tensor to extent", 64, 0),
    Layout("extent to tensor", 0, 64),
    Layout("aligned alike", 0, 0),
    Layout("columns to tensor", 0, 64, run_bytes=512),
)

TRIAL_BYTES = 2 << 20
ROUNDS = 3
# A trial ends before its ordinary stores are written back, and one thread does not fill the memory
# bus. Both flatter the methods that do not stream, so those must win clearly.
ORDINARY_STORE_HANDICAP = 1.1
REPEAT_AFTER_SECONDS = (60, 600, 3600, 86400)  # the last holds from then on
LOOK_AGAIN_SECONDS = 1  # while another process measures

_MAX_FILE_BYTES = 4096


class Timings(msgspec.Struct, frozen=True):
    """All that a host has measured."""

    seconds: list[list[float]]  # the shortest trial of each method, in each layout
    measurements: int
    due: float  # when to measure again, by `time.time()`

    def fastest(self) -> Method:
        return min(METHODS, key=self._cost)

    def _cost(self, method: Method) -> float:
        total = sum(self.seconds[method])
        if method in (Method.STREAMED, Method.INTERLEAVED):
            return total
        return total * ORDINARY_STORE_HANDICAP


class Chooser:
    """One process's knowledge of the fastest method. Any thread may use it, also after a fork."""

    def __init__(self) -> None:
        self._timings = Timings([[math.inf] * len(LAYOUTS) for _ in METHODS], 0, 0.0)
        self._method = min(Method.STREAMED, METHODS[-1])  # until there are timings
        self._valid_until = 0.0

    def best_method(self) -> Method:
        """Return this host's fastest method. It may measure, but never waits for another to."""
        if len(METHODS) > 1 and time.time() >= self._valid_until:
            self._valid_until = time.time() + LOOK_AGAIN_SECONDS
            with contextlib.suppress(OSError):  # memory or the disk is full; the copy goes on
                self._update()
        return self._method

    def _update(self) -> None:
        with _shared_file() as fd:
            self._adopt(_read(fd))
            if time.time() < self._timings.due:
                return
            if try_lock(fd) is False:  # another is measuring; without locks, two may at once
                return
            self._adopt(_read(fd))  # another process may have finished just before the lock
            if time.time() < self._timings.due:
                return
            self._adopt(_measure(self._timings))
            _write(fd, self._timings)

    def _adopt(self, timings: Timings | None) -> None:
        if timings is not None and timings.measurements > self._timings.measurements:
            self._timings = timings
            self._method = timings.fastest()
            self._valid_until = max(self._valid_until, timings.due)


best_method = Chooser().best_method


def _measure(earlier: Timings) -> Timings:
    """Run every trial, and keep whichever times are shorter than the earlier ones."""
    source, target = scratch(2 * TRIAL_BYTES), scratch(TRIAL_BYTES + PAGE)
    for memory in source, target:
        # Pages that were never written are all one page of zeros.
        memory[::4096] = bytes(len(memory) // 4096)
    seconds = [list(times) for times in earlier.seconds]
    for _ in range(ROUNDS):
        for index, layout in enumerate(LAYOUTS):
            for method in METHODS:
                trial = _time_trial(method, layout, source, target)
                seconds[method][index] = min(seconds[method][index], trial)
    pause = REPEAT_AFTER_SECONDS[min(earlier.measurements, len(REPEAT_AFTER_SECONDS) - 1)]
    return Timings(seconds, earlier.measurements + 1, time.time() + pause)


def _time_trial(method: Method, layout: Layout, source: memoryview, target: memoryview) -> float:
    spans = layout.spans(source, target, TRIAL_BYTES)
    from_side, to_side = [(span.selection.prepared, span.buffers.places, 0) for span in spans]
    runner.evict(source if layout.run_bytes else source[:TRIAL_BYTES])
    runner.evict(target[:TRIAL_BYTES])
    return runner.time_copy(from_side, to_side, TRIAL_BYTES, method)


def shared_path() -> Path:
    return private_folder(create=True) / f"copy-times-{boot_id()}.json"


@contextlib.contextmanager
def _shared_file() -> Iterator[int]:
    """Open the host's file, or an empty one in memory if there is no folder to trust."""
    try:
        fd = os.open(shared_path(), os.O_RDWR | os.O_CREAT, 0o600)
    except (OSError, UnavailableError):
        fd = os.memfd_create("copy-times")
    try:
        yield fd
    finally:
        with contextlib.suppress(OSError):
            fcntl.flock(fd, fcntl.LOCK_UN)  # closing is not enough if another thread has forked
        os.close(fd)


def _read(fd: int) -> Timings | None:
    """Return None for a file that is empty, half written, or from a release with other trials."""
    try:
        timings = msgspec.json.decode(os.pread(fd, _MAX_FILE_BYTES, 0), type=Timings)
    except (msgspec.DecodeError, UnicodeDecodeError):
        return None
    if [len(times) for times in timings.seconds] != [len(LAYOUTS)] * len(METHODS):
        return None
    return timings


def _write(fd: int, timings: Timings) -> None:
    os.ftruncate(fd, 0)
    os.pwrite(fd, msgspec.json.encode(timings), 0)
