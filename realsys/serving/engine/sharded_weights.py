"""A tensor-parallel server's weights, as rank 0 sees them. A version passes through the host a piece at a time."""

import collections
import contextlib
import itertools
import queue
import threading
import weakref
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from realsys.distributed import GlooGroup, Leader
from realsys.errors import RealsysError
from realsys.protocol import Shard
from realsys.serving.engine.model_version import ModelVersion
from realsys.serving.engine.rank_weights import WINDOW_BYTES, WINDOWS, RankWeights
from realsys.serving.engine.split import Split
from realsys.serving.engine.weights import Prepared
from realsys.weights.assembler import Assembler
from realsys.weights.checksum import Checksum
from realsys.weights.delta import Delta, decode_delta
from realsys.weights.shards import CHUNK_BYTES, INTEGERS, Block, Piece, ShardLayout


def lost(error: RuntimeError | str) -> RealsysError:
    """The ranks can't recover from this, so it is not a RuntimeError, which would fail only one request."""
    return RealsysError(f"the server's tensor-parallel ranks can't go on together: {error}")


class ShardedWeights:
    """A `WeightStore` whose calls every rank repeats on its `RankWeights`. Each returns when all ranks are done.

    `in_order` is the group of the forward passes, and `beside` one for the calls that go on beside them.
    `lead` wraps rank 0's model, so that the other ranks repeat its passes. `check` raises if one of them has died.
    """

    def __init__(
        self,
        own: RankWeights,
        split: Split,
        in_order: GlooGroup,
        beside: GlooGroup,
        lead: Callable[[ModelVersion], ModelVersion],
        check: Callable[[], None],
    ) -> None:
        self.own, self.split, self._lead, self._check = own, split, lead, check
        self._in_order, self._beside = in_order, beside
        self._calling, self._numbers = threading.Lock(), itertools.count()
        self._unused = collections.deque[int]()  # staged versions that the ranks can free
        self._free_windows = queue.SimpleQueue[int]()
        for window in range(WINDOWS):
            self._free_windows.put(window)

    @property
    def model_version(self) -> ModelVersion | None:
        return (own := self.own.store.model_version) and self._lead(own)

    def stage(self) -> "ShardedVersion":
        version = ShardedVersion(self, number := next(self._numbers))
        weakref.finalize(version, self._unused.append, number)
        return version

    def serving(self) -> "ShardedVersion":
        return ShardedVersion(self, None)

    def prepare(self, tensors: Mapping[str, Tensor]) -> Prepared:
        if not isinstance(version := tensors, ShardedVersion):
            version = self.stage()
            for name, tensor in tensors.items():
                version[name] = tensor
        self.call(RankWeights.prepare, version.number)
        return Prepared(version)

    def swap(self, new: Prepared) -> None:
        assert isinstance(new.tensors, ShardedVersion)
        self._call(self._in_order, RankWeights.swap, new.tensors.number)

    def offload(self) -> None:
        self._call(self._in_order, RankWeights.offload)

    def reload(self) -> None:
        self._call(self._in_order, RankWeights.reload)

    def call(self, method: Callable[..., None], *args: Any) -> None:
        """Any thread may stage a version through this."""
        with self._calling:
            if unused := [self._unused.popleft() for _ in range(len(self._unused))]:
                self._call(self._beside, RankWeights.drop, unused)
            self._call(self._beside, method, *args)

    @contextlib.contextmanager
    def window(self) -> Iterator[int]:
        window = self._free_windows.get()
        try:
            yield window
        finally:
            self._free_windows.put(window)

    def _call(self, group: GlooGroup, method: Callable[..., None], *args: Any) -> None:
        self._with_followers(Leader(group).send, WeightCalls.call_weights, method.__name__, *args)
        try:
            method(self.own, *args)
        finally:
            self._with_followers(group.gather, None)

    def _with_followers(self, collective: Callable[..., Any], *args: Any) -> None:
        self._check()
        try:
            collective(*args)
        except RuntimeError as error:
            raise lost(error) from None


