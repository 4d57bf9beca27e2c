"""The two model runners: batched over the paged KV cache, or one sequence at a time through transformers."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from realsys.models.vision import embed
from realsys.serving.engine.kv_cache import BLOCK, KVCache, blocks_for
from realsys.serving.engine.model_version import ModelVersion
from realsys.serving.engine.passes import MAX_PROBE_TOKENS, ON_DEVICE, Chunk, Passes
from realsys.serving.engine.prefix_cache import PrefixCache
from realsys.serving.engine.sequence import Sequence

CACHED_PROMPTS = 64


@dataclass(eq=False)
class _Prefix:
    """A prompt that is prefilled and stored once, for all sequences that have exactly these tokens."""

    tokens: tuple[int, ...]
    salt: str
    blocks: list[int]
    done: int  # how many of `tokens` are in the KV cache
    cache_generation: int
    embeddings: Tensor | None = None  # from `done` on, for a prompt with images
    last_hidden: Tensor | None = None

    @property
    def left(self) -> int:
        return len(self.tokens) - self.done

    def next_chunk(self, slot: int, size: int) -> Chunk:
        embeddings = None if self.embeddings is None else self.embeddings[:size]
        return Chunk(slot, self.blocks, self.done, self.tokens[self.done : self.done + size], embeddings)


@dataclass
class _SequenceState:
    """A running sequence's blocks and position."""

    prefix: _Prefix
    table: list[int]  # the prefix's full blocks, and then the sequence's own
    held: list[int]  # every block that it holds a reference to
    position: int  # of the token that the next pass computes. The host may not have read that token yet
    end: int  # the position of the answer's last token, which predicts nothing and so is never computed
    started: bool = False  # whether its prefill is complete


