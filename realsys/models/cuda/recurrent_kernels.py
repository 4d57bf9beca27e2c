"""Triton kernels for one token of each sequence, which update the states in place. `recurrent_steps.py` launches them.

Row i has the state at `states + slots[i] * stride`. All arithmetic is in float32.
"""

import triton
import triton.language as tl


@triton.jit
def convolve_step(
    x: tl.tensor,
    weight: tl.tensor,
    out: tl.tensor,
    states: tl.tensor,
    slots: tl.tensor,
    stride: tl.tensor,
    CHANNELS: tl.constexpr,
    WIDTH: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """One program for each row and tile of channels."""
    row, channels = tl.program_id(0), tl.program_id(1) * TILE + tl.arange(0, TILE)
    state, real = states + tl.load(slots + row).to(tl.int64) * stride + channels, channels < CHANNELS
    value, total = tl.load(x + row * CHANNELS + channels, real, 0).to(tl.float32), tl.zeros([TILE], tl.float32)
    for tap in tl.static_range(WIDTH - 1, -1, -1):  # from the newest input, each of which moves one place back
        total += value * tl.load(weight + channels * WIDTH + tap, real, 0).to(tl.float32)
        if tap > 0:
            older = tl.load(state + (tap - 1) * CHANNELS, real, 0)
            tl.debug_barrier()  # another thread may store the place that this one loads
            tl.store(state + (tap - 1) * CHANNELS, value, real)
            value = older
    tl.store(out + row * CHANNELS + channels, total, real)


@triton.jit
def scan_step(
    q: tl.tensor,
    k: tl.tensor,
    v: tl.tensor,
    log_decay: tl.tensor,
    rate: tl.tensor,
    out: tl.tensor,
    states: tl.tensor,
    slots: tl.tensor,
    stride: tl.tensor,
    HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    KEYS: tl.constexpr,
    PADDED_KEYS: tl.constexpr,
    VALUES: tl.constexpr,
    DECAYS: tl.constexpr,
    DELTA_RULE: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """One program for each row, head and tile of the value size."""
    row, head = tl.program_id(0), tl.program_id(1)
    at, keys, values = row * HEADS + head, tl.arange(0, PADDED_KEYS), tl.program_id(2) * TILE + tl.arange(0, TILE)
    real = (keys < KEYS)[:, None] & (values < VALUES)[None, :]
    places = states + tl.load(slots + row).to(tl.int64) * stride + (head * KEYS + keys[:, None]) * VALUES + values
    query = tl.load(q + at // GROUP * KEYS + keys, keys < KEYS, 0).to(tl.float32)
    key = tl.load(k + at // GROUP * KEYS + keys, keys < KEYS, 0).to(tl.float32)
    update = tl.load(v + at * VALUES + values, values < VALUES, 0).to(tl.float32)
    decay = tl.exp(tl.load(log_decay + at * DECAYS + keys % DECAYS).to(tl.float32))
    state = tl.load(places, real, 0) * decay[:, None]
    if DELTA_RULE:
        query *= tl.rsqrt((tl.sum(query * query) + 1e-6) * KEYS)
        key *= tl.rsqrt(tl.sum(key * key) + 1e-6)
        update -= tl.sum(state * key[:, None], 0)
    state += key[:, None] * (update * tl.load(rate + at).to(tl.float32))[None, :]
    tl.store(places, state, real)
    tl.store(out + at * VALUES + values, tl.sum(state * query[:, None], 0), values < VALUES)
