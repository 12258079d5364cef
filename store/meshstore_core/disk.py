"""Writing to files, as the service and the client both do it."""

import os


def write_all(fd: int, data: memoryview, offset: int) -> None:
    while data:
        written = os.pwrite(fd, data, offset)
        data, offset = data[written:], offset + written


def write_at(fd: int, data: memoryview, offset: int) -> None:
    """For a checkpoint's bytes."""
    write_all(fd, data, offset)
    if len(data) >= 1 << 20:
        # This starts the disk on these bytes now, so that the last fsync has little left to do.
        os.posix_fadvise(fd, offset, len(data), os.POSIX_FADV_DONTNEED)
