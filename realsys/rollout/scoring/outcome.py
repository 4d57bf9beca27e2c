"""What one reward made of one answer."""

import contextlib
import os
import traceback
from dataclasses import dataclass, field
from typing import Any

import realsys

_MAX_EXTRA_CHARACTERS = 10_000


@dataclass
class Outcome:
    value: float | None = None  # with no problem either, the reward does not apply
    problem: str | None = None
    metrics: dict[str, float] = field(default_factory=dict)
    notes: dict[str, str] = field(default_factory=dict)  # what it logged that is not a number

    @classmethod
    def of(cls, reward: str, result: Any) -> "Outcome":
        if isinstance(result, BaseException):
            return cls(problem=f"the reward {reward} raised:\n{users_trace(result)}")
        if (number := as_number(result)) is None and result is not None:
            return cls(problem=f"the reward {reward} gave {result!r:.80}, which is not a finite number")
        return cls(number)

    def add_extra(self, reward: str, name: str, value: Any) -> None:
        if (number := as_number(value)) is not None:
            self.metrics[f"rewards/{reward}/{name}"] = number
        elif value is not None:
            self.notes[f"{reward}/{name}"] = str(value)[:_MAX_EXTRA_CHARACTERS]


def is_runs_own(metric: str) -> bool:
    """The run's history goes by these names."""
    return metric == "step" or metric.startswith(("time/", "eval/"))


def as_number(value: Any) -> float | None:
    with contextlib.suppress(TypeError, ValueError, OverflowError, RuntimeError):
        if not isinstance(value, str | bytes) and abs(number := float(value)) < 1e30:
            return number
    return None


def users_trace(error: BaseException) -> str:
    """The traceback from the user's first frame on."""
    report = traceback.TracebackException.from_exception(error)
    ours = (os.path.dirname(realsys.__file__) + os.sep, "<frozen")
    report.stack[:] = [frame for frame in report.stack if not frame.filename.startswith(ours)]
    return "".join(report.format()).rstrip()
