"""A Triton kernel for top-k and top-p that needs no sort. `thresholds.py` launches it."""

import triton
import triton.language as tl


@triton.jit
def _highest_threshold(
    row: tl.tensor, size: tl.tensor, wanted: tl.tensor, BY_COUNT: tl.constexpr, WIDTH: tl.constexpr
) -> tl.tuple:
    """The highest value such that the entries at or above it have the `wanted` count or sum. Also returns their sum.

    A radix search: floats from 0 to 1 sort like their 30 low bits, and each pass over the row finds three bits.
    """
    found, kept_sum = tl.full([], 0, tl.int32), tl.full([], 0, tl.float32)
    digits, offsets = tl.arange(0, 8)[:, None], tl.arange(0, WIDTH)[None, :]
    for turn in range(10):
        shift = 27 - 3 * turn
        candidates = found + (digits << shift)
        sums = tl.zeros([8, WIDTH], tl.float32)
        for start in range(0, size, WIDTH):
            values = tl.load(row + start + offsets, start + offsets < size, -1.0)
            sums += tl.where(values.to(tl.int32, bitcast=True) >= candidates, 1.0 if BY_COUNT else values, 0.0)
        enough = tl.sum(sums, 1)[:, None] >= wanted
        found += tl.max(tl.where(enough, digits, 0)) << shift
    threshold = found.to(tl.float32, bitcast=True)
    if BY_COUNT:
        for start in range(0, size, WIDTH):
            values = tl.load(row + start + offsets, start + offsets < size, 0.0)
            kept_sum += tl.sum(tl.where(values >= threshold, values, 0.0))
    return threshold, kept_sum


@triton.jit
def find_thresholds(
    probabilities: tl.tensor, top_k: tl.tensor, top_p: tl.tensor, out: tl.tensor, size: tl.tensor, WIDTH: tl.constexpr
) -> None:
    """One program for each row."""
    index = tl.program_id(0)
    row = probabilities + index.to(tl.int64) * size
    k, p = tl.load(top_k + index), tl.load(top_p + index)
    threshold, mass = 0.0, 1.0
    if k < size:
        threshold, mass = _highest_threshold(row, size, k, True, WIDTH)
    if p < 1:
        by_mass, _ = _highest_threshold(row, size, p * mass, False, WIDTH)
        threshold = tl.maximum(threshold, by_mass)
    tl.store(out + index, threshold)
