"""Makes a checkpoint directory appear atomically on a file system.

A save to `run/latest` fills a hidden *sibling* directory, `run/.latest.meshstore-new-ID-HOST`. It
links the user's own files from `latest` into it, and swaps the two directories with one
`renameat2`. So a reader finds the old checkpoint or the new one, and never a mixture.

Some file systems, such as NFS, cannot swap. There the old checkpoint is first *displaced* to
`run/.latest.meshstore-old`, and the sibling is then renamed. If the process is killed between the
two renames, loads read the displaced checkpoint and the next save moves it back.

A killed save leaves its sibling behind. The next save to any name in the same parent directory
deletes it, but must not delete the sibling of a running save. So a running save holds a lock on its
sibling. On NFS other hosts may not see that lock, which is why the name includes the host: other
hosts wait until the sibling has been idle for `IDLE_SECONDS`.
"""

import contextlib
import errno
import fcntl
import os
import re
import shutil
import time
from collections.abc import Iterable, Iterator
from pathlib import Path

import xxhash

from meshstore_core.disk import RENAME_EXCHANGE, make_folder, rename, sync, try_lock
from meshstore_core.errors import CheckpointError
from meshstore_core.storage import Location
from meshstore_core.storage.local import LocalPath

from .file_names import check_replaceable, finish_removal, not_replaceable
from .manifest import INDEX, MANIFEST, Manifest, listed_files

_WEIGHTS = re.compile(r"(shard-\d+-)?model(-[0-9a-f]{16})?(-\d+-of-\d+)?\.safetensors")
_SIBLING = re.compile(r"\.(?P<name>.+)\.meshstore-(?:old|new-\w+(?:-(?P<host>\w+))?)", re.DOTALL)

# A save whose lock we cannot see counts as killed once it has written nothing for this long.
IDLE_SECONDS = 3600


def displaced(target: Path) -> Path:
    """Return where the old checkpoint waits during a save that cannot swap directories."""
    return _sibling(Path(os.path.realpath(target)), "old")


def is_vacant(target: Path) -> bool:
    """Whether the target is missing or empty, as it is after a restarted job's `mkdir -p`."""
    return not target.exists() or (target.is_dir() and not any(target.iterdir()))


def targets_of_siblings(names: Iterable[str]) -> set[str]:
    """Return the names of the targets that have a sibling among these names."""
    return {match["name"] for match in map(_SIBLING.fullmatch, names) if match}


def sweep(target: Path, *, of_any_name: bool) -> None:
    """Clean up after killed saves to a target.

    A displaced checkpoint is moved back if nothing has replaced it, and abandoned siblings are
    deleted. With `of_any_name`, so are the abandoned siblings of other targets in the same parent.
    """
    old = displaced(target)
    prefix = "." if of_any_name else _sibling(target, "").name
    with locked(target.parent):
        if old.exists() and is_vacant(target):
            os.rename(old, target)
        elif old.exists() and (target / MANIFEST).exists():
            os.rename(old, _new_sibling(target))
        for name in os.listdir(target.parent):
            if not name.startswith(prefix) or not _SIBLING.fullmatch(name):
                continue
            entry = target.parent / name
            if entry.is_dir() and not entry.is_symlink():
                with contextlib.suppress(OSError), _opened(entry) as fd:
                    if _is_abandoned(entry, try_lock(fd), target):
                        discard(entry, target)


def abort_saves(target: Path) -> None:
    """Make the saves to a target fail, even if they are still running, as a frozen job's are."""
    prefix = _sibling(target, "new-").name
    with locked(target.parent):
        for name in os.listdir(target.parent):
            if name.startswith(prefix):
                with contextlib.suppress(OSError):
                    discard(target.parent / name, target)


def discard(folder: Path, target: Path) -> None:
    """Delete a folder, after renaming it to a sibling of the target.

    Because of the rename, a kill leaves no half-emptied folder under the old name, only a sibling
    that a later save clears. And a save that was still filling the folder fails instead of
    committing it.
    """
    shutil.rmtree(folder.rename(_new_sibling(target)))


