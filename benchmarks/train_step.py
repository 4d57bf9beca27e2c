"""Workloads T and R: seconds a training step and peak memory, for realsys and TRL's GRPOTrainer in turn.

`realsys-sync` has max_staleness 0, and `trl-malloc` our allocator settings.
There is no KL term, and the reward differs within every group, so no pass can be skipped. Both systems train the same
prompts. TRL has no gradient checkpointing, and micro-batches of 8 samples in T and 2 in R.
In R every answer has exactly 1,024 tokens. TRL can't ignore an end token, so it is kept from sampling one.
"""

import argparse
import json
import statistics
import time
from pathlib import Path

import workload_t
from footprint import TOTAL
from harness import apart, begin, make_parser, print_table, questions, read_lines, report
from peer_env import peer_python
from realsys.launch.resources import usable_cores
from steady_run import (
    MORE_STEPS,
    TRL,
    TRL_SYSTEMS,
    Window,
    add_trl_flags,
    check_same_work,
    run_realsys,
    run_trl,
    summary,
)
from workload_t import SAMPLES

STALENESS = {"realsys": 2, "realsys-sync": 0}
FIRST = 3  # the first batch of rows that is timed; the longest warm-up takes those before it
# Prompts a step, tokens an answer, and TRL's micro-batch.
WORKLOADS = {
    "T": (workload_t.PROMPTS, workload_t.MAX_NEW_TOKENS, 8),
    "R": (workload_t.LONG_PROMPTS, workload_t.LONG_TOKENS, 2),
}


def measure(system: str, args: argparse.Namespace, rows: list[dict]) -> Window:
    """Each line of it gains `prompts`, the lengths of those that were trained."""
    (prompts, _, micro_batch), exact = WORKLOADS[args.workload], args.workload == "R"
    warm_up = min(args.warm_up, STALENESS[system] + 1) if system in STALENESS else args.trl_warm_up
    rows = rows[(FIRST - warm_up) * prompts :]
    if system in STALENESS:
        window = run_realsys(system, config(args, STALENESS[system], prompts), rows, warm_up, args.steps, steady=exact)
        for line in window.steps:
            assert all(len(each["prompt_ids"]) == each["row"]["length"] for each in line["samples"])
            line["prompts"] = [each["row"]["length"] for each in line["samples"][::SAMPLES]]
    else:
        job = {"prompts": prompts, "samples": SAMPLES, "tokens": args.tokens, "micro_batch": micro_batch}
        job["generation"] = {"min_new_tokens": args.tokens} if exact else None
        window = run_trl(system, workload_t.__file__, args, job, rows)
    assert not exact or all(line["completions/tokens"] == prompts * SAMPLES * args.tokens for line in window.steps)
    return window


def config(args: argparse.Namespace, staleness: int, batch_size: int) -> dict:
    return {
        "model": args.model,
        "dtype": args.dtype,
        "reward": f"{workload_t.__file__}:tallied_reward",
        "sampling": {"max_new_tokens": args.tokens, "ignore_eos": args.workload == "R"},
        "rollout": {"group_size": SAMPLES, "max_staleness": staleness},
        "trainer": {"batch_size": batch_size},
    }


def flops(model: str, line: dict) -> float:
    """What a step needs, for a Llama: a forward pass to generate, and three passes' worth to train.

    A group's prompt counts once, and the head only where a token is sampled. Each answer counts as of the mean length.
    """
    shape = json.loads(Path(model, "config.json").read_text())
    hidden, heads, layers = shape["hidden_size"], shape["num_attention_heads"], shape["num_hidden_layers"]
    head = shape.get("head_dim") or hidden // heads
    body = layers * hidden * (2 * head * (heads + shape["num_key_value_heads"]) + 3 * shape["intermediate_size"])
    made, length = line["completions/tokens"], line["completions/mean_length"]
    pairs = sum(prompt**2 / 2 + SAMPLES * length * (prompt + length / 2) for prompt in line["prompts"])
    products = body * (sum(line["prompts"]) + made) + hidden * shape["vocab_size"] * made
    return 4 * 2 * (products + 2 * layers * heads * head * pairs)


