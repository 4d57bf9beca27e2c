"""`status.json`: the controller keeps it up to date, so that it also tells of a run that has ended or was killed."""

import contextlib
import fcntl
import json
import os
import socket
import threading
from pathlib import Path
from typing import Any

from realsys.errors import ConfigError
from realsys.runs.config import FORMAT_VERSION
from realsys.runs.files import write_whole


class StatusFile:
    def __init__(self, run_dir: Path) -> None:
        self._path, self._lock = run_dir / "status.json", threading.Lock()
        self._status: dict[str, Any] = {
            "format_version": FORMAT_VERSION,
            "pid": os.getpid(),
            "host": socket.gethostname(),
        }
        self.update(state="starting", step=0, steps=None, error=None, workers=[])

    def update(self, **changes: Any) -> None:
        with self._lock, contextlib.suppress(OSError):  # a full disk must not hide the failure that it caused
            self._status |= changes
            write_whole(self._path, [json.dumps(self._status)])


def read_status(run_dir: Path) -> dict[str, Any]:
    try:
        status = json.loads((run_dir / "status.json").read_bytes())
        live = status["state"] in ("starting", "running")
    except (OSError, ValueError, KeyError, TypeError):
        raise ConfigError(f"{run_dir} is not the folder of a run: it has no readable status.json") from None
    if live and not _is_held(run_dir):
        status |= {"state": "lost", "error": "its controller ended without a word, as when it is killed"}
        for worker in status["workers"]:
            if worker["state"] in ("READY", "RUNNING", "PAUSED"):
                worker["state"] = "LOST"
    return status


def _is_held(run_dir: Path) -> bool:
    with contextlib.suppress(FileNotFoundError), open(run_dir / ".lock", "rb") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            return True
    return False
