"""The panel: the client API for calling a run's workers by name."""

import contextlib
import re
import threading
import time
from collections.abc import Iterable, Mapping
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any, Self

from realsys.control.client import (
    DEFAULT_TIMEOUT,
    UNREACHED,
    Args,
    CallResult,
    Client,
    EncodedCall,
    Recipient,
    Request,
    copy_outcome,
    fail,
    named,
)
from realsys.control.directory import Directory, RunRecord, controller_key, shared_store_url, worker_order
from realsys.control.errors import GroupError, RemoteError, RequestTimeout, UnknownWorker, WorkerDied, is_error
from realsys.control.pool import Pool
from realsys.control.security import Secret
from realsys.control.server import URGENT, WATCH, Address, check_transport
from realsys.control.worker import WorkerState
from realsys.errors import ConfigError, suggestion
from realsys.name_resolve import NameNotFoundError, NameStoreError, open_store

LOOKUP_SECONDS = 5.0


@dataclass(frozen=True)
class WorkerStatus:
    name: str
    state: WorkerState
    pid: int | None
    host: str | None
    restarts: int
    error: str | None = None  # the reason for the worker's last failure
    cpu_percent: float | None = None  # of one core, since the last status; None if it did not answer
    memory_bytes: int | None = None


class Panel:
    """Calls to workers, from any thread or event loop. `timeout=None` waits as long as the worker lives."""

    def __init__(self, directory: Directory, secret: Secret) -> None:
        self._directory, self._secret = directory, secret
        self._addresses: dict[str, Address] = {}
        self._client = Client(secret, self._forget)
        # Twice the controller's timeout, so that the controller acts first. This timeout matters when the controller
        # can't kill the worker, as when its host is gone.
        self._heartbeat = 2 * directory.run.heartbeat_timeout
        self._lookups: Client | None = None
        self._lookups_lock = threading.Lock()

    def submit(
        self,
        worker_name: str,
        command: str,
        args: Args = None,
        timeout: float | None = DEFAULT_TIMEOUT,
        retries: int = 0,
    ) -> "Future[Any]":
        """Send a call and return its future.

        A call whose worker dies is resent to its replacement, up to `retries` times. So it may run more than once.
        """
        args = named(args)
        if retries:
            return _Retried(self, worker_name, command, args, timeout, retries).future
        try:
            return self._send(self._address(worker_name), worker_name, command, args, timeout)
        except UNREACHED as error:
            return _failed(error)

    def request(
        self,
        worker_name: str,
        command: str,
        args: Args = None,
        timeout: float | None = DEFAULT_TIMEOUT,
        retries: int = 0,
    ) -> Any:
        if retries:
            return self.submit(worker_name, command, args, timeout, retries).result()
        request = _request(self._address(worker_name), worker_name, command, named(args))
        return self._client.call_and_wait([request], timeout, self._heartbeat)[0].result()

    async def arequest(
        self,
        worker_name: str,
        command: str,
        args: Args = None,
        timeout: float | None = DEFAULT_TIMEOUT,
        retries: int = 0,
    ) -> Any:
        import asyncio

        return await asyncio.wrap_future(self.submit(worker_name, command, args, timeout, retries))

    def group_submit(
        self,
        command: str,
        args: Args = None,
        worker_names: Iterable[str] | None = None,
        worker_regex: str | None = None,
        worker_args: Mapping[str, Mapping[str, Any]] | None = None,
        timeout: float | None = DEFAULT_TIMEOUT,
        retries: int = 0,
    ) -> "dict[str, Future[Any]]":
        """Call `worker_names`, or the full matches of `worker_regex`, or the keys of `worker_args`, or else all."""
        calls = self._select(args, worker_names, worker_regex, worker_args)
        return {name: self.submit(name, command, own, timeout, retries) for name, own in calls.items()}

    def group_request(
        self,
        command: str,
        args: Args = None,
        worker_names: Iterable[str] | None = None,
        worker_regex: str | None = None,
        worker_args: Mapping[str, Mapping[str, Any]] | None = None,
        timeout: float | None = DEFAULT_TIMEOUT,
        retries: int = 0,
    ) -> dict[str, Any]:
        """Like `group_submit`, but waits. If any call fails, raises GroupError with the results and the errors."""
        calls = self._select(args, worker_names, worker_regex, worker_args)
        if not retries:
            # If a lookup fails, send one by one, so that the other workers are still called.
            with contextlib.suppress(*UNREACHED):
                requests = [_request(self._address(name), name, command, own) for name, own in calls.items()]
                replies = self._client.call_and_wait(requests, timeout, self._heartbeat)
                return _gathered(dict(zip(calls, replies, strict=True)))
        return _gathered({name: self.submit(name, command, own, timeout, retries) for name, own in calls.items()})

    async def agroup_request(self, command: str, args: Args = None, *selection: Any, **options: Any) -> dict[str, Any]:
        import asyncio

        futures = self.group_submit(command, args, *selection, **options)
        await asyncio.gather(*map(asyncio.wrap_future, futures.values()), return_exceptions=True)
        return _gathered(futures)

    def pool(self, group: str, max_in_flight: int = 1) -> Pool:
        """Calls to whichever worker of `group` is least busy, at most `max_in_flight` to each at a time."""
        return Pool(self, group, max_in_flight)

    def worker_names(self, group: str | None = None) -> list[str]:
        """The live workers, of one group or of all."""
        return [name for name in self._names() if group is None or name.rpartition("/")[0] == group]

    def watch(self, worker_name: str) -> "Future[Any]":
        """A future that resolves when the worker ends, and fails with WorkerDied if it is killed."""
        return self.submit(worker_name, WATCH, timeout=None)

    def submit_to(self, address: Address, worker_name: str, command: str, args: Args = None) -> "Future[Any]":
        """Call the process at `address`, with no timeout. Unlike a call by name, this never reaches its replacement."""
        return self._send(address, worker_name, command, args, None)

    def post_to(self, address: Address, worker_name: str, message: EncodedCall, recipient: Recipient) -> None:
        """Like `submit_to`, but the reply goes to `recipient`. This is cheaper when thousands of calls are open."""
        endpoint = address.urgent if message.command in URGENT else address.commands
        self._client.post(endpoint, worker_name, message, recipient, self._heartbeat)

    def controller_request(self, command: str, args: Args = None, timeout: float = 10.0) -> Any:
        """Call one of the controller's own commands."""
        endpoint = self._directory.run.address.commands
        return self._client.call(endpoint, "the controller", command, dict(args or {}), timeout).result()

    def controller_is_alive(self) -> bool:
        try:
            self._look_up("names")
        except WorkerDied:
            return False
        return True

    def status(self) -> dict[str, WorkerStatus]:
        """The status of every worker as the controller sees it, including workers that have ended."""
        rows = self.controller_request("status")
        return {row["name"]: WorkerStatus(**{**row, "state": WorkerState(row["state"])}) for row in rows}

    def scale(self, group: str, count: int, timeout: float = 600.0) -> None:
        """Grow or shrink a group. Returns once the new workers run, or the highest-numbered ones have exited."""
        self.controller_request("scale", {"group": group, "count": count, "timeout": timeout}, timeout + 60)

    def close(self) -> None:
        self._client.close()
        with self._lookups_lock:
            lookups = self._lookups
        if lookups:
            lookups.close()
        self._directory.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()

    def _select(
        self,
        args: Args,
        worker_names: Iterable[str] | None,
        worker_regex: str | None,
        worker_args: Mapping[str, Mapping[str, Any]] | None,
    ) -> dict[str, dict[str, Any]]:
        """The workers of a group call, each with its arguments."""
        if worker_names is not None and worker_regex is not None:
            raise ValueError("give worker_names or worker_regex, not both")
        if isinstance(worker_names, str):
            raise TypeError("worker_names is a list of names; a pattern goes in worker_regex")
        if worker_names is None and worker_regex is None and worker_args is not None:
            worker_names = worker_args
        names = self._matching(worker_regex) if worker_names is None else list(dict.fromkeys(worker_names))
        own = worker_args or {}
        if stray := own.keys() - set(names):
            raise ValueError(f"worker_args names workers that are not called: {', '.join(sorted(stray))}")
        shared = named(args)
        return {name: {**shared, **own[name]} if name in own else shared for name in names}

    def _send(self, address: Address, name: str, command: str, args: Args, timeout: float | None) -> "Future[Any]":
        return self._client.call(*_request(address, name, command, dict(args or {})), timeout, self._heartbeat)

    def _address(self, name: str) -> Address:
        if (address := self._addresses.get(name)) is None:
            try:
                address = self._directory.find(name)
            except (NameNotFoundError, NameStoreError):  # the store may be down, or just back and still empty
                address = Address(*self._look_up("address", name=name))
            self._addresses[name] = address
        return address

    def _look_up(self, command: str, **args: str) -> Any:
        """Ask the controller through a second client, since this may be a callback in the first's reader thread."""
        with self._lookups_lock:
            if self._client.closed:
                raise WorkerDied("the panel is closed")
            client = self._lookups = self._lookups or Client(self._secret)
        endpoint = self._directory.run.address.urgent
        try:
            return client.call(endpoint, "the controller", command, args, LOOKUP_SECONDS).result()
        except RemoteError as error:
            raise _not_found(error) from None
        except RequestTimeout as error:
            raise WorkerDied(str(error)) from None

    def _find_replacement(self, name: str, other_than: Address | None, timeout: float | None) -> "Future[Any]":
        """Ask the controller for the address of a worker's replacement. This works during a name store outage."""
        args = {"name": name, "other_than": other_than}
        return self._client.call(self._directory.run.address.commands, "the controller", "replacement", args, timeout)

    def _wait_for_worker_change(self, timeout: float) -> "Future[Any]":
        """Resolves when a worker comes or goes, or after `timeout`."""
        endpoint, args = self._directory.run.address.commands, {"timeout": timeout}
        try:
            return self._client.call(endpoint, "the controller", "worker_change", args, timeout + LOOKUP_SECONDS)
        except WorkerDied as error:
            return _failed(error)

    def _names(self) -> list[str]:
        try:  # ask the controller first: a store that is being restored would list only some names
            return sorted(self._look_up("names"), key=worker_order)
        except WorkerDied:
            return self._directory.names()

    def _matching(self, pattern: str | None) -> list[str]:
        names = self._names()
        if pattern is None:
            return names
        if chosen := list(filter(re.compile(pattern).fullmatch, names)):
            return chosen
        raise UnknownWorker(f"no worker's whole name matches {pattern!r}{suggestion(pattern, names)}")

    def _forget(self, endpoint: str) -> None:
        for name, address in self._addresses.copy().items():
            if endpoint in address:
                self._addresses.pop(name, None)


