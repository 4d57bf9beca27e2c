"""Splits the time of a run's steps into the trainer's work and what it waited for, and names the largest part."""

import bisect
import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from realsys.config import RunConfig
from realsys.report.record import Line
from realsys.report.remedies import SteadySteps, remedy

PARTS = ("training", "generation", "workflow", "reward", "filter", "updates", "offload", "evaluation", "checkpoints")
_NAMES = {
    "workflow": "the environment, tools and workflow code",
    "reward": "the reward",
    "filter": "the filter (rollout.should_accept)",
    "updates": "weight updates",
    "offload": "colocated servers to offload and reload",
}
_LENGTH_OF_THE_RUN = ("trainer.steps:", "trainer.epochs:")

SpanEnds = dict[tuple[str, int], float]  # by kind and step


class Verdict(NamedTuple):
    shares: dict[str, float]  # of the steps' time, by what the trainer did or waited for
    bottleneck: str
    finding: str
    setting: str  # overrides as on the command line, or "" where no setting would help
    reason: str
    step_seconds: float  # the mean. Batches often arrive in bursts, so the median would miss the waits


def judge(
    run: RunConfig,
    metrics: list[Line],
    events: list[Line],
    changes: Sequence[Line] = (),
    eval_rows: Mapping[str, int] | None = None,
    last: int = 0,
) -> Verdict | None:
    """Find the bottleneck of the steps that ran with the present settings and workers, or of the `last` of them.

    Steps near a start, fault or pause are left out. `eval_rows` has the size of each evaluation set, by name.
    """
    scaled_at, counts = _scaling(events)
    changed_at = [x["after_step"] for x in changes if not all(y.startswith(_LENGTH_OF_THE_RUN) for y in x["changes"])]
    since = max([0, scaled_at, *changed_at]) + 2  # two steps fill the pipeline
    disturbed = _disturbed_steps(events)
    lines = [x for x in metrics[-last:] if x["step"] > since and x["step"] not in disturbed and _is_timed(x)]
    if not lines:
        return None
    by_step = {line["step"]: line for line in metrics}
    ends = {(x["kind"], x["step"]): x["time"] + x["seconds"] for x in events if "seconds" in x}
    previous = [by_step.get(line["step"] - 1, {}) for line in lines]
    earlier = [by_step.get(line["step"] - 2, {}) for line in lines]
    splits = [_split(run, *each, ends) for each in zip(lines, previous, earlier, strict=True)]
    seconds = {part: sum(split[part] for split in splits) for part in (*PARTS, "reward_queue")}
    _charge_evaluations(run, seconds, lines, previous, eval_rows or {})
    queued = seconds.pop("reward_queue")
    seconds["reward"] += queued
    shares = {part: each / sum(seconds.values()) for part, each in seconds.items()}
    largest = max(shares, key=lambda part: shares[part])
    steps = SteadySteps(
        lines=lines,
        shares=shares,
        workers={name: each.count for name, each in run.workers.items()} | counts,
        checkpoints=sum(_follows_checkpoint(run, line, ends) for line in lines),
        queued=queued / seconds["reward"] if seconds["reward"] and "time/reward_queue" in lines[-1] else None,
    )
    doing = "is the bottleneck: it works" if largest == "training" else f"waits for {_name(run, largest)}"
    finding = f"The trainer {doing} {shares[largest]:.0%} of the time."
    return Verdict(shares, largest, finding, *remedy(run, largest, steps), steps.mean("time/step"))


def _name(run: RunConfig, part: str) -> str:
    if part in ("generation", "workflow") and (run.replay_of or run.trainer.is_supervised):
        return "its data"
    if part == "reward" and run.trainer.distill:
        return "the reward and the teacher" if run.trainer.needs_reward else "the teacher"
    return _NAMES.get(part, part)


def _is_timed(line: Line) -> bool:
    return all(line.get(f"time/{name}") is not None for name in ("step", "wait", "train")) and line["time/step"] > 1e-9


def _seconds(line: Line, name: str) -> float:
    return max(0.0, line.get(f"time/{name}") or 0.0)


