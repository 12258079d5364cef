"""Reads the files of a checkpoint, and defines the errors for what can be wrong with them.

No file is trusted to be well formed, and every error names the file. The errors separate two cases,
because a `Checkpointer` falls back to an older step only in the first:

- `damaged`: no working writer produces these bytes.
- `unsupported`: the file may be valid, but meshstore cannot read it.
"""

import errno
import json
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from itertools import islice
from pathlib import Path, PurePosixPath
from typing import Any

from meshstore_core.errors import CheckpointError, CheckpointNotFoundError, DiskError, StoreError
from meshstore_core.storage import Info, Location, for_each, location_of
from meshstore_core.storage.reading import TruncatedError

MAX_JSON_BYTES = 1 << 30
MAX_INDEX_BYTES = 100_000_000  # safetensors' own limit for a header
ZIP_START = b"PK\x03\x04"  # how a zip archive starts, and so a `torch.save` file


class ReplacedError(CheckpointError):
    """A checkpoint changed while it was read. Opening it again gives the new one."""


class DamagedError(CheckpointError):
    """A checkpoint is corrupt or incomplete. Retrying will not help, but an older one may load.

    A checkpoint that is valid but unsupported, or whose storage cannot be reached, is not damaged.
    """


class MissingFileError(DamagedError, CheckpointNotFoundError):
    """A checkpoint lacks one of its files."""


def stamps(files: list[Location]) -> dict[Location, Info | None]:
    """Return each file's `Info`, or None if it is missing.

    A file's stamp changes when it is written or replaced. So comparing stamps from before and after
    a read shows whether a save ran in between.
    """

    def stamp(file: Location) -> Info | None:
        try:
            with disk_errors("read", file):
                return file.info()
        except DiskError:
            if file.is_remote:  # an outage must not look like a change
                raise
            return None

    if not files:
        return {}
    return dict(zip(files, for_each(files[0], stamp, files), strict=True))


def damaged(file: Location, why: str) -> DamagedError:
    """Return the error for bytes that no working writer produces."""
    return DamagedError(
        f"{file} is damaged: {why}. Restore it from a backup, or download it again."
    )


def unsupported(file: Location, what: str, advice: str = "") -> CheckpointError:
    """Return the error for a file that may be valid, but that meshstore cannot read."""
    return CheckpointError(f"{file}: {what} is not supported. {advice}".rstrip())


def first_few(names: Collection[object], most: int = 12) -> str:
    """Format the first few names for a message, and say how many more there are."""
    listed = ", ".join(f"{name!r:.200}" for name in islice(names, most))
    if len(names) > most:
        listed += f" and {len(names) - most:,} more"
    return listed


@contextmanager
def disk_errors(action: str, path: Location | Path) -> Iterator[None]:
    """Turn an `OSError` into a meshstore error that names the path.

    `action` is a verb for the message, such as "read" or "write". A missing file counts as damage
    only when the action is "read".
    """
    try:
        yield
    except StoreError:
        raise
    except TruncatedError:
        raise damaged(location_of(path), "it is truncated") from None
    except OSError as error:
        is_missing = action == "read" and error.errno in (errno.ENOENT, errno.ENOTDIR)
        if is_missing:
            raise MissingFileError(f"{path} is missing") from None
        refusal = DiskError(f"cannot {action} {path}: {error.strerror or error}")
        refusal.errno = error.errno
        raise refusal from error


def file_size(file: Location) -> int:
    """Return the size of a file. Raise if it is missing or is not a regular file."""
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
    """Read a whole file, unless it has more than `limit` bytes."""
    size = file_size(file)
    if size > limit:
        raise unsupported(file, f"a file of this kind with over {limit:,} bytes")
    return read_range(file, 0, size)


def parse_json(data: bytes | str, file: Location) -> Any:
    """Parse JSON, and refuse repeated keys. Bytes may start with a byte order mark."""
    try:
        return json.loads(data, object_pairs_hook=_without_repeats)
    except (ValueError, RecursionError) as error:
        raise damaged(file, f"its JSON does not parse ({error!s:.200})") from None


def optional_json(file: Location) -> dict[str, Any]:
    """Return the members of a JSON file, or none if the file is missing.

    Names like `config.json` are common, so a file that does not parse is no error either.
    """
    try:
        fields = parse_json(read_all(file, MAX_INDEX_BYTES), file)
    except CheckpointError:
        return {}
    except DiskError:
        if file.is_remote:  # an outage must not change which checkpoint is read
            raise
        return {}
    return fields if isinstance(fields, dict) else {}


def member(folder: Location, name: object, listed_in: Location) -> Location:
    """Return the location of a file that an index or a manifest names.

    The name must not lead out of the folder. The file itself may be a symbolic link to anywhere, as
    in a Hugging Face cache.
    """
    parts = PurePosixPath(name).parts if isinstance(name, str) else ()
    if not parts or parts[0].startswith("/") or ".." in parts or not str(name).isprintable():
        raise damaged(listed_in, f"it names {name!r:.200}, which is not a file in its directory")
    return folder / "/".join(parts)


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    members = dict(pairs)
    if len(members) < len(pairs):
        raise ValueError("a key appears twice")
    return members


# Files of other types, by their first bytes, with a description and advice for each.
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
# These types have no signature at their start, so they are known by their suffix.
_BY_SUFFIX = {
    ".msgpack": ("a Flax file", _CONVERT),
    ".onnx": ("an ONNX file", _CONVERT),
    ".tflite": ("a TensorFlow Lite file", _CONVERT),
    ".nemo": ("a NeMo archive", _UNPACK),
    ".tar": ("a tar archive", _UNPACK),
}


def check_file_type(file: Location, start: bytes) -> None:
    """Raise a specific error if a file that a reader refused is of another known type.

    `start` holds its first bytes. This keeps a valid GGUF file, say, from being called damaged.
    """
    if start.startswith(b"version "):
        raise DamagedError(
            f"{file} is damaged: it is a Git LFS pointer, not the data. Run `git lfs pull` in its "
            "repository."
        )
    if start.startswith(ZIP_START):
        raise CheckpointError(
            f"{file} is a zip archive, as torch.save writes. If torch.save wrote it, rename it "
            "to end in .pt."
        )
    for mark, (what, advice) in _BY_START.items():
        if start.startswith(mark):
            raise unsupported(file, what, advice)
    if file.suffix in _BY_SUFFIX:
        raise unsupported(file, *_BY_SUFFIX[file.suffix])
