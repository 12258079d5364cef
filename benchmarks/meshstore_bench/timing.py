"""Taking samples. A trial times its own critical part, and prepares and checks outside it."""

from collections.abc import Awaitable, Callable
from time import perf_counter
from typing import Any, NamedTuple

from .rows import Reference

Trial = Callable[[], Awaitable[float]]  # returns seconds
Interval = tuple[float, float]  # on the monotonic clock, which a host's processes share


class Yardstick(NamedTuple):
    """A reference that is yet to be measured."""

    name: str
    trial: Trial


class Stopwatch:
    seconds: float

    def __enter__(self) -> "Stopwatch":
        self._start = perf_counter()
        return self

    def __exit__(self, *_: object) -> None:
        self.seconds = perf_counter() - self._start


async def interleave(
    workload: Trial, yardstick: Yardstick, rounds: int, *, warm_ups: int = 3
) -> tuple[list[float], Reference]:
    """Sample the two in turn, so that a noisy machine slows both alike."""
    samples, reference = [], []
    for _ in range(warm_ups + rounds):
        reference.append(await yardstick.trial())
        samples.append(await workload())
    return samples[warm_ups:], Reference(yardstick.name, reference[warm_ups:])


def first_start_to_last_end(intervals: Any) -> float:
    """The seconds that a mesh took, from the `Interval` that each of its ranks returned."""
    starts, ends = zip(*intervals.values(), strict=True)
    return float(max(ends) - min(starts))
