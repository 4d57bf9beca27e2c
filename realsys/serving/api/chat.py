"""OpenAI's chat completions, with tools and inline images."""

import asyncio
import uuid
from typing import Any

from aiohttp import web

from realsys.chat.messages import ToolCall, for_template, render, settled_content, split_calls
from realsys.serving.api.answers import Answer
from realsys.serving.api.frontend import Frontend
from realsys.serving.api.http import Handler, read_body
from realsys.serving.api.openai import Choice, common_choice, respond
from realsys.serving.api.openai_bodies import ChatBody
from realsys.serving.api.prompts import RequestPrompt, naming


def routes(frontend: Frontend) -> dict[str, Handler]:
    async def chat(request: web.Request) -> Any:
        body = await read_body(request, ChatBody)
        prompt = await asyncio.to_thread(_prompt, frontend, body)
        names = {function["name"] for function in body.callable}
        return await respond(request, frontend, body, [prompt], "chat.completion", lambda x: choices(body, names, x))

    def choices(body: ChatBody, names: set[str], answer: Answer) -> list[Choice]:
        choice, content, calls = common_choice(frontend, body, answer), answer.text(), list[ToolCall]()
        if names and answer.finish:
            content, calls = split_calls(content, names)
        elif names:
            content = settled_content(content)
        message: dict[str, Any] = {"content": answer.unsent(content) or (None if calls else "")}
        if calls:
            message["tool_calls"] = [
                {"id": f"call_{uuid.uuid4().hex[:24]}", "type": "function", "function": call._asdict()}
                | ({"index": index} if body.stream else {})
                for index, call in enumerate(calls if body.parallel_tool_calls else calls[:1])
            ]
            choice["finish_reason"] = "tool_calls" if answer.finish == "stop" else answer.finish
        if body.logprobs:
            choice["logprobs"] = {"content": [entry(body, answer, place) for place in range(answer.start, answer.end)]}
        if not body.stream:
            return [choice | {"message": {"role": "assistant", **message}}]
        opening = {"index": answer.index, "delta": {"role": "assistant", "content": ""}, "finish_reason": None}
        delta = choice | {"delta": message}
        return [delta] if answer.start else [opening, delta]

    def entry(body: ChatBody, answer: Answer, place: int) -> dict[str, Any]:
        def described(token: int, logprob: float) -> dict[str, Any]:
            name = body.token_name(frontend.tokenizer, token)
            return {"token": name, "logprob": logprob, "bytes": list(frontend.tokenizer.decode([token]).encode())}

        best = [described(*each) for each in answer.ranked(place)[: body.top_logprobs]]
        return described(answer.sequence.output[place], answer.sequence.logprobs[place]) | {"top_logprobs": best}

    return {"POST /v1/chat/completions": chat}


def _prompt(frontend: Frontend, body: ChatBody) -> RequestPrompt:
    reader = frontend.preparer.reader
    messages, images = for_template([message.model_dump() for message in body.messages], parts=reader is not None)
    options = {"add_generation_prompt": body.add_generation_prompt and not body.continue_final_message}
    options |= {"continue_final_message": body.continue_final_message}
    tools = [tool.model_dump(exclude_none=True) for tool in body.tools]
    with naming("messages"):
        text = render(
            reader.processor if reader else frontend.tokenizer, messages, tools, options | body.chat_template_kwargs
        )
    return RequestPrompt(text, body, "messages", tuple(images), "messages", False, top_logprobs=body.top_logprobs)
