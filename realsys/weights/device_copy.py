"""A rank's copy of its shard on its GPU, in the servers' dtype.

Servers on its host copy it by CUDA IPC. For the others, the GPU finds the changed elements as it overwrites the last
version, so only those reach the host.
"""

from concurrent.futures import Executor, Future

import torch
from torch import Tensor

from realsys.models.cuda.ipc import ExportedMemory
from realsys.models.cuda.transfer import Download
from realsys.models.trial import passes_trial
from realsys.weights.checksum import DeviceBlock, download_digests
from realsys.weights.delta import MAX_CHANGED, Delta, encode_delta
from realsys.weights.serialization import flat_size, views
from realsys.weights.shards import BLOCK_BYTES, INTEGERS, LocalShard
from realsys.weights.version import Key

Deltas = dict[tuple[Key, Key], list["Future[Delta | None]"]]  # by a version and its base: one for each block


class DeviceCopy:
    """Allocates its buffer at the first version, and frees it if no server turns out to use it."""

    def __init__(self, enabled: bool, threads: Executor) -> None:
        self.buffer: ExportedMemory | None = None
        self.ipc_readers: set[str] = set()  # the receivers that have asked for its handle, and not failed their trial
        self.has_remote_readers = self.is_broadcast = False
        self.deltas: Deltas = {}
        self._enabled, self._threads, self._servers_known = enabled, threads, False
        self._key: Key | None = None  # of the version in the buffer

    def update(self, key: Key, shard: LocalShard) -> tuple[LocalShard, str] | None:
        """Copy a version into the buffer, if there is one. Returns the copy and its device checksum."""
        if self._servers_known and not (self.ipc_readers or self.has_remote_readers or self.is_broadcast):
            self.close()
        elif self._enabled and not self.buffer and shard.device.type == "cuda":
            self._enabled = passes_trial("CUDA IPC", "versions go through files", lambda: self._allocate(shard))
        if not self.buffer:
            return None
        base, self._key = self._key if self.has_remote_readers else None, None
        flat, digests, deltas = self.buffer.tensor, [], []
        room = DeviceBlock(min(len(flat), BLOCK_BYTES), shard.device)
        for block in shard.blocks:
            new = room.data[: block.size].view(INTEGERS[block.width])
            old = flat[block.offset : block.offset + block.size].view(new.dtype)
            parts = new.split_with_sizes([stop - start for _, start, stop in block.pieces])
            for part, piece in zip(parts, block.pieces, strict=True):
                part.copy_(shard.read(piece).view(new.dtype))
            if base:
                deltas.append(self._find_delta(old, new))
            old.copy_(new)
            digests.append(room.digest(block.size))
        checksum = shard.layout.checksum(shard.index, download_digests(digests))  # which also waits for the copies
        self._key = key
        if base:  # a server may still be fetching the version before
            self.deltas = {pair: each for pair, each in self.deltas.items() if pair[0] == base} | {(key, base): deltas}
        return LocalShard(views(flat, shard.like), shard.layout.like, shard.index, shard.layout.count), checksum

    def release(self, oldest: Key) -> None:
        self._servers_known = True
        self.deltas = {pair: each for pair, each in self.deltas.items() if pair[0] >= oldest}

    def close(self) -> None:
        buffer, self.buffer, self._key, self.deltas = self.buffer, None, None, {}
        if buffer:
            buffer.free()

    def _allocate(self, shard: LocalShard) -> None:
        torch.cuda.empty_cache()  # the driver can't use what torch has cached
        self.buffer = ExportedMemory(max(1, flat_size(shard.like)), shard.device)

    def _find_delta(self, old: Tensor, new: Tensor) -> "Future[Delta | None]":
        changed, length = old != new, len(new)
        if int(Download(changed.sum()).wait()) > MAX_CHANGED * length:
            return self._threads.submit(lambda: None)
        indices = changed.nonzero().view(-1)
        copies = Download(indices.int()), Download(new[indices] - old[indices])
        found, steps = (copy.wait().numpy() for copy in copies)
        return self._threads.submit(encode_delta, found, steps, length)
