"""Part of the network transport: a server passes the version that it has just fetched on to other servers."""

from typing import NamedTuple

import numpy as np

from realsys.control.security import Secret
from realsys.protocol import WeightsRefused
from realsys.weights.endpoint import Commands, Endpoint
from realsys.weights.transports.delta import Delta
from realsys.weights.version import Key


class Fetched(NamedTuple):
    key: Key
    base: Key | None
    header: bytes
    # By offset. On a CPU the chunks are views of the received tensors. For a GPU they are a copy on the host, since
    # the weights that serve there are overwritten by a swap and unmapped by a sleep.
    chunks: dict[int, np.ndarray]
    deltas: dict[int, Delta]  # by offset, as received


class Relay:
    """Answers the same requests as the trainer's `NetworkSender`."""

    def __init__(self, secret: Secret, interface: str | None) -> None:
        self.fetched: Fetched | None = None
        commands: Commands = {"header": self._header, "chunk": self._chunk, "hold": lambda receiver, key: None}
        self._endpoint = Endpoint(secret, interface, commands)
        self.address = self._endpoint.address

    def close(self) -> None:
        self._endpoint.close()

    def _header(self, receiver: str, key: Key, base: Key | None = None) -> bytes:
        return self._holding(key).header

    def _chunk(
        self, receiver: str, key: Key, base: Key | None = None, *, offset: int, size: int, width: int
    ) -> Delta | bytes:
        held = self._holding(key)
        return held.deltas[offset] if base == held.base and offset in held.deltas else held.chunks[offset].tobytes()

    def _holding(self, key: Key) -> Fetched:
        if (held := self.fetched) is None or held.key != key:
            raise WeightsRefused("the relaying server does not have it")
        return held
