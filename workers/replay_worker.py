"""In a replay, one worker stands in for the manager and the rollout workers, and answers from a run's saved steps.

It keeps no state but a cache, so a restart loses nothing.
"""

import asyncio

from realsys import AsyncWorker, command
from realsys.config import Job
from realsys.peer_calls import Peer
from realsys.protocol import (
    Batch,
    BatchGroup,
    DataSurvey,
    LedgerSnapshot,
    ManagerActivity,
    Orders,
    PlainEpisode,
    SurveyTarget,
)
from realsys.runs.folder.saved_steps import SavedGroup, SavedStep
from realsys.runs.replay.original import Original


class ReplayWorker(AsyncWorker):
    async def configure(self, job: Job) -> None:
        assert job.run.replay_of and job.run.trainer.steps
        self._job, self._last, self._original = job, job.run.trainer.steps, Original(job.run.replay_of)
        self._peer = Peer(self.worker_name, *self.worker_process.address)
        self._saved: SavedStep | None = None
        self._running, self._taken = asyncio.Event(), 0
        self._orders: Orders = await asyncio.to_thread(self.peers.controller_request, "run.orders", timeout=600)
        await self.set_orders(self._orders)

    # As the manager.

    @command
    async def survey_target(self) -> SurveyTarget:
        return {"peer": self._peer, "context": self._job.context}

    @command
    async def open(self, rollback: int, step: int, ledger: LedgerSnapshot | None, data: dict[str, DataSurvey]) -> None:
        """There is no ledger to open: each saved batch has its own."""

    @command
    async def take_batch(self, step: int) -> Batch:
        await self._running.wait()
        self._saved = await asyncio.to_thread(self._original.step, min(step, self._last))
        self._taken += 1
        batch = self._saved.header["batch"].copy()
        if step > self._last:
            return batch | {"step": step, "groups": [], "closed": {}}
        if not self._job.options["repeats_threads"]:
            batch.pop("threads", None)
        batch["groups"] = [x | {"id": f"{step}/{at}", "worker": self._peer} for at, x in enumerate(batch["groups"])]
        return batch

    @command
    async def give_back(self, step: int, missing: list[str]) -> None:
        """This worker was restarted while the trainer fetched a batch, which the master now takes again."""

    @command
    async def set_orders(self, orders: Orders) -> None:
        self._orders = max(self._orders, orders, key=lambda each: each["number"])
        (self._running.clear if self._orders["paused"] else self._running.set)()

    @command
    async def drained(self) -> bool:
        return True

    @command
    async def doing(self) -> ManagerActivity:
        activity = ManagerActivity(progress=self._taken, needs=0)
        return activity | {"paused": True, "running": []} if self._orders["paused"] else activity

    # As a rollout worker.

    @command
    async def survey(self, context: int) -> dict[str, DataSurvey]:
        """No dataset is opened. The master needs a row in each, and a replay's length does not depend on them."""
        return {source.key: {"rows": 1, "skipped": [], "limit": context} for source in self._job.run.sources}

    @command
    async def episodes(self, lease: str, extras: list[str]) -> list[PlainEpisode]:
        episodes = self._original.with_extras(*self._group(lease), extras)
        return [each | {"samples": [x | {"routing": []} for x in each["samples"]]} for each in episodes]

    @command
    async def image(self, lease: str, number: int) -> str:
        return self._group(lease)[1].images[number]

    @command
    async def routing(self, lease: str, episode: int, sample: int) -> list[bytes]:
        return self._group(lease)[1].episodes[episode]["samples"][sample]["routing"]

    def _group(self, lease: str) -> tuple[BatchGroup, SavedGroup]:
        step, index = map(int, lease.split("/"))
        if not self._saved or self._saved.header["batch"]["step"] != step:  # a restarted master has taken another
            self._saved = self._original.step(step)
        return self._saved.header["batch"]["groups"][index], self._saved.groups[index]
