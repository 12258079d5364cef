"""Cuts the work of a save or a load into batches, and reports its progress."""

from collections.abc import Callable, Iterable, Iterator
from typing import TypeVar

Task = TypeVar("Task")
Progress = Callable[[int], object]  # called with the number of bytes done since the last call

MAX_BATCH_TASKS = 1024


class Tally:
    """A `Progress` that can take back what it has reported, for work that has to start over."""

    def __init__(self, progress: Progress | None = None) -> None:
        self._progress = progress
        self._done = 0

    def __call__(self, nbytes: int) -> None:
        self._done += nbytes
        if nbytes and self._progress is not None:
            self._progress(nbytes)

    def undo(self) -> None:
        self(-self._done)


def batches(
    tasks: Iterable[Task], size_of: Callable[[Task], int], limit: int
) -> Iterator[list[Task]]:
    """Group consecutive tasks, up to `limit` bytes. A larger task is a batch of its own."""
    batch: list[Task] = []
    room = limit
    for task in tasks:
        size = size_of(task)
        if batch and (size > room or len(batch) == MAX_BATCH_TASKS):
            yield batch
            batch = []
            room = limit
        batch.append(task)
        room -= size
    if batch:
        yield batch
