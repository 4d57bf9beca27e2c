"""Choosing a model's tool format, and fitting tools, calls and results to what its template can render."""

import dataclasses
import itertools
import json
import re
from functools import cached_property
from typing import Any

from realsys.chat.formats import FORMATS, HERMES, ToolFormat
from realsys.chat.messages import Message, Tool, arguments_of, calls_of, function_of
from realsys.chat.parser import Call, Grammar, Parser
from realsys.chat.traits import ANSWER, SAMPLE_ARGUMENTS, SAMPLE_TOOL, Traits
from realsys.errors import ConfigError, suggestion

AS_TEXT = "text"  # the setting that spells everything out as text, whatever the template supports

_THOUGHT_KEYS = ("reasoning_content", "thinking", "reasoning")
_INSTRUCTIONS = "You may call these functions:\n{tools}\n\nTo call one, write:\n{example}"
_EXAMPLE = {"name": "its name", "arguments": {"a parameter": "its value"}}
_FIRST_TAG = re.compile(r"\s*(<[^<>\s]+>|\[[A-Z_]+\])")


class ToolUse:
    """`setting` is `data.tool_format`, `own` the tokenizer's response template, and `source` the chat template."""

    def __init__(self, traits: Traits, source: str, setting: Any, own: dict[str, Any] | None) -> None:
        self._traits, self._source, self._as_text = traits, source, setting == AS_TEXT
        self._origin = "data.tool_format" if setting else "the tokenizer's response_template"
        self._given: dict[str, Any] = {}  # the fields of a ToolFormat that are not left to detection
        self._invalid = ""  # why the tokenizer's response template is not used
        self._anchor: Any = None  # where a given response template says that a turn starts
        if isinstance(setting, str) and not self._as_text:
            if setting not in FORMATS:
                hint = suggestion(setting, [*FORMATS, AS_TEXT])
                raise ConfigError(f"data.tool_format: {setting!r} is not a known format{hint}")
            self._given = vars(FORMATS[setting])
        elif not self._as_text and (template := setting or own):
            try:
                self._read_response_template(template)
            except (ValueError, TypeError, AttributeError) as error:
                self._given, self._invalid = {}, f"{self._origin} is not a valid response template ({error})"
                if setting:
                    raise ConfigError(self._invalid) from None

    @cached_property
    def native_calls(self) -> bool:
        return not self._as_text and self._traits.arguments is not None

    @cached_property
    def grammar(self) -> Grammar:
        return Grammar(self._format, self._traits.call_end.token if self.native_calls else "")

    def turn_so_far(self, prompt: str) -> str:
        """What a prompt has of the assistant's turn, if a given response template says where turns start."""
        starts = [found.end() for found in self._anchor.finditer(prompt)] if self._anchor else []
        return prompt[starts[-1] :] if starts else ""

    def check(self) -> None:
        """Raises ConfigError unless a call that the template renders is parsed back as it was made."""
        if self._invalid:
            raise ConfigError(f"{self._invalid}. Set data.tool_format to one of {', '.join(FORMATS)}, or to your own")
        if self.native_calls and not self._sample:
            reader = f"{self._origin} does not read" if "calls" in self._given else "no known format reads"
            raise ConfigError(
                f"{reader} this model's tool calls, which its chat template writes as "
                f"{self._traits.sample_call.replace(ANSWER, 'abc')[-300:]!r}. Set data.tool_format to a response "
                f"template that reads them, or to {AS_TEXT!r} to teach the model <tool_call> tags in its system message"
            )

    def fit(self, messages: list[Message], tools: list[Tool]) -> tuple[list[Message], list[Tool]]:
        """Rewrite what the template would drop or refuse. Contents are lists of parts, before and after."""
        if any(calls_of(each) or each["role"] == "tool" for each in messages):
            messages = _with_named_results(messages)
            if self.native_calls and not self._traits.parallel:
                messages = _one_call_each(messages)
            messages = self._fit_results([self._fit_calls(each) if calls_of(each) else each for each in messages])
        tools = [*map(self._fit_tool, tools)]
        if not tools or (self._traits.shows_tools and not self._as_text):
            return messages, tools
        has_system = messages[0]["role"] == "system"
        system, rest = (messages[0], messages[1:]) if has_system else ({"role": "system", "content": []}, messages)
        if not self._as_text and (key := self._traits.tools_key):
            listed = tools if key == "functions" else [*map(function_of, tools)]
            return [{key: json.dumps(listed, ensure_ascii=False)} | system, *rest], []
        listing = "\n".join(json.dumps(function_of(tool), ensure_ascii=False) for tool in tools)
        content = _joined(system["content"], _INSTRUCTIONS.format(tools=listing, example=self._example), "\n\n")
        if self._traits.has_system or not rest:
            return [system | {"content": content}, *rest], []
        return [rest[0] | {"content": _joined(content, rest[0]["content"], "\n\n")}, *rest[1:]], []

    def _read_response_template(self, template: dict[str, Any]) -> None:
        from transformers.utils.chat_parsing.response_templates import load_response_template

        fields = template.get("fields", {"tool_calls": template})
        thoughts = next((fields[key] for key in _THOUGHT_KEYS if key in fields), None)
        given = {"calls": fields.get("tool_calls"), "thoughts": thoughts, "content": fields.get("content")}
        self._given = {key: value for key, value in given.items() if value}
        Grammar(dataclasses.replace(HERMES, **self._given))  # raises for a field that transformers refuses
        if anchor := {key: value for key, value in template.items() if key.startswith("start_anchor")}:
            self._anchor = load_response_template(anchor | {"fields": {"content": {}}}).start_anchor_re

    @cached_property
    def _detected(self) -> tuple[ToolFormat, Call | None]:
        """The format, and the template's sample call if that format reads it."""
        candidates = [ToolFormat(**self._given)] if "calls" in self._given else list(FORMATS.values())
        if self.native_calls:
            for form in candidates:
                if call := self._read_sample(form):
                    return form, call
        elif not self._as_text:
            for form in candidates:
                if any(text and text in self._source for text in (form.hint, form.marker)):
                    return form, None
        return candidates[0] if "calls" in self._given else HERMES, None

    @cached_property
    def _format(self) -> ToolFormat:
        form = dataclasses.replace(self._detected[0], **self._given)
        if not form.marker and self._sample and (tag := _FIRST_TAG.match(self._sample.text)):
            return dataclasses.replace(form, marker=tag[1])
        return form

    @property
    def _sample(self) -> Call | None:
        return self._detected[1]

    def _read_sample(self, form: ToolFormat) -> Call | None:
        text = self._traits.sample_call
        grammar = Grammar(form, self._traits.call_end.token, alone=True)
        parsed = Parser(grammar, [SAMPLE_TOOL]).finish(self.turn_so_far(text) or text)
        read = [call for call in parsed.calls if call.name]
        is_right = len(read) == 1 and not read[0].error and read[0].arguments == SAMPLE_ARGUMENTS
        return read[0] if is_right else None

    @cached_property
    def _example(self) -> str:
        if self._sample:
            return self._sample.text.replace(ANSWER, "a value")
        return self._format.write([_EXAMPLE])

    @cached_property
    def _result_role(self) -> str | None:
        # A template that knows nothing of tools shows any role, but its model has never seen a `tool` message.
        knows_tools = self.native_calls or self._traits.shows_tools or self._detected[0] is not HERMES
        return self._traits.result_role if knows_tools and not self._as_text else None

    def _fit_tool(self, tool: Tool) -> Tool:
        """Templates are written for OpenAI's wrapper, which datasets often leave out."""
        if not tool.get("function"):
            tool = {"type": "function", "function": {key: value for key, value in tool.items() if key != "type"}}
        lacking = {key: value for key, value in self._traits.schema_defaults.items() if not tool["function"].get(key)}
        return tool | {"function": tool["function"] | lacking}

    def _fit_calls(self, message: Message) -> Message:
        calls = calls_of(message)
        functions = [{"name": function_of(call)["name"], "arguments": arguments_of(call)} for call in calls]
        if not self.native_calls:
            others = {key: value for key, value in message.items() if key != "tool_calls"}
            return others | {"content": _joined(message["content"], self._format.write(functions), "\n")}
        for function in functions:
            if self._traits.arguments is str and not isinstance(function["arguments"], str):
                function["arguments"] = json.dumps(function["arguments"], ensure_ascii=False)
        fitted = [call | {"type": "function", "function": each} for call, each in zip(calls, functions, strict=True)]
        return message | {"tool_calls": fitted}

    def _fit_results(self, messages: list[Message]) -> list[Message]:
        fitted: list[Message] = []
        after_call = spelt_out = False
        if self._result_role and any(map(_result_images, messages)) and self._traits.drops_result_images:
            messages = _with_images_after_results(messages)
        for message in messages:
            is_result = message["role"] == "tool"
            after_call = after_call if is_result else bool(calls_of(message))
            if is_result and self._result_role and (after_call or self._traits.shows_lone_results):
                fitted.append(message | {"role": self._result_role})
                continue
            if is_result:
                content = _joined(_joined("<tool_response>\n", message["content"], ""), "\n</tool_response>", "")
                message = {"role": "user", "content": content}
            if spelt_out and message["role"] == "user":  # many templates refuse two of the user's messages in a row
                message = message | {"content": _joined(fitted.pop()["content"], message["content"], "\n")}
            fitted.append(message)
            spelt_out = is_result
        return fitted


