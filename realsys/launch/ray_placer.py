"""Runs workers on a Ray cluster, each under a `RayHostActor`. Ray ends the actors when the controller ends."""

import asyncio
import logging
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import ray
from ray.exceptions import RayError, RayTaskError
from ray.util.placement_group import placement_group, remove_placement_group
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy, PlacementGroupSchedulingStrategy

from realsys import snapshot
from realsys.errors import RealsysError
from realsys.launch import ray_cluster
from realsys.launch.local import python_path
from realsys.launch.placement import VISIBLE, Demand, Place, ProcessHandle
from realsys.launch.ray_host import Node
from realsys.launch.remote import NodeLost, RemoteProcess

logger = logging.getLogger(__name__)

ATTEMPTS = 4  # a node may be lost while a worker is starting on it
SLOW_SECONDS = 15.0
# Ray sends an actor that needs nothing to a random node, whatever its strategy, and refuses an empty bundle.
_MINIMAL_RESOURCES = {"memory": 1.0}


class _ActorLink:
    """The `NodeLink` to a host actor."""

    def __init__(self, actor: Any, host: str) -> None:
        self._actor, self._host = actor, host

    def submit(self, method: str, *args: Any) -> Any:
        return self._actor.call.remote(method, *args)

    def result(self, call: Any, timeout: float | None = None) -> Any:
        try:
            return ray.get(call, timeout=timeout)
        except RayError as error:
            raise NodeLost(f"Ray has lost {self._host}, or its actor there: {_last_line(error)}") from None


