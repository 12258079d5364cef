"""Defines `Location`: a file or folder, on a mounted disk or in object storage.

It offers only what both kinds of storage can do: inspect, list, read a range, write a file from
start to end, and delete. It has no rename, so each kind makes a save atomic in its own way.

Every method that touches storage blocks, and fails with an `OSError` whose `errno` says why.
"""

import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import PurePosixPath
from typing import Literal, Protocol, TypeVar

Task = TypeVar("Task")
Result = TypeVar("Result")

MAX_REQUESTS = 16  # how many requests `for_each` has in flight


@dataclass(frozen=True, slots=True)
class Info:
    """What storage reports about a file or folder."""

    kind: Literal["file", "folder", "other"]
    size: int = 0
    tag: str = ""  # changes when a file is written or replaced
    generation: str | None = None  # what GCS wants in place of the tag, for a conditional write
    # Seconds since the epoch, by the storage's clock, or 0 for a folder in a bucket. It is not
    # compared, because a server may round it differently in different replies.
    modified: float = field(default=0.0, compare=False)


class FileWriter(Protocol):
    """Writes one file from start to end. End it with `finish` or with `abort`."""

    def write(self, data: memoryview) -> None:
        """Append data. The caller may reuse the buffer afterwards."""

    def finish(self) -> None:
        """Return once the file is durable."""

    def abort(self) -> None:
        """Abandon the file. It may follow a failed `finish`, and never raises."""

    def interrupt(self) -> None:
        """Make a `write` or `finish` that waits for the network on another thread fail now."""


class Location(ABC):
    """A path or a URL. Like a `Path`, it has `/`, `parent` and `name`, and compares by its text."""

    is_remote: bool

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

    def __repr__(self) -> str:
        return f"Location({str(self)!r})"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Location) and str(self) == str(other)

    def __hash__(self) -> int:
        return hash(str(self))

    # Storage

    @abstractmethod
    def info(self) -> Info | None:
        """Describe what is here, or return None if nothing is. Links are followed."""

    @abstractmethod
    def children(self) -> dict[str, Info]:
        """List a folder by name. A missing folder is empty, and the tags may be left out."""

    @abstractmethod
    def names(self) -> list[str]:
        """Return the sorted names in a folder, with no request or `stat` for each."""

    @abstractmethod
    def read_into(self, offset: int, buffers: Sequence[memoryview], tag: str | None = None) -> int:
        """Fill the buffers in order, starting at `offset`, and return the bytes read.

        That is fewer than the buffers hold only at the end of the file. With a `tag`, the read
        fails unless the file's `Info` still has that tag.
        """

    @abstractmethod
    def writer(self, size: int) -> FileWriter:
        """Start writing a file of this size.

        On a disk the file must already exist, empty. The caller of a save creates it, so a volume
        that can open it knows that it sees the same file system.
        """

    @abstractmethod
    def put(self, data: bytes) -> None:
        """Write or replace a small file atomically, and return once it is durable.

        Missing parent folders are made. On a disk, a process that is killed in here may leave a
        hidden file beside it, which `local.is_temporary` recognises.
        """

    @abstractmethod
    def create(self, data: bytes) -> bool:
        """Like `put`, but if a file is already here, leave it alone and return False.

        Of several processes that try at once, exactly one gets True, whatever data they pass.
        """

    @abstractmethod
    def delete(self) -> None:
        """Delete a file durably. It is not an error if the file is missing."""

    def held(self) -> "Location":
        """Return a location that keeps reading this file even if another replaces it.

        Object storage cannot do that, so there it returns the location itself.
        """
        return self

    def exists(self) -> bool:
        return self.info() is not None

    def is_dir(self) -> bool:
        return (info := self.info()) is not None and info.kind == "folder"


def for_each(where: Location, work: Callable[[Task], Result], tasks: list[Task]) -> list[Result]:
    """Run `work` on each task, and return the results in order.

    It is meant for tasks that make a few small requests each. They run on threads if `where` is
    remote, to hide the latency, and one after another if not.
    """
    if not where.is_remote or len(tasks) < 2:
        return list(map(work, tasks))
    results: dict[int, Result] = {}
    errors: dict[int, BaseException] = {}
    remaining = iter(range(len(tasks)))

    def drain() -> None:
        while not errors and (index := next(remaining, None)) is not None:
            try:
                results[index] = work(tasks[index])
            except BaseException as error:
                errors[index] = error

    # An executor would refuse work after the main thread has ended, when a last save may run.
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
    return [results[number] for number in range(len(tasks))]
