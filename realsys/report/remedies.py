"""For each bottleneck, the setting that would shorten it in this run: colocated or not, and on whichever servers."""

import math
import statistics
from typing import NamedTuple

from realsys.config import RunConfig
from realsys.report.record import Line

_LONG_TAIL = 3  # the ratio of the longest answer to the mean that counts as a long tail
_NOTABLE = 0.2  # of the time
_MOST_STALENESS, _MOST_WORKERS = 1000, 4096  # that a config allows
_FULL_SERVER = 256  # sequences at once, assumed of a server whose own limit is not known

Remedy = tuple[str, str]  # overrides as on the command line, or "" where none would help; and the reason


class SteadySteps(NamedTuple):
    """What is known of the steps that were judged."""

    lines: list[Line]
    shares: dict[str, float]
    workers: dict[str, int]  # the counts, by type
    checkpoints: int  # how many were written
    queued: float | None  # the share of the wait for rewards that was spent in the queue for a process, if recorded

    def mean(self, name: str) -> float:
        return statistics.fmean(abs(line.get(name) or 0) for line in self.lines)

    def more(self, worker: str) -> str:
        return f"workers.{worker}.count={min(_MOST_WORKERS, 2 * self.workers[worker])}"


def remedy(run: RunConfig, bottleneck: str, steps: SteadySteps) -> Remedy:
    if bottleneck in _WHATEVER_THE_STALENESS:
        return _WHATEVER_THE_STALENESS[bottleneck](run, steps)
    takes_turns = run.rollout.max_staleness == 0 and not _is_colocated(run, steps)
    if takes_turns and _NOTABLE < steps.shares["training"] < 1 - _NOTABLE and (further := _more_staleness(run, steps)):
        return further, "generation and training now take turns, and would overlap."
    if bottleneck == "training":
        return _training(run, steps)
    if bottleneck == "updates":
        return _updates(run, steps)
    if run.replay_of:
        return "", "A replay reads each step from the original run's folder. Copy that folder to a faster disk."
    if run.trainer.is_supervised:
        return steps.more("rollout_worker"), "rollout workers read and encode the rows."
    if run.rollout.max_concurrent and run.rollout.max_concurrent < _window(run):
        return "rollout.max_concurrent=null", "fewer groups run at once than staleness allows."
    if bottleneck == "generation":
        setting, reason = _generation(run, steps)
        is_wasteful = steps.mean("rollouts/rejected") > run.trainer.batch_size
        return setting, f"{reason} Most groups are rejected, and each must be replaced." if is_wasteful else reason
    return _reward(run, steps) if bottleneck == "reward" else _users_code(run, steps, bottleneck)


def _evaluation(run: RunConfig, steps: SteadySteps) -> Remedy:
    if every := run.eval.every:
        reason = "evaluations share the servers with training, and delay the next update. Or lower eval.limit."
        return f"eval.every={_rarer_by(steps.shares['evaluation']) * every}", reason
    return f"eval.limit={max(1, (run.eval.limit or 256) // 4)}", "the first update waits for the first evaluation."


def _checkpoints(run: RunConfig, steps: SteadySteps) -> Remedy:
    """Either of two settings can make a checkpoint due, so each that is too low is raised."""
    share, settings = steps.shares["checkpoints"], run.checkpoint
    if not steps.checkpoints and settings.best:
        every = _rarer_by(share) * (run.eval.every or 1)
        return f"eval.every={every}", "checkpoint.best has the weights written at each evaluation."
    every = math.ceil(_rarer_by(share) * len(steps.lines) / max(1, steps.checkpoints))
    seconds = math.ceil(every * steps.mean("time/step") * (1 - share))
    overrides = []
    if settings.every_seconds and settings.every_seconds < seconds:
        overrides.append(f"checkpoint.every_seconds={seconds}")
    if settings.every and settings.every < every:
        overrides.append(f"checkpoint.every={every}")
    if not overrides:
        return "", "The next update waits until a checkpoint is written. Put run_dir on a faster disk."
    return " ".join(overrides), "the next update waits until each checkpoint is written."


def _offload(run: RunConfig, steps: SteadySteps) -> Remedy:
    if run.colocate:
        return "colocate=false", "if the servers can have GPUs of their own. Otherwise raise trainer.batch_size."
    return _larger_batch(run), "the servers offload once a step, whatever its size. With more GPUs they need not."


_WHATEVER_THE_STALENESS = {"evaluation": _evaluation, "checkpoints": _checkpoints, "offload": _offload}


def _training(run: RunConfig, steps: SteadySteps) -> Remedy:
    if run.trainer.activation_checkpointing:
        return "trainer.activation_checkpointing=null", "the memory plan then saves a forward pass, if it can."
    return steps.more(
        "model_worker"
    ), "ranks share a step, if there are GPUs or cores for them. More servers won't help."


