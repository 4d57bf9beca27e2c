"""The controller's core: its worker slots, and the commands that workers and other panels send it."""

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
from realsys.launch.placement import Demand, Place, Placer, ProcessHandle
from realsys.name_resolve import NameStoreError

logger = logging.getLogger(__name__)

STATUS_SECONDS = 2.0
SETTLED_SECONDS = 1.0
STORE_OUTAGE_SECONDS = 60.0


@dataclasses.dataclass
class Supervisor:
    """Supervises all workers from one event loop. Other threads may read `addresses`."""

    placer: Placer
    server: CommandServer
    client: Client
    directory: Directory
    log_dir: Path | None
    heartbeat_timeout: float
    stop_timeout: float
    on_change: Callable[[list[dict[str, Any]]], None]

    def __post_init__(self) -> None:
        self.slots: dict[str, WorkerSlot] = {}
        self.addresses: dict[str, Address] = {}
        self._workers_changed = asyncio.Event()
        self.failure: WorkerFailed | None = None
        self._groups: dict[str, tuple[WorkerGroup, str]] = {}
        self._snapshots: dict[str, snapshot.CodeSnapshot] = {}  # by group
        self.demands: dict[str, Demand] = {}
        self.ranks: dict[str, RankRendezvous] = {}  # for groups with `together=True`
        # By group: returns when its workers last made progress. Progress extends their deadline during a stop.
        self.last_progress: dict[str, Callable[[], Awaitable[float]]] = {}
        self._holds: dict[Address, Future[None]] = {}
        self._tasks: set[asyncio.Task[Any]] = set()
        self._new_slots, self._stopping, self._closed = asyncio.Event(), asyncio.Event(), asyncio.Event()
        self._scaling, self._publishing = asyncio.Lock(), asyncio.Lock()
        self._stop: asyncio.Task[None] | None = None
        self.commands: dict[str, Callable[..., Any]] = {
            "code": self.code,
            "join": self.join,
            "rendezvous": lambda group, offer=None: self.ranks[group].exchange(offer),
            "status": self.status,
            "scale": self.scale,
            "replacement": self.replacement,
            "worker_change": lambda timeout: first_of(self._workers_changed.wait(), timeout=timeout),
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
        if call.command == "hold":  # answered only when the controller drops the calling worker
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
        await self._bring_up([self._add_slots(group.name, range(group.count), timeout) for group, _ in groups], timeout)

    async def scale(self, group: str, count: int, timeout: float) -> None:
        self._check_open()
        self._check_group(group)
        if not isinstance(count, int) or count < 0:
            raise ConfigError(f"a group's count must be a whole number, 0 or more, not {count!r}")
        if group in self.ranks and count != self.demands[group].workers:
            raise ConfigError(f"the workers of {group} are ranks of one job, so their count can't change")
        async with self._scaling:
            await self._remove([slot for slot in self.slots_of(group) if slot.index >= count or slot.task.done()])
            indices = [index for index in range(count) if f"{group}/{index}" not in self.slots]
            await self._check_room([(self.demands[group], index) for index in indices], growing=True)
            new = self._add_slots(group, indices, timeout)
            try:
                await self._bring_up([new], timeout, essential=False)
            except WorkerFailed:
                await self._remove(new)
                raise

    async def code(self, name: str) -> list[tuple[bytes, bytes]]:
        """The snapshot of the user's code, for an external worker."""
        slot = await self._slot_for(name)
        return list((await asyncio.to_thread(self._snapshots[slot.group.name].pack)).items())

    async def _slot_for(self, name: str) -> WorkerSlot:
        """The slot of the worker `name`. If the worker's group has not been started yet, wait until it is."""
        group = name.rpartition("/")[0]
        while name not in self.slots and group not in self._groups and not self._stopping.is_set():
            await first_of(self._new_slots.wait(), self._stopping.wait())
        self._check_open()
        if name not in self.slots:
            raise UnknownWorker(f"the run expects no worker {name!r}{suggestion(name, self.slots)}")
        return self.slots[name]

    async def join(self, name: str, address: list[str], pid: int, host: str) -> float:
        slot = await self._slot_for(name)
        async with slot.spawning:  # a worker on another node may join before `spawn` has returned its pid
            slot.admit(Address(*address), pid, host)
        self._holds[Address(*address)] = Future()
        return self.heartbeat_timeout

    async def replacement(self, name: str, other_than: list[str] | None) -> Address:
        """The worker's address, as soon as it has one that is not `other_than`."""
        old = other_than and Address(*other_than)
        while name in self.slots and not self.slots[name].task.done() and self.addresses.get(name, old) == old:
            await self._workers_changed.wait()
        if (address := self.address_of(name)) == old:
            raise WorkerDied(f"{name} has ended")
        return address

    def reset_restarts_of_stable_workers(self) -> None:
        """Reset the restart budgets of workers that have run for a while. A crash-looping worker runs only briefly."""
        for slot in self.slots.values():
            if slot.name in self.addresses and time.monotonic() - slot.running_since > SETTLED_SECONDS:
                slot.failures_in_a_row = 0

    def reset_restarts(self, name: str) -> None:
        """Reset a worker's restart budget, because its last death is blamed on the work that it was given."""
        if slot := self.slots.get(name):
            slot.failures_in_a_row = 0

    def slots_of(self, group: str) -> list[WorkerSlot]:
        return [slot for slot in self.slots.values() if slot.group.name == group]

    def rows(self) -> list[dict[str, Any]]:
        fields = ("name", "state", "pid", "host", "restarts", "error")
        return [{field: getattr(slot, field) for field in fields} for slot in list(self.slots.values())]

    async def status(self) -> list[dict[str, Any]]:
        asked = {name: slot.call("status", timeout=STATUS_SECONDS) for name, slot in self.slots.items() if slot.address}
        answers = dict(zip(asked, await asyncio.gather(*asked.values(), return_exceptions=True), strict=True))
        rows = self.rows()
        for row in rows:
            live = answers.get(row["name"])
            if isinstance(live, dict) and live["pid"] == row["pid"] and not row["state"].ended:
                row.update(live)
                if not WorkerState(live["state"]).ended:  # any panel may have paused it
                    self.slots[row["name"]].state = WorkerState(live["state"])
        return rows

    async def wait(self, groups: list[str] | None) -> None:
        for group in groups or []:
            self._check_group(group)
        while live := [
            slot.task
            for slot in self.slots.values()
            if not slot.task.done() and (groups is None or slot.group.name in groups)
        ]:
            await first_of(asyncio.wait(live), self._stopping.wait())
            if self._stop:
                break
        await self._raise_failure()

    async def stop(self, stop_command: str = "exit") -> None:
        self._stop = self._stop or asyncio.create_task(self._dismiss_all(stop_command))
        await asyncio.shield(self._stop)

    async def close(self) -> None:
        await self.stop()
        self._closed.set()

    async def spawn(self, slot: WorkerSlot) -> ProcessHandle:
        run = self.directory.run
        flags = {"worker-name": slot.name, "worker-type": slot.spec}
        flags |= {"experiment-name": run.experiment, "trial-name": run.trial}
        env = {"PYTHONUNBUFFERED": "1", **slot.group._env_of(slot.index)}
        env[snapshot.VARIABLE] = self._snapshots[slot.group.name].folder
        env |= {RUN_VARIABLE: run.to_json(), STORE_VARIABLE: self.directory.url, SECRET_VARIABLE: run.secret_file}
        return await self.placer.spawn(slot.place, [f"--{flag}={value}" for flag, value in flags.items()], env)

    async def publish(self, slot: WorkerSlot) -> None:
        assert slot.address
        self.addresses[slot.name] = slot.address
        self.changed()
        await asyncio.shield(self.spawn_task(self._update_store(slot.name)))

    def withdraw(self, slot: WorkerSlot) -> None:
        if self.addresses.pop(slot.name, None) and not self._stopping.is_set():
            self.spawn_task(self._update_store(slot.name))

    def disconnect(self, address: Address) -> None:
        """Tell the worker at `address` that it has been dropped, and close the connections to it."""
        self._holds.pop(address).set_result(None)
        for endpoint in address:
            self.client.drop(endpoint)

    def changed(self) -> None:
        self._workers_changed.set()
        self._workers_changed.clear()
        try:
            self.on_change(self.rows())
        except Exception:
            logger.exception("could not record the workers' states")

    def address_of(self, name: str) -> Address:
        if address := self.addresses.get(name):
            return address
        if slot := self.slots.get(name):
            state = f"has ended as {slot.state}" if slot.task.done() else "is not running at the moment"
            raise WorkerDied(f"{name} {state}" + (f": {slot.error}" if slot.error else ""))
        raise UnknownWorker(f"there is no worker {name!r}{suggestion(name, list(self.slots))}")

    def give_up(self, slot: WorkerSlot) -> None:
        if (slot.essential or slot.started.is_set()) and self._stop is None:
            self.failure = WorkerFailed(slot.name, str(slot.error))
            self._stop = asyncio.create_task(self._dismiss_all("interrupt", slot))

    async def _check_room(self, places: list[Place], growing: bool = False) -> None:
        if any(demand.resources for demand, _ in places):
            await asyncio.to_thread(self.placer.check, places, growing)
            self._check_open()

    def _add_slots(self, group: str, indices: Iterable[int], timeout: float) -> list[WorkerSlot]:
        slots = [WorkerSlot(self, *self._groups[group], index, timeout) for index in indices]
        self.slots.update((slot.name, slot) for slot in slots)
        self._new_slots.set()
        self._new_slots = asyncio.Event()
        return slots

    async def _bring_up(self, groups: list[list[WorkerSlot]], timeout: float, essential: bool = True) -> None:
        """Configure the groups in order, then start them in order. All are spawned first, to import in parallel."""
        for slot in itertools.chain(*groups):
            slot.essential = essential
        for permission, milestone in (("may_configure", "configured"), ("may_start", "started")):
            for slots in groups:
                for slot in slots:
                    getattr(slot, permission).set()
                for slot in slots:
                    await first_of(getattr(slot, milestone).wait(), slot.task, self._stopping.wait())
                    await self._raise_failure()
                    self._check_open()
                    if slot.task.done() and slot.error and not slot.started.is_set():
                        raise WorkerFailed(slot.name, slot.error)

    async def _remove(self, slots: list[WorkerSlot]) -> None:
        for slot in slots:
            slot.dismiss()
        for slot in slots:
            await slot.task
            del self.slots[slot.name]
        self.changed()

    async def _dismiss_all(self, stop_command: str, cause: WorkerSlot | None = None) -> None:
        """Stop the groups in reverse order, since later ones may call earlier ones.

        Each group gets only a share of `stop_timeout` before the next is told to stop.
        """
        self._stopping.set()
        for group in reversed(self._groups):
            slots = self.slots_of(group)
            for slot in slots:
                slot.dismiss(stop_command)
            if slots and stop_command == "exit":
                await asyncio.wait([slot.task for slot in slots], timeout=self.stop_timeout / len(self._groups))
        await asyncio.gather(*(slot.task for slot in self.slots.values()))
        if cause:
            # A death makes the worker's callers fail too, and they may be reported first. So report the
            # earliest failure as the cause.
            fatal = [slot for slot in self.slots.values() if slot.failed_at and slot.may_have_caused_failure_of(cause)]
            first = min([cause, *fatal], key=lambda slot: slot.failed_at)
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
        """Write the worker's entry in `addresses` to the name store, retrying through an outage."""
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
