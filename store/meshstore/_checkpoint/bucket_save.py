"""Makes a checkpoint in object storage appear whole, or not at all.

There is no rename there. So a save writes its data files under names that hold an id of its own,
beside the old checkpoint's, and then commits by writing one small object, the manifest. After that
it writes the index for other tools, and only then deletes the old files. Whenever it is killed,
the manifest and the index each list the files of one whole save.

The commit is conditional: it fails if the manifest has changed since the save began. That makes it
safe to delete the files that other saves had written before we committed. Those saves began before
our commit, so none of them can commit any more.
"""

import contextlib
import errno
import logging
import os
from collections.abc import Collection

from meshstore_core.errors import CheckpointError
from meshstore_core.storage import Location, for_each
from meshstore_core.storage.cloud import CloudPath

from .file_names import OUR_DATA, check_replaceable, data_files, finish_removal, not_ours, save_id
from .files import MAX_JSON_BYTES, MissingFileError, read_all
from .manifest import INDEX, MANIFEST, Manifest, read_manifest

logger = logging.getLogger("meshstore")

COMMIT_ATTEMPTS = 3  # obstore does not repeat a conditional write whose reply was lost

_running: set[str] = set()  # the ids of this process's saves


class BucketSave:
    """A save in progress, in object storage. `is_claimed` is as in `check_replaceable`."""

    def __init__(self, target: CloudPath, is_claimed: bool) -> None:
        self._target = target
        self._files: list[Location] = []
        self._may_have_committed = False
        if not (names := target.children()) and target.object_info() is not None:
            raise not_ours(target)
        if finish_removal(target, names):
            is_claimed, names = True, target.children()
        check_replaceable(target, names, is_claimed)
        self._before = (target / MANIFEST).object_info()
        # On a disk these would be renamed, to end in ".stale".
        for name in "model.safetensors", *([] if MANIFEST in names else [INDEX]):
            if name in names:
                raise CheckpointError(
                    f"{target / name} is not meshstore's, and other tools would take it for part "
                    "of the new checkpoint. Move it away, or save elsewhere."
                )
        self.save_id = os.urandom(8).hex()
        _running.add(self.save_id)

    def new_file(self, number: int, count: int) -> Location:
        name = f"model-{self.save_id}-{number:05}-of-{count:05}.safetensors"
        self._files.append(self._target / name)
        return self._files[-1]

    def renew(self, file: Location) -> None:
        """An object appears only whole, so a second upload of it needs nothing."""

    def commit(self, manifest: Manifest, encoded: bytes) -> None:
        """Every data file has been uploaded."""
        target = self._target
        replaced = data_files(target) if self._before else []
        present = target.children()
        # A server may ignore the condition, so this is checked here as well.
        is_first = (target / MANIFEST).object_info() == self._before
        sizes = {name: info.size for name, info in present.items()}
        if not is_first or any(sizes.get(name) != r.size for name, r in manifest.files.items()):
            raise self._overtaken()
        self._write_manifest(encoded)
        (target / INDEX).put(manifest.encode_index())
        stale = {*replaced, *filter(save_id, present)} - manifest.files.keys()
        try:
            _delete([target / name for name in stale])
            # A later save has files of its own here, and its index may have come before ours.
            if set(map(save_id, target.children())) - {None, self.save_id}:
                _mend_index(target, read_manifest(target / MANIFEST))
        except (OSError, CheckpointError) as error:
            logger.warning("%s is saved, but earlier files are left in it: %s", target, error)

    def close(self) -> None:
        """Remove the files of a save that failed, unless they may be the checkpoint's now."""
        _running.discard(self.save_id)
        if not self._may_have_committed:
            with contextlib.suppress(OSError):
                _delete(self._files)

    def _write_manifest(self, encoded: bytes) -> None:
        file, self._may_have_committed = self._target / MANIFEST, True
        for attempt in range(COMMIT_ATTEMPTS):
            try:
                return file.put_unless_changed(encoded, self._before)
            except OSError as error:
                if error.errno == errno.EOPNOTSUPP:
                    return file.put(encoded)
                # In this order, as a request whose reply was lost may land at any moment.
                is_changed = file.object_info() != self._before
                if is_changed and self._is_committed(encoded):
                    return
                if is_changed:
                    self._may_have_committed = False
                    raise self._overtaken() from None
                if error.errno == errno.EACCES or attempt == COMMIT_ATTEMPTS - 1:
                    raise

    def _is_committed(self, encoded: bytes) -> bool:
        try:
            return read_all(self._target / MANIFEST, MAX_JSON_BYTES) == encoded
        except MissingFileError:
            return False

    def _overtaken(self) -> CheckpointError:
        return CheckpointError(
            f"another process saved to {self._target}, or cleared it, while this save ran. This "
            "one was not kept. Have one process save to a path at a time."
        )


def sweep(folder: Location, names: Collection[str]) -> None:
    """Clear what killed saves left among a folder's names. No other process may be saving to it."""
    saves = {save_id(name) for name in names if OUR_DATA.fullmatch(name)}
    if not any(saves) or (len(saves) == 1 and MANIFEST in names and INDEX in names):
        return
    # Before the manifest is read, so that a save which ends meanwhile is seen in one of the two.
    running = set(_running)
    try:
        manifest = read_manifest(folder / MANIFEST)
    except MissingFileError:
        kept = set()
    except CheckpointError:
        return  # nothing tells which files are the checkpoint's
    else:
        kept = set(manifest.files)
        _mend_index(folder, manifest)
    _delete([folder / n for n in set(names) - kept if save_id(n) and save_id(n) not in running])


def _mend_index(folder: Location, manifest: Manifest) -> None:
    try:
        manifest.check_index(folder / INDEX)
    except CheckpointError:
        (folder / INDEX).put(manifest.encode_index())


def _delete(files: list[Location]) -> None:
    if files:
        for_each(files[0], lambda file: file.delete(), files)
