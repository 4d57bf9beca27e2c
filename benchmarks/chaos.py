"""Puts a real run through random faults, times each recovery, and checks that the ledger is exact afterwards.

The run's folder is a tmpfs in a mount namespace of this program's own, so that it can be filled. That needs Linux.
"""

import argparse
import collections
import contextlib
import json
import os
import random
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import psutil

import realsys
from realsys.runs.folder.checkpoints import Checkpoints
from realsys.runs.folder.files import by_step
from realsys.runs.status import command_run

sys.path.append(str(Path(__file__).resolve().parent.parent / "tests"))
from support import forking
from support.control import freeze
from support.full_disk import fill
from support.runs import Run, check_history, lines, train
from support.tiny import REWARDS, save_model, write_task

HEARTBEAT_SECONDS = 3
OUTAGE_SECONDS = 3
ROWS = 64
CALM_STEPS = 50  # before the first fault, to time an undisturbed step
# Faults are dealt from shuffled copies of this deck, so that every 15 include each kind.
DECK = ["kill"] * 5 + ["freeze", "two_at_once"] * 2
DECK += ["redis", "hang_up", "controller_killed", "damaged_checkpoint", "full_disk", "reward_outage"]

SERVICE = """
import pathlib

def service(completions):
    if (outage := pathlib.Path(__file__).with_name("outage")).exists():
        outage.with_name("refused").touch()
        raise ConnectionError("the grader is down")
    return vowels(completions)
"""


