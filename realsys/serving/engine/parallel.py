"""Tensor parallelism. The engine's process is rank 0, which alone schedules, samples and takes weight updates.

The followers are its child processes. They repeat each forward pass on their shards of the weights and the KV cache.
"""

import collections
import itertools
import socket
import threading
import weakref
from collections.abc import Callable, Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from realsys.data.serialization import frame, receive_blocking
from realsys.distributed import Leader, init_process_groups
from realsys.errors import ConfigError, RealsysError
from realsys.launch.local import Process, spawn_module
from realsys.launch.resources import thread_budget
from realsys.models.attention import FastPath, Indices, KVShape, Layout, PlainPath
from realsys.models.image_inputs import ImageRows, to_message
from realsys.serving.engine.follower import HOST, PASS_SECONDS, TensorParallelFollower
from realsys.serving.engine.kv_cache import KVCache
from realsys.serving.engine.model_version import PooledVersion, SkeletonPool
from realsys.serving.engine.paged_layout import PagedLayout
from realsys.serving.engine.split import Split
from realsys.weights.transports.process_group import host_store


class TensorParallelRanks:
    """The full `model` stays on the CPU, where updates are checked. `first` is the index of the first device.

    `recipe` is what `realsys.serving.engine.follower` needs to make the same model.
    """

    def __init__(self, model: Any, size: int, device: torch.device, first: int, recipe: dict[str, Any]) -> None:
        if device.type == "cuda" and torch.cuda.device_count() < size:
            raise ConfigError(f"tensor_parallel is {size}, and the server has {torch.cuda.device_count()} GPUs")
        recipe = recipe | {"dtype": str(model.dtype).removeprefix("torch.")}
        self.size, self.device, self.split = size, device, Split(model, size)
        self.edits: list[tuple[str, Any]] = []  # changes to the KV cache since the last forward pass
        self.unused_versions = collections.deque[int]()  # model versions that the followers can free
        self._sending, self._numbers = threading.Lock(), itertools.count()
        self._store = host_store(HOST, 0, size, PASS_SECONDS)
        self._children: list[Process] = []
        self._channels: list[socket.socket] = []
        env = thread_budget(torch.get_num_threads())
        for rank in range(1, size):
            # A follower prints to stderr, since `realsys serve` keeps stdout for its URL.
            child, channel = spawn_module("realsys.serving.engine.follower_process", env, stdout=2)
            self._children.append(child)
            self._channels.append(channel)
            own = {"rank": rank, "size": size, "port": self._store.port, "device": first + rank}
            channel.sendall(frame(recipe | own))

    def start(self, model: Any, path: FastPath | PlainPath) -> FastPath:
        """Call this with what `use_fast_path` returned. Waits for the followers, and returns one rank's shapes."""
        if isinstance(path, PlainPath):
            raise ConfigError(
                f"tensor_parallel: {type(model).__name__} takes the plain path, which uses one device, "
                f"because {path.reason}"
            )
        if path.states:
            raise ConfigError(
                f"tensor_parallel: {type(model).__name__} has recurrent layers, which this server can't divide. "
                "Set it to 1 and use more servers, or use the backend vllm or sglang"
            )
        path = path._replace(kv=self.split.kv_shape(path.kv))
        for rank, (child, channel) in enumerate(zip(self._children, self._channels, strict=True), 1):
            if not receive_blocking(channel):
                raise RealsysError(f"tensor-parallel rank {rank} ended with code {child.kill()} as it started")
        calls, self._weight_group = init_process_groups(self._store, 0, self.size, HOST, self.device, PASS_SECONDS)
        self._leader = Leader(calls)
        self.skeletons = SkeletonPool(model, self.device, self.split.add_all_reduce_hooks)
        return path

    def watch(self, wake: Callable[[], None]) -> None:
        """Call `wake` when a follower exits. An idle server would otherwise not notice."""
        for child in self._children:
            child.exited.add_done_callback(lambda _: wake())

    def check(self) -> None:
        for rank, child in enumerate(self._children, 1):
            if child.exited.done():
                code = child.exited.result()
                raise _lost(f"rank {rank} " + (f"was killed by signal {-code}" if code < 0 else f"exited with {code}"))

    def model_version(self, weights: Mapping[str, Tensor]) -> PooledVersion:
        """Send each follower its shards of `weights`. Safe in any thread, and forward passes go on meanwhile."""
        full = {name: weights.get(name, own).detach().cpu() for name, own in self.skeletons.model.named_parameters()}
        with self._sending:
            try:
                number = next(self._numbers)
                Leader(self._weight_group).send(TensorParallelFollower.receive_version, number)
                for name, rank in itertools.product(self.split.shared, range(1, self.size)):
                    self._weight_group.send(self.split.shard(name, full[name], rank), rank)
                self._weight_group.gather(None)
            except RuntimeError as error:
                raise _lost(error) from None
        return _LeaderVersion(self, number, full)

    def cache(self, shape: KVShape, blocks: int, dtype: torch.dtype) -> KVCache:
        self.call_followers(TensorParallelFollower.allocate_cache, blocks)
        return _MirroredCache(self, shape, blocks, dtype, self.device)

    def call_followers(self, method: Callable[..., None], *args: Any) -> None:
        """`method` is one of `TensorParallelFollower`'s."""
        self.check()  # gloo sometimes waits for its whole timeout on a send to a rank that has just died
        try:
            if unused := [self.unused_versions.popleft() for _ in range(len(self.unused_versions))]:
                self._leader.send(TensorParallelFollower.drop_versions, unused)
            self._leader.send(method, *args)
        except RuntimeError as error:
            raise _lost(error) from None

    def release_memory(self) -> None:
        self.call_followers(TensorParallelFollower.release_memory)

    def close(self) -> None:
        for child, channel in zip(self._children, self._channels, strict=True):
            child.kill()
            channel.close()
        if hasattr(self, "_leader"):
            dist.destroy_process_group()


