"""Per-token metrics of a step. Their sums stay on the device until the step ends, so no pass waits for the GPU."""

import collections

import torch
from torch import Tensor

from realsys.distributed import ProcessGroup


class MetricAccumulator:
    def __init__(self) -> None:
        self._sums: dict[str, list[Tensor]] = collections.defaultdict(list)
        self._counts = collections.Counter[str]()

    def add(self, values: dict[str, Tensor]) -> None:
        for name, value in values.items():
            self._sums[name].append(value.detach().sum())
            self._counts[name] += value.numel()

    def totals(self, process_group: ProcessGroup) -> tuple[dict[str, float], dict[str, int]]:
        """The sums and the counts, over all ranks."""
        own = {name: [sum(torch.stack(each).tolist()), self._counts[name]] for name, each in self._sums.items()}
        sums, counts = collections.defaultdict[str, float](float), collections.Counter[str]()
        for name, (total, count) in (item for found in process_group.all_gather(own) for item in found.items()):
            sums[name] += total
            counts[name] += count
        return sums, counts
