"""The peak memory of a process tree that has a /dev/shm of its own."""

import contextlib
import os
import shutil
import time

import psutil

from harness import Child

# Before a command that is under OFFLINE. All that is in its /dev/shm is then its own, and goes when it ends.
OWN_SHM = ["unshare", "--mount", "sh", "-c", 'mount -t tmpfs tmpfs /dev/shm && exec "$@"', "sh"]
TOTAL, PSS, SHM, TRAINER = "Peak GB in all", "Peak GB of summed PSS", "Peak GB in /dev/shm", "Peak GB of the trainer"
_RISE = 1.01


class Footprint:
    """Reading PSS walks a process's pages, whereas RSS is a counter. So PSS is read only when RSS makes a new high."""

    def __init__(self, child: Child) -> None:
        self.peaks: dict[str, float] = {}
        self._child, self._shm = child, f"/proc/{child.process.pid}/root/dev/shm"
        self._listed, self._highs = 0.0, (0, 0, 0)

    def sample(self) -> None:
        with contextlib.suppress(psutil.Error, FileNotFoundError, ProcessLookupError):  # one has just ended
            if os.stat(self._shm).st_dev == os.stat("/dev/shm").st_dev:
                return
            if time.monotonic() > self._listed + 2:
                self._tree, self._listed = self._child.tree(), time.monotonic()
                self._trainers = [each for each in self._tree if "--worker-name=model_worker/0" in each.cmdline()]
            before = self._counters()
            if any(now > high * _RISE for now, high in zip(before, self._highs, strict=True)):
                self._read()
                # A peak that passed meanwhile was not seen, and must be read when it comes again.
                self._highs = tuple(map(max, self._highs, map(min, before, self._counters())))

    def _counters(self) -> tuple[int, int, int]:
        rss, shm = {each: each.memory_info().rss for each in self._tree}, shutil.disk_usage(self._shm).used
        return sum(rss.values()) + shm, sum(rss[each] for each in self._trainers), shm

    def _read(self) -> None:
        maps = {each: each.memory_maps() for each in self._tree}
        pss = {each: sum(part.pss for part in parts) for each, parts in maps.items()}
        mapped = sum(part.pss for parts in maps.values() for part in parts if part.path.startswith("/dev/shm/"))
        sizes = {PSS: sum(pss.values()), SHM: shutil.disk_usage(self._shm).used}
        sizes[TOTAL] = sizes[PSS] - mapped + sizes[SHM]
        if self._trainers:
            sizes[TRAINER] = sum(pss[each] for each in self._trainers)
        self.peaks |= {name: max(size / 1e9, self.peaks.get(name, 0)) for name, size in sizes.items()}
