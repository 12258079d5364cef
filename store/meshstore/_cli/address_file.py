"""`serve --address-file`: a copy of the address, which holds the store's secret."""

import contextlib
import os
import tempfile
from pathlib import Path

from meshstore_core import addresses
from meshstore_core.errors import InvalidValueError
from meshstore_core.messages.records import Address


def checked_address_file(given: Path) -> Path:
    """Only an earlier address is ever replaced."""
    path = Path(os.path.expanduser(given))
    try:
        tempfile.TemporaryFile(dir=path.parent).close()
        if path.exists() and not (path.is_file() and _start_of(path) in ("", addresses.SCHEME)):
            raise InvalidValueError(f"{path} exists and is no address file; name another")
    except OSError as error:
        raise InvalidValueError(f"cannot write {path}: {error.strerror}") from None
    return path


def _start_of(path: Path) -> str:
    with open(path, encoding="utf-8-sig", errors="replace") as file:
        return file.read(len(addresses.SCHEME))


def write_secret(path: Path, address: Address) -> None:
    try:
        with tempfile.TemporaryDirectory(dir=path.parent) as folder:
            fd, draft = tempfile.mkstemp(dir=folder)  # this user's alone
            with open(fd, "w") as file:
                file.write(addresses.to_text(address) + "\n")
            os.replace(draft, path)
    except OSError as error:
        raise InvalidValueError(f"cannot write {path}: {error.strerror}") from None


def remove_secret(path: Path, address: Address) -> None:
    with contextlib.suppress(OSError, InvalidValueError):
        if addresses.parse(str(path)) == address:  # a successor may have put its own there
            path.unlink()
