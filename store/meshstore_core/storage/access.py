"""Decides which files a volume opens for a client.

A volume runs as the store's owner, and its clients name the files. In a store that a job started
for itself, both are the same user, so the volume opens any path, with the client's cloud keys.

A standing store serves whoever has its secret. Its volumes open only what lies below the places
that their operator has allowed, and the client reads or writes all else itself. The invariant is
that the name which was checked is the file which is opened:

- On a disk, the volume walks the path one name at a time and follows no symbolic link, so a link
  that is swapped in after the check fails the open. Clients resolve links before they ask.
- In a bucket, it uses its own endpoint and keys. A client's settings could name another server, or
  a file to send there as a token.
"""

import errno
import os
import re
import stat
from collections.abc import Iterable

from ..errors import InvalidValueError
from ..messages.files import CloudSettings
from .local import LocalPath
from .location import Location
from .parsing import location_of

_MAY_BE_DECODED = re.compile(r"[%\\]")  # a server or a proxy could turn these into "../"


def checked_place(text: str) -> str:
    """Return a folder or a bucket's URL that the operator allows, as clients will spell it."""
    place = location_of(text)
    if place.is_remote:
        return str(place)
    folder = os.path.realpath(str(place))
    if not os.path.isdir(folder) or not folder.isprintable():
        raise InvalidValueError(f"cannot allow {text!r}: it is not a folder, or a bucket's URL")
    return folder


def is_allowed(file: Location, allowed: Iterable[str]) -> bool:
    """Whether a file's name lies below one of the places. It does not touch storage."""
    name = str(file)
    if ".." in name.split("/") or (file.is_remote and _MAY_BE_DECODED.search(name)):
        return False
    return any(name.startswith(place.rstrip("/") + "/") for place in allowed)


def for_client(
    path: str, settings: CloudSettings | None, allowed: tuple[str, ...] | None
) -> Location:
    """Return the file that a client names, to be read or written. See `VolumeInfo.allowed`.

    Raises:
        InvalidValueError: It is not allowed. The error is the same whether or not it exists.
    """
    if allowed is None:
        return location_of(path, settings)
    file = location_of(path)
    if not is_allowed(file, allowed):
        raise InvalidValueError("the store's operator has not allowed that place")
    return file if file.is_remote else _PathWithoutLinks(str(file))


class _PathWithoutLinks(LocalPath):
    """A regular file that is reached through no symbolic link, and has no other name."""

    def _open(self, flags: int) -> int:
        folder = os.open("/", os.O_PATH)
        try:
            for name in self.path.parent.parts[1:]:
                inner = os.open(name, os.O_PATH | os.O_DIRECTORY | os.O_NOFOLLOW, dir_fd=folder)
                os.close(folder)
                folder = inner
            fd = os.open(self.path.name, flags | os.O_NOFOLLOW, dir_fd=folder)
        finally:
            os.close(folder)
        status = os.fstat(fd)
        if not stat.S_ISREG(status.st_mode) or status.st_nlink > 1:
            os.close(fd)
            raise OSError(errno.EPERM, "it is a hard link, or not a regular file")
        return fd
