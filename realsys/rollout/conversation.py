"""Chat messages in, exact tokens out: the calls of one episode, joined into samples where one continues another."""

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
    message: Message  # the assistant's, with its `tool_calls` as OpenAI gives them
    response: LLMResponse

    @property
    def text(self) -> str:
        return self.message["content"]

    @property
    def stop_reason(self) -> str:
        return self.response.stop_reason


@dataclass
class _Turn:
    place: int  # of its reply, among the messages
    sample: Sample
    end: int  # of its reply, in the sample's output

    @property
    def ids(self) -> list[int]:
        return self.sample.prompt_ids + self.sample.output_ids[: self.end]

    @property
    def is_last(self) -> bool:
        return self.end == len(self.sample.output_ids)


@dataclass
class _History:
    """A trie of the calls so far, so that each message is kept once and compared once a call.

    A path is a call's tools, the `_essence` of each of its messages, and that of its reply.
    """

    said: Any = None
    children: list["_History"] = field(default_factory=list)
    turns: list[_Turn] = field(default_factory=list)  # those whose reply this is

    def add(self, path: list[Any], turn: _Turn) -> None:
        node = self
        for said in path:
            if not (child := node.child(said)):
                node.children.append(child := _History(said))
            node = child
        node.turns.append(turn)

    def deepest(self, path: list[Any]) -> _Turn | None:
        """The last turn along `path`. Of equal turns, the newest whose sample can still be lengthened."""
        node, turns = self, self.turns
        for said in path:
            if not (child := node.child(said)):
                break
            node, turns = child, child.turns or turns
        return max(reversed(turns), key=lambda turn: turn.is_last, default=None)

    def child(self, said: Any) -> "_History | None":
        return next((child for child in self.children if child.said == said), None)


class Conversation:
    """A call that repeats an earlier one and its reply goes on from the ids that were sampled then.

    Encoding that text again could give other ids, and some templates rewrite earlier turns. So the template supplies
    only what follows the reply. Any other call is encoded whole, and begins a sample of its own.
    """

    def __init__(self, engine: WorkflowEngine) -> None:
        self._engine, self._tokenizer = engine, engine.tokenizer
        self._rid = uuid.uuid4().hex
        self._history, self._turns = _History(), 0
        self._samples: list[Sample] = []  # the one that grew last is last
        self._opening: list[Message] | None = None
        self._latest: list[Message] = []

    async def reply(
        self, messages: Sequence[Message], tools: Sequence[Tool] = (), gconfig: Sampling | None = None
    ) -> Reply:
        """`tools` are JSON schemas. A reply without tokens, of the reason `length`, means that the context is full."""
        messages, tools, gconfig = _checked(messages), list(tools), validate(Sampling, gconfig or self._engine.gconfig)
        said = [tools, *map(_essence, messages)]
        parent = self._history.deepest(said[:-1])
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
            self._history.add([*said, _essence(message)], _Turn(len(messages), sample, len(sample.output_ids)))
            self._turns += 1
            self._opening, self._latest = self._opening or messages, [*messages, dict(message)]
        elif self._samples:
            self._samples[-1].stop_reason = "length"
        return Reply(message, response)

    def episode(self, reward: float | None = None, metrics: Mapping[str, float] | None = None) -> Episode:
        if self._opening is None:
            raise ConfigError(
                "the episode has no sampled token: it asked for no reply, or its prompt fills the context"
            )
        for sample in self._samples:
            sample.text = self._tokenizer.decode(sample.output_ids, skip_special_tokens=True)
        followed = self._latest[: len(self._opening)] == self._opening
        messages = self._latest[len(self._opening) if followed else -1 :]
        metrics = {"workflow/turns" if name == "turns" else name: value for name, value in (metrics or {}).items()}
        metrics["turns"] = self._turns
        return Episode(list(self._samples), reward, metrics, messages, prompt_messages=self._opening)

    def _bridge(self, parent: _Turn, messages: list[Message], tools: list[Tool]) -> list[int] | None:
        """The ids from the end of the parent's reply to the start of the next, if the template lets them be found.

        The whole conversation is rendered, since a template may number its turns or mark the first result of a tool.
        Only the new text is encoded.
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
        made = [{"id": uuid.uuid4().hex[:9], "type": "function", "function": call._asdict()} for call in calls]
        return {"role": "assistant", "content": content} | ({"tool_calls": made} if made else {})

    def _record(self, parent: _Turn | None, response: LLMResponse) -> Sample:
        """Only one call can lengthen a sample. Another that goes on from the same reply has it in its prompt."""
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
        self._samples.sort(key=lambda each: each is sample)
        return sample


def _checked(messages: Any) -> list[Message]:
    listed = isinstance(messages, list | tuple) and messages
    if not listed or not all(isinstance(each, Mapping) and isinstance(each.get("role"), str) for each in messages):
        raise ConfigError(f"messages should be a list of dicts with a 'role' and a 'content', not {messages!r:.80}")
    return [dict(message) for message in messages]


def _essence(message: Message) -> Any:
    """What stays the same when an agent sends a message back: it may strip the text, and write the JSON anew."""
    (plain,), images = for_template([message], parts=False)
    calls = [each["function"] for each in plain.get("tool_calls", ())]
    return plain["role"], plain["content"].strip(), images, [(x["name"], _parsed(x["arguments"])) for x in calls]


def _parsed(arguments: Any) -> Any:
    try:
        return json.loads(arguments)
    except (ValueError, TypeError, RecursionError):
        return arguments
