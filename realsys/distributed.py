"""Process groups for the ranks that share one model, and the loop in which followers repeat their leader's calls.

The trainer's ranks and the tensor-parallel server both use them. Values travel as msgpack: nothing is pickled.
"""

import contextlib
import os
import queue
import threading
from collections.abc import Callable, Iterable, Iterator
from datetime import timedelta
from typing import Any, TypeVar

import msgpack
import torch
import torch.distributed as dist
from torch import Tensor

from realsys.addresses import interface_of

_NO_TIMEOUT = timedelta(days=365)
T = TypeVar("T")


class ProcessGroup:
    """Collectives on plain values, which all ranks call in the same order. This base class is a group of one."""

    rank, size = 0, 1

    def broadcast(self, value: Any) -> None:
        """Send a value from rank 0 to the other ranks, which call `receive_broadcast`."""

    def gather(self, value: Any) -> list[Any]:
        """Returns every rank's value on rank 0, and an empty list on the others."""
        return [value]

    def all_gather(self, value: Any) -> list[Any]:
        """Returns every rank's value, on every rank."""
        return [value]

    def all_to_all(self, values: list[Any]) -> list[Any]:
        """Send each rank its entry of `values`. Returns what each rank has sent to this one."""
        return values

    def exchange(self, outgoing: Iterable[tuple[int, Tensor]], incoming: Iterable[tuple[int, Tensor]]) -> None:
        """Send CPU tensors to other ranks, one at a time, and fill those that come from other ranks."""


SINGLE_PROCESS = ProcessGroup()


class GlooGroup(ProcessGroup):
    """A group over gloo, for one thread at a time. A call raises RuntimeError if a rank dies or times out."""

    def __init__(self, seconds: float) -> None:
        self.rank, self.size = dist.get_rank(), dist.get_world_size()
        self._group, self._limit = dist.new_group(backend="gloo", timeout=_NO_TIMEOUT), timedelta(seconds=seconds)

    def broadcast(self, value: Any) -> None:
        for tensor in _encode(value):
            dist.broadcast(tensor, 0, self._group, async_op=True).wait(self._limit)

    def receive_broadcast(self, idle: bool = True) -> Any:
        """With `idle`, wait without a timeout, for as long as rank 0 lives."""
        length = torch.empty(1, dtype=torch.int64)
        dist.broadcast(length, 0, self._group, async_op=True).wait(_NO_TIMEOUT if idle else self._limit)
        data = torch.empty(int(length), dtype=torch.uint8)
        dist.broadcast(data, 0, self._group, async_op=True).wait(self._limit)
        return _decode(data)

    def gather(self, value: Any) -> list[Any]:
        if self.rank:
            for tensor in _encode(value):
                self.send(tensor, 0)
            return []
        values = [value]
        for rank in range(1, self.size):
            length = self.receive(torch.empty(1, dtype=torch.int64), rank)
            values.append(_decode(self.receive(torch.empty(int(length), dtype=torch.uint8), rank)))
        return values

    def all_gather(self, value: Any) -> list[Any]:
        if values := self.gather(value):
            self.broadcast(values)
        return values or self.receive_broadcast(idle=False)

    def all_to_all(self, values: list[Any]) -> list[Any]:
        lengths, parts = zip(*map(_encode, values), strict=True)
        sent_sizes, sizes = torch.cat(lengths), torch.empty(self.size, dtype=torch.int64)
        dist.all_to_all_single(sizes, sent_sizes, group=self._group, async_op=True).wait(self._limit)
        data = torch.empty(int(sizes.sum()), dtype=torch.uint8)
        work = dist.all_to_all_single(data, torch.cat(parts), sizes.tolist(), sent_sizes.tolist(), self._group, True)
        work.wait(self._limit)
        return [_decode(part) for part in data.split(sizes.tolist())]

    def exchange(self, outgoing: Iterable[tuple[int, Tensor]], incoming: Iterable[tuple[int, Tensor]]) -> None:
        # A send waits for its receiver, so all receives are posted first.
        receives: list[Any] = [dist.irecv(into, rank, self._group) for rank, into in incoming]
        for rank, tensor in outgoing:
            self.send(tensor.contiguous(), rank)
        for work in receives:
            work.wait(self._limit)

    def send(self, tensor: Tensor, rank: int) -> None:
        work: Any = dist.isend(tensor, rank, self._group)
        work.wait(self._limit)

    def receive(self, into: Tensor, rank: int) -> Tensor:
        work: Any = dist.irecv(into, rank, self._group)
        work.wait(self._limit)
        return into


