"""Serves a model with a score head. The inputs that wait are scored together, in plain transformers."""

import asyncio
import collections
import functools
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

import torch
import transformers
from aiohttp import web

from realsys.chat.messages import as_text, for_template
from realsys.chat.template import ChatTemplate
from realsys.errors import ConfigError
from realsys.limits import surely_over
from realsys.memory.estimate import PREFILL_TOKENS
from realsys.models.cpu.cores import Cores
from realsys.models.loading import vocabulary_size
from realsys.serving.api.http import Body, Handler, Refusal, read_body
from realsys.serving.api.settings import Many

_Waiting = tuple[list[int], Future[list[float]]]


class _ScoreBody(Body):
    input: str | Many[int] | Many[dict[str, Any]]


class ScoreServer:
    """One thread calls `poll`, and `wake` wakes that thread."""

    def __init__(
        self, model: Any, tokenizer: Any, context: int, max_running: int, cores: Cores, wake: Callable[[], None]
    ) -> None:
        self._model, self._tokenizer, self._template = model, tokenizer, ChatTemplate(tokenizer)
        self._max_running, self._cores, self._wake = max_running, cores, wake
        self._config = model.config.get_text_config()
        self._pad_id = getattr(self._config, "pad_token_id", None)
        is_encoder = type(model.config) in transformers.MODEL_FOR_MASKED_LM_MAPPING
        # RoBERTa's positions begin at 2, so its config has two more than it can use.
        self.context = min(context, tokenizer.model_max_length) if is_encoder else context
        self.waiting = collections.deque[_Waiting]()
        self.scored = 0

    def routes(self, name: str) -> dict[str, Handler]:
        async def health(request: web.Request) -> int:
            return 1

        async def models(request: web.Request) -> dict[str, Any]:
            return {"data": [{"id": name, "owned_by": "realsys", "max_model_len": self.context, "score_head": True}]}

        async def score(request: web.Request) -> dict[str, Any]:
            ids = await asyncio.to_thread(self._encode, (await read_body(request, _ScoreBody)).input)
            self.waiting.append((ids, logits := Future[list[float]]()))
            self._wake()
            return {"logits": await asyncio.wrap_future(logits)}

        return {"GET /health": health, "GET /v1/models": models, "POST /score": score}

    def poll(self) -> bool:
        """Score one batch. Returns whether more inputs wait."""
        if batch := self._take_batch():
            self._cores.claim()
            try:
                for (_, future), logits in zip(batch, self._logits([ids for ids, _ in batch]), strict=True):
                    future.set_result(logits)
            except (RuntimeError, ValueError, IndexError) as error:  # such as no memory; later inputs may do
                for _, future in batch:
                    future.set_exception(Refusal(500, f"the input can't be scored: {error}"))
            self.scored += len(batch)
        if not self.waiting:
            self._cores.release()
        return bool(self.waiting)

    def _take_batch(self) -> list[_Waiting]:
        """In the order of arrival, while the padded batch has no more tokens than the memory plan allows."""
        batch: list[_Waiting] = []
        width = 0
        while self.waiting and len(batch) < self._max_running:
            width = max(width, len(self.waiting[0][0]))
            if batch and width * (len(batch) + 1) > PREFILL_TOKENS:
                break
            ids, future = self.waiting.popleft()
            if future.set_running_or_notify_cancel():
                batch.append((ids, future))
        return batch

    @torch.inference_mode()
    def _logits(self, batch: list[list[int]]) -> list[list[float]]:
        """A decoder's head reads the last token that is not padding. Where a model has no padding token, transformers
        takes only one input at a time. So for this batch, a token that ends no input stands in."""
        pad_id, last = self._pad_id, {ids[-1] for ids in batch}
        if pad_id is None:
            pad_id = self._config.pad_token_id = min(set(range(len(last) + 1)) - last)
        width, device = max(map(len, batch)), self._model.device
        ids = torch.tensor([each + [pad_id] * (width - len(each)) for each in batch], device=device)
        mask = torch.tensor([[1] * len(each) + [0] * (width - len(each)) for each in batch], device=device)
        options = {"use_cache": False} if getattr(self._config, "use_cache", False) else {}
        return self._model(input_ids=ids, attention_mask=mask, **options).logits.float().tolist()

    def _encode(self, given: Any) -> list[int]:
        if given and isinstance(given[0], int):
            ids = given
        else:
            text, templated = self._as_text(given)
            encode = functools.partial(self._tokenizer.encode, add_special_tokens=not templated, verbose=False)
            if surely_over(self.context, text, encode):
                raise ConfigError(f"the input does not fit the context of {self.context} tokens")
            ids = encode(text)
        if len(ids) > self.context:
            raise ConfigError(f"the input's {len(ids)} tokens don't fit the context of {self.context}")
        if not ids or not 0 <= min(ids) <= max(ids) < vocabulary_size(self._model):
            raise ConfigError(f"the input should have tokens, with ids from 0 to {vocabulary_size(self._model) - 1}")
        return ids

    def _as_text(self, given: Any) -> tuple[str, bool]:
        """The text, and whether the chat template has made it. A template writes its special tokens itself."""
        if isinstance(given, str) or not given:
            return given or "", False
        try:
            messages = for_template(given, parts=True)[0]
        except (LookupError, TypeError, AttributeError):
            raise ConfigError("a message should be an object with a 'role' and a 'content'") from None
        if any(part["type"] != "text" for message in messages for part in message["content"]):
            raise ConfigError("a model with a score head takes only text, and a message has an image")
        if not self._template.exists:
            return "\n\n".join(as_text(message["content"]) for message in messages), False
        options = {"add_generation_prompt": False, "continue_final_message": False}
        return self._template.render(given, options=options).text, True
