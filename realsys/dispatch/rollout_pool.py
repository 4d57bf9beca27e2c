"""The rollout workers: what runs on each, and which one takes the next job."""

import itertools
from collections.abc import Hashable, Sequence

from realsys.dispatch.priority_queue import PriorityQueue


class RolloutWorkerPool:
    """A job is a lease or a row of an evaluation. Its `max_jobs` is as in `Suspect`."""

    def __init__(self) -> None:
        self.places: dict[Hashable, int] = {}  # the workers that get new jobs, each with its index, which breaks ties
        self._least_busy = PriorityQueue()
        self._turns, self._last_turn = itertools.count(), dict[Hashable, int]()
        self._jobs: dict[Hashable, set[Hashable]] = {}
        self._limits: dict[Hashable, dict[Hashable, int]] = {}  # by worker: the `max_jobs` of each job that has one

    def set_workers(self, workers: Sequence[Hashable]) -> None:
        self.places, self._least_busy = {worker: place for place, worker in enumerate(workers)}, PriorityQueue()
        for worker in workers:
            self._rerank(worker)

    def choose(self, max_jobs: int) -> Hashable:
        """The least busy worker, or None if the job must wait until a worker runs fewer jobs."""
        if not self.places:
            return None
        (full, busy, *_), worker = self._least_busy.first()
        return None if full or 0 < max_jobs <= busy else worker

    def start(self, worker: Hashable, job: Hashable, max_jobs: int) -> None:
        self._last_turn[worker] = next(self._turns)
        self._jobs.setdefault(worker, set()).add(job)
        if max_jobs:
            self._limits.setdefault(worker, {})[job] = max_jobs
        self._rerank(worker)

    def end(self, worker: Hashable, job: Hashable) -> None:
        self._jobs.get(worker, set()).discard(job)
        self._limits.get(worker, {}).pop(job, None)
        self._rerank(worker)

    def lose(self, worker: Hashable) -> int:
        """Returns how many jobs the worker was running."""
        self._last_turn.pop(worker, None)
        self._limits.pop(worker, None)
        self.set_workers([other for other in self.places if other != worker])
        return len(self._jobs.pop(worker, ()))

    def _rerank(self, worker: Hashable) -> None:
        if (place := self.places.get(worker)) is not None:
            busy = len(self._jobs.get(worker, ()))
            full = any(max_jobs <= busy for max_jobs in self._limits.get(worker, {}).values())
            # Equally busy workers take turns. Otherwise one that rejects every group would get every replacement.
            self._least_busy.put(worker, (full, busy, self._last_turn.get(worker, -1), place))
