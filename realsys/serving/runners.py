"""The two ways to get the next logits of many sequences: batched over the paged cache, or plainly, one by one."""

import itertools
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from realsys.models.attention import KVShape, causal_attention, hidden_states
from realsys.models.vision import Images, embed
from realsys.serving.kv_cache import BLOCK, KVCache, PagedLayout, blocks_for
from realsys.serving.prefix_cache import PrefixCache
from realsys.serving.sequence import Sequence

CACHED_PROMPTS = 64
_SCORED_AT_ONCE = 256


@dataclass(eq=False)
class _Prefix:
    """A prompt that is computed once, for every sequence that starts with just these tokens."""

    tokens: tuple[int, ...]
    salt: str
    blocks: list[int]
    start: int  # its tokens before this were in the prefix cache
    era: int
    embeddings: Tensor | None = None  # from `start` on, while a prompt with images waits for its pass
    last_hidden: Tensor | None = None


@dataclass
class _Seat:
    prefix: _Prefix
    table: list[int]  # the prefix's full blocks, and then the sequence's own
    held: list[int]
    started: bool = False


class PagedRunner:
    def __init__(self, model: Any, shape: KVShape, tokens: int, device: torch.device) -> None:
        self._model, self._head = model, model.get_output_embeddings()
        self._cache = KVCache(shape, blocks_for(tokens) + 1, model.dtype, device)  # +1: a prompt's last block
        self._known = PrefixCache(self._cache)
        self._prefixes: dict[tuple[str, tuple[int, ...]], _Prefix] = {}  # least recently used first
        self._seats: dict[Sequence, _Seat] = {}
        self._era = 0  # what was computed in an earlier one, by other weights, must not be cached

    def admit(self, sequence: Sequence) -> int | None:
        """Reserve room for all that the sequence may grow to. Returns the tokens to prefill, or None without room."""
        tokens = (*sequence.prompt, *sequence.output)
        key = (f"{sequence.images.digest if sequence.images else ''}/{sequence.salt}", tokens)
        prefix, shared = self._prefixes.pop(key, None), len(tokens) // BLOCK
        own = blocks_for(len(sequence.prompt) + sequence.max_new_tokens) - shared
        # The last token is always computed, since its hidden state is not cached.
        known = [] if prefix else self._cache.share(self._known.match(key[0], tokens[:-1]))
        fresh = 0 if prefix else blocks_for(len(tokens)) - len(known)
        fits = self._make_room(own + fresh)
        if prefix:
            self._prefixes[key] = prefix
        try:
            if not fits:
                return None
            cached = len(tokens) if prefix else len(known) * BLOCK
            if prefix is None:
                seen = self._embed(sequence, cached) if sequence.images else None
                blocks = self._cache.share(known) + self._cache.allocate(fresh)
                prefix = self._prefixes[key] = _Prefix(tokens, key[0], blocks, cached, self._era, seen)
        finally:
            self._cache.release(known)
        sequence.cached_tokens = min(cached, len(sequence.prompt))
        blocks = self._cache.allocate(own)
        self._seats[sequence] = _Seat(
            prefix, prefix.blocks[:shared] + blocks, self._cache.share(prefix.blocks) + blocks
        )
        return len(tokens) - cached

    def release(self, sequence: Sequence) -> None:
        seat = self._seats.pop(sequence)
        if seat.started and seat.prefix.era == self._era:  # its next turn will begin with these
            self._known.add(seat.prefix.salt, (*sequence.prompt, *sequence.output)[:-1], seat.table)
        self._cache.release(seat.held)

    def forget_prompts(self) -> None:
        self._era += 1
        while self._prefixes:
            self._cache.release(self._prefixes.popitem()[1].blocks)
        while self._known.evict():
            pass

    def next_logits(self, sequences: list[Sequence]) -> Tensor:
        seats = self._seats
        decoding = sorted((each for each in sequences if seats[each].started), key=lambda each: each.length)
        starting = [each for each in sequences if not seats[each].started]
        prefixes = list({seats[each].prefix: None for each in starting if seats[each].prefix.last_hidden is None})
        rows: dict[Sequence, Any] = {}
        if decoding or prefixes:
            ids = [each.output[-1] for each in decoding]
            ids += [token for prefix in prefixes for token in prefix.tokens[prefix.start :]]
            layout = PagedLayout(
                self._cache,
                [(seats[each].table, each.length) for each in decoding],
                [(prefix.blocks, prefix.start, len(prefix.tokens)) for prefix in prefixes],
            )
            sizes = (len(prefix.tokens) - prefix.start for prefix in prefixes)
            bounds = list(itertools.pairwise(itertools.accumulate(sizes, initial=len(decoding))))
            given = {
                start: prefix.embeddings
                for prefix, (start, _) in zip(prefixes, bounds, strict=True)
                if prefix.embeddings is not None
            }
            hidden = hidden_states(self._model, ids, layout.positions, layout, given)
            rows.update(zip(decoding, hidden[: len(decoding)], strict=True))
            for prefix, (_, end) in zip(prefixes, bounds, strict=True):
                prefix.last_hidden, prefix.embeddings = hidden[end - 1].clone(), None
                self._known.add(prefix.salt, prefix.tokens, prefix.blocks)
        for each in starting:
            seats[each].started, rows[each] = True, seats[each].prefix.last_hidden
        # A prompt's last block, if it has room left, is about to be written: each sequence takes its own copy.
        if tails := [(seats[each], each.length // BLOCK) for each in starting if each.length % BLOCK]:
            self._cache.copy([seat.prefix.blocks[i] for seat, i in tails], [seat.table[i] for seat, i in tails])
        return self._head(torch.stack([rows[each] for each in sequences]))

    def score(self, ids: list[int], images: Images | None = None) -> list[float]:
        """The log-probability of each token after the first. It needs no room in the cache, so it never waits."""
        given = {0: embed(self._model, ids, images)} if images else {}
        hidden = hidden_states(self._model, ids, list(range(len(ids))), _Alone(), given)
        return _chosen(map(self._head, hidden[:-1].split(_SCORED_AT_ONCE)), ids[1:])

    def _make_room(self, blocks: int) -> bool:
        while self._prefixes and (self._cache.free < blocks or len(self._prefixes) >= CACHED_PROMPTS):
            self._cache.release(self._prefixes.pop(next(iter(self._prefixes))).blocks)
        while self._cache.free < blocks and self._known.evict():
            pass
        return self._cache.free >= blocks

    def _embed(self, sequence: Sequence, start: int) -> Tensor | None:
        assert sequence.images
        if self._model.config.image_token_id not in sequence.prompt[start:]:
            return None
        return embed(self._model, sequence.prompt, sequence.images)[start:]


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
            extra = cache or self._pixels(sequence.images)
            out = self._model(input_ids=torch.tensor([ids], device=self._model.device), use_cache=True, **extra)
            # Its name depends on the model and on the release of transformers.
            cache.update(item for item in out.items() if item[0] in ("cache", "past_key_values", "cache_params"))
            rows.append(out.logits[0, -1])
        return torch.stack(rows)

    def score(self, ids: list[int], images: Images | None = None) -> list[float]:
        row = torch.tensor([ids], device=self._model.device)
        logits = self._model(input_ids=row, use_cache=False, **self._pixels(images)).logits[0]
        return _chosen(logits[:-1].split(_SCORED_AT_ONCE), ids[1:])

    def _pixels(self, images: Images | None) -> dict[str, Tensor]:
        return images.inputs_for(self._model) if images else {}


class _Alone:
    def attend(self, layer: int, q: Tensor, k: Tensor, v: Tensor, scale: float | None, window: int | None) -> Tensor:
        return causal_attention(q, k, v, scale, window)


def _chosen(logits: Iterable[Tensor], targets: list[int]) -> list[float]:
    found: list[float] = []
    for chunk in logits:
        ids = torch.tensor(targets[len(found) : len(found) + len(chunk)], dtype=torch.long, device=chunk.device)
        found += chunk.float().log_softmax(-1).gather(1, ids[:, None]).flatten().tolist()
    return found
