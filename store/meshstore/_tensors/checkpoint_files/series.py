"""Tells whether one of a series of checkpoints is there, removes it, or clears up after a kill.

The functions block, and work alike on a disk and in a bucket. They raise `DiskError` if the
storage refuses a request or cannot be reached.
"""

import contextlib
import json
from collections.abc import Collection

from meshstore_core.storage import Location
from meshstore_core.storage.cloud import CloudPath
from meshstore_core.storage.local import LocalPath, is_temporary

from . import bucket_save, disk_save
from .file_names import REMOVING, data_files, finish_removal
from .files import disk_errors
from .manifest import INDEX, MANIFEST


def is_committed(checkpoint: Location) -> bool:
    """Whether a folder has a manifest. No file is read."""
    manifest = checkpoint / MANIFEST
    if isinstance(manifest, CloudPath):
        return manifest.object_info() is not None
    assert isinstance(checkpoint, LocalPath)
    if manifest.exists():
        return True
    # On NFS a save displaces the old checkpoint and then moves the new one in. That can happen
    # between two checks, so look at the manifest a second time.
    is_displaced = (disk_save.displaced(checkpoint.path) / MANIFEST).exists()
    return (is_displaced and disk_save.is_vacant(checkpoint.path)) or manifest.exists()


def remove(checkpoint: Location) -> None:
    """Delete a checkpoint's own files, and its folder if that leaves it empty.

    The checkpoint stops counting as committed before any data file is deleted. For a symbolic link
    to a checkpoint, only the link is deleted. It is not an error if there is no checkpoint.
    """
    with disk_errors("remove", checkpoint):
        if isinstance(checkpoint, LocalPath):
            path = checkpoint.path
            if path.is_symlink():
                if (path / MANIFEST).exists():
                    checkpoint.delete()
                return
            if not path.parent.is_dir():
                return
            disk_save.sweep(path, of_any_name=False)  # or a displaced copy would come back
        with _locked_against_saves(checkpoint):
            names = set(checkpoint.children()) if checkpoint.is_dir() else set()
            if MANIFEST in names:
                marker = json.dumps([*data_files(checkpoint), INDEX])
                (checkpoint / REMOVING).put(marker.encode())
                (checkpoint / MANIFEST).delete()
                names = names - {MANIFEST} | {REMOVING}
            _finish(checkpoint, names)


def clear_leftovers(checkpoint: Location) -> None:
    """Delete what killed saves and removals left of a checkpoint, and nothing else.

    Call it only in the process that saves there. Object storage has no locks, so a save that
    another process is running there looks like a killed one, and would fail.
    """
    with disk_errors("clear", checkpoint):
        if not isinstance(checkpoint, LocalPath):
            names = checkpoint.children()
            _finish(checkpoint, names)
            bucket_save.sweep(checkpoint, names)
        elif not checkpoint.path.is_symlink():
            disk_save.sweep(checkpoint.path, of_any_name=False)
            with _locked_against_saves(checkpoint):
                if checkpoint.is_dir():
                    _finish(checkpoint, checkpoint.names())


def _locked_against_saves(folder: Location) -> contextlib.AbstractContextManager[None]:
    """Keep saves from swapping the folder during the block, if its storage has locks."""
    if isinstance(folder, LocalPath):
        return disk_save.locked(folder.path.parent)
    return contextlib.nullcontext()


def _finish(folder: Location, names: Collection[str]) -> None:
    """Finish a removal that has begun, and delete the folder if nothing else is in it."""
    for name in filter(is_temporary, names):  # from a kill in the middle of writing the marker
        (folder / name).delete()
    if finish_removal(folder, names, keep_marker=True):
        if isinstance(folder, LocalPath) and list(folder.children()) == [REMOVING]:
            # Delete the folder together with the marker. Deleting the marker first could leave,
            # after a kill, an empty folder that nothing shows to be ours.
            with contextlib.suppress(OSError):
                disk_save.discard(folder.path, folder.path)
        (folder / REMOVING).delete()
