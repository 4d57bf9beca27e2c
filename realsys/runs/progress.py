"""A run's progress display: a bar on a terminal, and plain lines elsewhere."""

import contextlib
import json
import shlex
import sys
import time
from datetime import timedelta
from pathlib import Path
from typing import Any, Self

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn, TimeRemainingColumn

from realsys.chat.messages import spoken
from realsys.config import RunConfig
from realsys.data.training_order import prompts_per_epoch
from realsys.protocol import DataSurvey, EvalAnswer, EvaluationNews, News
from realsys.runs.folder.best import BEST, best_record
from realsys.runs.folder.files import by_step
from realsys.terminal import say

FLAT_STEPS = 3  # warn after this many steps in a row in which no group's rewards differ
SHOWN_QUESTIONS = 5


def say_skipped(path: str, rows: int, skipped: list[int], limit: int) -> None:
    if skipped:
        listed = ", ".join(map(str, skipped[:20])) + (", ..." if len(skipped) > 20 else "")
        say(
            f"warning: {len(skipped)} of the {rows} prompts in {path} are too long (over {limit} tokens) and are "
            f"skipped. Their rows, from 0: {listed}"
        )


def question(answer: EvalAnswer) -> str:
    prompt = answer["prompt"] or f"row {answer['row']}"
    return prompt if isinstance(prompt, str) else spoken(prompt[-1])


class Display:
    """Shows the master's news."""

    def __init__(self, run: RunConfig) -> None:
        self._run, self._started = run, time.monotonic()
        self.step, self.steps = 0, run.trainer.steps
        self._surveyed = False
        self._flat_steps, self._said_flat = 0, False
        self._said_unsaved = False
        self._bar = Progress(
            BarColumn(),
            MofNCompleteColumn(),
            TimeElapsedColumn(),
            TimeRemainingColumn(),
            TextColumn("{task.description}", markup=False),
            console=Console(),
            disable=not sys.stdout.isatty(),
            refresh_per_second=1,
            speed_estimate_period=3600,
            transient=True,
        )
        self._task = self._bar.add_task("starting the workers", total=None)

    def __enter__(self) -> Self:
        if not self._bar.disable:
            self._bar.start()
        return self

    def __exit__(self, *exc_info: object) -> None:
        if not self._bar.disable:
            self._bar.stop()

    def show(self, news: News) -> None:
        if news["kind"] == "survey":
            self._survey(news["data"])
        elif news["kind"] == "position":
            self._position(news["step"])
        elif news["kind"] == "step":
            self._step(news["metrics"])
        elif news["kind"] == "evaluation":
            self._evaluation(news)
        elif news["kind"] == "finished":
            self._finished(news["step"])

    def _survey(self, data: dict[str, DataSurvey]) -> None:
        if self._surveyed:  # a restarted master sends this again
            return
        self._surveyed = True
        for source in self._run.sources:
            say_skipped(source.path, **data[source.key])
        self.steps = self._run.trainer.last_step(prompts_per_epoch(self._run, data))

    def _position(self, step: int) -> None:
        self._bar.reset(self._task, total=self.steps, completed=step, description="generating")
        if step < self.step or (step and not self.step):
            say(
                f"going on from the checkpoint of step {step}" if step else "going back to the start: no checkpoint yet"
            )
        self.step = step

    def _step(self, metrics: dict[str, Any]) -> None:
        if not (step := metrics["step"]):
            return
        self.step = max(self.step, step)
        parts = [f"reward {metrics['reward']:.3f}"] if "reward" in metrics else []
        parts += [f"loss {metrics['loss']:.3f}"] if self._run.trainer.is_supervised else []
        parts += [f"KL to the teacher {metrics['distill/kl']:.3f}"] if "distill/kl" in metrics else []
        parts += [f"length {metrics['completions/mean_length']:.1f}"]
        parts += [] if self._run.trainer.is_supervised else [f"staleness {metrics['staleness/max']}"]
        text = "  ".join([*parts, f"{metrics['time/step']:.1f} s"])
        text += f"  failed episodes {metrics['rollouts/failed']}" if metrics["rollouts/failed"] else ""
        text += f"  rejected groups {metrics['rollouts/rejected']}" if metrics["rollouts/rejected"] else ""
        self._bar.update(self._task, completed=step, description=text)
        if self._bar.disable:
            say(f"step {step}/{self.steps}  {text}")
        if metrics["skipped_updates"]:
            say(f"warning: at step {step} the gradient was not finite, so the update was skipped")
        if self._run.trainer.mask_truncated and metrics["completions/clipped_ratio"] == 1:
            say(f"warning: at step {step} every answer was cut off, so trainer.mask_truncated left nothing to train")
        if (needed := metrics.get("rollouts/needed_bytes")) and not self._said_unsaved:
            self._said_unsaved = True
            say(
                f"step {step} is saved only in part, so it can't be replayed: its rollouts need about {needed} bytes, "
                f"and rollout.max_saved_bytes is {self._run.rollout.max_saved_bytes}. This is said only once"
            )
        self._flat_steps = self._flat_steps + 1 if metrics.get("frac_reward_zero_std") == 1 else 0
        compares = not (self._run.trainer.critic or self._run.trainer.distill) and self._run.rollout.group_size > 1
        if compares and not self._said_flat and self._flat_steps == min(FLAT_STEPS, self.steps or FLAT_STEPS):
            self._said_flat = True
            say("warning: there is no learning signal. It comes from comparing answers, and no group's rewards differ")

    def _evaluation(self, evaluation: EvaluationNews) -> None:
        for line in evaluation["summary"]:
            say(f"evaluation at step {evaluation['step']}: {line}")

    def _finished(self, step: int) -> None:
        _say_first_and_last_answers(Path(self._run.run_dir))
        took = timedelta(seconds=round(time.monotonic() - self._started))
        say(f"\nfinished at step {step}, in {took}. The model is in {self._run.run_dir}/final")
        if (metric := self._run.checkpoint.best) and (best := best_record(folder := Path(self._run.run_dir, BEST))):
            say(f"The best {metric} was {best['value']:.4g}, at step {best['step']}. That model is in {folder}")
        say(f"For its curves, timeline and answers: realsys report {shlex.quote(self._run.run_dir)}")


