"""Monitors a live run from the controller: serves `realsys status`, `scale`, `pause` and `stop`, and detects stalls."""

import asyncio
import contextlib
import itertools
import logging
import time
from typing import Any

from realsys.config import EXTERNAL_START_SECONDS, SINGLE_WORKERS, RunConfig
from realsys.control.controller import Controller
from realsys.control.registry import WORKER_TYPES
from realsys.errors import ConfigError, RealsysError, suggestion
from realsys.masking import mask
from realsys.protocol import ALWAYS, MANAGER, RunFailed, RunStopped
from realsys.runs.diagnosis import Answers, diagnose, version_and_load
from realsys.runs.folder.timeline import Timeline
from realsys.runs.status import StatusFile
from realsys.runs.watchdog import Watchdog
from realsys.runs.write_progress import WriteProgress

logger = logging.getLogger(__name__)

ANSWER_SECONDS = 1.0
SILENT_SECONDS = 5.0  # report a silent worker after this; a sync worker answers only between polls
DRAIN_SECONDS = 120.0


class RunMonitor:
    """Every method except `stepped` and `watch` runs in the controller's event loop."""

    def __init__(self, controller: Controller, run: RunConfig, status: StatusFile, timeline: Timeline) -> None:
        self._controller, self._supervisor, self._run, self._status = controller, controller.supervisor, run, status
        self._timeline = timeline
        self.verdict: RealsysError | None = None  # the reason, if the monitor has ended the run
        self._orders: dict[str, Any] = {"number": 0, "paused": False, "counts": {}}
        self._watchdog, self._furthest = Watchdog(run, time.monotonic()), -1
        self._asked: dict[str, tuple[float, asyncio.Future[Any]]] = {}
        self._answers: Answers = {}
        self._scaling = asyncio.Lock()
        self._writes = WriteProgress(self._supervisor, run.run_dir)
        self._supervisor.last_progress["model_worker"] = self._writes.last_advance
        commands: dict[str, Any] = {"status": self.status, "scale": self.scale, "pause": self.pause, "stop": self.stop}
        self._supervisor.commands |= {f"run.{name}": each for name, each in commands.items()}
        self._supervisor.commands["run.orders"] = lambda: self._orders
        self._supervisor.commands["run.reset_restarts"] = self._supervisor.reset_restarts
        # Counted here, since a trainer that is restarted on another host finds no trace of the one before.
        self._supervisor.commands["run.rollback"] = itertools.count().__next__
        self._supervisor.on_change = self._changed
        server = self._supervisor.server
        status.update(endpoint=server.address.commands, secret_file=server.secret.path)

    def watch(self) -> None:
        self._controller.call_soon(self._supervisor.spawn_task, self._watch_for_stalls())

    def stepped(self, step: int) -> None:
        def note() -> None:
            self._watchdog.advance(time.monotonic(), new_step=True)
            if step > self._furthest:  # only a new step resets the restart counts, not a repeated one
                self._furthest = step
                self._supervisor.reset_restarts_of_stable_workers()

        self._controller.call_soon(note)

    async def status(self) -> dict[str, Any]:
        workers, _ = await asyncio.gather(self._supervisor.status(), self._poll_workers())
        for worker in workers:
            worker |= version_and_load(worker["name"], self._answers)
            if self._orders["paused"] and worker["state"] == "RUNNING" and _group_of(worker["name"]) in WORKER_TYPES:
                worker["state"] = "PAUSED"
        return self._status.current | {"workers": workers}

    async def pause(self, paused: bool) -> None:
        self._status.update(paused=paused)
        self._timeline.note("pause" if paused else "resume")
        logger.info("paused; the step and the groups that are under way will finish" if paused else "resumed")
        with contextlib.suppress(RealsysError):  # a manager that is starting asks for its orders itself
            await self._order(10, paused=paused)

    async def scale(self, counts: dict[str, int]) -> None:
        for name, count in counts.items():
            if name in self._run.models:
                raise ConfigError(f"to change a named model's servers, stop the run and resume it with models.{name}")
            if name not in self._run.workers:
                raise ConfigError(f"the run has no workers of the type {name!r}{suggestion(name, self._run.workers)}")
            if name not in self._run.started_workers:
                raise ConfigError(f"this run samples nothing, so it has no {name} to scale")
            if name in SINGLE_WORKERS and count != 1:
                raise ConfigError(f"a run has one {name}, not {count}")
            if name == "model_worker" and count != self._run.workers[name].count:
                raise ConfigError(f"to change the ranks, stop the run and resume it with workers.{name}={count}")
            if name == "generation_server" and 0 < len(self._run.server.urls) < count:
                raise ConfigError(f"server.urls has only {len(self._run.server.urls)} servers")
            least = 1 if name in WORKER_TYPES else 0
            if not least <= count <= 4096:
                raise ConfigError(f"the count of {name} must be from {least} to 4096, not {count}")
        if self._status.current["state"] == "starting":
            raise ConfigError("the run is still starting; try again in a moment")
        async with self._scaling:
            await self._order(10, counts=self._orders["counts"] | counts)
            with contextlib.suppress(TimeoutError):  # work left on removed workers is redone elsewhere
                await self._controller.arequest(MANAGER, "drained", None, DRAIN_SECONDS, ALWAYS)
            for name, count in counts.items():
                await self._supervisor.scale(name, count, EXTERNAL_START_SECONDS)
                self._timeline.note("scale", worker=name, count=count)
                logger.info("scaled to %d of %s", count, name)

    async def stop(self) -> None:
        self._end(RunStopped("`realsys stop`"))

    def _changed(self, rows: list[dict[str, Any]]) -> None:
        # A replaced worker's whole traceback is in its log.
        self._status.update(workers=[row | {"error": _shortened(row["error"])} for row in rows])
        for name, slot in self._supervisor.slots.items():
            self._timeline.follow(name, slot.failed_at, slot.error, slot.state == "RUNNING")

    async def _order(self, timeout: float, **changes: Any) -> None:
        self._orders = self._orders | changes | {"number": self._orders["number"] + 1}
        await self._controller.arequest(MANAGER, "set_orders", {"orders": self._orders}, timeout, ALWAYS)

    async def _watch_for_stalls(self) -> None:
        watchdog = self._watchdog = Watchdog(self._run, time.monotonic())
        while self.verdict is None:
            slept = time.monotonic()
            await asyncio.sleep(watchdog.period)
            suspended = time.monotonic() - slept > watchdog.period + SILENT_SECONDS  # this process was suspended
            await self._poll_workers()
            written = await self._writes.last_advance() > slept
            if self._orders["paused"] or suspended or written:
                watchdog.advance(time.monotonic())
            if verdict := watchdog.verdict(time.monotonic()):
                quiet = watchdog.quiet_for(time.monotonic())
                lines = [f"nothing has advanced for {quiet:.0f} s:", *self._status.current["waiting"]]
                message = "\n  ".join(lines) + f"\nEvery worker's stacks are in {self._run.run_dir}/logs"
                self._timeline.note("stall", error="\n".join(lines))
                await self._dump_stacks()
                if verdict == "end":
                    self._end(RunFailed(message))
                else:
                    logger.warning("warning: %s", message)

    async def _poll_workers(self) -> None:
        """Ask each worker what it is doing. A slow worker is not asked again, and its late reply still counts."""
        ours = {*WORKER_TYPES, *self._run.models}
        slots = {name: slot for name, slot in self._supervisor.slots.items() if _group_of(name) in ours}
        for name, slot in slots.items():
            if slot.state == "RUNNING" and slot.address and name not in self._asked:
                self._asked[name] = time.monotonic(), asyncio.ensure_future(slot.call("doing"))
        if self._asked:
            await asyncio.wait([reply for _, reply in self._asked.values()], timeout=ANSWER_SECONDS)
        for name, (_, reply) in list(self._asked.items()):
            if reply.done():
                del self._asked[name]
                answer = {} if reply.exception() else reply.result()
                if answer.get("progress", 0) > self._answers.get(name, {}).get("progress", 0):
                    self._watchdog.advance(time.monotonic())
                self._answers[name] = answer
        self._answers = {name: self._answers[name] for name in self._answers if name in slots and slots[name].address}
        lines = diagnose(self._answers)
        lines += [
            f"{name} is starting" for name, slot in slots.items() if slot.state != "RUNNING" and not slot.task.done()
        ]
        lines += [f"{name} has ended as {slot.state}" for name, slot in slots.items() if slot.task.done()]
        for name, (asked, _) in self._asked.items():
            if (silent := time.monotonic() - asked) > SILENT_SECONDS:
                lines.append(f"{name} has not answered for {silent:.0f} s")
        self._status.update(waiting=lines)

    async def _dump_stacks(self) -> None:
        for name, slot in self._supervisor.slots.items():
            if slot.dump_stacks() and _group_of(name) == "rollout_worker":
                slot.call("dump_reward_stacks", timeout=ANSWER_SECONDS)
        await asyncio.sleep(ANSWER_SECONDS)  # a signal has no reply

    def _end(self, verdict: RealsysError) -> None:
        self.verdict = self.verdict or verdict
        self._supervisor.spawn_task(self._supervisor.stop("interrupt"))


def _shortened(error: str | None) -> str | None:
    error = error and mask(error)  # first, since half of a secret would not be recognised
    return f"{error[:500]}\n...\n{error[-1500:]}" if error and len(error) > 2000 else error


def _group_of(name: str) -> str:
    return name.rpartition("/")[0]
