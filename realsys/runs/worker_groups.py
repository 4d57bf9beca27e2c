"""The worker groups of a run, and each one's share of the machine."""

import math
import os

from realsys.config import Job, RunConfig
from realsys.config.devices import Devices
from realsys.control.group import WorkerGroup, demand_of
from realsys.control.registry import WORKER_TYPES
from realsys.launch.local import shared_launcher
from realsys.launch.placement import VISIBLE, Demand, LocalPlacer, gpu_ids
from realsys.launch.resources import (
    KEEP_MEMORY,
    RETURN_MEMORY,
    SHARED_CORES,
    THREAD_VARIABLES,
    split_cores,
    thread_budget,
    usable_cores,
)

_NO_GPUS = Devices()
_NAMED_MODEL_SERVER = "realsys_workers.named_model_server:NamedModelServer"
# Every pass of the trainer has another length. With fixed segments, torch's allocator would fragment the GPU's memory.
_EXPANDABLE_SEGMENTS = {"PYTORCH_CUDA_ALLOC_CONF": "expandable_segments:True"}


def thread_budgets(run: RunConfig, cores: int) -> dict[str, int]:
    """Each worker's initial thread count, by type. On a CPU, built-in workers later borrow each other's idle cores."""
    servers = run.servers
    trainer, server = split_cores(cores, True, servers)
    if run.rollout.max_staleness == 0 or run.colocate:  # they take turns
        trainer, server = cores, split_cores(cores, False, servers)[1]
    ranks, width = run.workers["model_worker"].count, run.server.tensor_parallel
    named = {name: max(1, server // each.count // each.tensor_parallel) for name, each in run.served_models.items()}
    return {"model_worker": max(1, trainer // ranks), "generation_server": max(1, server // width), **named}


def worker_groups(job: Job, devices: Devices = _NO_GPUS) -> list[WorkerGroup]:
    """The run's worker groups in the order of their configuration: the five built-in types, the user's, and then
    the named models."""
    groups, threads = [], thread_budgets(job.run, usable_cores())
    named, owners = job.run.served_models, dict(devices.sharing_models)
    widths = {"generation_server": job.run.server.tensor_parallel} | {n: x.tensor_parallel for n, x in named.items()}
    if devices.colocated:
        owners["model_worker"] = "generation_server"
    for name, settings in job.run.started_workers.items():
        env, config = {}, settings.config
        if name in WORKER_TYPES or name in named:
            tunes_allocator = "PYTORCH_ALLOC_CONF" in {*os.environ, *settings.env}  # our variable would override it
            env = {"TOKENIZERS_PARALLELISM": "false", "TRANSFORMERS_VERBOSITY": "error"}
            width = widths.get(name, 1)
            sharded_on_cpus = name == "model_worker" and settings.count > 1 and not devices.gpus.get(name)
            env |= RETURN_MEMORY if sharded_on_cpus else KEEP_MEMORY if name in threads else {}
            env |= _EXPANDABLE_SEGMENTS if name == "model_worker" and not tunes_allocator else {}
            if width > 1:  # its ranks share a host, and NCCL has no authentication
                env["NCCL_SOCKET_IFNAME"] = "lo"
            env = {key: os.environ.get(key, value) for key, value in env.items()}
            env |= thread_budget(math.ceil(settings.cpus / width) or threads.get(name, 1), os.environ, settings.env)
            env |= {SHARED_CORES: "1"} if name in threads and _shares_cores(job.run) else {}
            config = job.model_dump(mode="json", by_alias=True) | {"options": settings.config}
        group = WorkerGroup(
            name,
            _NAMED_MODEL_SERVER if name in named else settings.worker or name,
            settings.count,
            config,
            env=env | ({VISIBLE: ""} if settings.gpus == 0 else {}) | settings.env,
            on_failure="restart" if settings.max_restarts else "end",
            max_restarts=settings.max_restarts,
            stable_after=math.inf,  # the monitor resets the restart count at each new step
            # The trainer checkpoints as it stops. This timeout for no progress applies twice: before SIGTERM, and
            # before SIGKILL.
            stop_timeout=job.run.checkpoint.grace / 2 if name == "model_worker" else None,
            external=settings.external,
            gpus=devices.gpus.get(name, 0),
            cpus=settings.cpus,
            resources=settings.resources,
            together=name == "model_worker" and settings.count > 1,
            shares_gpus_with=owners.get(name),
        )
        groups.append(group)
    return groups


def assign_gpus(run: RunConfig, devices: Devices) -> dict[str, list[list[str] | None]]:
    """By type, the GPUs that each worker will see on this machine; None where the run does not set them.

    Raises ConfigError if there are too few.
    """
    groups = worker_groups(Job(run=run, model_folder="", weights_folder="", digests={}), devices)
    demands: dict[str, Demand] = {}
    for group in groups:
        demands[group.name] = demand_of(group, demands)
    placer = LocalPlacer(shared_launcher())
    placer.check([(each, index) for each in demands.values() for index in range(each.workers)], growing=False)

    def assign(group: WorkerGroup, index: int) -> list[str] | None:
        given = placer.assign_gpus(demands[group.name], index) if demands[group.name].gpus else None
        return _pinned_gpus(group) if VISIBLE in group.env else given

    return {group.name: [assign(group, index) for index in range(group.count)] for group in groups}


def _pinned_gpus(group: WorkerGroup) -> list[str] | None:
    return gpu_ids(group.env[VISIBLE]) if VISIBLE in group.env else None


def _shares_cores(run: RunConfig) -> bool:
    """Whether trainer and servers borrow each other's idle cores.

    Not with an external server, which does not report when it is busy, nor if the user has set thread counts.
    """
    given = {*os.environ, *run.workers["model_worker"].env, *run.workers["generation_server"].env}
    given |= {variable for each in run.served_models.values() for variable in each.env}
    ranks = run.workers["model_worker"].count * run.server.tensor_parallel  # parallel ranks never lend cores
    ranks *= math.prod(each.tensor_parallel for each in run.served_models.values())
    alone = run.launcher == "local" and ranks == 1 and not any(each.cpus for each in run.started_workers.values())
    return alone and run.server.backend == "builtin" and given.isdisjoint(THREAD_VARIABLES)
