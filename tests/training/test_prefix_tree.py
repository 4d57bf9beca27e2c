"""Training on the prefix tree gives the gradient of one plain pass for each sample."""

import contextlib
import itertools
import random

import pytest
import torch

from realsys import Sample, config
from realsys.models.attention_options import AttentionOptions
from realsys.models.prefix_tree import Branch
from realsys.training.packing import Item, pack
from realsys.training.policy import Policy
from support.families import make_family, save_family
from support.simulated_cuda import real_or_simulated
from support.tiny import plain_logprobs
from support.training import tree_attention_and_reference


def related_samples(rng, count, longest=9):
    """Each goes on from some point of an earlier one. Some are equal, and some are another's beginning."""
    samples, sequences = [], [[3, 4]]
    for _ in range(count):
        earlier = rng.choice(sequences)
        ids = earlier[: rng.choice([len(earlier), rng.randint(0, len(earlier))])]
        sequences.append(ids := ids + rng.choices(range(3, 12), k=rng.randint(max(0, 2 - len(ids)), longest)))
        start = rng.randrange(1, len(ids))
        mask = [1, *(int(rng.random() < 0.8) for _ in ids[start + 1 :])]
        samples.append(Sample(ids[:start], ids[start:], mask, [], [], "stop"))
    return samples


def prefixes(items):
    return {tuple(item.inputs[: end + 1]) for item in items for end in range(len(item.inputs))}


def test_a_micro_batch_has_each_distinct_prefix_once_and_the_cuts_repeat_the_fewest_tokens():
    for seed in range(150):
        items = list(map(Item, related_samples(rng := random.Random(seed), 7)))
        batches = pack(items, budget := rng.randint(1, 50))
        assert sorted(id(item) for batch in batches for item in batch.items) == sorted(map(id, items))
        for batch in batches:
            assert len(batch.ids) == len(prefixes(batch.items))
            assert len(batch.ids) <= budget or len(batch.items) == 1
            for index, item in enumerate(batch.items):
                rows = batch.tree.rows_of(index)
                assert [batch.ids[row] for row in rows] == item.inputs
                assert [batch.positions[row] for row in rows] == list(range(len(rows)))
        items.sort(key=lambda item: item.inputs)
        ways = (
            [items[start:end] for start, end in itertools.pairwise([0, *cuts, 7])]
            for count in range(7)
            for cuts in itertools.combinations(range(1, 7), count)
        )
        fitting = (runs for runs in ways if all(len(run) == 1 or len(prefixes(run)) <= budget for run in runs))
        assert sum(len(batch.ids) for batch in batches) <= min(sum(map(len, map(prefixes, runs))) for runs in fitting)


def test_tokens_that_were_routed_differently_are_not_shared():
    routings = [b"a", b"b", b"c"], [b"a", b"x", b"c"], [b"a", b"b", b"c"]
    (batch,) = pack([Item(Sample([1, 2], [3, 4], [1, 1], [], [], "stop", routing=each)) for each in routings], 99)
    assert batch.ids == [1, 2, 3, 2, 3]


@pytest.mark.parametrize("compiled", ["1", "0"])
def test_attention_over_a_deep_tree(monkeypatch, compiled):
    monkeypatch.setenv("REALSYS_KERNELS", compiled)
    for seed, settings in enumerate([(None,), (1,), (7,), (60, 5.0), (None,)]):
        rng, branches, depth = random.Random(seed), [Branch(0, 70)], 70
        for _ in range(14):
            shared = rng.choice([0, depth, *(rng.randint(depth // 2, depth) for _ in range(5))])
            branches.append(Branch(shared, length := rng.choice([0, 1, 3, 20, 55])))
            depth = shared + length
        options, sizes = AttentionOptions(0.2, *settings), [(6, 32), (2, 32), (2, 32)]
        for found, expected in zip(
            *tree_attention_and_reference(branches, sizes, options, seed > 2, torch.float32), strict=True
        ):
            torch.testing.assert_close(found.double(), expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(
    ("name", "fork_every", "on_gpu"),
    [("gemma2", 1, False), ("gemma2", 1, True), ("qwen3_5_text", 1, True), ("granitemoehybrid", 4, False)],
)
def test_the_gradient_is_that_of_a_pass_for_each_sample(tmp_path, name, fork_every, on_gpu):
    original, samples = make_family(name), related_samples(random.Random(3), 12)
    with real_or_simulated() if on_gpu else contextlib.nullcontext(torch.device("cpu")) as device:
        policy = Policy(save_family(tmp_path, name), torch.float32, device, config.TrainerConfig())
        (batch,) = pack(list(map(Item, samples)), 1000, fork_every)
        assert len(batch.ids) < 0.7 * sum(len(item.inputs) for item in batch.items)
        assert len(batch.distinct[0]) < len(batch.sources) or fork_every > 1
        scales = torch.randn(len(batch.targets), generator=torch.Generator().manual_seed(0))
        found = policy.logprobs(batch, 1.0).logprobs
        (found @ scales.to(device)).backward()
        found, grads = found.detach().cpu(), {key: each.grad.cpu() for key, each in policy.trained.items()}
    expected = torch.cat(
        [
            plain_logprobs(original, x.prompt_ids, x.output_ids)[torch.tensor(x.loss_mask).bool()]
            for x in (item.sample for item in batch.items)
        ]
    )
    (expected @ scales).backward()
    torch.testing.assert_close(found, expected.detach(), atol=1e-4, rtol=0)
    for key, each in original.named_parameters():
        assert (grads[key] - each.grad).norm() <= 1e-3 * each.grad.norm() + 1e-5, key
