"""Attention that reads the paged KV cache in place, for decoding and for prefill."""

import functools
from typing import Any, NamedTuple

import torch
from torch import Tensor

from realsys.models.attention import causal_attention
from realsys.models.attention_options import AttentionOptions, AttentionShape
from realsys.models.trial import check_close, passes_trial

MAX_SPLITS = 32
PROGRAMS_PER_SM = 8  # sequences differ in length, so many short programs keep the device fuller than a few long ones
_NO_WINDOW = 1 << 30
_TRIAL_TOKENS = 192
MEMBERS, NO_MEMBER = 3, -1  # the first column of a tile's members, and what fills the places that it does not use
COVERED, COUNT = range(2)


class SharedTiles(NamedTuple):
    """The plan for cascade decoding, as int32: keys that several tokens have in the same pages are read once for all.

    Each tile gives its members one part of their softmax, which is merged with their own keys' by log-sum-exp.
    """

    # [max_tiles, MEMBERS + width]: the first key, the end of the keys, the part's number, and the members' rows
    tiles: Tensor
    coverage: Tensor  # [tokens, 2]: how many of a token's first keys its tiles cover, and in how many parts


def max_tiles(tokens: int) -> int:
    """A graph launches this many, of which the unused return at once."""
    return max(128, 2 * tokens)