def _result_images(message: Message) -> list[dict[str, Any]]:
    return [part for part in message["content"] if part["type"] == "image"] if message["role"] == "tool" else []


def _with_images_after_results(messages: list[Message]) -> list[Message]:
    """Move the images of each run of results into a message of the user's, which follows that run."""
    moved: list[Message] = []
    for _, run in itertools.groupby(messages, lambda message: message["role"] == "tool"):
        images = []
        for message in run:
            images += (own := _result_images(message))
            moved.append(message | {"content": [part for part in message["content"] if part not in own]})
        if images:
            moved.append({"role": "user", "content": images})
    return moved


def _with_named_results(messages: list[Message]) -> list[Message]:
    """Give each result its tool's name, which OpenAI's form leaves to `tool_call_id` or to the order."""
    named, waiting = [], list[dict[str, Any]]()
    for message in messages:
        if message["role"] != "tool":
            waiting = list(calls_of(message))
        elif waiting:
            call = next((each for each in waiting if each.get("id") == message.get("tool_call_id")), waiting[0])
            waiting.remove(call)
            message = {"name": function_of(call)["name"]} | message
        named.append(message)
    return named


def _one_call_each(messages: list[Message]) -> list[Message]:
    """Turn parallel calls into a series of calls, each followed by its result."""
    series, waiting = [], list[dict[str, Any]]()
    for message in messages:
        if message["role"] != "tool":
            series += [{"role": "assistant", "content": [], "tool_calls": [call]} for call in waiting]
            waiting = calls_of(message)[1:]
            if calls_of(message):
                # gpt-oss's template takes the text beside a call as its thought, and refuses to get both.
                dropped = _THOUGHT_KEYS if any(part.get("text") for part in message["content"]) else ()
                message = {key: value for key, value in message.items() if key not in dropped}
                message["tool_calls"] = calls_of(message)[:1]
        elif waiting and series[-1]["role"] == "tool":
            series.append({"role": "assistant", "content": [], "tool_calls": [waiting.pop(0)]})
        series.append(message)
    return series + [{"role": "assistant", "content": [], "tool_calls": [call]} for call in waiting]


def _joined(first: Any, second: Any, separator: str) -> list[dict[str, Any]]:
    """Join two contents, each text or parts, so that texts that meet become one part."""
    one, two = ([{"type": "text", "text": each}] if isinstance(each, str) else each for each in (first, second))
    one, two = ([part for part in parts if part.get("text") != ""] for parts in (one, two))
    if one and two and "text" in one[-1] and "text" in two[0]:
        return [*one[:-1], {"type": "text", "text": one[-1]["text"] + separator + two[0]["text"]}, *two[1:]]
    return one + two
