"""Whole runs that branch from another."""

import shutil

import pytest
import torch
from safetensors.torch import load_file

from support.run_folders import contents, unpack_format_1
from support.runs import Run, lines, train
from support.tiny import write_task

# The sampler's rounding depends on which sequences share a pass, so each is decoded alone.
REPEATABLE = {"rollout": {"max_staleness": 0}, "server": {"max_running": 1}}
OTHER_ROWS_AT_EACH_CALL = """
import os

def rows():
    return [{"prompt": " ".join(os.urandom(2).hex())} for _ in range(16)]
"""


def branch(config, folder, checkpoint, *overrides):
    with Run(config, f"run_dir={folder}", f"branch_from={checkpoint}", *overrides) as run:
        run.folder = folder
        return run.finish()


def assert_same_bits(path, other):
    torch.testing.assert_close(load_file(path), load_file(other), atol=0, rtol=0)


def test_a_branch_with_unchanged_settings_gives_what_its_parent_gave(tmp_path, tiny_model):
    trainer = {"kl_coef": 0.1, "lr_schedule": "linear"}
    (tmp_path / "tasks.py").write_text(OTHER_ROWS_AT_EACH_CALL)
    settings = {"data": {"train": "tasks.py:rows"}, "checkpoint": {"every": 2}}
    config = write_task(tmp_path, tiny_model, trainer=trainer, **settings, **REPEATABLE)
    parent = train(config)
    before = contents(parent.folder)
    run = branch(config, tmp_path / "branch", parent.folder / "checkpoints/step_2")
    assert contents(parent.folder) == before and "changed since" not in run.output
    for name in ("final/model.safetensors", "final/trainer/optimizer.safetensors"):
        assert_same_bits(run.folder / name, parent.folder / name)
    assert lines(run.folder / "ledger.jsonl") == lines(parent.folder / "ledger.jsonl")
    assert run.metrics[:2] == parent.metrics[:2]
    assert [line["kl"] for line in run.metrics] == [line["kl"] for line in parent.metrics]


@pytest.mark.slow
def test_a_branch_from_format_1_trains_on_two_ranks_and_goes_on_without_its_parent(tmp_path):
    parent = unpack_format_1(tmp_path)
    arguments = parent.with_name("task.yaml"), tmp_path / "branch", parent / "checkpoints/step_2"
    run = branch(*arguments, "workers.model_worker=2", "trainer.steps=3")
    assert "workers.model_worker.count: 1 -> 2" in run.output
    shutil.rmtree(parent)
    run = branch(*arguments, "trainer.steps=4")
    assert [line["step"] for line in run.metrics] == [1, 2, 3, 4]
    assert load_file(run.folder / "final/trainer/optimizer.safetensors")["model.norm.weight/step"] == 4


@pytest.mark.slow
def test_a_branch_from_a_lora_final_that_has_left_its_run_goes_on_as_the_run_does(tmp_path, tiny_model):
    config = write_task(tmp_path, tiny_model, trainer={"lora": True}, **REPEATABLE)
    copy = shutil.copytree(train(config).folder / "final", tmp_path / "elsewhere")
    run, extended = branch(config, tmp_path / "branch", copy, "trainer.steps=6"), train(config, "trainer.steps=6")
    assert_same_bits(run.folder / "final/model.safetensors", extended.folder / "final/model.safetensors")
    assert [line["step"] for line in run.metrics] == [3, 4, 5, 6]
