"""The settings of the workers and servers, and of how a run is kept alive."""

import shlex
from typing import Annotated, Any, Literal, Self

from pydantic import Field, JsonValue, field_validator, model_validator

from realsys.config.base import Count, NonNegative, Positive, Section, Whole


class CheckpointConfig(Section):
    every: Count | None = 50
    """Steps between checkpoints. `null` turns this off."""
    every_seconds: Positive | None = 1800.0
    """Also write one at the first step after this many seconds without any. `null` turns this off."""
    keep: Count = 2
    """How many of the latest checkpoints stay, besides [those that you have added to](run-folder.md#your-own-files)."""
    grace: Positive = 120.0
    """Seconds without progress after which a stopped run abandons its checkpoint."""
    best: str | None = None
    """A metric of the evaluations, such as `eval/reward`. The weights with its best value are [kept in
    `best/`](experiments.md#the-best-model)."""
    best_mode: Literal["max", "min"] = "max"
    """With `min`, lower values of that metric are better."""

    @model_validator(mode="after")
    def _mode_needs_a_metric(self) -> Self:
        if self.best_mode != "max" and not self.best:
            raise ValueError("best_mode does not apply without `best`")
        return self


class ProfileConfig(Section):
    steps: list[Count] = []
    """The steps to trace: a list, or one number."""

    @field_validator("steps", mode="before")
    @classmethod
    def _one_step(cls, value: Any) -> Any:
        return [value] if isinstance(value, int) else [] if value is None else value


class WatchdogConfig(Section):
    heartbeat_timeout: Annotated[Positive, Field(ge=1, le=86400)] = 30.0
    """Seconds of silence after which a worker counts as frozen, and is replaced."""
    warn_after: Annotated[Positive, Field(ge=1)] = 120.0
    """Seconds in which nothing advances, after which the run says who waits for whom."""
    end_after: Annotated[Positive, Field(ge=1)] | None = None
    """Seconds in which nothing advances, after which the run ends. Default: 900, or 1.5 times `rollout.timeout` or
    `rollout.reward_timeout` if that is more"""


class ServerConfig(Section):
    backend: Literal["builtin", "sglang", "vllm"] = "builtin"
    """Which program generates: the built-in engine, or [SGLang or vLLM](other-programs.md)."""
    tensor_parallel: Annotated[Count, Field(le=64)] = 1
    """[Devices for each server](clusters.md#tensor-parallel-servers)."""
    max_running: Count = 256
    """Sequences that a server decodes at once."""
    max_context: Annotated[Count, Field(ge=32)] | None = None
    """The most tokens in a sequence, prompt included, [up to the model's limit](models.md#the-context).
    Default: the model's context"""
    kv_cache_tokens: Annotated[Count, Field(ge=128)] | None = None
    """The size of [the KV cache](how-it-works.md#the-engine), in tokens. Built-in server only. Default: by [the
    memory plan](memory.md)"""
    recompute_kv: bool = False
    """At new weights, compute the KV cache of running requests again."""
    drain_for_updates: bool = False
    """Let running requests finish, and hold new ones, before new weights serve. Each request then has a single version.
    Built-in server only."""
    python: str | None = None
    """The interpreter that starts SGLang or vLLM, if it has an environment of its own. Default: the run's"""
    args: list[str] = []
    """More arguments for the launch of SGLang or vLLM: a list, or one string as for a shell."""
    env: dict[str, str] = {}
    """More environment variables for that launch."""
    urls: list[str] = []
    """SGLang or vLLM servers that run already, to use instead of starting any: a list, or one `HOST:PORT` or URL. The
    run has a `generation_server` for each."""
    updates: Literal["auto", "broadcast", "folder"] = "auto"
    """[How versions reach SGLang or vLLM](other-programs.md#how-versions-reach-them). With `auto`, a server that the
    run starts on GPUs of its own is broadcast to. `broadcast` also tries that for `urls` and on a CPU."""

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
    """How many there are. A run has exactly one `gserver_manager` and one `master_worker`. Several of `model_worker`
    are [the ranks of one trainer](clusters.md#several-trainer-ranks)."""
    worker: str | None = Field(None, alias="class")
    """`file.py:Class` or `module:Class`. Under the name of a built-in type it replaces that type's class. Under any
    other name it must be given."""
    config: dict[str, JsonValue] = {}
    """The settings of your own class."""
    env: dict[str, str] = {}
    """More environment variables."""
    max_restarts: Whole = 5
    """How often a worker may be restarted while the run makes no new step. With 0, its death ends the run."""
    gpus: NonNegative | None = None
    """GPUs for each worker. Default: [as needed](clusters.md#devices)"""
    cpus: NonNegative = 0
    """Cores that Ray reserves for each worker. A built-in worker also takes its number of threads from this."""
    resources: dict[str, NonNegative] = {}
    """Custom resources that Ray reserves for each worker."""
    external: bool = False
    """realsys does not start these workers: [someone else does](workers.md#workers-that-someone-else-starts)."""

    @model_validator(mode="before")
    @classmethod
    def _count_alone(cls, value: Any) -> Any:
        return value if value is None or isinstance(value, dict | WorkersConfig) else {"count": value}


class RayConfig(Section):
    address: str | None = None
    """The cluster's `HOST:PORT`, or `local` to start a Ray for this run. Default: [found](clusters.md#ray)"""
    autoscaling: bool = False
    """Wait for resources that the cluster lacks, instead of refusing the run."""


class NetworkConfig(Section):
    interface: str | None = None
    """The name or the address of the interface to listen on; under Ray or Slurm also `auto`, for each node's address
    in the cluster. See [security](security.md#the-network). Default: loopback"""
    weights: Literal["auto", "network"] = "auto"
    """With `auto`, a server on the trainer's host copies each version from the trainer's GPU by CUDA IPC, or else reads
    it from a file. With `network`, it too [fetches them over the network](weights.md)."""

    @property
    def local_transports(self) -> bool:
        """Whether servers on the trainer's host may use the transports that need no network."""
        return self.weights != "network"