class Faults:
    """Each fault is a method, which returns once the run has recovered and made a step. It may return a detail."""

    def __init__(self, config: Path, rng: random.Random) -> None:
        self.config, self.rng, self.run = config, rng, Run(config)

    def kill(self) -> str:
        return self._replace(self.rng.choice(list(realsys.WORKER_TYPES)), signal.SIGKILL)

    def freeze(self) -> str:
        return self._replace(self.rng.choice(list(realsys.WORKER_TYPES)), signal.SIGSTOP)

    def two_at_once(self) -> None:
        first, second = self.rng.sample(list(realsys.WORKER_TYPES), 2)
        os.kill(self.run.workers()[self._one_of(first)]["pid"], signal.SIGKILL)
        self._replace(second, signal.SIGKILL)

    def redis(self) -> None:
        (redis,) = (child for child in psutil.Process(self.run.process.pid).children() if "redis" in child.name())
        redis.send_signal(self.rng.choice([signal.SIGKILL, signal.SIGSTOP]))
        self.run.advance(2)
        with contextlib.suppress(psutil.NoSuchProcess):
            redis.resume()

    def hang_up(self) -> None:
        step = self.run.status["step"]
        self.run.process.send_signal(signal.SIGHUP)
        self.run.finish(75)
        assert Checkpoints(self.run.folder).latest_step() >= step, "a hang-up lost a step"
        self._resume()

    def controller_killed(self) -> None:
        self.run.descendants()
        self.run.process.kill()
        self._resume()

    def damaged_checkpoint(self) -> None:
        """Half of a file of the latest is zeroed, and the trainer is killed, so that the run goes back."""
        checkpoints = self.run.folder / "checkpoints"
        self.run.wait_until(lambda: len(by_step(checkpoints)) > 1)
        freeze(self.run.workers()["model_worker/0"]["pid"])  # or it could write a newer one meanwhile
        latest, seen = [*by_step(checkpoints).values()][-1], len(self.run.output)
        with open(self.rng.choice(sorted(latest.rglob("*.safetensors"))), "r+b") as file:
            size = file.seek(0, os.SEEK_END)
            file.write(bytes(size - file.seek(size // 2)))
        self._replace("model_worker", signal.SIGKILL)
        said = self.run.output[seen:].splitlines()
        assert any(latest.name in line and "damaged" in line for line in said), "the damage was not named"

    def full_disk(self) -> None:
        filler, seen = self.run.folder / "filler", len(self.run.output)
        self.run.wait_until(lambda: fill(filler) or self.run.process.poll() is not None)
        said = self.run.finish(1).output[seen:]
        assert "Free some space" in said and "restarted" not in said, "a full disk did not end the run clearly"
        filler.unlink()
        self._resume()

    def reward_outage(self) -> None:
        outage, refused = self.config.with_name("outage"), self.config.with_name("refused")
        refused.unlink(missing_ok=True)
        outage.touch()
        self.run.wait_until(refused.exists)
        time.sleep(OUTAGE_SECONDS)
        outage.unlink()
        self.run.advance()

    def settle(self) -> None:
        self.run.wait_until(lambda: {each["state"] for each in self.run.workers().values()} == {"RUNNING"})

    def _one_of(self, kind: str) -> str:
        return self.rng.choice([name for name in self.run.workers() if name.startswith(kind)])

    def _replace(self, kind: str, number: int) -> str:
        self.run.replace(self._one_of(kind), number)
        since = time.time()
        self.run.wait_until(lambda: self._trained_since(since))
        return kind

    def _resume(self) -> None:
        self.run.__exit__()  # no process may be left
        self.run, since = Run(self.config), time.time()
        self.run.wait_until(lambda: self._trained_since(since))

    def _trained_since(self, since: float) -> bool:
        """Whether a step that began later has finished. The step's number can't tell, since it may have gone back."""
        with open(path := self.run.folder / "timeline.jsonl", "rb") as file:
            file.seek(max(0, path.stat().st_size - 20_000))
            events = map(json.loads, file.read().split(b"\n")[1:-1])
        return any(event["kind"] == "train" and event["time"] > since for event in events)


def deal(rng: random.Random) -> Iterator[str]:
    while True:
        yield from rng.sample(DECK, len(DECK))


def chaos(folder: Path, model: str, count: int, seed: int) -> None:
    settings = {
        "reward": "rewards.py:service",
        "data": {"eval": "test.jsonl"},
        "eval": {"every": 25, "limit": 4},
        "trainer": {"steps": 10**6, "lr": 1e-4},
        "checkpoint": {"every": 10},
        "watchdog": {"heartbeat_timeout": HEARTBEAT_SECONDS},
        "workers": {"generation_server": 2, "rollout_worker": 2},
    }
    config = write_task(folder, model, ROWS, REWARDS + SERVICE, **settings)
    rng, seconds = random.Random(seed), collections.defaultdict(list)
    faults = Faults(config, rng)
    try:
        faults.run.reach(CALM_STEPS)
        usual = statistics.median(line["time/step"] for line in faults.run.metrics if line["step"] > 5)
        began, first = time.monotonic(), faults.run.status["step"]
        for number, kind in zip(range(1, count + 1), deal(rng), strict=False):
            time.sleep(rng.random() / 2)
            started = time.monotonic()
            name = f"{kind.replace('_', ' ')} {getattr(faults, kind)() or ''}".strip()
            seconds[name].append(time.monotonic() - started)
            faults.settle()
            print(
                f"fault {number}: {name}, {seconds[name][-1]:.1f} s, step {faults.run.status['step']}", file=sys.stderr
            )
        wall, reached = time.monotonic() - began, faults.run.status["step"]
        command_run(faults.run.folder, "stop", 30)
        faults.run.finish(75)
    finally:
        faults.run.__exit__()
    last = Checkpoints(faults.run.folder).latest_step() + 5
    run = train(config, f"trainer.steps={last}")
    check_history(run, ROWS, 4, 2)
    assert not any(line["failed"] or line["rejected"] for line in lines(run.folder / "ledger.jsonl"))
    print(f"{count} faults in {last} steps: no prompt lost, given up or trained twice, no token too old, no orphan")
    print(f"{'':28}{'faults':>7}{'median s':>10}{'worst s':>9}   (a freeze is noticed after {HEARTBEAT_SECONDS} s)")
    for name, times in sorted(seconds.items()):
        print(f"{name:28}{len(times):7}{statistics.median(times):10.1f}{max(times):9.1f}")
    effective = (reached - first) * usual
    print(
        f"effective training time: {effective:.0f} of {wall:.0f} s, or {effective / wall:.1%}, with the faults back to "
        f"back. That is the {reached - first} steps that were kept, at an undisturbed step's {usual:.3f} s."
    )
    lost = (wall - effective) / count
    print(f"A fault costs {lost:.1f} s on average, which at one fault an hour would leave {1 - lost / 3600:.2%}.")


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


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--faults", type=int, default=300)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--lose-a-server", action="store_true", help="instead: the speed while one of two restarts")
    parser.add_argument(
        "--fork",
        action="store_true",
        help="fork new processes from a preloaded template, as the tests do: quicker, but restart times mean nothing",
    )
    parser.add_argument("--scratch", type=Path, help=argparse.SUPPRESS)  # given to the copy inside the namespace
    args = parser.parse_args()
    if not args.scratch:
        with tempfile.TemporaryDirectory() as scratch:
            return subprocess.call(["unshare", "-Urm", sys.executable, *sys.argv, "--scratch", scratch])
    signal.signal(signal.SIGHUP, lambda *_: None)  # under nohup, the runs would inherit an ignored SIGHUP
    if args.fork:
        os.environ.setdefault("OMP_NUM_THREADS", "1")  # the template reads it once
        forking.install()
    model = save_model(args.scratch / "model")
    (args.scratch / "run").mkdir()
    subprocess.run(["mount", "-t", "tmpfs", "-o", "size=512m", "none", args.scratch / "run"], check=True)
    try:
        if args.lose_a_server:
            lose_a_server(args.scratch, model)
        else:
            chaos(args.scratch, model, args.faults, args.seed)
    except AssertionError:
        print((args.scratch / "output.txt").read_text()[-5000:], file=sys.stderr)
        raise
    return 0


if __name__ == "__main__":
    sys.exit(main())
