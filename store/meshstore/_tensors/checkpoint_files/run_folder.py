"""A run's folder, which is the one list of its steps, on a disk or in object storage.

    run/step-200/                  a step, which counts while it has a manifest
    run/step-210/
    run/set-aside/1/step-400/      what the first rollback left behind
    run/.meshstore/lease-1         who writes to the run (`lease.py`)
    run/.meshstore/set-aside.json  a rollback that is under way

A rollback must take effect for all its steps at once, though moving them may take minutes. So it
first writes their numbers to `set-aside.json`. From then on no reader counts them, and if the job
dies, the next one finishes the moves.

Every method blocks. Only the holder of the lease may call those that change the folder.
"""

import contextlib
import json
import os
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from meshstore_core.disk import sync
from meshstore_core.errors import CheckpointError, CheckpointNotFoundError, DiskError
from meshstore_core.schema import METADATA
from meshstore_core.storage import Location, for_each, location_of
from meshstore_core.storage.cloud import CloudPath
from meshstore_core.storage.local import LocalPath

from . import bucket_save, disk_save, series
from .file_names import REMOVING, holds_state
from .files import MAX_INDEX_BYTES, MissingFileError, disk_errors, parse_json, read_all
from .lease import Lease
from .manifest import INDEX, MANIFEST, Manifest, read_manifest

STEP_FACTS = "meshstore.step"  # where a step's `_metadata` has its facts, as JSON text

_STEP = re.compile(r"step-(0|[1-9][0-9]*)")


class SavedStep(NamedTuple):
    """A step in a run's folder.

    Attributes:
        step: Its number.
        path: Its folder, which `ts.load` and `meshstore convert` can read.
        saved_at: When it was written, in seconds since the epoch.
        nbytes: The size of its data files.
        metric: What `save` was given as its `metric`, or None.

    Example:
        >>> with ts.Checkpointer("runs/described") as checkpoints:
        ...     checkpoints.save(1, {"weight": torch.ones(2)}, metric=0.5)
        >>> [(saved.step, saved.metric) for saved in checkpoints.history()]
        [(1, 0.5)]
    """

    step: int
    path: str
    saved_at: float
    nbytes: int
    metric: float | None


def facts_of(manifest: Manifest) -> dict[str, Any]:
    """Return what a `Checkpointer` noted about a step. Steps of other writers have no facts."""
    for path, _, value in manifest.entries:
        if path == [METADATA] and isinstance(value, dict):
            for name, text in value.get("dict", ()):
                if name == STEP_FACTS:
                    return dict(json.loads(text))
    return {}


def read_facts(checkpoint: Location) -> dict[str, Any]:
    """Return the facts of the step at a path, or none if its manifest cannot be read."""
    try:
        return facts_of(read_manifest(checkpoint / MANIFEST))
    except CheckpointError:
        return {}


