"""Finds the step to restore, and fills every rank's state from it with an ordinary get.

The folder says which steps there are. The get then has one of two sources:

- The store, if it still has that very step in memory. Also if the ranks are more than two or on
  several hosts, or the files are in object storage: rank 0 then has the volumes load the step
  first, so that each byte is fetched once, and only rank 0's host needs to see the folder.
- The files, from which each rank reads its own share. This needs no room in the store.
"""

import contextlib
import json
import logging
import os
from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import xxhash

from meshstore._api.keys import delete_batch
from meshstore._jobs.ranks import Ranks
from meshstore._state.destination import Destination
from meshstore._tensors.checkpoint_files.files import DamagedError, ReplacedError
from meshstore._tensors.checkpoint_files.loading import load_checkpoint
from meshstore._tensors.checkpoint_files.manifest import MANIFEST, read_manifest
from meshstore._tensors.checkpoint_files.model import Checkpoint
from meshstore._tensors.checkpoint_files.opening import open_checkpoint
from meshstore._tensors.checkpoint_files.reading import FileSource
from meshstore._tensors.checkpoint_files.run_folder import STEP_FACTS, RunFolder, facts_of
from meshstore._tensors.client import bridge
from meshstore._tensors.client.following import pin
from meshstore._tensors.get.get import GetRequest, get_values
from meshstore._tensors.get.reads import ReadCollector, Result
from meshstore._tensors.get.snapshot import Snapshot
from meshstore._tensors.get.source import HeldVersion, Source
from meshstore._tensors.values import objects
from meshstore._tensors.values.naming import listed, warn_caller
from meshstore._tensors.values.tree import owner
from meshstore_core import host
from meshstore_core.errors import (
    CheckpointError,
    CheckpointNotFoundError,
    MismatchError,
    NotFoundError,
    StoreError,
    StoreFullError,
)
from meshstore_core.schema import CODES, METADATA, Path, entry_name, label

from .by_rank import Facts, RankStep
from .writer import cache_key

logger = logging.getLogger("meshstore")

MAX_RETRIES = 20  # for a restore whose step is replaced or deleted by another job as it is read
# Each rank reads its replicas, and whole blocks around its shards, so n ranks may read a byte n
# times. For a few, that still costs less than the store's fresh pages and a second copy.
MAX_DIRECT_READERS = 2


class _Choice(NamedTuple):
    """The step that rank 0 has picked."""

    step: int
    key: str | None  # under which the store has it


