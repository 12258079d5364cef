"""What a group reports: plain records."""

from dataclasses import dataclass
from math import ceil
from statistics import median
from typing import Literal, NamedTuple


class Reference(NamedTuple):
    """What a row is compared with. Its samples alternate with the row's."""

    name: str
    samples: list[float]


@dataclass(frozen=True)
class Row:
    workload: str
    samples: list[float]
    nbytes: int = 0  # moved in each sample
    reference: Reference | None = None
    target: float | None = None  # the highest `ratio` allowed or, with no reference, `median`
    unit: Literal["s", "MB"] = "s"
    curve: str | None = None  # the line of the plot by size that it is a point of

    @property
    def median(self) -> float:
        return median(self.samples)

    @property
    def p99(self) -> float:
        """By nearest rank, so with under 100 samples it is the worst one."""
        return sorted(self.samples)[ceil(0.99 * len(self.samples)) - 1]

    @property
    def gb_per_second(self) -> float | None:
        return self.nbytes / self.median / 1e9 if self.nbytes else None

    @property
    def ratio(self) -> float | None:
        return self.median / median(self.reference.samples) if self.reference else None

    @property
    def met(self) -> bool | None:
        if self.target is None:
            return None
        return (self.median if self.ratio is None else self.ratio) <= self.target


@dataclass(frozen=True)
class Skipped:
    workload: str
    reason: str


Result = Row | Skipped


class WrongValuesError(Exception):
    """A store returned something other than what was put, so its times mean nothing."""
