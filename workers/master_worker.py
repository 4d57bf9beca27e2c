"""The master: take a batch, train, publish, evaluate, checkpoint, and write the metrics."""

import asyncio
import time
from pathlib import Path
from typing import Any

from realsys import AsyncWorker, Poll, RemoteError, WorkerDied, command
from realsys.config import Job, RunConfig
from realsys.control.errors import UnknownWorker, is_error
from realsys.data.training_order import prompts_per_epoch
from realsys.errors import ConfigError
from realsys.models.host_files import check_run_folder
from realsys.protocol import (
    ALWAYS,
    MANAGER,
    TRAINER,
    Batch,
    DataSurvey,
    MasterActivity,
    News,
    NewsReply,
    OutOfStep,
    RunFailed,
    StepRecord,
    TrainerPosition,
    TrainReply,
    Version,
)
from realsys.rollout.best_metric import missing_metric
from realsys.rollout.eval_metrics import evaluation_metrics, summary
from realsys.rollout.evaluation import evaluate, survey
from realsys.runs.folder.best import BEST, best_record
from realsys.runs.folder.history import History, metrics_line
from realsys.runs.folder.timeline import Waits

# This many steps in a row without an optimizer update end the run. The second limit applies before the first update.
MAX_SKIPPED_STEPS, MAX_SKIPPED_FIRST_STEPS = 10, 5


