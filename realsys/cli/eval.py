"""Show a model's answers and their rewards, before any training or after it."""

import argparse
import itertools
import os
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING

from realsys.errors import ConfigError, RealsysError
from realsys.launch.run_code import taking_snapshot
from realsys.terminal import say, shortened

if TYPE_CHECKING:
    from realsys.protocol import EvalAnswer

SHOWN_CHARACTERS = 2000
EXAMPLE = "realsys eval run.yaml --limit 8\nrealsys eval runs/sums eval.samples=8 eval.temperature=0.7"


def declare(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "config",
        metavar="CONFIG.yaml|RUN_DIR",
        help="a config for its model, or a run's folder or one of its checkpoints",
    )
    add("overrides", nargs="*", default=[], metavar="key=value", help="such as eval.samples=8 eval.temperature=0.7")
    add("--limit", metavar="N", help="ask only the first N prompts")
    add("--show", type=int, default=16, metavar="N", help="how many answers are printed (default: 16)")
    add("--output", type=Path, metavar="FILE", help="write every answer to this new file, as JSON Lines")
    add("--metrics", type=Path, metavar="FILE", help="write the metrics to this new file, as JSON")
    add("--debug", action="store_true", help="run rewards and tools in this process, so that breakpoint() works")


@taking_snapshot()
def run(args: argparse.Namespace) -> int:
    from realsys.config import ServerConfig
    from realsys.config.file import load_config
    from realsys.rollout.eval_metrics import evaluation_metrics, nothing_scored, summary
    from realsys.runs.folder.checkpoints import Checkpoints
    from realsys.runs.folder.files import json_line
    from realsys.runs.folder.integrity import check_model
    from realsys.runs.offline_evaluation import evaluate_offline
    from realsys.runs.offline_models import with_evaluation_models
    from realsys.runs.preflight import check_inputs

    source, checkpoint = _locate(Path(args.config))
    shown = itertools.count()
    if checkpoint and any(each.startswith(("model=", "trainer.lora")) for each in args.overrides):
        raise ConfigError(f"{args.config} is evaluated with its own weights. For another model, give {source} instead")
    limit = [] if args.limit is None else [f"eval.limit={args.limit}"]
    config = load_config(source, [*args.overrides, *limit])
    for path in filter(None, (args.output, args.metrics)):
        if os.path.lexists(path) or not path.parent.is_dir():
            raise ConfigError(f"{path} exists already" if path.parent.is_dir() else f"there is no folder {path.parent}")
    if args.output and args.metrics and args.output.resolve() == args.metrics.resolve():
        raise ConfigError(f"--output and --metrics are both {args.output}; give each its own file")
    if checkpoint and (warning := check_model(checkpoint)):
        say(warning)
    config.server = ServerConfig(**config.server.model_dump(include={"max_running", "max_context", "kv_cache_tokens"}))
    config.report_to, config.launcher = [], "local"
    config.network.interface = None  # a cluster's may not exist here, and an evaluation stays on this machine
    config = with_evaluation_models(config)
    inputs = check_inputs(config, earlier=Path(config.run_dir) if checkpoint else None)
    say(f"evaluating {checkpoint or config.model}")

    def show(answer: "EvalAnswer") -> None:
        if (number := next(shown)) < args.show:
            say(_described(answer, whole_prompt=not number))

    answers = evaluate_offline(config, inputs, checkpoint, show, args.debug)
    if args.output:
        _write_new(args.output, map(json_line, answers))
    if reason := nothing_scored(answers):
        raise RealsysError(reason)
    metrics = evaluation_metrics(answers, config.eval)
    if args.metrics:
        _write_new(args.metrics, [json_line(metrics)])
    say("\n".join(["", *summary(answers, config.eval)]))
    if metrics["eval/completions/clipped_ratio"] >= 0.5 and not config.own_workflows:
        say(f"sampling.max_new_tokens allows {config.eval_sampling.max_new_tokens} tokens a turn.")
    if not checkpoint and Checkpoints(config.run_dir).latest():
        say(f"That is the model before training. For the trained one: realsys eval {config.run_dir}")
    elif not checkpoint and config.branch_from:
        say(f"That is the model before training. For the branch's start: realsys eval {config.branch_from}")
    return 0


def _write_new(path: Path, lines: Iterable[str]) -> None:
    from realsys.runs.folder.files import free_name, write_whole

    write_whole(free := free_name(path), lines)
    if free != path:
        say(f"warning: {path} has appeared since the evaluation began, so {free} was written instead")


def _locate(given: Path) -> tuple[Path, Path | None]:
    """The config, and the checkpoint to evaluate in place of its model."""
    from realsys.runs.folder.checkpoints import Checkpoints

    if not given.is_dir():
        return given, None
    if (given / "trainer").is_dir():
        for run_dir in given.resolve().parents[:2]:
            if (run_dir / "run.json").exists():
                return run_dir / "config.yaml", given
    if not any((given / name).exists() for name in ("run.json", "config.json")) and any(given.glob("*.yaml")):
        return given, None  # a task's folder: `load_config` raises an error that suggests its YAML file
    if not (checkpoint := Checkpoints(given).latest()):
        raise ConfigError(
            f"{given} is no run with a checkpoint. For a model's folder: realsys eval CONFIG model={given}"
        )
    return given / "config.yaml", checkpoint


def _described(answer: "EvalAnswer", whole_prompt: bool) -> str:
    from realsys.chat.messages import spoken
    from realsys.runs.progress import question

    row = f"\n{answer['source']}, row {answer['row']}" if "source" in answer else f"\nrow {answer['row']}"
    if answer["reward"] is None and "error" not in answer:
        return f"{row}: left out, since every reward gave None"
    if answer["reward"] is None:
        return f"{row}: failed\n{_indented('error', answer['error'])}"
    named = {name[8:].removesuffix("/mean"): x for name, x in answer["metrics"].items() if name.startswith("rewards/")}
    parts = ", ".join(f"{name} {value:g}" for name, value in named.items())
    head = f"{row}: reward {answer['reward']:g}"
    if len(named) > 1:
        head += f" ({parts})"
    head += f", {answer['tokens']} tokens"
    if answer["stop_reason"] == "length":
        head += ", cut off"
    before = answer["prompt"][:-1] if whole_prompt and isinstance(answer["prompt"], list) else []
    lines = [(message["role"], spoken(message)) for message in before]
    lines += [("prompt", question(answer))] if answer["prompt"] else []
    after = answer.get("messages") or [{"role": "assistant", "content": answer["text"]}]
    lines += [(message["role"], spoken(message)) for message in after]
    return "\n".join([head, *itertools.starmap(_indented, lines)])


def _indented(label: str, text: str) -> str:
    text = shortened(text, SHOWN_CHARACTERS)
    return f"  {label:<10} " + text.replace("\n", "\n" + " " * 13)
