from typing import Any

def prepare(cells: bytes, columns: int) -> tuple[Any, bytes]:
    """Check a table. Returns it ready to run, and the int64 byte count at each row's end."""

def copy(
    source: tuple[Any, bytes, int],
    target: tuple[Any, bytes, int],
    nbytes: int,
    threads: int,
    method: int,
    stop: bytearray,
) -> None:
    """Copy bytes, or raise `ValueError` before the first one if a row is outside its buffers.

    Each side is a prepared table, its buffers as int64 pairs of address and size, and the byte of
    the table to start at. The copy ends early once another thread sets `stop[0]`.
    `method` is the number of a `methods.Method`.
    """

def decrypt(
    functions: tuple[int, int, int], ssl: int, bio: int, fd: int, into: memoryview
) -> tuple[int, int]:
    """Fill `into` from a TLS connection, as far as its socket has bytes, without the GIL.

    `functions` are the addresses of OpenSSL's `SSL_read`, `SSL_get_error` and `BIO_write`. `bio`
    is the memory that `ssl` reads, which is refilled from the socket `fd` unless that is -1.
    Returns the number of bytes, and OpenSSL's code for why it stopped.
    """

def time_copy(
    source: tuple[Any, bytes, int], target: tuple[Any, bytes, int], nbytes: int, method: int
) -> float:
    """As `copy` on one thread, but it keeps the GIL, and returns the seconds that it took."""

def method_count() -> int:
    """How many methods this processor can run. They are numbered from 0."""

def evict(memory: memoryview) -> None:
    """Take some memory out of the processor's caches. What it holds stays the same."""
