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
from realsys.launch.activity import loading_progress
from realsys.models.host_files import check_run_folder, with_model
from realsys.protocol import Batch, OutOfStep, RunFailed, TrainerActivity, TrainerPosition, TrainReply, Version
from realsys.runs.folder.checkpoints import State, read_state
from realsys.training.checkpoint_writer import CheckpointFollower, CheckpointWriter
from realsys.training.metrics import step_record
from realsys.training.rank import Rank
from realsys.training.schedule import lr_scale
from realsys.training.writer import Writer

# A queued command: a function, or a training step, which is a generator that yields after each micro-batch.
Work = Callable[[], Any] | Generator[None, None, Any]


class ModelWorker(Worker):
    """One rank of the trainer. The master calls only rank 0, the leader, and the other ranks follow that."""

    _savable = False  # whether teardown may checkpoint, after it has finished any half-applied step
    _follower: Follower | None = None

    def configure(self, job: Job) -> None:
        self.worker_process.report_progress(loading_progress)
        check_run_folder(job)
        self.job = with_model(job)
        self._rank = Rank(self.job, self.worker_index, self.worker_process.host, self.peers)
        self.trainer = self._rank.trainer
        sources = self._rank.open_publisher(
            self.worker_process.secret, self.worker_process.host, self.wake, self._owned
        )
        if self.worker_index:
            checkpoints = CheckpointFollower(self.job, self._rank, self.worker_process.fail)
            self._owned.callback(checkpoints.close)
            self._follower = self._rank.follow(self.wake)
            # Rank 0 publishes the first version in its `configure`. That needs all ranks, and ends with the probe.
            if job.run.servers:
                self._follower.run(until=self._rank.score)
            self.worker_process.report_progress(checkpoints.activity.progress)
        else:
            self._configure_leader(self._rank.saved, sources)
        self.worker_process.defer_signals()  # a signal must leave weights that `teardown` can save

    def _configure_leader(self, saved: Path | None, sources: list[str]) -> None:
        self._cores = self._rank.cores
        for network in self.trainer.networks:
            self._cores.claim_between_layers(network.model, bool(self.job.run.replay_of))
        self.state = State(step=0, ledger=None, recent=[{"step": 0, "metrics": {}, "prompts": None}])
        if saved:
            found = read_state(saved)
            self.state = State(step=found["step"], ledger=found["ledger"], recent=found["recent"])
        job, process = self.job, self.worker_process
        rollback = self.peers.controller_request("run.rollback", timeout=600)
        self._writer = Writer(job, self._rank, rollback, process.secret, sources)
        self._owned.callback(self._writer.close)
        self._checkpoints = CheckpointWriter(job, self._rank, self.state["step"])
        self._owned.callback(self._checkpoints.close)
        writes = self._rank.publisher.activity, self._checkpoints.activity
        process.report_progress(lambda: self.trainer.passes + sum(each.progress() for each in writes))
        self._writer.publish(self.state["step"])
        self._cores.release()
        self._queue: collections.deque[tuple[Work, Future[Any]]] = collections.deque()
        self._attachment = ""
        self._savable = True

    def poll(self) -> Poll:
        """Run the queued commands in order, a micro-batch at a time, so that others are served during a long step."""
        if self._follower:
            return Poll.BUSY if self._follower.run_pending() else Poll.IDLE
        return Poll.BUSY if self._rank.broadcast_if_asked() else self._advance_queue()

    def _advance_queue(self) -> Poll:
        if not self._queue:
            self._cores.release()
            return Poll.IDLE
        self._cores.claim()
        work, reply = self._queue[0]
        try:
            finished, result = _advance(work)
        except (OutOfStep, RunFailed, ConfigError) as error:
            self._queue.popleft()
            self._abandon(error)
            reply.set_exception(error)
            return Poll.BUSY
        if finished:
            self._queue.popleft()
            reply.set_result(result)
        return Poll.BUSY

    @command
    def attach(self, prompts: int = 0) -> "Future[TrainerPosition]":
        """Where the run stands, once the step that is under way has ended. It invalidates every earlier attachment.

        `prompts` is the number in an epoch, from which the learning-rate schedule works out the last step.
        """

        def position() -> TrainerPosition:
            self._attachment = os.urandom(8).hex()
            self._prompts = prompts
            return TrainerPosition(
                attachment=self._attachment,
                step=self.state["step"],
                ledger=self.state["ledger"],
                recent=self.state["recent"],
                rollback=self._writer.rollback,
                versions=list(self._writer.versions),
            )

        return self._enqueue(position)

    @command
    def train(self, attachment: str, batch: Batch, waited: float) -> "Future[TrainReply]":
        """`waited` is the seconds for which the master waited for the batch."""
        return self._enqueue(self._train(attachment, batch, waited))

    @command
    def version(self, attachment: str, number: int) -> "Future[Version]":
        """Answers once that version is published, even if the next step is under way by then."""
        self._check(attachment)
        return self._writer.version(number)

    @command
    def release(self, attachment: str, number: int) -> None:
        """The servers hold this version, so earlier ones can be freed."""
        self._check(attachment)
        self._writer.release(number)

    @command
    def checkpoint(self, attachment: str, final: bool = False) -> "Future[None]":
        """Write a checkpoint if one is due, by steps or by time. The next step need not wait for the answer."""

        def save() -> "Future[None] | None":
            self._check(attachment)
            is_due = final or self._checkpoints.is_due(self.state["step"])
            return self._checkpoints.save(self.state, final) if is_due else None

        return self._enqueue(save)

    @command
    def evaluated(self, attachment: str, step: int, metrics: dict[str, float | None]) -> "Future[None]":
        """Answers once `best/` has that step's weights, if they are the best. The next step may be under way."""
        self._check(attachment)
        return self._checkpoints.evaluated(step, metrics, self.state["step"])

    @command
    def confirm(self, attachment: str) -> "Future[Any]":
        """Fails unless this is the trainer that the master attached to, and all its ranks are alive."""
        self._check(attachment)
        return self._writer.ping_ranks()

    def _check(self, attachment: str) -> None:
        if attachment != self._attachment:
            raise OutOfStep("the trainer has been replaced, or has another master")

    @command
    def doing(self) -> TrainerActivity:
        return {"progress": self.trainer.passes}

    def teardown(self) -> None:
        with self._owned:
            if self.worker_process.state is WorkerState.ERROR:
                return
            if self._follower:
                self._follower.run()  # the leader may need its shards for a last checkpoint
            elif self._savable:
                self._save_last_step()
                self._checkpoints.stop_followers()
                with contextlib.suppress(RuntimeError):  # the followers have already exited
                    self._rank.leader.stop_followers()

    def _abandon(self, error: Exception) -> None:
        """After a queued command has failed, rule out a last checkpoint if it would be wrong or would hang.

        Weights with half a step applied must not be saved, and ranks that are stuck in a pass can't join a save.
        """
        stranded = self._rank.process_group.size > 1 and not isinstance(error, OutOfStep)
        if self.trainer.partly_updated or stranded:
            self.trainer.partly_updated = self._savable = False

    def _save_last_step(self) -> None:
        """Checkpoint on the way out, so that no finished step is lost unless this worker itself fails."""
        if not self.peers.controller_is_alive():
            return  # without a controller, the folder may already be another run's
        while self.trainer.partly_updated:
            self._advance_queue()
        if self._savable:
            try:
                self._checkpoints.save_unless_saved(self.state)
            except (RunFailed, OutOfStep) as error:
                print(error, file=sys.stderr)

    def _train(self, attachment: str, batch: Batch, waited: float) -> Generator[None, None, TrainReply]:
        self._check(attachment)
        self._checkpoints.before_next_step(self.state["step"])
        settings, step = self.job.run.trainer, batch["step"]
        if "last_step" not in batch:
            counts = batch["ledger"]["counts"]
            batch["last_step"] = settings.last_step(self._prompts, counts["rejected"] + counts["failed"])
        scale = lr_scale(settings, step, batch["last_step"])
        started, for_versions, for_checkpoints = time.monotonic(), self._writer.waited, self._checkpoints.waited
        result = yield from self._rank.train(batch, scale, self._wait_for_writes)
        if result.missing:
            return {"missing": result.missing}
        trained = time.monotonic()
        self.state["step"], self.state["ledger"] = step, batch["ledger"]
        self._writer.publish(step)
        checkpoint = self._checkpoints.waited - for_checkpoints
        blocked = self._writer.waited - for_versions + checkpoint  # updates that waited for a write
        train, publish = trained - started - blocked, time.monotonic() - trained + blocked
        previous = self.state["recent"][-1]
        record = step_record(batch, result, previous, wait=waited, train=train, publish=publish, checkpoint=checkpoint)
        self.state["recent"] = [previous, record]
        return {"result": record}

    def _wait_for_writes(self) -> None:
        self._writer.wait()
        self._checkpoints.wait()

    @cached_property
    def _owned(self) -> contextlib.ExitStack:
        return contextlib.ExitStack()

    def _enqueue(self, work: Work) -> "Future[Any]":
        reply: Future[Any] = Future()
        self._queue.append((work, reply))
        return reply


def _advance(work: Work) -> tuple[bool, Any]:
    """Run the next piece of `work`. Returns whether it has finished, and if so its result."""
    if callable(work):
        return True, work()
    try:
        next(work)
    except StopIteration as end:
        return True, end.value
    return False, None
