"""Anthropic's Messages API, translated to and from a chat completion. The server and the agents' proxy both use it."""

import json
import uuid
from collections.abc import Awaitable, Callable, Iterator
from typing import Annotated, Any, Literal

from aiohttp import web
from pydantic import BeforeValidator, Field

from realsys.chat.messages import Message, arguments_of, calls_of
from realsys.errors import ConfigError
from realsys.serving.api.http import Body, LenientBody, read_body
from realsys.serving.api.openai_bodies import ChatBody
from realsys.serving.api.openai_chat import ChatTurn
from realsys.serving.api.settings import Many, StrictWhole
from realsys.validation import validate

ContentBlock = dict[str, Any]

# The fields that have the same name and meaning in a chat completion.
_SAME_IN_CHAT = {"model", "max_tokens", "temperature", "top_p", "top_k"}
_TOOL_CHOICES = {"auto": "auto", "any": "required", "none": "none"}


class _ImageSource(LenientBody):
    type: Literal["base64", "url"]
    media_type: str = "image/png"
    data: str = ""
    url: str = ""


def _as_blocks(content: Any) -> Any:
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


class _ResultBlock(LenientBody):
    type: Literal["text", "image"]
    text: str = ""
    source: _ImageSource | None = None


_ResultBlocks = Annotated[Many[_ResultBlock], BeforeValidator(_as_blocks)]


class _MessageBlock(LenientBody):
    type: Literal["text", "image", "thinking", "tool_use", "tool_result"]
    text: str = ""
    source: _ImageSource | None = None
    thinking: str = ""
    id: str = ""
    name: str = ""
    input: dict[str, Any] = {}
    tool_use_id: str = ""
    content: _ResultBlocks = []


class _BlockMessage(LenientBody):
    role: Literal["user", "assistant", "system"]
    content: Annotated[Many[_MessageBlock], BeforeValidator(_as_blocks)]


class _ClientTool(LenientBody):
    type: Literal["custom"] = "custom"  # the other types are tools that Anthropic's servers define or run
    name: str
    description: str | None = None
    input_schema: dict[str, Any]
    strict: bool = False


class _ToolChoice(Body):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str = ""
    disable_parallel_tool_use: bool = False


class _Thinking(LenientBody):
    type: str


class _OutputFormat(Body):
    type: Literal["json_schema"]
    content: dict[str, Any] = Field(alias="schema")


class _OutputConfig(Body):
    effort: str | None = None
    format: _OutputFormat | None = None


class _MessagesBody(Body):
    UNSUPPORTED = ("container", "mcp_servers")
    BOOKKEEPING = ("metadata", "service_tier", "cache_control", "inference_geo", "speed", "diagnostics")

    model: str = ""
    messages: Annotated[Many[_BlockMessage], Field(min_length=1)]
    system: _ResultBlocks = []
    max_tokens: StrictWhole | None = None
    stop_sequences: Many[str] = []
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    tools: Many[_ClientTool] = []
    tool_choice: _ToolChoice = _ToolChoice()
    thinking: _Thinking | None = None
    output_config: _OutputConfig = _OutputConfig()
    chat_template_kwargs: dict[str, Any] = {}
    stream: bool = False


async def respond(request: web.Request, ask: Callable[[ChatBody], Awaitable[list[ChatTurn]]]) -> Any:
    body = await read_body(request, _MessagesBody)
    (turn,) = await ask(_as_chat(body))
    message = {
        "id": f"msg_{uuid.uuid4().hex}",
        "type": "message",
        "role": "assistant",
        "model": body.model,
        "content": list(_blocks(turn.message)),
        "stop_reason": (reason := _stop_reason(turn)),
        "stop_sequence": turn.stop if reason == "stop_sequence" else None,
        "usage": {"input_tokens": turn.prompt_tokens, "output_tokens": turn.output_tokens},
    }
    if not body.stream:
        return message
    text = "".join(f"event: {event['type']}\ndata: {json.dumps(event)}\n\n" for event in _events(message))
    return web.Response(text=text, content_type="text/event-stream")


async def count_tokens(request: web.Request, count: Callable[[ChatBody], Awaitable[int]]) -> dict[str, int]:
    return {"input_tokens": await count(_as_chat(await read_body(request, _MessagesBody)))}


