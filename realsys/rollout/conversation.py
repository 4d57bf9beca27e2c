"""Multi-turn chat that keeps the sampled token ids. A call that continues an earlier one extends its sample."""

import uuid
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from realsys.chat.messages import Message, Tool, arguments_of, calls_of, for_template, function_of
from realsys.chat.parser import Call, call_metrics
from realsys.chat.template import Options
from realsys.clients.messages import LLMRequest, LLMResponse
from realsys.config import Sampling
from realsys.data.images import excess
from realsys.errors import ConfigError
from realsys.rollout.episode import Episode, Sample, WorkflowEngine
from realsys.rollout.observations import with_inline_images
from realsys.rollout.replies import read_reply
from realsys.validation import validate


@dataclass
class Reply:
    # In OpenAI's form: thoughts are in `reasoning_content`, and calls in `tool_calls`.
    message: Message
    response: LLMResponse
    text: str  # what the model wrote besides its well-formed calls: thoughts, tags and a stop string included
    calls: list[Call]  # with typed arguments; one that can't run has an `error`
    stop: str = ""  # the stop string that ended it
    # Names one more form in which the reply may come back in later messages, and still continue its ids.
    may_return_as: Callable[[Message], None] = field(default=lambda _: None, repr=False, compare=False)

    @property
    def stop_reason(self) -> str:
        return self.response.stop_reason


@dataclass(eq=False)
class _Turn:
    place: int  # the reply's index in the messages
    sample: Sample
    end: int  # where the reply ends in the sample's `output_ids`
    images: int  # how many of the sample's images come before the reply
    ended_by: int | None  # the end token, if the model sampled one
    written: Message  # the reply as rewards get it
    previous: "_Turn | None"

    @property
    def ids(self) -> list[int]:
        return self.sample.prompt_ids + self.sample.output_ids[: self.end]

    @property
    def is_last(self) -> bool:
        return self.end == len(self.sample.output_ids)

    def has_thoughts_of(self, messages: list[Message]) -> bool:
        """A reply may come back without its thoughts. With other thoughts it is another reply."""
        given = str(messages[self.place].get("reasoning_content") or "").strip()
        return given in ("", self.written.get("reasoning_content"))


@dataclass
class _History:
    """A trie of the calls so far, so that each message is kept once and compared once per call.

    A path is a call's tools and template arguments, then the `_message_key` of each message, then that of the reply.
    """

    key: Any = None
    children: list["_History"] = field(default_factory=list)
    turns: list[_Turn] = field(default_factory=list)  # the turns whose reply is this node's message

    def add(self, path: list[Any], turn: _Turn, forms: list[Any]) -> None:
        """`forms` are the keys of the forms in which the reply may be sent back."""
        node = self.descend(path)
        for form in forms:
            if turn not in (turns := node.descend([form]).turns):
                turns.append(turn)

    def descend(self, path: list[Any]) -> "_History":
        node = self
        for key in path:
            if not (child := node.child(key)):
                node.children.append(child := _History(key))
            node = child
        return node

    def deepest(self, path: list[Any], messages: list[Message]) -> _Turn | None:
        """The last turn along `path`. Among equal turns, prefer the newest whose sample can still be extended."""
        node, turns = self, self.turns
        for key in path:
            if not (child := node.child(key)):
                break
            node, turns = child, [turn for turn in child.turns if turn.has_thoughts_of(messages)] or turns
        return max(reversed(turns), key=lambda turn: turn.is_last, default=None)

    def child(self, key: Any) -> "_History | None":
        return next((child for child in self.children if child.key == key), None)


