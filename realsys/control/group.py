"""`WorkerGroup`: the description of a set of workers that a controller runs."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import Any, Literal

from realsys.control.directory import check_name
from realsys.errors import ConfigError, suggestion
from realsys.launch.placement import Demand

POLICIES = ("end", "restart", "ignore")


@dataclass(frozen=True)
class WorkerGroup:
    """`count` workers of one class, named `name/0`, `name/1` and so on."""

    name: str
    worker: str | type  # a registered type, "module:Class", "file.py:Class" or an importable class
    count: int = 1
    config: Any = None  # a dict or a pydantic model
    _: KW_ONLY
    env: Mapping[str, str] = field(default_factory=dict)
    # By worker index: keys that replace those of `config` and `env`.
    worker_config: Mapping[int, Mapping[str, Any]] = field(default_factory=dict)
    worker_env: Mapping[int, Mapping[str, str]] = field(default_factory=dict)
    # When a worker fails: end the run, restart the worker, or carry on without it.
    on_failure: Literal["end", "restart", "ignore"] = "end"
    max_restarts: int = 3
    backoff: float = 0.5  # seconds before a second restart in a row, doubling from there; the first is immediate
    stable_after: float = 300.0  # seconds of uptime after which a worker's restart count is reset
    stop_timeout: float | None = None  # overrides the controller's, for a slow `teardown`
    external: bool = False  # somebody else starts the processes, with `python -m realsys.run_worker`
    # What each worker needs. Its GPUs become its CUDA_VISIBLE_DEVICES; the others count only under Ray.
    gpus: float = 0
    cpus: float = 0
    resources: Mapping[str, float] = field(default_factory=dict)
    together: bool = False  # ranks of one job: placed close to each other, and all restarted if one fails
    # An earlier group to colocate with: worker N uses that group's Nth GPU, if there is one.
    shares_gpus_with: str | None = None
    # What the workers will load, as file.py:name or module:name. `start` adds these files to the code snapshot.
    code: Sequence[str] = ()

    def __post_init__(self) -> None:
        check_name("a group's name", self.name)
        if not isinstance(self.count, int) or self.count < 0:
            raise ConfigError(f"the count of {self.name} must be a whole number, 0 or more, not {self.count!r}")
        if self.on_failure not in POLICIES:
            raise ConfigError(f"on_failure can't be {self.on_failure!r}{suggestion(str(self.on_failure), POLICIES)}")
        for setting in ("worker_config", "worker_env"):
            if odd := [key for key in getattr(self, setting) if not isinstance(key, int) or key < 0]:
                raise ConfigError(f"the {setting} of {self.name} takes worker indices as keys, not {odd[0]!r}")
        for name, amount in {"gpus": self.gpus, "cpus": self.cpus, **self.resources}.items():
            if not isinstance(amount, int | float) or not 0 <= amount < math.inf:
                raise ConfigError(f"the {name} of {self.name} must be a finite number, 0 or more, not {amount!r}")
        if self.gpus > 1 and self.gpus % 1:
            raise ConfigError(f"the gpus of {self.name} must be a whole number, or a fraction of one GPU")
        if self.shares_gpus_with and self.gpus != 1:
            raise ConfigError(f"{self.name} shares the GPUs of {self.shares_gpus_with}, so its gpus must be 1")
        if self.together and self.on_failure == "ignore":
            raise ConfigError(f"{self.name} has together=True, so on_failure can't be 'ignore'")

    def _config_of(self, index: int) -> Any:
        config = {} if self.config is None else self.config
        if index not in self.worker_config:
            return config
        shared = config.model_dump(mode="json", by_alias=True) if hasattr(config, "model_dump") else config
        return {**shared, **self.worker_config[index]}

    def _env_of(self, index: int) -> dict[str, str]:
        return {key: str(value) for key, value in {**self.env, **self.worker_env.get(index, {})}.items()}


def demand_of(group: WorkerGroup, earlier: Mapping[str, Demand]) -> Demand:
    """What a group needs from the placer. `earlier` has the demands of the groups that start before it."""
    colocated_with = earlier.get(group.shares_gpus_with or "")
    if group.shares_gpus_with and not (colocated_with and colocated_with.gpus):
        raise ConfigError(
            f"{group.name} can't share GPUs with {group.shares_gpus_with}: it is not an earlier group with GPUs"
        )
    wanted = {"GPU": group.gpus, "CPU": group.cpus, **group.resources}
    resources = {name: amount for name, amount in wanted.items() if amount and not group.external}
    return Demand(group.name, group.count, resources, group.together, colocated_with)