class Leader:
    """Rank 0's side: it has the followers call a method. The method's name and its arguments are broadcast."""

    def __init__(self, group: ProcessGroup) -> None:
        self._group = group

    def send(self, method: Callable[..., Any], *args: Any) -> None:
        """Have each follower call the method of that name on its own target."""
        self._group.broadcast([method.__name__, *args])

    def call(self, method: Callable[..., T], *args: Any) -> T:
        """Call a method on every rank, this one included. Returns this rank's result."""
        self.send(method, *args)
        return method(*args)

    def stop_followers(self) -> None:
        self._group.broadcast(None)


class Follower:
    """The other ranks' side: it makes the leader's calls on `target`, until the leader says to stop or dies.

    With `wake`, a background thread receives the calls, and calls `wake` for each. So a worker's loop can use
    `run_pending`, and never blocks on the leader.
    """

    def __init__(self, group: ProcessGroup, target: object, wake: Callable[[], None] | None = None) -> None:
        assert isinstance(group, GlooGroup)
        self._group, self._target = group, target
        self._stopped = False
        self._inbox = queue.SimpleQueue[list[Any] | None]()
        self._next_call = self._inbox.get if wake else self._receive
        if wake:
            threading.Thread(target=self._listen, args=(wake,), name="realsys-follower", daemon=True).start()

    def run(self, until: Callable[..., Any] | None = None) -> None:
        """Make calls until the leader stops, or until the method `until` has been called."""
        while not self._stopped:
            name = self._run_next()
            if until and name == until.__name__:
                return

    def run_pending(self) -> bool:
        """Make one call, if the background thread has received one. Returns whether it had."""
        if self._inbox.empty():
            return False
        self._run_next()
        return True

    def _run_next(self) -> str | None:
        if (call := self._next_call()) is None:
            self._stopped = True
            return None
        name, *args = call
        getattr(self._target, name)(*args)
        return name

    def _receive(self) -> list[Any] | None:
        try:
            return self._group.receive_broadcast()
        except RuntimeError:  # the leader has died
            return None

    def _listen(self, wake: Callable[[], None]) -> None:
        while True:
            call = self._receive()
            self._inbox.put(call)
            wake()
            if call is None:
                return


def init_process_groups(
    store: Any, rank: int, size: int, host: str, device: torch.device, seconds: float
) -> tuple[GlooGroup, GlooGroup]:
    """Initialise torch's default group, which carries the model's tensors. Blocks until all ranks have joined.

    Returns two gloo groups for plain values, so that two threads can communicate independently.
    """
    with _listening_on(host):
        backend, limit = "nccl" if device.type == "cuda" else "gloo", timedelta(seconds=seconds)
        dist.init_process_group(backend, store=store, rank=rank, world_size=size, timeout=limit)
        return GlooGroup(seconds), GlooGroup(seconds)


def another_group(host: str, seconds: float) -> GlooGroup:
    """A group for one more thread. All ranks call this, after `init_process_groups`."""
    with _listening_on(host):
        return GlooGroup(seconds)


@contextlib.contextmanager
def _listening_on(host: str) -> Iterator[None]:
    """Make gloo listen on `host`. By default it binds whatever the machine's name resolves to."""
    given = "GLOO_SOCKET_IFNAME" in os.environ
    os.environ.setdefault("GLOO_SOCKET_IFNAME", interface_of(host))
    try:
        yield
    finally:
        if not given:
            del os.environ["GLOO_SOCKET_IFNAME"]


def _encode(value: Any) -> tuple[Tensor, Tensor]:
    data = bytearray(msgpack.packb(value))
    return torch.tensor([len(data)]), torch.frombuffer(data, dtype=torch.uint8)


def _decode(data: Tensor) -> Any:
    return msgpack.unpackb(data.numpy().data, strict_map_key=False)
