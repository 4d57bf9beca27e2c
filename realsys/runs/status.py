"""A run's status. The controller reports it live, and keeps `status.json` for when it can't be reached."""

import contextlib
import fcntl
import json
import os
import socket
import threading
import time
from pathlib import Path
from typing import Any

from realsys.control.client import Client
from realsys.control.errors import RemoteError, is_error
from realsys.control.security import Secret
from realsys.errors import ConfigError, RealsysError
from realsys.launch.slurm import JOB_VARIABLE
from realsys.masking import mask_values
from realsys.runs.folder.files import write_whole

FORMAT_VERSION = 1
LIVE = ("starting", "running")
STATUS_SECONDS = 5.0
SPARE_BYTES = 8192  # of padding, so that the file can still take an error when the disk is full


class StatusFile:
    def __init__(self, run_dir: Path) -> None:
        self._path, self._lock = run_dir / "status.json", threading.Lock()
        self.current: dict[str, Any] = {
            "format_version": FORMAT_VERSION,
            "pid": os.getpid(),
            "host": socket.gethostname(),
        }
        if job := os.environ.get(JOB_VARIABLE):
            self.current["slurm_job"] = job
        self.update(state="starting", paused=False, step=0, steps=None, error=None, waiting=[], workers=[])

    def update(self, **changes: Any) -> None:
        changes |= {key: mask_values(changes[key]) for key in changes.keys() & {"error", "workers"}}
        with self._lock:
            self.current = self.current | changes | {"time": time.time()}
            text = json.dumps(self.current)
            try:
                write_whole(self._path, [text, " " * SPARE_BYTES])
            except OSError:  # the disk is full: overwrite the old file in place, so that the failure is still recorded
                with contextlib.suppress(OSError), open(self._path, "r+b") as file:
                    if len(text) <= (room := os.fstat(file.fileno()).st_size):
                        file.write(text.ljust(room).encode())


def read_status(run_dir: Path) -> dict[str, Any]:
    """The last status that the controller wrote. A live state becomes `lost` if no process holds the folder's lock."""
    try:
        status = json.loads((run_dir / "status.json").read_bytes())
        live = status["state"] in LIVE
    except (OSError, ValueError, KeyError, TypeError):
        raise ConfigError(f"{run_dir} is not the folder of a run: it has no readable status.json") from None
    if live and not is_held(run_dir):
        status |= {"state": "lost", "error": "its controller died without recording why, as when it is killed"}
        for worker in status["workers"]:
            if worker["state"] in ("READY", "RUNNING", "PAUSED"):
                worker["state"] = "LOST"
    return status


def ask_status(run_dir: Path) -> dict[str, Any]:
    """The controller's answer, with `live` true; or else the last known one."""
    status = read_status(run_dir) | {"live": False}
    with contextlib.suppress(RealsysError):
        status = command_run(run_dir, "status", STATUS_SECONDS) | {"live": True}
    if status.pop("paused", False) and status["state"] in LIVE:
        status["state"] = "paused"
    return {key: value for key, value in status.items() if key not in ("endpoint", "secret_file", "format_version")}


def command_run(run_dir: Path, command: str, timeout: float, **args: Any) -> Any:
    status = read_status(run_dir)
    if status["state"] not in LIVE:
        hint = "" if status["state"] == "finished" else ". The same `realsys train` resumes it"
        raise RealsysError(f"the run in {run_dir} is not live: it is {status['state']}, at step {status['step']}{hint}")
    if "endpoint" not in status:
        raise RealsysError(f"the run in {run_dir} is still starting; try again in a moment")
    if status["host"] != socket.gethostname() and status["endpoint"].startswith("tcp://127."):
        raise RealsysError(f"the run listens only on {status['host']}; give the command there")
    with contextlib.closing(Client(Secret.for_live_run(status["secret_file"]))) as client:
        try:
            return client.call(status["endpoint"], "the run's controller", f"run.{command}", args, timeout).result()
        except RemoteError as error:
            raise (ConfigError if is_error(error, ConfigError) else RealsysError)(error.message) from None


def is_held(run_dir: Path, wait: bool = False) -> bool:
    with contextlib.suppress(FileNotFoundError), open(run_dir / ".lock", "rb") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_SH | (0 if wait else fcntl.LOCK_NB))
        except BlockingIOError:
            return True
    return False
