"""Times the paged kernel alone, on one layer of the decoding part's batch, changing one setting at a time.

Then it times batches that share prefixes, with and without cascade decoding.
"""

import functools
from pathlib import Path
from unittest import mock

import numpy as np
import torch
from torch import Tensor

from device_checks import engines
from device_checks.ceilings import copy_bandwidth
from device_checks.figures import record_speed
from device_checks.workload import DTYPE, ON_CARD, SMALL, Skipped, run_all, seconds
from realsys.models.attention_options import AttentionOptions, AttentionShape
from realsys.models.cuda import paged_attention
from realsys.models.cuda.graphs import Graphs
from realsys.models.trial import check_close
from realsys.serving.engine import shared_tiles
from realsys.serving.engine.kv_cache import BLOCK, blocks_for

SETTINGS = {"KEYS": (32, 64, 128), "num_warps": (2, 4, 8), "num_stages": (2, 3, 4), "PROGRAMS_PER_SM": (4, 8, 16, 32)}
SIZE = SMALL["hidden_size"] // SMALL["num_attention_heads"]
SHAPE = AttentionShape(SMALL["num_attention_heads"], SMALL["num_key_value_heads"], SIZE, SIZE)
# Groups of 8: how many, and the tokens of the system prompt, of a group's own prompt, and of an answer.
SHARING = [(32, 2048, 512, 256), (32, 0, 1024, 1024), (4, 0, 1024, 256)] if ON_CARD else [(2, 32, 32, 16)]
CALLS = 50 if ON_CARD else 2  # in one graph: launching a call takes the host about as long as the kernel runs


def main(scratch: Path, device: torch.device) -> None:
    bandwidth, lengths = copy_bandwidth(), engines.spread_lengths(engines.CONTEXT)
    q, pages, *places = inputs = _batch(lengths, device)
    floor = sum(lengths) * pages[0].nbytes / BLOCK / bandwidth
    expected = paged_attention.paged_attention(q, pages, *places, SHAPE, AttentionOptions())
    options = paged_attention.kernel_constants(SHAPE, BLOCK, DTYPE, prefill=False)
    defaults = options | {"PROGRAMS_PER_SM": paged_attention.PROGRAMS_PER_SM}

    def measure(label: str, changed: dict[str, int]) -> None:
        chosen = defaults | changed
        programs = chosen.pop("PROGRAMS_PER_SM")
        with mock.patch.multiple(paged_attention, kernel_constants=lambda *_: chosen, PROGRAMS_PER_SM=programs):
            record_speed(f"{label}, as a share of the copy bandwidth", 100 * floor / _time(inputs, expected), "%")

    cases: dict[str, dict[str, int]] = {"the defaults, " + ", ".join(f"{key}={defaults[key]}" for key in SETTINGS): {}}
    cases |= {f"{key}={value}": {key: value} for key in SETTINGS for value in SETTINGS[key] if value != defaults[key]}
    checks = {label: functools.partial(measure, label, changed) for label, changed in cases.items()}
    run_all(checks | {f"shared prefixes {case}": functools.partial(_cascade, *case, device) for case in SHARING})


def _cascade(groups: int, system: int, prompt: int, answer: int, device: torch.device) -> None:
    """Plans even what the engine would leave alone, so that the figures show whether its threshold suits this card."""
    count, length = 8 * groups, system + prompt + answer
    q, pages, tables, slots, positions = _batch([length] * count, device)
    blocks = tables.cpu().numpy().copy()
    blocks[:, : (system + prompt) // BLOCK] = blocks[::8, : (system + prompt) // BLOCK].repeat(8, 0)
    blocks[:, : system // BLOCK] = blocks[0, : system // BLOCK]
    with mock.patch.object(shared_tiles, "MIN_SAVED_BLOCKS", 0):
        full_blocks = np.full(count, (length - 1) // BLOCK)
        plan = shared_tiles.plan_tiles(blocks, full_blocks, count, paged_attention.prefill_tile(SHAPE, DTYPE))
    tables, *shared = (torch.from_numpy(each).to(device) for each in (blocks, *plan))
    inputs = [q, pages, tables, slots, positions]
    expected = paged_attention.paged_attention(*inputs, SHAPE, AttentionOptions())
    speedup = _time(inputs, expected) / _time(inputs, expected, paged_attention.SharedTiles(*shared))
    record_speed(
        f"cascade decoding's speed-up for {groups} groups, {system} + {prompt} + {answer} tokens", speedup, "x"
    )


def _batch(lengths: list[int], device: torch.device) -> list[Tensor]:
    """Queries, pages, block tables, slots and positions. The pages are scattered, as after a long run."""
    count, blocks = len(lengths), blocks_for(max(lengths))
    q = torch.randn(count, SHAPE.query_heads, SIZE, dtype=DTYPE, device=device)
    pages = torch.randn(count * blocks, SHAPE.kv_heads, BLOCK, SHAPE.width, dtype=DTYPE, device=device)
    places = torch.randperm(count * blocks).view(count, blocks), torch.arange(count), torch.tensor(lengths) - 1
    return [q, pages, *(each.to(device, torch.int32) for each in places)]


def _time(inputs: list[Tensor], expected: Tensor, shared: paged_attention.SharedTiles | None = None) -> float:
    """Seconds for one call. Unshared pages are ten times the size of the L2 cache, so each call reads them anew.

    Shared ones may stay in that cache from call to call, unlike in a model, which favours the kernel without tiles.
    """

    def attend() -> None:
        for _ in range(CALLS):
            result = paged_attention.paged_attention(*inputs, SHAPE, AttentionOptions(), False, shared)
        found.copy_(result)

    found, graphs = torch.zeros_like(expected), Graphs(expected.device)
    graphs.enabled = True
    try:
        graphs.run("attend", attend)
    except Exception as error:
        if type(error).__name__ == "OutOfResources":  # Triton's, which a machine that only simulates may lack
            raise Skipped("it needs more shared memory than this card has") from None
        raise
    found.zero_()
    best = min(seconds(graphs.run, "attend", attend) for _ in range(3))
    check_close(found, expected, 2e-2)
    return best / CALLS
