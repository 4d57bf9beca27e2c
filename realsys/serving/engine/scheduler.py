"""Continuous batching: each step admits what has room, computes part of the new prompts, and gives every
sequence that is past its prompt one more token."""

import collections
import functools
import math
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from realsys.models.attention import FastPath, PlainPath, use_fast_path
from realsys.models.cpu.cores import Cores
from realsys.models.cuda.graphs import Graphs
from realsys.models.cuda.virtual_memory import remapping_works
from realsys.models.elementwise import use_fused_kernels
from realsys.models.experts import use_grouped_experts
from realsys.models.loading import context_length, vocabulary_size
from realsys.models.routing import RoutingShape, watch_routing
from realsys.serving.engine.graph_passes import GraphPasses
from realsys.serving.engine.kv_cache import KVCache, blocks_for
from realsys.serving.engine.model_version import ModelVersion, PooledVersion, SkeletonPool, chosen_logprobs
from realsys.serving.engine.parallel import TensorParallelRanks
from realsys.serving.engine.passes import MAX_PROBE_TOKENS, EagerPasses
from realsys.serving.engine.runners import CACHED_PROMPTS, PagedRunner, PlainRunner
from realsys.serving.engine.sampler import Drawn, Sampler
from realsys.serving.engine.sequence import Sequence
from realsys.serving.engine.sleep import release_memory
from realsys.serving.engine.state_pool import StatePool
from realsys.serving.engine.trial import enable_graphs
from realsys.serving.engine.weights import InPlaceWeights, Prepared, SwappedWeights, WeightStore

# Prefill tokens per step: enough to keep the device busy, and few enough not to delay the decoding sequences.
PREFILL_TOKENS = {"cpu": 512, "cuda": 4096}


class _QueuedTokens(NamedTuple):
    """Tokens whose sampling is queued on the device, and that the host has not read yet."""

    sequences: list[Sequence]
    wait: Callable[[], Drawn]
    version: int | str
    requeued: set[Sequence]  # sequences that were requeued meanwhile; each will sample its token again


