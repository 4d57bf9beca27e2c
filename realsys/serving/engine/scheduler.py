"""Continuous batching: each step admits what has room, computes part of the new prompts, and gives every
sequence that is past its prompt one more token."""

import collections
import math
import threading
from collections.abc import Collection, Iterable, Mapping
from typing import Any, Literal, NamedTuple

import psutil
import torch
from torch import Tensor

from realsys.models.attention import use_fast_path
from realsys.models.cores import Cores
from realsys.models.elementwise import use_fewer_passes
from realsys.models.loading import context_length, vocabulary_size
from realsys.serving.engine.kv_cache import KVCache, blocks_for, bytes_per_token
from realsys.serving.engine.parallel import Ranks
from realsys.serving.engine.replica import Frames, Replica
from realsys.serving.engine.runners import PagedRunner, PlainRunner
from realsys.serving.engine.sampler import Drawn, sample
from realsys.serving.engine.sleep import bring_back, put_away, release_memory
from realsys.serving.sequence import Sequence

# A step's tokens of prompts: enough to keep the device busy, and few enough not to hold up those that are decoding.
PREFILL_TOKENS = {"cpu": 512, "cuda": 4096}


class Prepared(NamedTuple):
    changes: int
    weights: Mapping[str, Tensor]
    replica: Replica


