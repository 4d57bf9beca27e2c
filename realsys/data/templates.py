"""From a row to its prompt, with the run's template and system prompt. This needs no tokenizer."""

import contextlib
import json
import re
from typing import TYPE_CHECKING, Any

from realsys.chat.messages import Message, Tool, function_of
from realsys.data.rows import COLUMN_LIKENESS, BadRow, Row, lookup
from realsys.errors import suggestion

if TYPE_CHECKING:  # reward processes import this, and start sooner without pydantic
    from realsys.config import DataConfig

Prompt = str | list[Message]

IMAGE_PARTS = ("image", "image_url")
_NOT_TOOLS = "if the column is not for the model, set data.tools_key: false"
_JSON_OBJECTS = re.compile(r'\s*(\[\s*"?)?\{|\s*\[\s*\]\s*$')  # an object, or a list of objects or of their texts
_PLACEHOLDER = re.compile(
    r"""\{(?P<escaped>\{[^{}]*\})\}                # {{a}} is {a}, as in Python
      | (?:\\[A-Za-z]{2,}|\^|(?<=\w)_)(?:\{[^{}]*\})+  # the arguments in \boxed{answer}, x^{n} and x_{i} are LaTeX's
      | \{(?P<column>[^\W\d][\w.-]*(?:\ [\w.-]+)*)\}""",
    re.VERBOSE,
)


def prompt_column(row: Row, settings: "DataConfig") -> str:
    areal = settings.prompt_key == "prompt" and row.get("prompt") is None and row.get("messages") is not None
    return "messages" if areal else settings.prompt_key


def own_prompt(row: Row, settings: "DataConfig") -> Prompt | None:
    """The row's prompt as it stands, or else what the template makes of its columns."""
    prompt = row.get(prompt_column(row, settings))
    return _fill(settings.template, row) if prompt is None and settings.template else prompt


def templated_prompt(row: Row, settings: "DataConfig", chat: bool = True) -> Prompt | None:
    """The prompt after `data.template` and `data.system_prompt`. Without `chat`, text stays text. Raises BadRow."""
    column = prompt_column(row, settings)
    if row.get(column) is None:
        prompt = own_prompt(row, settings)
    else:
        prompt = checked_prompt(row[column], column)
        if column != settings.prompt_key and isinstance(prompt, list) and prompt[-1]["role"] == "assistant":
            raise BadRow(
                "has 'messages' that end with the assistant's. Remove that if it is the answer; "
                "if the model is to continue it, set data.prompt_key: messages"
            )
        if settings.template:
            prompt = _apply_template(prompt, settings.template, row, column)
    if prompt is None or not settings.system_prompt:
        return prompt
    if isinstance(prompt, str) and not chat:
        return f"{settings.system_prompt}\n\n{prompt}"
    messages = as_messages(prompt)
    has_one = messages[0]["role"] in ("system", "developer")
    return messages if has_one else [{"role": "system", "content": settings.system_prompt}, *messages]


def row_tools(row: Row, settings: "DataConfig") -> list[Tool]:
    """The row's schemas: a list or a lone one, perhaps as JSON text. A column of other things is not tools."""
    given = row.get(settings.tools_key) if settings.tools_key else None
    try:
        tools = _from_json(given)
        if isinstance(tools, dict) and tools.keys() & {"function", "parameters"}:
            tools = [tools]
        tools = [*map(_from_json, tools)] if isinstance(tools, list) else []
    except (ValueError, RecursionError) as error:
        raise BadRow(f"has a {settings.tools_key!r} that is not JSON ({error}); {_NOT_TOOLS}") from None
    if not any(isinstance(tool, dict) for tool in tools):
        return []
    for tool in tools:
        function = function_of(tool) if isinstance(tool, dict) else None
        if not isinstance(function, dict) or not isinstance(function.get("name"), str):
            raise BadRow(f"has a tool in {settings.tools_key!r} that is not a schema with a 'name'; {_NOT_TOOLS}")
    return [_in_openai_form(tool, "parameters", ("input_schema",)) for tool in tools]


def _in_openai_form(tool_or_call: dict[str, Any], key: str, other_names: tuple[str, ...]) -> dict[str, Any]:
    """Templates read only `key`, and would drop what a dataset has under other libraries' names, or as JSON text."""
    function = dict(function_of(tool_or_call))
    if key not in function and (name := next((name for name in other_names if name in function), None)):
        function[key] = function.pop(name)
    if key == "parameters" and isinstance(function.get(key), str):
        try:
            function[key] = json.loads(function[key] or "{}")
        except (ValueError, RecursionError) as error:
            raise BadRow(f"has a tool, {function['name']!r:.40}, whose 'parameters' are not JSON ({error})") from None
    return tool_or_call | {"function": function} if tool_or_call.get("function") else function


