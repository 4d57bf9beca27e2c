"""The two model runners: batched over the paged KV cache, or one sequence at a time through transformers."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from realsys.models.cuda.transfer import Download
from realsys.models.image_inputs import ImageSpans, images_inserted
from realsys.models.routing import RoutingShape, as_rows, recording
from realsys.serving.engine.kv_cache import BLOCK, KVCache, blocks_for
from realsys.serving.engine.model_version import ModelVersion
from realsys.serving.engine.passes import MAX_PROBE_TOKENS, ON_DEVICE, Chunk, Passes
from realsys.serving.engine.prefix_cache import Match, PrefixCache, SnapshotCache
from realsys.serving.engine.sequence import Sequence
from realsys.serving.engine.state_pool import PROBE_STATE, StatePool

CACHED_PROMPTS = 64
_STEPPED_PROBE_TOKENS = 4  # a hybrid decodes this many of a probe's tokens, each in a pass of its own


@dataclass(eq=False)
class _Prefix:
    """A prompt that is prefilled and stored once, for all sequences that have exactly these tokens."""

    ids: tuple[int, ...]
    tokens: tuple[int, ...]  # as the caches know them: see `Images.cache_key`
    salt: str
    blocks: list[int]
    done: int  # how many of `tokens` are in the KV cache
    cache_generation: int
    recurrent: int  # its state after `done` tokens, held like `blocks`
    branch: int  # where other prompts have parted from it, so that a chunk ends there and leaves a snapshot; or 0
    images: ImageSpans
    last_hidden: Tensor | None = None

    @property
    def left(self) -> int:
        return len(self.tokens) - self.done

    def next_chunk(self, slot: int, size: int) -> Chunk:
        if self.done < self.branch:
            size = min(size, self.branch - self.done)
        end = self.images.chunk_end(self.done, self.done + size)
        return Chunk(slot, self.blocks, self.done, self.ids[self.done : end], self.images)


@dataclass
class _SequenceState:
    """A running sequence's blocks and position."""

    prefix: _Prefix
    table: list[int]  # the prefix's full blocks, and then the sequence's own
    held: list[int]  # every block that it holds a reference to
    position: int  # of the token that the next pass computes. The host may not have read that token yet
    end: int  # the position of the answer's last token, which predicts nothing and so is never computed
    recurrent: int  # its own state, which begins as a copy of the prefix's
    started: bool = False  # whether its prefill is complete; until then it also holds the prefix's state


