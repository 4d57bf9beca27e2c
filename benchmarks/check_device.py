"""Checks realsys on this machine's GPU, and times it against transformers. docs/gpu.md has the method.

Without a GPU it does the same on the CPU, at a small size. It downloads nothing.
"""

import argparse
import importlib
import os
import subprocess
import sys
import tempfile
import traceback
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

sys.path.append(str(Path(__file__).resolve().parent.parent / "tests"))

from realsys.launch.resources import thread_budget, usable_cores

ARCHITECTURES = ("float32", "bfloat16")
CHECKS = (*ARCHITECTURES, "kernels", "recovery", "adapter", "ranks")  # side by side, a process each
TIMINGS = ("generation", "grpo")  # in turn, with nothing beside them
CORES_EACH = 2


def run_here(part: str, scratch: Path) -> None:
    from device_checks import workload

    module, function = ("architectures", part) if part in ARCHITECTURES else (part, "main")
    getattr(importlib.import_module(f"device_checks.{module}"), function)(scratch, workload.DEVICE)


def run_apart(part: str) -> bool:
    env = os.environ | thread_budget(1)  # on tiny models, more threads only contend
    done = subprocess.run([sys.executable, __file__, part], env=env, capture_output=True, text=True, timeout=1200)
    print(f"{done.stdout}{f'{done.stderr}{part} FAILED' if done.returncode else f'{part} passed'}\n", flush=True)
    return not done.returncode


def main(scratch: Path) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"of {', '.join(CHECKS + TIMINGS)} (default: all)")
    parts = parser.parse_args().parts or CHECKS + TIMINGS
    if unknown := set(parts) - {*CHECKS, *TIMINGS}:
        parser.error(f"there is no part named {unknown.pop()}")
    if len(parts) == 1 and parts[0] in CHECKS:
        return run_here(parts[0], scratch)
    timings = [part for part in TIMINGS if part in parts]
    with ThreadPoolExecutor(max(1, usable_cores() // CORES_EACH)) as pool:
        checks = {part: pool.submit(run_apart, part) for part in CHECKS if part in parts}
        from device_checks import workload

        print(workload.describe_machine(), end="\n\n", flush=True)
        if timings:
            workload.save_model(scratch / "model")
    failed = [part for part, passed in checks.items() if not passed.result()]
    for part in timings:
        try:
            run_here(part, scratch)
        except Exception:
            traceback.print_exc()
            failed.append(part)
    if failed:
        sys.exit(f"failed: {', '.join(failed)}")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(Path(folder))
