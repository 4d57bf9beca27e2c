"""The settings of a named model: a frozen teacher, judge or reward model."""

import math
from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from realsys.config.base import Count, NonNegative, PathSection, Whole
from realsys.config.processes import WorkersConfig

_OF_A_URL = {"url", "api_key", "model"}


class NamedModelConfig(PathSection):
    path: str | None = None
    """A hub name or a folder, which the run serves: a model that `model` would take, or one with a score head."""
    url: str | None = None
    """In place of `path`: a server that runs already, as `HOST:PORT` or a URL."""
    api_key: str | None = None
    """The key of the server at `url`. It is [a secret](security.md), and may be `${env:NAME}`."""
    model: str | None = None
    """The model's name on the server at `url`. Default: the only one that it lists"""
    count: Annotated[Count, Field(le=256)] = 1
    """How many servers the run starts for it."""
    gpus: NonNegative | None = None
    """GPUs for each server. Default: `tensor_parallel`; where none would be left to train on, it shares a generation
    server's"""
    tensor_parallel: Annotated[Count, Field(le=64)] = 1
    """Devices for each server."""
    dtype: Literal["auto", "float32", "bfloat16"] | None = None
    """What it computes in. Default: the run's `dtype`"""
    max_context: Annotated[Count, Field(ge=32)] | None = None
    """The most tokens in an input and its answer. Default: the model's context, as far as memory allows"""
    max_running: Count = 64
    """Sequences that a server computes at once. Each rollout worker sends it at most twice as many, also at a `url`."""
    kv_cache_tokens: Annotated[Count, Field(ge=128)] | None = None
    """The size of each server's KV cache, in tokens. Default: by [the memory plan](memory.md)"""
    env: dict[str, str] = {}
    """More environment variables for its servers."""
    max_restarts: Whole = 5
    """How often a server may be restarted while the run makes no new step. With 0, its death ends the run."""
    cpus: NonNegative = 0
    """Cores that Ray reserves for each server, and its number of threads."""
    resources: dict[str, NonNegative] = {}
    """Custom resources that Ray reserves for each server."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        if bool(self.path) == bool(self.url):
            raise ValueError("give either path, for the run to serve the model, or the url of a server")
        if self.path and "://" in self.path:
            raise ValueError("a server's address goes under `url`, as in {url: ...}, and not under `path`")
        for name, field in type(self).model_fields.items():
            applies = name == "max_running" or (name in _OF_A_URL) == bool(self.url)
            if not applies and getattr(self, name) != field.default:
                owner = "a server that runs already" if self.url else "a model that the run serves"
                raise ValueError(f"{name} does not apply to {owner}")
        if self.gpus and math.ceil(self.gpus) != self.tensor_parallel:
            raise ValueError(f"gpus is for each server, which uses {self.tensor_parallel}, not {self.gpus:g}")
        return self

    @property
    def workers(self) -> WorkersConfig:
        """The settings that it has in common with any other group of workers."""
        return WorkersConfig(**self.model_dump(include=set(WorkersConfig.model_fields)))
