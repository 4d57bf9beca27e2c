"""A version as a checkpoint's tensors, which the ranks all-gather from their shards a bucket at a time."""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from realsys.errors import ConfigError
from realsys.models.stored import StoredPart, StoredTensors, stored_parts
from realsys.protocol import Announcement
from realsys.weights.shards import LocalShard, ShardLayout

BUCKET_BYTES = 512 << 20  # unless one tensor is larger
# Newer releases of vLLM align the tensors of a broadcast to this, while SGLang and older ones put them end to end.
# So a broadcast ends after any tensor whose size is no multiple of it, and both layouts are the same.
ALIGNMENT = 16
_all_gather = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor  # renamed in torch 2.13


class BucketEntry(NamedTuple):
    """One of the model's tensors in a bucket. The offsets and sizes are in bytes."""

    name: str
    like: Tensor
    parts: list[StoredPart]
    start: int  # in the bucket
    share_start: int  # in each rank's contribution to the all-gather
    share: int  # of the first rank; the last ones may have less. It is 0 for a buffer, which each rank has whole

    @property
    def is_stored_as_is(self) -> bool:
        """Whether its parts, end to end, are its own bytes. That fails where transformers transposes them."""
        position = 0
        for part in self.parts:
            if part.offset != position or not self.like.as_strided(part.shape, part.strides, 0).is_contiguous():
                return False
            position += math.prod(part.shape)
        return True


class Bucket:
    def __init__(self) -> None:
        self.entries: list[BucketEntry] = []
        self.rearranged: set[str] = set()  # the entries that are not stored as they are
        self.broadcasts: list[tuple[int, int, Announcement]] = []  # each one's range of the bucket
        self.size = self.share = 0

    def add(self, name: str, like: Tensor, parts: list[StoredPart], share: int) -> None:
        self.size = _aligned(self.size)
        self.entries.append(entry := BucketEntry(name, like, parts, self.size, self.share, share))
        self.share += _aligned(share)
        if not entry.is_stored_as_is:
            self.rearranged.add(name)
        for part in parts:
            start, stop, announced = self.broadcasts[-1] if self.broadcasts else (0, -1, None)
            if announced and stop == self.size and (stop - start) % ALIGNMENT == 0:
                self.broadcasts.pop()
            else:
                start, announced = self.size, Announcement(names=[], dtypes=[], shapes=[])
            announced["names"].append(part.name)
            announced["dtypes"].append(str(like.dtype).removeprefix("torch."))
            announced["shapes"].append(list(part.shape))
            self.size += math.prod(part.shape) * like.itemsize
            self.broadcasts.append((start, self.size, announced))


class Buckets:
    """Raises ConfigError if `stored` does not have the model's parameters. `layout` is that of its versions."""

    def __init__(self, model: Any, layout: ShardLayout, stored: StoredTensors) -> None:
        self._count = layout.count
        self._buffers = dict(model.named_buffers())
        head = model.get_output_embeddings()
        uniform = {id(model.get_input_embeddings().weight): 0.01, id(head.weight): 0.01}
        uniform[id(getattr(head, "bias", None))] = 0.0
        self._uniform = {name: uniform[id(each)] for name, each in model.named_parameters() if id(each) in uniform}
        shares = {name: (stop - start) * width for (name, start, stop), width in layout.pieces(0)}
        self.buckets, previous = [Bucket()], ""
        # Stored buffers never change. They are sent since vLLM reloads whole layers, where they may be parameters.
        for name in model.state_dict():
            if (like := layout.like.get(name, self._buffers.get(name))) is None or not like.numel():
                continue  # as a tied head is
            if (parts := stored_parts(model, name, like, stored)) is None:
                if name in layout.like:
                    raise ConfigError(f"the model's files do not store {name} as transformers holds it")
                continue
            size = self.buckets[-1].size
            if size and size + like.nbytes > BUCKET_BYTES and not _load_together(previous, name):
                self.buckets.append(Bucket())
            like = torch.empty(like.shape, dtype=like.dtype, device="meta")
            self.buckets[-1].add(name, like, sorted(parts, key=lambda part: part.offset), shares.get(name, 0))
            previous = name

    @property
    def announcements(self) -> list[Announcement]:
        return [announced for bucket in self.buckets for _, _, announced in bucket.broadcasts]

    def gatherer(self, device: torch.device, fills: bool) -> "Gatherer":
        return Gatherer(self.buckets, self._count, self._buffers, self._uniform, device, fills)


