"""The two ways to get the next logits of many sequences: batched over the paged cache, or plainly, one by one."""

import itertools
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from realsys.models.attention import KVShape, causal_attention, hidden_states
from realsys.serving.kv_cache import BLOCK, KVCache, PagedLayout, blocks_for
from realsys.serving.sequence import Sequence

CACHED_PROMPTS = 64
_SCORED_AT_ONCE = 256


@dataclass(eq=False)
class _Prefix:
    """A prompt that is computed once, for every sequence that starts with just these tokens."""

    tokens: tuple[int, ...]
    blocks: list[int]
    last_hidden: Tensor | None = None


@dataclass
class _Seat:
    prefix: _Prefix
    table: list[int]  # the prefix's full blocks, and then the sequence's own
    held: list[int]
    started: bool = False


class PagedRunner:
    def __init__(self, model: Any, shape: KVShape, tokens: int) -> None:
        self._model, self._head = model, model.get_output_embeddings()
        self._cache = KVCache(shape, blocks_for(tokens) + 1, model.dtype, model.device)  # +1: a prompt's last block
        self._prefixes: dict[tuple[int, ...], _Prefix] = {}  # least recently used first
        self._seats: dict[Sequence, _Seat] = {}

    def admit(self, sequence: Sequence) -> int | None:
        """Reserve room for all that the sequence may grow to. Returns the tokens to prefill, or None without room."""
        tokens = (*sequence.prompt, *sequence.output)
        prefix, shared = self._prefixes.pop(tokens, None), len(tokens) // BLOCK
        own = blocks_for(len(sequence.prompt) + sequence.max_new_tokens) - shared
        needed = own + (0 if prefix else blocks_for(len(tokens)))
        while self._prefixes and (self._cache.free < needed or len(self._prefixes) >= CACHED_PROMPTS):
            self._cache.release(self._prefixes.pop(next(iter(self._prefixes))).blocks)
        if prefix:
            self._prefixes[tokens] = prefix
        if self._cache.free < needed:
            return None
        cost = 0 if prefix else len(tokens)
        sequence.cached_tokens = len(sequence.prompt) if prefix else 0
        prefix = self._prefixes[tokens] = prefix or _Prefix(tokens, self._cache.allocate(blocks_for(len(tokens))))
        blocks = self._cache.allocate(own)
        self._seats[sequence] = _Seat(
            prefix, prefix.blocks[:shared] + blocks, self._cache.share(prefix.blocks) + blocks
        )
        return cost

    def release(self, sequence: Sequence) -> None:
        self._cache.release(self._seats.pop(sequence).held)

    def forget_prompts(self) -> None:
        while self._prefixes:
            self._cache.release(self._prefixes.popitem()[1].blocks)

    def next_logits(self, sequences: list[Sequence]) -> Tensor:
        seats = self._seats
        decoding = sorted((each for each in sequences if seats[each].started), key=lambda each: each.length)
        starting = [each for each in sequences if not seats[each].started]
        prefixes = list({seats[each].prefix: None for each in starting if seats[each].prefix.last_hidden is None})
        rows: dict[Sequence, Any] = {}
        if decoding or prefixes:
            ids = [each.output[-1] for each in decoding] + [token for prefix in prefixes for token in prefix.tokens]
            layout = PagedLayout(
                self._cache,
                [(seats[each].table, each.length) for each in decoding],
                [(prefix.blocks, len(prefix.tokens)) for prefix in prefixes],
            )
            hidden = hidden_states(self._model, ids, layout.positions, layout)
            rows.update(zip(decoding, hidden[: len(decoding)], strict=True))
            ends = itertools.accumulate(len(prefix.tokens) for prefix in prefixes)
            for prefix, end in zip(prefixes, ends, strict=True):
                prefix.last_hidden = hidden[len(decoding) + end - 1].clone()
        for each in starting:
            seats[each].started, rows[each] = True, seats[each].prefix.last_hidden
        # A prompt's last block, if it has room left, is about to be written: each sequence takes its own copy.
        if tails := [(seats[each], each.length // BLOCK) for each in starting if each.length % BLOCK]:
            self._cache.copy([seat.prefix.blocks[i] for seat, i in tails], [seat.table[i] for seat, i in tails])
        return self._head(torch.stack([rows[each] for each in sequences]))

    def score(self, ids: list[int]) -> list[float]:
        """The log-probability of each token after the first. It needs no room in the cache, so it never waits."""
        hidden = hidden_states(self._model, ids, list(range(len(ids))), _Alone())
        return _chosen(map(self._head, hidden[:-1].split(_SCORED_AT_ONCE)), ids[1:])


class PlainRunner:
    """For architectures that the fast path can't run exactly. Each sequence has transformers' own cache."""

    def __init__(self, model: Any) -> None:
        self._model = model
        self._caches: dict[Sequence, dict[str, Any]] = {}

    def admit(self, sequence: Sequence) -> int | None:
        self._caches[sequence] = {}
        return sequence.length

    def release(self, sequence: Sequence) -> None:
        del self._caches[sequence]

    def forget_prompts(self) -> None:
        """None are kept."""

    def next_logits(self, sequences: list[Sequence]) -> Tensor:
        rows = []
        for sequence in sequences:
            cache = self._caches[sequence]
            ids = sequence.output[-1:] if cache else sequence.prompt + sequence.output
            out = self._model(input_ids=torch.tensor([ids], device=self._model.device), use_cache=True, **cache)
            # Its name depends on the model and on the release of transformers.
            cache.update(item for item in out.items() if item[0] in ("cache", "past_key_values", "cache_params"))
            rows.append(out.logits[0, -1])
        return torch.stack(rows)

    def score(self, ids: list[int]) -> list[float]:
        logits = self._model(input_ids=torch.tensor([ids], device=self._model.device), use_cache=False).logits[0]
        return _chosen(logits[:-1].split(_SCORED_AT_ONCE), ids[1:])


class _Alone:
    def attend(self, layer: int, q: Tensor, k: Tensor, v: Tensor, scale: float | None, window: int | None) -> Tensor:
        return causal_attention(q, k, v, scale, window)


def _chosen(logits: Iterable[Tensor], targets: list[int]) -> list[float]:
    found: list[float] = []
    for chunk in logits:
        ids = torch.tensor(targets[len(found) : len(found) + len(chunk)], dtype=torch.long, device=chunk.device)
        found += chunk.float().log_softmax(-1).gather(1, ids[:, None]).flatten().tolist()
    return found
