"""The name store's behaviour, built on the few operations that a backend supplies."""

import atexit
import contextlib
import logging
import math
import os
import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager
from typing import NamedTuple, Self

from realsys.errors import RealsysError

logger = logging.getLogger(__name__)

RETRY_SECONDS = 0.2  # between attempts to reach a store that is down
TICK_SECONDS = 1.0  # how soon a background thread notices that its store was closed


class NameStoreError(RealsysError):
    """The store can't be opened or reached."""


class NameExistsError(RealsysError):
    pass


class NameNotFoundError(RealsysError, LookupError):
    pass


class NameEntry(NamedTuple):
    value: str
    ttl: float | None
    delete_on_exit: bool


class NameStore(ABC):
    """Names are paths such as `run/workers/0`, and values are strings. Safe to share between threads."""

    # How long owners may need to restore their names after the store has lost them.
    _restore_seconds = 0.0

    def __init__(self) -> None:
        self._owner = os.urandom(8).hex()
        self._pid = os.getpid()
        self._owned: dict[str, NameEntry] = {}
        self._lock = threading.RLock()
        self._closed = threading.Event()
        self._renewer: threading.Thread | None = None
        atexit.register(self.close)

    def add(
        self,
        name: str,
        value: object,
        delete_on_exit: bool = True,
        keepalive_ttl: float | None = None,
        replace: bool = False,
    ) -> None:
        """Set `name` to `str(value)`.

        With `keepalive_ttl` the name is a lease, which expires that many seconds after this process dies.
        """
        name = self._checked_name(name)
        if keepalive_ttl is not None and not 0 < keepalive_ttl < math.inf:
            raise ValueError(f"keepalive_ttl must be a positive number of seconds, not {keepalive_ttl}")
        entry = NameEntry(str(value), keepalive_ttl, delete_on_exit)
        with self._lock:
            self._check_open()
            if not self._put(name, entry, replace):
                raise NameExistsError(f"the name {name!r} exists; pass replace=True to take it over")
            self._owned[name] = entry
            self._start_renewer()
        if keepalive_ttl is not None:
            self._wake_renewer()

    def add_subentry(
        self, name: str, value: object, delete_on_exit: bool = True, keepalive_ttl: float | None = None
    ) -> str:
        """Add `value` under a new name below `name`, and return that name."""
        child = f"{self._checked_name(name)}/{os.urandom(8).hex()}"
        self.add(child, value, delete_on_exit, keepalive_ttl)
        return child

    def get(self, name: str) -> str:
        found = self._read(self._checked_name(name))
        if found is None:
            raise NameNotFoundError(f"the name {name!r} is not in the store")
        return found[0]

    def delete(self, name: str) -> None:
        if not self._forget(self._checked_name(name)):
            raise NameNotFoundError(f"the name {name!r} is not in the store")

    def wait(self, name: str, timeout: float = 300.0, other_than: str | None = None) -> str:
        """Return the name's value once it has one (that is not `other_than`), or raise TimeoutError."""
        name, deadline, last_error = self._checked_name(name), time.monotonic() + timeout, ""
        while True:
            try:
                with self._changes([name]) as changed:
                    while (found := self._read(name)) is None or found[0] == other_than:
                        if (left := deadline - time.monotonic()) <= 0:
                            break
                        self._check_open()
                        changed(left)
                    else:
                        return found[0]
            except NameStoreError as error:
                last_error = f" ({error})"
                self._closed.wait(RETRY_SECONDS)
            self._check_open()
            if time.monotonic() >= deadline:
                raise TimeoutError(f"the name {name!r} did not appear within {timeout:g} s{last_error}")

    def find_subtree(self, root: str) -> list[str]:
        """The names at and below `root`, sorted. `a/1` does not cover `a/10`."""
        return [name for name, _ in self._subtree(root)]

    def get_subtree(self, root: str) -> list[str]:
        """The values at and below `root`, in the order of their names."""
        return [value for _, value in self._subtree(root)]

    def clear_subtree(self, root: str) -> None:
        for name in self.find_subtree(root):
            self._forget(name)

    def watch_names(self, names: str | Iterable[str], call_back: Callable[[], object], timeout: float = 300.0) -> None:
        """Call `call_back` once, from a thread, when one of `names` is deleted or its lease lapses.

        A name that is not there yet has `timeout` seconds to appear, and counts as gone after that.
        """
        watched = [self._checked_name(name) for name in ([names] if isinstance(names, str) else names)]
        absent = [name for name in watched if self._read(name) is None]
        deadline = time.monotonic() + timeout

        def watch() -> None:
            with contextlib.suppress(TimeoutError, NameStoreError):  # NameStoreError means that this store was closed
                for name in absent:
                    self.wait(name, deadline - time.monotonic())
                self._wait_until_one_is_gone(watched)
            if not self._closed.is_set():
                call_back()

        if watched:
            threading.Thread(target=watch, name="realsys-name-watch", daemon=True).start()

    def close(self) -> None:
        """Delete the names that were added with `delete_on_exit`, and stop renewing the others."""
        if self._closed.is_set() or os.getpid() != self._pid:  # a forked child owns nothing
            return
        atexit.unregister(self.close)
        with self._lock:
            self._closed.set()
            try:
                for name, entry in self._owned.items():
                    if entry.delete_on_exit:
                        self._remove(name, only_own=True)
                self._wake_renewer()
            except NameStoreError as error:
                logger.warning("could not delete this process's names: %s", error)
            self._owned.clear()
        if self._renewer:
            self._renewer.join(TICK_SECONDS)
        self._disconnect()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()

    def _check_open(self) -> None:
        if self._closed.is_set():
            raise NameStoreError("the name store is closed")

    def _checked_name(self, name: str) -> str:
        self._check_open()
        if not name.strip("/"):
            raise ValueError("a name can't be empty")
        return name.rstrip("/")

    def _forget(self, name: str) -> bool:
        with self._lock:
            self._owned.pop(name, None)
            return self._remove(name, only_own=False)

    def _subtree(self, root: str) -> list[tuple[str, str]]:
        root = self._checked_name(root)
        return sorted(item for item in self._scan(root) if item[0] == root or item[0].startswith(root + "/"))

    def _wait_until_one_is_gone(self, names: list[str]) -> None:
        absence_counts_from = 0.0
        while not self._closed.is_set():
            try:
                with self._changes(names) as changed:
                    if absence_counts_from == math.inf:
                        absence_counts_from = time.monotonic() + self._restore_seconds
                    while not self._closed.is_set():
                        found = [self._read(name) for name in names]
                        if None in found and time.monotonic() >= absence_counts_from:
                            return
                        changed(min([TICK_SECONDS, *(entry[1] for entry in found if entry)]))
            except NameStoreError:
                # The store may restart empty, so a missing name proves nothing until owners have restored theirs.
                absence_counts_from = math.inf
                self._closed.wait(RETRY_SECONDS)
            except Exception:  # a client may raise anything when another thread closes it
                if not self._closed.is_set():
                    raise

    def _start_renewer(self) -> None:
        if self._renewer is None:
            listening = threading.Event()
            self._renewer = threading.Thread(
                target=self._renew_loop, args=(listening,), name="realsys-names", daemon=True
            )
            self._renewer.start()
            listening.wait(TICK_SECONDS)

    def _renew_loop(self, listening: threading.Event) -> None:
        """Renew this process's leases, and put its names back when the store has lost them."""
        while not self._closed.is_set():
            try:
                with self._revocations() as revoked:
                    listening.set()
                    self._renew_when_due(revoked)
            except NameStoreError:
                self._closed.wait(RETRY_SECONDS)

    def _renew_when_due(self, revoked: Callable[[float], str | None]) -> None:
        renewed = -math.inf
        while not self._closed.is_set():
            with self._lock:
                period = min((entry.ttl / 3 for entry in self._owned.values() if entry.ttl), default=30.0)
            name = revoked(max(0.0, renewed + period - time.monotonic()))
            with self._lock:
                if name in self._owned and not self._renew(name, self._owned[name]):
                    del self._owned[name]
                if name is None and time.monotonic() >= renewed + period and not self._closed.is_set():
                    renewed = time.monotonic()
                    self._owned = {key: entry for key, entry in self._owned.items() if self._renew(key, entry)}

    @abstractmethod
    def _put(self, name: str, entry: NameEntry, replace: bool) -> bool:
        """Write atomically; False if the name exists and may not be replaced."""

    @abstractmethod
    def _read(self, name: str) -> tuple[str, float] | None:
        """The value, and the seconds until it lapses."""

    @abstractmethod
    def _remove(self, name: str, only_own: bool) -> bool: ...

    @abstractmethod
    def _renew(self, name: str, entry: NameEntry) -> bool:
        """Extend or restore an owned name; False if it is no longer ours."""

    @abstractmethod
    def _scan(self, prefix: str) -> Iterator[tuple[str, str]]:
        """Names and values: at least those whose name starts with `prefix`."""

    @abstractmethod
    def _changes(self, names: list[str]) -> AbstractContextManager[Callable[[float], object]]:
        """Yields a function that blocks until one of `names` may have changed, for at most the given seconds."""

    @abstractmethod
    def _revocations(self) -> AbstractContextManager[Callable[[float], str | None]]:
        """Yields a function that waits up to the given seconds for another process to delete or replace our name.

        The function returns that name, or None after a timeout.
        """

    @abstractmethod
    def _wake_renewer(self) -> None: ...

    @abstractmethod
    def _disconnect(self) -> None: ...
