"""One tensor-parallel rank's shards of the weights. No rank ever holds the other ranks' shards."""

import functools
import mmap
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from realsys.models.cuda.streams import hand_over, side_stream
from realsys.models.deferred import DeferredWeights, RowReader, defer_weights
from realsys.models.loading import load_model
from realsys.serving.engine.model_version import PooledVersion, SkeletonPool
from realsys.serving.engine.sleep import release_memory
from realsys.serving.engine.split import Split
from realsys.serving.engine.weights import InPlaceWeights, Prepared, SwappedWeights, WeightStore
from realsys.weights.shards import BLOCK_BYTES, Piece

WINDOWS = 5  # of shared memory, through which a version passes. One is for whole blocks, and the others for deltas
WINDOW_BYTES = BLOCK_BYTES


def load_for_sharding(folder: str, dtype: torch.dtype, device: torch.device) -> tuple[Any, DeferredWeights | None]:
    """The model with stand-ins for its matrices, if its files can be sliced. Otherwise all of it, on the host."""
    if Path(folder, "config.json").is_file() and (deferred := defer_weights(folder, folder, dtype, device)):
        return deferred.model, deferred
    return load_model(folder, dtype, torch.device("cpu")), None


def map_windows(descriptor: int) -> tuple[Tensor, ...]:
    memory = mmap.mmap(descriptor, WINDOWS * WINDOW_BYTES)
    return torch.frombuffer(memory, dtype=torch.uint8).split(WINDOW_BYTES)


class RankWeights:
    """Replaces the parameters of `model` by this rank's shards. `store` then holds them as a lone server's would.

    A new version has a number, and is staged piece by piece. A window has pieces of whole tensors, one after the other,
    and each rank copies its own part of them. `write`, `read` and `prepare` may run beside the forward passes.
    """

    windows: tuple[Tensor, ...]

    def __init__(
        self, model: Any, deferred: DeferredWeights | None, split: Split, rank: int, device: torch.device
    ) -> None:
        self._split, self._rank, self._device = split, rank, device
        self._parameters: dict[str, Tensor] = dict(model.named_parameters())
        self._staged: dict[int, dict[str, Tensor]] = {}
        self._prepared: dict[int, Prepared] = {}
        readers = deferred.take_readers() if deferred else {}
        for name, parameter in self._parameters.items():
            parameter.data = self._load(name, parameter, readers.get(name))
        release_memory()
        split.add_all_reduce_hooks(model)
        self.skeletons: SkeletonPool | None = None
        self.store: WeightStore
        if device.type == "cuda":
            self.store = InPlaceWeights(model, device, fixed_address=False)
        else:
            self.skeletons, first = SkeletonPool(model), PooledVersion(SkeletonPool(model), {})
            self.store = SwappedWeights(model, first, functools.partial(PooledVersion, self.skeletons))

    def write(self, number: int, window: int, pieces: list[Piece]) -> None:
        """Copy from the window into a staged version."""
        staged = self._staged.setdefault(number, {})
        with side_stream(self._device):
            for name, start, whole in self._in_window(window, pieces):
                if self._split.holds(name, self._rank):
                    if name not in staged:  # while the server sleeps, this is on the host
                        staged[name] = torch.empty_like(self._parameters[name], requires_grad=False)
                    for theirs, ours in self._split.overlaps(name, self._rank, whole, start, staged[name]):
                        ours.copy_(theirs)

    def read(self, number: int | None, window: int, pieces: list[Piece]) -> None:
        """Copy into the window from a staged version, or with None from the one that serves."""
        tensors = self._parameters if number is None else self._staged[number]
        with side_stream(self._device):
            for name, start, whole in self._in_window(window, pieces):
                if not self._rank or self._split.is_sharded(name):
                    for theirs, ours in self._split.overlaps(name, self._rank, whole, start, tensors[name].detach()):
                        theirs.copy_(ours)

    def prepare(self, number: int) -> None:
        hand_over((staged := self._staged.pop(number, {})).values())
        self._prepared[number] = self.store.prepare(staged)

    def drop(self, numbers: list[int]) -> None:
        for number in numbers:
            self._staged.pop(number, None)
            self._prepared.pop(number, None)

    def swap(self, number: int) -> None:
        self.store.swap(self._prepared.pop(number))

    def offload(self) -> None:
        self.store.offload()

    def reload(self) -> None:
        self.store.reload()

    def _in_window(self, window: int, pieces: list[Piece]) -> list[tuple[str, int, Tensor]]:
        found, data = [], self.windows[window]
        for name, start, stop in pieces:
            dtype = self._parameters[name].dtype
            found.append((name, start, data[: (size := (stop - start) * dtype.itemsize)].view(dtype)))
            data = data[size:]
        return found

    def _load(self, name: str, parameter: Tensor, read_rows: RowReader | None) -> Tensor:
        """The shard, on the host. With `read_rows`, the parameter has no values."""
        split, rank, whole = self._split, self._rank, self._split.whole[name]
        shard = torch.empty(split.shard_shape(name, rank), dtype=whole.dtype, device="cpu")
        if not split.holds(name, rank):
            return shard.zero_()
        if not read_rows:
            for theirs, ours in split.overlaps(name, rank, parameter.detach().reshape(-1), 0, shard):
                ours.copy_(theirs)
            return shard
        slab = torch.empty_like(whole[: max(1, WINDOW_BYTES // whole[0].nbytes)], device="cpu")
        for first in range(0, len(whole), len(slab)):
            rows = slab[: len(whole) - first]
            if pairs := list(split.overlaps(name, rank, rows.view(-1), first * whole[0].numel(), shard)):
                read_rows(first, rows)
                for theirs, ours in pairs:
                    ours.copy_(theirs)
        return shard
