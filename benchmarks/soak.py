"""Whether a long run's resources level off, and whether a large dataset slows a step or a checkpoint."""

import contextlib
import statistics
import sys
import tempfile
from pathlib import Path

import psutil
import redis

sys.path.append(str(Path(__file__).resolve().parent.parent / "tests"))
from support.runs import Run, train
from support.tiny import REWARDS, save_model, write_task

# No episode of one row in sixteen gets a score, so that row is tried, and given up, in each epoch.
PICKY = REWARDS + "\ndef picky(completions, n):\n    return vowels(completions) if n[0] % 16 else [None] * len(n)\n"


def kilobytes(*folders: Path) -> int:
    total = 0
    for path in (path for folder in folders for path in folder.rglob("*")):
        with contextlib.suppress(FileNotFoundError):
            total += path.stat().st_size
    return total // 1000


def soak(folder: Path, model: str) -> None:
    settings = {"data": {"eval": "test.jsonl"}, "eval": {"every": 20}, "trainer": {"steps": 2100, "lr": 1e-5}}
    others = set(Path("/dev/shm").glob("realsys-*"))
    with Run(write_task(folder, model, rewards=PICKY, reward="rewards.py:picky", **settings)) as run:
        print("step  memory MB  descriptors  threads  store keys  weights kB  checkpoints kB  logs kB  history kB")
        for step in (250, 500, 1000, 1500, 2000):
            run.wait_until(lambda step=step: (run.folder / "status.json").exists() and run.status["step"] >= step + 10)
            family = [controller := psutil.Process(run.process.pid), *controller.children(recursive=True)]
            (store,) = (each for each in family if "redis" in each.name())
            with redis.Redis(unix_socket_path=f"{store.cwd()}/redis") as client:
                keys = client.dbsize()
            kept = [kilobytes(run.folder / name) for name in ("checkpoints", "logs")]
            print(
                f"{step:4}{sum(each.memory_full_info().pss for each in family) / 1e6:11.0f}"
                f"{sum(each.num_fds() for each in family):13}{sum(each.num_threads() for each in family):9}{keys:12}"
                f"{kilobytes(*set(Path('/dev/shm').glob('realsys-*')) - others):12}{kept[0]:16}{kept[1]:9}"
                f"{kilobytes(run.folder) - sum(kept):12}"
            )
        run.finish()


def step_with_checkpoint(folder: Path, model: str, rows: int) -> None:
    run = train(write_task(folder, model, rows, trainer={"steps": 200, "lr": 1e-5}, checkpoint={"every": 1}), "--fresh")
    milliseconds = 1e3 * statistics.median(line["time/step"] for line in run.metrics)
    state = (run.folder / "final/trainer/state.json").stat().st_size
    print(f"{rows:9,} rows: a step and its checkpoint take {milliseconds:.0f} ms; the state is {state:,} bytes")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        tiny = save_model(Path(scratch, "model"))
        soak(Path(scratch), tiny)
        for size in (1000, 1_000_000) * 2:
            step_with_checkpoint(Path(scratch), tiny, size)
