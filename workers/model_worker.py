"""The trainer: it fetches a batch's samples, makes the step, and publishes the next version."""

import collections
import contextlib
import os
import time
from collections.abc import Callable, Generator
from concurrent.futures import Future
from pathlib import Path
from typing import Any

import torch

from realsys import Poll, Worker, WorkerDied, WorkerState, command
from realsys.dispatch.dispatcher import Batch
from realsys.errors import ConfigError
from realsys.models.cores import Cores
from realsys.models.loading import choose_device, choose_dtype
from realsys.rollout.episode import Episode
from realsys.runs.checkpoints import Checkpoints, State, read_state
from realsys.runs.config import Job
from realsys.runs.files import write_whole
from realsys.runs.peers import OutOfStep, Peer, RunFailed
from realsys.runs.writer import Writer
from realsys.training.checkpoint import load_state
from realsys.training.policy import Policy
from realsys.training.schedule import last_step, lr_scale
from realsys.training.summary import batch_metrics, rollout_lines
from realsys.training.trainer import Trainer
from realsys.weights.version import Version

Work = Generator[None, None, Any]


class ModelWorker(Worker):
    _whole = False  # whether the weights are those of a finished step, or can still become so

    def configure(self, job: Job) -> None:
        self.job, run, device = job, job.run, choose_device(0)
        torch.manual_seed(run.seed)
        self.checkpoints = Checkpoints(run.run_dir)
        saved = self.checkpoints.latest()
        policy = Policy(job.model_folder, choose_dtype(run.dtype, device), device, run.trainer, saved)
        self.trainer = Trainer(policy, run.trainer, run.sampling.temperature, run.sampling.max_new_tokens)
        self._cores = Cores(device, job.weights_folder)
        for network in self.trainer.networks:
            self._cores.follow(network.model)
        self.state = State(step=0, ledger=None, recent=[{"step": 0, "metrics": {}, "prompts": None}])
        if saved:
            load_state(self.trainer, saved)
            found = read_state(saved)
            self.state = State(step=found["step"], ledger=found["ledger"], recent=found["recent"])
        server = self._realsys_runtime.server
        self._writer = Writer(job, self.trainer, self.state["step"], server.secret, server.host)
        self._writer.publish(self.state["step"])
        self._cores.rest()
        self._queue: collections.deque[tuple[Work, Future[Any]]] = collections.deque()
        self._token, self._whole = "", True
        self._realsys_runtime.interruptible = False  # a signal must leave weights that `teardown` can save

    def poll(self) -> Poll:
        """A micro-batch at a time, so that commands are heard during a long step."""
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
            if self.trainer.midway:  # the rest of that step will never come, so these weights must not be saved
                self.trainer.midway = self._whole = False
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
        """Answers once that version is written, though the next step is under way by then."""
        self.confirm(token)
        return self._writer.versions[number]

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
        if hasattr(self, "_writer"):
            with contextlib.closing(self._writer):
                self._save_last_step()

    def _save_last_step(self) -> None:
        """However the run is ended, short of this worker's own failure, no finished step is lost."""
        if not self._whole or self._realsys_runtime.state is WorkerState.ERROR:
            return
        try:
            self.peers._look_up("names")
        except WorkerDied:
            return  # without a controller, the folder may already be another run's
        while self.trainer.midway:
            self.poll()
        if self._whole:
            self._writer.save_unless_saved(self.state)

    def _train(self, token: str, batch: Batch, waited: float) -> Work:
        self.confirm(token)
        run, step, places, started = self.job.run, batch["step"], batch["groups"], time.monotonic()
        replies = [Peer(*place["worker"]).call(self.peers, "episodes", lease=place["id"]) for place in places]
        fetched = [None if isinstance(reply.exception(), WorkerDied) else reply.result() for reply in replies]
        if missing := [place["id"] for place, group in zip(places, fetched, strict=True) if group is None]:
            return {"missing": missing}
        groups = [[Episode.from_plain(episode) for episode in group or ()] for group in fetched]
        metrics = batch_metrics(step, groups) | {"time/wait": waited}
        metrics |= {"rollouts/failed": batch["failed_episodes"], "rollouts/rejected": len(batch["closed"]["rejected"])}
        assert metrics["staleness/max"] <= run.rollout.max_staleness, "the staleness bound is broken"
        last = last_step(run.trainer, self._prompts, batch["ledger"]["counts"])
        waited_before = self._writer.waited
        metrics |= yield from self.trainer.step(groups, lr_scale(run.trainer, step, last))
        trained = time.monotonic()
        self.state["step"], self.state["ledger"] = step, batch["ledger"]
        self._writer.publish(step)
        held_up = self._writer.waited - waited_before
        metrics |= {"time/train": trained - started - held_up, "time/publish": time.monotonic() - trained + held_up}
        write_whole(
            Path(run.run_dir, "rollouts", f"step_{step}.jsonl"),
            rollout_lines(places, groups, run.rollout.max_saved_bytes),
        )
        prompts = {"trained": [[place["epoch"], place["row"]] for place in places], **batch["closed"]}
        result = {"step": step, "metrics": metrics, "prompts": prompts}
        self.state["recent"] = [self.state["recent"][-1], result]
        return {"result": result}

    def _in_turn(self, work: Work) -> "Future[Any]":
        self._queue.append((work, Future()))
        return self._queue[-1][1]


def _at_once(function: Callable[[], Any]) -> Work:
    yield from ()
    return function()
