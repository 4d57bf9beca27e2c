"""The settings of sampling, episodes and evaluation."""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, JsonValue, field_validator, model_validator

from realsys.config.base import Count, NonNegative, Number, PathSection, Positive, Section, Whole
from realsys.limits import MAX_STOP_CHARACTERS, MAX_STOP_STRINGS


class Sampling(Section):
    max_new_tokens: Count = 256
    """The most tokens in each turn. An answer also ends, as `length`, when it fills the context."""
    temperature: NonNegative = 1.0
    """Divides the logits. A training run needs at least 0.001; elsewhere 0 is greedy."""
    top_p: Annotated[Positive, Field(le=1)] = 1.0
    """Sample only among the likeliest tokens that together have this probability."""
    top_k: Count | None = None
    """Sample only among this many likeliest tokens."""
    min_p: Annotated[NonNegative, Field(le=1)] = 0.0
    """Leave out tokens whose probability is under this share of the likeliest one's."""
    min_new_tokens: Whole = 0
    """An answer can't end before it has this many tokens."""
    frequency_penalty: Annotated[Number, Field(ge=-2, le=2)] = 0.0
    """Taken from a token's logit for each time that the answer has it already."""
    presence_penalty: Annotated[Number, Field(ge=-2, le=2)] = 0.0
    """Taken from a token's logit once, if the answer has it already."""
    repetition_penalty: Annotated[Number, Field(ge=1e-3, le=2)] = 1.0
    """Over 1, it makes the tokens of the prompt and of the answer so far less likely."""
    stop: Annotated[
        list[Annotated[str, Field(min_length=1, max_length=MAX_STOP_CHARACTERS)]], Field(max_length=MAX_STOP_STRINGS)
    ] = []
    """Strings that end an answer: a list, or one."""
    stop_token_ids: list[Whole] = []
    """Tokens that end an answer, besides the model's end tokens."""
    ignore_eos: bool = False
    """Go on past end tokens. Give at most one of this, `regex` and `json_schema`."""
    regex: str | None = None
    """Guide each answer to match this regular expression. It needs the `guidance` extra."""
    json_schema: dict[str, JsonValue] | None = None
    """Guide each answer to be JSON of this schema. It needs the `guidance` extra."""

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


def answer_bound(sampling: Sampling) -> list[str]:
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
    """`single_turn`, [`multi_turn`](workflows.md#tools-and-environments),
    [`agent`](workflows.md#agents-that-use-the-openai-package), [`verifiers` or `openenv`](environments.md), or
    [your own](workflows.md#your-own-workflow) `file.py:Class` or `module:Class`."""
    args: dict[str, JsonValue] = {}
    """The keyword arguments with which the workflow is made."""


class RolloutConfig(Section):
    group_size: Annotated[Count, Field(le=4096)] = 8
    """Episodes for each prompt. Together they are its group."""
    max_staleness: Annotated[Whole, Field(le=1000)] = 2
    """How many versions of the weights a trained token may be [behind](how-it-works.md#staleness). 0 is synchronous
    RL."""
    max_concurrent: Count | None = None
    """The most groups that run at once. Default: as many as keep the trainer busy, within `max_staleness`"""
    routing: Literal["least_load", "round_robin"] = "least_load"
    """Which server gets a new group: the one with the fewest running, or each in turn. A group stays on its server.
    With `least_load`, a long prompt prefers [a server that has cached its prefix](scaling.md#routing)."""
    timeout: Positive = 600.0
    """Seconds that a generation may go without progress, and an episode without generating. Being queued counts as
    progress."""
    reward_timeout: Positive = 60.0
    """Seconds for the rewards of one group, and also for its filter."""
    outage_timeout: Positive = 600.0
    """Seconds to wait for a reward's, tool's or environment's service that [is down](recovery.md#failures)."""
    reward_processes: Count = 4
    """[Reward processes](rewards.md#processes) for each rollout worker: this many for sync rewards, and as many for
    async ones. They start as they are needed."""
    should_accept: str | None = None
    """A [filter](workflows.md#filters) of scored groups, as `file.py:name` or `module:name`."""
    reject_equal: bool | None = None
    """Reject groups whose rewards are all equal. Default: true with `dapo`, else false"""
    workflow_key: str = "workflow"
    """The column in which a row names one of `workflows`."""
    max_saved_bytes: Whole = 16 << 20
    """The most that is written to `rollouts/` and `batches/` for each step, in bytes. A step that needs more can't be
    [replayed](replay.md). Default: 16 MiB"""


class EvalConfig(Section):
    every: Count | None = None
    """Steps between evaluations, besides those before the first step and after the last."""
    limit: Count | None = None
    """Ask only this many of the first rows."""
    samples: Annotated[Count, Field(le=4096)] = 1
    """Episodes for each row. More than one needs a `temperature` over 0, and gives [pass@k](evaluation.md#passk)."""
    pass_reward: Number = 1.0
    """The least reward that counts as a pass."""
    temperature: NonNegative = 0.0
    """0 is greedy."""
    max_new_tokens: Count | None = None
    """The most tokens in each turn of an evaluation. Default: `sampling.max_new_tokens`"""
    top_p: Annotated[Positive, Field(le=1)] | None = None
    """The `top_p` of an evaluation. Default: `sampling.top_p`"""
    top_k: Whole | None = None
    """The `top_k` of an evaluation. 0 turns it off. Default: `sampling.top_k`"""
    min_p: Annotated[NonNegative, Field(le=1)] | None = None
    """The `min_p` of an evaluation. Default: `sampling.min_p`"""

    @model_validator(mode="after")
    def _samples_differ(self) -> Self:
        if self.samples > 1 and not self.temperature:
            raise ValueError(f"{self.samples} greedy samples would all be the same; set eval.temperature too")
        return self

    @property
    def reported_k(self) -> list[int]:
        powers = (1 << power for power in range(self.samples.bit_length()))
        return sorted({*powers, self.samples}) if self.samples > 1 else []
