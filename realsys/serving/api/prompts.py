"""Turns a request's prompts into sequences that the engine can run. Errors name the request's field."""

import asyncio
import contextlib
import functools
import uuid
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

from realsys.chat.template import ChatTemplate
from realsys.errors import ConfigError
from realsys.limits import MAX_REQUEST_PIXEL_BYTES, MAX_SEQUENCES, TOO_LARGE, is_too_large, surely_over
from realsys.models.tokenizer import end_tokens
from realsys.models.vision import ImageReader, Images, is_vlm, pixel_bytes
from realsys.serving.api.settings import SamplingParams
from realsys.serving.engine import Engine
from realsys.serving.engine.logit_rules import CUTOFFS, PENALTIES, values_in
from realsys.serving.engine.sequence import Sequence
from realsys.serving.guidance import Guide, Guides
from realsys.serving.text import StopStrings


@dataclass
class RequestPrompt:
    content: str | list[int]
    settings: SamplingParams
    field: str  # the request's name for the content
    images: tuple[str, ...] = ()
    images_field: str = "images"  # the request's name for the images
    add_special_tokens: bool = True
    skipped_ids: frozenset[int] | None = None  # left out of the text, whatever `skip_special_tokens` says
    # As in `Sequence`:
    rid: str = ""
    salt: str = ""
    earlier: int = 0
    top_logprobs: int = 0
    score_prompt: bool = False
    score_from: int = 1
    wants_mask: bool = False
    routing_from: int | None = None


@contextlib.contextmanager
def naming(field: str) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise ConfigError(f"{field}: {error}") from None


