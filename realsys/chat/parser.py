"""From a reply's text to its thoughts, content and tool calls, through transformers' response parsing.

transformers raises on a call that it can't parse, and loses the rest of the reply. So parsing takes two steps:
`ResponseParser` splits the reply into regions, and `parse_response` then reads each call's region alone.
"""

import ast
import contextlib
import json
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from realsys.chat.formats import BARE_JSON, FORMATS, HERMES, Field, ToolFormat
from realsys.chat.messages import Message, Tool, function_of, new_call_id
from realsys.chat.thoughts import TAGS

_DELIMITERS = ("open", "open_pattern", "close", "close_pattern")
_ID = re.compile(r"[A-Za-z0-9]{9}")
_UNREADABLE = (ValueError, KeyError, TypeError, RecursionError)


class Call(NamedTuple):
    name: str  # empty for a malformed call
    arguments: dict[str, Any]  # typed by the tool's schema
    text: str  # as the model wrote it
    error: str = ""  # why it can't run, in words for the model: it is malformed, or names an unknown tool
    id: str = ""  # if the model wrote one, as Mistral's do; its result must then have the same


@dataclass
class Parsed:
    thoughts: str = ""
    content: str = ""  # a malformed call stays in it, as text
    calls: list[Call] = field(default_factory=list)  # those outside the thoughts, malformed ones included
    prose: str = ""  # the reply as written, thoughts and tags included, without its well-formed calls
    thinking: bool = False  # whether the reply ends inside a thought
    answer_start: int = 0  # the index in `content` at which the last thought ended

    @property
    def answer(self) -> str | None:
        """The content after the last thought, or None if a thought is unfinished."""
        if self.thinking:
            return None
        return self.content[self.answer_start :].lstrip() if self.answer_start else self.content

    def message(self) -> Message:
        """The assistant's message in OpenAI's form, with an id for each well-formed call."""
        message: Message = {"role": "assistant", "content": self.content}
        if self.thoughts:
            message["reasoning_content"] = self.thoughts
        for call in self.calls:
            if call.name:
                function = {"name": call.name, "arguments": json.dumps(call.arguments, ensure_ascii=False)}
                entry = {"id": call.id or new_call_id(), "type": "function", "function": function}
                message.setdefault("tool_calls", []).append(entry)
        return message


def call_metrics(calls: Sequence[Call]) -> dict[str, float]:
    return {
        "tools/malformed_calls": sum(not call.name for call in calls),
        "tools/unknown_calls": sum(bool(call.name and call.error) for call in calls),
    }


class Grammar:
    """A tool format, compiled. Raises ValueError if transformers refuses one of its fields.

    `end` is the token that ends a turn of calls, which a format may count as part of a call's closing delimiter.
    `alone` leaves out the formats that every model may use, for a trial of this one.
    """

    def __init__(self, form: ToolFormat, end: str = "", alone: bool = False) -> None:
        end = self.end = end if end in _pattern(form.calls, "close").replace("\\", "") else ""
        self.markers = [marker for marker in (form.marker, *(each.marker for each in FORMATS.values())) if marker]
        forms = [form] if alone else [form, *(each for each in (HERMES, BARE_JSON) if each is not form)]
        self.forms = {f"call{index}": each for index, each in enumerate(forms)}
        self.readers = {name: _compile({"call": _call_reader(each.calls)}) for name, each in self.forms.items()}
        fields = {"content": _region(form.content or {})}
        if _pattern(fields["content"], "open"):
            fields["markup"] = _region({})  # text outside every region, where a malformed call may hide
        fields |= {f"thought{start}": _region({"open": start, "close": stop}, "") for start, stop in TAGS.items()}
        if form.thoughts:  # where two fields open alike, transformers takes the one whose name sorts first
            fields["thought"] = _region(form.thoughts, "")
        else:
            fields["lone_close"] = _region({"open": list(TAGS.values()), "close_pattern": "(?:)"}, "")
        specs = (form.thoughts or {}, form.content or {})
        delimiters = " ".join(_pattern(spec, side) for spec in specs for side in ("open", "close"))
        self.own_tags = re.findall(r"<[^<>\s]+>|\[/?[A-Z_]+\]", delimiters.replace("\\", ""))  # around thoughts or text
        self.without_calls = _compile(fields)
        self.with_calls = _compile(fields | {name: _region(each.calls, end) for name, each in self.forms.items()})


