"""What a transport implements: a `Sender` in the trainer, and a `Fetcher` in each server.

A new transport is a file in this folder, an entry in each of the two lists of `weights/sync.py`, and any fields of its
own in `protocol.Version`.
"""

import contextlib
import threading
from collections.abc import Iterator
from typing import Any, Protocol

from torch import Tensor

from realsys.protocol import Version, VersionReplaced
from realsys.weights.endpoint import Commands
from realsys.weights.serialization import Weights
from realsys.weights.version import Key


class PublishedWeights:
    """A version's tensors. At first they are the trainer's own, which may change as soon as `publish` has returned.

    A sender that copies them calls `move_to`. Later senders can then put their work off until a receiver asks.
    """

    def __init__(self, key: Key, weights: Weights) -> None:
        self.key, self.weights = key, weights
        self.is_copy = self.expired = False
        self._lock = threading.Lock()

    def move_to(self, copy: Weights) -> None:
        self.weights, self.is_copy = copy, True

    @contextlib.contextmanager
    def reading(self) -> Iterator[Weights]:
        """Lock the weights for reading.

        The next `publish` waits for this lock, so never wait for a receiver inside it.
        """
        with self._lock:
            if self.expired:
                raise VersionReplaced("the trainer has moved on to a later one")
            yield self.weights

    def expire(self) -> None:
        with self._lock:
            self.expired, self.weights = True, {}


class Sender(Protocol):
    commands: Commands  # the requests that its fetcher may make; they run in the endpoint's thread

    def publish(self, snapshot: PublishedWeights) -> dict[str, Any]:
        """Make a version available, without waiting for any receiver. Returns this transport's fields of `Version`."""

    def release(self, oldest: Key) -> None:
        """Free the versions before `oldest`. Every active server holds that version or a later one."""

    def close(self) -> None: ...


class Fetcher(Protocol):
    def fetch(self, version: Version, current: Weights, held: Key | None) -> dict[str, Tensor] | None:
        """Tensors like `current` and on its device, checked against the trainer's checksum, or WeightsRefused.

        None passes the version on to the next transport. `current` is believed to be the version `held`, and must not
        be changed. On a GPU this runs on the side stream, and may hold one more copy of the weights.
        """