def max_shared_parts(tokens: int) -> int:
    """For each token. A small batch needs more of them to fill the device, and a large one has less memory for them."""
    return max(8, min(MAX_SPLITS, 2048 // tokens))


def prefill_tile(shape: AttentionShape, dtype: torch.dtype) -> int:
    """How many prompt tokens one Triton program handles, a power of two. A chunk is padded to a multiple of this."""
    return max(1, _most_rows(shape, dtype) // _power_of_two(shape.group))


def kernel_constants(shape: AttentionShape, block: int, dtype: torch.dtype, prefill: bool) -> dict[str, Any]:
    """The compile-time arguments of `attend`. Tests check for register spills and a 24 GB card's shared memory."""
    size, rest = shape.value_size, shape.width - shape.value_size
    tile = prefill_tile(shape, dtype) if prefill else 1
    group = _heads_per_program(shape, dtype)
    largest = max(size, rest)
    if dtype is torch.float32:  # without tensor cores, the products need far more registers
        tuning = {"KEYS": 16, "num_warps": 8, "num_stages": 2 if largest <= 256 else 1}
    elif largest > 256:
        tuning = {"KEYS": 16, "num_warps": 8, "num_stages": 2}
    else:
        tuning = {"KEYS": 64 if largest <= 128 and not prefill else 32, "num_warps": 4, "num_stages": 3}
    heads = {"KV_HEADS": shape.kv_heads, "SHARES": shape.group // group, "GROUP": group, "BLOCK": block}
    sizes = {"SIZE": size, "PADDED_SIZE": _padded(size), "REST": rest, "PADDED_REST": _padded(rest)}
    features = {"LATENT": shape.latent, "CAPPED": shape.capped, "SINKS": shape.has_sinks, "WIDEN": False}
    work = {"TOKENS": tile, "ROWS": _padded(tile * group), "SPLIT": not prefill, "CASCADE": False, "TILE_WIDTH": 0}
    return heads | sizes | features | tuning | work


def tile_constants(shape: AttentionShape, block: int, dtype: torch.dtype, width: int) -> dict[str, Any]:
    """For shared tiles. Like a prompt's, they have many queries. A sink counts once, with a token's own keys."""
    return kernel_constants(shape, block, dtype, True) | {"SPLIT": True, "SINKS": False, "TILE_WIDTH": width}


def paged_attention(
    q: Tensor,
    pages: Tensor,
    tables: Tensor,
    slots: Tensor,
    positions: Tensor,
    shape: AttentionShape,
    options: AttentionOptions,
    prefill: bool = False,
    shared: SharedTiles | None = None,
) -> Tensor:
    """Token i attends to its sequence's keys up to `positions[i]`, which are in the blocks `tables[slots[i]]`.

    `q` is [tokens, heads, key size], and the indices are int32. The tokens' own keys must be in `pages` already.
    With `prefill`, each run of `prefill_tile` tokens belongs to one sequence, in the order of their positions.
    `shared` is only for decoding, and its width must be a multiple of `prefill_tile`.
    """
    if prefill_tile(shape, q.dtype) == 1:  # one token's heads fill a program already
        shared = None
    tokens, heads, _ = q.shape
    programs = PROGRAMS_PER_SM * _multiprocessors(q.device)
    splits = 1 if prefill else min(MAX_SPLITS, -(-programs // (tokens * heads // _heads_per_program(shape, q.dtype))))
    out = q.new_empty(tokens, heads, shape.value_size)
    parts = splits + (max_shared_parts(tokens) if shared else 0)
    scratch = q.new_empty(1 if prefill else tokens * heads * parts * (shape.value_size + 1), dtype=torch.float32)
    places = tables, slots, positions, *(shared or (None, None))
    numbers = options.scale_for(q), float(options.softcap or 0), options.window or _NO_WINDOW
    torch.ops.realsys.paged_attention(
        out, scratch, q.contiguous(), pages, *places, options.sinks, *numbers, prefill, splits
    )
    return out


def launch(
    out: Tensor,
    scratch: Tensor,
    q: Tensor,
    pages: Tensor,
    tables: Tensor,
    slots: Tensor,
    positions: Tensor,
    tiles: Tensor | None,
    coverage: Tensor | None,
    sinks: Tensor | None,
    scale: float,
    softcap: float,
    window: int,
    prefill: bool,
    splits: int,
) -> None:
    import triton

    from realsys.models.cuda.attention_kernels import attend, merge_splits

    (tokens, heads, key_size), (_, kv_heads, block, width), size = q.shape, pages.shape, out.shape[2]
    shape = AttentionShape(heads, kv_heads, key_size, size, key_size == width, bool(softcap), sinks is not None)
    widen, cascade = {"WIDEN": triton.knobs.runtime.interpret}, tiles is not None
    shared_parts = max_shared_parts(tokens) if cascade else 0
    parts = shared_parts + splits
    results, log_totals = (out, scratch) if prefill else (scratch, scratch[out.numel() * parts :])
    plan = (tiles, coverage) if cascade else (slots, slots)  # the kernel needs pointers, even those that it never reads
    tensors = q, pages, tables, slots, positions, *plan, q if sinks is None else sinks, results, log_totals
    arguments = *tensors, scale, softcap, tables.stride(0), window, shared_parts, parts
    if tiles is not None:
        constants = tile_constants(shape, block, q.dtype, tiles.shape[1] - MEMBERS) | widen
        grid = len(tiles), heads // constants["GROUP"], constants["TILE_WIDTH"] // constants["TOKENS"]
        attend[grid](*arguments, **constants)
    constants = kernel_constants(shape, block, q.dtype, prefill) | widen | {"CASCADE": cascade}
    attend[tokens // constants["TOKENS"], heads // constants["GROUP"], splits](*arguments, **constants)
    if not prefill:
        sizes = heads, shared_parts, parts, size, constants["PADDED_SIZE"], MAX_SPLITS
        merge_splits[(tokens * heads,)](results, log_totals, plan[1], out, *sizes, cascade)


torch.library.custom_op("realsys::paged_attention", launch, mutates_args=("out", "scratch"))


def kernel_works(shape: AttentionShape, block: int, dtype: torch.dtype, device: torch.device) -> bool:
    """The start-up trial, for one kind of the model's layers."""

    def trial() -> None:
        _compare(shape, block, dtype, device, prefill=False)
        _compare(shape, block, dtype, device, prefill=True)

    return passes_trial("the paged-attention kernel", "decoding gathers the cache and uses no CUDA graphs", trial)


def cascade_works(shape: AttentionShape, block: int, dtype: torch.dtype, device: torch.device, width: int) -> bool:
    """The start-up trial of tiles of this width. Tokens share no keys, or the first 32, or those and the next 64."""

    def trial() -> None:
        tiles, coverage = [], torch.zeros(_TRIAL_TOKENS, 2, dtype=torch.int32)
        for part, (start, end) in enumerate([(0, 32), (32, 96)]):
            rows = range(_TRIAL_TOKENS - 1, end, -1)
            coverage[end + 1 :, COVERED], coverage[end + 1 :, COUNT] = end, part + 1
            tiles += [[start, end, part, *rows[at : at + width]] for at in range(0, len(rows), width)]
        padded = [tile + [NO_MEMBER] * (MEMBERS + width - len(tile)) for tile in (*tiles, [])]
        shared = SharedTiles(torch.tensor(padded, dtype=torch.int32).to(device), coverage.to(device))
        _compare(shape, block, dtype, device, prefill=False, shared=shared)

    return passes_trial("decoding over shared prefixes", "each sequence reads all its pages", trial)


def _compare(
    shape: AttentionShape,
    block: int,
    dtype: torch.dtype,
    device: torch.device,
    prefill: bool,
    shared: SharedTiles | None = None,
) -> None:
    """Raises TrialFailed unless the kernel gives plain causal attention for all tokens of one sequence."""
    length, generator = _TRIAL_TOKENS, torch.Generator().manual_seed(0)
    sizes = (length, shape.query_heads, shape.key_size), (length, shape.kv_heads, shape.width), (shape.query_heads,)
    q, rows, sinks = (torch.randn(size, generator=generator).to(device, dtype) for size in sizes)
    table = torch.randperm(length // block, generator=generator).to(device)
    pages = q.new_empty(len(table), shape.kv_heads, block, shape.width)
    pages[table] = rows.unflatten(0, (-1, block)).transpose(1, 2)
    positions = torch.arange(length, dtype=torch.int32, device=device)
    places = table.int()[None], torch.zeros_like(positions), positions
    for window in (None, 37):
        options = AttentionOptions(None, window, 1.5 if shape.capped else None, sinks if shape.has_sinks else None)
        expected = causal_attention(q.float(), *shape.split(rows.float()), options)
        found = paged_attention(q, pages, *places, shape, options, prefill, shared)
        check_close(found, expected, 1e-4 if dtype is torch.float32 else 2e-2)


def _most_rows(shape: AttentionShape, dtype: torch.dtype) -> int:
    """How many queries' sums fit in a program's registers."""
    size = max(shape.value_size, shape.width - shape.value_size)
    return 16 if size > 256 else 32 if size * dtype.itemsize > 256 else 64


@functools.cache
def _heads_per_program(shape: AttentionShape, dtype: torch.dtype) -> int:
    """All that read one KV head, or as many of them as fit."""
    return max(count for count in range(1, _most_rows(shape, dtype) + 1) if shape.group % count == 0)


def _padded(size: int) -> int:
    """Triton's matrix products need powers of two, from 16 up."""
    return max(16, _power_of_two(size))


@functools.cache
def _multiprocessors(device: torch.device) -> int:
    return torch.cuda.get_device_properties(device).multi_processor_count


def _power_of_two(number: int) -> int:
    return 1 << (number - 1).bit_length()
