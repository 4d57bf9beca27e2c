"""Replays the sampler's logit processing ("shaping") in the trainer: penalties, guidance, min length, truncation."""

import bisect
import functools
import json
import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from realsys.config import Sampling
from realsys.models.cuda.transfer import upload
from realsys.models.loading import vocabulary_size
from realsys.models.tokenizer import end_tokens, load_tokenizer
from realsys.protocol import ShapedSpan
from realsys.rollout.episode import Sample
from realsys.serving.engine.logit_rules import (
    CUTOFFS,
    IN_ANSWER,
    PENALTIES,
    Cutoffs,
    Penalties,
    token_history,
    values_in,
)
from realsys.serving.engine.truncation import choose_thresholds
from realsys.serving.guidance import Guides, forbid


class SamplerRules:
    """The vocabulary, end tokens and grammars of the model in `folder`. The tokenizer is loaded on first use."""

    def __init__(self, folder: str, model: Any, device: torch.device) -> None:
        self.vocabulary, self.device = vocabulary_size(model), device
        self._folder, self._generation_config = folder, model.generation_config

    @functools.cached_property
    def _tokenizer(self) -> Any:
        return load_tokenizer(self._folder)

    @functools.cached_property
    def end_tokens(self) -> frozenset[int]:
        return end_tokens(self._folder, self._tokenizer, self._generation_config)

    @functools.cached_property
    def guides(self) -> Guides:
        return Guides(self._tokenizer, self.vocabulary, self.end_tokens)

    @functools.cached_property
    def thresholds(self) -> Any:
        return choose_thresholds(self.vocabulary, self.device)


class Shaping:
    """The shaping of one micro-batch. Its rows are the tokens that have a loss, in the order of `samples`."""

    def __init__(self, samples: list[Sample], rules: SamplerRules) -> None:
        self._spans: list[tuple[int, _SpanShaper]] = []  # each with its first row
        first = 0
        for sample in samples:
            rows_before = np.cumsum([0, *map(bool, sample.loss_mask)]).tolist()
            self._spans += [
                (first + rows_before[each["start"]], _SpanShaper(sample, each, rules)) for each in sample.shaping
            ]
            first += rows_before[-1]
        # The rows whose recorded log-probability is from before truncation.
        self.recorded_untruncated = np.zeros(first, dtype=bool)
        for row, span in self._spans:
            self.recorded_untruncated[row : row + len(span.tokens)] = span.recorded_untruncated

    def apply(self, logits: Tensor, first_row: int, temperature: float) -> Tensor:
        """The logits as the sampler saw them, for the rows from `first_row` on. Differentiable."""
        parts, sizes, done = [], [], 0
        first = bisect.bisect_right(self._spans, first_row, key=lambda each: each[0] + len(each[1].tokens))
        last = bisect.bisect_left(self._spans, first_row + len(logits), key=lambda each: each[0])
        for row, span in self._spans[first:last]:
            start, end = max(row - first_row, 0), min(row - first_row + len(span.tokens), len(logits))
            parts += [None, (span, start + first_row - row)]
            sizes += [start - done, end - start]
            done = end
        pieces = logits.split([*sizes, len(logits) - done])
        return torch.cat(
            [
                part[0].apply(piece, part[1], temperature) if part else piece / temperature
                for piece, part in zip(pieces, [*parts, None], strict=True)
            ]
        )


