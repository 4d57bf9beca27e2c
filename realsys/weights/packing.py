"""How vLLM packs a list of tensors into byte buffers, each of which is one broadcast.

Sender and receiver each work the layout out from the tensors' sizes. It changed in vLLM 0.35, and nothing on the wire
says which one a sender uses.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from realsys.weights.transports.process_group import Spec

BUFFER_BYTES = 1 << 30  # vLLM's default, which TRL uses
ALIGNED_SINCE = (0, 35)
_ALIGNMENT = 16


class PackedPart(NamedTuple):
    """Bytes `start` to `end` of tensor number `tensor`, which lie at `offset` in their buffer."""

    tensor: int
    start: int
    end: int
    offset: int


PackedLayout = list[list[PackedPart]]  # the pieces of each buffer. Empty tensors have none


def aligned_layout(sizes: Sequence[int], limit: int) -> PackedLayout:
    """From 0.35 on: one stream in which each tensor starts at a multiple of 16 bytes, cut every `limit` bytes."""
    capacity, position, buffers = limit - limit % _ALIGNMENT, 0, dict[int, list[PackedPart]]()
    for tensor, size in enumerate(sizes):
        start = 0
        while start < size:
            number, offset = divmod(position + start, capacity)
            end = min(size, start + capacity - offset)
            buffers.setdefault(number, []).append(PackedPart(tensor, start, end, offset))
            start = end
        position += size + -size % _ALIGNMENT
    return list(buffers.values())


def unaligned_layout(sizes: Sequence[int], limit: int) -> PackedLayout:
    """Before 0.35: whole tensors without gaps. A buffer ends with the tensor that takes it over `limit`."""
    buffers, used = PackedLayout([[]]), 0
    for tensor, size in enumerate(sizes):
        if size:
            buffers[-1].append(PackedPart(tensor, 0, size, used))
        if (used := used + size) > limit:
            buffers.append([])
            used = 0
    return [pieces for pieces in buffers if pieces]


def unpack(
    specs: Sequence[Spec], layout: PackedLayout, receive: Callable[[int], Tensor]
) -> Iterator[dict[str, Tensor]]:
    """For each buffer, the tensors that it completes. `receive` returns the next buffer, given its size in bytes."""
    growing: dict[int, Tensor] = {}
    for pieces in layout:
        last, complete = pieces[-1], {}
        buffer = receive(last.offset + last.end - last.start)
        for tensor, start, end, offset in pieces:
            spec = specs[tensor]
            if not start:
                growing[tensor] = buffer.new_empty(spec.size)
            growing[tensor][start:end].copy_(buffer[offset : offset + end - start])
            if end == spec.size:
                complete[spec.name] = growing.pop(tensor).view(spec.dtype).view(spec.shape)
        del buffer
        yield complete
    yield {spec.name: torch.empty(spec.shape, dtype=spec.dtype) for spec in specs if not spec.size}
