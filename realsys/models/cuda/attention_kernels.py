"""Triton kernels for attention over the paged KV cache. `paged_attention.py` chooses their sizes and launches them."""

import triton
import triton.language as tl


@triton.jit(do_not_specialize=["table_width", "window"])
def attend(
    queries: tl.tensor,  # [tokens, KV_HEADS * GROUP, SIZE]
    pages: tl.tensor,  # [blocks, KV_HEADS, 2, BLOCK, SIZE], where the 2 is keys and values
    tables: tl.tensor,  # [slots, table_width] of block numbers
    slots: tl.tensor,  # [tokens]: each token's row of `tables`
    positions: tl.tensor,  # [tokens]
    out: tl.tensor,  # [tokens, KV_HEADS * GROUP, splits, SIZE]
    log_totals: tl.tensor,  # [tokens, KV_HEADS * GROUP, splits]: the log of each split's softmax denominator
    scale: tl.tensor,
    table_width: tl.tensor,
    window: tl.tensor,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,  # query heads for each key head
    SIZE: tl.constexpr,
    PADDED_SIZE: tl.constexpr,  # the next power of two
    BLOCK: tl.constexpr,
    TOKENS: tl.constexpr,  # query tokens per program, all of one sequence
    ROWS: tl.constexpr,  # rows of the matrix products: at least TOKENS * GROUP
    KEYS: tl.constexpr,  # keys per loop iteration
    SPLIT: tl.constexpr,  # whether several programs share a token's keys, for `merge_splits` to join
    WIDEN: tl.constexpr,  # for Triton's interpreter, whose bfloat16 arithmetic is wrong
) -> None:
    """One program reads one key head's pages once, for all the query heads and tokens that use them."""
    first_token, kv_head, split = tl.program_id(0) * TOKENS, tl.program_id(1), tl.program_id(2)
    splits = tl.num_programs(2)
    rows, dims = tl.arange(0, ROWS), tl.arange(0, PADDED_SIZE)
    tokens = first_token + tl.minimum(rows // GROUP, TOKENS - 1)
    heads = (tokens * KV_HEADS + kv_head) * GROUP + rows % GROUP
    real_dims = dims[None, :] < SIZE
    q = tl.load(queries + heads[:, None] * SIZE + dims[None, :], real_dims, 0.0)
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
    summed = tl.zeros([ROWS, PADDED_SIZE], tl.float32)
    for at in range(start, end, KEYS):
        places = at + tl.arange(0, KEYS)
        written = places < end  # the rest of a page may hold anything, NaN included
        blocks = tl.load(table + places // BLOCK, written, 0).to(tl.int64)  # a layer can have over 2**31 numbers
        keys = pages + (((blocks * KV_HEADS + kv_head) * 2 * BLOCK + places % BLOCK) * SIZE)[:, None] + dims[None, :]
        k = tl.load(keys, written[:, None] & real_dims, 0.0)
        v = tl.load(keys + BLOCK * SIZE, written[:, None] & real_dims, 0.0)
        if WIDEN:
            k, v = k.to(tl.float32), v.to(tl.float32)
        ages = row_positions[:, None] - places[None, :]
        scores = tl.dot(q, tl.trans(k), input_precision="ieee") * scale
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
