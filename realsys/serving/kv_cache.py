"""Keys and values of all sequences, in one preallocated tensor of blocks."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from realsys.models.attention import KVShape, causal_attention

BLOCK = 16  # tokens


def blocks_for(tokens: int) -> int:
    return -(-tokens // BLOCK)


def bytes_per_token(shape: KVShape, dtype: torch.dtype) -> int:
    return 2 * math.prod(shape) * dtype.itemsize


class KVCache:
    """Blocks are counted by reference, so that sequences can share a prompt's."""

    def __init__(self, shape: KVShape, blocks: int, dtype: torch.dtype, device: torch.device) -> None:
        self.data = torch.empty(shape.layers, blocks, BLOCK, 2, shape.heads, shape.size, dtype=dtype, device=device)
        self._free = list(reversed(range(blocks)))  # a stack: on a CPU, blocks never used take no memory
        self._users = [0] * blocks

    @property
    def free(self) -> int:
        return len(self._free)

    def allocate(self, count: int) -> list[int]:
        blocks = self.share([self._free.pop() for _ in range(count)])
        self.data[:, blocks] = 0  # attention reads whole blocks, and a mask does not hide a NaN
        return blocks

    def share(self, blocks: list[int]) -> list[int]:
        for block in blocks:
            self._users[block] += 1
        return list(blocks)

    def release(self, blocks: list[int]) -> None:
        for block in blocks:
            self._users[block] -= 1
            if not self._users[block]:
                self._free.append(block)

    def copy(self, sources: list[int], targets: list[int]) -> None:
        self.data[:, targets] = self.data[:, sources]


Placed = tuple[list[int], int]  # a sequence's block table, and its length with the tokens of this pass
Prefill = tuple[list[int], int, int]  # a block table, the tokens that are in it already, and the prompt's length


class PagedLayout:
    """One pass: a token for each sequence that is decoding, shortest first, and then the uncached ends of prompts."""

    def __init__(self, cache: KVCache, decoding: list[Placed], prompts: list[Prefill]) -> None:
        self._data = cache.data
        places = [(table, length - 1) for table, length in decoding]
        places += [(table, position) for table, start, end in prompts for position in range(start, end)]
        self.positions = [position for _, position in places]
        slots = [table[position // BLOCK] * BLOCK + position % BLOCK for table, position in places]
        self._slots = torch.tensor(slots, device=cache.data.device)
        self._buckets = [_Bucket(members, cache.data) for members in _of_similar_length(decoding)]
        self._sizes = [bucket.size for bucket in self._buckets] + [end - start for _, start, end in prompts]
        self._cached = [
            torch.tensor(table[: start // BLOCK], device=cache.data.device) if start else None
            for table, start, _ in prompts
        ]

    def attend(self, layer: int, q: Tensor, k: Tensor, v: Tensor, scale: float | None, window: int | None) -> Tensor:
        blocks = self._data[layer]
        blocks.flatten(0, 1).index_copy_(0, self._slots, torch.stack((k, v), 1))
        parts = list(zip(*(x.split(self._sizes) for x in (q, k, v)), strict=True))
        out = [
            bucket.attend(blocks, part[0], scale, window) for bucket, part in zip(self._buckets, parts, strict=False)
        ]
        for cached, (q, k, v) in zip(self._cached, parts[len(out) :], strict=True):
            if cached is not None:
                keys, values = blocks.index_select(0, cached).flatten(0, 1).unbind(1)
                k, v = torch.cat([keys, k]), torch.cat([values, v])
            out.append(causal_attention(q, k, v, scale, window))
        return out[0] if len(out) == 1 else torch.cat(out)


class _Bucket:
    """Decoding sequences that are padded to one length."""

    def __init__(self, members: list[Placed], like: Tensor) -> None:
        self.size, self._dtype = len(members), like.dtype
        width = blocks_for(members[-1][1])
        tables = [(table + table[:1] * width)[:width] for table, _ in members]
        self._blocks = torch.tensor(tables, device=like.device).flatten()
        lengths = torch.tensor([length for _, length in members], device=like.device)
        self._age = lengths[:, None, None, None] - 1 - torch.arange(width * BLOCK, device=like.device)
        self._masks: dict[int | None, Tensor] = {}

    def attend(self, blocks: Tensor, q: Tensor, scale: float | None, window: int | None) -> Tensor:
        if window not in self._masks:
            hidden = (self._age < 0) | (self._age >= window) if window else self._age < 0
            self._masks[window] = torch.zeros_like(hidden, dtype=self._dtype).masked_fill_(hidden, -math.inf)
        gathered = blocks.index_select(0, self._blocks).view(self.size, -1, *blocks.shape[2:])
        k, v = gathered.permute(2, 0, 3, 1, 4)
        # The query heads that share a key head stand in for query positions, so keys are read once for all of them.
        folded = q.reshape(self.size, k.shape[1], -1, q.shape[2])
        return F.scaled_dot_product_attention(folded, k, v, self._masks[window], scale=scale).reshape(q.shape)


def _of_similar_length(decoding: list[Placed]) -> list[list[Placed]]:
    buckets: list[list[Placed]] = []
    for member in decoding:
        if not buckets or member[1] > 1.25 * buckets[-1][0][1] + 2 * BLOCK:
            buckets.append([])
        buckets[-1].append(member)
    return buckets
