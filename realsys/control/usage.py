"""This process's use of the machine, and its children."""

import contextlib
import time


class Usage:
    def __init__(self) -> None:
        self._since = (time.monotonic(), time.process_time())

    def sample(self) -> dict[str, float]:
        """Percent of one core since the last sample, and resident bytes."""
        import psutil

        (wall, cpu), self._since = self._since, (time.monotonic(), time.process_time())
        percent = 100 * (self._since[1] - cpu) / max(self._since[0] - wall, 1e-6)
        return {"cpu_percent": round(percent, 1), "memory_bytes": psutil.Process().memory_info().rss}


def kill_children(started_after: float) -> None:
    import psutil

    for child in psutil.Process().children(recursive=True):
        with contextlib.suppress(psutil.Error):
            if child.create_time() >= started_after - 1:  # the system gives it to within a second
                child.kill()
