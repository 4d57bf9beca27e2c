"""Workload T as a whole realsys run, between two stretches of the plain loop. Both use one device."""

import gc
import json
import os
import statistics
from pathlib import Path

import torch

import tiny
import workload_t
from device_checks import plain
from device_checks.workload import NEW_TOKENS, ON_GPU, SAMPLES, prompts, seconds
from run_support import Run

PLAIN_STEPS = 2  # in each stretch
WARM_UP, STEPS = 6, 18  # multiples of the three batches that a run generates at once


def main(scratch: Path, device: torch.device) -> None:
    rows = prompts(workload_t.PROMPTS * 2 * (WARM_UP + STEPS), 0)
    theirs = _plain(scratch, rows)
    lines = _run(scratch, rows)
    theirs += _plain(scratch, rows)
    assert not any(line["frac_reward_zero_std"] or line["skipped_updates"] for line in lines)
    assert all(line["completions/tokens"] == workload_t.PROMPTS * SAMPLES * NEW_TOKENS for line in lines)
    ours = {key: statistics.fmean(line[key] for line in lines) for key in lines[0]}
    parts = ", ".join(f"{name} {ours[f'time/{name}']:.2f}" for name in ("wait", "train", "publish", "update"))
    gap = ours["sampling/sampling_logp_difference/mean"]
    print(f"plain loop {statistics.median(theirs):7.2f} s a step ({min(theirs):.2f} to {max(theirs):.2f})")
    print(f"realsys    {ours['time/step']:7.2f} s a step ({parts}); server and trainer differ by {gap:.1e}")
    print(f"a step is {statistics.median(theirs) / ours['time/step']:.1f}x as fast", flush=True)
    assert gap < 0.1


def _plain(scratch: Path, rows: list[list[int]]) -> list[float]:
    loop, size = plain.Loop(scratch / "model"), workload_t.PROMPTS
    times = [seconds(loop.step, rows[step * size : (step + 1) * size]) for step in range(1 + PLAIN_STEPS)]
    del loop
    gc.collect()
    torch.cuda.empty_cache()
    return times[1:]


def _run(scratch: Path, rows: list[list[int]]) -> list[dict]:
    """It is ended while its pipeline is still full, so the timed steps generate as much as they train."""
    texts = (" ".join(tiny.WORDS[token] for token in row) for row in rows)
    (scratch / "rows.jsonl").write_text("".join(json.dumps({"prompt": text}) + "\n" for text in texts))
    config = {
        "model": str(scratch / "model"),
        "run_dir": "run",
        "data": {"train": "rows.jsonl", "chat": False, "shuffle": False},
        "reward": f"{workload_t.__file__}:reward",
        "sampling": {"max_new_tokens": NEW_TOKENS, "ignore_eos": True},
        "rollout": {"group_size": SAMPLES},
        "server": {"kv_cache_tokens": 65536},
        # Like the plain loop, it takes a step's batch in one pass.
        "trainer": {"batch_size": workload_t.PROMPTS, "lr": workload_t.LEARNING_RATE, "micro_batch_tokens": 8192},
    }
    (scratch / "t.yaml").write_text(json.dumps(config))
    first = {"CUDA_VISIBLE_DEVICES": os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]} if ON_GPU else {}
    with Run(scratch / "t.yaml", env=os.environ | first) as run:
        run.reach(WARM_UP + STEPS)
        lines = run.metrics[WARM_UP : WARM_UP + STEPS]
    assert {len(sample["prompt_ids"]) for sample in run.samples[1]} <= set(map(len, rows))
    return lines
