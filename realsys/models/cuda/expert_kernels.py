"""The Triton kernels behind `cuda.experts`. Importing this file imports Triton.

Each program finds its expert's rows in `ends` on the device, so the host never waits, and a graph can capture a launch.
WIDEN is for Triton's interpreter, whose bfloat16 arithmetic is wrong.
"""

import triton
import triton.language as tl


@triton.jit
def product(
    x: tl.tensor,
    weight: tl.tensor,
    ends: tl.tensor,
    out: tl.tensor,
    EXPERTS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    OUTPUT_STRIDE: tl.constexpr,
    INPUT_STRIDE: tl.constexpr,
    PADDED_EXPERTS: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    TILE_OUTPUTS: tl.constexpr,
    TILE_INPUTS: tl.constexpr,
    WIDEN: tl.constexpr,
) -> None:
    """One program for each tile of `out`. A tile's rows all belong to one expert, and spare programs do nothing."""
    across = tl.cdiv(OUTPUTS, TILE_OUTPUTS)
    tile = tl.program_id(0) // across
    experts = tl.arange(0, PADDED_EXPERTS)
    starts = tl.load(ends + experts - 1, (experts > 0) & (experts < EXPERTS), 0)
    tiles = (tl.load(ends + experts, experts < EXPERTS, 0) - starts + TILE_ROWS - 1) // TILE_ROWS
    tiles_so_far = tl.cumsum(tiles, 0)
    expert = tl.sum((tiles_so_far <= tile).to(tl.int32))
    if expert < EXPERTS:
        first = tl.sum(tl.where(experts == expert, starts + (tile - tiles_so_far + tiles) * TILE_ROWS, 0))
        rows = (first + tl.arange(0, TILE_ROWS)).to(tl.int64)[:, None]
        outputs = (tl.program_id(0) % across * TILE_OUTPUTS + tl.arange(0, TILE_OUTPUTS))[None, :]
        inside = rows < tl.load(ends + expert)
        weight += expert.to(tl.int64) * (OUTPUTS * INPUTS)
        sums = tl.zeros([TILE_ROWS, TILE_OUTPUTS], tl.float32)
        for start in range(0, INPUTS, TILE_INPUTS):
            inputs = start + tl.arange(0, TILE_INPUTS)
            a = tl.load(x + rows * INPUTS + inputs[None, :], inside & (inputs[None, :] < INPUTS), 0.0)
            at = outputs * OUTPUT_STRIDE + inputs[:, None] * INPUT_STRIDE
            b = tl.load(weight + at, (outputs < OUTPUTS) & (inputs[:, None] < INPUTS), 0.0)
            if WIDEN:
                a, b = a.to(tl.float32), b.to(tl.float32)
            sums = tl.dot(a, b, sums, input_precision="ieee")
        tl.store(out + rows * OUTPUTS + outputs, sums, inside & (outputs < OUTPUTS))


@triton.jit
def add_weight_gradient(
    grad: tl.tensor,
    x: tl.tensor,
    ends: tl.tensor,
    total: tl.tensor,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    OUTPUT_STRIDE: tl.constexpr,
    INPUT_STRIDE: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    TILE_OUTPUTS: tl.constexpr,
    TILE_INPUTS: tl.constexpr,
    WIDEN: tl.constexpr,
) -> None:
    """One program for each tile of each expert's `total`. It sums over that expert's rows in float32."""
    expert = tl.program_id(2)
    start, end = tl.load(ends + expert - 1, expert > 0, 0), tl.load(ends + expert)
    if start < end:
        inputs = (tl.program_id(0) * TILE_INPUTS + tl.arange(0, TILE_INPUTS))[None, :]
        outputs = (tl.program_id(1) * TILE_OUTPUTS + tl.arange(0, TILE_OUTPUTS))[:, None]
        sums = tl.zeros([TILE_OUTPUTS, TILE_INPUTS], tl.float32)
        for first in range(start, end, TILE_ROWS):
            rows = (first + tl.arange(0, TILE_ROWS)).to(tl.int64)
            a = tl.load(grad + rows[None, :] * OUTPUTS + outputs, (rows[None, :] < end) & (outputs < OUTPUTS), 0.0)
            b = tl.load(x + rows[:, None] * INPUTS + inputs, (rows[:, None] < end) & (inputs < INPUTS), 0.0)
            if WIDEN:
                a, b = a.to(tl.float32), b.to(tl.float32)
            sums = tl.dot(a, b, sums, input_precision="ieee")
        at = total + expert.to(tl.int64) * (OUTPUTS * INPUTS) + outputs * OUTPUT_STRIDE + inputs * INPUT_STRIDE
        inside = (outputs < OUTPUTS) & (inputs < INPUTS)
        tl.store(at, tl.load(at, inside).to(tl.float32) + sums, inside)
