"""One worker's name, and the processes that hold it one after another."""

import asyncio
import contextlib
import logging
import math
import signal
import time
from collections.abc import Awaitable
from typing import TYPE_CHECKING, Any

from realsys.control.errors import RemoteError, WorkerDied, WrongSecret, explain
from realsys.control.group import WorkerGroup
from realsys.control.output import Output
from realsys.control.server import URGENT, WATCH, Address
from realsys.control.worker import WorkerState
from realsys.errors import ConfigError, RealsysError, no_space
from realsys.launch.placement import Running

if TYPE_CHECKING:
    from realsys.control.supervisor import Supervisor

logger = logging.getLogger(__name__)

MAX_BACKOFF_SECONDS = 30.0
PROGRESS_SECONDS = 1.0  # between looks at a worker that is slow to end
EXIT_CODE_SECONDS = 1.0  # from a broken connection to the end of its process


class WorkerSlot:
    """Runs in the supervisor's event loop. Each life is: spawn, join, configure, start, end, clear away."""

    def __init__(self, supervisor: "Supervisor", group: WorkerGroup, spec: str, index: int, timeout: float) -> None:
        self.name, self.group, self.spec, self.index = f"{group.name}/{index}", group, spec, index
        self._supervisor, self._timeout = supervisor, timeout
        self.state = WorkerState.READY
        self.pid: int | None = None
        self.host: str | None = None
        self.address: Address | None = None
        self.error: str | None = None
        self.failed_at = 0.0
        self.running_since = math.inf
        self.restarts = 0
        self.failures_in_a_row = 0
        self._output: Output | None = None
        self.essential = True  # False if `scale` adds it: failing to come up is then an error for that caller only
        self.phase = "join"  # what it is waited for to do; once it has been told to start, that stays
        self.may_configure, self.configured = asyncio.Event(), asyncio.Event()
        self.may_start, self.started = asyncio.Event(), asyncio.Event()
        self._joined, self._leave = asyncio.Event(), asyncio.Event()
        self._farewell = "exit"
        self._process: Running | None = None
        self.place, self.spawning = (supervisor.demands[group.name], index), asyncio.Lock()
        self._ranks = supervisor.ranks.get(group.name)
        self._ousted = self._ranks.ousted[index] if self._ranks else asyncio.Event()
        self.task = asyncio.create_task(self._supervise())
        self.task.add_done_callback(lambda _: supervisor.changed())
        self.task.add_done_callback(lambda _: supervisor.placer.vacate(self.place))

    def admit(self, address: Address, pid: int, host: str) -> None:
        if not self.group.external and not (self._process and self._process.pid == pid):
            raise ConfigError(f"the controller starts {self.name} itself; give its WorkerGroup external=True")
        if self._joined.is_set() or self.task.done():
            raise ConfigError(f"{self.name} is taken, by pid {self.pid} on {self.host}")
        self.address, self.pid, self.host, self.state = address, pid, host, WorkerState.READY
        self._joined.set()

    def dismiss(self, farewell: str = "exit") -> None:
        """End the worker for good: by this command, then SIGTERM, then SIGKILL."""
        if not self._leave.is_set():
            self._farewell = farewell
            self._leave.set()

    def call(self, command: str, args: dict[str, Any] | None = None, timeout: float | None = None) -> Awaitable[Any]:
        assert self.address
        urgent = command in URGENT
        endpoint = self.address.urgent if urgent else self.address.commands
        heartbeat = self._supervisor.heartbeat_timeout if urgent else None
        future = asyncio.wrap_future(
            self._supervisor.client.call(endpoint, self.name, command, args or {}, timeout, heartbeat)
        )
        future.add_done_callback(lambda done: done.cancelled() or done.exception())  # it may go unawaited
        return future

    def dump_stacks(self) -> bool:
        """Have the worker write its threads' stacks to its log. Until it has joined, the signal would kill it."""
        if not (self.address and self._process and self._output):
            return False
        self._output.note("stacks:")
        self._output.hide_errors_for(2.0)
        self._process.send(signal.SIGUSR1)
        return True

    def may_have_felled(self, other: "WorkerSlot") -> bool:
        return self.group.on_failure == "end" or (self.group.together and self.group is other.group)

    async def _supervise(self) -> None:
        while True:
            born = time.monotonic()
            try:
                error = await self._live()
            except Exception as problem:  # such as no descriptor left to spawn with
                error = str(problem) if isinstance(problem, RealsysError) else f"it could not be run: {problem!r}"
                self.error, self.state, self.failed_at = error, WorkerState.ERROR, time.monotonic()
            if self.phase == "start":  # its first poll may end it before its answer to `start` gets here
                self.started.set()
            if self._leave.is_set():
                return
            if self._ousted.is_set():
                if error:
                    logger.warning("%s has failed too: %s", self.name, error)
            elif error is None or not await self._may_restart(error, time.monotonic() - born):
                return
            if self._ranks:
                await first_of(self._ranks.regroup(self.index), self._leave.wait())
            if self._leave.is_set():
                return
            self.restarts, self.failed_at = self.restarts + 1, 0.0

    async def _may_restart(self, error: str, lived: float) -> bool:
        """Apply the group's policy, with its wait."""
        in_a_row = self.failures_in_a_row = 1 if lived > self.group.stable_after else self.failures_in_a_row + 1
        # An error on the way up would only come again, but a kill is no fault of the worker's.
        killed = self.group.on_failure == "restart" and self.state is not WorkerState.ERROR
        policy = self.group.on_failure if self.started.is_set() or killed else "end"
        if self._ranks and any(seat.task.done() for seat in self._fellows()):
            policy = "end"
        if policy == "restart" and self.state is WorkerState.ERROR and no_space(error):
            policy = "end"  # its replacement would meet the same full disk
        if policy == "ignore":
            logger.warning("%s failed, and the run goes on without it: %s", self.name, error)
            return False
        if policy == "end" or in_a_row > self.group.max_restarts:
            if policy == "restart":
                self.error = f"(after {in_a_row - 1} restarts in a row) {error}"
            self._supervisor.give_up(self)
            return False
        logger.warning("%s failed and is restarted%s: %s", self.name, " with its group" * bool(self._ranks), error)
        if self._ranks:
            self._ranks.oust_all()
        if in_a_row > 1:
            pause = min(self.group.backoff * 2 ** (in_a_row - 2), MAX_BACKOFF_SECONDS)
            await first_of(self._leave.wait(), timeout=pause)
        return True

    async def _live(self) -> str | None:
        """See one process through. Returns why it failed, or None if it ended as it should."""
        supervisor = self._supervisor
        self.phase, self.running_since = "join", math.inf
        process = None if self.group.external else await self._spawn()
        if process is None and not self.group.external:
            self.state = WorkerState.INTERRUPTED
            return None
        exited = asyncio.wrap_future(process.exited) if process else asyncio.get_running_loop().create_future()
        output = self._output = Output(self.name, process, supervisor.log_dir) if process else None
        if process and output:
            self.pid, self.host, self.state = process.pid, process.host, WorkerState.READY
            output.note(f"started as pid {process.pid}")
        supervisor.changed()
        watch: Any = None  # resolves to the worker's own report of its end, and fails if the connection breaks first
        error = None
        try:
            await self._await_arrival(self._joined.wait(), exited, self._kill_if_stopped(), patient=not process)
            if self._joined.is_set():
                watch = self.call(WATCH)
                error = await self._attend(watch, exited)
            elif not exited.done() and not self._sent_away:
                error = f"it did not join within {self._timeout:g} s"
            ended_at = time.monotonic()
            supervisor.withdraw(self)
            # It is still well, and ends only because we want it to.
            asked = self._sent_away and not exited.done() and not (watch and watch.done())
            lost = bool(watch and watch.done() and watch.exception())
            if lost and process:
                await first_of(exited, timeout=EXIT_CODE_SECONDS)
            frozen = lost and not exited.done()
            if not frozen and not (asked and self._ousted.is_set()):  # without its fellow, it may never end in order
                await self._escalate(watch, exited, "interrupt" if error else self._farewell)
            if process:
                await self._clear_away(process, exited)
            if output:
                output.drain()
            if error := self._conclude(watch, exited, error, asked, frozen):
                self.error, self.failed_at = error, ended_at
            return error
        finally:
            if self.address:
                supervisor.disown(self.address)
            self.address = None
            self._joined.clear()
            if output:
                output.note(f"ended as {self.state}" + (f": {self.error}" if error else ""))
                output.drain()
            supervisor.changed()

    @property
    def _sent_away(self) -> bool:
        return self._leave.is_set() or self._ousted.is_set()

    async def _spawn(self) -> Running | None:
        async with self.spawning:
            self._process, spawning = None, asyncio.ensure_future(self._supervisor.spawn(self))
            await self._await_arrival(spawning, patient=True)
            if not spawning.cancel():
                self._process = spawning.result()
            elif not self._sent_away:
                raise RealsysError(f"no place was found for it within {self._timeout:g} s")
            return self._process

    async def _await_arrival(self, *waits: Any, patient: bool) -> None:
        """A replacement may need a node to come back. That has no deadline while others of its group do the work."""

        async def patience() -> None:
            await asyncio.sleep(self._timeout)
            while patient and self.restarts and any(seat.address for seat in self._fellows()) and not self._ranks:
                await asyncio.sleep(self._timeout)

        await first_of(*waits, self._leave.wait(), self._ousted.wait(), patience())

    def _fellows(self) -> list["WorkerSlot"]:
        return self._supervisor.seats_of(self.group.name)

    async def _kill_if_stopped(self) -> None:
        """Before it joins, a process has no connection on which to miss a heartbeat."""
        while True:
            await asyncio.sleep(self._supervisor.heartbeat_timeout)
            if self._process:
                self._process.kill_if_stopped()

    async def _attend(self, watch: Any, exited: Any) -> str | None:
        """Bring the worker up and wait until it ends or is to leave. Returns why it could not be brought up."""
        setup = asyncio.create_task(self._set_up())
        try:
            await first_of(setup, watch, exited, self._leave.wait(), self._ousted.wait())
            if setup.done() and (error := setup.result()):
                return error
            await first_of(watch, exited, self._leave.wait(), self._ousted.wait())
            return None
        finally:
            setup.cancel()

    async def _set_up(self) -> str | None:
        first_life = not self.started.is_set()
        try:
            if first_life:  # so that workers can call those of earlier groups while they are configured
                await self._supervisor.publish(self)
            self.phase = "wait its turn"
            await self.may_configure.wait()
            self.phase = "configure"
            await self.call("configure", {"config": self.group._config_of(self.index)}, self._timeout)
            self.configured.set()
            self.phase = "wait its turn"
            await self.may_start.wait()
            self.phase = "start"
            await self.call("start", timeout=self._timeout)
            if not first_life:
                await self._supervisor.publish(self)
        except (WorkerDied, WrongSecret):
            return None  # the watch says why
        except RemoteError as error:
            return explain(error.type_name, error.message, error.traceback)
        except RealsysError as error:
            return str(error)
        self.state, self.running_since = WorkerState.RUNNING, time.monotonic()
        self.started.set()
        self._supervisor.changed()
        return None

    async def _escalate(self, watch: Any, exited: Any, farewell: str) -> None:
        """The farewell, and then SIGTERM. A group's own `stop_timeout` is for workers that have started."""
        grace = (self.phase == "start" and self.group.stop_timeout) or self._supervisor.stop_timeout
        if watch and not exited.done():
            if not watch.done():
                self.call(farewell, timeout=grace)
            # One that is still loading or configuring would take the request only afterwards.
            if self.phase != "configure" or watch.done():
                await self._await_end(exited if self._process else watch, grace, grace)
        if self._process and not exited.done():
            self._process.terminate()
            await self._await_end(exited, grace, 2 * grace)
        if watch:
            await first_of(watch, timeout=EXIT_CODE_SECONDS)  # its last words may still be on their way

    async def _await_end(self, end: Any, seconds: float, after_progress: float) -> None:
        """Wait for `seconds`, and beyond that until the group has made no progress for `after_progress`."""
        if not (last_progress := self._supervisor.last_progress.get(self.group.name)):
            return await first_of(end, timeout=seconds)
        deadline = time.monotonic() + seconds
        while not end.done() and time.monotonic() < deadline:
            await first_of(end, timeout=min(PROGRESS_SECONDS, seconds / 2))
            if not end.done():
                deadline = max(deadline, await last_progress() + after_progress)

    async def _clear_away(self, process: Running, exited: Any) -> None:
        # A worker that ends in order kills its own children; for the others it takes a search of all processes.
        if not exited.done() or exited.result() != 0:
            await asyncio.to_thread(process.kill_tree)
            await first_of(exited, timeout=self._supervisor.stop_timeout)
        self._supervisor.placer.release(process)

    def _conclude(self, watch: Any, exited: Any, error: str | None, asked: bool, frozen: bool) -> str | None:
        """Set the final state, and return the failure's reason if it was one."""
        report = watch.result() if watch and watch.done() and not watch.exception() else None
        if error:
            self.state = WorkerState.ERROR
        elif report:
            self.state = WorkerState(report["state"])
            error = None if asked and self.state is not WorkerState.ERROR else report["error"]
        elif asked:
            self.state = WorkerState.INTERRUPTED
        else:
            self.state = WorkerState.LOST
            silence = f"it sent no heartbeat for {self._supervisor.heartbeat_timeout:g} s"
            if self._process is None:
                error = f"its connection closed, or {silence}"
            else:
                error = f"{silence}, and was killed" if frozen else _exit_reason(exited.result())
            if self._output and (last := self._output.last_errors()):
                error += f". Its last output:\n{last}"
        return error


def _exit_reason(code: int) -> str:
    if code >= 0:
        return f"its process exited with code {code}"
    with contextlib.suppress(ValueError):
        hint = " (as the system does when memory runs out)" if code == -signal.SIGKILL else ""
        return f"its process was killed by {signal.Signals(-code).name}{hint}"
    return f"its process was killed by signal {-code}"


async def first_of(*waits: Any, timeout: float | None = None) -> None:
    """Wait until one of some futures or coroutines is done. The coroutines are then cancelled."""
    futures = [asyncio.ensure_future(wait) for wait in waits]
    try:
        await asyncio.wait(futures, timeout=timeout, return_when=asyncio.FIRST_COMPLETED)
    finally:
        for wait, future in zip(waits, futures, strict=True):
            if future is not wait:
                future.cancel()
