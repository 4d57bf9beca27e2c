"""The two ways to get the next logits of many sequences: batched over the paged cache, or plainly, one by one."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from realsys.models.vision import embed
from realsys.serving.engine.kv_cache import BLOCK, KVCache, blocks_for
from realsys.serving.engine.layout import PagedLayout
from realsys.serving.engine.prefix_cache import PrefixCache
from realsys.serving.engine.replica import Replica
from realsys.serving.sequence import Sequence

CACHED_PROMPTS = 64


@dataclass(eq=False)
class _Prefix:
    """A prompt that is computed and held once, for every sequence that starts with just these tokens."""

    tokens: tuple[int, ...]
    salt: str
    blocks: list[int]
    done: int  # of its tokens, those that are in the cache
    era: int
    embeddings: Tensor | None = None  # from `done` on, for a prompt with images
    last_hidden: Tensor | None = None

    @property
    def left(self) -> int:
        return len(self.tokens) - self.done


@dataclass
class _Seat:
    prefix: _Prefix
    table: list[int]  # the prefix's full blocks, and then the sequence's own
    held: list[int]
    started: bool = False


class PagedRunner:
    def __init__(self, cache: KVCache) -> None:
        self._cache, self._known = cache, PrefixCache(cache)
        self._prefixes: dict[tuple[str, tuple[int, ...]], _Prefix] = {}  # least recently used first
        self._seats: dict[Sequence, _Seat] = {}
        self._era = 0  # what was computed in an earlier one, by other weights, must not be cached

    @property
    def backlog(self) -> int:
        """The tokens of admitted prompts that are still to be computed."""
        return sum(prefix.left for prefix in {seat.prefix for seat in self._seats.values()})

    def admit(self, replica: Replica, sequence: Sequence) -> int | None:
        """Take room for the prompt and one token. Returns the tokens to prefill, or None without room."""
        tokens = (*sequence.prompt, *sequence.output)
        key = (f"{sequence.images.digest if sequence.images else ''}/{sequence.salt}", tokens)
        prefix, shared = self._prefixes.pop(key, None), len(tokens) // BLOCK
        # The last token is always computed, since its hidden state is not cached.
        known = [] if prefix else self._cache.share(self._known.match(key[0], tokens[:-1]))
        fresh = 0 if prefix else blocks_for(len(tokens)) - len(known)
        # With a block to spare for each of the others, or their next tokens would preempt this one at once.
        fits = self._make_room(fresh + 1 + len(self._seats))
        if prefix:
            self._prefixes[key] = prefix
        try:
            if not fits:
                return None
            cached = len(tokens) if prefix else len(known) * BLOCK
            if prefix is None:
                seen = _embed(replica.model, sequence, cached)
                blocks = self._cache.share(known) + self._cache.allocate(fresh)
                prefix = self._prefixes[key] = _Prefix(tokens, key[0], blocks, cached, self._era, seen)
        finally:
            self._cache.release(known)
        if not sequence.admitted:
            sequence.cached_tokens = min(cached, len(sequence.prompt))
        own = self._cache.allocate(1)
        self._seats[sequence] = _Seat(prefix, prefix.blocks[:shared] + own, self._cache.share(prefix.blocks) + own)
        return len(tokens) - cached

    def grow(self, sequence: Sequence) -> bool:
        """Take room for the sequence's last token, if it needs any. Returns whether there was."""
        seat = self._seats[sequence]
        if sequence.length > len(seat.table) * BLOCK:
            if not self._make_room(1):
                return False
            seat.table += self._cache.allocate(1)
            seat.held.append(seat.table[-1])
        return True

    def started(self, sequence: Sequence) -> bool:
        return self._seats[sequence].started

    def release(self, sequence: Sequence) -> None:
        seat = self._seats.pop(sequence)
        if seat.started and seat.prefix.era == self._era:  # its next turn, or its return, will begin with these
            self._known.add(seat.prefix.salt, (*sequence.prompt, *sequence.output)[:-1], seat.table)
        self._cache.release(seat.held)

    def forget_prompts(self) -> None:
        self._era += 1
        while self._prefixes:
            self._cache.release(self._prefixes.popitem()[1].blocks)
        while self._known.evict():
            pass

    def next_logits(self, replica: Replica, sequences: list[Sequence], prefill: int) -> tuple[list[Sequence], Tensor]:
        """One pass, with at most `prefill` tokens of prompts. Those whose prompt is not yet whole have no logits."""
        seats = self._seats
        decoding = sorted((each for each in sequences if seats[each].started), key=lambda each: each.length)
        chunks = {}
        for prefix in dict.fromkeys(seats[each].prefix for each in sequences):
            if size := min(prefix.left, prefill):
                chunks[prefix], prefill = size, prefill - size
        hidden = [self._pass(replica, decoding, chunks)] if decoding or chunks else []
        starting = [each for each in sequences if not seats[each].started and not seats[each].prefix.left]
        hidden += [self._start(each) for each in starting]
        return decoding + starting, replica.model.get_output_embeddings()(torch.cat(hidden))

    def _pass(self, replica: Replica, decoding: list[Sequence], chunks: dict[_Prefix, int]) -> Tensor:
        """Returns the hidden states of `decoding`."""
        ids, given = [each.output[-1] for each in decoding], {}
        for prefix, size in chunks.items():
            if prefix.embeddings is not None:
                given[len(ids)] = prefix.embeddings[:size]
            ids += prefix.tokens[prefix.done : prefix.done + size]
        layout = PagedLayout(
            self._cache,
            [(self._seats[each].table, each.length) for each in decoding],
            [(prefix.blocks, prefix.done, prefix.done + size) for prefix, size in chunks.items()],
        )
        hidden, end = replica.hidden(ids, layout.positions, layout, given), len(decoding)
        for prefix, size in chunks.items():
            prefix.done, end = prefix.done + size, end + size
            prefix.embeddings = prefix.embeddings[size:] if prefix.left and prefix.embeddings is not None else None
            if not prefix.left:
                prefix.last_hidden = hidden[end - 1 : end].clone()
                if prefix.era == self._era:
                    self._known.add(prefix.salt, prefix.tokens, prefix.blocks)
        return hidden[: len(decoding)]

    def _start(self, sequence: Sequence) -> Tensor:
        seat, (last, rest) = self._seats[sequence], divmod(sequence.length, BLOCK)
        if rest:  # the prompt's last block is about to be written, so each sequence takes its own copy
            self._cache.copy(seat.prefix.blocks[last], seat.table[last])
        seat.started = True
        assert seat.prefix.last_hidden is not None
        return seat.prefix.last_hidden

    def _make_room(self, blocks: int) -> bool:
        while self._prefixes and (self._cache.free < blocks or len(self._prefixes) >= CACHED_PROMPTS):
            self._cache.release(self._prefixes.pop(next(iter(self._prefixes))).blocks)
        while self._cache.free < blocks and self._known.evict():
            pass
        return self._cache.free >= blocks


