"""Attention in one pass of the engine, over the paged cache."""

import bisect
import itertools
import math
from array import array
from collections.abc import Sequence

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from realsys.models.attention import causal_attention
from realsys.models.attention_options import AttentionOptions
from realsys.models.cuda.paged_attention import paged_attention
from realsys.models.cuda.transfer import upload
from realsys.models.recurrent import Recurrence
from realsys.serving.engine.kv_cache import BLOCK, CachedLayer, KVCache, Sources, Targets, blocks_for
from realsys.serving.engine.shared_spans import shared_spans

_MIN_SHARING_QUERIES = 12  # fewer leave most lanes of the C kernel's matrix product empty

Placed = tuple[list[int], int]  # a sequence's block table, and its length with the token of this pass
_DecodingRow = tuple["array[int]", int]  # the same, with the table as int64
PrefillSpan = tuple[list[int], int, int]  # a prompt's block table, and the start and end of the part computed now


class PagedLayout:
    """One pass: a token for each sequence that is decoding, shortest first, and then chunks of prompts."""

    recurrence: Recurrence  # set by the pass of a hybrid

    def __init__(self, cache: KVCache, decoding: list[Placed], chunks: list[PrefillSpan]) -> None:
        self._cache, self.decoding, self.chunks = cache, decoding, chunks
        self._prefills = [_Prefill(cache, *chunk) for chunk in chunks]
        self._decodes: list[_CpuKernel | _CudaKernel | _Gathered]
        tables = cache.as_arrays([table for table, _ in decoding])
        sequences = [(table, length) for table, (_, length) in zip(tables, decoding, strict=True)]
        if cache.cpu_kernels and sequences:
            self._decodes = [_CpuKernel(cache, sequences)]
        elif cache.cuda_kernel and sequences:
            self._decodes = [_CudaKernel(cache, sequences)]
        else:
            self._decodes = [_Gathered(cache, similar) for similar in _of_similar_length(sequences)]

    def attend(self, layer: int, q: Tensor, k: Tensor, v: Tensor, options: AttentionOptions) -> Tensor:
        cached, parts = self._cache.layers[layer], [*self._decodes, *self._prefills]
        if len(parts) == 1:
            return parts[0].attend(cached, q, k, v, options)
        sizes = [part.size for part in parts]
        inputs = dict(zip(parts, zip(q.split(sizes), k.split(sizes), v.split(sizes), strict=True), strict=True))
        # Prefills run first, then decodes by length: the probe's tokens read keys that this same pass writes.
        results = {part: part.attend(cached, *inputs[part], options) for part in (*self._prefills, *self._decodes)}
        return torch.cat([results[part] for part in parts])

    def sequence_kv(self, layer: int, k: Tensor, v: Tensor, row: int, length: int) -> tuple[Tensor, Tensor]:
        stops = itertools.accumulate(end - start for _, start, end in self.chunks)
        table, _, _ = self.chunks[bisect.bisect(list(stops), row - len(self.decoding))]
        return self._cache.layers[layer].read_sequence(table, length)


