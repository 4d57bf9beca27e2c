"""Puts a server's new tensors together from the blocks of a version's shards, and checks each shard's checksum."""

import abc
import collections
import functools
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import numpy as np
import torch
from torch import Tensor

from realsys.models.cuda.streams import mark
from realsys.models.cuda.transfer import Download, upload
from realsys.protocol import Shard
from realsys.weights.checksum import Checksum, DeviceBlock, download_digests
from realsys.weights.delta import Delta, decode_delta
from realsys.weights.serialization import Weights, device_of, empty_on_host, flat_size, views
from realsys.weights.shards import BLOCK_BYTES, CHUNK_BYTES, INTEGERS, Block, ShardLayout, bits_of
from realsys.weights.threads import thread_count

_UPLOADS_IN_FLIGHT = 4


class Assembler(abc.ABC):
    """`tensors` are like `current`, which is only read. Blocks may come in any order, and a block may come again."""

    tensors: dict[str, Tensor]

    def __init__(self, layout: ShardLayout, shards: list[Shard], current: Weights) -> None:
        self.layout, self._current = layout, current
        self.shards = [shard.copy() for shard in shards]  # a fetcher adds the checksum of a file that it asks for
        self.missing = list(range(len(shards)))  # the shards that are not verified yet
        self._digests: dict[tuple[int, int], Any] = {}  # by shard and block
        self._threads = ThreadPoolExecutor(count := thread_count(), "realsys-deltas")
        self._patches, self._most_patches = collections.deque[tuple[Block, Future[Any]]](), 2 * count

    @abc.abstractmethod
    def chunks(self, block: Block) -> Iterator[np.ndarray]:
        """Yield empty arrays of bytes that make up the block. The caller fills each before it takes the next."""

    def patch(self, block: Block, delta: Delta) -> None:
        """Begin to fill a block with the current weights and their changes. A malformed delta fails `verify`."""
        self._patches.append((block, self._threads.submit(self._patch_in_thread, block, delta)))
        self._finish_patches(leave=self._most_patches)

    def checksum_kind(self, shard: int) -> str:
        """The field of `Shard` against which that shard is verified."""
        return "checksum"

    def verify(self, shards: list[int]) -> list[int]:
        """Compare shards that have been filled with the trainer's checksums. Returns those that differ."""
        self._finish_patches(leave=0)
        wrong = []
        for shard in shards:
            digests = [self._digests.pop((shard, block.number), None) for block in self.layout.blocks(shard)]
            complete = all(digest is not None for digest in digests)
            found = complete and self.layout.checksum(shard, self._as_bytes(shard, digests))
            if found != self.shards[shard].get(self.checksum_kind(shard)):
                wrong.append(shard)
        verified = set(shards) - set(wrong)
        self.missing = [shard for shard in self.missing if shard not in verified]
        return wrong

    def close(self) -> None:
        self._threads.shutdown(cancel_futures=True)

    def _finish_patches(self, leave: int) -> None:
        while len(self._patches) > leave:
            block, work = self._patches.popleft()
            if not isinstance(work.exception(), ValueError):
                self._finish_patch(block, work.result())

    @abc.abstractmethod
    def _patch_in_thread(self, block: Block, delta: Delta) -> Any: ...

    @abc.abstractmethod
    def _finish_patch(self, block: Block, result: Any) -> None: ...

    def _as_bytes(self, shard: int, digests: list[Any]) -> list[bytes]:
        return digests


