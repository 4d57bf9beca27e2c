"""Workers for the control framework's tests, most of them built to misbehave on request.

A worker notes what happens to it in the file `config["journal"]`. It is held at a chosen point until a file appears.
"""

import ctypes
import itertools
import os
import signal
import subprocess
import sys
import time
from concurrent.futures import Future
from pathlib import Path

from realsys import AsyncWorker, Poll, Worker, command


class Counter(Worker):
    def configure(self, config):
        self.total = config["start"]

    @command
    def add(self, n):
        self.total += n
        return self.total


class Placed(Worker):
    @command
    def env(self, name):
        return os.environ.get(name)

    @command
    def meet(self):
        args = {"group": self.worker_name.partition("/")[0], "offer": None if self.worker_index else os.getpid()}
        return self.peers.controller_request("rendezvous", args)

    @command
    def child(self):
        return subprocess.Popen([sys.executable, "-c", "import time; time.sleep(120)"], start_new_session=True).pid


def hold_until(path):
    while not os.path.exists(path):
        time.sleep(0.01)


class Tricks:
    """What the two probes share."""

    config, polls, plan = {}, 0, ()

    def note(self, event):
        if "journal" in self.config:
            with open(self.config["journal"], "a") as journal:
                journal.write(f"{self.worker_name} {event}\n")

    def reach(self, hook):
        self.note(hook)
        if self.config.get("progress_in") == hook:
            counter = itertools.count(1)
            self.worker_process.report_progress(lambda: self.note("asked") or next(counter))
        if self.config.get("hang_in") == hook:
            hold_until(self.config.get("until", ""))
        if self.config.get("crash_in") == hook:
            os._exit(1)
        if self.config.get("fail_in") == hook:
            raise ValueError(f"bad {hook}")

    def next_poll(self):
        if not self.polls:
            self.plan = list(self.config.get("polls", []))
            self.reach("poll")
        self.polls += 1
        step = self.plan.pop(0) if self.plan else self.config.get("then", "IDLE")
        return Poll.__members__.get(step, step)

    @command
    def echo(self, value=None):
        return value

    @command
    def get(self, name):
        return getattr(self, name)

    @command
    def whoami(self):
        return [self.worker_name, self.worker_index]

    @command
    def getenv(self, name):
        return os.environ.get(name)

    @command
    def fail(self, only=None):
        if only in (None, self.worker_name):
            raise KeyError("no such thing")
        return "spared"

    @command
    def make(self, size=None):
        return object() if size is None else bytes(size)

    @command
    def say(self, text, stream="stdout"):
        getattr(sys, stream).write(text)

    @command
    def block(self, until, only=None):
        self.note("block")
        if only in (None, self.worker_name):
            hold_until(until)
        return self.worker_name

    @command
    def die(self, unless=None):
        """With `unless`, only the first to be asked dies."""
        self.note("die")
        if unless and os.path.exists(unless):
            return os.getpid()
        if unless:
            Path(unless).touch()
        os.kill(os.getpid(), signal.SIGKILL)

    @command
    def quit(self, code, abruptly=False):
        (os._exit if abruptly else sys.exit)(code)

    @command
    def hog(self, seconds):
        ctypes.PyDLL(None).sleep(seconds)  # PyDLL keeps the GIL, so no Python thread runs meanwhile

    @command
    def ignore_sigterm(self):
        signal.signal(signal.SIGTERM, lambda *_: self.note("SIGTERM"))

    @command
    def have_children(self):
        """A plain child, one in a session of its own, and a fork, which shares the worker's sockets."""
        pids = [subprocess.Popen(["sleep", "600"], start_new_session=apart).pid for apart in (False, True)]
        if (fork := os.fork()) == 0:
            time.sleep(600)
            os._exit(0)
        return [*pids, fork]

    @command
    def have_daemon(self):
        """A descendant in another session, whose parent has gone."""
        script = "sleep 600 >/dev/null 2>&1 & echo $!"
        return int(subprocess.check_output(["sh", "-c", script], start_new_session=True))

    @command
    def terminate_a_fork(self):
        import multiprocessing

        forks = multiprocessing.get_context("fork")
        running = forks.Event()
        child = forks.Process(target=lambda: (running.set(), time.sleep(600)))
        child.start()
        running.wait()
        child.terminate()
        child.join(10)
        return child.exitcode

    @command
    def pid(self):
        return os.getpid()

    @command
    def peer_names(self):
        return self.peers.worker_names()

    @command
    def wake_on(self, path):
        import threading

        threading.Thread(target=lambda: (hold_until(path), self.wake()), daemon=True).start()


class Probe(Tricks, Worker):
    def configure(self, config):
        self.config = config
        self.reach("configure")
        if "greet" in config:
            self.greeting = self.peers.request(config["greet"], "whoami")

    def poll(self):
        if self.config.get("long_poll"):
            self.note("long poll")
            self.stopping.wait()
        return self.next_poll()

    def teardown(self):
        self.reach("teardown")

    @command
    def ask(self, name, command, args=None, retries=0):
        return self.peers.request(name, command, args, retries=retries)

    @command
    def promise(self):
        self.promised = Future()
        return self.promised

    @command
    def keep(self, value):
        self.promised.set_result(value)


class AsyncProbe(Tricks, AsyncWorker):
    async def configure(self, config):
        self.config, self.barrier = config, None
        self.reach("configure")

    async def poll(self):
        import asyncio

        if self.config.get("long_poll"):
            self.note("long poll")
            await asyncio.Event().wait()
        return self.next_poll()

    async def teardown(self):
        self.reach("teardown")

    @command
    async def ask(self, name, command, args=None, retries=0):
        return await self.peers.arequest(name, command, args, retries=retries)

    @command
    async def meet(self, parties):
        import asyncio

        self.barrier = self.barrier or asyncio.Barrier(parties)
        return await self.barrier.wait()

    @command
    async def await_cancelled(self):
        import asyncio

        doomed = asyncio.get_running_loop().create_future()
        doomed.cancel()
        await doomed
