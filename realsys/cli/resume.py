"""Have a paused run go on. A run that has ended is resumed by `realsys train`."""

import argparse
from pathlib import Path

EXAMPLE = "realsys resume runs/sums"


def declare(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("run_dir", type=Path, metavar="RUN_DIR")


def run(args: argparse.Namespace) -> None:
    from realsys.runs.status import command_run

    command_run(args.run_dir, "pause", 30, paused=False)
    print("resumed")