def matrix_rate(dtype: str) -> float:
    """FLOPs a second on all cores, at the best of several large products."""
    import torch

    torch.set_num_threads(usable_cores())
    left, right, out = torch.randn(3, 2048, 2048, dtype=getattr(torch, dtype))
    times = []
    while sum(times) < 2:
        began = time.monotonic()
        torch.mm(left, right, out=out)
        times.append(time.monotonic() - began)
    return 2 * 2048**3 / min(times)


def compare(args: argparse.Namespace, rows: list[dict]) -> dict[str, dict[str, float]]:
    windows, rate, table = {system: [] for system in args.systems}, 0.0, {}
    for system in args.systems * args.rounds:
        rate = max(rate, apart(matrix_rate, args.dtype))
        windows[system].append(window := measure(system, args, rows))
        figures = summary(window.steps) | window.memory
        print(f"{system}: " + "; ".join(f"{name.lower()} {value:.4g}" for name, value in figures.items()))
    for system, runs in windows.items():
        steps = [line for run in runs for line in run.steps]
        row, needed = summary(steps), statistics.fmean(flops(args.model, line) for line in steps)
        row |= {"TFLOP needed a step": needed / 1e12, "Matrix rate, GFLOP/s": rate / 1e9}
        row["Share of it, %"] = 100 * needed / row["Seconds a step"] / rate
        table[system] = row | {name: max(run.memory[name] for run in runs) for name in runs[0].memory}
    return table


def main() -> None:
    parser = make_parser(__doc__, ["realsys", "trl-malloc", "realsys-sync", "trl"], rounds=1)
    parser.add_argument("data", type=Path, help="GSM8K's train.jsonl")
    parser.add_argument("--workload", choices=list(WORKLOADS), default="T")
    parser.add_argument("--steps", type=int, default=3, help="that are timed in each run; best a multiple of 3")
    parser.add_argument("--tokens", type=int, help="the most in an answer (default: the workload's)")
    parser.add_argument("--batches", type=int, nargs="+", default=[], help="also the memory of a step at these sizes")
    parser.add_argument("--warm-up", type=int, choices=[1, 2, 3], default=FIRST, help="the most steps left untimed")
    add_trl_flags(parser)
    args = parser.parse_args()
    prompts, tokens, _ = WORKLOADS[args.workload]
    args.tokens = args.tokens or tokens
    if TRL_SYSTEMS.keys() & args.systems:
        peer_python(*TRL)
    begin(args)
    steps = FIRST + max(args.steps, args.trl_steps or 0) + MORE_STEPS + 4
    count = max(steps * prompts, 2 * max(args.batches, default=0))
    pairs = zip(read_lines(args.data), apart(questions, args.model, args.data, count), strict=False)
    rows = [{"prompt": row["question"], "length": len(ids)} for row, ids in pairs]
    table, speed, memory = compare(args, rows), {}, {}
    for peer in [system for system in TRL_SYSTEMS if system in table and "realsys" in table]:
        name = TRL_SYSTEMS[peer][0]
        speed[name], memory[name] = (table[peer][key] / table["realsys"][key] for key in ("Seconds a step", TOTAL))
    if table:
        kind = ", long" if args.workload == "R" else ""
        report(args, table, {f"Training step{kind}": speed, f"Peak memory{kind}": memory})
    if args.batches:
        runs = {size: run_realsys(f"batch {size}", config(args, 0, size), rows, 0, 1) for size in args.batches}
        print_table({f"batch {size}": run.memory for size, run in runs.items()})
    if table:
        check_same_work(table, "TFLOP needed a step")


if __name__ == "__main__":
    main()