class _SpanShaper:
    def __init__(self, sample: Sample, span: ShapedSpan, rules: SamplerRules) -> None:
        self._sample, self._start, self._earlier, self._rules = sample, span["start"], span["earlier"], rules
        self._sampling = Sampling.model_validate(span["sampling"])
        self.tokens = sample.output_ids[span["start"] : span["start"] + span["length"]]
        self._masks = span["masks"] or [None] * len(self.tokens)
        self.recorded_untruncated = self._sampling.truncates and not span["masks"]

    def apply(self, logits: Tensor, first: int, temperature: float) -> Tensor:
        """Shape the logits of the span's tokens from `first` on."""
        sampling, positions = self._sampling, range(first, first + len(logits))
        if sampling.penalises:
            logits = logits.clone()
            Penalties(**values_in(sampling, PENALTIES)).penalise(logits, self._history(positions))
        logits = logits / temperature
        with torch.no_grad():
            dropped = self._dropped(logits.detach(), positions)
        return logits.masked_fill(dropped, -math.inf)

    def _history(self, positions: range) -> Tensor:
        """[tokens, vocabulary]: what the penalties had counted before each token."""
        before, vocabulary = self._sample.prompt_ids + self._sample.output_ids[: self._start], self._rules.vocabulary
        device, drawn = self._rules.device, self.tokens[positions.start : positions.stop - 1]
        added = torch.zeros(len(positions), vocabulary, dtype=torch.int32, device=device)
        added[0] = upload(token_history(before, self._earlier + self.tokens[: positions.start], vocabulary), device)
        added[1:].scatter_(1, upload(drawn, device, torch.long)[:, None], IN_ANSWER)
        return added.cumsum_(0)

    def _dropped(self, logits: Tensor, positions: range) -> Tensor:
        """A mask of the tokens that could not be sampled. If the server recorded the allowed ones, its record wins."""
        device, vocabulary = self._rules.device, self._rules.vocabulary
        masks = self._masks[positions.start : positions.stop]
        listed = [mask is not None for mask in masks]
        if all(listed):
            dropped = torch.ones_like(logits, dtype=torch.bool)
        else:
            dropped = self._by_settings(logits, positions).logical_or_(upload(listed, device)[:, None])
        # The sampled token always stays, although newer weights might have truncated it.
        kept = [
            row * vocabulary + token
            for row, (mask, position) in enumerate(zip(masks, positions, strict=True))
            for token in mask or [self.tokens[position]]
        ]
        return dropped.view(-1).index_fill_(0, upload(kept, device), False).view_as(dropped)

    def _by_settings(self, logits: Tensor, positions: range) -> Tensor:
        """A mask of the tokens that the request's settings rule out. Truncation uses the trainer's own logits."""
        sampling, rules, logits = self._sampling, self._rules, logits.clone()
        guided, too_short = (
            self._guidance[positions.start : positions.stop],
            sampling.min_new_tokens - len(self._earlier),
        )
        if guided:
            forbid(logits, upload(np.stack([allowed for allowed, _ in guided]), rules.device))
        early = [
            row for row, position in enumerate(positions) if position < too_short and not (guided and guided[row][1])
        ]
        if early and not sampling.ignore_eos:
            stops = [token for token in rules.end_tokens | set(sampling.stop_token_ids) if token < rules.vocabulary]
            banned = [row * rules.vocabulary + token for row in early for token in stops]
            logits.view(-1).index_fill_(0, upload(banned, rules.device, torch.long), -math.inf)
        dropped = logits.isneginf()
        if sampling.truncates:
            probabilities = logits.softmax(-1)
            lowest = Cutoffs(**values_in(sampling, CUTOFFS)).lowest_kept(probabilities)
            top_k = torch.full_like(lowest, min(sampling.top_k or rules.vocabulary, rules.vocabulary))
            lowest = lowest.maximum(rules.thresholds(probabilities, top_k, torch.full_like(lowest, sampling.top_p)))
            dropped |= probabilities < lowest
        return dropped

    @functools.cached_property
    def _guidance(self) -> list[tuple[np.ndarray, bool]]:
        """Before each token: a bit for each token that the grammar allowed, and whether only the end could follow."""
        regex, schema = self._sampling.regex, self._sampling.json_schema
        if regex is None and schema is None:
            return []
        guide, states = self._rules.guides.make(regex, json.dumps(schema)), []
        for token in self._earlier:
            guide.advance(token)
        distinct: dict[bytes, np.ndarray] = {}  # share equal masks, which are large: a grammar has few states
        for token in self.tokens:
            allowed = guide.allowed_bits(self._rules.vocabulary)
            states.append((distinct.setdefault(allowed.tobytes(), allowed), guide.complete))
            guide.advance(token)
        return states
