"""Finds the runs of KV-cache blocks that several decoding sequences share, so that attention reads them once."""

import itertools
from typing import NamedTuple

import numpy as np

MIN_BLOCKS = 2  # a shorter run saves less than merging its result costs


class SharedSpan(NamedTuple):
    """The sequences `order[first:last]` all have the same blocks from `start` to `end` of their tables."""

    first: int
    last: int
    start: int
    end: int


def shared_spans(
    tables: np.ndarray, full_blocks: np.ndarray, min_sequences: int
) -> tuple[np.ndarray, list[SharedSpan]]:
    """An order of the sequences, and their spans. Each sequence's spans follow each other from its first block on.

    `tables` is [sequences, blocks], and only each sequence's first `full_blocks` may be shared.
    """
    # Any order of the tables' bytes puts those with a common beginning side by side.
    # Python compares bytes several times as fast as numpy's sort does.
    keys = np.ascontiguousarray(tables).view(f"V{tables.shape[1] * tables.itemsize}")[:, 0].tolist()
    order = np.array(sorted(range(len(keys)), key=keys.__getitem__), np.int64)
    ordered, limits = tables[order], full_blocks[order]
    differs = ordered[1:] != ordered[:-1]
    same = np.where(differs.any(1), differs.argmax(1), tables.shape[1])
    common = np.minimum(same, np.minimum(limits[1:], limits[:-1])).tolist()  # of each sequence with the next
    spans, pending = [], [(0, len(order), 0)]
    while pending:
        first, last, start = pending.pop()
        if last - first < max(2, min_sequences):
            continue
        if (end := min(common[first : last - 1])) - start >= MIN_BLOCKS:
            spans.append(SharedSpan(first, last, start, end))
            start = end
        if max(common[first : last - 1]) == end:  # no two of them share more
            continue
        cuts = [first, *(at + 1 for at in range(first, last - 1) if common[at] == end), last]
        pending += [(left, right, start) for left, right in itertools.pairwise(cuts)]
    return order, spans
