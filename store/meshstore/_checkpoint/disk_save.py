"""Makes a directory appear whole, or not at all.

A save fills a hidden sibling of its target, links the user's own files into it, and swaps the two
in one `renameat2`. Where the file system cannot swap (NFS), the old checkpoint is first moved
aside to a name at which loads and the next save look for it.

A killed save leaves its sibling behind, and the next save in the same parent clears it, whatever
that one's name. A running save holds a lock on its sibling. On NFS other hosts do not see that
lock, so the sibling's name also tells its host, and other hosts wait until it has long been idle.
"""

import contextlib
import ctypes
import errno
import fcntl
import os
import re
import shutil
import time
from collections.abc import Iterable, Iterator
from pathlib import Path

import xxhash

from meshstore_core.disk import sync
from meshstore_core.errors import CheckpointError
from meshstore_core.storage import Location
from meshstore_core.storage.local import LocalPath

from .file_names import check_replaceable, finish_removal, not_ours
from .manifest import INDEX, MANIFEST, Manifest, listed_files

_AT_FDCWD = -100
_RENAME_EXCHANGE = 2
_WEIGHTS = re.compile(r"(shard-\d+-)?model(-[0-9a-f]{16})?(-\d+-of-\d+)?\.safetensors")
_SIBLING = re.compile(r"\.(?P<name>.+)\.meshstore-(?:old|new-\w+(?:-(?P<host>\w+))?)", re.DOTALL)

IDLE_SECONDS = 3600  # without a write, after which a save whose lock we cannot see counts as dead

_libc = ctypes.CDLL(None, use_errno=True)


def displaced(target: Path) -> Path:
    return _sibling(Path(os.path.realpath(target)), "old")


def is_vacant(target: Path) -> bool:
    """Missing, or as a restarted job's `mkdir -p` leaves it."""
    return not target.exists() or (target.is_dir() and not any(target.iterdir()))


def is_sibling(name: str) -> bool:
    return _SIBLING.fullmatch(name) is not None


def with_siblings(names: Iterable[str]) -> set[str]:
    """The targets whose siblings are among these names."""
    return {found["name"] for name in names if (found := _SIBLING.fullmatch(name))}


def sweep(target: Path, *, of_any_name: bool) -> None:
    """Finish or undo what killed saves to a target left, and perhaps those to its neighbours."""
    old, own = displaced(target), _sibling(target, "").name
    with locked(target.parent):
        if old.exists() and is_vacant(target):
            os.rename(old, target)
        elif old.exists() and (target / MANIFEST).exists():
            os.rename(old, _new_sibling(target))
        for entry in list(target.parent.iterdir()):
            is_meant = _SIBLING.fullmatch(entry.name) and (
                of_any_name or entry.name.startswith(own)
            )
            if is_meant and entry.is_dir() and not entry.is_symlink():
                with contextlib.suppress(OSError), _opened(entry) as fd:
                    if _is_abandoned(entry, _try_lock(fd), target):
                        discard(entry, target)


def discard(folder: Path, target: Path) -> None:
    """Remove a folder. It first becomes a sibling of the target, which any later save clears.

    So a kill leaves no half-emptied folder under its old name, and a save that was filling it
    fails rather than commits it.
    """
    shutil.rmtree(folder.rename(_new_sibling(target)))


