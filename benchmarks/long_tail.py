"""Workload L: seconds a step at several values of max_staleness, with and without updates in mid-generation.

A system is a max_staleness. With `-drain`, a server finishes its requests before it takes an update. The prompts are
the quickstart's short sums. docs/performance.md has the method.
"""

import argparse
import itertools
import statistics

import workload_l
from harness import begin, make_parser, read_lines, report
from peer_env import ROOT
from steady_run import check_same_work, run_realsys, summary
from workload_t import PROMPTS, SAMPLES, TALLY

SYSTEMS = ["0", "2", "2-drain", "1", "1-drain", "4", "4-drain"]
FIRST = 5 * PROMPTS  # the first row that is timed; the longest warm-up takes those before it


def measure(system: str, args: argparse.Namespace) -> list[dict]:
    staleness, drain = int(system.removesuffix("-drain")), system.endswith("-drain")
    rows = [row | {"number": number} for number, row in enumerate(read_lines(ROOT / "examples/sums/train.jsonl"))]
    config = {
        "model": args.model,
        "dtype": args.dtype,
        "workflow": {"path": f"{workload_l.__file__}:LongTail", "args": {"tally": TALLY}},
        "sampling": {"max_new_tokens": workload_l.MAX_NEW_TOKENS, "ignore_eos": True},
        "rollout": {"group_size": SAMPLES, "max_staleness": staleness},
        "server": {"drain_for_updates": drain},
        "trainer": {"batch_size": PROMPTS},
    }
    warm_up = staleness + 1
    steps = run_realsys(f"staleness {system}", config, rows[FIRST - warm_up * PROMPTS :], warm_up, args.steps).steps
    for line in steps:
        for sample in line["samples"]:
            plans = (workload_l.plan(sample["row"]["number"], number) for number in range(SAMPLES))
            assert sum(sample["loss_mask"]) in [first + second for first, _, second, _ in plans]
    print(f"staleness {system}: {summary(steps)['Seconds a step']:.1f} seconds a step")
    return steps


def figures(steps: list[dict], last: int) -> dict[str, float]:
    """A quick group may overtake a slow one, so a few of the rows that are trained may be others than those meant."""
    samples = [sample for line in steps for sample in line["samples"]]
    return summary(steps) | {
        "Rows as meant, %": 100 * statistics.fmean(FIRST <= each["row"]["number"] < last for each in samples),
        "Mean staleness": statistics.fmean(line["staleness/mean"] for line in steps),
        "Episodes updated within a turn, %": 100 * statistics.fmean(map(updated_within_a_turn, samples)),
    }


def updated_within_a_turn(sample: dict) -> bool:
    versions = sample["versions"]  # -1 between the turns
    return any(0 <= earlier < later for earlier, later in itertools.pairwise(versions))


def main() -> None:
    parser = make_parser(__doc__, SYSTEMS, rounds=1)
    parser.add_argument("--steps", type=int, default=6, help="that are timed in each run")
    args = parser.parse_args()
    begin(args)
    steps = {system: [] for system in args.systems}
    for system in args.systems * args.rounds:
        steps[system] += measure(system, args)
    table = {system: figures(lines, FIRST + args.steps * PROMPTS) for system, lines in steps.items()}
    for row in table.values() if "0" in table else ():
        row["Speed against 0"] = table["0"]["Seconds a step"] / row["Seconds a step"]
    default = table.get("2", {}).get("Speed against 0")
    report(args, table, {"Long-tailed episodes": {"synchronous realsys": default} if default else {}})
    check_same_work(table, "Tokens trained a step")


if __name__ == "__main__":
    main()
