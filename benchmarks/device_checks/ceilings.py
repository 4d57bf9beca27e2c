"""What this card reaches on a plain copy and on a plain matrix product. The targets are shares of these."""

import statistics
from collections.abc import Callable

import torch

from device_checks.figures import record_speed
from device_checks.workload import DEVICE, DTYPE, ON_CARD, seconds


def copy_bandwidth() -> float:
    """In bytes a second, read and written together."""
    source, target = torch.ones(2, 1 << (30 if ON_CARD else 10), dtype=DTYPE, device=DEVICE)
    rate = 2 * source.nbytes / _seconds_each(lambda: target.copy_(source))
    record_speed("copy bandwidth", rate / 1e12, "TB/s")
    return rate


def matrix_rate() -> float:
    """In FLOP a second, on random numbers: on zeros a card draws less power, and clocks higher."""
    size = 8192 if ON_CARD else 64
    a, b, out = torch.randn(3, size, size, dtype=DTYPE, device=DEVICE)
    rate = 2 * size**3 / _seconds_each(lambda: torch.mm(a, b, out=out))
    record_speed("matrix rate", rate / 1e12, "TFLOP/s")
    return rate


def _seconds_each(work: Callable[[], object], calls: int = 10) -> float:
    rounds = [seconds(lambda: [work() for _ in range(calls)]) / calls for _ in range(4)]
    return statistics.median(rounds[1:])