class PagedRunner:
    """`probe_slot` is a slot that no sequence has."""

    def __init__(self, cache: KVCache, pool: StatePool, passes: Passes, probe_slot: int) -> None:
        self.cache, self.pool, self._passes = cache, pool, passes
        self._prefix_cache = SnapshotCache(cache, pool) if pool.shapes else PrefixCache(cache)
        # Finished prompts must leave most of a hybrid's states to its sequences and their snapshots.
        self._cached_prompts = min(CACHED_PROMPTS, 1 + pool.size // 4) if pool.shapes else CACHED_PROMPTS
        self.runs_ahead = passes.queued
        self._prefixes: dict[tuple[str, tuple[int, ...]], _Prefix] = {}  # least recently used first
        self._states: dict[Sequence, _SequenceState] = {}
        # Rises when the cache is flushed, as at new weights. KV from an earlier generation must not be cached.
        self._cache_generation = 0
        self._probe_slot, self._probe_table = probe_slot, cache.allocate(blocks_for(MAX_PROBE_TOKENS))

    @property
    def prefill_left(self) -> int:
        """The tokens of admitted prompts that are still to be computed."""
        return sum(prefix.left for prefix in {state.prefix for state in self._states.values() if not state.started})

    @property
    def held_tokens(self) -> int:
        """The size of the blocks that running sequences hold."""
        return BLOCK * len(set().union(*(state.held for state in self._states.values())))

    def admit(self, model_version: ModelVersion, sequence: Sequence) -> int | None:
        """Allocate blocks and states for the prompt and one token.

        Returns the number of tokens to prefill, or None if out of room.
        """
        ids = (*sequence.prompt, *sequence.output)
        tokens = sequence.images.cache_key(ids) if sequence.images else ids
        key = sequence.salt, tokens
        prefix, shared = self._prefixes.pop(key, None), len(tokens) // BLOCK
        # The last token is always computed, since its hidden state is not cached.
        known = Match(0, []) if prefix else self._prefix_cache.match(key[0], tokens[:-1])
        self._hold(known.blocks, known.state)
        while len(self._prefixes) >= self._cached_prompts:
            self._evict_prompt()
        whole = known.length // BLOCK
        fresh = 0 if prefix else blocks_for(len(tokens)) - whole
        # Keep one block spare for each running sequence, or their next tokens would preempt this one at once.
        fits = self._make_room(fresh + 1 + len(self._states), 1 if prefix else 2)
        if prefix:
            self._prefixes[key] = prefix
        try:
            if not fits:
                return None
            cached = len(tokens) if prefix else known.length
            if prefix is None:
                images = ImageSpans.encoded(model_version.model, sequence.images, cached)
                blocks = self.cache.share(known.blocks[:whole]) + self.cache.allocate(fresh)
                if cached % BLOCK:
                    self.cache.copy(known.blocks[whole], blocks[whole])
                self.pool.fill(recurrent := self.pool.allocate(), known.state)
                prefix = self._prefixes[key] = _Prefix(
                    ids, tokens, key[0], blocks, cached, self._cache_generation, recurrent, known.branch, images
                )
        finally:
            self._drop_hold(known.blocks, known.state)
        if not sequence.admitted:
            sequence.cached_tokens = min(cached, len(sequence.prompt))
        own = self.cache.allocate(1)
        self._hold(prefix.blocks, prefix.recurrent)
        table, end = prefix.blocks[:shared] + own, len(sequence.prompt) + sequence.max_new_tokens - 1
        self._states[sequence] = _SequenceState(
            prefix, table, prefix.blocks + own, len(tokens), end, self.pool.allocate()
        )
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

    def keep_routing(self, sequence: Sequence) -> None:
        """Call this before a sequence ends or is requeued: newer weights may route its tokens differently."""
        if (state := self._states[sequence]).started:
            sequence.routing += self.cache.routing.read(state.table, sequence.take_unrouted())

    def release(self, sequence: Sequence) -> None:
        state = self._states.pop(sequence)
        if not state.started:
            self.pool.release(state.prefix.recurrent)
        elif state.position <= sequence.length:  # a sequence that failed may have computed a token that it lacks
            # The conversation's next turn, or this sequence after a preemption, will begin with these tokens.
            computed = (*state.prefix.tokens[: len(sequence.prompt)], *sequence.output)[: state.position]
            self._remember(state.prefix, computed, state.table, state.recurrent)
        self._drop_hold(state.held, state.recurrent)

    def forget_prompts(self) -> None:
        self._cache_generation += 1
        while self._evict_prompt():
            pass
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
            if prefix not in chunks and (size := min(prefix.left, prefill)) > 0:
                chunks[prefix] = prefix.next_chunk(sequence.slot, size)
                prefill -= len(chunks[prefix].ids)
        hidden = [self._pass(model_version, decoding, chunks)] if decoding or chunks else []
        starting = [sequence for sequence, prefix in waiting if not prefix.left]
        hidden += [self._start(sequence) for sequence in starting]
        ready = [sequence for sequence, _ in decoding] + starting
        return ready, torch.cat(hidden) if ready else None

    def probe(self, model_version: ModelVersion, ids: list[int]) -> Tensor:
        """The hidden state after each token. The first are a prompt, and the last are decoded."""
        if not 2 <= len(ids) <= MAX_PROBE_TOKENS:
            raise ValueError(f"a probe has 2 to {MAX_PROBE_TOKENS} tokens, not {len(ids)}")
        slot, table, prompt = self._probe_slot, self._probe_table, len(ids) // 2
        if self.pool.shapes:
            prompt = max(prompt, len(ids) - _STEPPED_PROBE_TOKENS)
        self.cache.clear(table)
        self.pool.fill(PROBE_STATE, None)
        rows = [(slot, table, position, ids[position], position) for position in range(prompt, len(ids))]
        together, stepped = ([], rows) if self.pool.shapes else (rows, [])
        chunk, states = Chunk(slot, table, 0, tuple(ids[:prompt])), [PROBE_STATE] * (len(together) + 1)
        decoded, (prefilled,) = self._passes.run(model_version, together, [chunk], states)
        hidden = [prefilled, decoded]
        hidden += [self._passes.run(model_version, [row], [], [PROBE_STATE])[0].clone() for row in stepped]
        return torch.cat(hidden)

    def _pass(
        self, model_version: ModelVersion, decoding: list[tuple[Sequence, _SequenceState]], chunks: dict[_Prefix, Chunk]
    ) -> Tensor:
        """Returns the hidden states of `decoding`."""
        rows = []
        for sequence, state in decoding:
            token = sequence.output[-1] if state.position < sequence.length else ON_DEVICE
            rows.append((sequence.slot, state.table, state.position, token, state.position + state.prefix.images.shift))
            state.position += 1
        states = [state.recurrent for _, state in decoding] + [prefix.recurrent for prefix in chunks]
        decoded, prefilled = self._passes.run(model_version, rows, list(chunks.values()), states)
        for prefix, hidden in zip(chunks, prefilled, strict=True):
            prefix.done += len(hidden)
            if not prefix.left:
                prefix.last_hidden, prefix.images = hidden[-1:].clone(), ImageSpans(shift=prefix.images.shift)
                self._remember(prefix, prefix.tokens, prefix.blocks, prefix.recurrent)
            elif prefix.done == prefix.branch and self._make_room(0, 1):
                self.pool.fill(snapshot := self.pool.allocate(), prefix.recurrent)
                self._remember(prefix, prefix.tokens[: prefix.done], prefix.blocks, snapshot)
                self.pool.release(snapshot)
        return decoded

    def _start(self, sequence: Sequence) -> Tensor:
        state, (last, rest) = self._states[sequence], divmod(sequence.length, BLOCK)
        if rest:  # the prompt's last block is about to be written, so each sequence takes its own copy
            self.cache.copy(state.prefix.blocks[last], state.table[last])
        self.pool.fill(state.recurrent, state.prefix.recurrent)
        self.pool.release(state.prefix.recurrent)
        state.started = True
        assert state.prefix.last_hidden is not None
        return state.prefix.last_hidden

    def _remember(self, prefix: _Prefix, tokens: tuple[int, ...], table: list[int], recurrent: int) -> None:
        """Cache `tokens`, which were computed on `prefix`, unless older weights had a part in that."""
        if prefix.cache_generation == self._cache_generation:
            self._prefix_cache.add(prefix.salt, tokens, table, recurrent)

    def _hold(self, blocks: list[int], recurrent: int | None) -> None:
        self.cache.share(blocks)
        self.pool.share(recurrent)

    def _drop_hold(self, blocks: list[int], recurrent: int | None) -> None:
        self.cache.release(blocks)
        self.pool.release(recurrent)

    def _evict_prompt(self) -> bool:
        if not self._prefixes:
            return False
        prefix = self._prefixes.pop(next(iter(self._prefixes)))
        self._drop_hold(prefix.blocks, prefix.recurrent)
        return True

    def _make_room(self, blocks: int, states: int = 0) -> bool:
        def fits() -> bool:
            return self.cache.free >= blocks and self.pool.free >= states

        # Without its entry, a prompt's last block is computed again, or for a hybrid all of it.
        evictions = self._evict_prompt, self._prefix_cache.evict
        for evict in reversed(evictions) if self.pool.shapes else evictions:
            while not fits() and evict():
                pass
        return fits()


class PlainRunner:
    """For architectures that the fast path can't run exactly. Each sequence has transformers' own cache."""

    prefill_left, runs_ahead = 0, False

    def __init__(self, routing: RoutingShape | None) -> None:
        self.caches: dict[Sequence, dict[str, Any]] = {}
        self._images: dict[Sequence, ImageSpans] = {}
        self._routing_shape, self._routing = routing, dict[Sequence, list[Tensor]]()

    def admit(self, model_version: ModelVersion, sequence: Sequence) -> int | None:
        self._images[sequence] = ImageSpans.encoded(model_version.model, sequence.images)
        self.caches[sequence] = {}
        return sequence.length

    def started(self, sequence: Sequence) -> bool:
        return bool(self.caches[sequence])

    def keep_routing(self, sequence: Sequence) -> None:
        if sequence in self._routing and (positions := sequence.take_unrouted()):
            sequence.routing.append(Download(torch.cat(self._routing[sequence])[positions.start : positions.stop]))

    def release(self, sequence: Sequence) -> None:
        del self.caches[sequence], self._images[sequence]
        self._routing.pop(sequence, None)

    def forget_prompts(self) -> None:
        """This runner caches no prompts."""

    def advance(
        self, model_version: ModelVersion, sequences: list[Sequence], prefill: int
    ) -> tuple[list[Sequence], Tensor | None]:
        rows, model = [], model_version.model
        for sequence in sequences:
            cache = self.caches[sequence]
            ids = sequence.output[-1:] if cache else sequence.prompt + sequence.output
            images, extra = self._images[sequence], dict(cache)
            self._images[sequence] = ImageSpans(shift=images.shift)  # only the prompt's pass needs the features
            if cache and images.shift:
                extra["position_ids"] = torch.tensor([[sequence.length - 1 + images.shift]], device=model.device)
            with images_inserted(model, images, len(ids)), recording() as choices:
                out = model(input_ids=torch.tensor([ids], device=model.device), use_cache=True, **extra)
            if self._routing_shape and sequence.routing_from is not None:
                self._routing.setdefault(sequence, []).append(as_rows(choices, self._routing_shape.dtype))
            # The name of the cache in the output depends on the model and on the release of transformers.
            cache.update(item for item in out.items() if item[0] in ("cache", "past_key_values", "cache_params"))
            rows.append(out.logits[0, -1])
        return sequences, torch.stack(rows) if rows else None
