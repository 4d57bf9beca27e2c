"""The learning rate's schedule. It follows from the step and the ledger alone, so a resumed run needs no state."""

import math
from collections.abc import Mapping

from realsys.runs import config


def last_step(settings: config.Trainer, prompts: int, closed: Mapping[str, int]) -> int:
    """Where the run will end, with `prompts` an epoch, if no more are rejected or given up than `closed` counts."""
    if settings.epochs is None:
        return settings.steps or 1
    trained = settings.epochs * prompts - closed["rejected"] - closed["failed"]
    return min(settings.steps or 1 << 62, math.ceil(trained / settings.batch_size))


def lr_scale(settings: config.Trainer, step: int, last: int) -> float:
    """For a step from 1 to `last`. Neither end of a schedule is 0, which would waste a batch."""
    warmup = settings.warmup_steps
    if step <= warmup:
        return step / warmup
    if settings.lr_schedule == "constant":
        return 1.0
    done = (step - 1 - warmup) / (max(last, step) - warmup)
    left = 1 - done if settings.lr_schedule == "linear" else (1 + math.cos(math.pi * done)) / 2
    return settings.min_lr_ratio + (1 - settings.min_lr_ratio) * left
