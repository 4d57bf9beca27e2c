"""Running the `realsys` command, and reading what it leaves."""

import contextlib
import json
import subprocess
import sys

import psutil
from control_support import alive, until

from realsys.runs.status import read_status

PATIENCE = 200


def lines(path):
    return (
        [json.loads(line) for line in path.read_text().splitlines(True) if line.endswith("\n")] if path.exists() else []
    )


class Run:
    """`realsys train` in the background. On leaving, none of its processes may be left."""

    def __init__(self, config, *args, **options):
        self.folder, self._log = config.parent / "run", config.parent / "output.txt"
        self._seen = set()
        with open(self._log, "w") as log:
            argv = [sys.executable, "-m", "realsys", "train", config, *args]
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

    def workers(self):
        return {worker["name"]: worker for worker in read_status(self.folder)["workers"]}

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
