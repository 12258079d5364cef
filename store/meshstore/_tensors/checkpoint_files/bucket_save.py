"""Makes a checkpoint in object storage appear atomically.

Object storage has no rename, so the new checkpoint is written beside the old one:

1. The data files are uploaded under names that contain a random id of this save.
2. The manifest is written. It is one small object, and writing it commits the save.
3. What other tools read is written: any config, a copy of an adapter's file, and the index.
4. The data files of other saves are deleted, and their unfinished uploads are aborted.

Wherever the process is killed, the manifest and the index each list the files of one complete save.

Step 2 is a conditional write, which fails if the manifest has changed since the save began. That is
what makes step 4 safe. It deletes only files that existed before our commit. The saves that wrote
them began before our commit too, so none of them can still commit.
"""

import contextlib
import logging
import os
from collections.abc import Collection

from meshstore_core.errors import CheckpointError
from meshstore_core.storage import Location
from meshstore_core.storage.cloud import CloudPath
from meshstore_core.storage.s3 import Upload

from .file_names import (
    OUR_DATA,
    check_replaceable,
    data_files,
    delete_files,
    finish_removal,
    not_replaceable,
    save_id,
)
from .files import MissingFileError
from .manifest import INDEX, MANIFEST, Manifest, read_manifest

logger = logging.getLogger("meshstore")

_running: set[str] = set()  # the ids of the saves that this process is running


class BucketSave:
    """A save in progress in object storage, with the same methods as `DiskSave`.

    Creating it checks that the target may be replaced; see `check_replaceable` for `is_claimed`.
    Always end it with `close`.
    """

    def __init__(self, target: CloudPath, is_claimed: bool) -> None:
        self._target = target
        self._names: list[str] = []
        self._copies: dict[str, CloudPath] = {}
        self._may_have_committed = False
        names = target.children()
        if not names and target.object_info() is not None:
            raise not_replaceable(target)
        try:
            if finish_removal(target, names):
                is_claimed = True
                names = target.children()
        except OSError as error:  # our commit replaces what the removal has left
            logger.warning("the old files in %s could not be cleaned up: %s", target, error)
            is_claimed = True
            names.pop(INDEX, None)
        check_replaceable(target, names, is_claimed)
        self._before = (target / MANIFEST).object_info()
        # A save on a disk renames such files to end in ".stale", but a bucket has no rename.
        for name in "model.safetensors", INDEX:
            is_ours = name == INDEX and MANIFEST in names
            if name in names and not is_ours:
                raise CheckpointError(
                    f"{target / name} is a file that meshstore did not write, and other tools "
                    "would mistake it for part of the new checkpoint. Move it to another folder, "
                    "or save to another path."
                )
        self.save_id = os.urandom(8).hex()
        _running.add(self.save_id)

    def new_file(self, number: int, count: int, name: str | None = None) -> Location:
        """Return the location for data file `number` of `count`, counting from 1.

        If it must have a fixed `name`, it is copied there after the commit.
        """
        own_name = f"model-{self.save_id}-{number:05}-of-{count:05}.safetensors"
        self._names.append(own_name)
        file = self._target / own_name
        if name is not None:
            self._copies[name] = file
        return file

    def renew(self, file: Location) -> None:
        """Do nothing: an object appears only when complete, so it can be uploaded again."""

    def commit(self, manifest: Manifest, encoded: bytes, side_files: dict[str, bytes]) -> None:
        """Make this save the checkpoint. Call it once every data file has been uploaded."""
        target = self._target
        replaced = data_files(target) if self._before else []
        present = target.children()
        uploads = _unfinished_uploads(target)
        # A server may ignore the condition, so this is checked here as well.
        is_first = (target / MANIFEST).object_info() == self._before
        sizes = {name: info.size for name, info in present.items()}
        is_whole = all(sizes.get(name) == file.size for name, file in manifest.files.items())
        if not is_first or not is_whole:
            raise self._overtaken()
        self._write_manifest(encoded)
        for name, data in side_files.items():
            (target / name).put(data)
        for name, file in self._copies.items():
            file.copy_to(target / name)
        (target / INDEX).put(manifest.encode_index())
        stale = {*replaced, *filter(save_id, present)} - manifest.files.keys()
        try:
            delete_files(target, stale)
            for upload in uploads:
                # One in a subfolder belongs to another checkpoint, whose save may still commit.
                if save_id(upload.name) and upload.url == str(target / upload.name):
                    upload.abort()
            # Files of another id mean a later save, whose index ours may have overwritten.
            if set(map(save_id, target.children())) - {None, self.save_id}:
                _repair_index(target, read_manifest(target / MANIFEST))
        except (OSError, CheckpointError) as error:
            logger.warning(
                "%s was saved, but its old files could not be cleaned up: %s", target, error
            )

    def close(self) -> None:
        """Delete the files of a failed save, unless its commit may have taken effect."""
        _running.discard(self.save_id)
        if not self._may_have_committed:
            with contextlib.suppress(OSError):
                delete_files(self._target, self._names)

    def _write_manifest(self, encoded: bytes) -> None:
        self._may_have_committed = True
        if not (self._target / MANIFEST).put_unless_changed(encoded, self._before):
            self._may_have_committed = False
            raise self._overtaken()

    def _overtaken(self) -> CheckpointError:
        return CheckpointError(
            f"another process saved to {self._target}, or cleared it, while this save ran. This "
            "save was discarded. Let only one process save to a path at a time."
        )


def sweep(folder: Location, names: Collection[str]) -> None:
    """Delete the data files that killed saves left in a folder, and repair its index.

    `names` is the folder's listing. No other process may be saving to the folder, because its files
    would look like leftovers.
    """
    saves = {save_id(name) for name in names if OUR_DATA.fullmatch(name)}
    if not any(saves) or (len(saves) == 1 and MANIFEST in names and INDEX in names):
        return
    # Copy this before reading the manifest, so that a save which commits in between is in either.
    running = set(_running)
    try:
        manifest = read_manifest(folder / MANIFEST)
    except MissingFileError:
        kept = set()
    except CheckpointError:
        return  # nothing tells which files are the checkpoint's
    else:
        kept = set(manifest.files)
        _repair_index(folder, manifest)
    unlisted = filter(save_id, set(names) - kept)
    delete_files(folder, [name for name in unlisted if save_id(name) not in running])


def abort_uploads(root: Location) -> None:
    """Abort the uploads that killed saves left anywhere below a folder. It never fails.

    No other process may be saving there. On a disk it does nothing.
    """
    if isinstance(root, CloudPath):
        with contextlib.suppress(OSError):
            for upload in _unfinished_uploads(root):
                owner = save_id(upload.name)
                if owner and owner not in _running:
                    upload.abort()


def _unfinished_uploads(folder: CloudPath) -> list[Upload]:
    try:
        return folder.unfinished_uploads()
    except OSError as error:  # listing them is a permission of its own, which many keys lack
        logger.info("the unfinished uploads in %s could not be listed: %s", folder, error)
        return []


def _repair_index(folder: Location, manifest: Manifest) -> None:
    """Rewrite the index if it is missing or disagrees with the manifest."""
    try:
        manifest.check_index(folder / INDEX)
    except CheckpointError:
        (folder / INDEX).put(manifest.encode_index())
