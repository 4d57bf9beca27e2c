"""The time that a server stands still for an update, for realsys and vLLM, as a streaming client sees it.

The stall is the longest gap between tokens during the update, less the median gap before it. The models are random,
with an untied head, since vLLM does not reload a tied one. They are written to TMPDIR, which should be on a disk.
"""

import argparse
import contextlib
import itertools
import json
import math
import os
import statistics
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import servers
from harness import apart, begin, make_parser, report
from servers import SAMPLING, Server

SIZES = {  # what is changed in the config of --model
    "1x": {},
    "10x": {"hidden_size": 1920, "intermediate_size": 5120, "num_attention_heads": 30, "num_key_value_heads": 10},
}
NAMES = {"1x": "small", "10x": "large"}
CONTEXT, PROBE = 4096, list(range(1000, 1032))
SKIPPED, BEFORE = 4, 16  # tokens
AFTER = 4  # tokens that still count as the update's, in case a server leaves work for its next steps


def make_versions(model: str, changes: dict, dtype: str, folder: Path) -> list[list[float]]:
    """Write versions 0 and 1. Returns what transformers makes of the probe with each."""
    import torch
    import transformers

    transformers.logging.disable_progress_bar()
    changes = changes | {"tie_word_embeddings": False, "initializer_range": 0.02}
    config = transformers.AutoConfig.from_pretrained(model, **changes)
    network = transformers.AutoModelForCausalLM.from_config(config, dtype=getattr(torch, dtype)).requires_grad_(False)
    expected = []
    for version in "01":
        network.save_pretrained(folder / version)
        transformers.AutoTokenizer.from_pretrained(model).save_pretrained(folder / version)
        logprobs = network(torch.tensor([PROBE])).logits[0, :-1].float().log_softmax(-1)
        expected.append(logprobs[range(len(logprobs)), PROBE[1:]].tolist())
        for parameter in network.parameters():
            parameter.copy_(parameter.roll(1))
    os.sync()  # or the kernel would write them out beside the timing
    print(f"{network.num_parameters() / 1e6:.0f}M parameters, the head included")
    return expected


def update(server: Server, folder: Path) -> dict[str, float]:
    """Both servers keep the KV cache of the running request, which is the quicker way."""
    began, figures = time.monotonic(), {}
    if server.name == "realsys":
        assert server.post("/update_weights_from_disk", {"model_path": str(folder)})["success"]
    else:
        server.post("/pause?mode=keep&clear_cache=false")
        paused = time.monotonic()
        try:
            server.post("/collective_rpc", {"method": "reload_weights", "kwargs": {"weights_path": str(folder)}})
            figures["Reload call"] = time.monotonic() - paused
        finally:
            server.post("/resume")
    return {"Whole update": time.monotonic() - began, **figures}


def arrivals(server: Server) -> Iterator[float]:
    """The time at which each token of a long request comes."""
    body = SAMPLING | {"prompt": [5, 6, 7], "max_tokens": CONTEXT - 8, "stream": True}
    with server.open("/v1/completions", body) as reply:
        for line in reply:
            if line.startswith(b"data: {"):
                yield from [time.monotonic()] * len(json.loads(line[6:])["choices"][0]["token_ids"])
    raise RuntimeError("the request ended before the update did")


def measure(server: Server, folder: Path) -> dict[str, float]:
    for path in folder.glob("*.safetensors"):  # into the page cache, where a trainer would just have left it
        with open(path, "rb") as file:
            while file.read(1 << 24):
                pass
    with contextlib.closing(arrivals(server)) as stream, ThreadPoolExecutor(1) as pool:
        before = list(itertools.islice(stream, SKIPPED, SKIPPED + BEFORE))
        updating, during = pool.submit(update, server, folder), before[-1:]
        while not updating.done():
            during.append(next(stream))
        figures = updating.result()
        during += itertools.islice(stream, AFTER)
    quiet, gaps = ([later - earlier for earlier, later in itertools.pairwise(times)] for times in (before, during))
    usual = statistics.median(quiet)
    figures = {"Stall": max(gaps) - usual, **figures, "Tokens lost, as time": sum(gaps) - usual * len(gaps)}
    return figures | {"Median gap before": usual, "Stall without an update": max(quiet) - usual}


def check_serves(server: Server, new: list[float], old: list[float]) -> None:
    body = {"prompt": PROBE, "max_tokens": 1, "prompt_logprobs": 0, "cache_salt": os.urandom(8).hex()}
    scored = server.post("/v1/completions", body)["choices"][0]["prompt_logprobs"]
    found = [entry[str(token)]["logprob"] for token, entry in zip(PROBE[1:], scored[1:], strict=True)]
    assert math.dist(found, new) < 0.2 * math.dist(found, old), f"{server.name} does not serve the new weights"


def compare(systems: list[str], size: str, args: argparse.Namespace, folder: Path, expected: list) -> dict[str, dict]:
    """The medians of these servers, which take turns."""
    common = str(folder / "0"), args.dtype, CONTEXT
    launches = {
        "realsys": lambda: servers.realsys(*common, "--kv-cache-tokens=8192"),
        "vllm": lambda: servers.vllm(*common, "--enforce-eager", cache=folder / "cache"),
    }
    with contextlib.ExitStack() as stack:
        results = {}
        for system in systems:
            with (server := stack.enter_context(launches[system]())).thawed():
                server.first_answer()
            results[server] = []
        for number, server in itertools.product(range(1, 1 + args.rounds), results):
            with server.thawed():
                results[server].append(figures := measure(server, folder / str(number % 2)))
                check_serves(server, expected[number % 2], expected[1 - number % 2])
            print(f"{server.name} {size}: " + "; ".join(f"{key.lower()} {s:.3f} s" for key, s in figures.items()))
    return {
        f"{server.name} {size}": {key: statistics.median(each[key] for each in rounds) for key in rounds[0]}
        for server, rounds in results.items()
    }


def main() -> None:
    parser = make_parser(__doc__, ["realsys", "vllm"], rounds=3)
    parser.add_argument("--sizes", nargs="+", choices=SIZES, default=list(SIZES), help="default: both")
    args = parser.parse_args()
    if "vllm" in args.systems:
        servers.vllm_settings()
    begin(args)
    rows, ratios = {}, {}
    for size in args.sizes:
        with tempfile.TemporaryDirectory() as scratch:
            expected = apart(make_versions, args.model, SIZES[size], args.dtype, Path(scratch))
            # Two large servers may not fit in memory together.
            for systems in [args.systems] if size == "1x" else [[system] for system in args.systems]:
                rows |= compare(systems, size, args, Path(scratch), expected)
        if (ours := rows.get(f"realsys {size}")) and (theirs := rows.get(f"vllm {size}")):
            # A stall can't be told from the jitter between tokens, so none counts as less than that.
            ratios[f"vLLM, {NAMES[size]} model"] = theirs["Stall"] / max(ours["Stall"], ours["Stall without an update"])
    report(args, rows, {"Stall for an update": ratios})


if __name__ == "__main__":
    main()
