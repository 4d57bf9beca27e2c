"""Balances the ranks by tokens. Each rank fetches whole groups, and then passes episodes to ranks with less to do."""

import collections
import dataclasses
import heapq
from typing import Any, NamedTuple

from realsys.distributed import ProcessGroup
from realsys.models.image_inputs import NO_IMAGES
from realsys.rollout.episode import Sample
from realsys.training.advantage_estimator import ScoredEpisode
from realsys.training.packing import Item


class EpisodeSize(NamedTuple):
    """The tokens that the trainer computes for an episode."""

    group: int  # the position of its group in the batch
    prompt: int  # computed once on each rank that has any of the group's episodes
    own: int  # the rest


def assign_to_ranks(tokens: list[int], minibatches: int, ranks: int) -> list[int]:
    """The rank that fetches each group. Group i is in minibatch i % minibatches, however many ranks there are.

    Within a minibatch, groups go from largest to smallest, each to the rank with the fewest tokens so far.
    So the loads of two ranks differ by at most one group.
    """
    owners = [0] * len(tokens)
    for first in range(minibatches):
        loads = [(0, 0, rank) for rank in range(ranks)]
        for group in sorted(range(first, len(tokens), minibatches), key=lambda group: -tokens[group]):
            load, count, owners[group] = loads[0]
            heapq.heapreplace(loads, (load + tokens[group], count + 1, owners[group]))
    return owners


def rebalance(
    groups: dict[int, list[ScoredEpisode]], process_group: ProcessGroup, needs_every_sample: bool
) -> list[ScoredEpisode]:
    """The episodes of a minibatch that this rank trains. `groups` are those that it fetched, by position in the batch.

    All ranks call this once the advantages are known, since episodes with an advantage of 0 may cost nothing.
    """
    episodes = [episode for group in groups.values() for episode in group]
    if process_group.size == 1:
        return episodes
    sizes = [_size(index, episode, needs_every_sample) for index, group in groups.items() for episode in group]
    by_rank = [[EpisodeSize(*each) for each in of_rank] for of_rank in process_group.all_gather(sizes)]
    kept, outgoing = [], [list[Any]() for _ in by_rank]
    for episode, rank in zip(episodes, plan_moves(by_rank)[process_group.rank], strict=True):
        if rank == process_group.rank:
            kept.append(episode)
        else:
            outgoing[rank].append(_to_message(episode))
    return kept + [_from_message(each) for received in process_group.all_to_all(outgoing) for each in received]


def plan_moves(by_rank: list[list[EpisodeSize]]) -> list[list[int]]:
    """For each episode of each rank, the rank that trains it.

    One episode at a time goes from the busiest rank to the least busy, for as long as that shortens the step.
    So the loads of two ranks end at most one episode apart, and few prompts are computed twice.
    """
    owners = [[rank] * len(sizes) for rank, sizes in enumerate(by_rank)]
    loads = [_Load() for _ in by_rank]
    for rank, sizes in enumerate(by_rank):
        for index, size in enumerate(sizes):
            if size.own:
                loads[rank].add((rank, index), size)
    while True:
        tokens = [load.tokens for load in loads]
        busiest, idlest = tokens.index(max(tokens)), tokens.index(min(tokens))
        source, target = loads[busiest], loads[idlest]
        outcomes = [
            (max(source.tokens_without(size), target.tokens_with(size)), key) for key, size in source.episodes.items()
        ]
        longer_load, key = min(outcomes, default=(source.tokens, (0, 0)))
        if longer_load >= source.tokens:
            return owners
        target.add(key, source.remove(key))
        owners[key[0]][key[1]] = idlest


class _Load:
    """One rank's episodes while moves are planned. An episode's key is its first rank and its index there."""

    def __init__(self) -> None:
        self.tokens = 0
        self.episodes: dict[tuple[int, int], EpisodeSize] = {}
        self._sharing = collections.Counter[tuple[int, int]]()  # episodes by their group and their prompt's length

    def tokens_with(self, size: EpisodeSize) -> int:
        return self.tokens + size.own + (0 if self._sharing[size.group, size.prompt] else size.prompt)

    def tokens_without(self, size: EpisodeSize) -> int:
        return self.tokens - size.own - (size.prompt if self._sharing[size.group, size.prompt] == 1 else 0)

    def add(self, key: tuple[int, int], size: EpisodeSize) -> None:
        self.tokens, self.episodes[key] = self.tokens_with(size), size
        self._sharing[size.group, size.prompt] += 1

    def remove(self, key: tuple[int, int]) -> EpisodeSize:
        size = self.episodes.pop(key)
        self.tokens = self.tokens_without(size)
        self._sharing[size.group, size.prompt] -= 1
        return size


def _size(group: int, episode: ScoredEpisode, needs_every_sample: bool) -> EpisodeSize:
    samples = [item.sample for item in episode.items if needs_every_sample or any(item.advantages)]
    prompt = len(samples[0].prompt_ids) if samples else 0
    return EpisodeSize(group, prompt, sum(len(each.prompt_ids) + len(each.output_ids) for each in samples) - prompt)


def _to_message(episode: ScoredEpisode) -> dict[str, Any]:
    """An item's image features stay behind. The rank that trains it computes them from the sample's images."""
    items = [vars(item) | {"sample": vars(item.sample), "images": None} for item in episode.items]
    return vars(episode) | {"items": items}


def _from_message(message: dict[str, Any]) -> ScoredEpisode:
    items = [Item(**each | {"sample": Sample(**each["sample"]), "images": NO_IMAGES}) for each in message["items"]]
    return dataclasses.replace(ScoredEpisode(**message), items=items)
