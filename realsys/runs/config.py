"""A run's settings. docs/configuration.md describes each."""

import shlex
from typing import Annotated, Any, Literal, Self

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    JsonValue,
    field_validator,
    model_validator,
)

from realsys.control.registry import WORKER_TYPES
from realsys.errors import suggestion

FORMAT_VERSION = 1  # of the run folder
OUTSIDE_START_SECONDS = 1800.0  # SGLang and vLLM compile at their start
SINGLE_WORKERS = ("gserver_manager", "master_worker", "model_worker")


def _not_a_flag(value: Any) -> Any:
    if isinstance(value, bool):  # YAML reads `off` and `no` so, and pydantic would take them for 0
        raise ValueError(f"should be a number, not {str(value).lower()}")
    return value


Whole = Annotated[int, Field(ge=0, lt=1 << 62), BeforeValidator(_not_a_flag)]
Count = Annotated[int, Field(ge=1, lt=1 << 62), BeforeValidator(_not_a_flag)]
Number = Annotated[float, Field(allow_inf_nan=False), BeforeValidator(_not_a_flag)]
NonNegative = Annotated[float, Field(ge=0, allow_inf_nan=False), BeforeValidator(_not_a_flag)]
Positive = Annotated[float, Field(gt=0, allow_inf_nan=False), BeforeValidator(_not_a_flag)]


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", coerce_numbers_to_str=True)

    @model_validator(mode="before")
    @classmethod
    def _heading_alone(cls, value: Any) -> Any:
        return {} if value is None else value  # a section whose keys are all commented out


class Data(Section):
    train: str
    eval: str | None = None
    prompt_key: str = "prompt"
    chat: bool = True
    chat_template_kwargs: dict[str, JsonValue] = {}
    max_prompt_tokens: Count | None = None
    shuffle: bool = True


class Reward(Section):
    path: str
    weight: Number = 1.0

    @model_validator(mode="before")
    @classmethod
    def _path_alone(cls, value: Any) -> Any:
        return {"path": value} if isinstance(value, str) else value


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


class Rollout(Section):
    group_size: Annotated[Count, Field(le=4096)] = 8
    max_staleness: Annotated[Whole, Field(le=1000)] = 2
    max_concurrent: Count | None = None
    routing: Literal["least_load", "round_robin"] = "least_load"
    timeout: Positive = 600.0
    reward_timeout: Positive = 60.0
    reward_processes: Count = 4
    max_saved_bytes: Whole = 16 << 20


class Trainer(Section):
    algorithm: Literal["grpo"] = "grpo"
    steps: Count | None = None
    epochs: Count | None = None
    batch_size: Annotated[Count, Field(le=1 << 20)] = 4
    minibatches: Count = 1
    micro_batch_tokens: Count = 2048
    lr: NonNegative = 1e-6
    weight_decay: NonNegative = 0.0
    max_grad_norm: Positive = 1.0
    clip: Positive = 0.2
    importance_cap: Positive = 5.0

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.steps is None and self.epochs is None:
            self.epochs = 1
        if self.minibatches > self.batch_size:
            raise ValueError(f"{self.minibatches} minibatches can't be made of a batch of {self.batch_size} prompts")
        return self

    @property
    def goal(self) -> dict[str, int | None]:
        return {"steps": self.steps, "epochs": self.epochs}


class Evaluation(Section):
    every: Count | None = None
    limit: Count | None = None
    temperature: NonNegative = 0.0


class Checkpoints(Section):
    every: Count | None = 50
    every_seconds: Positive | None = 1800.0
    keep: Count = 2
    grace: Positive = 120.0


class Watchdog(Section):
    heartbeat_timeout: Annotated[Positive, Field(ge=1, le=86400)] = 30.0
    warn_after: Annotated[Positive, Field(ge=1)] = 120.0
    end_after: Annotated[Positive, Field(ge=1)] | None = None


