"""An engine at the 1.5B shape, and the work that the parts give it."""

import contextlib
import random
from collections.abc import Iterable
from pathlib import Path

import torch
from torch import Tensor

from device_checks.workload import DTYPE_NAME, ON_CARD, SMALL, model_folder
from realsys.serving.engine import Engine
from realsys.serving.engine.opening import open_engine
from realsys.serving.engine.sequence import Sequence

BATCH, CONTEXT = (256, 4096) if ON_CARD else (8, 128)
CACHE_TOKENS = BATCH * (CONTEXT // 2 + 320)  # for lengths that are spread up to the context, and their answers
PROBE = list(range(7, 31))  # as long as a run's


def start_engine(scratch: Path) -> Engine:
    """Its cache holds the whole batch, so that nothing is preempted."""
    options = {"max_running": BATCH, "max_context": CONTEXT, "kv_cache_tokens": CACHE_TOKENS}
    engine, _ = open_engine(model_folder(scratch), DTYPE_NAME, contextlib.ExitStack(), **options)
    assert engine.graphs.enabled, "the engine decodes without CUDA graphs"
    return engine


def spread_lengths(longest: int, count: int = BATCH) -> list[int]:
    """Evenly up to `longest`, in a random order."""
    return random.Random(0).sample([longest * (n + 1) // count for n in range(count)], count)


def submit(engine: Engine, lengths: Iterable[int], new_tokens: int, **settings: object) -> list[Sequence]:
    """The same random prompts at each call."""
    rng, ids = random.Random(0), range(SMALL["vocab_size"])
    sequences = [Sequence(rng.choices(ids, k=length), new_tokens, **settings) for length in lengths]
    for sequence in sequences:
        engine.submit(sequence)
    return sequences


def drain(engine: Engine, sequences: list[Sequence]) -> list[Sequence]:
    while engine.busy:
        engine.step()
    assert all(each.finish == "length" for each in sequences), {(each.finish, each.error) for each in sequences}
    return sequences


def next_version(engine: Engine) -> dict[str, Tensor]:
    """On the device, where a receiver leaves it. It differs enough that a server with the old one would be seen."""
    return {name: each.detach() * 1.25 for name, each in engine.weights.items()}


def cache_bytes_per_token(engine: Engine) -> int:
    config = engine.model.config
    size = config.hidden_size // config.num_attention_heads
    return 2 * config.num_hidden_layers * config.num_key_value_heads * size * engine.model.dtype.itemsize


def weight_bytes(engine: Engine) -> int:
    return sum(each.nbytes for each in engine.weights.values())


def used_memory() -> int:
    """By the driver's count. torch's own leaves out the engine's weights and cache, which are mapped directly."""
    free, total = torch.cuda.mem_get_info()
    return total - free
