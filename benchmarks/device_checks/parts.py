"""The parts of the check. Each runs in a process of its own, so that a crash or a hang costs only that part."""

import contextlib
import os
import re
import subprocess
import sys
import time
from pathlib import Path
from typing import Literal, NamedTuple

import psutil

from device_checks.figures import Figure, read_figures
from realsys.launch.resources import thread_budget

Mode = Literal["card", "cpu", "simulated"]

ROOT = Path(__file__).resolve().parents[2]
SKIPPED = 77  # a part's exit code, after a last line that gives the reason
_FALLBACK = re.compile(r"^.*(?:failed its start-up trial|versions go through files).*$", re.MULTILINE)


class Part(NamedTuple):
    function: str  # in this package. It takes a scratch folder and the device
    summary: str
    seconds: float  # its deadline on a card
    alone: bool = False  # it measures time or the card's memory, so nothing runs beside it
    needs_cuda: bool = False


PARTS = {
    "float32": Part("architectures:float32", "tiny architectures against plain transformers", 200),
    "bfloat16": Part("architectures:bfloat16", "the same in bfloat16", 200),
    "kernels": Part("kernels:main", "each Triton kernel against float64", 200, needs_cuda=True),
    "engine": Part("gpu_tests:engine", "the GPU tests of the engine and the sampler", 200, needs_cuda=True),
    "trainer": Part("gpu_tests:trainer", "those of varlen attention and the trainer", 150, needs_cuda=True),
    "recovery": Part("recovery:main", "a whole run whose trainer and server are killed", 200),
    "adapter": Part("adapter:main", "a whole run with LoRA", 120),
    "ranks": Part("ranks:main", "a whole run on two ranks, with a tensor-parallel server", 200),
    "ipc": Part("gpu_tests:ipc", "the GPU tests of CUDA IPC between two processes", 150, needs_cuda=True),
    "decoding": Part("decoding:main", "times decoding, and an update's stall", 100, alone=True, needs_cuda=True),
    "training": Part("training:main", "times the trainer's step", 70, alone=True, needs_cuda=True),
    "graphs": Part("graphs:main", "graphs against eager steps; sleep's memory", 70, alone=True, needs_cuda=True),
    "memory": Part("memory:main", "the memory plan against real peaks", 120, alone=True, needs_cuda=True),
    "grpo": Part("grpo:main", "times a whole run against a plain GRPO loop", 180, alone=True),
    "sweep": Part(
        "sweep:main", "times the paged kernel's settings and shared prefixes", 60, alone=True, needs_cuda=True
    ),
    "generation": Part("generation:main", "times `realsys serve` against `generate`", 100, alone=True),
}


class Result(NamedTuple):
    status: Literal["passed", "skipped", "FAILED"]
    reason: str = ""
    seconds: float = 0
    figures: list[Figure] = []
    output: str = ""

    @property
    def verdict(self) -> str:
        return f"{self.status}: {self.reason}" if self.reason else f"{self.status} in {self.seconds:.0f} s"


def run_part(name: str, mode: Mode, scratch: Path, seconds: float) -> Result:
    part, folder, started = PARTS[name], scratch / name, time.monotonic()
    if part.needs_cuda and mode == "cpu":
        return Result("skipped", "it needs a GPU, or --simulated")
    if seconds < 10:
        return Result("FAILED", "no time was left for it; run it by name")
    folder.mkdir()
    argv = [sys.executable, "-u", "-m", "device_checks", part.function, str(folder), str(seconds)]
    with open(folder / "part.log", "w") as log:
        streams = {"stdin": subprocess.DEVNULL, "stdout": log, "stderr": log}
        code = _wait(subprocess.Popen(argv, env=_environment(name, mode), cwd=folder, **streams), seconds)
    output = (folder / "part.log").read_text(errors="replace")
    found = time.monotonic() - started, read_figures(folder), output
    last_line = output.strip().rpartition("\n")[2][:300]
    if code is None:
        return Result("FAILED", f"it passed its deadline of {seconds:.0f} s", *found)
    if fallbacks := _fallbacks(folder):
        return Result("FAILED", "; ".join(fallbacks), *found)
    if code == SKIPPED:
        return Result("skipped", last_line)
    return Result("FAILED", f"exit code {code}, {last_line}", *found) if code else Result("passed", "", *found)


def _environment(name: str, mode: Mode) -> dict[str, str]:
    path = [ROOT / "benchmarks", ROOT / "tests", *filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep))]
    env = os.environ | {"HF_HUB_OFFLINE": "1", "DEVICE_CHECK_MODE": mode}
    env.pop("PYTHONDONTWRITEBYTECODE", None)  # or each of dozens of processes would compile its imports anew
    if not PARTS[name].alone:
        env |= thread_budget(1)  # on tiny models, more threads only contend
    if mode == "simulated":
        env["CUDA_VISIBLE_DEVICES"] = ""
        if name == "kernels":  # the simulated card would run their references in their place
            env["TRITON_INTERPRET"] = "1"
        else:
            from support.simulated_cuda import VARIABLE, environment

            simulation = environment()
            env |= {key: simulation[key] for key in (VARIABLE, "CUDA_VISIBLE_DEVICES")}
            path.insert(0, simulation["PYTHONPATH"].partition(os.pathsep)[0])
    return env | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, path))}


def _wait(process: subprocess.Popen, seconds: float) -> int | None:
    """Its exit code. At the deadline it is killed, with all that it has started, so that the card is free again."""
    try:
        return process.wait(seconds)
    except subprocess.TimeoutExpired:
        part = psutil.Process(process.pid)
        kill([part, *part.children(recursive=True)])
        process.wait()
        return None


def kill(processes: list[psutil.Process]) -> None:
    for each in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            each.kill()
    psutil.wait_procs(processes, timeout=5)


def _fallbacks(folder: Path) -> list[str]:
    """The lines in which a part's process, or a worker of its run, says that the plain path took over."""
    logs = (path.read_text(errors="replace") for path in folder.rglob("*.log"))
    return sorted({line.strip() for text in logs for line in _FALLBACK.findall(text)})
