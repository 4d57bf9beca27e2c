"""Runs workers on the nodes of a Slurm job, through the agent on each."""

import asyncio
import os
import socket
from concurrent.futures import Future
from typing import Any

from realsys import snapshot
from realsys.control.client import Client
from realsys.control.directory import STORE_VARIABLE
from realsys.control.errors import RemoteError, RequestTimeout, WorkerDied
from realsys.control.security import Secret
from realsys.errors import ConfigError, RealsysError
from realsys.launch.hardware import Host, Memory
from realsys.launch.local import python_path
from realsys.launch.node_assignment import NodeAssigner
from realsys.launch.placement import VISIBLE, Place, ProcessHandle
from realsys.launch.remote import NodeLost, RemoteProcess
from realsys.launch.slurm import START_SECONDS, AgentStep

CONNECT_SECONDS = 60.0
RETRY_SECONDS = 2.0


class _AgentLink:
    """The `NodeLink` to one node's agent."""

    def __init__(self, client: Client, heartbeat: float, host: str, address: str, endpoint: str) -> None:
        self.host, self.address = host, address
        self._client, self._heartbeat, self._endpoint = client, heartbeat, endpoint

    def submit(self, method: str, *args: Any, timeout: float | None = None) -> "Future[Any]":
        name = f"the agent on {self.host}"
        try:
            return self._client.call(self._endpoint, name, method, {"args": args}, timeout, self._heartbeat)
        except WorkerDied as error:  # the controller has closed
            failed: Future[Any] = Future()
            failed.set_exception(error)
            return failed

    def result(self, call: "Future[Any]", timeout: float | None = None) -> Any:
        try:
            return call.result(timeout)
        except (RealsysError, TimeoutError) as error:
            raise NodeLost(f"{self.host} does not answer at {self.address}: {str(error) or 'timed out'}") from None


class SlurmPlacer:
    """A worker keeps its node and GPUs through restarts. If a node fails, Slurm requeues the job on others."""

    def __init__(self, step: AgentStep, client: Client, heartbeat: float, shares_store: bool) -> None:
        self._step, self._client, self._heartbeat, self._shares_store = step, client, heartbeat, shares_store

    def connect(self, interface: str | None, secret: Secret) -> str | None:
        """Have the agents listen. Returns the interface on which the controller must listen."""
        nodes, here = self._step.gather(), socket.gethostname()
        others = [node for node in nodes if node["host"] != here]
        if others and interface is None:
            raise ConfigError(
                f"the Slurm job has other hosts, such as {others[0]['host']}, but realsys listens only on loopback "
                "by default. Set network.interface=auto (for a controller: interface='auto') to use "
                "the network that Slurm uses, or name a network interface that all nodes have"
            )
        # Slurm tells each task the address from which srun has reached its node. This host's own may be loopback.
        own_address = others[0]["launch_address"] if others else "127.0.0.1"
        self._step.send({"secret_file": secret.path, "interface": interface, "controller_address": own_address})
        self._nodes = [
            _AgentLink(self._client, self._heartbeat, node["host"], node["address"], node["endpoint"])
            for node in self._step.gather()
        ]
        try:
            self._gpus = self._ask_all(CONNECT_SECONDS, "gpus")
        except NodeLost as error:
            raise ConfigError(f"{error}. Set network.interface to one on which the nodes reach each other") from None
        home = next((index for index, node in enumerate(self._nodes) if node.host == here), 0)
        self._assigner = NodeAssigner(self._gpus, home)
        return own_address if interface == "auto" else interface

    def survey(self) -> list[Host]:
        return [
            Host(name, Memory(*memory), [Memory(*gpu) for gpu in gpus], resources)
            for name, memory, gpus, resources in self._ask_all(START_SECONDS, "survey")
        ]

    def gpus(self) -> int:
        return sum(map(len, self._gpus))

    def check(self, places: list[Place], growing: bool) -> None:
        self._assigner.assign_all(places)

    async def spawn(self, place: Place, flags: list[str], env: dict[str, str]) -> ProcessHandle:
        index, gpus = self._assigner.assign(place)
        node = self._nodes[index]
        env = ({VISIBLE: ",".join(gpus)} if gpus else {}) | env
        flags = [*flags, "--worker-server-type=slurm", f"--interface={node.address}"]
        while True:  # until the node answers, or the worker's startup times out
            self._step.check_running()
            try:
                return await self._spawn(node, flags, dict(env))
            except RemoteError as error:
                raise RealsysError(f"{node.host} could not start it: {error.message}") from None
            except (WorkerDied, RequestTimeout):
                await asyncio.sleep(RETRY_SECONDS)

    def release(self, process: Any) -> None:
        process.release()

    def vacate(self, place: Place) -> None:
        self._assigner.vacate(place)

    async def _spawn(self, node: _AgentLink, flags: list[str], env: dict[str, str]) -> RemoteProcess:
        if node.host != socket.gethostname():
            files = await asyncio.to_thread(snapshot.CodeSnapshot(env[snapshot.VARIABLE]).pack)
            env[snapshot.VARIABLE] = await asyncio.wrap_future(node.submit("store_code", files))
            if not self._shares_store:  # a private store can't be reached from there, so the controller answers lookups
                env[STORE_VARIABLE] = ""
        search = [each for each in python_path().split(os.pathsep) if each]
        pid = await asyncio.wrap_future(node.submit("spawn", flags, env, search, os.getcwd()))
        return RemoteProcess(node, pid, node.host)

    def _ask_all(self, timeout: float, method: str, *args: Any) -> list[Any]:
        calls = [node.submit(method, *args, timeout=timeout) for node in self._nodes]
        return [node.result(call) for node, call in zip(self._nodes, calls, strict=True)]
