"""`Checkpointer`: the calls that a training loop makes to save and restore its state.

A save is an ordinary put by every rank, under a new key. Rank 0 then has the volumes write that key
to `step-N`, from a background thread, while training continues. A restore is an ordinary get. Every
call goes through `Ranks`, so that an error on one rank is raised on all, and none hangs.

| File           | Its job                                                          |
|----------------|------------------------------------------------------------------|
| `by_rank.py`   | Keeps what differs between ranks, and gives each its own back    |
| `writer.py`    | Writes steps to the folder, and deletes or sets aside older ones |
| `streaming.py` | Saves a step that is larger than the store                       |
| `restoring.py` | Picks a step and its source, and runs the get                    |
| `triggers.py`  | Answers `should_save`                                            |
| `hosting.py`   | Finds a store, or starts one                                     |
| `keeper.py`    | Writes the steps that wait in memory if rank 0 dies              |
| `by_path.py`   | Serves a framework that names and deletes its own checkpoints    |
| `chores.py`    | The deletions and links that wait for a write                    |

The folder itself is `_tensors/checkpoint_files/run_folder.py`.
"""

import contextlib
import json
import logging
import math
import os
import time
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from types import TracebackType
from typing import Any, Literal, Self, SupportsFloat

import torch
import torch.distributed as dist

from meshstore._api.keys import delete_batch
from meshstore._arguments import check_count, check_store_name
from meshstore._jobs.ranks import Ranks
from meshstore._jobs.waiting import PatientRanks
from meshstore._state.entries import entries_of
from meshstore._state.exporting import export
from meshstore._tensors.checkpoint_files.plain_values import to_json
from meshstore._tensors.checkpoint_files.run_folder import STEP_FACTS, RunFolder, SavedStep
from meshstore._tensors.client import bridge
from meshstore._tensors.dtensor.modes import plain_torch
from meshstore._tensors.put.put import PutOptions, put_values
from meshstore._tensors.values.naming import warn_caller
from meshstore._tensors.values.tree import Flat, Node
from meshstore_core.errors import (
    CheckpointNotFoundError,
    InvalidTypeError,
    InvalidValueError,
    StoreError,
    StoreFullError,
)
from meshstore_core.schema import METADATA, Kind, Path, entry_name
from meshstore_core.storage import location_of

from .by_rank import stored_nodes
from .hosting import Hosting
from .restoring import Restore
from .streaming import RankSource
from .triggers import Triggers
from .writer import Retention, Save, SaveReport, Writer, cache_key

logger = logging.getLogger("meshstore")

_SLOW = (
    "{} is written more slowly than steps are saved, so saves wait for earlier writes. To avoid "
    "that, save less often or use faster storage."
)
_SMALL = (
    "the store has no room for two steps of {}, so each save waits until the previous one is "
    "written. To avoid that, give the store more capacity."
)
_TOO_SMALL = (
    "the store has no room for one step of {}, so each save holds the loop until it is written. "
    "To avoid that, give the store more capacity."
)


