"""The steps of one run, in its folder and in the store's memory. Only rank 0 uses this.

Each save is put under a new key, `checkpoints/<folder's hash>/<n>`, with the step as its version.
A thread then drops the earlier keys, has the volumes write this one, and deletes old steps. The
next put waits until that thread has dropped them, so the store never holds more than two steps.
The newest stays in memory, so that a restarted job can resume from a standing store. If it is
durable by the next save, it goes just before that put, which then reuses its warm pages.

Memory must not bring back a step that a user has removed from the folder. So the key
`checkpoints/<folder's hash>/folder` remembers which step was last seen there. If the folder has
other steps and not that one, or another job has replaced it, memory is ignored.
"""

import asyncio
import contextlib
import contextvars
import logging
import os
import re
import threading
import time
from collections.abc import Collection, Coroutine
from typing import Any, NamedTuple

import xxhash

from meshstore_core.errors import CheckpointError, NotFoundError, StoreError
from meshstore_core.storage import Location
from meshstore_core.workers import in_thread

from ..._api.checkpoints import save_step
from ..._api.keys import delete_batch, usage
from ..._api.tensors import get, put
from ..._checkpoint import series
from ..._checkpoint.opening import open_checkpoint
from ..._client import bridge, queries

logger = logging.getLogger("meshstore")

ABANDON_SECONDS = 2.0

_STEP = re.compile(r"step-(0|[1-9][0-9]*)")

Notices = dict[str, str]  # what the user should be told once, by kind


class Retention(NamedTuple):
    keep: int | None
    keep_every: int | None

    def expired(self, steps: list[int], saved: int, damaged: Collection[int]) -> list[int]:
        """The steps to delete now that `saved` is durable. Higher ones neither count nor go."""
        if self.keep is None:
            return []
        oldest = min([s for s in steps if s <= saved and s not in damaged][-self.keep :], default=0)
        return [
            s for s in steps if s < oldest and not (self.keep_every and s % self.keep_every == 0)
        ]


class Candidate(NamedTuple):
    """A step that could be restored: from the key `key`, or with none from the folder."""

    step: int
    key: str = ""
    is_durable: bool = False
    doubt: str = ""  # a warning that goes with it


class _Seen(NamedTuple):
    """A step as it was last seen in the folder, and the key that it was written from."""

    step: int
    fingerprint: str | None
    key: str


def durable_steps(root: Location) -> list[int]:
    return sorted(int(name.removeprefix("step-")) for name in series.committed(root, _is_step))


def _is_step(name: str) -> bool:
    return _STEP.fullmatch(name) is not None


