"""Small helpers for writing and locking local files."""

import ctypes
import fcntl
import os
from pathlib import Path

RENAME_NOREPLACE, RENAME_EXCHANGE = 1, 2

_AT_FDCWD = -100
_libc = ctypes.CDLL(None, use_errno=True)


def write_all(fd: int, data: memoryview, offset: int) -> None:
    """Write all of `data` at an offset. One `pwrite` may write only part of it."""
    while data:
        written = os.pwrite(fd, data, offset)
        data, offset = data[written:], offset + written


def sync(path: Path) -> None:
    """Make a file's contents durable, or the list of names in a directory."""
    fd = os.open(path, os.O_RDONLY)
    try:
        os.fsync(fd)
    finally:
        os.close(fd)


def make_folder(folder: Path) -> None:
    """Like `mkdir -p`, but each new directory is durable when this returns."""
    if not folder.exists():
        make_folder(folder.parent)
        folder.mkdir(exist_ok=True)
        sync(folder.parent)


def rename(source: Path, target: Path, flag: int) -> None:
    """Rename with one of the flags of `renameat2`, which Python does not offer."""
    if _libc.renameat2(_AT_FDCWD, bytes(source), _AT_FDCWD, bytes(target), flag):
        code = ctypes.get_errno()
        raise OSError(code, os.strerror(code))


def try_lock(fd: int) -> bool | None:
    """Return True if the lock was taken, False if another holds it, and None without locks."""
    try:
        fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        return False if isinstance(error, BlockingIOError) else None
    return True
