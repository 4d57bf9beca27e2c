"""The ranks that share one model, and the plain values that they tell each other. Nothing is pickled."""

import contextlib
import os
from collections.abc import Iterator
from datetime import timedelta
from typing import Any

import msgpack
import torch
import torch.distributed as dist
from torch import Tensor

from realsys.addresses import interface_of

_IDLE = timedelta(days=365)


class ProcessGroup:
    """The base class is a team of one. Rank 0 leads. Every rank makes the same calls in the same order."""

    rank, size = 0, 1

    def broadcast(self, value: Any) -> None:
        """The leader's side of `receive_broadcast`."""

    def gather(self, value: Any) -> list[Any]:
        """For the leader each rank's value, and for the others nothing."""
        return [value]

    def all_gather(self, value: Any) -> list[Any]:
        """Each rank's value."""
        return [value]


SINGLE_PROCESS = ProcessGroup()


class GlooGroup(ProcessGroup):
    """A team over gloo, for one thread at a time. A call raises RuntimeError if a rank is lost or takes too long."""

    def __init__(self, seconds: float) -> None:
        self.rank, self.size = dist.get_rank(), dist.get_world_size()
        self._group, self._limit = dist.new_group(backend="gloo", timeout=_IDLE), timedelta(seconds=seconds)

    def broadcast(self, value: Any) -> None:
        for tensor in _framed(value):
            dist.broadcast(tensor, 0, self._group, async_op=True).wait(self._limit)

    def receive_broadcast(self, idle: bool = True) -> Any:
        """With `idle`, for as long as the leader lives."""
        length = torch.empty(1, dtype=torch.int64)
        dist.broadcast(length, 0, self._group, async_op=True).wait(_IDLE if idle else self._limit)
        data = torch.empty(int(length), dtype=torch.uint8)
        dist.broadcast(data, 0, self._group, async_op=True).wait(self._limit)
        return _value(data)

    def gather(self, value: Any) -> list[Any]:
        if self.rank:
            for tensor in _framed(value):
                self.send(tensor, 0)
            return []
        values = [value]
        for rank in range(1, self.size):
            length = self.receive(torch.empty(1, dtype=torch.int64), rank)
            values.append(_value(self.receive(torch.empty(int(length), dtype=torch.uint8), rank)))
        return values

    def all_gather(self, value: Any) -> list[Any]:
        if values := self.gather(value):
            self.broadcast(values)
        return values or self.receive_broadcast(idle=False)

    def send(self, tensor: Tensor, rank: int) -> None:
        work: Any = dist.isend(tensor, rank, self._group)
        work.wait(self._limit)

    def receive(self, into: Tensor, rank: int) -> Tensor:
        work: Any = dist.irecv(into, rank, self._group)
        work.wait(self._limit)
        return into


def init_process_groups(
    store: Any, rank: int, size: int, host: str, device: torch.device, seconds: float
) -> tuple[GlooGroup, GlooGroup]:
    """Make torch's default group, which carries the model's tensors, and two lines. It waits for all ranks."""
    with _listening_on(host):
        backend, limit = "nccl" if device.type == "cuda" else "gloo", timedelta(seconds=seconds)
        dist.init_process_group(backend, store=store, rank=rank, world_size=size, timeout=limit)
        return GlooGroup(seconds), GlooGroup(seconds)


@contextlib.contextmanager
def _listening_on(host: str) -> Iterator[None]:
    """Left to itself, gloo binds whatever the host's name resolves to."""
    given = "GLOO_SOCKET_IFNAME" in os.environ
    os.environ.setdefault("GLOO_SOCKET_IFNAME", interface_of(host))
    try:
        yield
    finally:
        if not given:
            del os.environ["GLOO_SOCKET_IFNAME"]


def _framed(value: Any) -> tuple[Tensor, Tensor]:
    data = bytearray(msgpack.packb(value))
    return torch.tensor([len(data)]), torch.frombuffer(data, dtype=torch.uint8)


def _value(data: Tensor) -> Any:
    return msgpack.unpackb(data.numpy().data, strict_map_key=False)
