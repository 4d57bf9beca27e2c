"""Workloads G and R over HTTP, for realsys, compiled vLLM and transformers' `generate` in turn, and the time to start.

A start ends when a first request is answered. vLLM's first has a cold compile cache, and later ones have what that
left; realsys keeps none. `generate` has our allocator settings. docs/performance.md has the method.

llama.cpp runs only if `--systems` names it, and has not yet been run: see llama_cpp_server.py.
"""

import argparse
import contextlib
import shlex
import statistics
import tempfile
import time
from pathlib import Path

import llama_cpp_server
import servers
from harness import apart, begin, make_parser, questions, report
from servers import Server
from workload_t import LONG_PROMPTS, LONG_TOKENS

PROMPTS, SAMPLES, CONTEXT = 8, 8, 512
WORKLOADS = {"G": (PROMPTS, 128), "R": (LONG_PROMPTS, LONG_TOKENS)}  # prompts, and tokens a sample
START = "Seconds to start"
NAMES = {"realsys": "realsys", "vllm": "vLLM", "generate": "transformers' generate", "llama.cpp": "llama.cpp"}


def start(system: str, args: argparse.Namespace, cache: Path, stack: contextlib.ExitStack, row: dict) -> Server:
    """The last of its starts, stopped. Their times go into `row`."""
    context, sequences = max(CONTEXT, 256 + args.tokens), WORKLOADS[args.workload][0] * SAMPLES
    launches = {
        "realsys": lambda: servers.realsys(args.model, args.dtype, context),
        "vllm": lambda: servers.vllm(args.model, args.dtype, context, *shlex.split(args.vllm_args), cache=cache),
        "generate": lambda: servers.generate(args.model, args.dtype),
        "llama.cpp": lambda: llama_cpp_server.LlamaServer(
            llama_cpp_server.convert(args.model, args.dtype, cache), context, sequences, *shlex.split(args.llama_args)
        ),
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
        assert server.name in ("generate", "llama.cpp") or server.post("/reset_prefix_cache")["success"]
        began = time.monotonic()
        ids, logprobs = server.complete(prompts, SAMPLES, tokens)
        seconds = time.monotonic() - began
    assert [*map(len, ids)] == [tokens] * len(prompts) * SAMPLES
    return len(ids) * tokens / seconds, statistics.fmean(map(statistics.fmean, logprobs))


def main() -> None:
    parser = make_parser(__doc__, list(NAMES), rounds=3)
    parser.set_defaults(systems=[system for system in NAMES if system != "llama.cpp"])
    parser.add_argument("data", type=Path, help="GSM8K's train.jsonl")
    parser.add_argument("--workload", choices=list(WORKLOADS), default="G")
    parser.add_argument("--tokens", type=int, help="of each sample (default: the workload's)")
    parser.add_argument("--starts", type=int, default=2, help="of vLLM (default: 2, a cold and a warm one)")
    parser.add_argument("--cache", type=Path, help="a folder that keeps vLLM's compile cache, for one model and dtype")
    parser.add_argument("--vllm-args", default="", help="such as --vllm-args=--enforce-eager")
    parser.add_argument("--llama-args", default="", help="such as --llama-args='--flash-attn off'")
    args = parser.parse_args()
    count, tokens = WORKLOADS[args.workload]
    args.tokens = args.tokens or tokens
    if "llama.cpp" in args.systems:
        llama_cpp_server.build()
    if "vllm" in args.systems:
        servers.vllm_settings()
    begin(args)
    prompts, rows = apart(questions, args.model, args.data, count), {system: {} for system in args.systems}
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
    subject = "Generation, long" if args.workload == "R" else "Generation"
    report(args, rows, {subject: speed, "Start of a server": starting})


if __name__ == "__main__":
    main()