class WeightCalls:
    """The other ranks' side of `ShardedWeights`, in one of its groups."""

    def __init__(self, own: RankWeights, group: GlooGroup) -> None:
        self._own, self._group = own, group

    def call_weights(self, method: str, *args: Any) -> None:
        getattr(self._own, method)(*args)
        self._group.gather(None)


class ShardedVersion(Mapping[str, Tensor]):
    """The tensors of a staged version, or of the one that serves. Setting one scatters it, and getting gathers it."""

    def __init__(self, weights: ShardedWeights, number: int | None) -> None:
        self.weights, self.number, self._whole = weights, number, weights.split.whole
        self._names = dict.fromkeys(self._whole if number is None else ())

    def __contains__(self, name: object) -> bool:
        return name in self._names

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)

    def __getitem__(self, name: str) -> Tensor:
        if name not in self._names:
            raise KeyError(name)
        tensor = torch.empty_like(self._whole[name], device="cpu")
        with self.weights.window() as window:
            for piece, part, shared in self._parts(name, tensor, window):
                self.read(window, [piece])
                part.copy_(shared)
        return tensor

    def __setitem__(self, name: str, tensor: Tensor) -> None:
        with self.weights.window() as window:
            for piece, part, shared in self._parts(name, tensor.detach(), window):
                shared.copy_(part)
                self.write(window, [piece])

    def read(self, window: int, pieces: list[Piece]) -> None:
        self.weights.call(RankWeights.read, self.number, window, pieces)

    def write(self, window: int, pieces: list[Piece]) -> None:
        self.weights.call(RankWeights.write, self.number, window, pieces)
        self._names.update(dict.fromkeys(name for name, _, _ in pieces))

    def _parts(self, name: str, tensor: Tensor, window: int) -> Iterator[tuple[Piece, Tensor, Tensor]]:
        """Each part of the tensor that fits the window, with its place there."""
        shared, start = self.weights.own.windows[window].view(self._whole[name].dtype), 0
        for part in tensor.reshape(-1).split(WINDOW_BYTES // shared.itemsize):
            yield (name, start, start + len(part)), part, shared[: len(part)]
            start += len(part)


class ScatteringAssembler(Assembler):
    """Puts each block together in a window, from which the ranks take it into `version`. `tensors` stays empty."""

    def __init__(
        self, version: ShardedVersion, layout: ShardLayout, shards: list[Shard], current: Mapping[str, Tensor]
    ) -> None:
        super().__init__(layout, shards, current)
        self.tensors, self._new, self._old = {}, version, version.weights.serving()
        # A fetcher that fails leaves `chunks` suspended, so its window is held here.
        self._held = contextlib.ExitStack()
        self._window = self._held.enter_context(version.weights.window())

    def chunks(self, block: Block) -> Iterator[np.ndarray]:
        checksum = Checksum()
        for part in self._data(self._window, block).split(CHUNK_BYTES):
            yield (chunk := part.numpy())
            checksum.update(chunk.data)
        self._new.write(self._window, block.pieces)
        self._digests[block.shard, block.number] = checksum.digest()

    def close(self) -> None:
        super().close()
        self._held.close()

    def _patch_in_thread(self, block: Block, delta: Delta) -> bytes:
        indices, steps = decode_delta(delta, block.length, block.width)
        with self._new.weights.window() as window:
            self._old.read(window, block.pieces)
            bits = self._data(window, block).view(INTEGERS[block.width]).numpy()
            bits[indices] += steps
            self._new.write(window, block.pieces)
            return Checksum(bits.data).digest()

    def _finish_patch(self, block: Block, result: bytes) -> None:
        self._digests[block.shard, block.number] = result

    def _data(self, window: int, block: Block) -> Tensor:
        return self._new.weights.own.windows[window][: block.size]
