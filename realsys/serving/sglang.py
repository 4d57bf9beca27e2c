"""SGLang's native dialect: `/generate` and `/health`."""

import asyncio
import contextlib
import itertools
import json
import time
import uuid
from typing import Annotated, Any, Self

from aiohttp import web
from pydantic import BaseModel, ConfigDict, Field, field_validator, model_validator

from realsys.errors import ConfigError
from realsys.serving.frontend import Frontend, Refusal
from realsys.serving.sequence import Sequence
from realsys.validation import validate

MAX_SEQUENCES = 4096  # of one request
KEEPALIVE_SECONDS = 1.0
_UNSUPPORTED = ("image_data", "lora_path", "top_logprobs_num", "token_ids_logprob", "return_routed_experts")


class _Sampling(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True, allow_inf_nan=False)

    max_new_tokens: Annotated[int, Field(ge=0)] = 128
    temperature: Annotated[float, Field(ge=0, le=1e6)] = 1.0
    top_p: Annotated[float, Field(gt=0, le=1)] = 1.0
    top_k: int = -1
    n: Annotated[int, Field(ge=1, le=MAX_SEQUENCES)] = 1
    stop_token_ids: list[int] | None = None
    ignore_eos: bool = False
    skip_special_tokens: bool = True
    no_stop_trim: bool = False
    sampling_seed: int | None = None
    stream_interval: Annotated[int, Field(ge=1)] | None = None

    @field_validator("top_k")
    @classmethod
    def _top_k(cls, value: int) -> int:
        if value < 1 and value != -1:
            raise ValueError("should be at least 1, or -1 for off")
        return value


class _Body(BaseModel):
    model_config = ConfigDict(extra="allow", strict=True)

    input_ids: list[list[int]] | None = None
    text: list[str] | None = None
    sampling_params: list[_Sampling] = [_Sampling()]
    rid: list[str] | None = None
    return_logprob: bool = False
    logprob_start_len: Annotated[int, Field(ge=-1)] = -1
    return_text_in_logprobs: bool = False
    stream: bool = False
    incremental: bool = False  # ours: each event has only the new tokens, and only the last has the text

    @model_validator(mode="after")
    def _check(self) -> Self:
        if (self.input_ids is None) == (self.text is None):
            raise ValueError("give either input_ids or text")
        for name in _UNSUPPORTED:
            if (self.model_extra or {}).get(name):
                raise ValueError(f"{name} is not supported by this server")
        count = len(self.input_ids or self.text or ())
        if len(self.sampling_params) == 1:
            self.sampling_params = self.sampling_params * count
        if not count or len(self.sampling_params) != count or (self.rid and len(self.rid) != count):
            raise ValueError("a batch needs at least one prompt, and sampling_params and rid need an entry for each")
        if sum(params.n for params in self.sampling_params) > MAX_SEQUENCES:
            raise ValueError(f"the prompts times n come to more than {MAX_SEQUENCES} sequences")
        return self


def routes(frontend: Frontend) -> list[web.RouteDef]:
    async def health(request: web.Request) -> web.Response:
        return web.Response(status=503 if frontend.engine.version is None else 200)

    async def generate(request: web.Request) -> web.StreamResponse:
        body, batch = _parse(await request.read())
        items = _items(frontend, body)
        batch |= len(items) > 1
        interval = (body.sampling_params[0].stream_interval or 1) if body.stream else None
        with frontend.generating([item.sequence for item in items], interval) as news:
            if body.stream:
                return await _stream(request, frontend, items, news, batch)
            while not all(item.sequence.finish for item in items):
                await news.wait()
                news.clear()
            if any(item.sequence.finish == "error" for item in items):
                raise Refusal(500, _NOT_FINITE)
            replies = [item.report() for item in items]
            return web.json_response(replies if batch else replies[0])

    return [web.post("/generate", generate), web.get("/health", health)]


_NOT_FINITE = "the model's logits are not finite"


def _parse(content: bytes) -> tuple[_Body, bool]:
    """The body with every single value made a batch of one, and whether it was a batch."""
    try:
        fields = json.loads(content)
    except (ValueError, RecursionError) as error:
        raise Refusal(400, f"the body is not JSON: {error}") from None
    if not isinstance(fields, dict):
        raise Refusal(400, "the body should be a JSON object")
    fields = {name: value for name, value in fields.items() if value is not None}
    ids = fields.get("input_ids")
    batch = isinstance(fields.get("text"), list) or (isinstance(ids, list) and bool(ids) and isinstance(ids[0], list))
    if isinstance(ids, list) and not batch:
        fields["input_ids"] = [ids]
    for name in ("text", "sampling_params", "rid"):
        if name in fields and not isinstance(fields[name], list):
            fields[name] = [fields[name]]
    try:
        return validate(_Body, fields), batch
    except ConfigError as error:
        raise Refusal(400, str(error)) from None


