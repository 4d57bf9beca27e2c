"""The two ends of a weight update, and the list of transports at each.

Each rank's `Publisher` offers its shard of a version on every transport. A server's `Receiver` fetches each shard by
the fastest one that reaches its rank.
"""

import concurrent.futures
import contextlib
import functools
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, cast

from torch import Tensor

from realsys.control.security import Secret
from realsys.launch.activity import Activity
from realsys.models.cuda.streams import hand_over, side_stream
from realsys.models.tensor_file import header
from realsys.protocol import RunFailed, Shard, Version, WeightsRefused
from realsys.weights.assembler import Assembler, DeviceAssembler, HostAssembler
from realsys.weights.device_copy import DeviceCopy
from realsys.weights.endpoint import Commands, Connection, Endpoint
from realsys.weights.serialization import Weights, device_of
from realsys.weights.shards import LocalShard, ShardLayout
from realsys.weights.threads import thread_count
from realsys.weights.transports.cuda_ipc import IpcFetcher, IpcSender
from realsys.weights.transports.file import FileFetcher, FileSender, map_file, path_of
from realsys.weights.transports.interface import Fetcher, PublishedShard, Sender
from realsys.weights.transports.network import NetworkFetcher, NetworkSender
from realsys.weights.transports.relay import Relay
from realsys.weights.version import Key, key_of, refusing

Receive = Callable[..., dict[str, Tensor]]  # `Receiver.receive`
AssemblerKind = Callable[[ShardLayout, list[Shard], Weights], Assembler]


class Publisher:
    """Not thread-safe. `folder` is its alone. With `on_gpu`, it may keep one copy of the shard on the shard's GPU.

    Its endpoint also serves the commands in `more`.
    """

    def __init__(
        self,
        folder: str,
        secret: Secret,
        interface: str | None = None,
        on_gpu: bool = False,
        more: Commands | None = None,
    ) -> None:
        self._threads = ThreadPoolExecutor(thread_count(), "realsys-deltas")
        self._copy, files = DeviceCopy(on_gpu, self._threads), FileSender(folder)
        self._senders: list[Sender] = [IpcSender(self._copy), files, NetworkSender(files, self._copy, self._threads)]
        commands = {name: command for sender in self._senders for name, command in sender.commands.items()}
        self._folder = folder
        self._snapshot: PublishedShard | None = None
        self._endpoint = Endpoint(secret, interface, {**commands, **(more or {})})
        self.address = self._endpoint.address

    @property
    def overwrites(self) -> bool:
        """Whether the next `publish` overwrites the last version, so that servers can no longer fetch it."""
        return bool(self._snapshot and self._snapshot.is_copy)

    def publish(self, key: Key, shard: LocalShard) -> Shard:
        """The shard's tensors may change after this returns."""
        self._expire()
        fields: dict[str, Any] = {"source": self.address}
        with side_stream(shard.device):
            if copied := self._copy.update(key, shard):
                shard, fields["device_checksum"] = copied
            self._snapshot = snapshot = PublishedShard(key, shard, is_copy=bool(copied))
            for sender in self._senders:
                fields |= sender.publish(snapshot)
        return cast(Shard, fields)

    @contextlib.contextmanager
    def reading(self, key: Key, like: LocalShard) -> Iterator[LocalShard]:
        """This rank's shard of a published version, to be broadcast. Any thread may call it. Raises VersionReplaced."""
        if (snapshot := self._snapshot) and snapshot.is_copy and snapshot.key == key:
            self._copy.is_broadcast = True
            with snapshot.reading() as shard:
                yield shard
        else:
            yield map_file(path_of(self._folder, key), like)

    def release(self, oldest: Key) -> None:
        """Free the versions before `oldest`. Every active server holds that version or a later one."""
        self._copy.release(oldest)
        for sender in self._senders:
            sender.release(oldest)

    def close(self) -> None:
        self._expire()
        self._endpoint.close()
        self._threads.shutdown(cancel_futures=True)
        for sender in self._senders:
            sender.close()
        self._copy.close()

    def _expire(self) -> None:
        if self._snapshot:
            self._snapshot.expire()


