"""Tensor parallelism. The engine's process is rank 0, which alone schedules, samples and takes weight updates.

The followers are its child processes. They repeat each forward pass on their shards of the weights and the KV cache.
"""

import functools
import os
import socket
import tempfile
from collections.abc import Callable
from typing import IO, Any

import torch
import torch.distributed as dist
from torch import Tensor

from realsys.data.serialization import frame, receive_blocking
from realsys.distributed import Leader, init_process_groups
from realsys.errors import ConfigError, RealsysError
from realsys.launch.local import Process, spawn_module
from realsys.launch.resources import thread_budget
from realsys.models.attention import FastPath, Indices, KVShape, Layout, PlainPath
from realsys.models.deferred import DeferredWeights
from realsys.models.image_inputs import ImageRows, to_message
from realsys.serving.engine.follower import HOST, PASS_SECONDS, TensorParallelFollower
from realsys.serving.engine.kv_cache import KVCache
from realsys.serving.engine.model_version import ModelVersion
from realsys.serving.engine.paged_layout import PagedLayout, Placed
from realsys.serving.engine.rank_weights import WINDOW_BYTES, WINDOWS, RankWeights, map_windows
from realsys.serving.engine.sharded_weights import ShardedWeights, lost
from realsys.serving.engine.split import Split
from realsys.weights.transports.process_group import host_store


class TensorParallelRanks:
    """`start` replaces the parameters of `model` by rank 0's shards. `first` is the index of the first device.

    `model` and `deferred` are from `load_for_sharding`. `recipe` is what a follower needs to make the same model.
    """

    weights: ShardedWeights

    def __init__(
        self,
        model: Any,
        deferred: DeferredWeights | None,
        size: int,
        device: torch.device,
        first: int,
        recipe: dict[str, Any],
    ) -> None:
        if device.type == "cuda" and torch.cuda.device_count() < size:
            raise ConfigError(f"tensor_parallel is {size}, and the server has {torch.cuda.device_count()} GPUs")
        recipe = recipe | {"dtype": str(model.dtype).removeprefix("torch.")}
        self.size, self.device, self.split = size, device, Split(model, size)
        self.edits: list[tuple[str, Any]] = []  # changes to the KV cache since the last forward pass
        self._deferred = deferred
        self._sent_tables: dict[int, tuple[list[int], int]] = {}  # by their ids: each table, and its length then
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
        # Each rank has drawn its own initial values for an adapter.
        adapter = {name: each.detach() for name, each in model.named_parameters() if ".lora_" in name}
        own = RankWeights(model, self._deferred, self.split, 0, self.device)
        for rank, (child, channel) in enumerate(zip(self._children, self._channels, strict=True), 1):
            if not receive_blocking(channel):
                raise RealsysError(f"tensor-parallel rank {rank} ended with code {child.kill()} as it started")
        with _shared_memory(WINDOWS * WINDOW_BYTES) as file:
            own.windows = map_windows(file.fileno())
            for channel in self._channels:
                socket.send_fds(channel, [b"."], [file.fileno()])
        calls, weight_group = init_process_groups(self._store, 0, self.size, HOST, self.device, PASS_SECONDS)
        self._leader = Leader(calls)
        lead = functools.partial(_LeaderVersion, self)
        self.weights = ShardedWeights(own, self.split, calls, weight_group, lead, self.check)
        if adapter:
            self.weights.swap(self.weights.prepare(adapter))
        return path

    def watch(self, wake: Callable[[], None]) -> None:
        """Call `wake` when a follower exits. An idle server would otherwise not notice."""
        for child in self._children:
            child.exited.add_done_callback(lambda _: wake())

    def check(self) -> None:
        for rank, child in enumerate(self._children, 1):
            if child.exited.done():
                code = child.exited.result()
                raise lost(f"rank {rank} " + (f"was killed by signal {-code}" if code < 0 else f"exited with {code}"))

    def table_changes(self, decoding: list[Placed]) -> list[tuple[int, list[int], int]]:
        """For each sequence: a key for its block table, the blocks that are new since the last pass, and its length."""
        sent = {id(table): self._sent_tables.get(id(table), (table, 0)) for table, _ in decoding}
        rows = []
        for table, length in decoding:  # a table only grows, and the probe's rows share one
            rows.append((id(table), table[sent[id(table)][1] :], length))
            sent[id(table)] = table, len(table)
        self._sent_tables = sent
        return rows

    def cache(self, shape: KVShape, blocks: int, dtype: torch.dtype) -> KVCache:
        self.call_followers(TensorParallelFollower.allocate_cache, blocks)
        return _MirroredCache(self, shape, blocks, dtype, self.device)

    def call_followers(self, method: Callable[..., None], *args: Any) -> None:
        """`method` is one of `TensorParallelFollower`'s."""
        self.check()  # gloo sometimes waits for its whole timeout on a send to a rank that has just died
        try:
            self._leader.send(method, *args)
        except RuntimeError as error:
            raise lost(error) from None

    def release_memory(self) -> None:
        self.call_followers(TensorParallelFollower.release_memory)

    def close(self) -> None:
        for child, channel in zip(self._children, self._channels, strict=True):
            child.kill()
            channel.close()
        if hasattr(self, "_leader"):
            dist.destroy_process_group()


class _LeaderVersion(ModelVersion):
    """Rank 0's model, whose passes the other ranks repeat."""

    batched = True

    def __init__(self, ranks: TensorParallelRanks, own: ModelVersion) -> None:
        self.model, self._ranks, self._own = own.model, ranks, own

    def hidden(self, ids: Indices, positions: Indices, layout: Layout, images: list[ImageRows]) -> Tensor:
        ranks, paged = self._ranks, None
        if isinstance(layout, PagedLayout):
            paged = [ranks.edits.copy(), ranks.table_changes(layout.decoding), layout.chunks]
            ranks.edits.clear()
        ranks.call_followers(TensorParallelFollower.forward, ids, positions, to_message(images), paged)
        try:
            return self._own.hidden(ids, positions, layout, images)
        except RuntimeError as error:
            raise lost(error) from None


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


def _shared_memory(size: int) -> IO[bytes]:
    """A file without a name, so that nothing is left behind."""
    if not hasattr(os, "memfd_create"):
        file = tempfile.TemporaryFile()  # noqa: SIM115
    else:
        file = os.fdopen(os.memfd_create("realsys-weights"), "r+b")
    file.truncate(size)
    return file
