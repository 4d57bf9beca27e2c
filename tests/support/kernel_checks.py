"""Our Triton kernels against float64: on a GPU, or on the CPU in a process that has TRITON_INTERPRET=1."""

import itertools

import torch

from realsys.models.cuda import paged_attention, thresholds
from support.simulated_cuda.kernels import paged_attention_reference, thresholds_reference

HEADS = [(4, 4, 64), (6, 2, 96), (14, 2, 128), (2, 1, 256)]  # of queries, of keys, and their size
TOLERANCE = {torch.float32: 1e-5, torch.float16: 2e-3, torch.bfloat16: 1e-2}
NO_WINDOW = 1 << 30


def attention_error(heads, kv_heads, size, dtype, window, prefill, device):
    """Sequences in scattered pages, with NaN wherever they have not written."""
    generator = torch.Generator().manual_seed(0)
    tile = paged_attention.prefill_tile(heads // kv_heads, size, dtype) if prefill else 1
    lengths = [tile + 70, tile] if prefill else [1, 17, 150]
    tables = torch.randperm(30, generator=generator).view(3, 10).int()
    pages = torch.full((30, kv_heads, 2, 16, size), torch.nan, dtype=dtype)
    for table, places in zip(tables.long(), map(torch.arange, lengths), strict=False):
        history = torch.randn(len(places), kv_heads, 2, size, generator=generator)
        pages[table[places // 16], :, :, places % 16] = history.to(dtype)
    slots = torch.arange(len(lengths)).repeat_interleave(tile).int()
    positions = torch.cat([torch.arange(length - tile, length) for length in lengths]).int()
    q = (2 * torch.randn(len(slots), heads, size, generator=generator)).to(dtype)
    expected = paged_attention_reference(q, pages, tables, slots, positions, 0.1, window)
    splits = 2 if tile == 1 else 1
    out, scratch = torch.empty_like(q, device=device), torch.empty(2 * splits * q.numel(), device=device)
    given = (each.to(device) for each in (q, pages, tables, slots, positions))
    paged_attention.launch(out, scratch, *given, 0.1, window, tile, splits)
    return float(((out.cpu() - expected).norm(dim=-1) / expected.norm(dim=-1)).max())


def check_attention(device, dtypes=tuple(TOLERANCE)):
    """Returns the largest error in each dtype."""
    largest = dict.fromkeys(dtypes, 0.0)
    for shape, dtype, window, prefill in itertools.product(HEADS, dtypes, (NO_WINDOW, 21), (False, True)):
        error = attention_error(*shape, dtype, window, prefill, device)
        assert error < TOLERANCE[dtype], (shape, dtype, window, prefill, error)
        largest[dtype] = max(largest[dtype], error)
    return largest


def check_thresholds(device, size=3000):
    logits = 3 * torch.randn(7, size, generator=torch.Generator().manual_seed(0))
    logits[:, 500:1100] = -torch.inf
    logits[6, 7] = 200  # all the mass
    top_k = torch.tensor([size, 1, 50, size, 20, size - 1, size]).float()[:, None]
    top_p = torch.tensor([1, 1, 1, 0.9, 0.5, 1, 0.3])[:, None]
    given, out = (logits.softmax(-1), top_k, top_p), torch.empty(7, 1, device=device)
    thresholds.launch(out, *(each.to(device) for each in given))
    assert torch.equal(out.cpu(), thresholds_reference(*given)), (out, thresholds_reference(*given))
