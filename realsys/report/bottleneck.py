"""What a run's steps spend their time on, and the setting that would shorten the largest part."""

import bisect
import math
import statistics
from typing import NamedTuple

from realsys.config import RunConfig
from realsys.report.record import Line

PARTS = ("training", "generation", "workflow", "reward", "updates", "evaluation", "checkpoints")
_LONG_TAIL = 3  # the ratio of the longest answer to the mean that counts as a long tail
_NOTABLE = 0.2  # of the time


class Verdict(NamedTuple):
    shares: dict[str, float]  # of the steps' time, by what the trainer did or waited for
    bottleneck: str
    finding: str
    setting: str  # as an override
    reason: str

    def __str__(self) -> str:
        return f"{self.finding} Try {self.setting}: {self.reason}"


def judge(run: RunConfig, metrics: list[Line], events: list[Line], last: int = 0) -> Verdict | None:
    """Find the bottleneck of all steps, or of the `last` ones. Steps near a start, fault or pause are left out."""
    steps = [line for line in metrics[-last:] if line.get("time/step")]
    excluded = _disturbed_steps(events) | {1, 2}  # the first two steps fill the pipeline
    if not (steps := [line for line in steps if line["step"] not in excluded]):
        return None
    by_step = {line["step"]: line for line in metrics}
    splits = [_split(run, line, *(by_step.get(line["step"] - back, {}) for back in (1, 2))) for line in steps]
    seconds = {part: sum(split[part] for split in splits) for part in PARTS}
    shares = {part: each / sum(seconds.values()) for part, each in seconds.items()}
    largest = max(shares, key=lambda part: shares[part])
    finding = "is the bottleneck: it works" if largest == "training" else f"waits for {_NAMES.get(largest, largest)}"
    advice = _advice(run, largest, shares, steps)
    return Verdict(shares, largest, f"The trainer {finding} {shares[largest]:.0%} of the time.", *advice)


def _interruptions(events: list[Line]) -> list[tuple[float, float]]:
    """The time intervals from each start, fault or pause until the run was working normally again."""
    found, open_since = [], dict[str, float]()
    for event in events:
        kind, time, who = event["kind"], event["time"], event.get("worker", "")
        if kind in ("fault", "pause"):
            open_since.setdefault(who, time)
        elif kind in ("recovery", "resume") and who in open_since:
            found.append((open_since.pop(who), time))
        elif kind == "start":
            found += [(since, time) for since in open_since.values()]
            open_since = {"start": time}
        elif kind == "train" and "start" in open_since:
            found.append((open_since.pop("start"), time))
    return found + [(since, math.inf) for since in open_since.values()]


def _disturbed_steps(events: list[Line]) -> set[int]:
    trained = [(event["time"] + event["seconds"], event["step"]) for event in events if event["kind"] == "train"]
    ends, disturbed = [end for end, _ in trained], set[int]()
    for since, until in _interruptions(events):
        disturbed.update(step for _, step in trained[bisect.bisect(ends, since) : bisect.bisect(ends, until) + 2])
    return disturbed


def _split(run: RunConfig, line: Line, before: Line, earlier: Line) -> dict[str, float]:
    """Split a step's seconds among PARTS. Overlapping updates and evaluations count only while the trainer waited."""

    def seconds(name: str, of: Line = line) -> float:
        return of.get(f"time/{name}") or 0.0

    wait, held = seconds("wait"), max(0.0, seconds("step") - seconds("wait") - seconds("train") - seconds("publish"))
    evaluation = min(held, seconds("eval", before) + seconds("eval", earlier))
    # Without staleness, no group of this step starts before the servers have the last version.
    gated = min(wait, seconds("update", before)) if run.rollout.max_staleness == 0 else 0.0
    saved = run.checkpoint.every and before.get("step", 0) % run.checkpoint.every == 0
    checkpoints = seconds("publish") if saved and before else 0.0
    split = {"training": seconds("train"), "evaluation": evaluation, "checkpoints": checkpoints}
    split["updates"] = gated + held - evaluation + seconds("publish") - checkpoints
    phases = {name: seconds(name) for name in ("generation", "workflow", "reward")}
    if not any(phases.values()):  # a line that was restored from a checkpoint lacks these times
        phases["generation"] = 1.0
    return split | {name: (wait - gated) * each / sum(phases.values()) for name, each in phases.items()}


_NAMES = {"workflow": "the workflow's own code and tools", "reward": "the reward", "updates": "weight updates"}


def _advice(run: RunConfig, largest: str, shares: dict[str, float], lines: list[Line]) -> tuple[str, str]:
    def mean(name: str) -> float:
        return statistics.fmean(line.get(name) or 0 for line in lines)

    def more(worker: str) -> str:
        return f"workers.{worker}.count={2 * run.workers[worker].count}"

    rollout, trainer = run.rollout, run.trainer
    window = (rollout.max_staleness + 1) * trainer.batch_size
    further = f"rollout.max_staleness={min(1000, max(2, 2 * rollout.max_staleness))}"
    if largest == "evaluation" and run.eval.every:
        return f"eval.every={4 * run.eval.every}", "the next version waits for each. Or lower eval.limit."
    if largest == "evaluation":
        return f"eval.limit={max(1, (run.eval.limit or 256) // 4)}", "the first version waits for it."
    if largest == "checkpoints":
        return f"checkpoint.every={4 * (run.checkpoint.every or 1)}", "the next update waits until each is written."
    if trainer.is_supervised and largest not in ("training", "updates"):
        return more("rollout_worker"), "they read and encode the rows."
    takes_turns = rollout.max_staleness == 0 and not run.colocate and not trainer.is_supervised
    if takes_turns and _NOTABLE < shares["training"] < 1 - _NOTABLE:
        return further, "generation and training now take turns, and would overlap."
    if largest == "training":
        if trainer.activation_checkpointing:
            return "trainer.activation_checkpointing=null", "the memory plan then saves a forward pass, if it can."
        return more("model_worker"), "ranks share a step, if there are GPUs or cores for them. More servers won't help."
    if largest == "updates":
        if run.server.drain_for_updates:
            return "server.drain_for_updates=false", "each update now waits for the longest running request."
        if rollout.max_staleness == 0 and not trainer.is_supervised:
            return further, "updates would then overlap generation."
        return f"trainer.batch_size={2 * trainer.batch_size}", "an update takes longer than a step, whatever its size."
    if rollout.max_concurrent and rollout.max_concurrent < window:
        return f"rollout.max_concurrent={window}", "fewer groups run at once than staleness allows."
    if largest == "reward":
        if rollout.reward_processes * run.workers["rollout_worker"].count < window:
            count = math.ceil(window / run.workers["rollout_worker"].count)
            return f"rollout.reward_processes={count}", "groups queue for a process, unless the reward is async."
        return further, "more groups would be scored at once."
    if largest == "workflow":
        return further, f"more episodes would run at once. If they compute rather than wait, {more('rollout_worker')}."
    if mean("completions/max_length") > _LONG_TAIL * mean("completions/mean_length"):
        return further, "each step waits for its longest answer, and others could be generated meanwhile."
    rejected = ""
    if mean("rollouts/rejected") > trainer.batch_size:
        rejected = " Most groups are rejected, and each must be replaced."
    return more("generation_server"), f"if there are GPUs or cores for them; `realsys scale` adds them now.{rejected}"