class Parser:
    """Parses one reply, whole or as a stream. `opening` is the part of the turn that the prompt already has."""

    def __init__(self, grammar: Grammar, tools: Sequence[Tool] = (), opening: str = "") -> None:
        self._grammar, self._tools, self._opening = grammar, list(tools), opening
        self._schemas = {each["name"]: each for each in map(function_of, tools)}
        self._pieces, self._streamed = list[str](), (0, 0)
        self._finished = False
        self._begin()

    def _begin(self) -> None:
        from transformers.utils.chat_parsing import ResponseParser

        template, opening = self._grammar.with_calls if self._tools else self._grammar.without_calls, self._opening
        self._regions = ResponseParser(template, prefix=opening)
        self._parsed, self._markup = Parsed(), ""
        self._position = 0  # where the last thought or call ended, counted from the opening's start
        self._in_call = self._had_thought = False
        # The reply does not repeat what the prompt has of its thoughts and content.
        self._prefilled = {"thought": 0, "content": 0}
        if opening:
            alone = ResponseParser(template, prefix=opening)
            for event in [*alone.initial_events, *alone.finalize()[1]]:
                if (kind := _kind(event)) in self._prefilled:
                    self._prefilled[kind] += len(event.get("text", ""))
        self._take(self._regions.initial_events)

    def feed(self, text: str) -> tuple[str, str]:
        """Add text. Returns the new thoughts and the new content that are safe to stream."""
        self._pieces.append(text)
        if not self._in_call:
            self._take(self._regions.feed(text))
        return self.unstreamed()

    def unstreamed(self) -> tuple[str, str]:
        """The thoughts and the content that neither `feed` nor this has returned yet."""
        thoughts, content = self._parsed.thoughts.strip(), self._parsed.content
        content = content if self._finished else content.rstrip()  # space before a call is dropped
        (sent_thoughts, sent_content), self._streamed = self._streamed, (len(thoughts), len(content))
        return thoughts[sent_thoughts:], content[sent_content:]

    def finish(self, text: str = "", cut_off: bool = False) -> Parsed:
        """Add the last text, without its end token. The result's thoughts and content begin with what was streamed."""
        self._pieces.append(text)
        self._finished = True
        if self._in_call:  # the stream was held at a call, so parse the whole reply
            self._begin()
            text = "".join(self._pieces)
        parsed, end = self._parsed, self._grammar.end
        self._take([*self._regions.feed(text + end), *self._regions.finalize()[1]])
        parsed.thoughts, parsed.content = parsed.thoughts.removesuffix(end).strip(), parsed.content.removesuffix(end)
        parsed.prose = "".join(self._pieces)
        if self._tools:
            self._add_unread_calls(cut_off)
        for call in reversed([call for call in parsed.calls if call.name]):
            before, _, after = parsed.prose.rpartition(call.text)
            parsed.prose = before + after
        if any(call.name for call in parsed.calls):
            parsed.content, parsed.prose = parsed.content.rstrip(), parsed.prose.rstrip()
        return parsed

    def _take(self, events: list[dict[str, Any]]) -> None:
        parsed = self._parsed
        for event in events:
            parsed.thinking = False
            match _kind(event), event["type"]:
                case "content", "region_chunk":
                    self._add_content(self._unprefilled("content", event["text"]))
                case "markup", "region_chunk":
                    self._markup += event["text"]
                case "thought", "region_open":
                    parsed.thoughts += "\n" if parsed.thoughts else ""
                    parsed.content = parsed.content if parsed.content.strip() else ""
                    self._had_thought = True
                case "thought", "region_chunk":
                    parsed.thoughts += self._unprefilled("thought", event["text"])
                case "thought", "region_close":
                    parsed.thinking = not self._closer(event)
                    parsed.answer_start = len(parsed.content)
                case "lone_close", "region_close":
                    self._end_unopened_thought(event["value"]["opener"])
                    parsed.answer_start = len(parsed.content)
                case "call", "region_open":
                    self._in_call = True
                    if not self._finished:  # in a stream, a closing delimiter's optional end may not have come yet
                        return
                case "call", "region_close":
                    self._add_calls(event["field"], closer=self._closer(event), **event["value"])

    def _closer(self, event: dict[str, Any]) -> str:
        """The delimiter that closed a region, or nothing if the text ended first. transformers 5.18 omits it."""
        text = "".join([self._opening, *self._pieces, self._grammar.end])
        region = event["value"]["opener"] + event["value"]["body"]
        self._position = text.index(region, self._position) + len(region)
        found = self._grammar.with_calls.fields[event["field"]].close_re.match(text, self._position)
        return found[0] if found else ""

    def _unprefilled(self, kind: str, text: str) -> str:
        skipped = min(self._prefilled[kind], len(text))
        self._prefilled[kind] -= skipped
        return text[skipped:]

    def _add_content(self, text: str) -> None:
        parsed = self._parsed
        parsed.content += text.lstrip() if not parsed.content and (self._had_thought or parsed.calls) else text

    def _end_unopened_thought(self, tag: str) -> None:
        """Some models close a thought that they never opened. What came before it is no answer, and no call."""
        if not self._had_thought:
            self._had_thought, self._parsed.calls = True, []
            if not self._streamed[1]:
                self._parsed.thoughts, self._parsed.content = "".join(self._pieces).partition(tag)[0], ""

    def _add_calls(self, region: str, opener: str, body: str, closer: str) -> None:
        text = (opener + body + closer).removesuffix(self._grammar.end)
        try:
            calls = self._read(region, opener, self._grammar.forms[region].rewrite(body))
        except _UNREADABLE as error:
            # transformers' message repeats the whole call, and the cause's says what is wrong with it.
            self._parsed.calls.append(_malformed(text, str(error.__cause__ or error).partition("\n")[0][:200]))
            self._add_content(text)
        else:
            self._parsed.calls += [
                self._checked(name, arguments, text)._replace(id=own) for name, arguments, own in calls
            ]

    def _read(self, region: str, opener: str, body: str) -> list[tuple[str, dict[str, Any], str]]:
        """Each call's name, arguments and id."""
        from transformers.utils.chat_parsing import parse_response

        spec = self._grammar.forms[region].calls
        options = spec.get("content_args", {})
        tagged = spec.get("content") == "xml-inline"
        if tagged:  # transformers would skip an argument whose tags are broken
            import regex

            rest = regex.sub(options["tag_pattern"], "", body, flags=regex.DOTALL)
            if re.search(r"\w", re.sub(r"</[^<>]*>", "", rest)):
                raise ValueError(f"{rest.strip()[:60]!r} is not an argument")
        found = parse_response(opener + body, self._grammar.readers[region], prefix="", tools=self._tools).get("call")
        calls = []
        for each in found if isinstance(found, list) and found else [found]:
            name, arguments = _name_and_arguments(each)
            schemas = (self._schemas.get(name, {}).get("parameters") or {}).get("properties") or {}
            untyped = tagged and "value_parser_by" not in options
            typed = {key: _typed(value, schemas.get(key), untyped) for key, value in arguments.items()}
            own_id = each.get("id")  # the templates that show an id refuse any but nine letters or digits
            calls.append((name, typed, own_id if isinstance(own_id, str) and _ID.fullmatch(own_id) else ""))
        json.dumps(calls, ensure_ascii=False).encode()  # raises on half of a surrogate pair
        return calls

    def _checked(self, name: str, arguments: dict[str, Any], text: str) -> Call:
        unknown = f"there is no tool called {name!r:.80}. The tools are: {', '.join(self._schemas)}"
        return Call(name, arguments, text, "" if name in self._schemas else unknown)

    def _add_unread_calls(self, cut_off: bool) -> None:
        """Report text that looks like a call in any known format, and that no region took."""
        parsed = self._parsed
        rest = parsed.content + self._markup
        for call in parsed.calls:
            rest = rest if call.name else rest.replace(call.text, "", 1)
        if markers := [marker for marker in self._grammar.markers if marker in rest]:
            first = min(markers, key=rest.index)
            problem = "it is not in the format that you were given"
            parsed.calls += [_malformed(first + text, problem) for text in rest.split(first)[1:]]
        elif parsed.thinking and not cut_off and any(marker in parsed.thoughts for marker in self._grammar.markers):
            parsed.calls.append(_malformed("", "it is inside your thoughts. End them first"))


