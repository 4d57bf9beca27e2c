"""Start-up trials: a fast path is compared with the plain one on the real device before it is used."""

import logging
from collections.abc import Callable

import torch
from torch import Tensor


class TrialFailed(Exception):
    """The fast path ran, and its result differs from the plain path's."""


def passes_trial(name: str, fallback: str, trial: Callable[[], object]) -> bool:
    """Run `trial`. If it raises, log one line that names the fast path, its `fallback` and the cause."""
    try:
        trial()
    except Exception as error:  # compilers and drivers raise types of their own
        log_failed_trial(name, fallback, error)
        return False
    return True


def log_failed_trial(name: str, fallback: str, error: Exception) -> None:
    lines = str(error).strip().splitlines() or [""]
    cause = lines[0] if isinstance(error, TrialFailed) else f"{type(error).__name__}: {lines[0]}"
    logging.getLogger("realsys").warning("%s failed its start-up trial, so %s (%.300s)", name, fallback, cause)


def check_close(found: Tensor, expected: Tensor, tolerance: float) -> None:
    """Raise TrialFailed unless the norm of the difference is at most `tolerance` times the norm of `expected`."""
    if found.shape != expected.shape:
        raise TrialFailed(f"its result has the shape {list(found.shape)}, not {list(expected.shape)}")
    found, expected = found.detach().float(), expected.detach().float()
    error = float((found - expected).norm() / expected.norm().clamp(min=torch.finfo(torch.float32).tiny))
    if not error <= tolerance:
        raise TrialFailed(f"its relative error is {error:.2g}, and rounding explains {tolerance:g}")
