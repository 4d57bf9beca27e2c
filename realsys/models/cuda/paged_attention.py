"""Attention that reads the paged KV cache in place, for decoding and for prefill."""

import functools
from typing import Any

import torch
from torch import Tensor

from realsys.models.attention import causal_attention
from realsys.models.trial import check_close, passes_trial

MAX_SPLITS = 32
PROGRAMS_PER_SM = 8  # sequences differ in length, so many short programs keep the device fuller than a few long ones
_NO_WINDOW = 1 << 30


def prefill_tile(group: int, size: int, dtype: torch.dtype) -> int:
    """How many prompt tokens one Triton program handles. A prompt's chunk is padded to a multiple of this."""
    rows = 32 if size * dtype.itemsize > 256 else 64
    return max(1, rows // _power_of_two(group))


def attention_options(pages: Tensor, group: int, tile: int) -> dict[str, Any]:
    """The compile-time arguments of `attend`. Tests check for register spills and a 24 GB card's shared memory."""
    _, kv_heads, _, block, size = pages.shape
    padded, rows = max(16, _power_of_two(size)), max(16, _power_of_two(tile * group))
    if pages.dtype is torch.float32:  # without tensor cores, the products need far more registers
        tuning = {"KEYS": 16, "num_warps": 8, "num_stages": 2}
    elif tile == 1:
        tuning = {"KEYS": 64 if padded <= 128 else 32, "num_warps": 4, "num_stages": 3}
    else:
        tuning = {"KEYS": 32, "num_warps": 4, "num_stages": 3}
    shape = {"KV_HEADS": kv_heads, "GROUP": group, "SIZE": size, "PADDED_SIZE": padded, "BLOCK": block}
    return shape | tuning | {"TOKENS": tile, "ROWS": rows, "SPLIT": tile == 1, "WIDEN": False}


def paged_attention(
    q: Tensor,
    pages: Tensor,
    tables: Tensor,
    slots: Tensor,
    positions: Tensor,
    scale: float | None,
    window: int | None,
    tile: int = 1,
) -> Tensor:
    """Token i attends to its sequence's keys up to `positions[i]`, which are in the blocks `tables[slots[i]]`.

    `q` is [tokens, heads, size], and the indices are int32. The tokens' own keys must be in `pages` already.
    Each run of `tile` tokens belongs to one sequence, in the order of their positions.
    """
    tokens, heads, size = q.shape
    splits = 1
    if tile == 1:
        programs = PROGRAMS_PER_SM * _multiprocessors(q.device)
        splits = min(MAX_SPLITS, -(-programs // (tokens * pages.shape[1])))
    out = q.new_empty(q.shape)
    scratch = q.new_empty(tokens * heads * splits * (size + 1) if tile == 1 else 1, dtype=torch.float32)
    scale = size**-0.5 if scale is None else scale
    torch.ops.realsys.paged_attention(
        out, scratch, q.contiguous(), pages, tables, slots, positions, scale, window or _NO_WINDOW, tile, splits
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
    scale: float,
    window: int,
    tile: int,
    splits: int,
) -> None:
    import triton

    from realsys.models.cuda.attention_kernels import attend, merge_splits

    (tokens, heads, size), kv_heads = q.shape, pages.shape[1]
    options = attention_options(pages, heads // kv_heads, tile) | {"WIDEN": triton.knobs.runtime.interpret}
    parts, log_totals = (scratch, scratch[q.numel() * splits :]) if options["SPLIT"] else (out, scratch)
    attend[tokens // tile, kv_heads, splits](
        q, pages, tables, slots, positions, parts, log_totals, scale, tables.stride(0), window, **options
    )
    if options["SPLIT"]:
        merge_splits[(tokens * heads,)](parts, log_totals, out, splits, size, options["PADDED_SIZE"], MAX_SPLITS)


torch.library.custom_op("realsys::paged_attention", launch, mutates_args=("out", "scratch"))


def kernel_works(heads: int, page_shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> bool:
    """The start-up trial, at the model's own head sizes. `page_shape` is that of one block of one layer."""
    kv_heads, _, block, size = page_shape
    tile = prefill_tile(heads // kv_heads, size, dtype)

    def trial() -> None:
        length, generator = 192, torch.Generator().manual_seed(0)
        noise = torch.randn(length, heads + 2 * kv_heads, size, generator=generator).to(device, dtype)
        q, k, v = noise.split([heads, kv_heads, kv_heads], 1)
        table = torch.randperm(length // block, generator=generator).to(device)
        pages = q.new_empty(len(table), *page_shape)
        pages[table] = torch.stack((k, v), 2).unflatten(0, (-1, block)).permute(0, 2, 3, 1, 4)
        positions = torch.arange(length, dtype=torch.int32, device=device)
        places = table.int()[None], torch.zeros_like(positions), positions
        for window in (None, 37):
            expected = causal_attention(q.float(), k.float(), v.float(), None, window)
            for tokens in (1, tile):
                found = paged_attention(q, pages, *places, None, window, tokens)
                check_close(found, expected, 1e-4 if dtype is torch.float32 else 2e-2)

    return passes_trial("the paged-attention kernel", "decoding gathers the cache and uses no CUDA graphs", trial)


@functools.cache
def _multiprocessors(device: torch.device) -> int:
    return torch.cuda.get_device_properties(device).multi_processor_count


def _power_of_two(number: int) -> int:
    return 1 << (number - 1).bit_length()
