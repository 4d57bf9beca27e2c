"""A step's metrics, which `step_record` puts together."""

import collections
import math
import statistics
from dataclasses import dataclass, field
from typing import Any

from realsys.distributed import ProcessGroup
from realsys.protocol import Batch, StepRecord, journal_entry
from realsys.rollout.episode import Episode
from realsys.training.packing import masked

_ONLY_OVERALL = ("staleness/max", "staleness/mean", "completions/min_length", "completions/max_length")


@dataclass
class StepResult:
    """If any leases are `missing`, their rollout worker has died, and nothing was trained."""

    missing: list[Any] = field(default_factory=list)
    batch_metrics: dict[str, float] = field(default_factory=dict)
    update_metrics: dict[str, float] = field(default_factory=dict)


def step_record(batch: Batch, result: StepResult, previous: StepRecord, **seconds: float) -> StepRecord:
    """What the run's history keeps of a step. `previous` is the last step's record, and `seconds` become `time/*`."""
    metrics = {
        **result.batch_metrics,
        **result.update_metrics,
        **{f"time/{name}": each for name, each in seconds.items()},
        "rollouts/failed": batch["failed_episodes"],
        "rollouts/rejected": len(batch["closed"]["rejected"]),
    }
    prompts = {
        "trained": [journal_entry(x["epoch"], x["row"], x["source"]) for x in batch["groups"]],
        **batch["closed"],
    }
    record: StepRecord = {"step": batch["step"], "metrics": metrics, "prompts": prompts}
    if not math.isfinite(metrics["grad_norm"]):  # every update of the policy was skipped
        record["skipped_steps"] = previous.get("skipped_steps", 0) + 1
    return record


def update_metrics(
    advantage_metrics: dict[str, float],
    sums: dict[str, float],
    counts: dict[str, int],
    grad_norms: dict[str, list[float]],
    updates: int,
    learning_rate: float,
) -> dict[str, float]:
    """`sums` and `counts` are a `MetricAccumulator`'s totals. `grad_norms` has each optimiser's norm at each update."""
    metrics = advantage_metrics | {name: sums[name] / counts[name] for name in counts}
    metrics["loss"] = sums["loss"] / updates
    metrics["skipped_updates"] = 0
    for name, norms in grad_norms.items():
        finite = [norm for norm in norms if math.isfinite(norm)]
        metrics[name] = sum(finite) / len(finite) if finite else math.nan
        metrics["skipped_updates"] += updates - len(finite)
    metrics["learning_rate"] = learning_rate
    return metrics


def batch_metrics(step: int, groups: list[list[Episode]], process_group: ProcessGroup) -> dict[str, float]:
    """Rewards, staleness and lengths. Rank 0 gathers a summary of each episode; the other ranks return nothing."""
    by_rank = process_group.gather([[_summary(step, episode) for episode in group] for group in groups])
    if not (summaries := [group for of_rank in by_rank for group in of_rank]):
        return {}
    metrics, by_source = _of_groups(summaries), collections.defaultdict(list)
    for group in summaries:
        by_source[group[0]["source"]].append(group)
    for source, of_source in by_source.items() if list(by_source) != ["train"] else ():
        own = _of_groups(of_source) | {"prompts": len(of_source)}
        metrics |= {f"sources/{source}/{name}": x for name, x in own.items() if name not in _ONLY_OVERALL}
    return metrics


def _of_groups(summaries: list[list[dict[str, Any]]]) -> dict[str, float]:
    episodes = [episode for group in summaries for episode in group]
    lengths = [episode["length"] for episode in episodes]
    named = collections.defaultdict(list)
    for episode in episodes:
        for name, value in episode["metrics"].items():
            named[name].append(value)
    return {
        **{name: statistics.fmean(values) for name, values in named.items()},
        **_of_rewards([[each["reward"] for each in group if each["reward"] is not None] for group in summaries]),
        "staleness/max": max(episode["oldest"] for episode in episodes),
        "staleness/mean": sum(episode["ages"] for episode in episodes) / max(1, sum(lengths)),
        "completions/tokens": sum(lengths),
        "completions/mean_length": statistics.fmean(lengths),
        "completions/min_length": min(lengths),
        "completions/max_length": max(lengths),
        "completions/clipped_ratio": statistics.fmean(episode["clipped"] for episode in episodes),
    }


def _of_rewards(groups: list[list[float]]) -> dict[str, float]:
    """Under sft and distill an episode may have no reward, which is not a reward of 0."""
    if not (rewards := [group for group in groups if group]):
        return {}
    return {
        "reward": statistics.fmean(reward for group in rewards for reward in group),
        "reward_std": statistics.fmean(statistics.stdev(group) if len(group) > 1 else 0 for group in rewards),
        "frac_reward_zero_std": statistics.fmean(len(set(group)) < 2 for group in rewards),
    }


def _summary(step: int, episode: Episode) -> dict[str, Any]:
    versions = [version for sample in episode.samples for version in masked(sample.versions, sample)]
    ages = [step - 1 - version if version >= 0 else 0 for version in versions]  # sft's tokens have no version
    return {
        "reward": episode.reward,
        "source": episode.source,
        "length": len(ages),
        "oldest": max(ages, default=0),
        "ages": sum(ages),
        "clipped": episode.is_truncated,
        "metrics": episode.metrics,
    }
