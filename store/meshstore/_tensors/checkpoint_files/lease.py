"""Lets one job at a time write to a run's folder, and the next take over from a dead one.

Object stores have no locks, and a network file system's may not reach other hosts. What both have
is a way to create a file only if it is not there. So the lease is a series of files, `lease-1`,
`lease-2` and so on, and whoever created the highest holds it. The holder rewrites its file every
few seconds. A job that wants the folder looks at the highest file:

- If its process is on this host, the kernel says at once whether it lives.
- Otherwise the job watches the file. A change shows that the holder lives, and `STALE_SECONDS`
  without one that it is dead. No two clocks are compared.

If the holder is dead, the job creates the next file, which only one of several rivals can do. A
holder that was only frozen finds that file before it next writes, and stops.
"""

import contextlib
import logging
import os
import re
import socket
import threading
import time

import msgspec

from meshstore_core.errors import CheckpointError, StoreError
from meshstore_core.host import boot_id, process_stat
from meshstore_core.storage import Location
from meshstore_core.storage.local import LocalPath, is_temporary

from .files import MissingFileError, disk_errors

logger = logging.getLogger("meshstore")

BEAT_SECONDS = 3.0
STALE_SECONDS = 15.0
POLL_SECONDS = 0.2
MAX_RECORD_BYTES = 4000

_LEASE = re.compile(r"lease-([0-9]+)")

_held: set[str] = set()  # the tokens of the leases that this process holds


class _Record(msgspec.Struct, frozen=True):
    """The contents of a lease's file."""

    token: str = ""
    host: str = "an unknown host"
    pid: int = 0
    pid_space: str = ""  # equal for processes that can see each other's pids
    started: str = ""  # when the process did, which tells it from a later one with its pid
    beat: int = 0
    is_finishing: bool = False  # its job has ended, and it only writes the last steps


