"""Finds the settings that would have no effect on a training run, and refuses them or warns of them."""

import os
from collections.abc import Iterator

from realsys.config import DataConfig, DataSource, RunConfig
from realsys.config.data import names_function
from realsys.data.rows import COLUMN_LIKENESS, Row
from realsys.errors import ConfigError, suggestion
from realsys.rewards.inspection import take_models
from realsys.rollout.best_metric import check_best_metric
from realsys.runs.named_model_checks import reward_model_names

_SELECTION_KEYS = ("train_split", "eval_split", "subset", "eval_subset")


def check_for_training(run: RunConfig) -> None:
    """Refuse settings that would have no effect. `realsys eval` and `report` still take such a config."""
    trainer = run.trainer
    needs_no_group = trainer.critic or trainer.own_functions or trainer.entropy_coef or trainer.distill
    if run.rollout.group_size == 1 and trainer.needs_reward and not needs_no_group:
        raise ConfigError(
            f"rollout.group_size: with 1 there is no learning signal, since {trainer.advantage} compares the answers "
            "to a prompt. Give 2 or more, or use `trainer.algorithm: ppo` or an advantage of your own"
        )
    check_best_metric(run)
    if late := [step for step in run.profile.steps if step > (trainer.steps or step)]:
        raise ConfigError(f"profile.steps: the run ends at step {trainer.steps}, before step {late[0]}")
    for_ray = [f"ray.{key}" for key, value in run.ray.model_dump().items() if value]
    for_ray += [f"workers.{name}.resources" for name, group in run.workers.items() if group.resources]
    for_ray += [f"models.{name}.resources" for name, model in run.models.items() if model.resources]
    if for_ray and run.launcher == "slurm":
        raise ConfigError(f"{for_ray[0]} is for Ray, and has no effect with `launcher: slurm`. Remove it")
    if for_ray and "launcher" not in run.model_fields_set:
        raise ConfigError(
            f"{for_ray[0]} is for Ray: add `launcher: ray`, or `launcher: local` to stay on this machine without it"
        )


def unused_settings(run: RunConfig, first_rows: dict[str, list[Row]]) -> Iterator[str]:
    """A warning for each. They are not refused, so that one config can serve several runs through overrides.

    `first_rows` has those of each training source, by its name.
    """
    trained = [source.run for source in run.train_sources.values()]
    if not run.trainer.is_supervised and any(each.data.completion_key != "completion" for each in trained):
        yield "data.completion_key has no effect, since only sft reads answers from the rows"
    if run.trainer.is_supervised and not run.data.eval:
        for key in ("reward", "workflow", "workflows", "sampling", "models"):
            if any(getattr(each, key) != RunConfig.model_fields[key].default for each in trained):
                yield f"{key} has no effect: with sft it serves only the evaluation, and there is no data.eval"
    else:
        yield from _unused_models(run)
    if run.eval.every and not run.data.eval:
        yield "eval.every has no effect, since there is no data.eval"
    if run.rollout.workflow_key != "workflow" and not run.workflows:
        yield "rollout.workflow_key has no effect, since there are no `workflows` for a row to choose from"
    yield from _unused_selections(run)
    yield from _unused_prompt_keys(run, first_rows)


def _unused_models(run: RunConfig) -> Iterator[str]:
    """Which model a user's code calls is unknown. So if any of it can call one, all count as used."""
    used = {*reward_model_names(run), run.trainer.distill and run.trainer.distill.teacher}
    if not (unused := [name for name in run.models if name not in used]):
        return
    has_own_class = any(":" in workflow.path for workflow in run.all_workflows)
    has_own_worker = any(group.worker for group in run.workers.values())
    rewards = [each for source in run.sources for each in source.run.reward if ":" in each.path]
    if not (has_own_class or has_own_worker or take_models(list({repr(each): each for each in rewards}.values()))):
        for name in unused:
            yield (
                f"models.{name} has no effect: neither trainer.distill nor a reward_model names it, and no reward "
                "has a `models` parameter"
            )


def _unused_selections(run: RunConfig) -> Iterator[str]:
    """A split or a subset counts as used if any one source is read with it."""
    used: set[tuple[str, str | None]] = set()
    for source in filter(_has_splits, run.sources):
        used |= {(f"{source.kind}_split", source.split), ("subset", source.subset)}
        if source.kind == "eval":
            used.add(("eval_subset", source.subset))
    sections = [run.data, *(source.run.data for source in run.sources)]
    for key in _SELECTION_KEYS:
        for value in dict.fromkeys(getattr(section, key) for section in sections):
            if value != DataConfig.model_fields[key].default and (key, value) not in used:
                yield (
                    f"data.{key} has no effect: no hub dataset or folder is read with {value!r}. "
                    "Every row of a file or a function is used"
                )


def _has_splits(source: DataSource) -> bool:
    is_one_saved_split = os.path.isfile(os.path.join(source.path, "state.json"))  # as `save_to_disk` writes it
    return not (names_function(source.path) or os.path.isfile(source.path) or is_one_saved_split)


def _unused_prompt_keys(run: RunConfig, first_rows: dict[str, list[Row]]) -> Iterator[str]:
    """A row needs no prompt if a template, an environment or a user's workflow makes one. So a typo would pass."""
    columns: dict[str, set[str]] = {}  # by prompt key, of all the sources that have that key
    for name, rows in first_rows.items():
        columns.setdefault(run.train_sources[name].run.data.prompt_key, set()).update(*rows)
    for key, found in columns.items():
        if key != "prompt" and key not in found:
            hint = suggestion(key, found, COLUMN_LIKENESS)
            yield f"data.prompt_key has no effect on the first training rows, which have no {key!r}{hint}"
