"""Calls to the least busy worker of a group."""

import collections
import contextlib
import threading
import time
from collections.abc import Iterable, Mapping
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from realsys.control.client import DEFAULT_TIMEOUT, UNREACHED, Args, copy_outcome, fail, named
from realsys.control.errors import MessageError, RequestTimeout, UnknownWorker, WorkerDied
from realsys.name_resolve import NameStoreError

if TYPE_CHECKING:
    from realsys.control.panel import Panel

REFRESH_SECONDS = 0.5  # how old the list of the group's workers may be when a call is placed


@dataclass
class _Job:
    command: str
    args: Args
    timeout: float | None
    retries: int
    future: "Future[Any]" = field(default_factory=Future)


class Pool:
    """Calls queue here, in order, until a worker has fewer than `max_in_flight` of this pool's calls.

    A call's timeout starts when it is sent. Time in the queue is bounded by the timeouts of the calls ahead.
    """

    def __init__(self, panel: "Panel", group: str, max_in_flight: int) -> None:
        if max_in_flight < 1:
            raise ValueError(f"max_in_flight must be at least 1, not {max_in_flight}")
        self._panel, self._group, self._limit = panel, group, max_in_flight
        self._queue: collections.deque[_Job] = collections.deque()
        self._load: collections.Counter[str] = collections.Counter()
        self._workers = panel.worker_names(group)
        self._listed = time.monotonic()
        self._lock = threading.RLock()
        self._placing = False
        self._empty_since: float | None = None
        self._watching = False
        if not self._workers:
            raise UnknownWorker(f"the group {group!r} has no live worker")

    def submit(
        self, command: str, args: Args = None, timeout: float | None = DEFAULT_TIMEOUT, retries: int = 0
    ) -> "Future[Any]":
        """A call whose worker dies is sent to another worker, up to `retries` times."""
        job = _Job(command, named(args), timeout, retries)
        with self._lock:
            self._queue.append(job)
            self._place()
        return job.future

    def request(
        self, command: str, args: Args = None, timeout: float | None = DEFAULT_TIMEOUT, retries: int = 0
    ) -> Any:
        return self.submit(command, args, timeout, retries).result()

    async def arequest(
        self, command: str, args: Args = None, timeout: float | None = DEFAULT_TIMEOUT, retries: int = 0
    ) -> Any:
        import asyncio

        return await asyncio.wrap_future(self.submit(command, args, timeout, retries))

    def map(
        self, command: str, args: Iterable[Mapping[str, Any]], timeout: float | None = DEFAULT_TIMEOUT, retries: int = 0
    ) -> list[Any]:
        """One call for each dict of `args`, and the results in their order. A failure cancels those not yet sent."""
        futures = [self.submit(command, each, timeout, retries) for each in args]
        try:
            return [future.result() for future in futures]
        finally:
            for future in futures:
                future.cancel()

    def _place(self) -> None:
        if self._placing:  # a call that fails at once re-enters this method through `_ended`
            return
        self._placing = True
        try:
            while self._queue and self._panel._client.closed:
                fail(self._queue.popleft().future, WorkerDied(f"{self._group} can't be called: the panel is closed"))
            if self._queue and time.monotonic() - self._listed > REFRESH_SECONDS:
                with contextlib.suppress(NameStoreError):
                    self._workers, self._listed = self._panel.worker_names(self._group), time.monotonic()
            while self._queue and self._workers:
                self._empty_since = None
                name = min(self._workers, key=self._load.__getitem__)
                if self._load[name] >= self._limit:
                    break
                self._send(self._queue.popleft(), name)
            if self._queue and not self._workers:
                self._expire_waiting()
        finally:
            self._placing = False
        if self._queue and not self._watching:  # a new or restarted worker frees capacity without any call ending
            self._watching = True
            self._panel._wait_for_worker_change(REFRESH_SECONDS).add_done_callback(self._on_workers_changed)

    def _on_workers_changed(self, change: "Future[Any]") -> None:
        with self._lock:
            self._watching, self._listed = False, -REFRESH_SECONDS
            while isinstance(change.exception(), WorkerDied) and self._queue:
                fail(self._queue.popleft().future, WorkerDied("the run has ended, or the panel is closed"))
            if self._queue:
                self._place()

    def _send(self, job: _Job, name: str) -> None:
        if job.future.cancelled():
            return
        try:
            attempt = self._panel._send(self._panel._address(name), name, job.command, job.args, job.timeout)
        except UNREACHED:  # the call was never sent, so another worker can safely run it
            self._workers.remove(name)
            self._queue.appendleft(job)
            return
        except MessageError as error:
            fail(job.future, error)
            return
        self._workers.remove(name)
        self._workers.append(name)  # round-robin among equally loaded workers
        self._load[name] += 1
        attempt.add_done_callback(lambda done: self._ended(job, name, done))

    def _ended(self, job: _Job, name: str, attempt: "Future[Any]") -> None:
        error = attempt.exception()
        with self._lock:
            self._load[name] -= 1
            if isinstance(error, WorkerDied) and name in self._workers:
                self._workers.remove(name)
            if again := isinstance(error, WorkerDied) and job.retries > 0:
                job.retries -= 1
                self._queue.appendleft(job)
            self._place()
        if not again:
            copy_outcome(attempt, job.future)

    def _expire_waiting(self) -> None:
        self._empty_since = self._empty_since or time.monotonic()
        empty_for = time.monotonic() - self._empty_since
        jobs, self._queue = self._queue, collections.deque()
        for job in jobs:
            if empty_for < (DEFAULT_TIMEOUT if job.timeout is None else job.timeout):
                self._queue.append(job)
            else:
                fail(job.future, RequestTimeout(f"{self._group} has had no live worker for {empty_for:.0f} s"))
