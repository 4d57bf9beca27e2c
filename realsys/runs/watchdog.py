"""When a quiet spell is a stall. The caller brings the time."""

import collections
import statistics
from typing import Literal

from realsys.config import RunConfig


class Watchdog:
    def __init__(self, run: RunConfig, now: float) -> None:
        self._warn_after = run.watchdog.warn_after
        # The deadlines of a request and of a reward get their turn first, since the run outlives those.
        self._end_after = run.watchdog.end_after or max(900, 1.5 * max(run.rollout.timeout, run.rollout.reward_timeout))
        self.period = min(10.0, self._warn_after / 4, self._end_after / 4)
        self._advanced, self._warned = now, False
        self._longest_gaps = collections.deque([0.0], maxlen=10)  # the longest of each recent step

    def advance(self, now: float, new_step: bool = False) -> None:
        self._longest_gaps[-1] = max(self._longest_gaps[-1], self.quiet_for(now))
        self._advanced, self._warned = now, False
        if new_step:
            self._longest_gaps.append(0.0)

    def quiet_for(self, now: float) -> float:
        return now - self._advanced

    def judge(self, now: float) -> Literal["warn", "end"] | None:
        """It warns once a spell. A run whose steps usually have long quiet spells is given longer."""
        quiet, usual = self.quiet_for(now), statistics.median_low(list(self._longest_gaps)[:-1] or [0.0])
        if quiet >= max(self._end_after, 10 * usual):
            return "end"
        if quiet >= max(self._warn_after, 3 * usual) and not self._warned:
            self._warned = True
            return "warn"
        return None
