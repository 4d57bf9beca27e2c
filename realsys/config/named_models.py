"""The settings of a named model: a frozen teacher, judge or reward model."""

import math
from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from realsys.config.base import Count, NonNegative, PathSection, Whole
from realsys.config.processes import WorkersConfig

_URL_KEYS = {"url", "api_key", "model"}


class NamedModelConfig(PathSection):
    path: str | None = None
    """A hub name or folder for the run to serve."""
    url: str | None = None
    """A running server to use instead of `path`."""
    api_key: str | None = None
    """The key for `url`, such as `${env:NAME}`."""
    model: str | None = None
    """The model's name at `url`. Default: the only one listed"""
    count: Annotated[Count, Field(le=256)] = 1
    """The number of servers."""
    gpus: NonNegative | None = None
    """GPUs per server. If GPUs are too few, it shares a generation server's. Default: `tensor_parallel`"""
    tensor_parallel: Annotated[Count, Field(le=64)] = 1
    """Devices per server."""
    dtype: Literal["auto", "float32", "bfloat16"] | None = None
    """The compute dtype. Default: the run's"""
    max_context: Annotated[Count, Field(ge=32)] | None = None
    """Maximum tokens in a sequence. Default: the model's, if memory allows"""
    max_running: Count = 64
    """Sequences decoded at once. Each rollout worker sends at most twice as many."""
    kv_cache_tokens: Annotated[Count, Field(ge=128)] | None = None
    """The KV cache size. Default: planned"""
    env: dict[str, str] = {}
    """Extra environment variables."""
    max_restarts: Whole = 5
    """As in `workers`."""
    cpus: NonNegative = 0
    """As in `workers`."""
    resources: dict[str, NonNegative] = {}
    """As in `workers`."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        if bool(self.path) == bool(self.url):
            raise ValueError("give either path, for the run to serve the model, or the url of a server")
        if self.path and "://" in self.path:
            raise ValueError("a server's address goes under `url`, as in {url: ...}, and not under `path`")
        for name, field in type(self).model_fields.items():
            applies = name == "max_running" or (name in _URL_KEYS) == bool(self.url)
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
