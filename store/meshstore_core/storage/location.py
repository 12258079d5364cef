"""`Location`: a file or folder, on a mounted disk or in object storage.

It offers only what both can do: look, list, read a range, write a file from start to end, and
delete. There is no rename, so each of the two makes a save atomic in its own way.

Every method that touches storage blocks, and fails with an `OSError` whose `errno` says why.
"""

import os
import re
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from pathlib import PurePosixPath
from typing import Literal, NamedTuple, Protocol, TypeVar

from ..errors import InvalidTypeError, InvalidValueError

Task = TypeVar("Task")
Result = TypeVar("Result")

CLOUD_SCHEMES = ("s3", "gs", "az")
MAX_REQUESTS = 16  # small ones in flight, for `for_each`

# `Path("s3://bucket")` drops one of the slashes, and must not become a folder called "s3:".
_URL = re.compile(rf"({'|'.join(CLOUD_SCHEMES)})://?(.*)", re.DOTALL | re.IGNORECASE)


class Info(NamedTuple):
    kind: Literal["file", "folder", "other"]
    size: int = 0
    tag: str = ""  # changes when a file is written or replaced
    generation: str | None = None  # what GCS wants in place of the tag, for a conditional write


class FileWriter(Protocol):
    """Writes one file from start to end. It ends with `finish` or with `abort`."""

    def write(self, data: memoryview) -> None:
        """Append. The caller may reuse `data` afterwards."""

    def finish(self) -> None:
        """Return once the file is durable."""

    def abort(self) -> None:
        """Give up, also after `finish` has failed. It does not raise."""

    def interrupt(self) -> None:
        """From another thread: have a `write` or `finish` that waits for the network fail now."""


class Location(ABC):
    """A path or a URL. Like a `Path`, it has `/`, `parent` and `name`, and compares by its text."""

    is_remote: bool

    @staticmethod
    def of(path: object, settings: Mapping[str, str] | None = None) -> "Location":
        """From what a user passed. It touches no storage.

        Args:
            path: A path, an `s3://`, `gs://` or `az://` URL, or a `Location`.
            settings: Another process's `Location.settings`, to use in place of the variables in
                this process's environment.

        Raises:
            InvalidTypeError: It is neither text nor a path.
            InvalidValueError: It is malformed, or a URL that this installation cannot open.
        """
        from .cloud import CloudPath  # both derive from this class
        from .local import LocalPath

        if isinstance(path, Location):
            return path
        if not isinstance(path, str | bytes | os.PathLike):
            raise InvalidTypeError(f"a checkpoint's path must be a str or a Path, got {path!r:.80}")
        text = os.fsdecode(path)
        if url := _URL.fullmatch(text):
            return CloudPath.parse(url[1].lower(), url[2], settings)
        if "://" in text:  # the rest may hold a password
            raise InvalidValueError(
                f"a URL that starts with {text.partition('://')[0]!r:.40} is no path that "
                "meshstore can open. Use s3://, gs://, az://, or a mounted file system."
            )
        if not text or "\0" in text:
            raise InvalidValueError(f"{text!r} is no path on a mounted file system")
        return LocalPath(os.path.expanduser(text))

    # Names

    @abstractmethod
    def __str__(self) -> str: ...

    @abstractmethod
    def __truediv__(self, name: str) -> "Location": ...

    @property
    @abstractmethod
    def parent(self) -> "Location": ...

    @property
    def name(self) -> str:
        return str(self).rpartition("/")[2]

    @property
    def suffix(self) -> str:
        return PurePosixPath(self.name).suffix

    @property
    def settings(self) -> Mapping[str, str]:
        """What another process needs to reach it as this one does. They may be secret."""
        return {}

    def __repr__(self) -> str:
        return f"Location({str(self)!r})"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Location) and str(self) == str(other)

    def __hash__(self) -> int:
        return hash(str(self))

    # Storage

    @abstractmethod
    def info(self) -> Info | None:
        """None if nothing is there. Links are followed."""

    @abstractmethod
    def children(self) -> dict[str, Info]:
        """What a folder holds, by name; nothing if it is missing. The tags may be left out."""

    @abstractmethod
    def read_into(self, offset: int, buffers: Sequence[memoryview], tag: str | None = None) -> int:
        """Fill the buffers in turn, and return the bytes read: fewer only at the file's end.

        With a `tag`, it fails unless the file still has it.
        """

    @abstractmethod
    def writer(self, size: int) -> FileWriter:
        """For a file of this size.

        On a disk the file must exist, empty. That shows a volume that it sees the caller's disk.
        """

    @abstractmethod
    def put(self, data: bytes) -> None:
        """Write a small file, and return once it is durable."""

    @abstractmethod
    def delete(self) -> None:
        """Delete a file for good. It is no error if it is missing."""

    def held(self) -> "Location":
        """The same file, which goes on being read as it is now, if its storage allows that."""
        return self

    def exists(self) -> bool:
        return self.info() is not None

    def is_dir(self) -> bool:
        return (info := self.info()) is not None and info.kind == "folder"


def for_each(where: Location, work: Callable[[Task], Result], tasks: list[Task]) -> list[Result]:
    """Do tasks that each make a few small requests: side by side where those take long."""
    if not where.is_remote or len(tasks) < 2:
        return list(map(work, tasks))
    results: dict[int, Result] = {}
    errors: dict[int, BaseException] = {}
    remaining = iter(range(len(tasks)))

    def drain() -> None:
        while not errors and (at := next(remaining, None)) is not None:
            try:
                results[at] = work(tasks[at])
            except BaseException as error:
                errors[at] = error

    # No executor: those refuse work once `main` has returned, and a last save may run then.
    count = min(len(tasks), MAX_REQUESTS)
    threads = [threading.Thread(target=drain, daemon=True) for _ in range(count)]
    try:
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
    except BaseException as interruption:
        errors[-1] = interruption
    if errors:
        raise errors[min(errors)]
    return [results[at] for at in range(len(tasks))]
