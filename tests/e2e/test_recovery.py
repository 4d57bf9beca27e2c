"""Whole runs that are killed, frozen, stopped, steered and resumed."""

import contextlib
import json
import os
import resource
import shutil
import signal
import time

import psutil
import pytest
import torch
from safetensors.torch import load_file

import realsys
from realsys.cli import main
from realsys.runs.folder.checkpoints import Checkpoints, read_state
from support.runs import Run, check_history, lines, train
from support.tiny import REWARDS, save_model, write_task

# A run goes slowly until the test has done with it, and makes the file `go`.
PACED = (
    REWARDS
    + """
import pathlib, time

def paced(completions):
    here = pathlib.Path(__file__).parent
    while (here / "hold").exists():
        time.sleep(0.05)
    time.sleep(0 if (here / "go").exists() else 0.3)
    return vowels(completions)
"""
)


def paced_task(folder, model, **settings):
    settings = {"trainer": {"steps": None, "epochs": 4}, "checkpoint": {"every": 3}} | settings
    rollout = {"reward_processes": 1, "reward_timeout": 600} | settings.pop("rollout", {})
    return write_task(folder, model, rewards=PACED, reward="rewards.py:paced", rollout=rollout, **settings)


def let_finish(run):
    (run.folder.parent / "go").touch()
    return run.finish()


def test_a_run_outlives_each_worker(tmp_path, tiny_model):
    settings = {"data": {"eval": "test.jsonl"}, "eval": {"every": 40, "limit": 2}, "watchdog": {"heartbeat_timeout": 3}}
    with Run(paced_task(tmp_path, tiny_model, network={"weights": "network"}, **settings)) as run:
        run.wait_until(lambda: (run.folder / "status.json").exists() and "rollout_worker/0" in run.workers())
        os.kill(run.workers()["generation_server/0"]["pid"], signal.SIGKILL)  # before it has ever run
        run.reach(4)
        for redis in (child for child in psutil.Process(run.process.pid).children() if "redis" in child.name()):
            redis.kill()
        faults = [(name, signal.SIGKILL) for name in realsys.WORKER_TYPES]
        for name, number in [*faults, ("rollout_worker", signal.SIGSTOP), ("gserver_manager", signal.SIGSTOP)]:
            before = run.metrics
            run.replace(f"{name}/0", number)
            run.advance(2)
            assert name == "model_worker" or run.metrics[: len(before)] == before
        let_finish(run)
    check_history(run, 64, 4, 2)
    assert [line["step"] for line in run.metrics if "eval/reward" in line] == [0, 40, 80, 120, 128]
    assert [worker["restarts"] for worker in run.workers().values()] == [2, 2, 1, 1, 2]


def test_a_run_that_is_killed_and_stopped_resumes_to_one_history(tmp_path, tiny_model):
    config = paced_task(tmp_path, tiny_model, checkpoint={"every": 3, "keep": 1}, trainer={"steps": None, "epochs": 2})
    with Run(config) as run:  # a full buffer, and no time to checkpoint
        run.reach(4)
        run.process.kill()
    with Run(config, "rollout.max_staleness=0", "checkpoint.every=null") as run:  # as a scheduler does
        run.reach(8)
        for pid in [*run.descendants(), run.process.pid]:
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, signal.SIGTERM)
        run.finish(75)
    step = Checkpoints(run.folder).latest_step()
    assert step >= run.metrics[-1]["step"]
    assert f"The same command resumes from step {step}" in run.output
    assert "rollout.max_staleness: 2 -> 0" in run.output
    (tmp_path / "rewards.py").write_text(PACED + "# edited")
    with Run(
        config, "rollout.max_staleness=1", "seed=5", "checkpoint.every=null", "checkpoint.every_seconds=0.1"
    ) as run:
        run.wait_until(lambda: Checkpoints(run.folder).latest_step() > step + 1)
        run.process.send_signal(signal.SIGINT)
        run.finish(75)
    assert "rewards.py: its content" in run.output
    assert "seed: 0 -> 5" in lines(run.folder / "changes.jsonl")[-1]["changes"]
    (tmp_path / "go").touch()
    check_history(train(config), 64, 4, 2)
    assert [path.name for path in (run.folder / "checkpoints").iterdir()] == ["step_64"]


@pytest.fixture(scope="module")
def straight(tmp_path_factory, tiny_model):
    settings = {
        "rollout": {"max_staleness": 0, "max_concurrent": 1, "group_size": 2},
        "checkpoint": {"every": 2, "keep": 3},
    }
    return train(write_task(tmp_path_factory.mktemp("straight"), tiny_model, trainer={"steps": 6}, **settings))


@pytest.fixture
def copied(straight, tmp_path):
    return shutil.copytree(straight.folder.parent, tmp_path / "copy") / "task.yaml"


