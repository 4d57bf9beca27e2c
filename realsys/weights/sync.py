"""The two ends of a weight update, and the list of transports at each.

The trainer's `Publisher` offers each version on every transport. A server's `Receiver` fetches it by the fastest one
that reaches the trainer.
"""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from realsys.control.security import Secret
from realsys.models.cuda.streams import hand_over, side_stream
from realsys.protocol import Version, WeightsRefused
from realsys.weights.endpoint import Connection, Endpoint
from realsys.weights.serialization import Weights, device_of
from realsys.weights.transports.cuda_ipc import IpcFetcher, IpcSender
from realsys.weights.transports.file import FileFetcher, FileSender
from realsys.weights.transports.interface import Fetcher, PublishedWeights, Sender
from realsys.weights.transports.network import NetworkFetcher, NetworkSender
from realsys.weights.transports.relay import Relay
from realsys.weights.version import Key, key_of, refusing

Receive = Callable[[Version, Weights], dict[str, Tensor]]


class Publisher:
    """Not thread-safe. With `ipc`, the publisher may keep one copy of the weights on their GPU."""

    def __init__(self, folder: str, secret: Secret, interface: str | None = None, ipc: bool = False) -> None:
        files = FileSender(folder)
        self._senders: list[Sender] = [IpcSender(ipc), files, NetworkSender(files)]  # each may use those before it
        commands = {name: command for sender in self._senders for name, command in sender.commands.items()}
        self._endpoint, self._snapshot = Endpoint(secret, interface, commands), PublishedWeights((-1, -1), {})
        self.address = self._endpoint.address

    @property
    def overwrites(self) -> bool:
        """Whether the next `publish` overwrites the last version, so that servers can no longer fetch it."""
        return self._snapshot.is_copy

    def publish(self, key: Key, weights: Weights) -> dict[str, Any]:
        """Returns the fields of `Version`, except the probe's. `weights` may change after this returns."""
        self._snapshot.expire()
        self._snapshot = snapshot = PublishedWeights(key, weights)
        fields = {"rollback": key[0], "number": key[1], "source": self.address}
        with side_stream(device_of(weights)):
            for sender in self._senders:
                fields |= sender.publish(snapshot)
        if not snapshot.is_copy:
            snapshot.expire()  # weights that were gathered from shards need not stay in memory
        return fields

    def release(self, oldest: Key) -> None:
        """Free the versions before `oldest`. Every active server holds that version or a later one."""
        for sender in self._senders:
            sender.release(oldest)

    def close(self) -> None:
        self._snapshot.expire()
        self._endpoint.close()
        for sender in reversed(self._senders):
            sender.close()


class Receiver:
    """`host` is the address that this server is bound to. With None, only the network transport is used."""

    def __init__(
        self, secret: Secret, host: str | None, heartbeat: float | None = None, relay: Relay | None = None
    ) -> None:
        self._connection = trainer = Connection(secret, host, heartbeat)
        self._fetchers: list[Fetcher] = [IpcFetcher(trainer), FileFetcher(trainer), NetworkFetcher(trainer, relay)]
        self._held: Key | None = None

    def receive(self, version: Version, current: Weights) -> dict[str, Tensor]:
        """Fetch and verify a version. Returns new tensors on the device of `current`, which is not changed.

        If `current` is not the version that was received last, a delta fails its checksum and a whole copy is fetched.
        """
        with refusing(version), side_stream(device_of(current)):
            tensors = self._fetch(version, current)
        hand_over(tensors.values())
        self._held = key_of(version)
        return tensors

    def close(self) -> None:
        self._connection.close()

    def _fetch(self, version: Version, current: Weights) -> dict[str, Tensor]:
        for fetcher in self._fetchers:
            if (tensors := fetcher.fetch(version, current, self._held)) is not None:
                return tensors
        raise WeightsRefused("no transport reaches the trainer")
