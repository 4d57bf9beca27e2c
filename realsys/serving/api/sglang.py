"""SGLang's `/generate` and `/health`, which is all that a run's own servers offer."""

import base64
import time
from typing import Annotated, Any, Self

from aiohttp import web
from pydantic import BeforeValidator, Field, model_validator

from realsys.errors import ConfigError
from realsys.serving.api.answers import Answer, finish, prepare, stream
from realsys.serving.api.frontend import Frontend
from realsys.serving.api.http import Handler, LenientBody, Refusal, read_json
from realsys.serving.api.prompts import RequestPrompt
from realsys.serving.api.settings import Many, SamplingParams, StrictWhole, TopLogprobs, batched, listed
from realsys.validation import validate

_DENSE_TOKENS = 256
_ROUTING_TOKENS = 2048  # in one event, since clients limit an event's size


class _Sampling(SamplingParams):
    UNSUPPORTED = ("stop_regex", "ebnf", "structural_tag")
    BOOKKEEPING = ("custom_params",)  # only a custom logit processor reads them

    max_tokens: StrictWhole | None = Field(128, alias="max_new_tokens")
    min_tokens: StrictWhole = Field(0, alias="min_new_tokens")
    seed: int | None = Field(None, alias="sampling_seed")
    include_stop_str_in_output: bool = Field(False, alias="no_stop_trim")
    regex: str | None = None
    json_schema: Any = None
    stream_interval: Annotated[int, Field(ge=1)] = 1

    @model_validator(mode="after")
    def _as_sglang(self) -> Self:
        if self.top_k == 0:
            raise ValueError("top_k should be at least 1, or -1 for off")
        if self.ignore_eos:
            self.stop_token_ids = []
        return self


