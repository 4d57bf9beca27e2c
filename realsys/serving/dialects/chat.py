"""OpenAI's chat completions, with tools and inline images."""

import asyncio
import uuid
from typing import Annotated, Any, Literal

from aiohttp import web
from pydantic import Field

from realsys.errors import ConfigError
from realsys.models.chat import Call, call_schema, render, settled_content, split_calls
from realsys.serving.answers import Answer
from realsys.serving.dialects.openai import Choice, OpenAIBody, common_choice, respond
from realsys.serving.frontend import Frontend
from realsys.serving.http import Handler, LenientBody, read_body
from realsys.serving.prompts import Prompt, naming
from realsys.serving.settings import Many, TopLogprobs, Whole


class _Url(LenientBody):
    url: str


class _Part(LenientBody):
    type: Literal["text", "image_url"]
    text: str = ""
    image_url: _Url = _Url(url="")


class _Invocation(LenientBody):
    name: str
    arguments: str | dict[str, Any] = "{}"


class _Call(LenientBody):
    id: str = ""
    type: Literal["function"] = "function"
    function: _Invocation


class _Message(LenientBody):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | Many[_Part] = ""
    name: str | None = None
    reasoning_content: str | None = None
    tool_calls: Many[_Call] = []
    tool_call_id: str | None = None


class _Function(LenientBody):
    name: str
    description: str | None = None
    parameters: dict[str, Any] | None = None


class _Tool(LenientBody):
    type: Literal["function"]
    function: _Function


class _Chat(OpenAIBody):
    UNSUPPORTED = (*OpenAIBody.UNSUPPORTED, "chat_template", "reasoning_effort")

    messages: Annotated[Many[_Message], Field(min_length=1)]
    max_tokens: Whole | None = None
    max_completion_tokens: Whole | None = None
    logprobs: bool = False
    top_logprobs: TopLogprobs = 0
    tools: Many[_Tool] = []
    tool_choice: Literal["none", "auto", "required"] | _Tool = "auto"
    parallel_tool_calls: bool = True
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    chat_template_kwargs: dict[str, Any] = {}

    @property
    def callable(self) -> list[dict[str, Any]]:
        """The functions that the answer may call."""
        chosen = self.tool_choice
        functions = [tool.function for tool in self.tools if chosen != "none"]
        return [each.model_dump() for each in functions if isinstance(chosen, str) or each.name == chosen.function.name]


def routes(frontend: Frontend) -> dict[str, Handler]:
    async def chat(request: web.Request) -> Any:
        body = await read_body(request, _Chat)
        if body.max_completion_tokens is not None:
            body.max_tokens = body.max_completion_tokens
        functions = body.callable
        if body.tool_choice not in ("none", "auto"):
            if not functions:
                raise ConfigError("tool_choice asks for a call, and no such function is in tools")
            if body.regex is not None or body.json_schema is not None:
                raise ConfigError("tool_choice asks for a call, so it can't go with other guidance")
            body.json_schema = call_schema(functions)
        prompt = await asyncio.to_thread(_prompt, frontend, body)
        names = {function["name"] for function in functions}
        return await respond(request, frontend, body, [prompt], "chat.completion", lambda x: choices(body, names, x))

    def choices(body: _Chat, names: set[str], answer: Answer) -> list[Choice]:
        choice, content, calls = common_choice(frontend, body, answer), answer.text(), list[Call]()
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
        return [opening] * (not answer.start) + [choice | {"delta": message}]

    def entry(body: _Chat, answer: Answer, place: int) -> dict[str, Any]:
        def described(token: int, logprob: float) -> dict[str, Any]:
            name = body.token_name(frontend.tokenizer, token)
            return {"token": name, "logprob": logprob, "bytes": list(frontend.tokenizer.decode([token]).encode())}

        best = [described(*each) for each in answer.ranked(place)[: body.top_logprobs]]
        return described(answer.sequence.output[place], answer.sequence.logprobs[place]) | {"top_logprobs": best}

    return {"POST /v1/chat/completions": chat}


def _prompt(frontend: Frontend, body: _Chat) -> Prompt:
    reader, messages = frontend.preparer.reader, []
    images: list[str] = []
    for message in body.messages:
        parts = [_Part(type="text", text=message.content)] if isinstance(message.content, str) else message.content
        images += [part.image_url.url for part in parts if part.type == "image_url"]
        content: Any = "\n".join(part.text for part in parts if part.type == "text")
        if reader:  # a processor's template takes parts, and a tokenizer's takes text
            content = [{"type": "text", "text": x.text} if x.type == "text" else {"type": "image"} for x in parts]
        given = {key: value for key, value in message.model_dump().items() if value}
        messages.append(given | {"role": message.role.replace("developer", "system"), "content": content})
    options = {"add_generation_prompt": body.add_generation_prompt and not body.continue_final_message}
    options |= {"continue_final_message": body.continue_final_message}
    tools = [tool.model_dump(exclude_none=True) for tool in body.tools]
    with naming("messages"):
        text = render(
            reader.processor if reader else frontend.tokenizer, messages, tools, options | body.chat_template_kwargs
        )
    return Prompt(text, body, "messages", tuple(images), "messages", False, top_logprobs=body.top_logprobs)
