"""Keys and values of all sequences, in one preallocated buffer of blocks."""

import collections
from array import array
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from realsys.models.attention import KVShape
from realsys.models.attention_options import AttentionShape
from realsys.models.cpu import LANES, Kernels, kernels_for
from realsys.models.cuda.paged_attention import kernel_works
from realsys.models.cuda.transfer import upload
from realsys.serving.engine.buffers import Buffer
from realsys.serving.engine.routing_cache import RoutingCache

BLOCK = 16  # tokens


def blocks_for(tokens: int) -> int:
    return -(-tokens // BLOCK)


def bytes_per_token(shape: KVShape, dtype: torch.dtype) -> int:
    own = (layer for index, layer in shape.layers.items() if index not in shape.shared)
    return sum(layer.kv_heads * layer.width for layer in own) * dtype.itemsize


class CachedLayer(NamedTuple):
    shape: AttentionShape
    pages: Tensor  # [blocks, KV heads, BLOCK, width]

    def write(self, targets: "Targets", k: Tensor, v: Tensor) -> None:
        rows = self.shape.join(k, v).flatten(0, 1)
        self.pages.flatten(0, 2).index_copy_(0, targets.rows(self.shape.kv_heads), rows)

    def read(self, sources: "Sources") -> tuple[Tensor, Tensor]:
        """Copies of the keys and of the values, as [tables, heads, tokens, head size]."""
        pages = sources.pages(self.shape.kv_heads)
        rows = self.pages.flatten(0, 1).index_select(0, pages.flatten())
        return self.shape.split(rows.view(*pages.shape[:2], -1, self.shape.width))

    def read_sequence(self, table: list[int] | Tensor, length: int) -> tuple[Tensor, Tensor]:
        """Copies of a sequence's first keys and values, as [tokens, heads, head size]."""
        blocks = upload(table[: blocks_for(length)], self.pages.device, torch.long)
        return self.shape.split(self.pages.index_select(0, blocks).transpose(1, 2).flatten(0, 1)[:length])


class Targets:
    """Where a pass writes, from each token's block and its position in its sequence. All layers share the indices."""

    def __init__(self, blocks: Tensor, positions: Tensor) -> None:
        self._blocks, self._offsets = blocks, positions % BLOCK
        self._rows: dict[int, Tensor] = {}

    def rows(self, heads: int) -> Tensor:
        if heads not in self._rows:
            pages = self._blocks[:, None] * heads + torch.arange(heads, device=self._blocks.device)
            self._rows[heads] = (pages * BLOCK + self._offsets[:, None]).flatten()
        return self._rows[heads]


class Sources:
    """What a pass reads, from block tables of equal length. All layers share the indices."""

    def __init__(self, tables: list[list[int]] | np.ndarray, device: torch.device) -> None:
        self._tables = upload(tables, device)
        self._pages: dict[int, Tensor] = {}

    def pages(self, heads: int) -> Tensor:
        """[tables, heads, blocks]"""
        if heads not in self._pages:
            each_head = torch.arange(heads, device=self._tables.device)[:, None]
            self._pages[heads] = self._tables[:, None] * heads + each_head
        return self._pages[heads]


class KVCache:
    """Blocks are reference-counted, so that sequences can share a prompt's blocks. A block has a page in each layer.

    With `fixed_address`, the cache keeps its address across `offload` and `reload`.
    """

    def __init__(
        self, shape: KVShape, blocks: int, dtype: torch.dtype, device: torch.device, fixed_address: bool = False
    ) -> None:
        self.shape, self.device, self.dtype, self._blocks = shape, device, dtype, blocks
        kinds = list(dict.fromkeys(shape.layers.values()))
        self.cuda_kernel = device.type == "cuda" and all(kernel_works(each, BLOCK, dtype, device) for each in kinds)
        self._buffer = Buffer(blocks * BLOCK * bytes_per_token(shape, dtype), device, fixed_address)
        self._view_buffer()
        self.routing = RoutingCache(blocks, BLOCK, device)
        self.cpu_kernels = _cpu_kernels(kinds, self._buffer.data.view(dtype))
        self._free = list(reversed(range(blocks)))  # a stack: on a CPU, blocks never used take no memory
        self._ref_counts = [0] * blocks
        self._arrays: dict[int, tuple[list[int], array[int]]] = {}  # by the id of a table, which the entry keeps alive

    def offload(self) -> None:
        """Free the memory. Blocks stay allocated to their sequences, but their contents are lost."""
        del self._stacks, self.layers
        self._buffer.offload()

    def reload(self) -> None:
        self._buffer.reload()
        self._view_buffer()

    def _view_buffer(self) -> None:
        """Layers with pages of one shape are stacked, so that one operation copies or clears a block in all."""
        alike = collections.defaultdict(list)
        for index, layer in self.shape.layers.items():
            if index not in self.shape.shared:
                alike[layer.kv_heads, BLOCK, layer.width].append(index)
        self._stacks: list[Tensor] = []
        data, pages = self._buffer.data.view(self.dtype), dict[int, Tensor]()
        for page, indices in alike.items():
            size = torch.Size((len(indices), self._blocks, *page))
            self._stacks.append(data[: size.numel()].view(size))
            pages.update(zip(indices, self._stacks[-1].unbind(), strict=True))
            data = data[size.numel() :]
        self.layers: dict[int, CachedLayer] = {
            index: CachedLayer(layer, pages[self.shape.shared.get(index, index)])
            for index, layer in self.shape.layers.items()
        }

    @property
    def free(self) -> int:
        return len(self._free)

    def allocate(self, count: int) -> list[int]:
        blocks = self.share([self._free.pop() for _ in range(count)])
        self.clear(blocks)
        return blocks

    def clear(self, blocks: list[int]) -> None:
        """Zero blocks if there is no kernel: torch's attention reads whole blocks, and a mask does not hide a NaN."""
        if not self.cpu_kernels and not self.cuda_kernel:
            for stack in self._stacks:
                stack.index_fill_(1, upload(blocks, self.device, torch.long), 0)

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
        for stack in self._stacks:
            stack[:, target] = stack[:, source]
        self.routing.copy(source, target)

    def as_arrays(self, tables: list[list[int]]) -> "list[array[int]]":
        """A pass's block tables as int64. A table only grows, so only the blocks since the last pass are converted."""
        self._arrays = {id(table): self._arrays.get(id(table)) or (table, array("q")) for table in tables}
        for table, converted in self._arrays.values():
            converted.extend(table[len(converted) :])
        return [self._arrays[id(table)][1] for table in tables]


def _cpu_kernels(kinds: list[AttentionShape], like: Tensor) -> dict[AttentionShape, Kernels]:
    """pages.c for every kind of layer, or for none."""
    if any(each.key_size % LANES or each.value_size % LANES for each in kinds):
        return {}
    kernels = {}
    for each in kinds:
        sizes = {"KEY_SIZE": each.key_size, "VALUE_SIZE": each.value_size, "WIDTH": each.width}
        if not (kernel := kernels_for("pages", like, BLOCK=BLOCK, HEADS=each.kv_heads, GROUP=each.group, **sizes)):
            return {}
        kernels[each] = kernel
    return kernels
