"""Convolutions and scans over packed trees: a prompt is computed once, and each completion starts from its state."""

import functools
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from realsys.models.chunked_scans import CHUNK, PIECE_TOKENS
from realsys.models.cuda.transfer import upload
from realsys.models.recurrent import Convolution, Scan, StateKey, StateShapes
from realsys.models.trial import TrialFailed

_MOST_SPANS = PIECE_TOKENS // CHUNK  # in a batch; a scan makes several copies of each one's state


class Span(NamedTuple):
    """Consecutive tokens of one sequence, by their place in a row."""

    first: int
    length: int
    state: int  # which state the span continues


class PackedRecurrence:
    """For each tree in the row, `lengths` has the length of its prompt, and then of each completion."""

    def __init__(self, lengths: list[list[int]]) -> None:
        self._prompts: list[Span] = []  # a span's state is the number of its tree
        self._completions: list[Span] = []
        self._tokens = 0
        for tree, spans in enumerate(lengths):
            for index, length in enumerate(spans):
                if length:
                    (self._completions if index else self._prompts).append(Span(self._tokens, length, tree))
                self._tokens += length
        self._context_indices = functools.cache(self._with_context)
        self._scan_plan = functools.cache(self._plan_scans)

    def convolve(self, key: StateKey, convolution: Convolution) -> Tensor:
        """One convolution over a longer row, in which each span follows the inputs that precede it in its sequence."""
        sources, outputs = self._context_indices(convolution.state_shape[0], convolution.x.device)
        return convolution.whole(with_zero(convolution.x).index_select(0, sources)).index_select(0, outputs)

    def scan(self, key: StateKey, scan: Scan) -> Tensor:
        """One scan for each batch of prompts of similar length, and then the same for completions."""
        prompts, completions, sources, outputs = self._scan_plan(scan.v.device)
        sizes = [count * length for count, length, _ in prompts + completions]
        parts = zip(*(with_zero(each).index_select(0, sources).split(sizes) for each in scan.inputs), strict=True)
        results, states = [], []
        for count, length, _ in prompts:
            out, last = scan.chunked(*(each.unflatten(0, (count, length)) for each in next(parts)), None)
            results.append(out.flatten(0, 1))
            states.append(last)
        forks = torch.cat(states)
        for count, length, parents in completions:
            inputs = (each.unflatten(0, (count, length)) for each in next(parts))
            results.append(scan.chunked(*inputs, forks.index_select(0, parents))[0].flatten(0, 1))
        return torch.cat(results).index_select(0, outputs)

    def _with_context(self, context: int, device: torch.device) -> tuple[Tensor, Tensor]:
        """The token at each place of the longer row, and each token's place in it."""
        sources, zeros = [], np.full(context, self._tokens)
        for span in sorted(self._prompts + self._completions):
            prompt = self._prompts[span.state]
            end = prompt.first + prompt.length
            before = np.arange(max(prompt.first, end - context), end) if span != prompt else zeros[:0]
            sources.append(np.concatenate([zeros[len(before) :], before, span.first + np.arange(span.length)]))
        outputs = np.concatenate([np.arange(len(each)) >= context for each in sources]).nonzero()[0]
        return upload(np.concatenate(sources), device), upload(outputs, device)

    def _plan_scans(self, device: torch.device) -> tuple[list, list, Tensor, Tensor]:
        """The batches of prompts and of completions, the token at each of their places, and each token's place.

        A batch is its number of spans, their padded length, and the index of each one's prompt among the states.
        """
        prompts, completions = of_similar_length(self._prompts), of_similar_length(self._completions)
        order = {span.state: index for index, span in enumerate(span for batch in prompts for span in batch)}
        batches, rows = [], []
        for batch in prompts + completions:
            rows.append(padded_places(batch, self._tokens).flatten())
            batches.append((len(batch), batch[-1].length, upload([order[span.state] for span in batch], device)))
        sources = np.concatenate(rows)
        outputs = sources.argsort()[: self._tokens]
        return batches[: len(prompts)], batches[len(prompts) :], upload(sources, device), upload(outputs, device)


class TrialRecurrence(PackedRecurrence):
    """Records the states that a model has."""

    def __init__(self, lengths: list[list[int]]) -> None:
        super().__init__(lengths)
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