class Gatherer:
    """The memory for one update, all of which is allocated before any rank begins.

    A rank with no server to send to only takes part in the all-gathers, and never `fills` a bucket.
    """

    def __init__(
        self,
        buckets: list[Bucket],
        count: int,
        buffers: dict[str, Tensor],
        uniform: dict[str, float],
        device: torch.device,
        fills: bool,
    ) -> None:
        def room(sizes: Iterator[int]) -> Tensor:
            return torch.empty(max(sizes, default=0), dtype=torch.uint8, device=device)

        self._count, self._buffers, self._uniform = count, buffers, uniform
        self._gathered = room(count * bucket.share for bucket in buckets)
        self._own = room(bucket.share for bucket in buckets) if count > 1 else self._gathered
        filled = buckets if fills else []
        self._filled = [room(bucket.size for bucket in filled[turn::2]) for turn in (0, 1)]
        entries = (entry for bucket in filled for entry in bucket.entries if entry.name in bucket.rearranged)
        self._whole = room(entry.like.nbytes for entry in entries)

    def gather(self, bucket: Bucket, shard: LocalShard) -> None:
        """All ranks call this together, in the thread that runs their other collectives."""
        for entry in bucket.entries:
            each = entry.share // entry.like.itemsize
            start, stop = shard.index * each, min((shard.index + 1) * each, entry.like.numel())
            if start < stop:
                rows = shard.read((entry.name, start, stop))
                self._own[entry.share_start : entry.share_start + rows.nbytes].view(rows.dtype).copy_(rows)
        if self._count > 1 and bucket.share:
            _all_gather(self._gathered[: self._count * bucket.share], self._own[: bucket.share])

    def fill(self, bucket: Bucket, number: int, uniform: bool) -> Tensor:
        """The bucket that was last gathered, in the memory of the bucket two before it.

        With `uniform`, the embeddings and the head are replaced by some that give every token the same probability.
        """
        filled = self._filled[number % 2]
        shares = self._gathered[: self._count * bucket.share].view(self._count, bucket.share)
        for entry in bucket.entries:
            size, dtype = entry.like.nbytes, entry.like.dtype
            target = filled[entry.start : entry.start + size]
            whole = self._whole[:size] if entry.name in bucket.rearranged else target
            if uniform and entry.name in self._uniform:
                whole.view(dtype).fill_(self._uniform[entry.name])
            elif entry.share:
                _concatenate(shares[:, entry.share_start : entry.share_start + entry.share], whole)
            else:
                whole.view(dtype).copy_(self._buffers[entry.name].reshape(-1))
            if entry.name in bucket.rearranged:
                targets = target.view(dtype).split_with_sizes([math.prod(part.shape) for part in entry.parts])
                for part, into in zip(entry.parts, targets, strict=True):
                    into.view(part.shape).copy_(whole.view(dtype).as_strided(part.shape, part.strides, part.offset))
        return filled


def _concatenate(shares: Tensor, whole: Tensor) -> None:
    """Copy the rows of `shares` end to end, until `whole` is full."""
    width = shares.shape[1]
    full, rest = divmod(len(whole), width)
    whole[: full * width].view(full, width).copy_(shares[:full])
    if rest:
        whole[full * width :].copy_(shares[full, :rest])


def _load_together(first: str, second: str) -> bool:
    """Before 1.0, SGLang silently drops latent attention's two down-projections unless they come in one call."""
    layer, attention, _ = first.partition(".self_attn.")
    return bool(attention) and second.startswith(layer + attention)


def _aligned(size: int) -> int:
    return size + -size % ALIGNMENT