class Engine:
    """`submit` and `prepare` are for any thread, and all else for one.

    `model` holds the weights that serve; a `Replica` of it computes. Without `kv_cache_tokens`, `memory_share` sizes
    the cache. With `ranks`, the model is on the CPU, and its replicas are divided among their devices.
    """

    def __init__(
        self,
        model: Any,
        *,
        max_running: int = 256,
        max_context: int | None = None,
        kv_cache_tokens: int | None = None,
        memory_share: float = 0.25,
        recompute_kv: bool = False,
        ranks: Ranks | None = None,
    ) -> None:
        self.model, self.ranks, self._home = model.requires_grad_(False), ranks, model.device
        self.device = ranks.device if ranks else model.device
        self.vocabulary = vocabulary_size(model)
        self.context = min(context_length(model), max_context or 1 << 62)
        self.version: int | str | None = 0  # None while the weights are not to be served
        self.paused: Literal["draining", "frozen"] | None = None  # either way, no new sequence is admitted
        self.asleep: set[str] = set()  # of "weights" and "kv_cache"
        self.has_cancelled = False  # set by whoever cancels a sequence that may be waiting
        self.generated = self.preempted = 0
        self.prefill_tokens = PREFILL_TOKENS[self.device.type]
        self.waiting: collections.deque[Sequence] = collections.deque()
        self.running: list[Sequence] = []
        self._max_running, self._recompute_kv = max_running, recompute_kv
        if self.device.type == "cpu":
            use_fewer_passes(model)
        self._shape = use_fast_path(model)  # of the keys; None on the plain path
        self._cache_tokens = 0
        if ranks:
            self._shape = ranks.start(model, self._shape)
        self.frames = ranks.frames if ranks else Frames(model)
        self.cores = Cores(self.device)
        # None while the weights sleep. Its frame is kept out of `frames`, so that later versions have the hooks that a
        # subclass of the worker adds to `model` after this.
        self._replica: Replica | None = ranks.replica({}) if ranks else Replica(Frames(model), {}, self.batched)
        if self._shape:
            memory_share /= ranks.size if ranks and self.device.type == "cpu" else 1
            affordable = int(memory_share * _free_memory(self.device)) // bytes_per_token(self._shape, model.dtype)
            self._cache_tokens = kv_cache_tokens or min(affordable, max_running * self.context)
            self.context = min(self.context, self._cache_tokens)
        self._runner = self._new_runner()
        self._changes = 0  # of the model's tensors

    @property
    def batched(self) -> bool:
        return self._shape is not None

    @property
    def weights(self) -> dict[str, Tensor]:
        return dict(self.model.named_parameters())

    @property
    def busy(self) -> bool:
        if self.version is None or self.asleep or self.paused == "frozen":
            return False
        return not self.drained or bool(self.waiting and not self.paused)

    @property
    def drained(self) -> bool:
        """Whether all that has been begun has ended. What is preempted stands at the head of the queue."""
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
        """Returns the sequences that have grown or ended."""
        ended = self._drop_cancelled()
        if not self.busy:
            return ended
        assert self._replica
        self._grow()
        ended += self._admit(self._replica)
        if not self.running:
            return ended
        batch, logits = self._runner.next_logits(self._replica, self.running, self.prefill_tokens)
        for sequence, drawn in zip(batch, sample(logits, batch) if batch else (), strict=True):
            self._extend(sequence, drawn)
        self.generated += len(batch)
        self._retire()
        return ended + batch

    def prepare(self, weights: Mapping[str, Tensor]) -> Prepared:
        """Do the slow part of an update while the old version serves. `weights` must not change afterwards."""
        return Prepared(self._changes, weights, self._replicate(weights))

    def swap(self, new: Prepared | Mapping[str, Tensor], version: int | str) -> None:
        """Take checked weights, between two steps. Running sequences go on, and their next tokens carry `version`."""
        if not isinstance(new, Prepared) or new.changes != self._changes:  # what it leaves as it was has changed
            new = self.prepare(new.weights if isinstance(new, Prepared) else new)
        old = [self._replica]  # the last reference, which another thread drops below
        for name, parameter in self.model.named_parameters():
            parameter.data = new.replica.weights[name]
        self._replica = None if "weights" in self.asleep else new.replica
        self._changes += 1
        # No answer is to begin from a prompt of which the old weights have computed a part.
        self._requeue([each for each in self.running if self._recompute_kv or not self._runner.started(each)])
        self.forget_prompts()
        self.version = version
        # Giving gigabytes back takes longer than a step.
        threading.Thread(target=self.cores.aside, args=(old.clear,), daemon=True).start()

    def probe(self, ids: list[int]) -> list[float]:
        """The log-probability of each token after the first."""
        assert self._replica
        return self._replica.score(ids)

    def forget_prompts(self) -> None:
        self._runner.forget_prompts()

    def retract(self) -> None:
        """Put the running sequences back in the queue, to compute their cache again."""
        self._requeue(self.running)

    def sleep(self, parts: Iterable[str]) -> None:
        """Give up the memory of the cache, the weights or both. Requests wait until they are back."""
        for part in set(parts) - self.asleep:
            if part == "weights":
                self._replica, self._changes = None, self._changes + 1
                put_away(self.model)
            else:
                self.retract()
                self._runner = PlainRunner()  # it holds nothing, and is never stepped
            self.asleep.add(part)
            if self.ranks:
                self.ranks.order("tidy" if part == "weights" else "drop the cache")
        release_memory()

    def wake(self, parts: Iterable[str]) -> None:
        for part in self.asleep & set(parts):
            if part == "weights":
                bring_back(self.model, self._home)
                self._replica, self._changes = self._replicate({}), self._changes + 1
            else:
                self._runner = self._new_runner()
            self.asleep.remove(part)

    def _grow(self) -> None:
        """Find room for each sequence's next token. Where there is none, the youngest give theirs up."""
        index = 0
        while index < len(self.running):
            if self._runner.grow(self.running[index]):
                index += 1
            else:
                self._requeue(self.running[-1:])
                self.preempted += 1

    def _requeue(self, sequences: list[Sequence]) -> None:
        for sequence in sequences:
            self._runner.release(sequence)
        self.waiting.extendleft(reversed(sequences))
        leaving = set(sequences)
        self.running = [sequence for sequence in self.running if sequence not in leaving]

    def _admit(self, replica: Replica) -> list[Sequence]:
        """First come, first served. Returns those that ended without running."""
        ended, budget = [], self.prefill_tokens - self._runner.backlog
        while self.waiting and len(self.running) < self._max_running and budget > 0:
            sequence = self.waiting[0]
            if self.paused and not sequence.admitted:
                break
            try:
                if sequence.score_prompt and not sequence.prompt_logprobs and not sequence.cancelled:
                    sequence.prompt_logprobs = replica.score(sequence.prompt, sequence.images)
                    budget -= len(sequence.prompt)
                if sequence.cancelled or not sequence.max_new_tokens:
                    sequence.finish = "abort" if sequence.cancelled else "length"
                elif (cost := self._runner.admit(replica, sequence)) is None:
                    break
                else:
                    self.running.append(sequence)
                    sequence.admitted, budget = True, budget - cost
            except (RuntimeError, ValueError) as error:  # such as no memory for its images; the others go on
                sequence.error, sequence.finish = f"the prompt can't be computed: {error}", "error"
            if sequence.finish:
                ended.append(sequence)
            self.waiting.popleft()
        return ended

    def _extend(self, sequence: Sequence, drawn: Drawn) -> None:
        assert self.version is not None
        if not math.isfinite(drawn.logprob):
            sequence.finish = "error"
            return
        if sequence.guide and (problem := sequence.guide.advance(drawn.token)):
            sequence.error, sequence.finish = problem, "error"
            return
        sequence.output.append(drawn.token)
        sequence.logprobs.append(drawn.logprob)
        if sequence.top_logprobs:
            sequence.best.append(drawn.best)
        if drawn.token in sequence.stop_ids:
            sequence.matched = drawn.token
        elif sequence.stops and not sequence.too_short:
            sequence.matched = sequence.stops.find(sequence.answer)
        sequence.versions.append(self.version)
        if sequence.matched is not None:
            sequence.finish = "stop"
        elif len(sequence.output) == sequence.max_new_tokens:
            sequence.finish = "length"

    def _drop_cancelled(self) -> list[Sequence]:
        ended = [sequence for sequence in self.running if sequence.cancelled]
        if self.has_cancelled:
            self.has_cancelled = False
            queued = [self.waiting.popleft() for _ in range(len(self.waiting))]  # others may be appending
            gone = {sequence for sequence in queued if sequence.cancelled}
            self.waiting.extendleft(sequence for sequence in reversed(queued) if sequence not in gone)
            ended += gone
        for sequence in ended:
            sequence.finish = "abort"
        self._retire()
        return ended

    def _replicate(self, weights: Mapping[str, Tensor]) -> Replica:
        return self.ranks.replica(weights) if self.ranks else Replica(self.frames, weights, self.batched)

    def _new_runner(self) -> PagedRunner | PlainRunner:
        if self._shape is None:
            return PlainRunner()
        heads = self.model.config.get_text_config().num_attention_heads
        blocks = blocks_for(self._cache_tokens) + 1  # a prompt's last block is held twice
        if self.ranks:
            return PagedRunner(self.ranks.cache(self._shape, heads, blocks, self.model.dtype))
        return PagedRunner(KVCache(self._shape, heads, blocks, self.model.dtype, self.device))

    def _retire(self) -> None:
        for sequence in self.running:
            if sequence.finish:
                self._runner.release(sequence)
        self.running = [sequence for sequence in self.running if not sequence.finish]


def _free_memory(device: torch.device) -> int:
    return torch.cuda.mem_get_info(device)[0] if device.type == "cuda" else psutil.virtual_memory().available
