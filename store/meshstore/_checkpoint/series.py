"""A folder of checkpoints, such as the steps of a run: listing them, removing one, clearing up.

All three block. A root that is missing counts as empty. Storage that refuses, or cannot be reached,
raises `DiskError`.
"""

import contextlib
from collections.abc import Callable, Collection

from meshstore_core.storage import Location, for_each
from meshstore_core.storage.cloud import CloudPath
from meshstore_core.storage.local import LocalPath

from . import bucket_save, disk_save
from .file_names import REMOVING, begin_removal, finish_removal
from .files import disk_errors
from .manifest import MANIFEST

Wanted = Callable[[str], object]  # says whether a child's name is of interest


def committed(root: Location, wanted: Wanted = bool) -> list[str]:
    """The names of the root's children whose save has committed, sorted. No file is read."""

    def is_committed(name: str) -> bool:
        manifest = root / name / MANIFEST
        if isinstance(manifest, CloudPath):
            return manifest.object_info() is not None
        assert isinstance(manifest, LocalPath)
        # A swap on NFS moves it aside and its successor in, so look again after looking aside.
        target = manifest.path.parent
        is_aside = (disk_save.displaced(target) / MANIFEST).exists
        return (
            manifest.exists() or (is_aside() and disk_save.is_vacant(target)) or manifest.exists()
        )

    with disk_errors("list", root):
        names = _folders(root, wanted)
        found = for_each(root, is_committed, names)
    return [name for name, is_there in zip(names, found, strict=True) if is_there]


def remove(checkpoint: Location) -> None:
    """Remove a checkpoint's own files, and its folder if that leaves it empty.

    It stops counting as committed before any of them goes. Of a link to a checkpoint, only the
    link is removed. It is no error if there is no checkpoint.
    """
    with disk_errors("remove", checkpoint):
        if isinstance(checkpoint, LocalPath):
            path = checkpoint.path
            if path.is_symlink():
                return checkpoint.delete() if (path / MANIFEST).exists() else None
            if not path.parent.is_dir():
                return
            disk_save.sweep(path, of_any_name=False)  # or a displaced one would take its place
        with _alone(checkpoint):
            names = set(checkpoint.children()) if checkpoint.is_dir() else set()
            if MANIFEST in names:
                begin_removal(checkpoint)
                names = names - {MANIFEST} | {REMOVING}
            _finish(checkpoint, names)


def clear_leftovers(root: Location, wanted: Wanted) -> None:
    """Clear what killed saves and killed removals left of the wanted children, and nothing else.

    Call it only in the process that saves them. Object storage has no locks, so there another
    process's running save looks like a killed one, and would fail.
    """

    def clear(name: str) -> None:
        folder = root / name
        if isinstance(folder, LocalPath):
            if folder.path.is_symlink():
                return
            disk_save.sweep(folder.path, of_any_name=False)
        with _alone(folder):
            names = folder.children() if folder.is_remote or folder.is_dir() else {}
            _finish(folder, names)
        if folder.is_remote:
            bucket_save.sweep(folder, names)

    with disk_errors("clear", root):
        for_each(root, clear, _folders(root, wanted))


def _folders(root: Location, wanted: Wanted) -> list[str]:
    children = root.children()
    names = {name for name, info in children.items() if info.kind == "folder"}
    if children and isinstance(root, LocalPath):
        names = {name for name in names if not disk_save.is_sibling(name)}
        names |= disk_save.with_siblings(children)
    return sorted(filter(wanted, names))


def _alone(folder: Location) -> contextlib.AbstractContextManager[None]:
    """Keeps a save from swapping the folder meanwhile, as far as its storage has locks."""
    if isinstance(folder, LocalPath):
        return disk_save.locked(folder.path.parent)
    return contextlib.nullcontext()


def _finish(folder: Location, names: Collection[str]) -> None:
    if finish_removal(folder, names, keep_marker=True):
        if isinstance(folder, LocalPath) and list(folder.children()) == [REMOVING]:
            # With its marker, or a kill could leave an empty folder that nobody knows as ours.
            with contextlib.suppress(OSError):
                disk_save.discard(folder.path, folder.path)
        (folder / REMOVING).delete()
