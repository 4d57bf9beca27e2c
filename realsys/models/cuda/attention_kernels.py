"""Triton kernels for attention over the paged KV cache. `paged_attention.py` chooses their sizes and launches them."""

import triton
import triton.language as tl


@triton.jit(do_not_specialize=["table_width", "window", "shared_parts", "parts"])
def attend(
    queries: tl.tensor,  # [tokens, query heads, key size]
    pages: tl.tensor,  # [blocks, KV_HEADS, BLOCK, SIZE + REST]: a row is a value, and then the rest of its key
    tables: tl.tensor,  # [slots, table_width] of block numbers
    slots: tl.tensor,  # [tokens]: each token's row of `tables`
    positions: tl.tensor,  # [tokens]
    tiles: tl.tensor,  # see `SharedTiles`; read only with TILE_WIDTH
    coverage: tl.tensor,  # see `SharedTiles`; read only with CASCADE
    sinks: tl.tensor,  # [query heads], read only with SINKS
    out: tl.tensor,  # [tokens, query heads, parts, SIZE]
    log_totals: tl.tensor,  # [tokens, query heads, parts]: the log of each part's softmax denominator
    scale: tl.tensor,
    softcap: tl.tensor,  # read only with CAPPED
    table_width: tl.tensor,
    window: tl.tensor,
    shared_parts: tl.tensor,  # the first parts are for shared tiles, and the rest for splits of a token's own keys
    parts: tl.tensor,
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
    TOKENS: tl.constexpr,  # query tokens per program: of one sequence, or one from each member of a shared tile
    ROWS: tl.constexpr,  # rows of the matrix products: at least TOKENS * GROUP
    KEYS: tl.constexpr,  # keys per loop iteration
    SPLIT: tl.constexpr,  # whether several programs share a token's keys, for `merge_splits` to join
    CASCADE: tl.constexpr,  # whether a token skips the keys that shared tiles cover
    TILE_WIDTH: tl.constexpr,  # if not 0, this launch computes the shared tiles, which have room for so many members
    WIDEN: tl.constexpr,  # for Triton's interpreter, whose bfloat16 arithmetic is wrong
) -> None:
    """One program reads one key head's pages once, for all the query heads and tokens that use them."""
    group, split = tl.program_id(1), tl.program_id(2)
    kv_head = group // SHARES
    rows, dims, rest_dims = tl.arange(0, ROWS), tl.arange(0, PADDED_SIZE), tl.arange(0, PADDED_REST)
    real_rows = rows < TOKENS * GROUP
    if TILE_WIDTH:  # here `split` divides a tile's members, for layers whose programs take fewer than it has
        tile = tiles + tl.program_id(0) * (3 + TILE_WIDTH)
        members = tile + 3 + split * TOKENS
        first_token = tl.load(members)
        if first_token < 0:  # a graph launches the most tiles that a batch can have
            return
        tokens = tl.load(members + rows // GROUP, real_rows, -1)
        real_rows = tokens >= 0
        tokens = tl.where(real_rows, tokens, first_token)
    else:
        first_token = tl.program_id(0) * TOKENS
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

    if TILE_WIDTH:
        start = tl.maximum(tl.load(tile), tl.min(row_positions, 0) + 1 - window)
        end, part = tl.load(tile + 1), tl.load(tile + 2)
    else:  # a program's positions never decrease, so its first and last tokens bound the keys that it needs
        first_key = tl.maximum(tl.load(positions + first_token) + 1 - window, 0)
        if CASCADE:
            first_key = tl.maximum(first_key, tl.load(coverage + 2 * first_token))
        end = tl.load(positions + first_token + TOKENS - 1) + 1
        share = tl.cdiv(tl.cdiv(end - first_key, tl.num_programs(2)), KEYS) * KEYS
        start = first_key + split * share
        end, part = tl.minimum(start + share, end), shared_parts + split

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

    total = tl.where(total == 0, 1.0, total)  # a part with no keys, whose `highest` gives it no weight
    results = heads * parts + part
    tl.store(out + results[:, None] * SIZE + dims[None, :], summed / total[:, None], real_rows[:, None] & real_dims)
    if SPLIT:
        tl.store(log_totals + results, highest + tl.log(total), real_rows)


@triton.jit(do_not_specialize=["query_heads", "shared_parts", "parts"])
def merge_splits(
    results: tl.tensor,
    log_totals: tl.tensor,
    coverage: tl.tensor,
    out: tl.tensor,
    query_heads: tl.tensor,
    shared_parts: tl.tensor,
    parts: tl.tensor,
    SIZE: tl.constexpr,
    PADDED_SIZE: tl.constexpr,
    MAX_SPLITS: tl.constexpr,  # also the most shared parts
    CASCADE: tl.constexpr,
) -> None:
    """One program for each query head of each token. A part counts by its share of the softmax denominator."""
    head, each, dims = tl.program_id(0), tl.arange(0, MAX_SPLITS), tl.arange(0, PADDED_SIZE)
    places, real_dims = head * parts + each, (dims < SIZE)[None, :]
    is_own = each < parts - shared_parts
    logs = tl.load(log_totals + places + shared_parts, is_own, float("-inf"))
    highest = tl.max(logs, 0)
    if CASCADE:
        is_shared = each < tl.load(coverage + 2 * (head // query_heads) + 1)  # no tile has written the others
        shared_logs = tl.load(log_totals + places, is_shared, float("-inf"))
        highest = tl.maximum(highest, tl.max(shared_logs, 0))
    weights = tl.exp(logs - highest)
    values = tl.load(
        results + (places + shared_parts)[:, None] * SIZE + dims[None, :], is_own[:, None] & real_dims, 0.0
    )
    summed, total = tl.sum(values * weights[:, None], 0), tl.sum(weights, 0)
    if CASCADE:
        weights = tl.exp(shared_logs - highest)
        values = tl.load(results + places[:, None] * SIZE + dims[None, :], is_shared[:, None] & real_dims, 0.0)
        summed, total = summed + tl.sum(values * weights[:, None], 0), total + tl.sum(weights, 0)
    tl.store(out + head * SIZE + dims, summed / total, dims < SIZE)
