"""Statistics that tell a change in a run's metric from its noise."""

import itertools
import math
import statistics
from typing import NamedTuple

from realsys.report.record import Line


class Series(NamedTuple):
    """A metric's finite values, and the steps that have them."""

    steps: list[int]
    values: list[float]

    @classmethod
    def of(cls, metrics: list[Line], name: str) -> "Series":
        lines = [line for line in metrics if line.get(name) is not None]
        return cls([line["step"] for line in lines], [line[name] for line in lines])

    def last(self, count: int) -> "Series":
        return Series(self.steps[-count:], self.values[-count:])

    def after(self, step: int) -> "Series":
        skipped = sum(each <= step for each in self.steps)
        return Series(self.steps[skipped:], self.values[skipped:])

    def since_above(self, level: float) -> "Series":
        """The final stretch with the largest total excess over `level`. A few values below it don't end the stretch."""
        totals = list(itertools.accumulate(value - level for value in reversed(self.values)))
        return self.last(totals.index(max(totals)) + 1)

    def since_below(self, level: float) -> "Series":
        return self.last(len(Series(self.steps, [-value for value in self.values]).since_above(-level).steps))

    @property
    def mean(self) -> float:
        return statistics.fmean(self.values)

    @property
    def span(self) -> tuple[int, int]:
        return self.steps[0], self.steps[-1]


def lower_bound(share: float, trials: float, z: float = 3.0) -> float:
    """The lower end of Wilson's interval for a share that was seen in so many independent trials."""
    if trials <= 0:
        return 0.0
    share = min(1.0, max(0.0, share))
    margin = z * math.sqrt(trials * share * (1 - share) + z * z / 4)
    return (trials * share + z * z / 2 - margin) / (trials + z * z)


def medians_at_ends(values: list[float]) -> tuple[float, float] | None:
    """The medians of the first and the last fifth, of 3 to 10 values each. None if those would overlap."""
    count = min(10, max(3, len(values) // 5))
    if len(values) < 2 * count:
        return None
    return statistics.median(values[:count]), statistics.median(values[-count:])


class Rise(NamedTuple):
    early: float  # the mean of the first third
    late: float  # the mean of the last third
    error: float  # the standard error of their difference

    @classmethod
    def of(cls, values: list[float]) -> "Rise | None":
        if (count := len(values) // 3) < 2:
            return None
        # Differences between neighbours measure the noise without the trend.
        variance = statistics.fmean((b - a) ** 2 for a, b in itertools.pairwise(values)) / 2
        return cls(statistics.fmean(values[:count]), statistics.fmean(values[-count:]), math.sqrt(2 * variance / count))

    def exceeds(self, errors: float) -> bool:
        return self.late - self.early > errors * self.error


def scatter(values: list[float]) -> float:
    """The standard deviation around a smooth trend, from second differences. A single jump does not raise it."""
    bends = [abs(a - 2 * b + c) for a, b, c in zip(values, values[1:], values[2:], strict=False)]
    return statistics.median(bends) / statistics.NormalDist().inv_cdf(0.75) / math.sqrt(6)
