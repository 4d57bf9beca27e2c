"""Conversations with tools: from messages to a prompt, and from an answer to its calls.

A call is `{"name": ..., "arguments": ...}`, between <tool_call> tags as Hermes and Qwen write it, or else the whole
answer, as Llama 3 does.
"""

import contextlib
import json
import re
from collections.abc import Collection
from typing import Any, NamedTuple

Message = dict[str, Any]

_OPEN, _CLOSE = "<tool_call>", "</tool_call>"
_TAGGED = re.compile(f"{_OPEN}(.*?)(?:{_CLOSE}|\\Z)", re.DOTALL)
_INSTRUCTIONS = (
    "You may call these functions:\n{tools}\n\nTo call one, write:\n"
    f'{_OPEN}\n{{{{"name": "its name", "arguments": {{{{"a parameter": "its value"}}}}}}}}\n{_CLOSE}'
)
# These would have transformers run a template of the caller's, return no text, or fetch the images itself.
_RESERVED = ("chat_template", "tokenize", "return_dict", "return_tensors", "conversation", "tools", "documents")


class ToolCall(NamedTuple):
    name: str
    arguments: str  # JSON


def render(owner: Any, messages: list[Message], tools: list[dict[str, Any]], options: dict[str, Any]) -> str:
    """Apply the chat template of `owner`, a tokenizer or processor. Raises ValueError if the template refuses."""
    if not owner.chat_template:
        raise ValueError("the model has no chat template")
    if reserved := [name for name in _RESERVED if name in options]:
        raise ValueError(f"chat_template_kwargs may not set {reserved[0]}")
    messages = [_with_parsed_arguments(message) for message in messages]
    if "tools" not in str(owner.chat_template):  # the template would silently drop the tools
        messages, tools = _tools_as_text(messages, tools), []
    try:
        return owner.apply_chat_template(messages, tools=tools or None, tokenize=False, **options)
    except Exception as error:  # a template may raise any type
        raise ValueError(f"the chat template refuses them: {error}") from None


def drops_role(owner: Any, role: str) -> bool:
    """Whether the template of `owner` shows a user's message, but leaves out or refuses one of `role` anywhere."""
    marker = "the message in question"

    def shows(*roles: str) -> bool:
        messages = [{"role": each, "content": marker if each == roles[-1] else "Hi"} for each in roles]
        for ordered in (messages, messages[::-1]):
            with contextlib.suppress(ValueError):
                if marker in render(owner, ordered, [], {}):
                    return True
        return False

    return shows("user") and not shows("user", role) and not shows("user", "assistant", role)


def for_template(messages: list[Message], parts: bool) -> tuple[list[Message], list[str]]:
    """Convert OpenAI's messages for a chat template, and extract their images.

    With `parts`, each content is a list of parts, as a processor's template expects. Otherwise it is text.
    """
    plain, images = [], []
    for message in messages:
        given = message.get("content") or ""
        given = given if isinstance(given, list) else [{"type": "text", "text": str(given)}]
        images += [part["image_url"]["url"] for part in given if part["type"] == "image_url"]
        content: Any = "\n".join(part["text"] for part in given if part["type"] == "text")
        if parts:
            content = [{"type": "text", "text": x["text"]} if x["type"] == "text" else {"type": "image"} for x in given]
        others = {key: value for key, value in message.items() if value}
        plain.append(others | {"role": message["role"].replace("developer", "system"), "content": content})
    return plain, images


def spoken(message: Message) -> str:
    """A message's text and tool calls, for display."""
    calls = (f"{call['function']['name']}({call['function']['arguments']})" for call in message.get("tool_calls") or ())
    return "\n".join(filter(None, [for_template([message], parts=False)[0][0]["content"], *calls]))


def split_calls(text: str, names: Collection[str]) -> tuple[str, list[ToolCall]]:
    """The answer's content, and its calls. What is not a well-formed call to one of `names` stays content."""
    if call := _parse(text, names):
        return "", [call]
    calls = []

    def take(found: re.Match[str]) -> str:
        if call := _parse(found[1], names):
            calls.append(call)
        return "" if call else found[0]

    content = _TAGGED.sub(take, text)
    return content.rstrip() if calls else content, calls


def settled_content(text: str) -> str:
    """The prefix of an unfinished answer that can't turn out to be a tool call, and so is safe to stream."""
    if text.lstrip().startswith("{"):
        return ""
    text = text.partition(_OPEN)[0]
    start = text.rfind("<")
    return (text[:start] if start >= 0 and _OPEN.startswith(text[start:]) else text).rstrip()


def call_schema(functions: list[dict[str, Any]]) -> dict[str, Any]:
    """The JSON schema of one call to any of `functions`."""
    calls = []
    for index, function in enumerate(functions):
        # Give each schema an `$id`, so that its `$ref`s still resolve once it is nested.
        arguments = {
            "$id": f"urn:function:{index}",
            "type": "object",
            **(function["parameters"] or {"maxProperties": 0}),
        }
        properties = {"name": {"const": function["name"]}, "arguments": arguments}
        calls.append(
            {"type": "object", "properties": properties, "required": [*properties], "additionalProperties": False}
        )
    return {"anyOf": calls}


def _parse(text: str, names: Collection[str]) -> ToolCall | None:
    with contextlib.suppress(ValueError, RecursionError):
        match json.loads(text):
            case {"name": str(name), **rest} if name in names:
                if isinstance(arguments := rest.get("arguments", rest.get("parameters", {})), dict):
                    return ToolCall(name, json.dumps(arguments, ensure_ascii=False))
    return None


def _with_parsed_arguments(message: Message) -> Message:
    """The API has a call's arguments as JSON text, where templates want an object."""
    calls = [call | {"function": dict(call["function"])} for call in message.get("tool_calls", ())]
    for function in (call["function"] for call in calls):
        with contextlib.suppress(ValueError, TypeError, RecursionError):  # invalid JSON from the model stays text
            function["arguments"] = json.loads(function["arguments"])
    return message | {"tool_calls": calls} if calls else message


def _tools_as_text(messages: list[Message], tools: list[dict[str, Any]]) -> list[Message]:
    """Write tools, calls and their results into the messages' text, for a template without tool support."""
    plain = []
    for message in messages:
        for call in message.get("tool_calls", ()):
            message = _wrap_content(
                message, "", f"\n{_OPEN}\n{json.dumps(call['function'], ensure_ascii=False)}\n{_CLOSE}"
            )
        if message["role"] == "tool":
            message = _wrap_content(message, "<tool_response>\n", "\n</tool_response>") | {"role": "user"}
        plain.append(message)
    if tools:
        if plain[0]["role"] != "system":
            plain.insert(0, {"role": "system", "content": plain[0]["content"][:0]})
        listing = "\n".join(json.dumps(tool["function"], ensure_ascii=False) for tool in tools)
        plain[0] = _wrap_content(plain[0], "", f"\n\n{_INSTRUCTIONS.format(tools=listing)}")
    return plain


def _wrap_content(message: Message, before: str, after: str) -> Message:
    if isinstance(content := message["content"], str):
        return message | {"content": (before + content + after).lstrip("\n")}
    return message | {"content": [{"type": "text", "text": before}, *content, {"type": "text", "text": after}]}
