"""Workload A: seconds a step of four-turn agents, for realsys, another checkout of it, and TRL's tool loop in turn.

`checkout` has its defaults, and `checkout-tuned` a micro-batch that holds a whole group, so that a release without a
prefix tree computes a group's prompt once. `trl-malloc` has our allocator settings.

TRL has one sample an episode, so it does not write the last turn again. It generates a ninth less than realsys and
trains 16 samples, not 24, which favours it. It can't ignore an end token, so it is kept from sampling one.
"""

import argparse
import itertools
import json
import os
import statistics
import subprocess
import sys
from pathlib import Path

import workload_a
from footprint import TOTAL
from harness import apart, begin, make_parser, read_lines, report
from peer_env import ROOT, peer_python
from steady_run import MORE_STEPS, TRL, TRL_SYSTEMS, Window, add_trl_flags, inside, run_realsys, run_trl, summary
from workload_a import PROMPTS, SAMPLES, TOOL_TOKENS, TURNS
from workload_t import TALLY

STALENESS = {"realsys": 2, "checkout": 2, "checkout-tuned": 2, "realsys-sync": 0}
NAMES = {"checkout": "the other checkout", "checkout-tuned": "the other checkout, tuned"}
NAMES |= {system: name for system, (name, _) in TRL_SYSTEMS.items()}
FIRST = 3  # the first batch of rows that is timed; the longest warm-up takes those before it
EPISODES = PROMPTS * SAMPLES
# No metric has the tokens of a step's passes, so the checkout's own code packs the step's samples again.
COUNT_PACKED = """
import json, sys
from realsys import Sample
from realsys.training.packing import Item, pack
budget, trunk_tokens, steps = json.load(sys.stdin)
options = []
if trunk_tokens:
    import torch
    from realsys.training.policy import LEAST_SAVING
    options = [1, trunk_tokens, LEAST_SAVING["cuda" if torch.cuda.is_available() else "cpu"]]
for samples in steps:
    batches = pack([Item(Sample(**each)) for each in samples], budget, *options)
    trunks = {trunk for batch in batches for trunk in batch.trunks} if trunk_tokens else ()
    print(sum(len(row.ids) for row in (*batches, *trunks)))
"""
SAMPLE_FIELDS = ("prompt_ids", "output_ids", "loss_mask", "logprobs", "versions", "stop_reason")


