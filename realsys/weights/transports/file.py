"""The file transport: a shard is a safetensors file on its rank's host, which appears by rename."""

import collections
import functools
import os
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import torch

from realsys.models.cuda.streams import side_stream
from realsys.models.cuda.transfer import Download
from realsys.models.tensor_file import header
from realsys.protocol import Version, VersionReplaced, WeightsRefused
from realsys.weights.assembler import Assembler
from realsys.weights.checksum import Checksum
from realsys.weights.endpoint import Commands, Connection
from realsys.weights.serialization import check_header, flat_size, read_header, views
from realsys.weights.shards import Block, LocalShard, bits_of
from realsys.weights.transports.interface import PublishedShard
from realsys.weights.version import Key, key_of

# A receiver claims the version that it fetches and the one that it holds, which keeps their files from being removed.
# Otherwise a new server whose full copy takes longer than a step would never finish it, nor be sent deltas.
CLAIM_SECONDS = 120.0
MAX_CLAIMED = 2
_SLOWEST_WRITE = 20e6  # bytes a second, for the deadline of a receiver that waits for a file
_DOWNLOADS_IN_FLIGHT = 4


def path_of(folder: str, key: Key) -> Path:
    return Path(folder, f"{key[0]:06d}-{key[1]:012d}.safetensors")


def published(folder: str) -> list[Key]:
    """The keys of the versions in `folder`, oldest first."""
    names = (path.stem.split("-") for path in Path(folder).glob("*-*.safetensors"))
    return sorted((int(rollback), int(number)) for rollback, number in names)


def write_file(shard: LocalShard, path: Path) -> str:
    """Returns the shard's checksum. Only a few chunks are ever cast, or copied from a GPU, at a time."""
    digests, draft = [], path.with_name("draft")
    with open(draft, "wb") as file:
        file.write(header(shard.like))
        for block in shard.blocks:
            checksum = Checksum()
            for chunk in _host_chunks(shard, block):
                checksum.update(chunk.data)
                file.write(chunk.data)
            digests.append(checksum.digest())
    os.replace(draft, path)
    return shard.layout.checksum(shard.index, digests)


def _host_chunks(shard: LocalShard, block: Block) -> Iterator[np.ndarray]:
    """From a GPU, the next few chunks are copied while the caller works on one."""
    queued = collections.deque[Download]()
    for piece in block.chunks():
        queued.append(Download(bits_of(shard.read(piece))))
        if len(queued) == _DOWNLOADS_IN_FLIGHT or shard.device.type != "cuda":
            yield queued.popleft().wait().numpy()
    for download in queued:
        yield download.wait().numpy()


def read_file(shard: int, assembler: Assembler) -> None:
    """Read and verify a shard's file. The tensors are copies, so a later change to the file can't affect them."""
    with open(path := assembler.shards[shard]["path"], "rb") as file:
        check_header(read_header(file), assembler.layout.shard_like(shard))
        for block in assembler.layout.blocks(shard):
            for chunk in assembler.chunks(block):
                if file.readinto(chunk.data) < chunk.nbytes:
                    raise WeightsRefused(f"{path} is cut short")
    if assembler.verify([shard]):
        raise WeightsRefused("it does not have the trainer's checksum")


def map_file(path: Path, like: LocalShard) -> LocalShard:
    """A rank's own file, as the same shard as `like`. It stays readable if the file is then removed."""
    start = len(header(like.like))
    try:
        data = torch.from_file(str(path), size=start + flat_size(like.like), dtype=torch.uint8)
    except RuntimeError:
        raise VersionReplaced("the trainer has moved on to a later one") from None
    return LocalShard(views(data[start:], like.like), like.layout.like, like.index, like.layout.count)


def ask_for_files(shards: list[int], assembler: Assembler, ask: Callable[..., "Future[str]"]) -> None:
    """Have the ranks that deferred writing their files write them now, all at once, and note the files' checksums."""
    replies = {}
    for shard in shards:
        if "checksum" not in assembler.shards[shard]:
            seconds = sum(block.size for block in assembler.layout.blocks(shard)) / _SLOWEST_WRITE
            replies[shard] = ask(assembler.shards[shard]["source"], "write_file", extra_seconds=seconds)
    for shard, reply in replies.items():
        assembler.shards[shard]["checksum"] = reply.result()


class FileSender:
    """Writes each version at once. If the rank keeps a copy on its GPU, the file is written only on request."""

    def __init__(self, folder: str) -> None:
        self.commands: Commands = {"write_file": self.write_on_request}
        self.folder = folder
        self.lock = threading.Lock()  # while it is held, no file is removed
        self._claims: dict[str, tuple[float, list[Key]]] = {}  # by receiver: the expiry time and the keys
        self._checksums: dict[Key, str] = {}  # of the files that exist
        self._unwritten: PublishedShard | None = None
        self._thread = ThreadPoolExecutor(1, "realsys-files")

    def publish(self, snapshot: PublishedShard) -> dict[str, Any]:
        fields = {"path": str(path_of(self.folder, snapshot.key))}
        if snapshot.is_copy:
            self._unwritten = snapshot
            return fields
        return fields | {"checksum": self._write(snapshot)}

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

    def write_on_request(self, receiver: str, key: Key) -> "Future[str]":
        def write() -> str:
            if checksum := self._checksums.get(key):
                return checksum
            if not (snapshot := self._unwritten) or snapshot.key != key:
                raise VersionReplaced("the trainer has moved on to a later one")
            return self._write(snapshot)

        return self._thread.submit(write)

    def _write(self, snapshot: PublishedShard) -> str:
        with snapshot.reading() as shard, side_stream(shard.device):
            # Keep at most two earlier files, since the trainer is at most two steps ahead of the servers. Usually all
            # but the last have been released already.
            self.release(min(published(self.folder)[-2:], default=(0, 0)))
            self._checksums[snapshot.key] = checksum = write_file(shard, path_of(self.folder, snapshot.key))
        return checksum


class FileFetcher:
    def __init__(self, connection: Connection) -> None:
        self._connection = connection

    def fetch(self, version: Version, shards: list[int], assembler: Assembler, held: Key | None) -> None:
        local = [shard for shard in shards if self._connection.is_local(version["shards"][shard]["source"])]
        ask_for_files(local, assembler, functools.partial(self._connection.ask, key=key_of(version)))
        for shard in local:
            if os.path.exists(version["shards"][shard]["path"]):
                read_file(shard, assembler)