class Lease:
    """One job's hold on a run. `folder` is the hidden folder that has the lease's files."""

    def __init__(self, folder: Location) -> None:
        self._folder = folder
        pid = os.getpid()
        self._record = _Record(
            os.urandom(8).hex(), socket.gethostname(), pid, _pid_space(), _start_of(pid)
        )
        self._number = 0  # of its file, or 0 while it is not held
        self._renewed = 0.0
        self._lock = threading.RLock()
        self._released = threading.Event()

    @property
    def is_held(self) -> bool:
        return bool(self._number)

    @property
    def token(self) -> str:
        return self._record.token

    def inherit(self, token: str) -> None:
        """Take the lease from a dead holder, to finish its work. Raise if it had lost the lease."""
        _, holder = self._newest()
        if holder is None or holder.token != token:
            raise CheckpointError(f"{self._folder.parent} has passed to another job, or is gone")
        self.acquire(is_finishing=True)

    def acquire(self, is_finishing: bool = False) -> None:
        """Take the lease. Raise if a live job has it, but wait for one that is finishing."""
        self._record = msgspec.structs.replace(self._record, is_finishing=is_finishing)
        while not self._number:
            number, holder = self._live_holder()
            if holder is not None:
                raise CheckpointError(
                    f"another job saves to {self._folder.parent}: process {holder.pid} on "
                    f"{holder.host}. Give each job a folder of its own, or end that one. If these "
                    "are ranks of one job, call init_process_group before making the Checkpointer."
                )
            with disk_errors("write", self._folder):
                if self._file(number + 1).create(msgspec.json.encode(self._record)):
                    _held.add(self.token)
                    self._number = number + 1
                    self._renewed = time.monotonic()
        with contextlib.suppress(OSError):
            for name in self._folder.names():
                earlier = _LEASE.fullmatch(name)
                if is_temporary(name) or (earlier and int(earlier[1]) < self._number):
                    (self._folder / name).delete()
        self._released = threading.Event()
        threading.Thread(
            None, self._beat, "meshstore-lease", (self._released,), daemon=True
        ).start()

    def wait_for_finisher(self) -> None:
        """For a reader: wait while a job that has ended is still writing its last steps."""
        self._live_holder(only_finishing=True)

    def renew(self, is_finishing: bool = False) -> None:
        """Show that this job lives. Raise if another has taken the lease over."""
        with self._lock:
            if not self._number:
                return
            _, holder = self._newest()
            # After a long silence, a missing file may mean that a successor has come and gone.
            is_lost = holder is None and time.monotonic() - self._renewed > STALE_SECONDS
            if is_lost or (holder is not None and holder.token != self._record.token):
                raise CheckpointError(
                    f"another job took {self._folder.parent} over while this one did not answer, "
                    "so this one may no longer write to it"
                )
            self._record = msgspec.structs.replace(
                self._record,
                beat=self._record.beat + 1,
                is_finishing=is_finishing or self._record.is_finishing,
            )
            with disk_errors("write", self._folder):
                self._file(self._number).put(msgspec.json.encode(self._record))
            self._renewed = time.monotonic()

    def release(self) -> None:
        """Give the lease up. If that fails, the next job takes it over like a dead job's."""
        self._released.set()
        with self._lock, contextlib.suppress(OSError, StoreError):
            number, self._number = self._number, 0
            if number and self._read(number).token == self._record.token:
                if isinstance(self._folder, LocalPath):
                    for draft in self._folder.path.glob("*.partial"):  # of a killed holder
                        draft.unlink()
                self._file(number).delete()
                if isinstance(self._folder, LocalPath):
                    self._folder.path.rmdir()
        _held.discard(self.token)

    def _beat(self, released: threading.Event) -> None:
        while not released.wait(BEAT_SECONDS):
            with contextlib.suppress(StoreError):  # the next write renews it too, and raises
                self.renew()

    def _live_holder(self, only_finishing: bool = False) -> tuple[int, _Record | None]:
        """Return the highest lease's number, and its holder if that is a job which goes on."""
        watched = None  # the record as it was last seen, and when it changed
        changed = 0.0
        has_logged = False
        while True:
            number, holder = self._newest()
            if holder is None or (only_finishing and not holder.is_finishing):
                return number, None
            is_here = holder.pid_space == self._record.pid_space
            if is_here and _has_ended(holder):
                return number, None
            is_alive = is_here or watched not in (None, holder)
            if holder != watched:
                watched = holder
                changed = time.monotonic()
            if time.monotonic() - changed > STALE_SECONDS:
                return number, None
            if is_alive and not holder.is_finishing:
                return number, holder
            if not has_logged:
                has_logged = True
                why = "to write its last steps" if holder.is_finishing else "to show that it lives"
                logger.warning(
                    "%s: waiting for process %d on %s %s",
                    self._folder.parent,
                    holder.pid,
                    holder.host,
                    why,
                )
            time.sleep(POLL_SECONDS)

    def _newest(self) -> tuple[int, _Record | None]:
        while number := max(self._numbers(), default=0):
            with contextlib.suppress(MissingFileError):  # it was released just now
                return number, self._read(number)
        return 0, None

    def _numbers(self) -> list[int]:
        with disk_errors("list", self._folder):
            return [int(match[1]) for match in map(_LEASE.fullmatch, self._folder.names()) if match]

    def _read(self, number: int) -> _Record:
        # In one request, and without asking for its size, which the holder's next beat may change.
        file = self._file(number)
        data = memoryview(bytearray(MAX_RECORD_BYTES))
        with disk_errors("read", file):
            size = file.read_into(0, [data])
        try:
            return msgspec.json.decode(data[:size], type=_Record)
        except msgspec.DecodeError:  # it is watched like any other
            return _Record()

    def _file(self, number: int) -> Location:
        return self._folder / f"lease-{number}"


def _pid_space() -> str:
    return f"{boot_id()}/{os.stat('/proc/self/ns/pid').st_ino}/{os.getuid()}"


def _has_ended(holder: _Record) -> bool:
    """Whether a holder on this host is dead, or is this process and could not delete its file."""
    if holder.pid == os.getpid() and holder.token not in _held:
        return True
    return _start_of(holder.pid) != holder.started


def _start_of(pid: int) -> str:
    """Return when a process started, in the kernel's ticks, or "" if it has ended."""
    state, ticks = process_stat(pid)
    return "" if state in ("", "Z") else str(ticks)
