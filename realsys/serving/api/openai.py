"""OpenAI's models and completions, with vLLM's additions for token ids."""

import itertools
import json
import time
from collections.abc import Callable, Iterable
from typing import Annotated, Any, Literal

from aiohttp import web
from pydantic import BeforeValidator

from realsys.serving.api.answers import Answer, finish, prepare, stream
from realsys.serving.api.frontend import Frontend
from realsys.serving.api.http import Handler, Refusal, read_json
from realsys.serving.api.openai_bodies import OpenAIBody
from realsys.serving.api.openai_chat import Choice, envelope, token_usage
from realsys.serving.api.prompts import RequestPrompt
from realsys.serving.api.settings import Many, TopLogprobs, batched
from realsys.validation import validate


class _Completion(OpenAIBody):
    add_special_tokens: bool = True
    logprobs: TopLogprobs | None = None
    prompt_logprobs: Literal[0] | None = None  # only 0: the prompt's own tokens are scored, without top alternatives
    best_of: Literal[1] = 1


class _FromText(_Completion):
    prompt: Annotated[Many[str], BeforeValidator(batched)]


class _FromIds(_Completion):
    prompt: Annotated[Many[Many[int]], BeforeValidator(batched)]


def routes(frontend: Frontend) -> dict[str, Handler]:
    started = int(time.time())

    async def model(request: web.Request) -> dict[str, Any]:
        check_model(frontend, request.match_info.get("name"))
        card = {"id": frontend.name, "object": "model", "created": started, "owned_by": "realsys"}
        limits = {"max_model_len": frontend.engine.context, "max_running": frontend.engine.max_running}
        return card | {"root": frontend.name} | limits

    async def models(request: web.Request) -> dict[str, Any]:
        return {"object": "list", "data": [await model(request)]}

    async def completions(request: web.Request) -> Any:
        fields = await read_json(request)
        body: Any = validate(_FromText if isinstance(batched(fields.get("prompt"))[0], str) else _FromIds, fields)
        if "max_tokens" in fields and fields["max_tokens"] is None:
            body.max_tokens = None
        options = {"add_special_tokens": body.add_special_tokens, "top_logprobs": body.logprobs or 0}
        prompts = [
            RequestPrompt(each, body, "prompt", score_prompt=body.prompt_logprobs == 0, **options)
            for each in body.prompt
        ]
        return await respond(request, frontend, body, prompts, "text_completion", lambda each: [choice(body, each)])

    def choice(body: _Completion, answer: Answer) -> Choice:
        sequence, places = answer.sequence, range(answer.start, answer.end)
        found = common_choice(frontend, body, answer) | {"text": answer.unsent(answer.text())}
        if body.logprobs is not None:
            names = [body.token_name(frontend.tokenizer, sequence.output[place]) for place in places]
            found["logprobs"] = {
                "tokens": names,
                "token_logprobs": sequence.logprobs[answer.start : answer.end],
                "text_offset": list(itertools.accumulate(map(len, names), initial=0))[:-1],
                "top_logprobs": [
                    {body.token_name(frontend.tokenizer, token): logprob for token, logprob in answer.ranked(place)}
                    for place in places
                ],
            }
        if not answer.start and body.return_token_ids:
            found["prompt_token_ids"] = sequence.prompt
        if not answer.start and sequence.score_prompt:
            scored = zip(sequence.prompt[1:], sequence.prompt_logprobs, strict=False)
            found["prompt_logprobs"] = [None, *({token: {"logprob": logprob}} for token, logprob in scored)]
        return found

    return {"GET /v1/models": models, "GET /v1/models/{name:.+}": model, "POST /v1/completions": completions}


def check_model(frontend: Frontend, name: str | None) -> None:
    if name and name != frontend.name:
        raise Refusal(404, f"model: this server has {frontend.name!r}, not {json.dumps(name):.200}")


def common_choice(frontend: Frontend, body: OpenAIBody, answer: Answer) -> Choice:
    matched = answer.sequence.matched if answer.finish else None
    found: Choice = {"index": answer.index, "logprobs": None, "finish_reason": answer.finish}
    found["stop_reason"] = None if matched in frontend.preparer.end_tokens else matched
    if body.return_token_ids:
        found["token_ids"] = answer.sequence.output[answer.start : answer.end]
    if body.return_weight_versions:
        found["weight_versions"] = answer.spans(answer.start)
    return found


async def respond(
    request: web.Request,
    frontend: Frontend,
    body: OpenAIBody,
    prompts: list[RequestPrompt],
    kind: str,
    choices: Callable[[Answer], Iterable[Choice]],
) -> Any:
    check_model(frontend, body.model)
    head = envelope(kind, frontend.name, body.stream, body.request_id)
    for prompt in prompts:
        prompt.rid, prompt.salt = head["id"], body.cache_salt
    answers = await prepare(frontend, prompts)
    wants_prompt_ids = kind == "chat.completion" and body.return_token_ids
    first = {"prompt_token_ids": answers[0].sequence.prompt} if wants_prompt_ids else {}

    def usage() -> dict[str, int]:
        given = sum(len(answer.sequence.prompt) for answer in answers[:: body.n])
        return token_usage(given, sum(answer.end for answer in answers))

    def events(answer: Answer) -> list[dict[str, Any]]:
        return [head | {"choices": [each]} | ({} if answer.start else first) for each in choices(answer)]

    def last() -> list[dict[str, Any]]:
        return [head | {"choices": [], "usage": usage()}] if body.stream_options.include_usage else []

    if body.stream:
        return await stream(request, frontend, answers, events, last=last)
    await finish(frontend, answers)
    return head | first | {"choices": [each for answer in answers for each in choices(answer)], "usage": usage()}
