"""Write one HTML file with the curves, the timeline and the answers of a run, or of several side by side."""

import argparse
import re
from pathlib import Path

from realsys.errors import ConfigError, printable

EXAMPLE = "realsys report runs/sums\nrealsys report runs/sync runs/async --steps 1,20-25 --output compared.html"
MAX_RUNS = 8


def declare(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("run_dirs", type=Path, nargs="+", metavar="RUN_DIR", help=f"up to {MAX_RUNS}, live or ended")
    add(
        "-o",
        "--output",
        type=Path,
        metavar="FILE",
        help="default: report.html, in the run's folder or for several here",
    )
    add("--steps", type=_ranges, metavar="A,B-C", help="whose answers it holds (default: spread over the run)")
    add(
        "--max-tokens",
        type=int,
        default=500_000,
        metavar="N",
        help="of rollouts, for all runs; evaluation answers get as much space again (default: 500000)",
    )


def run(args: argparse.Namespace) -> None:
    from realsys.report.document import write_report

    if len(args.run_dirs) > MAX_RUNS:
        raise ConfigError(f"a report has at most {MAX_RUNS} runs, not {len(args.run_dirs)}")
    if not 0 <= args.max_tokens <= 20_000_000:
        raise ConfigError(f"--max-tokens should be from 0 to 20000000, not {args.max_tokens}")
    output = args.output or (args.run_dirs[0] if len(args.run_dirs) == 1 else Path()) / "report.html"
    for line in write_report(args.run_dirs, output, args.steps, args.max_tokens):
        print(printable(line))
    print(printable(f"wrote {output.resolve()} ({output.stat().st_size / 1e6:.1f} MB)"))


def _ranges(text: str) -> list[range]:
    found = [re.fullmatch(r"(\d{1,18})(?:-(\d{1,18}))?", part.strip()) for part in text.split(",")]
    ranges = [range(int(each[1]), int(each[2] or each[1]) + 1) for each in found if each]
    if len(ranges) < len(found) or not all(ranges):
        raise argparse.ArgumentTypeError(f"should be steps and ranges, such as 1,20-25, not {text!r}")
    return ranges
