"""How a run's workers call one particular process of another worker, and how they register with the manager."""

import collections
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, NamedTuple

from realsys.control.client import EncodedCall
from realsys.control.panel import Panel
from realsys.control.server import WATCH, Address
from realsys.control.worker import BaseWorker
from realsys.protocol import ALWAYS, MANAGER


class Peer(NamedTuple):
    """One worker process. Unlike a call by name, a call to a peer never reaches its replacement."""

    name: str
    commands: str
    urgent: str

    def call(self, panel: Panel, command: str, **args: Any) -> "Future[Any]":
        """The call has no timeout: it fails when the process ends, and the controller ends a process that freezes."""
        return panel.submit_to(Address(self.commands, self.urgent), self.name, command, args)


class Mailbox:
    """Non-blocking calls for a sync worker. Replies queue up until its `poll` calls `deliver` to run their handlers."""

    def __init__(self, worker: BaseWorker) -> None:
        self._panel, self._wake = worker.peers, worker.wake
        self._arrived: collections.deque[MailboxReply] = collections.deque()

    def send(self, peer: Peer, message: EncodedCall, handler: Callable[..., None] | None = None, *args: Any) -> None:
        """Call `peer`, with no timeout. A later `deliver` runs `handler(reply, *args)`."""
        self._panel.post_to(Address(peer.commands, peer.urgent), peer.name, message, MailboxReply(self, handler, args))

    def watch(self, peer: Peer, on_end: Callable[[Peer], None]) -> None:
        self.send(peer, EncodedCall(WATCH, {}), lambda _: on_end(peer))

    def deliver(self) -> None:
        while self._arrived:
            reply = self._arrived.popleft()
            if reply.handler:
                reply.handler(reply, *reply.args)


class MailboxReply:
    """The outcome of a call: its `error`, or its `result` if `error` is None."""

    __slots__ = ("_mailbox", "args", "error", "handler", "result")

    def __init__(self, mailbox: Mailbox, handler: Callable[..., None] | None, args: tuple[Any, ...]) -> None:
        self._mailbox, self.handler, self.args = mailbox, handler, args
        self.error: BaseException | None = None

    def set_result(self, result: Any) -> None:
        self.result = result
        self._mailbox._arrived.append(self)
        self._mailbox._wake()

    def set_exception(self, error: BaseException) -> None:
        self.error = error
        self.set_result(None)


def register_with_manager(worker: BaseWorker, command: str, **details: Any) -> None:
    """Register a worker with the manager, and with every manager that replaces it.

    The manager never answers this call. So the call stays open, and is retried whenever the manager is restarted.
    """
    peer = Peer(worker.worker_name, *worker.worker_process.address)
    worker.peers.submit(MANAGER, command, {"peer": peer, **details}, timeout=None, retries=ALWAYS)
