"""Reads a run's files, while the run may be appending to them or rolling back to a checkpoint."""

import contextlib
import json
import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

from realsys.config.file import read_config
from realsys.errors import ConfigError
from realsys.runs.folder import timeline
from realsys.runs.folder.files import by_step

Line = dict[str, Any]


class Record:
    def __init__(self, run_dir: Path) -> None:
        if run_dir.suffix in (".yaml", ".yml") and run_dir.is_file():
            raise ConfigError(f"{run_dir} is a config; give its run's folder, {read_config(run_dir).run_dir}")
        if not (run_dir / "config.yaml").is_file() or not (run_dir / "run.json").is_file():
            inside = sorted(
                path.parent for pattern in ("*/run.json", "runs/*/run.json") for path in run_dir.glob(pattern)
            )
            raise ConfigError(
                f"{run_dir} is not the folder of a run" + (f"; did you mean {inside[0]}?" if inside else "")
            )
        self.folder, self.config = run_dir, read_config(run_dir / "config.yaml")
        self._metrics = _Tail(run_dir / "metrics.jsonl", _is_metrics)
        self._events = _Tail(run_dir / "timeline.jsonl", _is_event)

    def metrics(self) -> list[Line]:
        return self._metrics.read()

    def damage(self) -> list[str]:
        """A warning for each file in which damaged lines have been skipped so far."""
        return [
            f"{tail.path.name}, line {tail.damaged[0]} is damaged, and is left out"
            + (f", as are {len(tail.damaged) - 1} more" if len(tail.damaged) > 1 else "")
            for tail in (self._metrics, self._events)
            if tail.damaged
        ]

    def events(self) -> list[Line]:
        events = self._events.read()
        if (version := max((each.get("format_version", 0) for each in events), default=0)) > timeline.FORMAT_VERSION:
            raise ConfigError(f"the timeline of {self.folder} has format {version}; upgrade realsys")
        return events

    def rollout_files(self) -> dict[int, Path]:
        return by_step(self.folder / "rollouts", ".jsonl")


def parse_line(text: bytes, path: Path, number: int, key: str) -> Line:
    """Parse a JSON line, which must have `key`. Raises ConfigError with the path and line number."""
    try:
        line = json.loads(text)
        line[key]
    except (ValueError, KeyError, TypeError):
        raise ConfigError(f"{path}, line {number} is damaged: it should be a JSON object with {key!r}") from None
    return line


def _is_metrics(line: Line) -> bool:
    return isinstance(line["step"], int) and all(isinstance(value, int | float | None) for value in line.values())


def _is_event(line: Line) -> bool:
    is_span = "seconds" in line or line["kind"] == "train"
    numbers = [line["time"], line.get("format_version", 0), *([line["seconds"], line["step"]] if is_span else [])]
    return isinstance(line["kind"], str) and all(isinstance(x, int | float) and math.isfinite(x) for x in numbers)


class _Tail:
    """A file of JSON lines, of which only what is new is read again. Lines that are not `is_whole` are left out."""

    def __init__(self, path: Path, is_whole: Callable[[Line], bool]) -> None:
        self.path, self._is_whole = path, is_whole
        self._lines: list[Line] = []
        self.damaged: list[int] = []  # line numbers
        self._size, self._count, self._last = 0, 0, b""  # the bytes and lines that have been read, and the last line

    def read(self) -> list[Line]:
        if not self.path.exists():
            self._forget()
            return []
        with open(self.path, "rb") as file:
            file.seek(self._size - len(self._last))
            if file.read(len(self._last)) != self._last:  # it has been cut, or its last line amended
                self._forget()
                file.seek(0)
            for text in file:
                if not text.endswith(b"\n"):  # still being written
                    break
                if text.strip():
                    self._add(text)
                self._size, self._count, self._last = self._size + len(text), self._count + 1, text
        return self._lines

    def _add(self, text: bytes) -> None:
        with contextlib.suppress(ValueError, LookupError, TypeError, AttributeError, RecursionError):
            if self._is_whole(line := json.loads(text)):
                return self._lines.append(line)
        self.damaged.append(self._count + 1)

    def _forget(self) -> None:
        self._lines, self.damaged, self._size, self._count, self._last = [], [], 0, 0, b""
