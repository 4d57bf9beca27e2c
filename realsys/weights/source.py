"""The sending side of the network transport: it serves the versions in a folder, and removes those that are spent."""

import functools
import threading
import time
from collections.abc import Callable
from typing import Any

import numpy as np

from realsys.control.channel import Waiter
from realsys.control.errors import UnknownCommand
from realsys.control.security import Secret
from realsys.control.server import Call, Server
from realsys.weights.changes import Changes, find_changes
from realsys.weights.files import Key, path_of, published
from realsys.weights.layout import PIECE_BYTES, read_header
from realsys.weights.version import WeightsRefused

# A receiver that is behind claims what it fetches and what it holds. Otherwise a newcomer whose whole copy takes
# longer than a step would never finish it, nor be sent changes.
CLAIM_SECONDS = 120.0
MAX_CLAIMED = 2


class Source:
    """It has a socket and a thread of its own, so that no pass of the trainer holds it up. Unasked, it does nothing."""

    def __init__(self, folder: str, secret: Secret, interface: str | None = None) -> None:
        self._folder, self._server, self._closing = folder, Server(secret, interface), False
        self.endpoint = self._server.address.commands
        self._claims: dict[str, tuple[float, list[Key]]] = {}  # by receiver, with the time at which each lapses
        self._found: dict[tuple[Key, Key], dict[tuple[int, int, int], Changes | None]] = {}  # once for all receivers
        self._lock = threading.Lock()
        self._server.start(lambda call: None)
        self._thread = threading.Thread(target=self._serve, name="realsys-source", daemon=True)
        self._thread.start()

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

    def close(self) -> None:
        self._closing = True
        self._server.bell.ring()
        self._thread.join()
        self._server.close()

    def _serve(self) -> None:
        waiter = Waiter(self._server.bell, self._server.descriptor)
        while not self._closing:
            if call := self._server.receive():
                call.run(functools.partial(self._answer, call))
            else:
                waiter.wait()

    def _answer(self, call: Call) -> Any:
        commands: dict[str, Callable[..., Any]] = {"header": self._header, "piece": self._piece, "hold": lambda *_: 0}
        if call.command not in commands:
            raise UnknownCommand(f"a source of weights has no command {call.command!r}")
        keys = [(rollback, number) for rollback, number in call.args.pop("versions")]
        with self._lock:
            self._claims[call.args.pop("receiver")] = time.monotonic() + CLAIM_SECONDS, keys
            if not path_of(self._folder, keys[0]).exists():
                raise WeightsRefused("the trainer no longer has it")
        return commands[call.command](*keys, **call.args)

    def _header(self, version: Key, base: Key | None = None) -> bytes:
        with open(path_of(self._folder, version), "rb") as file:
            return read_header(file)

    def _piece(self, version: Key, base: Key | None = None, *, offset: int, size: int, width: int) -> Changes | bytes:
        """`size` bytes in elements of `width`: the changes since `base`, or else all of them."""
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
