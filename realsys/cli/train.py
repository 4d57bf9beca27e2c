"""Train a model as a config says. The same command again resumes."""

import argparse
import os
import signal
import sys

EXAMPLE = "realsys train run.yaml\nrealsys train run.yaml trainer.lr=1e-6 workers.generation_server=2 --dry-run"


def declare(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("config", metavar="CONFIG.yaml")
    parser.add_argument("overrides", nargs="*", default=[], metavar="key=value", help="such as trainer.lr=1e-6")
    parser.add_argument(
        "--dry-run", action="store_true", help="check the inputs; show the config, workers, first prompt and memory"
    )
    parser.add_argument("--fresh", action="store_true", help="set an earlier run in the same folder aside")


def run(args: argparse.Namespace) -> int:
    from realsys.protocol import RunStopped
    from realsys.runs.train import train

    # A non-interactive shell starts background jobs with SIGINT ignored, but `kill -INT` must still stop the run.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        train(args.config, args.overrides, fresh=args.fresh, dry_run=args.dry_run)
    except (RunStopped, KeyboardInterrupt) as stop:
        print(*getattr(stop, "__notes__", [str(stop) or "stopped"]), file=sys.stderr)
        return os.EX_TEMPFAIL
    return 0