class Restore:
    """One call of `Checkpointer.restore`. Every rank makes one, and `run` raises on all or none."""

    def __init__(
        self,
        ranks: Ranks,
        folder: RunFolder,
        store_name: str,
        state: Mapping[Any, Any],
        allow_pickle: bool,
    ) -> None:
        self._ranks, self._folder, self._store_name = ranks, folder, store_name
        self._state, self._allow_pickle = state, allow_pickle
        self.facts: Facts = {}  # of the step that was restored
        self._damaged: dict[int, Exception] = {}
        self._may_use_store = True

    def run(self, wanted: int | None) -> int | None:
        """Restore the wanted step, or else the newest that is whole. Return its number."""
        ranks, retries = self._ranks, 0
        while True:
            with ExitStack() as cleanup:
                choice = ranks.first(lambda: self._choose(wanted, cleanup))
                if choice is None:
                    return self._nothing_to_restore(wanted)
                try:
                    warnings = self._restore(choice, cleanup)
                    break
                except Exception as error:
                    actions = set(ranks.each(partial(self._next_action, choice.step, error)))
                    self._may_use_store &= "use files" not in actions
                    if actions == {"skip"}:
                        self._damaged[choice.step] = error
                    elif "raise" in actions or (retries := retries + 1) > MAX_RETRIES:
                        raise
        for step, cause in self._damaged.items():
            skipped = f"step {step} was skipped, and step {choice.step} restored: {cause}"
            warnings.append(RuntimeWarning(skipped))
        for warning in warnings:
            warn_caller(warning)
        return choice.step

    def _choose(self, wanted: int | None, cleanup: ExitStack) -> _Choice | None:
        folder = self._folder
        for numbers in folder.listings():
            for step in reversed(numbers):
                if wanted not in (None, step) or step in self._damaged:
                    continue
                if folder.is_complete(step) or folder.lacks_manifest(step):
                    return _Choice(step, self._pin_in_memory(step, cleanup))
        return None

    def _pin_in_memory(self, step: int, cleanup: ExitStack) -> str | None:
        """Return the key under which the store has what the folder has as this step, if it does."""
        if not self._may_use_store:
            return None
        try:
            manifest = read_manifest(self._folder.path(step) / MANIFEST)
            key = cache_key(self._folder.root, facts_of(manifest).get("id", ""))
            # A step that was loaded, edited and saved back has the same id, but another version.
            pinned = bridge.call(pin(self._store_name, key, manifest.version))
        except (CheckpointError, NotFoundError):
            return None
        cleanup.callback(pinned.release_now)
        return key

    def _next_action(self, step: int, error: Exception) -> str:
        """Say whether a failed restore should "skip" its step, "use files", "retry" or "raise"."""
        if isinstance(error, NotFoundError):  # a volume was lost, and the files are still there
            return "use files"
        if isinstance(error, DamagedError):
            folder = self._folder
            is_there = self._ranks.rank or folder.is_complete(step) or folder.lacks_manifest(step)
            return "skip" if is_there else "retry"
        return "retry" if isinstance(error, ReplacedError | CheckpointNotFoundError) else "raise"

    def _nothing_to_restore(self, wanted: int | None) -> int | None:
        """Return None for a new run. Raise if no step will do, or if the named one is missing."""
        root = self._folder.root
        for error in self._damaged.values():
            if wanted is not None:
                raise error
            raise CheckpointError(
                f"every step in {root} is damaged, and the state may be partly overwritten. "
                "Restore a step from a backup, or move the steps out of the folder to start from "
                f"scratch. The newest step failed with: {error}"
            ) from error
        if wanted is not None:
            steps = self._ranks.first(self._folder.steps)
            raise CheckpointNotFoundError(f"{root} has no step {wanted}; it has {steps}")
        return None

    def _restore(self, choice: _Choice, cleanup: ExitStack) -> list[Warning]:
        ranks, path = self._ranks, self._folder.path(choice.step)
        hosts, tops = zip(*ranks.gather((host.domain(), list(self._state))), strict=True)
        key = choice.key
        is_far = ranks.size > 1 and (path.is_remote or len(set(hosts)) > 1)
        is_read_once = is_far or ranks.size > MAX_DIRECT_READERS
        if key is None and is_read_once and self._may_use_store:
            key = ranks.first(lambda: self._load(choice.step, set().union(*tops), cleanup))
        with ranks.reporting():
            source, identity = self._open(choice.step, key, cleanup)
        if len(set(ranks.gather(identity))) > 1:
            raise ReplacedError(f"the ranks see different checkpoints at {path}")
        self.facts, warnings = _fill(ranks, str(path), source, self._state)
        if not ranks.rank:
            origin = "the store's memory" if choice.key else path
            logger.info("restored step %d from %s", choice.step, origin)
        return warnings

    def _open_files(self, step: int) -> Checkpoint:
        path = self._folder.path(step)
        if self._folder.lacks_manifest(step):
            raise DamagedError(
                f"{path} holds weights but no {MANIFEST}, so it is an incomplete copy or was "
                "written by another tool. To resume from another tool's checkpoint, rewrite it as "
                "a step with `meshstore convert`."
            )
        checkpoint = open_checkpoint(path, self._allow_pickle)
        if not checkpoint.has_digests:  # these are the files of a step that is being removed
            raise ReplacedError(f"{path} was removed while it was read")
        return checkpoint

    def _load(self, step: int, tops: set[Any], cleanup: ExitStack) -> str | None:
        """Load the wanted entries into the store. Return their key, or None if they do not fit."""
        checkpoint = self._open_files(step)
        wanted = {(name,) for name in (*tops, CODES, METADATA)} | {()}
        part = replace(checkpoint, items=[i for i in checkpoint.items if i.path[:1] in wanted])
        key = cache_key(self._folder.root, f"restore-{os.urandom(4).hex()}")
        cleanup.callback(lambda: bridge.block(delete_batch([key], store_name=self._store_name)))
        with contextlib.suppress(StoreFullError):
            bridge.block(
                load_checkpoint(part, self._store_name, key, allow_pickle=self._allow_pickle)
            )
            return key
        return None

    def _open(self, step: int, key: str | None, cleanup: ExitStack) -> tuple[Source, str]:
        """Return this rank's source, and something that is equal only for the same step."""
        if key is not None:
            snapshot = Snapshot(self._store_name, [key], None)
            snapshot.allow_pickle = self._allow_pickle
            cleanup.callback(snapshot.close)
            return bridge.block(snapshot.__aenter__()), key
        checkpoint = self._open_files(step)
        values = [value.digest if kind is None else value for _, kind, value in checkpoint.items]
        return FileSource(checkpoint, self._allow_pickle), xxhash.xxh3_64_hexdigest(
            ascii(values).encode()
        )


