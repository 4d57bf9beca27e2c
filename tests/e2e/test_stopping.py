"""Whole runs that are hung up on, lose their reader, write slowly or fill a disk."""

import fcntl
import os
import pty
import signal
import subprocess
import sys
import termios
from pathlib import Path

import pytest

from realsys.cli import main
from realsys.runs.folder.checkpoints import Checkpoints
from realsys.runs.status import read_status
from support.control import until
from support.full_disk import fill
from support.runs import PATIENCE, Run, check_history, lines, train
from support.tiny import REWARDS, write_task

SLOW_DISK = """
import os, time, realsys

class SlowDisk(realsys.load_worker("model_worker")):
    '''Each checkpoint takes 7 s, and advances all the while.'''

    def configure(self, config):
        from realsys.training import checkpoint_writer as writer

        def save(*args, save=writer.save_tensors):
            with open(os.devnull, "wb", 0) as file:
                for _ in range(70):
                    file.write(b"x")
                    time.sleep(0.1)
            return save(*args)

        writer.save_tensors = save
        super().configure(config)
"""


def command(config, *args):
    return [sys.executable, "-m", "realsys", "train", config, *args]


def reach(process, folder, step):
    until(lambda: process.poll() is not None or len(lines(folder / "metrics.jsonl")) >= step, PATIENCE)
    assert process.poll() is None


@pytest.mark.slow
def test_slow_checkpoints_are_waited_for_in_a_run_and_when_its_terminal_closes(tmp_path, tiny_model):
    settings = {
        "workers": {"model_worker": {"class": "slow_disk.py:SlowDisk"}},
        "checkpoint": {"every": 20, "grace": 3},
        "watchdog": {"warn_after": 4},
        "trainer": {"steps": 10**6},
    }
    (tmp_path / "slow_disk.py").write_text(SLOW_DISK)
    config, folder = write_task(tmp_path, tiny_model, **settings), tmp_path / "run"
    window, terminal = pty.openpty()
    streams = dict.fromkeys(("stdin", "stdout", "stderr"), terminal)

    def take_terminal():
        fcntl.ioctl(0, termios.TIOCSCTTY, 0)
        signal.signal(signal.SIGHUP, signal.SIG_DFL)

    termios.tcflow(terminal, termios.TCOOFF)  # as Ctrl-S does
    with subprocess.Popen(command(config), start_new_session=True, preexec_fn=take_terminal, **streams) as process:
        try:
            os.close(terminal)
            reach(process, folder, 22)
            os.close(window)
            until(lambda: read_status(folder)["workers"][-1]["state"] != "RUNNING")
            process.send_signal(signal.SIGQUIT)  # a second signal does not cut the checkpoint short
            assert process.wait(PATIENCE) == 75
        finally:
            process.kill()
    step = Checkpoints(folder).latest_step()
    assert step == lines(folder / "metrics.jsonl")[-1]["step"] >= 22
    assert (read_status(folder)["state"], read_status(folder)["step"]) == ("stopped", step)
    events = lines(folder / "timeline.jsonl")
    (written,) = (event for event in events if event["kind"] == "checkpoint" and event["step"] == 20)
    assert written["seconds"] > 7
    assert not [event for event in events if event["kind"] == "stall" and event["time"] > written["time"] + 1]


HELD_EVALUATION = """
import pathlib, time

def vowels(completions, trainer_state):
    held = pathlib.Path(__file__).with_name("held")
    if trainer_state.global_step == 2 and not held.exists():
        held.touch()
        time.sleep(600)
    return [len(completion) for completion in completions]
"""


@pytest.mark.slow
def test_a_stop_records_every_trained_step_and_the_resume_adds_its_evaluation(tmp_path, tiny_model):
    settings = {"data": {"eval": "train.jsonl"}, "eval": {"limit": 1}, "trainer": {"steps": 2}}
    config = write_task(tmp_path, tiny_model, rewards=HELD_EVALUATION, **settings)
    with Run(config) as run:
        run.wait_until((tmp_path / "held").exists)
        run.process.terminate()
        run.finish(75)
    assert [(line["step"], "eval/reward" in line) for line in run.metrics] == [(0, True), (1, False), (2, False)]
    assert [line["step"] for line in lines(run.folder / "ledger.jsonl")] == [1, 2]
    with Run(config) as run:
        check_history(run.finish(), 64, 4, 2)
    assert "eval/reward" in run.metrics[2] and run.metrics[2]["logprob_gap"] < 1e-4


