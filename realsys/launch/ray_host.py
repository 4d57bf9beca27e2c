"""The Ray host actor: it reserves one worker's resources, and runs the worker as a child process on its node.

The worker does not run inside the actor. Its class is imported by our own process, which reports the real import error,
and a killed or frozen worker is handled by the same code as on one machine.
"""

import contextlib
import functools
import os
import queue
import socket
import sys
import threading
from typing import IO, Any, TypedDict

from realsys.errors import ConfigError
from realsys.launch.local import Process, shared_launcher
from realsys.launch.placement import RUN_WORKER
from realsys.snapshot import CodeSnapshot

OutputEvent = tuple[int, bytes] | int  # (0 for stdout or 1 for stderr, data); the last event is the exit code
HOME_VARIABLE = "REALSYS_HOME"  # the user's real HOME, when realsys has started Ray under a temporary one
_LAST_OUTPUT_SECONDS = 0.25  # a child that outlives the worker keeps its pipes open


class Node(TypedDict):
    id: str
    host: str
    address: str
    gpus: list[str]
    shares_filesystem: bool  # whether the controller's scratch folders are visible there


class RayHostActor:
    """`ray_placer.py` calls these methods by their names, as strings."""

    def __init__(self) -> None:
        self._launcher = shared_launcher()
        self._processes: dict[int, tuple[Process, queue.Queue[OutputEvent]]] = {}

    def describe_node(self, controller_folder: str) -> Node:
        import ray

        return Node(
            id=ray.get_runtime_context().get_node_id(),
            host=socket.gethostname(),
            address=ray.util.get_node_ip_address(),
            gpus=sorted(map(str, ray.get_gpu_ids())),  # as they stand in the node's CUDA_VISIBLE_DEVICES
            shares_filesystem=os.path.isdir(controller_folder),
        )

    def store_code(self, files: dict[bytes, bytes]) -> str:
        CodeSnapshot(folder := self._launcher.scratch_folder()).unpack(files)
        return folder

    def store_secret(self, content: bytes) -> str:
        path = os.path.join(self._launcher.scratch_folder(), "secret")
        with open(os.open(path, os.O_WRONLY | os.O_CREAT, 0o600), "wb") as file:
            file.write(content)
        return path

    def spawn(self, flags: list[str], env: dict[str, str], search: list[str], folder: str) -> int:
        """`search` is the controller's import path, and `folder` its working directory."""
        search = [*search, *filter(None, [os.environ.get("PYTHONPATH")])]
        env = {"PYTHONPATH": os.pathsep.join(search)} | env
        if HOME_VARIABLE in os.environ:
            env.setdefault("HOME", os.environ[HOME_VARIABLE])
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
        return self._processes[pid][1].get()

    def call_process(self, pid: int, method: str, *args: Any) -> None:
        """Call a method of the child's `Process`, if the child has not been released."""
        if found := self._processes.get(pid):
            getattr(found[0], method)(*args)

    def release(self, pid: int) -> None:
        del self._processes[pid]


host_actor = functools.cache(RayHostActor)  # one instance for each actor process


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
