"""What the tests of the name store and the control framework share: waiting, processes, and a Redis of their own."""

import contextlib
import os
import shutil
import socket
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest
import redis

from realsys import WorkerGroup

PATIENCE = 60.0  # only a failing test waits this long
KINDS = ["Probe", "AsyncProbe"]
TESTS = Path(__file__).parents[1]

needs_redis = pytest.mark.skipif(not shutil.which("redis-server"), reason="redis-server is not installed")


def until(condition, timeout=PATIENCE):
    """The first true value of `condition()`."""
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        assert time.monotonic() < deadline, f"still not true after {timeout:g} s"
        time.sleep(0.02)
    return value


def alive(pid):
    # A container's first process may never reap orphans.
    with contextlib.suppress(psutil.NoSuchProcess):
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    return False


def freeze(pid):
    process = psutil.Process(pid)
    process.suspend()
    until(lambda: process.status() == psutil.STATUS_STOPPED)


@contextlib.contextmanager
def refusing_port():
    """A loopback port that is ours, and on which nothing listens."""
    with socket.socket() as holder:
        holder.bind(("127.0.0.1", 0))
        yield holder.getsockname()[1]


class Pythons(contextlib.ExitStack):
    """Starts interpreters that can import the test helpers, and kills those that are left at the end."""

    def __call__(self, *args, env=None, **options):
        process = subprocess.Popen(
            [sys.executable, *map(str, args)],
            env={**os.environ, "PYTHONPATH": str(TESTS), "PYTHONUNBUFFERED": "1", **(env or {})},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
            **options,
        )
        self.enter_context(process)
        self.callback(process.kill)
        return process


def finished(process):
    """Exit code, output and errors."""
    out, err = process.communicate(timeout=PATIENCE)
    return process.returncode, out, err


def probes(name="w", count=1, config=None, kind="Probe", **options):
    return WorkerGroup(name, f"support.control_workers:{kind}", count, config, **options)


def running(controller, name, restarts):
    """The worker's status, once it runs after that many restarts."""

    def status():
        found = controller.status()[name]
        return found.state == "RUNNING" and found.restarts == restarts and name in controller.worker_names() and found

    return until(status)


class Journal:
    """The file in which probes note what happens to them."""

    def __init__(self, path):
        self._path = path
        path.touch()

    def config(self, **more):
        return {"journal": str(self._path), **more}

    def lines(self, event=""):
        return [line for line in self._path.read_text().splitlines() if line.endswith(event)]

    def wait_for(self, event, times=1):
        until(lambda: len(self.lines(event)) >= times)


class RedisServer:
    """A redis-server on loopback that keeps nothing on disk."""

    def __init__(self, folder, *options, tls=False):
        if not shutil.which("redis-server"):
            pytest.skip("redis-server is not installed")
        with refusing_port() as self.port:
            self.url = f"redis://127.0.0.1:{self.port}"
        ports = ["--port", 0, "--tls-port", self.port] if tls else ["--port", self.port]
        self._argv = ["redis-server", "--bind", "127.0.0.1", *ports, "--save", "", "--dir", folder, *options]
        self._log = Path(folder) / "redis.log"
        self.start()

    def start(self):
        with open(self._log, "w") as log:
            self._process = subprocess.Popen(list(map(str, self._argv)), stdout=log, stderr=log)
        until(lambda: "ready to accept" in self._log.read_text().lower() or self._process.poll() is not None)
        assert self._process.poll() is None, self._log.read_text()

    def kill(self):
        self._process.kill()
        self._process.wait()

    def restart(self):
        self.kill()
        self.start()

    def ask(self, method, *args):
        with redis.Redis.from_url(self.url, decode_responses=True) as client:
            return getattr(client, method)(*args)

    def __enter__(self):
        return self

    def __exit__(self, *exc_info):
        self.kill()
