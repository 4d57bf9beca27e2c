"""Rounds float32 master weights to bfloat16 without bias.

An RL step moves a weight by about a hundredth of the gap between two bfloat16 numbers, and a pretrained weight starts
exactly on one. Rounded to the nearest, most weights would not change for dozens of steps, and the model that samples
would lag behind the master weights. So each element has a threshold of its own, spread evenly over the gap: of the
weights that have moved a tenth of the way, a tenth change.

A threshold depends only on the element's index. So a weight changes only when it crosses its threshold, which keeps
deltas small, and all ranks, resumes and replays agree.
"""

import functools

import torch
from torch import Tensor

_PERIOD = 4099  # a prime, so that no two nearby rows of a matrix have the same thresholds
_STRIDE = 2533  # _PERIOD over the golden ratio, which spreads any run of thresholds evenly
_PERIODS_AT_ONCE = {"cpu": 16, "cuda": 256}  # the temporary stays in a core's cache, or takes 4 MB


def rounded(master: Tensor, dtype: torch.dtype, first: int = 0) -> Tensor:
    """`master` in `dtype`. `first` is the index of its first element in the flattened whole tensor."""
    if master.dtype is dtype:
        return master
    round_into(out := torch.empty(master.shape, dtype=dtype, device=master.device), master, first)
    return out


def round_into(out: Tensor, master: Tensor, first: int = 0) -> None:
    """A value that bfloat16 holds exactly is unchanged. `out` must be contiguous."""
    if (master.dtype, out.dtype) != (torch.float32, torch.bfloat16):
        out.copy_(master)
        return
    bits, targets = master.detach().reshape(-1).view(torch.int32), out.detach().view(-1).view(torch.int16)
    offsets = _offsets(master.device)[first % _PERIOD :]
    size = _PERIOD * _PERIODS_AT_ONCE[master.device.type]
    for part, target in zip(bits.split(size), targets.split(size), strict=True):
        # bfloat16 is the upper half of float32, so this rounds away from 0 where the lower half overflows.
        target.copy_((part + offsets[: len(part)]).view(torch.int16)[1::2])


@functools.cache
def _offsets(device: torch.device) -> Tensor:
    period = torch.arange(_PERIOD, dtype=torch.int32, device=device) * _STRIDE % _PERIOD * 65536 // _PERIOD
    return period.repeat(_PERIODS_AT_ONCE[device.type] + 1)
