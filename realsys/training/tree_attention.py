"""Attention over a packed micro-batch: each completion attends to its shared prompt and to itself."""

import functools
import math
from typing import Any

import torch
from torch import Tensor

from realsys.models import cpu
from realsys.models.attention_options import AttentionOptions, with_one_head_size
from realsys.models.packed_attention import PackedAttention, Segment, sinks_gradient
from realsys.models.packed_recurrence import PackedRecurrence


class TreeLayout:
    def __init__(self, lengths: list[list[int]]) -> None:
        """For each tree in the row: the length of its prompt, and then of each completion."""
        self._lengths = lengths

    @functools.cached_property
    def recurrence(self) -> PackedRecurrence:
        return PackedRecurrence(self._lengths)

    def attend(self, layer: int, q: Tensor, k: Tensor, v: Tensor, options: AttentionOptions) -> Tensor:
        return with_one_head_size(self._attend, q, k, v, options)

    def sequence_kv(self, layer: int, k: Tensor, v: Tensor, row: int, length: int) -> tuple[Tensor, Tensor]:
        first = 0
        for lengths in self._lengths:
            if row < first + sum(lengths):
                break
            first += sum(lengths)
        shared = min(lengths[0], length)  # the rest is the completion that `row` is in
        parts = slice(first, first + shared), slice(row + 1 - (length - shared), row + 1)
        return torch.cat([k[part] for part in parts]), torch.cat([v[part] for part in parts])

    def _attend(self, q: Tensor, k: Tensor, v: Tensor, options: AttentionOptions) -> Tensor:
        _, heads, size = k.shape
        if (
            size % cpu.LANES == 0
            and q[0].numel() >= cpu.NARROWEST
            and (run := cpu.kernels_for("trees", q, HEADS=heads, GROUP=q.shape[1] // heads, SIZE=size))
        ):
            spans, starts = self._bounds
            window = min(options.window or len(q), len(q))
            plan = spans, starts, len(spans), window, options.scale_for(q), float(options.softcap or 0)
            sinks = None if options.sinks is None else options.sinks.float()
            return _Trees.apply(q.contiguous(), k.contiguous(), v.contiguous(), sinks, run, plan)
        return self._packed(q, k, v, options)

    @functools.cached_property
    def _packed(self) -> PackedAttention:
        segments, start = [], 0
        for prompt_length, first, *others in self._lengths:
            prompt = range(start, start + prompt_length)
            # The first completion lies right after its prompt, so the two are one sequence and need no copy.
            start = prompt.stop + first
            segments.append(Segment(prompt_length + first, range(prompt.start, start)))
            for length in others:
                segments.append(Segment(length, range(start, start + length), prompt))
                start += length
        return PackedAttention(segments)

    @functools.cached_property
    def _bounds(self) -> tuple[Tensor, Tensor]:
        """The `spans` and `starts` of trees.c."""
        spans = []
        starts: list[int] = []
        for lengths in self._lengths:
            first, fork = len(starts), len(starts) + lengths[0]
            for length in lengths:
                starts += [len(starts)] * length
            spans += [(first, fork, first, first), (fork, len(starts), first, fork)]
        return torch.tensor(spans), torch.tensor(starts)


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
