"""RolloutEngine's rows, from submission to a batch. It does no I/O.

A run uses `dispatch.dispatcher` instead. Both take their rules from `dispatch.gate` and `dispatch.failures`, but here
the user's loop sets the version, and may take any number of groups at each.
"""

import collections
import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from realsys.dispatch.failures import MAX_ATTEMPTS, Streaks
from realsys.dispatch.gate import Lease, add_count, due_soonest, may_take
from realsys.errors import RealsysError
from realsys.rollout.episode import Episode, Workflow
from realsys.rollout.group import Group

Filter = Callable[[list[Episode]], bool]


class RolloutFailed(RealsysError):
    pass


@dataclass(eq=False)
class BufferedRow:
    data: Any
    workflow: Workflow
    position: int
    attempts: int = 0
    episodes: list[Episode] | None = None
    passed: list[Filter | None] = field(default_factory=list)  # the filters that have accepted its episodes


class RolloutBuffer:
    def __init__(self, batch_size: int, max_staleness: int, max_concurrent: int) -> None:
        self.batch_size, self.max_staleness, self.max_concurrent = batch_size, max_staleness, max_concurrent
        self.version = self.taken = self.running = 0
        self.waiting: collections.deque[BufferedRow] = collections.deque()
        self.leases: dict[BufferedRow, Lease] = {}  # the rows that are running or finished
        self.given_up = 0  # rows that used up their attempts since the last batch
        self.streaks = Streaks(min(self.window, max_concurrent))
        self._positions = itertools.count()
        # Leases counted by due step. `take` is called after every group, so it must not scan the leases just to wait.
        self._running_by_due, self._finished_by_due = collections.Counter[int](), collections.Counter[int]()
        self._unreviewed: list[BufferedRow] = []
        self._reviewed_for: tuple[int, Filter | None] | None = None  # the version and filter of the last review

    @property
    def capacity(self) -> int:
        """How many more groups may start."""
        room = (self.max_staleness + self.version + 1) * self.batch_size - self.taken - len(self.leases)
        return max(0, min(self.max_concurrent - self.running, room))

    @property
    def window(self) -> int:
        return (self.max_staleness + 1) * self.batch_size

    def catch_up(self) -> None:
        """Count one batch as taken for each earlier version, as a loop that resumes from a checkpoint has."""
        self.taken = max(self.taken, self.version * self.batch_size)

    def add(self, data: Any, workflow: Workflow) -> None:
        self.waiting.append(BufferedRow(data, workflow, next(self._positions)))

    def admit(self) -> list[BufferedRow]:
        entries = [self.waiting.popleft() for _ in range(min(self.capacity, len(self.waiting)))]
        for entry in entries:
            due = self.version + 1 + self.max_staleness
            self.leases[entry] = Lease(str(entry.position), entry.position, self.version, due, None, None)
            self._count(entry, 1)
        self.running += len(entries)
        return entries

    def hand_in(self, entry: BufferedRow, group: Group) -> None:
        lease, report = self.leases[entry], group.report()
        self.running -= 1
        if report["outcome"] == "rejected":
            self._reject(entry)
        elif report["outcome"] == "failed":
            self._fail(entry, report["error"])
        elif (oldest := report["oldest"]) is not None and oldest < lease.version - self.max_staleness:
            self._fail(entry, f"its tokens are of version {oldest}, and the engine was at {lease.version} already")
        else:
            self._count(entry, -1)
            entry.episodes, lease.finished, self.streaks.failures = group.episodes, True, 0
            lease.due = lease.due if oldest is None else oldest + 1 + self.max_staleness
            self._count(entry, 1)
            self._unreviewed.append(entry)

    def put_back(self, entry: BufferedRow) -> None:
        """Requeue a running row without counting a failed attempt."""
        self.running -= 1
        self._requeue(entry)

    def take(self, count: int, should_accept: Filter | None) -> list[list[Episode]] | None:
        """`count` groups for the next training step, or None if the step has to wait."""
        self._review(should_accept)
        ready = may_take(self.version + 1, count, self._running_by_due, self._finished_by_due)
        if not (ready or self._soonest_are_finished(count)):
            self._raise_if_failing()
            return None
        chosen, entries = due_soonest(count, self.leases.values()), {entry.position: entry for entry in self.leases}
        for lease in chosen:
            self._remove(entries[lease.position])
        self.taken, self.given_up = self.taken + count, 0
        return [entries[position].episodes or [] for position in sorted(lease.position for lease in chosen)]

    def _review(self, should_accept: Filter | None) -> None:
        """Requeue the finished groups that are too stale, and reject those that the filter refuses."""
        unchanged = self._reviewed_for == (self.version, should_accept)
        entries = self._unreviewed if unchanged else list(self.leases)
        self._unreviewed = []
        self._reviewed_for = None  # if the filter raises, the next call reviews every group
        for entry in entries:
            if entry.episodes and self.leases[entry].due <= self.version:  # the loop skipped a batch, so it is stale
                self._requeue(entry)
            elif entry.episodes and should_accept not in entry.passed:
                if not should_accept or should_accept(entry.episodes):
                    entry.passed, self.streaks.rejections = [should_accept], 0
                else:
                    self._reject(entry)
        self._reviewed_for = self.version, should_accept

    def _soonest_are_finished(self, count: int) -> bool:
        """Whether `count` finished groups are due no later than any running one, so that waiting can't help.

        This matters when `count` is not the batch size, since `may_take` may then never hold.
        """
        first_running = min(self._running_by_due, default=math.inf)
        return sum(number for due, number in self._finished_by_due.items() if due <= first_running) >= count

    def _count(self, entry: BufferedRow, change: int) -> None:
        lease = self.leases[entry]
        add_count(self._finished_by_due if lease.finished else self._running_by_due, lease.due, change)

    def _remove(self, entry: BufferedRow) -> None:
        self._count(entry, -1)
        del self.leases[entry]

    def _raise_if_failing(self) -> None:
        if verdict := self.streaks.verdict():
            self.streaks.failures = self.streaks.rejections = 0
            raise RolloutFailed(verdict)

    def _reject(self, entry: BufferedRow) -> None:
        self._remove(entry)
        self.streaks.rejections += 1

    def _fail(self, entry: BufferedRow, error: str | None) -> None:
        entry.attempts += 1
        self.streaks.fail(error)
        if entry.attempts < MAX_ATTEMPTS:
            self._requeue(entry)
        else:
            self._remove(entry)
            self.given_up += 1

    def _requeue(self, entry: BufferedRow) -> None:
        self._remove(entry)
        entry.episodes, entry.passed = None, []
        self.waiting.appendleft(entry)
