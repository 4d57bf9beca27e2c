"""The reference for every attention kernel."""

import torch


def masked_attention_reference(q, k, v, hidden, options):
    """In float64. `hidden` is [queries, keys], and true where a query does not see a key."""
    k, v = (x.double().repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
    scores = (options.scale or q.shape[2] ** -0.5) * torch.einsum("qhd,khd->hqk", q.double(), k)
    if options.softcap:
        scores = options.softcap * torch.tanh(scores / options.softcap)
    scores = scores.masked_fill(hidden, -torch.inf)
    if options.sinks is not None:
        scores = torch.cat([scores, options.sinks.double()[:, None, None].expand(-1, len(q), 1)], -1)
    return torch.einsum("hqk,khd->qhd", scores.softmax(-1)[..., : len(k)], v)
