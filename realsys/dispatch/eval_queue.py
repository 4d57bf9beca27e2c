"""An evaluation's rows. They bypass the gate, but like training rows they can be blamed for a worker's death."""

from collections import deque
from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Any

from realsys.dispatch.failures import Suspect
from realsys.dispatch.rollout_pool import RolloutWorkerPool


@dataclass(eq=False)
class EvalRow:
    source: str  # a `DataSource.key`
    row: int
    worker: Any = None  # while it runs
    suspect: Suspect = field(default_factory=Suspect)


class EvalQueue:
    def __init__(self, rollout_pool: RolloutWorkerPool) -> None:
        self._rollout_pool = rollout_pool
        self.waiting = deque[EvalRow]()
        self.running: dict[EvalRow, None] = {}  # an ordered set

    def add(self, source: str, row: int) -> EvalRow:
        self.waiting.append(job := EvalRow(source, row))
        return job

    def start(self) -> list[EvalRow]:
        """The rows that can start now, each with its worker."""
        started = []
        while self.waiting and (worker := self._rollout_pool.choose(self.waiting[0].suspect.max_jobs)) is not None:
            job = self.waiting.popleft()
            job.worker = worker
            self.running[job] = None
            self._rollout_pool.start(worker, job, job.suspect.max_jobs)
            started.append(job)
        return started

    def end(self, job: EvalRow, worker: Hashable) -> bool:
        """Returns whether the answer counts: it does not if `worker` has been declared dead since."""
        if job not in self.running or job.worker != worker:
            return False
        del self.running[job]
        self._rollout_pool.end(worker, job)
        return True

    def lose(self, worker: Hashable, num_jobs: int) -> list[EvalRow]:
        """The worker died while it ran `num_jobs` jobs. Requeues its rows, and returns those that are given up."""
        jobs = [job for job in self.running if job.worker == worker]
        for job in jobs:
            del self.running[job]
            job.suspect.died(num_jobs)
        self.waiting += [job for job in jobs if not job.suspect.given_up]
        return [job for job in jobs if job.suspect.given_up]