def _malformed(text: str, problem: str) -> Call:
    return Call("", {}, text, f"the tool call can't be read: {problem}")


def _kind(event: dict[str, Any]) -> str:
    return next((kind for kind in ("thought", "call") if event["field"].startswith(kind)), event["field"])


def _name_and_arguments(call: Any) -> tuple[str, dict[str, Any]]:
    function = function_of(call) if isinstance(call, dict) else None
    if not isinstance(function, dict) or not isinstance(name := function.get("name"), str) or not name:
        raise ValueError("it names no function")
    arguments: Any = next(
        (function[key] for key in ("arguments", "parameters", "args") if function.get(key) is not None), {}
    )
    if not isinstance(arguments := json.loads(arguments) if isinstance(arguments, str) else arguments, dict):
        raise ValueError("its arguments are not an object")
    return name, arguments


def _typed(value: Any, schema: Any, untyped: bool) -> Any:
    """Read what transformers leaves as text: Python's literals, and values whose schema is a `$ref` or has no type.

    In an `untyped` format, text and other values look alike.
    """
    if not isinstance(value, str) or not isinstance(schema, dict):
        return value
    choices = [each for each in (schema, *schema.get("anyOf", ()), *schema.get("oneOf", ())) if isinstance(each, dict)]
    types = [each["type"] for each in choices if "type" in each]
    if any("string" in each for each in types) or value in schema.get("enum", ()) or not (types or untyped):
        return value
    for read in (json.loads, ast.literal_eval):
        with contextlib.suppress(*_UNREADABLE, SyntaxError, MemoryError):
            return json.loads(json.dumps(read(value.strip())))
    return value