class _LeaderVersion(PooledVersion):
    def __init__(self, ranks: TensorParallelRanks, number: int, full: dict[str, Tensor]) -> None:
        super().__init__(ranks.skeletons, {name: ranks.split.shard(name, each, 0) for name, each in full.items()})
        self.weights, self._ranks, self._number = full, ranks, number
        weakref.finalize(self, ranks.unused_versions.append, number)

    def hidden(self, ids: Indices, positions: Indices, layout: Layout, images: list[ImageRows]) -> Tensor:
        ranks, paged = self._ranks, None
        if isinstance(layout, PagedLayout):
            paged = [ranks.edits.copy(), layout.decoding, layout.chunks]
            ranks.edits.clear()
        ranks.call_followers(TensorParallelFollower.forward, self._number, ids, positions, to_message(images), paged)
        try:
            return super().hidden(ids, positions, layout, images)
        except RuntimeError as error:
            raise _lost(error) from None


class _MirroredCache(KVCache):
    """Rank 0's KV cache, whose changes the other ranks repeat on theirs."""

    def __init__(self, ranks: TensorParallelRanks, *args: Any) -> None:
        super().__init__(*args)
        self._ranks, self._edits = ranks, ranks.edits

    def offload(self) -> None:
        self._ranks.call_followers(TensorParallelFollower.offload_cache)
        super().offload()

    def reload(self) -> None:
        self._ranks.call_followers(TensorParallelFollower.reload_cache)
        super().reload()

    def clear(self, blocks: list[int]) -> None:
        self._edits.append(("clear", [list(blocks)]))
        super().clear(blocks)

    def copy(self, source: int, target: int) -> None:
        self._edits.append(("copy", [source, target]))
        super().copy(source, target)


def _lost(error: RuntimeError | str) -> RealsysError:
    """The ranks can't recover from this, so it is not a RuntimeError, which would fail only one request."""
    return RealsysError(f"the server's tensor-parallel ranks can't go on together: {error}")
