"""The steps of a `Trainer`'s run: what they hold, which to resume from, and which to delete."""

import contextlib
import json
import logging
import os
import re
import shutil
import tempfile
from pathlib import Path
from typing import Any, NamedTuple

import torch

from meshstore._jobs.checkpoints.by_path import PathCheckpointer, as_tensor, is_ours
from meshstore._jobs.ranks import Ranks
from meshstore._state.objects import PerRank
from meshstore._tensors.checkpoint_files.manifest import MANIFEST
from meshstore._tensors.checkpoint_files.run_folder import RunFolder
from meshstore_core.errors import CheckpointError, CheckpointNotFoundError, StoreError
from meshstore_core.storage import Location, location_of

from ._signposts import STATE, Signposts, is_signpost, step_of

logger = logging.getLogger("meshstore")

_NOTE = "meshstore.json"


class _Place(NamedTuple):
    """Turns a step's number into a place in the data, also after the batch size has changed."""

    batch_size: int  # over all ranks and accumulation steps
    steps_per_epoch: int | None  # None for data without a length
    lead: int = 0  # the place, in steps of this size, minus the step's number

    def continued(self, step: int, batch_size: int, steps_per_epoch: int | None) -> "_Place":
        """Return the place of a run that resumes. It may repeat a part of one batch."""
        position = step + self.lead
        if self.steps_per_epoch is None or steps_per_epoch is None:
            position = position * self.batch_size // batch_size
        else:
            epoch, steps_done = divmod(position, self.steps_per_epoch)
            steps_done = min(steps_done * self.batch_size // batch_size, steps_per_epoch)
            position = epoch * steps_per_epoch + steps_done
        return _Place(batch_size, steps_per_epoch, position - step)


class _Note(NamedTuple):
    """What a resume needs and the `Trainer` does not record."""

    step: int
    place: list[Any]
    best: str | None
    is_best_own: bool  # a step of the same run, and not of one that it was resumed from
    names: list[str]  # of the objects in the step


class Steps:
    """The steps of one call of `train`.

    Attributes:
        saving: The scratch folder in which the `Trainer` saves.
        note: That of the step which was resumed, or None if no step was.
        best: The best checkpoint at that step, if it still exists.
        last_saved: The newest step that this call has saved.
    """

    def __init__(
        self, checkpoints: PathCheckpointer, root: object, scratch: Path, args: Any
    ) -> None:
        self.checkpoints, self._args = checkpoints, args
        self._folder = RunFolder(location_of(root))
        self.saving, self._resuming = scratch / "saving", scratch / "resuming"
        self.note: _Note | None = None
        self.best: str | None = None
        self.place = _Place(1, None)
        self._source = ""
        self.last_saved: int | None = None
        self._signposts = Signposts(args.output_dir)
        self._behind: dict[str, str] = {}  # the checkpoint that each result of `shown` stands for
        self._steps: list[int] = Ranks().first(checkpoints.steps)

    def path(self, step: int) -> str:
        return str(self._folder.path(step))

    def shown(self, checkpoint: str | None) -> str | None:
        """Return what the `Trainer`'s state is to call a checkpoint: for a step, its signpost.

        `from_pretrained` would take a step's own folder for a model, and leave that unfilled.
        """
        match = checkpoint and re.search(r"/step-(\d+)$", checkpoint)
        if not match:
            return checkpoint
        signpost = self._signposts.path(int(match[1]))
        if (signpost / STATE).exists():  # another run's checkpoint has that name
            return checkpoint
        self._behind[str(signpost)] = match.string
        return str(signpost)

    def behind(self, shown: str | None) -> str | None:
        """Undo `shown`."""
        return shown and self._behind.get(shown, shown)

    def resume(self, wanted: Any) -> str | None:
        """Return a folder from which the `Trainer` can resume, or None if it is to start afresh."""
        self._source = Ranks().first(lambda: self._find(wanted))
        if not self._source:
            return None
        if not self.checkpoints.holds(self._source):
            return self._source
        small: dict[str, Any] = {"trainer": {"files": None}, "random": PerRank(None)}
        self.restore(small)
        files = small["trainer"]["files"]
        self.note = _Note(**json.loads(files.pop(_NOTE).numpy().tobytes()))
        if "optimizer" not in self.note.names:
            raise CheckpointError(
                f"{self._source} was saved with save_only_model, so a run cannot resume from it. "
                f"To begin a new one from its weights, run `meshstore convert {self._source} "
                "FOLDER --entry model`, and load that folder."
            )
        _write_files(self._resuming, files | (small["random"].value or {}))
        state = json.loads((self._resuming / STATE).read_text())
        (self._resuming / STATE).write_text(json.dumps(state | {"best_model_checkpoint": None}))
        if self._is_own():
            self._link_files_of_user(self._signposts.path(self.note.step))
            # The later ones will be set aside.
            self._steps = [step for step in self._steps if step <= self.note.step]
        self.best = Ranks().first(self._find_best)
        return str(self._resuming)

    def restore(self, state: dict[str, Any]) -> None:
        if self._is_own():
            self.checkpoints.restore(state, int(self._source.rpartition("-")[2]))
        else:
            self.checkpoints.restore_from(self._source, state)

    def find_place(self, batch_size: int, steps_per_epoch: int | None) -> int:
        """Set `place` for this run's batches, and return its lead."""
        self.place = _Place(batch_size, steps_per_epoch)
        if self.note is not None:
            saved = _Place(*self.note.place)
            self.place = saved.continued(self.note.step, batch_size, steps_per_epoch)
        return self.place.lead

    def save(self, step: int, objects: dict[str, Any], best: str | None) -> None:
        """Save the objects with the files in `saving`, and then apply `save_total_limit`."""
        files = _read_files(self.saving / f"checkpoint-{step}")
        shutil.rmtree(self.saving)
        trainer: dict[str, Any] = {}
        is_best_own = any(best == self.path(own) for own in [*self._steps, step])
        own = {name: files.pop(name) for name in list(files) if name.startswith("rng_state")}
        if self._args.process_index == 0:
            note = _Note(step, list(self.place), best, is_best_own, list(objects))
            trainer["files"] = files | {_NOTE: as_tensor(json.dumps(note._asdict()).encode())}
        else:
            own |= files
        self.checkpoints.save(step, objects | {"trainer": trainer, "random": PerRank(own or None)})
        self._steps = [*(earlier for earlier in self._steps if earlier < step), step]
        if self._args.should_save:
            if self.last_saved is None:
                self._signposts.set_aside_from(step, self._source)
            is_first = not self._source and not self.checkpoints.reports
            self._signposts.write(step, self.path(step), is_first)
        self.last_saved = step
        limit = self._args.save_total_limit or 0
        if limit > 0:
            unprotected = [earlier for earlier in self._steps[:-1] if self.path(earlier) != best]
            self._remove(unprotected[: max(len(self._steps) - limit, 0)])

    def finish(self, best: str | None) -> None:
        """A limit of one keeps the best step and the newest, until training has ended."""
        if self._args.save_total_limit == 1 and best is not None:
            self._remove([step for step in self._steps if self.path(step) != best])

    def export(self, shown: str | None, processor: Any) -> None:
        """Make a signpost a folder that `from_pretrained` loads, as scripts expect of the best."""
        self.checkpoints.wait()
        if shown not in self._behind or not self._args.should_save:
            return
        os.makedirs(shown, exist_ok=True)
        # An export takes only a model's folder, and the signpost may have any files of the user's.
        with tempfile.TemporaryDirectory(prefix=".", dir=shown) as draft:
            try:
                self.checkpoints.export_from(self._behind[shown], f"{draft}/model")
            except StoreError as error:
                logger.warning("%s has no weights, as the export failed: %s", shown, error)
            for file in Path(draft).glob("model/*"):
                if file.name != MANIFEST:  # with it, the folder would pass for a step
                    file.replace(Path(shown, file.name))
        if processor is not None:
            processor.save_pretrained(shown)

    def _remove(self, steps: list[int]) -> None:
        for step in steps:
            self.checkpoints.remove(self.path(step))
            self._steps.remove(step)
            if self._args.should_save:
                self._signposts.remove(step)

    def _link_files_of_user(self, signpost: Path) -> None:
        """Show a resume what the user's subclass or callback wrote there after the save."""
        if is_signpost(signpost):
            for file in signpost.iterdir():
                with contextlib.suppress(FileExistsError):
                    (self._resuming / file.name).symlink_to(file.absolute())

    def _is_own(self) -> bool:
        return self._source in map(self.path, self._steps)

    def _checkpoint_at(self, location: Location) -> str | None:
        """Return the path of the step or the `Trainer`'s own checkpoint that is there, if any.

        Steps are told apart by their paths. So one of this run gets the path that `path` gives it,
        also if it was reached through a link. Under another, the best would be deleted as old.
        """
        if location.is_remote:
            return str(location) if is_ours(location) else None
        if not is_ours(location) and not (location / STATE).exists():
            return None
        for own in map(self.path, self._steps):
            if os.path.realpath(own) == os.path.realpath(str(location)):
                return own
        return str(location)

    def _find(self, wanted: Any) -> str:
        """Return the path of a step or of the `Trainer`'s own checkpoint, or "" for none."""
        if wanted is True:
            return self._find_newest()
        given = location_of(wanted)
        if checkpoint := self._checkpoint_at(given):
            return checkpoint
        step = None if given.is_remote else step_of(given.name)
        if step is not None:
            if os.path.realpath(str(given.parent)) != os.path.realpath(self._args.output_dir):
                return self._find(given.parent / "_checkpoints" / f"step-{step}")
            if step in self._steps:
                return self.path(step)
            if given.exists() and step > max(self._steps, default=-1):
                return self._find_newest()  # a kill lost that step
        if steps := RunFolder(given).steps():
            return self._find(RunFolder(given).path(steps[-1]))
        raise CheckpointNotFoundError(
            f"there is no checkpoint at {given}. {self._folder.root} has the steps {self._steps}."
        )

    def _find_newest(self) -> str:
        paths = {}
        for step, folder in self._signposts.folders().items():
            if (folder / STATE).exists():
                paths[step] = str(folder)
        paths |= {step: self.path(step) for step in self._steps}
        if paths:
            return paths[max(paths)]
        if self._signposts.are_of_first_saves():
            logger.warning("the last run was killed before it had written a step; starting afresh")
            return ""
        raise CheckpointNotFoundError(
            f"No valid checkpoint found in {self._args.output_dir} or {self._folder.root}"
        )

    def _find_best(self) -> str | None:
        """Look for a run's own best beside the resumed step, as it may have been moved."""
        assert self.note is not None
        if self.note.best is None:
            return None
        recorded = location_of(self.note.best)
        beside = location_of(self._source).parent / recorded.name
        places = [beside, recorded] if self.note.is_best_own else [recorded]
        for best in places:
            if checkpoint := self._checkpoint_at(best):
                return checkpoint
        if self._args.load_best_model_at_end:
            raise CheckpointNotFoundError(
                f"the best checkpoint, {recorded}, is gone, so load_best_model_at_end cannot be "
                "honoured. Put it back, or resume without that argument."
            )
        return None


def _read_files(folder: Path) -> dict[str, torch.Tensor]:
    files = [file for file in sorted(folder.rglob("*")) if file.is_file()]
    return {str(file.relative_to(folder)): as_tensor(file.read_bytes()) for file in files}


def _write_files(folder: Path, files: dict[str, torch.Tensor]) -> None:
    for name, data in files.items():
        file = (folder / name).resolve()
        if not file.is_relative_to(folder.resolve()):
            raise CheckpointError(f"the step is damaged: it has a file called {name!r}")
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_bytes(data.numpy().tobytes())
