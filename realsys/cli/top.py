"""Watch a run: its workers, its reward and speed, and who is waiting for whom. q leaves it running."""

import argparse
from pathlib import Path

from realsys.errors import ConfigError

EXAMPLE = "realsys top runs/sums"


def declare(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("run_dir", type=Path, metavar="RUN_DIR")
    parser.add_argument("--interval", type=float, default=1.0, metavar="SECONDS", help="between looks (default: 1)")
    parser.add_argument("--once", action="store_true", help="print one view and end, as it does without a terminal")


def run(args: argparse.Namespace) -> None:
    from realsys.report.top import top

    if not 0.1 <= args.interval <= 3600:
        raise ConfigError(f"--interval should be from 0.1 to 3600 seconds, not {args.interval:g}")
    top(args.run_dir, args.interval, args.once)