class _Retried:
    """A call that is resent to its worker's replacement after each restart, under one overall deadline."""

    def __init__(self, panel: Panel, name: str, command: str, args: Args, timeout: float | None, retries: int) -> None:
        self._panel, self._name, self._command, self._args, self._retries = panel, name, command, args, retries
        self._timeout, self._started = timeout, time.monotonic()
        self._address: Address | None = None
        self.future: Future[Any] = Future()
        try:
            self._send(panel._address(name))
        except UNREACHED:
            self._resend_to_replacement()

    def _seconds_left(self) -> float | None:
        return None if self._timeout is None else max(0.0, self._started + self._timeout - time.monotonic())

    def _send(self, address: Address) -> None:
        self._address = address
        self._panel._send(address, self._name, self._command, self._args, self._seconds_left()).add_done_callback(
            self._ended
        )

    def _ended(self, attempt: "Future[Any]") -> None:
        if isinstance(attempt.exception(), WorkerDied) and self._retries > 0:
            self._retries -= 1
            self._resend_to_replacement()
        else:
            copy_outcome(attempt, self.future)

    def _resend_to_replacement(self) -> None:
        try:
            self._panel._find_replacement(self._name, self._address, self._seconds_left()).add_done_callback(
                self._found
            )
        except WorkerDied as error:  # the panel is closed
            fail(self.future, error)

    def _found(self, lookup: "Future[Any]") -> None:
        try:
            address = self._panel._addresses[self._name] = Address(*lookup.result())
            if not self.future.cancelled():
                self._send(address)
        except RequestTimeout:
            fail(self.future, RequestTimeout(f"{self._name} did not come back in time to answer {self._command!r}"))
        except RemoteError as error:
            fail(self.future, _not_found(error))
        except Exception as error:
            fail(self.future, error)


