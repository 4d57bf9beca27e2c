"""RolloutEngine's rows, from submission to a batch. It does no I/O.

A run uses `dispatch.dispatcher` instead. Both take their rules from `dispatch.gate` and `dispatch.failures`, but here
the user's loop sets the version, and may take any number of groups at each.
"""

import collections
import itertools
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from realsys.dispatch.failures import Streaks, may_retry
from realsys.dispatch.gate import Gate, Lease, Limits, due_soonest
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
    def __init__(self, limits: Limits) -> None:
        self.limits, self._gate = limits, Gate(limits)
        self.version = self.taken = 0
        self.waiting: collections.deque[BufferedRow] = collections.deque()
        self.leases: dict[BufferedRow, Lease] = {}  # the rows that are running or finished
        self.given_up = 0  # rows that used up their attempts since the last batch
        self.streaks = Streaks(limits.window)
        self._positions = itertools.count()
        # `take` is called after every group, so it must not scan the leases just to wait.
        self._unreviewed: list[BufferedRow] = []
        self._reviewed_for: tuple[int, Filter | None] | None = None  # the version and filter of the last review

    @property
    def capacity(self) -> int:
        """How many more groups may start."""
        return self._gate.capacity(self.version, self.taken)

    @property
    def running(self) -> int:
        return self._gate.running

    def catch_up(self) -> None:
        """Count one batch as taken for each earlier version, as a loop that resumes from a checkpoint has."""
        self.taken = max(self.taken, self.version * self.limits.batch_size)

    def add(self, data: Any, workflow: Workflow) -> None:
        self.waiting.append(BufferedRow(data, workflow, next(self._positions)))

    def admit(self) -> list[BufferedRow]:
        entries = [self.waiting.popleft() for _ in range(min(self.capacity, len(self.waiting)))]
        for entry in entries:
            due = self.limits.due(self.version)
            self.leases[entry] = Lease(str(entry.position), entry.position, self.version, due, None, None)
            self._gate.count(self.leases[entry], 1)
        return entries

    def hand_in(self, entry: BufferedRow, group: Group) -> None:
        lease, report = self.leases[entry], group.report()
        if report["outcome"] == "rejected":
            self._reject(entry)
        elif report["outcome"] == "failed":
            self._fail(entry, report["error"])
        elif (oldest := report["oldest"]) is not None and self.limits.due(oldest) <= lease.version:
            self._fail(entry, f"its tokens are of version {oldest}, and the engine was at {lease.version} already")
        else:
            self._gate.count(lease, -1)
            entry.episodes, lease.finished, self.streaks.failures = group.episodes, True, 0
            lease.due = lease.due if oldest is None else self.limits.due(oldest)
            self._gate.count(lease, 1)
            self._unreviewed.append(entry)

    def put_back(self, entry: BufferedRow) -> None:
        """Requeue a running row without counting a failed attempt."""
        self._requeue(entry)

    def take(self, count: int, should_accept: Filter | None) -> list[list[Episode]] | None:
        """`count` groups for the next training step, or None if the step has to wait."""
        self._review(should_accept)
        # When `count` is not the batch size, `may_take` may never hold.
        if not (self._gate.may_take(self.version + 1, count) or self._gate.soonest_are_finished(count)):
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

    def _remove(self, entry: BufferedRow) -> None:
        self._gate.count(self.leases.pop(entry), -1)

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
        if may_retry(entry.attempts):
            self._requeue(entry)
        else:
            self._remove(entry)
            self.given_up += 1

    def _requeue(self, entry: BufferedRow) -> None:
        self._remove(entry)
        entry.episodes, entry.passed = None, []
        self.waiting.appendleft(entry)