class _CpuKernel:
    """Decoding sequences, through the C kernel."""

    def __init__(self, cache: KVCache, sequences: list[_DecodingRow]) -> None:
        self.size, self._kernels = len(sequences), cache.cpu_kernels
        tables, lengths = _padded(sequences), np.array([length for _, length in sequences])
        self._tables, self._lengths = torch.from_numpy(tables), torch.from_numpy(lengths)
        self._longest = sequences[-1][1]
        group = min(shape.group for shape in self._kernels)
        order, spans = shared_spans(tables, (lengths - 1) // BLOCK, math.ceil(_MIN_SHARING_QUERIES / group))
        offsets = [0, *itertools.accumulate(span.last - span.first for span in spans)]
        self._order = torch.from_numpy(order)
        self._spans = torch.tensor([(*span, offset) for span, offset in zip(spans, offsets, strict=False)])
        self._span_count = len(spans)
        # For each query of each span: its sums of values, and 16 floats for its highest score and total.
        floats = max(shape.query_heads * (shape.value_size + 16) for shape in self._kernels)
        self._partials = torch.empty(offsets[-1] * floats, dtype=torch.float32)

    def attend(self, layer: CachedLayer, q: Tensor, k: Tensor, v: Tensor, options: AttentionOptions) -> Tensor:
        shape, pages = layer
        assert q.shape == (self.size, shape.query_heads, shape.key_size)
        assert q.dtype is k.dtype is v.dtype is pages.dtype
        sinks = None if options.sinks is None else options.sinks.float()
        inputs = q.contiguous(), k.contiguous(), v.contiguous(), sinks
        out, places = q.new_empty(*q.shape[:2], shape.value_size), (self._tables, self._lengths, *self._tables.shape)
        cuts_off = options.window and options.window < self._longest  # each sequence's window begins elsewhere
        shared = self._order, self._spans, 0 if cuts_off else self._span_count, self._partials
        numbers = options.window or 0, options.scale_for(q), float(options.softcap or 0)
        self._kernels[shape]("attention", *inputs, out, pages, *places, *shared, *numbers)
        return out


class _CudaKernel:
    """Decoding sequences, through the Triton kernel."""

    def __init__(self, cache: KVCache, sequences: list[_DecodingRow]) -> None:
        self.size = len(sequences)
        self._targets = _targets(cache, [(table, length - 1) for table, length in sequences])
        places = _padded(sequences), range(len(sequences)), [length - 1 for _, length in sequences]
        self._tables, self._slots, self._positions = (upload(np.array(each, np.int32), cache.device) for each in places)

    def attend(self, layer: CachedLayer, q: Tensor, k: Tensor, v: Tensor, options: AttentionOptions) -> Tensor:
        layer.write(self._targets, k, v)
        return paged_attention(q, layer.pages, self._tables, self._slots, self._positions, layer.shape, options)


class _Gathered:
    """Decoding sequences, whose pages are copied side by side and padded to one length."""

    def __init__(self, cache: KVCache, sequences: list[_DecodingRow]) -> None:
        self.size, tables = len(sequences), _padded(sequences)
        self._targets = _targets(cache, [(table, length - 1) for table, length in sequences])
        self._sources = Sources(tables, cache.device)
        lengths = upload([length for _, length in sequences], cache.device)
        self._age = lengths[:, None, None, None] - 1 - torch.arange(len(tables[0]) * BLOCK, device=cache.device)
        self._masks: dict[int | None, Tensor] = {}

    def attend(self, layer: CachedLayer, q: Tensor, k: Tensor, v: Tensor, options: AttentionOptions) -> Tensor:
        if (window := options.window) not in self._masks:
            masked = (self._age < 0) | (self._age >= window) if window else self._age < 0
            self._masks[window] = torch.zeros_like(masked, dtype=q.dtype).masked_fill_(masked, -math.inf)
        layer.write(self._targets, k, v)
        k, v = layer.read(self._sources)
        # The query heads that share a key head stand in for query positions, so keys are read once for all of them.
        folded = q.reshape(self.size, k.shape[1], -1, q.shape[2])
        if options.softcap or options.sinks is not None:
            out = _attend_without_sdpa(folded, k, v, self._masks[window], options)
        else:
            out = F.scaled_dot_product_attention(folded, k, v, self._masks[window], scale=options.scale)
        return out.reshape(*q.shape[:2], -1)


def _attend_without_sdpa(q: Tensor, k: Tensor, v: Tensor, mask: Tensor, options: AttentionOptions) -> Tensor:
    """`q` is [sequences, KV heads, query heads for each, key size]."""
    scores = q.float() @ k.float().mT * options.scale_for(q)
    if options.softcap:
        scores = (scores / options.softcap).tanh() * options.softcap
    scores += mask
    out = scores.softmax(-1) @ v.float()
    if options.sinks is not None:
        out *= (scores.logsumexp(-1) - options.sinks.view(q.shape[1:3])).sigmoid()[..., None]
    return out.to(q.dtype)


class _Prefill:
    def __init__(self, cache: KVCache, table: list[int], start: int, end: int) -> None:
        self.size, self._end = end - start, end
        self._targets = _targets(cache, [(table, position) for position in range(start, end)])
        self._sources = Sources([table[: blocks_for(end)]], cache.device) if start else None

    def attend(self, layer: CachedLayer, q: Tensor, k: Tensor, v: Tensor, options: AttentionOptions) -> Tensor:
        layer.write(self._targets, k, v)
        if self._sources:
            k, v = (x[0, :, : self._end].transpose(0, 1) for x in layer.read(self._sources))
        return causal_attention(q, k, v, options)


def _targets(cache: KVCache, places: list[tuple[Sequence[int], int]]) -> Targets:
    """Each token is given as a block table and a position."""
    blocks, positions = upload([(table[at // BLOCK], at) for table, at in places], cache.device).T
    return Targets(blocks, positions)


def _padded(sequences: list[_DecodingRow]) -> np.ndarray:
    width, rows = blocks_for(sequences[-1][1]), array("q")
    for table, _ in sequences:
        rows += table[:width] + table[:1] * (width - len(table))
    return np.frombuffer(rows, np.int64).reshape(-1, width)


def _of_similar_length(decoding: list[_DecodingRow]) -> list[list[_DecodingRow]]:
    buckets: list[list[_DecodingRow]] = []
    for row in decoding:
        if not buckets or row[1] > 1.25 * buckets[-1][0][1] + 2 * BLOCK:
            buckets.append([])
        buckets[-1].append(row)
    return buckets
