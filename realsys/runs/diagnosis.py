"""Describes what a run is waiting for, from each worker's reply to the `doing` command."""

from typing import Any

from realsys.protocol import (
    MANAGER,
    MASTER,
    TRAINER,
    ManagerActivity,
    MasterActivity,
    RolloutActivity,
    RunningGroup,
    ServerActivity,
)

SHOWN_GROUPS = 4

Answers = dict[str, Any]  # by worker: its kind of activity, or {} if the call failed


def diagnose(answers: Answers) -> list[str]:
    """One line for each current wait. `answers` has no entry for a worker that can't be reached."""
    master: MasterActivity | None = answers.get(MASTER)
    manager: ManagerActivity = answers.get(MANAGER, {})
    lines = []
    for wait in master["waits"] if master else []:
        step, seconds = wait["step"], f"{wait['seconds']:.0f} s"
        if wait["what"] == "batch":
            lines.append(_batch(step, answers))
        elif wait["what"] == "train":
            lines.append(f"step {step} has been training on {TRAINER} for {seconds}")
        elif wait["what"] == "checkpoint":
            lines.append(f"{TRAINER} has been writing the checkpoint of step {step} for {seconds}")
        elif wait["what"] == "publish":
            lines.append(f"{TRAINER} has been writing version {step} for {seconds}")
        elif wait["what"] == "update":
            behind = ", ".join(manager.get("loading_servers", [])) or "a generation server"
            lines.append(f"version {step} has waited {seconds} for {behind} to load it")
        elif wait["what"] == "evaluation":
            groups = [_group(group["row"], worker, group) for worker, group in _groups(answers) if not group["lease"]]
            lines.append(f"the evaluation of step {step} has run for {seconds}{_listed(groups)}")
        else:
            lines.append(f"{MASTER} has waited {seconds} for {wait['what']}")
    for worker, activity in _rollout_workers(answers).items():
        if outage := activity["outage"]:
            lines.append(f"{worker} has waited {outage:.0f} s for a service that seems to be down")
    return lines


def version_and_load(worker: str, answers: Answers) -> dict[str, Any]:
    """The `version` of the weights that a worker holds, and its `load` in a few words."""
    master: MasterActivity | None = answers.get(MASTER)
    kind, version, load = worker.rpartition("/")[0], None, None
    if "generated" in answers.get(worker, ()):  # a generation server, or a named model's
        server: ServerActivity = answers[worker]
        version = server["version"]
        load = "asleep" if server.get("asleep") else f"{server['running']} decoding, {server['waiting']} queued"
    elif kind == "rollout_worker" and answers.get(worker):
        rollouts: RolloutActivity = answers[worker]
        scoring = sum(group["phase"] == "reward" for group in rollouts["groups"])
        load = f"{len(rollouts['groups']) - scoring} generating, {scoring} scoring"
    elif kind == "model_worker" and worker in answers and master:
        version = master["trained"]
        load = f"training step {version + 1}" if any(wait["what"] == "train" for wait in master["waits"]) else "idle"
    elif worker == MANAGER and answers.get(worker):
        manager: ManagerActivity = answers[worker]
        load = f"the next batch lacks {manager['needs']}" if manager["needs"] else "the next batch is full"
    return {"version": version, "load": load}


def _batch(step: int | None, answers: Answers) -> str:
    manager: ManagerActivity = answers.get(MANAGER, {})
    if "running" not in manager:
        return f"step {step} waits for {MANAGER} to give it a batch"
    if manager["paused"]:
        return f"step {step} waits for `realsys resume`"
    known = {group["lease"]: group for _, group in _groups(answers)}
    groups = [
        _group(lease["row"], lease["worker"], known.get(lease["id"]), lease["server"]) for lease in manager["running"]
    ]
    needs = manager["needs"]
    if needs:
        text = f"needs {needs} more {'groups' if needs > 1 else 'group'}"
    else:
        text = "waits for older groups, which can't be put off"
    lacking = [kind for kind in ("servers", "rollout workers") if manager.get(kind, 0) == 0]
    return f"step {step} {text}{_listed(groups)}" + "".join(f"; no {kind} are ready" for kind in lacking)


def _rollout_workers(answers: Answers) -> dict[str, RolloutActivity]:
    return {worker: answer for worker, answer in answers.items() if "groups" in answer}


def _groups(answers: Answers) -> list[tuple[str, RunningGroup]]:
    return [(worker, group) for worker, activity in _rollout_workers(answers).items() for group in activity["groups"]]


def _group(row: int, worker: str, group: RunningGroup | None, server: str | None = None) -> str:
    text = f"row {row}, on {worker}"
    if group is None:
        return text
    where = "in its reward" if group["phase"] == "reward" else f"generating on {server or 'a server'}"
    return f"{text}, {group['seconds']:.0f} s {where}"


def _listed(groups: list[str]) -> str:
    if not groups:
        return ""
    more = "; ..." if len(groups) > SHOWN_GROUPS else ""
    return f": {'; '.join(groups[:SHOWN_GROUPS])}{more}"
