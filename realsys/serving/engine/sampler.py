"""From logits to tokens and their log-probabilities, for a whole batch at once and without waiting for the device.

A log-probability is taken where SGLang takes it: after penalties, guidance and temperature, and before top-k, top-p
and min-p. A sequence that asks for its sampling mask gets the one after them, which is what training needs.
"""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from realsys.models.cuda.graphs import Graphs, bucket
from realsys.models.cuda.transfer import Download, upload
from realsys.serving.engine.draws import invert, mixed_seed, uniform
from realsys.serving.engine.logit_rules import (
    CUTOFFS,
    IN_ANSWER,
    PENALTIES,
    Cutoffs,
    Penalties,
    token_history,
    values_in,
)
from realsys.serving.engine.sequence import MAX_TOP_LOGPROBS, Sequence
from realsys.serving.engine.truncation import choose_thresholds, thresholds_by_sorting
from realsys.serving.guidance import forbid

# The columns of a row of settings. The draw comes last, since it is new at each step.
SLOT, TEMPERATURE, TOP_K, TOP_P, FIRST_RULE = range(5)
RULES = PENALTIES | CUTOFFS
DRAW = FIRST_RULE + len(RULES)
MAX_MASK_TOKENS = 256  # a larger sampling mask is not listed, and the trainer truncates its own logits instead


class Features(NamedTuple):
    """The optional passes over the logits. A batch pays only for those that one of its sequences needs."""

    penalties: bool = False
    edits: bool = False  # a logit bias, or stop tokens that may not come yet
    guidance: bool = False
    temperature: bool = False
    greedy: bool = False
    truncation: bool = False  # top-k or top-p
    cutoffs: bool = False
    top_logprobs: bool = False
    mask: bool = False

    @classmethod
    def of(cls, sequence: Sequence) -> "Features":
        return cls(
            penalties=values_in(sequence, PENALTIES) != PENALTIES,
            edits=bool(sequence.logit_bias or (sequence.too_short and sequence.stop_ids)),
            guidance=sequence.guide is not None,
            temperature=sequence.temperature not in (0, 1),
            greedy=sequence.temperature == 0,
            truncation=bool(sequence.top_k or sequence.top_p < 1),
            cutoffs=values_in(sequence, CUTOFFS) != CUTOFFS,
            top_logprobs=bool(sequence.top_logprobs),
            mask=sequence.wants_mask,
        )


class Drawn(NamedTuple):
    """A batch's results. Each list has an entry for each sequence."""

    tokens: list[int]
    logprobs: list[float]
    # [sequences, the most that one asked for] of (token, logprob). Python objects would cost too much host time.
    top: np.ndarray
    masks: np.ndarray | None  # a row of `Sampler._masks` for each

    def mask(self, row: int) -> tuple[float, list[int] | None]:
        """The log of the mass that truncation kept, and the tokens that it kept, unless those are too many."""
        assert self.masks is not None
        log_mass, count = self.masks[row, :2].tolist()
        return log_mass, self.masks[row, 2 : 2 + int(count)].astype(int).tolist() if count <= MAX_MASK_TOKENS else None


