"""Reads a large range of a local disk past the page cache, unless it is there already.

Filling the cache takes more of the processor than the rest of a load together, and holds the
checkpoint in memory a second time. A direct read needs aligned memory, so it goes through a small
buffer. Network and FUSE file systems keep the ordinary way, as they depend on reading ahead.
"""

import ctypes
import errno
import mmap
import os
from collections.abc import Sequence

from ..copying.engine import BEST_METHOD, copy_now
from ..copying.plan import Buffers, Selection, Span
from ..memory import PAGE, scratch

MIN_BYTES = 1 << 20
ALIGNMENT = 4096
BUFFER_BYTES = 2 * PAGE

_libc = ctypes.CDLL(None, use_errno=True)
_libc.mincore.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_char_p]


def read_uncached(fd: int, offset: int, buffers: Sequence[memoryview]) -> bool:
    """Fill the buffers. False if this way does not suit, and they are to be read as usual."""
    nbytes, status = sum(map(len, buffers)), os.fstat(fd)
    is_on_device = os.major(status.st_dev) != 0
    if nbytes < MIN_BYTES or not is_on_device or offset + nbytes > status.st_size:
        return False
    try:
        if _is_cached(fd, offset, nbytes):
            return False
        direct = os.open(f"/proc/self/fd/{fd}", os.O_RDONLY | os.O_DIRECT)
    except (OSError, ValueError):  # the file system lacks either, or the file has just shrunk
        return False
    try:
        return _read(direct, offset, _end_to_end(buffers))
    except OSError as error:
        if error.errno != errno.EINVAL:  # which means a device with larger blocks
            raise
        return False
    finally:
        os.close(direct)


def _read(fd: int, offset: int, target: Span) -> bool:
    buffer, stop = scratch(BUFFER_BYTES), offset + target.nbytes
    source = Span.of(buffer)
    for start in range(offset - offset % ALIGNMENT, stop, BUFFER_BYTES):
        first, last = max(start, offset), min(start + BUFFER_BYTES, stop)
        if start + os.preadv(fd, [buffer[: last - start + -last % ALIGNMENT]], start) < last:
            return False
        arrived = source.part(first - start, last - start)
        copy_now(arrived, target.part(first - offset, last - offset), BEST_METHOD)
    return True


def _is_cached(fd: int, offset: int, nbytes: int) -> bool:
    """Whether most of it is. Of a file that this user may not write, Linux always says so."""
    lead = offset % mmap.PAGESIZE
    pages = ctypes.create_string_buffer(-(-(lead + nbytes) // mmap.PAGESIZE))
    with mmap.mmap(fd, lead + nbytes, access=mmap.ACCESS_COPY, offset=offset - lead) as mapped:
        address = ctypes.addressof(ctypes.c_char.from_buffer(mapped))
        has_failed = _libc.mincore(address, lead + nbytes, pages)
    return bool(has_failed) or 2 * pages.raw.count(0) < len(pages)


def _end_to_end(buffers: Sequence[memoryview]) -> Span:
    held = [Buffers.within(each, [(0, len(each))]) for each in buffers]
    rows = [(number, 1, 0, len(each)) for number, each in enumerate(buffers)]
    return Span(Selection.of(rows), Buffers(b"".join(each.places for each in held), held))