def _say_first_and_last_answers(run_dir: Path) -> None:
    """Reads them from the run folder, since the first evaluation may be from before a resume."""
    files = list(by_step(run_dir / "eval", ".jsonl").items())
    evaluations = {step: _first_answers(path) for step, path in files[:1] + files[1:][-1:]}
    last = max(evaluations, default=0)
    sets = evaluations.get(last, {})
    for name, rows in sets.items():
        for row, (asked, _) in list(rows.items())[: max(1, SHOWN_QUESTIONS // len(sets))]:
            say(f"\n{_excerpt(asked or f'row {row}')}")
            for step, earlier in evaluations.items():
                found = earlier.get(name, {}).get(row)
                if found and (found[0] == asked or not (found[0] and asked)):  # a resume may have changed the data
                    say(f"  step {step:<{len(str(last))}}  {found[1]}")


def _first_answers(path: Path) -> dict[str | None, dict[int, tuple[str | None, str]]]:
    """By set and row, the question and its first sample's result, for the first rows. Damaged lines are left out."""
    sets: dict[str | None, dict[int, tuple[str | None, str]]] = {}
    with contextlib.suppress(OSError), open(path, "rb") as file:
        for line in file:
            with contextlib.suppress(ValueError, LookupError, TypeError, AttributeError):
                answer = json.loads(line)
                if len(rows := sets.setdefault(answer.get("source"), {})) < SHOWN_QUESTIONS:
                    reward = answer["reward"]
                    result = "failed" if reward is None else f"reward {reward:.2f}  {_excerpt(answer['text'])}"
                    rows.setdefault(answer["row"], (question(answer) if answer["prompt"] else None, result))
    return sets


def _excerpt(text: str) -> str:
    return repr(text if len(text) <= 120 else f"{text[:60]} ... {text[-55:]}")
