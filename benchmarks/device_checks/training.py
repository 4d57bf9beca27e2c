"""Times the trainer's whole step, with its optimiser, against the card's matrix rate."""

import statistics
from pathlib import Path

import torch

from device_checks.ceilings import matrix_rate
from device_checks.figures import record, record_speed
from device_checks.trainers import planned_trainer, random_groups
from device_checks.workload import ON_CARD, SAMPLES, seconds
from realsys.models.outline import Shape

GROUPS, PROMPT, ANSWER, STEPS = (16, 128, 512, 3) if ON_CARD else (2, 8, 16, 1)


def main(scratch: Path, device: torch.device) -> None:
    rate = matrix_rate()
    torch.cuda.empty_cache()
    planned = planned_trainer(scratch, PROMPT, ANSWER, trainer={"batch_size": GROUPS}, rollout={"group_size": SAMPLES})
    groups = random_groups(GROUPS, SAMPLES, PROMPT, ANSWER)
    planned.step(groups)  # it compiles the kernels, and makes Adam's state
    step = statistics.median(seconds(planned.step, groups) for _ in range(STEPS))
    flops = GROUPS * _flops(planned.work.shape)
    record("a step's arithmetic", flops / 1e12, "TFLOP")
    record_speed("a step", step, "s")
    record_speed("training", GROUPS * SAMPLES * ANSWER / step, "answer tokens/s")
    record_speed("training as a share of the matrix rate", 100 * flops / step / rate, "%", ("at least", 45))


def _flops(shape: Shape) -> int:
    """That a group needs, forward and back. Its prompt counts once, and nothing that is computed again counts."""
    head, fed = shape.vocabulary * shape.hidden, ANSWER - 1  # an answer's last token is only a target
    layers = shape.parameters - head  # the embedding is tied to the head
    pairs = PROMPT * (PROMPT + 1) // 2 + SAMPLES * (fed * PROMPT + fed * (fed + 1) // 2)  # of a query and a key
    products = layers * (PROMPT + SAMPLES * fed) + head * SAMPLES * ANSWER + 2 * shape.layers * shape.queries * pairs
    return 6 * products
