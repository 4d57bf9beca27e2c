"""A server's end of a weight update: it fetches a version by the fastest transport that reaches the trainer."""

from collections.abc import Callable

from torch import Tensor

from realsys.control.security import Secret
from realsys.models.cuda.streams import hand_over, side_stream
from realsys.protocol import Version, WeightsRefused
from realsys.weights.endpoint import Connection
from realsys.weights.serialization import Weights, device_of
from realsys.weights.transports.cuda_ipc import IpcFetcher
from realsys.weights.transports.file import FileFetcher
from realsys.weights.transports.interface import Fetcher
from realsys.weights.transports.network import NetworkFetcher
from realsys.weights.transports.relay import Relay
from realsys.weights.version import Key, key_of, refusing

Receive = Callable[[Version, Weights], dict[str, Tensor]]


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
