"""A worker's process on another node, under Ray or Slurm: the side that runs it, and the controller's handle."""

import contextlib
import os
import queue
import signal
import socket
import sys
import threading
from collections.abc import Callable
from concurrent.futures import Future, InvalidStateError
from typing import IO, Any, Protocol

from realsys.errors import ConfigError, RealsysError
from realsys.launch.local import Process, shared_launcher
from realsys.launch.placement import RUN_WORKER
from realsys.snapshot import CodeSnapshot

OutputEvent = tuple[int, bytes] | int  # (0 for stdout or 1 for stderr, data); the last event is the exit code
KILL_SECONDS = 5.0
_LAST_OUTPUT_SECONDS = 0.25  # a child that outlives the worker keeps its pipes open


class NodeLost(RealsysError):
    """A call to a node got no answer."""


class NodeLink(Protocol):
    """Calls the methods of one node's `NodeProcesses`, by their names."""

    def submit(self, method: str, *args: Any) -> Any:
        """Send a call without waiting. Returns a handle for `result`."""

    def result(self, call: Any, timeout: float | None = None) -> Any:
        """Wait for the call's result, or raise NodeLost."""


class NodeProcesses:
    """Runs on a node, and starts workers as its own children."""

    def __init__(self) -> None:
        self._launcher = shared_launcher()
        self._processes: dict[int, tuple[Process, queue.Queue[OutputEvent]]] = {}

    def store_code(self, files: dict[bytes, bytes]) -> str:
        CodeSnapshot(folder := self._launcher.scratch_folder()).unpack(files)
        return folder

    def spawn(self, flags: list[str], env: dict[str, str], search: list[str], folder: str) -> int:
        """`search` is the controller's import path, and `folder` its working directory."""
        search = [*search, *filter(None, [os.environ.get("PYTHONPATH")])]
        env = {"PYTHONPATH": os.pathsep.join(search)} | env
        with contextlib.suppress(OSError):
            os.chdir(folder)
        try:
            process = self._launcher.spawn([sys.executable, *RUN_WORKER, *flags], env)
        except OSError as error:
            raise ConfigError(f"no process can be started on {socket.gethostname()}: {error}") from None
        self._processes[process.pid] = process, (events := queue.Queue[OutputEvent](16))
        threading.Thread(target=_queue_output, args=(process, events), daemon=True).start()
        return process.pid

    def read(self, pid: int) -> OutputEvent:
        """Wait for the next output of the child, or its exit code."""
        return self._processes[pid][1].get()

    def call_process(self, pid: int, method: str, *args: Any) -> None:
        """Call a method of the child's `Process`, if the child has not been released."""
        if found := self._processes.get(pid):
            getattr(found[0], method)(*args)

    def release(self, pid: int) -> None:
        del self._processes[pid]


class RemoteProcess:
    """The controller's handle. The output is relayed into local pipes, so the worker looks like a local child.

    `abandon` is called if the worker must be killed and its node does not answer.
    """

    def __init__(self, link: NodeLink, pid: int, host: str, abandon: Callable[[], None] = lambda: None) -> None:
        self._link, self.pid, self.host, self._abandon = link, pid, host, abandon
        readers, writers = zip(os.pipe(), os.pipe(), strict=True)
        self.stdout: IO[bytes] = open(readers[0], "rb")  # noqa: SIM115
        self.stderr: IO[bytes] = open(readers[1], "rb")  # noqa: SIM115
        self.exited: Future[int] = Future()
        self.exited.set_running_or_notify_cancel()
        threading.Thread(target=self._relay, args=writers, name="realsys-relay", daemon=True).start()

    def send(self, number: int) -> None:
        self._call_process("send", int(number))

    def terminate(self) -> None:
        self._call_process("terminate")

    def kill_if_stopped(self) -> None:
        self._call_process("kill_if_stopped")

    def kill_tree(self) -> None:
        try:
            self._link.result(self._call_process("kill_tree"), KILL_SECONDS)
        except NodeLost:  # if the node returns, the worker learns that the controller has dropped it
            self._end(-signal.SIGKILL)
            self._abandon()

    def release(self) -> None:
        self._link.submit("release", self.pid)

    def _call_process(self, method: str, *args: Any) -> Any:
        return self._link.submit("call_process", self.pid, method, *args)

    def _relay(self, stdout: int, stderr: int) -> None:
        with open(stdout, "wb", 0) as out, open(stderr, "wb", 0) as errors:
            while True:
                try:
                    event = self._link.result(self._link.submit("read", self.pid))
                except NodeLost as error:
                    with contextlib.suppress(OSError):
                        if not self.exited.done():
                            errors.write(f"{error}\n".encode())
                    event = 1
                if isinstance(event, int):
                    return self._end(event)
                with contextlib.suppress(OSError):
                    (out, errors)[event[0]].write(event[1])

    def _end(self, code: int) -> None:
        with contextlib.suppress(InvalidStateError):
            self.exited.set_result(code)


def _queue_output(process: Process, events: "queue.Queue[OutputEvent]") -> None:
    def copy(stream: int, pipe: IO[bytes]) -> None:
        with pipe:
            while data := os.read(pipe.fileno(), 1 << 16):
                events.put((stream, data))

    pipes = enumerate((process.stdout, process.stderr))
    for thread in (threads := [threading.Thread(target=copy, args=each, daemon=True) for each in pipes]):
        thread.start()
    code = process.exited.result()
    for thread in threads:
        thread.join(_LAST_OUTPUT_SECONDS)
    events.put(code)
