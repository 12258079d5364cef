"""The `checkpoint-N` folders in `output_dir`, by which scripts find their checkpoints.

Each step has a *signpost* there, a folder with a few lines of text. Without it,
`get_last_checkpoint` would start a killed run afresh. Folders of that name may also be the
`Trainer`'s own checkpoints, from a run without meshstore.
"""

import logging
import re
import shutil
import tempfile
from pathlib import Path

logger = logging.getLogger("meshstore")

STATE = "trainer_state.json"  # which only the `Trainer`'s own checkpoints have

_SIGN = "MESHSTORE.txt"
_TEXT = """This checkpoint is kept by meshstore, at {}
Deleting this folder does not delete it. To go back, resume from an earlier checkpoint.
"""
_FIRST = "When it was saved, no step of its run had been written yet.\n"


class Signposts:
    """Only the rank that saves may call the methods that change something."""

    def __init__(self, output_dir: str) -> None:
        self._root = Path(output_dir)

    def path(self, step: int) -> Path:
        return self._root / f"checkpoint-{step}"

    def folders(self) -> dict[int, Path]:
        """Return the signposts and the `Trainer`'s own checkpoints, by step."""
        folders = {}
        for folder in self._root.glob("checkpoint-*"):
            step = step_of(folder.name)
            if step is not None and (is_signpost(folder) or (folder / STATE).exists()):
                folders[step] = folder
        return folders

    def write(self, step: int, leads_to: str, is_first: bool) -> None:
        folder = self.path(step)
        if not (folder / STATE).exists():
            folder.mkdir(parents=True, exist_ok=True)
            (folder / _SIGN).write_text(_TEXT.format(leads_to) + (_FIRST if is_first else ""))

    def remove(self, step: int) -> None:
        if is_signpost(self.path(step)):
            shutil.rmtree(self.path(step), ignore_errors=True)

    def are_of_first_saves(self) -> bool:
        """Whether there are signposts, and all are from before any step had been written."""
        signs = [folder / _SIGN for folder in self.folders().values()]
        return bool(signs) and all(sign.exists() and _FIRST in sign.read_text() for sign in signs)

    def set_aside_from(self, first: int, resumed: str) -> None:
        """Move another run's later folders away, as a restart would take them for this run's."""
        aside = None
        for step, folder in self.folders().items():
            if step < first or folder.resolve() == Path(resumed).resolve():
                continue
            if [file.name for file in folder.iterdir()] == [_SIGN]:
                self.remove(step)
                continue
            aside = aside or Path(tempfile.mkdtemp(prefix="_set-aside-", dir=self._root))
            folder.rename(aside / folder.name)
            logger.warning("%s is moved to %s, as this run does not follow from it", folder, aside)


def step_of(name: str) -> int | None:
    match = re.fullmatch(r"checkpoint-(\d+)", name)
    return int(match[1]) if match else None


def is_signpost(folder: Path) -> bool:
    return (folder / _SIGN).exists()
