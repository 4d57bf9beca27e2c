"""The two rules that bound staleness: how many groups may start, and which ones a step may take.

A run's `Dispatcher` and the library's `RolloutBuffer` each keep a `Gate`.
"""

import math
from collections import Counter
from collections.abc import Hashable, Iterable
from dataclasses import dataclass
from typing import Any

_UNLIMITED = 1 << 62


@dataclass(frozen=True)
class Limits:
    batch_size: int
    max_staleness: int
    max_concurrent: int | None = None
    steps: int | None = None

    @property
    def horizon(self) -> int:
        """The most groups that can be running or finished, and not yet taken by a step."""
        return (self.max_staleness + 1) * self.batch_size

    @property
    def window(self) -> int:
        """The most groups that can be running at once."""
        return min(self.max_concurrent or _UNLIMITED, self.horizon)

    def due(self, version: int) -> int:
        """The last step that may train a token of this version."""
        return version + 1 + self.max_staleness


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


class Gate:
    """Counts the open leases by the step at which they are due, so that neither rule needs a pass over them."""

    def __init__(self, limits: Limits) -> None:
        self.limits = limits
        self._running, self._finished = Counter[int](), Counter[int]()

    @property
    def running(self) -> int:
        return self._running.total()

    @property
    def finished(self) -> int:
        return self._finished.total()

    def count(self, lease: Lease, change: int) -> None:
        """Add a lease with 1, or remove it with -1. Remove it while its `due` or `finished` changes."""
        add_count(self._finished if lease.finished else self._running, lease.due, change)

    def capacity(self, version: int, taken: int, lookahead: int = _UNLIMITED) -> int:
        """How many new groups may start at `version`, when steps have taken `taken` groups in all.

        With a `lookahead` below `max_staleness` fewer start, but a slow one still has until the bound to finish.
        """
        limits, running = self.limits, self.running
        last_step = min(limits.due(version), version + 1 + lookahead, limits.steps or _UNLIMITED)
        room = last_step * limits.batch_size - taken - self.finished - running
        return max(0, min(room, (limits.max_concurrent or _UNLIMITED) - running))

    def may_take(self, step: int, size: int) -> bool:
        """Whether, once the `size` finished groups due soonest are taken, every other can still be trained in time."""
        running, finished = self._running, self._finished
        wanted, left = size, 0
        for due in sorted(running.keys() | finished.keys()):
            taken = min(wanted, finished[due])
            wanted, left = wanted - taken, left + running[due] + finished[due] - taken
            if left and left > (due - step) * size:
                return False
        return not wanted

    def soonest_are_finished(self, size: int) -> bool:
        """Whether `size` finished groups are due no later than any running one, so that waiting can't help."""
        first_running = min(self._running, default=math.inf)
        return sum(number for due, number in self._finished.items() if due <= first_running) >= size


def due_soonest(size: int, leases: Iterable[Lease]) -> list[Lease]:
    return sorted((lease for lease in leases if lease.finished), key=lambda lease: (lease.due, lease.position))[:size]


def add_count(counts: Counter[Any], key: Hashable, change: int) -> None:
    """A count of zero is left out, so that steps that are past and workers that have gone don't pile up."""
    if count := counts.pop(key, 0) + change:
        counts[key] = count