class PlainRunner:
    """For architectures that the fast path can't run exactly. Each sequence has transformers' own cache."""

    backlog = 0

    def __init__(self) -> None:
        self._caches: dict[Sequence, dict[str, Any]] = {}

    def admit(self, replica: Replica, sequence: Sequence) -> int | None:
        self._caches[sequence] = {}
        return sequence.length

    def grow(self, sequence: Sequence) -> bool:
        return True

    def started(self, sequence: Sequence) -> bool:
        return bool(self._caches[sequence])

    def release(self, sequence: Sequence) -> None:
        del self._caches[sequence]

    def forget_prompts(self) -> None:
        """None are kept."""

    def next_logits(self, replica: Replica, sequences: list[Sequence], prefill: int) -> tuple[list[Sequence], Tensor]:
        rows, model = [], replica.model
        for sequence in sequences:
            cache = self._caches[sequence]
            ids = sequence.output[-1:] if cache else sequence.prompt + sequence.output
            extra = cache or replica.pixels(sequence.images)
            out = model(input_ids=torch.tensor([ids], device=model.device), use_cache=True, **extra)
            # Its name depends on the model and on the release of transformers.
            cache.update(item for item in out.items() if item[0] in ("cache", "past_key_values", "cache_params"))
            rows.append(out.logits[0, -1])
        return sequences, torch.stack(rows)


def _embed(model: Any, sequence: Sequence, start: int) -> Tensor | None:
    if not sequence.images or model.config.image_token_id not in sequence.prompt[start:]:
        return None
    return embed(model, sequence.prompt, sequence.images)[start:]
