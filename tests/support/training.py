"""A trainer and an engine in this process, and batches that are hard to get right."""

import collections
import functools
import random

import torch

from realsys import config
from realsys.distributed import SINGLE_PROCESS
from realsys.models.loading import choose_device, load_model
from realsys.models.lora import Adapter
from realsys.models.prefix_tree import Branch, PrefixTree
from realsys.rollout.episode import Episode, Sample
from realsys.serving.engine import Engine
from realsys.training.policy import Policy
from realsys.training.trainer import Trainer
from realsys.training.tree_attention import TreeLayout
from support.attention import masked_attention_reference
from support.tiny import WORDS, plain_logprobs

DEVICE = choose_device(0)
TEMPERATURE = 0.7
BUDGET = 10
SOURCES = {
    "train": config.Sampling(temperature=TEMPERATURE, max_new_tokens=BUDGET),
    "hot": config.Sampling(temperature=1.3, max_new_tokens=6),
}


def make_trainer(
    folder, dtype=torch.float32, saved=None, process_group=SINGLE_PROCESS, device=DEVICE, sources=None, **settings
):
    settings = config.TrainerConfig(**{"max_grad_norm": 1e9, "lr": 0.01} | settings)
    policy = Policy(str(folder), dtype, device, settings, saved, process_group)
    return Trainer(policy, settings, sources or collections.defaultdict(lambda: SOURCES["train"]))


def make_engine(folder, dtype=torch.float32, lora=None, freeze_vision=True, device=DEVICE):
    model = load_model(str(folder), dtype, device)
    if lora is not None:
        Adapter(model, config.training.LoraConfig(**lora), freeze_vision)
    return Engine(model, kv_cache_tokens=2048)


def step(trainer, groups, *args):
    work = trainer.step(groups, *args)
    try:
        while True:
            next(work)
    except StopIteration as end:
        return end.value


def generate(engine, policy, sequences):
    """With the policy's present weights."""
    engine.swap({name: each.detach().clone() for name, each in policy.weights.items()}, 0)
    for sequence in sequences:
        engine.submit(sequence)
    while engine.busy:
        engine.step()
    return [Sample(s.prompt, s.output, [1] * len(s.output), s.logprobs, s.versions, s.finish) for s in sequences]


def flat(tensors):
    return torch.cat([each.detach().flatten().cpu() for each in tensors])


def gradient(network):
    return flat(each.grad for each in network.trained.values())


def rough_groups(model, turns=2):
    """Stale samples with masked tokens in the middle, and episodes of up to `turns` samples.

    One group has equal rewards, and one a single episode.
    """
    rng, groups = random.Random(1), []

    def sample(prompt, length):
        output = rng.choices(range(len(WORDS)), k=length)
        mask = [1] * length if length == BUDGET else [1] + [int(rng.random() < 0.7) for _ in output[1:]]
        stale = [value + rng.gauss(0, 1) for value in plain_logprobs(model, prompt, output, TEMPERATURE).tolist()]
        return Sample(prompt, output, mask, stale, [0] * length, "stop")

    for rewards in ([0, 1, 0.5], [3, -1, 0.2, 0], [2], [1, 1]):
        prompt = rng.choices(range(len(WORDS)), k=rng.randint(1, 8))
        groups.append([])
        for reward, lengths in zip(rewards, ([9, 4], [BUDGET], [1], [14, 3]), strict=False):
            samples = [sample(prompt + [5] * turn, length) for turn, length in enumerate(lengths[:turns])]
            groups[-1].append(Episode(samples, reward))
    return groups


def mixed_groups(model):
    """`rough_groups` with a teacher's scores, rows and messages. Each minibatch has both SOURCES and a cut answer."""
    rng, groups = random.Random(2), rough_groups(model)
    for number, group in enumerate(groups):
        for episode in group:
            episode.source, episode.row = "hot" if number in (1, 2) else "train", {"weight": number + 1}
            episode.messages = [{"role": "assistant", "content": "a"}] * len(episode.samples)
            for sample in episode.samples:
                sample.per_token = {"teacher_logprobs": [-rng.uniform(1, 6) * kept for kept in sample.loss_mask]}
    groups[0][1].samples[-1].stop_reason = groups[1][0].samples[-1].stop_reason = "length"
    return groups


def as_branches(trees):
    """For each tree, `trees` has the length of a prompt and then of each completion; or it has branches already."""
    if isinstance(trees[0], Branch):
        return trees
    return [Branch(lengths[0] if at else 0, length) for lengths in trees for at, length in enumerate(lengths)]


def tree_layout(trees):
    return TreeLayout(PrefixTree(as_branches(trees)))


def dense_tree_attention(trees, q, k, v, options):
    """The reference for a TreeLayout: every score, under one mask that is built a token at a time."""
    mask, row, seen = torch.zeros(len(q), len(q), dtype=torch.bool), 0, []
    for shared, length in as_branches(trees):
        del seen[shared:]
        for _ in range(length):
            seen.append(row)
            mask[row, seen[-(options.window or len(seen)) :]] = True
            row += 1
    return masked_attention_reference(q, k, v, ~mask, options)


def tree_attention_and_reference(trees, sizes, options, has_sinks, dtype, device="cpu"):
    """The output and every gradient, from a TreeLayout and in float64. `sizes` has the heads of q, k and v."""
    torch.manual_seed(0)
    tokens, heads = sum(length for _, length in as_branches(trees)), sizes[0][0]
    *inputs, grad = ((1.5 * torch.randn(tokens, *size)).to(dtype) for size in (*sizes, (heads, sizes[2][1])))
    inputs += [(2 + torch.randn(heads)).to(dtype)] if has_sinks else []

    def side(attend, *place):
        leaves = [x.to(*place, copy=True).requires_grad_() for x in inputs]
        out = attend(*leaves[:3], options._replace(sinks=leaves[3] if has_sinks else None))
        return [out, *torch.autograd.grad(out, leaves, grad.to(*place))]

    found = side(functools.partial(tree_layout(trees).attend, 0), device, dtype)
    return found, side(functools.partial(dense_tree_attention, trees), torch.float64)