class Engine:
    """Any thread may call `submit` and `prepare`. All other methods must be called from one thread.

    `model` has the weights that serve, and is moved to `device`. Without `kv_cache_tokens`, the cache has room for
    `max_running` whole contexts. With `ranks`, its parameters become the first rank's shards.
    A hybrid has room for `recurrent_states`: one for each running sequence, and the rest for prompts and snapshots.
    """

    def __init__(
        self,
        model: Any,
        *,
        device: torch.device | None = None,
        max_running: int = 256,
        max_context: int | None = None,
        kv_cache_tokens: int | None = None,
        recurrent_states: int | None = None,
        recompute_kv: bool = False,
        ranks: TensorParallelRanks | None = None,
    ) -> None:
        self.model, self.ranks = model.requires_grad_(False), ranks
        self.device: torch.device = ranks.device if ranks else device or model.device
        self.vocabulary = vocabulary_size(model)
        self.context = context_length(model, max_context)
        self.version: int | str | None = 0  # None while the weights are not to be served
        self.paused: Literal["draining", "frozen"] | None = None  # either way, no new sequence is admitted
        self.asleep: set[str] = set()  # the offloaded parts: "weights", "kv_cache" or both
        self.has_cancelled = False  # set by whoever cancels a sequence that may be waiting
        self.generated = self.scored = self.preempted = 0
        self.prefill_tokens = PREFILL_TOKENS[self.device.type]
        self.waiting: collections.deque[Sequence] = collections.deque()
        self.running: list[Sequence] = []
        self.cores, self.graphs = Cores(self.device), Graphs(self.device)
        self.max_running, self._recompute_kv = max_running, recompute_kv
        self._free_slots = list(reversed(range(max_running)))
        self._sampled: _QueuedTokens | None = None
        self._sampler = Sampler(max_running, self.vocabulary, self.graphs)
        self._fixed_address = self.device.type == "cuda" and not ranks and remapping_works(self.device)
        self._skeletons: SkeletonPool | None = None
        self._routing: RoutingShape | None = None
        self._weights, self.path = self._hold_weights()
        self._runner: PagedRunner | PlainRunner = PlainRunner(self._routing)
        self.cache_tokens = max_running * self.context
        if isinstance(self.path, FastPath):
            self.cache_tokens = kv_cache_tokens or self.cache_tokens
            self.context = min(self.context, self.cache_tokens)
            self._runner = self._paged_runner(self.path, self.cache_tokens, recurrent_states)

    @property
    def batched(self) -> bool:
        return isinstance(self._runner, PagedRunner)

    @property
    def weights(self) -> dict[str, Tensor]:
        """The parameters. Of those that tensor parallelism shards, only the whole shapes, on the meta device."""
        weights, split = dict(self.model.named_parameters()), self.ranks and self.ranks.split
        return {name: split.whole[name] if split and split.is_sharded(name) else x for name, x in weights.items()}

    @property
    def cache_usage(self) -> float:
        """The share of the KV cache that running sequences hold. Cached prompts can be evicted, and don't count."""
        if isinstance(self._runner, PagedRunner):
            return min(1.0, self._runner.held_tokens / self.cache_tokens)
        return sum(sequence.length for sequence in self.running) / self.cache_tokens

    @property
    def busy(self) -> bool:
        if self.version is None or self.asleep or self.paused == "frozen":
            return False
        return not self.drained or bool(self.waiting and not self.paused)

    @property
    def drained(self) -> bool:
        """Whether every admitted sequence has finished. Preempted ones wait at the head of the queue."""
        return not self.running and not (self.waiting and self.waiting[0].admitted)

    def check_room(self, prompt_tokens: int, new_tokens: int) -> None:
        if prompt_tokens + new_tokens > self.context:
            raise ValueError(
                f"the prompt's {prompt_tokens} tokens and {new_tokens} new ones don't fit the context of {self.context}"
            )

    def check_ids(self, ids: Collection[int]) -> None:
        if ids and not 0 <= min(ids) <= max(ids) < self.vocabulary:
            raise ValueError(f"token ids must be from 0 to {self.vocabulary - 1}")

    def submit(self, sequence: Sequence) -> None:
        self.check_room(len(sequence.prompt), sequence.max_new_tokens)
        self.check_ids(sequence.prompt)
        self.waiting.append(sequence)

    @torch.inference_mode()
    def step(self) -> list[Sequence]:
        """Returns the sequences that have grown or ended.

        On a GPU the host runs one step ahead. It queues this step's pass, and reads the last step's tokens while that
        pass runs. So a sequence that has just stopped is computed once more, and that result is dropped.
        """
        changed = self._drop_cancelled()
        if not self.busy:
            return changed
        self._grow()
        changed += self._admit()
        ready, states = self._runner.advance(self._model_version, self.running, self.prefill_tokens)
        changed += self._read_tokens()  # before sampling, since guidance and stop rules depend on them
        if states is not None:
            assert self.version is not None
            wait = self._sampler.sample(states, self._model_version.logits, ready)
            self._sampled = _QueuedTokens(ready, wait, self.version, set())
        if not self._runner.runs_ahead:
            changed += self._read_tokens()
        self._retire()
        return changed

    def expect_updates(self) -> None:
        """Preallocate what the first weight updates need, so that they don't delay running requests."""
        if self._skeletons:
            self._skeletons.preallocate()
        if isinstance(self._weights, SwappedWeights):
            self._weights.preallocate()

    def prepare(self, weights: Mapping[str, Tensor]) -> Prepared:
        """Do the slow part of an update while the old version serves. `weights` must not change afterwards."""
        return self._weights.prepare(weights)

    def swap(self, new: Prepared | Mapping[str, Tensor], version: int | str) -> None:
        """Swap in verified weights, between two steps. Running sequences continue, and new tokens carry `version`."""
        new = new if isinstance(new, Prepared) else self.prepare(new)
        try:
            self._weights.swap(new)
        except BaseException:
            self.version = None  # a failed in-place copy leaves mixed weights, which must not be served
            raise
        # Restart unfinished prefills, so that no answer begins from a prompt that the old weights partly computed.
        self._requeue([each for each in self.running if self._recompute_kv or not self._runner.started(each)])
        self.forget_prompts()
        self.version = version

    @torch.inference_mode()
    def probe(self, ids: list[int]) -> list[float]:
        """The log-probability of each token after the first, through the same cache, kernels and graphs as sampling."""
        if not isinstance(self._runner, PagedRunner):
            return self._model_version.score(ids)
        return chosen_logprobs([self._model_version.logits(self._runner.probe(self._model_version, ids[:-1]))], ids[1:])

    def forget_prompts(self) -> None:
        self._runner.forget_prompts()

    def retract(self) -> None:
        """Put the running sequences back in the queue, to compute their cache again."""
        self._requeue(self.running)

    def sleep(self, parts: Iterable[str]) -> None:
        """Offload the KV cache, the weights or both. Requests wait until `wake`."""
        if not self._fixed_address:
            self.graphs.clear()
        for part in set(parts) - self.asleep:
            if part == "weights":
                self._weights.offload()
            else:
                self.retract()
                self.forget_prompts()
                if isinstance(self._runner, PagedRunner):
                    self._runner.cache.offload()
                    self._runner.pool.offload()
            self.asleep.add(part)
        if self.ranks:
            self.ranks.release_memory()
        release_memory()

    def wake(self, parts: Iterable[str]) -> None:
        for part in self.asleep & set(parts):
            if part == "weights":
                self._weights.reload()
            elif isinstance(self._runner, PagedRunner):
                self._runner.cache.reload()
                self._runner.pool.reload()
            self.asleep.remove(part)

    @property
    def _model_version(self) -> ModelVersion:
        assert self._weights.model_version, "the weights are offloaded"
        return self._weights.model_version

    def _hold_weights(self) -> tuple[WeightStore, FastPath | PlainPath]:
        """Returns the weight store, and the model's path, with the shapes that this device holds."""
        model, ranks = self.model, self.ranks
        on_gpu = self.device.type == "cuda" and not ranks
        in_place = InPlaceWeights(model, self.device, self._fixed_address) if on_gpu else None
        use_grouped_experts(model, self.device)
        self._routing = watch_routing(model)
        use_fused_kernels(model, self.device)
        path = use_fast_path(model, decoding=True)
        if in_place:
            return in_place, path
        if ranks:
            path = ranks.start(model, path)
            self._skeletons = ranks.weights.own.skeletons
            return ranks.weights, path
        # The first version has a pool of its own. The other skeletons are copied later, so they get the hooks that a
        # subclass of the worker adds to `model` after this call.
        self._skeletons, first = SkeletonPool(model), PooledVersion(SkeletonPool(model), {})
        return SwappedWeights(model, first, functools.partial(PooledVersion, self._skeletons)), path

    def _paged_runner(self, path: FastPath, tokens: int, states: int | None) -> PagedRunner:
        shape, dtype = path.kv, self.model.dtype
        states = max(2, states) if states and path.states else 2 * self.max_running + CACHED_PROMPTS
        pool = StatePool(path.states, states, self.device, self._fixed_address)
        # A prompt's last block is held twice, and the probe has blocks of its own.
        blocks, probe_slot = blocks_for(tokens) + 1 + blocks_for(MAX_PROBE_TOKENS), self.max_running + 1
        if self.ranks:
            cache = self.ranks.cache(shape, blocks, dtype)
        else:  # on a GPU, padding takes one more block
            blocks += 1 if self.device.type == "cuda" else 0
            cache = KVCache(shape, blocks, dtype, self.device, self._fixed_address)
        if self._routing:
            cache.routing.enable(self._routing)
        if self.ranks or not cache.cuda_kernel:
            return PagedRunner(cache, pool, EagerPasses(cache, pool), probe_slot)
        limits = {"slots": self.max_running, "context": self.context, "max_prefill": min(self.prefill_tokens, tokens)}
        passes = GraphPasses(cache, pool, self.graphs, self._model_version, self._sampler.last_tokens, **limits)
        runner = PagedRunner(cache, pool, passes, probe_slot)
        with torch.inference_mode():
            enable_graphs(self.graphs, passes, runner, self._sampler, self._model_version)
        return runner

    def _grow(self) -> None:
        """Allocate a block for each sequence that needs one. If none is free, preempt the youngest sequences."""
        if isinstance(self._runner, PagedRunner):
            for sequence in self._runner.outgrown():
                while sequence in self.running and not self._runner.grow(sequence):
                    self._requeue(self.running[-1:])
                    self.preempted += 1

    def _requeue(self, sequences: list[Sequence]) -> None:
        for sequence in sequences:
            self._runner.keep_routing(sequence)
            self._release(sequence)
        self.waiting.extendleft(reversed(sequences))
        leaving = set(sequences)
        if self._sampled:
            self._sampled.requeued.update(leaving)
        self.running = [sequence for sequence in self.running if sequence not in leaving]

    def _admit(self) -> list[Sequence]:
        """Admit waiting sequences, first come, first served. Returns those that finished without running."""
        ended, model_version, budget = [], self._model_version, self.prefill_tokens - self._runner.prefill_left
        while self.waiting and self._free_slots and budget > 0:
            sequence = self.waiting[0]
            if self.paused and not sequence.admitted:
                break
            try:
                if sequence.score_prompt and not sequence.prompt_logprobs and not sequence.cancelled:
                    budget -= self._score(sequence)
                if sequence.cancelled or not sequence.max_new_tokens:
                    sequence.finish = "abort" if sequence.cancelled else "length"
                elif (cost := self._runner.admit(model_version, sequence)) is None:
                    break
                else:
                    self.running.append(sequence)
                    sequence.admitted, sequence.slot, budget = True, self._free_slots.pop(), budget - cost
                    self._sampler.add(sequence)
            except (RuntimeError, ValueError) as error:  # such as no memory for its images; the others go on
                sequence.error, sequence.finish = f"the prompt can't be computed: {error}", "error"
            if sequence.finish:
                ended.append(sequence)
            self.waiting.popleft()
        return ended

    def _score(self, first: Sequence) -> int:
        """Score a prompt, with those behind it that begin alike, as a group's do for a teacher. Returns the tokens."""
        start, together, tokens = first.score_from, [first], len(first.prompt)
        packs = isinstance(self.path, FastPath) and not self.path.states and not self.ranks
        for other in list(self.waiting)[1 : self.max_running] if packs and first.shares_scoring(first) else ():
            if first.shares_scoring(other) and tokens + len(other.prompt) - start <= self.prefill_tokens:
                together.append(other)
                tokens += len(other.prompt) - start
        if len(together) == 1:
            scores = [self._model_version.score(first.prompt, first.images, start)]
        else:
            scores = self._model_version.score_together([each.prompt for each in together], start)
        for each, logprobs in zip(together, scores, strict=True):
            each.prompt_logprobs = logprobs
        self.scored += len(together)
        return tokens

    def _read_tokens(self) -> list[Sequence]:
        """Wait for the last sampled tokens, and append them to their sequences. Returns those sequences."""
        sampled, self._sampled = self._sampled, None
        if sampled is None:
            return []
        drawn, grown = sampled.wait(), []
        for row, sequence in enumerate(sampled.sequences):
            if not sequence.finish and sequence not in sampled.requeued:
                self._extend(sequence, drawn, row, sampled.version)
                grown.append(sequence)
        self.generated += len(grown)
        return grown

    def _extend(self, sequence: Sequence, drawn: Drawn, row: int, version: int | str) -> None:
        token, logprob = drawn.tokens[row], drawn.logprobs[row]
        if not math.isfinite(logprob):
            sequence.finish = "error"
            return
        if sequence.guide and (problem := sequence.guide.advance(token)):
            sequence.error, sequence.finish = problem, "error"
            return
        if sequence.wants_mask:
            log_mass, mask = drawn.mask(row)
            logprob -= log_mass
            drawn.top["logprob"][row] -= log_mass
            sequence.masks.append(mask)
        sequence.output.append(token)
        sequence.logprobs.append(logprob)
        if count := sequence.top_logprobs:
            sequence.best.append(drawn.top[row, :count])
        if token in sequence.stop_ids:
            sequence.matched = token
        elif sequence.stops and not sequence.too_short:
            sequence.matched = sequence.stops.find(sequence.last_tokens(sequence.stops.window))
        sequence.versions.append(version)
        if sequence.matched is not None or len(sequence.output) == sequence.max_new_tokens:
            self._runner.keep_routing(sequence)
            sequence.finish = "length" if sequence.matched is None else "stop"

    def _drop_cancelled(self) -> list[Sequence]:
        ended = [sequence for sequence in self.running if sequence.cancelled]
        for sequence in ended:
            self._runner.keep_routing(sequence)
        if self.has_cancelled:
            self.has_cancelled = False
            queued = [self.waiting.popleft() for _ in range(len(self.waiting))]  # other threads may be appending
            gone = {sequence for sequence in queued if sequence.cancelled}
            self.waiting.extendleft(sequence for sequence in reversed(queued) if sequence not in gone)
            ended += gone
        for sequence in ended:
            sequence.finish = "abort"
        self._retire()
        return ended

    def _retire(self) -> None:
        if finished := [sequence for sequence in self.running if sequence.finish]:
            for sequence in finished:
                self._release(sequence)
            self.running = [sequence for sequence in self.running if not sequence.finish]

    def _release(self, sequence: Sequence) -> None:
        self._runner.release(sequence)
        self._free_slots.append(sequence.slot)
