"""Workload L: seconds a step at several values of max_staleness, with and without updates in mid-generation.

A system is a max_staleness. With `-drain`, a server finishes its requests before it takes an update. The prompts are
the quickstart's short sums, 4 a step with 8 episodes each. workload_l.py draws the lengths and the waits.

Only steps in a row that generate what they train are counted, and a run goes on until it has them. The synchronous run
comes last, and each window is compared with its steps on the same rows.
"""

import argparse
import itertools
import statistics

import workload_l
from harness import begin, make_parser, read_lines, report
from peer_env import ROOT
from steady_run import run_realsys, summary
from workload_t import PROMPTS, SAMPLES, TALLY

SYSTEMS = ["0", "2", "2-drain", "1", "1-drain", "4", "4-drain"]
FIRST = 5 * PROMPTS  # the first row that is timed; the longest warm-up takes those before it


def measure(system: str, args: argparse.Namespace, count: int) -> list[dict]:
    """At least `count` steps. Each line gains `batch`, the number of its rows' batch from FIRST on."""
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
    rows = rows[FIRST - warm_up * PROMPTS :]
    steps = run_realsys(f"staleness {system}", config, rows, warm_up, count, steady=True).steps
    for line in steps:
        line["batch"] = line["step"] - warm_up - 1
        for sample in line["samples"]:
            plans = (workload_l.plan(sample["row"]["number"], number) for number in range(SAMPLES))
            assert sum(sample["loss_mask"]) in [first + second for first, _, second, _ in plans]
    meant = range(FIRST + steps[0]["batch"] * PROMPTS, FIRST + (steps[-1]["batch"] + 1) * PROMPTS)
    for sample in (sample for line in steps for sample in line["samples"]):
        sample["as_meant"] = sample["row"]["number"] in meant
    print(f"staleness {system}: {summary(steps)['Seconds a step']:.1f} seconds a step")
    return steps


def figures(steps: list[dict]) -> dict[str, float]:
    """A quick group may overtake a slow one, so a few of the rows that are trained may be others than those meant."""
    samples = [sample for line in steps for sample in line["samples"]]
    return summary(steps) | {
        "Steps counted": len(steps),
        "Rows as meant, %": 100 * statistics.fmean(each["as_meant"] for each in samples),
        "Mean staleness": statistics.fmean(line["staleness/mean"] for line in steps),
        "Episodes updated within a turn, %": 100 * statistics.fmean(map(updated_within_a_turn, samples)),
    }


def updated_within_a_turn(sample: dict) -> bool:
    versions = sample["versions"]  # -1 between the turns
    return any(0 <= earlier < later for earlier, later in itertools.pairwise(versions))


def main() -> None:
    parser = make_parser(__doc__, SYSTEMS, rounds=1)
    parser.add_argument("--steps", type=int, default=6, help="the fewest that are timed in each run")
    args = parser.parse_args()
    begin(args)
    steps, synchronous = {system: [] for system in args.systems}, {}
    for _ in range(args.rounds):
        windows = {system: measure(system, args, args.steps) for system in args.systems if system != "0"}
        if "0" in args.systems:
            count = max((lines[-1]["batch"] + 1 for lines in windows.values()), default=args.steps)
            windows["0"] = measure("0", args, count)
        for system, lines in windows.items():
            steps[system] += lines
            if "0" in windows:
                synchronous.setdefault(system, []).extend(windows["0"][line["batch"]] for line in lines)
    table = {system: figures(lines) for system, lines in steps.items()}
    for system, lines in synchronous.items():
        row, same_rows = table[system], summary(lines)
        row["Seconds a step of 0, on these rows"] = same_rows["Seconds a step"]
        row["Tokens trained over 0's"] = row["Tokens trained a step"] / same_rows["Tokens trained a step"]
        row["Speed against 0"] = same_rows["Seconds a step"] / row["Seconds a step"]
    default = table.get("2", {}).get("Speed against 0")
    report(args, table, {"Long-tailed episodes": {"synchronous realsys": default} if default else {}})
    for system in synchronous:  # after the report, so that no figure is lost
        assert abs(table[system]["Tokens trained over 0's"] - 1) < 0.1, f"{system} did other work: time more --steps"


if __name__ == "__main__":
    main()
