"""A host's memory and GPUs. A child process asks torch about the GPUs, so that the caller holds no CUDA context."""

import contextlib
import json
import os
import socket
import subprocess
import sys
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

from realsys.errors import RealsysError
from realsys.launch.local import python_path
from realsys.launch.placement import VISIBLE
from realsys.launch.resources import CGROUPS, memory_limits

_QUERY_SECONDS = 300  # importing torch from a cold network file system can take minutes
_DRIVER_FILES = ("/dev/nvidiactl", "/dev/dxg", "/dev/kfd")  # NVIDIA's, WSL's and AMD's


class Memory(NamedTuple):
    """The memory of a host or a GPU, in bytes."""

    free: int
    total: int  # on a host, with its swap
    bfloat16: bool  # whether the processor multiplies bfloat16 natively


class Host(NamedTuple):
    name: str
    memory: Memory
    gpus: list[Memory]
    resources: dict[str, float]  # the node's Ray resources


def host_memory() -> Memory:
    """This host's memory, capped by the limit of the container or the Slurm job if there is one."""
    import psutil

    limit, flags = min(memory_limits(*CGROUPS), default=1 << 62), set[str]()
    with contextlib.suppress(OSError), open("/proc/cpuinfo", encoding="utf-8") as info:
        flags = set(next((line for line in info if line.startswith("flags")), "").split())
    memory = psutil.virtual_memory()
    total = min(limit, memory.total) + psutil.swap_memory().total
    return Memory(min(limit, memory.available), total, bool(flags & {"avx512_bf16", "amx_tile"}))


def gpu_memory(index: int) -> Memory:
    """One GPU's memory. This creates a CUDA context in the process, whose memory does not count as free."""
    import torch

    with torch.cuda.device(index):
        free, total = torch.cuda.mem_get_info(index)
        return Memory(free, total, torch.cuda.is_bf16_supported(including_emulation=False))


def survey_gpus(visible: Sequence[str] | None) -> list[Memory]:
    """The GPUs that torch can use among the `visible` ids, or with None among all of the host's.

    Some of the ids may be left out: CUDA shows a process only one MIG instance, and nothing after an unknown id.
    """
    if not (any(map(os.path.exists, _DRIVER_FILES)) if visible is None else visible):
        return []
    env = {name: value for name, value in os.environ.items() if name != VISIBLE} | {"PYTHONPATH": python_path()}
    if visible:
        env[VISIBLE] = ",".join(visible)
    argv = [sys.executable, "-P", "-m", __name__]
    try:
        done = subprocess.run(argv, env=env, stdin=subprocess.DEVNULL, capture_output=True, timeout=_QUERY_SECONDS)
    except subprocess.TimeoutExpired:
        raise RealsysError(f"torch did not list the GPUs of {socket.gethostname()} in {_QUERY_SECONDS} s") from None
    if done.returncode:
        cause = done.stderr.decode(errors="replace").strip()[-2000:]
        raise RealsysError(f"torch failed to list the GPUs of {socket.gethostname()}:\n{cause}")
    return [Memory(*each) for each in json.loads(done.stdout.splitlines()[-1])]


def survey_by_id(ids: Sequence[str]) -> dict[str, Memory]:
    """Each GPU's memory by its id, leaving out ids for which torch finds no GPU."""
    found = survey_gpus(ids)
    if len(found) in (0, len(ids)):
        return dict(zip(ids, found, strict=False))
    # Only some ids were found, and torch does not say which, so ask about each separately.
    with ThreadPoolExecutor(8) as pool:
        return {name: alone[0] for name, alone in zip(ids, pool.map(survey_gpus, zip(ids)), strict=True) if alone}


def survey_node(resources: dict[str, float]) -> Host:
    """Runs in a Ray task or a Slurm agent. Ray may hide the node's GPUs from a task that has reserved none."""
    visible = os.environ[VISIBLE].split(",") if os.environ.get(VISIBLE) else None
    return Host(socket.gethostname(), host_memory(), survey_gpus(visible) if resources.get("GPU") else [], resources)


def _print_gpus() -> None:
    import torch

    found = []
    for index in range(torch.cuda.device_count() if torch.cuda.is_available() else 0):
        try:
            found.append(gpu_memory(index))
        except RuntimeError:  # another program holds the GPU exclusively, or has left no room for a context
            card = torch.cuda.get_device_properties(index)
            found.append(Memory(0, card.total_memory, card.major >= 8))
    print(json.dumps(found))


if __name__ == "__main__":
    _print_gpus()
