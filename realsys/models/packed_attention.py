"""Causal attention over packed sequences that may share a prefix, in memory linear in the number of tokens.

A kernel needs each sequence's keys to be contiguous, so a shared prefix is copied for each sequence that reads it. The
copies last for one call of the kernel: the backward pass gathers them again.
"""

import functools
import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor

from realsys.models.attention_options import AttentionOptions, with_one_head_size
from realsys.models.blockwise import Blockwise, CpuFlash
from realsys.models.cuda.transfer import upload
from realsys.models.cuda.varlen import Flash, MemoryEfficient
from realsys.models.prefix_tree import last_rows
from realsys.models.trial import check_close, passes_trial

# One call gathers at most this many keys for each token. Only a long prefix with many short sequences needs a second.
KEYS_PER_TOKEN = 4


class Segment(NamedTuple):
    """One sequence. Its queries come after the previous segment's in `q`, and are aligned with its last keys."""

    queries: int
    keys: range  # rows of `k` and `v`
    prefix: tuple[range, ...] = ()  # more rows, which come before `keys` in the sequence

    @property
    def length(self) -> int:
        return sum(map(len, self.prefix)) + len(self.keys)

    def within(self, window: int | None) -> "Segment":
        """This segment without the keys that are outside every query's sliding window."""
        *prefix, keys = last_rows((*self.prefix, self.keys), self.queries + (window or self.length) - 1)
        return Segment(self.queries, keys, tuple(prefix))


class Kernel(Protocol):
    """Attention within each of several sequences, without sinks. Tensors are [tokens, heads, head size]."""

    name: str
    pads_queries: bool  # whether its workspace pads every sequence to the longest

    def __init__(
        self, query_lengths: list[int], key_lengths: list[int], device: torch.device, options: AttentionOptions
    ) -> None: ...

    def forward(self, q: Tensor, k: Tensor, v: Tensor) -> list[Tensor]:
        """The output, and then whatever else `backward` needs in `saved`."""

    def logsumexp(self, saved: list[Tensor]) -> Tensor:
        """[tokens, heads]: the log of each softmax's denominator, from what `forward` returned."""

    def backward(
        self, grad: Tensor, q: Tensor, k: Tensor, v: Tensor, saved: list[Tensor]
    ) -> tuple[Tensor, Tensor, Tensor]: ...


class PackedAttention:
    """Make one for each forward pass, so that all layers share its indices. `kernel` defaults to `choose_kernel`'s."""

    def __init__(self, segments: list[Segment], kernel: type[Kernel] | None = None) -> None:
        self._segments, self._kernel = [segment for segment in segments if segment.queries], kernel
        self._calls: dict[tuple[object, ...], list[_Call]] = {}

    def __call__(self, q: Tensor, k: Tensor, v: Tensor, options: AttentionOptions) -> Tensor:
        return with_one_head_size(self._attend, q, k, v, options)

    def _attend(self, q: Tensor, k: Tensor, v: Tensor, options: AttentionOptions) -> Tensor:
        sinks, options = options.sinks, options._replace(sinks=None)
        kernel = Blockwise if options.softcap else self._kernel  # none of torch's kernels caps its scores
        kernel = kernel or choose_kernel(q.device, q.dtype, q.shape[1], k.shape[1], q.shape[2])
        if (key := (kernel, q.device, options)) not in self._calls:
            segments = [segment.within(options.window) for segment in self._segments]
            self._calls[key], first_query = [], 0
            for group in _groups(segments, KEYS_PER_TOKEN * len(k), kernel.pads_queries):
                lengths = [each.queries for each in group], [each.length for each in group]
                self._calls[key].append(_Call(kernel(*lengths, q.device, options), group, first_query, q.device))
                first_query += sum(lengths[0])
        if torch.is_grad_enabled():
            return _Attention.apply(q, k, v, sinks, self._calls[key])
        return _forward(q, k, v, sinks, self._calls[key])[0]


class _Call:
    """Consecutive segments that go through the kernel together."""

    def __init__(self, kernel: Kernel, segments: list[Segment], first_query: int, device: torch.device) -> None:
        self.kernel = kernel
        self.queries = slice(first_query, first_query + sum(each.queries for each in segments))
        spans = [span for each in segments for span in (*each.prefix, each.keys) if span]
        self._rows: slice | Tensor = slice(spans[0].start, spans[-1].stop)
        if any(before.stop != after.start for before, after in itertools.pairwise(spans)):
            rows = np.concatenate([np.arange(span.start, span.stop, dtype=np.int32) for span in spans])
            self._rows = upload(rows, device)

    def gather(self, x: Tensor) -> Tensor:
        return x[self._rows] if isinstance(self._rows, slice) else x.index_select(0, self._rows)

    def scatter_add(self, total: Tensor, gathered: Tensor) -> None:
        if isinstance(self._rows, slice):
            total[self._rows].add_(gathered)
        else:
            total.index_add_(0, self._rows, gathered.to(total.dtype))


