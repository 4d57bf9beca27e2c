"""What the CUDA path asks of the host and of the device's memory, counted on a simulated GPU. It needs no GPU.

The real engine decodes 256 sequences of up to 4k tokens at Qwen2.5-1.5B's shape, on a card that computes nothing.
Each figure is the worst of three kinds of sampling. The host's time includes the simulator's own, and not the driver's.
The table also has groups that share prefixes: steady, and with the tiles planned again at every step.
"""

import argparse
import gc
import json
import random
import statistics
import sys
import time
from pathlib import Path
from typing import Any
from unittest import mock

import torch
import transformers

import gpu_memory
from harness import print_table
from realsys.serving.engine import Engine
from realsys.serving.engine.sequence import Sequence
from realsys.serving.engine.shared_tiles import TilePlan

sys.path.append(str(Path(__file__).parent.parent / "tests"))
from support.simulated_cuda import CUDA, Card, simulate

SEQUENCES, LONGEST = 256, 4096
ROUNDS, STEPS = 10, 32  # the quietest round counts, since a shared core can double the time of any one
SAMPLING: dict[str, dict[str, Any]] = {
    "plain": {},
    "top-p at a temperature": {"top_p": 0.95, "temperature": 0.6},
    "penalties and top log-probabilities": {"repetition_penalty": 1.1, "presence_penalty": 0.5, "top_logprobs": 5},
}


def decode_costs() -> dict[str, dict[str, float]]:
    with simulate(numbers=False) as card:
        with CUDA:
            config = transformers.AutoConfig.for_model(**gpu_memory.QWEN25_15B)
            model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
        engine = Engine(model, max_running=SEQUENCES, kv_cache_tokens=SEQUENCES * (LONGEST + 512))
        rng = random.Random(0)
        distinct = [[1 + number] * rng.randint(200, LONGEST - ROUNDS * STEPS) for number in range(SEQUENCES)]
        costs = {name: _steps(engine, card, distinct, settings) for name, settings in SAMPLING.items()}
        grouped = [[0] * (LONGEST // 2) + prompt[: len(prompt) // 3] for prompt in distinct[::8]] * 8
        costs["shared prefixes"] = _steps(engine, card, grouped, {})
        update = TilePlan.update

        def replan(plan: TilePlan, *batch: Any) -> None:
            plan._planned = None
            update(plan, *batch)

        with mock.patch.object(TilePlan, "update", replan):
            costs["shared prefixes, planned at every step"] = _steps(engine, card, grouped, {})
        return costs


def _steps(engine: Engine, card: Card, prompts: list[list[int]], settings: dict[str, Any]) -> dict[str, float]:
    sequences = [Sequence(prompt, 512, **settings) for prompt in prompts]
    for sequence in sequences:
        engine.submit(sequence)
    while min(len(sequence.output) for sequence in sequences) < 2:
        engine.step()
    gc.freeze()  # as a server does after loading. Here it also hides the simulator's records of the graphs
    launches, blocking, seconds = [], [], []
    for _ in range(ROUNDS * STEPS):
        card.reset_counts()
        started = time.thread_time()
        grown = engine.step()
        seconds.append(time.thread_time() - started)
        launches.append(card.launches.total())
        blocking.append(card.blocking.total())
        assert len(grown) == SEQUENCES
    for sequence in sequences:
        sequence.cancelled = True
    engine.step()
    engine.forget_prompts()
    host_ms = 1e3 * min(statistics.fmean(seconds[start : start + STEPS]) for start in range(0, len(seconds), STEPS))
    return {"decode_launches": max(launches), "decode_blocking_copies": max(blocking), "decode_host_ms": host_ms}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the figures here")
    args = parser.parse_args()
    print_table(rows := decode_costs())
    memory = gpu_memory.measure()
    print_table({case: {key: memory[key][case] for key in memory} for case in gpu_memory.CASES})
    if args.json:
        worst = {key: max(rows[name][key] for name in (*SAMPLING, "shared prefixes")) for key in rows["plain"]}
        args.json.write_text(json.dumps(worst | memory, indent=2) + "\n")


if __name__ == "__main__":
    main()
