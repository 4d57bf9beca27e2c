"""The threads in which deltas are found, coded and applied. numpy, zlib and xxhash release the GIL for that work."""

import os

import torch

MAX_THREADS = 8


def thread_count() -> int:
    """A GPU's host has idle cores. Without a GPU, the cores are busy training or generating."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return min(MAX_THREADS, cores) if torch.cuda.is_available() else 1
