"""What a transport implements: a `Sender` in each rank of the trainer, and a `Fetcher` in each server.

A new transport is a file in this folder, an entry in each of the two lists of `weights/sync.py`, and any fields of its
own in `protocol.Shard`.
"""

import contextlib
import threading
from collections.abc import Iterator
from typing import Any, Protocol

from realsys.protocol import Version, VersionReplaced
from realsys.weights.assembler import Assembler
from realsys.weights.endpoint import Commands
from realsys.weights.shards import LocalShard
from realsys.weights.version import Key


class PublishedShard:
    """A rank's shard of a version.

    Unless `is_copy`, it reads the trainer's own tensors, which may change as soon as `publish` has returned. With a
    copy, senders can put their work off until a receiver asks.
    """

    def __init__(self, key: Key, shard: LocalShard, is_copy: bool) -> None:
        self.key, self.is_copy, self.expired = key, is_copy, False
        self._shard, self._lock = shard, threading.Lock()

    @contextlib.contextmanager
    def reading(self) -> Iterator[LocalShard]:
        """Lock the shard. The next `publish` waits for this lock, so never wait for a receiver inside it."""
        with self._lock:
            if self.expired:
                raise VersionReplaced("the trainer has moved on to a later one")
            yield self._shard

    def expire(self) -> None:
        with self._lock:
            self.expired = True


class Sender(Protocol):
    commands: Commands  # the requests that its fetcher may make; they run in the endpoint's thread

    def publish(self, snapshot: PublishedShard) -> dict[str, Any]:
        """Make a shard available, without waiting for any receiver. Returns this transport's fields of `Shard`."""

    def release(self, oldest: Key) -> None:
        """Free the versions before `oldest`. Every active server holds that version or a later one."""

    def close(self) -> None: ...


class Fetcher(Protocol):
    def fetch(self, version: Version, shards: list[int], assembler: Assembler, held: Key | None) -> None:
        """Fill those of `shards` that this transport reaches, and have the assembler `verify` them.

        The shards that it leaves go to the next transport. Raises WeightsRefused if one that it reaches is wrong.
        The server's weights are believed to be the version `held`. On a GPU this runs on the side stream.
        """
