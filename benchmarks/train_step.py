"""Workload T: seconds a training step and peak memory, for realsys and TRL's GRPOTrainer in turn.

`realsys-sync` has max_staleness 0, and `trl-malloc` our allocator settings. docs/performance.md has the method.
"""

import argparse
import json
import statistics
import tempfile
import time
from pathlib import Path

import workload_t
from footprint import TOTAL
from harness import apart, begin, make_parser, print_table, questions, read_lines, report
from peer_env import peer_python
from realsys.launch.resources import KEEP_MEMORY, usable_cores
from steady_run import ENDLESS, Window, check_same_work, run_realsys, summary, watch, write_rows
from workload_t import PROMPTS, SAMPLES

TRL = ("trl", "torch", "trl==1.20.0")
STALENESS = {"realsys": 2, "realsys-sync": 0}
PEERS = {"trl-malloc": ("TRL, with our allocator settings", KEEP_MEMORY), "trl": ("TRL, as it installs", {})}
FIRST = 3 * PROMPTS  # the first row that is timed; the longest warm-up takes those before it


def measure(system: str, args: argparse.Namespace, rows: list[dict]) -> Window:
    """Each line of it gains `prompts`, the lengths of those that were trained."""
    warm_up = STALENESS.get(system, 0) + 1
    rows = rows[FIRST - warm_up * PROMPTS :]
    if system in STALENESS:
        window = run_realsys(system, config(args, STALENESS[system], PROMPTS), rows, warm_up, args.steps)
        for line in window.steps:
            assert all(len(each["prompt_ids"]) == each["row"]["length"] for each in line["samples"])
            line["prompts"] = [each["row"]["length"] for each in line["samples"][::SAMPLES]]
        return window
    with tempfile.TemporaryDirectory() as scratch:
        write_rows(folder := Path(scratch), rows)
        argv = [peer_python(*TRL), workload_t.__file__, args.model, args.dtype, args.tokens, ENDLESS, folder]
        window = watch(system, list(map(str, argv)), PEERS[system][1], folder, warm_up, args.steps)
    for line in window.steps:
        line["prompts"] = [row["length"] for row in rows[(line["step"] - 1) * PROMPTS :][:PROMPTS]]
        assert sum(line["prompts"]) * SAMPLES == line["prompts/tokens"]
    return window


def config(args: argparse.Namespace, staleness: int, batch_size: int) -> dict:
    return {
        "model": args.model,
        "dtype": args.dtype,
        "reward": f"{workload_t.__file__}:tallied_reward",
        "sampling": {"max_new_tokens": args.tokens},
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
    parser.add_argument("--steps", type=int, default=3, help="that are timed in each run; best a multiple of 3")
    parser.add_argument("--tokens", type=int, default=workload_t.MAX_NEW_TOKENS, help="the most in an answer")
    parser.add_argument("--batches", type=int, nargs="+", default=[], help="also the memory of a step at these sizes")
    args = parser.parse_args()
    if PEERS.keys() & args.systems:
        peer_python(*TRL)
    begin(args)
    count = max(FIRST + (args.steps + 4) * PROMPTS, 2 * max(args.batches, default=0))
    pairs = zip(read_lines(args.data), apart(questions, args.model, args.data, count), strict=False)
    rows = [{"prompt": row["question"], "length": len(ids)} for row, ids in pairs]
    table, speed, memory = compare(args, rows), {}, {}
    for peer in [system for system in PEERS if system in table and "realsys" in table]:
        name = PEERS[peer][0]
        speed[name], memory[name] = (table[peer][key] / table["realsys"][key] for key in ("Seconds a step", TOTAL))
    if table:
        report(args, table, {"Training step": speed, "Peak memory": memory})
    if args.batches:
        runs = {size: run_realsys(f"batch {size}", config(args, 0, size), rows, 0, 1) for size in args.batches}
        print_table({f"batch {size}": run.memory for size, run in runs.items()})
    if table:
        check_same_work(table, "TFLOP needed a step")


if __name__ == "__main__":
    main()
