"""Small helpers for writing local files, shared by the journal and by checkpoints."""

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
