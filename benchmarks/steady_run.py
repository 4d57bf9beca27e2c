"""Steps from the middle of a training run, in which as much is generated as is trained.

A run begins by generating `max_staleness + 1` batches at once, so that many steps are not timed. It has no last step,
before which it would cease to generate: it is killed.
"""

import json
import statistics
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import workload_t
from footprint import OWN_SHM, Footprint
from harness import REALSYS, Child, read_lines

PATIENCE = 1800  # seconds for a step
ENDLESS = 1000  # steps


@dataclass
class Window:
    steps: list[dict[str, Any]]  # lines of metrics.jsonl, with `generated`, and for realsys `samples`
    memory: dict[str, float]


def watch(name: str, argv: list[Any], env: dict[str, str], folder: Path, warm_up: int, steps: int) -> Window:
    """Run a command that writes `metrics.jsonl` into `folder`, until it has done the steps."""
    metrics, tally, lines = folder / "metrics.jsonl", folder / "tally.jsonl", []
    tally.touch()
    with Child(name, [*OWN_SHM, *argv], env | {workload_t.TALLY: str(tally)}) as child:
        footprint, counted, heard = Footprint(child), 0, time.monotonic()
        while len(lines) < warm_up + steps:
            if child.process.poll() is not None or time.monotonic() > heard + PATIENCE:
                raise RuntimeError(f"{name} has ended or hangs, after {len(lines)} steps")
            time.sleep(0.1)
            footprint.sample()
            for line in read_lines(metrics, len(lines)) if metrics.exists() else ():
                new, heard = read_lines(tally, counted), time.monotonic()
                counted += len(new)
                lines.append(line | {"generated": sum(new)})
                print(f"{name}, step {len(lines)}: {line['time/step']:.1f} s{' (warm-up)' * (len(lines) <= warm_up)}")
        assert not any(line["frac_reward_zero_std"] or line.get("rollouts/failed") for line in lines)
    return Window(lines[warm_up : warm_up + steps], footprint.peaks)


def run_realsys(name: str, config: dict[str, Any], rows: list[dict], warm_up: int, steps: int) -> Window:
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        write_rows(folder, rows)
        config = config | {"run_dir": ".", "checkpoint": {"every": None, "every_seconds": None}}
        config["data"] = config.get("data", {}) | {"train": "rows.jsonl", "shuffle": False}
        config["trainer"] = config["trainer"] | {"steps": ENDLESS, "lr": workload_t.LEARNING_RATE}
        (folder / "run.yaml").write_text(json.dumps(config))
        window = watch(name, [*REALSYS, "train", folder / "run.yaml"], {}, folder, warm_up, steps)
        for line in window.steps:
            samples = read_lines(folder / f"rollouts/step_{line['step']}.jsonl")
            line["samples"] = [sample | {"row": rows[sample["row"]]} for sample in samples]
            assert len(samples) == config["trainer"]["batch_size"] * config["rollout"]["group_size"]
            assert line["staleness/max"] <= config["rollout"]["max_staleness"] and not line["skipped_updates"]
    return window


def write_rows(folder: Path, rows: list[dict]) -> None:
    (folder / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))


def summary(steps: list[dict[str, Any]]) -> dict[str, float]:
    def mean(key: str) -> float:
        return statistics.fmean(line[key] for line in steps)

    figures = {"Seconds a step": mean("time/step")}
    figures |= {f"of them {part}": mean(f"time/{part}") for part in ("wait", "train") if f"time/{part}" in steps[0]}
    figures["Tokens trained a step"] = mean("completions/tokens")
    figures["Generated over trained"] = mean("generated") / mean("completions/tokens")
    return figures


def check_same_work(rows: dict[str, dict[str, float]], work: str) -> None:
    """Call it after the report, so that no figure is lost."""
    amounts = [row[work] for row in rows.values()]
    assert max(amounts) < 1.15 * min(amounts), f"'{work}' differs by more than 15%: time more --steps"
    # Tokens count when their answer ends, so one that ends just beside the window moves this too.
    if unsteady := [name for name, row in rows.items() if abs(row["Generated over trained"] - 1) > 0.1]:
        print(f"\nNOT STEADY: {', '.join(unsteady)} did not generate as much as it trained. Time more --steps")
