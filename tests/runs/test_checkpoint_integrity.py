"""A damaged checkpoint is named and set aside, and is never trained on, evaluated or counted."""

import os
import shutil

import pytest
import xxhash

from realsys.cli import main
from realsys.errors import ConfigError
from realsys.manifest import MANIFEST, read_manifest
from realsys.runs.folder.checkpoints import Checkpoints
from realsys.runs.folder.integrity import STATE
from support.run_folders import FILES, contents, save_step, unpack_format_1, zero_second_half
from support.tiny import write_task


def flip_a_bit(path):
    """Corrupt a file as a failing disk does: neither its size nor its time changes."""
    before, data = path.stat(), bytearray(path.read_bytes())
    data[-1] ^= 1
    path.write_bytes(data)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def cut(path):
    os.truncate(path, path.stat().st_size // 2)


def listed(run_dir):
    return sorted(os.listdir(run_dir / "checkpoints"))


@pytest.mark.parametrize("damage", [zero_second_half, flip_a_bit, cut, os.unlink])
@pytest.mark.parametrize("name", [*FILES, STATE, MANIFEST])
def test_a_damaged_checkpoint_falls_back_to_the_previous_one(tmp_path, capsys, name, damage):
    good, bad = save_step(tmp_path, 1), save_step(tmp_path, 2)
    damage(bad / name)
    before = contents(bad)
    assert Checkpoints(tmp_path).recover() == good
    assert f"{bad / name} " in capsys.readouterr().out
    save_step(tmp_path, 2)
    assert listed(tmp_path) == ["damaged_step_2", "step_1", "step_2"]
    assert contents(tmp_path / "checkpoints/damaged_step_2") == before


def test_every_file_has_its_checksum(tmp_path):
    for folder in (save_step(tmp_path, 1, final=True), tmp_path / "final"):
        expected = {name: xxhash.xxh3_128_hexdigest(data) for name, data in contents(folder).items()}
        del expected[MANIFEST]
        assert {name: each.xxh3_128 for name, each in read_manifest(folder).items()} == expected


def test_damage_in_mid_run_does_not_count_toward_keep(tmp_path):
    save_step(tmp_path, 1)
    zero_second_half(save_step(tmp_path, 2) / "model.safetensors")
    save_step(tmp_path, 3)
    assert listed(tmp_path) == ["damaged_step_2", "step_1", "step_3"]


def test_with_every_checkpoint_damaged_each_resume_is_refused(tmp_path):
    zero_second_half(save_step(tmp_path, 1) / "model.safetensors")
    (save_step(tmp_path, 2) / STATE).unlink()
    for _ in range(2):
        with pytest.raises(ConfigError, match=r"(?s)state\.json is missing.*safetensors does not match.*--fresh"):
            Checkpoints(tmp_path).recover()
    assert Checkpoints(tmp_path / "new").recover() is None


def test_a_later_format_is_not_treated_as_damage(tmp_path):
    save_step(tmp_path, 1)
    (save_step(tmp_path, 2) / STATE).write_text('{"format_version": 99}')
    with pytest.raises(ConfigError, match="upgrade realsys"):
        Checkpoints(tmp_path).recover()
    assert listed(tmp_path) == ["step_1", "step_2"]


def test_a_damaged_final_is_no_finished_run(tmp_path):
    good = save_step(tmp_path, 1)
    save_step(tmp_path, 2, final=True)
    zero_second_half(tmp_path / "final/model.safetensors")  # which the checkpoint of step 2 shares
    checkpoints = Checkpoints(tmp_path)
    assert checkpoints.recover() == good
    assert checkpoints.finished_at({"steps": 2, "epochs": None}) is None and (tmp_path / "damaged_final").is_dir()


def test_an_edited_final_stays_and_its_checkpoint_is_intact(tmp_path):
    saved, checkpoints = save_step(tmp_path, 1, final=True), Checkpoints(tmp_path)
    (tmp_path / "final/config.json").write_text('{"mine": 1}')
    assert checkpoints.recover() == saved and checkpoints.finished_at({"steps": 1, "epochs": None}) == 1


def test_a_run_resumes_from_final_alone(tmp_path):
    cut(save_step(tmp_path, 1, final=True) / STATE)
    assert Checkpoints(tmp_path).recover() == tmp_path / "final"


def test_a_checkpoint_under_another_step_s_name_is_not_used(tmp_path):
    shutil.copytree(saved := save_step(tmp_path, 1), tmp_path / "checkpoints/step_9")
    assert Checkpoints(tmp_path).recover() == saved


def test_a_checkpoint_is_on_the_disk_before_the_older_one_goes(tmp_path, monkeypatch):
    old, synced = save_step(tmp_path, 1), set()
    monkeypatch.setattr(os, "fsync", lambda descriptor: old.exists() and synced.add(os.fstat(descriptor).st_ino))
    new = save_step(tmp_path, 2, keep=1)
    assert not old.exists() and {path.stat().st_ino for path in (new.parent, new, *new.rglob("*"))} <= synced


@pytest.mark.parametrize("damage", [cut, os.unlink])
@pytest.mark.parametrize("name", ["model.safetensors", "config.json", "trainer/optimizer.safetensors", STATE])
def test_format_1_is_checked_by_its_structure(tmp_path, name, damage):
    run_dir = unpack_format_1(tmp_path)
    assert Checkpoints(run_dir).recover().name == "step_4"
    damage(run_dir / "checkpoints/step_4" / name)
    assert Checkpoints(run_dir).recover().name == "step_2"


def test_damaged_weights_are_neither_evaluated_nor_another_run_s_model(tmp_path, capsys):
    run_dir = unpack_format_1(tmp_path)
    Checkpoints(run_dir).finish(4, {"steps": 4, "epochs": None})
    zero_second_half((final := run_dir / "final") / "model.safetensors")
    shutil.rmtree(run_dir / "checkpoints")
    task = write_task(tmp_path, str(final))
    for command in (["eval", run_dir], ["eval", final], ["eval", task], ["train", task]):
        assert main(list(map(str, command))) == 2
        assert "final/model.safetensors does not match its checksum" in capsys.readouterr().err
