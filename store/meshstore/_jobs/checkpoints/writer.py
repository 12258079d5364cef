"""Writes a run's steps from the store's memory to its folder, in the background. It is rank 0's.

Each save is put under a key of its own, which stays pinned until the step is durable. After that
the key is only a cache: a restore uses it if the folder's step has the same id, and the store may
drop it when it needs the room.

The invariant: at most two steps wait in memory, and they are written in the order of their saves.
Say that steps 10, 20 and 30 are saved while the disk is slow. Step 20 is put while 10 is being
written, and the put of 30 waits until 10 is durable. Steps that are durable are deleted from memory
just before a put, which then reuses pages that are already faulted in.

A step whose write has failed stays pinned, and each `wait` tries it again, until a later save or a
step that is brought back takes its place. So `wait` never returns while the last saved step is not
in the folder.

A save may carry *chores* (`chores.py`), which are done only once it is durable.
"""

import contextlib
import contextvars
import errno
import logging
import os
import pickle
import threading
import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Literal, NamedTuple

import xxhash

from meshstore._api.checkpoints import save_step
from meshstore._tensors.checkpoint_files import series
from meshstore._tensors.checkpoint_files.batching import Progress
from meshstore._tensors.checkpoint_files.run_folder import RunFolder
from meshstore._tensors.client import bridge, queries
from meshstore._tensors.client.following import Pinned, pin
from meshstore_core.errors import DeadlineError, DiskError, StoreError
from meshstore_core.storage import Location, for_each, location_of

from .chores import Chore, replacing
from .keeper import Pending

logger = logging.getLogger("meshstore")

LOG_SECONDS = 60.0
RETRY_PAUSES = (1.0, 4.0, 16.0)  # each request has had its own retries by then
# Waiting will not mend these.
_LASTING = {errno.EACCES, errno.EPERM, errno.EROFS, errno.ENOSPC, errno.EDQUOT, errno.EFBIG}
_LASTING |= {errno.ENOENT, errno.ENOTDIR, errno.EEXIST, errno.EINVAL}


class SaveReport(NamedTuple):
    """What one save cost.

    Attributes:
        step: The step's number.
        stall_seconds: How long `save` held the training loop, on rank 0.
        write_seconds: How long it took to write the step to storage.
        nbytes: The bytes of tensors that were written.

    Example:
        >>> with ts.Checkpointer("runs/reported") as checkpoints:
        ...     checkpoints.save(1, {"weight": torch.ones(2)})
        >>> [(report.step, report.nbytes) for report in checkpoints.reports]
        [(1, 8)]
    """

    step: int
    stall_seconds: float
    write_seconds: float
    nbytes: int


class Retention(NamedTuple):
    """The arguments of a `Checkpointer` that say which steps stay."""

    keep: int | None
    keep_every: int | None
    keep_best: int | None
    best: Literal["min", "max"]

    def ranked(self, metrics: dict[int, float | None]) -> list[int]:
        """Return the steps that have a metric, the best first. Of equals, the newer is better."""
        sign = 1 if self.best == "min" else -1
        scores = {step: sign * metric for step, metric in metrics.items() if metric is not None}
        return sorted(scores, key=lambda step: (scores[step], -step))


@dataclass
class Save:
    """A step on its way to the folder."""

    step: int
    key: str
    metric: float | None = None
    parent: int | None = None  # the step that was restored, if that was after the last save
    path: str | None = None  # where it goes instead, as a checkpoint that is no step of the run
    chores: list[Chore] = field(default_factory=list)
    stall_seconds: float = 0.0
    pinned: Pinned | None = field(default=None, repr=False)

    def target(self, folder: RunFolder) -> Location:
        return folder.path(self.step) if self.path is None else location_of(self.path)


def cache_key(root: Location, name: str) -> str:
    """Return a key for one of a run's steps. It shows the run's path, or the end of a long one."""
    path = os.fsencode(str(root))
    shown = path[-120:].decode("ascii", "ignore").strip("/")
    return f"checkpoints/{shown}-{xxhash.xxh32_hexdigest(path)}/{name}"


