"""Show where a run stands, and each of its workers."""

import argparse
import json
from pathlib import Path

from realsys.errors import printable

COLUMNS = ("name", "state", "pid", "host", "restarts")


def declare(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("run_dir", type=Path, metavar="RUN_DIR")
    parser.add_argument("--json", action="store_true", help="print it as one JSON object")


def run(args: argparse.Namespace) -> None:
    from realsys.runs.status import read_status

    status = read_status(args.run_dir)
    if args.json:
        print(json.dumps(status, indent=2))
        return
    table = [COLUMNS, *([str(worker[column]) for column in COLUMNS] for worker in status["workers"])]
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    lines = [f"{status['state']}, at step {status['step']}" + (f" of {status['steps']}" if status["steps"] else ""), ""]
    lines += ["  ".join(map(str.ljust, row, widths)).rstrip() for row in table]
    print(printable("\n".join(lines + (["", status["error"]] if status["error"] else []))))
