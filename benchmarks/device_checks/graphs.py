"""CUDA graphs against eager steps at the 1.5B shape, across an update and a sleep. And the memory that sleep frees."""

import statistics
from pathlib import Path

import torch

from device_checks import engines
from device_checks.figures import record
from realsys.serving.engine import Engine
from realsys.serving.engine.sequence import Sequence
from realsys.serving.engine.sleep import PARTS

TOLERANCE = 0.03  # for bfloat16's rounding, should cuBLAS choose other kernels inside a capture


def main(scratch: Path, device: torch.device) -> None:
    engine = engines.start_engine(scratch)
    first = _compare(engine, "at the start")
    engine.swap(engines.next_version(engine), 1)
    updated = _compare(engine, "after an update")
    assert _gap(first, updated) > 5 * TOLERANCE, "the update changed too little to show a stale graph"

    torch.cuda.empty_cache()
    awake = engines.used_memory()
    held = engines.weight_bytes(engine) + engines.CACHE_TOKENS * engines.cache_bytes_per_token(engine)
    engine.sleep(PARTS)
    record("weights and cache", held / 1e9, "GB")
    record("freed by sleep", (freed := awake - engines.used_memory()) / 1e9, "GB")
    record("still taken on the card", engines.used_memory() / 1e9, "GB")
    engine.wake(PARTS)
    assert _gap(updated, _compare(engine, "after a sleep")) < TOLERANCE, "the weights came back changed"
    assert freed > 0.98 * held, "sleep kept some of the weights or the cache"


def _compare(engine: Engine, when: str) -> list[Sequence]:
    """Returns what the graphs sampled. The pass before is there to capture any that are missing."""
    eager, _, replayed = (_generate(engine, graphs) for graphs in (False, True, True))
    record(f"mean gap between graphs and eager steps {when}", gap := _gap(eager, replayed))
    assert gap < TOLERANCE
    return replayed


def _generate(engine: Engine, graphs: bool) -> list[Sequence]:
    engine.graphs.enabled = graphs
    engine.forget_prompts()
    lengths = engines.spread_lengths(engines.CONTEXT // 2, engines.BATCH // 8 + 1)
    return engines.drain(engine, engines.submit(engine, lengths, 20, temperature=0))


def _gap(ours: list[Sequence], theirs: list[Sequence]) -> float:
    """Of log-probabilities, up to the first token that differs: rounding may break a tie the other way."""
    gaps = []
    for one, other in zip(ours, theirs, strict=True):
        for place, (a, b) in enumerate(zip(one.logprobs, other.logprobs, strict=True)):
            gaps.append(abs(a - b))
            if one.output[place] != other.output[place]:
                break
    return statistics.fmean(gaps)
