"""The settings of sampling, episodes and evaluation."""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, JsonValue, field_validator, model_validator

from realsys.runs.config.base import Count, NonNegative, Number, Positive, Section, Whole


class Sampling(Section):
    max_new_tokens: Count = 256
    temperature: NonNegative = 1.0
    top_p: Annotated[Positive, Field(le=1)] = 1.0
    top_k: Count | None = None
    min_p: Annotated[NonNegative, Field(le=1)] = 0.0
    min_new_tokens: Whole = 0
    frequency_penalty: Annotated[Number, Field(ge=-2, le=2)] = 0.0
    presence_penalty: Annotated[Number, Field(ge=-2, le=2)] = 0.0
    repetition_penalty: Annotated[Number, Field(ge=1e-3, le=2)] = 1.0
    stop: Annotated[list[Annotated[str, Field(min_length=1, max_length=256)]], Field(max_length=64)] = []
    stop_token_ids: list[Whole] = []
    ignore_eos: bool = False
    regex: str | None = None
    json_schema: dict[str, JsonValue] | None = None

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


def answer_bound(sampling: Sampling) -> list[str]:
    """The settings in use that tell the answer from the prompt, so that only our own server can continue under them."""
    names = ("frequency_penalty", "presence_penalty", "regex", "json_schema")
    return [name for name in names if getattr(sampling, name) not in (None, 0)]


def check_for_vllm(sampling: Sampling) -> None:
    if sampling.temperature and (sampling.top_p < 1 or sampling.top_k or sampling.min_p):
        raise ValueError(
            "top_p, top_k and min_p can't be used with vLLM, which gives no log-probabilities from before them"
        )


class Workflow(Section):
    path: str
    args: dict[str, JsonValue] = {}

    @model_validator(mode="before")
    @classmethod
    def _path_alone(cls, value: Any) -> Any:
        return {"path": value} if isinstance(value, str) else value


class Rollout(Section):
    group_size: Annotated[Count, Field(le=4096)] = 8
    max_staleness: Annotated[Whole, Field(le=1000)] = 2
    max_concurrent: Count | None = None
    routing: Literal["least_load", "round_robin"] = "least_load"
    timeout: Positive = 600.0
    reward_timeout: Positive = 60.0
    reward_processes: Count = 4
    should_accept: str | None = None
    reject_equal: bool | None = None
    workflow_key: str = "workflow"
    max_saved_bytes: Whole = 16 << 20


class Evaluation(Section):
    every: Count | None = None
    limit: Count | None = None
    samples: Annotated[Count, Field(le=4096)] = 1
    pass_reward: Number = 1.0
    temperature: NonNegative = 0.0
    # Unless given, these are as in training.
    max_new_tokens: Count | None = None
    top_p: Annotated[Positive, Field(le=1)] | None = None
    top_k: Whole | None = None  # 0 turns it off
    min_p: Annotated[NonNegative, Field(le=1)] | None = None

    @model_validator(mode="after")
    def _samples_differ(self) -> Self:
        if self.samples > 1 and not self.temperature:
            raise ValueError(f"{self.samples} greedy samples would all be the same; set eval.temperature too")
        return self

    @property
    def reported_k(self) -> list[int]:
        powers = (1 << power for power in range(self.samples.bit_length()))
        return sorted({*powers, self.samples}) if self.samples > 1 else []
