"""Where a worker's process goes, and which GPUs it gets. This file has the answer for one machine."""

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
    resources: Mapping[str, float]  # by Ray's names, and none of them 0
    together: bool = False
    host: "Demand | None" = None  # the group whose GPUs it shares

    @property
    def gpus(self) -> float:
        return self.resources.get("GPU", 0)

    @property
    def guests(self) -> int:
        """How many of its workers, from the first, use a GPU of `host`."""
        return self.host.workers * math.ceil(self.host.gpus) if self.host else 0

    def lodging(self, index: int) -> tuple["Demand", int, int] | None:
        """The worker whose GPU this one uses, and which of its GPUs that is."""
        return (self.host, *divmod(index, math.ceil(self.host.gpus))) if self.host and index < self.guests else None

    def needs(self, index: int) -> dict[str, float]:
        return {name: amount for name, amount in self.resources.items() if name != "GPU" or index >= self.guests}


class Running(Protocol):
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


Place = tuple[Demand, int]  # and the worker's index


class Placer(Protocol):
    """A worker keeps its place through its restarts, until `vacate`."""

    def gpus(self) -> int: ...
    def check(self, places: list[Place], growing: bool) -> None: ...
    async def spawn(self, place: Place, flags: list[str], env: dict[str, str]) -> Running: ...
    def release(self, process: Any) -> None: ...
    def vacate(self, place: Place) -> None: ...


class LocalPlacer:
    """Of the resources, only GPUs mean anything here."""

    def __init__(self, launcher: LocalLauncher) -> None:
        self._launcher = launcher
        self._given: dict[tuple[str, int], list[str]] = {}
        self._loads = collections.defaultdict[str, float](float)
        self._visible: list[str] | None = None

    def gpus(self) -> int:
        return len(self._devices())

    def check(self, places: list[Place], growing: bool) -> None:
        if growing:  # a live group may grow beyond the machine's GPUs, with a warning
            return
        wanted = [demand.needs(index).get("GPU", 0) for demand, index in places]
        # Parts of a GPU may come to more than there is: their owner has chosen to share.
        if any(wanted) and (whole := max(1, sum(map(int, wanted)))) > (free := self._free(wanted)):
            raise ConfigError(
                f"{describe(places, 'GPU')}: that is {whole} in all, and {socket.gethostname()} has {free} to give"
                + (f" ({VISIBLE}={os.environ[VISIBLE]})" if VISIBLE in os.environ else "")
            )

    async def spawn(self, place: Place, flags: list[str], env: dict[str, str]) -> Running:
        given = {VISIBLE: ",".join(self.assign_gpus(*place))} if place[0].gpus else {}
        return self._launcher.spawn([sys.executable, *RUN_WORKER, *flags], {"PYTHONPATH": python_path()} | given | env)

    def release(self, process: Any) -> None:
        self._launcher.release(process)

    def vacate(self, place: Place) -> None:
        for device in self._given.pop((place[0].group, place[1]), ()):
            self._loads[device] -= min(1, place[0].gpus)

    def _free(self, wanted: list[float]) -> int:
        return sum(max(wanted) < 1 or self._loads[device] < 1e-6 for device in self._devices())

    def assign_gpus(self, demand: Demand, index: int) -> list[str]:
        if lodging := demand.lodging(index):
            return [self.assign_gpus(*lodging[:2])[lodging[2]]]
        if (demand.group, index) not in self._given:
            chosen = sorted(self._devices(), key=lambda device: round(self._loads[device], 6))[: math.ceil(demand.gpus)]
            for device in chosen:
                self._loads[device] += min(1, demand.gpus)
                if self._loads[device] > 1 + 1e-6:
                    logger.warning(
                        "warning: %s/%d gets GPU %s, which is already in full use", demand.group, index, device
                    )
            self._given[demand.group, index] = chosen
        return self._given[demand.group, index]

    def _devices(self) -> list[str]:
        if self._visible is None:
            self._visible = visible_gpus()
        return self._visible


def gpu_ids(variable: str) -> list[str]:
    """The entries of a CUDA_VISIBLE_DEVICES. As in CUDA, a negative one ends the list."""
    entries = map(str.strip, variable.split(","))
    return list(dict.fromkeys(itertools.takewhile(lambda entry: entry and not entry.startswith("-"), entries)))


def visible_gpus() -> list[str]:
    """Without torch, whose import takes seconds."""
    if (given := os.environ.get(VISIBLE)) is not None:
        return gpu_ids(given)
    if not shutil.which("nvidia-smi"):
        return []
    listing = subprocess.run(["nvidia-smi", "-L"], capture_output=True, text=True, timeout=120).stdout
    return [str(index) for index in range(sum(line.startswith("GPU ") for line in listing.splitlines()))]


def describe(places: list[Place], resource: str) -> str:
    asked = ((demand.group, demand.needs(index).get(resource)) for demand, index in places)
    counts = collections.Counter(each for each in asked if each[1])
    return " and ".join(
        f"{count} of {group} need{'s' * (count == 1)} {amount:g} {resource}{' each' * (count > 1)}"
        for (group, amount), count in counts.items()
    )
