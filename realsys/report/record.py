"""Reads a run's files, while the run may be appending to them or rolling back to a checkpoint.

A damaged line hides nothing but itself. It is left out or mended, and `Record.damage` names it.
"""

import bisect
import collections
import contextlib
import json
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from realsys.config.file import read_config
from realsys.errors import ConfigError
from realsys.runs.folder import timeline
from realsys.runs.folder.files import by_step
from realsys.runs.status import ask_status, is_held, read_status

Line = dict[str, Any]

_LARGEST = 1e100  # no run writes a larger number, and sums of squares of such numbers stay finite
_NAMED_LINES = 5
_OF_EVERY_STEP = ("loss", "completions/tokens", "staleness/max", "time/step", "time/wait", "time/train")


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
        self._damaged = collections.defaultdict[Path, set[int]](set)  # line numbers
        self._metrics = _Tail(run_dir / "metrics.jsonl", self._add_metrics, self._damaged)
        self._events = _Tail(run_dir / "timeline.jsonl", _add_event, self._damaged)
        self._eval_rows: tuple[Path | None, dict[str, int]] = None, {}  # with the file that they were counted in

    def status(self, ask: bool = False) -> dict[str, Any]:
        """The last status that the run wrote, or with `ask` its live one. A damaged one has the state `unknown`."""
        path = self.folder / "status.json"
        with contextlib.suppress(ConfigError, LookupError, TypeError, AttributeError):
            if _is_status(status := ask_status(self.folder) if ask else read_status(self.folder)):
                return status
        if path.exists():
            self.note_damage(path, 1)
        step = max((line["step"] for line in self.metrics()), default=0)
        status = {"state": "unknown", "step": step, "steps": self.config.trainer.steps, "error": None}
        return status | {"live": False, "waiting": [], "workers": []}

    def metrics(self) -> list[Line]:
        """One line for each step, in order. Every value is a number, or None where it was not finite."""
        return self._metrics.read()

    def events(self) -> list[Line]:
        events = self._events.read()
        if (version := max((each.get("format_version", 0) for each in events), default=0)) > timeline.FORMAT_VERSION:
            raise ConfigError(f"the timeline of {self.folder} has format {version}; upgrade realsys")
        return events

    def changes(self) -> list[Line]:
        """For each resume that changed something: its `after_step`, and its `changes` as sentences."""
        lines = self.lines(self.folder / "changes.jsonl", _is_change)
        return [{"after_step": line["after_step"], "changes": line["changes"]} for line in lines]

    def eval_rows(self) -> dict[str, int]:
        """How many rows each evaluation set has, by name, going by the latest evaluation's answers."""
        if (path := max(by_step(self.folder / "eval", ".jsonl").items(), default=(0, None))[1]) != self._eval_rows[0]:
            answers = self.lines(path, _is_eval_answer) if path else ()
            rows = {(answer.get("source", "eval"), answer["row"]) for answer in answers}
            self._eval_rows = path, collections.Counter(name for name, _ in rows)
        return self._eval_rows[1]

    def lines(self, path: Path, is_whole: Callable[[Line], bool]) -> Iterator[Line]:
        return (line for _, line in self.numbered_lines(path, is_whole))

    def numbered_lines(self, path: Path, is_whole: Callable[[Line], bool]) -> Iterator[tuple[int, Line]]:
        """Yield the JSON objects that pass `is_whole`, and note the other lines as damaged. NaN is read as None.

        `is_whole` may raise where a key is missing or has the wrong type. A missing file has no lines, since a rollback
        may have moved it.
        """
        with contextlib.suppress(FileNotFoundError), open(path, "rb") as file:
            for number, text in enumerate(file, 1):
                if not text.strip():
                    continue
                line, is_intact = _parse(text)
                if line is not None and not _passes(is_whole, line):
                    line, is_intact = None, False
                if not is_intact:
                    self.note_damage(path, number)
                if line is not None:
                    yield number, line

    def note_damage(self, path: Path, number: int) -> None:
        self._damaged[path].add(number)

    def damage(self) -> list[str]:
        """A warning for each file in which damaged lines have been found so far."""
        return [
            f"{os.path.relpath(path, self.folder)}, {_name_lines(sorted(numbers))}. The rest is shown"
            for path, numbers in self._damaged.items()
            if numbers
        ]

    def _add_metrics(self, lines: list[Line], line: Line) -> bool:
        """Insert the line at its step, without its damaged values. Returns whether it was intact."""
        if isinstance(line["step"], float) and line["step"].is_integer():  # as a data frame writes the file back
            line["step"] = int(line["step"])
        if not _is_step(step := line["step"]):
            return False
        place = bisect.bisect_left(lines, step, key=lambda each: each["step"])
        is_last = place == len(lines)
        if not is_last and lines[place]["step"] == step:
            return False
        kept = {name: value for name, value in line.items() if value is None or is_number(value)}
        lines.insert(place, kept)
        earlier = lines[place - 1] if place else {}
        lacks_one = any(name in earlier and name not in kept for name in _OF_EVERY_STEP)
        lacks_reward = self.config.trainer.needs_reward and "reward" in (earlier | kept) and kept.get("reward") is None
        return is_last and len(kept) == len(line) and not lacks_one and not lacks_reward


