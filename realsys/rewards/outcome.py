"""The result of one reward for one answer."""

import contextlib
import os
import traceback
from dataclasses import dataclass, field
from typing import Any

import realsys

_MAX_EXTRA_CHARACTERS = 10_000

# What realsys itself writes to metrics.jsonl. An evaluation's names are here without their "eval/".
_OWN_METRICS = frozenset(
    {"step", "reward", "reward_std", "frac_reward_zero_std", "loss", "kl", "entropy", "grad_norm", "learning_rate"}
    | {"skipped_updates", "logprob_gap", "tokens_per_second", "overlong_penalty", "failed", "unscored"}
)
_OWN_PREFIXES = (
    "time/",
    "eval/",
    "staleness/",
    "completions/",
    "rollouts/",
    "sources/",
    "critic/",
    "sampling/",
    "clip_ratio/",
    "pass@",
)


@dataclass
class RewardOutcome:
    value: float | None = None  # if `problem` is None too, the reward does not apply to this answer
    problem: str | None = None
    metrics: dict[str, float] = field(default_factory=dict)
    notes: dict[str, str] = field(default_factory=dict)  # the non-numeric values that the reward logged

    @classmethod
    def of(cls, reward: str, result: Any) -> "RewardOutcome":
        if isinstance(result, BaseException):
            return cls(problem=f"the reward {reward} raised:\n{users_trace(result)}")
        if (number := as_number(result)) is None and result is not None:
            return cls(problem=f"the reward {reward} gave {result!r:.80}, which is not a finite number")
        return cls(number)

    def add_extra(self, reward: str, name: str, value: Any) -> None:
        if (number := as_number(value)) is not None:
            name = "logged_mean" if name == "mean" else name  # rewards/<reward>/mean is the reward itself
            self.metrics[f"rewards/{reward}/{name}"] = number
        elif value is not None:
            self.notes[f"{reward}/{name}"] = str(value)[:_MAX_EXTRA_CHARACTERS]


def is_reserved_metric(metric: str) -> bool:
    """Whether a user's metric of this name needs a prefix, so that it and realsys's own are both kept."""
    return metric in _OWN_METRICS or metric.startswith(_OWN_PREFIXES)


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
