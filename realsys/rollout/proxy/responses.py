"""The Responses API, for an agent, translated to and from a chat completion."""

import json
import time
import uuid
from collections.abc import Iterator
from typing import Any, Literal

from aiohttp import web

from realsys.chat.messages import Message
from realsys.errors import ConfigError
from realsys.rollout.conversation import Reply
from realsys.rollout.proxy.chat import ask
from realsys.rollout.proxy.session import Session
from realsys.serving.api.http import LenientBody, read_body
from realsys.serving.api.openai_bodies import ChatBody
from realsys.serving.api.settings import Many
from realsys.validation import validate

OutputItem = dict[str, Any]


class _Part(LenientBody):
    type: Literal["input_text", "output_text", "input_image"]
    text: str = ""
    image_url: str = ""


class _Item(LenientBody):
    type: Literal["message", "function_call", "function_call_output"] = "message"
    role: str = "user"
    content: str | Many[_Part] = ""
    call_id: str = ""
    name: str = ""
    arguments: str = "{}"
    output: str | Many[_Part] = ""


class _Function(LenientBody):
    type: Literal["function"]
    name: str
    description: str | None = None
    parameters: dict[str, Any] | None = None


class _Text(LenientBody):
    format: dict[str, Any] = {"type": "text"}


class _ResponsesBody(LenientBody):
    UNSUPPORTED = ("background", "conversation", "prompt", "top_logprobs")

    input: str | Many[_Item]
    model: str = ""
    instructions: str = ""
    previous_response_id: str = ""
    max_output_tokens: int | None = None
    tools: Many[_Function] = []
    tool_choice: str | _Function = "auto"
    text: _Text = _Text()
    stream: bool = False


async def respond(request: web.Request, session: Session) -> Any:
    body = await read_body(request, _ResponsesBody)
    if body.previous_response_id and body.previous_response_id not in session.histories:
        raise ConfigError("previous_response_id is not that of a response in this episode")
    items = [_Item(content=body.input)] if isinstance(body.input, str) else body.input
    history = session.histories.get(body.previous_response_id, []) + _messages(items)
    (reply,) = await ask(_as_chat(body, history), session)
    response = _response(body, reply)
    session.histories[response["id"]] = [*history, reply.message]
    if not body.stream:
        return response
    events = (event | {"sequence_number": number} for number, event in enumerate(_events(response)))
    text = "".join(f"event: {event['type']}\ndata: {json.dumps(event)}\n\n" for event in events)
    return web.Response(text=text, content_type="text/event-stream")


def _messages(items: list[_Item]) -> list[Message]:
    messages: list[Message] = []
    for item in items:
        if item.type == "function_call":  # a separate item in this API, but part of the assistant's chat message
            if not messages or messages[-1]["role"] != "assistant":
                messages.append({"role": "assistant"})
            call = {"id": item.call_id, "function": {"name": item.name, "arguments": item.arguments}}
            messages[-1].setdefault("tool_calls", []).append(call)
        elif item.type == "function_call_output":
            messages.append({"role": "tool", "tool_call_id": item.call_id, "content": _content(item.output)})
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
        "response_format": {
            "type": text_format.get("type"),
            "json_schema": text_format if "schema" in text_format else None,
        },
    }
    return validate(ChatBody, fields)


def _response(body: _ResponsesBody, reply: Reply) -> dict[str, Any]:
    status = "completed" if reply.stop_reason == "stop" else "incomplete"
    output = [
        {"type": "function_call", "id": f"fc_{call['id']}", "call_id": call["id"], "status": status, **call["function"]}
        for call in reply.message.get("tool_calls", ())
    ]
    if reply.message["content"] or not output:
        content = [{"type": "output_text", "text": reply.message["content"], "annotations": []}]
        message = {"type": "message", "id": f"msg_{uuid.uuid4().hex}", "role": "assistant", "content": content}
        output.insert(0, message | {"status": status})
    input_tokens, output_tokens = len(reply.response.input_tokens), len(reply.response.output_tokens)
    usage = {"input_tokens": input_tokens, "output_tokens": output_tokens, "total_tokens": input_tokens + output_tokens}
    details = {"input_tokens_details": {"cached_tokens": 0}, "output_tokens_details": {"reasoning_tokens": 0}}
    return {
        "id": f"resp_{uuid.uuid4().hex}",
        "object": "response",
        "created_at": int(time.time()),
        "status": status,
        "incomplete_details": None if status == "completed" else {"reason": "max_output_tokens"},
        "output": output,
        "parallel_tool_calls": True,
        "usage": usage | details,
    } | body.model_dump(include={"model", "tools", "tool_choice"})


def _events(response: dict[str, Any]) -> Iterator[OutputItem]:
    yield {"type": "response.created", "response": response | {"status": "in_progress", "output": [], "usage": None}}
    for index, item in enumerate(response["output"]):
        place = {"output_index": index, "item_id": item["id"]}
        empty: OutputItem = {"content": []} if item["type"] == "message" else {"arguments": ""}
        yield place | {"type": "response.output_item.added", "item": item | empty}
        if item["type"] == "message":
            (part,), place = item["content"], place | {"content_index": 0}
            yield place | {"type": "response.content_part.added", "part": part | {"text": ""}}
            yield place | {"type": "response.output_text.delta", "delta": part["text"], "logprobs": []}
            yield place | {"type": "response.output_text.done", "text": part["text"], "logprobs": []}
            yield place | {"type": "response.content_part.done", "part": part}
        else:
            yield place | {"type": "response.function_call_arguments.delta", "delta": item["arguments"]}
        yield place | {"type": "response.output_item.done", "item": item}
    yield {"type": f"response.{response['status']}", "response": response}
