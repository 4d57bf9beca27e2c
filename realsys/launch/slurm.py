"""The Slurm job that this process runs in, and the one job step that puts an agent on each of its nodes.

One step holds all of a node's GPUs, and realsys divides them. With a step for each worker, Slurm would hide the
workers' GPUs from each other, and NCCL and CUDA IPC could not use NVLink or peer-to-peer copies between them.
"""

import contextlib
import json
import logging
import math
import os
import queue
import re
import shutil
import subprocess
import sys
import threading
import time
from typing import Any

from realsys.errors import ConfigError, RealsysError
from realsys.launch.local import LocalLauncher, python_path

logger = logging.getLogger(__name__)

JOB_VARIABLE = "SLURM_JOB_ID"
MESSAGE_PREFIX = "realsys-agent: "  # marks an agent's lines among those of srun and the site's prologs
START_SECONDS = 600.0
END_SECONDS = 10.0
SCONTROL_SECONDS = 60.0

_STEP_OPTIONS = [
    "--job-name=realsys",
    "--ntasks-per-node=1",
    *("--whole", "--overlap", "--mem=0", "--cpu-bind=none"),  # all that the job has on the node
    "--export=ALL",  # `sbatch --export=NONE` would otherwise drop what the script has set up
    "--mpi=none",
    "--kill-on-bad-exit=1",  # an agent that can't start ends the step at once
    "--no-kill",  # a node that fails does not
    "--wait=0",
    "--quiet",
]
# sbatch exports its options, and srun reads them as its own. These would give the agent only a part of its node, or
# would redirect or label its messages.
_INHERITED_OPTIONS = re.compile(
    r"(SLURM|SRUN)_(NTASKS|NPROCS|CPUS_PER_|CPU_BIND|GPUS|GPU_BIND|GRES|TRES_|MEM_PER_|MEM_BIND|HINT|THREADS_PER_CORE"
    r"|DISTRIBUTION|EXACT|EXCLUSIVE|LABELIO|UNBUFFEREDIO|STD(IN|OUT|ERR)MODE|INPUT|OUTPUT|ERROR)"
)


def job_nodes() -> int:
    """How many nodes the job has. Raises ConfigError outside a job."""
    nodes = os.environ.get("SLURM_JOB_NUM_NODES", "")
    if JOB_VARIABLE not in os.environ or not nodes.isdecimal():
        raise ConfigError("`launcher: slurm` runs inside a Slurm job. Submit the command with sbatch, or use salloc")
    if not shutil.which("srun"):
        raise ConfigError("`launcher: slurm` needs srun, which is not on PATH")
    return int(nodes)


def scontrol(*words: str) -> str:
    """Run scontrol on this job, and return its output."""
    job = os.environ[JOB_VARIABLE]
    if "SLURM_ARRAY_TASK_ID" in os.environ:  # one job of an array has the array's own number, which stands for them all
        job = f"{os.environ['SLURM_ARRAY_JOB_ID']}_{os.environ['SLURM_ARRAY_TASK_ID']}"
    argv = ["scontrol", *words, job]
    try:
        done = subprocess.run(argv, stdin=subprocess.DEVNULL, capture_output=True, timeout=SCONTROL_SECONDS)
    except (OSError, subprocess.TimeoutExpired) as error:
        raise RealsysError(f"`{' '.join(argv)}` failed: {error}") from None
    if done.returncode:
        raise RealsysError(f"`{' '.join(argv)}` failed: {done.stderr.decode(errors='replace').strip()}")
    return done.stdout.decode(errors="replace")


def job_fields() -> dict[str, str]:
    """What slurmctld knows of this job, such as `JobState`."""
    fields = re.findall(r"(?<!\S)(\w+)=(\S*)", scontrol("show", "job"))
    return dict(reversed(fields))  # the first of a name wins, since free text such as paths comes last


