"""The most that drafting tokens by suffix match could speed sampling up. The engine does not draft.

Real groups are sampled at temperature 1, and a drafter is replayed over them. It proposes what most often followed
the longest suffix that it has seen, and a token is accepted if it equals the sampled one, which keeps the distribution
exact. The figures favour drafting: the drafter is free, its threshold is the best in hindsight, and a drafted token
costs what one more sequence with a short context does. Times are one thread's CPU time.
"""

import argparse
import collections
import itertools
import statistics
import time
from pathlib import Path

import numpy as np
import torch

from generation import SAMPLES, WORKLOADS
from harness import print_table, questions
from realsys.launch.resources import keep_memory
from realsys.models.loading import choose_dtype, load_model
from realsys.models.source import find_model
from realsys.serving.engine import Engine
from realsys.serving.engine.sequence import Sequence

LONGEST_MATCH, LONGEST_DRAFT = 8, 8
STEP_SIZES, TIMED_STEPS, RUNNING = (1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64, 96, 128), 5, (64, 16, 4, 1)
SOURCES = {"own": "Prompt and itself", "group": "And the group so far", "epoch": "And the whole group"}

Draft = list[tuple[int, bool]]  # for each token, its match's length, and whether it and all before it are accepted


class Drafter:
    def __init__(self) -> None:
        self._followers = collections.defaultdict(collections.Counter)

    def see(self, tokens: list[int], start: int, stop: int) -> None:
        for at in range(start, stop):
            for length in range(1, min(at, LONGEST_MATCH) + 1):
                self._followers[tuple(tokens[at - length : at])][tokens[at]] += 1

    def draft(self, tokens: list[int], at: int) -> Draft:
        """From `tokens[:at]`. The last token of a sequence is never worth drafting."""
        text, draft, accepted = tokens[max(0, at - LONGEST_MATCH) : at], [], True
        for sampled in tokens[at:-1][:LONGEST_DRAFT]:
            suffixes = (tuple(text[-length:]) for length in range(LONGEST_MATCH, 0, -1))
            if not (match := next((each for each in suffixes if each in self._followers), None)):
                break
            text.append(self._followers[match].most_common(1)[0][0])
            accepted = accepted and text[-1] == sampled
            draft.append((len(match), accepted))
        return draft


def drafts_of(group: list[Sequence], own: Sequence, source: str) -> list[Draft]:
    """The draft at each position of one sample."""
    start, tokens, drafter = len(own.prompt), own.prompt + own.output, Drafter()
    others = [each.prompt + each.output for each in group if each is not own]
    drafter.see(tokens, 0, start)
    for other in others if source == "epoch" else ():
        drafter.see(other, start, len(other))
    drafts = []
    for at in range(start, len(tokens)):
        drafts.append(drafter.draft(tokens, at))
        for each in [tokens, *others] if source == "group" else [tokens]:
            drafter.see(each, at, at + 1)
    return drafts


def acceptance(samples: list[list[Draft]]) -> dict[int, float]:
    """Of a draft's first token, by the length of its match."""
    firsts = sorted(draft[0] for drafts in samples for draft in drafts if draft)
    return {n: statistics.fmean(hit for _, hit in found) for n, found in itertools.groupby(firsts, lambda x: x[0])}


def replay(samples: list[list[Draft]], chances: dict[int, float], threshold: float | None) -> tuple[float, float]:
    """The tokens that a sequence gains, and those that it computes, in a mean step.

    A token is drafted if its chance is above `threshold`, or with None, if it will be accepted.
    """
    steps = computed = 0
    for drafts in samples:
        at = 0
        while at < len(drafts):
            chance = 1.0
            for length, accepted in drafts[at]:
                chance *= chances.get(length, 0)
                if not (accepted if threshold is None else chance > threshold):
                    break
                at, computed = at + accepted, computed + 1
            at, computed, steps = at + 1, computed + 1, steps + 1
    return sum(map(len, samples)) / steps, computed / steps


def decode(engine: Engine, sequences: list[Sequence]) -> list[float]:
    """Run them to their end. Returns the seconds of each step in which all of them decoded."""
    for sequence in sequences:
        engine.submit(sequence)
    seconds = []
    while engine.busy:
        full, began = all(each.output and not each.finish for each in sequences), time.process_time()
        engine.step()
        seconds += [time.process_time() - began] * full
    return seconds


def speed_up(costs: list[float], running: int, step: float | None, gained: float, computed: float) -> float:
    """`step` is the seconds of a step without drafts, if its contexts are not short."""

    def cost(tokens: float) -> float:
        return float(np.interp(tokens, STEP_SIZES, costs)) * max(1, tokens / STEP_SIZES[-1])

    step = step or cost(running)
    return gained * step / (step + cost(running * computed) - cost(running))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--data", type=Path, required=True, help="GSM8K's train.jsonl")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a hub name or an absolute path")
    parser.add_argument("--dtype", choices=["auto", "float32", "bfloat16"], default="auto")
    parser.add_argument("--workload", choices=WORKLOADS, default="G")
    args = parser.parse_args()
    torch.set_num_threads(1)
    keep_memory()
    folder, cpu, (count, tokens) = find_model(args.model), torch.device("cpu"), WORKLOADS[args.workload]
    engine = Engine(load_model(folder, choose_dtype(args.dtype, cpu), cpu), kv_cache_tokens=1 << 15)
    prompts, seeds = questions(folder, args.data, count), itertools.count()
    groups = [[Sequence(prompt, tokens, seed=next(seeds)) for _ in range(SAMPLES)] for prompt in prompts]
    step = statistics.fmean(decode(engine, [each for group in groups for each in group]))
    costs = [min(decode(engine, [Sequence(prompts[0], 1 + TIMED_STEPS) for _ in range(n)])) for n in STEP_SIZES]
    print("ms a step, by its tokens:", ", ".join(f"{n}: {1e3 * s:.0f}" for n, s in zip(STEP_SIZES, costs, strict=True)))
    print(f"ms a step of workload {args.workload}: {1e3 * step:.0f}")
    cases = {f"{n} running": (n, None) for n in RUNNING} | {f"workload {args.workload}": (count * SAMPLES, step)}
    columns = {}
    for source, title in SOURCES.items():
        samples = [drafts_of(group, own, source) for group in groups for own in group]
        chances = acceptance(samples)
        columns[title] = column = {f"Accepted after a match of {n}": chance for n, chance in chances.items()}
        outcomes = [replay(samples, chances, twentieths / 20) for twentieths in range(21)]
        foreseen = replay(samples, chances, None)
        for name, case in cases.items():
            column[f"Speed-up, {name}"] = max(speed_up(costs, *case, *outcome) for outcome in outcomes)
        for name, case in cases.items():
            column[f"If no draft were refused, {name}"] = speed_up(costs, *case, *foreseen)
    print_table(columns)


if __name__ == "__main__":
    main()
