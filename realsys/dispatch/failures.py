"""The limits on failure, for training, evaluation and the library's RolloutEngine alike. No I/O, and no clock.

`realsys.rollout.outages` decides whether a failure is the row's. These rules count the ones that are.
"""

from dataclasses import dataclass

MAX_ATTEMPTS = 3
FEW_GROUPS = 4
_SPLIT = 8  # a crowd that has lost two workers is run again in this many parts


def retry_pause(attempts: int) -> float:
    """The seconds before a row's next try, after that many failed ones."""
    return 0.25 * 4 ** (attempts - 1) if attempts else 0.0


class Streaks:
    """Failed and rejected groups in a row, and when they show that nothing will be trained."""

    def __init__(self, window: int) -> None:
        self._window = window  # the most groups that run at once
        self.failures = self.rejections = 0
        self.last_error: str | None = None

    def fail(self, error: str | None) -> None:
        self.failures += 1
        self.last_error = error

    def verdict(self) -> str | None:
        # A returned row goes out first, so a window of bad rows could fail this often between two good ones.
        if self.failures >= MAX_ATTEMPTS * max(FEW_GROUPS, self._window):
            return self.describe_failures()
        if self.rejections >= max(200, 10 * self._window):
            return f"the last {self.rejections} groups were all rejected, so nothing is trained"
        return None

    def describe_failures(self) -> str:
        return f"every episode of the last {self.failures} groups failed. The last:\n{self.last_error}"


@dataclass
class Suspect:
    """A row that was running when its process died. Checkpoints store these fields, in this order.

    One death costs nothing, since the cause is seldom a row. After two, the row runs among ever fewer others,
    and only a death that it has to itself is held against it.
    """

    deaths: int = 0
    deaths_alone: int = 0
    company: int = 0  # the most rows that may run in its process, itself included; 0 for any number

    def died(self, crowd: int) -> None:
        """`crowd` rows were running in the process."""
        self.deaths += 1
        if crowd == 1:
            self.deaths_alone += 1
        if self.deaths > 1:
            self.company = max(1, crowd // _SPLIT)

    @property
    def guilty(self) -> bool:
        return self.deaths >= MAX_ATTEMPTS and self.deaths_alone >= 2

    def describe(self) -> str:
        return f"the process that ran the row died {self.deaths} times, {self.deaths_alone} of them with no other row"
