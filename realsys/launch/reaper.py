"""The process that cleans up after a launcher, however the launcher's own process ends.

The launcher sends it process groups and folders through a pipe. It cleans them up when the pipe closes, which happens
on any system even if the launcher's process gets SIGKILL.
Processes are found by their group, and by a mark in their environment, which also finds those that left the group.
"""

import contextlib
import json
import os
import shutil
import signal
import sys
import time
from collections.abc import Collection
from typing import Any

MARK_VARIABLE = "REALSYS_OWNERS"
GRACE_SECONDS = 3.0
# The signals that end a process by default and can be caught, apart from those that report a fault in its own code.
# They are listed here because this file runs on its own, and imports nothing of realsys.
_NAMES = ["HUP", "INT", "QUIT", "TERM", "USR1", "USR2", "ALRM", "VTALRM", "PROF", "XCPU", "POLL", "PWR", "STKFLT"]
ENDING_SIGNALS: list[int] = [getattr(signal, f"SIG{name}") for name in _NAMES if hasattr(signal, f"SIG{name}")]
ENDING_SIGNALS += range(signal.SIGRTMIN, signal.SIGRTMAX + 1) if hasattr(signal, "SIGRTMIN") else []


def signal_group(group: int, number: int) -> None:
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.killpg(group, number)


def find_processes(mark: str, groups: Collection[int] = ()) -> list[Any]:
    """The live processes that carry `mark` or are in one of `groups`, and their descendants.

    Other reapers are left out: each has folders to remove once its owner is dead, and then exits by itself.
    """
    import psutil

    found: list[Any] = []
    children: dict[int, list[Any]] = {}
    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error, OSError):
            if process.status() != psutil.STATUS_ZOMBIE:
                children.setdefault(process.ppid(), []).append(process)
                if os.getpgid(process.pid) in groups or mark in process.environ().get(MARK_VARIABLE, "").split():
                    found.append(process)
    for process in found:  # the list grows as it is read, so this reaches every generation
        found.extend(children.pop(process.pid, []))
    return [process for process in set(found) if not _is_reaper(process)]


def _is_reaper(process: Any) -> bool:
    import psutil

    with contextlib.suppress(psutil.Error):
        return process.cmdline()[2:3] == [__file__] and process.status() != psutil.STATUS_STOPPED
    return False


def end_processes(processes: list[Any], grace: float) -> None:
    """SIGTERM, and SIGKILL for those that are left after `grace` seconds."""
    import psutil

    def alive(process: Any) -> bool:
        with contextlib.suppress(psutil.Error):
            return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
        return False

    warning = (signal.SIGTERM, signal.SIGCONT) if grace else ()
    for signals, seconds in ((warning, grace), ((signal.SIGKILL,), GRACE_SECONDS)):
        for process in processes:
            for number in signals:
                with contextlib.suppress(psutil.Error):
                    process.send_signal(number)
        # These processes are not our children, so there is no portable way to wait for them but polling.
        deadline = time.monotonic() + seconds
        while (processes := [process for process in processes if alive(process)]) and time.monotonic() < deadline:
            time.sleep(0.01)


def main(mark: str) -> None:
    for number in ENDING_SIGNALS:
        # A job scheduler signals every process, and the reaper must outlive the rest.
        signal.signal(number, signal.SIG_IGN)
    owned: dict[str, set[Any]] = {"group": set(), "folder": set()}
    for line in sys.stdin:
        kind, item, keep = json.loads(line)
        (owned[kind].add if keep else owned[kind].discard)(item)
    if left := find_processes(mark, owned["group"]):
        end_processes(left, GRACE_SECONDS)
        end_processes(find_processes(mark), 0)  # whatever they started while they were ending
    for folder in owned["folder"]:
        shutil.rmtree(folder, ignore_errors=True)


if __name__ == "__main__":
    # A detached reaper forks, and only the fork continues, so that it is no longer the launcher's child.
    if "detached" not in sys.argv or not os.fork():
        main(sys.argv[1])
