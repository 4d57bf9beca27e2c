"""Run one worker in this process: `python -m realsys.run_worker --help`."""

import contextlib
import faulthandler
import functools
import gc
import os
import signal
import socket
import sys
import threading
import time
from collections.abc import Iterator
from concurrent.futures import Future
from pathlib import Path
from typing import Any, NamedTuple

from realsys.addresses import is_listening
from realsys.control.client import Client
from realsys.control.directory import (
    RUN_VARIABLE,
    STORE_VARIABLE,
    Directory,
    RunRecord,
    check_worker_name,
    controller_key,
    shared_store_url,
)
from realsys.control.errors import RemoteError, WorkerDied
from realsys.control.registry import load_worker
from realsys.control.runtime import Runtime, force_exit_later, restore_signals, run_sync
from realsys.control.server import check_transport, make_server
from realsys.control.usage import children, kill_children
from realsys.control.worker import AsyncWorker, WorkerState
from realsys.errors import ConfigError, RealsysError
from realsys.launch.run_code import receiving_snapshot
from realsys.launch.streams import guarded_streams
from realsys.name_resolve import open_store
from realsys.snapshot import users_files

JOIN_SECONDS = 600.0
ORPHAN_SECONDS = 3.0

_Sources = dict[str, tuple[str, bytes]]  # by module name: its file's path, and the content at import time


class _Flags(NamedTuple):
    worker_type: str
    experiment_name: str
    trial_name: str
    worker_name: str
    worker_server_type: str
    interface: str | None
    join_timeout: float


def run_worker(
    worker_type: str,
    experiment_name: str,
    trial_name: str,
    worker_name: str,
    worker_server_type: str = "zmq",
    *,
    interface: str | None = None,
    join_timeout: float = JOIN_SECONDS,
) -> WorkerState:
    """Join the run of that name, serve its controller until the worker ends, and return the final state."""
    flags = _Flags(worker_type, experiment_name, trial_name, worker_name, worker_server_type, interface, join_timeout)
    return _run(flags, own_process=False).state


def _run(flags: _Flags, own_process: bool) -> Runtime:
    check_transport(flags.worker_server_type)
    check_worker_name(flags.worker_name)
    run_json = os.environ.pop(RUN_VARIABLE, None)
    url = os.environ.get(STORE_VARIABLE, "") if run_json else shared_store_url(None)
    preloaded = {} if run_json else _preload_worker(flags, url)
    with contextlib.ExitStack() as cleanup:
        # Outside the main thread, the worker must not kill the process's children or end the process.
        in_main_thread = threading.current_thread() is threading.main_thread()
        kill_own_children = functools.partial(kill_children, [] if own_process else children())
        returned = threading.Event()
        if not own_process:
            cleanup.callback(restore_signals)
            cleanup.callback(returned.set)
        if in_main_thread:
            cleanup.callback(kill_own_children)
        runtime, hold = _find_controller(flags, run_json, url, preloaded, cleanup)
        finished = False

        def orphaned(_: object) -> None:
            if not finished:
                runtime.end(WorkerState.INTERRUPTED, "its controller is gone, or has given it up")
                if in_main_thread:
                    force_exit_later(ORPHAN_SECONDS, returned, kill_own_children)

        hold.add_done_callback(orphaned)
        _load_and_run(runtime, flags.worker_type, own_process)
        finished = True
        runtime.finish(controller_alive=not hold.done())
        if runtime.error and not run_json:
            print(f"{flags.worker_name} failed: {runtime.error}", file=sys.stderr)
        return runtime


def _preload_worker(flags: _Flags, url: str) -> _Sources:
    """Import an external worker's class now, so that a mistake shows at once and not when a controller appears."""
    key = controller_key(flags.experiment_name, flags.trial_name)
    if (run := next(_controllers(url, key, 0), None)) and is_listening(run.address.commands):
        return {}  # the live controller will send the run's code, which may differ from the files here
    before = set(sys.modules)
    load_worker(flags.worker_type)
    files = users_files(sys.modules.keys() - before)
    return {name: (path, Path(path).read_bytes()) for name, path in files.items() if os.path.isfile(path)}


def _use_runs_code(files: dict[bytes, bytes], preloaded: _Sources, attempt: contextlib.ExitStack) -> None:
    if files:
        code = attempt.enter_context(receiving_snapshot(files))
        if any(code.has(path) and code.read(path) != source for path, source in preloaded.values()):
            for name in preloaded:  # the files changed between this worker's start and the run's, so import them again
                sys.modules.pop(name, None)


def _find_controller(
    flags: _Flags, run_json: str | None, url: str, preloaded: _Sources, cleanup: contextlib.ExitStack
) -> tuple[Runtime, Future[Any]]:
    """Join the controller that has spawned this process, or else the first that answers under the run's name."""
    key = controller_key(flags.experiment_name, flags.trial_name)
    for run in [RunRecord.from_json(run_json)] if run_json else _controllers(url, key, flags.join_timeout):
        # A dead controller's lease stays for a while; wait for the next controller.
        with contextlib.suppress(WorkerDied):
            return _join(flags, run, url, bool(run_json), preloaded, cleanup)
    raise ConfigError(
        f"no controller of {flags.experiment_name}/{flags.trial_name} answered within {flags.join_timeout:g} s"
    )


