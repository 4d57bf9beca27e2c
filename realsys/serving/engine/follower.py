"""A tensor-parallel rank other than the first. `TensorParallelRanks` starts and commands it."""

import socket
from typing import Any

import torch

from realsys.config.training import LoraConfig
from realsys.data.serialization import frame
from realsys.distributed import init_process_groups
from realsys.models.attention import FastPath, use_fast_path
from realsys.models.elementwise import use_fused_kernels
from realsys.models.experts import use_grouped_experts
from realsys.models.image_inputs import from_message
from realsys.models.loading import choose_device
from realsys.models.lora import Adapter
from realsys.serving.engine.kv_cache import KVCache
from realsys.serving.engine.model_version import UncachedLayout
from realsys.serving.engine.paged_layout import PagedLayout
from realsys.serving.engine.rank_weights import RankWeights, load_for_sharding, map_windows
from realsys.serving.engine.sharded_weights import WeightCalls
from realsys.serving.engine.sleep import release_memory
from realsys.serving.engine.split import Split
from realsys.weights.transports.process_group import reach_store

HOST = "127.0.0.1"
PASS_SECONDS = 300.0


class TensorParallelFollower:
    """Rank 0 calls the public methods, through a `Leader`."""

    _cache: KVCache

    def __init__(
        self,
        channel: socket.socket,
        folder: str,
        dtype: str,
        rank: int,
        size: int,
        port: int,
        device: int,
        lora: Any = None,
        **options: Any,
    ) -> None:
        self._device, self._dtype = choose_device(device), getattr(torch, dtype)
        model, deferred = load_for_sharding(folder, self._dtype, self._device)
        if lora:
            Adapter(model, LoraConfig.model_validate(lora), **options)
        self._split = Split(model.requires_grad_(False), size)
        use_grouped_experts(model, self._device)
        use_fused_kernels(model, self._device)
        self._path = use_fast_path(model, decoding=True)
        self.weights = RankWeights(model, deferred, self._split, rank, self._device)
        self._tables: dict[int, list[int]] = {}  # those of the last pass's decoding sequences, by rank 0's keys
        channel.sendall(frame(True))  # the shards are loaded
        _, (shared_memory,), _, _ = socket.recv_fds(channel, 1, 1)  # it comes when all ranks have loaded theirs
        self.weights.windows = map_windows(shared_memory)
        store = reach_store(HOST, port, size, PASS_SECONDS)
        self.call_group, self.weight_group = init_process_groups(store, rank, size, HOST, self._device, PASS_SECONDS)
        self.call_weights = WeightCalls(self.weights, self.call_group).call_weights

    def allocate_cache(self, blocks: int) -> None:
        assert isinstance(self._path, FastPath), self._path
        self._cache = KVCache(self._split.kv_shape(self._path.kv), blocks, self._dtype, self._device)
        release_memory()

    def offload_cache(self) -> None:
        self._cache.offload()
        release_memory()

    def reload_cache(self) -> None:
        self._cache.reload()
        release_memory()

    def release_memory(self) -> None:
        release_memory()

    @torch.inference_mode()
    def forward(self, ids: list[int], positions: list[int], message: list[Any], paged: Any) -> None:
        model_version = self.weights.store.model_version
        assert model_version
        images = from_message(message, self._device)
        if paged is None:
            model_version.hidden(ids, positions, UncachedLayout(), images)
            return
        cache_edits, rows, chunks = paged
        for edit, args in cache_edits:
            (self._cache.copy if edit == "copy" else self._cache.clear)(*args)
        self._tables = {key: self._tables.get(key, []) for key, _, _ in rows}
        for key, new_blocks, _ in rows:
            self._tables[key] += new_blocks
        layout = PagedLayout(self._cache, [(self._tables[key], length) for key, _, length in rows], chunks)
        model_version.hidden(ids, positions, layout, images)
