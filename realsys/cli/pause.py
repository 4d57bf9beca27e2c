"""Have a live run start no more groups and no more steps, until it is resumed."""

import argparse
from pathlib import Path

EXAMPLE = "realsys pause runs/sums"


def declare(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("run_dir", type=Path, metavar="RUN_DIR")


def run(args: argparse.Namespace) -> None:
    from realsys.runs.status import command_run

    command_run(args.run_dir, "pause", 30, paused=True)
    print("paused; the step and the groups that are under way will finish")
