"""Continuous batching: each step admits what has room, and gives every running sequence one more token."""

import collections
import math
from collections.abc import Mapping
from typing import Any

import psutil
import torch
from torch import Tensor

from realsys.models.attention import use_fast_path
from realsys.models.loading import context_length, vocabulary_size
from realsys.serving.kv_cache import bytes_per_token
from realsys.serving.runners import PagedRunner, PlainRunner
from realsys.serving.sampler import sample
from realsys.serving.sequence import Sequence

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
        self.version: int | None = 0  # None while the weights are not to be served
        self.generated = 0
        self.waiting: collections.deque[Sequence] = collections.deque()
        self.running: list[Sequence] = []
        self._max_running, self._recompute_kv = max_running, recompute_kv
        self._runner: PagedRunner | PlainRunner = PlainRunner(model)
        if shape := use_fast_path(model):
            affordable = int(memory_share * _free_memory(model.device)) // bytes_per_token(shape, model.dtype)
            tokens = kv_cache_tokens or min(affordable, max_running * self.context)
            self.context = min(self.context, tokens)
            self._runner = PagedRunner(model, shape, tokens)

    @property
    def batched(self) -> bool:
        return isinstance(self._runner, PagedRunner)

    @property
    def weights(self) -> dict[str, Tensor]:
        return dict(self.model.named_parameters())

    @property
    def busy(self) -> bool:
        return self.version is not None and bool(self.running or self.waiting)

    def check(self, sequence: Sequence) -> None:
        """Raise ValueError for a sequence that could never run."""
        if not sequence.prompt:
            raise ValueError("the prompt is empty")
        if len(sequence.prompt) + sequence.max_new_tokens > self.context:
            raise ValueError(
                f"the prompt's {len(sequence.prompt)} tokens and max_new_tokens of {sequence.max_new_tokens} "
                f"don't fit the context of {self.context}"
            )
        if not 0 <= min(sequence.prompt) <= max(sequence.prompt) < self.vocabulary:
            raise ValueError(f"input_ids must be from 0 to {self.vocabulary - 1}")

    def submit(self, sequence: Sequence) -> None:
        self.check(sequence)
        self.waiting.append(sequence)

    @torch.inference_mode()
    def step(self) -> list[Sequence]:
        """Returns the sequences that have grown or ended."""
        if self.version is None:
            return []
        ended = [sequence for sequence in self.running if sequence.cancelled]
        for sequence in ended:
            sequence.finish = "abort"
        self._retire()
        ended += self._admit()
        if not (batch := self.running):
            return ended
        for sequence, token, logprob in zip(batch, *sample(self._runner.next_logits(batch), batch), strict=True):
            if not math.isfinite(logprob):
                sequence.finish = "error"
                continue
            sequence.output.append(token)
            sequence.logprobs.append(logprob)
            sequence.versions.append(self.version)
            if token in sequence.stop_ids:
                sequence.finish = "stop"
            elif len(sequence.output) == sequence.max_new_tokens:
                sequence.finish = "length"
        self.generated += len(batch)
        self._retire()
        return ended + batch

    def swap(self, weights: Mapping[str, Tensor], version: int) -> None:
        """Take checked weights, between two steps. Running sequences go on, and their next tokens carry `version`."""
        self.version = None  # stays so if a device fails halfway
        for name, parameter in self.model.named_parameters():
            parameter.data = weights[name].to(parameter.device)
        self._runner.forget_prompts()
        if self._recompute_kv:
            for sequence in self.running:
                self._runner.release(sequence)
            self.waiting.extendleft(reversed(self.running))
            self.running = []
        self.version = version

    @torch.inference_mode()
    def score(self, ids: list[int]) -> list[float]:
        return self._runner.score(ids)

    def _admit(self) -> list[Sequence]:
        """First come, first served. Returns those that ended without running."""
        ended, budget = [], PREFILL_TOKENS_PER_STEP
        while self.waiting and len(self.running) < self._max_running and budget > 0:
            sequence = self.waiting[0]
            if sequence.cancelled or not sequence.max_new_tokens:
                ended.append(sequence)
            elif (cost := self._runner.admit(sequence)) is None:
                break
            else:
                self.running.append(sequence)
                budget -= cost
            if sequence.score_prompt and not sequence.cancelled and not sequence.output:
                sequence.prompt_logprobs = self._runner.score(sequence.prompt)
                budget -= len(sequence.prompt)
            self.waiting.popleft()
        for sequence in ended:
            sequence.finish = "abort" if sequence.cancelled else "length"
        return ended

    def _retire(self) -> None:
        for sequence in self.running:
            if sequence.finish:
                self._runner.release(sequence)
        self.running = [sequence for sequence in self.running if not sequence.finish]


def _free_memory(device: torch.device) -> int:
    return torch.cuda.mem_get_info(device)[0] if device.type == "cuda" else psutil.virtual_memory().available
