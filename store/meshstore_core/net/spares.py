"""Buffers for batches, which are reused, as fresh memory takes longer to fault in than to fill.

A caller cannot tell when a buffer's last user has finished. A socket keeps a payload until a slow
reader has taken it, and a link may still have the buffer of a call that was cancelled. So a buffer
is never handed back by hand. It is lent as a `memoryview`, and returns by itself once that view and
all that were made from it are gone: at the moment when Python would otherwise have freed it.

Sizes are powers of two, and a few buffers of each are kept. They go back to the system a few
seconds after the last loan.
"""

import asyncio
import ctypes
import weakref
from collections import defaultdict, deque

from ..memory import scratch

MIN_REUSED_BYTES = 128 << 10  # `malloc` reuses smaller blocks well enough
MAX_IDLE = 4  # of each size
SWEEP_SECONDS = 2.0


class _Shelf:
    """An event loop's idle buffers. Only its timer keeps it alive, and only while it is in use."""

    def __init__(self) -> None:
        self._idle = defaultdict[int, deque[memoryview]](lambda: deque(maxlen=MAX_IDLE))
        self._was_used = True
        self._sweep()

    def lend(self, capacity: int) -> memoryview:
        self._was_used = True
        idle = self._idle[capacity]
        # The latest to return is the likeliest to be in the processor's cache.
        memory = idle.pop() if idle else scratch(capacity)
        loan = (ctypes.c_ubyte * capacity).from_buffer(memory)  # every view keeps this alive
        weakref.finalize(loan, _take_back, weakref.ref(idle), memory).atexit = False
        return memoryview(loan).cast("B")

    def _sweep(self) -> None:
        if self._was_used:
            self._was_used = False
            asyncio.get_running_loop().call_later(SWEEP_SECONDS, self._sweep)


_shelves = weakref.WeakValueDictionary[asyncio.AbstractEventLoop, _Shelf]()


def borrow(size: int) -> memoryview:
    """Return `size` bytes that nothing else refers to, with any contents. Call it on a loop."""
    if size < MIN_REUSED_BYTES:
        return memoryview(bytearray(size))
    loop = asyncio.get_running_loop()
    shelf = _shelves.get(loop)
    if shelf is None:
        shelf = _shelves[loop] = _Shelf()
    return shelf.lend(1 << (size - 1).bit_length())[:size]


def _take_back(lender: weakref.ref[deque[memoryview]], memory: memoryview) -> None:
    """Shelve a buffer whose loan has ended, unless its shelf has gone. Any thread may call it."""
    idle = lender()
    if idle is not None:
        idle.append(memory)
