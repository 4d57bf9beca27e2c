"""The memory plan's estimate against real peaks: a 16k-token pass at 1.5B, and a 7B server's first update."""

import gc
from contextlib import ExitStack
from pathlib import Path
from unittest import mock

import torch
import transformers

from device_checks import engines
from device_checks.figures import record
from device_checks.trainers import planned_trainer, random_groups
from device_checks.workload import DTYPE_NAME, LARGE, ON_CARD, Skipped, random_model, run_all
from realsys.config import ServerConfig
from realsys.errors import ConfigError
from realsys.memory import estimate
from realsys.memory.entry_points import engine_options, plan_server
from realsys.memory.report import as_override
from realsys.serving.engine import opening

PROMPT, SAMPLE = (384, 16384) if ON_CARD else (16, 256)
TOLERANCE = 0.1


def main(scratch: Path, device: torch.device) -> None:
    run_all({"a long pass": lambda: _long_pass(scratch), "a first update": lambda: _first_update(scratch)})


def _long_pass(scratch: Path) -> None:
    """Two samples, a pass each. The second step is metered, since it has Adam's state."""
    try:
        planned = planned_trainer(scratch, PROMPT, SAMPLE - PROMPT, trainer={"micro_batch_tokens": SAMPLE})
    except ConfigError as refusal:
        raise Skipped(f"the plan refuses it on this card: {refusal}") from None
    groups = random_groups(1, 2, PROMPT, SAMPLE - PROMPT)
    planned.step(groups)
    torch.cuda.reset_peak_memory_stats()
    state = torch.cuda.memory_allocated()
    planned.step(groups)
    peak, activations = torch.cuda.max_memory_allocated(), estimate.activations(planned.work, True, planned.settings)
    parts = estimate.trainer_state(planned.work, True)
    parts.pop("published version", None)  # nothing is published here
    record("the pass's activations, estimated", activations / 1e9, "GB")
    record("the pass's activations, at their peak", (peak - state) / 1e9, "GB")
    record("taken on the card, with the context and what torch has cached", engines.used_memory() / 1e9, "GB")
    _compare(f"a trainer with a pass of {SAMPLE:,} tokens", sum(parts.values()) + activations, peak)


def _first_update(scratch: Path) -> None:
    """The plan gives the cache what is left of the card, so above all this must not run out of memory."""
    gc.collect()
    torch.cuda.empty_cache()
    transformers.AutoConfig.for_model(**LARGE).save_pretrained(folder := scratch / "large")
    server = ServerConfig() if ON_CARD else ServerConfig(max_running=engines.BATCH)
    try:
        decision = plan_server(str(folder), DTYPE_NAME, server, as_override)
    except ConfigError as refusal:
        raise Skipped(f"the plan refuses it on this card: {refusal}") from None
    print(*decision.lines, sep="\n")
    model = random_model(LARGE)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated() + _outside_torch()
    with mock.patch.object(opening, "load_model", return_value=model):  # which saves writing 15 GB and reading it back
        engine, _ = opening.open_engine(str(folder), DTYPE_NAME, ExitStack(), **engine_options(decision.plan, server))
    staged = engine.prepare(engines.next_version(engine))
    costly = {"top_p": 0.9, "top_k": 50, "repetition_penalty": 1.1, "top_logprobs": 5}
    engines.drain(engine, engines.submit(engine, [32] * server.max_running, 8, **costly))
    engine.swap(staged, 1)
    assert torch.tensor(engine.probe(engines.PROBE)).isfinite().all()
    record("left free on the card", torch.cuda.mem_get_info()[0] / 1e9, "GB")
    peak = torch.cuda.max_memory_allocated() + _outside_torch() - before
    _compare("a server with its next version", decision.needs[0].estimate, peak)


def _outside_torch() -> int:
    """The CUDA context, and the engine's weights and cache."""
    return engines.used_memory() - torch.cuda.memory_reserved()


def _compare(subject: str, estimated: float, peak: float) -> None:
    record(f"{subject}, estimated", estimated / 1e9, "GB")
    record(f"{subject}, at its peak", peak / 1e9, "GB")
    if ON_CARD:  # at a sliver's size, what the estimate neglects is most of the peak
        assert abs(estimated - peak) <= TOLERANCE * peak, f"the estimate is off by {estimated / peak - 1:+.0%}"
