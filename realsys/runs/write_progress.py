"""Tracks when the trainer's checkpoint writes last advanced, for the stop's deadline and for the watchdog."""

import asyncio
import contextlib
import math
import os
import time
from pathlib import Path

from realsys.control.server import PROGRESS
from realsys.control.supervisor import Supervisor
from realsys.errors import RealsysError
from realsys.protocol import TRAINER

ANSWER_SECONDS = 1.0


class WriteProgress:
    """Asks the trainer, and also measures its draft folders, since it can't answer while a library holds the GIL."""

    def __init__(self, supervisor: Supervisor, run_dir: str) -> None:
        self._supervisor, self._folder = supervisor, Path(run_dir)
        self._reported, self._sizes, self._advanced = 0, self._draft_sizes(), -math.inf
        self._looking = asyncio.Lock()

    async def last_advance(self) -> float:
        """The `time.monotonic` of the last progress."""
        async with self._looking:
            before = self._reported, self._sizes
            if (seat := self._supervisor.slots.get(TRAINER)) and seat.address:
                with contextlib.suppress(RealsysError):
                    self._reported = await seat.call(PROGRESS, timeout=ANSWER_SECONDS)
            self._sizes = self._draft_sizes()
            if self._reported > before[0] or self._sizes != before[1]:
                self._advanced = time.monotonic()
            return self._advanced

    def _draft_sizes(self) -> int:
        """The drafts' bytes plus their allocated blocks, since a file may be extended to its full length before it is
        written.
        """
        total = 0
        for draft in (*self._folder.glob(".final*"), *self._folder.glob("checkpoints/.step_*")):
            for parent, _, names in os.walk(draft):
                for name in names:
                    with contextlib.suppress(OSError):
                        found = os.stat(os.path.join(parent, name))
                        total += found.st_size + found.st_blocks
        return total
