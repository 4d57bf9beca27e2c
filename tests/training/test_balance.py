"""Which rank trains what. test_sharding.py checks that moving episodes leaves the gradient as it is."""

import random

from realsys.training.balance import EpisodeSize, assign_to_ranks, plan_moves


def test_within_a_minibatch_no_two_ranks_differ_by_more_than_a_group():
    rng = random.Random(0)
    for _ in range(300):
        tokens = [round(rng.lognormvariate(5, 1)) * (rng.random() < 0.8) for _ in range(rng.randint(1, 40))]
        minibatches, ranks = rng.randint(1, 4), rng.randint(1, 8)
        pairs = list(zip(tokens, assign_to_ranks(tokens, minibatches, ranks), strict=True))
        for part in filter(None, (pairs[first::minibatches] for first in range(minibatches))):
            loads = [sum(size for size, owner in part if owner == rank) for rank in range(ranks)]
            assert max(loads) - min(loads) <= max(size for size, _ in part)


def loads_of(by_rank, owners):
    placed = [pair for pairs in map(zip, by_rank, owners) for pair in pairs]
    held = [[size for size, owner in placed if owner == rank and size.own] for rank in range(len(by_rank))]
    return [sum(size.own for size in each) + sum({size.group: size.prompt for size in each}.values()) for each in held]


def test_after_the_moves_no_two_ranks_differ_by_more_than_an_episode():
    rng = random.Random(0)
    for _ in range(300):
        by_rank = [[] for _ in range(rng.randint(1, 16))]
        for group in range(rng.randint(1, 12)):
            prompt, skipped = rng.choice([1, 50, 1000]), rng.random() < 0.3
            lengths = [0 if skipped else 1 + round(rng.lognormvariate(5, 1)) for _ in range(rng.randint(1, 16))]
            rng.choice(by_rank).extend(EpisodeSize(group, prompt, length) for length in lengths)
        before = loads_of(by_rank, [[rank] * len(sizes) for rank, sizes in enumerate(by_rank)])
        after = loads_of(by_rank, plan_moves(by_rank))
        assert max(after) - min(after) <= max(size.prompt + size.own for sizes in by_rank for size in sizes)
        assert max(after) <= max(before)


def test_four_groups_keep_eight_ranks_equally_busy():
    by_rank = [[EpisodeSize(rank, 100, 500)] * 8 if rank < 4 else [] for rank in range(8)]
    assert loads_of(by_rank, plan_moves(by_rank)) == [100 + 4 * 500] * 8
