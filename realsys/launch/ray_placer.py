"""Workers' processes on a Ray cluster, each under an actor that is a `Keeper`. Ray ends those with their owner."""

import asyncio
import contextlib
import logging
import os
import signal
import threading
from collections.abc import Callable
from concurrent.futures import Future, InvalidStateError
from pathlib import Path
from typing import IO, Any

import ray
from ray.exceptions import RayError, RayTaskError
from ray.util.placement_group import placement_group, remove_placement_group
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy, PlacementGroupSchedulingStrategy

from realsys import snapshot
from realsys.errors import RealsysError
from realsys.launch import ray_cluster
from realsys.launch.local import python_path
from realsys.launch.placement import VISIBLE, Demand, Place, Running
from realsys.launch.ray_host import Node

logger = logging.getLogger(__name__)

ATTEMPTS = 4  # a node may be lost while a worker is on its way there
SLOW_SECONDS = 15.0
KILL_SECONDS = 5.0
# Ray sends an actor that needs nothing to a random node, whatever its strategy, and refuses an empty bundle.
_A_BYTE = {"memory": 1.0}


class RemoteProcess:
    """Its output comes through pipes of this machine, as a child's would."""

    def __init__(self, actor: Any, pid: int, host: str, abandon: Callable[[], None]) -> None:
        self.actor, self.pid, self.host, self._abandon = actor, pid, host, abandon
        readers, writers = zip(os.pipe(), os.pipe(), strict=True)
        self.stdout: IO[bytes] = open(readers[0], "rb")  # noqa: SIM115
        self.stderr: IO[bytes] = open(readers[1], "rb")  # noqa: SIM115
        self.exited: Future[int] = Future()
        self.exited.set_running_or_notify_cancel()
        threading.Thread(target=self._relay, args=writers, name="realsys-ray", daemon=True).start()

    def send(self, number: int) -> None:
        self._tell("send", int(number))

    def terminate(self) -> None:
        self._tell("terminate")

    def kill_if_stopped(self) -> None:
        self._tell("kill_if_stopped")

    def kill_tree(self) -> None:
        try:
            ray.get(self._tell("kill_tree"), timeout=KILL_SECONDS)
        except RayError:  # its node is gone or cut off. Should that return, the worker finds that it is disowned
            self._end(-signal.SIGKILL)
            self._abandon()

    def _tell(self, method: str, *args: Any) -> Any:
        return self.actor.call.remote("tell", self.pid, method, *args)

    def _relay(self, stdout: int, stderr: int) -> None:
        with open(stdout, "wb", 0) as out, open(stderr, "wb", 0) as errors:
            while True:
                try:
                    news = ray.get(self.actor.call.remote("read", self.pid))
                except RayError as error:
                    with contextlib.suppress(OSError):
                        if not self.exited.done():
                            errors.write(f"Ray has lost {self.host}, or its actor there: {_gist(error)}\n".encode())
                    news = 1
                if isinstance(news, int):
                    return self._end(news)
                with contextlib.suppress(OSError):
                    (out, errors)[news[0]].write(news[1])

    def _end(self, code: int) -> None:
        with contextlib.suppress(InvalidStateError):
            self.exited.set_result(code)


