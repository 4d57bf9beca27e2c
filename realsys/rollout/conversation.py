"""Multi-turn chat that keeps the sampled token ids. A call that continues an earlier one extends its sample."""

import json
import uuid
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from realsys.chat.messages import Message, for_template, split_calls
from realsys.clients.messages import LLMRequest, LLMResponse
from realsys.config import Sampling
from realsys.errors import ConfigError
from realsys.rollout.episode import Episode, Sample, WorkflowEngine
from realsys.validation import validate

Tool = dict[str, Any]


@dataclass
class Reply:
    message: Message  # the assistant's message, with `tool_calls` in OpenAI's format
    response: LLMResponse

    @property
    def text(self) -> str:
        return self.message["content"]

    @property
    def stop_reason(self) -> str:
        return self.response.stop_reason


@dataclass
class _Turn:
    place: int  # the reply's index in the messages
    sample: Sample
    end: int  # where the reply ends in the sample's `output_ids`

    @property
    def ids(self) -> list[int]:
        return self.sample.prompt_ids + self.sample.output_ids[: self.end]

    @property
    def is_last(self) -> bool:
        return self.end == len(self.sample.output_ids)


@dataclass
class _History:
    """A trie of the calls so far, so that each message is kept once and compared once per call.

    A path is a call's tools, then the `_message_key` of each message, then that of the reply.
    """

    key: Any = None
    children: list["_History"] = field(default_factory=list)
    turns: list[_Turn] = field(default_factory=list)  # the turns whose reply is this node's message

    def add(self, path: list[Any], turn: _Turn) -> None:
        node = self
        for key in path:
            if not (child := node.child(key)):
                node.children.append(child := _History(key))
            node = child
        node.turns.append(turn)

    def deepest(self, path: list[Any]) -> _Turn | None:
        """The last turn along `path`. Among equal turns, prefer the newest whose sample can still be extended."""
        node, turns = self, self.turns
        for key in path:
            if not (child := node.child(key)):
                break
            node, turns = child, child.turns or turns
        return max(reversed(turns), key=lambda turn: turn.is_last, default=None)

    def child(self, key: Any) -> "_History | None":
        return next((child for child in self.children if child.key == key), None)


