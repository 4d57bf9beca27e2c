"""A tracker never stops a run, nor holds it up."""

import shutil
import sys
import threading
import types

import pytest

from realsys.config.file import load_config
from realsys.runs import trackers
from support.tiny import write_task


def track(tmp_path, name):
    with trackers.Trackers(load_config(write_task(tmp_path, "model", report_to=name))) as tracking:
        for step in (1, 2):
            tracking.show({"kind": "step", "metrics": {"step": step, "reward": 1}})


@pytest.mark.parametrize("when", ["start", "log", "close"])
@pytest.mark.parametrize("how", ["raises", "exits", "hangs"])
def test_a_tracker_that_fails_is_dropped_with_one_warning(tmp_path, monkeypatch, capsys, when, how):
    released = threading.Event()

    def reach(point):
        if point == when:
            {"raises": lambda: 1 / 0, "exits": sys.exit, "hangs": released.wait}[how]()

    def start(run, logs):
        reach("start")
        return types.SimpleNamespace(log=lambda *_: reach("log"), close=lambda failed: reach("close"))

    monkeypatch.setitem(trackers._KINDS, "wandb", start)
    monkeypatch.setattr(trackers, "UPLOAD_SECONDS", 0)
    monkeypatch.setattr(trackers, "CLOSE_SECONDS", 0.1 if how == "hangs" else 60)
    track(tmp_path, "wandb")
    released.set()
    assert capsys.readouterr().out.count("wandb has failed") == 1


def test_tensorboard_without_a_place_to_write_is_dropped(tmp_path, capsys):
    (tmp_path / "run/logs").mkdir(parents=True)
    (tmp_path / "run/logs/tensorboard").write_text("not a folder")
    track(tmp_path, "tensorboard")
    assert "tensorboard has failed" in capsys.readouterr().out


def test_a_run_that_was_deleted_in_wandb_goes_on_under_a_new_id(tmp_path, monkeypatch):
    deleted, logged = set(), []

    def init(id, **options):
        if id in deleted:
            raise LookupError(f"run {id} was previously created and deleted; try a new run id")
        ignore = lambda *args, **options: None  # noqa: E731
        return types.SimpleNamespace(log=lambda line: logged.append(id), define_metric=ignore, finish=ignore)

    session = types.SimpleNamespace(settings=types.SimpleNamespace(mode="online"))
    wandb = types.SimpleNamespace(init=init, Error=LookupError, Settings=dict, setup=lambda: session, login=dict)
    monkeypatch.setitem(sys.modules, "wandb", wandb)
    monkeypatch.delenv("WANDB_RUN_ID", raising=False)
    track(tmp_path, "wandb")
    deleted.update(logged)
    track(tmp_path, "wandb")
    track(tmp_path, "wandb")
    assert len(logged) == 6 and len(set(logged[2:])) == 1 and logged[2] not in deleted


def test_a_copied_folder_gets_its_own_wandb_id_and_a_moved_one_keeps_it(tmp_path):
    def claim(name):
        trackers._claim_id(kept := tmp_path / name / "logs/wandb/id", tmp_path / name)
        return kept.read_text()

    first = claim("run")
    shutil.copytree(tmp_path / "run", tmp_path / "copy")
    assert claim("copy") == claim("copy") != first == claim("run")
    (tmp_path / "run").rename(tmp_path / "moved")
    assert claim("moved") == first