def measure_realsys(system: str, args: argparse.Namespace, rows: list[dict], pages: list[dict]) -> Window:
    checkout, warm_up = args.checkout if system.startswith("checkout") else ROOT, STALENESS[system] + 1
    options = {"pages": [page["ids"] for page in pages], "tally": TALLY, "checkout": str(checkout)}
    config = {
        "model": args.model,
        "dtype": args.dtype,
        "workflow": {"path": f"{workload_a.__file__}:Agent", "args": options},
        "sampling": {"max_new_tokens": args.tokens, "ignore_eos": True},
        "rollout": {"group_size": SAMPLES, "max_staleness": STALENESS[system]},
        "trainer": {"batch_size": PROMPTS},
    }
    if system == "checkout-tuned":
        config["trainer"]["micro_batch_tokens"] = max(row["length"] for row in rows) + SAMPLES * episode_tokens(args)
    rows = rows[(FIRST - warm_up) * PROMPTS :]
    window = run_realsys(system, config, rows, warm_up, args.steps, True, checkout, EPISODES * 3 // 2)
    for line, passed in zip(window.steps, packed_tokens(checkout, window), strict=True):
        check_samples(line["samples"], args.tokens, pages)
        assert line["completions/tokens"] == (EPISODES * TURNS + EPISODES // 2) * args.tokens
        line["passed"], line["distinct"] = passed, distinct_prefixes(line["samples"])
        line["prompts"] = list({each["row"]["number"]: each["row"]["length"] for each in line["samples"]}.values())
    return window


def measure_trl(system: str, args: argparse.Namespace, rows: list[dict], pages: list[dict]) -> Window:
    job = {"prompts": PROMPTS, "samples": SAMPLES, "tokens": episode_tokens(args), "micro_batch": 1, "pages": pages}
    job["generation"] = {"min_new_tokens": args.tokens, "max_new_tokens": args.tokens}
    window = run_trl(system, workload_a.__file__, args, job, rows[(FIRST - args.trl_warm_up) * PROMPTS :])
    for line in window.steps:
        assert line["completions/tokens"] == EPISODES * TURNS * args.tokens
        assert line["tools/call_frequency"] == TURNS - 1 and not line["tools/failure_frequency"]
    return window


def episode_tokens(args: argparse.Namespace) -> int:
    return TURNS * args.tokens + (TURNS - 1) * TOOL_TOKENS


def check_samples(samples: list[dict], turn_tokens: int, pages: list[dict]) -> None:
    for sample in samples:
        ids, prompt = sample["prompt_ids"] + sample["output_ids"], sample["row"]["ids"]
        assert ids[: len(prompt)] == prompt
        workload_a.split_turns(ids[len(prompt) :], turn_tokens, pages)


def distinct_prefixes(samples: list[dict]) -> int:
    """The fewest tokens that a trainer could pass. A sample's last token is only a target."""
    inputs = sorted(each["prompt_ids"] + each["output_ids"][:-1] for each in samples)
    shared = map(os.path.commonprefix, itertools.pairwise(inputs))  # it takes any sequences
    return sum(map(len, inputs)) - sum(map(len, shared))


def packed_tokens(checkout: Path, window: Window) -> list[int]:
    steps = [[{name: each[name] for name in SAMPLE_FIELDS} for each in line["samples"]] for line in window.steps]
    argv, given = (
        [*inside(checkout), sys.executable, "-c", COUNT_PACKED],
        json.dumps([window.micro_batch_tokens, window.trunk_tokens, steps]),
    )
    return list(map(int, subprocess.check_output(argv, input=given, text=True, timeout=300).split()))


def figures(runs: list[Window]) -> dict[str, float]:
    steps = [line for run in runs for line in run.steps]
    row = summary(steps) | {"Steps counted": len(steps)}
    row["Generated tokens a second"] = sum(x["generated"] for x in steps) / sum(x["time/step"] for x in steps)
    row["Tokens in a prompt"] = statistics.fmean(length for line in steps for length in line["prompts"])
    if "passed" in steps[0]:
        passed, distinct = (statistics.fmean(line[key] for line in steps) for key in ("passed", "distinct"))
        row |= {"Tokens that the trainer passed": passed, "Distinct prefixes": distinct}
        row["Passed over distinct"] = passed / distinct
    return row | {name: max(run.memory[name] for run in runs) for name in runs[0].memory}


def main() -> None:
    parser = make_parser(__doc__, [*STALENESS, *TRL_SYSTEMS], rounds=1)
    parser.set_defaults(systems=None)
    add = parser.add_argument
    add("data", type=Path, help="GSM8K's train.jsonl")
    add("--checkout", type=lambda path: Path(path).resolve(), help="the folder of another realsys")
    add("--steps", type=int, default=3, help="the fewest that are timed in each run")
    add("--tokens", type=int, default=workload_a.TURN_TOKENS, help="of a turn")
    add("--system-tokens", type=int, default=workload_a.SYSTEM_TOKENS, help="of the system prompt with its tools")
    add_trl_flags(parser)
    args = parser.parse_args()
    args.systems = args.systems or [x for x in (*STALENESS, *TRL_SYSTEMS) if args.checkout or "checkout" not in x]
    if any("checkout" in x for x in args.systems) and not (args.checkout and (args.checkout / "realsys").is_dir()):
        parser.error("--checkout must name a folder that has realsys/")
    if TRL_SYSTEMS.keys() & args.systems:
        peer_python(*TRL)
    begin(args)
    count = (FIRST + max(args.steps, args.trl_steps or 0) + MORE_STEPS + 4) * PROMPTS
    rows, pages = apart(workload_a.prepare, args.model, read_lines(args.data), count, args.system_tokens)
    runs = {system: [] for system in args.systems}
    for system in args.systems * args.rounds:
        runs[system].append((measure_realsys if system in STALENESS else measure_trl)(system, args, rows, pages))
        print(f"{system}: " + "; ".join(f"{name.lower()} {x:.5g}" for name, x in figures(runs[system][-1:]).items()))
    table = {system: figures(each) for system, each in runs.items()}
    peers = [system for system in NAMES if system in table and "realsys" in table]
    ratios = {
        subject: {NAMES[peer]: table[peer][key] / table["realsys"][key] for peer in peers}
        for subject, key in (("Agents' step", "Seconds a step"), ("Agents' memory", TOTAL))
    }
    report(args, table, ratios)


if __name__ == "__main__":
    main()
