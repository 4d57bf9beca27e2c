"""Convolutions and scans over a prefix tree: a shared part is computed once, and each branch starts from its state."""

import functools
import itertools
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from realsys.models.chunked_scans import CHUNK, PIECE_TOKENS
from realsys.models.cuda.transfer import upload
from realsys.models.prefix_tree import PrefixTree, last_rows
from realsys.models.recurrent import Convolution, Scan, StateKey, StateShapes
from realsys.models.trial import TrialFailed

_MOST_SPANS = PIECE_TOKENS // CHUNK  # in a batch; a scan makes several copies of each one's state


class Span(NamedTuple):
    """Consecutive tokens of one sequence, by their place in a row."""

    first: int
    length: int
    state: int  # which state the span continues


class PackedRecurrence:
    def __init__(self, tree: PrefixTree) -> None:
        self._tree, self._tokens = tree, tree.size
        self._context_indices = functools.cache(self._with_context)
        self._scan_plan = functools.cache(self._plan_scans)

    def convolve(self, key: StateKey, convolution: Convolution) -> Tensor:
        """One convolution over a longer row, in which each span follows the inputs that precede it in its sequence."""
        sources, outputs = self._context_indices(convolution.state_shape[0], convolution.x.device)
        return convolution.whole(with_zero(convolution.x).index_select(0, sources)).index_select(0, outputs)

    def scan(self, key: StateKey, scan: Scan) -> Tensor:
        """One scan for each batch of spans of similar length, a level of the tree at a time."""
        levels, sources, outputs = self._scan_plan(scan.v.device)
        sizes = [count * length for level in levels for count, length, _ in level]
        parts = zip(*(with_zero(each).index_select(0, sources).split(sizes) for each in scan.inputs), strict=True)
        results, forks = [], None
        for level in levels:
            states = []
            for count, length, parents in level:
                inputs = (each.unflatten(0, (count, length)) for each in next(parts))
                out, last = scan.chunked(*inputs, None if forks is None else forks.index_select(0, parents))
                results.append(out.flatten(0, 1))
                states += [] if level is levels[-1] else [last]
            forks = torch.cat(states) if states else None
        return torch.cat(results).index_select(0, outputs)

    def _with_context(self, context: int, device: torch.device) -> tuple[Tensor, Tensor]:
        """The token at each place of the longer row, and each token's place in it."""
        sources = []
        for prefix, own in zip(self._tree.prefixes, self._tree.own, strict=True):
            before = [row for rows in last_rows(prefix, context) for row in rows]
            sources += [np.array([self._tokens] * (context - len(before)) + before + list(own))] if own else []
        outputs = np.concatenate([np.arange(len(each)) >= context for each in sources]).nonzero()[0]
        return upload(np.concatenate(sources), device), upload(outputs, device)

    def _levels(self) -> list[list[Span]]:
        """The tree's rows, cut wherever a branch needs a state. A span's `state` is the row before it, or -1."""
        tree, levels = self._tree, list[list[Span]]()
        parents = {own.start: tree.parent(sequence) for sequence, own in enumerate(tree.own) if own}
        cuts = sorted({*parents, *(parent + 1 for parent in parents.values()), self._tokens})
        level_after = {-1: 0}  # by a span's last row
        for first, end in itertools.pairwise(cuts):
            level = level_after[parent := parents.get(first, first - 1)]
            levels += [[]] if level == len(levels) else []
            levels[level].append(Span(first, end - first, parent))
            level_after[end - 1] = level + 1
        return levels

    def _plan_scans(self, device: torch.device) -> tuple[list[list[tuple[int, int, Tensor]]], Tensor, Tensor]:
        """Each level's batches, the token at each of their places, and each token's place.

        A batch is its number of spans, their padded length, and the index of each one's state in the level before.
        """
        levels, rows, index_of = [], [], {-1: 0}
        for batches in map(of_similar_length, self._levels()):
            rows += [padded_places(batch, self._tokens).flatten() for batch in batches]
            parents = [upload([index_of[span.state] for span in batch], device) for batch in batches]
            levels.append([(len(x), x[-1].length, own) for x, own in zip(batches, parents, strict=True)])
            index_of = {span.first + span.length - 1: at for at, span in enumerate(itertools.chain(*batches))}
        sources = np.concatenate(rows)
        return levels, upload(sources, device), upload(sources.argsort()[: self._tokens], device)


class TrialRecurrence(PackedRecurrence):
    """Records the states that a model has."""

    def __init__(self, tree: PrefixTree) -> None:
        super().__init__(tree)
        self.shapes: StateShapes = {}

    def convolve(self, key: StateKey, convolution: Convolution) -> Tensor:
        self._record(key, convolution.state_shape)
        return super().convolve(key, convolution)

    def scan(self, key: StateKey, scan: Scan) -> Tensor:
        self._record(key, scan.state_shape)
        return super().scan(key, scan)

    def _record(self, key: StateKey, shape: tuple[int, ...]) -> None:
        if key in self.shapes:
            raise TrialFailed(f"layer {key[0]} uses its {key[1]} more than once")
        self.shapes[key] = shape


class SingleRecurrence:
    """The row is one sequence."""

    def convolve(self, key: StateKey, convolution: Convolution) -> Tensor:
        return convolution.whole(convolution.x)

    def scan(self, key: StateKey, scan: Scan) -> Tensor:
        return scan.chunked(*(each[None] for each in scan.inputs), None)[0][0]


def with_zero(tokens: Tensor) -> Tensor:
    """`tokens`, followed by one whose values are zero. Padding points at it."""
    return F.pad(tokens, (0, 0) * (tokens.ndim - 1) + (0, 1))


def of_similar_length(spans: list[Span]) -> list[list[Span]]:
    """Batches, each ordered by length. Padding adds at most a quarter to a span's whole chunks."""
    batches: list[list[Span]] = []
    for span in sorted(spans, key=lambda span: span.length):
        similar = batches and -(-span.length // CHUNK) <= 1.25 * -(-batches[-1][0].length // CHUNK)
        if not similar or len(batches[-1]) == _MOST_SPANS:
            batches.append([])
        batches[-1].append(span)
    return batches


def padded_places(batch: list[Span], padding: int) -> np.ndarray:
    """[spans, the longest's length]: each token's place in the row, and `padding` past a span's end."""
    firsts, lengths, _ = np.array(batch).T[:, :, None]
    offsets = np.arange(lengths.max())
    return np.where(offsets < lengths, firsts + offsets, padding)
