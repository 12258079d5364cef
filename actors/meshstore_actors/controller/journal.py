"""The journal: lets a new controller carry on where a dead one stopped.

The catalog lives in the controller's memory. Without it the bytes in the volumes mean nothing, so a
controller that crashed would take the whole store with it. Every change to the catalog is therefore
an *event* (see `catalog/state.py`), which is appended to a file that outlives the controller. The
file is a `memfd` that the supervisor holds. It survives the controller, but not the driver or the
host: for that, save a checkpoint.

The invariant is that replaying the file gives the state that everyone else has been told of.
`apply` changes the state and appends the event before any reply is sent or any extent is freed. If
an event fails with an unexpected error, it may have changed half of the state, so it is not
appended and the state in memory is thrown away.

The live file holds, in this order:

    header     16 bytes: the file's generation, and the size of the snapshot
    snapshot   a pickled `State`
    records    for each later event, 6 bytes of sizes, the session's name and the event in msgpack

Say the controller is killed while it handles the `Commit` that completes version 2. The client gets
no reply, and sends the same request to the successor:

- If the record was not written, or only in part, the successor cuts it off and replays to a state
  in which version 2 is still pending. The repeated `Commit` publishes it.
- If the record was written, the replay publishes version 2. The session remembers the request's
  ticket, so the repeated `Commit` gets the first answer and changes nothing. Version 1's extents
  may never have been freed, and the successor's audit of each volume finds them.

The file is compacted when the new records outgrow both 4 MiB and the snapshot. With a snapshot of 1
MiB, that is after 4 MiB of records. A forked child pickles the state into a second `memfd` while
the controller goes on serving. The controller then copies over the records that came meanwhile, and
last of all writes the header, with the next generation. A successor takes the file with the higher
generation, and an unfinished one has 0, so a death at any point leaves one good file.
"""

import asyncio
import contextlib
import gc
import logging
import os
import pickle
import struct
import sys
from functools import cached_property

from msgspec import msgpack

from meshstore_core.disk import write_all
from meshstore_core.errors import StoreError, UnknownSchemaError
from meshstore_core.signals import end_with_parent

from ..catalog.state import Event, State

logger = logging.getLogger(__name__)

MIN_COMPACTED_BYTES = 4 << 20

_HEADER = struct.Struct("<QQ")  # generation (0 while unfinished), and the size of the state
_RECORD = struct.Struct("<HI")  # the sizes of the session's name and of the event

_encode = msgpack.Encoder().encode
_decode = msgpack.Decoder(Event).decode