class PagedRunner:
    """`probe_slot` is a slot that no sequence has."""

    def __init__(self, cache: KVCache, passes: Passes, probe_slot: int) -> None:
        self.cache, self._passes, self._prefix_cache = cache, passes, PrefixCache(cache)
        self.runs_ahead = passes.queued
        self._prefixes: dict[tuple[str, tuple[int, ...]], _Prefix] = {}  # least recently used first
        self._states: dict[Sequence, _SequenceState] = {}
        # Rises when the cache is flushed, as at new weights. KV from an earlier generation must not be cached.
        self._cache_generation = 0
        self._probe_slot, self._probe_table = probe_slot, cache.allocate(blocks_for(MAX_PROBE_TOKENS))

    @property
    def backlog(self) -> int:
        """The tokens of admitted prompts that are still to be computed."""
        return sum(prefix.left for prefix in {state.prefix for state in self._states.values() if not state.started})

    def admit(self, model_version: ModelVersion, sequence: Sequence) -> int | None:
        """Allocate blocks for the prompt and one token.

        Returns the number of tokens to prefill, or None if out of room.
        """
        tokens = (*sequence.prompt, *sequence.output)
        key = (f"{sequence.images.digest if sequence.images else ''}/{sequence.salt}", tokens)
        prefix, shared = self._prefixes.pop(key, None), len(tokens) // BLOCK
        # The last token is always computed, since its hidden state is not cached.
        known = [] if prefix else self.cache.share(self._prefix_cache.match(key[0], tokens[:-1]))
        fresh = 0 if prefix else blocks_for(len(tokens)) - len(known)
        # Keep one block spare for each running sequence, or their next tokens would preempt this one at once.
        fits = self._make_room(fresh + 1 + len(self._states))
        if prefix:
            self._prefixes[key] = prefix
        try:
            if not fits:
                return None
            cached = len(tokens) if prefix else len(known) * BLOCK
            if prefix is None:
                embeddings = _embed(model_version.model, sequence, cached)
                blocks = self.cache.share(known) + self.cache.allocate(fresh)
                prefix = self._prefixes[key] = _Prefix(
                    tokens, key[0], blocks, cached, self._cache_generation, embeddings
                )
        finally:
            self.cache.release(known)
        if not sequence.admitted:
            sequence.cached_tokens = min(cached, len(sequence.prompt))
        own = self.cache.allocate(1)
        held, end = self.cache.share(prefix.blocks) + own, len(sequence.prompt) + sequence.max_new_tokens - 1
        self._states[sequence] = _SequenceState(prefix, prefix.blocks[:shared] + own, held, len(tokens), end)
        return len(tokens) - cached

    def outgrown(self) -> list[Sequence]:
        """The sequences that need one more block for the next pass, the oldest first."""
        full = ((each, state) for each, state in self._states.items() if state.position == len(state.table) * BLOCK)
        return [each for each, state in full if state.position < state.end]

    def grow(self, sequence: Sequence) -> bool:
        """Give the sequence one more block. Returns False if none is free."""
        if not self._make_room(1):
            return False
        state = self._states[sequence]
        state.table += self.cache.allocate(1)
        state.held.append(state.table[-1])
        return True

    def started(self, sequence: Sequence) -> bool:
        return self._states[sequence].started

    def release(self, sequence: Sequence) -> None:
        state = self._states.pop(sequence)
        if state.started and state.prefix.cache_generation == self._cache_generation:
            # The conversation's next turn, or this sequence after a preemption, will begin with these tokens.
            self._prefix_cache.add(state.prefix.salt, (*sequence.prompt, *sequence.output)[:-1], state.table)
        self.cache.release(state.held)

    def forget_prompts(self) -> None:
        self._cache_generation += 1
        while self._prefixes:
            self.cache.release(self._prefixes.popitem()[1].blocks)
        self._prefix_cache.clear()

    def advance(
        self, model_version: ModelVersion, sequences: list[Sequence], prefill: int
    ) -> tuple[list[Sequence], Tensor | None]:
        """One pass, with at most `prefill` tokens of prompts.

        Returns the sequences that are ready for their next token, and the states that predict it.
        """
        decoding, waiting = [], []
        for sequence in sequences:
            if not (state := self._states[sequence]).started:
                waiting.append((sequence, state.prefix))
            elif state.position < state.end:
                decoding.append((sequence, state))
        decoding.sort(key=lambda pair: pair[1].position)
        chunks: dict[_Prefix, Chunk] = {}
        for sequence, prefix in waiting:
            if prefix not in chunks and (size := min(prefix.left, prefill)):
                chunks[prefix], prefill = prefix.next_chunk(sequence.slot, size), prefill - size
        hidden = [self._pass(model_version, decoding, chunks)] if decoding or chunks else []
        starting = [sequence for sequence, prefix in waiting if not prefix.left]
        hidden += [self._start(sequence) for sequence in starting]
        ready = [sequence for sequence, _ in decoding] + starting
        return ready, torch.cat(hidden) if ready else None

    def probe(self, model_version: ModelVersion, ids: list[int]) -> Tensor:
        """The hidden state after each token. The first half is a prompt, and the second half is decoded."""
        if not 2 <= len(ids) <= MAX_PROBE_TOKENS:
            raise ValueError(f"a probe has 2 to {MAX_PROBE_TOKENS} tokens, not {len(ids)}")
        slot, table, half = self._probe_slot, self._probe_table, len(ids) // 2
        self.cache.clear(table)
        rows = [(slot, table, position, ids[position]) for position in range(half, len(ids))]
        decoded, (prefilled,) = self._passes.run(model_version, rows, [Chunk(slot, table, 0, tuple(ids[:half]))])
        return torch.cat([prefilled, decoded])

    def _pass(
        self, model_version: ModelVersion, decoding: list[tuple[Sequence, _SequenceState]], chunks: dict[_Prefix, Chunk]
    ) -> Tensor:
        """Returns the hidden states of `decoding`."""
        rows = []
        for sequence, state in decoding:
            token = sequence.output[-1] if state.position < sequence.length else ON_DEVICE
            rows.append((sequence.slot, state.table, state.position, token))
            state.position += 1
        decoded, prefilled = self._passes.run(model_version, rows, list(chunks.values()))
        for prefix, hidden in zip(chunks, prefilled, strict=True):
            prefix.done += (size := len(hidden))
            prefix.embeddings = prefix.embeddings[size:] if prefix.left and prefix.embeddings is not None else None
            if not prefix.left:
                prefix.last_hidden = hidden[-1:].clone()
                if prefix.cache_generation == self._cache_generation:
                    self._prefix_cache.add(prefix.salt, prefix.tokens, prefix.blocks)
        return decoded

    def _start(self, sequence: Sequence) -> Tensor:
        state, (last, rest) = self._states[sequence], divmod(sequence.length, BLOCK)
        if rest:  # the prompt's last block is about to be written, so each sequence takes its own copy
            self.cache.copy(state.prefix.blocks[last], state.table[last])
        state.started = True
        assert state.prefix.last_hidden is not None
        return state.prefix.last_hidden

    def _make_room(self, blocks: int) -> bool:
        while self._prefixes and (self.cache.free < blocks or len(self._prefixes) >= CACHED_PROMPTS):
            self.cache.release(self._prefixes.pop(next(iter(self._prefixes))).blocks)
        while self.cache.free < blocks and self._prefix_cache.evict():
            pass
        return self.cache.free >= blocks


class PlainRunner:
    """For architectures that the fast path can't run exactly. Each sequence has transformers' own cache."""

    backlog, runs_ahead = 0, False

    def __init__(self) -> None:
        self.caches: dict[Sequence, dict[str, Any]] = {}

    def admit(self, model_version: ModelVersion, sequence: Sequence) -> int | None:
        self.caches[sequence] = {}
        return sequence.length

    def started(self, sequence: Sequence) -> bool:
        return bool(self.caches[sequence])

    def release(self, sequence: Sequence) -> None:
        del self.caches[sequence]

    def forget_prompts(self) -> None:
        """This runner caches no prompts."""

    def advance(
        self, model_version: ModelVersion, sequences: list[Sequence], prefill: int
    ) -> tuple[list[Sequence], Tensor | None]:
        rows, model = [], model_version.model
        for sequence in sequences:
            cache = self.caches[sequence]
            ids = sequence.output[-1:] if cache else sequence.prompt + sequence.output
            extra = cache or model_version.pixels(sequence.images)
            out = model(input_ids=torch.tensor([ids], device=model.device), use_cache=True, **extra)
            # The name of the cache in the output depends on the model and on the release of transformers.
            cache.update(item for item in out.items() if item[0] in ("cache", "past_key_values", "cache_params"))
            rows.append(out.logits[0, -1])
        return sequences, torch.stack(rows) if rows else None


def _embed(model: Any, sequence: Sequence, start: int) -> Tensor | None:
    if not sequence.images or model.config.image_token_id not in sequence.prompt[start:]:
        return None
    return embed(model, sequence.prompt, sequence.images)[start:]
