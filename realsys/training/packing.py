"""Packs samples into micro-batches under a token budget. Within one, a shared beginning is stored once.

A beginning that several micro-batches share becomes a trunk, which has a pass of its own (see trunks.py).
"""

import collections
import functools
import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor

from realsys.config.training import MOST_NESTED_TRUNKS
from realsys.models.cuda.transfer import upload
from realsys.models.image_inputs import NO_IMAGES, ImageSpans
from realsys.models.prefix_tree import Branch, PrefixTree
from realsys.rollout.episode import Sample
from realsys.training.shaping import Shaping
from realsys.training.tree_attention import TreeLayout
from realsys.training.trunks import TrunkLayout, TrunkOutputs

# A trunk's saving counts no more repeats than this. So a few tokens that all samples share don't get a pass of their
# own, and are left to the longer trunks that follow them.
_MOST_REPEATS = 8

PerToken = Literal[
    "behaviour", "teacher", "advantages", "shares", "entropy", "proximal", "rewards", "values", "returns"
]


class Scores(NamedTuple):
    """A value for each token with a loss. The last two are from the full softmax, without penalties or truncation."""

    logprobs: Tensor  # under the sampling distribution
    entropy: Tensor
    unshaped_logprobs: Tensor


@dataclass
class Item:
    """A sample in a step. Each list has an entry for every token with a loss, or is empty while it is not needed."""

    sample: Sample
    images: ImageSpans = NO_IMAGES
    temperature: float = 1.0  # of its source
    first_turn: int = 0  # the turns in the episode's earlier samples
    extras: dict[str, str] = field(default_factory=dict)  # as JSON: what a user's function names of its episode
    advantages: list[float] = field(default_factory=list)
    shares: list[float] = field(default_factory=list)  # each token's weight in its episode's mean loss
    entropy: list[float] = field(default_factory=list)  # this and the next are for a user's advantage
    proximal: list[float] = field(default_factory=list)
    rewards: list[float] = field(default_factory=list)  # for PPO: the KL term
    values: list[float] = field(default_factory=list)
    returns: list[float] = field(default_factory=list)

    @property
    def length(self) -> int:
        return sum(map(bool, self.sample.loss_mask))

    @property
    def inputs(self) -> list[int]:
        """The last token is only a target, so it is not among them."""
        return self.sample.prompt_ids + self.sample.output_ids[:-1]

    @property
    def behaviour(self) -> list[float]:
        return masked(self.sample.logprobs, self.sample)

    @property
    def teacher(self) -> list[float]:
        return masked(self.sample.per_token["teacher_logprobs"], self.sample)

    @property
    def turns(self) -> list[int]:
        """For each token with a loss, the number of its turn in the episode."""
        return [turn for turn, length in enumerate(self.sample.turn_lengths, self.first_turn) for _ in range(length)]


class PackedRow:
    """The tokens of one forward pass. Each item has a branch, and all continue the `trunks`, which have `past` tokens.

    The tree's rows are the trunks' tokens, and then `ids`.
    """

    outputs: TrunkOutputs | None = None

    def __init__(self, items: list[Item], branches: list[Branch], trunks: tuple["Trunk", ...]) -> None:
        self.items, self.branches, self.trunks, self.past = items, branches, trunks, branches[0].shared
        self.tree = PrefixTree([Branch(0, self.past), *branches] if trunks else branches)
        tree = TreeLayout(self.tree, self.past)
        self.layout: TreeLayout | TrunkLayout = tree
        if trunks or self.outputs:
            self.layout = TrunkLayout(tree, [trunk.outputs for trunk in trunks], self.outputs)
        # For each branch with images: those, its start and end in its sequence, and its start in the row.
        self.image_parts: list[tuple[ImageSpans, int, int, int]] = []
        self.ids: list[int] = []
        self.positions: list[int] = []
        self.own_sources: list[int] = []  # for each token with a loss that one of `ids` predicts, the index of that one
        for item, (shared, length) in zip(items, branches, strict=True):
            if item.images.spans:
                self.image_parts.append((item.images, shared, shared + length, len(self.ids)))
            self.ids += item.inputs[shared : shared + length]
            self.positions += item.images.positions(shared, shared + length)


class Trunk(PackedRow):
    """A part of `item` that all samples of several micro-batches have too. They hold the losses of its tokens."""

    outputs: TrunkOutputs

    def __init__(self, item: Item, branch: Branch, trunks: tuple["Trunk", ...]) -> None:
        self.outputs = TrunkOutputs()
        super().__init__([item], [branch], trunks)


