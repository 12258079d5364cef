"""Reading files that nobody vouches for. Every error names the file."""

import errno
import json
import tempfile
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from itertools import islice
from pathlib import Path, PurePosixPath
from typing import Any

from meshstore_core.errors import CheckpointError, CheckpointNotFoundError, DiskError, StoreError
from meshstore_core.storage import Info, Location, for_each
from meshstore_core.storage.local import LocalPath
from meshstore_core.storage.reading import TruncatedError

MAX_JSON_BYTES = 1 << 30
MAX_INDEX_BYTES = 100_000_000  # safetensors' own limit for a header
DOWNLOAD_BYTES = 16 << 20  # at a time


class ReplacedError(CheckpointError):
    """A checkpoint changed while it was read. Reading it again gives the new one."""


class DamagedError(CheckpointError):
    """No working writer leaves a checkpoint so. Trying again will not help, but an older one may.

    One that is valid but not supported, or whose storage cannot be reached, is not damaged.
    """


class MissingFileError(DamagedError, CheckpointNotFoundError):
    """A checkpoint lacks one of its files."""


def stamps(files: list[Location]) -> dict[Location, Info | None]:
    """What tells each file from another that has taken its name, and from itself after a write."""

    def stamp(file: Location) -> Info | None:
        try:
            with disk_errors("read", file):
                return file.info()
        except DiskError:
            if file.is_remote:  # an outage must not pass for a change
                raise
            return None

    return dict(zip(files, for_each(files[0], stamp, files), strict=True)) if files else {}


def damaged(file: Location, why: str) -> DamagedError:
    """For bytes that no working writer leaves. A valid file is `unsupported` at worst."""
    return DamagedError(f"{file} is damaged: {why}. Restore it from a copy.")


def unsupported(file: Location, what: str, advice: str = "") -> CheckpointError:
    return CheckpointError(f"{file}: {what} is not supported. {advice}".rstrip())


def some(names: Collection[object], most: int = 12) -> str:
    """The first few names, for a message."""
    listed = ", ".join(f"{name!r:.200}" for name in islice(names, most))
    return listed + (f" and {len(names) - most:,} more" if len(names) > most else "")


@contextmanager
def disk_errors(action: str, path: Location | Path) -> Iterator[None]:
    try:
        yield
    except StoreError:
        raise
    except TruncatedError:
        raise damaged(Location.of(path), "it is truncated") from None
    except OSError as error:
        is_missing = action == "read" and error.errno in (errno.ENOENT, errno.ENOTDIR)
        if is_missing:
            raise MissingFileError(f"{path} is missing") from None
        refusal = DiskError(f"cannot {action} {path}: {error.strerror or error}")
        refusal.errno = error.errno
        raise refusal from error


def file_size(file: Location) -> int:
    """Raises unless it is a regular file."""
    with disk_errors("read", file):
        info = file.info()
    if info is None:
        raise MissingFileError(f"{file} is missing")
    if info.kind != "file":
        raise CheckpointError(f"{file} is not a regular file")
    return info.size


def read_into(file: Location, offset: int, into: memoryview) -> None:
    with disk_errors("read", file):
        if file.read_into(offset, [into]) < len(into):
            raise TruncatedError


def read_range(file: Location, offset: int, size: int) -> bytes:
    data = bytearray(size)
    read_into(file, offset, memoryview(data))
    return bytes(data)


def read_all(file: Location, limit: int) -> bytes:
    if (size := file_size(file)) > limit:
        raise unsupported(file, f"a file of this kind with over {limit:,} bytes")
    return read_range(file, 0, size)


@contextmanager
def on_disk(file: Location) -> Iterator[Path]:
    """For a reader that maps its file. A remote one is copied to the temporary directory."""
    size = file_size(file)
    if isinstance(file, LocalPath):
        yield file.path
        return
    with disk_errors("download", file), tempfile.NamedTemporaryFile(prefix="meshstore-") as copy:
        for offset in range(0, size, DOWNLOAD_BYTES):
            copy.write(read_range(file, offset, min(DOWNLOAD_BYTES, size - offset)))
        copy.flush()
        yield Path(copy.name)


def parse_json(data: bytes | str, file: Location) -> Any:
    """`json` finds the encoding, and skips a byte order mark."""
    try:
        return json.loads(data, object_pairs_hook=_without_repeats)
    except (ValueError, RecursionError) as error:
        raise damaged(file, f"its JSON does not parse ({error!s:.200})") from None


def optional_setting(file: Location, name: str) -> object:
    """From a JSON file that need not be there, nor be the one we hope for. Else None."""
    try:
        fields = parse_json(read_all(file, MAX_INDEX_BYTES), file)
    except CheckpointError:
        return None
    except DiskError:
        if file.is_remote:  # an outage must not change which checkpoint is read
            raise
        return None
    return fields.get(name) if isinstance(fields, dict) else None


def member(folder: Location, name: object, listed_in: Location) -> Location:
    """A file that an index names. It may be a link, as in a hub cache, but no way out."""
    parts = PurePosixPath(name).parts if isinstance(name, str) else ()
    if not parts or parts[0].startswith("/") or ".." in parts or not str(name).isprintable():
        raise damaged(listed_in, f"it names {name!r:.200}, which is no file in its directory")
    return folder / "/".join(parts)


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    found = dict(pairs)
    if len(found) < len(pairs):
        raise ValueError("a name stands twice")
    return found


# Recognises valid files of other kinds, so that they are not reported as damaged.


_CONVERT = "Convert it to safetensors with the tool that wrote it."
_UNPACK = "Unpack it first."
_BY_START = {
    b"GGUF": ("a GGUF file", _CONVERT),
    b"\x89HDF": ("an HDF5 file", _CONVERT),
    b"\x93NUMPY": ("a NumPy file", _CONVERT),
    b"\x1f\x8b": ("a gzip file", _UNPACK),
    b"\x28\xb5\x2f\xfd": ("a Zstandard file", _UNPACK),
    b"\xfd7zXZ": ("an xz file", _UNPACK),
    b"BZh": ("a bzip2 file", _UNPACK),
}
# These have no mark at their start.
_BY_SUFFIX = {
    ".msgpack": ("a Flax file", _CONVERT),
    ".onnx": ("an ONNX file", _CONVERT),
    ".tflite": ("a TensorFlow Lite file", _CONVERT),
    ".nemo": ("a NeMo archive", _UNPACK),
    ".tar": ("a tar archive", _UNPACK),
}


def check_file_type(file: Location, start: bytes) -> None:
    """Raise if a file that is not what a reader expected is something else that we know."""
    if start.startswith(b"version "):
        raise damaged(file, "it is a Git LFS pointer, and `git lfs pull` fetches its data")
    if start.startswith(b"PK\x03\x04"):
        raise CheckpointError(
            f"{file} is a zip archive, as torch.save writes. If it is one of those, rename it to "
            "end in .pt."
        )
    for mark, (what, advice) in _BY_START.items():
        if start.startswith(mark):
            raise unsupported(file, what, advice)
    if file.suffix in _BY_SUFFIX:
        raise unsupported(file, *_BY_SUFFIX[file.suffix])
