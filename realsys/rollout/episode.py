"""Samples, episodes, and the engine that a workflow is given. Built-in workflows use only its public members."""

import asyncio
import contextlib
import copy
import itertools
import json
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol, cast

from realsys.chat.messages import Message, Tool
from realsys.chat.template import ChatTemplate
from realsys.clients.messages import LLMRequest, LLMResponse
from realsys.config import Sampling
from realsys.data.dataset import Row
from realsys.data.prompts import Prompts
from realsys.data.templates import as_messages
from realsys.errors import ConfigError
from realsys.models.named import NO_MODELS, NamedModels
from realsys.protocol import PlainEpisode, PlainSample, ShapedSpan
from realsys.rollout.deadline import clock_stopped, episode_timeout, pause_counter


@dataclass
class Sample:
    """One sequence to train on. The lists after `prompt_ids` have an entry for each output token."""

    prompt_ids: list[int]
    output_ids: list[int]
    loss_mask: list[int]  # 0 for a token that the model did not sample
    logprobs: list[float]
    versions: list[int]
    stop_reason: str
    text: str = ""
    images: list[str] = field(default_factory=list)  # as in `LLMRequest.image_data`; a tool's follow the prompt's
    # Named numbers for the advantage and the loss, one for each output token, such as `teacher_logprobs`.
    per_token: dict[str, list[float]] = field(default_factory=dict, repr=False, kw_only=True)
    shaping: list[ShapedSpan] = field(default_factory=list, repr=False, kw_only=True)  # set after the episode, in a run
    # Likewise: the experts that the server chose for the first tokens of prompt and output, a row for each.
    routing: list[bytes] = field(default_factory=list, repr=False, kw_only=True)

    @classmethod
    def from_response(cls, response: LLMResponse, text: str = "") -> "Sample":
        ids, logprobs, versions = response.output_tokens[:], response.output_logprobs[:], response.output_versions[:]
        images = response.input_images[:]
        return cls(response.input_tokens, ids, [1] * len(ids), logprobs, versions, response.stop_reason, text, images)

    @property
    def turn_lengths(self) -> list[int]:
        """The length of each run of tokens with a loss."""
        return [len(list(run)) for has_loss, run in itertools.groupby(self.loss_mask, bool) if has_loss]


@dataclass
class Episode:
    samples: list[Sample]
    reward: float | None = None  # if None, the run's rewards score the episode
    metrics: dict[str, float] = field(default_factory=dict)
    messages: list[Message] | None = None  # those after the prompt; if None, rewards get the last sample's text
    # The messages of the first request. An evaluation records them in place of the row's prompt.
    prompt_messages: list[Message] | None = field(default=None, repr=False, compare=False, kw_only=True)
    add_rewards: bool = field(default=False, kw_only=True)  # the run's rewards are added to `reward`
    environment: Any = field(default=None, repr=False, compare=False, kw_only=True)  # for TRL's `environments`
    source: str = field(default="train", repr=False, compare=False, kw_only=True)  # of its row; the trainer sets it
    row: Row | None = field(default=None, repr=False, compare=False, kw_only=True)  # set once the workflow has ended
    # Set by the step that trains the episode. Where each token has its own advantage, this is their mean.
    advantage: float | None = field(default=None, repr=False, compare=False, kw_only=True)

    @property
    def is_truncated(self) -> bool:
        return self.samples[-1].stop_reason == "length"


def distinct_images(episodes: Sequence[Episode]) -> list[str]:
    return list(dict.fromkeys(image for episode in episodes for sample in episode.samples for image in sample.images))


def to_plain(episode: Episode, images: Sequence[str] = (), extras: Collection[str] = ()) -> PlainEpisode:
    """What the trainer needs of an episode, in a form that can be sent. `images` and routing go separately.

    `extras` may have "row" and "messages", which are large, and which only a user's advantage or loss reads.
    """
    numbers = {image: number for number, image in enumerate(images)}
    samples = [
        vars(each) | {"images": [numbers[image] for image in each.images], "routing": []} for each in episode.samples
    ]
    plain = PlainEpisode(samples=cast(list[PlainSample], samples), reward=episode.reward, metrics=episode.metrics)
    if "row" in extras:
        plain["row_json"] = as_json(episode.row)
    if "messages" in extras:
        replies = [{"role": "assistant", "content": sample.text} for sample in episode.samples]
        plain["messages_json"] = as_json(replies if episode.messages is None else episode.messages)
    return plain


def from_plain(plain: PlainEpisode, images: Sequence[str] = ()) -> Episode:
    fields: list[dict[str, Any]] = [
        {**each, "images": [images[number] for number in each["images"]]} for each in plain["samples"]
    ]
    row, messages = json.loads(plain.get("row_json", "null")), json.loads(plain.get("messages_json", "null"))
    return Episode([Sample(**each) for each in fields], plain["reward"], plain["metrics"], messages, row=row)


def as_json(value: Any) -> str:
    """Bytes, such as an image's, become null. Other values that JSON lacks, such as dates, become text."""

    def convert(other: Any) -> Any:
        return None if isinstance(other, bytes) else other.tolist() if hasattr(other, "tolist") else str(other)

    return json.dumps(value, default=convert)


