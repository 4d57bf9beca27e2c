"""How many GPUs each of a run's workers asks for, and whether trainer and servers take turns on them."""

import math
from collections.abc import Iterable
from typing import NamedTuple

from realsys.config import RunConfig
from realsys.errors import ConfigError
from realsys.launch.placement import VISIBLE

TRAINER, SERVER = "model_worker", "generation_server"


class Devices(NamedTuple):
    gpus: dict[str, float] = {}  # for each worker of a type
    colocated: bool = False
    colocated_servers: int = 0  # how many servers, from index 0, sleep during a training step
    unused: int = 0
    sharing_models: dict[str, str] = {}  # for a named model that has no GPU of its own, the group whose GPUs it uses

    @property
    def warning(self) -> str:
        count = "1 GPU is" if self.unused == 1 else f"{self.unused} GPUs are"
        return f"warning: {count} left unused. Raise workers.generation_server or .model_worker"


def plan_devices(run: RunConfig, available: int) -> Devices:
    ranks, servers, width = run.workers[TRAINER].count, run.servers, run.server.tensor_parallel
    usual = {TRAINER: 1, SERVER: 0 if run.server.urls else width} if available else {}
    usual |= {name: model.tensor_parallel for name, model in run.served_models.items() if available}
    groups = run.workers | run.started_workers
    chosen = {name for name, each in groups.items() if each.external or VISIBLE in each.env}
    gpus: dict[str, float] = {
        name: 0 if name in chosen else usual.get(name, 0) if each.gpus is None else each.gpus
        for name, each in groups.items()
    }
    gpus[SERVER] = gpus[SERVER] if servers else 0

    def left_after(names: Iterable[str]) -> int:
        return available - math.ceil(sum(gpus[name] * groups[name].count for name in names))

    others, sharing = gpus.keys() - {TRAINER, SERVER}, {}
    if left_after(others) < max(ranks * gpus[TRAINER], math.ceil(gpus[SERVER])):
        owner = SERVER if gpus[SERVER] else TRAINER
        places = groups[owner].count * math.ceil(gpus[owner])
        can_move = [name for name in run.served_models if groups[name].gpus is None and gpus[name] == 1]
        sharing = {name: owner for name in can_move if groups[name].count <= places}
    free = left_after(others - sharing.keys())
    can_share = gpus[TRAINER] == 1 and gpus[SERVER] > 0
    short = ranks * gpus[TRAINER] + servers * gpus[SERVER] > free
    # On a cluster, too few GPUs is more likely a mistake than a request to colocate.
    colocate_by_default = short and can_share and (run.launcher == "local" or free == 1)
    colocated = colocate_by_default if run.colocate is None else run.colocate
    if colocated and can_share and run.workers[SERVER].gpus is None and width == 1 and 0 < free < servers:
        gpus[SERVER] = math.floor(1e4 / math.ceil(servers / free)) / 1e4  # Ray counts in ten-thousandths
    if colocated and 0 < gpus[SERVER] < 1 and ranks > (1 if run.launcher == "ray" else free):
        raise ConfigError(f"{servers} servers share {free} GPUs, so {ranks} ranks would not each have one of their own")
    hosts = math.ceil(ranks / gpus[SERVER]) if gpus[SERVER] >= 1 else servers
    colocated_servers = min(servers, hosts) if colocated and not run.server.urls else 0
    trainer_gpus, server_gpus = ranks * gpus[TRAINER], servers * gpus[SERVER]
    used = max(trainer_gpus, server_gpus) if colocated else trainer_gpus + server_gpus
    unused = 0 if chosen & {TRAINER, SERVER} else max(0, free - math.ceil(used))
    return Devices(gpus, colocated and can_share, colocated_servers, unused, sharing)
