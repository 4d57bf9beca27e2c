"""Child processes and scratch folders on this machine, none of which outlives the process that asked for it.

Start a child with `shared_launcher().spawn`, or with `spawn_module` if it is a module of ours that needs a channel.
"""

import atexit
import contextlib
import itertools
import json
import os
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import weakref
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future
from typing import IO, Any, cast

from realsys.launch import reaper
from realsys.launch.resources import memory_backed_folder
from realsys.loading import borrowed_folders

_launchers: "weakref.WeakSet[LocalLauncher]" = weakref.WeakSet()
_shared: "LocalLauncher | None" = None
_shared_lock = threading.Lock()


class Process:
    """A child that leads a process group. When it exits, the group is killed and `exited` resolves to its exit code."""

    def __init__(self, popen: "subprocess.Popen[bytes]", mark: str, on_exit: Callable[[], None]) -> None:
        self.pid, self.host, self._mark = popen.pid, socket.gethostname(), mark
        self.stdout, self.stderr = cast(IO[bytes], popen.stdout), cast(IO[bytes], popen.stderr)  # None unless piped
        self.exited: Future[int] = Future()
        self.exited.set_running_or_notify_cancel()

        def wait() -> None:
            code = popen.wait()
            reaper.signal_group(self.pid, signal.SIGKILL)
            on_exit()
            self.exited.set_result(code)

        threading.Thread(target=wait, name="realsys-wait", daemon=True).start()

    def send(self, number: int) -> None:
        if not self.exited.done():
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.kill(self.pid, number)

    def terminate(self) -> None:
        self.send(signal.SIGTERM)
        self.send(signal.SIGCONT)  # a stopped process handles SIGTERM only after it is continued

    def kill_if_stopped(self) -> None:
        import psutil

        with contextlib.suppress(psutil.Error):
            if psutil.Process(self.pid).status() == psutil.STATUS_STOPPED:
                self.send(signal.SIGKILL)

    def kill(self) -> int:
        """SIGKILL the process, and so its group. Returns its exit code."""
        self.send(signal.SIGKILL)
        try:
            return self.exited.result(reaper.GRACE_SECONDS)
        except TimeoutError:  # it is blocked in the kernel, as on a lost network mount
            return -signal.SIGKILL

    def kill_tree(self, grace: float = 0) -> None:
        """End the process and all its descendants, even those that left its group. With `grace`, SIGTERM comes first.

        This scans every process of the machine, so use `kill` for children that come and go often.
        """
        groups = [] if self.exited.done() else [self.pid]  # after the exit, another group may have that id
        reaper.end_processes(reaper.find_processes(self._mark, groups), grace)


