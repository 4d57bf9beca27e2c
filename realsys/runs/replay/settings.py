"""A replay's config: the original's with the overrides, of which those that saved rollouts can't honour are refused."""

import os
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from realsys.config import RunConfig, TrainerConfig
from realsys.config.file import read_config
from realsys.config.recorded import comparable, origin_notes, shown_settings
from realsys.errors import ConfigError
from realsys.runs.folder.parent import state_digest
from realsys.runs.replay.original import Original
from realsys.terminal import say

# A pattern of the keys that decide what a given batch teaches, and not only how it is rounded.
LOSS_KEYS = (
    r"trainer\.(?!(steps|epochs|batch_size|assistant_only|lora\.merge"
    r"|micro_batch_tokens|trunk_tokens|activation_checkpointing)$).*"
)
# Patterns of the keys that may differ from the original's, unless `_FIXED` has them.
_FREE = (
    r"(trainer|checkpoint|profile|watchdog|ray|workers\.(model|master)_worker)(\..*)?|dtype|run_dir|replay_of"
    r"|branch_from|report_to|launcher|name_store|network\.interface|rollout\.max_saved_bytes"
)
_FIXED = {
    r"trainer\.batch_size": "each step's batch is saved as it was",
    r"trainer\.epochs": "the saved steps decide the passes over the data. To end sooner, give trainer.steps",
    r"trainer\.assistant_only": "which tokens have a loss is saved with the samples",
}
_CAUSES = {
    r"model": "the rollouts are tokens that the run's model sampled",
    r"(data\..*\.)?reward\b.*": "no reward runs. Edit the rewards in rollouts/, or give an advantage of your own",
    r"(data\.)?eval\b.*": "nothing is evaluated. Use `realsys eval` on the replay's final/",
    r"(server|models|workers|network|colocate)\b.*": "no server, named model or rollout worker starts",
    r".*": "it decided which rollouts were made, and those are given",
}


def replay_config(run_dir: str, overrides: Iterable[str], output: str, from_step: int | None) -> dict[str, Any]:
    """The settings with which `train` makes the replay."""
    original, overrides = Original(os.path.abspath(os.path.expanduser(run_dir))), list(overrides)
    given = {each.partition("=")[0] for each in overrides}
    for key, flag in {"run_dir": "--output", "replay_of": "RUN_DIR", "branch_from": "--from-step"}.items():
        if key in given:
            raise ConfigError(f"{key} can't be set in a replay, which takes it from {flag}")
    if original.last_step <= original.first_step:
        raise ConfigError(f"{run_dir} has not made a step, so it has no rollouts")
    folder, before = Path(os.path.abspath(os.path.expanduser(output))), original.config
    settings = before.plain()
    settings["trainer"] = _chosen(before.trainer) | {"steps": original.last_step}
    settings["checkpoint"] = before.checkpoint.model_dump(exclude={"best", "best_mode"})
    settings["run_dir"], settings["replay_of"] = str(folder), str(original.folder)
    settings["branch_from"] = _first_checkpoint(original, from_step, folder)
    run = read_config(settings | origin_notes(before), overrides)
    if run.rejects_equal != before.rejects_equal and "rollout.reject_equal" not in given:
        was = "rejected" if before.rejects_equal else "kept"
        say(f"groups with equal rewards stay {was}, as in the run, although the algorithm is {run.trainer.algorithm}")
        run.rollout.reject_equal = before.rejects_equal
    _check_resumes(original, from_step or original.first_step, given)
    return run.plain() | origin_notes(before)


def differences(first: RunConfig, second: RunConfig, keys: str = ".*") -> list[str]:
    """Of the keys that match a pattern, those whose values differ. A secret is compared by its placeholder."""
    one, other = (
        comparable(shown_settings(each), {}) | {"rollout.reject_equal": str(each.rejects_equal)}
        for each in (first, second)
    )
    return [key for key in one | other if one.get(key, "null") != other.get(key, "null") and re.fullmatch(keys, key)]


def check_settings(run: RunConfig, before: RunConfig) -> None:
    """Refuse what differs from the original's config `before`, and could have no effect."""
    if run.trainer.is_supervised != before.trainer.is_supervised:
        raise ConfigError(
            f"trainer.algorithm can't be changed from {before.trainer.algorithm} to {run.trainer.algorithm} in a "
            "replay: sft trains on the data's own answers, and the others on sampled ones"
        )
    for key in differences(before, run):
        for keys, cause in (_FIXED if re.fullmatch(_FREE, key) else _CAUSES).items():
            if re.fullmatch(keys, key):
                raise ConfigError(f"{key} can't be changed in a replay: {cause}")
    if run.checkpoint.best:
        raise ConfigError("checkpoint.best does not apply to a replay, which evaluates nothing")
    if run.trainer.distill and before.trainer.distill and run.trainer.distill.teacher != before.trainer.distill.teacher:
        raise ConfigError("trainer.distill.teacher can't be changed in a replay: the run saved only its own teacher's")
    if run.trainer.routing_replay is not False and before.trainer.routing_replay is False:
        raise ConfigError("trainer.routing_replay can't be turned on in a replay: the run saved no routing")


def _chosen(trainer: TrainerConfig) -> dict[str, Any]:
    """The keys that differ from their algorithm's defaults, so that another algorithm brings its own defaults."""
    defaults = TrainerConfig(algorithm=trainer.algorithm).model_dump(mode="json")
    given = trainer.model_dump(mode="json")
    return {key: value for key, value in given.items() if value != defaults[key] or key in ("algorithm", "epochs")}


def _first_checkpoint(original: Original, from_step: int | None, output: Path) -> str | None:
    """The checkpoint from which the replay starts. That of a branch starts where the branch did."""
    first = original.first_step
    if (step := first if from_step is None else from_step) == first == 0:
        return None
    if (output / "run.json").is_file() and (begun := Original(output)).first_step == step:
        return begun.config.branch_from  # the original may have pruned it since
    usable = {at: path for at, path in original.checkpoints.items() if first <= at < original.last_step}
    origin = original.record.get("branch_from")
    if origin and state_digest(parent := Path(origin["checkpoint"])) == origin["state_sha256"]:
        usable.setdefault(first, parent)
    if step in usable:
        return str(usable[step])
    steps = ", ".join(map(str, sorted({*usable, *([] if first else [0])})))
    problem = f"the run is a branch from step {step}" if from_step is None else f"--from-step {step}"
    raise ConfigError(
        f"{problem}: {original.folder} has no checkpoint of that step with rollouts after it. "
        + (f"--from-step may be {steps}" if steps else "It has no other either")
    )


def _check_resumes(original: Original, start: int, given: set[str]) -> None:
    """`config.yaml` has only the last value of a key that was changed at a resume, and it would hold for all steps."""
    for key, step in original.changes_after(start).items():
        changed, remedy = f"{key} was changed when the run resumed after step {step}", f"--from-step {step} or later"
        if re.fullmatch(r"(data\.train\.[^.]+\.)?sampling\.temperature", key):
            raise ConfigError(f"{changed}, and the loss needs the temperature that sampled. Start with {remedy}")
        is_given = any(f"{key}.".startswith(f"{each}.") for each in given)
        if re.fullmatch(LOSS_KEYS, key) and not is_given:
            raise ConfigError(f"{changed}. Give {key}=VALUE, which then holds for all steps, or start with {remedy}")
