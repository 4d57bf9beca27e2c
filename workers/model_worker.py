"""The trainer: it fetches a batch's samples, makes the step, and publishes the next version."""

import collections
import contextlib
import os
import sys
import time
from collections.abc import Callable, Generator
from concurrent.futures import Future
from functools import cached_property
from pathlib import Path
from typing import Any

from realsys import Poll, Worker, WorkerState, command
from realsys.config import Job
from realsys.distributed import Follower
from realsys.errors import ConfigError
from realsys.models.cpu.cores import Cores
from realsys.models.host_files import check_run_folder, with_model, with_weights_folder
from realsys.protocol import Batch, OutOfStep, RunFailed, Version
from realsys.runs.folder.checkpoints import State, read_state
from realsys.training.metrics import step_record
from realsys.training.rank import Rank
from realsys.training.schedule import lr_scale
from realsys.training.writer import Writer

Work = Generator[None, None, Any]


class ModelWorker(Worker):
    """The master talks to the first rank alone."""

    _whole = False  # whether the weights are those of a finished step, or can still become so
    _follower: Follower | None = None

    def configure(self, job: Job) -> None:
        check_run_folder(job)
        self.job, server = with_model(job), self.worker_process
        self._rank = Rank(self.job, self.worker_index, server.host, self.peers)
        self.trainer = self._rank.trainer
        if self.worker_index:
            self._follower = self._rank.follow(self.wake)
            self._follower.run(until=self._rank.score)  # the leader publishes before it counts as configured
        else:
            self._lead(self._rank.saved)
        self.worker_process.defer_signals()  # a signal must leave weights that `teardown` can save

    def _lead(self, saved: Path | None) -> None:
        self._cores = Cores(self._rank.device, self.job.weights_folder)
        for network in self.trainer.networks:
            self._cores.follow(network.model)
        self.state = State(step=0, ledger=None, recent=[{"step": 0, "metrics": {}, "prompts": None}])
        if saved:
            found = read_state(saved)
            self.state = State(step=found["step"], ledger=found["ledger"], recent=found["recent"])
        job, server = with_weights_folder(self.job, self._owned), self.worker_process
        rollback = self.peers.controller_request("run.rollback", timeout=600)
        self._writer = Writer(job, self._rank, self.state["step"], rollback, server.secret, server.host)
        self._owned.callback(self._writer.close)
        self.worker_process.report_progress(lambda: self.trainer.passes + self._writer.activity.progress())
        self._writer.publish(self.state["step"])
        self._cores.rest()
        self._queue: collections.deque[tuple[Work, Future[Any]]] = collections.deque()
        self._token, self._whole = "", True

    def poll(self) -> Poll:
        """A micro-batch at a time, so that commands are heard during a long step."""
        if self._follower:
            return Poll.BUSY if self._follower.run_pending() else Poll.IDLE
        if not self._queue:
            self._cores.rest()
            return Poll.IDLE
        self._cores.claim()
        work, reply = self._queue[0]
        try:
            next(work)
        except StopIteration as end:
            self._queue.popleft()
            reply.set_result(end.value)
        except (OutOfStep, RunFailed, ConfigError) as error:
            self._queue.popleft()
            self._abandon(error)
            reply.set_exception(error)
        return Poll.BUSY

    @command
    def attach(self, prompts: int = 0) -> "Future[dict[str, Any]]":
        """Where the run stands, once a step that is under way has ended. Only the last caller's token is good.

        `prompts` is how many an epoch has, from which a schedule knows where the run ends.
        """

        def tell() -> dict[str, Any]:
            self._token, self._prompts = os.urandom(8).hex(), prompts
            place = {"token": self._token, "rollback": self._writer.rollback, "versions": list(self._writer.versions)}
            return {**self.state, **place}

        return self._in_turn(_at_once(tell))

    @command
    def train(self, token: str, batch: Batch, waited: float) -> "Future[dict[str, Any]]":
        """Answers with the step's result, or with the leases whose samples are `missing`."""
        return self._in_turn(self._train(token, batch, waited))

    @command
    def version(self, token: str, number: int) -> "Future[Version]":
        """Answers once that version is published, though the next step is under way by then."""
        self.confirm(token)
        return self._writer.version(number)

    @command
    def release(self, token: str, number: int) -> None:
        """The servers hold this version, and need none before it."""
        self.confirm(token)
        self._writer.release(number)

    @command
    def checkpoint(self, token: str, final: bool = False) -> "Future[None]":
        """Write one if it is due, by steps or by time. The next step need not wait for the answer."""

        def save() -> "Future[None] | None":
            self.confirm(token)
            return self._writer.save(self.state, final) if final or self._writer.is_due(self.state["step"]) else None

        return self._in_turn(_at_once(save))

    @command
    def confirm(self, token: str) -> None:
        if token != self._token:
            raise OutOfStep("the trainer has been replaced, or has another master")

    @command
    def doing(self) -> dict[str, int]:
        return {"progress": self.trainer.passes}

    def teardown(self) -> None:
        with self._owned:
            if self.worker_process.state is WorkerState.ERROR:
                return
            if self._follower:
                self._follower.run()  # the leader may need its shards for a last checkpoint
            elif self._whole:
                self._save_last_step()
                with contextlib.suppress(RuntimeError):  # the others have gone already
                    self._rank.leader.stop_followers()

    def _abandon(self, error: Exception) -> None:
        """The rest of that work will never come. Weights that hold part of it must not be saved, nor can be those of
        ranks that are left in a pass."""
        stranded = self._rank.process_group.size > 1 and not isinstance(error, OutOfStep)
        if self.trainer.midway or stranded:
            self.trainer.midway = self._whole = False

    def _save_last_step(self) -> None:
        """However the run is ended, short of this worker's own failure, no finished step is lost."""
        if not self.peers.controller_is_alive():
            return  # without a controller, the folder may already be another run's
        while self.trainer.midway:
            self.poll()
        if self._whole:
            try:
                self._writer.save_unless_saved(self.state)
            except RunFailed as error:
                print(error, file=sys.stderr)

    def _train(self, token: str, batch: Batch, waited: float) -> Work:
        self.confirm(token)
        settings, step, counts = self.job.run.trainer, batch["step"], batch["ledger"]["counts"]
        scale = lr_scale(settings, step, settings.last_step(self._prompts, counts["rejected"] + counts["failed"]))
        started, waited_before = time.monotonic(), self._writer.waited
        result = yield from self._rank.train(step, batch["groups"], scale, self._writer.wait)
        if result.missing:
            return {"missing": result.missing}
        trained = time.monotonic()
        self.state["step"], self.state["ledger"] = step, batch["ledger"]
        self._writer.publish(step)
        blocked = self._writer.waited - waited_before  # updates that waited for the last version to be written
        train, publish = trained - started - blocked, time.monotonic() - trained + blocked
        previous = self.state["recent"][-1]
        record = step_record(batch, result, previous, wait=waited, train=train, publish=publish)
        self.state["recent"] = [previous, record]
        return {"result": record}

    @cached_property
    def _owned(self) -> contextlib.ExitStack:
        return contextlib.ExitStack()

    def _in_turn(self, work: Work) -> "Future[Any]":
        self._queue.append((work, Future()))
        return self._queue[-1][1]


def _at_once(function: Callable[[], Any]) -> Work:
    """Work of one piece."""
    yield from ()
    return function()
