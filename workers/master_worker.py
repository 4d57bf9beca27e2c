"""The master: take a batch, train, publish, evaluate, checkpoint, and write the metrics."""

import asyncio
import time
from pathlib import Path
from typing import Any

from realsys import AsyncWorker, Poll, RemoteError, WorkerDied, command
from realsys.config import Job
from realsys.control.errors import UnknownWorker
from realsys.models.host_files import check_run_folder
from realsys.protocol import ALWAYS, MANAGER, TRAINER, Batch, RunFailed
from realsys.rollout.eval_metrics import evaluation_metrics
from realsys.rollout.evaluation import evaluate, survey
from realsys.runs.folder.history import History, metrics_line
from realsys.runs.folder.timeline import Waits

SHOWN_ANSWERS = 5
# So many steps in a row without an update end the run; fewer if it has never made one.
MAX_SKIPPED_STEPS, MAX_SKIPPED_FIRST_STEPS = 10, 5


class MasterWorker(AsyncWorker):
    async def configure(self, job: Job) -> None:
        check_run_folder(job)
        self.run, self.history = job.run, History(job.run.run_dir)
        self._sleepers = [f"generation_server/{index}" for index in range(job.sleepers)]
        self._news: asyncio.Queue[dict[str, Any]] = asyncio.Queue()
        self._data: dict[str, Any] = {}
        self._waits, self._over, self._token = Waits(), False, ""
        self._trained, self._trained_at = 0, 0.0  # the last step, and when it ended

    async def poll(self) -> Poll:
        while not self._over:
            try:
                async with asyncio.TaskGroup() as tasks:
                    await self._train(tasks)
                self._end("finished", step=self.history.last["step"])
            except ExceptionGroup as group:
                await self._judge(group)
        return Poll.IDLE

    @command
    async def news(self) -> dict[str, Any]:
        """The next thing to tell the user. The last is of the kind `finished` or `failed`."""
        return await self._news.get()

    @command
    async def doing(self) -> dict[str, Any]:
        return {"waits": self._waits.current(), "trained": self._trained}

    async def _train(self, tasks: asyncio.TaskGroup) -> None:
        """While a step trains, the one before is written, brought to the servers, evaluated and checkpointed."""
        vigils = [tasks.create_task(_miss(await self._meet(worker))) for worker in (TRAINER, MANAGER)]
        place = await self._agree()
        recording = tasks.create_task(self._catch_up(place))
        if self.history.last["step"] < self._trained - 1:  # the trainer remembers only two steps' results
            await recording
        skipped = place["recent"][-1].get("skipped_steps", 0)
        while True:
            batch, waited = await self._take_batch()
            if not batch["groups"]:
                break
            if self._sleepers:  # they need their devices for the last version and its evaluation
                await recording
            if result := await self._step(batch, waited):
                await recording
                # Both calls go out while the manager is asked for a batch, so they reach the trainer before its passes.
                recording = tasks.create_task(self._record(result))
                skipped = result.get("skipped_steps", 0)
                if skipped >= (MAX_SKIPPED_FIRST_STEPS if skipped == self._trained else MAX_SKIPPED_STEPS):
                    await recording
                    raise _not_learning(skipped, self._trained)
                tasks.create_task(self._checkpoint(self._trained))
        await recording
        if skipped == self._trained > 0:
            raise _not_learning(skipped, self._trained)
        if self.run.data.eval and "eval/reward" not in self.history.last:  # the epochs ended; nobody knew it was last
            self.history.amend(await self._evaluate(self._trained))
        await self._checkpoint(self._trained, final=True)
        self.history.close_ledger(batch["closed"])
        for vigil in vigils:
            vigil.cancel()

    async def _take_batch(self) -> tuple[Batch, float]:
        """The next step's, and how long that took. It has no groups once the run is complete."""
        with self._waits.on("batch", self._trained + 1) as wait:
            batch = await self._call(MANAGER, "take_batch", step=self._trained + 1)
            wait["idle"] = not batch["groups"]
        return batch, wait["seconds"]

    async def _step(self, batch: Batch, waited: float) -> dict[str, Any] | None:
        """Its result, or None if a rollout worker has died with some of the samples."""
        step = batch["step"]
        await self._tell_sleepers("sleep")
        with self._waits.on("train", step):
            made = await self._call(TRAINER, "train", token=self._token, batch=batch, waited=waited)
        await self._tell_sleepers("rise")
        if "missing" in made:
            await self._call(MANAGER, "give_back", step=step, missing=made["missing"])
            return None
        before, self._trained, self._trained_at = self._trained_at, step, time.monotonic()
        made["result"]["metrics"] |= self._waits.account_for(step, batch["groups"])
        made["result"]["metrics"]["time/step"] = self._trained_at - before
        return made["result"]

    async def _meet(self, worker: str) -> "asyncio.Future[Any]":
        """Wait until the worker is there. The future tells of its end."""
        with self._waits.on(worker):
            await self.peers.arequest(worker, "ping", None, None, ALWAYS)
        return asyncio.wrap_future(self.peers.watch(worker))

    async def _agree(self) -> dict[str, Any]:
        """The trainer knows where the run stands. The history and the manager are brought to the same place."""
        if not self._data:
            with self._waits.on("a rollout worker to check the prompts"):
                self._data = await survey(self.peers, self.run)
            self._tell("survey", data=self._data)
        data = {key: self._data["train"][key] for key in ("rows", "skipped")}
        with self._waits.on(TRAINER):
            place = await self._call(TRAINER, "attach", prompts=data["rows"] - len(data["skipped"]))
        self._token = place["token"]
        await self._tell_sleepers("rise")
        self.history.rewind(place["step"])
        await self._call(MANAGER, "open", **data, **{key: place[key] for key in ("rollback", "step", "ledger")})
        self._trained, self._trained_at = place["step"], time.monotonic()
        self._tell("place", step=place["step"])
        return place

    async def _catch_up(self, place: dict[str, Any]) -> None:
        for result in place["recent"]:
            if result["step"] > self.history.last["step"]:
                await self._record(result, result["step"] in place["versions"])
        if self.history.last["step"] == place["step"] and self.history.last.get("logprob_gap", 0) is None:
            self.history.amend(await self._deploy(place["step"]))  # the line was written as the run stopped
        else:
            await self._update(place["step"])

    async def _record(self, result: dict[str, Any], published: bool = True) -> None:
        step, line = result["step"], metrics_line(result)
        if published:
            line |= await self._deploy(step)
        if step or "eval/reward" in line:
            self.history.append(line, result["prompts"])
            self._tell("step", metrics=line)

    async def _deploy(self, step: int) -> dict[str, float]:
        """Bring a step's version to the servers, and evaluate it if that is due. Returns the metrics of both."""
        started = time.monotonic()
        metrics = {"logprob_gap": await self._update(step), "time/update": time.monotonic() - started}
        if self.run.data.eval and (step in (0, self.run.trainer.steps) or _is_due(step, self.run.eval.every)):
            metrics |= await self._evaluate(step)
        return metrics

    async def _update(self, number: int) -> float:
        with self._waits.on("publish", number):
            version = await self._call(TRAINER, "version", token=self._token, number=number)
        with self._waits.on("update", number):
            gap = await self._call(MANAGER, "update", version=version)
        self.peers.submit(TRAINER, "release", {"token": self._token, "number": number}, timeout=None)
        return gap

    async def _checkpoint(self, step: int, final: bool = False) -> None:
        with self._waits.on("checkpoint", step) as wait:
            await self._call(TRAINER, "checkpoint", token=self._token, final=final)
            wait["idle"] = not Path(self.run.run_dir, "checkpoints", f"step_{step}").exists()  # none was due

    async def _evaluate(self, step: int) -> dict[str, float]:
        with self._waits.on("evaluation", step) as wait:
            answers = await evaluate(self.peers, self.run, self._data["eval"])
        self.history.save_answers(step, answers)
        metrics = evaluation_metrics(answers, self.run.eval)
        firsts = answers[:: self.run.eval.samples]
        self._tell("evaluation", step=step, metrics=metrics, answers=firsts[:SHOWN_ANSWERS], rows=len(firsts))
        return metrics | {"time/eval": wait["seconds"]}

    async def _tell_sleepers(self, command: str) -> None:
        """The servers that share the trainer's devices. One that is being replaced holds none of their memory."""
        with self._waits.on(f"the servers to {command}"):
            for outcome in await asyncio.gather(
                *(self._call(name, command) for name in self._sleepers), return_exceptions=True
            ):
                if isinstance(outcome, RemoteError):
                    raise RunFailed(f"a server failed to {command}: {outcome}")

    async def _call(self, worker: str, name: str, **args: Any) -> Any:
        return await self.peers.arequest(worker, name, args, timeout=None)

    async def _judge(self, error: BaseException) -> None:
        """Return if the workers only need to agree again, or if the run is over."""
        while isinstance(error, BaseExceptionGroup):
            error = error.exceptions[0]
        kind = error.type_name if isinstance(error, RemoteError) else type(error).__name__
        if kind == RunFailed.__name__ and await self._trainer_is_lost():
            return  # servers on other hosts refuse a version whose trainer has died
        if kind in (RunFailed.__name__, "ConfigError", "OSError"):
            self._end("failed", reason=getattr(error, "message", str(error)))
        elif kind not in ("WorkerDied", "UnknownWorker", "OutOfStep"):
            raise error

    async def _trainer_is_lost(self) -> bool:
        try:
            if self._token:
                with self._waits.on(TRAINER):
                    await self._call(TRAINER, "confirm", token=self._token)
        except (WorkerDied, UnknownWorker, RemoteError):
            self._token = ""  # so that a failure which has another cause is believed when it comes again
            return True
        return False

    def _end(self, kind: str, **details: Any) -> None:
        self._over = True
        self._tell(kind, **details)

    def _tell(self, kind: str, **details: Any) -> None:
        self._news.put_nowait({"kind": kind, "spans": self._waits.take_spans(), **details})


def _not_learning(skipped: int, step: int) -> RunFailed:
    state = "the model has not been trained" if skipped == step else f"nothing was learnt after step {step - skipped}"
    return RunFailed(
        f"the gradient was not finite in every update of the last {skipped} step{'s' * (skipped > 1)}, so all were "
        f"skipped and {state}. Look for NaN or infinity in a loss or advantage of your own, and at the size of the "
        "rewards and of trainer.lr"
    )


async def _miss(end: "asyncio.Future[Any]") -> None:
    await end
    raise WorkerDied("a worker that the master had agreed with has ended")


def _is_due(step: int, every: int | None) -> bool:
    return every is not None and step % every == 0
