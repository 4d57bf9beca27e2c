"""Detects whether threads that write large files, or a process that loads a model, make progress.

On Linux this reads each thread's I/O counters. On other systems only finished work counts.
"""

import contextlib
import resource
import threading
from collections.abc import Iterator
from pathlib import Path

_PAGES_PER_COUNT = 1024  # an idle process touches fewer new pages than this in many minutes


def loading_progress() -> int:
    """A counter that grows while this process fills memory, reads files or downloads them. It stays flat in a hang."""
    usage = resource.getrusage(resource.RUSAGE_SELF)
    return (usage.ru_minflt + usage.ru_majflt + (usage.ru_inblock + usage.ru_oublock) // 8) // _PAGES_PER_COUNT


class Activity:
    def __init__(self) -> None:
        self._counters: dict[int, tuple[int, int]] = {}  # by thread id: bytes moved and wake-ups, at the last check
        self._lock, self._progress = threading.Lock(), 0

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        """Count what the calling thread does within the block."""
        thread = threading.get_native_id()
        with self._lock:
            self._counters[thread] = _read_counters(thread)[:2]
        try:
            yield
        finally:
            with self._lock:
                del self._counters[thread]
                self._progress += 1

    def progress(self) -> int:
        """A counter that has grown if a watched thread has moved data since the last call.

        A thread that sleeps, spins or waits for a hung file system moves no data.
        """
        with self._lock:
            for thread, (moved_before, wakeups_before) in self._counters.items():
                moved, wakeups, in_disk_wait = _read_counters(thread)
                # Within fsync no byte is counted, but the thread wakes whenever the disk has taken more pages.
                self._progress += moved > moved_before or (in_disk_wait and wakeups > wakeups_before)
                self._counters[thread] = moved, wakeups
            return self._progress


def _read_counters(thread: int) -> tuple[int, int, bool]:
    """Bytes read and written plus pages faulted in; wake-ups; and whether the thread now waits for a disk."""
    folder = Path(f"/proc/self/task/{thread}")
    try:
        state, *stat = (folder / "stat").read_text().rpartition(")")[2].split()
        lines = ((folder / "io").read_text() + (folder / "status").read_text()).splitlines()
        fields = {name: value for name, _, value in (line.partition(":") for line in lines)}
        faults = int(stat[6]) + int(stat[8])  # minor and major
        moved = int(fields["rchar"]) + int(fields["wchar"]) + faults
        return moved, int(fields["voluntary_ctxt_switches"]), state == "D"
    except (OSError, KeyError):
        return 0, 0, False
