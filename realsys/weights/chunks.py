"""Splits a version's tensors into chunks in host memory, and assembles new tensors from chunks.

A chunk is part of one tensor, with the elements' bits as unsigned integers. For a GPU, call these on its side stream.
"""

import collections
from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from realsys.models.cuda.streams import mark
from realsys.models.cuda.transfer import Download
from realsys.protocol import Version
from realsys.weights.checksum import Checksum, device_checksum
from realsys.weights.serialization import Weights, device_of, empty_on_host, flat_size, header, in_order, views

CHUNK_BYTES = 2 << 20  # small enough to be hashed while it is still in the processor's cache
_COPIES_IN_FLIGHT = 4


def chunk_sizes(weights: Weights) -> Iterator[tuple[int, int]]:
    """For each chunk, its size and its element size, in bytes."""
    for _, tensor in in_order(weights):
        for start in range(0, tensor.nbytes, CHUNK_BYTES):
            yield min(CHUNK_BYTES, tensor.nbytes - start), tensor.itemsize


def read_chunks(weights: Weights) -> Iterator[np.ndarray]:
    """Yield the chunks in order.

    Chunks of contiguous CPU tensors are views. From a GPU, the next few are copied while the caller works on one.
    """
    queued = collections.deque[tuple[Download, int]]()
    for part, width in _parts(weights):
        queued.append((Download(part), width))
        if len(queued) == _COPIES_IN_FLIGHT or not part.is_cuda:
            download, width = queued.popleft()
            yield _bits(download.wait(), width)
    for download, width in queued:
        yield _bits(download.wait(), width)


class Assembler:
    """Allocates `tensors` with the shapes, dtypes and device of `like`, and fills them a chunk at a time."""

    def __init__(self, like: Weights) -> None:
        self.header, device = header(like), device_of(like)
        self._flat = torch.zeros(flat_size(like), dtype=torch.uint8, device=device) if device.type == "cuda" else None
        self.tensors = empty_on_host(like) if self._flat is None else views(self._flat, like)

    def chunks(self) -> Iterator[np.ndarray]:
        """Yield empty chunks.

        The caller fills each before taking the next. A second call starts from the first again.
        """
        self._checksum = Checksum(self.header)
        for chunk in read_chunks(self.tensors) if self._flat is None else self._through_pinned_memory():
            yield chunk
            self._checksum.update(chunk.data)

    def keep(self, chunk: np.ndarray) -> np.ndarray:
        """A filled chunk that the caller may keep. For a GPU it is a copy, since the pinned buffers are reused."""
        return chunk if self._flat is None else chunk.copy()

    def matches(self, version: Version) -> bool:
        """Whether the chunks have the trainer's checksum, and the GPU's copy its device checksum, if it gave one."""
        if self._checksum.hexdigest() != version["checksums"]:
            return False
        if self._flat is None or "device_checksum" not in version:
            return True
        return device_checksum(self.header, self._flat) == version["device_checksum"]

    def _through_pinned_memory(self) -> Iterator[np.ndarray]:
        uploads = collections.deque[tuple[Tensor, torch.cuda.Event]]()
        for part, width in _parts(self.tensors):
            if len(uploads) < _COPIES_IN_FLIGHT:
                pinned = torch.empty(CHUNK_BYTES, dtype=torch.uint8, device="cpu", pin_memory=True)
            else:
                pinned, uploaded = uploads.popleft()
                uploaded.synchronize()
            yield _bits(pinned[: len(part)], width)
            part.copy_(pinned[: len(part)], non_blocking=True)
            uploads.append((pinned, mark()))


def _parts(weights: Weights) -> Iterator[tuple[Tensor, int]]:
    for _, tensor in in_order(weights):
        data = tensor.detach().contiguous().view(-1).view(torch.uint8)
        for start in range(0, len(data), CHUNK_BYTES):
            yield data[start : start + CHUNK_BYTES], tensor.itemsize


def _bits(data: Tensor, width: int) -> np.ndarray:
    return data.numpy().view(f"u{width}")
