"""Forward passes on a GPU. Block tables stay on the device, and a pass is a CUDA graph over fixed buffers.

For each token the host sends six numbers: its slot, its position, the KV block to write to, its id, its position for
RoPE, and its recurrent state. The plan for shared prefixes is sent only when the batch changes.
A hybrid's prefill is no graph, since the kernels that it launches depend on the chunks' lengths.
"""

import functools
from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from realsys.models.attention_options import AttentionOptions
from realsys.models.cuda.graphs import Graphs, bucket
from realsys.models.cuda.paged_attention import SharedTiles, cascade_works, paged_attention, prefill_tile
from realsys.models.cuda.transfer import upload
from realsys.models.image_inputs import ImageRows
from realsys.models.packed_recurrence import Span
from realsys.models.recurrent import Recurrence
from realsys.models.stateful import Runs
from realsys.serving.engine.kv_cache import BLOCK, KVCache, Targets, blocks_for
from realsys.serving.engine.model_version import ModelVersion
from realsys.serving.engine.passes import MAX_PROBE_TOKENS, ON_DEVICE, Chunk, DecodeRow
from realsys.serving.engine.shared_tiles import TilePlan
from realsys.serving.engine.state_pool import PADDING_STATE, PooledRecurrence, StatePool

SLOT, POSITION, TARGET_BLOCK, TOKEN, ROPE, STATE = range(6)
_PREFILL_STEP = 64  # tokens between the smallest prefill graphs' sizes; a multiple of every tile size


