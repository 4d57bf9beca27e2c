"""A tensor-parallel rank other than the first. `TensorParallelRanks` starts and commands it."""

import socket
from typing import Any

import torch

from realsys.config.training import LoraConfig
from realsys.data.serialization import frame
from realsys.distributed import init_process_groups
from realsys.models.attention import FastPath, use_fast_path
from realsys.models.elementwise import use_fewer_passes
from realsys.models.experts import use_grouped_experts
from realsys.models.image_inputs import from_message
from realsys.models.loading import choose_device, load_model
from realsys.models.lora import Adapter
from realsys.serving.engine.kv_cache import KVCache
from realsys.serving.engine.model_version import ModelVersion, PooledVersion, SkeletonPool, UncachedLayout
from realsys.serving.engine.paged_layout import PagedLayout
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
        model = load_model(folder, self._dtype, torch.device("cpu"))
        if lora:
            Adapter(model, LoraConfig.model_validate(lora), **options)
        use_grouped_experts(model, self._device)
        use_fewer_passes(model, self._device)
        self._path = use_fast_path(model.requires_grad_(False), decoding=True)
        self._split = split = Split(model, size)
        weights = dict(model.named_parameters())
        self._shard_templates = {name: split.shard(name, weights[name].to("meta"), rank) for name in split.shared}
        for parameter in weights.values():  # free these: rank 0 sends every version, including the first
            parameter.data = parameter.new_empty(0)
        self._skeletons = SkeletonPool(model, self._device, split.add_all_reduce_hooks)
        self._versions: dict[int, ModelVersion] = {}
        release_memory()
        channel.sendall(frame(True))  # the model is loaded
        store = reach_store(HOST, port, size, PASS_SECONDS)
        self.call_group, self.weight_group = init_process_groups(store, rank, size, HOST, self._device, PASS_SECONDS)

    def receive_version(self, number: int) -> None:
        shards = {
            name: self.weight_group.receive(torch.empty_like(template, device="cpu"), 0)
            for name, template in self._shard_templates.items()
        }
        self._versions[number] = PooledVersion(self._skeletons, shards)
        self.weight_group.gather(None)

    def drop_versions(self, numbers: list[int]) -> None:
        for number in numbers:
            del self._versions[number]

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
    def forward(self, number: int, ids: list[int], positions: list[int], message: list[Any], paged: Any) -> None:
        model_version = self._versions[number]
        images = from_message(message, self._device)
        if paged is None:
            model_version.hidden(ids, positions, UncachedLayout(), images)
            return
        cache_edits, decoding, chunks = paged
        for edit, args in cache_edits:
            (self._cache.copy if edit == "copy" else self._cache.clear)(*args)
        layout = PagedLayout(self._cache, decoding, chunks)
        model_version.hidden(ids, positions, layout, images)
