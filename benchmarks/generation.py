"""Workloads G and R over HTTP, for realsys, compiled vLLM and transformers' `generate` in turn, and the time to start.

A start ends when a first request is answered. vLLM's first has a cold compile cache, and later ones have what that
left; realsys keeps none. `generate` has our allocator settings.

Every system samples at temperature 1 and returns log-probabilities. A short request warms it up first.
llama.cpp runs only if `--systems` names it, since it has to be compiled.
"""

import argparse
import contextlib
import itertools
import shlex
import statistics
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import llama_cpp_server
import servers
from harness import apart, begin, make_parser, questions, report
from servers import Server
from workload_t import LONG_PROMPTS, LONG_TOKENS


class Size(NamedTuple):
    prompts: int
    tokens: int  # of a sample


PROMPTS, SAMPLES, LONGEST_PROMPT, WARM_UP_TOKENS = 8, 8, 256, 32
WORKLOADS = {"G": Size(PROMPTS, 128), "R": Size(LONG_PROMPTS, LONG_TOKENS)}
SUBJECTS = {"G": "Generation", "R": "Generation, long"}
START, RATE = "Seconds to start", "Tokens a second"
NAMES = {"realsys": "realsys", "vllm": "vLLM", "generate": "transformers' generate", "llama.cpp": "llama.cpp"}


def start(
    system: str, args: argparse.Namespace, sizes: list[Size], cache: Path, stack: contextlib.ExitStack, row: dict
) -> Server:
    """The last of its starts, stopped, with room for each of `sizes`. The times to start go into `row`."""
    context, sequences = LONGEST_PROMPT + max(x.tokens for x in sizes), SAMPLES * max(x.prompts for x in sizes)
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


def compare(running: list[Server], prompts: list[list[int]], tokens: int, rounds: int) -> dict[str, dict[str, float]]:
    for server in running:
        measure(server, prompts, min(tokens, WARM_UP_TOKENS))
    results, rows = {server.name: [] for server in running}, {}
    for number, server in itertools.product(range(1, 1 + rounds), running):
        results[server.name].append(result := measure(server, prompts, tokens))
        print(f"round {number}: {server.name} {result[0]:.0f} tokens a second")
    for system, each in results.items():
        rates, logprobs = zip(*each, strict=True)
        rows[system] = {RATE: statistics.median(rates), "Slowest round": min(rates), "Fastest round": max(rates)}
        rows[system]["Mean log-probability"] = statistics.fmean(logprobs)
    return rows


def main() -> None:
    parser = make_parser(__doc__, list(NAMES), rounds=3)
    parser.set_defaults(systems=[system for system in NAMES if system != "llama.cpp"])
    parser.add_argument("data", type=Path, help="GSM8K's train.jsonl")
    parser.add_argument("--workloads", nargs="+", choices=list(WORKLOADS), default=["G"])
    parser.add_argument("--tokens", type=int, help="of each sample (default: the workload's)")
    parser.add_argument("--starts", type=int, default=2, help="of vLLM (default: 2, a cold and a warm one)")
    parser.add_argument("--cache", type=Path, help="a folder that keeps vLLM's compile cache, for one model and dtype")
    parser.add_argument("--vllm-args", default="", help="such as --vllm-args=--enforce-eager")
    parser.add_argument("--llama-args", default="", help="such as --llama-args='--flash-attn off'")
    args = parser.parse_args()
    sizes = {name: WORKLOADS[name]._replace(tokens=args.tokens or WORKLOADS[name].tokens) for name in args.workloads}
    if "llama.cpp" in args.systems:
        llama_cpp_server.build()
    if "vllm" in args.systems:
        servers.vllm_settings()
    begin(args)
    prompts, starts = apart(questions, args.model, args.data, PROMPTS), {system: {} for system in args.systems}
    peers = [system for system in args.systems if system != "realsys" and "realsys" in args.systems]
    table, ratios = {}, {}
    with contextlib.ExitStack() as stack:
        cache = (args.cache or Path(stack.enter_context(tempfile.TemporaryDirectory()))).resolve()
        cache.mkdir(parents=True, exist_ok=True)
        # vLLM takes minutes to start, so one server of it runs every workload.
        kept = {x: start(x, args, [*sizes.values()], cache, stack, starts[x]) for x in args.systems if x == "vllm"}
        for name, size in sizes.items():
            with contextlib.ExitStack() as own:
                running = [kept.get(x) or start(x, args, [size], cache, own, starts[x]) for x in args.systems]
                rows = compare(running, prompts[: size.prompts], size.tokens, args.rounds)
            table |= {f"{system} {name}": starts[system] | row for system, row in rows.items()}
            ratios[SUBJECTS[name]] = {NAMES[peer]: rows["realsys"][RATE] / rows[peer][RATE] for peer in peers}
    ratios["Start of a server"] = {
        NAMES["vllm"] + name.removeprefix(START): seconds / starts["realsys"][START]
        for name, seconds in (starts["vllm"].items() if "vllm" in peers else ())
    }
    report(args, table, ratios)


if __name__ == "__main__":
    main()
