"""Workload T as a whole run with default settings, between two stretches of the plain loop. Both use one device."""

import gc
import json
import os
import statistics
from pathlib import Path

import torch

import workload_t
from device_checks import plain
from device_checks.figures import record, record_speed
from device_checks.workload import NEW_TOKENS, ON_CARD, SAMPLES, model_folder, prompts, seconds
from support import tiny
from support.runs import Run

PLAIN_STEPS = 2  # in each stretch
WARM_UP, STEPS = (6, 18) if ON_CARD else (3, 6)  # multiples of the three batches that a run generates at once
_GAP = "sampling/sampling_logp_difference/mean"


def main(scratch: Path, device: torch.device) -> None:
    rows = prompts(workload_t.PROMPTS * 2 * (WARM_UP + STEPS), 0)
    theirs = _plain(scratch, rows)
    lines = _run(scratch, rows)
    theirs += _plain(scratch, rows)
    assert not any(line["frac_reward_zero_std"] or line["skipped_updates"] for line in lines)
    assert all(line["completions/tokens"] == workload_t.PROMPTS * SAMPLES * NEW_TOKENS for line in lines)
    ours = {key: statistics.fmean(line[key] for line in lines) for key in lines[0]}
    record("mean gap between the server's log-probabilities and the trainer's", gap := ours[_GAP])
    record_speed("the plain loop's step", statistics.median(theirs), "s")
    for name in ("step", "wait", "train", "publish", "update"):
        record_speed(f"realsys's time/{name}", ours[f"time/{name}"], "s")
    record_speed("a step against the plain loop", statistics.median(theirs) / ours["time/step"], "x", ("at least", 4))
    assert gap < 0.1


def _plain(scratch: Path, rows: list[list[int]]) -> list[float]:
    loop, size = plain.Loop(model_folder(scratch)), workload_t.PROMPTS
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
        "model": model_folder(scratch),
        "run_dir": "run",
        "data": {"train": "rows.jsonl", "chat": False, "shuffle": False},
        "reward": f"{workload_t.__file__}:reward",
        "sampling": {"max_new_tokens": NEW_TOKENS, "ignore_eos": True},
        "rollout": {"group_size": SAMPLES},
        "trainer": {"batch_size": workload_t.PROMPTS, "lr": workload_t.LEARNING_RATE},
    }
    (scratch / "t.yaml").write_text(json.dumps(config))
    first = {"CUDA_VISIBLE_DEVICES": os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]} if ON_CARD else {}
    with Run(scratch / "t.yaml", env=os.environ | first) as run:
        run.reach(WARM_UP + STEPS)
        lines = run.metrics[WARM_UP : WARM_UP + STEPS]
    assert {len(sample["prompt_ids"]) for sample in run.samples[1]} <= set(map(len, rows))
    return lines