class DiskSave:
    """A save in progress, on a mounted disk. `is_claimed` is as in `check_replaceable`."""

    save_id = None  # the folder's name keeps saves apart

    def __init__(self, target: Path, is_claimed: bool = False) -> None:
        self._is_claimed = is_claimed
        self._target = target = Path(os.path.realpath(target))
        _make_folders(target.parent)
        sweep(target, of_any_name=True)
        self.folder = _new_sibling(target)
        with locked(target.parent):  # so that no sweep finds it before it is claimed
            if target.is_dir() and finish_removal(LocalPath(target), os.listdir(target)):
                self._is_claimed = True
            self._check_target()
            self.folder.mkdir()
            self._claim = os.open(self.folder, os.O_RDONLY)
            _try_lock(self._claim)

    def new_file(self, number: int, count: int) -> Location:
        file = self.folder / f"model-{number:05}-of-{count:05}.safetensors"
        file.touch(exist_ok=False)
        return LocalPath(file)

    def renew(self, file: Location) -> None:
        """Make it a new file, which a volume that wakes up late cannot touch by a descriptor."""
        (self.folder / file.name).unlink()
        (self.folder / file.name).touch()

    def write(self, name: str, data: bytes) -> None:
        with open(self.folder / name, "xb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())

    def commit(self, manifest: Manifest, encoded: bytes) -> None:
        """Every file in the folder has been synced."""
        self.write(INDEX, manifest.encode_index())
        self.write(MANIFEST, encoded)
        target = self._target
        with locked(target.parent):
            self._check_target()
            if target.exists():
                self._keep_users_files()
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
        """Remove what the folder now holds: the old checkpoint, or the unfinished new one."""
        shutil.rmtree(self.folder, ignore_errors=True)
        os.close(self._claim)

    def _check_target(self) -> None:
        target = self._target
        if not target.exists():
            return
        if not target.is_dir():
            raise not_ours(LocalPath(target))
        check_replaceable(LocalPath(target), os.listdir(target), self._is_claimed)
        if os.path.ismount(target) or target == Path.cwd():
            raise CheckpointError(
                f"{target} is a mount point or the working directory, which a save cannot swap. "
                "Save to a directory inside it."
            )

    def _keep_users_files(self) -> None:
        ours = listed_files(LocalPath(self._target))
        if ours is None:
            ours = {MANIFEST, INDEX} if (self._target / MANIFEST).exists() else set()
        shutil.copymode(self._target, self.folder)
        for entry in self._target.iterdir():
            if entry.name in ours:
                continue
            # Other readers would take stray weights for part of the new checkpoint.
            kept = self.folder / entry.name
            while _WEIGHTS.fullmatch(kept.name) or os.path.lexists(kept):
                kept = kept.with_name(kept.name + ".stale")
            _link(entry, kept)


def _sibling(target: Path, role: str) -> Path:
    name = os.fsencode(target.name)
    short = target.name if len(name) <= 200 else xxhash.xxh3_64_hexdigest(name)
    return target.with_name(f".{short}.meshstore-{role}")


def _new_sibling(target: Path) -> Path:
    return _sibling(target, f"new-{os.urandom(6).hex()}-{_this_host()}")


def _this_host() -> str:
    """Equal for processes that see each other's locks on any file system: those of one kernel."""
    return xxhash.xxh32_hexdigest(Path("/proc/sys/kernel/random/boot_id").read_bytes())


def _is_abandoned(sibling: Path, got_lock: bool | None, target: Path) -> bool:
    found = _SIBLING.fullmatch(sibling.name)
    assert found is not None
    is_targets = sibling.name.startswith(_sibling(target, "new-").name)
    if got_lock is False or not (is_targets or sibling.stat().st_uid == os.geteuid()):
        return False
    if sibling.name.endswith("-old"):
        if not (sibling.with_name(found["name"]) / MANIFEST).exists():
            return False  # it is the only copy of that checkpoint
    elif got_lock and (is_targets or found["host"] in (None, _this_host())):
        return True
    changed = max(each.lstat().st_ctime for each in (sibling, *sibling.iterdir()))
    return time.time() - changed > IDLE_SECONDS


def _link(source: Path, target: Path) -> None:
    if source.is_dir() and not source.is_symlink():
        target.mkdir()
        for entry in source.iterdir():
            _link(entry, target / entry.name)
        shutil.copystat(source, target)
        sync(target)
        return
    try:
        os.link(source, target, follow_symlinks=False)
    except OSError:  # no hard links here, or not to another user's file
        shutil.copy2(source, target, follow_symlinks=False)
        if not target.is_symlink():
            sync(target)


def _exchange(first: Path, second: Path) -> bool:
    names = os.fsencode(first), os.fsencode(second)
    if not _libc.renameat2(_AT_FDCWD, names[0], _AT_FDCWD, names[1], _RENAME_EXCHANGE):
        return True
    code = ctypes.get_errno()
    if code in (errno.EINVAL, errno.ENOSYS, errno.EOPNOTSUPP):
        return False
    raise OSError(code, os.strerror(code))


def _make_folders(folder: Path) -> None:
    if not folder.exists():
        _make_folders(folder.parent)
        folder.mkdir(exist_ok=True)
        sync(folder.parent)


@contextlib.contextmanager
def _opened(path: Path) -> Iterator[int]:
    fd = os.open(path, os.O_RDONLY)
    try:
        yield fd
    finally:
        os.close(fd)


@contextlib.contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Keeps concurrent saves apart, where the file system has locks and the holder moves on."""
    with _opened(folder) as fd:
        deadline = time.monotonic() + 30
        while _try_lock(fd) is False and time.monotonic() < deadline:
            time.sleep(0.01)
        try:
            yield
        finally:
            with contextlib.suppress(OSError):  # a forked child may share the descriptor
                fcntl.flock(fd, fcntl.LOCK_UN)


def _try_lock(fd: int) -> bool | None:
    """None where the file system has no locks."""
    try:
        fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        return False if isinstance(error, BlockingIOError) else None
    return True
