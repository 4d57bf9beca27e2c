"""The layout of a run's keys in the name store.

    <experiment>/<trial>/controller                        the live controller: its incarnation and address
    <experiment>/<trial>/<incarnation>/workers/<worker>    a worker's address

The controller writes all of these keys, as leases. The incarnation is a random id that is new at each start, so a run
never reads a dead run's addresses.
"""

import contextlib
import json
import os
import re
import threading
from typing import NamedTuple

from realsys.control.server import Address
from realsys.errors import ConfigError
from realsys.name_resolve import NameNotFoundError, NameStore, NameStoreError, open_store

STORE_VARIABLE = "REALSYS_NAME_STORE"
RUN_VARIABLE = "REALSYS_RUN"  # a RunRecord, so that a spawned worker needs no name store to find its controller
PROTOCOL = 1
LEASE_SECONDS = 30.0


class RunRecord(NamedTuple):
    """All that a process needs to reach a run, given its secret."""

    experiment: str
    trial: str
    incarnation: str
    address: Address
    secret_file: str
    interface: str | None
    heartbeat_timeout: float

    def to_json(self) -> str:
        return json.dumps({"protocol": PROTOCOL, **self._asdict()})

    @classmethod
    def from_json(cls, text: str) -> "RunRecord":
        fields = json.loads(text)
        if (protocol := fields.pop("protocol")) != PROTOCOL:
            raise ConfigError(f"the controller speaks protocol {protocol}, but this realsys speaks {PROTOCOL}")
        return cls(**{**fields, "address": Address(*fields["address"])})


def check_name(kind: str, name: str) -> None:
    if not isinstance(name, str) or not re.fullmatch(r"\w[\w.-]*", name):
        raise ConfigError(f"{name!r} can't be {kind}: use letters, digits, '_', '-' and '.'")


def check_worker_name(name: str) -> None:
    if not re.fullmatch(r"\w[\w.-]*/[0-9]+", name):
        raise ConfigError(f"{name!r} can't be a worker's name, which is its group and an index, as in 'counter/0'")


def controller_key(experiment: str, trial: str) -> str:
    return f"{experiment}/{trial}/controller"


def shared_store_url(given: str | None) -> str:
    """The name store URL of a run that another process controls."""
    if url := given or os.environ.get(STORE_VARIABLE):
        return url
    raise ConfigError(f"set {STORE_VARIABLE} to the URL of the name store that the run's controller uses")


def worker_order(name: str) -> tuple[str, int]:
    group, _, index = name.rpartition("/")
    return group, int(index)


class Directory:
    """The addresses of one run's workers."""

    def __init__(self, url: str, run: RunRecord, store: NameStore | None = None) -> None:
        self.url, self.run, self._store = url, run, store
        self._root = f"{run.experiment}/{run.trial}/{run.incarnation}/workers"
        self._lock, self._closed = threading.Lock(), False

    @property
    def store(self) -> NameStore:
        # Opened at first use: most workers never call another, and the Redis client is half of a worker's start-up.
        with self._lock:
            if self._closed:
                raise NameStoreError("the panel is closed")
            if not self.url:
                raise NameStoreError("the controller's name store is private to its host")
            self._store = self._store or open_store(self.url)
            return self._store

    def publish(self, name: str, address: Address) -> None:
        self.store.add(f"{self._root}/{name}", json.dumps(address), keepalive_ttl=LEASE_SECONDS, replace=True)

    def withdraw(self, name: str) -> None:
        with contextlib.suppress(NameNotFoundError):
            self.store.delete(f"{self._root}/{name}")

    def names(self) -> list[str]:
        return sorted((key[len(self._root) + 1 :] for key in self.store.find_subtree(self._root)), key=worker_order)

    def find(self, name: str) -> Address:
        return Address(*json.loads(self.store.get(f"{self._root}/{name}")))

    def close(self) -> None:
        with self._lock:
            self._closed = True
        if self._store:
            self._store.close()
