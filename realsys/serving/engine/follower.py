"""The process of a tensor-parallel rank other than the first. `parallel.Ranks` starts and commands it."""

import contextlib
import json
import os
import signal
import sys
import threading
import traceback
from collections.abc import Callable
from typing import Any

import torch

from realsys.config.training import LoraConfig
from realsys.distributed import init_process_groups
from realsys.models.attention import KVShape, use_fast_path
from realsys.models.elementwise import use_fewer_passes
from realsys.models.loading import choose_device, load_model
from realsys.models.lora import Adapter
from realsys.serving.engine.kv_cache import KVCache
from realsys.serving.engine.model_version import ModelVersion, PooledVersion, SkeletonPool, UncachedLayout
from realsys.serving.engine.paged_layout import PagedLayout
from realsys.serving.engine.parallel import HOST, PASS_SECONDS, READY
from realsys.serving.engine.sleep import release_memory
from realsys.serving.engine.split import Split
from realsys.weights.transports.process_group import reach_store


class TensorParallelFollower:
    _cache: KVCache

    def __init__(
        self, folder: str, dtype: str, rank: int, size: int, port: int, device: int, lora: Any = None, **options: Any
    ) -> None:
        self._device, self._dtype = choose_device(device), getattr(torch, dtype)
        model = load_model(folder, self._dtype, torch.device("cpu"))
        if lora:
            Adapter(model, LoraConfig.model_validate(lora), **options)
        use_fewer_passes(model, self._device)
        use_fast_path(model.requires_grad_(False))
        split = Split(model, size)
        weights = dict(model.named_parameters())
        self._blanks = {name: split.shard(name, weights[name].to("meta"), rank) for name in split.shared}
        for parameter in weights.values():  # every version comes from rank 0, the first too
            parameter.data = parameter.new_empty(0)
        self._skeletons, self._replicas = (
            SkeletonPool(model, self._device, split.add_all_reduce_hooks),
            dict[int, ModelVersion](),
        )
        release_memory()
        os.write(1, READY)
        os.dup2(2, 1)
        store = reach_store(HOST, port, size, PASS_SECONDS)
        self._orders, self._bulk = init_process_groups(store, rank, size, HOST, self._device, PASS_SECONDS)

    def receive_versions(self) -> None:
        while (number := _next(self._bulk)) is not None:
            empty = ((name, torch.empty_like(blank, device="cpu")) for name, blank in self._blanks.items())
            self._replicas[number] = PooledVersion(self._skeletons, {key: self._bulk.receive(x, 0) for key, x in empty})
            self._bulk.gather(None)

    def obey(self) -> None:
        while order := _next(self._orders):
            kind, details, spent = order
            for number in spent:
                del self._replicas[number]
            if kind == "pass":
                self._pass(*details)
                continue
            if kind == "cache":
                self._cache = KVCache(KVShape(*details[0]), details[1], details[2], self._dtype, self._device)
            elif kind == "offload the cache":
                self._cache.offload()
            elif kind == "reload the cache":
                self._cache.reload()
            release_memory()

    @torch.inference_mode()
    def _pass(self, number: int, ids: list[int], embeddings: dict[int, bytes], paged: Any) -> None:
        model_version = self._replicas[number]
        width = model_version.model.get_input_embeddings().weight.shape[1]
        given = {
            start: torch.frombuffer(bytearray(data), dtype=torch.float32).view(-1, width).to(self._device, self._dtype)
            for start, data in embeddings.items()
        }
        if paged is None:
            model_version.hidden(ids, list(range(len(ids))), UncachedLayout(), given)
            return
        for edit, args in paged[0]:
            (self._cache.copy if edit == "copy" else self._cache.clear)(*args)
        layout = PagedLayout(self._cache, paged[1], paged[2])
        model_version.hidden(ids, layout.positions, layout, given)


def _next(line: Any) -> Any:
    with contextlib.suppress(RuntimeError):  # rank 0 has ended
        return line.receive_broadcast()


def _then_exit(function: Callable[[], Any]) -> None:
    """At once: the other thread waits in gloo, and rank 0 learns of a failure by the closed connection."""
    try:
        function()
    except BaseException:
        traceback.print_exc()
        os._exit(1)
    os._exit(0)


def main() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is for rank 0
    threading.Thread(target=_then_exit, args=(lambda: os.read(0, 1),), daemon=True).start()  # it ends with rank 0
    follower = TensorParallelFollower(**json.loads(sys.argv[1]))
    threading.Thread(target=_then_exit, args=(follower.receive_versions,), daemon=True).start()
    _then_exit(follower.obey)


if __name__ == "__main__":
    main()