class Server(Section):
    backend: Literal["builtin", "sglang", "vllm"] = "builtin"
    tensor_parallel: Literal[1] = 1
    max_running: Count = 256
    max_context: Annotated[Count, Field(ge=32)] | None = None
    kv_cache_tokens: Annotated[Count, Field(ge=128)] | None = None
    recompute_kv: bool = False
    python: str | None = None
    args: list[str] = []
    env: dict[str, str] = {}
    urls: list[str] = []

    @field_validator("args", mode="before")
    @classmethod
    def _as_typed(cls, value: Any) -> Any:
        return shlex.split(value) if isinstance(value, str) else value

    @field_validator("urls", mode="before")
    @classmethod
    def _one_url(cls, value: Any) -> Any:
        return [value] if isinstance(value, str) else value

    @model_validator(mode="after")
    def _all_apply(self) -> Self:
        idle: tuple[str, ...]
        if self.backend == "builtin":
            idle, owner = ("python", "args", "env", "urls"), "the built-in server; set server.backend"
        elif self.urls:
            idle = ("python", "args", "env", "max_running", "max_context", "kv_cache_tokens", "recompute_kv")
            owner = "a server that runs already"
        else:
            idle, owner = ("kv_cache_tokens", "recompute_kv"), f"{self.backend}; use server.args"
        for name in idle:
            if getattr(self, name) != type(self).model_fields[name].default:
                raise ValueError(f"{name} does not apply to {owner}")
        if len(set(self.urls)) < len(self.urls):
            raise ValueError("urls has a server twice")
        return self


class Workers(Section):
    count: Annotated[Count, Field(le=4096)] = 1
    worker: str | None = Field(None, alias="class")
    config: dict[str, JsonValue] = {}
    env: dict[str, str] = {}
    max_restarts: Whole = 5

    @model_validator(mode="before")
    @classmethod
    def _count_alone(cls, value: Any) -> Any:
        return value if value is None or isinstance(value, dict | Workers) else {"count": value}


class Network(Section):
    interface: str | None = None


class RunConfig(Section):
    format_version: Literal[1] = 1
    model: str
    run_dir: str = "runs/run"
    seed: Whole = 0
    dtype: Literal["auto", "float32", "bfloat16"] = "auto"
    data: Data
    reward: Annotated[list[Reward], Field(min_length=1)]
    sampling: Sampling = Sampling()
    rollout: Rollout = Rollout()
    trainer: Trainer = Trainer()
    eval: Evaluation = Evaluation()
    checkpoint: Checkpoints = Checkpoints()
    watchdog: Watchdog = Watchdog()
    workers: dict[str, Workers] = Field({}, validate_default=True)
    server: Server = Server()
    launcher: Literal["local"] = "local"
    name_store: str | None = None
    network: Network = Network()

    @field_validator("reward", mode="before")
    @classmethod
    def _one_reward(cls, value: Any) -> Any:
        return [value] if isinstance(value, str | dict) else value

    @field_validator("sampling")
    @classmethod
    def _explores(cls, sampling: Sampling) -> Sampling:
        if sampling.temperature < 1e-3:
            raise ValueError("training needs samples that differ, so temperature must be at least 0.001")
        return sampling

    @field_validator("workers", mode="before")
    @classmethod
    def _no_workers(cls, value: Any) -> Any:
        return {} if value is None else value

    @field_validator("workers")
    @classmethod
    def _all_five(cls, given: dict[str, Workers]) -> dict[str, Workers]:
        for name, group in given.items():
            if name not in WORKER_TYPES and group.worker is None:
                raise ValueError(f"{name!r} is not built in and has no class{suggestion(name, WORKER_TYPES)}")
            if name in SINGLE_WORKERS and group.count != 1:
                raise ValueError(f"a run has one {name}, not {group.count}")
        return {**{name: Workers.model_validate(1) for name in WORKER_TYPES}, **given}

    @model_validator(mode="after")
    def _fits_the_backend(self) -> Self:
        backend, servers = self.server.backend, self.workers["generation_server"]
        if backend != "builtin" and (names := answer_bound(self.sampling)):
            raise ValueError(f"sampling.{names[0]} needs the built-in server: {backend} would lose it at an update")
        if backend == "vllm":
            check_for_vllm(self.sampling)
        if urls := self.server.urls:
            if servers.count not in (1, len(urls)):
                raise ValueError(f"there are {servers.count} of generation_server for {len(urls)} server.urls")
            servers.count = len(urls)
        return self

    def plain(self) -> dict[str, Any]:
        return self.model_dump(mode="json", by_alias=True)


class Job(Section):
    """What the five workers are configured with: the run's config, and what the controller has made of it."""

    run: RunConfig
    model_folder: str
    weights_folder: str
    digests: dict[str, str]  # of the inputs, as they were when the run started
    options: dict[str, JsonValue] = {}  # `workers.<type>.config`, for a class that replaces a built-in one
