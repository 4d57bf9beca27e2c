"""Where a worker's process runs and which GPUs it gets: the interface, and its implementation for one machine."""

import collections
import itertools
import logging
import math
import os
import shutil
import socket
import subprocess
import sys
from collections.abc import Mapping
from concurrent.futures import Future
from typing import IO, Any, NamedTuple, Protocol

from realsys.errors import ConfigError
from realsys.launch.local import LocalLauncher, python_path

logger = logging.getLogger(__name__)

VISIBLE = "CUDA_VISIBLE_DEVICES"
RUN_WORKER = ["-P", "-m", "realsys.run_worker"]


class Demand(NamedTuple):
    """What each worker of a group needs."""

    group: str
    workers: int
    resources: Mapping[str, float]  # by Ray's resource names; amounts of 0 are left out
    together: bool = False
    colocated_with: "Demand | None" = None  # the group whose GPUs this one shares

    @property
    def gpus(self) -> float:
        return self.resources.get("GPU", 0)

    @property
    def colocated_count(self) -> int:
        """How many workers, counted from index 0, use a GPU of the group `colocated_with`."""
        owner = self.colocated_with
        return owner.workers * math.ceil(owner.gpus) if owner else 0

    def shared_gpu(self, index: int) -> tuple["Demand", int, int] | None:
        """For a colocated worker: the group and index of the worker that owns its GPU, and which of its GPUs it is."""
        owner = self.colocated_with
        if owner is None or index >= self.colocated_count:
            return None
        owner_index, gpu_index = divmod(index, math.ceil(owner.gpus))
        return owner, owner_index, gpu_index

    def needs(self, index: int) -> dict[str, float]:
        """The resources to reserve for one worker. A colocated worker reserves no GPU."""
        colocated = index < self.colocated_count
        return {name: amount for name, amount in self.resources.items() if not (colocated and name == "GPU")}


class ProcessHandle(Protocol):
    """A worker's process, wherever it is."""

    pid: int
    host: str
    stdout: IO[bytes]
    stderr: IO[bytes]
    exited: Future[int]

    def send(self, number: int) -> None: ...
    def terminate(self) -> None: ...
    def kill_if_stopped(self) -> None: ...
    def kill_tree(self) -> None: ...


Place = tuple[Demand, int]  # a group's demand, and the worker's index in that group


class Placer(Protocol):
    """Reserves resources and starts workers. A worker keeps its reservation across restarts, until `vacate`."""

    def gpus(self) -> int: ...
    def check(self, places: list[Place], growing: bool) -> None: ...
    async def spawn(self, place: Place, flags: list[str], env: dict[str, str]) -> ProcessHandle: ...
    def release(self, process: Any) -> None: ...
    def vacate(self, place: Place) -> None: ...


class LocalPlacer:
    """Starts workers on this machine. It assigns GPUs, and ignores other resources."""

    def __init__(self, launcher: LocalLauncher) -> None:
        self._launcher = launcher
        self._assigned: dict[tuple[str, int], list[str]] = {}
        self._loads = collections.defaultdict[str, float](float)
        self._visible: list[str] | None = None

    def gpus(self) -> int:
        return len(self._devices())

    def check(self, places: list[Place], growing: bool) -> None:
        if growing:  # a live group may grow beyond the machine's GPUs, with a warning
            return
        wanted = [demand.needs(index).get("GPU", 0) for demand, index in places]
        # Fractional GPUs may add up to more than the machine has, since the user has chosen to share them.
        if any(wanted) and (whole := max(1, sum(map(int, wanted)))) > (free := self._free_gpu_count(wanted)):
            raise ConfigError(
                f"{describe(places, 'GPU')}: that is {whole} in all, and {socket.gethostname()} has {free} available"
                + (f" ({VISIBLE}={os.environ[VISIBLE]})" if VISIBLE in os.environ else "")
            )

    async def spawn(self, place: Place, flags: list[str], env: dict[str, str]) -> ProcessHandle:
        given = {VISIBLE: ",".join(self.assign_gpus(*place))} if place[0].gpus else {}
        return self._launcher.spawn([sys.executable, *RUN_WORKER, *flags], {"PYTHONPATH": python_path()} | given | env)

    def release(self, process: Any) -> None:
        """A local process leaves nothing to free."""

    def vacate(self, place: Place) -> None:
        for device in self._assigned.pop((place[0].group, place[1]), ()):
            self._loads[device] -= min(1, place[0].gpus)

    def _free_gpu_count(self, wanted: list[float]) -> int:
        return sum(max(wanted) < 1 or self._loads[device] < 1e-6 for device in self._devices())

    def assign_gpus(self, demand: Demand, index: int) -> list[str]:
        if shared := demand.shared_gpu(index):
            owner, owner_index, gpu_index = shared
            return [self.assign_gpus(owner, owner_index)[gpu_index]]
        if (demand.group, index) not in self._assigned:
            chosen = sorted(self._devices(), key=lambda device: round(self._loads[device], 6))[: math.ceil(demand.gpus)]
            for device in chosen:
                self._loads[device] += min(1, demand.gpus)
                if self._loads[device] > 1 + 1e-6:
                    logger.warning(
                        "warning: %s/%d gets GPU %s, which is already fully allocated", demand.group, index, device
                    )
            self._assigned[demand.group, index] = chosen
        return self._assigned[demand.group, index]

    def _devices(self) -> list[str]:
        if self._visible is None:
            self._visible = visible_gpus()
        return self._visible


def gpu_ids(variable: str) -> list[str]:
    """The entries of a CUDA_VISIBLE_DEVICES. As in CUDA, a negative one ends the list."""
    entries = map(str.strip, variable.split(","))
    return list(dict.fromkeys(itertools.takewhile(lambda entry: entry and not entry.startswith("-"), entries)))


def visible_gpus() -> list[str]:
    """The ids of the visible GPUs, found without torch, whose import takes seconds."""
    if (given := os.environ.get(VISIBLE)) is not None:
        return gpu_ids(given)
    if not shutil.which("nvidia-smi"):
        return []
    listing = subprocess.run(["nvidia-smi", "-L"], capture_output=True, text=True, timeout=120).stdout
    return [str(index) for index in range(sum(line.startswith("GPU ") for line in listing.splitlines()))]


def describe(places: list[Place], resource: str) -> str:
    """Who needs how much of `resource`, as in "2 server workers need 2 GPU each"."""
    asked = ((demand.group, demand.needs(index).get(resource)) for demand, index in places)
    counts = collections.Counter(each for each in asked if each[1])
    return " and ".join(
        f"1 {group} worker needs {amount:g} {resource}"
        if count == 1
        else f"{count} {group} workers need {amount:g} {resource} each"
        for (group, amount), count in counts.items()
    )
