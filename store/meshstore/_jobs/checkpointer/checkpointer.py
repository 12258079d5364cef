"""`Checkpointer`: the calls that a training loop makes to save and restore its state.

A save is an ordinary put by every rank, under a new key. Rank 0 then has the volumes write that key
to `step-N`, from a background thread, while training continues. A restore is an ordinary get. Every
call goes through `Ranks`, so that an error on one rank is raised on all, and none hangs.

| File           | Its job                                                                   |
|----------------|---------------------------------------------------------------------------|
| `state.py`     | Converts modules, optimizers and `PerRank` to a state dict, and back      |
| `replicas.py`  | Finds the entries that ranks hold alike, and warns of those that differ   |
| `run.py`       | Tracks the steps in the folder and in memory, and writes them out         |
| `restoring.py` | Reads a step, in batches if it is larger than the store                   |
| `hosting.py`   | Finds a store, or starts one                                              |
"""

import logging
import os
from collections.abc import Mapping
from functools import partial
from types import TracebackType
from typing import Any, Self

import torch.distributed as dist

from meshstore_core.errors import (
    CheckpointError,
    CheckpointNotFoundError,
    InvalidTypeError,
    InvalidValueError,
    NotFoundError,
    StoreFullError,
)
from meshstore_core.storage import Location

from ..._api.state_dicts import put_state_dict
from ..._arguments import DEFAULT_STORE, check_count, check_store_name
from ..._checkpoint.files import DamagedError, ReplacedError
from ..._checkpoint.manifest import MANIFEST
from ..._client import bridge
from ..._get.names import listed
from ..._values.naming import warn_caller
from ..ranks import Ranks
from .hosting import Hosting
from .replicas import Replicas
from .restoring import restore_step
from .run import Candidate, Retention, Run, durable_steps
from .state import stored_form

logger = logging.getLogger("meshstore")

MAX_RETRIES = 5  # for a restore whose step is replaced or deleted by another job as it is read


