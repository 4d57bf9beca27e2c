"""Kills and freezes the processes of a real run at random, times each recovery, and checks the history that is left."""

import argparse
import collections
import contextlib
import os
import random
import signal
import statistics
import sys
import tempfile
import time
from pathlib import Path

import psutil

import realsys
from realsys.runs.checkpoints import Checkpoints
from realsys.runs.status import command_run

sys.path.append(str(Path(__file__).resolve().parent.parent / "tests"))
from run_support import Run, check_history, train
from tiny import REWARDS, save_model, write_task

HEARTBEAT_SECONDS = 3
ROWS = 64


def strike(run: Run, victim: str, number: int, rng: random.Random) -> float:
    """Seconds from the signal until the victim is replaced, and a step has been made after that."""
    started = time.monotonic()
    if victim == "redis":
        (redis,) = (child for child in psutil.Process(run.process.pid).children() if "redis" in child.name())
        redis.send_signal(number)
        run.advance(2)
        seconds = time.monotonic() - started
        with contextlib.suppress(psutil.NoSuchProcess):
            redis.resume()
        return seconds
    run.replace(rng.choice([name for name in run.workers() if name.startswith(victim)]), number)
    step = run.status["step"]
    if victim == "model_worker":  # it goes back to a checkpoint first
        run.wait_until(lambda: run.status["step"] != step)
    run.advance()
    return time.monotonic() - started


def chaos(folder: Path, model: str, faults: int, seed: int) -> None:
    settings = {
        "data": {"eval": "test.jsonl"},
        "eval": {"every": 25, "limit": 4},
        "trainer": {"steps": 10**6, "lr": 1e-4},
        "checkpoint": {"every": 10},
        "watchdog": {"heartbeat_timeout": HEARTBEAT_SECONDS},
        "workers": {"generation_server": 2, "rollout_worker": 2},
    }
    config = write_task(folder, model, ROWS, **settings)
    rng, seconds = random.Random(seed), collections.defaultdict(list)
    with Run(config) as run:
        run.reach(5)
        for count in range(faults):
            time.sleep(rng.random() / 2)
            victim = rng.choice([*realsys.WORKER_TYPES, "redis"])
            number = rng.choice([signal.SIGKILL, signal.SIGKILL, signal.SIGSTOP])
            if rng.random() < 0.2:  # a second fault, in the middle of the first one's recovery
                others = [each for name, each in run.workers().items() if not name.startswith(victim)]
                with contextlib.suppress(ProcessLookupError):
                    os.kill(rng.choice(others)["pid"], signal.SIGKILL)
                seconds["two at once", "SIGKILL"].append(strike(run, victim, signal.SIGKILL, rng))
                run.wait_until(lambda: {each["state"] for each in run.workers().values()} == {"RUNNING"})
            else:
                seconds[victim, number.name].append(strike(run, victim, number, rng))
            print(f"fault {count + 1}: {victim}, at step {run.status['step']}", file=sys.stderr)
        command_run(run.folder, "stop", 30)
        run.finish(75)
    last = Checkpoints(run.folder).latest_step() + 5
    check_history(train(config, f"trainer.steps={last}"), ROWS, 4, 2)
    print(f"{faults} faults in {last} steps: no prompt lost or trained twice, no token over the bound, no orphan")
    print(f"{'':28}{'faults':>7}{'median s':>10}{'worst s':>9}   (a freeze is noticed after {HEARTBEAT_SECONDS} s)")
    for (victim, name), times in sorted(seconds.items()):
        print(f"{victim:19}{name:9}{len(times):7}{statistics.median(times):10.1f}{max(times):9.1f}")


SLOW_SERVER = """
import time, realsys

class Slow(realsys.load_worker("generation_server")):
    '''Each decode step waits, as for a GPU, so that the servers and not the cores limit the run.'''

    def configure(self, config):
        super().configure(config)
        step = self.engine.step
        self.engine.step = lambda: (time.sleep(0.03 * self.engine.busy), step())[1]
"""


def lose_a_server(folder: Path, model: str) -> None:
    workers = {"generation_server": {"count": 2, "class": "rewards.py:Slow"}}
    settings = {"trainer": {"steps": 10**6, "lr": 0}, "server": {"max_running": 4}, "sampling": {"ignore_eos": True}}
    with Run(write_task(folder, model, rewards=REWARDS + SLOW_SERVER, workers=workers, **settings)) as run:

        def rate(action) -> float:
            started, step = time.monotonic(), run.status["step"]
            action()
            return (run.status["step"] - step) / (time.monotonic() - started)

        run.reach(10)
        rates = [(rate(lambda: time.sleep(8)), rate(lambda: run.replace("generation_server/1"))) for _ in range(5)]
    both, one = map(statistics.fmean, zip(*rates, strict=True))
    print(f"two servers: {both:.2f} steps a second; while one restarts: {one:.2f}, or {one / both:.0%}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--faults", type=int, default=100)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        tiny = save_model(Path(scratch, "model"))
        for name in ("chaos", "loss"):
            Path(scratch, name).mkdir()
        try:
            chaos(Path(scratch, "chaos"), tiny, args.faults, args.seed)
        except AssertionError:
            print(Path(scratch, "chaos/output.txt").read_text()[-5000:], file=sys.stderr)
            raise
        lose_a_server(Path(scratch, "loss"), tiny)
