"""What a chat template can render, found by rendering sample conversations. Each trait is found on first use."""

import json
import re
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any, NamedTuple, TypeVar

from realsys.chat.messages import Message, Tool

# Marks that no template has of its own. None is part of another.
QUESTION, ANSWER, _FOLLOW_UP, _THOUGHT, _RESULT, _OTHER = (f"zq{letter}mark" for letter in "abcdef")
SAMPLE_ARGUMENTS = {"count": 3, "text": ANSWER}  # `text` comes last, also where a template sorts the keys
SAMPLE_TOOL: Tool = {
    "type": "function",
    "function": {
        "name": "function_name",
        "description": "zqtoolmark",
        "parameters": {
            "type": "object",
            "properties": {
                "count": {"type": "integer", "description": "A number."},
                "text": {"type": "string", "description": "A text."},
            },
            "required": ["count", "text"],
        },
    },
}
_USER = {"role": "user", "content": QUESTION}
_ASSISTANT = {"role": "assistant", "content": ANSWER}

_Items = TypeVar("_Items", str, list[str])


class TurnEnd(NamedTuple):
    """How a template ends an assistant's turn that other messages follow."""

    tail: str  # the text between the turn's last words and `token`
    token: str  # empty if the template has no token for it
    opens_next: bool = False  # the token also begins the next message, as GLM's <|user|> does


