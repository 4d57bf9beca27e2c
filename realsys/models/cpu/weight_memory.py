"""A pool of host memory for weights: a later version reuses the memory of one that has been freed.

The first write to a fresh page costs up to ten times as much as copying a page of weights. glibc does not keep what
background threads free, even with the settings of `keep_memory`, so every update would pay that for the whole model.
"""

import collections
import contextlib
import math
import mmap
import weakref
from collections.abc import Iterable, Sequence

import numpy as np
import torch
from torch import Tensor

SMALLEST = 1 << 18  # bytes; smaller tensors are left to torch's allocator

# Finalizers run in any thread and at any allocation, so these take no lock: each operation on them is atomic.
_spare = collections.defaultdict[int, list[mmap.mmap]](list)  # by size
_in_use: dict[int, int] = {}  # each block's size, by its address


def empty_weight(shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    """Like `torch.empty` on the CPU. Once it and all its views are gone, its memory is kept for one of the same size.

    So ask only for the sizes that a model has, which come again.
    """
    if (size := math.prod(shape) * dtype.itemsize) < SMALLEST:
        return torch.empty(shape, dtype=dtype, device="cpu")
    try:
        block = _spare[size].pop()
    except IndexError:
        block = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
        with contextlib.suppress(AttributeError, OSError):  # not every system has huge pages
            block.madvise(mmap.MADV_HUGEPAGE)
    owner = np.frombuffer(block, np.uint8)  # the tensor's storage holds the only reference to it
    tensor = torch.frombuffer(owner, dtype=dtype).view(tuple(shape))
    _in_use[tensor.data_ptr()] = size
    weakref.finalize(owner, _keep, block, tensor.data_ptr()).atexit = False
    return tensor


def as_weight(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """`tensor` in `dtype` and in this module's memory. It is copied only if it is not that already."""
    if tensor.is_cpu and tensor.dtype is dtype and _in_use.get(tensor.data_ptr()) == tensor.nbytes:
        return tensor
    return empty_weight(tensor.shape, dtype).copy_(tensor.detach())


def reserve_weights(like: Iterable[Tensor]) -> None:
    """Take the page faults now for one more tensor like each of these."""
    for tensor in [empty_weight(each.shape, each.dtype) for each in like]:
        tensor.zero_()


def release_spare_weights() -> None:
    _spare.clear()


def _keep(block: mmap.mmap, address: int) -> None:
    del _in_use[address]
    _spare[len(block)].append(block)
