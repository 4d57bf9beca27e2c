"""The parts of an engine that are offloaded while it sleeps."""

import contextlib
import ctypes
import gc

import torch

PARTS = ("weights", "kv_cache")


def release_memory() -> None:
    """Make the allocators return their free memory to the system."""
    gc.collect()
    torch.cuda.empty_cache()
    with contextlib.suppress(AttributeError):  # only glibc has it
        ctypes.CDLL(None).malloc_trim(0)