class Run:
    def __init__(
        self, root: Location, store_name: str, retention: Retention, allow_pickle: bool
    ) -> None:
        self.damaged: set[int] = set()  # as a restore found; they must not push good steps out
        self._root, self._store_name = root, store_name
        self._retention, self._allow_pickle = retention, allow_pickle
        self._prefix = f"checkpoints/{xxhash.xxh3_64_hexdigest(os.fsencode(str(root)))}"
        self._seen_key = f"{self._prefix}/folder"
        self._count: int | None = None  # of keys; None until the first save
        self._steps: set[int] = set()  # durable or on their way, as far as this job knows
        self._writes: list[_Write] = []
        self._newest: _Write | None = None  # of the last step that this job has put
        self._has_cleared = False

    def folder(self, step: int) -> Location:
        return self._root / f"step-{step}"

    def scratch_key(self) -> str:
        """For a restore. If that is killed, a later job's first save clears it."""
        return f"{self._prefix}/restore-{os.urandom(4).hex()}"

    # Saving

    def make_room(self, step: int) -> tuple[str, Notices]:
        """Wait until the store holds at most one step. Returns the key for the next."""
        notices = {}
        if self._count is None:
            self.wait()
            self._count = bridge.block(self._take_over())
        is_behind = any(not write.has_ended.is_set() for write in self._writes[:-1])
        started = time.monotonic()
        if self._writes:
            self._writes[-1].has_room.wait()
        self._raise_failure(f" Step {step} was not saved either.")
        if self._newest is not None and self._newest.is_durable:
            bridge.block(self._drop_steps(below=None))
        if is_behind:
            notices["slow"] = (
                f"{self._root} is written more slowly than steps are saved, so step {step} waited "
                f"{time.monotonic() - started:.2g} s for an earlier write. Save less often."
            )
        if later := sorted(each for each in self._steps - self.damaged if each > step):
            notices["later"] = (
                f"{self._root} has steps above {step}, up to {later[-1]}. They stay until they are "
                "saved again, and restore takes the highest. Delete them if the run is not to go "
                "back there."
            )
        return self._new_key(), notices

    def make_all_room(self, step: int) -> tuple[str, Notices]:
        """For a store that is too small for two steps."""
        self.wait(f" Step {step} was not saved either.")
        bridge.block(self._drop_steps(below=None))
        notice = (
            f"the store has no room for two steps of {self._root}, so step {step} waited until "
            "the last one was written. Give the store more capacity."
        )
        return self._new_key(), {"small": notice}

    def discard(self, key: str) -> None:
        """After a put has failed, perhaps because the store has."""
        bridge.post(bridge.spawn, queries.delete(self._store_name, [key], True))

    def write_behind(self, saved: Candidate) -> None:
        self._steps.add(saved.step)
        self._start(saved, is_own=True)
        self._newest = self._writes[-1]

    def write_if_needed(self, restored: Candidate) -> None:
        """A job that was killed may have left its last step only in memory."""
        if not restored.is_durable:
            self._start(restored, is_own=False)

    def wait(self, consequence: str = "") -> None:
        for write in self._writes:
            write.has_ended.wait()
        self._raise_failure(consequence)

    def abandon(self) -> None:
        """Stop writing, without waiting long for a slow disk."""
        running = [write for write in self._writes if not write.has_ended.is_set()]
        for write in running:
            write.cancel()
        deadline = time.monotonic() + ABANDON_SECONDS
        for write in running:
            write.has_ended.wait(max(deadline - time.monotonic(), 0))
            if not write.is_durable:
                logger.warning("%s was left unwritten", self.folder(write.step))

    def _new_key(self) -> str:
        self._count = (self._count or 0) + 1
        return f"{self._prefix}/{self._count}"

    def _start(self, step: Candidate, is_own: bool) -> None:
        write = _Write(step.step, self._writes[-1] if self._writes else None)
        write.start(self._write(write, step.key, is_own))
        self._writes.append(write)

    def _raise_failure(self, consequence: str) -> None:
        ended = [write for write in self._writes if write.has_ended.is_set()]
        self._writes = [write for write in self._writes if write not in ended]
        if failed := [write for write in ended if write.error is not None]:
            error = failed[0].error
            assert error is not None
            steps = " and ".join(f"step {write.step}" for write in failed if not write.is_durable)
            what = f"{steps} could not be written" if steps else "old steps could not be deleted"
            text = f"{what}: {str(error).rstrip('.')}.{consequence}"
            if not isinstance(error, StoreError):
                raise StoreError(text) from error
            error.args = (text,)
            raise error

    async def _write(self, write: "_Write", key: str, is_own: bool) -> None:
        """Unless `is_own`, the job that put the key may be alive, so nothing of its is touched."""
        step, store_name = write.step, self._store_name
        if is_own:
            await self._drop_steps(below=_number(key))
        write.has_room.set()
        if is_own and not self._has_cleared:
            await in_thread(series.clear_leftovers, self._root, _is_step)
            self._has_cleared = True
        try:
            await save_step(
                key,
                self.folder(step),
                version=step,
                allow_pickle=self._allow_pickle,
                store_name=store_name,
            )
        except StoreError:
            if is_own or await bridge.run(queries.exists(store_name, key)):
                raise
            return  # its own job has written it, and gone on
        write.is_durable = True
        self.damaged.discard(step)
        await self._note_seen(step, key)
        if is_own:
            steps = await in_thread(durable_steps, self._root)
            for old in self._retention.expired(steps, step, self.damaged):
                await in_thread(series.remove, self.folder(old))
                self._steps.discard(old)

    async def _take_over(self) -> int:
        """Before a job's first save: clear what earlier jobs left in memory and is of no use."""
        steps = await in_thread(durable_steps, self._root)
        self._steps.update(steps)
        useful = {each.key for each in await self._in_memory(steps)}
        keys = [row.key for row in await self._rows()]
        if useful:
            useful = {max(useful, key=_number), self._seen_key}
        await delete_batch([key for key in keys if key not in useful], store_name=self._store_name)
        if steps and not useful:
            await self._note_seen(steps[-1], "")
        return max(map(_number, keys), default=0)

    async def _drop_steps(self, below: int | None) -> None:
        keys = [row.key for row in await self._rows() if _number(row.key)]
        dropped = [key for key in keys if below is None or _number(key) < below]
        if dropped:
            await delete_batch(dropped, store_name=self._store_name)
            await usage(store_name=self._store_name)  # once it answers, the volumes have the room

    async def _note_seen(self, step: int, key: str) -> None:
        seen = _Seen(step, await in_thread(self._fingerprint, step), key)
        await put(self._seen_key, tuple(seen), self._store_name)

    # Restoring

    def newest(self, step: int | None, failed: Collection[Candidate]) -> Candidate | None:
        """The best source of `step`, or of the highest one, that has not failed."""
        steps = durable_steps(self._root)
        found = [Candidate(each, is_durable=True) for each in steps]
        found += bridge.block(self._in_memory(steps))
        tried = {each[:2] for each in failed}
        fitting = (each for each in found if step in (None, each.step) and each[:2] not in tried)
        return max(fitting, key=lambda each: (each.step, _number(each.key)), default=None)

    async def _in_memory(self, steps: list[int]) -> list[Candidate]:
        rows = [row for row in await self._rows() if _number(row.key)]
        seen, doubt = None, ""
        with contextlib.suppress(NotFoundError):
            seen = _Seen(*await get(self._seen_key, store_name=self._store_name)) if rows else None
        if seen and seen.step in steps:
            now = await in_thread(self._fingerprint, seen.step)
            if now not in (None, seen.fingerprint):
                return []
            seen = seen if now else None  # damaged, so worth writing again
        elif seen and steps:
            return []
        elif seen:  # A fresh start, or a lost disk? Only going on loses nothing.
            seen, doubt = (
                None,
                f"{self._root} has lost all its steps, but the store still had one in memory, and "
                "that was restored. To start afresh, use another folder, or delete the keys under "
                f"{self._prefix!r} too.",
            )
        return [
            Candidate(row.version, row.key, seen is not None and seen.key == row.key, doubt)
            for row in rows
            if row.version is not None
        ]

    async def _rows(self) -> list[Any]:
        return await bridge.run(queries.listing(self._store_name, self._prefix, None))

    def _fingerprint(self, step: int) -> str | None:
        """Of what a step holds, by its digests. None if it cannot be opened."""
        try:
            items = open_checkpoint(self.folder(step), self._allow_pickle).items
        except CheckpointError:
            return None
        facts = [(path, value.digest if kind is None else value) for path, kind, value in items]
        return xxhash.xxh3_64_hexdigest(ascii(facts).encode())


