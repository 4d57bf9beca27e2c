"""Which devices a run's trainer ranks and servers will have, found before any of them starts."""

import collections
import math
import os

from realsys.config import RunConfig
from realsys.config.devices import SERVER, TRAINER, Devices
from realsys.launch.hardware import Host, Memory, host_memory, survey_by_id, survey_gpus
from realsys.launch.placement import VISIBLE, gpu_ids, visible_gpus
from realsys.memory.estimate import Device, Survey
from realsys.runs.worker_groups import assign_gpus

_COLOCATED = "colocated servers"  # no type has a space in its name


def survey_locally(run: RunConfig, layout: Devices) -> Survey:
    types = _planned_types(run, layout)
    assigned = assign_gpus(run, layout)
    ids = sorted({each for name in types for given in assigned[name] for each in given or ()})
    gpus = survey_by_id(ids)
    unassigned: list[str] = []  # for workers that see every GPU, since no nvidia-smi has listed any to assign
    if not ids and VISIBLE not in os.environ and any(None in assigned[name] for name in types):
        gpus = {str(index): gpu for index, gpu in enumerate(survey_gpus(None))}
        unassigned = list(gpus)
    processes = collections.defaultdict[str | None, collections.Counter[str]](collections.Counter)
    for name in types:
        for index, given in enumerate(assigned[name]):
            visible = [each for each in (unassigned if given is None else given) if each in gpus]
            first = index if name == TRAINER else run.first_device(index) if name == SERVER else 0
            for position in range(first, first + _width(run, name)):  # as `choose_device` counts
                here = processes[visible[position % len(visible)] if visible else None]
                here[name] += 1
                here[_COLOCATED] += name == SERVER and index < layout.colocated_servers
    on_cpu = processes.pop(None, collections.Counter())
    devices = [_with(processes[name], Device(f"GPU {name}", True, gpus[name])) for name in gpus if name in processes]
    devices.append(_with(on_cpu, Device("this machine", False, host_memory(), hosts_run=not run.has_external_workers)))
    return _with_unseen(run, types, devices)


def survey_cluster(run: RunConfig, layout: Devices, nodes: list[Host]) -> Survey:
    """A worker may go to any node that has its resources, so the plan is for the smallest device among those."""
    found: dict[str, Device] = {}
    for name in _planned_types(run, layout):
        workers, gpus = run.started_workers[name], layout.gpus[name]
        if owner := layout.sharing_models.get(name):
            if owner in found:
                found[owner] = found[owner]._replace(models=(*found[owner].models, name))
            continue
        wanted = workers.resources | {"GPU": gpus}
        eligible = [node for node in nodes if all(node.resources.get(key, 0) >= wanted[key] for key in wanted)]
        if not eligible or gpu_ids(workers.env.get(VISIBLE, "")):
            continue
        rooms = [(gpu, f"a GPU of {node.name}") for node in eligible for gpu in node.gpus if gpus]
        memory, where = min(rooms or [(node.memory, node.name) for node in eligible])
        native = all(each.bfloat16 for each, _ in rooms) if rooms else all(node.memory.bfloat16 for node in eligible)
        device = Device(where, bool(rooms), memory._replace(bfloat16=native))
        count = math.floor(1 / gpus + 1e-6) if 0 < gpus < 1 else 1
        if not rooms:
            count = math.ceil(workers.count / len(eligible))
        count = min(count, workers.count) * (1 if rooms else _width(run, name))
        found[name] = _with(collections.Counter({name: count}), device)
    if layout.colocated and {TRAINER, SERVER} <= found.keys() and found[SERVER].is_gpu:
        found[SERVER] = found[SERVER]._replace(ranks=1, colocated_servers=found[SERVER].servers)
    return _with_unseen(run, list(found), list(found.values()))


def _planned_types(run: RunConfig, layout: Devices) -> list[str]:
    types = [name for name in _computing_types(run) if not run.workers[name].external]
    types = [] if layout.colocated_servers and len(types) == 1 else types  # those can only be planned together
    return [*types, *run.served_models]


def _computing_types(run: RunConfig) -> list[str]:
    return [TRAINER] if run.server.urls or not run.servers else [TRAINER, SERVER]


def _width(run: RunConfig, name: str) -> int:
    """How many devices each worker of a type computes on."""
    return 1 if name == TRAINER else run.models.get(name, run.server).tensor_parallel


def _with(processes: collections.Counter[str], device: Device) -> Device:
    """`processes` counts them by type."""
    models = tuple(name for name in processes.elements() if name not in (TRAINER, SERVER, _COLOCATED))
    ranks, servers, colocated = processes[TRAINER], processes[SERVER], processes[_COLOCATED]
    return device._replace(ranks=ranks, servers=servers, colocated_servers=colocated, models=models)


def _with_unseen(run: RunConfig, seen: list[str], devices: list[Device]) -> Survey:
    memories = [device.memory for device in devices if device.ranks or device.servers]
    if unseen := [name for name in _computing_types(run) if name not in seen]:
        memories += _likely_devices(run, unseen)
    return Survey(devices, all(memory.bfloat16 for memory in memories))


def _likely_devices(run: RunConfig, unseen: list[str]) -> list[Memory]:
    """Guess the devices of external workers, or of nodes that Ray has yet to start, in order to choose the dtype.

    With no GPU here, the list is empty for a multi-host run: other hosts are assumed to have current GPUs, since a
    login node's CPU says nothing about them.
    """
    if all(run.workers[name].gpus == 0 for name in unseen):
        return [host_memory()]
    stays_here = run.launcher == "local" and run.network.interface is None
    return survey_gpus(visible_gpus()[:1]) or ([host_memory()] if stays_here else [])