def is_number(value: Any) -> bool:
    return type(value) in (int, float) and -_LARGEST < value < _LARGEST


def _parse(text: bytes) -> tuple[Line | None, bool]:
    """The line's object, if it is one, and whether it is strict JSON, as all that a run writes is."""
    constants: list[str] = []
    try:
        line = json.loads(text, parse_constant=constants.append) if _may_have_constant(text) else json.loads(text)
    except (ValueError, RecursionError):
        return None, False
    return (line, not constants) if isinstance(line, dict) else (None, False)


def _may_have_constant(text: bytes) -> bool:
    """`json.loads` builds a decoder for each call that has an option, which costs more than a short line does."""
    return b"NaN" in text or b"Infinity" in text


def _passes(check: Callable[..., bool], *args: Any) -> bool:
    try:
        return check(*args)
    except (LookupError, TypeError, ValueError, AttributeError, ArithmeticError):
        return False


def _is_step(value: Any) -> bool:
    return type(value) is int and 0 <= value < 1 << 53  # JavaScript holds no larger integer exactly


def _is_change(line: Line) -> bool:
    changes = line["changes"]
    return _is_step(line["after_step"]) and isinstance(changes, list) and all(isinstance(x, str) for x in changes)


def _is_eval_answer(line: Line) -> bool:
    return type(line["row"]) is int and isinstance(line.get("source", ""), str)


def _is_status(status: dict[str, Any]) -> bool:
    def is_worker(worker: dict[str, Any]) -> bool:
        texts = [worker["name"], worker["state"], worker["host"] or "", worker.get("error") or ""]
        is_named = all(isinstance(text, str) for text in texts) and worker["name"].rpartition("/")[2].isdecimal()
        return is_named and _is_step(worker["restarts"])

    texts = [status["state"], status["error"] or "", *status["waiting"]]
    are_numbers = _is_step(status["step"]) and _is_step(status["steps"] or 0) and is_number(status["time"])
    are_lists = isinstance(status["waiting"], list) and isinstance(status["workers"], list)
    return (
        all(isinstance(x, str) for x in texts) and are_numbers and are_lists and all(map(is_worker, status["workers"]))
    )


def _add_event(events: list[Line], event: Line) -> bool:
    """Append the event if it is whole. Returns whether it was."""
    kind = event["kind"]
    if not isinstance(kind, str) or not is_number(event["time"]) or not _is_step(event.get("format_version", 0)):
        return False
    if "seconds" in event or kind in timeline.SPAN_KINDS:
        is_whole = is_number(event["seconds"]) and event["seconds"] >= 0 and _is_step(event["step"])
    else:
        is_whole = all(isinstance(value, str) or is_number(value) for value in event.values())
        is_whole = is_whole and all(type(event[key]) is of for key, of in timeline.MARK_FIELDS.get(kind, {}).items())
    if is_whole:
        events.append(event)
    return is_whole


def _name_lines(numbers: list[int]) -> str:
    first, *others = map(str, numbers[:_NAMED_LINES])
    text = f"line {first} is damaged"
    if others:
        text += f", as {'is line' if len(others) == 1 else 'are lines'} {', '.join(others)}"
    if len(numbers) > _NAMED_LINES:
        text += f" and {len(numbers) - _NAMED_LINES} more"
    return text


class _Tail:
    """A file of JSON lines, of which only what is new is read again.

    `add(lines, line)` adds what it can use of a line, and returns whether the line was intact.
    """

    def __init__(self, path: Path, add: Callable[[list[Line], Line], bool], damaged: dict[Path, set[int]]) -> None:
        self._path, self._add, self._damaged = path, add, damaged[path]
        self._lines: list[Line] = []
        self._size, self._count, self._last = 0, 0, b""  # the bytes and lines that have been read, and the last line

    def read(self) -> list[Line]:
        if not self._path.exists():
            self._forget()
            return []
        with open(self._path, "rb") as file:
            file.seek(self._size - len(self._last))
            if self._last and file.readline() != self._last:  # the file has been cut, or its last line amended
                self._forget()
                file.seek(0)
            for text in file:
                if not text.endswith(b"\n") and is_held(self._path.parent):  # a live run is still writing the line
                    break
                self._size, self._count, self._last = self._size + len(text), self._count + 1, text
                if text.strip():
                    line, is_strict = _parse(text)
                    if line is None or not _passes(self._add, self._lines, line) or not is_strict:
                        self._damaged.add(self._count)
        return self._lines

    def _forget(self) -> None:
        self._lines, self._size, self._count, self._last = [], 0, 0, b""
        self._damaged.clear()
