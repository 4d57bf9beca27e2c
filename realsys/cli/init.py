"""Write a config, a dataset and a reward that run as they are, for you to change."""

import argparse
import itertools
import json
import random
import shlex
from importlib import resources
from pathlib import Path

from realsys.errors import ConfigError, printable

EXAMPLE = "realsys init my-task"


def declare(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folder", type=Path, nargs="?", default=Path(), metavar="FOLDER", help="default: this one")


def run(args: argparse.Namespace) -> None:
    starter = resources.files("realsys") / "starter"
    files = {name: (starter / name).read_text(encoding="utf-8") for name in ("run.yaml", "rewards.py")} | _sums()
    if taken := [name for name in files if (args.folder / name).exists() or (args.folder / name).is_symlink()]:
        raise ConfigError(f"{args.folder / taken[0]} exists already, so nothing was written. Name another folder")
    try:
        args.folder.mkdir(parents=True, exist_ok=True)
        for name, content in files.items():
            (args.folder / name).write_text(content, encoding="utf-8")
    except OSError as error:
        raise ConfigError(f"{args.folder} can't be written to: {error.strerror}") from None
    config, run_dir = (shlex.quote(str(args.folder / name)) for name in ("run.yaml", "runs/first"))
    lines = [f"wrote {', '.join(files)} in {args.folder.resolve()}. Next:", ""]
    steps = [f"train {config} --dry-run", f"eval {config} --limit 8", f"train {config}"]
    lines += [f"  realsys {step}" for step in (*steps, f"top {run_dir}", f"report {run_dir}")]
    print(printable("\n".join(lines)))


def _sums() -> dict[str, str]:
    """No test question is trained on, not even with its two numbers swapped."""
    rng = random.Random(0)
    pairs = [rng.sample(pair, 2) for pair in rng.sample(list(itertools.combinations(range(10, 100), 2)), 320)]
    lines = [json.dumps({"prompt": f"What is {a} + {b}?", "answer": a + b}) + "\n" for a, b in pairs]
    return {"train.jsonl": "".join(lines[64:]), "test.jsonl": "".join(lines[:64])}
