"""Describes what a run is waiting for, from each worker's reply to the `doing` command."""

from typing import Any

from realsys.protocol import MANAGER, MASTER, TRAINER

SHOWN_GROUPS = 4

Answers = dict[str, dict[str, Any]]


def diagnose(answers: Answers) -> list[str]:
    """One line for each current wait. `answers` has no entry for a worker that can't be reached."""
    master, lines = answers.get(MASTER, {}), []
    for wait in master.get("waits", []):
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
            behind = ", ".join(answers.get(MANAGER, {}).get("behind", [])) or "a generation server"
            lines.append(f"version {step} has waited {seconds} for {behind} to load it")
        elif wait["what"] == "evaluation":
            groups = [_group(worker, group) for worker, group in _groups(answers) if not group["lease"]]
            lines.append(f"the evaluation of step {step} has run for {seconds}{_listed(groups)}")
        else:
            lines.append(f"{MASTER} has waited {seconds} for {wait['what']}")
    for worker, answer in answers.items():
        if answer.get("outage"):
            lines.append(f"{worker} has waited {answer['outage']:.0f} s for a service that seems to be down")
    return lines


def version_and_load(worker: str, answers: Answers) -> dict[str, Any]:
    """The `version` of the weights that a worker holds, and its `load` in a few words."""
    answer, master, kind = answers.get(worker, {}), answers.get(MASTER, {}), worker.rpartition("/")[0]
    version, load = None, None
    if kind == "generation_server" and "running" in answer:
        version = answer["version"]
        load = "asleep" if answer.get("asleep") else f"{answer['running']} decoding, {answer['waiting']} queued"
    elif kind == "rollout_worker" and "groups" in answer:
        scoring = sum(group["phase"] == "reward" for group in answer["groups"])
        load = f"{len(answer['groups']) - scoring} generating, {scoring} scoring"
    elif kind == "model_worker" and worker in answers and "trained" in master:
        version = master["trained"]
        load = f"training step {version + 1}" if any(wait["what"] == "train" for wait in master["waits"]) else "idle"
    elif worker == MANAGER and "needs" in answer:
        load = f"the next batch lacks {answer['needs']}" if answer["needs"] else "the next batch is full"
    return {"version": version, "load": load}


def _batch(step: int, answers: Answers) -> str:
    manager = answers.get(MANAGER, {})
    if "running" not in manager:
        return f"step {step} waits for {MANAGER} to give it a batch"
    if manager["paused"]:
        return f"step {step} waits for `realsys resume`"
    known = {group["lease"]: group for _, group in _groups(answers)}
    groups = [_group(lease["worker"], {**lease, **known.get(lease["id"], {})}) for lease in manager["running"]]
    needs = manager["needs"]
    if needs:
        text = f"needs {needs} more {'groups' if needs > 1 else 'group'}"
    else:
        text = "waits for older groups, which can't be put off"
    lacking = [kind for kind in ("servers", "rollout workers") if not manager[kind]]
    return f"step {step} {text}{_listed(groups)}" + "".join(f"; no {kind} are ready" for kind in lacking)


def _groups(answers: Answers) -> list[tuple[str, dict[str, Any]]]:
    return [(worker, group) for worker, answer in answers.items() for group in answer.get("groups", [])]


def _group(worker: str, group: dict[str, Any]) -> str:
    text = f"row {group['row']}, on {worker}"
    if "phase" not in group:
        return text
    where = "in its reward" if group["phase"] == "reward" else f"generating on {group.get('server') or 'a server'}"
    return f"{text}, {group['seconds']:.0f} s {where}"


def _listed(groups: list[str]) -> str:
    if not groups:
        return ""
    more = "; ..." if len(groups) > SHOWN_GROUPS else ""
    return f": {'; '.join(groups[:SHOWN_GROUPS])}{more}"
