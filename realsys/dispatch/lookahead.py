"""How many batches generation runs ahead of the trainer. No I/O, and no clock.

`max_staleness` is a bound. Generating up to it while the trainer is the bottleneck gains no speed: finished groups only
queue, and every token is trained at the greatest age allowed.
"""

import math

from realsys.dispatch.gate import Limits

# One batch is generated during a step, and one during the weight update that follows it.
MIN_LOOKAHEAD = 2
SPARE_BATCHES = 2  # with this many finished batches queued, one fewer would still leave a reserve


class Lookahead:
    """Doubles when the trainer waits for a batch, and shrinks by one while finished batches keep queueing.

    It is never too small for `max_concurrent` groups to run, if that is set.
    """

    def __init__(self, limits: Limits) -> None:
        for_concurrency = math.ceil((limits.max_concurrent or 0) / limits.batch_size) - 1
        self._most = limits.max_staleness
        self._least = self.batches = min(self._most, max(MIN_LOOKAHEAD, for_concurrency))
        self._batch_size = limits.batch_size
        self._counts_wait = False  # the first step waits whatever the lookahead, and a step's wait counts once
        self._steps_with_spare = 0

    def trainer_waits(self) -> None:
        if self._counts_wait:
            self.batches = min(self._most, 2 * self.batches)
        self._counts_wait, self._steps_with_spare = False, 0

    def batch_taken(self, queued_groups: int) -> None:
        self._counts_wait = True
        has_spare = queued_groups >= SPARE_BATCHES * self._batch_size
        self._steps_with_spare = self._steps_with_spare + 1 if has_spare else 0
        # Groups that start together finish in a burst, so the spare batches must outlast all that were in flight.
        if self._steps_with_spare > self.batches:
            self.batches = max(self._least, self.batches - 1)
            self._steps_with_spare = 0
