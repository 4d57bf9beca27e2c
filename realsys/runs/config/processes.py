"""The settings of the workers and servers, and of how a run is kept alive."""

import shlex
from typing import Annotated, Any, Literal, Self

from pydantic import Field, JsonValue, field_validator, model_validator

from realsys.runs.config.base import Count, NonNegative, Positive, Section, Whole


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
    tensor_parallel: Annotated[Count, Field(le=64)] = 1
    max_running: Count = 256
    max_context: Annotated[Count, Field(ge=32)] | None = None
    kv_cache_tokens: Annotated[Count, Field(ge=128)] | None = None
    recompute_kv: bool = False
    drain_for_updates: bool = False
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
            idle += ("tensor_parallel",)
            owner = "a server that runs already"
        else:
            idle, owner = ("kv_cache_tokens", "recompute_kv"), f"{self.backend}; use server.args"
        for name in idle if self.backend == "builtin" else (*idle, "drain_for_updates"):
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
    gpus: NonNegative | None = None
    cpus: NonNegative = 0
    resources: dict[str, NonNegative] = {}
    external: bool = False

    @model_validator(mode="before")
    @classmethod
    def _count_alone(cls, value: Any) -> Any:
        return value if value is None or isinstance(value, dict | Workers) else {"count": value}


class Ray(Section):
    address: str | None = None
    autoscaling: bool = False


class Network(Section):
    interface: str | None = None
    weights: Literal["auto", "network"] = "auto"
