"""Triton kernels for attention over the paged KV cache. `paged_attention.py` chooses their sizes and launches them."""

import triton
import triton.language as tl


@triton.jit(do_not_specialize=["table_width", "window"])
def attend(
    queries: tl.tensor,  # [tokens, query heads, key size]
    pages: tl.tensor,  # [blocks, KV_HEADS, BLOCK, SIZE + REST]: a row is a value, and then the rest of its key
    tables: tl.tensor,  # [slots, table_width] of block numbers
    slots: tl.tensor,  # [tokens]: each token's row of `tables`
    positions: tl.tensor,  # [tokens]
    sinks: tl.tensor,  # [query heads], read only with SINKS
    out: tl.tensor,  # [tokens, query heads, splits, SIZE]
    log_totals: tl.tensor,  # [tokens, query heads, splits]: the log of each split's softmax denominator
    scale: tl.tensor,
    softcap: tl.tensor,  # read only with CAPPED
    table_width: tl.tensor,
    window: tl.tensor,
    KV_HEADS: tl.constexpr,
    SHARES: tl.constexpr,  # programs among which a KV head's query heads are divided
    GROUP: tl.constexpr,  # query heads for each program
    SIZE: tl.constexpr,  # of a value
    PADDED_SIZE: tl.constexpr,  # the next power of two
    REST: tl.constexpr,
    PADDED_REST: tl.constexpr,
    LATENT: tl.constexpr,  # whether a key is its whole row, and not only the rest
    CAPPED: tl.constexpr,
    SINKS: tl.constexpr,
    BLOCK: tl.constexpr,
    TOKENS: tl.constexpr,  # query tokens per program, all of one sequence
    ROWS: tl.constexpr,  # rows of the matrix products: at least TOKENS * GROUP
    KEYS: tl.constexpr,  # keys per loop iteration
    SPLIT: tl.constexpr,  # whether several programs share a token's keys, for `merge_splits` to join
    WIDEN: tl.constexpr,  # for Triton's interpreter, whose bfloat16 arithmetic is wrong
) -> None:
    """One program reads one key head's pages once, for all the query heads and tokens that use them."""
    first_token, group, split = tl.program_id(0) * TOKENS, tl.program_id(1), tl.program_id(2)
    kv_head, splits = group // SHARES, tl.num_programs(2)
    rows, dims, rest_dims = tl.arange(0, ROWS), tl.arange(0, PADDED_SIZE), tl.arange(0, PADDED_REST)
    tokens = first_token + tl.minimum(rows // GROUP, TOKENS - 1)
    heads = (tokens * KV_HEADS * SHARES + group) * GROUP + rows % GROUP
    real_dims, real_rest = dims[None, :] < SIZE, rest_dims[None, :] < REST
    if LATENT:
        starts = queries + heads[:, None] * (SIZE + REST)
        latent_q = tl.load(starts + dims[None, :], real_dims, 0.0)
        q = tl.load(starts + SIZE + rest_dims[None, :], real_rest, 0.0)
        if WIDEN:
            latent_q = latent_q.to(tl.float32)
    else:
        q = tl.load(queries + heads[:, None] * REST + rest_dims[None, :], real_rest, 0.0)
    if WIDEN:
        q = q.to(tl.float32)
    row_positions = tl.load(positions + tokens)
    table = tables + tl.load(slots + first_token) * table_width

    # A program's positions never decrease, so its first and last tokens bound the keys that it needs.
    first_key = tl.maximum(tl.load(positions + first_token) + 1 - window, 0)
    end = tl.load(positions + first_token + TOKENS - 1) + 1
    share = tl.cdiv(tl.cdiv(end - first_key, splits), KEYS) * KEYS
    start = first_key + split * share
    end = tl.minimum(start + share, end)

    highest = tl.full([ROWS], -1e30, tl.float32)
    total = tl.zeros([ROWS], tl.float32)
    if SINKS:  # a sink is the first score of the first split
        highest = tl.where(split == 0, tl.load(sinks + group * GROUP + rows % GROUP).to(tl.float32), highest)
        total = tl.where(split == 0, 1.0, total)
    summed = tl.zeros([ROWS, PADDED_SIZE], tl.float32)
    for at in range(start, end, KEYS):
        places = at + tl.arange(0, KEYS)
        written = places < end  # the rest of a page may hold anything, NaN included
        blocks = tl.load(table + places // BLOCK, written, 0).to(tl.int64)  # a layer can have over 2**31 numbers
        cached = pages + (((blocks * KV_HEADS + kv_head) * BLOCK + places % BLOCK) * (SIZE + REST))[:, None]
        k = tl.load(cached + SIZE + rest_dims[None, :], written[:, None] & real_rest, 0.0)
        v = tl.load(cached + dims[None, :], written[:, None] & real_dims, 0.0)
        if WIDEN:
            k, v = k.to(tl.float32), v.to(tl.float32)
        ages = row_positions[:, None] - places[None, :]
        scores = tl.dot(q, tl.trans(k), input_precision="ieee")
        if LATENT:
            scores = tl.dot(latent_q, tl.trans(v), scores, input_precision="ieee")
        scores *= scale
        if CAPPED:  # softcap * tanh(scores / softcap)
            power = tl.exp(tl.abs(scores) * (-2 / softcap))
            scores = tl.where(scores < 0, -softcap, softcap) * (1 - power) / (1 + power)
        scores = tl.where(written[None, :] & (ages >= 0) & (ages < window), scores, float("-inf"))
        # Online softmax: what has been summed is scaled down whenever a higher score appears.
        new_highest = tl.maximum(highest, tl.max(scores, 1))
        weights, fade = tl.exp(scores - new_highest[:, None]), tl.exp(highest - new_highest)
        highest, total = new_highest, total * fade + tl.sum(weights, 1)
        summed = tl.dot(weights.to(v.dtype), v, summed * fade[:, None], input_precision="ieee")

    total = tl.where(total == 0, 1.0, total)  # a split with no keys, whose `highest` gives it no weight
    results, real_rows = heads * splits + split, rows < TOKENS * GROUP
    tl.store(out + results[:, None] * SIZE + dims[None, :], summed / total[:, None], real_rows[:, None] & real_dims)
    if SPLIT:
        tl.store(log_totals + results, highest + tl.log(total), real_rows)


@triton.jit(do_not_specialize=["splits"])
def merge_splits(
    parts: tl.tensor,
    log_totals: tl.tensor,
    out: tl.tensor,
    splits: tl.tensor,
    SIZE: tl.constexpr,
    PADDED_SIZE: tl.constexpr,
    MAX_SPLITS: tl.constexpr,
) -> None:
    """One program for each query head of each token. A split counts by its share of the softmax denominator."""
    head, each, dims = tl.program_id(0), tl.arange(0, MAX_SPLITS), tl.arange(0, PADDED_SIZE)
    logs = tl.load(log_totals + head * splits + each, each < splits, float("-inf"))
    weights = tl.exp(logs - tl.max(logs, 0))
    wanted = (each < splits)[:, None] & (dims < SIZE)[None, :]
    values = tl.load(parts + (head * splits + each)[:, None] * SIZE + dims[None, :], wanted, 0.0)
    tl.store(out + head * SIZE + dims, tl.sum(values * weights[:, None], 0) / tl.sum(weights, 0), dims < SIZE)