class Preparer:
    def __init__(self, engine: Engine, tokenizer: Any, tool_format: Any = None) -> None:
        self._engine, self._tokenizer = engine, tokenizer
        self.end_tokens = end_tokens(engine.model.name_or_path, tokenizer, engine.model.generation_config)
        self._guides = Guides(tokenizer, engine.vocabulary, self.end_tokens)
        self.reader = ImageReader(engine.model.name_or_path) if is_vlm(engine.model) else None
        self.template = ChatTemplate(
            tokenizer, self.reader and self.reader.processor, tool_format=tool_format, declared_ends=self.end_tokens
        )
        self._read = functools.lru_cache(4)(self._read_uncached)  # a group's requests repeat the same images
        self._threads = ThreadPoolExecutor(4, "realsys-prompts")

    async def prepare(self, prompts: list[RequestPrompt]) -> list[list[Sequence]]:
        """The `n` sequences of each prompt."""
        if not 0 < sum(prompt.settings.n for prompt in prompts) <= MAX_SEQUENCES:
            raise ConfigError(f"the number of prompts times n must be between 1 and {MAX_SEQUENCES} sequences")
        if any(isinstance(each.content, str) or each.images or _guided(each.settings) for each in prompts):
            return await asyncio.wrap_future(self._threads.submit(self._prepare, prompts))  # may take seconds
        return self._prepare(prompts)

    def _prepare(self, prompts: list[RequestPrompt]) -> list[list[Sequence]]:
        groups = []
        for prompt in prompts:
            groups.append(self._sequences(prompt))
            if prompt.images and pixel_bytes(group[0].images for group in groups) > MAX_REQUEST_PIXEL_BYTES:
                most = MAX_REQUEST_PIXEL_BYTES >> 30
                raise ConfigError(f"{prompt.images_field}: the images take over {most} GiB; send fewer")
        return groups

    def _sequences(self, prompt: RequestPrompt) -> list[Sequence]:
        settings, engine = prompt.settings, self._engine
        ids, images = self._encode(prompt)
        budget = max(1, engine.context - len(ids)) if settings.max_tokens is None else settings.max_tokens
        with naming(f"{prompt.field} and {settings.spelling('max_tokens')}"):
            engine.check_room(len(ids), budget)
        named = {prompt.field: ids, "stop_token_ids": settings.stop_token_ids, "logit_bias": list(settings.logit_bias)}
        for name, tokens in named.items():
            with naming(name):
                engine.check_ids(tokens)
        if settings.min_tokens > prompt.earlier + budget:
            raise ConfigError(f"{settings.spelling('min_tokens')} is over {settings.spelling('max_tokens')}")
        if prompt.earlier >= len(ids):
            raise ConfigError("earlier must be less than the length of the prompt")
        guide = self._guide(settings, ids[len(ids) - prompt.earlier :]) if _guided(settings) else None
        stops = StopStrings(settings.stop, self._tokenizer) if settings.stop else None
        stop_ids, rid = frozenset(settings.stop_token_ids), prompt.rid or uuid.uuid4().hex
        rules = values_in(settings, PENALTIES | CUTOFFS)
        sequences = [
            Sequence(
                ids,
                budget,
                settings.temperature if settings.temperature >= 1e-6 else 0.0,
                settings.top_p,
                settings.top_k if 0 < settings.top_k < engine.vocabulary else None,
                stop_ids if settings.ignore_eos else stop_ids | self.end_tokens,
                min_new_tokens=settings.min_tokens,
                logit_bias=settings.logit_bias,
                stops=stops,
                guide=guide and guide.copy(),
                images=images,
                earlier=prompt.earlier,
                salt=prompt.salt,
                score_prompt=prompt.score_prompt,
                score_from=max(1, min(prompt.score_from, len(ids) - 1)),
                top_logprobs=prompt.top_logprobs,
                wants_mask=prompt.wants_mask,
                routing_from=prompt.routing_from,
                rid=rid,
                **rules,
            )
            for _ in range(settings.n)
        ]
        if settings.seed is not None:
            for copy, sequence in enumerate(sequences):
                sequence.seed = settings.seed + copy
        return sequences

    def _encode(self, prompt: RequestPrompt) -> tuple[list[int], Images | None]:
        content, context = prompt.content, self._engine.context
        with naming(prompt.field):
            if self._surely_too_long(content):
                raise ValueError(f"it does not fit the context of {context} tokens")
            if isinstance(content, str) and not prompt.images:
                first = self.template.begin_ids(content, templated=False) if prompt.add_special_tokens else []
                content = first + self._tokenizer.encode(content, add_special_tokens=False, verbose=False)
            if not content:
                raise ValueError("the prompt is empty")
        if not prompt.images:
            return list(content), None  # type: ignore[arg-type]
        with naming(prompt.images_field):
            if isinstance(content, str):
                return self._read(content, prompt.images)
            given = max(1, len(content) - prompt.earlier)  # an image token that the model sampled is no placeholder
            ids, images = self._read(tuple(content[:given]), prompt.images)
            return ids + content[given:], images

    def _surely_too_long(self, content: str | list[int]) -> bool:
        if not isinstance(content, str):
            return len(content) > self._engine.context * 2  # a shorter excess is refused later, with exact counts
        content.encode()  # raises ValueError on a lone surrogate
        if is_too_large(content):
            raise ValueError(f"it {TOO_LARGE}")
        return surely_over(self._engine.context, content, functools.partial(self._tokenizer.encode, verbose=False))

    def _read_uncached(self, content: str | tuple[int, ...], images: tuple[str, ...]) -> tuple[list[int], Images]:
        if not self.reader:
            raise ValueError("this model does not read images")
        return self.reader.read(content, images)

    def _guide(self, settings: SamplingParams, earlier: list[int]) -> Guide:
        with naming(settings.spelling("json_schema" if settings.regex is None else "regex")):
            if settings.regex is not None and settings.json_schema is not None:
                raise ValueError("give a regular expression or a JSON schema, not both")
            if settings.ignore_eos:
                raise ValueError("guidance ends an answer by the end token, so it can't go with ignore_eos")
            guide = self._guides.make(settings.regex, settings.json_schema)
            if problem := next(filter(None, map(guide.advance, earlier)), None):
                raise ValueError(problem)
            return guide


def _guided(settings: SamplingParams) -> bool:
    return settings.regex is not None or settings.json_schema is not None