def _updates(run: RunConfig, steps: SteadySteps) -> Remedy:
    server = run.server
    if server.drain_for_updates:
        return "server.drain_for_updates=false", "each update now waits for the longest running request."
    may_broadcast = not run.trainer.lora and not _is_colocated(run, steps)
    if server.backend != "builtin" and server.updates != "broadcast" and may_broadcast and not run.may_broadcast:
        return "server.updates=broadcast", f"{server.backend} now loads each version from a folder."
    if server.backend == "builtin" and run.network.weights == "network":
        return "network.weights=auto", "servers on the trainer's host would then need no network."
    if run.rollout.max_staleness == 0 and (further := _more_staleness(run, steps)):
        return further, "updates would then overlap generation."
    return _larger_batch(run), "an update takes as long whatever the batch, so each sample would cost less time."


def _reward(run: RunConfig, steps: SteadySteps) -> Remedy:
    processes, useful = run.rollout.reward_processes, math.ceil(_window(run) / steps.workers["rollout_worker"])
    more_processes = f"rollout.reward_processes={min(useful, max(16, 4 * processes))}"
    if processes < useful and steps.queued is not None and steps.queued > _NOTABLE:
        return more_processes, "groups queue for a reward process."
    name = run.trainer.distill.teacher if run.trainer.distill and not run.trainer.needs_reward else ""
    if teacher := run.served_models.get(name):
        return f"models.{name}.count={min(256, 2 * teacher.count)}", "if there are GPUs or cores for more teachers."
    further = _more_staleness(run, steps)
    if processes < useful and steps.queued is None:  # not recorded, so cover a sync reward as well as an async one
        return f"{more_processes} {further}".strip(), "more groups would be scored at once."
    if not further:
        return "", "All the groups that may run are scored at once, so only a faster reward would help."
    return further, "no group queues for a process, so more groups must be in flight to hide the reward's latency."


def _users_code(run: RunConfig, steps: SteadySteps, bottleneck: str) -> Remedy:
    what, more_workers = "filter" if bottleneck == "filter" else "environment", steps.more("rollout_worker")
    if further := _more_staleness(run, steps):
        return further, f"more groups would run at once. If the {what} computes rather than waits, use {more_workers}."
    return more_workers, f"if the {what} computes. If it waits, only a faster {what} would help."


def _generation(run: RunConfig, steps: SteadySteps) -> Remedy:
    server, servers, further = run.server, steps.workers["generation_server"], _more_staleness(run, steps)
    sequences = math.ceil(_window(run) * run.rollout.group_size / servers)  # on each server, at most
    if further and steps.mean("completions/max_length") > _LONG_TAIL * steps.mean("completions/mean_length"):
        return further, "each step waits for its longest answer, and others could be generated meanwhile."
    if server.urls:
        if further and sequences < _FULL_SERVER:
            return further, "your servers would get more requests at once. If they are full, add more to server.urls."
        return "", "Start more servers, and resume the run with them added to server.urls."
    if server.max_running < min(sequences, _FULL_SERVER):
        return f"server.max_running={min(sequences, _FULL_SERVER)}", "requests queue, though a server could batch more."
    if not _is_colocated(run, steps):
        return steps.more("generation_server"), "if there are GPUs or cores for them. `realsys scale` adds them now."
    # More colocated servers would only share the same GPUs.
    if (idle := steps.workers["model_worker"] // server.tensor_parallel) > servers:
        return f"workers.generation_server.count={idle}", "some of the trainer's GPUs are idle during generation."
    if further and sequences < server.max_running:
        return further, "the colocated servers would decode more sequences at once."
    if run.colocate:
        return "colocate=false", "if the servers can have GPUs of their own, they generate during training too."
    return "", "The servers fill the GPUs that they share with the trainer. Add GPUs, or shorten the answers."


def _more_staleness(run: RunConfig, steps: SteadySteps) -> str:
    """An override, or "" if it would not help: a run that stays well below its limit is not held back by it."""
    limit, used = run.rollout.max_staleness, max(line.get("staleness/max") or 0 for line in steps.lines)
    if run.trainer.is_supervised or run.replay_of or limit >= _MOST_STALENESS or used < limit // 2:
        return ""
    return f"rollout.max_staleness={min(_MOST_STALENESS, max(2, 2 * limit))}"


def _window(run: RunConfig) -> int:
    """The most groups that staleness lets run at once."""
    return (run.rollout.max_staleness + 1) * run.trainer.batch_size


def _is_colocated(run: RunConfig, steps: SteadySteps) -> bool:
    """With `colocate: null` the number of GPUs decides, and only the metrics tell how."""
    return bool(run.colocate) or "time/offload" in steps.lines[-1]


def _larger_batch(run: RunConfig) -> str:
    return f"trainer.batch_size={min(1 << 20, 2 * run.trainer.batch_size)}"


def _rarer_by(share: float) -> int:
    """How many times rarer something that takes this share of the time must be, to take about a tenth."""
    return min(32, max(4, round(9 * share / max(1 - share, 1e-9))))
