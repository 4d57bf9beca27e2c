"""How the workers of a run reach each other."""

import collections
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, NamedTuple, NotRequired, TypedDict

from realsys.control.client import Message
from realsys.control.panel import Panel
from realsys.control.server import WATCH, Address
from realsys.control.worker import BaseWorker
from realsys.errors import RealsysError

MANAGER, MASTER, TRAINER = "gserver_manager/0", "master_worker/0", "model_worker/0"
ALWAYS = 1 << 30  # as `retries`: the call follows its worker through every restart


class OutOfStep(RealsysError):
    """The worker has been replaced since its caller last agreed with it on where the run stands."""


class RunFailed(RealsysError):
    """The run can't go on, and no restart would help."""


class RunStopped(RealsysError):
    """The run was told to stop before its end, and can be resumed."""

    def __init__(self, cause: str) -> None:
        super().__init__(f"stopped by {cause}")


class Version(TypedDict):
    number: int
    rollback: int  # numbers are used again after a rollback; this count is not
    source: str  # the publisher's endpoint
    relay: NotRequired[str]  # that of a server which has the version, and is to be asked first
    path: str  # where its file is, or would be, on the trainer's host
    checksums: NotRequired[str]  # of that file, once it is written
    device_checksum: NotRequired[str]  # of its copy on the trainer's GPU, if there is one
    # A short fixed sequence, and the trainer's log-probability of each token after the first.
    probe_ids: list[int]
    probe_logprobs: list[float]


class Peer(NamedTuple):
    """One process. Unlike a call by name, a call to it never reaches its replacement."""

    name: str
    commands: str
    urgent: str

    def call(self, panel: Panel, command: str, **args: Any) -> "Future[Any]":
        """It waits as long as the process lives; the controller ends one that freezes."""
        return panel.submit_to(Address(self.commands, self.urgent), self.name, command, args)


class Mailbox:
    """Calls to peers whose replies a sync worker handles in its own thread, when its `poll` calls `deliver`."""

    def __init__(self, worker: BaseWorker) -> None:
        self._panel, self._wake = worker.peers, worker.wake
        self._arrived: collections.deque[MailboxReply] = collections.deque()

    def send(self, peer: Peer, message: Message, handler: Callable[..., None] | None = None, *args: Any) -> None:
        """As `Peer.call`. `handler` gets the reply, and then `args`."""
        self._panel.post_to(Address(peer.commands, peer.urgent), peer.name, message, MailboxReply(self, handler, args))

    def watch(self, peer: Peer, on_end: Callable[[Peer], None]) -> None:
        self.send(peer, Message(WATCH, {}), lambda _: on_end(peer))

    def deliver(self) -> None:
        while self._arrived:
            reply = self._arrived.popleft()
            if reply.handler:
                reply.handler(reply, *reply.args)


class MailboxReply:
    """How a call ended: with an `error`, or else a `result`."""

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
    """Make a worker known to the manager. That never answers, so the call goes on to each of its replacements."""
    peer = Peer(worker.worker_name, *worker.worker_process.address)
    worker.peers.submit(MANAGER, command, {"peer": peer, **details}, timeout=None, retries=ALWAYS)
