"""The settings of the workers and servers, and of how a run is kept alive."""

import shlex
from typing import Annotated, Any, Literal, Self

from pydantic import Field, JsonValue, field_validator, model_validator

from realsys.config.base import Count, NonNegative, Positive, Section, Whole


class CheckpointConfig(Section):
    every: Count | None = 50
    """Steps between checkpoints, or `null`."""
    every_seconds: Positive | None = 1800.0
    """Also save after this many seconds without a checkpoint, unless `null`."""
    keep: Count = 2
    """How many recent checkpoints to keep."""
    grace: Positive = 120.0
    """Seconds without progress before a stopping run abandons its checkpoint."""
    best: str | None = None
    """An evaluation metric, such as `eval/reward`. The best weights are kept in `best/`."""
    best_mode: Literal["max", "min"] = "max"
    """Whether the `max` or `min` value is best."""

    @model_validator(mode="after")
    def _mode_needs_a_metric(self) -> Self:
        if self.best_mode != "max" and not self.best:
            raise ValueError("best_mode does not apply without `best`")
        return self


class ProfileConfig(Section):
    steps: list[Count] = []
    """The steps to trace."""

    @field_validator("steps", mode="before")
    @classmethod
    def _one_step(cls, value: Any) -> Any:
        return [value] if isinstance(value, int) else [] if value is None else value


class WatchdogConfig(Section):
    heartbeat_timeout: Annotated[Positive, Field(ge=1, le=86400)] = 30.0
    """Seconds of silence before a worker is replaced."""
    warn_after: Annotated[Positive, Field(ge=1)] = 120.0
    """Seconds without progress before a warning."""
    end_after: Annotated[Positive, Field(ge=1)] | None = None
    """Seconds without progress before the run fails. Default: 900, or 1.5 times `rollout.timeout` or
    `rollout.reward_timeout` if larger"""


class ServerConfig(Section):
    backend: Literal["builtin", "sglang", "vllm"] = "builtin"
    """The inference engine; see [SGLang and vLLM](other-programs.md)."""
    tensor_parallel: Annotated[Count, Field(le=64)] = 1
    """Devices per server."""
    max_running: Count = 256
    """Sequences that a server decodes at once."""
    max_context: Annotated[Count, Field(ge=32)] | None = None
    """Maximum tokens in a sequence, prompt included. Default: the model's"""
    kv_cache_tokens: Annotated[Count, Field(ge=128)] | None = None
    """The built-in server's KV cache size. Default: planned"""
    recompute_kv: bool = False
    """Recompute running requests' KV cache after a weight update."""
    drain_for_updates: bool = False
    """The built-in server finishes running requests before each weight update."""
    python: str | None = None
    """The interpreter that launches SGLang or vLLM. Default: the run's"""
    args: list[str] = []
    """Extra arguments for SGLang or vLLM, as a list or string."""
    env: dict[str, str] = {}
    """Extra environment variables for SGLang or vLLM."""
    urls: list[str] = []
    """Running SGLang or vLLM servers to use instead of launching any."""
    updates: Literal["auto", "broadcast", "folder"] = "auto"
    """How weights reach SGLang or vLLM. `auto` broadcasts to servers launched on their own GPUs, `broadcast` also tries
    `urls` and CPUs, and `folder` reloads from disk."""

    @field_validator("args", mode="before")
    @classmethod
    def _split_shell_words(cls, value: Any) -> Any:
        return shlex.split(value) if isinstance(value, str) else value

    @field_validator("urls", mode="before")
    @classmethod
    def _one_url(cls, value: Any) -> Any:
        return [value] if isinstance(value, str) else value

    @property
    def takes_device_copies(self) -> bool:
        """Whether trainer ranks on GPUs keep a copy of a version there. Other servers assemble one on the host."""
        return self.backend == "builtin" and self.tensor_parallel == 1

    @model_validator(mode="after")
    def _reject_inapplicable_keys(self) -> Self:
        inapplicable: tuple[str, ...]
        if self.backend == "builtin":
            inapplicable, owner = (
                ("python", "args", "env", "urls", "updates"),
                "the built-in server; set server.backend",
            )
        elif self.urls:
            inapplicable = ("python", "args", "env", "max_running", "max_context", "kv_cache_tokens", "tensor_parallel")
            owner = "a server that runs already"
        else:
            inapplicable, owner = ("kv_cache_tokens",), f"{self.backend}; use server.args"
        if self.backend != "builtin":
            inapplicable += ("drain_for_updates",)
        for name in inapplicable:
            if getattr(self, name) != type(self).model_fields[name].default:
                raise ValueError(f"{name} does not apply to {owner}")
        if len(set(self.urls)) < len(self.urls):
            raise ValueError("urls has a server twice")
        return self


class WorkersConfig(Section):
    count: Annotated[Count, Field(le=4096)] = 1
    """The number of workers. Several `model_worker`s are the ranks of one trainer."""
    worker: str | None = Field(None, alias="class")
    """Your `file.py:Class` or `module:Class`. Under a built-in name, it replaces that worker's class."""
    config: dict[str, JsonValue] = {}
    """Settings for your class."""
    env: dict[str, str] = {}
    """Extra environment variables."""
    max_restarts: Whole = 5
    """Restarts allowed while the run makes no new step. With 0, a crash ends the run."""
    gpus: NonNegative | None = None
    """GPUs per worker. Default: as needed"""
    cpus: NonNegative = 0
    """Cores that Ray reserves per worker. Also sets a built-in worker's thread count."""
    resources: dict[str, NonNegative] = {}
    """Custom Ray resources per worker."""
    external: bool = False
    """Wait for workers that you start yourself."""

    @model_validator(mode="before")
    @classmethod
    def _count_alone(cls, value: Any) -> Any:
        return value if value is None or isinstance(value, dict | WorkersConfig) else {"count": value}


class RayConfig(Section):
    address: str | None = None
    """The cluster's `HOST:PORT`, or `local` to start one. Default: detected"""
    autoscaling: bool = False
    """Wait for missing resources instead of refusing the run."""


class NetworkConfig(Section):
    interface: str | None = None
    """The interface or address to listen on. Under Ray or Slurm, `auto` uses each node's cluster address. Default:
    loopback"""
    weights: Literal["auto", "network"] = "auto"
    """`network` sends [weights](weights.md) over the network even within a host. `auto` prefers CUDA IPC or a file."""

    @property
    def local_transports(self) -> bool:
        """Whether servers on the trainer's host may use the transports that need no network."""
        return self.weights != "network"
