"""Packs samples into micro-batches under a token budget. A prompt that samples share is stored once."""

import collections
from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from realsys.models.cuda.transfer import upload
from realsys.models.image_inputs import NO_IMAGES, ImageSpans
from realsys.rollout.episode import Sample
from realsys.training.shaping import Shaping
from realsys.training.tree_attention import TreeLayout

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
    def behaviour(self) -> list[float]:
        return masked(self.sample.logprobs, self.sample)

    @property
    def teacher(self) -> list[float]:
        return masked(self.sample.per_token["teacher_logprobs"], self.sample)

    @property
    def turns(self) -> list[int]:
        """For each token with a loss, the number of its turn in the episode."""
        return [turn for turn, length in enumerate(self.sample.turn_lengths, self.first_turn) for _ in range(length)]


@dataclass
class Tree:
    """A prompt and its completions. A completion's last token is only a target, so it is not in the input."""

    prompt: list[int]
    items: list[Item] = field(default_factory=list)

    @property
    def lengths(self) -> list[int]:
        return [len(self.prompt), *(len(item.sample.output_ids) - 1 for item in self.items)]


class MicroBatch:
    """Trees in one row of tokens. Their samples have one temperature, since the head's kernels take only one."""

    def __init__(self, trees: list[Tree], is_dummy: bool = False) -> None:
        self.is_dummy = is_dummy  # adds no gradient; keeps this rank in lockstep with ranks that have more batches
        self.trees = trees
        self.items = [item for tree in trees for item in tree.items]
        self.lengths = [item.length for item in self.items]
        self.temperature = self.items[0].temperature
        self.shaping: Shaping | None = None  # set if a sample was drawn with penalties, guidance or truncation
        # Log-probabilities from the step's no-grad passes, where it needs them.
        self.proximal: Scores | None = None
        self.reference: Tensor | None = None
        self.distilled: Tensor | None = None  # the advantages with the teacher's term, from the training pass
        # For each prompt or completion with images: those, its start and end in its sequence, and its start in the row.
        self.image_parts: list[tuple[ImageSpans, int, int, int]] = []
        self.ids: list[int] = []
        self.positions: list[int] = []
        # For each token with a loss: the index in the row that predicts it, and its id.
        self.sources: list[int] = []
        self.targets: list[int] = []
        self.layout = TreeLayout([tree.lengths for tree in trees])
        for tree in trees:
            self._append(tree.prompt, 0, tree.items[0].images)
            prompt_end = len(self.ids) - 1
            for item in tree.items:
                sample, inputs = item.sample, item.sample.output_ids[:-1]
                places = [prompt_end, *range(len(self.ids), len(self.ids) + len(inputs))]
                self.sources += masked(places, sample)
                self.targets += masked(sample.output_ids, sample)
                self._append(inputs, len(tree.prompt), item.images)

    def _append(self, ids: list[int], start: int, images: ImageSpans) -> None:
        if images.spans:
            self.image_parts.append((images, start, start + len(ids), len(self.ids)))
        self.ids += ids
        self.positions += images.positions(start, start + len(ids))

    def gather(self, name: PerToken, device: torch.device) -> Tensor:
        return upload([value for item in self.items for value in getattr(item, name)], device)

    def scatter(self, name: PerToken, values: Tensor) -> None:
        for item, part in zip(self.items, values.cpu().split(self.lengths), strict=True):
            setattr(item, name, part.tolist())


def dummy_batch() -> MicroBatch:
    return MicroBatch([Tree([0], [Item(Sample([0], [0], [1], [0.0], [0], "length"))])], is_dummy=True)


def masked(values: list, sample: Sample) -> list:
    return [value for value, counts in zip(values, sample.loss_mask, strict=True) if counts]


def pack(items: list[Item], budget: int) -> list[MicroBatch]:
    """First-fit-decreasing bin packing. A sample that alone exceeds the budget gets a micro-batch of its own."""
    by_temperature = collections.defaultdict(list)
    for item in items:
        by_temperature[item.temperature].append(item)
    return [batch for alike in by_temperature.values() for batch in _pack_alike(alike, budget)]


def _pack_alike(items: list[Item], budget: int) -> list[MicroBatch]:
    trees: list[Tree] = []
    sizes: list[int] = []
    growing: dict[Hashable, int] = {}  # a prompt's newest tree
    for item in items:
        ids = item.sample.prompt_ids  # samples from different versions may have routed one prompt differently
        images = tuple(span.digest for span in item.images.spans if span.start < len(ids))
        prompt = tuple(ids), images, tuple(item.sample.routing[: len(ids)])
        added, index = len(item.sample.output_ids) - 1, growing.get(prompt)
        if index is None or sizes[index] + added > budget:
            index = growing[prompt] = len(trees)
            trees.append(Tree(item.sample.prompt_ids))
            sizes.append(len(item.sample.prompt_ids))
        trees[index].items.append(item)
        sizes[index] += added
    return [MicroBatch([trees[index] for index in indices]) for indices in first_fit_decreasing(sizes, budget)]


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
