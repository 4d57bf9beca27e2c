"""The name store in a folder, a JSON file for each name. It polls: shared file systems don't report changes."""

import contextlib
import fcntl
import hashlib
import json
import math
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

from realsys.name_resolve.store import NameEntry, NameStore, NameStoreError

POLL_SECONDS = 0.02
LOCK_SECONDS = 10.0


class FileStore(NameStore):
    def __init__(self, folder: str) -> None:
        self._folder = Path(folder)
        self._woken = threading.Event()
        with self._translating_errors():
            self._folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            (self._folder / "lock").touch()
        super().__init__()

    @contextlib.contextmanager
    def _translating_errors(self) -> Iterator[None]:
        try:
            yield
        except (OSError, json.JSONDecodeError) as error:
            raise NameStoreError(f"the name store in {self._folder} can't be used: {error}") from None

    @contextlib.contextmanager
    def _exclusive(self) -> Iterator[None]:
        deadline = time.monotonic() + LOCK_SECONDS
        with self._translating_errors(), open(self._folder / "lock", "a") as lock:
            while True:
                try:
                    fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    break
                except BlockingIOError:
                    if time.monotonic() > deadline:
                        raise TimeoutError(f"another process has held its lock for {LOCK_SECONDS:g} s") from None
                    time.sleep(0.001)
            yield

    def _path(self, name: str) -> Path:
        # A digest, because names may be long, differ only in case, or contain "..".
        return self._folder / f"{hashlib.sha256(name.encode()).hexdigest()[:32]}.name"

    def _load(self, path: Path) -> dict[str, Any] | None:
        with self._translating_errors(), contextlib.suppress(FileNotFoundError):
            return json.loads(path.read_bytes())
        return None

    def _save(self, name: str, entry: NameEntry) -> None:
        expires = time.time() + entry.ttl if entry.ttl else None
        temporary_file = self._folder / "draft"
        temporary_file.write_text(
            json.dumps({"name": name, "value": entry.value, "owner": self._owner, "expires": expires})
        )
        temporary_file.replace(self._path(name))

    def _put(self, name: str, entry: NameEntry, replace: bool) -> bool:
        with self._exclusive():
            if allowed := replace or self._read(name) is None:
                self._save(name, entry)
            return allowed

    def _renew(self, name: str, entry: NameEntry) -> bool:
        with self._exclusive():
            record = self._load(self._path(name))  # a lapsed lease keeps its file; a deleted name does not
            if ours := record is not None and record["owner"] == self._owner:
                self._save(name, entry)
            return ours

    def _read(self, name: str) -> tuple[str, float] | None:
        record = self._load(self._path(name))
        return (record["value"], left) if record and (left := _seconds_left(record)) > 0 else None

    def _remove(self, name: str, only_own: bool) -> bool:
        with self._exclusive():
            record = self._load(self._path(name))
            if record is None or (only_own and record["owner"] != self._owner):
                return False
            self._path(name).unlink()
            return _seconds_left(record) > 0

    def _scan(self, prefix: str) -> Iterator[tuple[str, str]]:
        for path in self._folder.glob("*.name"):
            if (record := self._load(path)) and _seconds_left(record) > 0:
                yield record["name"], record["value"]

    def _changes(self, names: list[str]) -> AbstractContextManager[Callable[[float], object]]:
        return contextlib.nullcontext(lambda timeout: time.sleep(min(timeout, POLL_SECONDS)))

    def _revocations(self) -> AbstractContextManager[Callable[[float], str | None]]:
        def sleep_until_woken(timeout: float) -> None:
            if self._woken.wait(timeout):
                self._woken.clear()

        return contextlib.nullcontext(sleep_until_woken)

    def _wake_renewer(self) -> None:
        self._woken.set()

    def _disconnect(self) -> None:
        """There is no connection."""


def _seconds_left(record: dict[str, Any]) -> float:
    return math.inf if record["expires"] is None else record["expires"] - time.time()