class HostAssembler(Assembler):
    """Writes straight into the new tensors' rows, a chunk at a time."""

    def __init__(self, layout: ShardLayout, shards: list[Shard], current: Weights) -> None:
        super().__init__(layout, shards, current)
        self.tensors = empty_on_host(current)
        self._new = {name: bits_of(tensor).numpy() for name, tensor in self.tensors.items()}

    @functools.cached_property
    def _old(self) -> dict[str, np.ndarray]:
        return {name: bits_of(tensor).numpy() for name, tensor in self._current.items()}

    def chunks(self, block: Block) -> Iterator[np.ndarray]:
        checksum = Checksum()
        for name, start, stop in block.chunks():
            yield (chunk := self._new[name][start:stop].view(np.uint8))
            checksum.update(chunk.data)
        self._digests[block.shard, block.number] = checksum.digest()

    def _patch_in_thread(self, block: Block, delta: Delta) -> bytes:
        indices, steps = decode_delta(delta, block.length, block.width)
        pieces, checksum = list(block.chunks()), Checksum()
        offsets = np.cumsum([0, *(stop - start for _, start, stop in pieces)], dtype=np.int32)
        cuts = np.searchsorted(indices, offsets).tolist()
        for (name, start, stop), offset, first, last in zip(pieces, offsets, cuts, cuts[1:], strict=False):
            chunk = self._new[name][start:stop]
            chunk[:] = self._old[name][start:stop]
            chunk[np.subtract(indices[first:last], offset, dtype=np.intp)] += steps[first:last]
            checksum.update(chunk.data)
        return checksum.digest()

    def _finish_patch(self, block: Block, result: bytes) -> None:
        self._digests[block.shard, block.number] = result


class DeviceAssembler(Assembler):
    """Puts each block together and digests it on the device, and then copies it into its rows. Use the side stream.

    The host holds only a few chunks or decoded deltas at a time.
    """

    def __init__(self, layout: ShardLayout, shards: list[Shard], current: Weights) -> None:
        super().__init__(layout, shards, current)
        self._device, size = device_of(current), flat_size(current)
        self.tensors = views(torch.empty(size, dtype=torch.uint8, device=self._device), current)
        self._new = {name: bits_of(tensor) for name, tensor in self.tensors.items()}
        self._old = {name: bits_of(tensor) for name, tensor in current.items()}
        self._block = DeviceBlock(min(size, BLOCK_BYTES), self._device)
        self._uploads = collections.deque[tuple[Tensor, torch.cuda.Event]]()

    def chunks(self, block: Block) -> Iterator[np.ndarray]:
        for part in self._block.data[: block.size].split(CHUNK_BYTES):
            if len(self._uploads) < _UPLOADS_IN_FLIGHT:
                pinned = torch.empty(CHUNK_BYTES, dtype=torch.uint8, device="cpu", pin_memory=True)
            else:
                pinned, uploaded = self._uploads.popleft()
                uploaded.synchronize()
            yield pinned[: len(part)].numpy()
            part.copy_(pinned[: len(part)], non_blocking=True)
            self._uploads.append((pinned, mark()))
        self._store(block, self._parts(block))

    def copy(self, block: Block, copy_from: Callable[[Tensor, int], None]) -> None:
        """Fill a block from device memory. `copy_from` gets the target, and the block's offset in its shard."""
        copy_from(self._block.data[: block.size], block.offset)
        self._store(block, self._parts(block))

    def checksum_kind(self, shard: int) -> str:
        return "device_checksum" if "device_checksum" in self.shards[shard] else "checksum"

    def _patch_in_thread(self, block: Block, delta: Delta) -> tuple[np.ndarray, np.ndarray]:
        return decode_delta(delta, block.length, block.width)

    def _finish_patch(self, block: Block, result: tuple[np.ndarray, np.ndarray]) -> None:
        parts, (indices, steps) = self._parts(block), result
        torch._foreach_copy_(parts, [self._old[name][start:stop] for name, start, stop in block.pieces])
        if len(indices):
            self._bits(block).index_add_(0, upload(indices, self._device), upload(steps, self._device))
        self._store(block, parts)

    def _bits(self, block: Block) -> Tensor:
        return self._block.data[: block.size].view(INTEGERS[block.width])

    def _parts(self, block: Block) -> tuple[Tensor, ...]:
        return self._bits(block).split_with_sizes([stop - start for _, start, stop in block.pieces])

    def _store(self, block: Block, parts: tuple[Tensor, ...]) -> None:
        torch._foreach_copy_([self._new[name][start:stop] for name, start, stop in block.pieces], parts)
        if self.checksum_kind(block.shard) == "device_checksum":
            self._digests[block.shard, block.number] = self._block.digest(block.size)
        else:  # the rank has no copy on a GPU, so only its file's checksum is known
            on_host = Download(self._block.data[: block.size]).wait()
            self._digests[block.shard, block.number] = Checksum(on_host.numpy().data).digest()

    def _as_bytes(self, shard: int, digests: list[Any]) -> list[bytes]:
        return download_digests(digests) if self.checksum_kind(shard) == "device_checksum" else digests