class Journal:
    """The controller's `State`, kept in step with the two files at `paths`."""

    def __init__(self, paths: list[str]) -> None:
        files = [os.open(path, os.O_RDWR) for path in paths]
        self._spare, self._live = sorted(files, key=lambda fd: _header(fd)[0])
        self._generation, self._state_bytes = _header(self._live)
        self._compacting: asyncio.Task[None] | None = None
        self._compact_at = 0
        self.has_failed = False  # if True, references into the earlier state must not be used
        self.state = self._recover()

    @cached_property
    def state(self) -> State:
        """The current state. After a failure, it is replayed from the file on next use."""
        return self._recover()

    def apply(
        self, session: str, event: Event, encoded: bytes | memoryview | None = None
    ) -> object:
        """Apply an event to the state, append it to the file, and return its reply.

        The caller must not let any effect of the event leave the process before this returns.
        `encoded` is the event as it arrived, which saves encoding it again.
        """
        state = self.state
        try:
            try:
                result = state.apply(session, event)
            except StoreError as error:
                # A refused request is recorded too, as it can mark a rank as failed. Only one with
                # an unknown schema changes nothing.
                if not isinstance(error, UnknownSchemaError):
                    self._append(session, encoded or _encode(event))
                raise
            self._append(session, encoded or _encode(event))
        except BaseException as error:
            if not isinstance(error, StoreError):
                self.has_failed = True
                del self.state
            raise
        return result

    def _append(self, session: str, event: bytes | memoryview) -> None:
        name = session.encode()
        record = b"".join((_RECORD.pack(len(name), len(event)), name, event))
        write_all(self._live, memoryview(record), self._end)
        self._end += len(record)
        if self._end > self._compact_at and self._compacting is None:
            self._compacting = asyncio.create_task(self._compact())

    def _recover(self) -> State:
        """Load the snapshot, replay the records, and cut off a record that is incomplete."""
        with open(self._live, "rb", closefd=False) as file:
            file.seek(_HEADER.size)
            state: State = (
                pickle.loads(file.read(self._state_bytes)) if self._generation else State()
            )
            self._end = _HEADER.size + self._state_bytes
            with state.catalog.schemas.keeping_all():
                while len(sizes := file.read(_RECORD.size)) == _RECORD.size:
                    name_size, event_size = _RECORD.unpack(sizes)
                    name, event = file.read(name_size), file.read(event_size)
                    if len(event) < event_size:
                        break  # the controller died while writing this, so it never replied
                    with contextlib.suppress(StoreError):
                        state.apply(name.decode(), _decode(event))
                    self._end = file.tell()
        os.ftruncate(self._live, self._end)
        if not self._generation:
            self._start_afresh(state)
        for session in state.sessions.values():
            session.end_reads()
        # Do not repeat the effects of old events. The audit of each volume finds whatever the last
        # controller did not get to free.
        state.catalog.extent_table.take_freed()
        state.catalog.take_changed()
        self._plan_compaction()
        return state

    def _start_afresh(self, state: State) -> None:
        self._generation, self._state_bytes = 1, _dump(state, self._live)
        os.pwrite(self._live, _HEADER.pack(self._generation, self._state_bytes), 0)
        self._end = _HEADER.size + self._state_bytes

    def _plan_compaction(self) -> None:
        self._compact_at = self._end + max(MIN_COMPACTED_BYTES, self._state_bytes)

    async def _compact(self) -> None:
        """Write a new snapshot to the spare file, and make that the live one."""
        try:
            os.ftruncate(self._spare, 0)
            state, dumped_at, parent = self.state, self._end, os.getpid()
            if not (child := os.fork()):
                _dump_in_child(state, self._spare, parent)
            if (await asyncio.to_thread(os.waitpid, child, 0))[1]:
                raise OSError("the process that writes the snapshot failed")
            state_bytes = os.fstat(self._spare).st_size - _HEADER.size
            with open(self._live, "rb", closefd=False) as file:
                file.seek(dumped_at)
                since = file.read()
            write_all(self._spare, memoryview(since), _HEADER.size + state_bytes)
            os.pwrite(self._spare, _HEADER.pack(self._generation + 1, state_bytes), 0)
            self._live, self._spare = self._spare, self._live
            self._generation, self._state_bytes = self._generation + 1, state_bytes
            self._end = _HEADER.size + state_bytes + len(since)
            os.ftruncate(self._spare, 0)
        except OSError as error:
            logger.warning(
                "cannot compact the controller's journal; will try again later: %s", error
            )
        self._plan_compaction()
        self._compacting = None


def _header(fd: int) -> tuple[int, int]:
    return _HEADER.unpack(os.pread(fd, _HEADER.size, 0).ljust(_HEADER.size, b"\0"))


def _dump(state: State, fd: int) -> int:
    with open(fd, "wb", closefd=False) as file:
        file.seek(_HEADER.size)
        pickle.dump(state, file, pickle.HIGHEST_PROTOCOL)
        return file.tell() - _HEADER.size


def _dump_in_child(state: State, fd: int, parent: int) -> None:
    status = 1
    try:
        # The child must not outlive the controller, or keep its sockets open when a successor needs
        # their addresses.
        end_with_parent(parent)
        os.closerange(3, fd)
        os.closerange(fd + 1, 2**31 - 1)
        gc.disable()
        sys.setrecursionlimit(10_000)
        _dump(state, fd)
        status = 0
    finally:
        os._exit(status)
