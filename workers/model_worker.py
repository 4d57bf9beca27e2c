"""The trainer: it fetches a batch's samples, makes the step, and publishes the next version."""

import collections
import contextlib
import math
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
from realsys.errors import ConfigError
from realsys.models.cpu.cores import Cores
from realsys.models.host_files import check_run_folder, with_model, with_weights_folder
from realsys.protocol import Batch, OutOfStep, RunFailed, Version
from realsys.runs.folder.checkpoints import State, read_state
from realsys.training.rank import END, Follower, Rank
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
            self._follower = Follower(self._rank, self.wake)
            self._follower.obey_until("score")  # the leader publishes before it counts as configured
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
            return Poll.BUSY if self._follower.obey() else Poll.IDLE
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
                self._follower.obey_until(END)  # the leader may need its shards for a last checkpoint
            elif self._whole:
                self._save_last_step()
                with contextlib.suppress(RuntimeError):  # the others have gone already
                    self._rank.together(END)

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
        run, step, places, started = self.job.run, batch["step"], batch["groups"], time.monotonic()
        counts, waited_before = batch["ledger"]["counts"], self._writer.waited
        last = run.trainer.last_step(self._prompts, counts["rejected"] + counts["failed"])
        self._rank.together("begin", step, places, lr_scale(run.trainer, step, last))
        while (made := self._rank.together("advance")) is None:
            yield
        if "missing" in made:
            return made
        trained = time.monotonic()
        self.state["step"], self.state["ledger"] = step, batch["ledger"]
        self._writer.publish(step)
        held_up = self._writer.waited - waited_before
        metrics = made["metrics"] | {"time/wait": waited, "time/train": trained - started - held_up}
        metrics |= {"time/publish": time.monotonic() - trained + held_up}
        metrics |= {"rollouts/failed": batch["failed_episodes"], "rollouts/rejected": len(batch["closed"]["rejected"])}
        prompts = {"trained": [[place["epoch"], place["row"]] for place in places], **batch["closed"]}
        result = {"step": step, "metrics": metrics, "prompts": prompts}
        if not math.isfinite(metrics["grad_norm"]):  # every update of the policy was skipped
            result["skipped_steps"] = self.state["recent"][-1].get("skipped_steps", 0) + 1
        self.state["recent"] = [self.state["recent"][-1], result]
        return {"result": result}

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
