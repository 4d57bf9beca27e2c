"""The trainer's end of a weight update: it offers each version on every transport."""

from typing import Any

from realsys.control.security import Secret
from realsys.models.cuda.streams import side_stream
from realsys.weights.endpoint import Endpoint
from realsys.weights.serialization import Weights, device_of
from realsys.weights.transports.cuda_ipc import IpcSender
from realsys.weights.transports.file import FileSender
from realsys.weights.transports.interface import PublishedWeights, Sender
from realsys.weights.transports.network import NetworkSender
from realsys.weights.version import Key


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