class Traits:
    """`apply` is `apply_chat_template`. `tokens` lists the added tokens in a text. `declared` are the end tokens."""

    def __init__(
        self, apply: Callable[..., str], tokens: Callable[[str], list[str]], declared: set[str], in_parts: bool
    ) -> None:
        self._apply, self._tokens, self._declared, self._given_in_parts = apply, tokens, declared, in_parts

    @cached_property
    def in_parts(self) -> bool:
        """Whether a content must be a list of parts, and not text."""
        if self._given_in_parts:
            return True
        return QUESTION not in self._try([_USER], parts=False) and QUESTION in self._try([_USER], parts=True)

    @cached_property
    def plain(self) -> tuple[str, str]:
        """The text before and after a single question."""
        before, _, after = self._try([_USER]).partition(QUESTION)
        return before, after

    @cached_property
    def has_system(self) -> bool:
        return _OTHER in self._try([{"role": "system", "content": _OTHER}, _USER])

    def drops_role(self, role: str) -> bool:
        """Whether the template shows a user's message, but leaves out or refuses one of `role` anywhere."""
        message = {"role": role, "content": _OTHER}
        orders = ([_USER, message], [message, _USER], [_USER, _ASSISTANT, message], [message, _ASSISTANT, _USER])
        return QUESTION in self._try([_USER]) and not any(_OTHER in self._try(each) for each in orders)

    @cached_property
    def shows_tools(self) -> bool:
        text = self._try([_USER], [SAMPLE_TOOL])
        return any(SAMPLE_TOOL["function"][key] in text for key in ("name", "description"))

    @cached_property
    def schema_defaults(self) -> dict[str, Any]:
        """Empty values for the keys of a schema that OpenAI makes optional, and that this template can't do without."""

        def needs(key: str) -> bool:
            function = {name: value for name, value in SAMPLE_TOOL["function"].items() if name != key}
            return not self._try([_USER], [SAMPLE_TOOL | {"function": function}])

        empty = {"description": "", "parameters": {"type": "object", "properties": {}}}
        return {key: value for key, value in empty.items() if self.shows_tools and needs(key)}

    @cached_property
    def tools_key(self) -> str | None:
        """The key of the system message from which the template takes tools as JSON, as Phi-4-mini's does."""
        system = {"role": "system", "content": ""}
        return next(
            (key for key in ("tools", "functions") if _OTHER in self._try([system | {key: _OTHER}, _USER])), None
        )

    @cached_property
    def arguments(self) -> type | None:
        """The type in which the template takes a call's arguments, `dict` or `str`. None if it renders no calls."""
        for kind in (dict, str):
            if ANSWER in self._try(_exchange(kind, [ANSWER], results=0), [SAMPLE_TOOL], reply=False):
                return kind
        return None

    @cached_property
    def parallel(self) -> bool:
        """Whether one message may have several calls."""
        return _OTHER in (text := self._calls([_OTHER, ANSWER], results=2)) and ANSWER in text

    @cached_property
    def result_role(self) -> str | None:
        """The role under which the template shows a tool's result, after a call."""
        asked = _exchange(self.arguments, [ANSWER], results=0) if self.arguments else [_USER, _ASSISTANT]
        for role in ("tool", "environment"):
            if _RESULT in self._try([*asked, _result(0) | {"role": role}], [SAMPLE_TOOL]):
                return role
        return None

    @cached_property
    def results_in_parts(self) -> bool:
        """Some templates take every other content in parts, and a result only as text."""
        asked = _exchange(self.arguments, [ANSWER], results=0) if self.arguments else [_USER, _ASSISTANT]
        return self.in_parts and _RESULT not in self._render([*map(_in_parts, asked), _result(0)], [SAMPLE_TOOL])

    @cached_property
    def drops_result_images(self) -> bool:
        """Whether the template takes images in parts, but shows none that is in a tool's result."""
        asked = _exchange(self.arguments, [ANSWER], results=0) if self.arguments else [_USER, _ASSISTANT]
        result: Message = _in_parts(_result(0)) | {"role": self.result_role}
        shown = result | {"content": [{"type": "image"}, {"type": "text", "text": _RESULT}]}
        plain, with_image = (self._render([*map(_in_parts, asked), each], [SAMPLE_TOOL]) for each in (result, shown))
        return self.in_parts and (with_image == plain or _RESULT not in with_image or "'image'" in with_image)

    @cached_property
    def shows_lone_results(self) -> bool:
        """Whether a result is shown after a message that has no call."""
        return _RESULT in self._try([_USER, _ASSISTANT, _result(0) | {"role": self.result_role}], [SAMPLE_TOOL])

    @cached_property
    def sample_call(self) -> str:
        """What the template renders from the question's end to the end of a call to `SAMPLE_TOOL`."""
        if not self.arguments:
            return ""
        before, mark, after = self._calls([ANSWER], results=1).partition(QUESTION)[2].partition(ANSWER)
        return before + mark + self.call_end.tail if after else self._calls([ANSWER], results=0).partition(QUESTION)[2]

    @cached_property
    def answer_end(self) -> TurnEnd:
        last, followed = self._after_answer
        ending, between = self._tokens(last), self._tokens(followed)
        if shared := _shared_start(ending, between):
            # A template that ignores `add_generation_prompt` goes on into the next turn's header.
            goes_on = self._try([_USER], reply=False) == self._try([_USER])
            token = next((each for each in shared if each in self._declared), shared[0 if goes_on else -1])
            return TurnEnd(followed.partition(token)[0], token)
        if between and followed.lstrip().startswith(token := between[0]):
            closes_questions = token in self._try([_USER], reply=False).partition(QUESTION)[2]
            return TurnEnd(followed.partition(token)[0], token, opens_next=not closes_questions)
        return _without_token(_shared_start(last, followed))

    @cached_property
    def call_end(self) -> TurnEnd:
        last = self._calls([ANSWER], results=0).partition(ANSWER)[2]
        followed = self._calls([ANSWER], results=1).partition(ANSWER)[2].partition(_RESULT)[0]
        found, shared = self._tokens(followed), _shared_start(last, followed)
        ends = [each for each in found if each in self._declared or each == self.answer_end.token]
        if not ends:  # a token of its own, such as gpt-oss's <|call|> or GLM's <|observation|>
            between_calls = self._calls([_OTHER, ANSWER], results=0).partition(_OTHER)[2].rpartition(ANSWER)[0]
            ends = [
                each
                for each in found
                if each not in between_calls
                and (shared.rstrip().endswith(each) or followed[len(shared) :].lstrip().startswith(each))
            ]
        if not ends:
            return _without_token(shared)
        token, two_results = ends[0], self._calls([_OTHER, ANSWER], results=2).partition(ANSWER)[2]
        opens_next = token != self.answer_end.token and (token not in last or two_results.count(token) > 1)
        return TurnEnd(followed.partition(token)[0], token, opens_next)

    @cached_property
    def end_tokens(self) -> set[str]:
        """The tokens with which the template ends an assistant's turn."""
        found = {self.answer_end.token, self.call_end.token if self.arguments else ""}
        if self.answer_end.token not in (last := self._tokens(self._after_answer[0])):
            found.update(last[:1])  # the last turn ends differently from earlier ones
        thinking = self._try([_USER, _ASSISTANT | {"reasoning_content": _THOUGHT, "thinking": _THOUGHT}], reply=False)
        # gpt-oss's <|end|> closes earlier turns, but also each thought.
        return found - {"", *self._tokens(thinking.partition(_THOUGHT)[2].partition(ANSWER)[0])}

    @cached_property
    def answer_closers(self) -> list[str]:
        """Tokens that only come between an answer and its end token, as Cohere's <|END_RESPONSE|> does."""
        return [token for token in self._tokens(self.answer_end.tail) if token not in self.sample_call]

    @cached_property
    def _after_answer(self) -> tuple[str, str]:
        """What follows an answer that is the last message, and what lies between an answer and the next question."""
        followed = self._try([_USER, _ASSISTANT, {"role": "user", "content": _FOLLOW_UP}])
        last = self._try([_USER, _ASSISTANT], reply=False)
        return last.partition(ANSWER)[2], followed.partition(ANSWER)[2].partition(_FOLLOW_UP)[0]

    def _calls(self, texts: list[str], results: int) -> str:
        return self._try(_exchange(self.arguments, texts, results), [SAMPLE_TOOL], reply=bool(results))

    def _try(
        self, messages: list[Message], tools: Sequence[Tool] = (), reply: bool = True, parts: bool | None = None
    ) -> str:
        if self.in_parts if parts is None else parts:
            messages = [x if x["role"] == "tool" and not self.results_in_parts else _in_parts(x) for x in messages]
        return self._render(messages, tools, reply)

    def _render(self, messages: list[Message], tools: Sequence[Tool], reply: bool = True) -> str:
        """Empty if the template refuses the messages."""
        try:
            return self._apply(messages, tools, {"add_generation_prompt": reply, "continue_final_message": False})
        except ValueError:
            return ""


