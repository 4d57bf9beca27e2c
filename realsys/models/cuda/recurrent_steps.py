"""Launches the kernels of `recurrent_kernels.py`. They are torch operators, so that they show in traces."""

from typing import Any

import torch
from torch import Tensor


def convolve_options(channels: int, width: int) -> dict[str, Any]:
    return {"CHANNELS": channels, "WIDTH": width, "TILE": 512, "num_warps": 4}


def scan_options(state_shape: tuple[int, ...], key_heads: int, decays: int, delta_rule: bool) -> dict[str, Any]:
    """The compile-time arguments of `scan_step`. A program holds 4,096 numbers of the state in registers."""
    heads, keys, values = state_shape
    padded = 1 << (keys - 1).bit_length()
    sizes = {"HEADS": heads, "GROUP": heads // key_heads, "KEYS": keys, "PADDED_KEYS": padded, "VALUES": values}
    return sizes | {"DECAYS": decays, "DELTA_RULE": delta_rule, "TILE": min(64, max(8, 4096 // padded)), "num_warps": 4}


def launch_convolve(out: Tensor, states: Tensor, slots: Tensor, x: Tensor, weight: Tensor) -> None:
    from realsys.models.cuda.recurrent_kernels import convolve_step

    options = convolve_options(*weight.shape)
    grid = len(x), -(-len(weight) // options["TILE"])
    convolve_step[grid](x, weight, out, states, slots, states.stride(0), **options)


def launch_scan(
    out: Tensor,
    states: Tensor,
    slots: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    log_decay: Tensor,
    rate: Tensor,
    delta_rule: bool,
) -> None:
    from realsys.models.cuda.recurrent_kernels import scan_step

    options = scan_options(states.shape[1:], k.shape[1], log_decay.numel() // rate.numel(), delta_rule)
    grid = *v.shape[:2], -(-v.shape[2] // options["TILE"])
    scan_step[grid](q, k, v, log_decay, rate, out, states, slots, states.stride(0), **options)


torch.library.custom_op("realsys::convolve_step", launch_convolve, mutates_args=("out", "states"))
torch.library.custom_op("realsys::scan_step", launch_scan, mutates_args=("out", "states"))
