"""vLLM's routes for token ids, which TRL uses for prompts with images and for sampling masks."""

import uuid
from typing import Annotated, Any

from aiohttp import web
from pydantic import Field

from realsys.errors import ConfigError
from realsys.serving.api.answers import Answer, finish, prepare
from realsys.serving.api.frontend import Frontend
from realsys.serving.api.http import Body, Handler, LenientBody, Refusal, read_body
from realsys.serving.api.openai import check_model
from realsys.serving.api.openai_bodies import OpenAIBody
from realsys.serving.api.prompts import RequestPrompt
from realsys.serving.api.settings import Many, TopLogprobs
from realsys.serving.engine.sampler import MAX_MASK_TOKENS


class _TokenSampling(OpenAIBody):
    UNSUPPORTED = (*OpenAIBody.UNSUPPORTED, "stream")
    BOOKKEEPING = ("output_kind",)

    logprobs: TopLogprobs | None = None


class _Features(LenientBody):
    images: Many[str]  # as `rendered` gave them. vLLM's own features are tensors, which clients only pass along


class _FromTokens(Body):
    UNSUPPORTED = ("stream", "priority")

    model: str | None = None
    request_id: str = ""
    cache_salt: str = ""
    token_ids: Annotated[Many[int], Field(min_length=1)]
    features: _Features | None = None
    sampling_params: _TokenSampling = _TokenSampling.model_validate({})


def rendered(frontend: Frontend, answer: Answer) -> dict[str, Any]:
    """The reply of `/v1/chat/completions/render`: a chat's prompt, as `/inference/v1/generate` takes it."""
    sequence, features = answer.sequence, None
    if sequence.images:
        places = [{"offset": start, "length": len(image.tokens)} for start, image in sequence.images.placed]
        features = {"mm_placeholders": {"image": places}, "images": answer.prompt.images}
    return {"model": frontend.name, "token_ids": sequence.prompt, "features": features}


def routes(frontend: Frontend) -> dict[str, Handler]:
    async def generate(request: web.Request) -> dict[str, Any]:
        body = await read_body(request, _FromTokens)
        check_model(frontend, body.model)
        settings, rid = body.sampling_params, body.request_id or uuid.uuid4().hex
        if frontend.sampling_masks and not 0 < settings.top_k <= MAX_MASK_TOKENS:
            raise ConfigError(f"top_k: with --return-sampling-mask it must be from 1 to {MAX_MASK_TOKENS}")
        images = tuple(body.features.images) if body.features else ()
        prompt = RequestPrompt(body.token_ids, settings, "token_ids", images, "features", rid=rid, salt=body.cache_salt)
        prompt.top_logprobs, prompt.wants_mask = settings.logprobs or 0, frontend.sampling_masks
        await finish(frontend, answers := await prepare(frontend, [prompt]))
        return {"request_id": rid, "choices": [_choice(answer, settings.logprobs is not None) for answer in answers]}

    async def schema(request: web.Request) -> dict[str, Any]:
        """Only the paths: TRL looks here for the route above."""
        paths = {resource.canonical: dict[str, Any]() for resource in request.app.router.resources()}
        return {"openapi": "3.1.0", "info": {"title": "realsys serve", "version": "1"}, "paths": paths}

    return {"POST /inference/v1/generate": generate, "GET /openapi.json": schema}


def _choice(answer: Answer, with_logprobs: bool) -> dict[str, Any]:
    sequence = answer.sequence
    if None in sequence.masks:
        raise Refusal(400, f"top_k: with the tokens that tie, a sampling mask has over {MAX_MASK_TOKENS}; lower it")

    def entry(place: int) -> dict[str, Any]:
        mask = sequence.masks[place] if sequence.wants_mask else None
        best = [_described(token, logprob) for token, logprob in answer.ranked(place) if not mask or token in mask]
        return _described(sequence.output[place], sequence.logprobs[place]) | {"top_logprobs": best}

    return {
        "index": answer.index,
        "finish_reason": answer.finish,
        "token_ids": sequence.output,
        "logprobs": {"content": [entry(place) for place in range(answer.end)]} if with_logprobs else None,
        "sampling_mask": sequence.masks if sequence.wants_mask else None,
    }


def _described(token: int, logprob: float) -> dict[str, Any]:
    return {"token_id": token, "token": f"token_id:{token}", "logprob": logprob}  # vLLM had `token` before 0.32
