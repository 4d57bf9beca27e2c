"""Two trainer ranks and a server of two devices take turns on the same GPUs. With CUDA, both go over NCCL."""

from pathlib import Path

import torch

from device_checks.workload import Skipped
from support import tiny
from support.runs import check_history, train


def main(scratch: Path, device: torch.device) -> None:
    if device.type == "cuda" and torch.cuda.device_count() < 2:
        raise Skipped("it needs two GPUs")
    settings = {"trainer": {"steps": 30, "batch_size": 8}, "workers": {"model_worker": 2}, "colocate": True}
    model = tiny.save_model(scratch / "tiny", spread=0.05)
    run = train(tiny.write_task(scratch, model, server={"tensor_parallel": 2}, **settings))
    check_history(run, rows=64, group_size=4, max_staleness=2)
    first, last, gap = run.metrics[0]["reward"], run.metrics[-1]["reward"], max(x["logprob_gap"] for x in run.metrics)
    print(f"on two ranks the reward rose from {first:.2f} to {last:.2f}; the server differs by at most {gap:.1e}")
    assert last > first + 0.3 and gap < 1e-4
