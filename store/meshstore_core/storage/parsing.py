"""Turns a path or a URL into the `Location` that implements it."""

import os
import re

from ..errors import InvalidTypeError, InvalidValueError
from ..messages.files import CloudSettings
from .cloud import CloudPath
from .local import LocalPath
from .location import Location

# `Path("s3://bucket")` drops one of the slashes, and must not become a folder called "s3:".
_URL = re.compile(r"(s3|gs|az)://?(.*)", re.DOTALL | re.IGNORECASE)


def location_of(path: object, settings: CloudSettings | None = None) -> Location:
    """Parse a path or URL that a user passed, without touching storage.

    Args:
        path: A path, an `s3://`, `gs://` or `az://` URL, or a `Location`.
        settings: Another process's `CloudPath.settings`, to use instead of our own. Without them,
            the keys are looked up each time that they are used.

    Raises:
        InvalidTypeError: It is neither a string nor a path.
        InvalidValueError: It is malformed, or is a URL that this installation cannot open.
    """
    if isinstance(path, Location):
        return path
    if not isinstance(path, str | bytes | os.PathLike):
        raise InvalidTypeError(f"a checkpoint's path must be a str or a Path, got {path!r:.80}")
    text = os.fsdecode(path)
    if url := _URL.fullmatch(text):
        return CloudPath.parse(url[1].lower(), url[2], settings)
    if "://" in text:  # show only the scheme, as the rest may hold a password
        raise InvalidValueError(
            f"meshstore cannot open a URL that starts with {text.partition('://')[0]!r:.40}. "
            "Use s3://, gs://, az://, or a path on a mounted file system."
        )
    if not text or "\0" in text:
        raise InvalidValueError(f"{text!r} is not a valid path")
    return LocalPath(os.path.expanduser(text))