class RayPlacer:
    """Places workers with Ray.

    `controller_folder` is a scratch folder of the controller. For a node that can't see that folder, `adapt_env` edits
    the worker's environment, and returns the variable that names a secret file to copy there, if any.
    """

    def __init__(
        self,
        controller_folder: str,
        interface: str | None,
        autoscaling: bool,
        adapt_env: Callable[[dict[str, str]], str | None],
    ) -> None:
        self._controller_folder, self._interface, self._autoscaling, self._adapt_env = (
            controller_folder,
            interface,
            autoscaling,
            adapt_env,
        )
        self._actors: dict[tuple[str, int], Any] = {}
        self._placement_groups: dict[str, Any] = {}  # by worker group
        self._gpu_owners: set[str] = set()  # groups whose GPUs a colocated group uses
        # By worker: the GPUs that it needs, and an event set once it is placed.
        self._unplaced: dict[tuple[str, int], tuple[float, asyncio.Event]] = {}
        self._class = ray.remote(_actor_class())

    def gpus(self) -> int:
        return int(ray.cluster_resources().get("GPU", 0))

    def check(self, places: list[Place], growing: bool) -> None:
        if not self._autoscaling:
            ray_cluster.check_room(ray, places)
        for demand, index in places:
            if gpus := demand.needs(index).get("GPU"):
                self._unplaced[demand.group, index] = gpus, asyncio.Event()

    async def spawn(self, place: Place, flags: list[str], env: dict[str, str]) -> ProcessHandle:
        demand, index = place
        needs = f"; it needs {ray_cluster.format_resources(demand.needs(index))}" if demand.needs(index) else ""
        notice = asyncio.get_running_loop().call_later(
            SLOW_SECONDS, logger.warning, "%s/%d is still waiting for Ray to start it%s", demand.group, index, needs
        )
        try:
            await self._wait_for_larger_requests(place)
            for _ in range(ATTEMPTS):
                try:
                    return await self._spawn(place, flags, dict(env))
                except RayTaskError as error:
                    raise RealsysError(f"its Ray node could not start it:\n{error}") from None
                except RayError as error:
                    self._drop(place)
                    problem = _last_line(error)
            raise RealsysError(f"Ray could not start it: {problem}")
        finally:
            notice.cancel()
            self._mark_placed(place)

    def release(self, process: Any) -> None:
        process.release()

    def vacate(self, place: Place) -> None:
        self._mark_placed(place)
        if place[0].group not in self._gpu_owners:
            self._drop(place)

    def close(self) -> None:
        while self._actors:
            ray.kill(self._actors.popitem()[1])
        while self._placement_groups:
            remove_placement_group(self._placement_groups.popitem()[1])

    async def _wait_for_larger_requests(self, place: Place) -> None:
        """Ray places requests in arrival order, so small ones could leave no node with room for a large one."""
        if own := self._unplaced.get((place[0].group, place[1])):
            for gpus, placed in list(self._unplaced.values()):
                if gpus > own[0]:
                    await placed.wait()

    def _mark_placed(self, place: Place) -> None:
        if own := self._unplaced.pop((place[0].group, place[1]), None):
            own[1].set()

    async def _spawn(self, place: Place, flags: list[str], env: dict[str, str]) -> RemoteProcess:
        demand, index = place
        if shared := demand.shared_gpu(index):
            owner, owner_index, gpu_index = shared
            self._gpu_owners.add(owner.group)
            _, owner_node = await self._host_actor((owner, owner_index))
            actor, node = await self._host_actor(place, owner_node["id"])
            node["gpus"] = [owner_node["gpus"][gpu_index]]
        else:
            actor, node = await self._host_actor(place)
        if demand.gpus:  # Ray can be configured not to set CUDA_VISIBLE_DEVICES
            env.setdefault(VISIBLE, ",".join(node["gpus"]))
        search = [each for each in python_path().split(os.pathsep) if each]
        if not node["shares_filesystem"]:
            files = await asyncio.to_thread(snapshot.CodeSnapshot(env[snapshot.VARIABLE]).pack)
            env[snapshot.VARIABLE] = await actor.call.remote("store_code", files)
            if secret := self._adapt_env(env):
                env[secret] = await actor.call.remote("store_secret", Path(env[secret]).read_bytes())
        flags = [*flags, "--worker-server-type=ray"]
        if self._interface == "auto":
            flags.append(f"--interface={node['address']}")
        pid = await actor.call.remote("spawn", flags, env, search, os.getcwd())
        return RemoteProcess(_ActorLink(actor, node["host"]), pid, node["host"], lambda: self._drop(place, actor))

    async def _host_actor(self, place: Place, node_id: str | None = None) -> tuple[Any, Node]:
        demand, index = place
        if (actor := self._actors.get((demand.group, index))) is None:
            own = _MINIMAL_RESOURCES | demand.needs(index)
            actor = self._actors[demand.group, index] = self._class.options(
                num_cpus=own.pop("CPU", 0),
                num_gpus=own.pop("GPU", 0),
                memory=own.pop("memory"),
                resources=own,
                scheduling_strategy=self._strategy(demand, index, node_id),
                max_concurrency=8,
            ).remote()
        try:
            return actor, await actor.call.remote("describe_node", self._controller_folder)
        except RayError:
            self._drop(place, actor)
            raise

    def _strategy(self, demand: Demand, index: int, node_id: str | None) -> Any:
        if node_id:
            return NodeAffinitySchedulingStrategy(node_id, soft=False)
        if demand.together:
            if demand.group not in self._placement_groups:
                bundles = [
                    _MINIMAL_RESOURCES | demand.needs(each) for each in range(demand.colocated_count, demand.workers)
                ]
                self._placement_groups[demand.group] = placement_group(bundles, "PACK")
            return PlacementGroupSchedulingStrategy(
                self._placement_groups[demand.group], index - demand.colocated_count
            )
        if demand.resources:
            return "DEFAULT"
        # Prefer the controller's node: losing it ends the run anyway, and the run's files are there.
        if demand.workers == 1:
            return NodeAffinitySchedulingStrategy(ray.get_runtime_context().get_node_id(), soft=True)
        return "SPREAD"

    def _drop(self, place: Place, only: Any = None) -> None:
        key = place[0].group, place[1]
        if key in self._actors and (only is None or only is self._actors[key]):
            ray.kill(self._actors.pop(key))


def _actor_class() -> type:
    """Ray pickles a local class by value, so a node that can't import realsys reports the real ImportError.

    With a top-level class, Ray would run a placeholder actor there instead.
    """

    class RealsysHostActor:
        def call(self, method: str, *args: Any) -> Any:
            from realsys.launch.ray_host import host_actor

            return getattr(host_actor(), method)(*args)

    return RealsysHostActor


def _last_line(error: RayError) -> str:
    return (str(error).strip().splitlines() or [type(error).__name__])[-1].strip()
