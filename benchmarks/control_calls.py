"""Calls, start-up and recovery, for realsys and its peers in turn."""

import argparse
import collections
import json
import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

from peer_env import OFFLINE, peer_python

FOLDER = Path(__file__).resolve().parent / "calls"
PEERS = {"ray": ["ray==2.61.0", "psutil"], "monarch": ["torchmonarch==0.7.0", "psutil"], "pyzmq": None}


def measure(system: str, *args: str) -> dict[str, float]:
    python = peer_python(system, *PEERS[system]) if PEERS.get(system) else sys.executable
    with tempfile.NamedTemporaryFile() as out:
        argv = [*OFFLINE, python, FOLDER / "measure.py", system, out.name, *args]
        done = subprocess.run(argv, env=os.environ | {"PYTHONPATH": str(FOLDER)}, capture_output=True, timeout=900)
        if done.returncode:
            sys.exit(f"{system} failed:\n{done.stderr[-4000:].decode(errors='replace')}")
        return json.load(out)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--peers", nargs="*", choices=PEERS, default=list(PEERS))
    parser.add_argument("--crowd", type=int, default=256, help="workers in a last run of realsys alone, or 0")
    args = parser.parse_args()
    table: dict[str, dict[str, list[float]]] = collections.defaultdict(lambda: collections.defaultdict(list))
    systems = ["realsys", *args.peers]
    runs = [[system] for system in systems] * args.rounds
    if args.crowd:
        runs.append(["realsys", str(args.crowd)])
    for system, *more in runs:
        for row, value in measure(system, *more).items():
            table[row][system].append(value)
    print(f"{'':30}" + "".join(f"{system:>22}" for system in systems))
    for row, values in table.items():
        medians = {system: statistics.median(each) for system, each in values.items()}
        cells = dict.fromkeys(systems, "") | {system: f"{value:.5g}" for system, value in medians.items()}
        for peer in medians.keys() - {"realsys"}:
            cells[peer] += f" ({medians[peer] / medians['realsys']:.2f}x)" if medians["realsys"] else ""
        print(f"{row:30}" + "".join(f"{cell:>22}" for cell in cells.values()))


if __name__ == "__main__":
    main()