class RayPlacer:
    """`home` is a scratch folder of the controller's. For a node that can't see it, `abroad` edits a worker's
    environment, and names the variable of a secret file whose content has to be sent."""

    def __init__(
        self, home: str, interface: str | None, autoscaling: bool, abroad: Callable[[dict[str, str]], str | None]
    ) -> None:
        self._home, self._interface, self._autoscaling, self._abroad = home, interface, autoscaling, abroad
        self._actors: dict[tuple[str, int], Any] = {}
        self._bundles: dict[str, Any] = {}  # placement groups
        self._hosts: set[str] = set()  # groups whose GPUs others use
        self._unplaced: dict[tuple[str, int], tuple[float, asyncio.Event]] = {}  # with the GPUs that each needs
        self._class = ray.remote(_keeper_class())

    def gpus(self) -> int:
        return int(ray.cluster_resources().get("GPU", 0))

    def check(self, places: list[Place], growing: bool) -> None:
        if not self._autoscaling:
            ray_cluster.check_room(ray, places)
        for demand, index in places:
            if gpus := demand.needs(index).get("GPU"):
                self._unplaced[demand.group, index] = gpus, asyncio.Event()

    async def spawn(self, place: Place, flags: list[str], env: dict[str, str]) -> Running:
        demand, index = place
        needs = f"; it needs {ray_cluster.spelt(demand.needs(index))}" if demand.needs(index) else ""
        notice = asyncio.get_running_loop().call_later(
            SLOW_SECONDS, logger.warning, "%s/%d still waits for Ray to start it%s", demand.group, index, needs
        )
        try:
            await self._let_larger_go_first(place)
            for _ in range(ATTEMPTS):
                try:
                    return await self._spawn(place, flags, dict(env))
                except RayTaskError as error:
                    raise RealsysError(f"its Ray node could not start it:\n{error}") from None
                except RayError as error:
                    self._drop(place)
                    problem = _gist(error)
            raise RealsysError(f"Ray could not start it: {problem}")
        finally:
            notice.cancel()
            self._make_way(place)

    def release(self, process: Any) -> None:
        process.actor.call.remote("release", process.pid)

    def vacate(self, place: Place) -> None:
        self._make_way(place)
        if place[0].group not in self._hosts:
            self._drop(place)

    def close(self) -> None:
        while self._actors:
            ray.kill(self._actors.popitem()[1])
        while self._bundles:
            remove_placement_group(self._bundles.popitem()[1])

    async def _let_larger_go_first(self, place: Place) -> None:
        """Ray takes requests as they come, and small ones could leave no node with room for a large one."""
        if own := self._unplaced.get((place[0].group, place[1])):
            for gpus, placed in list(self._unplaced.values()):
                if gpus > own[0]:
                    await placed.wait()

    def _make_way(self, place: Place) -> None:
        if own := self._unplaced.pop((place[0].group, place[1]), None):
            own[1].set()

    async def _spawn(self, place: Place, flags: list[str], env: dict[str, str]) -> RemoteProcess:
        demand, index = place
        if lodging := demand.lodging(index):
            self._hosts.add(lodging[0].group)
            _, host = await self._keeper(lodging[:2])
            actor, node = await self._keeper(place, host["id"])
            node["gpus"] = [host["gpus"][lodging[2]]]
        else:
            actor, node = await self._keeper(place)
        if demand.gpus:  # Ray may have been told to leave it alone
            env.setdefault(VISIBLE, ",".join(node["gpus"]))
        search = [each for each in python_path().split(os.pathsep) if each]
        if not node["at_home"]:
            files = await asyncio.to_thread(snapshot.CodeSnapshot(env[snapshot.VARIABLE]).pack)
            env[snapshot.VARIABLE] = await actor.call.remote("take_code", files)
            if secret := self._abroad(env):
                env[secret] = await actor.call.remote("keep_secret", Path(env[secret]).read_bytes())
        flags = [*flags, "--worker-server-type=ray"]
        if self._interface == "auto":
            flags.append(f"--interface={node['address']}")
        pid = await actor.call.remote("spawn", flags, env, search, os.getcwd())
        return RemoteProcess(actor, pid, node["host"], lambda: self._drop(place, actor))

    async def _keeper(self, place: Place, node_id: str | None = None) -> tuple[Any, Node]:
        demand, index = place
        if (actor := self._actors.get((demand.group, index))) is None:
            own = _A_BYTE | demand.needs(index)
            actor = self._actors[demand.group, index] = self._class.options(
                num_cpus=own.pop("CPU", 0),
                num_gpus=own.pop("GPU", 0),
                memory=own.pop("memory"),
                resources=own,
                scheduling_strategy=self._strategy(demand, index, node_id),
                max_concurrency=8,
            ).remote()
        try:
            return actor, await actor.call.remote("describe_node", self._home)
        except RayError:
            self._drop(place, actor)
            raise

    def _strategy(self, demand: Demand, index: int, node_id: str | None) -> Any:
        if node_id:
            return NodeAffinitySchedulingStrategy(node_id, soft=False)
        if demand.together:
            if demand.group not in self._bundles:
                bundles = [_A_BYTE | demand.needs(each) for each in range(demand.guests, demand.workers)]
                self._bundles[demand.group] = placement_group(bundles, "PACK")
            return PlacementGroupSchedulingStrategy(self._bundles[demand.group], index - demand.guests)
        if demand.resources:
            return "DEFAULT"
        if demand.workers == 1:  # the run ends with this node anyway, and its files are here
            return NodeAffinitySchedulingStrategy(ray.get_runtime_context().get_node_id(), soft=True)
        return "SPREAD"

    def _drop(self, place: Place, only: Any = None) -> None:
        key = place[0].group, place[1]
        if key in self._actors and (only is None or only is self._actors[key]):
            ray.kill(self._actors.pop(key))


def _keeper_class() -> type:
    """A local class travels by value. One that a node fails to import would be replaced by Ray's stand-in."""

    class RealsysKeeper:
        def call(self, method: str, *args: Any) -> Any:
            from realsys.launch.ray_host import keeper

            return getattr(keeper(), method)(*args)

    return RealsysKeeper


def _gist(error: RayError) -> str:
    return (str(error).strip().splitlines() or [type(error).__name__])[-1].strip()
