"""Attention and sampling on the device against the CPU, at sizes that tiny models don't reach."""

import math
import random
from pathlib import Path

import torch
from torch import Tensor

from realsys.serving.engine.sampler import sample
from realsys.serving.sequence import Sequence
from realsys.training.layout import TreeLayout

HEADS = [(12, 2, 128), (4, 4, 80), (6, 2, 12), (2, 1, 256)]  # of queries, of keys, and their size
TOLERANCE = {torch.float32: 1e-5, torch.bfloat16: 1e-2}


def main(scratch: Path, device: torch.device) -> None:
    torch.manual_seed(0)
    for dtype, tolerance in TOLERANCE.items():
        errors = [_trees(*heads, window, dtype, device) for heads in HEADS for window in (None, 1, 37)]
        print(f"the trainer's attention in {dtype}: relative error {max(errors):.1e}")
        assert all(error < tolerance for error in errors), errors
    _sampling(device)


def _error(found: list[Tensor], expected: list[Tensor]) -> float:
    ours, theirs = (torch.cat([x.detach().cpu().double().flatten() for x in side]) for side in (found, expected))
    return float((ours - theirs).norm() / theirs.norm())


def _trees(heads: int, kv_heads: int, size: int, window: int | None, dtype: torch.dtype, device: torch.device) -> float:
    """The result and its gradients."""
    trees = [[150, 200, 0, 1, 33], [1, 0], [1, 5], [70, 129]]
    *inputs, slope = (torch.randn(sum(map(sum, trees)), n, size).to(dtype) for n in (heads, kv_heads, kv_heads, heads))
    sides = []
    for place in ((device, dtype), ("cpu", torch.float64)):
        q, k, v = (x.to(*place).requires_grad_() for x in inputs)
        out = TreeLayout(trees).attend(0, q, k, v, 0.1, window)
        sides.append([out, *torch.autograd.grad(out, (q, k, v), slope.to(*place))])
    return _error(*sides)


def _sampling(device: torch.device) -> None:
    """The same seeds draw the same tokens, but where rounding moves a boundary."""
    rng, logits = random.Random(0), 4 * torch.randn(256, 50257)
    choices = {
        "temperature": [0, 0.7, 1, 1],
        "top_k": [None, None, 3],
        "top_p": [1, 1, 0.8],
        "min_p": [0, 0, 0.1],
        "repetition_penalty": [1, 1.5],
        "presence_penalty": [0, 1],
        "logit_bias": [{}, {5: 20.0}],
        "min_new_tokens": [0, 9],
        "top_logprobs": [0, 1, 3],
    }
    sequences = []
    for row, best in enumerate(logits.topk(4).indices.tolist()):
        settings = {name: rng.choice(values) for name, values in choices.items()}
        sequences.append(Sequence(best[:1], 9, seed=row, output=best[1:3], stop_ids=frozenset(best[3:]), **settings))
    pairs = list(zip(sample(logits.to(device, copy=True), sequences), sample(logits, sequences), strict=True))
    same = [(ours, theirs) for ours, theirs in pairs if ours.token == theirs.token]
    print(f"sampling: {len(same)} of {len(pairs)} tokens are the CPU's")
    assert len(same) > 0.95 * len(pairs) and all(math.isfinite(ours.logprob) for ours, _ in pairs)
    assert all(abs(ours.logprob - theirs.logprob) < 1e-4 for ours, theirs in same)
    assert all(list(dict(ours.best)) == list(dict(theirs.best)) for ours, theirs in pairs)
