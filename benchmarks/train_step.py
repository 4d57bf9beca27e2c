"""Seconds a training step, for realsys and TRL's GRPOTrainer in turn. docs/performance.md has the method."""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

import workload_t
from peer_env import peer_python
from realsys.launch.resources import KEEP_MEMORY
from realsys.models.source import find_model

TRL = "trl==1.20.0"
SYSTEMS = {  # the staleness for realsys, or the environment for TRL
    "realsys": 2,
    "trl": {},
    "realsys-sync": 0,
    "trl-malloc": KEEP_MEMORY,
}


def measure(system: str, model: str, data: Path, steps: int) -> list[dict]:
    """The metrics of `steps` steps. The same prompts are trained in them, whichever system it is."""
    setting = SYSTEMS[system]
    # The first three batches of an asynchronous run are generated together, and in its last two steps nothing is.
    before, after = (setting + 1, setting) if isinstance(setting, int) else (1, 0)
    with tempfile.TemporaryDirectory() as scratch:
        folder, total = Path(scratch), before + steps + after
        rows = data.read_text(encoding="utf-8").splitlines(True)[(3 - before) * workload_t.PROMPTS :]
        (folder / "rows.jsonl").write_text("".join(rows), encoding="utf-8")
        if isinstance(setting, int):
            config = {
                "model": model,
                "run_dir": ".",
                "data": {"train": "rows.jsonl", "prompt_key": "question", "shuffle": False},
                "reward": f"{workload_t.__file__}:reward",
                "sampling": {"max_new_tokens": workload_t.MAX_NEW_TOKENS},
                "rollout": {"group_size": workload_t.SAMPLES, "max_staleness": setting},
                "trainer": {"steps": total, "batch_size": workload_t.PROMPTS, "lr": workload_t.LEARNING_RATE},
            }
            (folder / "t.yaml").write_text(json.dumps(config))
            argv, env = [sys.executable, "-m", "realsys", "train", folder / "t.yaml"], {}
        else:
            argv = [peer_python("trl", TRL), workload_t.__file__, model, folder / "rows.jsonl", str(total), folder]
            env = {**setting, "HF_HUB_DISABLE_TELEMETRY": "1", "HF_HUB_OFFLINE": "1"}
        done = subprocess.run(argv, env=os.environ | env, capture_output=True, text=True, timeout=3600)
        if done.returncode:
            sys.exit(f"{system} failed:\n{done.stdout[-2000:]}{done.stderr[-4000:]}")
        lines = [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]
    assert not any(line["frac_reward_zero_std"] for line in lines)
    return lines[before : before + steps]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="GSM8K's train.jsonl")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--steps", type=int, default=3, help="that are timed in each run")
    parser.add_argument("--rounds", type=int, default=2)
    parser.add_argument("--systems", nargs="+", choices=SYSTEMS, default=list(SYSTEMS))
    args = parser.parse_args()
    model, results = find_model(args.model), {system: [] for system in args.systems}
    for _ in range(args.rounds):
        for system, lines in results.items():
            lines += measure(system, model, args.data, args.steps)
            print(
                f"{system}: {', '.join(format(line['time/step'], '.1f') for line in lines[-args.steps :])} s",
                flush=True,
            )
    seconds = {system: statistics.fmean(line["time/step"] for line in lines) for system, lines in results.items()}
    print(f"\n{'':14}{'s/step':>8}{'tokens/answer':>15}{'speed against TRL':>19}")
    for system, lines in results.items():
        length = statistics.fmean(line["completions/mean_length"] for line in lines)
        ratio = f"{seconds['trl'] / seconds[system]:.2f}x" if "trl" in seconds else "-"
        print(f"{system:14}{seconds[system]:8.1f}{length:15.1f}{ratio:>19}")


if __name__ == "__main__":
    main()
