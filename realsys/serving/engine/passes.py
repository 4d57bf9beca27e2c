"""One pass of the model over the paged cache: a token for each sequence that decodes, and chunks of prompts."""

from typing import NamedTuple, Protocol

from torch import Tensor

from realsys.models.cuda.transfer import upload
from realsys.models.image_inputs import NO_IMAGES, ImageRows, ImageSpans
from realsys.models.packed_recurrence import Span
from realsys.models.stateful import Runs
from realsys.serving.engine.kv_cache import BLOCK, KVCache
from realsys.serving.engine.model_version import ModelVersion
from realsys.serving.engine.paged_layout import PagedLayout
from realsys.serving.engine.state_pool import PooledRecurrence, StatePool

MAX_PROBE_TOKENS = 32
ON_DEVICE = -1  # stands for a token id that was sampled on the device, and that the host has not read yet

# A decoding sequence's slot, its block table, and the position, id and RoPE position of the token computed now.
DecodeRow = tuple[int, list[int], int, int, int]


class Chunk(NamedTuple):
    """The part of a prompt that is computed now."""

    slot: int  # of one of the sequences that wait for this prompt
    table: list[int]
    start: int
    ids: tuple[int, ...]
    images: ImageSpans = NO_IMAGES  # of the whole prompt

    @property
    def end(self) -> int:
        return self.start + len(self.ids)


class Passes(Protocol):
    queued: bool  # whether a pass can be queued before the host has read the tokens of the one before

    def run(
        self, model_version: ModelVersion, rows: list[DecodeRow], chunks: list[Chunk], states: list[int]
    ) -> tuple[Tensor, list[Tensor]]:
        """The hidden states of the rows, and of each chunk. They are valid until the next pass.

        A row sees the keys of all rows and chunks of this pass that come before it in its sequence.
        `states` has the recurrent state of each row, and then of each chunk. A hybrid's must all differ.
        """


class EagerPasses:
    """Passes without CUDA graphs: the host batches the block tables each time.

    For a CPU, and for tensor parallelism.
    """

    queued = False

    def __init__(self, cache: KVCache, pool: StatePool) -> None:
        self._cache, self._pool = cache, pool

    def run(
        self, model_version: ModelVersion, rows: list[DecodeRow], chunks: list[Chunk], states: list[int]
    ) -> tuple[Tensor, list[Tensor]]:
        """`rows` must be ordered by position."""
        ids, rope = [token for *_, token, _ in rows], [position for *_, position in rows]
        images: list[ImageRows] = []
        runs = []
        for chunk, state in zip(chunks, states[len(rows) :], strict=True):
            runs.append(Span(len(ids), len(chunk.ids), state))
            images += chunk.images.rows(model_version.model, chunk.start, chunk.end, len(ids))
            rope += chunk.images.positions(chunk.start, chunk.end)
            ids += chunk.ids
        layout = PagedLayout(
            self._cache,
            [(table, position + 1) for _, table, position, _, _ in rows],
            [(chunk.table, chunk.start, chunk.end) for chunk in chunks],
        )
        if self._pool.shapes:
            decoding = upload(states[: len(rows)], self._pool.device) if rows else None
            layout.recurrence = PooledRecurrence(
                self._pool, decoding, Runs(runs, len(ids), self._pool.device) if runs else None
            )

        def places() -> tuple[list[int], list[int]]:
            tokens = [(table, position) for _, table, position, *_ in rows]
            tokens += [(chunk.table, chunk.start + at) for chunk in chunks for at in range(len(chunk.ids))]
            return [table[position // BLOCK] for table, position in tokens], [position for _, position in tokens]

        with self._cache.routing.recording(places):
            hidden = model_version.hidden(ids, rope, layout, images)
        decoded, *prefilled = hidden.split([len(rows), *(len(chunk.ids) for chunk in chunks)])
        return decoded, prefilled
