"""A `Checkpointer` for a framework, which has its own rules for naming and deleting checkpoints.

Saves, deletions and links reach storage in the order of their calls, and none holds the loop. So
after a kill the folder is as the framework would have had it at some earlier moment.
"""

import time
import weakref
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import torch

from meshstore._state.destination import Destination
from meshstore._state.exporting import export
from meshstore._tensors.checkpoint_files import series
from meshstore._tensors.checkpoint_files.files import disk_errors
from meshstore._tensors.checkpoint_files.opening import open_checkpoint
from meshstore._tensors.checkpoint_files.reading import FileSource
from meshstore._tensors.checkpoint_files.run_folder import RunFolder
from meshstore._tensors.client import bridge, queries
from meshstore._tensors.get.get import GetRequest, get_values
from meshstore_core.errors import CheckpointNotFoundError
from meshstore_core.schema import Path
from meshstore_core.storage import Location, location_of

from .checkpointer import Checkpointer
from .chores import Chore
from .restoring import Restore

POLL_SECONDS = 0.05

_saving = weakref.WeakSet["PathCheckpointer"]()  # those of this process that have saved to a path


class PathCheckpointer(Checkpointer):
    """Also saves to, restores from, deletes and links any path. Every rank makes the same calls."""

    def claim(self) -> None:
        """Raise now, and not at the first save, if this job cannot write to its folder."""
        self._edit("claim", lambda: None)

    def save_to(
        self, path: str, step: int, state: Mapping[Any, Any], from_first_rank: Iterable[Path] = ()
    ) -> None:
        """Like `save`, but replace whatever checkpoint is at `path`, and touch no other.

        Of the entries in `from_first_rank`, only rank 0's values are kept.
        """
        self._save(step, state, None, str(location_of(path)), from_first_rank)
        _saving.add(self)

    def wait_alone(self) -> None:
        """Wait until the saves so far have reached storage. Any one rank may call it."""
        if self._is_closed or self._last_save is None:
            return
        if not self._ranks.rank:
            return self._writer.drain()
        # Rank 0 keeps a save pinned until it is written.
        while bridge.call(queries.holders(self._store_name, self._last_save.key)):
            time.sleep(POLL_SECONDS)

    def holds(self, path: str) -> bool:
        """Whether one of our checkpoints is at `path`, once those on their way have arrived."""

        def look() -> bool:
            checkpoint = location_of(path)
            self._writer.drain()
            RunFolder(checkpoint.parent).new_lease().wait_for_finisher()
            return is_ours(checkpoint)

        with self._call("holds"):
            return bool(self._on_rank_0(look))

    def restore_from(self, path: str, state: Mapping[Any, Any]) -> None:
        """Like `restore`, from the checkpoint at `path`. It is never a rollback."""
        if not self.holds(path):
            raise CheckpointNotFoundError(f"there is no complete checkpoint at {path}")
        folder = _OneCheckpoint(self._folder.root, location_of(path))
        with self._call("restore") as ranks:
            Restore(ranks, folder, self._store_name, state, self._allow_pickle).run(0)

    def export_from(self, path: str, folder: str) -> None:
        """Like `export`, from the checkpoint at `path`. Only one rank calls it, after `wait`."""
        bridge.block(export(path, folder, allow_pickle=self._allow_pickle))

    def remove(self, path: str) -> None:
        """Delete a checkpoint once the last save is durable. Rank 0 may call it alone."""
        if not self._ranks.rank:
            self._writer.add_chore(Chore(str(location_of(path))))

    def link(self, path: str, target: str) -> None:
        """Make `path` a link to `target` once the last save is durable."""
        if not self._ranks.rank:
            self._writer.add_chore(Chore(str(location_of(path)), str(location_of(target))))

    def close_after(self, error: BaseException) -> None:
        """Write what has been saved and close, whatever the other ranks are doing."""
        self._close_alone(error)


class _OneCheckpoint(RunFolder):
    """Shows a checkpoint as step 0 of a run. `root` is the run under which the store caches it."""

    def __init__(self, root: Location, checkpoint: Location) -> None:
        super().__init__(root)
        self._checkpoint = checkpoint

    def path(self, step: int) -> Location:
        return self._checkpoint

    def listings(self) -> Iterator[list[int]]:
        yield [0]


def is_ours(checkpoint: Location) -> bool:
    """Whether a complete checkpoint of meshstore's is there, and not a framework's own."""
    with disk_errors("list", checkpoint):
        return (checkpoint.is_remote or checkpoint.is_dir()) and series.is_committed(checkpoint)


def read_into(path: str, state: dict[str, Any]) -> None:
    """Fill some of a checkpoint's top-level entries from its files, with no store and no group."""
    for checkpoints in list(_saving):  # or it could read what a save is about to replace
        checkpoints.wait_alone()
    checkpoint = open_checkpoint(path, False)
    checkpoint.items = [item for item in checkpoint.items if not item.path or item.path[0] in state]
    source = FileSource(checkpoint)
    request = GetRequest(
        path, container=Destination(path, state, is_state_dict=True), is_state_dict=True
    )
    bridge.block(get_values("", [request], None, source=source))


def as_tensor(data: bytes | memoryview) -> torch.Tensor:
    """Return bytes as a tensor, which goes to a data file and does not swell the manifest."""
    return torch.from_numpy(np.frombuffer(data, np.uint8).copy())
