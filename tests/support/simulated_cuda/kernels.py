"""References for the decoding and expert kernels, which stand in for them on the simulated card."""

import torch

from realsys.models.attention_options import AttentionOptions, AttentionShape
from realsys.models.cuda.paged_attention import MEMBERS, NO_MEMBER, max_shared_parts, prefill_tile
from support.attention import masked_attention_reference
from support.simulated_cuda.operators import stand_in


def paged_attention_reference(q, pages, tables, slots, positions, value_size, options):
    """One sequence at a time."""
    out, block = torch.empty(*q.shape[:2], value_size, dtype=torch.float64), pages.shape[2]
    for slot in slots.unique().tolist():
        (rows,) = (slots == slot).nonzero(as_tuple=True)
        places = torch.arange(int(positions[rows].max()) + 1)
        history = pages[tables[slot, places // block].long(), :, places % block]
        ages = positions[rows, None] - places
        k, v = history[..., -q.shape[2] :], history[..., :value_size]
        out[rows] = masked_attention_reference(q[rows], k, v, (ages < 0) | (ages >= options.window), options)
    return out


def tables_read(tables, slots, positions, tiles, coverage, block):
    """Each token's block table as the kernel follows it: where a tile covers, it has the blocks of the tile's first.

    Asserts that a token's tiles cover its first keys once, in the parts that are merged.
    """
    read, parts = tables[slots.long()], [{} for _ in slots]
    for start, end, part, *members in tiles[tiles[:, MEMBERS] != NO_MEMBER].tolist():
        rows = [row for row in members if row != NO_MEMBER]
        assert members[: len(rows)] == rows and start < end and start % block == end % block == 0
        for row in rows:
            assert part not in parts[row]
            parts[row][part] = start, end
            read[row, start // block : end // block] = tables[slots[rows[0]], start // block : end // block]
    for own, (covered, count), position in zip(parts, coverage.tolist(), positions.tolist(), strict=True):
        assert sorted(own) == list(range(count)) and count <= max_shared_parts(len(slots)) and covered <= position
        starts, ends = ([own[part][side] for part in range(count)] for side in (0, 1))
        assert [*starts, covered] == [0, *ends]
    return read


def thresholds_reference(probabilities, top_k, top_p):
    out = torch.zeros(len(probabilities), 1)
    for row, (k, p) in enumerate(zip(top_k.flatten().tolist(), top_p.flatten().tolist(), strict=True)):
        if k < probabilities.shape[1] or p < 1:
            ranked = probabilities[row].double().sort(descending=True).values[: int(k)]
            out[row] = ranked[int((ranked.cumsum(0)[:-1] < p * ranked.sum()).sum()) if p < 1 else -1]
    return out


def convolve_step_reference(states, slots, x, weight):
    """In float64, one row at a time. It updates `states`, like the next one."""
    out = torch.empty(x.shape, dtype=torch.float64)
    for row, slot in enumerate(slots.tolist()):
        window = torch.cat([states[slot].double(), x[row, None].double()])
        out[row], states[slot] = torch.einsum("wc,cw->c", window, weight.double()), window[1:]
    return out


def scan_step_reference(states, slots, q, k, v, log_decay, rate, delta_rule):
    out = torch.empty(v.shape, dtype=torch.float64)
    q, k = (each.double().repeat_interleave(v.shape[1] // k.shape[1], 1) for each in (q, k))
    if delta_rule:
        q, k = (each / (each.norm(dim=2, keepdim=True) ** 2 + 1e-6).sqrt() for each in (q, k))
        q = q / q.shape[2] ** 0.5
    for row, slot in enumerate(slots.tolist()):
        state = states[slot].double() * log_decay[row].double().exp().view(v.shape[1], -1, 1)
        update = v[row] - torch.einsum("hk,hkv->hv", k[row], state) if delta_rule else v[row].double()
        state = state + torch.einsum("hk,h,hv->hkv", k[row], rate[row].double(), update)
        out[row], states[slot] = torch.einsum("hk,hkv->hv", q[row], state), state
    return out


@stand_in("realsys::convolve_step")
def _convolve_step(out, states, slots, x, weight):
    assert all(each.is_contiguous() for each in (out, states[0], slots, x, weight)) and len(slots) == len(x)
    out.copy_(convolve_step_reference(states, slots, x, weight))


@stand_in("realsys::scan_step")
def _scan_step(out, states, slots, q, k, v, log_decay, rate, delta_rule):
    assert all(each.is_contiguous() for each in (out, states[0], slots, q, k, v, log_decay, rate))
    out.copy_(scan_step_reference(states, slots, q, k, v, log_decay, rate, delta_rule))


@stand_in("realsys::paged_attention")
def _paged_attention(
    out, scratch, q, pages, tables, slots, positions, tiles, coverage, sinks, scale, softcap, window, prefill, splits
):
    shape = AttentionShape(q.shape[1], pages.shape[1], q.shape[2], out.shape[2], q.shape[2] == pages.shape[3])
    tile, options = prefill_tile(shape, q.dtype) if prefill else 1, AttentionOptions(scale, window, softcap, sinks)
    assert pages.shape[3] == shape.width and (sinks is None or sinks.shape == (shape.query_heads,))
    assert q.is_contiguous() and pages.is_contiguous() and q.dtype is pages.dtype and len(q) % tile == 0
    assert all(each.dtype is torch.int32 and each.is_contiguous() for each in (tables, slots, positions))
    assert not slots.view(-1, tile).diff().any() and (positions.view(-1, tile).diff() >= 0).all()
    if tiles is not None:
        assert all(each.dtype is torch.int32 and each.is_contiguous() for each in (tiles, coverage)) and not prefill
        assert (tiles.shape[1] - MEMBERS) % prefill_tile(shape, q.dtype) == 0
        assert len(scratch) == len(q) * q.shape[1] * (splits + max_shared_parts(len(q))) * (out.shape[2] + 1)
        read = tables_read(tables, slots, positions, tiles, coverage, pages.shape[2])
        tables, slots = read.unique(dim=0, return_inverse=True)
    out.copy_(paged_attention_reference(q, pages, tables, slots, positions, shape.value_size, options))


@stand_in("realsys::thresholds")
def _thresholds(out, probabilities, top_k, top_p):
    assert all(each.dtype is torch.float32 and each.is_contiguous() for each in (probabilities, top_k, top_p))
    out.copy_(thresholds_reference(probabilities, top_k, top_p))


def _owners(rows, ends):
    """Each row's expert, as [rows, experts] of 0 and 1."""
    assert rows.is_contiguous() and ends.dtype is torch.int32 and ends[-1] == len(rows)
    counts = ends.diff(prepend=ends.new_zeros(1)).long()
    return torch.eye(len(ends), dtype=torch.float64).repeat_interleave(counts, 0)


def grouped_product_reference(rows, weight, ends):
    return torch.einsum("ri,eoi,re->ro", rows.double(), weight.double(), _owners(rows, ends))


def weight_gradient_reference(grad, rows, ends):
    return torch.einsum("re,ro,ri->eoi", _owners(rows, ends), grad.double(), rows.double())


@stand_in("realsys::grouped_product")
def _grouped_product(out, rows, weight, ends):
    assert out.dtype is rows.dtype is weight.dtype and (weight.is_contiguous() or weight.mT.is_contiguous())
    out.copy_(grouped_product_reference(rows, weight, ends))


@stand_in("realsys::add_weight_gradient")
def _add_weight_gradient(total, grad, rows, ends):
    assert grad.dtype is rows.dtype and grad.is_contiguous() and (total.is_contiguous() or total.mT.is_contiguous())
    total.add_(weight_gradient_reference(grad, rows, ends))