class MicroBatch(PackedRow):
    """Samples as a prefix tree, in one row of tokens. They have one temperature, since the head's kernels take one."""

    def __init__(
        self, items: list[Item], branches: list[Branch], trunks: tuple[Trunk, ...] = (), is_dummy: bool = False
    ) -> None:
        super().__init__(items, branches, trunks)
        self.is_dummy = is_dummy  # adds no gradient; keeps this rank in lockstep with ranks that have more batches
        self.lengths = [item.length for item in self.items]
        self.temperature = self.items[0].temperature
        self.shaping: Shaping | None = None  # set if a sample was drawn with penalties, guidance or truncation
        # Log-probabilities from the step's no-grad passes, where it needs them.
        self.proximal: Scores | None = None
        self.reference: Tensor | None = None
        self.distilled: Tensor | None = None  # the advantages with the teacher's term, from the training pass
        # For each token with a loss: the tree's row that predicts it, and its id.
        self.sources: list[int] = []
        self.targets: list[int] = []
        for index, item in enumerate(items, 1 if trunks else 0):
            self.sources += masked(self.tree.rows_of(index)[len(item.sample.prompt_ids) - 1 :], item.sample)
            self.targets += masked(item.sample.output_ids, item.sample)
        for row in (*trunks, self):
            row.own_sources += [at - row.past for at in self.sources if row.past <= at < row.tree.size]

    @functools.cached_property
    def distinct(self) -> tuple[list[int], list[int], list[int]]:
        """`sources` and `targets` without repeated pairs, and for each token with a loss the index of its pair."""
        pairs: dict[tuple[int, int], int] = {}
        indices = [pairs.setdefault(pair, len(pairs)) for pair in zip(self.sources, self.targets, strict=True)]
        return [source for source, _ in pairs], [target for _, target in pairs], indices

    def gather(self, name: PerToken, device: torch.device) -> Tensor:
        return upload([value for item in self.items for value in getattr(item, name)], device)

    def scatter(self, name: PerToken, values: Tensor) -> None:
        for item, part in zip(self.items, values.cpu().split(self.lengths), strict=True):
            setattr(item, name, part.tolist())


def dummy_batch() -> MicroBatch:
    return MicroBatch([Item(Sample([0], [0], [1], [0.0], [0], "length"))], [Branch(0, 1)], is_dummy=True)


def masked(values: list, sample: Sample) -> list:
    return [value for value, counts in zip(values, sample.loss_mask, strict=True) if counts]


def pack(
    items: list[Item], budget: int, fork_every: int = 1, trunk_tokens: int = 0, least_saving: int = 1
) -> list[MicroBatch]:
    """A micro-batch and its trunks fit the budget together. A sample that alone exceeds it has its own micro-batch.

    Samples part ways only at the end of their prompt, or a multiple of `fork_every` tokens after that or their start.
    A micro-batch's trunks have at most `trunk_tokens` together. Each saves at least `least_saving` tokens.
    """
    by_temperature, labels = collections.defaultdict(list), {(b"", ""): 0}
    for item in items:
        by_temperature[item.temperature].append(_Keyed(item, _tokens(item, labels)))

    def under(trunks: tuple[Trunk, ...], samples: list[_Keyed]) -> Iterator[MicroBatch]:
        past = sum(len(trunk.ids) for trunk in trunks)
        if past < trunk_tokens and len(trunks) < MOST_NESTED_TRUNKS:
            found = _find_trunks(_branches(samples, fork_every, past), budget, trunk_tokens, least_saving)
            for run, branch in found:
                trunk = Trunk(samples[run.start].item, branch, trunks)
                yield from under((*trunks, trunk), samples[run.start : run.stop])
            taken = {at for run, _ in found for at in run}
            if not (samples := [each for at, each in enumerate(samples) if at not in taken]):
                return
        after_trunks = [Branch(shared - past, length) for shared, length in _branches(samples, fork_every, past)]
        runs, sizes = _cut(after_trunks, budget - past)
        for indices in first_fit_decreasing(sizes, budget - past):
            members = [samples[at] for index in sorted(indices) for at in runs[index]]
            yield MicroBatch([each.item for each in members], _branches(members, fork_every, past), trunks)

    batches: list[MicroBatch] = []
    for alike in by_temperature.values():
        alike.sort(key=lambda each: each.tokens.tobytes())  # which puts those with a common beginning side by side
        batches += under((), alike)
    return batches


class _Keyed(NamedTuple):
    item: Item
    tokens: np.ndarray  # a number for each input token, which is equal only where the token is computed alike


