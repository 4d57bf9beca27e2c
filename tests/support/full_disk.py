"""Filling a small file system."""

import contextlib
import os


def fill(path):
    """Grow the file at `path` until its file system has no block left."""
    with open(path, "ab", 0) as file:
        for size in (1 << 24, 1 << 18, 1 << 12):
            with contextlib.suppress(OSError):
                while True:
                    os.posix_fallocate(file.fileno(), os.fstat(file.fileno()).st_size, size)