def _groups(segments: list[Segment], limit: int, pads_queries: bool) -> Iterator[list[Segment]]:
    """Runs of segments whose gathered keys, and padded queries, are within `limit`."""
    group: list[Segment] = []
    keys = longest = 0
    for segment in segments:
        keys, longest = keys + segment.length, max(longest, segment.queries)
        padded = longest * (len(group) + 1) if pads_queries else 0
        if max(keys, padded) > limit:
            yield group
            group, keys, longest = [], segment.length, segment.queries
        group.append(segment)
    yield group


def _forward(
    q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None, calls: list[_Call]
) -> tuple[Tensor, Tensor | None, list[list[Tensor]]]:
    """The output; with sinks, the log-odds of a softmax's keys against its sink; and the kernels' other results."""
    results = [call.kernel.forward(q[call.queries], call.gather(k), call.gather(v)) for call in calls]
    out, log_odds = _joined([result[0] for result in results]), None
    if sinks is not None:
        log_odds = _joined([call.kernel.logsumexp(result) for call, result in zip(calls, results, strict=True)]) - sinks
        out = (out * log_odds.sigmoid()[..., None]).to(out.dtype)
    return out, log_odds, [result[1:] for result in results]


def _joined(parts: list[Tensor]) -> Tensor:
    return torch.cat(parts) if len(parts) > 1 else parts[0]


def sinks_gradient(sink_weights: Tensor, out: Tensor, grad: Tensor) -> Tensor:
    """`sink_weights` is [tokens, heads]: the share of each softmax that went to its sink."""
    return -(sink_weights * (out.to(sink_weights.dtype) * grad).sum(-1)).sum(0)


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None, calls: list[_Call]) -> Tensor:
        out, log_odds, states = _forward(q, k, v, sinks, calls)
        ctx.save_for_backward(q, k, v, out, log_odds, *(tensor for state in states for tensor in state))
        ctx.calls = calls
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        q, k, v, out, log_odds, *states = ctx.saved_tensors
        sinks_grad = None
        if log_odds is not None:
            # A sink scales all of a softmax's weights by one factor. A kernel that gets the gradient times that
            # factor, and the output with the sink, computes the gradients with the sink.
            sinks_grad = sinks_gradient((-log_odds).sigmoid(), out, grad)
            grad = (grad * log_odds.sigmoid()[..., None]).to(grad.dtype)
        size, q_grads = len(states) // len(ctx.calls), []
        # A prefix's gradient is a sum over many sequences, which 16 bits would round at each step.
        k_total, v_total = (torch.zeros_like(x, dtype=torch.promote_types(x.dtype, torch.float32)) for x in (k, v))
        for index, call in enumerate(ctx.calls):
            saved = [out[call.queries], *states[index * size : (index + 1) * size]]
            q_grad, k_grad, v_grad = call.kernel.backward(
                grad[call.queries], q[call.queries], call.gather(k), call.gather(v), saved
            )
            q_grads.append(q_grad)
            call.scatter_add(k_total, k_grad)
            call.scatter_add(v_total, v_grad)
            del k_grad, v_grad  # free these before the next call allocates its own
        return _joined(q_grads), k_total, v_total, sinks_grad, None


@functools.cache
def choose_kernel(device: torch.device, dtype: torch.dtype, heads: int, kv_heads: int, size: int) -> type[Kernel]:
    """The fastest kernel that supports these heads and passes its trial."""
    kernels: list[type[Kernel]] = [CpuFlash]
    if device.type == "cuda":
        kernels = [each for each in (Flash, MemoryEfficient) if each.supports(dtype, size)]
    kernels.append(Blockwise)
    for kernel, fallback in itertools.pairwise(kernels):
        trial = functools.partial(check_kernel, kernel, device, dtype, heads, kv_heads, size)
        if passes_trial(kernel.name, f"{fallback.name} takes over", trial):
            return kernel
    return Blockwise


def check_kernel(
    kernel: type[Kernel], device: torch.device, dtype: torch.dtype, heads: int, kv_heads: int, size: int
) -> None:
    """Compare the output and the gradients with those of `Blockwise` in float32."""
    prompt = (range(37),)
    segments = [Segment(40, range(40)), Segment(131, range(40, 171), prompt), Segment(1, range(171, 172), prompt)]
    generator = torch.Generator().manual_seed(0)
    # The first attention of a process may run in inference mode, or under activation checkpointing's hooks.
    with torch.inference_mode(False), torch.enable_grad(), torch.autograd.graph.saved_tensors_hooks(_same, _same):
        shapes = [(172, count, size) for count in (heads, kv_heads, kv_heads, heads)]
        *inputs, grad = (upload(torch.randn(shape, generator=generator), device, dtype) for shape in shapes)
        sinks = upload(torch.randn(heads, generator=generator) + 4, device)
        for options in (AttentionOptions(1.3 * size**-0.5), AttentionOptions(None, 9, sinks=sinks)):
            sides = []
            for each, precision in ((kernel, dtype), (Blockwise, torch.float32)):
                q, k, v = (x.to(precision, copy=True).requires_grad_() for x in inputs)
                out = PackedAttention(segments, each)(q, k, v, options)
                sides.append([out, *torch.autograd.grad(out, (q, k, v), grad.to(precision))])
            for found, expected in zip(*sides, strict=True):
                check_close(found, expected, 2e-2 if dtype.itemsize == 2 else 1e-4)


def _same(tensor: Tensor) -> Tensor:
    return tensor.detach()