def _controllers(url: str, key: str, timeout: float) -> Iterator[RunRecord]:
    """Each controller that appears under the run's name."""
    deadline, record = time.monotonic() + timeout, None
    while True:
        try:
            with open_store(url) as store:
                record = store.wait(key, deadline - time.monotonic(), other_than=record)
        except TimeoutError:
            return
        yield RunRecord.from_json(record)


def _join(
    flags: _Flags, run: RunRecord, url: str, spawned: bool, preloaded: _Sources, cleanup: contextlib.ExitStack
) -> tuple[Runtime, Future[Any]]:
    """Bind, and register with the controller. The future resolves when the controller ends or drops this worker."""
    if not spawned and not is_listening(run.address.commands):
        raise WorkerDied("the controller has ended")  # and its secret file has been removed
    name, kind = flags.worker_name, flags.worker_server_type
    with contextlib.ExitStack() as attempt:
        server = make_server(kind, run.secret_file, flags.interface or run.interface)
        attempt.callback(server.close)
        runtime = Runtime(name, server, Directory(url, run))
        server.start(runtime.answer_urgent)
        client = attempt.enter_context(contextlib.closing(Client(server.secret)))
        who = {"name": name, "address": server.address, "pid": os.getpid(), "host": socket.gethostname()}
        try:
            if not spawned:
                files = client.call(run.address.commands, "the controller", "code", {"name": name}, flags.join_timeout)
                _use_runs_code(dict(files.result()), preloaded, attempt)
                load_worker(flags.worker_type)  # before joining, so that a wrong worker type does not fail the run
            lease = client.call(run.address.commands, "the controller", "join", who, flags.join_timeout).result()
        except RemoteError as refusal:
            raise ConfigError(refusal.message) from None
        # A local child sees its controller's death as a closed connection. Heartbeats would only make Ctrl-Z fatal.
        child = spawned and kind == "zmq"
        hold = client.call(run.address.urgent, "the controller", "hold", who, None, None if child else lease)
        cleanup.push(attempt.pop_all())
    return runtime, hold


@contextlib.contextmanager
def _importing() -> Iterator[None]:
    """Pause garbage collection while importing. Modules are never freed, and GC is a quarter of torch's import time."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()


def _load_and_run(runtime: Runtime, worker_type: str, own_process: bool) -> None:
    worker = None
    with runtime.ending_on_signals():
        with _importing() if own_process else contextlib.nullcontext():
            kind = load_worker(worker_type)
        worker = kind()
        runtime.adopt(worker)
    if isinstance(worker, AsyncWorker):
        from realsys.control.async_runtime import run_async

        run_async(runtime, worker)
    elif worker is not None:
        run_sync(runtime, worker)


def main() -> int:
    import argparse

    parser = argparse.ArgumentParser(
        prog="python -m realsys.run_worker",
        description="Run one worker. It finds its controller through the name store in REALSYS_NAME_STORE.",
        epilog="example: %(prog)s --worker-type jobs.py:Job --experiment-name e --trial-name t --worker-name job/0",
    )
    parser.add_argument("--worker-type", required=True, help="a registered type, module:Class or file.py:Class")
    parser.add_argument("--experiment-name", required=True)
    parser.add_argument("--trial-name", required=True)
    parser.add_argument("--worker-name", required=True, help="GROUP/INDEX")
    parser.add_argument("--worker-server-type", default="zmq", help="zmq, or ray on a node of a Ray cluster")
    parser.add_argument("--interface", help="the network interface or address to listen on (default: the controller's)")
    parser.add_argument("--join-timeout", type=float, default=JOIN_SECONDS, help="seconds to wait for the controller")
    # Faulthandler needs the real stderr, since queued output is lost in a crash.
    flags, stderr = _Flags(**vars(parser.parse_args())), os.dup(2)
    if sys.version_info >= (3, 14):
        faulthandler.enable(stderr, c_stack=False)  # the C stack would push the Python frames out of the quoted output
    else:
        faulthandler.enable(stderr)
    faulthandler.register(signal.SIGUSR1, stderr)
    # The controller always reads a spawned worker's output. A worker started by hand may have no reader.
    with contextlib.nullcontext() if RUN_VARIABLE in os.environ else guarded_streams():
        try:
            return 1 if _run(flags, own_process=True).error else 0
        except RealsysError as error:
            print(f"error: {error}", file=sys.stderr)
            return 1


if __name__ == "__main__":
    code = main()
    # A thread that the worker left behind must not keep the process alive.
    force_exit_later(ORPHAN_SECONDS, threading.Event(), kill_children)
    sys.exit(code)