class DiskSave:
    """A save in progress on a file system, with the same methods as `BucketSave`.

    Creating it checks that the target may be replaced; see `check_replaceable` for `is_claimed`.
    Always end it with `close`.

    Attributes:
        folder: The hidden sibling that the save fills.
    """

    save_id = None  # file names need no id, as each save has its own folder

    def __init__(self, target: Path, is_claimed: bool = False) -> None:
        self._is_claimed = is_claimed
        self._target = target = Path(os.path.realpath(target))
        make_folder(target.parent)
        sweep(target, of_any_name=True)
        self.folder = _new_sibling(target)
        with locked(target.parent):  # so that no sweep finds the sibling before we have locked it
            if target.is_dir() and finish_removal(LocalPath(target), os.listdir(target)):
                self._is_claimed = True
            self._check_target()
            self.folder.mkdir()
            self._lock_fd = os.open(self.folder, os.O_RDONLY)
            try_lock(self._lock_fd)

    def new_file(self, number: int, count: int, name: str | None = None) -> Location:
        """Create data file `number` of `count`, empty. `Location.writer` needs it to exist."""
        file = self.folder / (name or f"model-{number:05}-of-{count:05}.safetensors")
        file.touch(exist_ok=False)
        return LocalPath(file)

    def renew(self, file: Location) -> None:
        """Replace a data file with an empty one, before it is written a second time.

        The volume that failed to write it may still have it open and resume later. Its writes then
        go to the unlinked file, where they do no harm.
        """
        (self.folder / file.name).unlink()
        (self.folder / file.name).touch()

    def commit(self, manifest: Manifest, encoded: bytes, side_files: dict[str, bytes]) -> None:
        """Make this save the checkpoint. Call it once every data file has been synced."""
        for name, data in side_files.items():
            self._write(name, data)
        self._write(INDEX, manifest.encode_index())
        self._write(MANIFEST, encoded)
        target = self._target
        with locked(target.parent):
            self._check_target()
            if target.exists():
                self._keep_users_files(side_files)
            sync(self.folder)
            if not target.exists():
                os.rename(self.folder, target)
            elif not _exchange(self.folder, target):
                os.rename(target, displaced(target))
                os.rename(self.folder, target)
                sync(target.parent)
                os.rename(displaced(target), self.folder)
            sync(target.parent)

    def close(self) -> None:
        """Delete the sibling, which holds the old checkpoint or the unfinished new one."""
        shutil.rmtree(self.folder, ignore_errors=True)
        os.close(self._lock_fd)

    def _write(self, name: str, data: bytes) -> None:
        with open(self.folder / name, "xb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())

    def _check_target(self) -> None:
        target = self._target
        if not target.exists():
            return
        if not target.is_dir():
            raise not_replaceable(LocalPath(target))
        check_replaceable(LocalPath(target), os.listdir(target), self._is_claimed)
        if os.path.ismount(target) or target == Path.cwd():
            raise CheckpointError(
                f"{target} is a mount point or the working directory, which a save cannot replace. "
                "Save to a directory inside it."
            )

    def _keep_users_files(self, replaced: Iterable[str]) -> None:
        """Link everything in the target that is neither ours nor `replaced` into the sibling."""
        ours = listed_files(LocalPath(self._target))
        if ours is None:
            ours = {MANIFEST, INDEX} if (self._target / MANIFEST).exists() else set()
        shutil.copymode(self._target, self.folder)
        for entry in self._target.iterdir():
            if entry.name in ours or entry.name in replaced:
                continue
            # Rename stray weights, which other tools would mistake for part of the new checkpoint.
            kept = self.folder / entry.name
            while _WEIGHTS.fullmatch(kept.name) or os.path.lexists(kept):
                kept = kept.with_name(kept.name + ".stale")
            _link(entry, kept)


def _sibling(target: Path, role: str) -> Path:
    """Return a sibling's path. A long name is hashed, to fit the file system's limit."""
    name = os.fsencode(target.name)
    short = target.name if len(name) <= 200 else xxhash.xxh3_64_hexdigest(name)
    return target.with_name(f".{short}.meshstore-{role}")


def _new_sibling(target: Path) -> Path:
    return _sibling(target, f"new-{os.urandom(6).hex()}-{_this_host()}")


def _this_host() -> str:
    """Return an id of the running kernel, whose processes always see each other's locks."""
    return xxhash.xxh32_hexdigest(Path("/proc/sys/kernel/random/boot_id").read_bytes())


def _is_abandoned(sibling: Path, got_lock: bool | None, target: Path) -> bool:
    """Whether a sibling can be deleted. `got_lock` is the result of `try_lock` on it."""
    match = _SIBLING.fullmatch(sibling.name)
    assert match is not None
    is_for_target = sibling.name.startswith(_sibling(target, "new-").name)
    if got_lock is False or not (is_for_target or sibling.stat().st_uid == os.geteuid()):
        return False
    if sibling.name.endswith("-old"):
        if not (sibling.with_name(match["name"]) / MANIFEST).exists():
            return False  # it is the only copy of that checkpoint
    elif got_lock and (is_for_target or match["host"] in (None, _this_host())):
        return True
    changed = max(entry.lstat().st_ctime for entry in (sibling, *sibling.iterdir()))
    return time.time() - changed > IDLE_SECONDS


def _link(source: Path, target: Path) -> None:
    """Copy a file or a directory tree, by hard links where that is possible."""
    if source.is_dir() and not source.is_symlink():
        target.mkdir()
        for entry in source.iterdir():
            _link(entry, target / entry.name)
        shutil.copystat(source, target)
        sync(target)
        return
    try:
        os.link(source, target, follow_symlinks=False)
    except OSError:  # the file system has no hard links, or the file is another user's
        shutil.copy2(source, target, follow_symlinks=False)
        if not target.is_symlink():
            sync(target)


def _exchange(first: Path, second: Path) -> bool:
    """Swap two directories atomically. Return False if the file system cannot."""
    try:
        rename(first, second, RENAME_EXCHANGE)
    except OSError as error:
        if error.errno in (errno.EINVAL, errno.ENOSYS, errno.EOPNOTSUPP):
            return False
        raise
    return True


@contextlib.contextmanager
def _opened(path: Path) -> Iterator[int]:
    fd = os.open(path, os.O_RDONLY)
    try:
        yield fd
    finally:
        os.close(fd)


@contextlib.contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Lock a directory against concurrent saves, as far as that is possible.

    It goes on without the lock if the file system has no locks, or after waiting for 30 seconds, so
    that a stopped process cannot block every later save.
    """
    with _opened(folder) as fd:
        deadline = time.monotonic() + 30
        while try_lock(fd) is False and time.monotonic() < deadline:
            time.sleep(0.01)
        try:
            yield
        finally:
            with contextlib.suppress(OSError):  # a forked child may share the descriptor
                fcntl.flock(fd, fcntl.LOCK_UN)
