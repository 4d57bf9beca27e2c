"""The Triton kernels behind `training_ops`. Importing this file imports Triton.

Each value is widened to float32 as it is loaded: Triton's interpreter computes wrongly in bfloat16.
"""

import triton
import triton.language as tl

SOFTMAX_OPTIONS = {"BLOCK": 4096, "num_warps": 8}
SWIGLU_OPTIONS = {"BLOCK": 1024, "num_warps": 4}


@triton.jit
def _exponentiate(
    logits: tl.tensor,
    out: tl.tensor,
    target: tl.tensor,
    shift: tl.tensor,
    scale: tl.tensor,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Store e^z for z = (logit - shift) * scale. Returns the sums of e^z without the target and of z e^z, and max z."""
    others = tl.zeros([BLOCK], tl.float32)
    moments = tl.zeros([BLOCK], tl.float32)
    highest = tl.zeros([BLOCK], tl.float32)
    for start in range(0, WIDTH, BLOCK):
        columns = start + tl.arange(0, BLOCK)
        inside = columns < WIDTH
        z = tl.where(inside, (tl.load(logits + columns, inside) - shift) * scale, 0.0)
        # The cap prevents overflow. It only takes effect in a first pass, which `softmax` then repeats.
        powers = tl.where(inside, tl.exp(tl.minimum(z, 60.0, propagate_nan=tl.PropagateNan.ALL)), 0.0)
        tl.store(out + columns, powers, inside)
        others += tl.where(columns == target, 0.0, powers)
        moments += z * powers
        highest = tl.maximum(highest, z)
    return tl.sum(others), tl.sum(moments), tl.max(highest)


@triton.jit
def softmax(
    logits: tl.tensor,
    targets: tl.tensor,
    out: tl.tensor,
    stats: tl.tensor,
    scale: tl.tensor,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """One program per row. Subtracting the target's logit, rather than the maximum, saves a pass to find the max."""
    row = tl.program_id(0).to(tl.int64)
    logits += row * WIDTH
    out += row * WIDTH
    target = tl.load(targets + row)
    chosen = tl.load(logits + target)
    others, moment, highest = _exponentiate(logits, out, target, chosen, scale, WIDTH, BLOCK)
    shift = chosen
    if highest > 30:  # the target is so unlikely that the powers could overflow, so shift by the highest
        shift = chosen + highest / scale
        others, moment, highest = _exponentiate(logits, out, target, shift, scale, WIDTH, BLOCK)
    z = (chosen - shift) * scale
    total = others + tl.exp(z)
    tl.debug_barrier()  # another thread has written out[target], which is overwritten next
    tl.store(out + target, -others)
    tl.store(stats + 3 * row, z - tl.log(total))
    tl.store(stats + 3 * row + 1, tl.log(total) - moment / total)
    tl.store(stats + 3 * row + 2, total)


@triton.jit
def swiglu(gates: tl.tensor, ups: tl.tensor, out: tl.tensor, count: tl.tensor, BLOCK: tl.constexpr) -> None:
    at = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    gate = tl.load(gates + at, at < count).to(tl.float32)
    up = tl.load(ups + at, at < count).to(tl.float32)
    # Rounded where transformers rounds, so that the trainer's numbers stay those of the server.
    silu = (gate * tl.sigmoid(gate)).to(out.dtype.element_ty).to(tl.float32)
    tl.store(out + at, silu * up, at < count)


@triton.jit
def swiglu_backward(gates: tl.tensor, ups: tl.tensor, grads: tl.tensor, count: tl.tensor, BLOCK: tl.constexpr) -> None:
    at = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    gate = tl.load(gates + at, at < count).to(tl.float32)
    up = tl.load(ups + at, at < count).to(tl.float32)
    grad = tl.load(grads + at, at < count).to(tl.float32)
    sigmoid = tl.sigmoid(gate)
    silu = (gate * sigmoid).to(grads.dtype.element_ty).to(tl.float32)
    tl.store(gates + at, grad * up * sigmoid * (1 + gate * (1 - sigmoid)), at < count)
    tl.store(ups + at, grad * silu, at < count)
    tl.store(grads + at, silu * up, at < count)
