"""The rows of an evaluation. They are outside the gate, but share the workers, and so the blame for their deaths."""

from collections import deque
from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Any

from realsys.dispatch.failures import Suspect
from realsys.dispatch.rollout_pool import RolloutWorkerPool


@dataclass(eq=False)
class EvalRow:
    row: int
    worker: Any = None  # while it runs
    suspect: Suspect = field(default_factory=Suspect)


class EvalQueue:
    def __init__(self, rollout_pool: RolloutWorkerPool) -> None:
        self._rollout_pool, self.waiting, self.running = rollout_pool, deque[EvalRow](), dict[EvalRow, None]()

    def add(self, row: int) -> EvalRow:
        self.waiting.append(job := EvalRow(row))
        return job

    def start(self) -> list[EvalRow]:
        """The rows that can start now, each with its worker."""
        started = []
        while self.waiting and (worker := self._rollout_pool.choose(self.waiting[0].suspect.company)) is not None:
            job = self.waiting.popleft()
            job.worker, self.running[job] = worker, None
            self._rollout_pool.start(worker, job, job.suspect.company)
            started.append(job)
        return started

    def end(self, job: EvalRow, worker: Hashable) -> bool:
        """Returns whether the answer counts: it does not if `worker` has been given up for lost."""
        if job not in self.running or job.worker != worker:
            return False
        del self.running[job]
        self._rollout_pool.end(worker, job)
        return True

    def lose(self, worker: Hashable, crowd: int) -> list[EvalRow]:
        """The worker died while it ran `crowd` jobs. Returns the rows that are given up for it."""
        jobs = [job for job in self.running if job.worker == worker]
        for job in jobs:
            del self.running[job]
            job.suspect.died(crowd)
        self.waiting += [job for job in jobs if not job.suspect.guilty]
        return [job for job in jobs if job.suspect.guilty]
