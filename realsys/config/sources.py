"""A run's training sources and evaluation sets, each with what it inherits."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal

from pydantic import JsonValue

from realsys.config.data import RowsConfig, SourceConfig
from realsys.config.rollout import EvalConfig, Sampling, check_temperature
from realsys.errors import ConfigError
from realsys.validation import validate

if TYPE_CHECKING:
    from realsys.config.run import RunConfig


@dataclass(frozen=True)
class DataSource:
    """A training source or an evaluation set, with all that it inherits filled in."""

    kind: Literal["train", "eval"]
    name: str
    key: str  # its place under `data`, such as `train` or `eval.sums`
    run: "RunConfig"  # the run's config with this source's own keys of `data`, its reward, workflow and sampling
    path: str
    args: dict[str, JsonValue]
    subset: str | None
    split: str
    weight: float | None
    selects: bool  # whether it gives a split or a subset itself; one that it inherits may be meant for other sources

    @property
    def is_named(self) -> bool:
        return self.key != self.kind

    @property
    def is_supervised(self) -> bool:
        """Whether its rows hold the answers to train on, so that no workflow or reward runs for them."""
        return self.kind == "train" and self.run.trainer.is_supervised


def sources_of(
    run: "RunConfig", kind: Literal["train", "eval"], given: str | dict[str, SourceConfig]
) -> dict[str, DataSource]:
    """An evaluation set inherits from the training source of its name, and both inherit from the run."""
    named = {kind: SourceConfig(path=given)} if isinstance(given, str) else given
    trained = run.data.train if isinstance(run.data.train, dict) else {"": SourceConfig(path=run.data.train)}
    found = {}
    for name, own in named.items():
        parent = trained.get(name) if kind == "eval" else None
        if kind == "eval" and isinstance(given, str) and len(trained) == 1:
            (parent,) = trained.values()
        key = kind if isinstance(given, str) else f"{kind}.{name}"
        try:
            inherited = _with_source(run, parent) if parent else run
            own_run = _with_source(inherited, own) if kind == "train" else _with_eval_set(inherited, own)
        except (ConfigError, ValueError) as error:
            raise ValueError(f"data.{key}.sampling: {error}") from None
        data, same_dataset = own_run.data, (parent or trained.get("", own)).path == own.path
        subset, split = data.subset, own.split or (data.train_split if kind == "train" else data.eval_split)
        if kind == "eval" and "subset" not in own.model_fields_set:
            subset = data.eval_subset or (subset if same_dataset else None)
        selects = bool(own.split or own.subset)
        found[name] = DataSource(kind, name, key, own_run, own.path, own.args, subset, split, own.weight, selects)
    return found


def _with_source(run: "RunConfig", source: SourceConfig) -> "RunConfig":
    def given(names: Iterable[str]) -> dict[str, Any]:
        return {name: getattr(source, name) for name in source.model_fields_set.intersection(names)}

    changes = given(("reward", "workflow")) | {"data": run.data.model_copy(update=given(RowsConfig.model_fields))}
    if source.sampling:
        changes["sampling"] = check_temperature(validate(Sampling, run.sampling.model_dump() | source.sampling))
    return run.model_copy(update=changes)


def _with_eval_set(run: "RunConfig", source: SourceConfig) -> "RunConfig":
    """The set's own `sampling` also overrides the keys of those names in `eval`. Its temperature may be 0."""
    sampling = {key: value for key, value in source.sampling.items() if key != "temperature"}
    overridden = {key: source.sampling[key] for key in source.sampling.keys() & EvalConfig.model_fields.keys()}
    run = _with_source(run, source.model_copy(update={"sampling": sampling}))
    return run.model_copy(update={"eval": validate(EvalConfig, run.eval.model_dump() | overridden)})
