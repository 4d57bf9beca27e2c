"""Plans cascade decoding on a GPU: cuts the spans that sequences share into tiles, one Triton program each."""

import numpy as np
import torch

from realsys.models.cuda.paged_attention import (
    COUNT,
    COVERED,
    MEMBERS,
    NO_MEMBER,
    SharedTiles,
    max_shared_parts,
    max_tiles,
)
from realsys.models.cuda.transfer import upload
from realsys.serving.engine.kv_cache import BLOCK
from realsys.serving.engine.shared_spans import shared_spans

MIN_SAVED_BLOCKS = 1024  # reading fewer takes about as long as waiting for one more kernel
_MIN_PART_BLOCKS = 8  # each part has a result to write and to merge


class TilePlan:
    """The plan of the present batch, in buffers that graphs can capture. `shape` is that of the block tables.

    A sequence shares only blocks that it had when it joined the batch. So a plan holds until the batch changes.
    """

    def __init__(self, shape: tuple[int, int], max_tokens: int, width: int, device: torch.device) -> None:
        self._tables, self._lengths = np.zeros(shape, np.int32), np.zeros(shape[0], np.int32)
        self._width = width
        self._planned: tuple[int, ...] | None = ()  # the slots of the rows, or None if a table has changed
        self._buffers = SharedTiles(*(upload(each, device) for each in self._plan((), (), max_tokens)))

    def set_table(self, slot: int, table: list[int]) -> None:
        self._tables[slot, : len(table)], self._lengths[slot] = table, len(table)
        self._planned = None

    def update(self, slots: tuple[int, ...], positions: tuple[int, ...], tokens: int) -> None:
        """Plan for a pass over these slots, padded to `tokens` rows. The copy is queued behind the earlier passes."""
        if slots != self._planned:
            for buffer, values in zip(self.of_pass(tokens), self._plan(slots, positions, tokens), strict=True):
                buffer.copy_(torch.from_numpy(values).pin_memory(), non_blocking=True)
            self._planned = slots

    def of_pass(self, tokens: int) -> SharedTiles:
        return SharedTiles(self._buffers.tiles[: max_tiles(tokens)], self._buffers.coverage[:tokens])

    def _plan(self, slots: tuple[int, ...], positions: tuple[int, ...], tokens: int) -> tuple[np.ndarray, np.ndarray]:
        rows = np.array(slots, np.intp)
        full_blocks = np.minimum(self._lengths[rows], np.array(positions, np.int32) // BLOCK)
        return plan_tiles(self._tables[rows, : full_blocks.max(initial=0)], full_blocks, tokens, self._width)


def plan_tiles(tables: np.ndarray, full_blocks: np.ndarray, tokens: int, width: int) -> tuple[np.ndarray, np.ndarray]:
    """The two arrays of `SharedTiles`, for a pass that is padded to `tokens` rows, and tiles of `width` sequences.

    `tables` and `full_blocks` are as for `shared_spans`. Long spans are cut into parts, so that there are enough
    programs to fill the device. A span for which no tile or part is left is read by each of its sequences.
    """
    tiles = np.full((max_tiles(tokens), MEMBERS + width), NO_MEMBER, np.int32)
    coverage = np.zeros((tokens, 2), np.int32)
    if not full_blocks.any():
        return tiles, coverage
    order, spans = shared_spans(tables, full_blocks, 2)
    sizes = [(last - first, -((first - last) // width), end - start) for first, last, start, end in spans]
    if sum((sequences - across) * blocks for sequences, across, blocks in sizes) < MIN_SAVED_BLOCKS:
        return tiles, coverage
    # Aim at half of the tiles, since each span's count is rounded up.
    part_blocks = max(_MIN_PART_BLOCKS, 2 * sum(across * blocks for _, across, blocks in sizes) // len(tiles))
    rows, most_parts, planned = order.tolist(), max_shared_parts(tokens), list[int]()
    covered, counts, free = [0] * len(rows), [0] * len(rows), len(tiles)  # the lists are in the order of `rows`
    for (first, last, start, end), (sequences, across, blocks) in zip(spans, sizes, strict=True):
        # A span takes at most half of its sequences' remaining parts, and leaves the rest to the spans that follow it.
        parts = min(-(-blocks // part_blocks), (most_parts - counts[first] + 1) // 2, free // across)
        if not parts or covered[first] != start * BLOCK:
            continue
        members = rows[first:last] + [NO_MEMBER] * (across * width - sequences)
        for part in range(parts):
            keys = (start + blocks * part // parts) * BLOCK, (start + blocks * (part + 1) // parts) * BLOCK
            for at in range(0, len(members), width):
                planned += *keys, counts[first] + part, *members[at : at + width]
        covered[first:last], counts[first:last] = [end * BLOCK] * sequences, [counts[first] + parts] * sequences
        free -= parts * across
    tiles.reshape(-1)[: len(planned)] = planned
    coverage[order, COVERED], coverage[order, COUNT] = covered, counts
    return tiles, coverage
