"""Chat completions, for an agent. A streamed response is sent only once generation has finished."""

import asyncio
import json
import time
import uuid
from collections.abc import Iterator
from typing import Any

from aiohttp import web

from realsys.errors import ConfigError
from realsys.rollout.conversation import Reply
from realsys.rollout.proxy.session import Session
from realsys.serving.api.http import read_body
from realsys.serving.api.openai_bodies import ChatBody


class _AgentChatBody(ChatBody):
    UNSUPPORTED = ("logprobs", "functions", "chat_template", "chat_template_kwargs", "guided_choice", "guided_grammar")
    BOOKKEEPING = (*ChatBody.BOOKKEEPING, "store", "reasoning_effort", "verbosity")


async def complete(request: web.Request, session: Session) -> Any:
    body = await read_body(request, _AgentChatBody)
    replies = await ask(body, session)
    head = {"id": f"chatcmpl-{uuid.uuid4().hex}", "created": int(time.time()), "model": body.model or ""}
    prompt_tokens = len(replies[0].response.input_tokens)
    output_tokens = sum(len(each.response.output_tokens) for each in replies)
    usage = {
        "usage": {
            "prompt_tokens": prompt_tokens,
            "completion_tokens": output_tokens,
            "total_tokens": prompt_tokens + output_tokens,
        }
    }
    choices = [_choice(index, reply) for index, reply in enumerate(replies)]
    if not body.stream:
        return head | {"object": "chat.completion", "choices": choices} | usage
    chunks: list[dict[str, Any]] = [{"choices": [part]} for choice in choices for part in _deltas(choice)]
    if body.stream_options.include_usage:
        chunks.append({"choices": []} | usage)
    lines = [*(json.dumps(head | {"object": "chat.completion.chunk"} | chunk) for chunk in chunks), "[DONE]"]
    return web.Response(text="".join(f"data: {line}\n\n" for line in lines), content_type="text/event-stream")


async def ask(body: ChatBody, session: Session) -> list[Reply]:
    if body.max_tokens == 0:
        raise ConfigError("max_tokens should be at least 1")
    messages = [message.model_dump(exclude_defaults=True) for message in body.messages]
    tools = [tool.model_dump(exclude_none=True) for tool in body.tools if body.tool_choice != "none"]
    schema = json.loads(body.json_schema) if isinstance(body.json_schema, str) else body.json_schema
    constraints = {"stop": body.stop, "regex": body.regex, "json_schema": schema}
    return await asyncio.gather(*(session.ask(messages, tools, body.max_tokens, **constraints) for _ in range(body.n)))


def _choice(index: int, reply: Reply) -> dict[str, Any]:
    calls = "tool_calls" in reply.message
    return {
        "index": index,
        "message": reply.message | {"content": reply.message["content"] or (None if calls else "")},
        "logprobs": None,
        "finish_reason": "tool_calls" if calls and reply.stop_reason == "stop" else reply.stop_reason,
    }


def _deltas(choice: dict[str, Any]) -> Iterator[dict[str, Any]]:
    delta = dict(choice["message"])
    if calls := delta.get("tool_calls"):
        delta["tool_calls"] = [call | {"index": index} for index, call in enumerate(calls)]
    yield {"index": choice["index"], "delta": delta, "finish_reason": None}
    yield {"index": choice["index"], "delta": {}, "finish_reason": choice["finish_reason"]}
