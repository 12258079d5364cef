"""What a group reports: plain records."""

from dataclasses import dataclass
from statistics import median
from typing import Literal, NamedTuple


class Reference(NamedTuple):
    """What a row is held against. Its samples alternate with the row's."""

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

    @property
    def median(self) -> float:
        return median(self.samples)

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