class Conversation:
    """Joins an episode's calls into samples. A call that repeats an earlier call and its reply reuses their ids.

    Encoding that text again could give other ids, and some templates rewrite earlier turns. So the template supplies
    only what follows the reply. Any other call is encoded from scratch, and starts a new sample.
    """

    def __init__(self, engine: WorkflowEngine) -> None:
        self._engine, self._tokenizer, self._template = engine, engine.tokenizer, engine.chat_template
        self._rid = uuid.uuid4().hex
        self._history = _History()
        self._turns = 0
        self._bad_calls: list[Call] = []
        self._had_tools = False
        self._end_tokens: set[int | None] = set()  # those that have ended a reply
        self._samples: list[Sample] = []  # the most recently extended comes last
        self._first_messages: list[Message] = []
        self._last: tuple[list[Message], _Turn] | None = None

    async def reply(
        self,
        messages: Sequence[Message],
        tools: Sequence[Tool] = (),
        gconfig: Sampling | None = None,
        chat_template_kwargs: Options | None = None,
    ) -> Reply:
        """`tools` are JSON schemas. An empty reply with the stop reason `length` means that the context is full."""
        messages, tools, options = _checked(messages), list(tools), dict(chat_template_kwargs or {})
        gconfig = validate(Sampling, gconfig or self._engine.gconfig)
        if tools:
            self._template.check_tools()
            self._had_tools = True
        path = [(tools, options), *map(_message_key, messages)]
        previous = self._history.deepest(path[:-1], messages)
        if previous and (continued := await self._continue(previous, messages, tools, options)):
            parent, (ids, images, opening) = previous, continued
        else:
            parent, (text, images, opening) = None, self._template.render_row(messages, tools, options)
            ids = await self._engine.aencode(text, _within_limits(images))
        response = await self._engine.agenerate(LLMRequest(self._rid, ids, gconfig, images or None))
        reply, ended_by = self._read(response, tools, gconfig, opening)
        if response.output_tokens:
            sample = self._record(parent, response)
            written = reply.message | {"content": reply.text}
            turn = _Turn(len(messages), sample, len(sample.output_ids), len(images), ended_by, written, previous)
            self._history.add(path, turn, [*map(_message_key, (reply.message, written))])
            reply.may_return_as = lambda message: self._history.add(path, turn, [_message_key(message)])
            self._turns += 1
            self._bad_calls += [call for call in reply.calls if call.error]
            self._first_messages, self._last = self._first_messages or messages, (messages, turn)
        elif self._samples:
            self._samples[-1].stop_reason = "length"
        return reply

    def episode(self, reward: float | None = None, metrics: Mapping[str, float] | None = None) -> Episode:
        if self._last is None:
            raise ConfigError(
                "the episode has no sampled token: it asked for no reply, or its prompt fills the context"
            )
        for sample in self._samples:
            sample.text = self._text(sample)
        messages = [*self._last[0], {}]
        followed = messages[: len(self._first_messages)] == self._first_messages
        turn: _Turn | None = self._last[1]
        while turn:
            messages[turn.place], turn = turn.written, turn.previous
        messages = messages[len(self._first_messages) if followed else -1 :]
        ours = {"turns": self._turns, **(call_metrics(self._bad_calls) if self._had_tools else {})}
        metrics = {f"workflow/{name}" if name in ours else name: value for name, value in (metrics or {}).items()}
        return Episode(list(self._samples), reward, metrics | ours, messages, prompt_messages=self._first_messages)

    async def _continue(
        self, parent: _Turn, messages: list[Message], tools: list[Tool], options: Options
    ) -> tuple[list[int], list[str], str] | None:
        """The ids, images and opening of a prompt that goes on from the parent's ids. None if it can't."""
        bridge = self._template.bridge(messages, parent.place, parent.ended_by, tools, options)
        if bridge is None:
            return None
        images = _within_limits(parent.sample.images[: parent.images] + bridge.images)
        if bridge.images:
            ids = await self._engine.aencode(bridge.text, bridge.images)
            ids = ids[len(self._template.begin_ids(bridge.text, templated=True)) :]
        else:
            ids = self._tokenizer.encode(bridge.text, add_special_tokens=False, verbose=False)
        if bridge.replaced is not None:
            ids = ids[ids.index(bridge.replaced) + 1 :]
        return parent.ids + ids, images, bridge.opening

    def _read(
        self, response: LLMResponse, tools: list[Tool], gconfig: Sampling, opening: str
    ) -> tuple[Reply, int | None]:
        """Parse a response. Also returns the end token that the model sampled, if it did."""
        written = read_reply(self._template, response, gconfig)
        # A guided reply is the answer itself, even where the prompt has opened a thought.
        opening = opening if gconfig.regex is None and gconfig.json_schema is None else ""
        text = written.text.removesuffix(written.after_stop)
        parsed = self._template.parse(text, tools, opening, cut_off=response.stop_reason != "stop")
        if written.stop and not all(call.name for call in parsed.calls):
            # The stop string may follow a call that has no closing tag.
            shorter = self._template.parse(text.removesuffix(written.stop), tools, opening)
            parsed = shorter if all(call.name for call in shorter.calls) else parsed
        reply = Reply(parsed.message(), response, parsed.prose + written.after_stop, parsed.calls, written.stop)
        self._end_tokens.add(written.end_token)
        return reply, written.end_token

    def _text(self, sample: Sample) -> str:
        """All that follows the prompt. Special tokens are kept only where the model wrote them."""
        ids = zip(sample.output_ids, sample.loss_mask, strict=True)
        special, ends = self._template.special_ids, self._end_tokens
        return self._template.written(token for token, own in ids if token not in (ends if own else special))

    def _record(self, parent: _Turn | None, response: LLMResponse) -> Sample:
        """Extend the parent's sample. A second branch from one reply starts a new sample, with that reply as prompt."""
        new = Sample.from_response(response)
        if not parent or not parent.is_last:
            self._samples.append(new)
            return new
        sample, bridge = parent.sample, new.prompt_ids[len(parent.sample.prompt_ids) + parent.end :]
        sample.output_ids += bridge + new.output_ids
        sample.loss_mask += [0] * len(bridge) + new.loss_mask
        sample.logprobs += [0.0] * len(bridge) + new.logprobs
        sample.versions += [-1] * len(bridge) + new.versions
        sample.stop_reason, sample.images = new.stop_reason, new.images
        self._samples.sort(key=lambda each: each is sample)  # move it to the end
        return sample


def _checked(messages: Any) -> list[Message]:
    listed = isinstance(messages, list | tuple) and messages
    if not listed or not all(isinstance(each, Mapping) and isinstance(each.get("role"), str) for each in messages):
        raise ConfigError(f"messages should be a list of dicts with a 'role' and a 'content', not {messages!r:.80}")
    return [with_inline_images(dict(message)) for message in messages]


def _within_limits(images: list[str]) -> list[str]:
    if problem := excess(len(images), sum(map(len, images)) * 3 // 4):  # they are in base64
        raise ConfigError(f"the conversation {problem}")
    return images


def _message_key(message: Message) -> Any:
    """A key for comparing messages. An agent that sends one back may have stripped it, or reformatted its JSON."""
    (plain,), images = for_template([message], parts=False)
    calls = [(function_of(call)["name"], arguments_of(call)) for call in calls_of(plain)]
    return plain["role"], plain["content"].strip(), images, calls