def _number(key: str) -> int:
    """That of a step's key; 0 for any other."""
    last = key.rpartition("/")[2]
    return int(last) if last.isdecimal() else 0


class _Write:
    """One step's way to storage, on a thread of its own, after that of the step before."""

    def __init__(self, step: int, previous: "_Write | None") -> None:
        self.step = step
        self.error: Exception | None = None
        self.is_durable = False
        self.has_room = threading.Event()  # the earlier steps have left memory
        self.has_ended = threading.Event()
        self._previous = previous
        self._is_cancelled = False
        self._task: asyncio.Task[Any] | None = None

    def start(self, work: Coroutine[Any, Any, None]) -> None:
        # No daemon, so that a script which just ends still gets its last step written.
        run = contextvars.copy_context().run
        threading.Thread(None, run, "meshstore-checkpoint", (self._run, work), daemon=False).start()

    def cancel(self) -> None:
        self._is_cancelled = True
        if task := self._task:
            with contextlib.suppress(RuntimeError):  # its loop has closed
                task.get_loop().call_soon_threadsafe(task.cancel)

    def _run(self, work: Coroutine[Any, Any, None]) -> None:
        async def unless_cancelled() -> None:
            self._task = asyncio.current_task()
            if not self._is_cancelled:
                await work

        try:
            if self._previous is not None:
                self._previous.has_ended.wait()
                self._previous = None
            with contextlib.suppress(asyncio.CancelledError):
                bridge.block(unless_cancelled())
        except Exception as error:
            self.error = error
            if not self._is_cancelled:  # there may be no next call to raise it
                logger.error("saving step %d failed: %s", self.step, error)
        finally:
            work.close()
            self.has_ended.set()
            self.has_room.set()