def in_small_disk(folder):
    """A prefix for a command, under which `folder` is a tmpfs of its own."""
    return ["unshare", "-Urm", "sh", "-c", f'mount -t tmpfs -o size=16m none {folder} && exec "$@"', "-"]


@pytest.mark.parametrize("disk", ["run_dir", *(pytest.param(x, marks=pytest.mark.slow) for x in ("shm", "tmp"))])
def test_a_full_disk_ends_a_run_once_and_clearly(tmp_path, tiny_model, disk):
    config = write_task(tmp_path, tiny_model, trainer={"steps": 10**6}, checkpoint={"every": 3})
    small = {"run_dir": tmp_path / "run", "shm": Path("/dev/shm"), "tmp": tmp_path / "tmp"}[disk]
    small.mkdir(exist_ok=True)
    # The namespace outlasts the run, and its files are reached through this process's root.
    with subprocess.Popen(
        [*in_small_disk(small), "sh", "-c", "echo; cat"], stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as holder:
        holder.stdout.readline()
        inside, root = (
            ["nsenter", "-t", str(holder.pid), "-U", "-m", "--preserve-credentials"],
            f"/proc/{holder.pid}/root",
        )
        filler, env = Path(f"{root}{small}/filler"), os.environ | ({"TMPDIR": str(small)} if disk == "tmp" else {})
        with Run(config, inside=inside, env=env) as run:
            run.folder = Path(f"{root}{run.folder}")
            run.reach(5)
            if disk == "tmp":  # a run writes nothing more there once it has started
                fill(filler)
                run.advance(5)
                run.process.terminate()
                run.finish(75)
            else:
                until(lambda: fill(filler) or run.process.poll() is not None, PATIENCE)
                run.finish(1)
                assert f"  {small}, which holds" in run.output and "The same command then resumes" in run.output
                assert run.status["state"] == "failed" and "No space left" in run.status["error"]
        assert "Traceback" not in run.output and "restarted" not in run.output
        assert all(path.read_bytes().endswith(b"\n") for path in run.folder.glob("*.jsonl"))
        assert not list(run.folder.rglob("*.draft"))
        filler.unlink()
        subprocess.run(["cp", "-a", run.folder, tmp_path / "copy"], check=True)
        assert all(main([name, str(tmp_path / "copy")]) == 0 for name in ("status", "top", "report"))
        step = Checkpoints(run.folder).latest_step()
        assert step >= 3
        if disk == "shm":
            assert step >= run.metrics[-1]["step"]
            check_history(train(config, f"trainer.steps={step + 2}", inside=inside), 64, 4, 2)


@pytest.mark.slow
def test_a_run_under_nohup_outlives_a_hang_up_and_its_reader_and_stops_when_all_are_signalled(tmp_path, tiny_model):
    talkative = REWARDS.replace("    return", "    print('scoring')\n    return")
    config, folder = write_task(tmp_path, tiny_model, rewards=talkative, trainer={"steps": 10**6}), tmp_path / "run"
    streams = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    with subprocess.Popen(["nohup", *command(config)], start_new_session=True, **streams) as process:
        try:
            process.stdout.readline()
            process.stdout.close()
            reach(process, folder, 2)
            os.killpg(process.pid, signal.SIGHUP)
            reach(process, folder, len(lines(folder / "metrics.jsonl")) + 10)
            for pid in (*(worker["pid"] for worker in read_status(folder)["workers"]), process.pid):
                os.kill(pid, signal.SIGUSR2)
            assert process.wait(PATIENCE) == 75
        finally:
            process.kill()
    metrics = lines(folder / "metrics.jsonl")
    assert Checkpoints(folder).latest_step() >= metrics[-1]["step"]
    assert not any(line["rollouts/failed"] for line in metrics)
