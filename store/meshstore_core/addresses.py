"""How another job finds a store: as text, or by a file that only this user can read.

The store's owner locks its file while it lives, so a file that a killed store left is known stale.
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

from .errors import InvalidValueError, UnavailableError
from .messages.records import PROTOCOL, Address

SCHEME = "meshstore://"
MAX_TEXT = 16_384

_SECRET_LIKE = re.compile(r"[\w-]{64,}")  # a mangled address still has its secret


def to_text(address: Address) -> str:
    return SCHEME + base64.urlsafe_b64encode(msgpack.encode(address)).decode().rstrip("=")


def parse(address: str) -> Address:
    """From its text, or from the path of a file with its text."""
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
                f"({getattr(error, 'strerror', error)}). `meshstore serve` names its file, and "
                "ts.address() gives the text."
            ) from None
    with contextlib.suppress(ValueError, DecodeError):
        if text.startswith(SCHEME):
            return msgpack.decode(
                base64.urlsafe_b64decode(text[len(SCHEME) :] + "=="), type=Address
            )
    raise InvalidValueError(f"{origin} is cut short or is no store's; copy the whole {SCHEME} text")


def file_named_by(address: str) -> Path | None:
    """The file that `parse` reads, if there is one that can be read again, as a pipe cannot."""
    text = _trimmed(address)
    if text.startswith(SCHEME):
        return None
    path = os.path.abspath(os.path.expanduser(text))  # a link may lead elsewhere next time
    return Path(path) if os.path.isfile(path) and not path.startswith("/dev/fd/") else None


def _trimmed(address: str) -> str:
    return address.lstrip("\ufeff").strip()


def check_protocol(address: Address) -> None:
    """A standing store may outlive an upgrade of its clients, or the other way round."""
    if address.protocol != PROTOCOL:
        age = "a newer" if address.protocol > PROTOCOL else "an older"
        raise UnavailableError(
            f"store {address.name!r} runs {age} meshstore, with another protocol; install the "
            "same version on both sides"
        )


def file_of(address: Address) -> Path:
    return _folder() / f"{address.controller.unix}.address"


def publish(address: Address) -> int:
    """Returns a descriptor to keep open until `withdraw`."""
    running()  # sweeps
    fd, draft = tempfile.mkstemp(dir=_folder(create=True))
    fcntl.flock(fd, fcntl.LOCK_EX)
    os.write(fd, to_text(address).encode() + b"\n")
    os.rename(draft, file_of(address))
    return fd


def withdraw(address: Address, fd: int) -> None:
    file_of(address).unlink(missing_ok=True)
    os.close(fd)


def running() -> list[Address]:
    """This user's stores on this host."""
    found = []
    for path in sorted(_folder().glob("*.address")):
        with contextlib.suppress(OSError, InvalidValueError), open(path) as file:
            try:
                fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
            except BlockingIOError:
                found.append(parse(file.read(MAX_TEXT)))
            else:
                path.unlink()
    return found


def is_running(address: Address) -> bool:
    """Whether this host has a live file for it. An address needs none to be of use."""
    try:
        return any(each.secret == address.secret for each in running())
    except UnavailableError:
        return False


def _folder(create: bool = False) -> Path:
    folder = Path(tempfile.gettempdir(), f"meshstore-{os.geteuid()}")
    if create:
        folder.mkdir(mode=0o700, exist_ok=True)
    with contextlib.suppress(FileNotFoundError):
        found = folder.lstat()
        if not stat.S_ISDIR(found.st_mode) or found.st_uid != os.geteuid() or found.st_mode & 0o077:
            raise UnavailableError(
                f"{folder} would hold the stores' secrets, but is not this user's alone; "
                "remove it, or set TMPDIR"
            )
    return folder
