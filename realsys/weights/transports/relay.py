"""Part of the network transport: a server passes the trainer's replies on to other servers.

A relay is a cache of requests. It asks the next relay or the trainer once for each, whether its own server or another
wants it first. So a reply is passed on as soon as it arrives, and only the server that applies it checks it.
"""

import collections
import functools
import threading
from collections.abc import Hashable
from concurrent.futures import Future
from typing import Any, NamedTuple

from realsys.control.client import copy_outcome, fail
from realsys.control.errors import RemoteError
from realsys.control.security import Secret
from realsys.protocol import WeightsRefused
from realsys.weights.endpoint import Connection, Endpoint
from realsys.weights.version import Key

CACHE_BYTES = 1 << 30  # the deltas of about 90 GB of weights


class RelayedRequest(NamedTuple):
    """The arguments of `Connection.ask`, for a rank of the trainer."""

    source: str
    command: str
    key: Key
    base: Key | None
    extra_seconds: float
    args: dict[str, Any]

    def send(self, connection: Connection) -> "Future[Any]":
        return connection.ask(self.source, self.command, self.key, self.base, self.extra_seconds, **self.args)


class Relay:
    """It keeps the latest version's replies, and drops the oldest of them beyond CACHE_BYTES."""

    def __init__(self, connection: Connection, secret: Secret, interface: str | None) -> None:
        self._connection, self._lock, self._key = connection, threading.Lock(), (-1, -1)
        self._replies: dict[Hashable, Future[Any] | None] = {}  # None for one that was dropped
        self._sizes, self._size = collections.deque[tuple[Hashable, int]](), 0
        self._lost: set[str] = set()  # the relays that have failed during this version
        self._endpoint = Endpoint(secret, interface, {"forward": self._forward})
        self.address = self._endpoint.address

    def ask(self, request: RelayedRequest, relays: list[str]) -> "Future[Any]":
        """For this relay's own server. `relays` lead from here to the trainer."""
        return self._shared(request, relays) or request.send(self._connection)

    def close(self) -> None:
        self._endpoint.close()

    def _forward(
        self, receiver: str, key: Key, base: Key | None = None, *, request: list[Any], relays: list[str]
    ) -> "Future[Any]":
        source, command, seconds, args = request
        if not (reply := self._shared(RelayedRequest(source, command, key, base, seconds, args), relays)):
            # Fetching it again for each server below would make this relay a bottleneck.
            raise WeightsRefused("the relaying server no longer has it")
        return reply

    def _shared(self, request: RelayedRequest, relays: list[str]) -> "Future[Any] | None":
        name = (*request[:4], *request.args.values())
        with self._lock:
            if request.key > self._key:
                self._key, self._replies, self._lost = request.key, {}, set()
                self._sizes, self._size = collections.deque(), 0
            if request.key < self._key or name in self._replies:
                return self._replies.get(name)
            self._replies[name] = reply = Future[Any]()
        reply.add_done_callback(functools.partial(self._account, name))
        self._ask_upstream(request, relays, reply)
        return reply

    def _ask_upstream(self, request: RelayedRequest, relays: list[str], reply: "Future[Any]") -> None:
        """Ask the nearest relay. If it fails, ask the next one, and in the end the trainer."""

        def answered(answer: "Future[Any]") -> None:
            if not relays or not (error := answer.exception()):
                copy_outcome(answer, reply)
            elif isinstance(error, RemoteError):  # it has dropped the reply, or the trainer has refused it
                self._ask_upstream(request, [], reply)
            else:
                if relays[0] not in self._lost:
                    print(f"the server at {relays[0]} is passed over for version {request.key[1]}: {error}")
                self._lost.add(relays[0])
                self._ask_upstream(request, relays[1:], reply)

        source, command, key, base, seconds, args = request
        try:
            if relays := [relay for relay in relays if relay not in self._lost]:
                forwarded = {"request": [source, command, seconds, args], "relays": relays[1:]}
                answer = self._connection.ask(relays[0], "forward", key, base, seconds, **forwarded)
            else:
                answer = request.send(self._connection)
        except OSError as error:  # this server is closing
            fail(reply, error)
        else:
            answer.add_done_callback(answered)

    def _account(self, name: Hashable, reply: "Future[Any]") -> None:
        with self._lock:
            if self._replies.get(name) is not reply:
                return
            if reply.exception():
                del self._replies[name]  # a retry must ask again
                return
            self._sizes.append((name, _size_of(reply.result())))
            self._size += self._sizes[-1][1]
            while self._size > CACHE_BYTES:
                oldest, size = self._sizes.popleft()
                self._replies[oldest], self._size = None, self._size - size


def _size_of(reply: Any) -> int:
    """Of the bytes in a reply, which may be within lists."""
    return sum(map(_size_of, reply)) if isinstance(reply, list) else len(reply) if isinstance(reply, bytes) else 0