class Checkpointer:
    """Saves and restores the state of a training loop, on a disk or in object storage.

    A save holds the loop only while the state is copied into the store's memory. The files are
    written in the background. A checkpoint records no sharding, so a run can resume on any number
    of ranks and on any mesh.

    **Every rank makes a `Checkpointer`,** after `init_process_group`, and then makes the same calls
    in the same order. A rank that calls `save` alone waits for the others. Only `steps` may be
    called by one rank. A script with no process group counts as a job of one rank.

    Use it in a `with` block, or call `close` at the end. If an exception leaves the block, it does
    not wait for the last write, so call `wait` before you exit with an error on purpose.

    You need not start a store. It uses the one that this job has started or joined, and otherwise
    runs one of its own until it is closed.

    Args:
        path: The run's folder, or an `s3://`, `gs://` or `az://` URL. Step 8 is written to `step-8`
            inside it, which `load` and `meshstore convert` can also read. Only one job at a time
            may save there, but others may restore meanwhile.
        keep: How many of the newest steps to keep. Older ones are deleted once a new one is
            durable. By default every step is kept.
        keep_every: With `keep`, also keep each step whose number is a multiple of this.
        address: The address of a store that `meshstore serve` runs, as text or as the path of an
            address file. That store outlives the job, so a restarted job resumes from its memory
            without reading the files.
        group: The process group whose ranks take part. By default, all ranks do.
        allow_pickle: Whether to save and restore values that can only be kept as pickles. Restoring
            a pickle can run any code, so pass this only for files that you trust.
        store_name: The name of the store to use, if it is running. It is ignored with `address`.

    Raises:
        DiskError: The folder cannot be listed, as with wrong credentials or a missing bucket.
        InvalidValueError: The ranks passed different paths, or `WORLD_SIZE` says that there are
            several ranks and there is no process group yet.
        UnavailableError: No store answers at `address`.

    Example:
        >>> model = torch.nn.Linear(4, 2)
        >>> optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        >>> state = {"model": model, "optimizer": optimizer}
        >>> with ts.Checkpointer("runs/demo", keep=3) as checkpoints:
        ...     done = checkpoints.restore(state) or 0  # None on the first run
        ...     for step in range(done + 1, 41):
        ...         optimizer.zero_grad()
        ...         model(torch.ones(4)).sum().backward()
        ...         optimizer.step()
        ...         if step % 10 == 0:
        ...             checkpoints.save(step, state)
        >>> checkpoints.steps()
        [20, 30, 40]
    """

    def __init__(
        self,
        path: str | os.PathLike[str],
        *,
        keep: int | None = None,
        keep_every: int | None = None,
        address: str | os.PathLike[str] | None = None,
        group: dist.ProcessGroup | None = None,
        allow_pickle: bool = False,
        store_name: str = DEFAULT_STORE,
    ) -> None:
        self._ranks = ranks = Ranks(group)
        if ranks.group is None and os.environ.get("WORLD_SIZE", "1") != "1":
            raise InvalidValueError(
                f"WORLD_SIZE is {os.environ['WORLD_SIZE']}, but there is no process group, so the "
                "ranks would overwrite each other's steps. Make the Checkpointer after "
                "init_process_group."
            )
        with ranks.reporting():
            self._root = Location.of(path)
            retention = Retention(
                None if keep is None else check_count("keep", keep),
                None if keep_every is None else check_count("keep_every", keep_every),
            )
            store_name = check_store_name(store_name)
            if not ranks.rank:
                durable_steps(self._root)  # so that a wrong bucket fails here, and not at a save
        self._check_same("path", os.fspath(path) if isinstance(path, os.PathLike) else str(path))
        self._allow_pickle = bool(allow_pickle)
        self._replicas = Replicas(ranks, self._allow_pickle)
        self._warned: set[str] = set()
        self._hosting = Hosting(ranks, self._root, address, store_name)
        # Only rank 0 uses it.
        self._run = Run(self._root, self._hosting.store_name, retention, self._allow_pickle)
        self._is_closed = False

    def save(self, step: int, state: Mapping[Any, Any]) -> None:
        """Copy the state into the store, and start writing it to storage as this step.

        Every rank must call it. It returns as soon as the state is copied, and training may then
        change the state. The step is not durable yet: `wait` returns once it is.

        The store holds at most two steps. If the step before the last one is still being written,
        this call waits for it, and warns the first time that happens.

        Of a value that is neither a DTensor nor wrapped in `PerRank`, only one rank's copy is
        saved. A warning names each such entry that differs between ranks.

        Args:
            step: The step's number, which is 0 or more and the same on all ranks. A step that
                already exists is replaced.
            state: A dict of modules, optimizers, other objects that have `state_dict` and
                `load_state_dict`, random generators, tensors and plain values. Pass the objects
                themselves and not their state dicts. Each pipeline stage passes its own module and
                optimizer, whose parameters need the names that they have in the whole model.

        Raises:
            InvalidValueError: The ranks passed different steps.
            CheckpointError: A value can only be kept as a pickle, and `allow_pickle` is off.
            StoreFullError: The step does not fit in the store.
            StoreError: The write of an earlier step has failed. As with the errors above, every
                rank raises, and this step is not saved.

        Example:
            >>> state = {"weight": torch.zeros(2)}
            >>> with ts.Checkpointer("runs/saving") as checkpoints:
            ...     checkpoints.save(1, state)
            ...     state["weight"] += 1  # too late to affect step 1
            ...     checkpoints.restore(state)
            1
            >>> state
            {'weight': tensor([0., 0.])}
        """
        ranks = self._open_ranks()
        with ranks.reporting():
            step = check_count("step", step, least=0)
            what = str(self._run.folder(step))
            form = stored_form(_checked_state(state), ranks.rank, ranks.size)
            own = self._replicas.fingerprint_state(what, form)
            room = None if ranks.rank else self._run.make_room(step)
        steps, digests, rooms = zip(*ranks.gather((step, own.digests, room)), strict=True)
        _raise_unless_same("step", steps)
        key, notices = rooms[0]
        part = self._replicas.part_to_put(own, digests)

        def put() -> tuple[str | None, object]:
            """Return why the store was full, or else the fingerprints for the other ranks."""
            putting = put_state_dict(
                part, key, self._hosting.store_name, version=step, writers=ranks.size
            )
            try:
                bridge.block(putting)
            except StoreFullError as error:
                return str(error), None
            return None, self._replicas.fingerprints_to_share(own, digests)

        try:
            full_errors, fingerprints = zip(*ranks.each(put), strict=True)
            if any(full_errors):
                key, more = ranks.first(lambda: self._run.drop_all_steps(step))
                notices |= more
                full_errors, fingerprints = zip(*ranks.each(put), strict=True)
            if full_error := next(filter(None, full_errors), None):
                raise StoreFullError(f"{what} does not fit in the store: {full_error}")
        except Exception:
            if not ranks.rank:
                self._run.discard(key)
            raise
        if not ranks.rank:
            self._run.write_behind(Candidate(step, key))
        for kind, text in notices.items():
            if kind not in self._warned:
                self._warned.add(kind)
                warn_caller(RuntimeWarning(text))
        self._replicas.warn_of_differences(what, fingerprints)

    def restore(self, state: Mapping[Any, Any], step: int | None = None) -> int | None:
        """Fill the state from the newest complete step, whatever mesh saved it.

        Every rank must call it. The step is read from the store's memory if it is still there, and
        otherwise from storage, in batches if it is larger than the store. A damaged step is skipped
        with a warning, and the one before it is taken.

        Only the top-level names that `state` has are read, so `{"model": model}` restores just the
        model. If the step has entries below those names that no rank restored, a `MismatchWarning`
        lists them.

        Args:
            state: A dict like the one given to `save`. Modules, optimizers, tensors and other
                objects are filled in place. Plain values are replaced in their dict or list.
            step: The step to restore, the same on all ranks. By default, the highest. Restoring an
                earlier one does not delete the higher ones.

        Returns:
            The number of the restored step, which is the same on all ranks. If nothing has been
            saved yet it is None, and the state is unchanged.

        Raises:
            CheckpointNotFoundError: `step` was given, and there is no such step.
            CheckpointError: The given step is damaged, or every step is. The state may then be
                partly overwritten.
            MismatchError: The state has entries that the step lacks.
            InvalidValueError: The ranks passed different steps, or an entry is wrapped in `PerRank`
                here and was not at the save, or the other way round.
            StoreError: The write of an earlier step has failed.

        Example:
            >>> state = {"weight": torch.zeros(2), "tokens": 0}
            >>> with ts.Checkpointer("runs/restoring") as checkpoints:
            ...     print(checkpoints.restore(state))
            ...     checkpoints.save(1, {"weight": torch.ones(2), "tokens": 4096})
            ...     print(checkpoints.restore(state))
            None
            1
            >>> state
            {'weight': tensor([1., 1.]), 'tokens': 4096}
        """
        ranks = self._open_ranks()
        with ranks.reporting():
            step = None if step is None else check_count("step", step, least=0)
            _checked_state(state)
            if not ranks.rank:
                self._run.wait()
        self._check_same("step", step)
        failed: dict[Candidate, Exception] = {}
        retries = 0
        while found := ranks.first(lambda: self._run.newest(step, failed.keys())):
            try:
                warnings = restore_step(
                    ranks, self._hosting.store_name, self._run, found, state, self._allow_pickle
                )
            except Exception as error:
                actions = set(ranks.gather(_next_action(found, error)))
                if actions == {"retry"} and (retries := retries + 1) <= MAX_RETRIES:
                    continue
                if actions != {"skip"}:
                    raise
                failed[found] = error
                continue
            for candidate, cause in failed.items():
                if candidate.step > found.step or not candidate.key:
                    self._run.damaged.add(candidate.step)
                    skipped = f"step {candidate.step} was skipped, and step {found.step} restored"
                    warnings.append(RuntimeWarning(f"{skipped}: {cause}"))
            if found.warning:
                warnings.append(RuntimeWarning(found.warning))
            if not ranks.rank:
                source = "the store's memory" if found.key else self._run.folder(found.step)
                logger.info("restored step %d from %s", found.step, source)
            ranks.first(partial(self._run.write_if_needed, found))
            for warning in warnings:
                warn_caller(warning)
            if step is None:
                self._warn_of_missing_manifests(found.step)
            return found.step
        self._warn_of_missing_manifests(None)
        return self._nothing_restored(step, failed)

    def wait(self) -> None:
        """Block until every saved step is durable, which means completely written to storage.

        Every rank must call it. `close` does so, and so does the normal end of a `with` block.

        Raises:
            StoreError: A write has failed. Every rank raises, and each failure is raised once.

        Example:
            >>> with ts.Checkpointer("runs/waiting") as checkpoints:
            ...     checkpoints.save(5, {"weight": torch.ones(2)})
            ...     checkpoints.wait()
            ...     checkpoints.steps()
            [5]
        """
        self._open_ranks().first(self._run.wait)

    def steps(self) -> list[int]:
        """List the durable steps.

        This only lists the folder, so one rank may call it alone, and it also works after `close`.
        It does not check the steps for damage, as `meshstore verify` does.

        Returns:
            The steps' numbers in ascending order, without any that is still being written.

        Raises:
            DiskError: The folder cannot be listed.

        Example:
            >>> with ts.Checkpointer("runs/listing", keep=1, keep_every=100) as checkpoints:
            ...     for step in (50, 100, 150, 250):
            ...         checkpoints.save(step, {"weight": torch.ones(2)})
            ...         checkpoints.wait()
            >>> checkpoints.steps()
            [100, 250]
        """
        return durable_steps(self._root)

    def close(self) -> None:
        """Wait until every saved step is durable, and stop the store if this object started it.

        Every rank must call it, unless a `with` block does. A second call does nothing.

        Raises:
            StoreError: A write has failed. The `Checkpointer` is closed all the same.

        Example:
            >>> checkpoints = ts.Checkpointer("runs/closing")
            >>> checkpoints.save(1, {"weight": torch.ones(2)})
            >>> checkpoints.close()
            >>> checkpoints.steps()
            [1]
        """
        if not self._is_closed:
            try:
                self.wait()
            finally:
                self._release()

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self, _: object, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        if error is None or (isinstance(error, SystemExit) and not error.code):
            self.close()
        elif not self._is_closed:
            # No collective: the other ranks may be stuck in one that this rank will never join.
            self._release()

    def _release(self) -> None:
        self._is_closed = True
        try:
            self._run.abandon()
        finally:
            self._hosting.close()

    def _open_ranks(self) -> Ranks:
        if self._is_closed:
            raise InvalidValueError(f"the Checkpointer of {self._root} is closed; make a new one")
        return self._ranks

    def _check_same(self, name: str, value: object) -> None:
        _raise_unless_same(name, tuple(self._ranks.gather(value)))

    def _warn_of_missing_manifests(self, above: int | None) -> None:
        if folders := self._ranks.first(lambda: self._run.folders_without_manifest(above)):
            warn_caller(
                RuntimeWarning(
                    f"{listed(folders, 4)} were skipped. They hold weights but no {MANIFEST}, so "
                    "they are incomplete copies or were written by another tool. Move them out of "
                    "the folder before those steps are saved. To resume from another tool's "
                    "checkpoint, rewrite it as a step with `meshstore convert`."
                )
            )

    def _nothing_restored(self, step: int | None, failed: dict[Candidate, Exception]) -> int | None:
        """End a restore that found no readable step: raise, or return None for a new run."""
        # Returning None would restart the training, and its saves would overwrite steps that could
        # still be repaired.
        on_disk = [error for candidate, error in failed.items() if not candidate.key]
        if on_disk and step is not None:
            raise on_disk[0]
        if on_disk:
            raise CheckpointError(
                f"every step in {self._root} is damaged, and the state may be partly overwritten. "
                "Restore a step from a backup, or move the steps out of the folder to start from "
                f"scratch. The newest step failed with: {on_disk[0]}"
            ) from on_disk[0]
        if failed:
            raise next(iter(failed.values()))
        if step is not None:
            steps = self._ranks.first(self.steps)
            raise CheckpointNotFoundError(f"{self._root} has no step {step}; it has {steps}")
        return None


def _checked_state(state: object) -> Mapping[Any, Any]:
    if not isinstance(state, Mapping):
        raise InvalidTypeError(
            f'the state must be a dict, such as {{"model": model}}; got a {type(state).__name__}'
        )
    if not state:
        raise InvalidValueError('the state is empty; pass a dict such as {"model": model}')
    return state


def _raise_unless_same(name: str, values: tuple[object, ...]) -> None:
    for rank, value in enumerate(values):
        if value != values[0]:
            raise InvalidValueError(
                f"all ranks must pass the same {name}, but rank 0 passed {values[0]!r} and rank "
                f"{rank} passed {value!r}"
            )


def _next_action(candidate: Candidate, error: Exception) -> str:
    """Say whether a failed restore should "skip" this candidate, "retry", or "raise"."""
    if candidate.key:
        return "skip" if isinstance(error, NotFoundError) else "raise"
    if isinstance(error, DamagedError):
        return "skip"
    return "retry" if isinstance(error, ReplacedError | CheckpointNotFoundError) else "raise"