def _pattern(spec: Field, side: str) -> str:
    """The regular expression of a field's opening or closing delimiter. Empty if it has none."""
    literals = [spec[side]] if isinstance(spec.get(side), str) else spec.get(side, ())
    return spec.get(f"{side}_pattern") or "|".join(map(re.escape, sorted(literals, key=len, reverse=True)))


def _region(spec: Field, end: str | None = None) -> Field:
    """A field that keeps its text as it is. With `end`, its value is that text and its opening delimiter."""
    region = {key: spec[key] for key in _DELIMITERS if key in spec} | {"content_args": {"strip": False}}
    if end is None:
        return region | {"transform": "{content}"}
    closers = filter(None, [_pattern(spec, "close"), end and rf"{re.escape(end)}\Z"])
    opener = _pattern(spec, "open")
    if "open_pattern" in spec:
        # A branch that never matches turns off `regex`'s search for a required string, which can make a partial
        # search take quadratic time.
        opener += "|(?!)"
    return {
        "open_pattern": f"(?P<opener>{opener})",
        "close_pattern": "|".join(closers) or "(?!)",
        "content_args": {"strip": False},
        "transform": {"opener": "{opener}", "body": "{content}"},
    }


def _call_reader(spec: Field) -> Field:
    """A field that reads one region, from its opening delimiter to the end of the text."""
    if not _pattern(spec, "open"):
        raise ValueError("tool calls need 'open' or 'open_pattern'")
    reader = {key: value for key, value in spec.items() if key not in ("close", "close_pattern", "repeats", "optional")}
    if "transform" not in spec and "<name>" in spec.get("open_pattern", ""):
        reader["transform"] = {"type": "function", "function": {"name": "{name}", "arguments": "{content}"}}
    return reader


def _compile(fields: dict[str, Field]) -> Any:
    from transformers.utils.chat_parsing.response_templates import load_response_template

    # The parser is given only the current turn, so the turn starts where its text does.
    return load_response_template({"start_anchor_pattern": r"\A", "fields": fields})
