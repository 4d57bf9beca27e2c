"""OpenAI's Responses API, translated to and from a chat completion. The server and the agents' proxy both use it."""

import json
import time
import uuid
from collections.abc import Awaitable, Callable, Iterator
from typing import Any, Literal

from aiohttp import web

from realsys.chat.messages import Message
from realsys.errors import ConfigError
from realsys.serving.api.http import LenientBody, read_body
from realsys.serving.api.openai_bodies import ChatBody
from realsys.serving.api.openai_chat import ChatTurn
from realsys.serving.api.settings import Many
from realsys.validation import validate

OutputItem = dict[str, Any]

# The fields that have the same name and meaning in a chat completion.
_SAME_IN_CHAT = {"model", "temperature", "top_p", "parallel_tool_calls", "chat_template_kwargs"}


class _Part(LenientBody):
    type: Literal["input_text", "output_text", "input_image", "reasoning_text", "summary_text"]
    text: str = ""
    image_url: str = ""


class _Item(LenientBody):
    type: Literal["message", "reasoning", "function_call", "function_call_output"] = "message"
    role: str = "user"
    content: str | Many[_Part] = ""
    summary: Many[_Part] = []
    call_id: str = ""
    name: str = ""
    arguments: str = "{}"
    output: str | Many[_Part] = ""


class _Function(LenientBody):
    type: Literal["function"]
    name: str
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool = False


class _Text(LenientBody):
    format: dict[str, Any] = {"type": "text"}


class _Reasoning(LenientBody):
    effort: str | None = None
    summary: str | None = None


class _ResponsesBody(LenientBody):
    UNSUPPORTED = ("background", "conversation", "prompt", "top_logprobs")

    input: str | Many[_Item]
    model: str = ""
    instructions: str = ""
    previous_response_id: str = ""
    max_output_tokens: int | None = None
    temperature: float | None = None
    top_p: float | None = None
    tools: Many[_Function] = []
    tool_choice: str | _Function = "auto"
    parallel_tool_calls: bool = True
    text: _Text = _Text()
    reasoning: _Reasoning = _Reasoning()
    chat_template_kwargs: dict[str, Any] = {}
    stream: bool = False


async def respond(
    request: web.Request,
    ask: Callable[[ChatBody], Awaitable[list[ChatTurn]]],
    histories: dict[str, list[Message]] | None = None,
) -> Any:
    """`histories` keeps each response's conversation by its id. Without it, `previous_response_id` is refused."""
    body, history = await read_body(request, _ResponsesBody), []
    if body.previous_response_id:
        if body.previous_response_id not in (histories or {}):
            raise ConfigError("previous_response_id: no such response is stored; send the whole conversation as input")
        history = (histories or {})[body.previous_response_id]
    history = history + _messages([_Item(content=body.input)] if isinstance(body.input, str) else body.input)
    (turn,) = await ask(_as_chat(body, history))
    response = _response(body, turn)
    if histories is not None:
        histories[response["id"]] = [*history, turn.message]
    if not body.stream:
        return response
    events = (event | {"sequence_number": number} for number, event in enumerate(_events(response)))
    text = "".join(f"event: {event['type']}\ndata: {json.dumps(event)}\n\n" for event in events)
    return web.Response(text=text, content_type="text/event-stream")


def _messages(items: list[_Item]) -> list[Message]:
    """A turn's thoughts, text and calls are separate items in this API, and one message in a chat."""
    messages: list[Message] = []

    def turn_without(*keys: str) -> Message:
        if not messages or messages[-1]["role"] != "assistant" or any(messages[-1].get(key) for key in keys):
            messages.append({"role": "assistant"})
        return messages[-1]

    for item in items:
        if item.type == "reasoning":
            parts = item.content or item.summary
            text = parts if isinstance(parts, str) else "\n".join(part.text for part in parts)
            turn_without("reasoning_content", "content", "tool_calls")["reasoning_content"] = text
        elif item.type == "function_call":
            call = {"id": item.call_id, "function": {"name": item.name, "arguments": item.arguments}}
            turn_without().setdefault("tool_calls", []).append(call)
        elif item.type == "function_call_output":
            messages.append({"role": "tool", "tool_call_id": item.call_id, "content": _content(item.output)})
        elif item.role == "assistant":
            turn_without("content")["content"] = _content(item.content)
        else:
            messages.append({"role": item.role, "content": _content(item.content)})
    return messages