def _items(frontend: Frontend, body: _Body) -> "list[_Item]":
    try:
        prompts = body.input_ids or [frontend.tokenizer.encode(text) for text in body.text or ()]
    except (TypeError, ValueError):
        raise Refusal(400, "text is not valid Unicode") from None
    items = []
    for index, (prompt, params) in enumerate(zip(prompts, body.sampling_params, strict=True)):
        for copy in range(params.n):
            sequence = Sequence(
                prompt,
                params.max_new_tokens,
                params.temperature if params.temperature >= 1e-6 else 0.0,
                params.top_p,
                params.top_k if 0 < params.top_k < frontend.engine.vocabulary else None,
                frozenset() if params.ignore_eos else frontend.end_tokens.union(params.stop_token_ids or ()),
                score_prompt=body.return_logprob and body.logprob_start_len >= 0,
            )
            if params.sampling_seed is not None:
                sequence.seed = params.sampling_seed + copy
            rid = body.rid[index] if body.rid and params.n == 1 else uuid.uuid4().hex
            items.append(_Item(frontend, body, params, sequence, rid))
    return items


class _Item:
    """A sequence, and how much of it has been reported."""

    def __init__(self, frontend: Frontend, body: _Body, params: _Sampling, sequence: Sequence, rid: str) -> None:
        self._frontend, self._body, self._params, self._rid = frontend, body, params, rid
        self.sequence, self.sent, self.done = sequence, 0, False
        self._started = time.monotonic()

    def report(self) -> dict[str, Any]:
        sequence, body = self.sequence, self._body
        finish = sequence.finish  # before the length: the engine may be appending
        start, end = self.sent if body.incremental else 0, len(sequence.versions)
        self.sent, self.done = end, finish is not None
        ids = sequence.output[start:end]
        spans, position = [], start
        for version, run in itertools.groupby(sequence.versions[start:end]):
            spans.append({"version": str(version), "start": position, "end": (position := position + len(list(run)))})
        meta: dict[str, Any] = {
            "id": self._rid,
            "finish_reason": None,
            "prompt_tokens": len(sequence.prompt),
            "completion_tokens": end,
            "cached_tokens": sequence.cached_tokens,
            "weight_version": str(sequence.versions[end - 1] if end else self._frontend.engine.version),
            "weight_versions": spans,
        }
        if finish:
            details: dict[str, Any] = {"stop": {"matched": ids and ids[-1]}, "length": {"length": end}}
            detail = details.get(finish, {"message": "Aborted"})
            meta |= {"finish_reason": {"type": finish, **detail}, "e2e_latency": time.monotonic() - self._started}
        if body.return_logprob:
            meta["output_token_logprobs"] = self._triples(sequence.logprobs[start:end], ids)
            scored = self._triples([None, *sequence.prompt_logprobs], sequence.prompt) if sequence.score_prompt else []
            meta["input_token_logprobs"] = scored[body.logprob_start_len :]
        text = ""
        if finish or not body.incremental:
            shown = sequence.output[: end - (finish == "stop" and not self._params.no_stop_trim)]
            text = self._frontend.tokenizer.decode(shown, skip_special_tokens=self._params.skip_special_tokens)
        return {"text": text if finish else text.rstrip("\ufffd"), "output_ids": ids, "meta_info": meta}

    def _triples(self, logprobs: list[Any], ids: list[int]) -> list[list[Any]]:
        decode = self._frontend.tokenizer.decode if self._body.return_text_in_logprobs else lambda ids: None
        return [[logprob, token, decode([token])] for logprob, token in zip(logprobs, ids, strict=False)]


async def _stream(
    request: web.Request, frontend: Frontend, items: list[_Item], news: asyncio.Event, batch: bool
) -> web.StreamResponse:
    response = web.StreamResponse(headers={"Content-Type": "text/event-stream", "Cache-Control": "no-cache"})
    with contextlib.suppress(ConnectionError):  # the client has gone
        await response.prepare(request)
        generated = frontend.engine.generated
        while not all(item.done for item in items):
            try:
                async with asyncio.timeout(KEEPALIVE_SECONDS):
                    await news.wait()
            except TimeoutError:
                # A comment, while the engine works for others: a client can tell being queued from a stall.
                if generated != (generated := frontend.engine.generated):
                    await response.write(b": busy\n\n")
                continue
            news.clear()
            events = []
            for index, item in enumerate(items):
                if not item.done and (item.sequence.finish or len(item.sequence.versions) > item.sent):
                    event = item.report() | ({"index": index} if batch else {})
                    failed = item.done and item.sequence.finish == "error"
                    events.append({"error": {"message": _NOT_FINITE}} if failed else event)
            await response.write("".join(f"data: {json.dumps(event)}\n\n" for event in events).encode())
        await response.write_eof(b"data: [DONE]\n\n")
    return response
