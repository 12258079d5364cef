"""Writing a checkpoint's bytes, as a volume and a client both do it."""

import os


def write_at(fd: int, data: memoryview, offset: int) -> None:
    start, size = offset, len(data)
    while data:
        written = os.pwrite(fd, data, offset)
        data, offset = data[written:], offset + written
    if size >= 1 << 20:
        # This starts the disk on these bytes now, so that the last fsync has little left to do.
        os.posix_fadvise(fd, start, size, os.POSIX_FADV_DONTNEED)