def _gpu_options(nodes: int) -> list[str]:
    """A step inherits a request for GPUs by the node. Any other request would leave it only some of them."""
    if "SLURM_GPUS_PER_NODE" in os.environ:
        return []
    if total := os.environ.get("SLURM_GPUS"):
        kind, colon, count = total.rpartition(":")
        if count.isdecimal() and "," not in kind:
            return [f"--gpus-per-node={kind}{colon}{math.ceil(int(count) / nodes)}"]
    if {"SLURM_GPUS_PER_TASK", "SLURM_GPUS_PER_SOCKET"} & os.environ.keys() and "SLURM_GPUS_ON_NODE" in os.environ:
        return [f"--gpus-per-node={os.environ['SLURM_GPUS_ON_NODE']}"]
    return []


class AgentStep:
    """The srun that runs the agents. They read its stdin, answer on its stdout, and end when its stdin closes."""

    def __init__(self, launcher: LocalLauncher) -> None:
        self.nodes = job_nodes()
        argv = ["srun", f"--nodes={self.nodes}", f"--ntasks={self.nodes}", *_STEP_OPTIONS, *_gpu_options(self.nodes)]
        argv += [sys.executable, "-P", "-m", "realsys.control.slurm_agent"]
        env = {name: value for name, value in os.environ.items() if not _INHERITED_OPTIONS.match(name)}
        env["PYTHONPATH"] = python_path()
        reading, writing = os.pipe()
        self._stdin = open(writing, "wb", 0)  # noqa: SIM115
        with open(reading, "rb") as stdin:
            self._srun = launcher.spawn(argv, env, inherit_env=False, stdin=stdin, stderr=subprocess.STDOUT)
        self._messages = queue.SimpleQueue[dict[str, Any] | None]()
        threading.Thread(target=self._read, name="realsys-srun", daemon=True).start()

    def send(self, message: dict[str, Any]) -> None:
        """Send a message to every agent."""
        with contextlib.suppress(BrokenPipeError):  # `gather` reports that srun has ended
            self._stdin.write(json.dumps(message).encode() + b"\n")

    def gather(self) -> list[dict[str, Any]]:
        """The next message of each agent, in the order of the job's nodes."""
        deadline, messages = time.monotonic() + START_SECONDS, list[dict[str, Any]]()
        while len(messages) < self.nodes:
            try:
                message = self._messages.get(timeout=max(0, deadline - time.monotonic()))
            except queue.Empty:
                raise RealsysError(
                    f"only {len(messages)} of the job's {self.nodes} nodes answered within {START_SECONDS:g} s"
                ) from None
            if message is None:
                raise RealsysError(
                    f"srun ended with code {self._srun.exited.result()} before realsys ran on every node; its messages "
                    f"are above. Each node needs {sys.executable}, with realsys installed, and as many GPUs as the "
                    "others, as --gpus-per-node gives"
                )
            if "error" in message:
                raise ConfigError(f"on {message['host']}: {message['error']}")
            messages.append(message)
        return sorted(messages, key=lambda message: message["index"])

    def check_running(self) -> None:
        if self._srun.exited.done():
            raise RealsysError(f"the job step that runs the workers has ended, with code {self._srun.exited.result()}")

    def close(self) -> None:
        self._stdin.close()
        with contextlib.suppress(TimeoutError):  # the launcher then ends srun, which kills the step
            self._srun.exited.result(END_SECONDS)

    def _read(self) -> None:
        signalled = False
        with self._srun.stdout as lines:
            for line in lines:
                text, marked, data = line.decode(errors="replace").rstrip().partition(MESSAGE_PREFIX)
                if text:
                    logger.warning("%s", text)
                if not marked:
                    continue
                if "signal" not in (message := json.loads(data)):
                    self._messages.put(message)
                elif not signalled and not self._stdin.closed:
                    # Slurm warns of a preemption by signalling a job's steps, and not its batch script.
                    signalled = True
                    os.kill(os.getpid(), message["signal"])
        self._messages.put(None)