class Checkpointer:
    """Saves and restores the state of a training loop, on a disk or in object storage.

    A save holds the loop only while the state is copied into the store's memory. The files are
    written in the background. A checkpoint records no sharding, so a run can resume on any number
    of ranks and on any mesh.

    **Every rank makes a `Checkpointer`,** after `init_process_group`, and then makes the same calls
    in the same order. One rank alone may call `steps`, `history` and `set_aside`. A script with no
    process group counts as a job of one rank. Use it in a `with` block, or call `close` at the end.

    You need not start a store. It uses the one that this job has joined with `connect`, and
    otherwise runs one of its own until it is closed.

    Args:
        path: The run's folder, or an `s3://`, `gs://` or `az://` URL. Step 8 is written to `step-8`
            inside it. One job at a time saves there, and any number may restore meanwhile.
        keep: How many of the newest steps to keep. Older ones are deleted once a new one is
            durable. By default every step is kept, or with `keep_best` the newest.
        keep_every: With `keep`, also keep each step whose number is a multiple of this.
        keep_best: Also keep this many steps that have the best `metric`.
        best: Whether the lowest metric is the best, as for a loss, or the highest.
        signals: Signals that make `should_save` true, such as `[signal.SIGTERM]`. They then no
            longer end the process. By default no handler is installed.
        minutes: Make `should_save` true this long after the last save.
        address: The address of a store that `meshstore serve` runs, as text or as the path of an
            address file. That store outlives the job, so a restarted job resumes from its memory
            without reading the files.
        group: The process group whose ranks take part. By default, all ranks do.
        allow_pickle: Whether to save and restore values that can only be kept as pickles. Restoring
            a pickle can run any code, so pass this only if you trust the files, and everyone
            who has the store's address.
        store_name: The name of the store to use, if it is running. It is ignored with `address`. A
            store that this job started ends with the job, so a signal that kills the job then
            loses the steps that are not yet durable, which are at most two.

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
        keep_best: int | None = None,
        best: Literal["min", "max"] = "min",
        signals: Iterable[int] = (),
        minutes: float | None = None,
        address: str | os.PathLike[str] | None = None,
        group: dist.ProcessGroup | None = None,
        allow_pickle: bool = False,
        store_name: str | None = None,
    ) -> None:
        self._ranks = ranks = PatientRanks(group)
        if ranks.group is None and os.environ.get("WORLD_SIZE", "1") != "1":
            raise InvalidValueError(
                f"WORLD_SIZE is {os.environ['WORLD_SIZE']}, but there is no process group, so the "
                "ranks would overwrite each other's steps. Make the Checkpointer after "
                "init_process_group."
            )
        with ranks.reporting():
            self._folder = folder = RunFolder(location_of(path))
            self._retention = _checked_retention(keep, keep_every, keep_best, best)
            self._triggers = Triggers(signals, minutes)
            store_name = None if store_name is None else check_store_name(store_name)
            if not ranks.rank:
                folder.numbers()  # so that a wrong bucket fails here, and not at a save
        ranks.check_same("path", os.fspath(path) if isinstance(path, os.PathLike) else str(path))
        self._reports: list[SaveReport] = []
        self._allow_pickle = bool(allow_pickle)
        self._restored: dict[Any, int] = {}  # since the last save: the step of each top-level name
        self._restored_names: set[Any] = set()  # all that the last of those steps has
        self._last_save: Save | None = None
        self._metrics: dict[int, float | None] = {}  # of the step last saved or restored
        self._warned: set[str] = set()
        self._is_closed = False
        self._hosting = Hosting(ranks, address, store_name)
        self._store_name = self._hosting.store_name
        # Only rank 0 uses it.
        self._writer = Writer(
            folder, self._store_name, self._retention, self._allow_pickle, self._hosting.tell_keeper
        )
        self._release_folder = weakref.finalize(self, self._writer.release)
        self._triggers.install()

    def save(
        self, step: int, state: Mapping[Any, Any], *, metric: SupportsFloat | None = None
    ) -> None:
        """Copy the state into the store, and start writing it to storage as this step.

        Every rank must call it. It returns as soon as the state is copied, and training may then
        change the state. From then on the step gets written; `wait` returns once it has been. If
        two earlier steps are still being written, this call first waits for one.

        The step becomes the newest of the run. Steps above it, and above the one that was last
        restored, are set aside. What differs between ranks is kept for each rank.

        Args:
            step: The step's number, which is 0 or more and the same on all ranks. Saving the same
                number again replaces that step.
            state: A dict of modules, optimizers, other objects that have `state_dict` and
                `load_state_dict`, random generators, tensors and plain values. Pass the objects
                themselves and not their state dicts. Each pipeline stage passes its own.
            metric: A score for `keep_best` and `restore(step="best")`, such as a validation loss.
                The ranks that pass one must pass the same.

        Raises:
            InvalidValueError: The ranks passed different steps or metrics.
            CheckpointError: Another job saves to this folder. Or a value can only be kept as a
                pickle, and `allow_pickle` is off.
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
        self._save(step, state, metric)

    def restore(
        self, state: Mapping[Any, Any], step: int | Literal["best"] | None = None
    ) -> int | None:
        """Fill the state from the newest complete step, whatever mesh saved it.

        Every rank must call it. When it returns, everything in the state has been filled. A damaged
        step is skipped with a warning, and the one before it is taken. Only the top-level names
        that `state` has are read, so `{"model": model}` restores just the model.

        A restore changes nothing in the folder. But if it filled the whole state and this job then
        saves, the later steps are set aside, so that a restart does not undo the rollback.

        Args:
            state: A dict like the one given to `save`. Modules, optimizers, tensors and other
                objects are filled in place. Plain values are replaced in their dict or list.
            step: The step to restore, the same on all ranks, or `"best"` for the one with the best
                metric. By default, the newest.

        Returns:
            The number of the restored step, which is the same on all ranks. If nothing has been
            saved yet it is None, and the state is unchanged.

        Raises:
            CheckpointNotFoundError: `step` was given, and there is no such step.
            CheckpointError: The given step is damaged, or every step is. The state may then be
                partly overwritten.
            MismatchError: The state has entries that the step lacks, or the other way round.
            InvalidValueError: An entry differed between the ranks that saved it, the ranks are
                others now, and it is not marked `PerRank`.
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
        with self._call("restore") as ranks:
            with ranks.reporting():
                _checked_state(state)
            wanted = self._agree_on_step(step)
            restore = Restore(ranks, self._folder, self._store_name, state, self._allow_pickle)
            restored = restore.run(wanted)
            if restored is not None:
                self._restored |= dict.fromkeys(state, restored)
                self._restored_names = set(restore.facts.get("names", state))
                self._metrics = {restored: restore.facts.get("metric")}
            return restored

    def should_save(self) -> bool:
        """Whether one of `signals` has come to any rank, or `minutes` have passed, since a save.

        Every rank must call it, between two steps, and all get the same answer. It exchanges a few
        bytes over the process group.

        Example:
            >>> import signal
            >>> with ts.Checkpointer("runs/asked", signals=[signal.SIGUSR1]) as checkpoints:
            ...     signal.raise_signal(signal.SIGUSR1)
            ...     checkpoints.should_save(), checkpoints.preempted
            (True, True)
        """
        with self._call("should_save", may_wait=False) as ranks:
            return self._triggers.is_due(ranks)

    @property
    def preempted(self) -> bool:
        """Whether `should_save` has reported a signal, so that the loop should save and end."""
        return self._triggers.is_preempted

    @property
    def reports(self) -> list[SaveReport]:
        """What each save cost, for the steps that were durable by the last `save` or `wait`."""
        return list(self._reports)

    def wait(self) -> None:
        """Block until every saved step is durable, which means completely written to storage.

        Every rank must call it. `close` does so, and so does the end of a `with` block.

        Raises:
            StoreError: A step cannot be written. The next `wait` tries it again.

        Example:
            >>> with ts.Checkpointer("runs/waiting") as checkpoints:
            ...     checkpoints.save(5, {"weight": torch.ones(2)})
            ...     checkpoints.wait()
            ...     checkpoints.steps()
            [5]
        """
        with self._call("wait"):
            self._on_rank_0(self._writer.wait)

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
        return self._folder.steps()

    def history(self) -> list[SavedStep]:
        """Like `steps`, with each step's path, time, size and metric.

        Example:
            >>> with ts.Checkpointer("runs/history") as checkpoints:
            ...     checkpoints.save(1, {"weight": torch.ones(2)}, metric=0.25)
            >>> checkpoints.history()[0].metric
            0.25
        """
        return self._folder.history()

    def set_aside(self) -> list[SavedStep]:
        """List the steps that rollbacks have left behind. They stay until you delete them.

        Example:
            >>> state = {"weight": torch.ones(2)}
            >>> with ts.Checkpointer("runs/rollback") as checkpoints:
            ...     checkpoints.save(200, state)
            ...     checkpoints.save(400, state)
            ...     checkpoints.restore(state, step=200)
            ...     checkpoints.save(210, state)
            200
            >>> checkpoints.steps(), [saved.step for saved in checkpoints.set_aside()]
            ([200, 210], [400])
        """
        return self._folder.steps_set_aside()

    def bring_back(self, step: int) -> None:
        """Make a step that was set aside the newest of the run, for the next `restore` to take.

        Every rank must call it. Steps of this number or above are set aside in turn. If several
        rollbacks left a step of this number, it takes the last one's.

        Args:
            step: The step's number.

        Raises:
            CheckpointNotFoundError: No such step was set aside.

        Example:
            >>> with ts.Checkpointer("runs/undone") as checkpoints:
            ...     checkpoints.save(400, {"weight": torch.ones(2)})
            ...     checkpoints.save(210, {"weight": torch.ones(2)})
            ...     checkpoints.bring_back(400)
            >>> checkpoints.steps()
            [210, 400]
        """

        def change() -> None:
            self._folder.bring_back(check_count("step", step, least=0))
            self._writer.give_up_failures()  # writing one now would set this step aside again

        self._edit("bring_back", change)
        self._restored.clear()

    def delete_set_aside(self, step: int | None = None) -> None:
        """Delete the steps that were set aside. Every rank must call it.

        Args:
            step: Delete only those of this number.

        Example:
            >>> with ts.Checkpointer("runs/tidied") as checkpoints:
            ...     checkpoints.save(400, {"weight": torch.ones(2)})
            ...     checkpoints.save(210, {"weight": torch.ones(2)})
            ...     checkpoints.delete_set_aside()
            >>> checkpoints.set_aside()
            []
        """
        self._edit("delete_set_aside", lambda: self._folder.delete_set_aside(step))

    def export(
        self,
        folder: str | os.PathLike[str],
        entry: str = "model",
        *,
        step: int | Literal["best"] | None = None,
        dtype: torch.dtype | None = None,
    ) -> int:
        """Write one entry of a saved step as a folder that `from_pretrained` or PEFT loads.

        Every rank must call it. It waits for the steps that are being written.

        Args:
            folder: Where to write it, on a disk or in object storage.
            entry: The name that the model has in the state.
            step: The step to export, or `"best"`. By default, the newest.
            dtype: Cast the weights to this, as `save_pretrained` of a model of that dtype has them.

        Returns:
            The number of the step that was exported.

        Example:
            >>> with ts.Checkpointer("runs/exporting") as checkpoints:
            ...     checkpoints.save(1, {"model": torch.nn.Linear(4, 2)})
            ...     checkpoints.export("exported", dtype=torch.bfloat16)
            1
        """

        def write(wanted: int | None) -> int:
            target = location_of(folder)
            if target.parent == self._folder.root and target.name.startswith("step-"):
                raise InvalidValueError(
                    f"{target} is for a step of the run; export to another folder"
                )
            steps = self._folder.steps()
            if not steps or wanted not in (None, *steps):
                raise CheckpointNotFoundError(
                    f"{self._folder.root} has no step to export as {step}; it has {steps}"
                )
            chosen = steps[-1] if wanted is None else wanted
            source = self._folder.path(chosen)
            bridge.block(export(source, folder, entry, dtype, allow_pickle=self._allow_pickle))
            return chosen

        with self._call("export") as ranks:
            return ranks.first(partial(write, self._agree_on_step(step)))

    def close(self) -> None:
        """Wait until every saved step is durable, and stop the store if this object started it.

        Every rank must call it, unless a `with` block does. A second call does nothing.

        Raises:
            StoreError: A step cannot be written. The `Checkpointer` is closed all the same.

        Example:
            >>> checkpoints = ts.Checkpointer("runs/closing")
            >>> checkpoints.save(1, {"weight": torch.ones(2)})
            >>> checkpoints.close()
            >>> checkpoints.steps()
            [1]
        """
        if self._is_closed:
            return
        try:
            self._writer.announce_end()
            self.wait()
        except BaseException as error:
            if not isinstance(error, StoreError):  # as after Ctrl-C, the writes have not ended
                self._close_alone(error)
            raise
        finally:
            self._release()

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self, _: object, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        if error is None or (isinstance(error, SystemExit) and not error.code):
            self.close()
        else:
            self._close_alone(error)

    def _save(
        self,
        step: int,
        state: Mapping[Any, Any],
        metric: SupportsFloat | None = None,
        path: str | None = None,
        from_first_rank: Iterable[Path] = (),
    ) -> None:
        """The work of `save`. `by_path.py` explains the last two arguments."""
        started = time.monotonic()
        with self._call("save") as ranks:
            with ranks.reporting():
                step = check_count("step", step, least=0)
                what = path or str(self._folder.path(step))
                entries = entries_of(what, _checked_state(state), is_step=True)
                flat = Flat(entries.flat.nodes, entries.flat.from_first_rank.union(from_first_rank))
                self._check_plain_values(what, flat.nodes)
                own_names = None if ranks.rank else list(state)
                own = step, _checked_metric(metric), os.urandom(8).hex(), own_names
            steps, metrics, save_ids, names = zip(*ranks.gather(own), strict=True)
            ranks.raise_unless_same("step", list(steps))
            score = self._agree_on_metric(step, metrics)
            nodes, facts = stored_nodes(ranks, what, entries._replace(flat=flat))
            facts |= {"id": save_ids[0], "metric": score, "names": names[0]}
            key = cache_key(self._folder.root, save_ids[0])
            save = Save(step, key, score, self._parent(state), path)
            self._put_and_write(save, _with_facts(nodes, facts, ranks.rank), started)
            self._last_save, self._restored = save, {}
            self._metrics = {step: score}
            self._triggers.note_save()

    def _close_alone(self, error: BaseException) -> None:
        """`close` after an error. It uses no collective, as other ranks may be stuck in one."""
        if self._is_closed:
            return
        self._ranks.leave()
        try:
            self._writer.announce_end()
            self._writer.wait()
        except StoreError as failure:
            error.add_note(f"Also, {failure}")
        finally:
            self._release()

    @contextlib.contextmanager
    def _call(self, name: str, may_wait: bool = True) -> Iterator[Ranks]:
        if self._is_closed:
            raise InvalidValueError(
                f"the Checkpointer of {self._folder.root} is closed; make a new one"
            )
        with self._ranks.call(name, may_wait):
            yield self._ranks

    def _release(self) -> None:
        self._is_closed = True
        try:
            self._ranks.leave()
            if self._release_folder():  # or else the writes still need the store and the keeper
                self._hosting.close()
        finally:
            self._triggers.uninstall()

    def _on_rank_0(self, work: Callable[[], Any]) -> Any:
        """Call one of the writer's methods, and tell all ranks its result and the new reports."""
        result, reports = self._ranks.first(lambda: (work(), self._writer.take_reports()))
        self._reports += reports
        return result

    def _edit(self, name: str, change: Callable[[], None]) -> None:
        with self._call(name):
            self._on_rank_0(lambda: self._writer.edit(change))

    def _agree_on_step(self, step: object) -> int | None:
        """Wait for the writes, and return the number that a `step=` argument stands for."""
        with self._ranks.reporting():
            if step not in (None, "best"):
                step = check_count("step", step, least=0)
        self._ranks.check_same("step", step)

        def resolve() -> object:
            self._writer.drain()
            if not self._writer.lease.is_held:
                self._writer.lease.wait_for_finisher()
            if step != "best":
                return step
            metrics = {saved.step: saved.metric for saved in self._folder.history()}
            if ranked := self._retention.ranked(metrics):
                return ranked[0]
            raise CheckpointNotFoundError(
                f"{self._folder.root} has no step that was saved with a metric"
            )

        number: int | None = self._on_rank_0(resolve)
        return number

    def _agree_on_metric(self, step: int, metrics: tuple[float | None, ...]) -> float | None:
        given = [metric for metric in metrics if metric is not None]
        if given:
            self._ranks.raise_unless_same("metric", [given[0] if m is None else m for m in metrics])
            return given[0]
        # A save on a signal may repeat a step that has just been saved or restored with its score.
        return self._metrics.get(step)

    def _parent(self, state: Mapping[Any, Any]) -> int | None:
        """Return the step that the state has gone back to since the last save, if it has.

        Reading only a part of an old step, such as a reference model, is no rollback.
        """
        if not self._restored_names.intersection(state) <= self._restored.keys():
            return None
        return max(self._restored.values(), default=None)

    def _check_plain_values(self, what: str, nodes: list[Node]) -> None:
        """Raise now for a value that could not be written, and not after the write has failed."""
        with plain_torch():
            for path, kind, value in nodes:
                if kind is Kind.OBJECT:
                    to_json(value, f"{what}: entry {entry_name(path)!r}", self._allow_pickle)

    def _put_and_write(self, save: Save, nodes: list[Node], started: float) -> None:
        """Put a step beside one that is still being written, or else alone, or else stream it."""
        ranks, writer = self._ranks, self._writer
        if self._on_rank_0(lambda: writer.make_room(save.step)):
            self._warn_once(_SLOW)
        fits = self._put(save, nodes)
        if not fits:
            self._on_rank_0(lambda: writer.make_room(save.step, most_waiting=0))
            fits = self._put(save, nodes)
            self._warn_once(_SMALL if fits else _TOO_SMALL)
        save.stall_seconds = time.monotonic() - started
        if fits:
            with writer.not_starting:
                ranks.first(lambda: writer.write_behind(save))
            return
        source = RankSource(ranks, self._store_name, save.key, save.step, nodes)
        if ranks.rank:
            return source.serve()
        with ranks.together():
            writer.write_now(save, partial(source.write, allow_pickle=self._allow_pickle))

    def _put(self, save: Save, nodes: list[Node]) -> bool:
        """Put every rank's part of a step. Return False if the store has no room for it."""
        options = PutOptions(
            save.step,
            1,
            self._ranks.size,
            is_state_dict=True,
            flatten=lambda key, value: Flat(nodes),
            check_replicas=False,
            is_cache=True,
        )

        def put() -> bool:
            with contextlib.suppress(StoreFullError):
                bridge.block(put_values(self._store_name, {save.key: None}, options))
                return True
            return False

        def discard() -> None:
            bridge.block(delete_batch([save.key], store_name=self._store_name))

        if all(self._ranks.each(put)):
            return True
        self._ranks.first(discard)
        return False

    def _warn_once(self, template: str) -> None:
        if template not in self._warned:
            self._warned.add(template)
            warn_caller(RuntimeWarning(template.format(self._folder.root)))


