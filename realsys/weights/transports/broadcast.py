"""The trainer's end of updates through vLLM's and SGLang's own weight transfer.

Each server has a group with one rank. Servers ask the first rank for a version. Between two passes, all ranks then
gather it a bucket at a time, and each broadcasts a bucket to its own servers while it gathers the next.
The servers push nothing and verify no shards, so this does not implement `interface.py`.
"""

import collections
import contextlib
import os
import threading
from collections.abc import Callable
from concurrent.futures import Future
from pathlib import Path
from typing import Any

import torch

from realsys.addresses import interface_of
from realsys.config import Job
from realsys.distributed import ProcessGroup
from realsys.errors import ConfigError
from realsys.models.stored import StoredTensors
from realsys.protocol import BroadcastOffer, VersionReplaced, WeightsRefused
from realsys.weights.buckets import Buckets, Gatherer
from realsys.weights.endpoint import Commands
from realsys.weights.shards import LocalShard
from realsys.weights.transports.server_group import ServerGroup
from realsys.weights.version import Key

LINGER_SECONDS = 0.25  # how long a request waits for the other servers', so that one gather serves them all

ReadShard = Callable[[Key, LocalShard], contextlib.AbstractContextManager[LocalShard]]


class Requests:
    """The first rank's queue. A request is answered as its update begins: with None, or with why none is possible."""

    def __init__(self, servers: int, wake: Callable[[], None]) -> None:
        self._servers, self._wake, self._lock = servers, wake, threading.Lock()
        self._waiting: dict[tuple[Key, bool], dict[int, Future[str | None]]] = {}
        self._due: set[tuple[Key, bool]] = set()
        self.taken: dict[int, Future[str | None]] = {}  # by server, those that `take` last returned

    def add(self, receiver: str, key: Key, server: int, uniform: bool) -> "Future[str | None]":
        with self._lock:
            together = self._waiting.setdefault((key, uniform), {})
            together[server] = reply = Future[str | None]()
            count = len(together)
        if count == 1 or count >= self._servers:
            seconds = 0 if count >= self._servers else LINGER_SECONDS
            timer = threading.Timer(seconds, self._make_due, ((key, uniform), together))
            timer.daemon = True
            timer.start()
        return reply

    def take(self) -> tuple[int, int, bool, list[int]] | None:
        """An update that is due: its version's key, whether it is a trial's, and its servers."""
        with self._lock:
            if not self._due:
                return None
            key, uniform = self._due.pop()
            self.taken = self._waiting.pop((key, uniform))
        return *key, uniform, list(self.taken)

    def _make_due(self, wanted: tuple[Key, bool], together: object) -> None:
        with self._lock:
            if self._waiting.get(wanted) is together:
                self._due.add(wanted)
        self._wake()


class BroadcastSender:
    """Each rank has one. `commands` run in the thread of the rank's endpoint."""

    def __init__(
        self, job: Job, model: Any, like: LocalShard, ranks: ProcessGroup, host: str, wake: Callable[[], None]
    ) -> None:
        """`like` is this rank's shard of any version."""
        self._backend, self._like, self._ranks, self._host = job.run.server.backend, like, ranks, host
        self._device = device = like.device
        self.requests = Requests(job.run.workers["generation_server"].count, wake)
        self._groups: dict[int, ServerGroup] = {}  # by server
        self._failed_trials: dict[int, str] = {}  # by server, so that its replacement does not try again
        self._refusal: str | None = None
        self.commands: Commands = {
            "open_group": self._open_group,
            "watch_group": lambda _, key, server: self._groups[server].closed,
            "close_group": self._close_group,
            "broadcast": self.requests.add,
        }
        if device.type != "cuda" and job.run.server.updates == "auto":
            self._refusal = "the trainer has no GPU"
            return
        os.environ.setdefault("NCCL_SOCKET_IFNAME", interface_of(host))
        try:
            self._buckets = Buckets(model, like.layout, StoredTensors(Path(job.model_folder)))
        except ConfigError as error:
            self._refusal = str(error)

    def send(self, key: Key, uniform: bool, servers: list[int], read: ReadShard) -> None:
        """All ranks call this together. A server that fails is dropped, and the others are sent the rest."""
        groups = {server: each for server in servers if (each := self._groups.get(server)) and not each.closed.done()}
        with contextlib.ExitStack() as reading:
            replaced = lacks_memory = False
            try:
                shard = reading.enter_context(read(key, self._like))
                gatherer = self._buckets.gatherer(self._device, fills=bool(groups))
            except VersionReplaced:
                replaced = True
            except torch.OutOfMemoryError:
                lacks_memory = True
            found = zip(*self._ranks.all_gather([replaced, lacks_memory, list(groups)]), strict=True)
            if self._answer(*found):
                self._send(shard, gatherer, uniform, list(groups.values()))

    def close(self) -> None:
        for group in list(self._groups.values()):
            group.close("the trainer has stopped")

    def _answer(
        self, replaced: tuple[bool, ...], lacks_memory: tuple[bool, ...], served: tuple[list[int], ...]
    ) -> bool:
        """Answer the requests, given each rank's findings. Returns whether there is anything to send."""
        reached = {server for servers in served for server in servers}
        for server, reply in self.requests.taken.items():
            if any(replaced):
                reply.set_exception(VersionReplaced("the trainer has moved on to a later one"))
            elif server not in reached:
                reply.set_exception(WeightsRefused("its group with the trainer is closed"))
            else:
                reply.set_result("the trainer's GPU has no room for a bucket" if any(lacks_memory) else None)
        return bool(reached) and not any(replaced) and not any(lacks_memory)

    def _send(self, shard: LocalShard, gatherer: Gatherer, uniform: bool, groups: list[ServerGroup]) -> None:
        in_flight = collections.deque[list[tuple[ServerGroup, Future[None], int]]]()

        def wait_until(count: int) -> None:
            while len(in_flight) > count:
                for group, sending, size in in_flight.popleft():
                    group.wait(sending, size)

        for number, bucket in enumerate(self._buckets.buckets):
            gatherer.gather(bucket, shard)
            if groups:
                wait_until(1)
                filled = gatherer.fill(bucket, number, uniform)
                self._synchronize()
                parts = [filled[start:stop] for start, stop, _ in bucket.broadcasts]
                in_flight.append([(group, group.send(part), len(part)) for part in parts for group in groups])
        wait_until(0)
        self._synchronize()  # the shard may be overwritten once this returns

    def _synchronize(self) -> None:
        if self._device.type == "cuda":
            torch.cuda.current_stream(self._device).synchronize()

    def _open_group(self, receiver: str, key: Key, server: int, ranks: int) -> BroadcastOffer | str:
        """Returns the reason if this server can't be broadcast to."""
        self._close_group(receiver, key, server)
        if refusal := self._refusal or self._failed_trials.get(server):
            return refusal
        try:
            self._groups[server] = group = ServerGroup(self._backend, 1 + ranks, self._device, self._host)
        except (OSError, RuntimeError) as error:
            return f"the trainer can't make a group: {error}"
        return BroadcastOffer(invitation=group.invitation, announcements=self._buckets.announcements)

    def _close_group(self, receiver: str, key: Key, server: int, failed_trial: str | None = None) -> None:
        if failed_trial:
            self._failed_trials[server] = failed_trial
        if group := self._groups.get(server):
            group.close("the server has left")
