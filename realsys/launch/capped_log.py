"""A log file of bounded size."""

import contextlib
import os
from pathlib import Path

MAX_LOG_BYTES = 8 << 20


class CappedLog:
    """A full log is rotated to `NAME.1`, replacing the last. A write that fails, as on a full disk, is dropped."""

    def __init__(self, path: Path) -> None:
        self.path = path

    def write(self, data: bytes) -> None:
        with contextlib.suppress(OSError), open(self.path, "ab", 0) as file:
            if not file.tell() or file.tell() + len(data) <= MAX_LOG_BYTES:
                file.write(data)
            else:
                os.replace(self.path, f"{self.path}.1")
                self.path.write_bytes(data)
