"""Attention over a packed micro-batch: each token attends to its prefix in the tree."""

import functools
import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from realsys.models import cpu
from realsys.models.attention_options import AttentionOptions, with_one_head_size
from realsys.models.cuda.transfer import upload
from realsys.models.packed_attention import PackedAttention, Segment, sinks_gradient
from realsys.models.packed_recurrence import PackedRecurrence
from realsys.models.prefix_tree import PrefixTree


class TreeLayout:
    """If `past` is not 0, it is the length of the tree's first branch, which has keys and values but no queries."""

    def __init__(self, tree: PrefixTree, past: int = 0) -> None:
        self.tree, self._past = tree, past

    @functools.cached_property
    def recurrence(self) -> PackedRecurrence:
        return PackedRecurrence(self.tree)

    def attend(self, layer: int, q: Tensor, k: Tensor, v: Tensor, options: AttentionOptions) -> Tensor:
        return with_one_head_size(self._attend, q, k, v, options)

    def sequence_kv(self, layer: int, k: Tensor, v: Tensor, row: int, length: int) -> tuple[Tensor, Tensor]:
        rows = upload(self.tree.path_to(row), k.device, torch.long)
        return k.index_select(0, rows), v.index_select(0, rows)

    def _attend(self, q: Tensor, k: Tensor, v: Tensor, options: AttentionOptions) -> Tensor:
        _, heads, size = k.shape
        if (
            size % cpu.LANES == 0
            and q[0].numel() >= cpu.NARROWEST
            and (run := cpu.kernels_for("trees", q, HEADS=heads, GROUP=q.shape[1] // heads, SIZE=size))
        ):
            window = min(options.window or len(k), len(k))
            plan = self._nodes, len(k), self._past, window, options.scale_for(q), float(options.softcap or 0)
            sinks = None if options.sinks is None else options.sinks.float()
            return _Trees.apply(q.contiguous(), k.contiguous(), v.contiguous(), sinks, run, plan)
        return self._packed(q, k, v, options)

    @functools.cached_property
    def _packed(self) -> PackedAttention:
        pairs = zip(self.tree.own, self.tree.prefixes, strict=True)
        return PackedAttention([Segment(len(own), own, prefix) for own, prefix in pairs if own.start >= self._past])

    @functools.cached_property
    def _nodes(self) -> Tensor:
        """A `Node` of trees.c for each token."""
        tree, lengths = self.tree, [len(own) for own in self.tree.own]
        starts, parents = [own.start for own in tree.own], list(map(tree.parent, range(len(lengths))))
        columns = tree.depths, tree.ends, np.repeat(starts, lengths), np.repeat(parents, lengths)
        return torch.from_numpy(np.stack(columns, 1).astype(np.int32))


class _Trees(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None, run: cpu.Kernels, plan: tuple[Any, ...]
    ) -> Tensor:
        out, logsumexp = torch.empty_like(q), torch.empty(q.shape[:2], dtype=torch.float32)
        inputs = q, k.float(), v.float(), sinks
        run("trees", *inputs, out, logsumexp, None, None, None, None, *plan, torch.get_num_threads())
        ctx.save_for_backward(q, k, v, sinks, out, logsumexp)
        ctx.run, ctx.plan = run, plan
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        q, k, v, sinks, out, logsumexp = ctx.saved_tensors
        heads, threads = k.shape[1], torch.get_num_threads()
        # Split each head's work to keep all threads busy. Each share needs its own copy of the k and v gradients.
        shares = 1 if heads % threads == 0 else 2 * math.ceil(threads / heads)
        q_grad, copies = torch.empty_like(q), torch.zeros(2, shares, *k.shape, dtype=torch.float32)
        inputs = q, k.float(), v.float(), sinks
        ctx.run("trees", *inputs, out, logsumexp, grad.contiguous(), q_grad, *copies, *ctx.plan, shares)
        k_grad, v_grad = copies.sum(1) if shares > 1 else copies[:, 0]
        sinks_grad = None if sinks is None else sinks_gradient((sinks - logsumexp).exp(), out, grad)
        return q_grad, k_grad, v_grad, sinks_grad, None, None
