"""What `branch_from` copies and what it refuses, without any worker."""

import json
import shutil

import pytest

from realsys.cli import main
from realsys.config.file import load_config
from realsys.errors import ConfigError
from realsys.runs.folder.checkpoints import Checkpoints
from realsys.runs.folder.run_folder import RunFolder
from support.run_folders import contents, save_step, unpack_format_1, zero_second_half
from support.runs import lines
from support.tiny import write_task

DIGESTS = {"model": "m", "data.train": "d"}


@pytest.fixture
def parent(tmp_path, monkeypatch):
    """A finished run of four steps, with checkpoints 2 and 4."""
    monkeypatch.chdir(tmp_path)
    (folder := RunFolder(tmp_path / "run")).begin(load_config(write_task(tmp_path, "a/model")), DIGESTS)
    folder.record_dtype("bfloat16")
    for name in ("metrics.jsonl", "ledger.jsonl"):
        (folder.path / name).write_text("".join(json.dumps({"step": step}) + "\n" for step in range(1, 5)))
    save_step(folder.path, 2)
    save_step(folder.path, 4, final=True)
    return folder.path


def start(*overrides, digests=DIGESTS, fresh=False):
    """What `realsys train` does before it starts any worker. Returns the changes that it would print."""
    config = load_config("task.yaml", ["run_dir=branch", "branch_from=run/checkpoints/step_2", *overrides])
    (folder := RunFolder(config.run_dir)).check(config, digests, fresh)
    if fresh:
        folder.set_aside()
    return folder.begin(config, digests)


def test_a_branch_has_its_own_copy_and_outlives_its_parent(parent):
    (parent / "rows").mkdir()
    (parent / "rows/made.jsonl").write_text("{}\n")
    (parent / "checkpoints/step_2/notes.txt").write_text("mine")
    before, branch = contents(parent), parent.with_name("branch")
    assert start("trainer.lr=0.5") == ["trainer.lr: 0.003 -> 0.5"]
    assert contents(parent) == before
    shutil.rmtree(parent)
    assert start("trainer.lr=0.5") == []
    assert Checkpoints(branch).recover() == branch / "checkpoints/step_2"
    assert not (branch / "checkpoints/step_2/notes.txt").exists() and (branch / "rows/made.jsonl").exists()
    assert lines(branch / "metrics.jsonl") == lines(branch / "ledger.jsonl") == [{"step": 1}, {"step": 2}]
    assert lines(branch / "changes.jsonl") == [{"after_step": 2, "changes": ["trainer.lr: 0.003 -> 0.5"]}]
    (record,) = lines(branch / "run.json")
    assert (record["branch_from"]["checkpoint"], record["branch_from"]["step"]) == (f"{parent}/checkpoints/step_2", 2)
    assert RunFolder(branch).trained_dtype() == "bfloat16"
    with pytest.raises(ConfigError, match="step_2 does not exist"):
        start(fresh=True)
    assert Checkpoints(branch).latest_step() == 2


def test_a_branch_that_was_killed_before_its_copy_was_whole_copies_again(parent):
    start()
    (checkpoints := parent.with_name("branch") / "checkpoints").joinpath("step_2").rename(checkpoints / ".step_2.draft")
    start()
    assert contents(checkpoints) == {f"step_2/{k}": v for k, v in contents(parent / "checkpoints/step_2").items()}


def test_a_branch_follows_a_parent_that_has_moved_and_no_other_checkpoint(parent):
    start()
    parent.rename("moved")
    start("branch_from=moved/checkpoints/step_2")
    with pytest.raises(ConfigError, match=r"already has a run, which branched from .*moved/checkpoints/step_2"):
        start("branch_from=moved/final", "trainer.steps=9")
    start("branch_from=moved/final", "trainer.steps=9", fresh=True)
    assert Checkpoints("branch").recover().name == "step_4"


@pytest.mark.parametrize(
    "overrides, digests, cause",
    [
        (["branch_from=run/checkpoints/step_3"], {}, r"does not exist\. That run has .*step_2, .*step_4, .*final"),
        (["branch_from=run"], {}, r"is not a checkpoint of realsys\. That run has .*step_2"),
        (["branch_from=run/final"], {}, "nothing to train"),
        (["trainer.steps=2"], {}, "nothing to train"),
        (["run_dir=run"], {}, "Train into another folder"),
        ([], {"model": "other"}, "another model"),
        ([], {"data.train": "other"}, "another data.train, so its place in the data does not apply"),
    ],
)
def test_a_branch_is_refused_with_its_cause(parent, overrides, digests, cause):
    before = contents(parent)
    with pytest.raises(ConfigError, match=cause):
        start(*overrides, digests=DIGESTS | digests)
    assert contents(parent) == before and not parent.with_name("branch").exists()


def test_a_damaged_checkpoint_is_refused_and_left_where_it_is(parent):
    zero_second_half(parent / "checkpoints/step_2/trainer/optimizer.safetensors")
    before = contents(parent)
    with pytest.raises(ConfigError, match=r"optimizer\.safetensors does not match its checksum"):
        start()
    assert contents(parent) == before


def test_a_run_that_is_no_branch_does_not_become_one(parent):
    start("branch_from=null")
    with pytest.raises(ConfigError, match="already has a run, which is no branch"):
        start()


def test_a_checkpoint_of_format_1_is_checked_against_its_run(tmp_path, capsys):
    run_dir = unpack_format_1(tmp_path)
    command = ["train", f"{run_dir}/config.yaml", f"run_dir={tmp_path}/branch"]
    assert main([*command, f"branch_from={run_dir}/checkpoints/step_2", "trainer.lora=true"]) == 2
    assert "was trained with null, so its weights and optimiser don't fit" in capsys.readouterr().err
    assert main([*command, f"branch_from={shutil.copytree(run_dir / 'checkpoints/step_2', tmp_path / 'copy')}"]) == 2
    assert "does not say which model and data" in capsys.readouterr().err