def _as_chat(body: _MessagesBody) -> ChatBody:
    def tool(given: _ClientTool) -> dict[str, Any]:
        function = given.model_dump(include={"name", "description", "strict"}) | {"parameters": given.input_schema}
        return {"type": "function", "function": function}

    system = [{"role": "system", "content": content}] if (content := _content(body.system)) else []
    choice, form = body.tool_choice, body.output_config.format
    thinking = {"enable_thinking": body.thinking.type != "disabled"} if body.thinking else {}
    fields = {
        "messages": [*system, *(each for message in body.messages for each in _chat_messages(message))],
        "stop": body.stop_sequences,
        "tools": [tool(each) for each in body.tools],
        "tool_choice": _TOOL_CHOICES.get(choice.type, {"type": "function", "function": {"name": choice.name}}),
        "parallel_tool_calls": not choice.disable_parallel_tool_use,
        "reasoning_effort": body.output_config.effort,
        "response_format": form and {"type": "json_schema", "json_schema": {"schema": form.content}},
        "chat_template_kwargs": thinking | body.chat_template_kwargs,
    }
    return validate(ChatBody, fields | body.model_dump(include=_SAME_IN_CHAT))


def _chat_messages(message: _BlockMessage) -> Iterator[Message]:
    """Tools' results are blocks of a user's message in this API, and messages of their own in a chat."""
    blocks = message.content
    foreign = ("tool_result",) if message.role == "assistant" else ("thinking", "tool_use")
    if misplaced := [block.type for block in blocks if block.type in foreign]:
        raise ConfigError(f"messages: a {misplaced[0]} block can't be in a message of the {message.role}")
    results = [block for block in blocks if block.type == "tool_result"]
    yield from ({"role": "tool", "tool_call_id": x.tool_use_id, "content": _content(x.content)} for x in results)
    if (content := _content([block for block in blocks if block.type in ("text", "image")])) or not results:
        yield {
            "role": message.role,
            "content": content,
            "reasoning_content": "\n".join(block.thinking for block in blocks if block.type == "thinking") or None,
            "tool_calls": [
                {"id": block.id, "function": {"name": block.name, "arguments": block.input}}
                for block in blocks
                if block.type == "tool_use"
            ],
        }


def _content(blocks: list[_ResultBlock] | list[_MessageBlock]) -> Any:
    if len(blocks) <= 1 and all(block.type == "text" for block in blocks):
        return blocks[0].text if blocks else ""
    return [{"type": "text", "text": x.text} if x.type == "text" else _image_part(x.source) for x in blocks]


def _image_part(source: _ImageSource | None) -> dict[str, Any]:
    if not source:
        raise ConfigError("messages: an image block needs a source")
    url = source.url if source.type == "url" else f"data:{source.media_type};base64,{source.data}"
    return {"type": "image_url", "image_url": {"url": url}}


def _blocks(message: Message) -> Iterator[ContentBlock]:
    if thoughts := message.get("reasoning_content"):
        yield {"type": "thinking", "thinking": thoughts, "signature": ""}
    if message["content"] or not calls_of(message):  # agents read the last block's text, even of an empty reply
        yield {"type": "text", "text": message["content"]}
    for call in calls_of(message):
        yield {"type": "tool_use", "id": call["id"], "name": call["function"]["name"], "input": arguments_of(call)}


def _stop_reason(turn: ChatTurn) -> str:
    if turn.finish != "stop":
        return "max_tokens"
    return "tool_use" if calls_of(turn.message) else "stop_sequence" if turn.stop else "end_turn"


def _events(message: dict[str, Any]) -> Iterator[dict[str, Any]]:
    ending, usage = {key: message[key] for key in ("stop_reason", "stop_sequence")}, message["usage"]
    empty: dict[str, Any] = dict.fromkeys(ending) | {"content": [], "usage": usage | {"output_tokens": 0}}
    yield {"type": "message_start", "message": message | empty}
    for index, block in enumerate(message["content"]):
        if (kind := block["type"]) == "tool_use":
            start = block | {"input": {}}
            delta = {"type": "input_json_delta", "partial_json": json.dumps(block["input"])}
        else:
            start, delta = block | {kind: ""}, {"type": f"{kind}_delta", kind: block[kind]}
        yield {"type": "content_block_start", "index": index, "content_block": start}
        yield {"type": "content_block_delta", "index": index, "delta": delta}
        yield {"type": "content_block_stop", "index": index}
    yield {"type": "message_delta", "delta": ending, "usage": usage}
    yield {"type": "message_stop"}
