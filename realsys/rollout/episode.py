"""What a workflow makes of one row, and the single-turn workflow."""

import uuid
from dataclasses import dataclass, field
from typing import Any, Protocol

from realsys.clients.messages import LLMRequest, LLMResponse
from realsys.rollout.dataset import Row
from realsys.rollout.prompts import Prompts
from realsys.runs.config import Sampling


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
    messages: list[dict[str, Any]] | None = None  # what followed the prompt, for the rewards; else the last text

    def plain(self) -> dict[str, Any]:
        """What the trainer needs of it."""
        return {"samples": [vars(sample) for sample in self.samples], "reward": self.reward, "metrics": self.metrics}

    @classmethod
    def from_plain(cls, plain: dict[str, Any]) -> "Episode":
        return cls([Sample(**sample) for sample in plain["samples"]], plain["reward"], plain["metrics"])


class Engine(Protocol):
    gconfig: Sampling

    async def agenerate(self, request: LLMRequest) -> LLMResponse: ...


class Workflow(Protocol):
    async def arun_episode(self, engine: Engine, data: Row) -> Episode | None:
        """One episode for one row. None rejects it."""


class SingleTurn:
    def __init__(self, tokenizer: Any, prompts: Prompts) -> None:
        self._tokenizer, self._prompts = tokenizer, prompts

    async def arun_episode(self, engine: Engine, data: Row) -> Episode:
        prompt, images = self._prompts.encode(data), self._prompts.images(data)
        answer = await engine.agenerate(LLMRequest(uuid.uuid4().hex, prompt, engine.gconfig, images or None))
        ids = answer.output_tokens
        if not ids:
            raise ValueError(f"the prompt's {len(answer.input_tokens)} tokens fill the context")
        return Episode([Sample.from_response(answer, self._tokenizer.decode(ids, skip_special_tokens=True))])
