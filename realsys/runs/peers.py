"""How the workers of a run reach each other."""

from concurrent.futures import Future
from typing import Any, NamedTuple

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


class Peer(NamedTuple):
    """One process. Unlike a call by name, a call to it never reaches its replacement."""

    name: str
    commands: str
    urgent: str

    def call(self, panel: Panel, command: str, **args: Any) -> "Future[Any]":
        """It waits as long as the process lives; the controller ends one that freezes."""
        return panel._send(Address(self.commands, self.urgent), self.name, command, args, None)

    def watch(self, panel: Panel) -> "Future[Any]":
        return self.call(panel, WATCH)


def enlist(worker: BaseWorker, command: str, **details: Any) -> None:
    """Make a worker known to the manager. That never answers, so the call goes on to each of its replacements."""
    peer = Peer(worker.worker_name, *worker._realsys_runtime.server.address)
    worker.peers.submit(MANAGER, command, {"peer": peer, **details}, timeout=None, retries=ALWAYS)
