"""Chat messages and tools' schemas, in OpenAI's form. Nothing here depends on a model."""

import contextlib
import json
import uuid
from collections.abc import Sequence
from typing import Any

Message = dict[str, Any]
Tool = dict[str, Any]  # a JSON schema, as `{"type": "function", "function": {...}}` or the function alone


def for_template(messages: Sequence[Message], parts: bool, image_mark: str = "") -> tuple[list[Message], list[str]]:
    """Convert OpenAI's messages for a chat template, and extract their images.

    With `parts`, each content is a list of parts, as a processor's template expects. Otherwise it is text.
    """
    plain, images = [], []
    for message in messages:
        given = _parts(message.get("content") or "")
        images += [part["image_url"]["url"] for part in given if part["type"] == "image_url"]
        given = [{"type": "text", "text": x["text"]} if x["type"] == "text" else {"type": "image"} for x in given]
        others = {key: value for key, value in message.items() if value}
        role = "system" if message["role"] == "developer" else message["role"]
        plain.append(others | {"role": role, "content": given if parts else as_text(given, image_mark)})
    return plain, images


def as_text(parts: list[dict[str, Any]], image_mark: str = "") -> str:
    return "\n".join(part.get("text", image_mark) for part in parts if image_mark or part["type"] == "text")


def spoken(message: Message) -> str:
    """A message's text and tool calls, for display."""
    calls = (f"{call['name']}({call.get('arguments', '')})" for call in map(function_of, calls_of(message)))
    return "\n".join(filter(None, [as_text(_parts(message.get("content") or "")), *calls]))


def calls_of(message: Message) -> list[dict[str, Any]]:
    return message.get("tool_calls") or []


def function_of(tool_or_call: dict[str, Any]) -> dict[str, Any]:
    """Datasets often leave out OpenAI's `{"type": "function", "function": ...}` wrapper."""
    return tool_or_call.get("function") or tool_or_call


def arguments_of(call: dict[str, Any]) -> Any:
    """A call's arguments as an object. OpenAI's API has them as JSON text; text that is not JSON is returned as is."""
    arguments = function_of(call).get("arguments") or {}
    with contextlib.suppress(ValueError, RecursionError):
        return json.loads(arguments) if isinstance(arguments, str) else arguments
    return arguments


def new_call_id() -> str:
    return uuid.uuid4().hex[:9]  # Mistral's templates accept only nine letters or digits


def call_schema(functions: list[dict[str, Any]]) -> dict[str, Any]:
    """The JSON schema of one call to any of `functions`. The parser reads such a call under every tool format."""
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


def _parts(content: Any) -> list[dict[str, Any]]:
    return content if isinstance(content, list) else [{"type": "text", "text": str(content)}]
