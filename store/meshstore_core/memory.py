"""Maps a volume's memory, faults it in, and returns it to the system.

The memory is a `memfd`. Unlike a file in /dev/shm, it goes away with the last process that has it
open or mapped, and it does not count against the size of /dev/shm, which is small in containers.
"""

import contextlib
import ctypes
import errno
import mmap
import os
import weakref
from collections.abc import Callable

from .errors import InvalidValueError
from .host import RANGE_PER_CAPACITY, address_space_limit

PAGE = 2 << 20  # memory is faulted in and returned in huge pages
SMALL_PAGE = mmap.PAGESIZE  # used only between scattered values, when room is short

Range = tuple[int, int]  # offset and size

_MAP_FIXED = 0x10
_MAP_NORESERVE = 0x4000
_MADV_POPULATE_READ = 22
_MADV_COLLAPSE = 25

_libc = ctypes.CDLL(None, use_errno=True)
_libc.mmap.restype = ctypes.c_ssize_t
_libc.mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_long]
_libc.munmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t]
_libc.madvise.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]


class Mapping:
    """Part of a file in this process's memory, unmapped when the last array over it dies.

    Unlike `mmap.mmap` it is aligned for huge pages and takes no file descriptor. Writes to a
    private mapping never reach the file.
    """

    def __init__(self, fd: int, offset: int, size: int, *, private: bool = False) -> None:
        lead = offset % PAGE
        span = lead + size + PAGE
        # Reserve a huge page more than needed, and map the file at an aligned place within.
        base = _mmap(0, span, 0, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS, -1, 0)
        weakref.finalize(self, _libc.munmap, base, span).atexit = False
        start = base + -base % PAGE
        sharing = mmap.MAP_PRIVATE if private else mmap.MAP_SHARED
        protection = mmap.PROT_READ | mmap.PROT_WRITE
        _mmap(start, lead + size, protection, sharing | _MAP_FIXED, fd, offset - lead)
        self.address = start + lead
        self.size = size

    @property
    def __array_interface__(self) -> dict[str, object]:
        return {
            "version": 3,
            "typestr": "|u1",
            "shape": (self.size,),
            "data": (self.address, False),
        }


class SharedFile:
    """A volume's `memfd`, and the volume's own mapping of it."""

    def __init__(self, size: int) -> None:
        self.fd = os.memfd_create("meshstore")
        os.ftruncate(self.fd, size)
        self._mapping = Mapping(self.fd, 0, size)
        whole = (ctypes.c_ubyte * size).from_address(self._mapping.address)
        self.bytes = memoryview(whole).cast("B")
        self.before_give_back: Callable[[list[Range]], None] = lambda ranges: None

    def fault_in(self, ranges: list[Range]) -> bool:
        """Back `ranges` with memory, keeping what they hold. Slow: call it off the event loop.

        MADV_COLLAPSE makes huge pages even where shared memory does not get them by default.
        They fault in many times faster, here and in each client that maps them. Returns
        whether all pages are huge. A range is either whole huge pages, or small pages within one.
        """
        are_huge = True
        for offset, size in ranges:
            if size < PAGE:
                os.posix_fallocate(self.fd, offset, size)
                are_huge = False
                continue
            for page in range(offset, offset + size, PAGE):
                address = self._mapping.address + page
                _libc.madvise(address, 1, _MADV_POPULATE_READ)  # an empty page does not collapse
                if _libc.madvise(address, PAGE, _MADV_COLLAPSE):
                    os.posix_fallocate(self.fd, page, PAGE)
                    are_huge = False
        return are_huge

    def give_back(self, ranges: list[Range]) -> list[Range]:
        """Return `ranges` to the system, in every process that maps them.

        The result is those that the system would not take, as gVisor takes none.
        """
        self.before_give_back(ranges)
        address = self._mapping.address
        return [
            (offset, size)
            for offset, size in ranges
            if _libc.madvise(address + offset, size, mmap.MADV_REMOVE)
        ]


def scratch(size: int) -> memoryview:
    """Return a temporary buffer. A large one gets huge pages, and is unmapped when it dies."""
    if size < PAGE:
        return memoryview(bytearray(size))
    # Only aligned, whole pages can be huge, and a disk fills small ones several times more slowly.
    memory = mmap.mmap(-1, size + 2 * PAGE, flags=mmap.MAP_PRIVATE)
    with contextlib.suppress(OSError):
        memory.madvise(mmap.MADV_HUGEPAGE)
    lead = -ctypes.addressof(ctypes.c_char.from_buffer(memory)) % PAGE
    return memoryview(memory)[lead : lead + size]


def prefer_huge_pages(address: int, size: int) -> None:
    """Ask for huge pages, with which fresh private memory faults in five times faster."""
    lead = -address % mmap.PAGESIZE
    _libc.madvise(address + lead, size - lead, mmap.MADV_HUGEPAGE)


def _mmap(address: int, size: int, protection: int, flags: int, fd: int, offset: int) -> int:
    mapped: int = _libc.mmap(address, size, protection, flags | _MAP_NORESERVE, fd, offset)
    if mapped != -1:
        return mapped
    code, limit = ctypes.get_errno(), address_space_limit()
    if code == errno.ENOMEM and limit is not None:
        raise InvalidValueError(
            f"cannot map {size:,} bytes of the store, because `ulimit -v` limits process "
            f"{os.getpid()} to {limit:,} bytes of addresses. A volume takes {RANGE_PER_CAPACITY} "
            "times its capacity in addresses, though not in memory, in its own process and in each "
            "client on its host. Run `ulimit -v unlimited`, or lower capacity=."
        )
    raise OSError(code, f"cannot map {size:,} bytes: {os.strerror(code)}")
