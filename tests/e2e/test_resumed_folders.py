"""Whole runs in folders that are old, moved, copied, added to and damaged."""

import os
import shutil

import pytest
import torch
from safetensors.torch import load_file

from realsys.cli import main
from support.run_folders import contents, unpack_format_1, zero_second_half
from support.runs import Run, check_history, lines, train
from support.tiny import write_task


def train_from_its_config(run_dir, *overrides):
    with Run(run_dir / "config.yaml", *overrides) as run:
        run.folder = run_dir
        return run.finish()


@pytest.fixture(scope="module")
def resumed(tmp_path_factory):
    run_dir = unpack_format_1(tmp_path_factory.mktemp("format_1"))
    return lines(run_dir / "metrics.jsonl"), train_from_its_config(run_dir)


def test_a_stopped_run_of_the_first_release_resumes_and_reports(resumed):
    before, run = resumed
    assert len(before) == 4 and run.metrics[:4] == before and len(run.metrics) == 8
    assert "going on from the checkpoint of step 4" in run.output and "warning: a checkpoint" not in run.output
    check_history(run, 32, 4, 0)
    assert load_file(run.folder / "final/trainer/optimizer.safetensors")["model.norm.weight/step"] == 8
    assert sorted(os.listdir(run.folder / "checkpoints")) == ["step_6", "step_8"]
    assert not list(run.folder.glob("config_edited*"))
    assert main(["report", str(run.folder)]) == 0 and (run.folder / "report.html").exists()


def test_a_copy_is_extended_past_a_damaged_checkpoint_and_keeps_the_user_s_files(resumed, tmp_path):
    original = resumed[1].folder
    copy, untouched = shutil.copytree(original, tmp_path / "copy"), contents(original)
    mine = [copy / name / "README.md" for name in ("final", "checkpoints/step_6", "rollouts", "logs")]
    for path in mine:
        path.write_text("mine")
    for name in ("final", "checkpoints/step_8"):
        zero_second_half(copy / name / "model.safetensors")
    run = train_from_its_config(copy, "trainer.steps=10")
    assert contents(original) == untouched
    assert "step_8/model.safetensors does not match its checksum" in run.output
    assert "going on from the checkpoint of step 6" in run.output and "undone/after_step_6" in run.output
    check_history(run, 32, 4, 0)
    assert lines(copy / "undone/after_step_6/metrics.jsonl") == resumed[1].metrics[6:]
    assert [path.read_text() for path in (copy / "damaged_final/README.md", *mine[1:])] == ["mine"] * 4
    assert sorted(os.listdir(copy / "checkpoints")) == ["damaged_step_8", "step_10", "step_6", "step_8"]
    redone, first = (load_file(each / "checkpoints/step_8/model.safetensors") for each in (copy, original))
    torch.testing.assert_close(redone, first, atol=1e-4, rtol=0)


HELD = """
import os, time

def vowels(completions, **columns):
    here = {here!r}
    while os.path.exists(f"{{here}}/run/rollouts/step_5.jsonl") and not os.path.exists(f"{{here}}/go"):
        time.sleep(0.1)
    return [sum(word in "aeiou" for word in text.split()) / 6 for text in completions]
"""


@pytest.mark.slow
def test_killed_ranks_go_back_past_a_damaged_checkpoint(tmp_path, tiny_model):
    settings = {"checkpoint": {"every": 2}, "rollout": {"max_staleness": 0}, "workers": {"model_worker": 2}}
    rewards = HELD.format(here=str(tmp_path))
    with Run(write_task(tmp_path, tiny_model, rewards=rewards, trainer={"steps": 6}, **settings)) as run:
        run.reach(5)
        zero_second_half(run.folder / "checkpoints/step_4/trainer/optimizer.safetensors")
        run.replace("model_worker/1")
        (tmp_path / "go").touch()
        run.finish()
    assert "step_4/trainer/optimizer.safetensors does not match" in run.output
    assert "going on from the checkpoint of step 2" in run.output
    check_history(run, 64, 4, 0)
    (run.folder / "final/README.md").write_text("a model card")
    before = contents(run.folder / "final")
    train(tmp_path / "task.yaml", "trainer.steps=7")
    assert contents(run.folder / "final_step_6") == before