class BackgroundPublisher:
    """A rank's `Publisher`, in a thread beside the next step. It takes part in no collective.

    The first rank asks its endpoint for each version's "shard", and tells it which versions to "release".
    """

    def __init__(self, folder: str, secret: Secret, interface: str, on_gpu: bool, more: Commands | None = None) -> None:
        self.activity, self._folder = Activity(), folder
        self._thread, self._lock = ThreadPoolExecutor(1, "realsys-publisher"), threading.Lock()
        self._latest: dict[Key, Callable[[], Future[Shard]]] = {}  # the first call starts the work
        commands: Commands = {
            "shard": lambda receiver, key: self._started(key),
            "release": self._release,
            "ping": lambda receiver, key: None,
        }
        self._publisher = Publisher(folder, secret, interface, on_gpu, {**commands, **(more or {})})
        self.address, self.reading = self._publisher.address, self._publisher.reading

    def publish(self, key: Key, shard: LocalShard) -> None:
        """The shard's tensors must not change until `wait` has returned.

        If publishing overwrites the previous version, it is deferred until the shard is asked for or `wait` is called.
        So a server can always fetch the version that the manager tells it to.
        """
        work = self.activity.watching()(self._publish)
        self._latest = {key: functools.cache(lambda: self._thread.submit(work, key, shard))}
        if not self._publisher.overwrites:
            self._started(key)

    def wait(self) -> None:
        """Block until the last version is published, or has failed. The first rank gets the error with the shard."""
        concurrent.futures.wait([self._started(key) for key in self._latest])

    def close(self) -> None:
        self._thread.shutdown(cancel_futures=True)
        self._publisher.close()

    def _started(self, key: Key) -> "Future[Shard]":
        with self._lock:
            return self._latest[key]()

    def _release(self, receiver: str, oldest: Key) -> "Future[None]":
        return self._thread.submit(self._publisher.release, oldest)

    def _publish(self, key: Key, shard: LocalShard) -> Shard:
        try:
            return self._publisher.publish(key, shard)
        except OSError as error:
            raise RunFailed(f"version {key[1]} can't be written to {self._folder}: {error}") from None


class Receiver:
    """`host` is the address that this server is bound to. With None, only the network transport is used.

    With `relay_on`, other servers can fetch through this one, at an endpoint on that interface.
    """

    def __init__(
        self, secret: Secret, host: str | None, heartbeat: float | None = None, relay_on: str | None = None
    ) -> None:
        self._connection = trainer = Connection(secret, host, heartbeat)
        self.relay = relay = Relay(trainer, secret, relay_on) if relay_on else None
        self._fetchers: list[Fetcher] = [IpcFetcher(trainer), FileFetcher(trainer), NetworkFetcher(trainer, relay)]
        self._held: Key | None = None
        self._layout: ShardLayout | None = None

    def receive(self, version: Version, current: Weights, kind: AssemblerKind | None = None) -> dict[str, Tensor]:
        """Fetch and verify every shard. Returns new tensors on the device of `current`, which is not changed.

        If `current` is not the version that was received last, deltas fail their checksums and a whole copy is fetched.
        `kind` makes an assembler of the caller's own, which may put the tensors elsewhere.
        """
        with refusing(version), side_stream(device_of(current)):
            tensors = self._fetch(version, current, kind)
        hand_over(tensors.values())
        self._held = key_of(version)
        return tensors

    def close(self) -> None:
        if self.relay:
            self.relay.close()
        self._connection.close()

    def _fetch(self, version: Version, current: Weights, kind: AssemblerKind | None) -> dict[str, Tensor]:
        count = len(version["shards"])
        if not self._layout or (self._layout.count, self._layout.header) != (count, header(current)):
            self._layout = ShardLayout(current, count)
        kind = kind or (DeviceAssembler if device_of(current).type == "cuda" else HostAssembler)
        with contextlib.closing(kind(self._layout, version["shards"], current)) as assembler:
            for fetcher in self._fetchers:
                fetcher.fetch(version, assembler.missing, assembler, self._held)
                if not assembler.missing:
                    return assembler.tensors
        raise WeightsRefused("no transport reaches the trainer")