def _split(run: RunConfig, line: Line, before: Line, earlier: Line, ends: SpanEnds) -> dict[str, float]:
    """Split a step's seconds. Updates and evaluations overlap the step, so they count only while the trainer waited."""
    wait, train, publish, offload = (_seconds(line, name) for name in ("wait", "train", "publish", "offload"))
    held = max(0.0, _seconds(line, "step") - wait - train - publish - offload)  # for an earlier update or evaluation
    evaluating = _seconds(before, "eval") + _seconds(earlier, "eval")
    evaluation = min(held, evaluating)
    if run.colocate and "time/offload" not in line:  # offloading was not timed, but is all that remains
        offload = max(0.0, held - evaluation - _seconds(before, "update"))
        held -= offload
    # Without staleness, no group of this step starts before the servers have the last version.
    is_gated = run.rollout.max_staleness == 0 and not run.trainer.is_supervised
    gated = min(wait, _seconds(before, "update")) if is_gated else 0.0
    if "time/checkpoint" in line:
        checkpoints = min(publish, _seconds(line, "checkpoint"))
    else:
        checkpoints = publish if _follows_checkpoint(run, line, ends) else 0.0
    split = {"training": train, "offload": offload, "evaluation": evaluation, "checkpoints": checkpoints}
    split["updates"] = gated + held - evaluation + publish - checkpoints
    phases = _phases(run, line, ends, beside_evaluation=evaluating > 0)
    total = sum(phases.values())
    return {
        name: split.get(name, 0.0) + (wait - gated) * phases.get(name, 0.0) / total for name in (*PARTS, "reward_queue")
    }


def _phases(run: RunConfig, line: Line, ends: SpanEnds, beside_evaluation: bool) -> dict[str, float]:
    """How the groups of a step's batch spent their time. The wait for the batch is shared in these proportions."""
    phases = {name: _seconds(line, name) for name in ("generation", "workflow", "reward", "filter")}
    step = line["step"]
    if run.rollout.should_accept and "time/filter" not in line and {("batch", step), ("reward", step)} <= ends.keys():
        # The filter was not timed. But nothing else lies between the batch's last reward and its arrival.
        scored = max(ends["reward", step], ends.get(("generation", step), 0.0))
        phases["filter"] = min(_seconds(line, "wait"), max(0.0, ends["batch", step] - scored))
    queue = min(phases["reward"], _seconds(line, "reward_queue"))
    phases["reward"] -= queue
    if beside_evaluation:  # a longer queue than training's own groups can make is the evaluation's
        groups = (run.rollout.max_staleness + 1) * run.trainer.batch_size
        rounds = math.ceil(groups / (run.rollout.reward_processes * run.workers["rollout_worker"].count))
        phases["evaluation"] = max(0.0, queue - (rounds - 1) * phases["reward"])
    phases["reward_queue"] = queue - phases.get("evaluation", 0.0)
    return phases if any(phases.values()) else {"generation": 1.0}  # a line restored from a checkpoint has no phases


def _charge_evaluations(
    run: RunConfig, seconds: dict[str, float], lines: list[Line], previous: list[Line], eval_rows: Mapping[str, int]
) -> None:
    """Evaluations use the same servers as training, so they get their tokens' share of the wait for generation."""
    episodes = run.eval.samples * (sum(eval_rows.values()) or (run.eval.limit or 0) * len(run.eval_sources))
    evaluated = episodes * sum(abs(line.get("eval/completions/mean_length") or 0) for line in previous)
    sampled = sum(abs(line.get("completions/tokens") or 0) for line in lines)
    if evaluated and not run.trainer.is_supervised:
        uncounted = max(0.0, sum(_seconds(line, "eval") for line in previous) - seconds["evaluation"])
        moved = min(uncounted, seconds["generation"] * (evaluated / (evaluated + sampled)))
        seconds["generation"] -= moved
        seconds["evaluation"] += moved


def _follows_checkpoint(run: RunConfig, line: Line, ends: SpanEnds) -> bool:
    every, previous = run.checkpoint.every, line["step"] - 1
    return ("checkpoint", previous) in ends or bool(every and previous % every == 0)


def _scaling(events: list[Line]) -> tuple[int, dict[str, int]]:
    """The step after which the number of workers last changed, and the counts that `realsys scale` has set."""
    trained, scaled_at, counts = 0, 0, dict[str, int]()
    for event in events:
        if event["kind"] == "train":
            trained = event["step"]
        elif event["kind"] == "scale":
            scaled_at, counts[event["worker"]] = trained, max(1, event["count"])
        elif event["kind"] == "start" and counts:  # a resumed run has the config's counts again
            scaled_at, counts = trained, {}
    return scaled_at, counts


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
