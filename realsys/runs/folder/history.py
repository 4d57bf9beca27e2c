"""A run's per-step files: metrics, ledger, rollouts and evaluations. A rollback moves later steps to `undone/`."""

import json
import os
import shutil
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from realsys.protocol import EvalAnswer, GroupFailure, StepRecord
from realsys.runs.folder.files import append_whole, by_step, free_name, json_line, sync, write_whole
from realsys.terminal import say

ROWS_FOLDER = "rows"  # the rows that functions gave
# The folders that have a file for each step, and those files' suffixes.
STEP_FOLDERS = {"rollouts": ".jsonl", "batches": ".msgpack.gz", "eval": ".jsonl", "failed_episodes": ".jsonl"}


class History:
    def __init__(self, run_dir: str | Path) -> None:
        self._folder = Path(run_dir)
        self._metrics, self._ledger = self._folder / "metrics.jsonl", self._folder / "ledger.jsonl"
        self.last: dict[str, Any] = {"step": -1}  # the last line of the metrics

    def rewind(self, step: int) -> None:
        """Set aside everything after `step`, and a last line that a crash cut short."""
        self.last, metrics_end = _last_kept(self._metrics, step)
        ends = {self._metrics: metrics_end, self._ledger: _last_kept(self._ledger, self.last["step"])[1]}
        ends = {path: end for path, end in ends.items() if path.exists() and path.stat().st_size > end}
        later = [path for at, path in self.step_files() if at > step]
        if not ends and not later:
            return
        aside = self._set_aside(f"after_step_{step}", later)
        for path, end in ends.items():
            with open(path, "r+b") as file, open(aside / path.name, "xb") as tail:
                file.seek(end)
                shutil.copyfileobj(file, tail)
            sync(aside / path.name, aside)
            os.truncate(path, end)
        say(f"the history after step {step} is undone, and set aside in {aside}")

    def copy_to(self, run_dir: Path, step: int) -> None:
        """Give a branch the metrics and the ledger up to `step`, unless it has its own already."""
        last, metrics_end = _last_kept(self._metrics, step)
        for path, end in ((self._ledger, _last_kept(self._ledger, last["step"])[1]), (self._metrics, metrics_end)):
            if end and not (run_dir / path.name).exists():
                with open(path, "rb") as file:
                    write_whole(run_dir / path.name, [file.read(end).decode(errors="replace")], durable=True)

    def append(self, metrics: dict[str, Any], prompts: dict[str, Any] | None) -> None:
        """Record a step. The metrics line is written last, because it marks the step as recorded."""
        for path, record in ((self._ledger, prompts), (self._metrics, metrics)):
            if record is not None:
                append_whole(path, json_line({"step": metrics["step"], **record}))
        self.last = metrics

    def complete(self, results: list[StepRecord]) -> list[dict[str, Any]]:
        """Record those of a checkpoint's recent step results that the history lacks. Returns their metrics lines."""
        last = results[-1]["step"]
        recorded = max(0, _last_kept(self._metrics, last)[0]["step"])
        missing = [result for result in results if result["step"] > recorded]
        lines = list(map(metrics_line, missing))
        if missing:
            self.rewind(last)
            for line, result in zip(lines, missing, strict=True):
                self.append(line, result["prompts"])
            self.flush()
        return lines

    def close_ledger(self, closed: dict[str, list[Any]]) -> None:
        """Note the prompts that were rejected or given up after the last batch was taken."""
        if any(closed.values()):
            append_whole(self._ledger, json_line({"step": self.last["step"], "trained": [], **closed}))

    def amend(self, metrics: dict[str, Any]) -> None:
        """Add `metrics` to the last line of `metrics.jsonl`."""
        self.last |= metrics
        lines = self._metrics.read_text(encoding="utf-8").splitlines(keepends=True)
        write_whole(self._metrics.resolve(), [*lines[:-1], json_line(self.last)], durable=True)

    def save_answers(self, step: int, answers: list[EvalAnswer]) -> None:
        self._save("eval", step, map(json_line, answers))

    def save_failures(self, step: int, failures: list[GroupFailure]) -> None:
        if failures:
            self._save("failed_episodes", step, map(json_line, failures))

    def save_rollouts(self, step: int, lines: Iterable[str], batch: Iterable[bytes] | None = None) -> None:
        """`batch` is written last, because it marks the step as saved in full."""
        self._save("rollouts", step, lines)
        if batch:
            self._save("batches", step, batch)

    def step_file(self, kind: str, step: int) -> Path:
        return self._folder / kind / f"step_{step}{STEP_FOLDERS[kind]}"

    def step_files(self) -> list[tuple[int, Path]]:
        return [each for kind, suffix in STEP_FOLDERS.items() for each in by_step(self._folder / kind, suffix).items()]

    def flush(self) -> None:
        sync(*(path for path in (self._ledger, self._metrics) if path.exists()))

    def _save(self, kind: str, step: int, lines: Iterable[str | bytes]) -> None:
        if os.path.lexists(path := self.step_file(kind, step)):
            say(f"{path} is written anew. The one before is in {self._set_aside(f'step_{step}', [path])}")
        write_whole(path, lines)

    def _set_aside(self, name: str, paths: list[Path]) -> Path:
        (aside := free_name(self._folder / "undone" / name)).mkdir(parents=True)
        for path in paths:
            (aside / path.parent.name).mkdir(exist_ok=True)
            shutil.move(path, aside / path.parent.name / path.name)
        return aside


def metrics_line(result: StepRecord) -> dict[str, Any]:
    """A step's metrics line from the trainer's result, without the metrics of the weight update or evaluation."""
    line = {"step": result["step"], **result["metrics"], "logprob_gap": None}
    if result["step"]:
        seconds = line.setdefault("time/step", line["time/wait"] + line["time/train"] + line["time/publish"])
        line["tokens_per_second"] = line["completions/tokens"] / seconds
    return line


def _last_kept(path: Path, step: int) -> tuple[dict[str, Any], int]:
    """The last record up to `step`, and the offset at which it ends. Unreadable lines before it stay where they are."""
    last, end = {"step": -1}, 0
    if path.exists():
        with open(path, "rb") as file:
            for line in file:
                try:
                    if not line.endswith(b"\n") or (record := json.loads(line))["step"] > step:
                        break
                except (ValueError, LookupError, TypeError):
                    continue
                last, end = record, file.tell()
    return last, end
