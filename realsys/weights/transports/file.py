"""The file transport: a version is one safetensors file on the trainer's host, which appears by rename."""

import os
import threading
import time
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

from torch import Tensor

from realsys.models.cuda.streams import side_stream
from realsys.protocol import Version, VersionReplaced, WeightsRefused
from realsys.weights.checksum import Checksum
from realsys.weights.chunks import Assembler, read_chunks
from realsys.weights.endpoint import Commands, Connection
from realsys.weights.serialization import Weights, check_header, device_of, header, read_header
from realsys.weights.transports.interface import PublishedWeights
from realsys.weights.version import Key

# A receiver claims the version that it fetches and the one that it holds, which keeps their files from being removed.
# Otherwise a new server whose full copy takes longer than a step would never finish it, nor be sent deltas.
CLAIM_SECONDS = 120.0
MAX_CLAIMED = 2
_SLOWEST_WRITE = 20e6  # bytes a second, for the deadline of a receiver that waits for a file


def path_of(folder: str, key: Key) -> Path:
    return Path(folder, f"{key[0]:06d}-{key[1]:012d}.safetensors")


def published(folder: str) -> list[Key]:
    """The keys of the versions in `folder`, oldest first."""
    names = (path.stem.split("-") for path in Path(folder).glob("*-*.safetensors"))
    return sorted((int(rollback), int(number)) for rollback, number in names)


def write_file(weights: Weights, path: Path) -> str:
    """Returns the file's checksum."""
    checksum, draft = Checksum(head := header(weights)), path.with_name("draft")
    with open(draft, "wb") as file:
        file.write(head)
        for chunk in read_chunks(weights):
            checksum.update(chunk.data)
            file.write(chunk.data)
    os.replace(draft, path)
    return checksum.hexdigest()


def read_file(version: Version, current: Weights) -> dict[str, Tensor]:
    """Read and verify a version's file. The tensors are copies, so a later change to the file can't affect them."""
    with open(version["path"], "rb") as file:
        check_header(read_header(file), current)
        assembler = Assembler(current)
        for chunk in assembler.chunks():
            if file.readinto(chunk.data) < chunk.nbytes:
                raise WeightsRefused(f"{version['path']} is cut short")
    if not assembler.matches(version):
        raise WeightsRefused("it does not have the trainer's checksum")
    return assembler.tensors


def with_file(version: Version, current: Weights, connection: Connection) -> Version:
    """The version with its file's checksum. If the trainer has deferred writing the file, ask it to write it now."""
    if "checksums" in version:
        return version
    seconds = sum(tensor.nbytes for tensor in current.values()) / _SLOWEST_WRITE
    return {**version, "checksums": connection.ask(version, "write_file", extra_seconds=seconds).result()}


class FileSender:
    """Writes each version at once. If another transport keeps a copy, the file is written only on request."""

    def __init__(self, folder: str) -> None:
        self.commands: Commands = {"write_file": self._write_on_request}
        self.folder = folder
        self.lock = threading.Lock()  # while it is held, no file is removed
        self._claims: dict[str, tuple[float, list[Key]]] = {}  # by receiver: the expiry time and the keys
        self._checksums: dict[Key, str] = {}  # of the files that exist
        self._unwritten: PublishedWeights | None = None
        self._thread = ThreadPoolExecutor(1, "realsys-files")

    def publish(self, snapshot: PublishedWeights) -> dict[str, Any]:
        fields = {"path": str(path_of(self.folder, snapshot.key))}
        if snapshot.is_copy:
            self._unwritten = snapshot
            return fields
        return fields | {"checksums": self._write(snapshot)}

    def claim(self, receiver: str, keys: list[Key]) -> None:
        with self.lock:
            self._claims[receiver] = time.monotonic() + CLAIM_SECONDS, keys

    def release(self, oldest: Key) -> None:
        """Remove the versions before `oldest`, except those that a receiver has claimed."""
        with self.lock:
            self._claims = {name: claim for name, claim in self._claims.items() if claim[0] > time.monotonic()}
            claimed = {key for _, keys in self._claims.values() for key in keys}
            obsolete = {key for key in published(self.folder) if key < oldest}
            obsolete -= set(sorted(obsolete & claimed)[:MAX_CLAIMED])
            for key in obsolete:
                self._checksums.pop(key, None)
                path_of(self.folder, key).unlink()

    def close(self) -> None:
        self._thread.shutdown(cancel_futures=True)

    def _write_on_request(self, receiver: str, key: Key) -> "Future[str]":
        def write() -> str:
            if checksum := self._checksums.get(key):
                return checksum
            if not (snapshot := self._unwritten) or snapshot.key != key:
                raise VersionReplaced("the trainer has moved on to a later one")
            return self._write(snapshot)

        return self._thread.submit(write)

    def _write(self, snapshot: PublishedWeights) -> str:
        with snapshot.reading() as weights, side_stream(device_of(weights)):
            # Keep at most two earlier files, since the trainer is at most two steps ahead of the servers. Usually all
            # but the last have been released already.
            self.release(min(published(self.folder)[-2:], default=(0, 0)))
            self._checksums[snapshot.key] = checksum = write_file(weights, path_of(self.folder, snapshot.key))
        return checksum


class FileFetcher:
    def __init__(self, connection: Connection) -> None:
        self._connection = connection

    def fetch(self, version: Version, current: Weights, held: Key | None) -> dict[str, Tensor] | None:
        if not self._connection.is_local(version):
            return None
        version = with_file(version, current, self._connection)
        return read_file(version, current) if os.path.exists(version["path"]) else None