@dataclass
class WorkflowContext:
    """What workflows need of the model and the run, besides generation."""

    tokenizer: Any
    prompts: Prompts
    host: str = "127.0.0.1"  # the address on which the agents' proxy listens
    max_agents: int = 1024  # running at once; each takes a thread or a process, and a connection to the proxy
    can_guide: bool = False
    models: NamedModels = field(default_factory=lambda: NO_MODELS)


class WorkflowEngine:
    """The `engine` argument of `arun_episode`. docs/workflows.md lists its members."""

    def __init__(self, gconfig: Sampling, context: WorkflowContext | None) -> None:
        self.gconfig = gconfig
        self._given_context = context  # None for a RolloutEngine without a tokenizer
        self._after_scoring: contextlib.AsyncExitStack | None = None  # set if a reward takes the environments

    async def agenerate(self, request: LLMRequest) -> LLMResponse:
        raise NotImplementedError

    def _annotate(self, sample: Sample) -> None:
        """Record in a finished sample how its tokens were sampled, where the loss needs to know."""

    @property
    def tokenizer(self) -> Any:
        return self._workflow_context.tokenizer

    @property
    def chat_template(self) -> ChatTemplate:
        """The model's renderer and parser, with the run's `chat_template_kwargs` and `tool_format`."""
        return self._workflow_context.prompts.template

    @property
    def host(self) -> str:
        """The address on which a workflow's own server should listen."""
        return self._workflow_context.host

    @property
    def max_agents(self) -> int:
        """How many agents need to run at once in this process to keep the servers busy."""
        return self._workflow_context.max_agents

    @property
    def can_guide(self) -> bool:
        """Whether the servers are known to take a request's `regex` or `json_schema`."""
        return self._workflow_context.can_guide

    @property
    def models(self) -> NamedModels:
        """The run's named models. The episode's timeout is suspended during a call to one."""
        return (self._given_context.models if self._given_context else NO_MODELS).reporting_to(pause_counter())

    def timeout_paused(self) -> contextlib.AbstractContextManager[None]:
        """Suspend the episode's timeout inside a `with` block. It restarts when the block ends."""
        return clock_stopped()

    def keep_for_rewards(self, stack: contextlib.AsyncExitStack) -> None:
        """If a reward takes `environments`, take over the clean-up in `stack`, and run it after the scoring."""
        if self._after_scoring:
            self._after_scoring.push_async_callback(stack.pop_all().aclose)

    def prompt_ids(self, row: Row) -> list[int]:
        """The token ids of the row's prompt, after the prompt template and the chat template."""
        return self._workflow_context.prompts.encode(row)

    def images(self, row: Row) -> list[str]:
        """The row's images in base64, for `LLMRequest.image_data`."""
        return self._workflow_context.prompts.images(row)

    def tools(self, row: Row) -> list[Tool]:
        """The schemas in the row's tools column."""
        return self._workflow_context.prompts.tools(row)

    def render(self, messages: Sequence[Message], tools: Sequence[Tool] = ()) -> tuple[str, list[str]]:
        """Apply the chat template, with the run's `chat_template_kwargs`. Returns the text and its images."""
        return self.chat_template.render_row(messages, tools)[:2]

    async def aencode(self, text: str, images: Sequence[str] = ()) -> list[int]:
        """The token ids of what `render` returned, with each image's placeholder expanded."""
        prompts = self._workflow_context.prompts
        if not images:
            return prompts.encode_rendered(text, [])
        if not prompts.reader:
            raise ConfigError("a message has an image, and this model does not read images")
        return await asyncio.to_thread(prompts.encode_rendered, text, images)

    def messages(self, row: Row) -> list[Message]:
        """The row's prompt as a new list of chat messages, with its images inline. Empty if it has no prompt."""
        prompt = self._workflow_context.prompts.prompt(row) or []
        images = iter(self.images(row))
        messages = as_messages(copy.deepcopy(prompt))
        for parts in (message["content"] for message in messages if isinstance(message["content"], list)):
            parts[:] = [
                {"type": "image_url", "image_url": {"url": next(images)}} if part["type"] == "image" else part
                for part in parts
            ]
        return messages

    @property
    def _workflow_context(self) -> WorkflowContext:
        if not self._given_context:
            raise ConfigError("this workflow needs a tokenizer: give RolloutEngine one, as tokenizer=")
        return self._given_context


class Workflow(Protocol):
    async def arun_episode(self, engine: WorkflowEngine, data: Row) -> Episode | None:
        """Run one episode for one row. Returning None rejects the episode."""


@dataclass
class Timed:
    """Wraps a workflow, and fails an episode that goes `seconds` without generating."""

    workflow: Workflow
    seconds: float
    setting: str = "timeout"

    async def arun_episode(self, engine: WorkflowEngine, data: Row) -> Episode | None:
        async with episode_timeout(self.seconds, self.setting):
            return await self.workflow.arun_episode(engine, data)
