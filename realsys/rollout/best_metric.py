"""Checks that an evaluation can give the metric that `checkpoint.best` names."""

import re
from collections.abc import Collection

from realsys.config import DataSource, RunConfig
from realsys.errors import ConfigError, suggestion
from realsys.rewards.inspection import reward_specs
from realsys.rewards.outcome import is_reserved_metric

_ALWAYS_GIVEN = ("reward", "completions/clipped_ratio", "completions/mean_length", "failed", "unscored")


def check_best_metric(run: RunConfig) -> None:
    """Refuse what no evaluation of this run can give. What rewards and workflows log is known only once they run."""
    if not (metric := run.checkpoint.best):
        return
    if not run.eval_sources:
        raise ConfigError("checkpoint.best compares evaluations, and the run has none: set data.eval")
    sets = {f"eval/{name}/" if each.is_named else "eval/": each for name, each in run.eval_sources.items()}
    names = [*_ALWAYS_GIVEN, *(f"pass@{k}" for k in run.eval.reported_k)]
    known = {prefix + name for prefix in ("eval/", *sets) for name in names}
    known |= {f"{prefix}rewards/{name}/mean" for prefix, each in sets.items() for name in _reward_paths(each)}
    logged = (_may_log(each, metric.removeprefix(prefix)) for prefix, each in sets.items() if metric.startswith(prefix))
    if metric not in known and not any(logged):
        raise ConfigError(missing_metric(metric, known))


def missing_metric(metric: str, given: Collection[str]) -> str:
    cause = " (pass@k follows from eval.samples)" if "pass@" in metric else ""
    return f"checkpoint.best: this run's evaluations give no {metric!r}{cause}{suggestion(metric, given)}"


def _reward_paths(source: DataSource) -> dict[str, str]:
    """By the reward's name in the metrics."""
    return {spec["name"]: spec["path"] for spec in reward_specs(source.run.reward)}


def _may_log(source: DataSource, name: str) -> bool:
    """Whether the user's code could log a metric of this name."""
    run, paths = source.run, _reward_paths(source)
    if (found := re.match(r"rewards/([^/]+)/", name)) and run.has_only_plain_workflows:
        return ":" in paths.get(found[1], "")
    return (run.own_workflows or any(":" in path for path in paths.values())) and not is_reserved_metric(name)
