"""Finds or checks a run's files for a worker that runs on another host than the controller."""

import contextlib
import os
import socket
from pathlib import Path

from realsys.config import Job, RunConfig
from realsys.errors import ConfigError
from realsys.launch.local import scratch_in_memory
from realsys.models.source import find_model, model_digest

# The weights folder's size, in multiples of the model's files. At worst it holds five versions (two of them for
# servers that lag), each in float32 and so twice the size of a 16-bit model.
WEIGHTS_ROOM = 10


def with_model(job: Job, weights: bool = True) -> Job:
    """Download a hub model again if this host can't see the controller's cache, or link an adapter again."""
    if os.path.isfile(os.path.join(job.model_folder, "config.json")):
        return job
    if os.path.isabs(job.run.model) and not os.path.isdir(job.run.model):
        raise ConfigError(_unshared("model", job.run.model))
    folder = find_model(job.run.model, weights, lora=bool(job.run.trainer.lora))
    if weights and model_digest(folder) != job.digests["model"]:
        raise ConfigError(f"model: {job.run.model} on {socket.gethostname()} differs from the controller's")
    return job.model_copy(update={"model_folder": folder})


def named_model_folder(job: Job, name: str) -> str:
    """As `with_model`, for a named model. A restarted server must load what the first one did."""
    folder, path, key = job.named_folders[name], job.run.models[name].path or "", f"models.{name}"
    if not os.path.isfile(os.path.join(folder, "config.json")):
        if os.path.isabs(path) and not os.path.isdir(path):
            raise ConfigError(_unshared(key, path))
        folder = find_model(path)
    if model_digest(folder) != job.digests[key]:
        raise ConfigError(f"{key}: {path} on {socket.gethostname()} is not what it was when the run started")
    return folder


def check_run_folder(job: Job) -> None:
    """Refuse a run folder that is not shared: checkpoints would go to a local folder of the same name."""
    if not os.path.isdir(job.weights_folder) and not Path(job.run.run_dir, "run.json").exists():
        raise ConfigError(_unshared("run_dir", job.run.run_dir))


def check_data(job: Job) -> None:
    for name, path in ({each.key: each.path for each in job.run.sources} | job.function_rows).items():
        if os.path.isabs(path) and not os.path.exists(path) and not os.path.isdir(job.weights_folder):
            raise ConfigError(_unshared(f"data.{name}", path))


def shard_folder(job: Job, rank: int, share: float, owned: contextlib.ExitStack) -> str:
    """A folder for one rank's shards of versions. `share` is the fraction of the ranks that are on its host."""
    if not os.path.isdir(folder := job.weights_folder):
        folder = scratch_in_memory(weights_room(job.model_folder, share), owned)
    os.makedirs(folder := os.path.join(folder, f"shard-{rank}"), exist_ok=True)
    return folder


def weights_room(model_folder: str, share: float) -> int:
    return int(WEIGHTS_ROOM * share * model_bytes(model_folder))


def share_of_ranks_on_this_host(run: RunConfig, on_gpus: bool) -> float:
    """The largest that the run can start here. On a cluster, the host's GPUs limit it."""
    ranks = run.workers["model_worker"]
    if not on_gpus or (run.launcher == "local" and not ranks.external):
        return 1
    return min(1, _host_gpus() / (ranks.gpus or 1) / ranks.count)


def servers_on_this_host(run: RunConfig, on_gpus: bool) -> int:
    """The most servers that the run can start on this host. On a cluster, the host's GPUs limit them."""
    servers = run.workers["generation_server"]
    if run.server.urls or not run.servers:
        return 0
    if not on_gpus or (run.launcher == "local" and not servers.external):
        return servers.count
    gpus_each = servers.gpus or run.server.tensor_parallel
    return min(servers.count, int(_host_gpus() / gpus_each))


def _host_gpus() -> int:
    """All of them, whichever this process may use: NVIDIA's, or else AMD's."""
    return len(list(Path("/dev").glob("nvidia[0-9]*")) or list(Path("/dev/dri").glob("renderD*")))


def model_bytes(folder: str) -> int:
    return sum(path.stat().st_size for path in Path(folder).iterdir() if path.is_file())


def _unshared(setting: str, path: str) -> str:
    return f"{setting}: {path} is not on {socket.gethostname()}. It must be on storage that the hosts share"
