"""Implements `Location` for a mounted file system."""

import contextlib
import ctypes
import errno
import mmap
import os
import re
import stat
import weakref
from collections.abc import Iterator, Sequence
from pathlib import Path

from ..copying.engine import copy_now
from ..copying.methods import Method
from ..copying.plan import Buffers, Selection, Span
from ..disk import RENAME_NOREPLACE, make_folder, rename, sync, write_all
from ..memory import PAGE, scratch
from .location import FileWriter, Info, Location

MAX_BUFFERS = 1024  # the most that one `preadv` accepts

_TEMPORARY = re.compile(r"\.meshstore-[0-9a-f]{16}\.partial")
_NO_HARD_LINKS = (errno.EPERM, errno.EOPNOTSUPP, errno.ENOSYS)
_NO_SIDE_EFFECTS = os.O_NONBLOCK | os.O_NOCTTY  # in case the file is a pipe or a terminal


class LocalPath(Location):
    """A file or directory at an absolute `path`."""

    is_remote = False

    def __init__(self, path: str | Path) -> None:
        self.path = Path(path).absolute()
        self._descriptor: int | None = None

    def __str__(self) -> str:
        return str(self.path)

    def __fspath__(self) -> str:
        return str(self.path)

    def __truediv__(self, name: str) -> "LocalPath":
        return LocalPath(self.path / name)

    @property
    def parent(self) -> "LocalPath":
        return LocalPath(self.path.parent)

    def info(self) -> Info | None:
        try:
            return _info(os.stat(self.path if self._descriptor is None else self._descriptor))
        except OSError as error:
            if error.errno in (errno.ENOENT, errno.ENOTDIR, errno.ELOOP):
                return None
            raise

    def children(self) -> dict[str, Info]:
        children = {}
        with contextlib.suppress(FileNotFoundError), os.scandir(self.path) as entries:
            for entry in entries:
                try:
                    children[entry.name] = _info(entry.stat())
                except OSError:  # as for a link to nowhere
                    children[entry.name] = Info("other")
        return children

    def names(self) -> list[str]:
        try:
            return sorted(os.listdir(self.path))
        except FileNotFoundError:
            return []

    def read_into(self, offset: int, buffers: Sequence[memoryview], tag: str | None = None) -> int:
        with self._opened() as fd:
            if tag is not None and _info(os.fstat(fd)).tag != tag:
                raise OSError(errno.ESTALE, "it is not the file that the caller opened")
            unfilled, done = [buffer for buffer in reversed(buffers) if buffer], 0
            if read_uncached(fd, offset, unfilled[::-1]):
                return sum(map(len, unfilled))
            while unfilled:
                size = os.preadv(fd, unfilled[: -MAX_BUFFERS - 1 : -1], offset + done)
                if not size:
                    break
                done += size
                while unfilled and size >= len(unfilled[-1]):
                    size -= len(unfilled.pop())
                if size:
                    unfilled[-1] = unfilled[-1][size:]
            return done

    def writer(self, size: int) -> FileWriter:
        fd = self._open(os.O_WRONLY | _NO_SIDE_EFFECTS)
        status = os.fstat(fd)
        if status.st_size or not stat.S_ISREG(status.st_mode):
            os.close(fd)
            raise OSError(errno.EEXIST, "it is not an empty file")
        return _LocalWriter(fd)

    def put(self, data: bytes) -> None:
        with _staged(data, self.path.parent) as temporary:
            temporary.replace(self.path)

    def create(self, data: bytes) -> bool:
        with _staged(data, self.path.parent) as temporary:
            return _name_if_free(temporary, self.path)

    def delete(self) -> None:
        with contextlib.suppress(FileNotFoundError):
            self.path.unlink()
            sync(self.path.parent)

    def held(self) -> "LocalPath":
        """Return a copy that keeps the file open until the copy is garbage collected."""
        same_file = LocalPath(self.path)
        with self._opened() as fd:
            same_file._descriptor = os.dup(fd)
        weakref.finalize(same_file, os.close, same_file._descriptor)
        return same_file

    @contextlib.contextmanager
    def _opened(self) -> Iterator[int]:
        if self._descriptor is not None:
            yield self._descriptor
            return
        fd = self._open(os.O_RDONLY | _NO_SIDE_EFFECTS)
        try:
            yield fd
        finally:
            os.close(fd)

    def _open(self, flags: int) -> int:
        return os.open(self.path, flags)


class _LocalWriter:
    """A `FileWriter` for an open file descriptor, which it closes."""

    def __init__(self, fd: int) -> None:
        self._fd = fd
        self._offset = 0

    def write(self, data: memoryview) -> None:
        write_all(self._fd, data, self._offset)
        if len(data) >= 1 << 20:
            # This starts writing the bytes to disk now, so the final fsync has little left to do.
            os.posix_fadvise(self._fd, self._offset, len(data), os.POSIX_FADV_DONTNEED)
        self._offset += len(data)

    def finish(self) -> None:
        os.fsync(self._fd)
        fd, self._fd = self._fd, -1
        os.close(fd)

    def abort(self) -> None:
        fd, self._fd = self._fd, -1
        with contextlib.suppress(OSError):
            os.close(fd)

    def interrupt(self) -> None:
        """Do nothing, because a system call on a disk cannot be ended early."""


