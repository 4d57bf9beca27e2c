"""A setting that has no effect on a run gets a warning, and one that has an effect gets none."""

import pytest
import yaml

import realsys
from realsys.config.file import load_config
from realsys.runs.unused_settings import unused_settings
from support.tiny import REWARDS, write_task

JUDGE = "models.judge=a/judge"


@pytest.mark.parametrize(
    ("overrides", "unused"),
    [
        ([], []),
        ([JUDGE], ["models.judge"]),
        ([JUDGE, "reward=FOLDER/rewards.py:judged"], []),
        ([JUDGE, "workflow=mine.py:Mine"], []),
        ([JUDGE, "workflow={path: multi_turn, args: {tools: 'a.py:b'}}"], ["models.judge"]),
        ([JUDGE, "models.teacher=a/b", "trainer.distill={}", "reward=math"], ["models.judge"]),
        ([JUDGE, "models.rm=a/b", "reward={path: reward_model, args: {model: rm}}"], ["models.judge"]),
        (["data.train_split=train[:10]"], ["data.train_split"]),
        (["data.train_split=train[:10]", "data.train=a/hub-name"], []),
        (["data.train_split=train[:10]", "data.eval=a/hub-name"], ["data.train_split"]),
        (["data.train={a: FOLDER/train.jsonl, b: a/hub-name}", "data.subset=main"], []),
        (["data.train={a: {path: FOLDER/train.jsonl, train_split: x}, b: a/hub-name}"], ["data.train_split"]),
        (["data.eval=a/hub-name", "data.eval_split=dev", "data.eval_subset=hard", "eval.every=2"], []),
        (["data.eval_split=dev", "data.subset=main", "eval.every=2"], ["eval.every", "data.eval_split", "data.subset"]),
        (["rollout.workflow_key=kind"], ["rollout.workflow_key"]),
        (["data.completion_key=answer"], ["data.completion_key"]),
        (["trainer.algorithm=sft", "rollout=", "sampling=", JUDGE], ["reward", "models"]),
    ],
)
def test_only_the_settings_without_effect_are_named(tmp_path, overrides, unused):
    path = write_task(tmp_path, "a/model", rewards=f"{REWARDS}\ndef judged(completions, models): ...\n")
    run = load_config(path, [each.replace("FOLDER", str(tmp_path)) for each in overrides])
    assert [line.partition(" has no effect")[0] for line in unused_settings(run, {})] == unused


def test_the_dry_run_warns_of_a_prompt_key_that_an_environment_would_hide(tmp_path, tiny_model, capsys):
    (tmp_path / "game.py").write_text("class Game:\n    def reset(self): ...\n    def step(self, text): ...\n")
    workflow = {"path": "multi_turn", "args": {"environment": "game.py:Game"}}
    realsys.train(write_task(tmp_path, tiny_model, workflow=workflow, data={"prompt_key": "promt"}), dry_run=True)
    shown = capsys.readouterr().out
    assert "# warning: data.prompt_key has no effect" in shown and "did you mean 'prompt'?" in shown
    assert yaml.safe_load(shown)["data"]["prompt_key"] == "promt"
