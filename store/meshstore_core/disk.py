"""Small helpers for writing and locking local files."""

import fcntl
import os
from pathlib import Path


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


def try_lock(fd: int) -> bool | None:
    """Return True if the lock was taken, False if another holds it, and None without locks."""
    try:
        fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        return False if isinstance(error, BlockingIOError) else None
    return True