def _shared_start(one: _Items, two: _Items) -> _Items:
    differences = (index for index, (a, b) in enumerate(zip(one, two, strict=False)) if a != b)
    return one[: next(differences, len(two))]


def _without_token(tail: str) -> TurnEnd:
    """The end of a turn that is plain text. Two different tags that follow it may share their first letters."""
    return TurnEnd(re.sub(r"<[^<>]*$", "", tail).rstrip(), "")


def _exchange(kind: type | None, texts: list[str], results: int) -> list[Message]:
    """A question, a message with one call for each of `texts`, and results."""
    calls = []
    for index, text in enumerate(texts):
        arguments: Any = SAMPLE_ARGUMENTS | {"text": text}
        function = {
            "name": SAMPLE_TOOL["function"]["name"],
            "arguments": json.dumps(arguments) if kind is str else arguments,
        }
        calls.append({"id": f"call0000{index}", "type": "function", "function": function})
    return [_USER, {"role": "assistant", "content": "", "tool_calls": calls}, *map(_result, range(results))]


def _result(index: int) -> Message:
    name = SAMPLE_TOOL["function"]["name"]
    return {"role": "tool", "name": name, "tool_call_id": f"call0000{index}", "content": _RESULT}


def _in_parts(message: Message) -> Message:
    return message | {"content": [{"type": "text", "text": message["content"]}]}
