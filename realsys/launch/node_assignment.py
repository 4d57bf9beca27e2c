"""Which node and which GPUs each worker gets, among a fixed set of nodes such as a Slurm job's."""

import collections
import copy
import math
from typing import NamedTuple

from realsys.errors import ConfigError
from realsys.launch.placement import Place, describe

_ROUNDING = 1e-6


class Assignment(NamedTuple):
    node: int
    gpus: list[str]


class NodeAssigner:
    """`gpus` has each node's GPU ids. `home` is the node for workers that are best kept beside the controller."""

    def __init__(self, gpus: list[list[str]], home: int = 0) -> None:
        self._loads = [dict.fromkeys(ids, 0.0) for ids in gpus]
        self._home = home
        self._assigned: dict[tuple[str, int], Assignment] = {}
        self._gpu_owners: set[str] = set()  # groups whose GPUs a colocated group uses

    def assign_all(self, places: list[Place]) -> None:
        """Assign all the workers, or none if they don't fit. The workers that need the most GPUs go first."""
        before = copy.deepcopy((self._loads, self._assigned))
        try:
            for place in sorted(places, key=lambda place: (-_own_gpus(place), not place[0].together)):
                self.assign(place)
        except ConfigError as error:
            self._loads, self._assigned = before
            free = ", ".join(str(len(self._free(node, 1))) for node in range(len(self._loads)))
            raise ConfigError(
                f"{error}: {describe(places, 'GPU')}, and the GPUs that are free on the job's nodes are {free}. "
                "Ask Slurm for more, as with --nodes and --gpus-per-node, or start fewer workers"
            ) from None

    def assign(self, place: Place) -> Assignment:
        """The worker's assignment, which it keeps until `vacate`."""
        demand, index = place
        if (demand.group, index) not in self._assigned:
            self._assigned[demand.group, index] = self._choose(place)
        return self._assigned[demand.group, index]

    def vacate(self, place: Place) -> None:
        demand, index = place
        if demand.group not in self._gpu_owners and (gone := self._assigned.pop((demand.group, index), None)):
            for gpu in gone.gpus:
                self._loads[gone.node][gpu] -= min(1, _own_gpus(place))

    def _choose(self, place: Place) -> Assignment:
        demand, index = place
        if shared := demand.shared_gpu(index):
            owner, owner_index, gpu_index = shared
            self._gpu_owners.add(owner.group)
            node, gpus = self.assign((owner, owner_index))
            return Assignment(node, [gpus[gpu_index]])
        nodes = range(len(self._loads))
        peers = collections.Counter(each.node for (group, _), each in self._assigned.items() if group == demand.group)
        if not demand.gpus:
            return Assignment(
                self._home if demand.workers == 1 and not peers else min(nodes, key=peers.__getitem__), []
            )
        share, count = min(1, demand.gpus), math.ceil(demand.gpus)
        free = {node: gpus for node in nodes if len(gpus := self._free(node, share)) >= count}
        if not free:
            raise ConfigError(f"the Slurm job has no room for {demand.group}/{index}")
        if demand.together:  # on as few nodes as possible, since ranks talk fastest within one
            node = max(free, key=lambda node: (peers[node] > 0, len(free[node])))
        else:  # on the least loaded GPU, and then the fullest node, which leaves whole nodes for the ranks
            node = min(free, key=lambda node: (round(self._loads[node][free[node][0]], 6), len(free[node])))
        for gpu in free[node][:count]:
            self._loads[node][gpu] += share
        return Assignment(node, free[node][:count])

    def _free(self, node: int, share: float) -> list[str]:
        """The node's GPUs that have at least `share` free, the least loaded first."""
        loads = self._loads[node]
        return sorted(
            (gpu for gpu in loads if loads[gpu] + share <= 1 + _ROUNDING), key=lambda gpu: round(loads[gpu], 6)
        )


def _own_gpus(place: Place) -> float:
    return place[0].needs(place[1]).get("GPU", 0)
