"""Running the `realsys` command, and reading what it leaves."""

import contextlib
import json
import os
import signal
import subprocess
import sys

import psutil

from realsys.dispatch.row_order import place_at
from realsys.runs.folder.checkpoints import read_state
from realsys.runs.status import read_status
from support.control import alive, until

PATIENCE = 200


def lines(path):
    return (
        [json.loads(line) for line in path.read_text().splitlines(True) if line.endswith("\n")] if path.exists() else []
    )


class Run:
    """`realsys train`, or another `command`, in the background. On leaving, none of its processes may be left."""

    def __init__(self, config, *args, inside=(), command="train", folder=None, **options):
        self.folder = folder or config.parent / "run"
        self._log = folder.with_suffix(".txt") if folder else config.parent / "output.txt"
        self._seen = set()
        with open(self._log, "w") as log:
            argv = [*inside, sys.executable, "-m", "realsys", command, config, *args]
            self.process = subprocess.Popen(argv, stdout=log, stderr=log, **options)

    @property
    def output(self):
        return self._log.read_text()

    @property
    def metrics(self):
        return lines(self.folder / "metrics.jsonl")

    @property
    def samples(self):
        steps = [line["step"] for line in self.metrics if line["step"]]
        return {step: lines(self.folder / "rollouts" / f"step_{step}.jsonl") for step in steps}

    @property
    def status(self):
        return read_status(self.folder)

    def advance(self, steps=1):
        """Wait for that many steps beyond the present one."""
        target = self.status["step"] + steps
        self.wait_until(lambda: self.status["step"] >= target)

    def replace(self, name, number=signal.SIGKILL):
        """Signal a worker, and wait until another process runs in its place."""
        old = self.workers()[name]["pid"]
        os.kill(old, number)
        self.wait_until(lambda: (now := self.workers()[name])["pid"] != old and now["state"] == "RUNNING")

    def workers(self):
        return {worker["name"]: worker for worker in self.status["workers"]}

    def descendants(self):
        with contextlib.suppress(psutil.NoSuchProcess):
            self._seen |= {child.pid for child in psutil.Process(self.process.pid).children(recursive=True)}
        return self._seen

    def wait_until(self, condition):
        def reached():
            assert self.process.poll() is None or condition(), self.output
            return condition()

        found = until(reached, PATIENCE)
        self.descendants()
        return found

    def reach(self, step):
        self.wait_until(lambda: any(line["step"] >= step for line in self.metrics))

    def finish(self, code=0):
        assert self.process.wait(PATIENCE) == code, self.output
        return self

    def __enter__(self):
        return self

    def __exit__(self, *exc_info):
        if self.process.poll() is None:
            self.descendants()
            self.process.kill()
        self.process.wait()
        until(lambda: not any(map(alive, self._seen)), 10)


def train(config, *args, code=0, **options):
    with Run(config, *args, **options) as run:
        return run.finish(code)


def check_history(run, rows, group_size, max_staleness):
    """The files tell one history, in which no prompt is lost or trained twice, and no token is too old."""
    steps, samples = [line["step"] for line in run.metrics if line["step"]], run.samples
    assert steps == list(range(1, len(steps) + 1))
    assert len(list((run.folder / "rollouts").glob("step_*"))) == len(steps)
    journal = lines(run.folder / "ledger.jsonl")
    assert [line["step"] for line in journal] == steps
    for line in journal:
        found = samples[line["step"]]
        assert [[each["epoch"], each["row"]] for each in found] == [
            p for p in line["trained"] for _ in range(group_size)
        ]
        assert all(0 <= line["step"] - 1 - version <= max_staleness for each in found for version in each["versions"])
    ledger = read_state(run.folder / "final")["ledger"]
    order, waiting = ledger["order"], {tuple(entry[2:4]) for entry in ledger["waiting"]}
    drawn = {place_at(each, "train", rows, order["seeds"]["train"])[:2] for each in range(order["cursors"]["train"])}
    assert sorted(tuple(place) for line in journal for place in line["trained"]) == sorted(drawn - waiting)