def _request(address: Address, name: str, command: str, args: dict[str, Any]) -> Request:
    return address.urgent if command in URGENT else address.commands, name, command, args


def _failed(error: Exception) -> "Future[Any]":
    future: Future[Any] = Future()
    future.set_exception(error)
    return future


def _not_found(error: RemoteError) -> Exception:
    return (UnknownWorker if is_error(error, UnknownWorker) else WorkerDied)(error.message)


def _gathered(futures: Mapping[str, CallResult]) -> dict[str, Any]:
    errors = {name: error for name, future in futures.items() if (error := future.exception()) is not None}
    results = {name: future.result() for name, future in futures.items() if name not in errors}
    if errors:
        raise GroupError(results, errors)
    return results


def make_control(
    worker_server_type: str, experiment_name: str, trial_name: str, name_store: str | None = None
) -> Panel:
    """Attach a panel to a live run, found in `name_store` or REALSYS_NAME_STORE. Closing it does not stop the run."""
    check_transport(worker_server_type)
    url = shared_store_url(name_store)
    with contextlib.ExitStack() as cleanup:
        store = cleanup.enter_context(open_store(url))
        try:
            run = RunRecord.from_json(store.get(controller_key(experiment_name, trial_name)))
        except NameNotFoundError:
            raise ConfigError(f"no run {experiment_name}/{trial_name} is in the name store") from None
        panel = Panel(Directory(url, run, store), Secret.for_live_run(run.secret_file))
        cleanup.callback(panel.close)
        try:
            panel._look_up("names")  # detects a wrong secret, or the stale lease of a killed run
        except WorkerDied:
            raise ConfigError(f"the controller of {experiment_name}/{trial_name} does not answer") from None
        cleanup.pop_all()
        return panel
