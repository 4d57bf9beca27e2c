"""Have a live run write a checkpoint and end."""

import argparse
from pathlib import Path

EXAMPLE = "realsys stop runs/sums"


def declare(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("run_dir", type=Path, metavar="RUN_DIR")


def run(args: argparse.Namespace) -> None:
    from realsys.runs.folder.checkpoints import Checkpoints
    from realsys.runs.status import command_run, is_held

    command_run(args.run_dir, "stop", 30)
    is_held(args.run_dir, wait=True)  # the controller kills a trainer whose write stands still for checkpoint.grace
    print(f"stopped; the same `realsys train` resumes from step {Checkpoints(args.run_dir).latest_step()}")
