"""`timeline.jsonl`: when each part of a run worked, and events such as faults. A rollback removes nothing from it."""

import contextlib
import os
import statistics
import threading
import time
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

from realsys.protocol import BatchGroup, GroupTimes, MasterWait
from realsys.runs.folder.files import append_whole, json_line

FORMAT_VERSION = 1
ERROR_CHARACTERS = 2000
SPAN_KINDS = frozenset(  # these have a `step` and `seconds`
    {"generation", "workflow", "reward", "filter"}
    | {"batch", "sleep", "train", "wake_up", "publish", "update", "evaluation", "checkpoint"}
)
MARK_FIELDS: dict[str, dict[str, type]] = {  # what the other kinds have, besides `time`
    "end": {"state": str},
    "fault": {"worker": str, "error": str},
    "recovery": {"worker": str},
    "rollback": {"step": int},
    "stall": {"error": str},
    "scale": {"worker": str, "count": int},
}

Event = dict[str, Any]


class Timeline:
    """Appends to `timeline.jsonl`. Only the controller writes that file."""

    def __init__(self, run_dir: Path) -> None:
        self._path, self._lock = run_dir / "timeline.jsonl", threading.Lock()
        self._down: dict[str, float] = {}  # the failure time of each worker that is still down
        with contextlib.suppress(OSError), open(self._path, "r+b") as file:
            file.seek(-1, os.SEEK_END)
            if file.read() != b"\n":  # a crash cut the last line short
                file.seek(0)
                file.truncate(file.read().rfind(b"\n") + 1)
        self.note("start", format_version=FORMAT_VERSION)

    def note(self, kind: str, **details: Any) -> None:
        self.add([{"kind": kind, "time": round(time.time(), 3), **details}])

    def add(self, events: list[Event]) -> None:
        # A full disk must not hide the failure that it causes.
        with self._lock, contextlib.suppress(OSError):
            append_whole(self._path, "".join(map(json_line, events)))

    def follow(self, worker: str, failed_at: float, error: str | None, running: bool) -> None:
        """Record each failure of a worker once, and its recovery."""
        if failed_at and self._down.get(worker) != failed_at:
            self._down[worker] = failed_at
            self.note("fault", worker=worker, error=str(error)[-ERROR_CHARACTERS:])
        elif running and not failed_at and worker in self._down:
            del self._down[worker]
            self.note("recovery", worker=worker)


class Waits:
    """Tracks what the master is waiting for, and turns finished waits into timeline spans."""

    def __init__(self) -> None:
        self._open: list[dict[str, Any]] = []
        self._over: list[Event] = []

    @contextlib.contextmanager
    def on(self, what: str, step: int | None = None) -> Iterator[dict[str, Any]]:
        """Track a wait. It becomes a span if it has a `step`, raises nothing, and was not marked `idle`."""
        wait: dict[str, Any] = {"what": what, "step": step, "since": time.monotonic()}
        began = time.time()
        self._open.append(wait)
        try:
            yield wait
        finally:
            self._open.remove(wait)
            wait["seconds"] = time.monotonic() - wait["since"]
        if step is not None and not wait.get("idle"):
            self.add_span(what, step, began, wait["seconds"])

    def current(self) -> list[MasterWait]:
        now = time.monotonic()
        return [MasterWait(what=wait["what"], step=wait["step"], seconds=now - wait["since"]) for wait in self._open]

    def add_batch_spans(self, step: int, groups: list[BatchGroup], phases: Collection[str]) -> dict[str, float]:
        """Add a span for each of `phases` of a batch. Returns the groups' mean times, as metrics.

        Generation's span covers all the groups, and each later one is that of the slowest group. A conversation
        alternates between generation and its environment, but is drawn as if it did all of its generation first.
        """
        if not (times := [GroupTimes(*each) for group in groups if (each := group.get("times"))]):
            return {}
        starts = [each.began for each in times]
        for phase in ("generation", "workflow", "reward", "filter"):
            seconds = [getattr(each, phase) for each in times]
            ends = [start + each for start, each in zip(starts, seconds, strict=True)]
            if phase in phases and phase == "generation":
                self.add_span(phase, step, min(starts), max(ends) - min(starts))
            elif phase in phases:
                self.add_span(phase, step, starts[seconds.index(max(seconds))], max(seconds))
            starts = ends
        names = ["generation", "workflow", "reward", "reward_queue", *({"filter"} & {*phases})]
        return {f"time/{name}": statistics.fmean(getattr(each, name) for each in times) for name in names}

    def take_spans(self) -> list[Event]:
        spans, self._over = self._over, []
        return spans

    def add_span(self, kind: str, step: int, began: float, seconds: float) -> None:
        self._over.append({"kind": kind, "time": round(began, 3), "seconds": round(seconds, 3), "step": step})
