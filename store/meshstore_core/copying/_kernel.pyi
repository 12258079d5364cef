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

    `method` is 0 for `memcpy`, which suits bytes that are in the cache; 1 to prefetch both sides;
    and 2 to prefetch the source and write with streaming stores, where the processor has them.
    """

def best_method() -> int:
    """The fastest on this processor for more bytes than its cache holds."""
