"""The parts that a sleeping engine offloads, and giving freed memory back to the system."""

import contextlib
import ctypes
import gc

import torch

from realsys.models.cpu.weight_memory import release_spare_weights

PARTS = ("weights", "kv_cache")


def release_memory() -> None:
    """Make the allocators return their free memory to the system."""
    gc.collect()
    torch.cuda.empty_cache()
    release_spare_weights()
    trim_heap()


def trim_heap() -> None:
    with contextlib.suppress(AttributeError):  # only glibc has it
        ctypes.CDLL(None).malloc_trim(0)
