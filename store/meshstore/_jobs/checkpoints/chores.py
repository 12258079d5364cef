"""What a framework does to its checkpoints beside saving them: it deletes, links and replaces.

It does so as soon as a save returns, when the new checkpoint is still only in memory. A kill at
that moment would leave neither the old one nor the new. So the writer does these after the write.
"""

import contextlib
import os
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from meshstore._tensors.checkpoint_files import series
from meshstore._tensors.checkpoint_files.files import disk_errors
from meshstore_core.disk import sync
from meshstore_core.errors import CheckpointNotFoundError
from meshstore_core.storage import Location, location_of
from meshstore_core.storage.cloud import CloudPath


class Chore(NamedTuple):
    """Deletes the checkpoint at `path`, or puts a symbolic link to another there."""

    path: str
    link_to: str | None = None

    def do(self) -> None:
        """It may be done twice. The checkpoint may be the framework's own file or folder."""
        checkpoint = location_of(self.path)
        with disk_errors("change", checkpoint):
            if self.link_to is None:
                return _remove(checkpoint)
            if not os.path.exists(self.link_to):
                raise CheckpointNotFoundError(f"{self.link_to} is not there to be linked to")
            draft = _draft_of(checkpoint)
            _remove(draft)
            os.symlink(os.path.relpath(self.link_to, str(checkpoint.parent)), str(draft))
            if not os.path.islink(self.path):
                _remove(checkpoint)
            os.replace(str(draft), self.path)


@contextlib.contextmanager
def replacing(target: Location) -> Iterator[Location]:
    """Yield where to write a checkpoint that is to take the place of whatever is at `target`.

    A save itself replaces only another of its kind, and would follow a link to one.
    """
    with disk_errors("list", target):
        is_foreign = _is_foreign(target)
    if not is_foreign:
        yield target
    elif isinstance(target, CloudPath):  # an object and a prefix can have the same name
        yield target
        with disk_errors("remove", target):
            target.delete()
    else:
        draft = _draft_of(target)
        yield draft
        with disk_errors("replace", target):
            _remove(target)
            os.rename(str(draft), str(target))
            sync(Path(str(target.parent)))


def _draft_of(target: Location) -> Location:
    return target.parent / f".{target.name}.new"


def _is_foreign(path: Location) -> bool:
    """Whether a link, a file or a folder of `torch.distributed.checkpoint` is there."""
    if isinstance(path, CloudPath):
        return path.object_info() is not None
    name = str(path)
    return os.path.islink(name) or os.path.isfile(name) or (path / ".metadata").exists()


def _remove(checkpoint: Location) -> None:
    if not _is_foreign(checkpoint):
        series.remove(checkpoint)
    elif os.path.isdir(str(checkpoint)) and not os.path.islink(str(checkpoint)):
        shutil.rmtree(str(checkpoint))
    else:
        checkpoint.delete()
