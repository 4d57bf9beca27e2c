"""What a batch says by itself: its metrics, and its lines in `rollouts/`."""

import collections
import json
import statistics
from collections.abc import Iterator
from typing import Any

from realsys.rollout.episode import Episode, Sample
from realsys.training.packing import masked


def batch_metrics(step: int, groups: list[list[Episode]]) -> dict[str, float]:
    rewards = [[episode.reward or 0.0 for episode in group] for group in groups]
    episodes = [episode for group in groups for episode in group]
    samples = [sample for episode in episodes for sample in episode.samples]
    lengths = [sum(sum(sample.loss_mask) for sample in episode.samples) for episode in episodes]
    ages = [step - 1 - version for sample in samples for version in masked(sample.versions, sample)] or [0]
    named = collections.defaultdict(list)
    for episode in episodes:
        for name, value in episode.metrics.items():
            named[name].append(value)
    return {
        **{name: statistics.fmean(values) for name, values in named.items()},
        "reward": statistics.fmean(reward for group in rewards for reward in group),
        "reward_std": statistics.fmean(statistics.stdev(group) if len(group) > 1 else 0 for group in rewards),
        "frac_reward_zero_std": statistics.fmean(len(set(group)) < 2 for group in rewards),
        "staleness/max": max(ages),
        "staleness/mean": statistics.fmean(ages),
        "completions/tokens": sum(lengths),
        "completions/mean_length": statistics.fmean(lengths),
        "completions/min_length": min(lengths),
        "completions/max_length": max(lengths),
        "completions/clipped_ratio": statistics.fmean(each.samples[-1].stop_reason == "length" for each in episodes),
    }


def rollout_lines(places: list[dict[str, Any]], groups: list[list[Episode]], max_bytes: int) -> Iterator[str]:
    """A line a sample, for as many whole groups as fit `max_bytes`."""
    for place, group in zip(places, groups, strict=True):
        lines = [
            json.dumps({"row": place["row"], "epoch": place["epoch"], "reward": episode.reward, **_shown(sample)})
            + "\n"
            for episode in group
            for sample in episode.samples
        ]
        if (max_bytes := max_bytes - sum(map(len, lines))) < 0:
            return
        yield from lines


def _shown(sample: Sample) -> dict[str, Any]:
    """The images are the dataset's to keep: the row finds them."""
    return {name: value for name, value in vars(sample).items() if name != "images"}
