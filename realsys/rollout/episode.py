"""What a workflow makes of one row, and what it makes it with."""

import copy
from dataclasses import dataclass, field
from typing import Any, Protocol

from realsys.chat.messages import Message
from realsys.clients.messages import LLMRequest, LLMResponse
from realsys.config import Sampling
from realsys.data.dataset import Row
from realsys.data.prompts import Prompts
from realsys.data.templates import as_messages
from realsys.errors import ConfigError
from realsys.rollout.shaping import ShapedSpan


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
    images: list[str] = field(default_factory=list)  # those of the prompt, as `LLMRequest.image_data` had them
    shaping: list[ShapedSpan] = field(default_factory=list, repr=False, kw_only=True)  # a run fills this in

    @classmethod
    def from_response(cls, response: LLMResponse, text: str = "") -> "Sample":
        ids, logprobs, versions = response.output_tokens[:], response.output_logprobs[:], response.output_versions[:]
        images = response.input_images[:]
        return cls(response.input_tokens, ids, [1] * len(ids), logprobs, versions, response.stop_reason, text, images)


@dataclass
class Episode:
    samples: list[Sample]
    reward: float | None = None  # None leaves it to the run's rewards
    metrics: dict[str, float] = field(default_factory=dict)
    messages: list[Message] | None = None  # what followed the prompt, for the rewards; else the last text
    _opening: list[Message] | None = field(default=None, repr=False, compare=False, kw_only=True)


def to_plain(episode: Episode) -> dict[str, Any]:
    """The parts of an episode that the trainer needs, in a form that can be sent."""
    samples = [vars(sample) for sample in episode.samples]
    return {"samples": samples, "reward": episode.reward, "metrics": episode.metrics}


def from_plain(plain: dict[str, Any]) -> Episode:
    return Episode([Sample(**sample) for sample in plain["samples"]], plain["reward"], plain["metrics"])


@dataclass
class WorkflowContext:
    """What workflows need of the model and the run, besides generation."""

    tokenizer: Any
    prompts: Prompts
    template_options: dict[str, Any] = field(default_factory=dict)
    host: str = "127.0.0.1"  # where agents are served
    max_agents: int = 1024  # that run at once; each has a thread or a process, and a connection to the proxy


class WorkflowEngine:
    """What a workflow is given."""

    gconfig: Sampling
    _given_context: WorkflowContext | None = None

    async def agenerate(self, request: LLMRequest) -> LLMResponse:
        raise NotImplementedError

    def _annotate(self, sample: Sample) -> None:
        """Add to a finished episode's sample what the trainer needs to know of how it was sampled."""

    @property
    def tokenizer(self) -> Any:
        return self._workflow_context.tokenizer

    def messages(self, row: Row) -> list[Message]:
        """The row's prompt as a new list of chat messages, with its images inline. Empty if it has no prompt."""
        prompt, images = (
            self._workflow_context.prompts.prompt(row) or [],
            iter(self._workflow_context.prompts.images(row)),
        )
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
        """One episode for one row. None rejects it."""
