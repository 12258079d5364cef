"""The calls that a training loop makes.

A save is an ordinary put by every rank, under a key of its own. Rank 0 then has the volumes write
that key to `step-N`, on a thread, while the loop goes on. A restore is an ordinary get.

| File           | Its job                                                         |
|----------------|-----------------------------------------------------------------|
| `state.py`     | Live objects and `PerRank`, to a state dict and back            |
| `replicas.py`  | Which ranks hold the same values, and which only should         |
| `run.py`       | The steps in the folder and in memory, and writing them behind  |
| `restoring.py` | A get from a step that may be larger than the store             |
| `hosting.py`   | Finding a store, or starting one                                |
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
from .._ranks import Ranks
from .hosting import Hosting
from .replicas import Replicas
from .restoring import restore_step
from .run import Candidate, Retention, Run, durable_steps
from .state import stored_form

logger = logging.getLogger("meshstore")

MAX_RETRIES = 5  # of a restore whose step another job replaces or deletes meanwhile


class Checkpointer:
    """Saves and restores a training loop's state, on disk or in object storage.

    Every rank makes one, and makes the same calls in the same order; only `steps` may be called by
    one rank alone. Make it after `init_process_group`. It uses the store that this job has started
    or joined, and otherwise starts one for as long as it is open.

    Args:
        path: The run's folder, or an `s3://`, `gs://` or `az://` URL. Step 8 goes to `step-8` in
            it, which `load` and `meshstore convert` also read. One job at a time may save there.
        keep: How many of the newest steps to keep. None keeps them all.
        keep_every: Also keep each step whose number is a multiple of this.
        address: That of a standing store, as text or a file. Its memory outlives the job, so a
            restarted job resumes from there.
        group: The ranks that take part. By default all of them.
        allow_pickle: Save and restore values that only a full pickle can keep. Restoring those can
            run any code, so pass it only for files that you trust.
        store_name: The store to use, if it is running.

    Raises:
        DiskError: The folder cannot be listed, as with wrong credentials or a missing bucket.

    Example:
        >>> state = {"model": model, "optimizer": optimizer, "data": ts.PerRank(loader)}
        >>> with ts.Checkpointer("runs/first", keep=3) as checkpoints:
        ...     done = checkpoints.restore(state) or 0
        ...     for step in range(done + 1, 1001):
        ...         train_one_step()
        ...         if step % 100 == 0:
        ...             checkpoints.save(step, state)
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
                f"WORLD_SIZE is {os.environ['WORLD_SIZE']}, but there is no process group, so each "
                "rank would save over the others. Make the Checkpointer after init_process_group."
            )
        with ranks.reporting():
            self._root = Location.of(path)
            retention = Retention(
                None if keep is None else check_count("keep", keep),
                None if keep_every is None else check_count("keep_every", keep_every),
            )
            store_name = check_store_name(store_name)
            if not ranks.rank:
                durable_steps(self._root)  # better to hear of a wrong bucket now than at a save
        self._check_same("path", os.fspath(path) if isinstance(path, os.PathLike) else str(path))
        self._allow_pickle = bool(allow_pickle)
        self._replicas = Replicas(ranks, self._allow_pickle)
        self._told: set[str] = set()
        self._hosting = Hosting(ranks, self._root, address, store_name)
        # Only rank 0 uses it.
        self._run = Run(self._root, self._hosting.store_name, retention, self._allow_pickle)
        self._is_closed = False

    def save(self, step: int, state: Mapping[Any, Any]) -> None:
        """Copy the state as it is now, and write it behind the caller's back as this step.

        When it returns, the state may change. The store holds at most two steps: while the one
        before the last is still being written, this waits for it, and warns once.

        Args:
            step: Its number, the same on all ranks. A step that exists is replaced.
            state: A dict of modules, optimizers, anything else with `state_dict` and
                `load_state_dict`, tensors and plain values. Wrap what differs between ranks in
                `PerRank`. Pipeline stages each pass their own parts.

        Raises:
            StoreError: The state cannot be stored, or an earlier write has failed. Either way it
                is raised on every rank, and this step is not saved.
        """
        ranks = self._open_ranks()
        with ranks.reporting():
            step = check_count("step", step, least=0)
            what = str(self._run.folder(step))
            form = stored_form(_checked(state), ranks.rank, ranks.size)
            survey = self._replicas.survey(what, form)
            slot = None if ranks.rank else self._run.make_room(step)
        steps, summaries, slots = zip(*ranks.gather((step, survey.summary, slot)), strict=True)
        _raise_unless_same("step", steps)
        key, notices = slots[0]
        part = self._replicas.part(survey, summaries)

        def put() -> tuple[str | None, object]:
            putting = put_state_dict(
                part, key, self._hosting.store_name, version=step, writers=ranks.size
            )
            try:
                bridge.block(putting)
            except StoreFullError as error:
                return str(error), None
            return None, self._replicas.details(survey, summaries)

        try:
            refusals, details = zip(*ranks.each(put), strict=True)
            if any(refusals):
                key, more = ranks.first(lambda: self._run.make_all_room(step))
                notices |= more
                refusals, details = zip(*ranks.each(put), strict=True)
            if refusal := next(filter(None, refusals), None):
                raise StoreFullError(f"{what} does not fit in the store: {refusal}")
        except Exception:
            if not ranks.rank:
                self._run.discard(key)
            raise
        if not ranks.rank:
            self._run.write_behind(Candidate(step, key))
        for kind, text in notices.items():
            if kind not in self._told:
                self._told.add(kind)
                warn_caller(RuntimeWarning(text))
        self._replicas.warn_of_differences(what, details)

    def restore(self, state: Mapping[Any, Any], step: int | None = None) -> int | None:
        """Fill the state from the newest whole step, whatever mesh saved it.

        The step comes from the store's memory if it is there, and else from storage. A damaged
        step is passed over with a warning. Saved entries whose top-level names the state lacks are
        not read, so `{"model": model}` restores just the model.

        Args:
            state: As for `save`. Live objects and tensors are filled, and plain values are
                replaced in their containers.
            step: The step to take in place of the newest.

        Returns:
            The step's number, the same on all ranks. None if there is no step yet, and then the
            state is unchanged.

        Raises:
            CheckpointNotFoundError: There is no such `step`.
            CheckpointError: That step is damaged, or every step is.
            MismatchError: The state has entries that the step lacks.
        """
        ranks = self._open_ranks()
        with ranks.reporting():
            step = None if step is None else check_count("step", step, least=0)
            _checked(state)
            if not ranks.rank:
                self._run.wait()
        self._check_same("step", step)
        failed: dict[Candidate, Exception] = {}
        retries = 0
        while found := ranks.first(lambda: self._run.newest(step, failed.keys())):
            try:
                troubles = restore_step(
                    ranks, self._hosting.store_name, self._run, found, state, self._allow_pickle
                )
            except Exception as error:
                verdicts = set(ranks.gather(_verdict(found, error)))
                if verdicts == {"retry"} and (retries := retries + 1) <= MAX_RETRIES:
                    continue
                if verdicts != {"pass"}:
                    raise
                failed[found] = error
                continue
            for candidate, cause in failed.items():
                if candidate.step > found.step or not candidate.key:
                    self._run.damaged.add(candidate.step)
                    passed = f"step {candidate.step} was passed over for step {found.step}"
                    troubles.append(RuntimeWarning(f"{passed}: {cause}"))
            if found.doubt:
                troubles.append(RuntimeWarning(found.doubt))
            if not ranks.rank:
                source = "the store's memory" if found.key else self._run.folder(found.step)
                logger.info("restored step %d from %s", found.step, source)
            ranks.first(partial(self._run.write_if_needed, found))
            for warning in troubles:
                warn_caller(warning)
            if step is None:
                self._warn_of_strays(found.step)
            return found.step
        self._warn_of_strays(None)
        return self._without_a_step(step, failed)

    def wait(self) -> None:
        """Return once every saved step is durable.

        Raises:
            StoreError: A write has failed. It is raised on every rank, and only once.
        """
        self._open_ranks().first(self._run.wait)

    def steps(self) -> list[int]:
        """The durable steps, ascending. It only lists the folder, so one rank may call it alone."""
        return durable_steps(self._root)

    def close(self) -> None:
        """Wait for the last save, and stop the store if this started it. `with` calls it."""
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

    def _warn_of_strays(self, above: int | None) -> None:
        if strays := self._ranks.first(lambda: self._run.strays(above)):
            warn_caller(
                RuntimeWarning(
                    f"{listed(strays, 4)} were passed over: they hold weights but no {MANIFEST}, "
                    "so they are incomplete copies or another tool's. Move them away before those "
                    "steps are saved. `meshstore convert` makes a step of another tool's."
                )
            )

    def _without_a_step(self, step: int | None, failed: dict[Candidate, Exception]) -> int | None:
        # To start afresh beside damaged steps would lose a run that may yet be mended.
        on_disk = [error for candidate, error in failed.items() if not candidate.key]
        if on_disk and step is not None:
            raise on_disk[0]
        if on_disk:
            raise CheckpointError(
                f"every step in {self._root} is damaged, and the state may be partly overwritten. "
                f"Mend one, or move them away to start afresh. The newest: {on_disk[0]}"
            ) from on_disk[0]
        if failed:
            raise next(iter(failed.values()))
        if step is not None:
            steps = self._ranks.first(self.steps)
            raise CheckpointNotFoundError(f"{self._root} has no step {step}; it has {steps}")
        return None


def _checked(state: object) -> Mapping[Any, Any]:
    if not isinstance(state, Mapping):
        raise InvalidTypeError(
            f'the state must be a dict, such as {{"model": model}}; got a {type(state).__name__}'
        )
    if not state:
        raise InvalidValueError("the state is empty")
    return state


def _raise_unless_same(name: str, values: tuple[object, ...]) -> None:
    for rank, value in enumerate(values):
        if value != values[0]:
            raise InvalidValueError(
                f"all ranks must pass the same {name}, but rank 0 passed {values[0]!r} and rank "
                f"{rank} passed {value!r}"
            )


def _verdict(candidate: Candidate, error: Exception) -> str:
    """Whether a failed restore should "pass" over its candidate, "retry", or "raise"."""
    if candidate.key:
        return "pass" if isinstance(error, NotFoundError) else "raise"
    if isinstance(error, DamagedError):
        return "pass"
    return "retry" if isinstance(error, ReplacedError | CheckpointNotFoundError) else "raise"
