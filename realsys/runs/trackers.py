"""Sending a run's metrics to TensorBoard and to Weights & Biases."""

import json
import math
import os
import queue
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, Protocol, Self

from realsys.config import RunConfig
from realsys.config.recorded import shown_settings
from realsys.errors import ConfigError, needs
from realsys.protocol import News
from realsys.runs.folder.files import write_whole
from realsys.terminal import say

UPLOAD_SECONDS = 120.0  # for the last upload; by default wandb waits for ever if the network is down
CLOSE_SECONDS = 10.0  # extra time, for a tracker that overruns UPLOAD_SECONDS
MAX_WAITING_CALLS = 10_000


class Tracker(Protocol):
    def rewind(self, step: int) -> None: ...
    def log(self, step: int, values: dict[str, float]) -> None: ...
    def close(self, failed: bool) -> None: ...


class _TrackerThread:
    """Calls one tracker in a thread of its own, so that neither its errors nor its slowness reach the run."""

    def __init__(self, name: str, run: RunConfig) -> None:
        self._name, self._dropped = name, False
        self._calls = queue.SimpleQueue[Callable[[Tracker], None] | None]()
        self._thread = threading.Thread(target=self._run_calls, args=[run], name=f"realsys-{name}", daemon=True)
        self._thread.start()

    def send(self, call: Callable[[Tracker], None]) -> None:
        if self._calls.qsize() >= MAX_WAITING_CALLS:
            self._drop(f"it is {MAX_WAITING_CALLS:,} steps behind")
        if not self._dropped:
            self._calls.put(call)

    def finish(self, deadline: float) -> None:
        self._calls.put(None)
        self._thread.join(0 if self._dropped else max(0.0, deadline - time.monotonic()))
        if self._thread.is_alive():
            self._drop("it did not finish in time")

    def _run_calls(self, run: RunConfig) -> None:
        try:
            tracker = _KINDS[self._name](run, Path(run.run_dir, "logs"))
            while call := self._calls.get():
                call(tracker)
        except BaseException as error:  # a tracker's library may raise anything
            self._drop(str(error) or repr(error))

    def _drop(self, reason: str) -> None:
        if not self._dropped:
            self._dropped = True
            say(f"warning: {self._name} has failed, and gets no more metrics: {reason}")


class Trackers:
    """Sends metrics to each tracker.

    One that fails is dropped with a warning, since `metrics.jsonl` has the same data.
    """

    def __init__(self, run: RunConfig) -> None:
        self._threads = [_TrackerThread(name, run) for name in dict.fromkeys(run.report_to)]

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, *exc_info: object) -> None:
        self._each(lambda tracker: tracker.close(failed=kind is not None))
        deadline = time.monotonic() + UPLOAD_SECONDS + CLOSE_SECONDS
        for thread in self._threads:
            thread.finish(deadline)

    def show(self, news: News) -> None:
        if news["kind"] == "position":
            step = news["step"]
            self._each(lambda tracker: tracker.rewind(step))
        elif news["kind"] == "evaluation":
            self._log(news["step"], news["metrics"])
        elif news["kind"] == "step":  # its `eval/` metrics have had their own news
            metrics = {name: value for name, value in news["metrics"].items() if not name.startswith("eval/")}
            self._log(metrics.pop("step"), metrics)

    def _log(self, step: int, metrics: dict[str, Any]) -> None:
        values = {name: float(value) for name, value in metrics.items() if value is not None and math.isfinite(value)}
        self._each(lambda tracker: tracker.log(step, values))

    def _each(self, call: Callable[[Tracker], None]) -> None:
        for thread in self._threads:
            thread.send(call)


class _TensorBoard:
    def __init__(self, run: RunConfig, logs: Path) -> None:
        with needs("tensorboard"):
            from tensorboard.compat.proto.event_pb2 import Event
            from tensorboard.summary.writer.event_file_writer import EventFileWriter

        self._event, self._writer = Event, EventFileWriter(str(logs / "tensorboard"), flush_secs=5)

    def rewind(self, step: int) -> None:
        """At this marker, TensorBoard forgets what it has read of later steps."""
        self._add(step + 1, session_log={"status": "START"})

    def log(self, step: int, values: dict[str, float]) -> None:
        self._add(step, summary={"value": [{"tag": name, "simple_value": value} for name, value in values.items()]})

    def close(self, failed: bool) -> None:
        self._writer.close()

    def _add(self, step: int, **content: Any) -> None:
        self._writer.add_event(self._event(wall_time=time.time(), step=step, **content))


class _WandB:
    def __init__(self, run: RunConfig, logs: Path) -> None:
        with needs("wandb"):
            import wandb

        id_file = logs / "wandb" / "id"  # so that a resumed run goes on as the same one
        _claim_id(id_file, Path(run.run_dir))

        def start() -> Any:
            return wandb.init(
                project=os.environ.get("WANDB_PROJECT", "realsys"),
                name=os.environ.get("WANDB_NAME", Path(run.run_dir).name),
                id=os.environ.get("WANDB_RUN_ID") or id_file.read_text(encoding="utf-8"),
                dir=str(logs),
                config=shown_settings(run),
                resume="allow",
                reinit="create_new",  # the program that calls `realsys.train` may have a run of its own
                settings=wandb.Settings(console="off", quiet=True, finish_timeout=UPLOAD_SECONDS),
            )

        # By default wandb prompts for a key on the terminal, which suspends a background job.
        mode = wandb.setup().settings.mode
        if mode not in ("offline", "dryrun", "disabled") and not wandb.login(prompt=False, verify=False):
            raise ConfigError("it has no API key. Run `wandb login`, or set WANDB_MODE=offline, which needs no account")
        try:
            self._run = start()
        except wandb.Error as error:
            if "deleted" not in str(error) or os.environ.get("WANDB_RUN_ID"):
                raise
            say("this run was deleted in wandb, so it goes on there under a new id")
            write_whole(id_file, [os.urandom(6).hex()])
            self._run = start()
        # wandb's built-in step may only grow, so it would drop the steps that are repeated after a rollback.
        self._run.define_metric("*", step_metric="step")

    def rewind(self, step: int) -> None:
        """Nothing to do: wandb keeps both the undone steps and their replacements."""

    def log(self, step: int, values: dict[str, float]) -> None:
        self._run.log({"step": step, **values})

    def close(self, failed: bool) -> None:
        self._run.finish(exit_code=int(failed))


def _claim_id(id_file: Path, run_dir: Path) -> None:
    """A copy of a run's folder gets a new id, or it would write into the original's run. A moved one keeps its id."""
    owner = id_file.with_name("owner")
    run_dir.mkdir(parents=True, exist_ok=True)
    marks = [str(run_dir.stat().st_ino), json.dumps(str(run_dir.resolve()))]
    is_copy = owner.exists() and set(marks).isdisjoint(owner.read_text(encoding="utf-8").splitlines())
    if is_copy:
        say("this folder is a copy, so it becomes a new run in wandb. WANDB_RUN_ID names another")
    if is_copy or not id_file.exists():
        write_whole(id_file, [os.urandom(6).hex()])
    write_whole(owner, [f"{mark}\n" for mark in marks])


_KINDS: dict[str, Callable[[RunConfig, Path], Tracker]] = {"tensorboard": _TensorBoard, "wandb": _WandB}
