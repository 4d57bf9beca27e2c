"""A model's chat template: from messages to a prompt, from one turn to the next, and from a reply back to a message."""

import uuid
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from typing import Any, NamedTuple

from realsys.chat.messages import Message, Tool, as_text, calls_of, for_template, function_of
from realsys.chat.parser import Parsed, Parser
from realsys.chat.thoughts import TAGS
from realsys.chat.tool_use import ToolUse
from realsys.chat.traits import SAMPLE_TOOL, Traits
from realsys.errors import ConfigError

Options = Mapping[str, Any]  # keyword arguments for the template

# These would have transformers run a template of the caller's, return no text, or fetch the images itself.
_RESERVED = ("chat_template", "tokenize", "return_dict", "return_tensors", "conversation", "tools", "documents")


class Rendered(NamedTuple):
    text: str
    images: list[str]  # the URLs of the `image_url` parts, in order
    opening: str = ""  # what the text has of the assistant's turn, such as <think> or a prefill; the parser needs it


class Bridge(NamedTuple):
    """What goes between a sampled reply and the next reply."""

    text: str
    images: list[str]  # of the new messages
    opening: str
    # If not None, `text` starts with this token, for which the reply's own end token stands. Drop it after encoding.
    replaced: int | None


class ChatTemplate:
    """Renders and parses for one model. Rendering raises ConfigError if the template refuses the messages.

    `processor` is a vision model's. `options` go to the template in every call. `tool_format` is `data.tool_format`.
    `declared_ends` are the end ids from the model's configs.
    """

    def __init__(
        self,
        tokenizer: Any,
        processor: Any = None,
        options: Options | None = None,
        tool_format: Any = None,
        declared_ends: Iterable[int] = (),
    ) -> None:
        self.tokenizer, self._options = tokenizer, dict(options or {})
        self._owner = processor if processor is not None and processor.chat_template else tokenizer
        self._image_mark = str(processor.image_token) if processor is not None else ""
        self._added = tokenizer.added_tokens_decoder
        self._added_ids = {token.content: index for index, token in self._added.items()}
        self.special_ids = frozenset(index for index, token in self._added.items() if token.special)
        self._declared = {*declared_ends, tokenizer.eos_token_id} - {None}
        declared = {self._added[index].content for index in self._declared if index in self._added}
        self.traits = Traits(self._apply, self._added_tokens, declared, in_parts=self._owner is not tokenizer)
        own = getattr(tokenizer, "response_template", None)
        self._tool_use = ToolUse(self.traits, str(self._owner.chat_template), tool_format, own)

    @property
    def exists(self) -> bool:
        return bool(self._owner.chat_template)

    @cached_property
    def end_ids(self) -> frozenset[int]:
        """The ids that end a reply, whether the configs, the tokenizer or only the template has them."""
        return frozenset(self._declared | {self._added_ids[token] for token in self.traits.end_tokens})

    def check_tools(self) -> None:
        """Raises ConfigError, which says what to set, if this model's tool calls could not be read."""
        self._tool_use.check()

    def render(
        self, messages: Sequence[Message], tools: Sequence[Tool] = (), options: Options | None = None
    ) -> Rendered:
        """A prompt for the assistant's reply. If the last message is the assistant's, the reply continues it."""
        options = self._options | dict(options or {})
        prefilled = messages[-1]["role"] == "assistant" and not calls_of(messages[-1])
        prefilled = options.setdefault("continue_final_message", prefilled and not options.get("add_generation_prompt"))
        options.setdefault("add_generation_prompt", not prefilled)
        plain, images = for_template(messages, parts=True)
        for message in plain:
            if "reasoning_content" in message:  # gpt-oss's and LFM2's templates read another key
                message.setdefault("thinking", message["reasoning_content"])
        fitted, tools = self._tool_use.fit(self._without_repeated_tokens(plain), list(tools))
        text = self._apply([self._with_final_content(each) for each in fitted], tools, options)
        return Rendered(text, images, self.opening(text, as_text(fitted[-1]["content"]) if prefilled else ""))

    def bridge(
        self,
        messages: Sequence[Message],
        place: int,
        ended_by: int | None,
        tools: Sequence[Tool] = (),
        options: Options | None = None,
    ) -> Bridge | None:
        """What follows the reply `messages[place]`, up to the next reply. None if the template hides that boundary.

        `ended_by` is the end token that the model sampled, if it did. The reply is rendered as a mark, and the
        text after the mark is kept. So the reply keeps its sampled ids, even under a template that rewrites it.
        """
        new = list(messages[place + 1 :])
        images = for_template(new, parts=True)[1]
        earlier = _stubs(messages[:place]) if images or not self._ignores_distant_turns else _recent(messages[:place])
        found = self._after_reply(earlier, messages[place], new, tools, options)
        if found is None:
            return None
        text, opening, called = found
        end = self.traits.call_end if called else self.traits.answer_end
        tail = text.partition(end.token)[0] if called and end.token and end.token in text else end.tail
        if not text.startswith(tail):
            return None
        rest = text[len(tail) :]
        if ended_by is None:  # a stop string or the length limit ended the reply, so the template closes it
            return Bridge(tail[len(tail.rstrip()) :] + rest if called else text, images, opening, None)
        sampled = self._added[ended_by].content if ended_by in self._added else ""
        for token in (sampled, "" if end.opens_next else end.token):
            if token and rest.lstrip().startswith(token):
                return Bridge(rest.lstrip(), images, opening, self._added_ids[token])
        return Bridge(rest, images, opening, None)

    def opening(self, prompt: str, prefill: str = "") -> str:
        """The part of the assistant's turn that is in `prompt`, whose last message may be the given `prefill`."""
        prefill = prefill if prompt.endswith(prefill) else prefill.strip()
        before = prompt.removesuffix(prefill).rstrip()
        if tag := next((tag for tag in TAGS if before.endswith(tag)), ""):
            return prompt[len(before) - len(tag) :]
        return self._tool_use.turn_so_far(prompt) or prefill

    @property
    def own_tags(self) -> list[str]:
        """The tags with which this model's format marks thoughts and content, if they are not the common ones."""
        return self._tool_use.grammar.own_tags

    def parser(self, tools: Sequence[Tool] = (), opening: str = "") -> Parser:
        """A parser for a reply that arrives in pieces. Without `tools`, calls stay in the content."""
        return Parser(self._tool_use.grammar, tools, opening)

    def parse(self, text: str, tools: Sequence[Tool] = (), opening: str = "", cut_off: bool = False) -> Parsed:
        """Parse a whole reply, as `written` gives it. `cut_off` says that it reached the length limit."""
        return self.parser(tools, opening).finish(text, cut_off)

    @cached_property
    def silent_ids(self) -> frozenset[int]:
        """The begin, end and padding tokens, which are no part of a reply's text."""
        ids = {*self.end_ids, self.tokenizer.bos_token_id, self.tokenizer.pad_token_id}
        return frozenset(ids & self._added.keys() | {self._added_ids[token] for token in self.traits.answer_closers})

    def written(self, ids: Iterable[int]) -> str:
        """What the model wrote, with tags that are special tokens."""
        return self.tokenizer.decode([token for token in ids if token not in self.silent_ids])

    def is_rendered(self, text: str) -> bool:
        """Whether a text has been through this template already."""
        headers, ending = self._outline
        text = text.strip().removeprefix(self.tokenizer.bos_token or "").lstrip()
        return text.startswith(headers) or bool(ending and text.endswith(ending))

    def render_row(
        self, messages: Sequence[Message], tools: Sequence[Tool] = (), options: Options | None = None
    ) -> Rendered:
        """As `render`, but keeps a lone message that has been through the template already, as a row's text may."""
        text = as_text(parts := for_template(messages[:1], parts=True)[0][0]["content"])
        if len(messages) == len(parts) == 1 and messages[0]["role"] == "user" and self.is_rendered(text):
            bos = self.tokenizer.bos_token or ""  # it is often removed before such rows are saved
            lacks_bos = self.traits.plain[0].startswith(bos) and not text.lstrip().startswith(bos)
            return Rendered(bos + text if lacks_bos else text, [], self.opening(text))
        return self.render(messages, tools, options)

    def begin_ids(self, text: str, templated: bool) -> list[int]:
        """The ids to put before those of `text`, so that the prompt has its begin token once."""
        bos = self.tokenizer.bos_token
        if bos and text.lstrip().startswith(bos):
            return []
        # `apply_chat_template` adds no special tokens for a tokenizer, but does for a processor.
        return [] if templated and self._owner is self.tokenizer else self._added_at_start[:]

    @cached_property
    def _added_at_start(self) -> list[int]:
        """What the tokenizer puts before a text. An end token that it appends has no place in a prompt."""
        plain, whole = (self.tokenizer.encode("a", add_special_tokens=special) for special in (False, True))
        return whole[: whole.index(plain[0])] if plain else []

    @cached_property
    def _outline(self) -> tuple[tuple[str, ...], str]:
        """The tokens with which a rendered prompt may start, and the text with which it ends."""
        before, after = self.traits.plain
        tokens = [token for token in self._added_tokens(before) if token != self.tokenizer.bos_token]
        return (*tokens[:1], *tokens[-1:]), after.strip() if self._added_tokens(after) else ""

    def _apply(self, messages: list[Message], tools: Sequence[Tool], options: Options) -> str:
        if not self.exists:
            raise ConfigError("the model has no chat template")
        options = self._options | dict(options)
        if reserved := [name for name in _RESERVED if name in options.keys() - self._options.keys()]:
            raise ConfigError(f"chat_template_kwargs may not set {reserved[0]}")
        try:
            given = {"tools": list(tools)} if tools else {}
            return self._owner.apply_chat_template(messages, **options | given | {"tokenize": False})
        except Exception as error:  # a template may raise any type
            raise ConfigError(f"the chat template refuses the messages: {error}") from None

    def _added_tokens(self, text: str) -> list[str]:
        ids = self.tokenizer.encode(text, add_special_tokens=False, verbose=False)
        found = (self._added[token].content for token in ids if token in self._added)
        return [token for token in found if token.strip() and token in text]  # `in text` leaves out <unk>

    def _with_final_content(self, message: Message) -> Message:
        parts = message["content"]
        is_text_result = message["role"] == "tool" and all(part["type"] == "text" for part in parts)
        if self.traits.in_parts and (not is_text_result or self.traits.results_in_parts):
            return message | {"content": parts or [{"type": "text", "text": ""}]}
        return message | {"content": as_text(parts, self._image_mark)}

    def _without_repeated_tokens(self, messages: list[Message]) -> list[Message]:
        """Text that was saved with its special tokens would get them twice. This changes `messages` in place."""
        if (first := messages[0]["content"]) and "text" in first[0] and self.tokenizer.bos_token:
            first[0]["text"] = first[0]["text"].removeprefix(self.tokenizer.bos_token)
        for message in messages:
            if message["role"] == "assistant" and (parts := message["content"]) and "text" in parts[-1]:
                while end := next((each for each in self._end_texts if parts[-1]["text"].rstrip().endswith(each)), ""):
                    parts[-1]["text"] = parts[-1]["text"].rstrip().removesuffix(end)
        return messages

    @cached_property
    def _end_texts(self) -> list[str]:
        return [self._added[token].content for token in self.end_ids if token in self._added]

    def _after_reply(
        self, earlier: list[Message], reply: Message, new: list[Message], tools: Sequence[Tool], options: Options | None
    ) -> tuple[str, str, bool] | None:
        """The text after a mark that stands for `reply`, its opening, and whether the mark is in a call."""
        mark = uuid.uuid4().hex
        results = next((new[:index] for index, each in enumerate(new) if each["role"] != "tool"), new)
        stub: Message = {"role": "assistant", "content": mark}
        if called := bool(results) and self._tool_use.native_calls:
            # One call for each result, since some templates drop a result that has none, as a malformed call's has.
            names = {call.get("id"): function_of(call)["name"] for call in calls_of(reply)}
            in_order = [function_of(call)["name"] for call in calls_of(reply)] + ["tool"] * len(results)
            calls = []
            for index, result in enumerate(results if self.traits.parallel else results[:1]):
                call_id = result.get("tool_call_id")
                function = {"name": result.get("name") or names.get(call_id) or in_order[index], "arguments": {}}
                calls.append({"function": function} | ({"id": call_id} if call_id else {}))
            calls[-1]["function"]["arguments"] = {"text": mark}
            stub = {"role": "assistant", "content": "", "tool_calls": calls}
        if earlier and earlier[-1]["role"] == "assistant":  # a prefill, which is part of the reply's turn
            earlier = earlier[:-1]
        try:
            text, _, opening = self.render([*earlier, stub, *new], tools, options)
        except ConfigError:
            return None
        return (text.partition(mark)[2], opening, called) if text.count(mark) == 1 else None

    @cached_property
    def _ignores_distant_turns(self) -> bool:
        """Whether a bridge is the same after `_recent` turns as after all. Not so if the template numbers turns."""
        question, answer = {"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}
        call = {"id": "call00000", "function": {"name": SAMPLE_TOOL["function"]["name"], "arguments": {}}}
        asking, result = answer | {"tool_calls": [call]}, {"role": "tool", "tool_call_id": call["id"], "content": "c"}
        earlier: list[Any] = [question, *[answer, question, asking, result] * 3]
        return all(
            self._after_reply(_stubs(earlier), reply, [new], [SAMPLE_TOOL], None)
            == self._after_reply(_recent(earlier), reply, [new], [SAMPLE_TOOL], None)
            for reply, new in ((answer, question), (asking, result))
        )


def _stubs(messages: Sequence[Message]) -> list[Message]:
    """Earlier replies matter to a bridge only by their place and calls, and a template may refuse their text."""
    stubs: list[Message] = []
    for message in messages:
        if message["role"] == "assistant":
            if stubs and stubs[-1]["role"] == "assistant":  # a prefill and its reply are one turn
                stubs.pop()
            message = {"role": "assistant", "content": "." * (not calls_of(message)), "tool_calls": calls_of(message)}
        stubs.append(message)
    return stubs


def _recent(messages: Sequence[Message]) -> list[Message]:
    """The prompt, the first turn with results and the last turn, so that a turn's cost does not grow with the episode.

    DeepSeek's templates render the first result differently from later ones.
    """
    starts = [
        index
        for index, each in enumerate(messages[:-1])
        if each["role"] == "assistant" and messages[index + 1]["role"] != "assistant"
    ]
    turns = [messages[start:end] for start, end in zip(starts, [*starts[1:], len(messages)], strict=False)]
    first_results = next((turn for turn in turns[:-1] if turn[1]["role"] == "tool"), [])
    return _stubs([*messages[: starts[0]], *first_results, *turns[-1]] if turns else messages)
