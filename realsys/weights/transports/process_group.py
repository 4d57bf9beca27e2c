"""The process-group transport: whole tensors, broadcast in buckets, in the group that SGLang's clients make.

Such a group stands apart from the default one. It is a TCPStore, three prefixes and a backend. It serves `realsys
serve` and its clients. Their protocol pushes tensors and has no checksum, so it does not implement `interface.py`.
"""

import contextlib
import math
import os
import socket
from collections.abc import Iterable, Iterator, Mapping
from datetime import timedelta
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from realsys.addresses import address_towards
from realsys.errors import ConfigError
from realsys.models.cuda.streams import hand_over, side_stream

TRL_GROUP = "trl"  # as in TRL's own layout, the server hosts its store and the trainer is the last rank
_BLOCKING_WAIT = "TORCH_NCCL_BLOCKING_WAIT"
DTYPES = {name: getattr(torch, name) for name in ("float32", "bfloat16", "float16", "float64")}


class Spec(NamedTuple):
    name: str
    dtype: torch.dtype
    shape: list[int]

    @classmethod
    def parse(cls, name: str, dtype: str, shape: list[int]) -> "Spec":
        if (kind := DTYPES.get(dtype.removeprefix("torch."))) is None:
            raise ConfigError(f"the dtype of {name} should be one of {', '.join(DTYPES)}, not {dtype!r:.40}")
        return cls(name, kind, shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


def default_backend() -> str:
    return "nccl" if torch.cuda.is_available() else "gloo"


def sending_device(tensors: Iterable[Tensor] = ()) -> torch.device:
    """The tensors' GPU, or else the current one. Call it in the user's thread, since a new one starts on GPU 0."""
    for tensor in tensors:
        if tensor.is_cuda:
            return tensor.device
    return torch.device("cuda", torch.cuda.current_device()) if torch.cuda.is_available() else torch.device("cpu")


def check_backend(backend: str) -> None:
    if backend not in ("gloo", default_backend()):
        raise ConfigError(f"backend should be gloo, or nccl where there is a GPU; {backend!r:.40} can't be used here")


def host_store(host: str, port: int, size: int, timeout: float) -> Any:
    """Host a TCPStore that listens only on `host`. By default torch listens on every interface."""
    listener = socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    port, limit = listener.getsockname()[1], timedelta(seconds=timeout)
    return dist.TCPStore(host, port, size, True, limit, wait_for_workers=False, master_listen_fd=listener.detach())


def reach_store(host: str, port: int, size: int, timeout: float) -> Any:
    return dist.TCPStore(host, port, size, False, timedelta(seconds=timeout))


def group_keys(store: Any, name: str, backend: str) -> Any:
    """The part of the store in which the group's ranks meet. SGLang adds the first prefix, and torch the others."""
    for prefix in (name, f"{name}/", "cuda/" if backend == "nccl" else "cpu/"):
        store = dist.PrefixStore(prefix, store)
    return store


class WeightUpdateGroup:
    """The constructor waits for all ranks. Every call ends within `timeout`, and raises RuntimeError if a rank is lost.

    Under NCCL, `device` is a GPU with its index, and the waits block only the side stream.
    """

    def __init__(
        self, store: Any, name: str, rank: int, size: int, backend: str, timeout: float, device: torch.device
    ) -> None:
        limit, keys = timedelta(seconds=timeout), group_keys(store, name, backend)
        self._store, self._limit = store, limit
        self._backend: Any
        if backend == "nccl":
            self.device = device
            nccl = dist.ProcessGroupNCCL.Options()
            nccl._timeout = limit
            with _without_watchdog():
                self._backend = dist.ProcessGroupNCCL(keys, rank, size, nccl)
            return
        gloo: Any = dist.ProcessGroupGloo
        self.device, options = torch.device("cpu"), gloo._Options()
        interface = os.environ.get("GLOO_SOCKET_IFNAME", "").partition(",")[0]
        where = {"interface": interface} if interface else {"hostname": address_towards(store.host)}
        options._timeout, options._devices = limit, [gloo.create_device(**where)]
        self._backend = gloo(keys, rank, size, options)

    def send(self, tensors: Iterable[Tensor], rank: int) -> None:
        with side_stream(self.device):
            self._broadcast([tensor.detach().to(self.device).contiguous() for tensor in tensors], rank)

    def receive(self, specs: list[Spec], rank: int, flattened: bool = False) -> dict[str, Tensor]:
        with side_stream(self.device):
            tensors = self._receive(specs, rank, flattened)
        hand_over(tensors.values())
        return tensors

    def _receive(self, specs: list[Spec], rank: int, flattened: bool) -> dict[str, Tensor]:
        if not flattened:
            tensors = [torch.empty(spec.shape, dtype=spec.dtype, device=self.device) for spec in specs]
            self._broadcast(tensors, rank)
            return {spec.name: tensor for spec, tensor in zip(specs, tensors, strict=True)}
        sizes = [spec.size for spec in specs]
        self._broadcast([flat := torch.empty(sum(sizes), dtype=torch.uint8, device=self.device)], rank)
        parts = zip(specs, flat.split(sizes), strict=True)
        return {spec.name: part.clone().view(spec.dtype).view(spec.shape) for spec, part in parts}

    def _broadcast(self, tensors: list[Tensor], rank: int) -> None:
        for tensor in tensors:
            self._backend.broadcast(tensor, rank).wait(self._limit)


@contextlib.contextmanager
def _without_watchdog() -> Iterator[None]:
    """torch's watchdog ends the process when a peer is lost. A group made in this block has none: its waits raise."""
    given = _BLOCKING_WAIT in os.environ
    os.environ.setdefault(_BLOCKING_WAIT, "1")
    try:
        yield
    finally:
        if not given:
            os.environ.pop(_BLOCKING_WAIT, None)


def named_tensors(weights: Any) -> dict[str, Tensor]:
    """The named parameters of a module, or a mapping of names to tensors, as a dict."""
    if isinstance(weights, torch.nn.Module):
        if isinstance(weights, torch.nn.parallel.DistributedDataParallel):
            weights = weights.module
        weights = dict(getattr(weights, "_orig_mod", weights).named_parameters())  # unwraps torch.compile
    if not isinstance(weights, Mapping) or not weights or not all(map(torch.is_tensor, weights.values())):
        raise ConfigError(f"weights should be a torch module, or a mapping of names to tensors, not {weights!r:.60}")
    return dict(weights)


def buckets(tensors: Mapping[str, Tensor], limit: int) -> Iterator[dict[str, Tensor]]:
    bucket: dict[str, Tensor] = {}
    size = 0
    for name, tensor in tensors.items():
        if bucket and size + tensor.nbytes > limit:
            yield bucket
            bucket, size = {}, 0
        bucket[name], size = tensor, size + tensor.nbytes
    yield bucket
