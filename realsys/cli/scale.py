"""Change how many servers or rollout workers a live run has. Those that go finish their work first."""

import argparse
from pathlib import Path

from realsys.errors import ConfigError

EXAMPLE = "realsys scale runs/sums generation_server=3"


def declare(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("run_dir", type=Path, metavar="RUN_DIR")
    parser.add_argument("counts", nargs="+", metavar="type=count", help="such as generation_server=3")


def run(args: argparse.Namespace) -> None:
    from realsys.config import EXTERNAL_START_SECONDS
    from realsys.runs.status import command_run

    counts = {}
    for given in args.counts:
        name, _, count = given.partition("=")
        if not count.isdecimal() or len(count) > 9:
            raise ConfigError(f"{given!r} is not of the form type=count, such as generation_server=3")
        counts[name] = int(count)
    command_run(args.run_dir, "scale", 2 * EXTERNAL_START_SECONDS, counts=counts)
    print(f"the run has {' and '.join(f'{count} of {name}' for name, count in counts.items())}")
