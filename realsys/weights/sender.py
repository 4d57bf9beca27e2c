"""The sending side of the network transport."""

import functools
import threading
from collections.abc import Callable
from typing import Any

from realsys.control.channel import Waiter
from realsys.control.errors import UnknownCommand
from realsys.control.security import Secret
from realsys.control.server import Call, Server
from realsys.weights.transports.delta import Changes
from realsys.weights.transports.file import Key


class Sender:
    """It has a socket and a thread of its own, so that no pass of a model holds it up. Unasked, it does nothing."""

    def __init__(self, secret: Secret, interface: str | None) -> None:
        self._server, self._closing = Server(secret, interface), False
        self.endpoint = self._server.address.commands
        self._server.start(lambda call: None)
        self._thread = threading.Thread(target=self._serve, name="realsys-source", daemon=True)
        self._thread.start()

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
        self._admit(call.args.pop("receiver"), keys)
        return commands[call.command](*keys, **call.args)

    def _admit(self, receiver: str, keys: list[Key]) -> None:
        """Raise WeightsRefused unless the first of the versions is here."""
        raise NotImplementedError

    def _header(self, version: Key, base: Key | None = None) -> bytes:
        raise NotImplementedError

    def _piece(self, version: Key, base: Key | None = None, *, offset: int, size: int, width: int) -> Changes | bytes:
        """`size` bytes in elements of `width`: the changes since `base`, or else all of them."""
        raise NotImplementedError
