"""An engine over several devices. Its process is rank 0, which alone schedules, samples and takes updates.

The others are its children, and repeat each of its passes on their own shards of the weights and of the cache.
"""

import collections
import itertools
import json
import os
import subprocess
import sys
import threading
import weakref
from collections.abc import Callable, Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from realsys.distributed import init_process_groups
from realsys.errors import ConfigError, RealsysError
from realsys.launch.local import python_path
from realsys.launch.resources import thread_budget
from realsys.models.attention import Indices, KVShape, Layout
from realsys.serving.engine.kv_cache import KVCache
from realsys.serving.engine.model_version import PooledVersion, SkeletonPool
from realsys.serving.engine.paged_layout import PagedLayout
from realsys.serving.engine.split import Split
from realsys.weights.transports.process_group import host_store

HOST, PASS_SECONDS, READY = "127.0.0.1", 300.0, b"ready\n"


class TensorParallelRanks:
    """`model` stays whole on the CPU, where updates are checked. `first` is the index of the first device.

    `recipe` is what `realsys.serving.engine.follower` needs to make the same model.
    """

    def __init__(self, model: Any, size: int, device: torch.device, first: int, recipe: dict[str, Any]) -> None:
        if device.type == "cuda" and torch.cuda.device_count() < size:
            raise ConfigError(f"tensor_parallel is {size}, and the server has {torch.cuda.device_count()} GPUs")
        recipe = recipe | {"dtype": str(model.dtype).removeprefix("torch.")}
        self.size, self.device, self.split = size, device, Split(model, size)
        self.edits: list[tuple[str, Any]] = []  # of the cache, since the last pass
        self.spent = collections.deque[int]()  # replicas that the others can forget
        self._sending, self._numbers = threading.Lock(), itertools.count()
        self._store = host_store(HOST, 0, size, PASS_SECONDS)
        env = os.environ | {"PYTHONPATH": python_path()} | thread_budget(torch.get_num_threads())
        self._children = []
        for rank in range(1, size):
            order = json.dumps(recipe | {"rank": rank, "size": size, "port": self._store.port, "device": first + rank})
            argv = [sys.executable, "-P", "-m", "realsys.serving.engine.follower", order]
            self._children.append(subprocess.Popen(argv, stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=env))

    def start(self, model: Any, shape: KVShape | None) -> KVShape:
        """Once the model is on layouts. Returns the shape of one rank's keys."""
        if shape is None:
            raise ConfigError(f"tensor_parallel: {type(model).__name__} takes the plain path, which uses one device")
        if shape.heads % self.size:
            raise ConfigError(f"tensor_parallel: {self.size} does not divide the model's {shape.heads} key heads")
        for rank, child in enumerate(self._children, 1):
            assert child.stdout
            with child.stdout:
                if READY not in child.stdout:
                    raise RealsysError(f"tensor-parallel rank {rank} ended with code {child.wait()} as it started")
        self._orders, self._bulk = init_process_groups(self._store, 0, self.size, HOST, self.device, PASS_SECONDS)
        self.skeletons = SkeletonPool(model, self.device, self.split.add_all_reduce_hooks)
        return shape._replace(heads=shape.heads // self.size)

    def watch(self, wake: Callable[[], None]) -> None:
        """Call `wake` when one of them ends, since an idle server would go on as if it were healthy."""

        def wait(child: "subprocess.Popen[bytes]") -> None:
            child.wait()
            wake()

        for child in self._children:
            threading.Thread(target=wait, args=(child,), name="realsys-rank-watch", daemon=True).start()

    def check(self) -> None:
        for rank, child in enumerate(self._children, 1):
            if (code := child.returncode) is not None:
                raise _lost(f"rank {rank} " + (f"was killed by signal {-code}" if code < 0 else f"exited with {code}"))

    def model_version(self, weights: Mapping[str, Tensor]) -> PooledVersion:
        """For any thread. The others receive their shards beside their passes."""
        whole = {name: weights.get(name, own).detach().cpu() for name, own in self.skeletons.model.named_parameters()}
        with self._sending:
            try:
                self._bulk.broadcast(number := next(self._numbers))
                for name, rank in itertools.product(self.split.shared, range(1, self.size)):
                    self._bulk.send(self.split.shard(name, whole[name], rank), rank)
                self._bulk.gather(None)
            except RuntimeError as error:
                raise _lost(error) from None
        return _Leading(self, number, whole)

    def cache(self, shape: KVShape, query_heads: int, blocks: int, dtype: torch.dtype) -> KVCache:
        self.order("cache", [shape, query_heads // self.size, blocks])
        return _Mirrored(self, shape, query_heads // self.size, blocks, dtype, self.device)

    def order(self, kind: str, details: Any = None) -> None:
        try:
            self._orders.broadcast([kind, details, [self.spent.popleft() for _ in range(len(self.spent))]])
        except RuntimeError as error:
            raise _lost(error) from None

    def close(self) -> None:
        for child in self._children:
            child.kill()
            with child:  # which closes its pipes, and waits for it
                pass
        if hasattr(self, "_orders"):
            dist.destroy_process_group()


class _Leading(PooledVersion):
    def __init__(self, ranks: TensorParallelRanks, number: int, whole: dict[str, Tensor]) -> None:
        super().__init__(ranks.skeletons, {name: ranks.split.shard(name, each, 0) for name, each in whole.items()})
        self.weights, self._ranks, self._number = whole, ranks, number
        weakref.finalize(self, ranks.spent.append, number)

    def hidden(self, ids: Indices, positions: Indices, layout: Layout, given: dict[int, Tensor]) -> Tensor:
        ranks, paged = self._ranks, None
        embeddings = {start: each.float().cpu().numpy().tobytes() for start, each in given.items() if len(each)}
        if isinstance(layout, PagedLayout):
            paged = [ranks.edits.copy(), layout.decoding, layout.chunks]
            ranks.edits.clear()
        ranks.order("pass", [self._number, ids, embeddings, paged])
        try:
            return super().hidden(ids, positions, layout, given)
        except RuntimeError as error:
            raise _lost(error) from None


class _Mirrored(KVCache):
    """Rank 0's KV cache, whose changes the other ranks repeat on theirs."""

    def __init__(self, ranks: TensorParallelRanks, *args: Any) -> None:
        super().__init__(*args)
        self._ranks, self._edits = ranks, ranks.edits

    def offload(self) -> None:
        self._ranks.order("offload the cache")
        super().offload()

    def reload(self) -> None:
        self._ranks.order("reload the cache")
        super().reload()

    def clear(self, blocks: list[int]) -> None:
        self._edits.append(("clear", [list(blocks)]))
        super().clear(blocks)

    def copy(self, source: int, target: int) -> None:
        self._edits.append(("copy", [source, target]))
        super().copy(source, target)


def _lost(error: RuntimeError | str) -> RealsysError:
    """Not a RuntimeError, which would end only one request: the ranks are out of step for good."""
    return RealsysError(f"the server's tensor-parallel ranks can't go on together: {error}")