class Sampler:
    """Each running sequence's sampling state is stored at its `slot`, which is below `slots`."""

    def __init__(self, slots: int, vocabulary: int, graphs: Graphs) -> None:
        self._graphs, self._vocabulary, self._padding_slot, device = graphs, vocabulary, slots, graphs.device
        self._settings = np.zeros((slots + 1, DRAW + 1))
        self._settings[slots, :DRAW] = slots, 1, vocabulary, 1, *RULES.values()
        self._features = np.zeros((slots + 1, len(Features._fields)), dtype=bool)
        self._seeds = np.zeros(slots + 1, dtype=np.uint64)
        self._top_count = min(MAX_TOP_LOGPROBS, vocabulary)
        self._thresholds = choose_thresholds(vocabulary, device)
        self._history = torch.empty(slots + 1, vocabulary, dtype=torch.int32, device=device)
        # Each row has the token, its log-probability, and then the top tokens and theirs.
        self._results = torch.zeros(bucket(slots), 2 + 2 * self._top_count, dtype=torch.float64, device=device)
        # Each row has the log of the mass that was kept, the number of tokens kept, and the likeliest tokens.
        self._masks = torch.zeros(bucket(slots), 2 + min(MAX_MASK_TOKENS, vocabulary), device=device)
        # The next pass reads its input from here, so that it can be queued before the host has seen the token.
        self.last_tokens = torch.zeros(slots + 1, dtype=torch.int32, device=device)

    def add(self, sequence: Sequence) -> None:
        slot, features = sequence.slot, Features.of(sequence)
        top_k = min(sequence.top_k or self._vocabulary, self._vocabulary)
        rules = values_in(sequence, RULES).values()
        self._settings[slot, :DRAW] = slot, sequence.temperature, top_k, sequence.top_p, *rules
        self._features[slot], self._seeds[slot] = features, mixed_seed(sequence.seed)
        if features.penalties:
            history = token_history(sequence.prompt, sequence.answer, self._vocabulary)
            self._history[slot] = upload(history, self._graphs.device)

    def sample(
        self, states: Tensor, head: Callable[[Tensor], Tensor], sequences: list[Sequence]
    ) -> Callable[[], Drawn]:
        """Queue a token for each sequence. Returns a function that waits for them.

        `head(states)` must give float32 logits, which are then changed.
        """
        count = len(sequences)
        rows = bucket(count) if self._graphs.enabled else count
        slots, lengths = np.full(rows, self._padding_slot), np.zeros(rows, dtype=np.uint64)
        slots[:count] = [each.slot for each in sequences]
        lengths[:count] = [each.length for each in sequences]
        settings, features = self._settings[slots], Features(*self._features[slots].any(0).tolist())
        settings[:, DRAW] = uniform(self._seeds[slots], lengths)
        inputs = [F.pad(states, (0, 0, 0, rows - count)) if rows > count else states, settings]
        inputs += [self._edits(sequences)] if features.edits else []
        inputs += [self._allowed(sequences, rows)] if features.guidance else []
        # Sorting syncs with the host, so a CUDA graph can't capture it.
        syncs = features.truncation and self._thresholds is thresholds_by_sorting
        self._graphs.run(None if syncs else features, functools.partial(self._draw, features, head), *inputs)
        masks = Download(self._masks[:count]) if features.mask else None
        wanted = max(each.top_logprobs for each in sequences) if features.top_logprobs else 0
        return functools.partial(self._read, Download(self._results[:count]), masks, wanted)

    def capture_largest(self, state: Tensor, head: Callable[[Tensor], Tensor]) -> None:
        """Capture the largest graph before any sequence runs, so that later graphs fit in its memory pool."""
        sequence = Sequence([0], 1, min_p=0.1, repetition_penalty=1.2, top_logprobs=1, wants_mask=True, slot=0)
        self.add(sequence)
        self.sample(state.expand(self._padding_slot, -1), head, [sequence] * self._padding_slot)

    def _edits(self, sequences: list[Sequence]) -> np.ndarray:
        """What to add to single logits: a row of flat indices, and a row of amounts."""
        edits: list[tuple[int, float]] = []
        for row, sequence in enumerate(sequences):
            first = row * self._vocabulary
            edits += [(first + token, bias) for token, bias in sequence.logit_bias.items()]
            if sequence.too_short and not (sequence.guide and sequence.guide.complete):
                edits += [(first + token, -math.inf) for token in sequence.stop_ids if token < self._vocabulary]
        # Padded to a power of two, to limit the number of graphs.
        padded = np.zeros((max(1024, 1 << len(edits).bit_length()), 2))
        padded[: len(edits)] = edits or 0
        return padded.T.copy()

    def _allowed(self, sequences: list[Sequence], rows: int) -> np.ndarray:
        """The guidance bitmask: for each row, one bit per token that says whether it is allowed."""
        allowed = np.full((rows, -(-self._vocabulary // 8)), 255, dtype=np.uint8)
        for row, sequence in enumerate(sequences):
            if sequence.guide and not sequence.finish:
                allowed[row] = sequence.guide.allowed_bits(self._vocabulary)
        return allowed

    def _draw(
        self, features: Features, head: Callable[[Tensor], Tensor], states: Tensor, settings: Tensor, *extras: Tensor
    ) -> None:
        """All of the sampler's work on the device. Nothing here syncs with the host, so a CUDA graph can capture it."""
        slots, columns = settings[:, SLOT].long(), settings.float().split(1, 1)
        logits, results = head(states), self._results[: len(states)]
        rules: dict[str, Any] = dict(zip(RULES, columns[FIRST_RULE:DRAW], strict=True))
        if features.penalties:
            Penalties(**{name: rules[name] for name in PENALTIES}).penalise(logits, self._history[slots])
        if features.edits:
            logits.view(-1).index_add_(0, extras[0][0].long(), extras[0][1].float())
        if features.guidance:
            forbid(logits, extras[-1])
        greedy = columns[TEMPERATURE] == 0
        if features.temperature:
            logits /= columns[TEMPERATURE].masked_fill(greedy, 1)
        probabilities = logits.softmax(-1)
        if features.top_logprobs:
            values, top_tokens = logits.topk(self._top_count)
            # Computed relative to the best token, since the others' probabilities may have underflowed. Clamped, since
            # JSON has no infinity.
            top_logprobs = values - values[:, :1] + probabilities.gather(1, top_tokens[:, :1]).log()
            results[:, 2:] = torch.cat([top_tokens.double(), top_logprobs.clamp(min=-9999).double()], 1)
        limits = []  # all from the untruncated probabilities, as in the trainer
        if features.truncation:
            limits.append(self._thresholds(probabilities, columns[TOP_K], columns[TOP_P]))
        if features.cutoffs:
            limits.append(Cutoffs(**{name: rules[name] for name in CUTOFFS}).lowest_kept(probabilities))
        for lowest in limits:
            probabilities.masked_fill_(probabilities < lowest, 0)
        if features.mask:
            likeliest = probabilities.topk(self._masks.shape[1] - 2).indices
            log_mass, count = probabilities.sum(-1, keepdim=True).log(), probabilities.count_nonzero(-1)[:, None]
            self._masks[: len(states)] = torch.cat([log_mass, count.float(), likeliest.float()], 1)
        tokens = invert(probabilities, settings[:, DRAW, None])
        if features.greedy:
            tokens = torch.where(greedy, logits.argmax(-1, keepdim=True), tokens)
        results[:, :2] = torch.cat([tokens.double(), probabilities.gather(1, tokens).log().double()], 1)
        self.last_tokens.index_copy_(0, slots, tokens[:, 0].int())
        if features.penalties:
            places = slots * self._vocabulary + tokens[:, 0]
            self._history.view(-1).index_add_(0, places, torch.full_like(places, IN_ANSWER, dtype=torch.int32))

    def _read(self, download: Download, masks: Download | None, wanted: int) -> Drawn:
        """`wanted` is the most top log-probabilities that a sequence has asked for."""
        results = download.wait().numpy()
        wanted = min(wanted, self._top_count)
        top = np.empty((len(results), wanted), dtype=[("token", np.int64), ("logprob", np.float64)])
        top["token"], top["logprob"] = results[:, 2:][:, :wanted], results[:, 2 + self._top_count :][:, :wanted]
        tokens, logprobs = results[:, 0].astype(int).tolist(), results[:, 1].tolist()
        return Drawn(tokens, logprobs, top, masks.wait().numpy() if masks else None)
