"""The settings of sampling, episodes and evaluation."""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, JsonValue, field_validator, model_validator

from realsys.config.base import Count, NonNegative, Number, PathSection, Positive, Section, Whole
from realsys.limits import MAX_STOP_CHARACTERS, MAX_STOP_STRINGS


class Sampling(Section):
    max_new_tokens: Count = 256
    """Maximum tokens per turn."""
    temperature: NonNegative = 1.0
    """At least 0.001 for training. Elsewhere, 0 is greedy."""
    top_p: Annotated[Positive, Field(le=1)] = 1.0
    """The nucleus sampling threshold."""
    top_k: Count | None = None
    """Sample among this many most likely tokens."""
    min_p: Annotated[NonNegative, Field(le=1)] = 0.0
    """Drop tokens below this fraction of the top token's probability."""
    min_new_tokens: Whole = 0
    """Minimum tokens per turn."""
    frequency_penalty: Annotated[Number, Field(ge=-2, le=2)] = 0.0
    """Subtracted from a token's logit for each occurrence in the answer."""
    presence_penalty: Annotated[Number, Field(ge=-2, le=2)] = 0.0
    """Subtracted once if the token occurs in the answer."""
    repetition_penalty: Annotated[Number, Field(ge=1e-3, le=2)] = 1.0
    """Above 1, penalises tokens already in the prompt or answer."""
    stop: Annotated[
        list[Annotated[str, Field(min_length=1, max_length=MAX_STOP_CHARACTERS)]], Field(max_length=MAX_STOP_STRINGS)
    ] = []
    """Strings that end an answer."""
    stop_token_ids: list[Whole] = []
    """Tokens that end an answer, besides the model's end tokens."""
    ignore_eos: bool = False
    """Keep generating past end tokens."""
    regex: str | None = None
    """A regular expression that answers must match. Needs the `guidance` extra."""
    json_schema: dict[str, JsonValue] | None = None
    """A JSON schema that answers must match. Needs the `guidance` extra."""

    @field_validator("stop", mode="before")
    @classmethod
    def _one_stop(cls, value: Any) -> Any:
        return [value] if isinstance(value, str) else value

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.min_new_tokens > self.max_new_tokens:
            raise ValueError("min_new_tokens is over max_new_tokens")
        if (self.regex is not None) + (self.json_schema is not None) + self.ignore_eos > 1:
            raise ValueError("give only one of regex, json_schema and ignore_eos")
        return self

    @property
    def truncates(self) -> bool:
        return bool(self.top_p < 1 or self.top_k or self.min_p)

    @property
    def penalises(self) -> bool:
        return bool(self.frequency_penalty or self.presence_penalty or self.repetition_penalty != 1)

    @property
    def is_shaped(self) -> bool:
        """Whether anything but the temperature changes the model's distribution."""
        guided = self.regex is not None or self.json_schema is not None
        return self.truncates or self.penalises or guided or self.min_new_tokens > 0


def output_only_settings(sampling: Sampling) -> list[str]:
    """The settings in use that treat answer tokens differently from prompt tokens.

    Only the built-in server can keep them when an interrupted answer continues, with its tokens as part of the prompt.
    """
    names = ("frequency_penalty", "presence_penalty", "regex", "json_schema")
    return [name for name in names if getattr(sampling, name) not in (None, 0)]


def check_for_training_on_sglang(sampling: Sampling) -> None:
    """The trainer must be able to work out the distribution from which SGLang sampled."""
    if sampling.repetition_penalty != 1:
        raise ValueError(
            "sampling.repetition_penalty needs the built-in server or vllm: sglang's leaves out the prompt, and so "
            "also the part of an answer from before an interruption"
        )
    if sampling.min_new_tokens and sampling.truncates:
        raise ValueError("sampling.min_new_tokens with top_p, top_k or min_p needs the built-in server")


def check_temperature(sampling: Sampling) -> Sampling:
    if sampling.temperature < 1e-3:
        raise ValueError("training needs samples that differ, so temperature must be at least 0.001")
    return sampling


def check_for_vllm(sampling: Sampling) -> None:
    if sampling.temperature and sampling.truncates:
        raise ValueError(
            "top_p, top_k and min_p can't be used with vLLM, which gives no log-probabilities from before them"
        )


class WorkflowConfig(PathSection):
    path: str
    """`single_turn`, `multi_turn`, `agent`, `verifiers`, `openenv`, `file.py:Class` or `module:Class`."""
    args: dict[str, JsonValue] = {}
    """Keyword arguments for the workflow."""


class RolloutConfig(Section):
    group_size: Annotated[Count, Field(le=4096)] = 8
    """Episodes per prompt."""
    max_staleness: Annotated[Whole, Field(le=1000)] = 2
    """How many weight versions [old](how-it-works.md#staleness) a trained token may be. 0 is synchronous RL."""
    max_concurrent: Count | None = None
    """Maximum groups running at once. Default: enough to keep the trainer busy"""
    routing: Literal["least_load", "round_robin"] = "least_load"
    """How groups are assigned to servers. `least_load` also prefers a server that has cached the prompt's prefix;
    `round_robin` takes turns."""
    timeout: Positive = 600.0
    """Seconds that an episode may go without generating. Time queued at a server does not count."""
    reward_timeout: Positive = 60.0
    """Seconds allowed for a group's rewards, and for its filter."""
    outage_timeout: Positive = 600.0
    """Seconds to wait for a reward's, tool's or environment's service that is down."""
    reward_processes: Count = 4
    """Maximum processes per rollout worker for sync rewards. Async rewards get as many again."""
    should_accept: str | None = None
    """Your [filter](workflows.md#filters) for scored groups, as `file.py:name` or `module:name`."""
    reject_equal: bool | None = None
    """Discard groups whose rewards are all equal. Default: only with `dapo`"""
    workflow_key: str = "workflow"
    """The column that selects one of `workflows`."""
    max_saved_bytes: Whole = 16 << 20
    """Maximum bytes of rollouts saved per step. Larger steps can't be replayed. Default: 16 MiB"""


class EvalConfig(Section):
    every: Count | None = None
    """Steps between evaluations. The initial and final weights are always evaluated."""
    limit: Count | None = None
    """Evaluate only the first N rows."""
    samples: Annotated[Count, Field(le=4096)] = 1
    """Episodes per row, for pass@k. More than one needs a positive `temperature`."""
    pass_reward: Number = 1.0
    """The lowest reward that counts as a pass."""
    temperature: NonNegative = 0.0
    """0 is greedy."""
    max_new_tokens: Count | None = None
    """Maximum tokens per turn. Default: `sampling.max_new_tokens`"""
    top_p: Annotated[Positive, Field(le=1)] | None = None
    """As in `sampling`. Default: `sampling.top_p`"""
    top_k: Whole | None = None
    """As in `sampling`; 0 turns it off. Default: `sampling.top_k`"""
    min_p: Annotated[NonNegative, Field(le=1)] | None = None
    """As in `sampling`. Default: `sampling.min_p`"""

    @model_validator(mode="after")
    def _samples_differ(self) -> Self:
        if self.samples > 1 and not self.temperature:
            raise ValueError(f"{self.samples} greedy samples would all be the same; set eval.temperature too")
        return self

    @property
    def reported_k(self) -> list[int]:
        powers = (1 << power for power in range(self.samples.bit_length()))
        return sorted({*powers, self.samples}) if self.samples > 1 else []
