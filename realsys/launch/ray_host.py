"""What a Ray actor does: hold one worker's resources, and run its process on this node.

The worker is not the actor. So its class is imported by a process of ours, which tells the real error, and a worker
that is killed or frozen is handled by the same code as on one machine.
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
from realsys.launch.local import LocalLauncher, Process
from realsys.launch.placement import RUN_WORKER
from realsys.snapshot import CodeSnapshot

News = tuple[int, bytes] | int  # a stream and what was written to it; last, the exit code
HOME_VARIABLE = "REALSYS_HOME"  # the user's, in a Ray that realsys has started with another
_LAST_OUTPUT_SECONDS = 0.25  # a child that outlives the worker keeps its pipes open


class Node(TypedDict):
    id: str
    host: str
    address: str
    gpus: list[str]
    at_home: bool  # whether it sees the controller's own scratch folders


class RayHostActor:
    def __init__(self) -> None:
        self._launcher = LocalLauncher(detached=True)
        self._processes: dict[int, tuple[Process, queue.Queue[News]]] = {}

    def describe_node(self, home: str) -> Node:
        import ray

        return Node(
            id=ray.get_runtime_context().get_node_id(),
            host=socket.gethostname(),
            address=ray.util.get_node_ip_address(),
            gpus=sorted(map(str, ray.get_gpu_ids())),  # as they stand in the node's CUDA_VISIBLE_DEVICES
            at_home=os.path.isdir(home),
        )

    def take_code(self, files: dict[bytes, bytes]) -> str:
        CodeSnapshot(folder := self._launcher.scratch_folder()).unpack(files)
        return folder

    def keep_secret(self, content: bytes) -> str:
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
        self._processes[process.pid] = process, (news := queue.Queue[News](16))
        threading.Thread(target=_gather, args=(process, news), daemon=True).start()
        return process.pid

    def read(self, pid: int) -> News:
        return self._processes[pid][1].get()

    def tell(self, pid: int, method: str, *args: Any) -> None:
        if found := self._processes.get(pid):
            getattr(found[0], method)(*args)

    def release(self, pid: int) -> None:
        self._launcher.release(self._processes.pop(pid)[0])


keeper = functools.cache(RayHostActor)  # the one of this process


def _gather(process: Process, news: "queue.Queue[News]") -> None:
    def copy(stream: int, pipe: IO[bytes]) -> None:
        with pipe:
            while data := os.read(pipe.fileno(), 1 << 16):
                news.put((stream, data))

    pipes = enumerate((process.stdout, process.stderr))
    for thread in (threads := [threading.Thread(target=copy, args=each, daemon=True) for each in pipes]):
        thread.start()
    code = process.exited.result()
    for thread in threads:
        thread.join(_LAST_OUTPUT_SECONDS)
    news.put(code)
