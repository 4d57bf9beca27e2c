"""Measures this process's CPU and memory use, and lists or kills its children."""

import contextlib
import time
from collections.abc import Collection
from typing import Any


class Usage:
    def __init__(self) -> None:
        self._since = (time.monotonic(), time.process_time())

    def sample(self) -> dict[str, float]:
        """Percent of one core since the last sample, and resident bytes."""
        import psutil

        (wall, cpu), self._since = self._since, (time.monotonic(), time.process_time())
        percent = 100 * (self._since[1] - cpu) / max(self._since[0] - wall, 1e-6)
        return {"cpu_percent": round(percent, 1), "memory_bytes": psutil.Process().memory_info().rss}


def children() -> list[Any]:
    import psutil

    return psutil.Process().children()


def kill_children(spared: Collection[Any] = ()) -> None:
    """SIGKILL this process's children, except those in `spared`, and their descendants."""
    import psutil

    targets = [child for child in children() if child not in spared]
    for child in targets.copy():
        with contextlib.suppress(psutil.Error):
            targets += child.children(recursive=True)
    for process in targets:
        with contextlib.suppress(psutil.Error):
            process.kill()