class RunFolder:
    """The steps of one run."""

    def __init__(self, root: Location) -> None:
        self.root = root
        self._marker = root / ".meshstore" / "set-aside.json"
        self._aside = root / "set-aside"

    def new_lease(self) -> Lease:
        return Lease(self.root / ".meshstore")

    def path(self, step: int) -> Location:
        return self.root / f"step-{step}"

    # Reading

    def numbers(self) -> list[int]:
        """Return the steps that have a folder, complete or not, from one listing."""
        with disk_errors("list", self.root):
            names = self.root.names()
        if not names:
            self._check_no_dead_link()
        names += disk_save.targets_of_siblings(names)
        numbers = {int(match[1]) for match in map(_STEP.fullmatch, names) if match}
        if ".meshstore" in names:
            numbers -= set(self.being_set_aside())
        return sorted(numbers)

    def is_complete(self, step: int) -> bool:
        with disk_errors("list", self.root):
            return series.is_committed(self.path(step))

    def steps(self) -> list[int]:
        """Return the complete steps, in ascending order."""
        for numbers in self.listings():
            are_complete = for_each(self.root, self.is_complete, numbers)
            if any(are_complete):
                return [step for step, is_one in zip(numbers, are_complete, strict=True) if is_one]
        return []

    def listings(self) -> Iterator[list[int]]:
        """Yield `numbers` until it has been the same twice, for a reader that has found no step.

        The writer may have added a step and removed the one before while the reader looked.
        """
        before, numbers = None, self.numbers()
        while True:
            yield numbers
            if numbers == before:
                return
            before, numbers = numbers, self.numbers()

    def lacks_manifest(self, step: int) -> bool:
        """Whether a folder has weights but no manifest, as a partial copy or another tool's has.

        In object storage a killed save leaves such a folder, so there it means nothing.
        """
        folder = self.path(step)
        with disk_errors("list", folder):
            names = folder.names() if not folder.is_remote and folder.is_dir() else []
        return any(map(holds_state, names)) and REMOVING not in names and MANIFEST not in names

    def facts(self, step: int) -> dict[str, Any]:
        return read_facts(self.path(step))

    def history(self) -> list[SavedStep]:
        return self._described([self.path(step) for step in self.steps()])

    def steps_set_aside(self) -> list[SavedStep]:
        """Return the steps that rollbacks left behind, those of the oldest rollback first."""
        folders: list[Location] = []
        with disk_errors("list", self._aside):
            for aside in map(self._left_by, self._rollbacks()):
                folders += map(aside.path, aside.steps())
        return self._described([*folders, *map(self.path, self.being_set_aside())])

    def being_set_aside(self) -> list[int]:
        return list(self._read_marker().get("steps", ()))

    # Writing

    def set_aside(self, steps: list[int], **notes: int) -> list[int]:
        """Take steps out of the run, and return those that `finish_setting_aside` is to move."""
        self.finish_setting_aside()
        steps = [step for step in steps if self.is_complete(step) or self.lacks_manifest(step)]
        if steps or notes:
            with disk_errors("write", self._marker):
                rollback = max(self._rollbacks(), default=0) + 1
                self._marker.put(json.dumps({"steps": steps, "into": rollback, **notes}).encode())
        return steps

    def finish_setting_aside(self) -> None:
        marker = self._read_marker()
        if marker:
            self._move_aside(marker)
            with disk_errors("write", self._marker):
                self._marker.delete()

    def bring_back(self, step: int) -> None:
        """Make the last step of this number that was set aside the run's newest.

        The marker says which that is, or a second try would take the one that it has displaced.
        """
        if self._read_marker().get("back") != step:
            self.finish_setting_aside()
            source = location_of(self._set_aside_as(step)[-1].path)
            later = [number for number in self.numbers() if number >= step]
            self.set_aside(later, back=step, out_of=int(source.parent.name))
        marker = self._read_marker()
        self._move_aside(marker)
        with disk_errors("write", self._marker):
            self._marker.put(json.dumps(marker | {"steps": []}).encode())
        _move(self._left_by(int(marker["out_of"])).path(step), self.path(step))
        self.finish_setting_aside()
        self._prune()

    def delete_set_aside(self, step: int | None) -> None:
        self.finish_setting_aside()
        if step is not None:
            self._set_aside_as(step)  # which raises if there is none
        with disk_errors("list", self._aside):
            rollbacks = self._rollbacks()
        for aside in map(self._left_by, rollbacks):
            for number in aside.numbers():  # also those that a killed removal left incomplete
                if step in (None, number):
                    series.remove(aside.path(number))
        self._prune()

    def clear_leftovers(self, numbers: list[int]) -> None:
        """Delete what a killed job left. It can only have been working at either end of the run."""
        with disk_errors("list", self.root):
            names = set(filter(_STEP.fullmatch, disk_save.targets_of_siblings(self.root.names())))
            if isinstance(self.root, LocalPath):
                for name in names:
                    disk_save.abort_saves(self.root.path / name)
        names.update(f"step-{step}" for step in numbers[:1])
        for step in reversed(numbers):
            names.add(f"step-{step}")
            if self.is_complete(step):
                break
        for_each(self.root, series.clear_leftovers, [self.root / name for name in sorted(names)])
        bucket_save.abort_uploads(self.root)

    def _move_aside(self, marker: dict[str, Any]) -> None:
        aside = self._left_by(int(marker["into"]))
        for step in marker["steps"]:
            _move(self.path(int(step)), aside.path(int(step)))

    def _described(self, folders: list[Location]) -> list[SavedStep]:
        def describe(folder: Location) -> SavedStep | None:
            with disk_errors("list", folder):
                info = (folder / MANIFEST).info()
            if info is None:
                return None
            nbytes = 0
            metric = None
            with contextlib.suppress(CheckpointError):  # `meshstore verify` reports the damage
                manifest = read_manifest(folder / MANIFEST)
                nbytes = sum(file.size for file in manifest.files.values())
                metric = facts_of(manifest).get("metric")
            step = int(folder.name.removeprefix("step-"))
            return SavedStep(step, str(folder), info.modified, nbytes, metric)

        return list(filter(None, for_each(self.root, describe, folders)))

    def _set_aside_as(self, step: int) -> list[SavedStep]:
        aside = self.steps_set_aside()
        matching = [saved for saved in aside if saved.step == step]
        if matching:
            return matching
        numbers = [saved.step for saved in aside]
        raise CheckpointNotFoundError(f"{self.root} has set no step {step} aside; it has {numbers}")

    def _rollbacks(self) -> list[int]:
        return sorted(int(name) for name in self._aside.names() if name.isdecimal())

    def _left_by(self, rollback: int) -> "RunFolder":
        return RunFolder(self._aside / str(rollback))

    def _read_marker(self) -> dict[str, Any]:
        try:
            return dict(parse_json(read_all(self._marker, MAX_INDEX_BYTES), self._marker))
        except MissingFileError:
            return {}

    def _prune(self) -> None:
        """Delete the folders of rollbacks that have no steps left."""
        if isinstance(self._aside, LocalPath):
            for folder in *(self._aside / str(n) for n in self._rollbacks()), self._aside:
                with contextlib.suppress(OSError):
                    os.rmdir(str(folder))

    def _check_no_dead_link(self) -> None:
        """Refuse a link to storage that is not mounted, which would look like a new run."""
        if isinstance(self.root, LocalPath):
            for path in self.root.path, *self.root.path.parents:
                if path.is_symlink() and not path.exists():
                    raise DiskError(
                        f"{path} is a link to {path.readlink()}, which does not exist. Mount or "
                        "make that folder, or remove the link."
                    )


def _move(source: Location, target: Location) -> None:
    """Move a step's folder. If this is killed, one of the two is complete, and it can be redone."""
    with disk_errors("move", source):
        if isinstance(source, LocalPath) and isinstance(target, LocalPath):
            disk_save.sweep(source.path, of_any_name=False)
            if os.path.lexists(source.path):
                target.path.parent.mkdir(parents=True, exist_ok=True)
                source.path.rename(target.path)
                for folder in target.parent, target.parent.parent, source.parent:
                    sync(folder.path)
            return
        assert isinstance(source, CloudPath)
        files = [name for name, info in source.children().items() if info.kind == "file"]
        if MANIFEST in files:
            # A save would take an index with no manifest for another tool's, and refuse the folder.
            last = [name for name in (MANIFEST, INDEX) if name in files]
            files = [name for name in files if name not in (*last, REMOVING)]
            for_each(source, lambda name: (source / name).copy_to(target / name), files)
            for name in last:
                (source / name).copy_to(target / name)
        series.remove(source)
        for name in set(files) & set(target.names()):  # the user's own files
            (source / name).delete()
