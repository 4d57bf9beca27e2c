"""What an engine gives up while it sleeps."""

import contextlib
import ctypes
import gc

import torch

PARTS = ("weights", "kv_cache")


def release_memory() -> None:
    """Have the allocators hand what is free back to the system."""
    gc.collect()
    torch.cuda.empty_cache()
    with contextlib.suppress(AttributeError):  # only glibc has it
        ctypes.CDLL(None).malloc_trim(0)