def _tokens(item: Item, labels: dict[Any, int]) -> np.ndarray:
    """Equal ids differ if they stand for different images, or were routed to different experts."""
    tokens = np.array(item.inputs, np.int64)
    if item.sample.routing or item.images.spans:
        digests = [""] * len(tokens)
        for span in item.images.spans:
            digests[span.start : span.end] = [span.digest] * (span.end - span.start)
        routing = itertools.chain(item.sample.routing, itertools.repeat(b""))
        kinds = itertools.islice(zip(routing, digests, strict=False), len(tokens))
        tokens |= np.array([labels.setdefault(kind, len(labels)) for kind in kinds], np.int64) << 32
    return tokens


def _branches(samples: list[_Keyed], fork_every: int, past: int) -> list[Branch]:
    """The first `past` tokens of all samples are in trunks."""
    branches = [Branch(past, len(samples[0].tokens) - past)]
    for (_, before), (item, tokens) in itertools.pairwise(samples):
        shortest, prompt = min(len(before), len(tokens)), len(item.sample.prompt_ids)
        shared = int(np.append(before[:shortest] != tokens[:shortest], True).argmax())
        shared -= (shared - prompt if shared >= prompt else shared) % fork_every
        branches.append(Branch(shared, len(tokens) - shared))
    return branches


def _cut(branches: list[Branch], budget: int) -> tuple[list[range], list[int]]:
    """Cut the samples into runs that fit the budget, so that the fewest tokens are repeated. Also returns their sizes.

    A run repeats what its first sample shares with the one before. This is dynamic programming over a sliding window.
    """
    added = [0, *itertools.accumulate(branch.length for branch in branches)]

    def size(run: range) -> int:
        return branches[run.start].shared + added[run.stop] - added[run.start]

    repeated, last_start = 0, []  # for the samples so far: the least cost, and for each where its run then starts
    starts = collections.deque[tuple[int, int]]()  # the cost with a run that starts at a sample, and that sample
    for at, branch in enumerate(branches):
        while starts and starts[-1][0] >= repeated + branch.shared:
            starts.pop()
        starts.append((repeated + branch.shared, at))
        while len(starts) > 1 and size(range(starts[0][1], at + 1)) > budget:
            starts.popleft()
        repeated = starts[0][0]
        last_start.append(starts[0][1])
    runs = [range(last_start[-1], len(branches))]
    while end := runs[-1].start:
        runs.append(range(last_start[end - 1], end))
    return runs[::-1], list(map(size, reversed(runs)))


def _find_trunks(
    branches: list[Branch], budget: int, trunk_tokens: int, least_saving: int
) -> list[tuple[range, Branch]]:
    """The widest runs of samples whose micro-batches would repeat `least_saving` tokens, and what each run shares.

    A trunk leaves each sample its last token, so that no micro-batch is empty.
    """
    past, lengths = branches[0].shared, list(map(sum, branches))
    added = [0, *itertools.accumulate(branch.length for branch in branches)]

    def saving(run: range, end: int) -> int:
        """What a trunk up to `end` saves at least, by the fewest micro-batches that could hold the rest."""
        rest = branches[run.start].shared + added[run.stop] - added[run.start] - end
        count = min(len(run), math.ceil(rest / (budget - end))) if end < budget else len(run)
        return (end - past) * min(count - 1, _MOST_REPEATS)

    found: list[tuple[range, Branch]] = []
    unfinished = [(0, past)]  # runs within runs: the first sample of each, and the tokens that its samples share
    for stop in range(1, len(branches) + 1):
        start, shared = stop - 1, past
        if stop < len(branches):
            shared = min(branches[stop].shared, lengths[stop - 1] - 1, lengths[stop] - 1, trunk_tokens)
        while unfinished[-1][1] > shared:
            start, end = unfinished.pop()
            if saving(run := range(start, stop), end) >= least_saving:
                while found and found[-1][0].start >= start:
                    found.pop()
                found.append((run, Branch(past, end - past)))
        if unfinished[-1][1] < shared:
            unfinished.append((start, shared))
    return found


def first_fit_decreasing(sizes: list[int], budget: int) -> list[list[int]]:
    """The indices in each bin. A segment tree finds the first bin with room, where a scan would be quadratic."""
    bins: list[list[int]] = []
    leaves = 1 << len(sizes).bit_length()
    room = [budget] * (2 * leaves)  # the most free space in any bin under a node; its children are 2n and 2n + 1
    for index in sorted(range(len(sizes)), key=lambda index: -sizes[index]):
        size = sizes[index]
        node = 1 if size <= budget else leaves + len(bins)
        while node < leaves:
            node = 2 * node if size <= room[2 * node] else 2 * node + 1
        if node - leaves == len(bins):
            bins.append([])
        bins[node - leaves].append(index)
        room[node] -= size
        while node := node // 2:
            room[node] = max(room[2 * node], room[2 * node + 1])
    return bins
