"""Writes a file from an event loop, in batches that may become ready out of order."""

import asyncio
import errno
from collections.abc import Callable

from ..workers import in_thread
from .location import FileWriter, Location


class OrderedWriter:
    """Lets concurrent tasks write one file, which a `FileWriter` must get in order.

    After one write has failed, all others fail too. Always end it with `close`.
    """

    def __init__(self, file: Location, size: int) -> None:
        self._file = file
        self._size = size
        self._writer: FileWriter | None = None
        self._written = 0
        self._error: OSError | None = None
        self._turn = asyncio.Condition()

    async def write(self, offset: int, data: memoryview) -> None:
        """Wait until all bytes before `offset` have been written, and then write these."""
        async with self._turn:
            await self._turn.wait_for(lambda: self._written >= offset or self._error)
            if not self._error and (self._written > offset or offset + len(data) > self._size):
                self._fail(OSError(errno.EINVAL, "a batch does not fit its file"))
            await self._call(lambda writer: writer.write(data))
            self._written += len(data)
            self._turn.notify_all()

    async def finish(self) -> None:
        """Return once the whole file is durable."""
        async with self._turn:
            if self._written != self._size:
                self._fail(OSError(errno.EINVAL, "the file has not been written to its end"))
            await self._call(lambda writer: writer.finish())
            self._writer = None

    async def close(self) -> None:
        """Abandon the file, unless `finish` has succeeded."""
        self._interrupt()
        async with self._turn:
            self._fail(OSError(errno.ECANCELED, "the write was cancelled"))
            writer, self._writer = self._writer, None
            if writer is not None:
                await in_thread(writer.abort)

    async def _call(self, work: Callable[[FileWriter], None]) -> None:
        def call() -> None:
            self._writer = self._writer or self._file.writer(self._size)
            work(self._writer)

        if self._error:
            raise self._error
        try:
            await in_thread(call, interrupt=self._interrupt)
        except BaseException as error:
            self._fail(
                error
                if isinstance(error, OSError)
                else OSError(errno.ECANCELED, "the write was interrupted")
            )
            raise

    def _fail(self, error: OSError) -> None:
        self._error = self._error or error
        self._turn.notify_all()

    def _interrupt(self) -> None:
        if self._writer is not None:
            self._writer.interrupt()