class MasterWorker(AsyncWorker):
    async def configure(self, job: Job) -> None:
        check_run_folder(job)
        self.run, self.history = job.run, History(job.run.run_dir)
        self._colocated_servers = [f"generation_server/{index}" for index in range(job.colocated_servers)]
        self._news: asyncio.Queue[NewsReply] = asyncio.Queue()
        self._data: dict[str, DataSurvey] = {}
        self._waits, self._phases = Waits(), _phases_of(job.run)
        self._over = False
        self._attachment = ""  # from the trainer's `attach`
        self._trained, self._trained_at = 0, 0.0  # the last step, and when it ended
        self._skipped = 0  # steps in a row, up to the last, that made no optimizer update

    async def poll(self) -> Poll:
        """Train to the end. Whenever the trainer or the manager is restarted, resync and carry on."""
        while not self._over:
            try:
                async with asyncio.TaskGroup() as tasks:
                    await self._train(tasks)
                self._end({"kind": "finished", "step": self.history.last["step"]})
            except ExceptionGroup as group:
                await self._handle_failure(group)
        return Poll.IDLE

    @command
    async def news(self) -> NewsReply:
        """The next event for the controller to show. The last is of the kind `finished` or `failed`."""
        return await self._news.get()

    @command
    async def doing(self) -> MasterActivity:
        return {"waits": self._waits.current(), "trained": self._trained}

    async def _train(self, tasks: asyncio.TaskGroup) -> None:
        """The training loop. While step N trains, step N-1 is deployed, evaluated, recorded and checkpointed."""
        watches = [await self._wait_for_worker(worker, tasks) for worker in (TRAINER, MANAGER)]
        position = await self._resync()
        deploying = tasks.create_task(self._catch_up(position))
        if self.history.last["step"] < self._trained - 1:  # the trainer remembers only two steps' results
            await deploying
        while True:
            batch, waited = await self._take_batch()
            if not batch["groups"]:
                break
            if self._colocated_servers:  # colocated servers must load and evaluate the last version before they sleep
                await deploying
            result = await self._step(batch, waited)
            if result is None:
                continue
            await deploying
            # These two tasks call the trainer while the next batch is taken, so they reach it before the next step.
            deploying = tasks.create_task(self._record(result))
            if self._skipped_too_many():
                await deploying
                raise _not_learning(self._skipped, self._trained)
            tasks.create_task(self._checkpoint(self._trained))
        await deploying
        await self._finish(batch)
        for watch in watches:
            watch.cancel()

    async def _finish(self, empty_batch: Batch) -> None:
        if self._skipped > 0 and self._skipped == self._trained:
            raise _not_learning(self._skipped, self._trained)
        # When the epochs run out, the last step is known only afterwards, so it may not have been evaluated.
        if self.run.data.eval and "eval/reward" not in self.history.last:
            self.history.amend(await self._evaluate(self._trained))
        await self._checkpoint(self._trained, final=True)
        self.history.close_ledger(empty_batch["closed"])

    def _skipped_too_many(self) -> bool:
        return self._skipped >= (MAX_SKIPPED_FIRST_STEPS if self._skipped == self._trained else MAX_SKIPPED_STEPS)

    async def _take_batch(self) -> tuple[Batch, float]:
        """The next step's batch, and the seconds spent waiting for it. It has no groups once the run is complete."""
        with self._waits.on("batch", self._trained + 1) as wait:
            batch: Batch = await self._call(MANAGER, "take_batch", step=self._trained + 1)
            wait["idle"] = not batch["groups"]
        return batch, wait["seconds"]

    async def _step(self, batch: Batch, waited: float) -> StepRecord | None:
        """Train on a batch. Returns None if a rollout worker has died with some of the batch's samples."""
        step = batch["step"]
        offload_seconds = await self._call_colocated_servers("sleep", step)
        with self._waits.on("train", step):
            reply: TrainReply = await self._call(
                TRAINER, "train", attachment=self._attachment, batch=batch, waited=waited
            )
        offload_seconds += await self._call_colocated_servers("wake_up", step)
        if "missing" in reply:
            await self._call(MANAGER, "give_back", step=step, missing=reply["missing"])
            return None
        previous_end = self._trained_at
        self._trained, self._trained_at = step, time.monotonic()
        result = reply["result"]
        self._skipped = result.get("skipped_steps", 0)
        result["metrics"] |= self._waits.add_batch_spans(step, batch["groups"], self._phases)
        if self._colocated_servers:
            result["metrics"]["time/offload"] = offload_seconds
        result["metrics"]["time/step"] = self._trained_at - previous_end
        return result

    async def _wait_for_worker(self, worker: str, tasks: asyncio.TaskGroup) -> "asyncio.Task[None]":
        """Wait until the worker answers. Returns a liveness watch: a task that raises when the worker dies."""
        with self._waits.on(worker):
            await self.peers.arequest(worker, "ping", None, None, ALWAYS)
        return tasks.create_task(_raise_on_death(worker, asyncio.wrap_future(self.peers.watch(worker))))

    async def _resync(self) -> TrainerPosition:
        """Ask the trainer for its last step, and bring the history and the manager to that step."""
        if not self._data:
            with self._waits.on("a rollout worker to check the prompts"):
                self._data = await survey(self.peers, self.run)
            self._emit({"kind": "survey", "data": self._data})
        prompts = prompts_per_epoch(self.run, self._data)
        with self._waits.on(TRAINER):
            position: TrainerPosition = await self._call(TRAINER, "attach", prompts=prompts)
        self._attachment = position["attachment"]
        await self._call_colocated_servers("wake_up")
        step, rollback, ledger = position["step"], position["rollback"], position["ledger"]
        self.history.rewind(step)
        await self._call(MANAGER, "open", rollback=rollback, step=step, ledger=ledger, data=self._data)
        self._trained, self._trained_at = step, time.monotonic()
        self._skipped = position["recent"][-1].get("skipped_steps", 0)
        self._emit({"kind": "position", "step": step})
        return position

    async def _catch_up(self, position: TrainerPosition) -> None:
        """Record the steps that the trainer has made and the history lacks, and deploy its current version."""
        for result in position["recent"]:
            if result["step"] > self.history.last["step"]:
                await self._record(result, result["step"] in position["versions"])
        if not self.run.servers:
            return
        last = self.history.last
        lacks_update_metrics = "logprob_gap" in last and last["logprob_gap"] is None  # written as the run stopped
        if last["step"] == position["step"] and lacks_update_metrics:
            self.history.amend(await self._deploy(position["step"]))
        else:
            await self._update_weights(position["step"])

    async def _record(self, result: StepRecord, published: bool = True) -> None:
        step, line = result["step"], metrics_line(result)
        if published and self.run.servers:
            line |= await self._deploy(step)
        if step or "eval/reward" in line:
            self.history.append(line, result["prompts"])
            self._emit({"kind": "step", "metrics": line})

    async def _deploy(self, step: int) -> dict[str, float]:
        """Have the servers load a step's version, and evaluate it if that is due. Returns the metrics of both."""
        started = time.monotonic()
        metrics = {"logprob_gap": await self._update_weights(step), "time/update": time.monotonic() - started}
        if self.run.evaluates(step):
            metrics |= await self._evaluate(step)
        return metrics

    async def _update_weights(self, number: int) -> float:
        with self._waits.on("publish", number):
            version: Version = await self._call(TRAINER, "version", attachment=self._attachment, number=number)
        with self._waits.on("update", number):
            gap = await self._call(MANAGER, "update", version=version)
        self.peers.submit(TRAINER, "release", {"attachment": self._attachment, "number": number}, timeout=None)
        return gap

    async def _checkpoint(self, step: int, final: bool = False) -> None:
        with self._waits.on("checkpoint", step) as wait:
            await self._call(TRAINER, "checkpoint", attachment=self._attachment, final=final)
            wait["idle"] = not Path(self.run.run_dir, "checkpoints", f"step_{step}").exists()  # none was due

    async def _evaluate(self, step: int) -> dict[str, float]:
        with self._waits.on("evaluation", step) as wait:
            answers = await evaluate(self.peers, self.run, self._data)
        self.history.save_answers(step, answers)
        metrics = evaluation_metrics(answers, self.run.eval)
        lines = summary(answers, self.run.eval)
        self._emit({"kind": "evaluation", "step": step, "metrics": metrics, "summary": lines})
        if self.run.checkpoint.best:
            await self._keep_if_best(step, metrics)
        return metrics | {"time/eval": wait["seconds"]}

    async def _keep_if_best(self, step: int, metrics: dict[str, float]) -> None:
        """This ends before the step's line is written, so that `best/` never lacks an evaluation of the history."""
        name = self.run.checkpoint.best
        if name and name not in metrics and not best_record(Path(self.run.run_dir, BEST)):
            raise ConfigError(missing_metric(name, metrics))
        with self._waits.on("the best model to be written"):
            await self._call(TRAINER, "evaluated", attachment=self._attachment, step=step, metrics=metrics)

    async def _call_colocated_servers(self, command: str, step: int | None = None) -> float:
        """Call the servers on the trainer's GPUs, and return the seconds that it took.

        A dead server is ignored, since it holds no GPU memory.
        """
        action = command.replace("_", " ")
        with self._waits.on(f"the servers to {action}") as wait:
            for outcome in await asyncio.gather(
                *(self._call(name, command) for name in self._colocated_servers), return_exceptions=True
            ):
                if isinstance(outcome, RemoteError):
                    raise RunFailed(f"a server failed to {action}: {outcome}")
        if self._colocated_servers and step:
            self._waits.add_span(command, step, time.time() - wait["seconds"], wait["seconds"])
        return wait["seconds"]

    async def _call(self, worker: str, name: str, **args: Any) -> Any:
        return await self.peers.arequest(worker, name, args, timeout=None)

    async def _handle_failure(self, error: BaseException) -> None:
        """Return if a resync will do. End the run on an error that no restart would mend. Raise anything else."""
        while isinstance(error, BaseExceptionGroup):
            error = error.exceptions[0]
        if is_error(error, RunFailed) and await self._trainer_is_lost():
            return  # the real cause: servers on other hosts refuse a version whose trainer has died
        if is_error(error, RunFailed, ConfigError, OSError):
            self._end({"kind": "failed", "reason": getattr(error, "message", str(error))})
        elif not is_error(error, WorkerDied, UnknownWorker, OutOfStep):
            raise error

    async def _trainer_is_lost(self) -> bool:
        try:
            if self._attachment:
                with self._waits.on(TRAINER):
                    await self._call(TRAINER, "confirm", attachment=self._attachment)
        except (WorkerDied, UnknownWorker, RemoteError):
            self._attachment = ""  # if the failure recurs before the next `attach`, it has another cause
            return True
        return False

    def _end(self, news: News) -> None:
        self._over = True
        self._emit(news)

    def _emit(self, news: News) -> None:
        self._news.put_nowait({"news": news, "spans": self._waits.take_spans()})


def _phases_of(run: RunConfig) -> list[str]:
    """The phases of a group that get a span in the timeline. Any other takes next to no time in this run."""
    is_supervised = run.trainer.is_supervised
    is_used = {
        "generation": not is_supervised,
        "workflow": is_supervised or bool(run.all_workflows),
        "reward": not is_supervised,
        "filter": bool(run.rollout.should_accept),
    }
    return [phase for phase, used in is_used.items() if used]


def _not_learning(skipped: int, step: int) -> RunFailed:
    state = "the model has not been trained" if skipped == step else f"nothing was learnt after step {step - skipped}"
    steps = "steps" if skipped > 1 else "step"
    return RunFailed(
        f"the gradient was not finite in every update of the last {skipped} {steps}, so all were "
        f"skipped and {state}. Look for NaN or infinity in a loss or advantage of your own, and at the size of the "
        "rewards and of trainer.lr"
    )


async def _raise_on_death(worker: str, ended: "asyncio.Future[Any]") -> None:
    await ended
    raise WorkerDied(f"{worker} died; the master is resynchronising")
