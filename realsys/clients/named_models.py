"""The client of a run's named models, whether the run serves them or they are at a `url`."""

import asyncio
import functools
import math
from collections.abc import Awaitable, Callable, Sequence
from concurrent.futures import Future
from typing import Any

from realsys.background import Background
from realsys.chat.thoughts import after_thoughts
from realsys.clients.connection import Refused
from realsys.clients.messages import inline
from realsys.clients.replicas import Replicas
from realsys.config import RunConfig, Sampling
from realsys.config.named_models import NamedModelConfig
from realsys.errors import ConfigError
from realsys.models.named import ModelCallFailed, NamedModels, server_key
from realsys.validation import validate

FindModel = Callable[[str, int], Awaitable[str]]  # the URL of a model's server, by name and index, once it is up

_OPENAI_NAMES = {"max_new_tokens": "max_tokens", "min_new_tokens": "min_tokens"}
_FORWARDED_KEYS = ("seed", "chat_template_kwargs")


class NamedModelClient:
    """Each of the four methods that `NamedModel` offers takes one input, and returns plain data."""

    def __init__(self, settings: NamedModelConfig, replicas: Replicas) -> None:
        self._settings, self.replicas = settings, replicas
        self._card: dict[str, Any] | None = None
        self._describing = asyncio.Lock()

    async def card(self) -> dict[str, Any]:
        """The model's entry in `/v1/models`."""
        async with self._describing:
            self._card = self._card or _chosen_card(await self.replicas.call("/v1/models", None), self._settings.model)
        return self._card

    async def chat(self, messages: Any, **sampling: Any) -> dict[str, str]:
        messages = [{"role": "user", "content": messages}] if isinstance(messages, str) else messages
        choice = await self._complete("/v1/chat/completions", {"messages": messages}, sampling)
        message = choice["message"]
        thoughts = message.get("reasoning_content") or message.get("reasoning") or ""
        return _reply(message.get("content") or "", thoughts, choice["finish_reason"])

    async def generate(self, prompt: Any, **sampling: Any) -> dict[str, str]:
        sampling = {"max_new_tokens": Sampling().max_new_tokens} | sampling  # OpenAI's default is 16
        choice = await self._complete("/v1/completions", {"prompt": prompt}, sampling)
        return _reply(choice["text"], "", choice["finish_reason"])

    async def logprobs(self, ids: Any, start: int = 1, images: Sequence[Any] = ()) -> list[float]:
        if isinstance(ids, str) or not 1 <= start <= len(ids):
            raise ConfigError("logprobs takes a list of token ids, and a start from 1 to their number")
        scored = await self.scored_tokens(list(ids), start, images)
        if [token for token, _ in scored] != list(ids[start:]):
            raise ModelCallFailed("its server has scored other tokens than it was given. Does it truncate prompts?")
        return _finite([logprob for _, logprob in scored])

    async def score(self, messages: Any) -> float | list[float]:
        if not (await self.card()).get("score_head"):
            raise ConfigError("score needs a model with a score head, given by `path`")
        logits = _finite((await self.replicas.call("/score", {"input": messages}))["logits"])
        return logits[0] if len(logits) == 1 else logits

    async def scored_tokens(self, prompt: Any, start: int = 1, images: Sequence[Any] = ()) -> list[tuple[int, float]]:
        """The id and the log-probability of a prompt's tokens from `start` on. The prompt is a text, or ids."""
        card = await self._generating_card()
        if await self.has_generate_route():
            body = {"text" if isinstance(prompt, str) else "input_ids": prompt, "return_logprob": True}
            body |= {"logprob_start_len": start - 1, "sampling_params": {"max_new_tokens": 0, "temperature": 1.0}}
            body |= {"image_data": list(map(inline, images))} if images else {}
            triples = (await self.replicas.call("/generate", body))["meta_info"]["input_token_logprobs"]
            return [(token, logprob) for logprob, token, *_ in triples[1:]]
        if images:
            raise ConfigError("only realsys's and SGLang's servers score token ids with images")
        body = {"model": card["id"], "prompt": prompt, "max_tokens": 1, "prompt_logprobs": 0}
        entries = (await self.replicas.call("/v1/completions", body))["choices"][0]["prompt_logprobs"]
        return [(int(token), found["logprob"]) for entry in entries[start:] for token, found in entry.items()]

    async def has_generate_route(self) -> bool:
        """Whether the server scores a prompt at SGLang's `/generate`. vLLM does so at `/v1/completions`."""
        return (await self.card()).get("owned_by") in ("realsys", "sglang")

    async def _generating_card(self) -> dict[str, Any]:
        if (card := await self.card()).get("score_head"):
            raise ConfigError("it has a score head, so it offers only `score`")
        return card

    async def _complete(self, path: str, body: dict[str, Any], sampling: dict[str, Any]) -> dict[str, Any]:
        card = await self._generating_card()
        body = body | {"model": card["id"]} | _sampling_fields(sampling, card.get("owned_by") == "sglang")
        return (await self.replicas.call(path, body))["choices"][0]


