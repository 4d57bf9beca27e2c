"""Continuous batching: each step admits what has room, and gives every running sequence one more token."""

import collections
import math
from collections.abc import Collection, Iterable, Mapping
from typing import Any, Literal

import psutil
import torch
from torch import Tensor

from realsys.models.attention import use_fast_path
from realsys.models.loading import context_length, vocabulary_size
from realsys.serving.kv_cache import bytes_per_token
from realsys.serving.runners import PagedRunner, PlainRunner
from realsys.serving.sampler import Drawn, sample
from realsys.serving.sequence import Sequence
from realsys.serving.sleep import bring_back, put_away, release_memory

PREFILL_TOKENS_PER_STEP = 2048  # so that a burst of prompts does not hold up those that are decoding


class Engine:
    """`submit` is for any thread, and all else for one. Without `kv_cache_tokens`, `memory_share` sizes the cache."""

    def __init__(
        self,
        model: Any,
        *,
        max_running: int = 256,
        max_context: int | None = None,
        kv_cache_tokens: int | None = None,
        memory_share: float = 0.25,
        recompute_kv: bool = False,
    ) -> None:
        self.model = model.requires_grad_(False)
        self.vocabulary = vocabulary_size(model)
        self.context = min(context_length(model), max_context or 1 << 62)
        self.version: int | str | None = 0  # None while the weights are not to be served
        self.paused: Literal["draining", "frozen"] | None = None  # either way, no sequence is admitted
        self.asleep: set[str] = set()  # of "weights" and "kv_cache"
        self.has_cancelled = False  # set by whoever cancels a sequence that may be waiting
        self.generated = 0
        self.waiting: collections.deque[Sequence] = collections.deque()
        self.running: list[Sequence] = []
        self._max_running, self._recompute_kv = max_running, recompute_kv
        self.device, self._shape, self._cache_tokens = model.device, use_fast_path(model), 0
        if self._shape:
            affordable = int(memory_share * _free_memory(model.device)) // bytes_per_token(self._shape, model.dtype)
            self._cache_tokens = kv_cache_tokens or min(affordable, max_running * self.context)
            self.context = min(self.context, self._cache_tokens)
        self._runner = self._new_runner()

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
        return bool(self.running or (self.waiting and not self.paused))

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
        if not self.paused:
            ended += self._admit()
        if not (batch := self.running):
            return ended
        for sequence, drawn in zip(batch, sample(self._runner.next_logits(batch), batch), strict=True):
            self._extend(sequence, drawn)
        self.generated += len(batch)
        self._retire()
        return ended + batch

    def swap(self, weights: Mapping[str, Tensor], version: int | str) -> None:
        """Take checked weights, between two steps. Running sequences go on, and their next tokens carry `version`."""
        self.version = None  # stays so if a device fails halfway
        for name, parameter in self.model.named_parameters():
            if name in weights:
                parameter.data = weights[name].to(parameter.device)
        self.forget_prompts()
        if self._recompute_kv:
            self.retract()
        self.version = version

    def forget_prompts(self) -> None:
        self._runner.forget_prompts()

    def retract(self) -> None:
        """Put the running sequences back in the queue, to compute their cache again."""
        for sequence in self.running:
            self._runner.release(sequence)
        self.waiting.extendleft(reversed(self.running))
        self.running = []

    def sleep(self, parts: Iterable[str]) -> None:
        """Give up the memory of the cache, the weights or both. Requests wait until they are back."""
        for part in set(parts) - self.asleep:
            if part == "weights":
                put_away(self.model)
            else:
                self.retract()
                self._runner = PlainRunner(self.model)  # it holds nothing, and is never stepped
            self.asleep.add(part)
        release_memory()

    def wake(self, parts: Iterable[str]) -> None:
        for part in self.asleep & set(parts):
            if part == "weights":
                bring_back(self.model, self.device)
            else:
                self._runner = self._new_runner()
            self.asleep.remove(part)

    @torch.inference_mode()
    def score(self, ids: list[int]) -> list[float]:
        return self._runner.score(ids)

    def _admit(self) -> list[Sequence]:
        """First come, first served. Returns those that ended without running."""
        ended, budget = [], PREFILL_TOKENS_PER_STEP
        while self.waiting and len(self.running) < self._max_running and budget > 0:
            sequence = self.waiting[0]
            try:
                if sequence.score_prompt and not sequence.prompt_logprobs and not sequence.cancelled:
                    sequence.prompt_logprobs = self._runner.score(sequence.prompt, sequence.images)
                    budget -= len(sequence.prompt)
                if sequence.cancelled or not sequence.max_new_tokens:
                    sequence.finish = "abort" if sequence.cancelled else "length"
                elif (cost := self._runner.admit(sequence)) is None:
                    break
                else:
                    self.running.append(sequence)
                    budget -= cost
            except (RuntimeError, ValueError) as error:  # such as no memory for its images; the others go on
                sequence.error, sequence.finish = f"the prompt can't be computed: {error}", "error"
            ended += [sequence] if sequence.finish else []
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

    def _new_runner(self) -> PagedRunner | PlainRunner:
        if self._shape is None:
            return PlainRunner(self.model)
        return PagedRunner(self.model, self._shape, self._cache_tokens, self.device)

    def _retire(self) -> None:
        for sequence in self.running:
            if sequence.finish:
                self._runner.release(sequence)
        self.running = [sequence for sequence in self.running if not sequence.finish]


def _free_memory(device: torch.device) -> int:
    return torch.cuda.mem_get_info(device)[0] if device.type == "cuda" else psutil.virtual_memory().available
