"""Our Triton kernels against float64: on a GPU, or on the CPU in a process that has TRITON_INTERPRET=1."""

import itertools
from unittest import mock

import torch

from realsys.models.attention_options import AttentionOptions, AttentionShape
from realsys.models.cuda import paged_attention, recurrent_steps, thresholds
from realsys.models.recurrent import Convolution, Scan
from realsys.serving.engine import shared_tiles
from support.simulated_cuda.kernels import (
    convolve_step_reference,
    paged_attention_reference,
    scan_step_reference,
    thresholds_reference,
)

HEADS = [
    AttentionShape(heads, kv, size, size) for heads, kv, size in [(4, 4, 64), (6, 2, 96), (14, 2, 128), (2, 1, 256)]
]
SPECIAL_HEADS = {
    "gpt-oss": AttentionShape(16, 2, 64, 64, has_sinks=True),
    "Gemma 2": AttentionShape(4, 2, 256, 256, capped=True),
    "Gemma 4": AttentionShape(8, 1, 512, 512),
    "latent": AttentionShape(20, 1, 576, 512, latent=True),
    "smaller values": AttentionShape(4, 2, 192, 128, capped=True, has_sinks=True),
}
TOLERANCE = {torch.float32: 1e-5, torch.float16: 2e-3, torch.bfloat16: 1e-2}
NO_WINDOW = 1 << 30


