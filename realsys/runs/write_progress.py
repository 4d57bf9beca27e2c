"""Tracks when the trainer's checkpoint writes last advanced, for the stop's deadline and for the watchdog."""

import asyncio
import contextlib
import math
import os
import time
from pathlib import Path

from realsys.control.server import PROGRESS
from realsys.control.supervisor import Supervisor

ANSWER_SECONDS = 1.0


class WriteProgress:
    """Asks each rank, and also measures the draft folders, since a rank can't answer while a library holds the GIL."""

    def __init__(self, supervisor: Supervisor, run_dir: str) -> None:
        self._supervisor, self._folder = supervisor, Path(run_dir)
        self._reported, self._sizes, self._advanced = dict[str, int](), self._draft_sizes(), -math.inf
        self._looking = asyncio.Lock()

    async def last_advance(self) -> float:
        """The `time.monotonic` of the last progress."""
        async with self._looking:
            slots = [slot for slot in self._supervisor.slots_of("model_worker") if slot.address]
            calls = (slot.call(PROGRESS, timeout=ANSWER_SECONDS) for slot in slots)
            replies = zip(slots, await asyncio.gather(*calls, return_exceptions=True), strict=True)
            counts = {slot.name: count for slot, count in replies if isinstance(count, int)}
            has_grown = any(count > self._reported.get(name, 0) for name, count in counts.items())
            self._reported |= counts
            before, self._sizes = self._sizes, self._draft_sizes()
            if has_grown or self._sizes != before:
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
