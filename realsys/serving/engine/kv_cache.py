"""Keys and values of all sequences, in one preallocated tensor of blocks."""

import math
from array import array
from collections.abc import Iterable

import numpy as np
import torch
from torch import Tensor

from realsys.models.attention import KVShape
from realsys.models.cpu import LANES, kernels_for
from realsys.models.cuda.paged_attention import kernel_works
from realsys.models.cuda.transfer import upload
from realsys.serving.engine.buffers import Buffer

BLOCK = 16  # tokens


def blocks_for(tokens: int) -> int:
    return -(-tokens // BLOCK)


def bytes_per_token(shape: KVShape, dtype: torch.dtype) -> int:
    return 2 * math.prod(shape) * dtype.itemsize


class KVCache:
    """Blocks are reference-counted, so that sequences can share a prompt's blocks.

    With `fixed_address`, the cache keeps its address across `offload` and `reload`.
    """

    def __init__(
        self,
        shape: KVShape,
        query_heads: int,
        blocks: int,
        dtype: torch.dtype,
        device: torch.device,
        fixed_address: bool = False,
    ) -> None:
        self.query_heads, self.device, self._dtype = query_heads, device, dtype
        self._shape = shape.layers, blocks, shape.heads, 2, BLOCK, shape.size
        self.cuda_kernel = device.type == "cuda" and kernel_works(query_heads, self._shape[2:], dtype, device)
        self._buffer = Buffer(blocks * BLOCK * bytes_per_token(shape, dtype), device, fixed_address)
        self._view_buffer()
        sizes = {"BLOCK": BLOCK, "HEADS": shape.heads, "GROUP": query_heads // shape.heads, "SIZE": shape.size}
        self.cpu_kernel = None if shape.size % LANES else kernels_for("pages", self._data, **sizes)
        self._parts = torch.arange(2 * shape.heads, device=device)  # a block has keys and values for each head
        self._free = list(reversed(range(blocks)))  # a stack: on a CPU, blocks never used take no memory
        self._ref_counts = [0] * blocks
        self._arrays: dict[int, tuple[list[int], array[int]]] = {}  # by the id of a table, which the entry keeps alive

    def offload(self) -> None:
        """Free the memory. Blocks stay allocated to their sequences, but their contents are lost."""
        del self._data, self.layers
        self._buffer.offload()

    def reload(self) -> None:
        self._buffer.reload()
        self._view_buffer()

    def _view_buffer(self) -> None:
        self._data: Tensor = self._buffer.data.view(self._dtype).view(self._shape)
        self.layers: tuple[Tensor, ...] = self._data.unbind()

    @property
    def free(self) -> int:
        return len(self._free)

    def allocate(self, count: int) -> list[int]:
        blocks = self.share([self._free.pop() for _ in range(count)])
        self.clear(blocks)
        return blocks

    def clear(self, blocks: list[int]) -> None:
        """Zero blocks if there is no kernel: torch's attention reads whole blocks, and a mask does not hide a NaN."""
        if not self.cpu_kernel and not self.cuda_kernel:
            self._data.index_fill_(1, upload(blocks, self.device, torch.long), 0)

    def share(self, blocks: list[int]) -> list[int]:
        for block in blocks:
            self._ref_counts[block] += 1
        return list(blocks)

    def release(self, blocks: Iterable[int]) -> None:
        ref_counts, free = self._ref_counts, self._free
        for block in blocks:
            ref_counts[block] -= 1
            if not ref_counts[block]:
                free.append(block)

    def copy(self, source: int, target: int) -> None:
        self._data[:, target] = self._data[:, source]

    def targets(self, blocks: Tensor, positions: Tensor) -> Tensor:
        """The flat cache indices for `write`, from each token's block and its position in its sequence."""
        firsts = blocks * (len(self._parts) * BLOCK) + positions % BLOCK
        return (firsts[:, None] + self._parts * BLOCK).flatten()

    def write(self, layer: Tensor, targets: Tensor, k: Tensor, v: Tensor) -> None:
        layer.flatten(0, 3).index_copy_(0, targets, torch.stack((k, v), 2).flatten(0, 2))

    def as_arrays(self, tables: list[list[int]]) -> "list[array[int]]":
        """A pass's block tables as int64. A table only grows, so only the blocks since the last pass are converted."""
        self._arrays = {id(table): self._arrays.get(id(table)) or (table, array("q")) for table in tables}
        for table, converted in self._arrays.values():
            converted.extend(table[len(converted) :])
        return [self._arrays[id(table)][1] for table in tables]

    def pages(self, tables: list[list[int]] | np.ndarray) -> Tensor:
        """The page indices for `read`, from block tables of equal length."""
        firsts = upload(tables, self.device) * len(self._parts)
        return (firsts[None, :, None, :] + self._parts.view(-1, 2).T[:, None, :, None]).contiguous()

    def read(self, layer: Tensor, pages: Tensor) -> Tensor:
        """A copy, as [keys and values, tables, heads, tokens, head size]."""
        return layer.flatten(0, 2).index_select(0, pages.flatten()).view(*pages.shape[:3], -1, layer.shape[-1])
