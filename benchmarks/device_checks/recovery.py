"""A whole run of a tiny model learns, though its trainer and its server are killed on the way."""

from pathlib import Path

import torch

from device_checks.figures import MODE
from support import tiny
from support.runs import Run, check_history

LEARNS = MODE != "simulated"  # the simulated device is too slow for the steps that learning takes


def main(scratch: Path, device: torch.device) -> None:
    settings = {"trainer": {"steps": 80, "batch_size": 8}, "checkpoint": {"every": 5}}
    if not LEARNS:
        settings = {"trainer": {"steps": 12}, "checkpoint": {"every": 2}}
    with Run(tiny.write_task(scratch, tiny.save_model(scratch / "tiny"), dtype="auto", **settings)) as run:
        run.reach(8 if LEARNS else 3)
        run.replace("model_worker/0")
        run.advance(3)
        run.replace("generation_server/0")
        run.finish()
    check_history(run, rows=64, group_size=4, max_staleness=2)
    first, last = run.metrics[0]["reward"], run.metrics[-1]["reward"]
    print(f"with its trainer and its server killed, a run's reward went from {first:.2f} to {last:.2f}")
    assert not LEARNS or last > first + 0.3
