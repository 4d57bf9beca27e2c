"""What a batch says by itself: its metrics, and its lines in `rollouts/`."""

import collections
import json
import statistics
from typing import Any

from realsys.distributed import SINGLE_PROCESS, ProcessGroup
from realsys.rollout.episode import Episode, Sample
from realsys.training.packing import masked


def batch_metrics(step: int, groups: list[list[Episode]], process_group: ProcessGroup) -> dict[str, float]:
    """For the leader, which hears a few numbers for each episode of the other ranks."""
    shares = process_group.gather([[_gist(step, episode) for episode in group] for group in groups])
    if not (gists := [group for share in shares for group in share]):
        return {}
    rewards = [[episode["reward"] for episode in group] for group in gists]
    episodes = [episode for group in gists for episode in group]
    lengths = [episode["length"] for episode in episodes]
    named = collections.defaultdict(list)
    for episode in episodes:
        for name, value in episode["metrics"].items():
            named[name].append(value)
    return {
        **{name: statistics.fmean(values) for name, values in named.items()},
        "reward": statistics.fmean(reward for group in rewards for reward in group),
        "reward_std": statistics.fmean(statistics.stdev(group) if len(group) > 1 else 0 for group in rewards),
        "frac_reward_zero_std": statistics.fmean(len(set(group)) < 2 for group in rewards),
        "staleness/max": max(episode["oldest"] for episode in episodes),
        "staleness/mean": sum(episode["ages"] for episode in episodes) / max(1, sum(lengths)),
        "completions/tokens": sum(lengths),
        "completions/mean_length": statistics.fmean(lengths),
        "completions/min_length": min(lengths),
        "completions/max_length": max(lengths),
        "completions/clipped_ratio": statistics.fmean(episode["clipped"] for episode in episodes),
    }


def _gist(step: int, episode: Episode) -> dict[str, Any]:
    ages = [step - 1 - version for sample in episode.samples for version in masked(sample.versions, sample)]
    return {
        "reward": episode.reward or 0.0,
        "length": len(ages),
        "oldest": max(ages, default=0),
        "ages": sum(ages),
        "clipped": episode.samples[-1].stop_reason == "length",
        "metrics": episode.metrics,
    }


def rollout_lines(
    places: list[dict[str, Any]],
    groups: list[list[Episode]],
    max_bytes: int,
    process_group: ProcessGroup = SINGLE_PROCESS,
    numbers: list[int] | None = None,
) -> list[str]:
    """For the leader: a line a sample, for as many whole groups as fit `max_bytes`. `numbers` are their places in
    the batch. Only lines that are kept travel."""
    texts, room = dict[int, list[str]](), max_bytes
    for number, place, group in zip(numbers or range(len(groups)), places, groups, strict=True):
        head = {"row": place["row"], "epoch": place["epoch"]}
        texts[number] = [json.dumps({**head, "reward": e.reward, **_shown(s)}) + "\n" for e in group for s in e.samples]
        if (room := room - sum(map(len, texts[number]))) < 0:
            break
    shares = process_group.all_gather([[number, sum(map(len, lines))] for number, lines in texts.items()])
    for number, size in sorted(each for share in shares for each in share):
        if (max_bytes := max_bytes - size) < 0:
            texts.pop(number, None)
    kept = {number: lines for share in process_group.gather(texts) for number, lines in share.items()}
    return [line for number in sorted(kept) for line in kept[number]]


def _shown(sample: Sample) -> dict[str, Any]:
    """The images are the dataset's to keep: the row finds them."""
    return {name: value for name, value in vars(sample).items() if name not in ("images", "shaping")}
