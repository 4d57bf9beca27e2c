"""The learning rate's schedule. It follows from the step and the ledger alone, so a resumed run needs no state."""

import math

from realsys import config


def lr_scale(settings: config.TrainerConfig, step: int, last: int) -> float:
    """The learning rate's factor at a step from 1 to `last`. It is never 0, which would waste a batch."""
    warmup = settings.warmup_steps
    if step <= warmup:
        return step / warmup
    if settings.lr_schedule == "constant":
        return 1.0
    done = (step - 1 - warmup) / (max(last, step) - warmup)
    left = 1 - done if settings.lr_schedule == "linear" else (1 + math.cos(math.pi * done)) / 2
    return settings.min_lr_ratio + (1 - settings.min_lr_ratio) * left