class LocalLauncher:
    """Starts processes and makes scratch folders. A reaper process cleans up both, even if this process is killed."""

    def __init__(self, detached: bool = False) -> None:
        """With `detached`, the reaper is not our child, so it survives a worker or Ray actor killing its children."""
        self._mark = os.urandom(8).hex()
        self._numbers = itertools.count()
        self._lock = threading.Lock()
        reading, writing = os.pipe()
        self._pipe = open(writing, "wb", 0)  # noqa: SIM115
        _launchers.add(self)
        with open(reading, "rb") as stdin:
            # The reaper runs as a file with -P, so that nothing in the user's folder can shadow its imports.
            self._reaper = subprocess.Popen(
                [sys.executable, "-P", reaper.__file__, self._mark, *(["detached"] if detached else [])],
                stdin=stdin,
                stdout=subprocess.PIPE,  # this closes when the reaper exits, even a detached one
                stderr=subprocess.STDOUT if detached else None,
                start_new_session=True,
            )
        if detached:
            self._reaper.wait()  # for the process that forks the reaper

    def scratch_folder(self, parent: str | None = None, prefix: str = "realsys-") -> str:
        """A folder that only this user can enter, removed when the launcher ends."""
        folder = tempfile.mkdtemp(prefix=prefix, dir=parent)
        self._tell_reaper("folder", folder, True)
        return folder

    @contextlib.contextmanager
    def temporary_folder(self, parent: str | None = None) -> Iterator[str]:
        """A scratch folder that is removed at the end of the block."""
        folder = self.scratch_folder(parent)
        try:
            yield folder
        finally:
            shutil.rmtree(folder, ignore_errors=True)
            self._tell_reaper("folder", folder, False)

    def spawn(
        self, argv: list[str], env: Mapping[str, str] | None = None, inherit_env: bool = True, **options: Any
    ) -> Process:
        """`options` go to `subprocess.Popen`. By default the child has no stdin, and its output is piped."""
        mark = f"{self._mark}-{next(self._numbers)}"
        marks = [*os.environ.get(reaper.MARK_VARIABLE, "").split(), self._mark, mark]
        inherited = os.environ.copy() if inherit_env else {}
        options = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE} | options
        popen = subprocess.Popen(
            argv,
            env={**inherited, **(env or {}), reaper.MARK_VARIABLE: " ".join(marks)},
            start_new_session=True,  # Ctrl-C reaches the owner alone, which then stops things in order
            **options,
        )
        self._tell_reaper("group", popen.pid, True)
        return Process(popen, mark, on_exit=lambda: self._tell_reaper("group", popen.pid, False))

    @contextlib.contextmanager
    def adopting(self) -> Iterator[None]:
        """Mark the processes that a library starts within the block, so that the reaper cleans them up too."""
        before = os.environ.get(reaper.MARK_VARIABLE, "")
        os.environ[reaper.MARK_VARIABLE] = f"{before} {self._mark}"
        try:
            yield
        finally:
            os.environ[reaper.MARK_VARIABLE] = before

    def close(self) -> None:
        """End every process that is left and remove the scratch folders."""
        with self._lock:
            if self._pipe.closed:
                return
            self._pipe.close()
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._reaper.communicate(timeout=5 * reaper.GRACE_SECONDS)

    def _tell_reaper(self, kind: str, item: int | str, keep: bool) -> None:
        with self._lock, contextlib.suppress(BrokenPipeError):  # without a reaper, an orderly stop still works
            if not self._pipe.closed:
                self._pipe.write(json.dumps([kind, item, keep]).encode() + b"\n")


def shared_launcher() -> LocalLauncher:
    """The launcher that lasts as long as this process. A controller has its own, which ends with its run."""
    global _shared
    with _shared_lock:
        if _shared is None:
            _shared = LocalLauncher(detached=True)
            atexit.register(_shared.close)
        return _shared


def spawn_module(module: str, env: Mapping[str, str] | None = None, **options: Any) -> tuple[Process, socket.socket]:
    """Start `python -m module`, which shares our stdout and stderr. The child's socket is `parent_channel`."""
    ours, theirs = socket.socketpair()
    with theirs:
        argv = [sys.executable, "-P", "-m", module, str(theirs.fileno())]
        options = {"stdout": None, "stderr": None, **options}
        options["pass_fds"] = [theirs.fileno(), *options.get("pass_fds", ())]
        return shared_launcher().spawn(argv, {"PYTHONPATH": python_path(), **(env or {})}, **options), ours


def parent_channel() -> socket.socket:
    """In a child of `spawn_module`, the socket to its parent."""
    channel = socket.socket(fileno=int(sys.argv[1]))
    channel.set_inheritable(False)
    return channel


def scratch_in_memory(size: int, owned: contextlib.ExitStack) -> str:
    """A folder for `size` bytes, in memory if there is room. It is removed when `owned` closes, or after a SIGKILL."""
    return owned.enter_context(shared_launcher().temporary_folder(memory_backed_folder(size)))


def python_path() -> str:
    """A PYTHONPATH under which a new interpreter can import what this one can."""
    installed = tuple(os.path.join(prefix, "lib") for prefix in (sys.prefix, sys.base_prefix))
    entries = (os.path.abspath(entry) for entry in sys.path if entry not in borrowed_folders)
    return os.pathsep.join(dict.fromkeys(e for e in entries if not e.startswith(installed) and os.path.exists(e)))


def _disown_after_fork() -> None:
    """Close a forked child's copies of the reaper pipes, which would hide the parent's death from the reaper."""
    global _shared, _shared_lock
    _shared, _shared_lock = None, threading.Lock()
    for launcher in _launchers:
        launcher._pipe.close()
        launcher._lock = threading.Lock()  # another thread may have held it


os.register_at_fork(after_in_child=_disown_after_fork)