class _Body(LenientBody):
    UNSUPPORTED = (
        "audio_data",
        "custom_logit_processor",
        "input_embeds",
        "lora_path",
        "priority",
        "return_hidden_states",
        "return_routed_experts",
        "session_params",
        "token_ids_logprob",
        "video_data",
    )

    input_ids: Annotated[Many[Many[int]], BeforeValidator(batched)] = []
    text: Annotated[Many[str], BeforeValidator(listed)] = []
    image_data: Many[Many[str]] = []
    sampling_params: Annotated[Many[_Sampling], BeforeValidator(listed)] = [_Sampling.model_validate({})]
    rid: Annotated[Many[str], BeforeValidator(listed)] = []
    cache_salt: str = ""
    return_logprob: bool = False
    logprob_start_len: Annotated[int, Field(ge=-1)] = -1
    top_logprobs_num: TopLogprobs = 0
    return_text_in_logprobs: bool = False
    stream: bool = False
    # Extensions that SGLang does not have:
    incremental: bool = False  # each event has only the new tokens, and only the last has the text
    earlier: StrictWhole = 0  # how many of the prompt's last tokens an interrupted request had generated
    sampling_mask: bool = False  # list the tokens that truncation kept, and give log-probabilities from after it
    routing_from: StrictWhole | None = None  # before the last event, send each token's experts from this position on

    def prompts(self) -> list[RequestPrompt]:
        if bool(self.input_ids) == bool(self.text):
            raise ConfigError("give either input_ids or text")
        if self.routing_from is not None and not self.stream:
            raise ConfigError("routing_from needs stream")
        contents, scored = self.input_ids or self.text, self.return_logprob and self.logprob_start_len >= 0
        if scored and self.top_logprobs_num:
            raise ConfigError("top_logprobs_num is not supported for the prompt; set logprob_start_len to -1")
        columns: dict[str, list[Any]] = {"sampling_params": self.sampling_params, "rid": self.rid or [""]}
        columns["image_data"] = self.image_data or [[]]
        for name, column in columns.items():
            if len(column) not in (1, len(contents)):
                raise ConfigError(f"{name} has {len(column)} entries for {len(contents)} prompts")
            columns[name] = column * (len(contents) // len(column))
        return [
            RequestPrompt(
                content,
                settings,
                "input_ids" if self.input_ids else "text",
                tuple(images),
                "image_data",
                rid=rid,
                salt=self.cache_salt,
                earlier=self.earlier,
                top_logprobs=self.top_logprobs_num,
                score_prompt=scored,
                score_from=self.logprob_start_len,
                wants_mask=self.sampling_mask,
                routing_from=self.routing_from,
            )
            for content, settings, rid, images in zip(contents, *columns.values(), strict=True)
        ]


def routes(frontend: Frontend) -> dict[str, Handler]:
    async def health(request: web.Request) -> int:
        if frontend.engine.version is None:
            raise Refusal(503, "the server has no verified weights loaded")
        return 1  # the body that OpenRLHF expects; other clients read only the status

    async def generate(request: web.Request) -> Any:
        body, batch = _parse(await read_json(request))
        answers = await prepare(frontend, body.prompts())
        batch |= len(answers) > 1

        sent: dict[int, int] = {}  # how many tokens each answer's last event had

        def events(answer: Answer) -> list[dict[str, Any]]:
            # Each of SGLang's events repeats the whole answer so far. To keep the total size linear, the gap between
            # events grows with the answer's length.
            before = sent.get(answer.index, 0)
            if not (body.incremental or answer.finish) and answer.end - before < (before - _DENSE_TOKENS) // 16:
                return []
            sent[answer.index] = answer.end
            reports = [*_routing(answer), _report(frontend, body, answer)]
            return [report | ({"index": answer.index} if batch else {}) for report in reports]

        if body.stream:
            return await stream(request, frontend, answers, events, interval=body.sampling_params[0].stream_interval)
        await finish(frontend, answers)
        replies = [_report(frontend, body, answer) for answer in answers]
        return replies if batch else replies[0]

    return {"POST /generate": generate, "GET /health": health, "GET /health_generate": health}


def _parse(fields: dict[str, Any]) -> tuple[_Body, bool]:
    """Returns the body in batch form, and whether the client sent a batch."""
    ids, images = fields.get("input_ids"), fields.pop("image_data", None)
    batch = isinstance(fields.get("text"), list) or batched(ids) is ids
    if images:
        fields["image_data"] = [listed(each or []) for each in (listed(images) if batch else [images])]
    return validate(_Body, fields), batch


def _routing(answer: Answer) -> list[dict[str, Any]]:
    """A finished answer's routing, with a row of bytes for each token. A model without experts has none."""
    parts = answer.sequence.routing if answer.finish else []
    chunks = (chunk for part in parts for chunk in part.wait().split(_ROUTING_TOKENS))
    return [{"routing": base64.b64encode(chunk.numpy().tobytes()).decode(), "tokens": len(chunk)} for chunk in chunks]


def _report(frontend: Frontend, body: _Body, answer: Answer) -> dict[str, Any]:
    def triples(pairs: Any) -> list[list[Any]]:
        decode = frontend.tokenizer.decode if body.return_text_in_logprobs else lambda ids: None
        return [[logprob, token, decode([token])] for token, logprob in pairs]

    sequence, start, end = answer.sequence, answer.start if body.incremental else 0, answer.end
    ids = sequence.output[start:end]
    meta: dict[str, Any] = {
        "id": sequence.rid if answer.prompt.settings.n == 1 else f"{sequence.rid}_{answer.index}",
        "finish_reason": None,
        "prompt_tokens": len(sequence.prompt),
        "completion_tokens": end,
        "cached_tokens": sequence.cached_tokens,
        "weight_version": str(sequence.versions[end - 1] if end else frontend.engine.version),
        "weight_versions": answer.spans(start),
    }
    if answer.finish:
        details: dict[str, Any] = {
            "stop": {"matched": sequence.matched},
            "length": {"length": end},
            "abort": {"message": "Aborted" if end else "Abort before prefill", "status_code": None, "err_type": None},
        }
        meta["finish_reason"] = {"type": answer.finish, **details[answer.finish]}
        meta["e2e_latency"] = time.monotonic() - answer.began
    if body.return_logprob:
        scored = zip(sequence.prompt, [None, *sequence.prompt_logprobs], strict=False) if sequence.score_prompt else ()
        meta["input_token_logprobs"] = triples(scored)[body.logprob_start_len :]
        meta["output_token_logprobs"] = triples(zip(ids, sequence.logprobs[start:end], strict=True))
        if sequence.wants_mask:
            meta["sampling_mask"] = sequence.masks[start:end]
        if sequence.top_logprobs:
            meta["output_top_logprobs"] = [triples(best.tolist()) for best in sequence.best[start:end]]
    text = answer.text() if answer.finish or not body.incremental else ""
    return {"text": text, "output_ids": ids, "meta_info": meta}
