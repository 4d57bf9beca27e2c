"""The rollout workers: what runs on each, and which one takes the next job."""

import itertools
from collections.abc import Hashable, Sequence

from realsys.dispatch.priority_queue import PriorityQueue


class RolloutWorkerPool:
    """A job is a lease or a row of an evaluation. Its `company` is as in `Suspect`."""

    def __init__(self) -> None:
        self.places: dict[Hashable, int] = {}  # the workers that get new jobs, in order
        self._least_busy = PriorityQueue()
        self._turns, self._last_turn = itertools.count(), dict[Hashable, int]()
        self._jobs: dict[Hashable, set[Hashable]] = {}
        self._limits: dict[Hashable, dict[Hashable, int]] = {}  # by worker, its jobs that limit their company

    def employ(self, workers: Sequence[Hashable]) -> None:
        self.places, self._least_busy = {worker: place for place, worker in enumerate(workers)}, PriorityQueue()
        for worker in workers:
            self._rerank(worker)

    def choose(self, company: int) -> Hashable:
        """The least busy worker, or None if the job has to wait for one to have fewer."""
        if not self.places:
            return None
        (full, busy, *_), worker = self._least_busy.first()
        return None if full or 0 < company <= busy else worker

    def start(self, worker: Hashable, job: Hashable, company: int) -> None:
        self._last_turn[worker] = next(self._turns)
        self._jobs.setdefault(worker, set()).add(job)
        if company:
            self._limits.setdefault(worker, {})[job] = company
        self._rerank(worker)

    def end(self, worker: Hashable, job: Hashable) -> None:
        self._jobs.get(worker, set()).discard(job)
        self._limits.get(worker, {}).pop(job, None)
        self._rerank(worker)

    def lose(self, worker: Hashable) -> int:
        """Returns how many jobs the worker was running."""
        self._last_turn.pop(worker, None)
        self._limits.pop(worker, None)
        self.employ([other for other in self.places if other != worker])
        return len(self._jobs.pop(worker, ()))

    def _rerank(self, worker: Hashable) -> None:
        if (place := self.places.get(worker)) is not None:
            busy = len(self._jobs.get(worker, ()))
            full = any(company <= busy for company in self._limits.get(worker, {}).values())
            # Equals take turns, or one that rejects all it gets would be given every replacement.
            self._least_busy.put(worker, (full, busy, self._last_turn.get(worker, -1), place))
