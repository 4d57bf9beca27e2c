"""A step's means per token. The sums stay on the device until the step's end, so that no pass waits for one."""

import collections

import torch
from torch import Tensor


class Tally:
    def __init__(self) -> None:
        self._sums: dict[str, list[Tensor]] = collections.defaultdict(list)
        self._counts = collections.Counter[str]()

    def add(self, values: dict[str, Tensor]) -> None:
        for name, value in values.items():
            self._sums[name].append(value.detach().sum())
            self._counts[name] += value.numel()

    def total(self, name: str) -> float:
        return sum(torch.stack(self._sums[name]).tolist())

    def means(self) -> dict[str, float]:
        return {name: self.total(name) / count for name, count in self._counts.items()}
