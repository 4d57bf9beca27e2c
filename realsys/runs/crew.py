"""The worker groups of a run, and each one's share of the machine."""

import math
import os

from realsys.control.group import WorkerGroup
from realsys.control.registry import WORKER_TYPES
from realsys.launch.resources import KEEP_MEMORY, SHARED_CORES, split_cores, thread_budget, usable_cores
from realsys.runs.config import Job, RunConfig


def thread_budgets(run: RunConfig, cores: int) -> dict[str, int]:
    """Threads for each worker of a type at its start. On a CPU, the built-in ones then borrow those that are idle."""
    servers = run.workers["generation_server"].count
    trainer, server = split_cores(cores, True, servers)
    if run.rollout.max_staleness == 0:  # they take turns
        trainer, server = cores, split_cores(cores, False, servers)[1]
    return {"model_worker": trainer, "generation_server": server}


def worker_groups(job: Job) -> list[WorkerGroup]:
    """In the order in which they are configured: the five, and then the user's own."""
    groups, threads = [], thread_budgets(job.run, usable_cores())
    for name, settings in job.run.workers.items():
        env, config = {}, settings.config
        if name in WORKER_TYPES:
            env = {"TOKENIZERS_PARALLELISM": "false", "TRANSFORMERS_VERBOSITY": "error"}
            env |= thread_budget(threads.get(name, 1)) | (KEEP_MEMORY if name in threads else {})
            env = {key: value for key, value in env.items() if key not in os.environ}
            env |= {SHARED_CORES: "1"} if name in threads and _shares_cores(job.run) else {}
            config = job.model_dump(mode="json", by_alias=True) | {"options": settings.config}
        group = WorkerGroup(
            name,
            settings.worker or name,
            settings.count,
            config,
            env=env | settings.env,
            on_failure="restart" if settings.max_restarts else "end",
            max_restarts=settings.max_restarts,
            stable_after=math.inf,  # it is a new step that earns the restarts back
            # The trainer writes a checkpoint as it ends, and has this long twice: until SIGTERM, and until SIGKILL.
            stop_timeout=job.run.checkpoint.grace / 2 if name == "model_worker" else None,
        )
        groups.append(group)
    return groups


def _shares_cores(run: RunConfig) -> bool:
    """An outside server does not say when it is busy, and threads that the user has counted stay as they are."""
    given = {*os.environ, *run.workers["model_worker"].env, *run.workers["generation_server"].env}
    return run.server.backend == "builtin" and not given & thread_budget(1).keys()
