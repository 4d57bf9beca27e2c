"""What a chat completion returns. The server and the agents' proxy both use it, so it imports no torch."""

import json
import time
import uuid
from collections.abc import Sequence
from typing import Any, NamedTuple

from aiohttp import web

from realsys.chat.messages import Message, calls_of
from realsys.chat.parser import Call
from realsys.errors import ConfigError
from realsys.serving.api.openai_bodies import ChatBody

Choice = dict[str, Any]


class ChatTurn(NamedTuple):
    """One finished reply, from which a dialect makes its response."""

    message: Message
    finish: str  # "stop" or "length"
    prompt_tokens: int
    output_tokens: int
    stop: str = ""  # the request's stop string that ended it


def with_allowed_calls(body: ChatBody, message: Message, calls: Sequence[Call]) -> tuple[Message, list[Call]]:
    """Apply `strict` and `parallel_tool_calls` to a parsed message and its calls.

    Also returns the calls that break a strict function's schema. If no other is left, they become the message's text.
    """
    strict = {each["name"]: each["parameters"] for each in body.callable if each["strict"]}
    allowed, broken = [], []
    for entry, call in zip(calls_of(message), (call for call in calls if call.name), strict=True):
        if call.name in strict and not _matches(call, strict[call.name]):
            broken.append(call)
        else:
            allowed.append(entry)
    message = {key: value for key, value in message.items() if key != "tool_calls"}
    if allowed:
        message["tool_calls"] = allowed if body.parallel_tool_calls else allowed[:1]
    else:
        message["content"] += "".join(dict.fromkeys(call.text for call in broken))
    return message, broken


def _matches(call: Call, schema: dict[str, Any] | None) -> bool:
    import jsonschema
    import referencing

    if not schema:
        return not call.arguments
    try:  # with an empty registry, a `$ref` to a URL is never fetched
        return jsonschema.Draft202012Validator(schema, registry=referencing.Registry()).is_valid(call.arguments)
    except Exception as error:  # a malformed schema may raise any type
        raise ConfigError(f"tools: the parameters of {call.name} are not a JSON schema: {error!s:.200}") from None


def chat_choices(body: ChatBody, choice: Choice, message: Message, is_first: bool = True) -> list[Choice]:
    """Add a message to `choice`. In a stream, `message` has only what is new, and each result is a chunk's."""
    calls = calls_of(message)
    shown: Message = {"content": message["content"] or (None if calls else "")}
    if thoughts := message.get("reasoning_content"):
        shown |= {"reasoning_content": thoughts, "reasoning": thoughts}  # SDKs read one or the other
    if calls:
        shown["tool_calls"] = [call | {"index": index} for index, call in enumerate(calls)] if body.stream else calls
        if choice["finish_reason"] == "stop":
            choice = choice | {"finish_reason": "tool_calls"}
    if not body.stream:
        return [choice | {"message": {"role": "assistant", **shown}}]
    opening = {"index": choice["index"], "delta": {"role": "assistant", "content": ""}, "finish_reason": None}
    return [opening, choice | {"delta": shown}] if is_first else [choice | {"delta": shown}]


def envelope(kind: str, model: str, streamed: bool, request_id: str = "") -> dict[str, Any]:
    """The fields that a completion and each of its chunks have. `kind` is "chat.completion" or "text_completion"."""
    chat = kind == "chat.completion"
    request_id = request_id or f"{'chatcmpl' if chat else 'cmpl'}-{uuid.uuid4().hex}"
    kind = f"{kind}.chunk" if chat and streamed else kind
    return {"id": request_id, "object": kind, "model": model, "created": int(time.time())}


def token_usage(prompt_tokens: int, output_tokens: int) -> dict[str, int]:
    total = prompt_tokens + output_tokens
    return {"prompt_tokens": prompt_tokens, "completion_tokens": output_tokens, "total_tokens": total}


def finished_completion(body: ChatBody, turns: list[ChatTurn]) -> Any:
    """The response for replies that are whole already. A stream of them is sent at once."""
    head = envelope("chat.completion", body.model or "", body.stream)
    usage = token_usage(turns[0].prompt_tokens, sum(turn.output_tokens for turn in turns))
    choices = [
        each
        for index, turn in enumerate(turns)
        for each in chat_choices(body, {"index": index, "logprobs": None, "finish_reason": turn.finish}, turn.message)
    ]
    if not body.stream:
        return head | {"choices": choices, "usage": usage}
    chunks = [head | {"choices": [choice]} for choice in choices]
    if body.stream_options.include_usage:
        chunks.append(head | {"choices": [], "usage": usage})
    text = "".join(f"data: {line}\n\n" for line in [*map(json.dumps, chunks), "[DONE]"])
    return web.Response(text=text, content_type="text/event-stream")
