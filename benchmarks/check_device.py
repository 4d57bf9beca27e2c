"""Checks realsys on this machine's GPU, and times it against its targets. docs/gpu.md has the method.

It downloads nothing: the models have random weights. It ends non-zero if a part fails or a fast path falls back to the
plain one. A missed target is only reported. Without a GPU, the parts that need none run on the CPU, at a small size.
"""

import argparse
import json
import os
import signal
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor, as_completed
from pathlib import Path

import psutil

sys.path.append(str(Path(__file__).resolve().parent.parent / "tests"))

from device_checks.figures import describe
from device_checks.parts import PARTS, Mode, Result, kill, run_part
from realsys.launch.hardware import survey_gpus
from realsys.launch.resources import usable_cores

CARD_SECONDS = 570  # for all parts together
PATIENCE_WITHOUT_CARD = 4  # times a part's deadline on a card
CORES_EACH = 2
HEADINGS = {
    "card": "Checking the GPU.",
    "cpu": "There is no GPU, so this checks the CPU at a small size. No figure here says anything about a GPU.",
    "simulated": "This is a SIMULATION: the CUDA branches run on the CPU, at a small size. It shows no speed or race.",
}


def parse() -> argparse.Namespace:
    listing = "\n".join(f"  {name:12}{part.summary}" for name, part in PARTS.items())
    parser = argparse.ArgumentParser(
        description=__doc__, epilog=f"parts:\n{listing}", formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("parts", nargs="*", help="default: all")
    parser.add_argument("--simulated", action="store_true", help="rehearse on the tests' simulated GPU")
    parser.add_argument("--json", type=Path, metavar="FILE", help="where to keep the figures, after each part")
    args = parser.parse_args()
    if unknown := set(args.parts) - set(PARTS):
        parser.error(f"there is no part named {unknown.pop()}")
    if args.json and not args.json.parent.is_dir():
        parser.error(f"there is no folder {args.json.parent}")
    return args


def choose_mode(simulated: bool) -> Mode:
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    if simulated:
        return "simulated"
    return "card" if survey_gpus(None if visible is None else list(filter(None, visible.split(",")))) else "cpu"


def summarize(mode: Mode, results: dict[str, Result], seconds: float) -> None:
    """The end of the output says it all, for whoever sees only that."""
    print(f"{HEADINGS[mode]} It took {seconds:.0f} s.")
    for name, result in results.items():
        print(f"{name:12}{result.verdict}")
        for figure in result.figures:
            if "target" in figure:
                print(f"{'':12}{describe(figure)}")


def main(scratch: Path) -> None:
    args, started = parse(), time.monotonic()
    mode, results = choose_mode(args.simulated), dict[str, Result]()
    print(HEADINGS[mode], end="\n\n", flush=True)

    def run(name: str) -> Result:
        if mode != "card":
            return run_part(name, mode, scratch, PATIENCE_WITHOUT_CARD * PARTS[name].seconds)
        return run_part(name, mode, scratch, min(PARTS[name].seconds, started + CARD_SECONDS - time.monotonic()))

    def keep(name: str, result: Result) -> None:
        results[name] = result
        print(f"== {name}\n{result.output}{name} {result.verdict}\n", flush=True)
        if args.json:
            parts = {name: each._asdict() for name, each in results.items()}
            args.json.write_text(json.dumps({"mode": mode, "parts": parts}, indent=2) + "\n")

    names = [name for name in PARTS if name in args.parts or not args.parts]
    pool = ThreadPoolExecutor(max(1, usable_cores() // CORES_EACH))
    try:
        running = {pool.submit(run, name): name for name in names if not PARTS[name].alone}
        for future in as_completed(running):
            keep(running[future], future.result())
        for name in names:
            if PARTS[name].alone:
                keep(name, run(name))
    finally:  # an interrupted check must leave nothing on the card
        pool.shutdown(wait=False, cancel_futures=True)
        kill(psutil.Process().children(recursive=True))
        pool.shutdown()
    summarize(mode, results, time.monotonic() - started)
    if failed := [name for name, result in results.items() if result.status == "FAILED"]:
        sys.exit(f"failed: {', '.join(failed)}")


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, lambda *_: sys.exit("stopped"))
    with tempfile.TemporaryDirectory() as folder:
        main(Path(folder))