def _info(status: os.stat_result) -> Info:
    tag = f"{status.st_ino}-{status.st_size}-{status.st_mtime_ns}"
    if stat.S_ISREG(status.st_mode):
        return Info("file", status.st_size, tag, modified=status.st_mtime)
    if stat.S_ISDIR(status.st_mode):
        return Info("folder", 0, tag, modified=status.st_mtime)
    return Info("other", 0, tag, modified=status.st_mtime)


# Files that appear whole


def is_temporary(name: str) -> bool:
    """Whether this names a file that `put` or `create` is writing, or was killed in."""
    return _TEMPORARY.fullmatch(name) is not None


@contextlib.contextmanager
def _staged(data: bytes, folder: Path) -> Iterator[Path]:
    """Write a durable temporary file, which the block gives its real name."""
    make_folder(folder)
    temporary = folder / f".meshstore-{os.urandom(8).hex()}.partial"
    try:
        with open(temporary, "xb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        yield temporary
    finally:
        with contextlib.suppress(OSError):
            temporary.unlink()
    sync(folder)


def _name_if_free(file: Path, name: Path) -> bool:
    """Give a file a name unless that is taken. Only a hard link does so atomically on NFS."""
    try:
        os.link(file, name)
    except OSError as error:
        if error.errno in _NO_HARD_LINKS:
            return _rename_if_free(file, name)
        # NFS repeats a request whose reply was lost, and then reports our own link as a failure.
        if file.stat().st_nlink > 1:
            return True
        if error.errno == errno.EEXIST:
            return False
        raise
    return True


def _rename_if_free(file: Path, name: Path) -> bool:
    """Stand in for a hard link on file systems without them, such as a bucket under FUSE."""
    with contextlib.suppress(OSError):
        rename(file, name, RENAME_NOREPLACE)
        return True
    if os.path.lexists(name):
        return False
    file.rename(name)  # this file system offers no way to close the gap after the check
    return True


# Direct I/O

MIN_DIRECT_BYTES = 1 << 20
ALIGNMENT = 4096
BUFFER_BYTES = 2 * PAGE

_libc = ctypes.CDLL(None, use_errno=True)
_libc.mincore.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_char_p]


def read_uncached(fd: int, offset: int, buffers: Sequence[memoryview]) -> bool:
    """Fill the buffers with direct I/O. Return False if they should be read normally.

    Filling the page cache takes more CPU time than all the rest of a load, and holds the checkpoint
    in memory a second time. So a large range on a local device bypasses the cache, unless it is
    already there. Network and FUSE file systems are read normally, because they depend on
    read-ahead.
    """
    nbytes, status = sum(map(len, buffers)), os.fstat(fd)
    if nbytes < MIN_DIRECT_BYTES or offset + nbytes > status.st_size:
        return False
    if not _is_block_device(status.st_dev):
        return False
    try:
        if _is_cached(fd, offset, nbytes):
            return False
        direct = os.open(f"/proc/self/fd/{fd}", os.O_RDONLY | os.O_DIRECT)
    except (OSError, ValueError):  # no mmap or O_DIRECT here, or the file has just shrunk
        return False
    try:
        if len(buffers) == 1 and _is_aligned(offset, buffers[0]):
            return os.preadv(direct, buffers, offset) == nbytes
        return _read_direct(direct, offset, _end_to_end(buffers))
    except OSError as error:
        if error.errno != errno.EINVAL:  # EINVAL means that the device needs a larger alignment
            raise
        return False
    finally:
        os.close(direct)


def _is_block_device(device: int) -> bool:
    """Ask the kernel, as Lustre and others make up device numbers that look like a disk's."""
    return os.path.exists(f"/sys/dev/block/{os.major(device)}:{os.minor(device)}")


def _is_aligned(offset: int, buffer: memoryview) -> bool:
    address = ctypes.addressof(ctypes.c_char.from_buffer(buffer))
    return not any(number % ALIGNMENT for number in (offset, address, len(buffer)))


def _read_direct(fd: int, offset: int, target: Span) -> bool:
    """Read through a small buffer, as direct I/O must be aligned. Return False at an early end."""
    buffer, stop = scratch(BUFFER_BYTES), offset + target.nbytes
    source = Span.of(buffer)
    for start in range(offset - offset % ALIGNMENT, stop, BUFFER_BYTES):
        first, last = max(start, offset), min(start + BUFFER_BYTES, stop)
        if start + os.preadv(fd, [buffer[: last - start + -last % ALIGNMENT]], start) < last:
            return False
        arrived = source.part(first - start, last - start)
        copy_now(arrived, target.part(first - offset, last - offset), Method.BEST)
    return True


def _is_cached(fd: int, offset: int, nbytes: int) -> bool:
    """Whether most of a range is in the page cache.

    Linux always says that it is for a file that this user may not write.
    """
    lead = offset % mmap.PAGESIZE
    pages = ctypes.create_string_buffer(-(-(lead + nbytes) // mmap.PAGESIZE))
    with mmap.mmap(fd, lead + nbytes, access=mmap.ACCESS_COPY, offset=offset - lead) as mapped:
        address = ctypes.addressof(ctypes.c_char.from_buffer(mapped))
        has_failed = _libc.mincore(address, lead + nbytes, pages)
    return bool(has_failed) or 2 * pages.raw.count(0) < len(pages)


def _end_to_end(buffers: Sequence[memoryview]) -> Span:
    wrapped = [Buffers.within(buffer, [(0, len(buffer))]) for buffer in buffers]
    rows = [(number, 1, 0, len(buffer)) for number, buffer in enumerate(buffers)]
    return Span(Selection.of(rows), Buffers(b"".join(part.places for part in wrapped), wrapped))