class GraphPasses:
    """`last_tokens` is the sampler's buffer of sampled ids, and `max_prefill` is the longest prefill chunk.

    Sequences use the slots below `slots`. Slot `slots` is for padding, and `slots + 1` for the probe.
    """

    queued = True

    def __init__(
        self,
        cache: KVCache,
        pool: StatePool,
        graphs: Graphs,
        model_version: ModelVersion,
        last_tokens: Tensor,
        *,
        slots: int,
        context: int,
        max_prefill: int,
    ) -> None:
        self._cache, self._pool, self._graphs, self._last_tokens = cache, pool, graphs, last_tokens
        self._tile = max((prefill_tile(layer, cache.dtype) for layer in cache.shape.layers.values()), default=1)
        # Padding is a sequence of one token, in a slot and a block of its own.
        self._padding = np.array([[slots], [0], cache.allocate(1), [0], [0], [PADDING_STATE]], dtype=np.int32)
        shape = slots + 2, blocks_for(max(context, MAX_PROBE_TOKENS)) + 1
        self._tables = torch.full(shape, self._padding[TARGET_BLOCK, 0], dtype=torch.int32, device=cache.device)
        self._uploaded: list[list[int] | None] = [None] * (slots + 2)  # the block table in each row of `_tables`
        head = model_version.model.get_output_embeddings().weight
        self._decoded = head.new_zeros(bucket(max(slots, MAX_PROBE_TOKENS // 2)), head.shape[1])
        self._prefilled = head.new_zeros(bucket(max_prefill, _PREFILL_STEP), head.shape[1])
        kinds = dict.fromkeys(cache.shape.layers.values())
        works = self._tile > 1 and all(cascade_works(x, BLOCK, cache.dtype, cache.device, self._tile) for x in kinds)
        self._shared = TilePlan(shape, len(self._decoded), self._tile, cache.device) if works else None

    def run(
        self, model_version: ModelVersion, rows: list[DecodeRow], chunks: list[Chunk], states: list[int]
    ) -> tuple[Tensor, list[Tensor]]:
        prefilled: list[Tensor] = []
        for batch in self._batches(chunks):
            prefilled += self._prefill(model_version, batch, states[len(rows) + len(prefilled) :])
        if rows:
            for slot, table, *_ in rows:
                if self._uploaded[slot] is not table:
                    self._upload_table(slot, table)
            inputs = self._padding.repeat(bucket(len(rows)), 1)
            slots, _, positions, tokens, rope = zip(*rows, strict=True)
            blocks = [table[position // BLOCK] for _, table, position, _, _ in rows]
            inputs[:, : len(rows)] = slots, positions, blocks, tokens, rope, states[: len(rows)]
            if self._shared:
                self._shared.update(slots, positions, inputs.shape[1])
            self._graphs.run("decode", functools.partial(self._decode_on_device, model_version), inputs)
        return self._decoded[: len(rows)], prefilled

    def capture_largest(self, model_version: ModelVersion) -> None:
        """Capture the largest graphs first, so that smaller ones, captured on first use, fit in their memory pool."""
        if self._shared:
            self._shared.update((), (), len(self._decoded))
        for name, function, buffer in (
            ("prefill", self._prefill_on_device, self._prefilled),
            ("decode", self._decode_on_device, self._decoded),
        ):
            if name == "decode" or not self._pool.shapes:
                self._graphs.run(name, functools.partial(function, model_version), self._padding.repeat(len(buffer), 1))

    def _upload_table(self, slot: int, table: list[int]) -> None:
        """Upload a sequence's block table, once. Each later block is entered by the pass that first writes to it."""
        self._tables[slot, : len(table)] = upload(table, self._cache.device, torch.int32)
        self._uploaded[slot] = table
        if self._shared:
            self._shared.set_table(slot, table)

    def _padded_length(self, chunk: Chunk) -> int:
        return -(-len(chunk.ids) // self._tile) * self._tile

    def _batches(self, chunks: list[Chunk]) -> Iterator[list[Chunk]]:
        """Split chunks into passes. Once padded to whole tiles, many short prompts can exceed one pass's buffer."""
        batch: list[Chunk] = []
        size = 0
        for chunk in chunks:
            if batch and size + self._padded_length(chunk) > len(self._prefilled):
                yield batch
                batch, size = [], 0
            batch.append(chunk)
            size += self._padded_length(chunk)
        if batch:
            yield batch

    def _prefill(self, model_version: ModelVersion, chunks: list[Chunk], states: list[int]) -> list[Tensor]:
        inputs = self._padding.repeat(bucket(sum(map(self._padded_length, chunks)), _PREFILL_STEP), 1)
        spans, images, first = [], list[ImageRows](), 0
        for chunk in chunks:
            if self._uploaded[chunk.slot] is not chunk.table:
                self._upload_table(chunk.slot, chunk.table)
            positions = np.arange(chunk.start, chunk.start + len(chunk.ids))
            spans.append(span := slice(first, first + len(chunk.ids)))
            images += chunk.images.rows(model_version.model, chunk.start, chunk.end, first)
            # The padding that fills the chunk's last tile attends like its last token, and writes elsewhere.
            inputs[:TARGET_BLOCK, first : first + self._padded_length(chunk)] = [[chunk.slot], [positions[-1]]]
            inputs[POSITION:ROPE, span] = positions, np.array(chunk.table)[positions // BLOCK], chunk.ids
            inputs[ROPE, span] = chunk.images.positions(chunk.start, chunk.end)
            first += self._padded_length(chunk)
        runs = [Span(span.start, span.stop - span.start, state) for span, state in zip(spans, states, strict=False)]
        if images or self._pool.shapes:  # no graph and no buffer: an image that must stay in one chunk may exceed it
            hidden = self._hidden(model_version, upload(inputs, self._cache.device), images, runs)
        else:
            self._graphs.run("prefill", functools.partial(self._prefill_on_device, model_version), inputs)
            hidden = self._prefilled[:first].clone()  # the step may have another batch of chunks
        return [hidden[span] for span in spans]

    def _decode_on_device(self, model_version: ModelVersion, inputs: Tensor) -> None:
        slots, positions, blocks, tokens, rope, states = inputs
        self._tables.view(-1).index_copy_(0, (slots * self._tables.shape[1] + positions // BLOCK).long(), blocks)
        sampled = self._last_tokens.index_select(0, slots.clamp(max=len(self._last_tokens) - 1))
        ids = torch.where(tokens == ON_DEVICE, sampled, tokens)
        shared = self._shared.of_pass(len(ids)) if self._shared else None
        layout = _KernelLayout(self._cache, self._tables, inputs, prefill=False, shared=shared)
        if self._pool.shapes:
            layout.recurrence = PooledRecurrence(self._pool, states.long(), None)
        with self._cache.routing.recording(lambda: (blocks, positions)):
            self._decoded[: len(ids)] = model_version.hidden(ids, rope, layout, [])

    def _prefill_on_device(self, model_version: ModelVersion, inputs: Tensor) -> None:
        self._prefilled[: inputs.shape[1]] = self._hidden(model_version, inputs, [], [])

    def _hidden(self, model_version: ModelVersion, inputs: Tensor, images: list[ImageRows], runs: list[Span]) -> Tensor:
        layout = _KernelLayout(self._cache, self._tables, inputs, prefill=True)
        layout.recurrence = PooledRecurrence(self._pool, None, Runs(runs, inputs.shape[1], inputs.device))
        with self._cache.routing.recording(lambda: (inputs[TARGET_BLOCK], inputs[POSITION])):
            return model_version.hidden(inputs[TOKEN], inputs[ROPE], layout, images)


class _KernelLayout:
    recurrence: Recurrence

    def __init__(
        self, cache: KVCache, tables: Tensor, inputs: Tensor, prefill: bool, shared: SharedTiles | None = None
    ) -> None:
        self._cache, self._places, self._prefill = cache, (tables, inputs[SLOT], inputs[POSITION]), prefill
        self._shared = shared
        self._targets = Targets(inputs[TARGET_BLOCK].long(), inputs[POSITION])

    def attend(self, layer: int, q: Tensor, k: Tensor, v: Tensor, options: AttentionOptions) -> Tensor:
        cached = self._cache.layers[layer]
        if layer not in self._cache.shape.shared:
            cached.write(self._targets, k, v)
        return paged_attention(q, cached.pages, *self._places, cached.shape, options, self._prefill, self._shared)

    def sequence_kv(self, layer: int, k: Tensor, v: Tensor, row: int, length: int) -> tuple[Tensor, Tensor]:
        tables, slots, _ = self._places
        return self._cache.layers[layer].read_sequence(tables.index_select(0, slots[row : row + 1])[0], length)