class NamedModelClients:
    """All of a run's. They have a thread of their own, so that any thread or event loop may call `models`."""

    def __init__(self, run: RunConfig, find: FindModel, run_key: str) -> None:
        self.models = NamedModels(run.models, self._submit)
        self.clients: dict[str, NamedModelClient] = {}
        for name, settings in run.models.items():
            replicas = Replicas(settings, run.rollout, functools.partial(find, name), server_key(run_key, name))
            self.clients[name] = NamedModelClient(settings, replicas)
        self._background = Background("client of named models") if run.models else None

    def outages(self) -> list[float]:
        """When each outage began that calls now wait out."""
        return [since for each in self.clients.values() if (since := each.replicas.waiting_since)]

    def close(self) -> None:
        async def disconnect() -> None:
            await asyncio.gather(*(each.replicas.close() for each in self.clients.values()))

        if self._background:
            self._background.close(disconnect)

    def _submit(self, name: str, method: str, inputs: list[Any], options: dict[str, Any]) -> "Future[list[Any]]":
        assert self._background
        return self._background.submit(self._call(name, method, inputs, options))

    async def _call(self, name: str, method: str, inputs: list[Any], options: dict[str, Any]) -> list[Any]:
        calls: list[asyncio.Task[Any]] = []
        try:
            calls += [asyncio.create_task(getattr(self.clients[name], method)(each, **options)) for each in inputs]
            return await asyncio.gather(*calls)
        except (ModelCallFailed, Refused, ConfigError) as error:
            kind = type(error) if isinstance(error, ModelCallFailed) else ModelCallFailed
            raise kind(f"models.{name}: {error}".replace("REALSYS_API_KEY", f"models.{name}.api_key")) from None
        except (LookupError, TypeError, AttributeError) as error:
            raise ModelCallFailed(f"models.{name}: the input, or its server's answer, is odd ({error!r})") from None
        finally:
            for call in calls:
                call.cancel()


def _chosen_card(listing: dict[str, Any], name: str | None) -> dict[str, Any]:
    cards = {card["id"]: card for card in listing["data"]}
    if name in cards or (name is None and len(cards) == 1):
        return cards[name or next(iter(cards))]
    raise ConfigError(f"set `model` to one that its server has: {', '.join(sorted(cards)):.500}")


def _sampling_fields(given: dict[str, Any], is_sglang: bool) -> dict[str, Any]:
    """Only what is given is sent, so that a server that has only OpenAI's fields is not refused the rest."""
    own = {key: value for key, value in given.items() if key not in _FORWARDED_KEYS}
    settings = validate(Sampling, {"temperature": 0.0} | own).model_dump(exclude_unset=True, exclude_none=True)
    fields = {_OPENAI_NAMES.get(key, key): value for key, value in settings.items()}
    if schema := fields.pop("json_schema", None):
        fields["response_format"] = {"type": "json_schema", "json_schema": {"name": "answer", "schema": schema}}
    if not is_sglang and (regex := fields.pop("regex", None)):
        fields["structured_outputs"] = {"regex": regex}
    return fields | {key: given[key] for key in _FORWARDED_KEYS if key in given}


def _reply(content: str, thoughts: str, finish: str) -> dict[str, str]:
    """A server without a reasoning parser leaves the thoughts in the content."""
    if finish not in ("stop", "length"):
        raise ModelCallFailed(f"its answer ended as {finish!r}")
    text = after_thoughts(content)
    if text is None or (thoughts and not text.strip() and finish == "length"):
        raise ModelCallFailed("its answer ended within its thoughts. Raise max_new_tokens, or its max_context")
    return {"text": text, "thoughts": thoughts or content.removesuffix(text).strip(), "stop_reason": finish}


def _finite(numbers: list[Any]) -> list[float]:
    if not all(isinstance(each, int | float) and math.isfinite(each) for each in numbers):
        raise ModelCallFailed("it gave a number that is not finite")
    return numbers
