"""Micro-batches under a token budget, in which samples that share a prompt have it once."""

from dataclasses import dataclass, field

from realsys.rollout.episode import Sample
from realsys.training.layout import TreeLayout


@dataclass
class Item:
    sample: Sample
    advantage: float = 0.0


@dataclass
class Tree:
    """A prompt and its completions. A completion's last token is predicted but not read, so it takes no place."""

    prompt: list[int]
    items: list[Item] = field(default_factory=list)

    @property
    def lengths(self) -> list[int]:
        return [len(self.prompt), *(len(item.sample.output_ids) - 1 for item in self.items)]


class Pack:
    """Trees in one row of tokens."""

    def __init__(self, trees: list[Tree]) -> None:
        self.items = [item for tree in trees for item in tree.items]
        self.ids: list[int] = []
        self.positions: list[int] = []
        # For each token with a loss: the place in the row that predicts it, and its id.
        self.sources: list[int] = []
        self.targets: list[int] = []
        self.layout = TreeLayout([tree.lengths for tree in trees])
        for tree in trees:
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


def masked(values: list, sample: Sample) -> list:
    return [value for value, counts in zip(values, sample.loss_mask, strict=True) if counts]


def pack(items: list[Item], budget: int) -> list[Pack]:
    """As few micro-batches as first fit finds. A sample that is over the budget by itself gets one of its own."""
    trees: list[Tree] = []
    growing: dict[tuple[int, ...], Tree] = {}
    for item in items:
        prompt = tuple(item.sample.prompt_ids)
        if prompt not in growing or sum(growing[prompt].lengths) + len(item.sample.output_ids) - 1 > budget:
            trees.append(Tree(item.sample.prompt_ids))
            growing[prompt] = trees[-1]
        growing[prompt].items.append(item)
    bins: list[list[Tree]] = []
    room: list[int] = []
    for tree in sorted(trees, key=lambda tree: -sum(tree.lengths)):
        size = sum(tree.lengths)
        index = next((index for index, free in enumerate(room) if size <= free), len(bins))
        if index == len(bins):
            bins.append([])
            room.append(budget)
        bins[index].append(tree)
        room[index] -= size
    return [Pack(trees) for trees in bins]
