"""A store's address, by which another job finds it: as text, or in a file.

The address contains the store's secret, so its file is in a folder that only this user can read.
The store's owner keeps the file locked for as long as it lives. A file that is not locked was
therefore left by a killed store, and is removed.
"""

import base64
import contextlib
import fcntl
import os
import re
import stat
import tempfile
from pathlib import Path

from msgspec import DecodeError, msgpack
from msgspec.structs import replace

from .errors import InvalidValueError, UnavailableError
from .messages.records import PROTOCOL, Address, OwnChoices

SCHEME = "meshstore://"
MAX_TEXT = 16_384

DEFAULT_STORE = "TorchStore"
"""The default `store_name`. The spelling `"torchstore"` names the same store."""

# A mistyped address still contains the secret, so errors leave out any long token.
_SECRET_LIKE = re.compile(r"[\w-]{64,}")


def store_label(name: str) -> str:
    """Return what a message calls a store. The default one has no name that its user chose."""
    return "the default store" if name == DEFAULT_STORE else f"store {name!r}"


def to_text(address: Address) -> str:
    encoded = msgpack.encode(replace(address, own=OwnChoices()))
    return SCHEME + base64.urlsafe_b64encode(encoded).decode().rstrip("=")


def parse(address: str) -> Address:
    """Read an address from its text, or from the path of a file that has its text."""
    text, origin = _trimmed(address), "the address"
    if not text.startswith(SCHEME):
        origin = os.path.expanduser(text)
        try:
            with open(origin, encoding="utf-8-sig", errors="replace") as file:
                text = file.read(MAX_TEXT).strip()
        except (OSError, ValueError) as error:
            shown = _SECRET_LIKE.sub("...", address)
            raise InvalidValueError(
                f"{shown!r:.200} is neither a {SCHEME} address nor a readable address file "
                f"({getattr(error, 'strerror', error)}). Pass the path that `meshstore serve` "
                "prints, or the text that ts.address() returns."
            ) from None
    with contextlib.suppress(ValueError, DecodeError):
        if text.startswith(SCHEME):
            encoded = base64.urlsafe_b64decode(text[len(SCHEME) :] + "==")
            return replace(msgpack.decode(encoded, type=Address), own=OwnChoices())
    raise InvalidValueError(
        f"{origin} is truncated, or is not a meshstore address; copy the whole {SCHEME} text"
    )


def file_named_by(address: str) -> Path | None:
    """Return the file that `parse` reads, unless there is none or it is a pipe."""
    text = _trimmed(address)
    if text.startswith(SCHEME):
        return None
    # Symlinks are not resolved, as one may lead to another store's file next time.
    path = os.path.abspath(os.path.expanduser(text))
    return Path(path) if os.path.isfile(path) and not path.startswith("/dev/fd/") else None


def _trimmed(address: str) -> str:
    return address.lstrip("\ufeff").strip()


def check_protocol(address: Address) -> None:
    """Raise if the store speaks another protocol, as it may if only one side was upgraded."""
    if address.protocol != PROTOCOL:
        age = "a newer" if address.protocol > PROTOCOL else "an older"
        raise UnavailableError(
            f"{store_label(address.name)} runs {age} meshstore than this process, and their "
            "protocols differ; install the same version on both sides"
        )


def file_of(address: Address) -> Path:
    return private_folder() / f"{address.controller.unix}.address"


def publish(address: Address) -> int:
    """Write and lock a store's address file. Keep the returned descriptor until `withdraw`."""
    running()  # removes the files of dead stores
    fd, draft = tempfile.mkstemp(dir=private_folder(create=True))
    fcntl.flock(fd, fcntl.LOCK_EX)
    os.write(fd, to_text(address).encode() + b"\n")
    os.rename(draft, file_of(address))
    return fd


def withdraw(address: Address, fd: int) -> None:
    file_of(address).unlink(missing_ok=True)
    os.close(fd)


def running() -> list[Address]:
    """Return this user's stores on this host, and remove the files of dead ones."""
    stores = []
    for path in sorted(private_folder().glob("*.address")):
        with contextlib.suppress(OSError, InvalidValueError), open(path) as file:
            try:
                fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
            except BlockingIOError:
                stores.append(parse(file.read(MAX_TEXT)))
            else:
                path.unlink()
    return stores


def is_running(address: Address) -> bool:
    """Whether a live store here has a file for this address. Stores elsewhere have none."""
    try:
        return any(other.secret == address.secret for other in running())
    except UnavailableError:
        return False


def private_folder(create: bool = False) -> Path:
    """Return this user's temporary folder, or raise if another user could reach into it."""
    folder = Path(tempfile.gettempdir(), f"meshstore-{os.geteuid()}")
    if create:
        folder.mkdir(mode=0o700, exist_ok=True)
    with contextlib.suppress(FileNotFoundError):
        status = folder.lstat()
        if (
            not stat.S_ISDIR(status.st_mode)
            or status.st_uid != os.geteuid()
            or status.st_mode & 0o077
        ):
            raise UnavailableError(
                f"{folder} would hold the stores' secrets, but it is not a private folder of this "
                "user. Set TMPDIR to a folder of your own, for the store and its clients."
            )
    return folder