class Conversation:
    """Joins an episode's calls into samples. A call that repeats an earlier call and its reply reuses their ids.

    Encoding that text again could give other ids, and some templates rewrite earlier turns. So the template supplies
    only what follows the reply. Any other call is encoded from scratch, and starts a new sample.
    """

    def __init__(self, engine: WorkflowEngine) -> None:
        self._engine, self._tokenizer = engine, engine.tokenizer
        self._rid = uuid.uuid4().hex
        self._history = _History()
        self._turns = 0
        self._samples: list[Sample] = []  # the most recently extended comes last
        self._first_messages: list[Message] | None = None
        self._last_messages: list[Message] = []

    async def reply(
        self, messages: Sequence[Message], tools: Sequence[Tool] = (), gconfig: Sampling | None = None
    ) -> Reply:
        """`tools` are JSON schemas. An empty reply with the stop reason `length` means that the context is full."""
        messages, tools = _checked(messages), list(tools)
        gconfig = validate(Sampling, gconfig or self._engine.gconfig)
        path = [tools, *map(_message_key, messages)]
        parent = self._history.deepest(path[:-1])
        if parent and (bridge := self._bridge(parent, messages, tools)) is not None:
            ids, images = parent.ids + bridge, parent.sample.images
        else:
            parent = None
            text, images = self._engine.render(messages, tools)
            ids = await self._engine.aencode(text, images)
        response = await self._engine.agenerate(LLMRequest(self._rid, ids, gconfig, images or None))
        message = self._message(response, tools, gconfig)
        if response.output_tokens:
            sample = self._record(parent, response)
            self._history.add([*path, _message_key(message)], _Turn(len(messages), sample, len(sample.output_ids)))
            self._turns += 1
            self._first_messages, self._last_messages = self._first_messages or messages, [*messages, dict(message)]
        elif self._samples:
            self._samples[-1].stop_reason = "length"
        return Reply(message, response)

    def episode(self, reward: float | None = None, metrics: Mapping[str, float] | None = None) -> Episode:
        if self._first_messages is None:
            raise ConfigError(
                "the episode has no sampled token: it asked for no reply, or its prompt fills the context"
            )
        for sample in self._samples:
            sample.text = self._tokenizer.decode(sample.output_ids, skip_special_tokens=True)
        followed = self._last_messages[: len(self._first_messages)] == self._first_messages
        messages = self._last_messages[len(self._first_messages) if followed else -1 :]
        metrics = {"workflow/turns" if name == "turns" else name: value for name, value in (metrics or {}).items()}
        metrics["turns"] = self._turns
        return Episode(list(self._samples), reward, metrics, messages, prompt_messages=self._first_messages)

    def _bridge(self, parent: _Turn, messages: list[Message], tools: list[Tool]) -> list[int] | None:
        """The ids between the parent's reply and the next reply, or None if the template hides that boundary.

        The whole conversation is rendered, with a marker in place of the parent's reply, since a template may number
        its turns or treat a tool's first result differently. Only the text after the marker is encoded.
        """
        place, mark = parent.place, uuid.uuid4().hex
        marked = [*messages[:place], {"role": "assistant", "content": mark}, *messages[place + 1 :]]
        try:
            text, images = self._engine.render(marked, tools)
        except ConfigError:  # such as for a tool's result without its call
            return None
        if text.count(mark) != 1 or len(images) != len(parent.sample.images):  # images belong to a sample's prompt
            return None
        after, last = text.partition(mark)[2], parent.sample.output_ids[parent.end - 1]
        ending = self._tokenizer.added_tokens_decoder.get(last)
        closed = ending is not None and after.lstrip().startswith(ending.content)  # the model ended its turn itself
        ids = self._tokenizer.encode(after.lstrip() if closed else after, add_special_tokens=False, verbose=False)
        return ids[ids.index(last) + 1 :] if closed else ids

    def _message(self, response: LLMResponse, tools: list[Tool], gconfig: Sampling) -> Message:
        ids = response.output_tokens
        text = self._tokenizer.decode(
            ids[:-1] if ids and ids[-1] in gconfig.stop_token_ids else ids, skip_special_tokens=True
        )
        if response.stop_reason == "stop":
            text = text[: min((text.rfind(stop) for stop in gconfig.stop if stop in text), default=None)]
        content, calls = split_calls(text, {tool["function"]["name"] for tool in tools})
        tool_calls = [{"id": uuid.uuid4().hex[:9], "type": "function", "function": call._asdict()} for call in calls]
        return {"role": "assistant", "content": content} | ({"tool_calls": tool_calls} if tool_calls else {})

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
        sample.stop_reason = new.stop_reason
        self._samples.sort(key=lambda each: each is sample)  # move it to the end
        return sample


def _checked(messages: Any) -> list[Message]:
    listed = isinstance(messages, list | tuple) and messages
    if not listed or not all(isinstance(each, Mapping) and isinstance(each.get("role"), str) for each in messages):
        raise ConfigError(f"messages should be a list of dicts with a 'role' and a 'content', not {messages!r:.80}")
    return [dict(message) for message in messages]


def _message_key(message: Message) -> Any:
    """A key for comparing messages. An agent that sends one back may have stripped it, or reformatted its JSON."""
    (plain,), images = for_template([message], parts=False)
    calls = [each["function"] for each in plain.get("tool_calls", ())]
    return plain["role"], plain["content"].strip(), images, [(x["name"], _parsed(x["arguments"])) for x in calls]


def _parsed(arguments: Any) -> Any:
    try:
        return json.loads(arguments)
    except (ValueError, TypeError, RecursionError):
        return arguments
