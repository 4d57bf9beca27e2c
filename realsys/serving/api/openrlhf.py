"""The `/async_generate` of OpenRLHF's asynchronous actor, which gives one sample for one prompt."""

from typing import Annotated, Any

from aiohttp import web
from pydantic import ConfigDict, Field

from realsys.serving.api.answers import finish, prepare
from realsys.serving.api.frontend import Frontend
from realsys.serving.api.http import Handler, read_body
from realsys.serving.api.prompts import RequestPrompt
from realsys.serving.api.settings import Many, SamplingParams


class _Generate(SamplingParams):
    model_config = ConfigDict(extra="ignore")  # callers add their own bookkeeping

    BOOKKEEPING = ("n",)  # callers send their group's size, and one request for each of its samples

    prompts: Annotated[Many[str], Field(min_length=1, max_length=1)]
    include_stop_str_in_output: bool = True


def routes(frontend: Frontend) -> dict[str, Handler]:
    async def generate(request: web.Request) -> list[dict[str, Any]]:
        body = await read_body(request, _Generate)
        (answer,) = await prepare(frontend, [RequestPrompt(body.prompts[0], body, "prompts")])
        await finish(frontend, [answer])
        sequence = answer.sequence
        output: dict[str, Any] = {"text": answer.text(), "token_ids": sequence.output, "finish_reason": answer.finish}
        output["stop_reason"] = None if sequence.matched in frontend.preparer.end_tokens else sequence.matched
        return [{"outputs": [output], "prompt_token_ids": sequence.prompt}]

    return {"POST /async_generate": generate}
