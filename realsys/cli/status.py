"""Show where a run stands, and each of its workers."""

import argparse
import json
import time
from pathlib import Path

from realsys.errors import printable

COLUMNS = ("name", "state", "pid", "host", "restarts")
EXAMPLE = "realsys status runs/sums --json"


def declare(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("run_dir", type=Path, metavar="RUN_DIR")
    parser.add_argument("--json", action="store_true", help="print it as one JSON object")


def run(args: argparse.Namespace) -> None:
    from realsys.runs.status import LIVE, ask_status

    status = ask_status(args.run_dir)
    if args.json:
        print(json.dumps(status, indent=2))
        return
    table = [COLUMNS, *([str(worker[column]) for column in COLUMNS] for worker in status["workers"])]
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    lines = [f"{status['state']}, at step {status['step']}" + (f" of {status['steps']}" if status["steps"] else "")]
    if not status["live"] and status["state"] in (*LIVE, "paused", "lost"):
        lines[0] += f". The run can't be reached; this is from {time.time() - status['time']:.0f} s ago"
    lines += [f"  {line}" for line in status["waiting"]]
    lines += ["", *("  ".join(map(str.ljust, row, widths)).rstrip() for row in table)]
    print(printable("\n".join(lines + (["", status["error"]] if status["error"] else []))))
