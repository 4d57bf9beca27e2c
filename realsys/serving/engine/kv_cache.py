"""Keys and values of all sequences, in one preallocated tensor of blocks."""

import math
from collections.abc import Iterable

import torch
from torch import Tensor

from realsys.models.attention import KVShape
from realsys.models.kernels import LANES, kernels_for

BLOCK = 16  # tokens


def blocks_for(tokens: int) -> int:
    return -(-tokens // BLOCK)


def bytes_per_token(shape: KVShape, dtype: torch.dtype) -> int:
    return 2 * math.prod(shape) * dtype.itemsize


class KVCache:
    """Blocks are counted by reference, so that sequences can share a prompt's."""

    def __init__(self, shape: KVShape, query_heads: int, blocks: int, dtype: torch.dtype, device: torch.device) -> None:
        self._data = torch.empty(shape.layers, blocks, shape.heads, 2, BLOCK, shape.size, dtype=dtype, device=device)
        self.layers, self.device = self._data.unbind(), device
        sizes = {"BLOCK": BLOCK, "HEADS": shape.heads, "GROUP": query_heads // shape.heads, "SIZE": shape.size}
        self.kernel = None if shape.size % LANES else kernels_for("pages", self._data, **sizes)
        self.query_heads = query_heads
        self._parts = torch.arange(2 * shape.heads, device=device)  # of a block: each head's keys, and its values
        self._free = list(reversed(range(blocks)))  # a stack: on a CPU, blocks never used take no memory
        self._users = [0] * blocks

    @property
    def free(self) -> int:
        return len(self._free)

    def allocate(self, count: int) -> list[int]:
        blocks = self.share([self._free.pop() for _ in range(count)])
        if not self.kernel:  # torch's attention reads whole blocks, and a mask does not hide a NaN
            self.clear(blocks)
        return blocks

    def clear(self, blocks: list[int]) -> None:
        self._data[:, blocks] = 0

    def share(self, blocks: list[int]) -> list[int]:
        for block in blocks:
            self._users[block] += 1
        return list(blocks)

    def release(self, blocks: list[int]) -> None:
        for block in blocks:
            self._users[block] -= 1
            if not self._users[block]:
                self._free.append(block)

    def copy(self, source: int, target: int) -> None:
        self._data[:, target] = self._data[:, source]

    def slots(self, places: Iterable[tuple[list[int], int]]) -> Tensor:
        """For `write`: where tokens go, each given by a block table and its position."""
        rows = [table[position // BLOCK] * len(self._parts) * BLOCK + position % BLOCK for table, position in places]
        return (torch.tensor(rows, device=self.device)[:, None] + self._parts * BLOCK).flatten()

    def write(self, layer: Tensor, slots: Tensor, k: Tensor, v: Tensor) -> None:
        layer.flatten(0, 3).index_copy_(0, slots, torch.stack((k, v), 2).flatten(0, 2))

    def pages(self, tables: list[list[int]]) -> Tensor:
        """For `read`: where the blocks of equally long tables are."""
        firsts = torch.tensor(tables, device=self.device) * len(self._parts)
        return (firsts[None, :, None, :] + self._parts.view(-1, 2).T[:, None, :, None]).contiguous()

    def read(self, layer: Tensor, pages: Tensor) -> Tensor:
        """A copy, as [keys and values, tables, heads, tokens, head size]."""
        return layer.flatten(0, 2).index_select(0, pages.flatten()).view(*pages.shape[:3], -1, layer.shape[-1])
