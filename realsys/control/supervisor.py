"""The controller's inside: its seats, and the commands that workers and other panels send it."""

import asyncio
import contextlib
import dataclasses
import itertools
import logging
import time
from collections.abc import Awaitable, Callable, Coroutine, Iterable
from concurrent.futures import Future
from pathlib import Path
from typing import Any

from realsys import snapshot
from realsys.control.async_runtime import answer, serving
from realsys.control.client import Client
from realsys.control.directory import RUN_VARIABLE, STORE_VARIABLE, Directory
from realsys.control.errors import UnknownCommand, UnknownWorker, WorkerDied, WorkerFailed
from realsys.control.group import WorkerGroup, demand_of
from realsys.control.ranks import RankRendezvous
from realsys.control.security import SECRET_VARIABLE
from realsys.control.server import Address, CommandServer, IncomingCall
from realsys.control.slot import WorkerSlot, first_of
from realsys.control.worker import WorkerState
from realsys.errors import ConfigError, RealsysError, suggestion
from realsys.launch.placement import Demand, Place, Placer, WorkerProcess
from realsys.name_resolve import NameStoreError

logger = logging.getLogger(__name__)

STATUS_SECONDS = 2.0
SETTLED_SECONDS = 1.0
STORE_OUTAGE_SECONDS = 60.0


