"""Micro-batches under a token budget, in which samples that share a prompt have it once."""

from dataclasses import dataclass, field
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from realsys.models.cuda.transfer import upload
from realsys.models.vision import Images
from realsys.rollout.episode import Sample
from realsys.training.shaping import Shaping
from realsys.training.tree_attention import TreeLayout

PerToken = Literal["behaviour", "advantages", "shares", "rewards", "values", "returns"]


class Scores(NamedTuple):
    """Of a micro-batch's tokens that have a loss. The last two are of the model's whole distribution."""

    logprobs: Tensor  # under the distribution that sampled
    entropy: Tensor
    unshaped_logprobs: Tensor


@dataclass(frozen=True, eq=False)
class ImageFeatures:
    """A prompt's images: their pixels, or the features that a frozen vision tower has made of them."""

    content: Images | Tensor


@dataclass
class Item:
    """A sample in a step. Each list has an entry for every token with a loss, or is empty while it is not needed."""

    sample: Sample
    seen: ImageFeatures | None = None
    advantages: list[float] = field(default_factory=list)
    shares: list[float] = field(default_factory=list)  # of its episode's loss
    rewards: list[float] = field(default_factory=list)  # for PPO: the KL term
    values: list[float] = field(default_factory=list)
    returns: list[float] = field(default_factory=list)

    @property
    def length(self) -> int:
        return sum(map(bool, self.sample.loss_mask))

    @property
    def behaviour(self) -> list[float]:
        return masked(self.sample.logprobs, self.sample)


@dataclass
class Tree:
    """A prompt and its completions. A completion's last token is predicted but not read, so it takes no place."""

    prompt: list[int]
    items: list[Item] = field(default_factory=list)

    @property
    def lengths(self) -> list[int]:
        return [len(self.prompt), *(len(item.sample.output_ids) - 1 for item in self.items)]


class MicroBatch:
    """Trees in one row of tokens."""

    def __init__(self, trees: list[Tree], is_dummy: bool = False) -> None:
        self.is_dummy = is_dummy  # it counts for nothing, and only keeps a rank in step with those that have more
        self.items = [item for tree in trees for item in tree.items]
        self.lengths = [item.length for item in self.items]
        self.shaping: Shaping | None = None  # if a sample was drawn from more than the softmax at a temperature
        # Log-probabilities, where the step needs a pass of their own for them.
        self.proximal: Scores | None = None
        self.reference: Tensor | None = None
        self.image_spans: list[
            tuple[int, list[int], ImageFeatures]
        ] = []  # each prompt with images, and where it starts
        self.ids: list[int] = []
        self.positions: list[int] = []
        # For each token with a loss: the place in the row that predicts it, and its id.
        self.sources: list[int] = []
        self.targets: list[int] = []
        self.layout = TreeLayout([tree.lengths for tree in trees])
        for tree in trees:
            if seen := tree.items[0].seen:
                self.image_spans.append((len(self.ids), tree.prompt, seen))
            self.ids += tree.prompt
            self.positions += range(len(tree.prompt))
            prompt_end = len(self.ids) - 1
            for sample in (item.sample for item in tree.items):
                read = sample.output_ids[:-1]
                places = [prompt_end, *range(len(self.ids), len(self.ids) + len(read))]
                self.sources += masked(places, sample)
                self.targets += masked(sample.output_ids, sample)
                self.ids += read
                self.positions += range(len(tree.prompt), len(tree.prompt) + len(read))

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
    """As few micro-batches as first fit finds. A sample that is over the budget by itself gets one of its own."""
    trees: list[Tree] = []
    sizes: list[int] = []
    growing: dict[tuple[tuple[int, ...], ImageFeatures | None], int] = {}  # a prompt's newest tree
    for item in items:
        prompt = tuple(item.sample.prompt_ids), item.seen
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
    room = [budget] * (2 * leaves)  # the most in any bin below a node, whose children are 2 * node and the next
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
