"""The server and the client for a receiver's authenticated requests to a publisher or a relay."""

import functools
import os
import threading
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from typing import Any

from realsys.addresses import url_host
from realsys.control.channel import Waiter
from realsys.control.client import Client
from realsys.control.errors import UnknownCommand
from realsys.control.security import Secret
from realsys.control.server import CommandServer, IncomingCall
from realsys.weights.version import Key

REQUEST_SECONDS = 120.0

# A command's arguments are the receiver's name, the version's key, optionally the key of the version that the receiver
# holds, and the request's keyword arguments. A slow command returns a future.
Commands = Mapping[str, Callable[..., Any]]


class Endpoint:
    """Serves `commands` on its own socket and thread, so that no forward or backward pass delays a reply."""

    def __init__(self, secret: Secret, interface: str | None, commands: Commands) -> None:
        self._server, self._commands, self._closing = CommandServer(secret, interface), commands, False
        self.address = self._server.address.commands
        self._server.start(lambda call: None)
        self._thread = threading.Thread(target=self._serve, name="realsys-source", daemon=True)
        self._thread.start()

    def close(self) -> None:
        self._closing = True
        self._server.wakeup.wake()
        self._thread.join()
        self._server.close()

    def _serve(self) -> None:
        waiter = Waiter(self._server.wakeup, self._server.descriptor)
        while not self._closing:
            if call := self._server.receive():
                call.run(functools.partial(self._answer, call))
            else:
                waiter.wait()

    def _answer(self, call: IncomingCall) -> Any:
        if call.command not in self._commands:
            raise UnknownCommand(f"a source of weights has no command {call.command!r}")
        keys = [(rollback, number) for rollback, number in call.args.pop("versions")]
        return self._commands[call.command](call.args.pop("receiver"), *keys, **call.args)


class Connection:
    """A receiver's client. `host` is the address that its server is bound to; with None, no trainer counts as local."""

    def __init__(self, secret: Secret, host: str | None, heartbeat: float | None) -> None:
        self._client, self._host, self._heartbeat, self._name = Client(secret), host, heartbeat, os.urandom(8).hex()

    def is_local(self, source: str) -> bool:
        """Whether that endpoint is on this host."""
        return self._host is not None and source.startswith(f"tcp://{url_host(self._host)}:")

    def ask(
        self, source: str, command: str, key: Key, base: Key | None = None, extra_seconds: float = 0, **args: Any
    ) -> "Future[Any]":
        args |= {"receiver": self._name, "versions": [key, base] if base else [key]}
        name = "that server" if command == "forward" else "the trainer"
        return self._client.call(source, name, command, args, REQUEST_SECONDS + extra_seconds, self._heartbeat)

    def close(self) -> None:
        self._client.close()
