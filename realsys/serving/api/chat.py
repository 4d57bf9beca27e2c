"""OpenAI's chat completions, with tools and inline images."""

import asyncio
import collections
import uuid
from typing import Any

from aiohttp import web

from realsys.chat.parser import Parser
from realsys.serving.api.answers import Answer
from realsys.serving.api.frontend import Frontend
from realsys.serving.api.http import Handler, read_body
from realsys.serving.api.openai import Choice, common_choice, respond
from realsys.serving.api.openai_bodies import ChatBody
from realsys.serving.api.prompts import RequestPrompt, naming


def routes(frontend: Frontend) -> dict[str, Handler]:
    async def chat(request: web.Request) -> Any:
        body = await read_body(request, ChatBody)
        prompt, opening = await asyncio.to_thread(_prompt, frontend, body)
        parsers = collections.defaultdict[int, Parser](
            lambda: frontend.preparer.template.parser(body.callable, opening)
        )
        return await respond(request, frontend, body, [prompt], "chat.completion", lambda x: choices(body, parsers, x))

    def choices(body: ChatBody, parsers: dict[int, Parser], answer: Answer) -> list[Choice]:
        choice, content = common_choice(frontend, body, answer), answer.unsent(answer.text())
        thoughts, calls = "", []
        if body.callable and answer.finish:
            parsed = parsers[answer.index].finish(content)
            thoughts, content = parsers[answer.index].unstreamed()
            calls = parsed.message().get("tool_calls", [])
        elif body.callable:
            thoughts, content = parsers[answer.index].feed(content)
        message: dict[str, Any] = {"content": content or (None if calls else "")}
        if thoughts:
            message["reasoning_content"] = thoughts
        if calls:
            message["tool_calls"] = [
                call | {"id": f"call_{uuid.uuid4().hex[:24]}"} | ({"index": index} if body.stream else {})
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


def _prompt(frontend: Frontend, body: ChatBody) -> tuple[RequestPrompt, str]:
    """The prompt, and what it has of the assistant's turn."""
    options = {"add_generation_prompt": body.add_generation_prompt and not body.continue_final_message}
    options |= {"continue_final_message": body.continue_final_message}
    messages = [message.model_dump() for message in body.messages]
    tools = [tool.model_dump(exclude_none=True) for tool in body.tools]
    with naming("messages"):
        text, images, opening = frontend.preparer.template.render(messages, tools, options | body.chat_template_kwargs)
    if body.callable:
        body.skip_special_tokens = False  # a call's tags may be special tokens
    prompt = RequestPrompt(text, body, "messages", tuple(images), "messages", False, top_logprobs=body.top_logprobs)
    return prompt, opening
