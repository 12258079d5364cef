"""Runs copies: small ones on the calling thread, and large ones off the event loop."""

from ..errors import InvalidValueError
from ..workers import INLINE_BYTES, in_thread
from .methods import Method as Method
from .methods import best_method
from .plan import Span, runner

MAX_THREADS = 8  # enough to fill the memory bus
# Streaming stores bypass the cache, so they are slower where the result would have fitted in it.
STREAMING_BYTES = 8 << 20

IS_COMPILED = runner.__name__.endswith("_kernel")


def method_for(nbytes: int) -> Method:
    """Choose a method for a transfer of `nbytes` in all, which is not read until it is done."""
    return Method.BEST if nbytes >= STREAMING_BYTES else Method.PREFETCHED


def copy_now(
    source: Span,
    target: Span,
    method: Method = Method.PREFETCHED,
    threads: int = 1,
    stop: bytearray | None = None,
) -> None:
    """Copy one span into another of the same length, and return when that is done.

    Raises:
        InvalidValueError: A row lies outside its buffers. Nothing was copied.
    """
    if source.nbytes != target.nbytes:
        raise InvalidValueError(f"cannot copy {source.nbytes:,} bytes into {target.nbytes:,}")
    if method is Method.BEST:
        method = best_method()
    with source.buffers.guard, target.buffers.guard:
        try:
            runner.copy(
                (source.selection.prepared, source.buffers.places, source.start),
                (target.selection.prepared, target.buffers.places, target.start),
                source.nbytes,
                min(threads, MAX_THREADS),
                method,
                stop or bytearray(),
            )
        except ValueError as error:
            raise InvalidValueError(f"a copy plan is malformed: {error}") from None


async def copy(
    source: Span, target: Span, method: Method = Method.PREFETCHED, threads: int = 1
) -> None:
    """As `copy_now`. If cancelled, it stops within milliseconds, and raises once it has."""
    if source.nbytes <= INLINE_BYTES:
        return copy_now(source, target, method)
    stop = bytearray(1)

    def interrupt() -> None:
        stop[0] = 1

    await in_thread(copy_now, source, target, method, threads, stop, interrupt=interrupt)
