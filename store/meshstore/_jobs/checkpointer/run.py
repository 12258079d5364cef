"""Tracks the steps of one run, in its folder and in the store's memory. Only rank 0 uses this.

Each save is put under a new key, `checkpoints/<hash of the folder>/<n>`, where n counts the saves
and the version is the step. A background thread then deletes the keys of earlier saves, has the
volumes write this one to the folder, and deletes expired steps from the folder.

The invariant: the store never holds more than two steps. The threads run one after another, and a
put waits until the previous save's thread has deleted the earlier keys. Say that steps 10, 20 and
30 are saved while the disk is slow. Step 20 is put while 10 is being written. The put of 30 waits
until 10 is written and the thread of 20 has deleted it from memory.

The newest step stays in memory, so that a restarted job can resume from a store that outlived it.
If that step is durable by the next save, it is deleted just before the put, which then reuses pages
that are already faulted in.

Two more keys share the prefix:

- `folder` records the step that was last seen in the folder, with a fingerprint of it. A restore
  checks it, so that memory does not bring back a step that a user has removed from the folder, or
  that another job has replaced.
- `saver-*` shows whether the saving job is alive. That job puts it twice and pins the first
  version, so the key has two versions until the job ends. A restore finishes the last write of a
  job that died, and leaves that of a running job alone.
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

ABANDON_SECONDS = 2.0  # how long to wait for cancelled writes to stop

_STEP = re.compile(r"step-(0|[1-9][0-9]*)")

Notices = dict[str, str]  # warnings by their kind, of which each is shown only once


class Retention(NamedTuple):
    """The `keep` and `keep_every` arguments of a `Checkpointer`."""

    keep: int | None
    keep_every: int | None

    def expired(self, steps: list[int], saved: int, damaged: Collection[int]) -> list[int]:
        """Return the steps to delete once step `saved` is durable.

        Steps above `saved`, which a rollback leaves, are not deleted. Neither they nor damaged
        steps count towards `keep`.
        """
        if self.keep is None:
            return []
        oldest = min([s for s in steps if s <= saved and s not in damaged][-self.keep :], default=0)
        return [
            s for s in steps if s < oldest and not (self.keep_every and s % self.keep_every == 0)
        ]


class Candidate(NamedTuple):
    """A step that could be restored: from `key` in the store, or from the folder if it is ""."""

    step: int
    key: str = ""
    is_durable: bool = False
    warning: str = ""  # to show if this one is restored


class _LastSeen(NamedTuple):
    """A step as it was last seen in the folder, and the key that it was written from."""

    step: int
    fingerprint: str | None
    key: str


def durable_steps(root: Location) -> list[int]:
    return sorted(int(name.removeprefix("step-")) for name in series.committed(root, _is_step))


def _is_step(name: str) -> bool:
    return _STEP.fullmatch(name) is not None


class Run:
    """Rank 0's record of a run's steps, and of the background writes that are under way."""

    def __init__(
        self, root: Location, store_name: str, retention: Retention, allow_pickle: bool
    ) -> None:
        self.damaged: set[int] = set()  # steps that a restore skipped, which `keep` ignores
        self._root, self._store_name = root, store_name
        self._retention, self._allow_pickle = retention, allow_pickle
        self._prefix = f"checkpoints/{xxhash.xxh3_64_hexdigest(os.fsencode(str(root)))}"
        self._seen_key = f"{self._prefix}/folder"
        self._saver_key = f"{self._prefix}/saver-{os.urandom(4).hex()}"
        self._saver: following.Pinned | None = None
        self._last_save_number: int | None = None  # None until this job's first save
        self._steps: set[int] = set()  # durable or being written, as far as this job knows
        self._writes: list[_Write] = []
        self._newest: _Write | None = None  # of the last step that this job has put
        self._has_cleared_leftovers = False

    def folder(self, step: int) -> Location:
        return self._root / f"step-{step}"

    def scratch_key(self) -> str:
        """Return a key for a restore's batches. If it is left behind, a later job deletes it."""
        return f"{self._prefix}/restore-{os.urandom(4).hex()}"

    # Saving

    def make_room(self, step: int) -> tuple[str, Notices]:
        """Wait until the store holds at most one step. Return the next key, and any warnings."""
        notices = {}
        if self._last_save_number is None:
            self.wait()
            if bridge.block(self._has_saver()):
                notices["rival"] = (
                    f"another job also saves to {self._root}, so each may replace or delete the "
                    "other's steps. Give each job its own folder. If these are ranks of one job, "
                    "call init_process_group before making the Checkpointer."
                )
            self._last_save_number = bridge.block(self._prepare_first_save())
        if step in self._steps:
            # Record the step that will be replaced. If this job dies before the write, a restore
            # can then tell that the one in memory is newer.
            self.wait(unsaved_step=step)
            bridge.block(self._note_seen(step, ""))
        is_behind = any(not write.has_ended.is_set() for write in self._writes[:-1])
        started = time.monotonic()
        if self._writes:
            self._writes[-1].has_room.wait()
        self._raise_failure(unsaved_step=step)
        if self._newest is not None and self._newest.is_durable:
            bridge.block(self._drop_steps(below=None))
        if is_behind:
            notices["slow"] = (
                f"{self._root} is written more slowly than steps are saved, so step {step} waited "
                f"{time.monotonic() - started:.2g} s for an earlier write. To avoid the wait, save "
                "less often or use faster storage."
            )
        if later := sorted(each for each in self._steps - self.damaged if each > step):
            notices["later"] = (
                f"{self._root} has steps above {step}, up to {later[-1]}. They stay until they are "
                "saved again, and restore takes the highest step. If a restart should resume from "
                "the steps that are saved from here on, move the higher ones out of the folder."
            )
        return self._new_key(), notices

    def drop_all_steps(self, step: int) -> tuple[str, Notices]:
        """Like `make_room`, but leave no step in memory, as the store is too small for two."""
        self.wait(unsaved_step=step)
        bridge.block(self._drop_steps(below=None))
        notice = (
            f"the store has no room for two steps of {self._root}, so step {step} waited until "
            "the previous one was written. To avoid the wait, give the store more memory. Its "
            "capacity is set by ts.initialize, ts.initialize_spmd or `meshstore serve`."
        )
        return self._new_key(), {"small": notice}

    def discard(self, key: str) -> None:
        """Delete the key of a failed put. This does not wait, since the store may be down."""
        bridge.post(bridge.spawn, queries.delete(self._store_name, [key], True))

    def write_behind(self, saved: Candidate) -> None:
        """Start writing a step that all ranks have put."""
        self._steps.add(saved.step)
        self._start(saved, is_own=True)
        self._newest = self._writes[-1]

    def write_if_needed(self, restored: Candidate) -> None:
        """Start writing a restored step that a killed job left only in memory."""
        if not restored.is_durable and not bridge.block(self._has_saver()):
            self._start(restored, is_own=False)

    def wait(self, unsaved_step: int | None = None) -> None:
        """Wait for all writes, and raise if one failed. The error also names `unsaved_step`."""
        for write in self._writes:
            write.has_ended.wait()
        self._raise_failure(unsaved_step)

    def abandon(self) -> None:
        """Cancel the writes, without waiting long for a slow disk."""
        if self._saver is not None:
            self._saver.release_now()
        running = [write for write in self._writes if not write.has_ended.is_set()]
        for write in running:
            write.cancel()
        deadline = time.monotonic() + ABANDON_SECONDS
        for write in running:
            write.has_ended.wait(max(deadline - time.monotonic(), 0))
            if not write.is_durable:
                logger.warning(
                    "%s was not written, because the Checkpointer was closed before the write "
                    "finished. Call wait() before exiting with an error to keep the last step.",
                    self.folder(write.step),
                )

    def _new_key(self) -> str:
        self._last_save_number = (self._last_save_number or 0) + 1
        return f"{self._prefix}/{self._last_save_number}"

    def _start(self, step: Candidate, is_own: bool) -> None:
        write = _Write(step.step, self._writes[-1] if self._writes else None)
        write.start(self._write(write, step.key, is_own))
        self._writes.append(write)

    def _raise_failure(self, unsaved_step: int | None) -> None:
        """Forget the writes that have ended, and raise the first error among them."""
        ended = [write for write in self._writes if write.has_ended.is_set()]
        self._writes = [write for write in self._writes if write not in ended]
        if failed := [write for write in ended if write.error is not None]:
            error = failed[0].error
            assert error is not None
            steps = " and ".join(f"step {write.step}" for write in failed if not write.is_durable)
            what = f"{steps} could not be written" if steps else "old steps could not be deleted"
            text = f"{what}: {str(error).rstrip('.')}."
            if unsaved_step is not None:
                text += f" Step {unsaved_step} was not saved either."
            if not isinstance(error, StoreError):
                raise StoreError(text) from error
            error.args = (text,)
            raise error

    async def _write(self, write: "_Write", key: str, is_own: bool) -> None:
        """Write one step to the folder, and delete what it supersedes.

        Without `is_own`, the step was put by a job that died. This job may be one that only
        restores, so it then deletes nothing.
        """
        step, store_name = write.step, self._store_name
        if is_own:
            await self._drop_steps(below=_save_number(key))
        write.has_room.set()
        if is_own and not self._has_cleared_leftovers:
            await in_thread(series.clear_leftovers, self._root, _is_step)
            self._has_cleared_leftovers = True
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
            # It is no error if another job wrote the step first, or if it holds pickles and this
            # job does not allow them.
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

    async def _prepare_first_save(self) -> int:
        """Delete earlier jobs' keys, except their newest step, and mark this job as the saver.

        Returns the highest save number that those jobs used.
        """
        steps = await in_thread(durable_steps, self._root)
        self._steps.update(steps)
        useful = {each.key for each in await self._in_memory(steps)}
        keys = [row.key for row in await self._listing()]
        if useful:
            useful = {max(useful, key=_save_number), self._seen_key}
        await delete_batch([key for key in keys if key not in useful], store_name=self._store_name)
        if steps and not useful:
            await self._note_seen(steps[-1], "")
        if isinstance(self._root, LocalPath):  # so that a missing folder means a deleted one
            with disk_errors("make", self._root):
                self._root.path.mkdir(parents=True, exist_ok=True)
        number = await put(self._saver_key, None, self._store_name)
        self._saver = await bridge.run(following.pin(self._store_name, self._saver_key, number))
        await put(self._saver_key, None, self._store_name)
        return max(map(_save_number, keys), default=0)

    async def _has_saver(self) -> bool:
        """Whether a running job saves to this folder."""
        for key in (row.key for row in await self._listing() if "/saver-" in row.key):
            with contextlib.suppress(NotFoundError):
                if len((await stat(key, store_name=self._store_name)).versions) > 1:
                    return True
        return False

    async def _drop_steps(self, below: int | None) -> None:
        """Delete from memory the saves that are numbered below `below`, or all with None."""
        keys = [row.key for row in await self._listing() if _save_number(row.key)]
        dropped = [key for key in keys if below is None or _save_number(key) < below]
        if dropped:
            await delete_batch(dropped, store_name=self._store_name)
            # This asks every volume, so they have all freed the memory when it returns.
            await usage(store_name=self._store_name)

    async def _note_seen(self, step: int, key: str) -> None:
        """Record in the `folder` key what the folder holds as `step`."""
        seen = _LastSeen(step, await in_thread(self._fingerprint, step), key)
        await put(self._seen_key, tuple(seen), self._store_name)

    # Restoring

    def newest(self, step: int | None, failed: Collection[Candidate]) -> Candidate | None:
        """Return the best source of `step`, or of the highest step, that is not in `failed`.

        Of two sources of one step, memory is preferred to the folder.
        """
        steps = durable_steps(self._root)
        found = [Candidate(each, is_durable=True) for each in steps]
        found += bridge.block(self._in_memory(steps))
        tried = {each[:2] for each in failed}
        fitting = (each for each in found if step in (None, each.step) and each[:2] not in tried)
        return max(fitting, key=lambda each: (each.step, _save_number(each.key)), default=None)

    def folders_without_manifest(self, above: int | None) -> list[str]:
        """Return the step folders above `above` that have weights but no manifest.

        On a disk, a save never leaves such a folder, so it is an incomplete copy or was written by
        another tool.
        """
        if self._root.is_remote:  # in object storage, a killed save does leave such a folder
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
        """Return the steps in memory that may be restored, given the `steps` in the folder.

        There are none if the step that was last seen in the folder has since been replaced, or
        removed while other steps remain.
        """
        if not (rows := [row for row in await self._listing() if _save_number(row.key)]):
            return []
        seen, warning = _LastSeen(-1, None, ""), ""
        with contextlib.suppress(NotFoundError):
            seen = _LastSeen(*await get(self._seen_key, store_name=self._store_name))
        if seen.step in steps:
            now = await in_thread(self._fingerprint, seen.step)
            if now not in (None, seen.fingerprint):
                return []
            seen = seen if now else seen._replace(key="")  # damaged, so worth writing again
        elif seen.step >= 0 and steps:
            return []
        elif seen.step >= 0 or not (self._root.is_remote or self._root.exists()):
            # Either the user wants a fresh start or the disk was lost. Restoring loses nothing.
            seen = seen._replace(key="")
            warning = (
                f"{self._root} has lost all its steps, but the store still had one in memory, and "
                "restore took that. If you meant to start from scratch, use another folder, or "
                f"also delete the store's keys under {self._prefix!r}."
            )
        return [
            Candidate(row.version, row.key, row.key == seen.key, warning)
            for row in rows
            # If a step is in the folder but was never recorded, the folder's is at least as new.
            if row.version is not None and (row.version == seen.step or row.version not in steps)
        ]

    async def _listing(self) -> list[Any]:
        return await bridge.run(queries.listing(self._store_name, self._prefix, None))

    def _fingerprint(self, step: int) -> str | None:
        """Return a hash of a step's values and tensor digests, or None if it cannot be opened."""
        try:
            items = open_checkpoint(self.folder(step), self._allow_pickle).items
        except CheckpointError:
            return None
        facts = [(path, value.digest if kind is None else value) for path, kind, value in items]
        return xxhash.xxh3_64_hexdigest(ascii(facts).encode())


def _save_number(key: str) -> int:
    """Return the n of a save's key, or 0 for any other key."""
    last = key.rpartition("/")[2]
    return int(last) if last.isdecimal() else 0


class _Write:
    """The background write of one step, on a thread that first waits for the previous write."""

    def __init__(self, step: int, previous: "_Write | None") -> None:
        self.step = step
        self.error: Exception | None = None
        self.is_durable = False
        self.has_room = threading.Event()  # set once the earlier steps are deleted from memory
        self.has_ended = threading.Event()
        self._previous = previous
        self._is_cancelled = False
        self._task: asyncio.Task[Any] | None = None

    def start(self, work: Coroutine[Any, Any, None]) -> None:
        # Not a daemon, so that a script that ends without `close` still writes its last step.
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