def attention_error(shape, dtype, window, prefill, device):
    """Sequences in scattered pages, with NaN wherever they have not written."""
    generator = torch.Generator().manual_seed(0)
    tile = paged_attention.prefill_tile(shape, dtype) if prefill else 1
    lengths = [tile + 70, tile] if prefill else [1, 17, 150]
    tables = torch.randperm(30, generator=generator).view(3, 10).int()
    pages = torch.full((30, shape.kv_heads, 16, shape.width), torch.nan, dtype=dtype)
    for table, places in zip(tables.long(), map(torch.arange, lengths), strict=False):
        history = torch.randn(len(places), shape.kv_heads, shape.width, generator=generator)
        pages[table[places // 16], :, places % 16] = history.to(dtype)
    slots = torch.arange(len(lengths)).repeat_interleave(tile).int()
    positions = torch.cat([torch.arange(length - tile, length) for length in lengths]).int()
    q = (2 * torch.randn(len(slots), shape.query_heads, shape.key_size, generator=generator)).to(dtype)
    sinks = (2 + torch.randn(shape.query_heads, generator=generator)).to(dtype) if shape.has_sinks else None
    options = AttentionOptions(min(0.1, shape.key_size**-0.5), window, 3.0 if shape.capped else 0.0, sinks)
    expected = paged_attention_reference(q, pages, tables, slots, positions, shape.value_size, options)
    splits, out = 1 if prefill else 2, torch.empty(expected.shape, dtype=dtype, device=device)
    scratch = torch.empty(2 * splits * out.numel(), device=device)
    given = (
        each if each is None else each.to(device) for each in (q, pages, tables, slots, positions, None, None, sinks)
    )
    paged_attention.launch(out, scratch, *given, options.scale, options.softcap, window, prefill, splits)
    return float(((out.cpu() - expected).norm(dim=-1) / expected.norm(dim=-1)).max())


def check_attention(device, dtypes=tuple(TOLERANCE)):
    """Returns the largest error in each dtype."""
    largest = dict.fromkeys(dtypes, 0.0)
    cases = list(itertools.product(HEADS, dtypes, (NO_WINDOW, 21), (False, True)))
    for shape in SPECIAL_HEADS.values():
        cases += [(shape, dtypes[0], 21, False), (shape, dtypes[-1], 40, True)]
    for shape, dtype, window, prefill in cases:
        error = attention_error(shape, dtype, window, prefill, device)
        assert error < TOLERANCE[dtype], (shape, dtype, window, prefill, error)
        largest[dtype] = max(largest[dtype], error)
    return largest


def cascade_error(shape, dtype, window, device):
    """Five sequences share a prompt, which has two parts, and two of them share more. One shares nothing.

    A tile is twice as wide as a program's, as when the model has layers of another kind too.
    """
    generator = torch.Generator().manual_seed(0)
    lengths, width = torch.tensor([150, 187, 20, 145, 215, 177]), 2 * paged_attention.prefill_tile(shape, dtype)
    tables = torch.randperm(6 * 14, generator=generator).view(6, 14)
    tables[[1, 3, 4, 5], :9], tables[4, 9:11] = tables[0, :9].clone(), tables[1, 9:11].clone()
    pages = torch.full((6 * 14, shape.kv_heads, 16, shape.width), torch.nan, dtype=dtype)
    for table, places in zip(tables, map(torch.arange, lengths), strict=True):
        history = torch.randn(len(places), shape.kv_heads, shape.width, generator=generator)
        pages[table[places // 16], :, places % 16] = history.to(dtype)
    positions, slots = (lengths - 1).int(), torch.randperm(6, generator=generator)
    with mock.patch.object(shared_tiles, "MIN_SAVED_BLOCKS", 0):
        tiles, coverage = map(
            torch.from_numpy, shared_tiles.plan_tiles(tables.numpy(), positions.numpy() // 16, 6, width)
        )
    assert coverage.tolist() == [[144, 2], [176, 3], [0, 0], [144, 2], [176, 3], [144, 2]]
    tiles = tiles[: 1 + int((tiles[:, 0] >= 0).sum())]  # one unused tile is enough for the slow interpreter
    places = tables[slots.argsort()].int(), slots.int(), positions
    q = (2 * torch.randn(6, shape.query_heads, shape.key_size, generator=generator)).to(dtype)
    sinks = (2 + torch.randn(shape.query_heads, generator=generator)).to(dtype) if shape.has_sinks else None
    options = AttentionOptions(min(0.1, shape.key_size**-0.5), window, 3.0 if shape.capped else 0.0, sinks)
    expected = paged_attention_reference(q, pages, *places, shape.value_size, options)
    out = torch.empty(expected.shape, dtype=dtype, device=device)
    scratch = torch.full((2 * (2 + paged_attention.max_shared_parts(6)) * out.numel(),), torch.nan, device=device)
    given = (each if each is None else each.to(device) for each in (q, pages, *places, tiles, coverage, sinks))
    paged_attention.launch(out, scratch, *given, options.scale, options.softcap, window, False, 2)
    return float(((out.cpu() - expected).norm(dim=-1) / expected.norm(dim=-1)).max())


def check_cascade(device, every_case=True):
    """Returns the largest error in each dtype. A window of 40 ends inside some tiles, and before others."""
    cases = [(HEADS[1], torch.bfloat16, NO_WINDOW), (SPECIAL_HEADS["smaller values"], torch.float32, 40)]
    if every_case:
        cases = itertools.product([*HEADS, *SPECIAL_HEADS.values()], TOLERANCE, (NO_WINDOW, 40))
    largest = {}
    for shape, dtype, window in cases:
        error = cascade_error(shape, dtype, window, device)
        assert error < TOLERANCE[dtype], (shape, dtype, window, error)
        largest[dtype] = max(largest.get(dtype, 0.0), error)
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


def launched_step(operation, states, slots):
    """Launches the Triton kernel itself: its operator has a stand-in on the simulated card."""
    if isinstance(operation, Convolution):
        recurrent_steps.launch_convolve(out := torch.empty_like(operation.x), states, slots, *operation[:2])
    else:
        recurrent_steps.launch_scan(out := torch.empty_like(operation.v), states, slots, *operation[:6])
    return out


def check_recurrent_steps(device, step=launched_step, values=(16, 72)):
    """The states are rows of a wider tensor, of which nothing else may change."""
    generator, slots = torch.Generator().manual_seed(0), torch.tensor([2, 0])

    def noise(*shape):
        return torch.randn(2, *shape, generator=generator)

    def check(kind, reference, inputs, shape, *options):
        size = torch.Size(shape).numel()
        pool = torch.randn(3, size + 32, generator=generator)
        expected_pool, pool = pool.clone(), pool.to(device)
        expected = reference(expected_pool[:, 16:-16].unflatten(1, shape), slots, *inputs, *options)
        operation = kind(*(each.to(device) for each in inputs), *(options or [None]), None)
        found = step(operation, pool[:, 16:-16].unflatten(1, shape), slots.to(device)).cpu()
        assert (found - expected).norm() <= TOLERANCE[inputs[0].dtype] * expected.norm(), (shape, options)
        torch.testing.assert_close(pool.cpu(), expected_pool, atol=1e-4, rtol=1e-4)

    for size, dtype in zip(itertools.cycle(values), (torch.float32, torch.bfloat16)):
        channels, width, keys = 8 * size, 3 if size == 16 else 4, size + 8
        inputs = [noise(channels).to(dtype), noise(channels, width)[0].to(dtype)]
        check(Convolution, convolve_step_reference, inputs, (width - 1, channels))
        for delta_rule, decays in ((True, ()), (True, (keys,)), (False, ())):
            inputs = [noise(*shape).to(dtype) for shape in ((2, keys), (2, keys), (4, size))]
            inputs += [-noise(4, *decays).abs(), noise(4).sigmoid()]
            check(Scan, scan_step_reference, inputs, (4, keys, size), delta_rule)
