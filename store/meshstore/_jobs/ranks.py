"""Lets the ranks of a process group exchange small values, and raise together if one fails.

If one rank raises while the others enter a collective, they hang. To prevent that, every exchange
here is the same collective: one all-gather of `(value, error)`. A rank that has failed
sends its error in place of a value. That completes whichever exchange the others are in, and they
raise the error too.

Every rank must make the same calls in the same order, on the thread that the user called from.
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, TypeVar

import torch.distributed as dist
import xxhash

from meshstore_core.errors import InvalidTypeError, InvalidValueError, StoreError

from .gathering import all_gather, is_ours

Answer = tuple[Any, StoreError | None]  # one rank's value, or its error
Value = TypeVar("Value")
Name = TypeVar("Name")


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
        self._shared: Exception | None = None  # the last error that all ranks have heard of

    def gather(self, value: Value) -> list[Value]:
        """Return each rank's value, in rank order, or raise what a rank raised in `reporting`."""
        answers = self._exchange((value, None))
        for rank, (_, error) in enumerate(answers):
            if error is not None:
                error.args = (f"on rank {rank}: {error}",)
                self._shared = error
                raise error
        return [value for value, _ in answers]

    @contextmanager
    def reporting(self) -> Iterator[None]:
        """Wrap the work before a `gather`. If it raises here, the others' `gather` raises too."""
        try:
            yield
        except Exception as error:
            if self.size > 1 and error is not self._shared:
                self._shared = error
                if isinstance(error, StoreError) and is_ours(type(error)):
                    self._exchange((None, error))
                else:
                    self._exchange((None, StoreError(repr(error))))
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

    def check_same(self, name: str, value: object) -> None:
        """Raise on every rank unless all passed this value for the argument called `name`."""
        self.raise_unless_same(name, self.gather(value))

    def raise_unless_same(self, name: str, values: list[Any]) -> None:
        """`check_same` for values that have been gathered already."""
        for rank, value in enumerate(values):
            if value != values[0]:
                self._shared = InvalidValueError(
                    f"all ranks must pass the same {name}, but rank 0 passed {values[0]!r} and "
                    f"rank {rank} passed {value!r}"
                )
                raise self._shared

    def variants(self, values: Mapping[Name, Value]) -> dict[Name, list[tuple[list[int], Value]]]:
        """For each name that any rank has, return its distinct values, with the ranks of each.

        The values may be large, as most ranks have the same. Digests go round first, and then only
        the first rank with each value sends it, unless all have it. Equal values need equal reprs.
        """
        digests = {name: _digest(value) for name, value in values.items()}
        holders: dict[tuple[Name, bytes], list[int]] = {}
        for rank, theirs in enumerate(self.gather(digests)):
            for name_and_digest in theirs.items():
                holders.setdefault(name_and_digest, []).append(rank)
        uncommon = {name: ranks for name, ranks in holders.items() if len(ranks) < self.size}
        to_send = {
            name: values[name] for (name, _), ranks in uncommon.items() if ranks[0] == self.rank
        }
        sent = self.gather(to_send) if uncommon else []
        variants: dict[Name, list[tuple[list[int], Value]]] = {}
        for (name, _), ranks in holders.items():
            source = values if len(ranks) == self.size else sent[ranks[0]]
            variants.setdefault(name, []).append((ranks, source[name]))
        return variants

    def from_global(self, global_ranks: list[int]) -> list[int]:
        """Return the numbers in this group of those of some global ranks that belong to it."""
        members = [0] if self.group is None else dist.get_process_group_ranks(self.group)
        wanted = set(global_ranks)
        return [rank for rank, member in enumerate(members) if member in wanted]

    def _exchange(self, answer: Answer) -> list[Answer]:
        if self.group is None or self.size == 1:
            return [answer]
        return all_gather(self.group, answer)


def _digest(value: object) -> bytes:
    return xxhash.xxh3_128_digest(ascii(value).encode())
