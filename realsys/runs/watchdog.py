"""Decides when a time without progress counts as a stall. The caller passes in the clock's time."""

import collections
import statistics
from typing import Literal

from realsys.config import RunConfig


class Watchdog:
    def __init__(self, run: RunConfig, now: float) -> None:
        self._warn_after = run.watchdog.warn_after
        # Let the timeouts of a request and of a reward expire first, since the run recovers from those.
        self._end_after = run.watchdog.end_after or max(900, 1.5 * max(run.rollout.timeout, run.rollout.reward_timeout))
        self.period = min(10.0, self._warn_after / 4, self._end_after / 4)
        self._advanced, self._warned = now, False
        self._longest_gaps = collections.deque([0.0], maxlen=10)  # the longest gap without progress in each recent step

    def advance(self, now: float, new_step: bool = False) -> None:
        self._longest_gaps[-1] = max(self._longest_gaps[-1], self.quiet_for(now))
        self._advanced, self._warned = now, False
        if new_step:
            self._longest_gaps.append(0.0)

    def quiet_for(self, now: float) -> float:
        return now - self._advanced

    def verdict(self, now: float) -> Literal["warn", "end"] | None:
        """Warn once per stall, and then end the run. A run whose steps usually have long gaps gets longer limits."""
        quiet, usual = self.quiet_for(now), statistics.median_low(list(self._longest_gaps)[:-1] or [0.0])
        if quiet >= max(self._end_after, 10 * usual):
            return "end"
        if quiet >= max(self._warn_after, 3 * usual) and not self._warned:
            self._warned = True
            return "warn"
        return None
