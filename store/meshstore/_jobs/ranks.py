"""Lets the ranks of a process group exchange small values, and raise together if one fails.

If one rank raises while the others enter a collective, they hang. To prevent that, every exchange
here is the same collective: one all-gather of `(value, pickled error)`. A rank that has failed
sends its error in place of a value. That completes whichever exchange the others are in, and they
raise the error too.

Every rank must make the same calls in the same order, on the thread that the user called from.
"""

import pickle
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import torch.distributed as dist

from meshstore_core.errors import InvalidTypeError, StoreError

from .._dtensor.modes import plain_torch

Value = TypeVar("Value")


class Ranks:
    """The ranks of `group`, or of the default group. With neither, this process is the only one."""

    def __init__(self, group: dist.ProcessGroup | None = None) -> None:
        if group is not None and not isinstance(group, dist.ProcessGroup):
            raise InvalidTypeError(
                f"group must be a process group that this rank is in, or None; got {group!r:.80}"
            )
        self.group = dist.group.WORLD if group is None else group
        self.rank: int = 0 if self.group is None else self.group.rank()
        self.size: int = 1 if self.group is None else self.group.size()

    def gather(self, value: Value) -> list[Value]:
        """Return each rank's value, in rank order, or raise what a rank raised in `reporting`."""
        answers = self._exchange((value, None))
        for rank, (_, failure) in enumerate(answers):
            if failure is not None:
                error: StoreError = pickle.loads(failure)
                error.args = (f"on rank {rank}: {error}",)
                raise error
        return [value for value, _ in answers]

    @contextmanager
    def reporting(self) -> Iterator[None]:
        """Wrap the work before a `gather`. If it raises here, the others' `gather` raises too."""
        try:
            yield
        except Exception as error:
            if self.size > 1:
                # Only our own errors are sure to unpickle.
                portable = error if isinstance(error, StoreError) else StoreError(repr(error))
                self._exchange((None, pickle.dumps(portable)))
            raise

    @contextmanager
    def together(self) -> Iterator[None]:
        """Wait at the end of the block for all ranks. If the block raises on any, all raise."""
        with self.reporting():
            yield
        self.gather(None)

    def each(self, work: Callable[[], Value]) -> list[Value]:
        """Call `work` on every rank, and gather the results. If any raises, all do."""
        with self.reporting():
            value = work()
        return self.gather(value)

    def first(self, work: Callable[[], Value]) -> Value:
        """Call `work` on rank 0 alone. All ranks get its result, or its error."""
        results: list[Any] = self.each(lambda: None if self.rank else work())
        result: Value = results[0]
        return result

    def _exchange(self, answer: tuple[Any, bytes | None]) -> list[tuple[Any, bytes | None]]:
        answers = [answer] * self.size
        if self.size > 1:
            with plain_torch():
                dist.all_gather_object(answers, answer, group=self.group)
        return answers
