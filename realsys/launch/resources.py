"""This machine's CPU and memory limits, and the environment variables that tune threads and malloc."""

import contextlib
import ctypes
import math
import os
import shutil
from collections.abc import Iterator, Mapping
from pathlib import Path

# glibc returns large blocks to the kernel as soon as they are freed, so each big tensor is page-faulted in anew.
KEEP_MEMORY = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(1 << 36)}
# For ranks on CPUs. FSDP's buffers come and go in many sizes, and kept memory would fragment to twice a rank's share.
RETURN_MEMORY = {"MALLOC_MMAP_THRESHOLD_": str(128 << 10)}
SHARED_CORES = "REALSYS_SHARED_CORES"  # set when realsys, not the user, chooses a worker's thread count
THREAD_VARIABLES = ("OMP_NUM_THREADS", "MKL_NUM_THREADS")
CGROUPS = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")  # this process's groups, and where their files are
_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4


def keep_memory() -> None:
    """Apply the malloc settings of KEEP_MEMORY to a process that is already running."""
    if not KEEP_MEMORY.keys() & os.environ.keys():
        with contextlib.suppress(AttributeError):  # only glibc has it
            for option, value in ((_M_MMAP_MAX, 0), (_M_TRIM_THRESHOLD, -1)):
                ctypes.CDLL(None).mallopt(option, value)


def usable_cores() -> int:
    """The cores that this process may use, within its affinity and its cgroups' quotas."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return min([cores, *cpu_quotas(*CGROUPS)])


def cpu_quotas(membership: Path, root: Path) -> Iterator[int]:
    """The CPU quota, in cores, of this process's cgroup and each ancestor."""
    found = _cgroup_limits(membership, root, "cpu", ("cpu.cfs_quota_us", "cpu.cfs_period_us"), "cpu.max")
    return (math.ceil(quota / period) for quota, period in found if quota > 0)


def memory_limits(membership: Path, root: Path) -> Iterator[int]:
    """The memory limit, in bytes, of this process's cgroup and each ancestor."""
    return (limit for (limit,) in _cgroup_limits(membership, root, "memory", ("memory.limit_in_bytes",), "memory.max"))


def _cgroup_limits(
    membership: Path, root: Path, controller: str, v1_files: tuple[str, ...], v2_file: str
) -> Iterator[list[int]]:
    """The numbers in those files, for each cgroup that has a limit. Slurm and systemd set theirs on an ancestor."""
    for line in membership.read_text().splitlines() if membership.exists() else ():
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            names = v1_files if controllers else (v2_file,)
            for group in (own := Path(path.lstrip("/")), *own.parents):
                with contextlib.suppress(OSError, ValueError):  # not visible from here, or a limit of "max"
                    text = " ".join((root / controllers / group / name).read_text() for name in names)
                    yield [int(word) for word in text.split()]


def split_cores(cores: int, training: bool, servers: int) -> tuple[int, int]:
    """Threads for the trainer and for each server, given whether the trainer is busy and how many servers are."""
    if not training:
        trainer = 0
    elif servers:
        trainer = math.ceil(cores / 2)
    else:
        trainer = cores
    return trainer, max(1, (cores - trainer) // max(1, servers))


def thread_budget(threads: int, *settings: Mapping[str, str]) -> dict[str, str]:
    """The variables that give a process `threads`, unless the user has set a number in one of `settings`.

    Later settings are the more specific, and win. MKL follows OMP_NUM_THREADS, and torch prefers MKL_NUM_THREADS, so
    that one is set only to override a less specific value of the user's.
    """
    budget = {"OMP_NUM_THREADS": str(threads)}
    for setting in settings:
        if given := {name: setting[name] for name in THREAD_VARIABLES if setting.get(name)}:
            budget = dict.fromkeys(budget, next(iter(given.values()))) | given
    return budget


def memory_backed_folder(size: int) -> str | None:
    """A folder in memory with room for `size` bytes, if there is one."""
    folder = "/dev/shm"
    return folder if os.access(folder, os.W_OK) and shutil.disk_usage(folder).free > size else None


def raise_descriptor_limit() -> None:
    """Raise the limit on open files: a controller holds five per worker, and the usual soft limit is 1,024."""
    import resource

    wanted, (soft, hard) = 65536, resource.getrlimit(resource.RLIMIT_NOFILE)
    if 0 <= soft < wanted:
        with contextlib.suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted if hard < 0 else min(wanted, hard), hard))
