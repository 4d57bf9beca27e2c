"""The limits on failure, for training, evaluation and the library's RolloutEngine alike. No I/O, and no clock.

`realsys.rollout.outages` decides whether a failure is the row's. These rules count the ones that are.
"""

from dataclasses import dataclass

MAX_ATTEMPTS = 3
_FEW_GROUPS = 4
_SPLIT = 8  # rows that were in two workers' deaths are run again in this many smaller sets


def may_retry(attempts: int) -> bool:
    """Whether a row runs again, after that many failed attempts."""
    return attempts < MAX_ATTEMPTS


def retry_pause(attempts: int) -> float:
    """The seconds before a row's next try, after that many failed ones."""
    return 0.25 * 4 ** (attempts - 1) if attempts else 0.0


class Streaks:
    """Counts consecutive failed and rejected groups, to stop a run that will never train anything."""

    def __init__(self, window: int) -> None:
        self._window = window  # the most groups that run at once
        self.failures = self.rejections = 0
        self.last_error: str | None = None

    def fail(self, error: str | None) -> None:
        self.failures += 1
        self.last_error = error

    def verdict(self) -> str | None:
        """Why the run should stop, if it should."""
        # A failed row is retried first, so a window of bad rows could fail this often between two good ones.
        if self.failures >= MAX_ATTEMPTS * max(_FEW_GROUPS, self._window):
            return self._describe_failures()
        if self.rejections >= max(200, 10 * self._window):
            return f"the last {self.rejections} groups were all rejected, so nothing is trained"
        return None

    def verdict_at_end_of_data(self, any_trained: bool) -> str | None:
        """The same when no row is left to run, so that a streak of failures can't grow to its usual limit."""
        limit = MAX_ATTEMPTS * _FEW_GROUPS if any_trained else 1
        return self._describe_failures() if self.failures >= limit else None

    def _describe_failures(self) -> str:
        return f"every episode of the last {self.failures} groups failed. The last:\n{self.last_error}"


@dataclass
class Suspect:
    """A row that was running when its process died. Checkpoints store these fields, in this order.

    The first death has no effect, since the cause is seldom a row. From the second on, the row shares its process
    with fewer and fewer rows. It is given up only after it has killed a process in which it ran alone.
    """

    deaths: int = 0
    deaths_alone: int = 0
    max_jobs: int = 0  # the most rows that may run in its process, itself included; 0 for any number

    def died(self, num_jobs: int) -> None:
        """`num_jobs` rows were running in the process."""
        self.deaths += 1
        if num_jobs == 1:
            self.deaths_alone += 1
        if self.deaths > 1:
            self.max_jobs = max(1, num_jobs // _SPLIT)

    @property
    def given_up(self) -> bool:
        return self.deaths >= MAX_ATTEMPTS and self.deaths_alone >= 2

    def describe(self) -> str:
        return f"the process that ran the row died {self.deaths} times, {self.deaths_alone} of them with no other row"