@dataclasses.dataclass
class Supervisor:
    """Lives in one event loop. Other threads may read `addresses`."""

    placer: Placer
    server: CommandServer
    client: Client
    directory: Directory
    log_dir: Path | None
    heartbeat_timeout: float
    stop_timeout: float
    on_change: Callable[[list[dict[str, Any]]], None]

    def __post_init__(self) -> None:
        self.seats: dict[str, WorkerSlot] = {}
        self.addresses: dict[str, Address] = {}
        self._known_servers = asyncio.Event()
        self.failure: WorkerFailed | None = None
        self._groups: dict[str, tuple[WorkerGroup, str]] = {}
        self._snapshots: dict[str, snapshot.CodeSnapshot] = {}  # by group
        self.demands: dict[str, Demand] = {}
        self.ranks: dict[str, RankRendezvous] = {}  # of the groups that belong together
        # By group: when its workers were last seen to make progress, which puts their deadline at a stop off.
        self.last_progress: dict[str, Callable[[], Awaitable[float]]] = {}
        self._holds: dict[Address, Future[None]] = {}
        self._tasks: set[asyncio.Task[Any]] = set()
        self._new_seats, self._stopping, self._closed = asyncio.Event(), asyncio.Event(), asyncio.Event()
        self._scaling, self._publishing = asyncio.Lock(), asyncio.Lock()
        self._stop: asyncio.Task[None] | None = None
        self.commands: dict[str, Callable[..., Any]] = {
            "code": self.code,
            "join": self.join,
            "meet": lambda group, offer=None: self.ranks[group].meet(offer),
            "status": self.status,
            "scale": self.scale,
            "successor": self.successor,
            "roster_change": lambda timeout: first_of(self._known_servers.wait(), timeout=timeout),
        }

    async def serve(self) -> None:
        def serve(call: IncomingCall) -> None:
            if call.command in self.commands:
                self.spawn_task(answer(call, self.commands[call.command]))
            else:
                call.fail(UnknownCommand(f"the controller has no command {call.command!r}"))

        with serving(self.server, serve, lambda: None):
            await self._closed.wait()

    def answer_urgent(self, call: IncomingCall) -> Any:
        if call.command == "hold":  # answered when the caller is no longer this controller's worker
            return self._holds.get(Address(*call.args["address"]))
        if call.command == "address":
            return self.address_of(**call.args)
        if call.command == "names":
            return list(self.addresses.copy())
        raise UnknownCommand(f"the controller has no command {call.command!r}")

    async def start(self, groups: list[tuple[WorkerGroup, str]], code: snapshot.CodeSnapshot, timeout: float) -> None:
        self._check_open()
        names = [*self._groups, *(group.name for group, _ in groups)]
        if twice := {name for name in names if names.count(name) > 1}:
            raise ConfigError(f"there are two groups named {min(twice)!r}")
        demands = dict(self.demands)
        for group, _ in groups:
            demands[group.name] = demand_of(group, demands)
        await self._check_room([(demands[group.name], index) for group, _ in groups for index in range(group.count)])
        self.demands |= demands
        self._snapshots |= {group.name: code for group, _ in groups}
        self.ranks |= {group.name: RankRendezvous(group.count) for group, _ in groups if group.together and group.count}
        self._groups.update((group.name, (group, spec)) for group, spec in groups)
        await self._bring_up([self._seat(group.name, range(group.count), timeout) for group, _ in groups], timeout)

    async def scale(self, group: str, count: int, timeout: float) -> None:
        self._check_open()
        self._check_group(group)
        if not isinstance(count, int) or count < 0:
            raise ConfigError(f"a group's count is a whole number from 0, not {count!r}")
        if group in self.ranks and count != self.demands[group].workers:
            raise ConfigError(f"the workers of {group} belong together, so their count can't change")
        async with self._scaling:
            await self._remove([seat for seat in self.seats_of(group) if seat.index >= count or seat.task.done()])
            indices = [index for index in range(count) if f"{group}/{index}" not in self.seats]
            await self._check_room([(self.demands[group], index) for index in indices], growing=True)
            new = self._seat(group, indices, timeout)
            try:
                await self._bring_up([new], timeout, essential=False)
            except WorkerFailed:
                await self._remove(new)
                raise

    async def code(self, name: str) -> list[tuple[bytes, bytes]]:
        """The user's files, for an external worker."""
        seat = await self._seat_for(name)
        return list((await asyncio.to_thread(self._snapshots[seat.group.name].pack)).items())

    async def _seat_for(self, name: str) -> WorkerSlot:
        """A worker that is early waits until its group has been started."""
        group = name.rpartition("/")[0]
        while name not in self.seats and group not in self._groups and not self._stopping.is_set():
            await first_of(self._new_seats.wait(), self._stopping.wait())
        self._check_open()
        if name not in self.seats:
            raise UnknownWorker(f"the run has no place for {name!r}{suggestion(name, self.seats)}")
        return self.seats[name]

    async def join(self, name: str, address: list[str], pid: int, host: str) -> float:
        seat = await self._seat_for(name)
        async with seat.spawning:  # on another node, it may be quicker than the news of its pid
            seat.admit(Address(*address), pid, host)
        self._holds[Address(*address)] = Future()
        return self.heartbeat_timeout

    async def successor(self, name: str, other_than: list[str] | None) -> Address:
        """The worker's address, as soon as it has one that is not `other_than`."""
        old = other_than and Address(*other_than)
        while name in self.seats and not self.seats[name].task.done() and self.addresses.get(name, old) == old:
            await self._known_servers.wait()
        if (address := self.address_of(name)) == old:
            raise WorkerDied(f"{name} has ended")
        return address

    def forgive(self) -> None:
        """Give the running workers their restarts back. One in a crash loop also runs, for a moment."""
        for seat in self.seats.values():
            if seat.name in self.addresses and time.monotonic() - seat.running_since > SETTLED_SECONDS:
                seat.failures_in_a_row = 0

    def excuse(self, name: str) -> None:
        """Give a worker its restarts back, since its last death is put down to the work that it was given."""
        if seat := self.seats.get(name):
            seat.failures_in_a_row = 0

    def seats_of(self, group: str) -> list[WorkerSlot]:
        return [seat for seat in self.seats.values() if seat.group.name == group]

    def rows(self) -> list[dict[str, Any]]:
        fields = ("name", "state", "pid", "host", "restarts", "error")
        return [{field: getattr(seat, field) for field in fields} for seat in list(self.seats.values())]

    async def status(self) -> list[dict[str, Any]]:
        asked = {name: seat.call("status", timeout=STATUS_SECONDS) for name, seat in self.seats.items() if seat.address}
        answers = dict(zip(asked, await asyncio.gather(*asked.values(), return_exceptions=True), strict=True))
        rows = self.rows()
        for row in rows:
            live = answers.get(row["name"])
            if isinstance(live, dict) and live["pid"] == row["pid"] and not row["state"].ended:
                row.update(live)
                if not WorkerState(live["state"]).ended:  # any panel may have paused it
                    self.seats[row["name"]].state = WorkerState(live["state"])
        return rows

    async def wait(self, groups: list[str] | None) -> None:
        for group in groups or []:
            self._check_group(group)
        while live := [
            seat.task
            for seat in self.seats.values()
            if not seat.task.done() and (groups is None or seat.group.name in groups)
        ]:
            await first_of(asyncio.wait(live), self._stopping.wait())
            if self._stop:
                break
        await self._raise_failure()

    async def stop(self, farewell: str = "exit") -> None:
        self._stop = self._stop or asyncio.create_task(self._dismiss_all(farewell))
        await asyncio.shield(self._stop)

    async def close(self) -> None:
        await self.stop()
        self._closed.set()

    async def spawn(self, seat: WorkerSlot) -> WorkerProcess:
        run = self.directory.run
        flags = {"worker-name": seat.name, "worker-type": seat.spec}
        flags |= {"experiment-name": run.experiment, "trial-name": run.trial}
        env = {"PYTHONUNBUFFERED": "1", **seat.group._env_of(seat.index)}
        env[snapshot.VARIABLE] = self._snapshots[seat.group.name].folder
        env |= {RUN_VARIABLE: run.to_json(), STORE_VARIABLE: self.directory.url, SECRET_VARIABLE: run.secret_file}
        return await self.placer.spawn(seat.place, [f"--{flag}={value}" for flag, value in flags.items()], env)

    async def publish(self, seat: WorkerSlot) -> None:
        assert seat.address
        self.addresses[seat.name] = seat.address
        self.changed()
        await asyncio.shield(self.spawn_task(self._update_store(seat.name)))

    def withdraw(self, seat: WorkerSlot) -> None:
        if self.addresses.pop(seat.name, None) and not self._stopping.is_set():
            self.spawn_task(self._update_store(seat.name))

    def disown(self, address: Address) -> None:
        self._holds.pop(address).set_result(None)
        for endpoint in address:
            self.client.drop(endpoint)

    def changed(self) -> None:
        self._known_servers.set()
        self._known_servers.clear()
        try:
            self.on_change(self.rows())
        except Exception:
            logger.exception("could not record the workers' states")

    def address_of(self, name: str) -> Address:
        if address := self.addresses.get(name):
            return address
        if seat := self.seats.get(name):
            state = f"has ended as {seat.state}" if seat.task.done() else "is not running at the moment"
            raise WorkerDied(f"{name} {state}" + (f": {seat.error}" if seat.error else ""))
        raise UnknownWorker(f"there is no worker {name!r}{suggestion(name, list(self.seats))}")

    def give_up(self, seat: WorkerSlot) -> None:
        if (seat.essential or seat.started.is_set()) and self._stop is None:
            self.failure = WorkerFailed(seat.name, str(seat.error))
            self._stop = asyncio.create_task(self._dismiss_all("interrupt", seat))

    async def _check_room(self, places: list[Place], growing: bool = False) -> None:
        if any(demand.resources for demand, _ in places):
            await asyncio.to_thread(self.placer.check, places, growing)
            self._check_open()

    def _seat(self, group: str, indices: Iterable[int], timeout: float) -> list[WorkerSlot]:
        seats = [WorkerSlot(self, *self._groups[group], index, timeout) for index in indices]
        self.seats.update((seat.name, seat) for seat in seats)
        self._new_seats.set()
        self._new_seats = asyncio.Event()
        return seats

    async def _bring_up(self, groups: list[list[WorkerSlot]], timeout: float, essential: bool = True) -> None:
        """All have been spawned, so they import side by side. Configure them group by group, then start them so."""
        for seat in itertools.chain(*groups):
            seat.essential = essential
        for permission, milestone in (("may_configure", "configured"), ("may_start", "started")):
            for seats in groups:
                for seat in seats:
                    getattr(seat, permission).set()
                for seat in seats:
                    await first_of(getattr(seat, milestone).wait(), seat.task, self._stopping.wait())
                    await self._raise_failure()
                    self._check_open()
                    if seat.task.done() and seat.error and not seat.started.is_set():
                        raise WorkerFailed(seat.name, seat.error)

    async def _remove(self, seats: list[WorkerSlot]) -> None:
        for seat in seats:
            seat.dismiss()
        for seat in seats:
            await seat.task
            del self.seats[seat.name]
        self.changed()

    async def _dismiss_all(self, farewell: str, cause: WorkerSlot | None = None) -> None:
        """Later groups go first, since they may use the earlier ones; but one that is slow holds nobody up for long."""
        self._stopping.set()
        for group in reversed(self._groups):
            seats = self.seats_of(group)
            for seat in seats:
                seat.dismiss(farewell)
            if seats and farewell == "exit":
                await asyncio.wait([seat.task for seat in seats], timeout=self.stop_timeout / len(self._groups))
        await asyncio.gather(*(seat.task for seat in self.seats.values()))
        if cause:
            # A death makes its callers fail too, and they may be cleared away sooner than the cause.
            fatal = [seat for seat in self.seats.values() if seat.failed_at and seat.may_have_felled(cause)]
            first = min([cause, *fatal], key=lambda seat: seat.failed_at)
            self.failure = WorkerFailed(first.name, str(first.error))

    async def _raise_failure(self) -> None:
        if self._stop:
            await asyncio.shield(self._stop)
        if self.failure:
            raise self.failure

    def _check_open(self) -> None:
        if self._stop:
            raise RealsysError("the controller has stopped")

    def _check_group(self, group: str) -> None:
        if group not in self._groups:
            raise UnknownWorker(f"there is no group {group!r}{suggestion(group, self._groups)}")

    async def _update_store(self, name: str) -> None:
        """Make the store say what `addresses` says, waiting out an outage."""
        deadline = time.monotonic() + STORE_OUTAGE_SECONDS
        async with self._publishing:
            while not self._stopping.is_set():
                try:
                    if address := self.addresses.get(name):
                        return await asyncio.to_thread(self.directory.publish, name, address)
                    return await asyncio.to_thread(self.directory.withdraw, name)
                except NameStoreError as error:
                    if time.monotonic() > deadline:
                        return logger.warning("other processes won't find %s: %s", name, error)
                    with contextlib.suppress(TimeoutError):
                        await asyncio.wait_for(self._stopping.wait(), 0.2)

    def spawn_task(self, coroutine: Coroutine[Any, Any, Any]) -> "asyncio.Task[Any]":
        task = asyncio.create_task(coroutine)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return task
