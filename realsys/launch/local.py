"""Processes and scratch folders on this machine, none of which outlives the process that asked for it."""

import contextlib
import itertools
import json
import os
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import weakref
from collections.abc import Iterator, Mapping
from concurrent.futures import Future

from realsys.launch import reaper
from realsys.launch.resources import memory_backed_folder
from realsys.loading import borrowed_folders

_launchers: "weakref.WeakSet[LocalLauncher]" = weakref.WeakSet()


class Process:
    """A child in a session of its own. `exited` resolves to its exit code."""

    def __init__(self, popen: "subprocess.Popen[bytes]", mark: str) -> None:
        assert popen.stdout and popen.stderr
        self.pid, self.stdout, self.stderr, self._mark = popen.pid, popen.stdout, popen.stderr, mark
        self.host = socket.gethostname()
        self.exited: Future[int] = Future()
        self.exited.set_running_or_notify_cancel()
        threading.Thread(target=lambda: self.exited.set_result(popen.wait()), name="realsys-wait", daemon=True).start()

    def send(self, number: int) -> None:
        if not self.exited.done():
            with contextlib.suppress(ProcessLookupError):
                os.kill(self.pid, number)

    def terminate(self) -> None:
        self.send(signal.SIGTERM)
        self.send(signal.SIGCONT)  # a stopped process handles SIGTERM only after it is continued

    def kill_if_stopped(self) -> None:
        import psutil

        with contextlib.suppress(psutil.Error):
            if psutil.Process(self.pid).status() == psutil.STATUS_STOPPED:
                self.send(signal.SIGKILL)

    def kill_tree(self) -> None:
        """SIGKILL the process and all its descendants, even if the process itself has already exited."""
        reaper.end_processes(reaper.find_processes(self._mark, [self.pid]), grace=0)


class LocalLauncher:
    """Starts processes and makes scratch folders. A reaper process cleans up both, even if this process is killed."""

    def __init__(self, detached: bool = False) -> None:
        """With `detached`, the reaper is not our child. A Ray actor needs that: Ray kills its children as it ends."""
        self._mark = os.urandom(8).hex()
        self._numbers = itertools.count()
        self._lock = threading.Lock()
        reaper_flags = ["detached"] if detached else []
        # The reaper runs as a file with -P, so that nothing in the user's folder can shadow its imports.
        self._reaper = subprocess.Popen(
            [sys.executable, "-P", reaper.__file__, self._mark, *reaper_flags],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            bufsize=0,
            start_new_session=True,
        )
        _launchers.add(self)

    def scratch_folder(self, parent: str | None = None) -> str:
        """A folder that only this user can enter, removed when the launcher ends."""
        folder = tempfile.mkdtemp(prefix="realsys-", dir=parent)
        self._tell_reaper("folder", folder, True)
        return folder

    def spawn(self, argv: list[str], env: Mapping[str, str] | None = None) -> Process:
        mark = f"{self._mark}-{next(self._numbers)}"
        marks = [*os.environ.get(reaper.MARK_VARIABLE, "").split(), self._mark, mark]
        popen = subprocess.Popen(
            argv,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            env={**os.environ, **(env or {}), reaper.MARK_VARIABLE: " ".join(marks)},
            start_new_session=True,  # Ctrl-C reaches the owner alone, which then stops things in order
        )
        self._tell_reaper("group", popen.pid, True)
        return Process(popen, mark)

    @contextlib.contextmanager
    def adopting(self) -> Iterator[None]:
        """Mark the processes that a library starts within the block, so that the reaper cleans them up too."""
        before = os.environ.get(reaper.MARK_VARIABLE, "")
        os.environ[reaper.MARK_VARIABLE] = f"{before} {self._mark}"
        try:
            yield
        finally:
            os.environ[reaper.MARK_VARIABLE] = before

    def release(self, process: Process) -> None:
        """Kill the rest of an exited process's group, and make the reaper forget the id, which may be reused."""
        reaper.signal_group(process.pid, signal.SIGKILL)
        self._tell_reaper("group", process.pid, False)

    def close(self) -> None:
        """End every process that is left and remove the scratch folders."""
        with self._lock:
            self._close_pipe()
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._reaper.wait(5 * reaper.GRACE_SECONDS)

    def _close_pipe(self) -> None:
        assert self._reaper.stdin
        self._reaper.stdin.close()

    def _tell_reaper(self, kind: str, item: int | str, keep: bool) -> None:
        assert self._reaper.stdin
        with self._lock, contextlib.suppress(BrokenPipeError):  # without a reaper, an orderly stop still works
            if not self._reaper.stdin.closed:
                self._reaper.stdin.write(json.dumps([kind, item, keep]).encode() + b"\n")


def scratch_in_memory(size: int, owned: contextlib.ExitStack) -> str:
    """A folder for `size` bytes, in memory if there is room. It is removed when `owned` closes, or after a SIGKILL."""
    launcher = owned.enter_context(contextlib.closing(LocalLauncher()))
    return launcher.scratch_folder(memory_backed_folder(size))


def python_path() -> str:
    """A PYTHONPATH under which a new interpreter can import what this one can."""
    installed = tuple(os.path.join(prefix, "lib") for prefix in (sys.prefix, sys.base_prefix))
    entries = (os.path.abspath(entry) for entry in sys.path if entry not in borrowed_folders)
    return os.pathsep.join(dict.fromkeys(e for e in entries if not e.startswith(installed) and os.path.exists(e)))


def _drop_pipes_in_child() -> None:
    # A forked copy of the pipe would keep the reaper from seeing its owner's death.
    for launcher in _launchers:
        launcher._close_pipe()


os.register_at_fork(after_in_child=_drop_pipes_in_child)
