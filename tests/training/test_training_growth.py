import random
import types

import pytest
import torch

from realsys.rollout.episode import Sample
from realsys.training.packing import Item, first_fit_decreasing, pack
from realsys.training.shaping import Shaping
from support.work import lines_run


def sample(prompt, length, **others):
    return Sample(prompt, [1] * length, [1] * length, [0.0] * length, [0] * length, "length", **others)


@pytest.mark.parametrize("seed", range(20))
def test_first_fit_by_segment_tree_equals_a_linear_scan(seed):
    rng = random.Random(seed)
    sizes, budget = [rng.randint(1, 40) for _ in range(rng.randrange(70))], rng.choice([0, 30, 100])
    bins = []
    for index in sorted(range(len(sizes)), key=lambda index: -sizes[index]):
        fitting = [each for each in bins if sum(sizes[other] for other in each) + sizes[index] <= budget]
        if fitting:
            fitting[0].append(index)
        else:
            bins.append([index])
    assert first_fit_decreasing(sizes, budget) == bins


@pytest.mark.parametrize(("prompts", "budget"), [(1000, 4), (1, 10_000)], ids=["many-batches", "one-large-group"])
def test_packing_grows_with_the_samples(prompts, budget):
    def work(count):
        return lines_run(pack, [Item(sample([index % prompts], 4)) for index in range(count)], budget)

    assert work(1000) < 14 * work(100)  # sorting and the tree add a logarithm


def test_a_chunk_of_logits_looks_only_at_its_own_spans():
    span = {"start": 0, "length": 2, "earlier": [], "sampling": {"top_k": 2}, "masks": [[1, 2], [1, 3]]}
    rules, logits = types.SimpleNamespace(vocabulary=4, device=torch.device("cpu")), torch.zeros(2, 4)

    def work(count):
        shaping = Shaping([sample([0], 2, shaping=[span])] * count, rules)
        assert shaping.apply(logits, 51, 1.0).isfinite().nonzero().tolist() == [[0, 1], [0, 3], [1, 1], [1, 2]]
        return lines_run(shaping.apply, logits, 51, 1.0)

    assert work(1000) < 1.2 * work(100)
