"""A run with LoRA, whose server must decode with each new adapter. Only `realsys[lora]` can make it."""

import importlib.util
from pathlib import Path

import torch

from device_checks.workload import Skipped
from support import tiny
from support.runs import train


def main(scratch: Path, device: torch.device) -> None:
    if not importlib.util.find_spec("peft"):
        raise Skipped("peft is not installed")
    settings = {"trainer": {"steps": 8, "lr": 0.02, "lora": {"rank": 4}}, "rollout": {"max_staleness": 0}}
    model = tiny.save_model(scratch / "tiny")
    lines = train(tiny.write_task(scratch, model, **settings)).metrics
    gap = max(line["sampling/sampling_logp_difference/mean"] for line in lines)
    print(f"with LoRA, server and trainer differ by at most {gap:.1e} over {len(lines)} steps")
    assert gap < 1e-4 and sum(line["grad_norm"] > 0 for line in lines) > 1
