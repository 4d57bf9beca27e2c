"""A worker slot: one worker's name, and the supervision of the successive processes that run under it."""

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
from realsys.control.server import PROGRESS, URGENT, WATCH, Address
from realsys.control.worker import WorkerState
from realsys.errors import ConfigError, RealsysError, no_space
from realsys.launch.placement import ProcessHandle

if TYPE_CHECKING:
    from realsys.control.supervisor import Supervisor

logger = logging.getLogger(__name__)

MAX_BACKOFF_SECONDS = 30.0
PROGRESS_SECONDS = 1.0  # between progress checks on a worker that is slow to exit
EXIT_CODE_SECONDS = 1.0  # how long to wait for the exit code after the connection breaks


class WorkerSlot:
    """Runs in the supervisor's event loop. For each process: spawn, join, configure, start, stop, clean up."""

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
        self.essential = True  # False if added by `scale`: a failed start then fails only that call
        self.phase = "join"  # the startup step that the slot waits for; stays "start" afterwards
        self.may_configure, self.configured = asyncio.Event(), asyncio.Event()
        self.may_start, self.started = asyncio.Event(), asyncio.Event()
        self._joined, self._dismissed = asyncio.Event(), asyncio.Event()
        self._stop_command = "exit"
        self._process: ProcessHandle | None = None
        self.place, self.spawning = (supervisor.demands[group.name], index), asyncio.Lock()
        self._ranks = supervisor.ranks.get(group.name)
        self._must_restart = self._ranks.must_restart[index] if self._ranks else asyncio.Event()
        self.task = asyncio.create_task(self._supervise())
        self.task.add_done_callback(lambda _: supervisor.changed())
        self.task.add_done_callback(lambda _: supervisor.placer.vacate(self.place))

    def admit(self, address: Address, pid: int, host: str) -> None:
        if not self.group.external and not (self._process and self._process.pid == pid):
            raise ConfigError(f"the controller starts {self.name} itself; give its WorkerGroup external=True")
        if self._joined.is_set() or self.task.done():
            raise ConfigError(f"{self.name} is already running, as pid {self.pid} on {self.host}")
        self.address, self.pid, self.host, self.state = address, pid, host, WorkerState.READY
        self._joined.set()

    def dismiss(self, stop_command: str = "exit") -> None:
        """Stop the worker without a restart: by `stop_command`, then SIGTERM, then SIGKILL."""
        if not self._dismissed.is_set():
            self._stop_command = stop_command
            self._dismissed.set()

    def call(self, command: str, args: dict[str, Any] | None = None, timeout: float | None = None) -> Awaitable[Any]:
        assert self.address
        urgent = command in URGENT
        endpoint = self.address.urgent if urgent else self.address.commands
        heartbeat = self._supervisor.heartbeat_timeout if urgent else None
        future = asyncio.wrap_future(
            self._supervisor.client.call(endpoint, self.name, command, args or {}, timeout, heartbeat)
        )
        future.add_done_callback(lambda done: done.cancelled() or done.exception())  # the future may go unawaited
        return future

    def dump_stacks(self) -> bool:
        """Make the worker write its threads' stacks to its log. Skipped until it joins: the signal would kill it."""
        if not (self.address and self._process and self._output):
            return False
        self._output.note("stacks:")
        self._output.hide_errors_for(2.0)
        self._process.send(signal.SIGUSR1)
        return True

    def may_have_caused_failure_of(self, other: "WorkerSlot") -> bool:
        """Whether this worker's failure may be the root cause of `other`'s."""
        return self.group.on_failure == "end" or (self.group.together and self.group is other.group)

    async def _supervise(self) -> None:
        while True:
            started_at = time.monotonic()
            try:
                error = await self._run_process()
            except Exception as problem:  # such as no descriptor left to spawn with
                error = str(problem) if isinstance(problem, RealsysError) else f"it could not be run: {problem!r}"
                self.error, self.state, self.failed_at = error, WorkerState.ERROR, time.monotonic()
            if self.phase == "start":  # the worker may end in its first poll, before its reply to `start` arrives
                self.started.set()
            if self._dismissed.is_set():
                return
            if self._must_restart.is_set():
                if error:
                    logger.warning("%s has failed too: %s", self.name, error)
            elif error is None or not await self._may_restart(error, time.monotonic() - started_at):
                return
            if self._ranks:
                await first_of(self._ranks.wait_until_all_stopped(self.index), self._dismissed.wait())
            if self._dismissed.is_set():
                return
            self.restarts, self.failed_at = self.restarts + 1, 0.0

    async def _may_restart(self, error: str, uptime: float) -> bool:
        """Apply the group's `on_failure` policy, including its backoff. Returns whether to restart."""
        in_a_row = self.failures_in_a_row = 1 if uptime > self.group.stable_after else self.failures_in_a_row + 1
        # An error during startup would recur, so it is not retried. A process that was killed during startup is.
        killed = self.group.on_failure == "restart" and self.state is not WorkerState.ERROR
        policy = self.group.on_failure if self.started.is_set() or killed else "end"
        if self._ranks and any(slot.task.done() for slot in self._group_slots()):
            policy = "end"
        if policy == "restart" and self.state is WorkerState.ERROR and no_space(error):
            policy = "end"  # a replacement would fail on the same full disk
        if policy == "ignore":
            logger.warning("%s failed, and the run continues without it: %s", self.name, error)
            return False
        if policy == "end" or in_a_row > self.group.max_restarts:
            if policy == "restart":
                self.error = f"(after {in_a_row - 1} restarts in a row) {error}"
            self._supervisor.give_up(self)
            return False
        scope = " with its group" if self._ranks else ""
        logger.warning("%s failed and will be restarted%s: %s", self.name, scope, error)
        if self._ranks:
            self._ranks.restart_all()
        if in_a_row > 1:
            pause = min(self.group.backoff * 2 ** (in_a_row - 2), MAX_BACKOFF_SECONDS)
            await first_of(self._dismissed.wait(), timeout=pause)
        return True

    async def _run_process(self) -> str | None:
        """Run one process from spawn to cleanup. Returns why it failed, or None if it ended normally."""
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
            await self._await_startup(
                self._joined.wait(), exited, self._kill_if_stopped(), may_wait_for_node=not process
            )
            if self._joined.is_set():
                watch = self.call(WATCH)
                error = await self._start_and_wait(watch, exited)
            elif not exited.done() and not self._stop_requested:
                error = f"it did not join within {self._timeout:g} s"
            ended_at = time.monotonic()
            supervisor.withdraw(self)
            # The worker is healthy, and ends only because the controller is stopping it.
            stopped_by_us = self._stop_requested and not exited.done() and not (watch and watch.done())
            lost = bool(watch and watch.done() and watch.exception())
            if lost and process:
                await first_of(exited, timeout=EXIT_CODE_SECONDS)
            frozen = lost and not exited.done()
            # A rank whose peer has died may hang in a collective, so it is killed without a grace period.
            if not frozen and not (stopped_by_us and self._must_restart.is_set()):
                await self._escalate(watch, exited, "interrupt" if error else self._stop_command)
            if process:
                await self._clean_up(process, exited)
            if output:
                output.drain()
            if error := self._record_outcome(watch, exited, error, stopped_by_us, frozen):
                self.error, self.failed_at = error, ended_at
            return error
        finally:
            if self.address:
                supervisor.disconnect(self.address)
            self.address = None
            self._joined.clear()
            if output:
                output.note(f"ended as {self.state}" + (f": {self.error}" if error else ""))
                output.drain()
            supervisor.changed()

    @property
    def _stop_requested(self) -> bool:
        return self._dismissed.is_set() or self._must_restart.is_set()

    async def _spawn(self) -> ProcessHandle | None:
        async with self.spawning:
            self._process, spawning = None, asyncio.ensure_future(self._supervisor.spawn(self))
            await self._await_startup(spawning, may_wait_for_node=True)
            if not spawning.cancel():
                self._process = spawning.result()
            elif not self._stop_requested:
                raise RealsysError(f"no node could start it within {self._timeout:g} s")
            return self._process

    async def _await_startup(self, *waits: Any, may_wait_for_node: bool) -> None:
        """Wait for one of `waits`, a request to stop, or the startup timeout.

        With `may_wait_for_node`, a restarted worker has no timeout while others of its group are running, since its
        node may take long to come back.
        """

        async def startup_timeout() -> None:
            await asyncio.sleep(self._timeout)
            while (
                may_wait_for_node
                and self.restarts
                and any(slot.address for slot in self._group_slots())
                and not self._ranks
            ):
                await asyncio.sleep(self._timeout)

        await first_of(*waits, self._dismissed.wait(), self._must_restart.wait(), startup_timeout())

    def _group_slots(self) -> list["WorkerSlot"]:
        return self._supervisor.slots_of(self.group.name)

    async def _kill_if_stopped(self) -> None:
        """Kill a process that is suspended before it joins: with no connection yet, heartbeats can't detect that."""
        while True:
            await asyncio.sleep(self._supervisor.heartbeat_timeout)
            if self._process:
                self._process.kill_if_stopped()

    async def _start_and_wait(self, watch: Any, exited: Any) -> str | None:
        """Configure and start the worker, and wait until it ends or must stop. Returns any startup failure."""
        setup = asyncio.create_task(self._set_up())
        try:
            await first_of(setup, watch, exited, self._dismissed.wait(), self._must_restart.wait())
            if setup.done() and (error := setup.result()):
                return error
            await first_of(watch, exited, self._dismissed.wait(), self._must_restart.wait())
            return None
        finally:
            setup.cancel()

    async def _set_up(self) -> str | None:
        first_start = not self.started.is_set()
        try:
            if first_start:  # so that workers can call those of earlier groups while they are configured
                await self._supervisor.publish(self)
            self.phase = "wait its turn"
            await self.may_configure.wait()
            self.phase = "configure"
            await self._configure()
            self.configured.set()
            self.phase = "wait its turn"
            await self.may_start.wait()
            self.phase = "start"
            await self.call("start", timeout=self._timeout)
            if not first_start:
                await self._supervisor.publish(self)
        except (WorkerDied, WrongSecret):
            return None  # the watch call reports the cause
        except RemoteError as error:
            return explain(error.type_name, error.message, error.traceback)
        except RealsysError as error:
            return str(error)
        self.state, self.running_since = WorkerState.RUNNING, time.monotonic()
        self.started.set()
        self._supervisor.changed()
        return None

    async def _configure(self) -> None:
        """Call `configure`. The timeout restarts whenever this worker, or another rank of its job, makes progress."""
        reply: Any = self.call("configure", {"config": self.group._config_of(self.index)})
        counts: dict[str, int] = {}
        try:
            while True:
                await first_of(reply, timeout=self._timeout)
                if reply.done():
                    return reply.result()
                before, counts = counts, counts | await self._group_progress()
                if not reply.done() and not any(count != before.get(name, 0) for name, count in counts.items()):
                    raise RealsysError(f"{self.name} did not answer 'configure' within {self._timeout:g} s")
        finally:
            reply.cancel()

    async def _group_progress(self) -> dict[str, int]:
        slots = [slot for slot in (self._group_slots() if self._ranks else [self]) if slot.address]
        replies = (slot.call(PROGRESS, timeout=self._timeout) for slot in slots)
        counts = zip(slots, await asyncio.gather(*replies, return_exceptions=True), strict=True)
        return {slot.name: count for slot, count in counts if isinstance(count, int)}

    async def _escalate(self, watch: Any, exited: Any, stop_command: str) -> None:
        """Send `stop_command`, then SIGTERM. A group's own `stop_timeout` applies once the worker has started."""
        grace = (self.phase == "start" and self.group.stop_timeout) or self._supervisor.stop_timeout
        if watch and not exited.done():
            if not watch.done():
                self.call(stop_command, timeout=grace)
            # Don't wait for a worker that is still configuring: it would handle the command only afterwards.
            if self.phase != "configure" or watch.done():
                await self._await_end(exited if self._process else watch, grace, grace)
        if self._process and not exited.done():
            self._process.terminate()
            await self._await_end(exited, grace, 2 * grace)
        if watch:
            await first_of(watch, timeout=EXIT_CODE_SECONDS)  # its final report may still be in flight

    async def _await_end(self, end: Any, seconds: float, after_progress: float) -> None:
        """Wait for `seconds`, and beyond that until the group has made no progress for `after_progress`."""
        if not (last_progress := self._supervisor.last_progress.get(self.group.name)):
            return await first_of(end, timeout=seconds)
        deadline = time.monotonic() + seconds
        while not end.done() and time.monotonic() < deadline:
            await first_of(end, timeout=min(PROGRESS_SECONDS, seconds / 2))
            if not end.done():
                deadline = max(deadline, await last_progress() + after_progress)

    async def _clean_up(self, process: ProcessHandle, exited: Any) -> None:
        # A worker that exits cleanly kills its own children. Otherwise, finding them takes a scan of all processes.
        if not exited.done() or exited.result() != 0:
            await asyncio.to_thread(process.kill_tree)
            await first_of(exited, timeout=self._supervisor.stop_timeout)
        self._supervisor.placer.release(process)

    def _record_outcome(
        self, watch: Any, exited: Any, error: str | None, stopped_by_us: bool, frozen: bool
    ) -> str | None:
        """Set the final state, and return the failure's reason if it was one."""
        report = watch.result() if watch and watch.done() and not watch.exception() else None
        if error:
            self.state = WorkerState.ERROR
        elif report:
            self.state = WorkerState(report["state"])
            error = None if stopped_by_us and self.state is not WorkerState.ERROR else report["error"]
        elif stopped_by_us:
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
        hint = " (possibly by the out-of-memory killer)" if code == -signal.SIGKILL else ""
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
