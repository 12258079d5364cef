"""Reading files that nobody vouches for. Every error names the file."""

import errno
import json
import os
import stat
import weakref
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from itertools import islice
from pathlib import Path, PosixPath, PurePosixPath
from typing import Any, BinaryIO, NamedTuple

from meshstore_core.errors import (
    CheckpointError,
    CheckpointNotFoundError,
    DiskError,
    InvalidTypeError,
    InvalidValueError,
    StoreError,
)

MAX_JSON_BYTES = 1 << 30
MAX_INDEX_BYTES = 100_000_000  # safetensors' own limit for a header


class ReplacedError(CheckpointError):
    """A checkpoint changed while it was read. Reading it again gives the new one."""


class Stamp(NamedTuple):
    """Tells a file from another that has taken its name, and from itself after a write."""

    inode: int
    size: int
    modified: int


class HeldFile(PosixPath):
    """A path that `opened` keeps reading as it was, even after a save has replaced the file."""

    descriptor: int | None = None  # None in the paths derived from it, such as its parent


def hold(file: Path) -> HeldFile:
    """Keep a file open for as long as the result is referred to."""
    held = HeldFile(file)
    with opened(file) as (stream, _):
        held.descriptor = os.dup(stream.fileno())
    weakref.finalize(held, os.close, held.descriptor)
    return held


def stamp(file: Path) -> Stamp | None:
    try:
        status = file.stat()
    except OSError:
        return None
    return Stamp(status.st_ino, status.st_size, status.st_mtime_ns)


def user_path(path: object) -> Path:
    if not isinstance(path, str | bytes | os.PathLike):
        raise InvalidTypeError(f"a checkpoint's path must be a str or a Path, got {path!r:.80}")
    text = os.fsdecode(path)
    if not text or "\0" in text or "://" in text:
        raise InvalidValueError(f"{text!r} is no path on a mounted file system")
    return Path(os.path.expanduser(text)).absolute()


def damaged(file: Path, why: str) -> CheckpointError:
    """For bytes that no working writer leaves. A valid file is `unsupported` at worst."""
    return CheckpointError(f"{file} is damaged: {why}. Restore it from a copy.")


def unsupported(file: Path, what: str, advice: str = "") -> CheckpointError:
    return CheckpointError(f"{file}: {what} is not supported. {advice}".rstrip())


def some(names: Collection[object], most: int = 12) -> str:
    """The first few names, for a message."""
    listed = ", ".join(f"{name!r:.200}" for name in islice(names, most))
    return listed + (f" and {len(names) - most:,} more" if len(names) > most else "")


@contextmanager
def disk_errors(action: str, path: Path) -> Iterator[None]:
    try:
        yield
    except StoreError:
        raise
    except OSError as error:
        is_missing = action == "read" and error.errno in (errno.ENOENT, errno.ENOTDIR)
        if is_missing:
            raise CheckpointNotFoundError(f"{path} is missing") from None
        refusal = DiskError(f"cannot {action} {path}: {error.strerror or error}")
        refusal.errno = error.errno
        raise refusal from error


@contextmanager
def opened(file: Path) -> Iterator[tuple[BinaryIO, int]]:
    """A regular file and its size. Opening a pipe by mistake must not block."""
    with disk_errors("read", file):
        if isinstance(file, HeldFile) and file.descriptor is not None:
            fd = os.dup(file.descriptor)  # shares its position, so threads must use `pread`
        else:
            fd = os.open(file, os.O_RDONLY | os.O_NONBLOCK)
        status = os.fstat(fd)
        if not stat.S_ISREG(status.st_mode):
            os.close(fd)
            raise CheckpointError(f"{file} is not a regular file")
        with open(fd, "rb") as stream:
            yield stream, status.st_size


def read_into(file: Path, offset: int, into: memoryview) -> None:
    with opened(file) as (stream, _):
        while into:
            size = os.preadv(stream.fileno(), [into], offset)
            if not size:
                raise damaged(file, "it is truncated")
            into, offset = into[size:], offset + size


def read_all(file: Path, limit: int) -> bytes:
    with opened(file) as (stream, size):
        if size > limit:
            raise unsupported(file, f"a file of this kind with over {limit:,} bytes")
        return stream.read()


def parse_json(data: bytes | str, file: Path) -> Any:
    """`json` finds the encoding, and skips a byte order mark."""
    try:
        return json.loads(data, object_pairs_hook=_without_repeats)
    except (ValueError, RecursionError) as error:
        raise damaged(file, f"its JSON does not parse ({error!s:.200})") from None


def optional_setting(file: Path, name: str) -> object:
    """From a JSON file that need not be there, nor be the one we hope for. Else None."""
    try:
        fields = parse_json(read_all(file, MAX_INDEX_BYTES), file)
    except (CheckpointError, DiskError):
        return None
    return fields.get(name) if isinstance(fields, dict) else None


def member(folder: Path, name: object, listed_in: Path) -> Path:
    """A file that an index names. It may be a link, as in a hub cache, but no way out."""
    parts = PurePosixPath(name).parts if isinstance(name, str) else ()
    if not parts or parts[0].startswith("/") or ".." in parts or not str(name).isprintable():
        raise damaged(listed_in, f"it names {name!r:.200}, which is no file in its directory")
    return folder.joinpath(*parts)


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    found = dict(pairs)
    if len(found) < len(pairs):
        raise ValueError("a name stands twice")
    return found
