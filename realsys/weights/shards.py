"""How a version is cut up: into a shard for each rank of the trainer, and each shard into blocks.

A shard has some rows of every tensor, split along dimension 0 as FSDP splits them. Its bytes are those rows, in the
order of a file. A block is a range of those bytes, and is the unit of deltas and checksums. Both ends work all this out
from the tensors' shapes and the number of shards, so every element is in exactly one block.
"""

import functools
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from realsys.models.dither import rounded
from realsys.models.tensor_file import header, in_order
from realsys.weights.checksum import Checksum
from realsys.weights.serialization import Weights, device_of

BLOCK_BYTES = 32 << 20  # large, so that a request and some kernel launches cost little beside a block's bytes
CHUNK_BYTES = 2 << 20  # the host works on this much at a time, which it can hash while it is in the processor's cache

INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}

Piece = tuple[str, int, int]  # a tensor's name, and a range of the whole tensor's flattened elements


class Block(NamedTuple):
    shard: int
    number: int  # within the shard
    offset: int  # in bytes, within the shard
    length: int  # in elements
    width: int  # the bytes of an element
    pieces: list[Piece]

    @property
    def size(self) -> int:
        return self.length * self.width

    def chunks(self) -> Iterator[Piece]:
        """The pieces, cut to at most CHUNK_BYTES each."""
        most = CHUNK_BYTES // self.width
        for name, start, stop in self.pieces:
            for first in range(start, stop, most):
                yield name, first, min(first + most, stop)


class ShardLayout:
    """The blocks of `count` shards of tensors with the names, shapes and dtypes of `like`."""

    def __init__(self, like: Weights, count: int) -> None:
        self.like = {name: torch.empty(each.shape, dtype=each.dtype, device="meta") for name, each in in_order(like)}
        self.count, self.header = count, header(like)
        self._digest = Checksum(self.header).digest()
        self._sizes = [(name, _row_count(each), each.numel(), each.itemsize) for name, each in self.like.items()]
        self.blocks = functools.cache(self._blocks)

    def shard_like(self, shard: int) -> dict[str, Tensor]:
        return {name: self.rows_of(tensor, shard) for name, tensor in self.like.items()}

    def rows_of(self, whole: Tensor, shard: int) -> Tensor:
        """A scalar is in the first shard. The last shards have no rows of a tensor with few."""
        if not whole.ndim:
            return whole.reshape(1)[:0] if shard else whole
        each = -(-len(whole) // self.count)
        return whole[shard * each : (shard + 1) * each]

    def pieces(self, shard: int) -> Iterator[tuple[Piece, int]]:
        """The shard's range of each tensor of which it has rows, with the tensor's element size."""
        for name, rows, elements, width in self._sizes:
            each = -(-rows // self.count) * (elements // max(rows, 1))
            if shard * each < elements:
                yield (name, shard * each, min((shard + 1) * each, elements)), width

    def checksum(self, shard: int, digests: list[bytes]) -> str:
        """A shard's checksum, from its blocks' digests. It covers the model's names, shapes and dtypes too."""
        return Checksum(b"".join([self._digest, f"{shard}/{self.count}".encode(), *digests])).hexdigest()

    def _blocks(self, shard: int) -> list[Block]:
        groups: list[tuple[int, list[Piece]]] = []
        room = 0
        for (name, start, stop), width in self.pieces(shard):
            while start < stop:
                if not room or groups[-1][0] != width:
                    groups.append((width, []))
                    room = BLOCK_BYTES // width
                taken = min(room, stop - start)
                groups[-1][1].append((name, start, start + taken))
                start, room = start + taken, room - taken
        blocks, offset = list[Block](), 0
        for width, pieces in groups:
            length = sum(stop - start for _, start, stop in pieces)
            blocks.append(Block(shard, len(blocks), offset, length, width, pieces))
            offset += length * width
        return blocks


class LocalShard:
    """A rank's shard of the weights `like`. By default `tensors` are the weights, and it is their only shard.

    Each of `tensors` is either the shard's rows or the whole tensor. It is cast to its dtype in `like` as it is read.
    """

    def __init__(self, tensors: Weights, like: Weights | None = None, index: int = 0, count: int = 1) -> None:
        self.layout, self.index, self.device = ShardLayout(like or tensors, count), index, device_of(tensors)
        self.like, self.blocks = self.layout.shard_like(index), self.layout.blocks(index)
        self._rows: dict[str, tuple[Tensor, int]] = {}  # flattened, with their position in the whole tensor
        for (name, start, stop), _ in self.layout.pieces(index):
            rows = tensors[name].detach()
            if rows.shape == self.layout.like[name].shape:
                rows = self.layout.rows_of(rows, index)
            if rows.numel() != stop - start:
                raise ValueError(f"shard {index} of {name} is {list(rows.shape)}, not {list(self.like[name].shape)}")
            self._rows[name] = rows, start

    def read(self, piece: Piece) -> Tensor:
        """The piece in the version's dtype. It is a view if it needs no cast."""
        name, start, stop = piece
        rows, first = self._rows[name]
        return rounded(rows.reshape(-1)[start - first : stop - first], self.like[name].dtype, start)


def bits_of(tensor: Tensor) -> Tensor:
    """The flattened elements as integers. It is a view if the tensor is contiguous."""
    return tensor.detach().contiguous().view(-1).view(INTEGERS[tensor.itemsize])


def _row_count(tensor: Tensor) -> int:
    return len(tensor) if tensor.ndim else 1
