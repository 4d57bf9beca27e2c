"""How long `realsys report` takes for made-up runs of 10,000 steps, and a browser to show and zoom the page.

Each run has 64 answers a step, and 21 evaluations of 1,000 questions.
"""

import argparse
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from harness import REALSYS, print_table

sys.path.insert(0, str(Path(__file__).parent.parent / "tests"))

from support.browser import open_browser, settle, visit
from support.made_up_answers import write_long_evaluations
from support.made_up_runs import write_long_run


def seconds(action, *args, **options) -> float:
    started = time.monotonic()
    action(*args, **options)
    return time.monotonic() - started


def measure(runs: list[Path], page: Path) -> dict[str, float]:
    def click(selector: str) -> None:
        browser.execute_script("document.querySelector(arguments[0]).click()", selector)
        settle(browser)

    figures = {"Seconds to write": seconds(subprocess.run, [*REALSYS, "report", *runs, "-o", page], check=True)}
    figures["MB"] = page.stat().st_size / 1e6
    with open_browser() as browser:
        settle(browser)
        figures["Seconds to open"] = seconds(visit, browser, page)
        for part in ("curves", "timeline"):
            figures[f"Seconds to zoom the {part}"] = seconds(click, f"#{part} [aria-label='Zoom in']")
        figures["Seconds to turn to another step"] = seconds(click, "[aria-label='Earlier step']")
    return figures


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=10_000)
    parser.add_argument("--runs", type=int, nargs="+", default=[1, 4], help="how many a page has; a column for each")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        runs = [write_long_run(Path(scratch, f"run{seed}"), args.steps, 64, seed) for seed in range(max(args.runs))]
        for run in runs:
            write_long_evaluations(run, range(0, args.steps + 1, max(1, args.steps // 20)), questions=1000)
        page = Path(scratch, "report.html")
        print_table({"One run" if n == 1 else f"{n} runs": measure(runs[:n], page) for n in args.runs})


if __name__ == "__main__":
    main()
