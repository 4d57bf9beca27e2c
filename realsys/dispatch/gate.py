"""The two rules that bound staleness: how many groups may start, and which ones a step may take."""

from collections import Counter
from collections.abc import Hashable, Iterable
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Limits:
    batch_size: int
    max_staleness: int
    max_concurrent: int | None = None
    steps: int | None = None

    @property
    def window(self) -> int:
        """The most groups that can be running at once."""
        return min(self.max_concurrent or 1 << 62, (self.max_staleness + 1) * self.batch_size)


@dataclass(slots=True)
class Lease:
    id: str
    position: int  # in the ledger
    version: int  # none of the group's tokens may come from an older version
    due: int  # the last step that may train it
    worker: Any  # `worker` and `server` are keys, of whatever type the caller uses
    server: Any
    finished: bool = False
    tokens: int = 0  # once it is finished


def capacity(limits: Limits, version: int, accepted: int, running: int) -> int:
    """How many new groups may start. `accepted` counts every group kept so far, trained ones too."""
    horizon = min(limits.max_staleness + version + 1, limits.steps or 1 << 62)
    return max(0, min(limits.window - running, horizon * limits.batch_size - accepted - running))


def may_take(step: int, size: int, running: Counter[int], finished: Counter[int]) -> bool:
    """Whether, once the `size` finished groups due soonest are taken, every other can still be trained in time.

    `running` and `finished` count groups by the step at which they are due, which keeps this check cheap.
    """
    wanted, left = size, 0
    for due in sorted(running.keys() | finished.keys()):
        taken = min(wanted, finished[due])
        wanted, left = wanted - taken, left + running[due] + finished[due] - taken
        if left and left > (due - step) * size:
            return False
    return not wanted


def due_soonest(size: int, leases: Iterable[Lease]) -> list[Lease]:
    return sorted((lease for lease in leases if lease.finished), key=lambda lease: (lease.due, lease.position))[:size]


def add_count(counts: Counter[Any], key: Hashable, change: int) -> None:
    """A count of zero is left out, so that steps that are past and workers that have gone don't pile up."""
    if count := counts.pop(key, 0) + change:
        counts[key] = count
