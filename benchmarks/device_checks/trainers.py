"""A trainer at the 1.5B shape, with the settings that the memory plan gives it on this card, and batches for it."""

import math
import random
from pathlib import Path
from typing import Any, NamedTuple

from device_checks.workload import DEVICE, DTYPE, DTYPE_NAME, SMALL, model_folder
from realsys.config import RunConfig
from realsys.launch.hardware import gpu_memory
from realsys.memory import estimate
from realsys.memory.report import checked_plan, describe_choices
from realsys.memory.workload import Workload, run_workload
from realsys.models.outline import outline
from realsys.rollout.episode import Episode, Sample
from realsys.training.policy import Policy
from realsys.training.trainer import Trainer
from support.training import step


class Planned(NamedTuple):
    trainer: Trainer
    work: Workload
    settings: estimate.PlannedSettings

    def step(self, groups: list[list[Episode]]) -> None:
        metrics = step(self.trainer, groups)
        assert 0 < metrics["grad_norm"] < math.inf and not metrics["skipped_updates"], metrics


def planned_trainer(scratch: Path, prompt: int, answer: int, **sections: Any) -> Planned:
    """As in a run on one card, where it takes turns with a server. `sections` are of the run's config."""
    folder = model_folder(scratch)
    given = {"model": folder, "data": {"train": "-"}, "reward": "math", "sampling": {"max_new_tokens": answer}}
    run = RunConfig.model_validate(given | sections)
    work = run_workload(run, outline(folder), DTYPE_NAME, prompt)
    card = estimate.Device("the GPU", True, gpu_memory(DEVICE.index), ranks=1, servers=1, colocated_servers=1)
    outcome, _ = checked_plan(work, [card])
    print(describe_choices(work, outcome))
    settings = run.with_plan(outcome.plan).trainer
    trainer = Trainer(Policy(folder, DTYPE, DEVICE, settings), settings, {"train": run.sampling})
    return Planned(trainer, work, estimate.PlannedSettings(outcome.plan.trainer, outcome.longest, 0))


def random_groups(count: int, size: int, prompt: int, answer: int) -> list[list[Episode]]:
    """No reward is its group's mean, so no sample's pass is skipped."""
    rng, ids = random.Random(0), range(SMALL["vocab_size"])
    logprobs = [-math.log(len(ids))] * answer  # about what random weights give, so that few tokens are clipped

    def episode(prompt_ids: list[int], reward: float) -> Episode:
        sample = Sample(prompt_ids, rng.choices(ids, k=answer), [1] * answer, logprobs, [0] * answer, "length")
        return Episode([sample], reward=reward)

    prompts = [rng.choices(ids, k=prompt) for _ in range(count)]
    return [[episode(each, 2.0**n) for n in range(size)] for each in prompts]
