"""The steps of one run, in its folder and in the store's memory. Only rank 0 uses this.

Each save is put under a new key, `checkpoints/<folder's hash>/<n>`, with the step as its version.
A thread then drops the earlier keys, has the volumes write this one, and deletes old steps. The
next put waits until that thread has dropped them, so the store never holds more than two steps.
The newest stays in memory, so that a restarted job can resume from a standing store. If it is
durable by the next save, it goes just before that put, which then reuses its warm pages.

Two more keys lie beside those:

- `folder` says which step was last seen in the folder. Memory must not bring back a step that a
  user has removed there, or that another job has replaced.
- `saver-*` has a version that the saving job pins, and which therefore goes when that job dies. A
  restore finishes a dead job's last write, and leaves a live job's alone.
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
from meshstore_core.storage.local import LocalPath
from meshstore_core.workers import in_thread

from ..._api.checkpoints import save_step
from ..._api.keys import delete_batch, stat, usage
from ..._api.tensors import get, put
from ..._checkpoint import series
from ..._checkpoint.file_names import REMOVING, holds_state
from ..._checkpoint.files import disk_errors
from ..._checkpoint.manifest import MANIFEST
from ..._checkpoint.opening import open_checkpoint
from ..._checkpoint.plain_values import NeedsPickleError
from ..._client import bridge, following, queries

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
        self._saver_key = f"{self._prefix}/saver-{os.urandom(4).hex()}"
        self._saver: following.Pinned | None = None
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
            if bridge.block(self._has_saver()):
                notices["rival"] = (
                    f"another job also saves to {self._root}, so each may replace or delete the "
                    "other's steps. Give each its own folder, or make them one process group."
                )
            self._count = bridge.block(self._take_over())
        if step in self._steps:  # Note the one to be replaced, so that memory may stand in for it.
            self.wait(f" Step {step} was not saved either.")
            bridge.block(self._note_seen(step, ""))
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
        if not restored.is_durable and not bridge.block(self._has_saver()):
            self._start(restored, is_own=False)

    def wait(self, consequence: str = "") -> None:
        for write in self._writes:
            write.has_ended.wait()
        self._raise_failure(consequence)

    def abandon(self) -> None:
        """Stop writing, without waiting long for a slow disk."""
        if self._saver is not None:
            self._saver.release_now()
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
        """Unless `is_own`, this job may only restore, so it deletes nothing."""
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
        except StoreError as error:
            if is_own:
                raise
            # Another job may have been quicker. Or this one may not read the pickles in it.
            is_gone = not await bridge.run(queries.exists(store_name, key))
            is_done = is_gone or step in await in_thread(durable_steps, self._root)
            if not is_done and not isinstance(error, NeedsPickleError):
                raise
            logger.info("step %d was not written from memory: %s", step, error)
            return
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
        if isinstance(self._root, LocalPath):  # so that memory can tell if it has been deleted
            with disk_errors("make", self._root):
                self._root.path.mkdir(parents=True, exist_ok=True)
        number = await put(self._saver_key, None, self._store_name)
        self._saver = await bridge.run(following.pin(self._store_name, self._saver_key, number))
        await put(self._saver_key, None, self._store_name)
        return max(map(_number, keys), default=0)

    async def _has_saver(self) -> bool:
        for key in (row.key for row in await self._rows() if "/saver-" in row.key):
            with contextlib.suppress(NotFoundError):
                if len((await stat(key, store_name=self._store_name)).versions) > 1:
                    return True
        return False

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

    def strays(self, above: int | None) -> list[str]:
        """Higher steps' folders that have weights and no manifest, which no save of ours leaves."""
        if self._root.is_remote:  # there a killed save does
            return []
        with disk_errors("list", self._root):
            names = set(filter(_is_step, self._root.children()))
            names -= set(series.committed(self._root, _is_step))
            folders = (self._root / n for n in names if above is None or int(n[5:]) > above)
            contents = {str(each): each.children() for each in folders if each.is_dir()}
        return sorted(
            folder
            for folder, files in contents.items()
            if any(map(holds_state, files)) and not {REMOVING, MANIFEST} & files.keys()
        )

    async def _in_memory(self, steps: list[int]) -> list[Candidate]:
        if not (rows := [row for row in await self._rows() if _number(row.key)]):
            return []
        seen, doubt = _Seen(-1, None, ""), ""
        with contextlib.suppress(NotFoundError):
            seen = _Seen(*await get(self._seen_key, store_name=self._store_name))
        if seen.step in steps:
            now = await in_thread(self._fingerprint, seen.step)
            if now not in (None, seen.fingerprint):
                return []
            seen = seen if now else seen._replace(key="")  # damaged, so worth writing again
        elif seen.step >= 0 and steps:
            return []
        elif seen.step >= 0 or not (self._root.is_remote or self._root.exists()):
            # A fresh start, or a lost disk? Only going on loses nothing.
            seen = seen._replace(key="")
            doubt = (
                f"{self._root} has lost all its steps, but the store still had one in memory, and "
                "that was restored. To start afresh, use another folder, or delete the keys under "
                f"{self._prefix!r} too."
            )
        return [
            Candidate(row.version, row.key, row.key == seen.key, doubt)
            for row in rows
            # One that has appeared in the folder unseen is the same, or else it is newer.
            if row.version is not None and (row.version == seen.step or row.version not in steps)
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