def _with_facts(nodes: list[Node], facts: dict[str, Any], rank: int) -> list[Node]:
    """Add a step's facts to the `_metadata` of the whole state, where no key of the user's is."""
    own: Any = next((node.value for node in nodes if node.path == (METADATA,)), {})
    nodes = [Node((), Kind.ORDERED_DICT, None), *(n for n in nodes[1:] if n.path != (METADATA,))]
    if not rank:
        nodes.append(Node((METADATA,), Kind.OBJECT, {**own, STEP_FACTS: json.dumps(facts)}))
    return nodes


def _checked_retention(keep: object, keep_every: object, keep_best: object, best: Any) -> Retention:
    if best not in ("min", "max"):
        raise InvalidValueError(f'best must be "min" or "max", got {best!r:.80}')
    if keep is None and keep_best is not None:
        keep = 1
    return Retention(
        None if keep is None else check_count("keep", keep),
        None if keep_every is None else check_count("keep_every", keep_every),
        None if keep_best is None else check_count("keep_best", keep_best),
        best,
    )


def _checked_metric(metric: Any) -> float | None:
    """Return a metric as a float. A run that has diverged gives NaN, which counts as no metric."""
    if metric is None:
        return None
    if not hasattr(metric, "__float__") or math.prod(getattr(metric, "shape", ())) != 1:
        raise InvalidTypeError(f"metric must be one number, got {metric!r:.80}")
    score = float(metric.detach() if isinstance(metric, torch.Tensor) else metric)
    return None if math.isnan(score) else score


def _checked_state(state: object) -> Mapping[Any, Any]:
    if not isinstance(state, Mapping):
        raise InvalidTypeError(
            f'the state must be a dict, such as {{"model": model}}; got a {type(state).__name__}'
        )
    if not state:
        raise InvalidValueError('the state is empty; pass a dict such as {"model": model}')
    for name in state:
        if type(name) not in (str, int):
            raise InvalidTypeError(
                f"the state's keys must be plain strings or ints, not {name!r:.80}"
            )
    return state
