"""One round for one system, in that system's own environment: SYSTEM OUT [WORKERS]."""

import importlib
import json
import os
import signal
import statistics
import sys
import time
from pathlib import Path

import psutil


def seconds(action):
    started = time.perf_counter()
    action()
    return time.perf_counter() - started


def median_ms(action, times):
    return 1e3 * statistics.median([seconds(action) for _ in range(times + times // 5)][times // 5 :])


def one_worker(system):
    (pid,) = system.start("one", 1)
    assert system.call() == 1
    time.sleep(2)  # for whatever the system is still starting in the background
    found = {"round trip, ms": median_ms(system.call, 3000)}
    if hasattr(system, "pipeline"):
        assert system.pipeline(100) == [1] * 100
        found["pipelined calls a second"] = 5000 / (median_ms(lambda: system.pipeline(5000), 5) / 1e3)
        recoveries = []
        for _ in range(5):
            started = time.perf_counter()
            os.kill(old := pid, signal.SIGKILL)
            while (pid := system.pid_after_restart()) == old:
                pass
            recoveries.append(time.perf_counter() - started)
            time.sleep(1)
        found["SIGKILL to an answer, s"] = statistics.median(recoveries)
    return found


def many_workers(system, count):
    pids = []
    found = {f"starting {count}, s": seconds(lambda: pids.extend(system.start("many", count)))}
    assert len(set(pids)) == count and system.fan_out() == [1] * count
    time.sleep(2)
    found[f"a call to {count}, ms"] = median_ms(system.fan_out, 100)
    workers = [psutil.Process(pid) for pid in pids]
    found[f"memory of each of {count}, MB"] = statistics.fmean(each.memory_full_info().pss for each in workers) / 1e6
    before = sum(sum(each.cpu_times()[:2]) for each in workers)
    idle = seconds(lambda: time.sleep(15))
    used = sum(sum(each.cpu_times()[:2]) for each in workers) - before
    return found | {f"idle CPU of each of {count}, %": 100 * used / idle / count}


if __name__ == "__main__":
    name, out, *only = sys.argv[1:]
    system = importlib.import_module(f"on_{name}").System()
    try:
        figures = {} if only else one_worker(system)
        if hasattr(system, "fan_out"):
            figures |= many_workers(system, int(only[0]) if only else 32)
    finally:
        system.close()
    Path(out).write_text(json.dumps(figures))
