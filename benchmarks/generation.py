"""Workload G over HTTP, for realsys, compiled vLLM and transformers' `generate` in turn, and the time to start.

A start ends when a first request is answered. vLLM's first has a cold compile cache, and later ones have what that
left; realsys keeps none. `generate` has our allocator settings. docs/performance.md has the method.
"""

import argparse
import contextlib
import shlex
import statistics
import tempfile
import time
from pathlib import Path

import servers
from harness import apart, begin, make_parser, questions, report
from servers import SAMPLING, Server

PROMPTS, SAMPLES, CONTEXT = 8, 8, 512
START = "Seconds to start"
NAMES = {"realsys": "realsys", "vllm": "vLLM", "generate": "transformers' generate"}


def start(system: str, args: argparse.Namespace, cache: Path, stack: contextlib.ExitStack, row: dict) -> Server:
    """The last of its starts, stopped. Their times go into `row`."""
    launches = {
        "realsys": lambda: servers.realsys(args.model, args.dtype, CONTEXT),
        "vllm": lambda: servers.vllm(args.model, args.dtype, CONTEXT, *shlex.split(args.vllm_args), cache=cache),
        "generate": lambda: servers.generate(args.model, args.dtype),
    }
    own = stack.enter_context(contextlib.ExitStack())
    for _ in range(args.starts if system == "vllm" else 1):
        own.close()
        name = START if system != "vllm" else f"{START}, {'warm' if (cache / 'filled').exists() else 'cold'} cache"
        with (server := own.enter_context(launches[system]())).thawed():
            row[name] = server.first_answer()
        print(f"{system}: {name.lower()}: {row[name]:.1f}")
        if system == "vllm":
            (cache / "filled").touch()
    return server


def measure(server: Server, prompts: list[list[int]], tokens: int) -> tuple[float, float]:
    """Tokens a second, and their mean log-probability, which would show another way of sampling."""
    with server.thawed():
        assert server.name == "generate" or server.post("/reset_prefix_cache")["success"]
        began = time.monotonic()
        reply = server.post("/v1/completions", SAMPLING | {"prompt": prompts, "n": SAMPLES, "max_tokens": tokens})
        seconds = time.monotonic() - began
    logprobs = [choice["logprobs"]["token_logprobs"] for choice in reply["choices"]]
    ids = [choice["token_ids"] for choice in reply["choices"]]
    assert [*map(len, ids)] == [*map(len, logprobs)] == [tokens] * len(prompts) * SAMPLES
    return len(ids) * tokens / seconds, statistics.fmean(map(statistics.fmean, logprobs))


def main() -> None:
    parser = make_parser(__doc__, list(NAMES), rounds=3)
    parser.add_argument("data", type=Path, help="GSM8K's train.jsonl")
    parser.add_argument("--tokens", type=int, default=128, help="of each sample")
    parser.add_argument("--starts", type=int, default=2, help="of vLLM (default: 2, a cold and a warm one)")
    parser.add_argument("--cache", type=Path, help="a folder that keeps vLLM's compile cache, for one model and dtype")
    parser.add_argument("--vllm-args", default="", help="such as --vllm-args=--enforce-eager")
    args = parser.parse_args()
    if "vllm" in args.systems:
        servers.vllm_settings()
    begin(args)
    prompts, rows = apart(questions, args.model, args.data, PROMPTS), {system: {} for system in args.systems}
    with contextlib.ExitStack() as stack:
        cache = (args.cache or Path(stack.enter_context(tempfile.TemporaryDirectory()))).resolve()
        cache.mkdir(parents=True, exist_ok=True)
        running = [start(system, args, cache, stack, row) for system, row in rows.items()]
        results = {system: [] for system in rows}
        for number in range(1 + args.rounds):
            for server in running:
                results[server.name].append(result := measure(server, prompts, args.tokens))
                print(f"{f'round {number}' if number else 'warm-up'}: {server.name} {result[0]:.0f} tokens a second")
    for system, row in rows.items():
        rates, logprobs = zip(*results[system][1:], strict=True)
        row |= {"Tokens a second": statistics.median(rates), "Slowest round": min(rates), "Fastest round": max(rates)}
        row["Mean log-probability"] = statistics.fmean(logprobs)
    speed, starting = {}, {}
    for peer in [system for system in rows if system != "realsys" and "realsys" in rows]:
        ours, theirs = rows["realsys"], rows[peer]
        speed[NAMES[peer]] = ours["Tokens a second"] / theirs["Tokens a second"]
        for name in [name for name in theirs if name.endswith("cache")]:
            starting[NAMES[peer] + name.removeprefix(START)] = theirs[name] / ours[START]
    report(args, rows, {"Generation": speed, "Start of a server": starting})


if __name__ == "__main__":
    main()
