"""Attention that reads the paged KV cache in place, for decoding and for prefill."""

import functools
from typing import Any

import torch
from torch import Tensor

from realsys.models.attention import causal_attention
from realsys.models.attention_options import AttentionOptions, AttentionShape
from realsys.models.trial import check_close, passes_trial

MAX_SPLITS = 32
PROGRAMS_PER_SM = 8  # sequences differ in length, so many short programs keep the device fuller than a few long ones
_NO_WINDOW = 1 << 30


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
    return heads | sizes | features | tuning | {"TOKENS": tile, "ROWS": _padded(tile * group), "SPLIT": not prefill}


def paged_attention(
    q: Tensor,
    pages: Tensor,
    tables: Tensor,
    slots: Tensor,
    positions: Tensor,
    shape: AttentionShape,
    options: AttentionOptions,
    prefill: bool = False,
) -> Tensor:
    """Token i attends to its sequence's keys up to `positions[i]`, which are in the blocks `tables[slots[i]]`.

    `q` is [tokens, heads, key size], and the indices are int32. The tokens' own keys must be in `pages` already.
    With `prefill`, each run of `prefill_tile` tokens belongs to one sequence, in the order of their positions.
    """
    tokens, heads, _ = q.shape
    programs = PROGRAMS_PER_SM * _multiprocessors(q.device)
    splits = 1 if prefill else min(MAX_SPLITS, -(-programs // (tokens * heads // _heads_per_program(shape, q.dtype))))
    out = q.new_empty(tokens, heads, shape.value_size)
    scratch = q.new_empty(1 if prefill else tokens * heads * splits * (shape.value_size + 1), dtype=torch.float32)
    numbers = options.scale_for(q), float(options.softcap or 0), options.window or _NO_WINDOW
    torch.ops.realsys.paged_attention(
        out, scratch, q.contiguous(), pages, tables, slots, positions, options.sinks, *numbers, prefill, splits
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
    constants = kernel_constants(shape, block, q.dtype, prefill) | {"WIDEN": triton.knobs.runtime.interpret}
    parts, log_totals = (out, scratch) if prefill else (scratch, scratch[out.numel() * splits :])
    tensors = q, pages, tables, slots, positions, q if sinks is None else sinks, parts, log_totals
    grid = tokens // constants["TOKENS"], heads // constants["GROUP"], splits
    attend[grid](*tensors, scale, softcap, tables.stride(0), window, **constants)
    if not prefill:
        merge_splits[(tokens * heads,)](parts, log_totals, out, splits, size, constants["PADDED_SIZE"], MAX_SPLITS)


torch.library.custom_op("realsys::paged_attention", launch, mutates_args=("out", "scratch"))


def kernel_works(shape: AttentionShape, block: int, dtype: torch.dtype, device: torch.device) -> bool:
    """The start-up trial, for one kind of the model's layers."""

    def trial() -> None:
        length, generator = 192, torch.Generator().manual_seed(0)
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
            for prefill in (False, True):
                found = paged_attention(q, pages, *places, shape, options, prefill)
                check_close(found, expected, 1e-4 if dtype is torch.float32 else 2e-2)

    return passes_trial("the paged-attention kernel", "decoding gathers the cache and uses no CUDA graphs", trial)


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
