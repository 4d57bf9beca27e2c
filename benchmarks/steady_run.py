"""Steps from the middle of a training run, in which as much is generated as is trained.

A run begins by generating `max_staleness + 1` batches at once, so that many steps are not timed. It has no last step,
before which it would cease to generate: it is killed. Steps that train on what was generated before them look quicker
than a long run is, so a `steady` run goes on until some of its steps in a row generate as much as they train.
"""

import argparse
import gzip
import json
import statistics
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgpack
import yaml

import workload_t
from footprint import OWN_SHM, Footprint
from harness import REALSYS, Child, read_lines
from peer_env import peer_python
from realsys.launch.resources import KEEP_MEMORY

PATIENCE = 1800  # seconds for a step
ENDLESS = 1000  # steps
TOLERANCE = 0.03  # of a steady window's generated tokens against its trained ones
MORE_STEPS = 18  # that a run may take to find such a window
TRL = ("trl", "torch", "trl==1.21.0")
TRL_SYSTEMS = {"trl-malloc": ("TRL, with our allocator settings", KEEP_MEMORY), "trl": ("TRL, as it installs", {})}


@dataclass
class Window:
    steps: list[dict[str, Any]]  # lines of metrics.jsonl, with `generated`, and for realsys `samples`
    memory: dict[str, float]
    micro_batch_tokens: int | None = None  # realsys's, as given or as its memory plan chose
    trunk_tokens: int = 0  # likewise


def steady_window(lines: list[dict[str, Any]], steps: int) -> list[dict[str, Any]]:
    """The most of the last lines, at least `steps`, that generate what they train. Empty if there are none."""
    for start in range(len(lines) - steps + 1):
        generated, trained = (sum(line[key] for line in lines[start:]) for key in ("generated", "completions/tokens"))
        if abs(generated - trained) <= TOLERANCE * trained:
            return lines[start:]
    return []


def watch(
    name: str, argv: list[Any], env: dict[str, str], folder: Path, warm_up: int, steps: int, steady: bool = False
) -> Window:
    """Run a command that writes `metrics.jsonl` into `folder`, until it has done the steps."""
    metrics, tally, lines = folder / "metrics.jsonl", folder / "tally.jsonl", []
    tally.touch()
    with Child(name, [*OWN_SHM, *argv], env | {workload_t.TALLY: str(tally)}) as child:
        footprint, counted, heard = Footprint(child), 0, time.monotonic()
        while len(timed := steady_window(lines[warm_up:], steps) if steady else lines[warm_up:][:steps]) < steps:
            if len(lines) >= warm_up + steps + MORE_STEPS:
                raise RuntimeError(f"in {len(lines)} steps of {name}, no {steps} or more generated what they trained")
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
    return Window(timed, footprint.peaks)


def run_realsys(
    name: str,
    config: dict[str, Any],
    rows: list[dict],
    warm_up: int,
    steps: int,
    steady: bool = False,
    checkout: Path | None = None,
    samples_a_step: int | None = None,
) -> Window:
    """`checkout` is the folder of another realsys to run. By default, an episode must have one sample."""
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        write_rows(folder, rows)
        config = config | {"run_dir": ".", "checkpoint": {"every": None, "every_seconds": None}}
        config["data"] = config.get("data", {}) | {"train": "rows.jsonl", "shuffle": False}
        config["trainer"] = config["trainer"] | {"steps": ENDLESS, "lr": workload_t.LEARNING_RATE}
        (folder / "run.yaml").write_text(json.dumps(config))
        argv = [*inside(checkout), *REALSYS, "train", folder / "run.yaml"]
        window = watch(name, argv, {}, folder, warm_up, steps, steady and config["rollout"]["max_staleness"] > 0)
        window.micro_batch_tokens = trainer_setting(folder, window.steps[0]["step"], "micro_batch_tokens")
        window.trunk_tokens = trainer_setting(folder, window.steps[0]["step"], "trunk_tokens") or 0
        samples_a_step = samples_a_step or config["trainer"]["batch_size"] * config["rollout"]["group_size"]
        for line in window.steps:
            samples = read_lines(folder / f"rollouts/step_{line['step']}.jsonl")
            line["samples"] = [sample | {"row": rows[sample["row"]]} for sample in samples]
            assert len(samples) == samples_a_step
            assert line["staleness/max"] <= config["rollout"]["max_staleness"] and not line["skipped_updates"]
    return window


def trainer_setting(folder: Path, step: int, name: str) -> int | None:
    """A saved step begins with what the run chose. A release that saves none has the setting in its config."""
    if not (saved := folder / f"batches/step_{step}.msgpack.gz").exists():
        return yaml.safe_load((folder / "config.yaml").read_text())["trainer"].get(name)
    with gzip.open(saved) as file:
        return next(msgpack.Unpacker(file, strict_map_key=False))["resolved"].get(f"trainer.{name}")


def inside(checkout: Path | None) -> list[str]:
    """Before a command. It changes folder too, since `python -m` looks in the current one before PYTHONPATH."""
    return ["env", "-C", str(checkout), f"PYTHONPATH={checkout}"] if checkout else []


def add_trl_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--trl-steps", type=int, help="that are timed for TRL (default: --steps); each of its steps is steady")
    add("--trl-warm-up", type=int, choices=[0, 1], default=1, help="0 saves a step, but times TRL's first and slowest")
    add("--trl-micro-batch", type=int, help="samples in a pass (default: about 2,000 tokens' worth, to fit in memory)")


def run_trl(system: str, program: str, args: argparse.Namespace, job: dict[str, Any], rows: list[dict]) -> Window:
    """`program` gets a folder with `rows.jsonl` and `job.json`. Each line gains `prompts`, the lengths of its own."""
    job = job | {"model": args.model, "dtype": args.dtype, "steps": ENDLESS}
    job["micro_batch"] = args.trl_micro_batch or job["micro_batch"]
    with tempfile.TemporaryDirectory() as scratch:
        write_rows(folder := Path(scratch), rows)
        (folder / "job.json").write_text(json.dumps(job))
        argv, env = [peer_python(*TRL), program, scratch], TRL_SYSTEMS[system][1]
        window = watch(system, argv, env, folder, args.trl_warm_up, args.trl_steps or args.steps)
    for line in window.steps:
        line["prompts"] = [row["length"] for row in rows[(line["step"] - 1) * job["prompts"] :][: job["prompts"]]]
        assert sum(line["prompts"]) * job["samples"] == line["prompts/tokens"]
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