class _JointDestination(Destination):
    """A destination that waits for the other ranks' before it is written, and before it loads."""

    def __init__(self, ranks: Ranks, what: str, state: Mapping[Any, Any]) -> None:
        super().__init__(what, state, is_state_dict=True, strict="destination", is_step=True)
        self._ranks, self._what = ranks, what

    def show(self, version: HeldVersion, facts: Facts) -> list[Warning]:
        """Narrow a step to what this rank is to see of it. All ranks call it, before the get."""
        self._step = RankStep(self._ranks, self._what, version.contents, facts, self)
        version.contents, self.optional = self._step.contents, self._step.lacking
        return self._step.warnings

    def bind(self, collector: ReadCollector, version: HeldVersion, root: Path) -> Result:
        finish = super().bind(collector, version, root)
        collector.before_writing(
            partial(_check_all_is_used, self._ranks, self._what, self._step, self)
        )

        def finish_together() -> object:
            self._ranks.gather(None)  # loading may use collectives, so none must still be reading
            return finish()

        return finish_together


def _fill(
    ranks: Ranks, what: str, source: Source, state: Mapping[Any, Any]
) -> tuple[Facts, list[Warning]]:
    """Fill `state` from a step, on every rank. Return its facts, and the warnings to show."""
    [[version]] = source.candidates
    with ranks.together():
        facts = bridge.block(_read_facts(source, version))
        destination = _JointDestination(ranks, what, state)
    warnings = destination.show(version, facts)
    request = GetRequest(version.manifest.key, container=destination, is_state_dict=True)
    with ranks.together():
        try:
            bridge.block(get_values("", [request], None, source=source))
        except StoreError as error:
            if isinstance(error, MismatchError) and error.missing:
                # The get's own advice is for arguments that `restore` does not have.
                error.args = (_describe_missing(what, error, state),)
            # The get speaks of a key, which the user has never seen.
            text = str(error).replace(label(request.key), what).replace(label(what), what)
            error.args = (text.replace(f"{what}: {what}", what),)
            raise
    return facts, warnings


async def _read_facts(source: Source, version: HeldVersion) -> dict[str, Any]:
    if (entry := version.contents.entries.get((METADATA,))) is None:
        return {}
    [pickled] = await source.read_objects([(version, entry)])
    metadata: Any = objects.loads(pickled, version.manifest.key, allow_pickle=False)
    return dict(json.loads(metadata.get(STEP_FACTS, "{}")))


def _check_all_is_used(ranks: Ranks, what: str, shown: RankStep, destination: Destination) -> None:
    """Raise if the step has entries, below the state's top-level names, that no rank takes."""
    step, state = shown.step, destination.state
    tops = {node.path for node in state.nodes if len(node.path) == 1}
    own = [
        shown.stored_paths[p] for p in shown.contents.leaves(()) if owner(p, state.marked) is None
    ]
    offered = {path for path in own + shown.left_to_others if path[:1] in tops}
    used = {step.entries[shown.stored_paths[path]] for path in destination.used}  # ties count too
    leaves = step.leaves(())
    # One bit for each entry keeps the exchange small.
    bits = [[path in offered for path in leaves], [step.entries[path] in used for path in leaves]]
    packed = ranks.gather(np.packbits(np.array(bits, bool), axis=1))
    are_offered, are_used = np.unpackbits(np.bitwise_or.reduce(packed), axis=1)
    paths = [leaves[index] for index in np.flatnonzero(are_offered > are_used)]
    groups = {path[:-1] for path in paths if path[-1] == "params"}  # each is named only once
    unused = [entry_name(path) for path in paths if path[:-1] not in groups or path[-1] == "params"]
    if unused:
        error = MismatchError(
            f"{what} also holds {listed(sorted(unused), 8)}, for which no rank's state has a "
            "place. Build the model and the optimizer's groups as they were at that step. To take "
            'only a part of it, use ts.load, and ts.get_state_dict with strict="destination".'
        )
        error.missing, error.unexpected = [], sorted(unused)
        raise error


def _describe_missing(what: str, error: MismatchError, state: Mapping[Any, Any]) -> str:
    tops = tuple(f"{name}." for name in state)
    error.unexpected = [name for name in error.unexpected if name.startswith(tops)]
    others = f" It has {listed(error.unexpected, 8)} instead." if error.unexpected else ""
    return (
        f"{what} lacks {listed(error.missing, 8)}.{others} Restore without the entries that are "
        "new, and add them to the state afterwards. If entries were renamed, load the step with "
        "ts.load, and read it with ts.get_state_dict and its mapping= argument. `meshstore "
        "inspect` lists a step's entries."
    )
