"""Whether the report's advice helps: runs whose bottleneck is known, before and after taking the advice once.

The model is tiny, and the slow part sleeps. So the figures show that the right setting is named, and not what a real
run would gain. The built-in server stands in for SGLang, and colocation is on the CPU.
"""

import argparse
import sys
import tempfile
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parent.parent / "tests"))

from realsys.report.record import Record
from realsys.report.summary import summarise
from support import forking
from support.bottlenecks import CASES, slow_run
from support.runs import train
from support.tiny import save_model


def measure(name: str, folder: Path, model: str, steps: int, overrides: list[str]) -> dict:
    """Train a case, and return the report's verdict."""
    folder.mkdir()
    with slow_run(name, folder, model, steps) as config:
        return summarise(Record(train(config, *overrides).folder))["verdict"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", nargs="+", choices=list(CASES), default=list(CASES), help="default: all")
    parser.add_argument("--steps", type=int, default=35, help="default: 35")
    args, wrong = parser.parse_args(), []
    forking.install()  # start-up is not measured, and imports would take most of the time
    print("| Slow part | Named | Advice | Seconds a step | With the advice | Speed-up |\n|---|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as scratch:
        model = save_model(Path(scratch, "model"), spread=0.05)
        for name in args.cases:
            verdict = measure(name, Path(scratch, name), model, args.steps, [])
            named, setting, before = verdict["bottleneck"], verdict["setting"], verdict["step_seconds"]
            after = measure(name, Path(scratch, f"{name}-advised"), model, args.steps, setting.split())["step_seconds"]
            cells = name, f"{named}, {verdict['shares'][named]:.0%}", f"`{setting}`", f"{before:.3f}", f"{after:.3f}"
            print(f"| {' | '.join(cells)} | {before / after:.1f} |", flush=True)
            if named != CASES[name].bottleneck or after >= before:
                wrong.append(name)
    if wrong:
        sys.exit(f"the advice was wrong or did not help: {', '.join(wrong)}")


if __name__ == "__main__":
    main()
