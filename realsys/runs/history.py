"""The files that tell what a run has done, step by step. After a rollback they tell only what survived."""

import json
from pathlib import Path
from typing import Any

from realsys.runs.files import by_step, json_line, sync, write_whole


class History:
    def __init__(self, run_dir: str | Path) -> None:
        self._folder = Path(run_dir)
        self._metrics, self._ledger = self._folder / "metrics.jsonl", self._folder / "ledger.jsonl"
        self.last: dict[str, Any] = {"step": -1}  # the last line of the metrics

    def rewind(self, step: int) -> None:
        """Forget everything after `step`, and a line that a crash cut short."""
        self.last = _cut(self._metrics, step)
        _cut(self._ledger, self.last["step"])
        for name in ("rollouts", "eval"):
            for number, path in by_step(self._folder / name, ".jsonl").items():
                if number > step:
                    path.unlink()

    def append(self, metrics: dict[str, Any], prompts: dict[str, Any] | None) -> None:
        """A step is on record once its line is in the metrics, so that comes last."""
        for path, record in ((self._ledger, prompts), (self._metrics, metrics)):
            if record is not None:
                with open(path, "a", encoding="utf-8") as file:
                    file.write(json_line({"step": metrics["step"], **record}))
        self.last = metrics

    def close_ledger(self, closed: dict[str, list[Any]]) -> None:
        """Note the prompts that were rejected or given up after the last batch was taken."""
        if any(closed.values()):
            with open(self._ledger, "a", encoding="utf-8") as file:
                file.write(json_line({"step": self.last["step"], "trained": [], **closed}))

    def amend(self, metrics: dict[str, Any]) -> None:
        """Add to the last line."""
        self.last |= metrics
        lines = self._metrics.read_text(encoding="utf-8").splitlines(keepends=True)
        write_whole(self._metrics, [*lines[:-1], json_line(self.last)])

    def save_answers(self, step: int, answers: list[dict[str, Any]]) -> None:
        write_whole(self._folder / "eval" / f"step_{step}.jsonl", map(json_line, answers))

    def flush(self) -> None:
        sync(*(path for path in (self._ledger, self._metrics) if path.exists()))


def _cut(path: Path, step: int) -> dict[str, Any]:
    """Returns the last line that is kept."""
    last, size = {"step": -1}, 0
    if path.exists():
        with open(path, "r+b") as file:
            for line in file:
                if not line.endswith(b"\n") or (record := json.loads(line))["step"] > step:
                    file.truncate(size)
                    break
                last, size = record, size + len(line)
    return last