def test_each_checkpoint_holds_its_own_step(straight):
    folders = {step: straight.folder / "checkpoints" / f"step_{step}" for step in (2, 4, 6)}
    for step, folder in folders.items():
        assert read_state(folder)["ledger"]["counts"]["trained"] == 2 * step
        assert load_file(folder / "trainer/optimizer.safetensors")["model.norm.weight/step"] == step
    assert len({(folder / "model.safetensors").read_bytes() for folder in folders.values()}) == 3


@pytest.mark.slow
def test_a_full_disk_keeps_the_last_checkpoint_and_a_resumed_run_equals_a_straight_one(straight, copied):
    folder = copied.parent / "run"
    for name in ("final", "checkpoints/step_4"):
        shutil.rmtree(folder / name)
    (folder / "checkpoints/step_6").rename(folder / "checkpoints/.step_6.draft")  # as a kill in mid-save leaves it
    # Room for a version of the weights, and not for the optimiser, which is twice that.
    room = int(1.5 * (folder / "checkpoints/step_2/model.safetensors").stat().st_size)
    full = train(copied, code=1, preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (room, room)))
    assert "error: the checkpoint of step 4 can't be written" in full.output
    assert [path.name for path in (folder / "checkpoints").iterdir()] == ["step_2"]
    resumed = train(copied)
    assert [line["reward"] for line in resumed.metrics] == [line["reward"] for line in straight.metrics]
    weights = (load_file(run.folder / "final/model.safetensors") for run in (resumed, straight))
    torch.testing.assert_close(*weights, atol=1e-4, rtol=0)


def test_another_model_or_dataset_is_refused_by_name(copied, tmp_path, capsys):
    assert main(["train", str(copied), f"model={save_model(tmp_path / 'other', seed=1)}"]) == 2
    assert "error: model changed" in capsys.readouterr().err
    (copied.parent / "train.jsonl").write_text('{"prompt": "z"}')
    assert main(["train", str(copied)]) == 2
    assert "error: data.train changed" in capsys.readouterr().err


@pytest.mark.slow
def test_fresh_sets_the_old_run_aside(straight, copied):
    (copied.parent / "run/notes.txt").write_text("mine")
    folder = realsys.train(copied, ["trainer.steps=1"], fresh=True)
    assert len(lines(folder / "metrics.jsonl")) == 1
    assert lines(copied.parent / "run.old-1/metrics.jsonl") == straight.metrics
    assert (folder / "notes.txt").read_text() == "mine"


def test_a_checkpoint_of_a_later_format_is_refused(copied, capsys):
    (copied.parent / "run/final/trainer/state.json").write_text('{"format_version": 99}')
    assert main(["train", str(copied)]) == 2
    assert "upgrade realsys" in capsys.readouterr().err


def test_a_live_run_is_scaled_paused_and_stopped(tmp_path, tiny_model, capsys):
    def command(*args, code=0):
        assert main([args[0], str(run.folder), *args[1:]]) == code
        return "".join(capsys.readouterr())

    def names():
        return [worker["name"] for worker in json.loads(command("status", "--json"))["workers"]]

    with Run(paced_task(tmp_path, tiny_model, checkpoint={"every": None})) as run:
        run.reach(2)
        command("scale", "generation_server=2", "rollout_worker=2")
        assert {"generation_server/1", "rollout_worker/1"} < set(names())
        run.wait_until(lambda: "on rollout_worker/1" in command("status"))
        command("scale", "generation_server=1", "rollout_worker=1")
        assert len(names()) == 5
        assert "one master_worker" in command("scale", "master_worker=2", code=2)
        assert "'generation_server'" in command("scale", "generation_servr=2", code=2)
        command("pause")
        run.replace("gserver_manager/0")
        run.wait_until(lambda: "waits for `realsys resume`" in command("status"))
        step = json.loads(command("status", "--json"))["step"]
        time.sleep(1.5)
        assert command("status").startswith(f"paused, at step {step}")
        command("resume")
        run.advance(2)
        assert "resumes from step" in command("stop")
        run.finish(75)
    assert Checkpoints(run.folder).latest_step() >= step + 2
    assert not any(line["rollouts/failed"] for line in run.metrics)
    assert "is not live" in command("pause", code=1)


def test_a_stalled_run_says_who_waits_for_whom_and_ends(tmp_path, tiny_model, capsys):
    with Run(paced_task(tmp_path, tiny_model, watchdog={"warn_after": 3, "end_after": 8})) as run:
        run.reach(2)
        (tmp_path / "hold").touch()
        run.wait_until(lambda: "s in its reward" in run.output)
        assert main(["status", str(run.folder)]) == 0
        error = run.finish(1).output.partition("error: nothing has advanced for ")[2]
    assert main(["status", str(run.folder)]) == 0
    live, last = capsys.readouterr().out.split("failed, at step")
    for text in (error, live, last):
        assert f"step {run.metrics[-1]['step'] + 1} " in text
        assert ", on rollout_worker/0, " in text
    logs = {path.stem: path.read_text() for path in (run.folder / "logs").iterdir()}
    assert all("most recent call first" in log for log in logs.values())
    assert "in paced" in logs["rollout_worker_0"]
    assert "most recent call first" not in run.output
