"""Times the steady steps of a full batch against the bandwidth floor, and the stall when its weights are updated."""

import statistics
from pathlib import Path

import torch

from device_checks import engines
from device_checks.ceilings import copy_bandwidth
from device_checks.figures import record, record_speed
from device_checks.workload import ON_CARD, seconds
from realsys.serving.engine import Engine, Prepared

# The first sequences decode while the last are prefilled, so their budget must outlast that too.
NEW_TOKENS, STEPS, UPDATES = (384, 100, 5) if ON_CARD else (64, 4, 2)
BLOCK_OF_STEPS = 17  # each sequence enters a new block of the cache within so many


def main(scratch: Path, device: torch.device) -> None:
    bandwidth = copy_bandwidth()
    torch.cuda.empty_cache()
    engine = engines.start_engine(scratch)
    sequences = engines.submit(engine, engines.spread_lengths(engines.CONTEXT - NEW_TOKENS), NEW_TOKENS)
    while engine.busy and not sequences[-1].output:
        engine.step()
    _steps(engine, 3)  # the graphs of a full batch are captured by now

    before = sum(each.length for each in sequences)
    step = seconds(_steps, engine, STEPS) / STEPS
    after = sum(each.length for each in sequences)
    assert after - before == STEPS * engines.BATCH and not engine.preempted, "the batch was not full throughout"
    read = engines.weight_bytes(engine) + (before + after) / 2 * engines.cache_bytes_per_token(engine)
    record("weights and cache that a step reads", read / 1e9, "GB")
    record_speed(f"a step of {engines.BATCH} sequences", 1e3 * step, "ms")
    record_speed("decoding", engines.BATCH / step, "tokens/s")
    record_speed("decoding as a share of the bandwidth floor", 100 * read / bandwidth / step, "%", ("at least", 70))

    engine.probe(engines.PROBE)  # a run's server has probed its first version before it samples
    stalls = [_stall(engine, version) for version in range(1, UPDATES + 1)]
    record_speed("an update's longest stall", 1e3 * max(stalls), "ms")
    record_speed("an update's stall, with its probe", 1e3 * statistics.median(stalls), "ms", ("under", 20))

    torch.cuda.set_sync_debug_mode("error")
    _steps(engine, BLOCK_OF_STEPS)
    torch.cuda.set_sync_debug_mode("default")
    assert len(engine.running) == engines.BATCH and all(each.versions[-1] == UPDATES for each in sequences)
    print(f"{BLOCK_OF_STEPS} steady steps made no synchronizing call")


def _steps(engine: Engine, count: int) -> None:
    for _ in range(count):
        engine.step()


def _stall(engine: Engine, version: int) -> float:
    """What a run's server does between two steps. It receives and checks the version before, while it decodes."""

    def take(prepared: Prepared) -> None:
        engine.swap(prepared, version)
        engine.probe(engines.PROBE)

    stall = seconds(take, engine.prepare({name: each.detach().clone() for name, each in engine.weights.items()}))
    _steps(engine, 3)
    return stall
