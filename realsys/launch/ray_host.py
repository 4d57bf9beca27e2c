"""The Ray host actor: it reserves one worker's resources, and runs the worker as a child process on its node.

The worker does not run inside the actor. Its class is imported by our own process, which reports the real import error,
and a killed or frozen worker is handled by the same code as on one machine.
"""

import functools
import os
import socket
from typing import TypedDict

from realsys.launch.remote import NodeProcesses

HOME_VARIABLE = "REALSYS_HOME"  # the user's real HOME, when realsys has started Ray under a temporary one


class Node(TypedDict):
    id: str
    host: str
    address: str
    gpus: list[str]
    shares_filesystem: bool  # whether the controller's scratch folders are visible there


class RayHostActor(NodeProcesses):
    """`ray_placer.py` calls these methods by their names, as strings."""

    def describe_node(self, controller_folder: str) -> Node:
        import ray

        return Node(
            id=ray.get_runtime_context().get_node_id(),
            host=socket.gethostname(),
            address=ray.util.get_node_ip_address(),
            gpus=sorted(map(str, ray.get_gpu_ids())),  # as they stand in the node's CUDA_VISIBLE_DEVICES
            shares_filesystem=os.path.isdir(controller_folder),
        )

    def store_secret(self, content: bytes) -> str:
        path = os.path.join(self._launcher.scratch_folder(), "secret")
        with open(os.open(path, os.O_WRONLY | os.O_CREAT, 0o600), "wb") as file:
            file.write(content)
        return path

    def spawn(self, flags: list[str], env: dict[str, str], search: list[str], folder: str) -> int:
        home = {"HOME": os.environ[HOME_VARIABLE]} if HOME_VARIABLE in os.environ else {}
        return super().spawn(flags, home | env, search, folder)


host_actor = functools.cache(RayHostActor)  # one instance for each actor process