def _from_json(value: Any) -> Any:
    return json.loads(value) if isinstance(value, str) and _JSON_OBJECTS.match(value) else value


def template_columns(template: str) -> list[str]:
    return [found["column"] for found in _PLACEHOLDER.finditer(template) if found["column"]]


def as_messages(prompt: Prompt) -> list[Message]:
    return [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt


def parts_of(message: Message) -> list[dict[str, Any]]:
    content = message.get("content") or []
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


def text_of(message: Message) -> str:
    return "".join(part["text"] for part in parts_of(message) if part["type"] == "text")


def checked_prompt(prompt: Any, column: str) -> Prompt:
    if not isinstance(prompt, str | list):
        shown = json.dumps(prompt, default=repr)[:40]
        raise BadRow(f"has a {column!r} that should be text or a list of chat messages, not {shown}")
    if not (prompt.strip() if isinstance(prompt, str) else prompt):
        raise BadRow(f"has an empty {column!r}")
    messages = [_checked_message(message, column) for message in as_messages(prompt)]
    return prompt if isinstance(prompt, str) else messages


def _checked_message(message: Any, column: str) -> Message:
    message = _without_nulls(message)
    if message.get("tool_calls"):
        message.setdefault("content", "")
        message["tool_calls"] = _checked_calls(message["tool_calls"], column)
    if message.get("role") == "tool" and isinstance(message.get("content"), dict | int | float):
        message["content"] = json.dumps(message["content"], ensure_ascii=False, default=str)
    if not isinstance(message.get("role"), str) or not isinstance(message.get("content"), str | list):
        raise BadRow(f"has a message in {column!r} that is not an object with a 'role' and a 'content'")
    if isinstance(message["content"], list):
        message["content"] = [_without_nulls(part) for part in message["content"]]
        for part in message["content"]:
            kind = part.get("type")
            if kind not in IMAGE_PARTS and not (kind == "text" and isinstance(part.get("text"), str)):
                raise BadRow(f"has a part of a message in {column!r} that is neither text nor an image")
    try:
        text_of(message).encode()
    except UnicodeEncodeError:
        raise BadRow(f"has half of a surrogate pair in {column!r}, which is not text") from None
    return message


def _checked_calls(calls: Any, column: str) -> list[dict[str, Any]]:
    with contextlib.suppress(ValueError, RecursionError):
        calls = _from_json(calls)
        calls = [*map(_from_json, calls)] if isinstance(calls, list) else calls
    calls = [*map(_without_nulls, calls)] if isinstance(calls, list) else [{}]
    if not all(isinstance(each, dict) and isinstance(each.get("name"), str) for each in map(function_of, calls)):
        raise BadRow(f"has 'tool_calls' in {column!r} that are not a list of calls, each with a function's 'name'")
    return [_in_openai_form(call, "arguments", ("args", "parameters", "input")) for call in calls]


def _without_nulls(value: Any) -> dict[str, Any]:
    """Arrow fills a message's missing fields with None, and a chat template would treat them as present."""
    return {key: item for key, item in value.items() if item is not None} if isinstance(value, dict) else {}


def _apply_template(prompt: Prompt, template: str, row: Row, column: str) -> Prompt:
    """Apply the prompt template to a text, or to the last user message of a conversation."""

    def fill(text: str) -> str:
        return _fill(template, row | {"prompt": text, column: text})

    if isinstance(prompt, str):
        return fill(prompt)
    for message in (each for each in reversed(prompt) if each["role"] == "user"):
        if isinstance(message["content"], str):
            message["content"] = fill(message["content"])
        elif texts := [part for part in message["content"] if part["type"] == "text"]:
            texts[-1]["text"] = fill(texts[-1]["text"])
        else:
            message["content"].append({"type": "text", "text": fill("")})
        return prompt
    raise BadRow("has no message of the user's for data.template to reword")


def _fill(template: str, row: Row) -> str:
    def replace(found: re.Match[str]) -> str:
        if not (column := found["column"]):
            return found["escaped"] or found[0]
        if (value := lookup(row, column)) is None:
            hint = "" if column in row else suggestion(column, row, COLUMN_LIKENESS)
            raise BadRow(f"has no {column!r} for data.template, where {{{{{column}}}}} would be plain braces{hint}")
        return json.dumps(value, ensure_ascii=False, default=str) if isinstance(value, list | dict) else str(value)

    return _PLACEHOLDER.sub(replace, template)