class Writer:
    """The holder of a run's lease, and the thread that writes its steps."""

    def __init__(
        self,
        folder: RunFolder,
        store_name: str,
        retention: Retention,
        allow_pickle: bool,
        tell_keeper: Callable[[Pending], None] = lambda pending: None,
    ) -> None:
        self._tell_keeper, self._pid = tell_keeper, os.getpid()
        self._folder, self._store_name = folder, store_name
        self._retention, self._allow_pickle = retention, allow_pickle
        self.lease = folder.new_lease()
        # The folder is listed once, as nobody else may change it while the lease is held.
        self._steps: list[int] | None = None
        self._complete: set[int] = set()  # those of them that are known to be
        self._metrics: dict[int, float | None] = {}
        self._newest: Save | None = None
        # The step that was restored, until some write has set the later ones aside.
        self._parent: int | None = None
        # No write starts while this is held. Planning one holds the GIL, which slows an exchange.
        self.not_starting = threading.Lock()
        self._changed = threading.Condition()  # guards what follows
        self._queue: deque[Save] = deque()  # the first is being written
        self._failed: list[tuple[Save, Exception]] = []
        self._has_raised = False  # whether a call has raised those
        self._reports: list[SaveReport] = []
        self._is_abandoned = False

    # The calls of the training loop

    def make_room(self, step: int, most_waiting: int = 1) -> float:
        """Prepare for the put of a step. Return how long that had to wait for earlier writes."""
        if not self.lease.is_held:
            self.lease.acquire()
        waited = self._wait_until(most_waiting)
        self.raise_new_failure(f" Step {step} was not saved either.")
        with self._changed:
            waiting = {save.key for save in self._queue} | {save.key for save, _ in self._failed}
        self._drop_from_memory(lambda key: key not in waiting)
        return waited

    def write_behind(self, save: Save) -> None:
        """Start writing a step that all ranks have put."""
        save.pinned = bridge.call(pin(self._store_name, save.key, None))
        self._make_newest(save)
        self._enqueue(save)

    def write_now(self, save: Save, write: Callable[[Location, Progress], object]) -> None:
        """Write a step that is not in the store, by calling `write`. No other may be waiting."""
        self._make_newest(save)
        self._hand_over()
        self._write(save, write, is_stalling=True)

    def add_chore(self, chore: Chore) -> None:
        """Do a chore once the last save is durable. If that is never, the chore is not done."""
        with self._changed:
            if self._queue or self._failed:
                assert self._newest is not None
                self._newest.chores.append(chore)
                return self._hand_over()
        self._do(chore)

    def wait(self) -> None:
        """Wait until every step is durable, and raise if one cannot be written."""
        with self._changed:
            # An earlier step must not be written after a later one, which it would set aside.
            failed = self._failed if self._has_raised else []
            retry = failed.pop()[0] if failed and failed[-1][0] is self._newest else None
        if retry is not None:
            self._drop_failures()
            self._enqueue(retry)
        self.drain()

    def drain(self) -> None:
        """Wait until no write is running, and raise a failure that no call has raised yet."""
        self._wait_until(0)
        self.raise_new_failure()

    def raise_new_failure(self, addition: str = "") -> None:
        with self._changed:
            if not self._failed or self._has_raised:
                return
            self._has_raised, error = True, self._failed[0][1]
            steps = " and ".join(f"step {save.step}" for save, _ in self._failed)
        text = f"{steps} could not be written: {str(error).rstrip('.')}.{addition}"
        if not isinstance(error, StoreError):
            raise StoreError(text) from error
        error.args = (text,)
        raise error

    def take_reports(self) -> list[SaveReport]:
        with self._changed:
            reports, self._reports = self._reports, []
        return reports

    def edit(self, change: Callable[[], None]) -> None:
        """Change the folder in another way than by a save."""
        self.drain()
        if not self.lease.is_held:
            self.lease.acquire()
        self.lease.renew()
        self._steps = None
        change()

    def give_up_failures(self) -> None:
        """Never write the steps that have failed, nor roll back for them. Tell the keeper too."""
        self._drop_failures()
        self._parent = None
        self._hand_over()

    def announce_end(self) -> None:
        """Have the next job wait for the steps that this one has yet to write."""
        if self._queue:
            with contextlib.suppress(StoreError):
                self.lease.renew(is_finishing=True)

    def release(self) -> bool:
        """Give the folder up once the waiting steps are written. Return whether that is now."""
        if os.getpid() != self._pid:  # a forked child is exiting
            return False
        with self._changed:
            self._is_abandoned, is_idle = True, not self._queue
        if is_idle:
            self._let_go()
        self.announce_end()
        return is_idle

    def _let_go(self) -> None:
        self.give_up_failures()
        self.lease.release()

    def _hand_over(self) -> None:
        """Tell the keeper which steps wait. It also keeps a failed one, until the next call."""
        with self._changed:
            saves = [replace(save, pinned=None, parent=None) for save in self._queue]
            if saves:
                saves[0].parent = self._parent
            work = pickle.dumps((self._retention, self._allow_pickle, saves))
            keys = [save.key for save in saves]
            self._tell_keeper(Pending(str(self._folder.root), self.lease.token, keys, work))

    def _make_newest(self, save: Save) -> None:
        """Let a save take the place of the failed ones, if the caller has been told of those."""
        with self._changed:
            if self._has_raised:
                self._drop_failures()
            if save.parent is not None:
                self._parent = save.parent
            self._newest = save

    def _drop_failures(self) -> None:
        with self._changed:
            failed, self._failed, self._has_raised = self._failed, [], False
        for save, _ in failed:
            assert save.pinned is not None
            save.pinned.release_later()

    def _wait_until(self, most_waiting: int) -> float:
        started = time.monotonic()
        with self._changed:
            if len(self._queue) <= most_waiting:
                return 0.0
            while not self._changed.wait_for(lambda: len(self._queue) <= most_waiting, LOG_SECONDS):
                path = self._queue[0].target(self._folder)
                logger.warning("waited %d s for %s to be written", time.monotonic() - started, path)
        return time.monotonic() - started

    def _drop_from_memory(self, is_dropped: Callable[[str], bool]) -> None:
        async def drop() -> None:
            rows = await queries.listing(self._store_name, cache_key(self._folder.root, ""), None)
            if keys := [row.key for row in rows if is_dropped(row.key)]:
                await queries.delete(self._store_name, keys, True)
                # This asks every volume, so they have all freed the memory when it returns.
                await queries.volume_usage(self._store_name)

        bridge.call(drop())

    # The thread

    def _enqueue(self, save: Save) -> None:
        with self._changed:
            self._queue.append(save)
            if len(self._queue) == 1:
                # Not a daemon, so that a script that ends without `close` still writes its steps.
                run = contextvars.copy_context().run
                threading.Thread(
                    None, run, "meshstore-checkpoint", (self._work,), daemon=False
                ).start()
            self._hand_over()

    def _work(self) -> None:
        previous: Save | None = None
        while True:
            with self.not_starting:
                save, failure = self._queue[0], None
            try:
                self._write_from_store(save)
                self._do_chores(save)
                assert save.pinned is not None
                save.pinned.release_now()
            except Exception as error:
                logger.error("saving step %d failed: %s", save.step, error)
                failure = error
            if previous is not None and failure is None:  # only the newest is worth caching
                with contextlib.suppress(StoreError):
                    self._drop_from_memory(previous.key.__eq__)
            previous = save if failure is None else None
            with self._changed:
                if failure is None:
                    self._do_chores(save)  # those that came in the last moment
                self._queue.popleft()
                if failure is not None:
                    self._failed.append((save, failure))
                    self._has_raised = False
                else:
                    self._hand_over()
                is_idle, is_abandoned = not self._queue, self._is_abandoned
                self._changed.notify_all()
            if is_idle:
                return self._let_go() if is_abandoned else None

    def _do_chores(self, save: Save) -> None:
        while save.chores:
            # Links go first, so that none points to what has been removed.
            links = [chore for chore in save.chores if chore.link_to is not None]
            chore = (links or save.chores)[0]
            self._do(chore)
            with self._changed:
                save.chores.remove(chore)

    def _do(self, chore: Chore) -> None:
        try:
            self.lease.renew()
            chore.do()
        except StoreError as error:
            logger.warning("%s is left as it was: %s", chore.path, error)
            return
        for step in list(self._steps or ()):
            if str(self._folder.path(step)) == chore.path:
                self._forget(step)

    def _write_from_store(self, save: Save) -> None:
        def write(path: Location, progress: Progress) -> None:
            bridge.block(
                save_step(
                    save.key,
                    path,
                    version=save.step,
                    allow_pickle=self._allow_pickle,
                    store_name=self._store_name,
                    progress=progress,
                )
            )

        for pause in RETRY_PAUSES:
            try:
                return self._write(save, write)
            except (DiskError, DeadlineError) as error:
                if isinstance(error, DiskError) and error.errno in _LASTING:
                    raise
                logger.warning("step %d will be written again in %g s: %s", save.step, pause, error)
                time.sleep(pause)
        self._write(save, write)

    def _write(
        self, save: Save, write: Callable[[Location, Progress], object], is_stalling: bool = False
    ) -> None:
        """Make a step the newest of the run, and delete those that it supersedes."""
        target, started, sizes = save.target(self._folder), time.monotonic(), list[int]()
        self.lease.renew()
        if save.path is None:
            try:
                self._set_later_steps_aside(save)
                write(target, sizes.append)
            except BaseException:  # the marker or the manifest may have been written all the same
                self._steps = None
                raise
            self._steps = sorted({*self._listed_steps(), save.step})
            self._complete.add(save.step)
            self._metrics[save.step] = save.metric
        else:
            with replacing(target) as folder:
                write(folder, sizes.append)
        seconds = time.monotonic() - started
        stall = save.stall_seconds + (seconds if is_stalling else 0)
        report = SaveReport(save.step, stall, seconds, sum(sizes))
        logger.info("step %d: stalled %.3g s, written in %.3g s, %d bytes", *report)
        with self._changed:
            self._reports.append(report)
        try:
            self._clean_up()
        except StoreError as error:
            logger.warning(
                "step %d is saved, and the next save will clean up: %s", save.step, error
            )

    def _listed_steps(self) -> list[int]:
        if self._steps is None:
            numbers = self._folder.numbers()
            with contextlib.suppress(DiskError):
                self._folder.clear_leftovers(numbers)
            self._complete, self._metrics = set(), {}
            self._steps = numbers
        return self._steps

    def _set_later_steps_aside(self, save: Save) -> None:
        """Take out the steps that this one does not follow from, which a rollback has abandoned."""
        last = save.step if self._parent is None else min(save.step, self._parent)
        later = [step for step in self._listed_steps() if step > last]
        set_aside = self._folder.set_aside(later) if later else []
        for step in later:
            self._forget(step)
        if set_aside:
            logger.warning(
                "%s: steps %s are set aside, as step %d does not follow from them",
                self._folder.root,
                set_aside,
                save.step,
            )
        self._parent = None
        if save.step in self._folder.being_set_aside():
            self._folder.finish_setting_aside()

    def _clean_up(self) -> None:
        self.lease.renew()
        self._folder.finish_setting_aside()
        for step in self._expired(self._steps or []):
            series.remove(self._folder.path(step))
            self._forget(step)

    def _forget(self, step: int) -> None:
        self._listed_steps().remove(step)
        self._complete.discard(step)
        self._metrics.pop(step, None)

    def _expired(self, steps: list[int]) -> list[int]:
        folder, (keep, keep_every, keep_best, _) = self._folder, self._retention
        if keep is None:
            return []
        newest: list[int] = []
        for step in reversed(steps):
            if len(newest) < keep and (step in self._complete or folder.is_complete(step)):
                self._complete.add(step)
                newest.append(step)
        older = [s for s in steps if s < newest[-1] and not (keep_every and s % keep_every == 0)]
        if not keep_best or not older:
            return older
        unknown = [step for step in steps if step not in self._metrics]
        for step, facts in zip(unknown, for_each(folder.root, folder.facts, unknown), strict=True):
            self._metrics[step] = facts.get("metric")
        best = self._retention.ranked(self._metrics)[:keep_best]
        return [step for step in older if step not in best]
