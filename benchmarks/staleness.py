"""The quickstart's result at several bounds on staleness, with the decoupled loss and with plain PPO's.

With `--whole-bound`, generation runs as far ahead as the bound allows, even though the trainer does not wait for it.
A run that has finished in `--folder` is not made again.
"""

import argparse
import itertools
import statistics
from pathlib import Path

import realsys
from harness import read_lines
from peer_env import ROOT


def result(folder: Path, staleness: int, loss: str, seed: int, whole_bound: bool) -> tuple[float, float, float]:
    """The share of the test's answers that are right and finished, the trained tokens' age, and the late reward."""
    run_dir = folder / f"{loss}-{staleness}-{seed}{'-whole' if whole_bound else ''}"
    settings = [f"rollout.max_staleness={staleness}", f"trainer.decoupled={loss == 'decoupled'}", f"seed={seed}"]
    if whole_bound:
        settings.append("rollout.max_concurrent=1000000")
    realsys.train(ROOT / "examples/sums.yaml", [*settings, "dtype=float32", f"run_dir={run_dir}"])
    lines = read_lines(run_dir / "metrics.jsonl")
    age = statistics.fmean(line["staleness/mean"] for line in lines[1:])
    return (
        lines[-1]["eval/rewards/right_and_finished/mean"],
        age,
        statistics.fmean(line["reward"] for line in lines[-5:]),
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--folder", type=Path, default=ROOT / "runs/staleness")
    parser.add_argument("--staleness", type=int, nargs="+", default=[0, 2, 8])
    parser.add_argument("--loss", nargs="+", choices=["decoupled", "plain"], default=["decoupled", "plain"])
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--whole-bound", action="store_true")
    args = parser.parse_args()
    rows = []
    for staleness, loss in itertools.product(args.staleness, args.loss):
        results = [result(args.folder, staleness, loss, seed, args.whole_bound) for seed in args.seeds]
        shares, ages, rewards = zip(*results, strict=True)
        each = ", ".join(f"{share:.0%}" for share in shares)
        age, mean, reward = map(statistics.fmean, (ages, shares, rewards))
        rows.append(f"| {staleness} | {loss} | {age:.1f} | {each} | {mean:.0%} | {reward:.2f} |")
    print("\n| max_staleness | Loss | Mean age | By seed | Mean | Late reward |", "|---" * 6 + "|", *rows, sep="\n")