def _content(content: str | list[_Part]) -> Any:
    if isinstance(content, str):
        return content
    return [
        {"type": "image_url", "image_url": {"url": part.image_url}}
        if part.type == "input_image"
        else {"type": "text", "text": part.text}
        for part in content
    ]


def _as_chat(body: _ResponsesBody, history: list[Message]) -> ChatBody:
    def tool(function: _Function) -> dict[str, Any]:
        return {"type": "function", "function": function.model_dump()}

    text_format = body.text.format
    system: list[Message] = [{"role": "system", "content": body.instructions}] if body.instructions else []
    fields = {
        "messages": system + history,
        "max_tokens": body.max_output_tokens,
        "tools": [tool(each) for each in body.tools],
        "tool_choice": body.tool_choice if isinstance(body.tool_choice, str) else tool(body.tool_choice),
        "reasoning_effort": body.reasoning.effort,
        "response_format": {
            "type": text_format.get("type"),
            "json_schema": text_format if "schema" in text_format else None,
        },
    }
    return validate(ChatBody, fields | body.model_dump(include=_SAME_IN_CHAT))


def _response(body: _ResponsesBody, turn: ChatTurn) -> dict[str, Any]:
    status = "completed" if turn.finish == "stop" else "incomplete"
    usage = {
        "input_tokens": turn.prompt_tokens,
        "output_tokens": turn.output_tokens,
        "total_tokens": turn.prompt_tokens + turn.output_tokens,
        "input_tokens_details": {"cached_tokens": 0, "cache_write_tokens": 0},
        "output_tokens_details": {"reasoning_tokens": 0},
    }
    return {
        "id": f"resp_{uuid.uuid4().hex}",
        "object": "response",
        "created_at": int(time.time()),
        "status": status,
        "incomplete_details": None if status == "completed" else {"reason": "max_output_tokens"},
        "output": [item | {"status": status} for item in _output(body, turn.message)],
        "usage": usage,
    } | body.model_dump(include={"model", "tools", "tool_choice", "parallel_tool_calls"})


def _output(body: _ResponsesBody, message: Message) -> Iterator[OutputItem]:
    if thoughts := message.get("reasoning_content"):
        summary = [{"type": "summary_text", "text": thoughts}] if body.reasoning.summary else []
        content = [{"type": "reasoning_text", "text": thoughts}]
        yield {"type": "reasoning", "id": f"rs_{uuid.uuid4().hex}", "summary": summary, "content": content}
    if message["content"] or not message.get("tool_calls"):
        content = [{"type": "output_text", "text": message["content"], "annotations": []}]
        yield {"type": "message", "id": f"msg_{uuid.uuid4().hex}", "role": "assistant", "content": content}
    for call in message.get("tool_calls", ()):
        yield {"type": "function_call", "id": f"fc_{call['id']}", "call_id": call["id"], **call["function"]}


def _events(response: dict[str, Any]) -> Iterator[OutputItem]:
    yield {"type": "response.created", "response": response | {"status": "in_progress", "output": [], "usage": None}}
    for index, item in enumerate(response["output"]):
        place = {"output_index": index, "item_id": item["id"]}
        if item["type"] == "function_call":
            yield place | {"type": "response.output_item.added", "item": item | {"arguments": ""}}
            yield place | {"type": "response.function_call_arguments.delta", "delta": item["arguments"]}
            yield place | {"type": "response.function_call_arguments.done", "arguments": item["arguments"]}
        else:
            yield place | {"type": "response.output_item.added", "item": item | {"content": []}}
            (part,), inside = item["content"], place | {"content_index": 0}
            yield inside | {"type": "response.content_part.added", "part": part | {"text": ""}}
            yield inside | {"type": f"response.{part['type']}.delta", "delta": part["text"], "logprobs": []}
            yield inside | {"type": f"response.{part['type']}.done", "text": part["text"], "logprobs": []}
            yield inside | {"type": "response.content_part.done", "part": part}
        yield place | {"type": "response.output_item.done", "item": item}
    yield {"type": f"response.{response['status']}", "response": response}
