"""The trainer's end of the network transport: it sends the versions in a folder, and removes those that are spent."""

import threading
import time

import numpy as np

from realsys.control.security import Secret
from realsys.weights.layout import PIECE_BYTES, read_header
from realsys.weights.sender import Sender
from realsys.weights.transports.delta import Changes, find_changes
from realsys.weights.transports.file import Key, path_of, published
from realsys.weights.version import WeightsRefused

# A receiver that is behind claims what it fetches and what it holds. Otherwise a newcomer whose whole copy takes
# longer than a step would never finish it, nor be sent changes.
CLAIM_SECONDS = 120.0
MAX_CLAIMED = 2


class Source(Sender):
    def __init__(self, folder: str, secret: Secret, interface: str | None = None) -> None:
        self._folder = folder
        self._claims: dict[str, tuple[float, list[Key]]] = {}  # by receiver, with the time at which each lapses
        self._found: dict[tuple[Key, Key], dict[tuple[int, int, int], Changes | None]] = {}  # once for all receivers
        self._lock = threading.Lock()
        super().__init__(secret, interface)

    def release(self, oldest: Key) -> None:
        """Remove the versions before `oldest`, but for those that are claimed."""
        with self._lock:
            self._claims = {name: claim for name, claim in self._claims.items() if claim[0] > time.monotonic()}
            claimed = {key for _, keys in self._claims.values() for key in keys}
            spent = {key for key in published(self._folder) if key < oldest}
            spent -= set(sorted(spent & claimed)[:MAX_CLAIMED])
            self._found = {pair: found for pair, found in self._found.items() if spent.isdisjoint(pair)}
            for key in spent:
                path_of(self._folder, key).unlink()

    def _admit(self, receiver: str, keys: list[Key]) -> None:
        with self._lock:
            self._claims[receiver] = time.monotonic() + CLAIM_SECONDS, keys
            if not path_of(self._folder, keys[0]).exists():
                raise WeightsRefused("the trainer no longer has it")

    def _header(self, version: Key, base: Key | None = None) -> bytes:
        with open(path_of(self._folder, version), "rb") as file:
            return read_header(file)

    def _piece(self, version: Key, base: Key | None = None, *, offset: int, size: int, width: int) -> Changes | bytes:
        if not 0 < size <= PIECE_BYTES:
            raise ValueError(f"a piece has 1 to {PIECE_BYTES} bytes, not {size}")

        def read(key: Key) -> bytes:
            with open(path_of(self._folder, key), "rb", buffering=0) as file:
                file.seek(offset)
                return file.read(size)

        with self._lock:
            if not base or not path_of(self._folder, base).exists():
                return read(version)
            found, place = self._found.setdefault((version, base), {}), (offset, size, width)
            if place in found:
                return found[place] or read(version)
            old, new = read(base), read(version)
        if len(old) != len(new):
            return new
        found[place] = find_changes(np.frombuffer(old, f"u{width}"), np.frombuffer(new, f"u{width}"))
        return found[place] or new
