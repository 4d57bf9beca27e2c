"""When the trainer's writes last advanced. Both the deadline of a stop and the watchdog go by this."""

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
    """The trainer is asked, and its drafts are measured too: it can't answer while a library holds the GIL."""

    def __init__(self, supervisor: Supervisor, run_dir: str) -> None:
        self._supervisor, self._folder = supervisor, Path(run_dir)
        self._reported, self._sizes, self._advanced = 0, self._draft_sizes(), -math.inf
        self._looking = asyncio.Lock()

    async def last_advance(self) -> float:
        """On the clock of `time.monotonic`."""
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
        """Blocks count beside bytes, since a file may be given its full length first."""
        total = 0
        for draft in (*self._folder.glob(".final*"), *self._folder.glob("checkpoints/.step_*")):
            for parent, _, names in os.walk(draft):
                for name in names:
                    with contextlib.suppress(OSError):
                        found = os.stat(os.path.join(parent, name))
                        total += found.st_size + found.st_blocks
        return total
