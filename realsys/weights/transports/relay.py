"""A server passes the version that it has just fetched on to other servers."""

from typing import NamedTuple

import numpy as np

from realsys.weights.sender import Sender
from realsys.weights.transports.delta import Changes
from realsys.weights.transports.file import Key
from realsys.weights.version import WeightsRefused


class Fetched(NamedTuple):
    version: Key
    base: Key | None
    header: bytes
    # By offset. The pieces are views of the tensors that serve, and the changes are as they came.
    pieces: dict[int, np.ndarray]
    changes: dict[int, Changes]


class Relay(Sender):
    fetched: Fetched | None = None

    def _admit(self, receiver: str, keys: list[Key]) -> None:
        self._holding(keys[0])

    def _header(self, version: Key, base: Key | None = None) -> bytes:
        return self._holding(version).header

    def _piece(self, version: Key, base: Key | None = None, *, offset: int, size: int, width: int) -> Changes | bytes:
        held = self._holding(version)
        return held.changes[offset] if base == held.base and offset in held.changes else held.pieces[offset].tobytes()

    def _holding(self, version: Key) -> Fetched:
        if (held := self.fetched) is None or held.version != version:
            raise WeightsRefused("that server does not have it")
        return held
