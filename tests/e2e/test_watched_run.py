"""One real run with a slow reward and a fault, seen in every way."""

import os
import pty
import select
import subprocess
import sys
import termios

import pytest
from tensorboard.backend.event_processing.plugin_event_accumulator import EventAccumulator
from tensorboard.util.tensor_util import make_ndarray

from realsys.cli import main
from realsys.config.file import load_config
from realsys.report.bottleneck import judge
from realsys.report.record import Record
from realsys.runs.status import ask_status
from realsys.runs.trackers import Trackers
from support.control import until
from support.runs import Run, lines
from support.tiny import REWARDS, write_task

SLOW = REWARDS.replace("    return", "    __import__('time').sleep(0.1)\n    return")
OFFLINE = {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false"}


def in_a_terminal(argv, wanted):
    """What `argv` draws until it has shown `wanted`. It must then leave at q, with the terminal as it was."""
    ours, theirs = pty.openpty()
    before, drawn = termios.tcgetattr(theirs), bytearray()

    def read():
        while select.select([ours], [], [], 0)[0]:
            drawn.extend(os.read(ours, 1 << 16))
        return drawn

    env = os.environ | {"TERM": "xterm", "COLUMNS": "120", "LINES": "40"}
    with subprocess.Popen(argv, stdin=theirs, stdout=theirs, stderr=theirs, env=env) as process:
        try:
            until(lambda: wanted.encode() in read())
            os.write(ours, b"q")
            until(lambda: read() and process.poll() is not None)
        finally:
            process.kill()
    assert process.returncode == 0 and termios.tcgetattr(theirs) == before
    os.close(ours), os.close(theirs)
    return drawn.decode(errors="replace")


def scalars(folder, tag):
    events = EventAccumulator(str(folder / "logs" / "tensorboard"), size_guidance={"tensors": 0})
    events.Reload()
    return [(event.step, float(make_ndarray(event.tensor_proto))) for event in events.Tensors(tag)]


def test_a_run_is_seen_while_it_goes_and_afterwards(tmp_path, tiny_model, capsys):
    settings = {"data": {"eval": "test.jsonl"}, "eval": {"limit": 2}, "checkpoint": {"every": 8}}
    settings |= {"rollout": {"reward_processes": 1}, "trainer": {"steps": 20}, "report_to": "tensorboard"}
    with Run(write_task(tmp_path, tiny_model, rewards=SLOW, **settings)) as run:
        run.reach(2)
        run.replace("rollout_worker/0")
        run.advance(2)
        assert main(["pause", str(run.folder)]) == main(["report", str(run.folder)]) == 0
        assert '"state":"running"' in (run.folder / "report.html").read_text()
        drawn = in_a_terminal([sys.executable, "-m", "realsys", "top", run.folder], "realsys resume")
        assert all(word in drawn for word in ("paused", "tokens a second", "staleness", "decoding", "SIGKILL"))
        workers = {worker["name"]: worker for worker in ask_status(run.folder)["workers"]}
        assert workers["generation_server/0"]["version"] == workers["model_worker/0"]["version"] > 2
        main(["resume", str(run.folder)])
        run.finish()
    events, metrics = lines(run.folder / "timeline.jsonl"), run.metrics
    marks = [(event["kind"], event.get("worker")) for event in events if "seconds" not in event]
    assert [kind for kind, _ in marks] == ["start", "fault", "recovery", "pause", "resume", "end"]
    assert marks[1][1] == "rollout_worker/0"
    spans = {(event["kind"], event["step"]): event for event in events if "seconds" in event}
    assert [step for kind, step in spans if kind == "checkpoint"] == [8, 16, 20]
    for line in metrics[1:]:
        made, scored, trained, sent = (
            spans[kind, line["step"]] for kind in ("generation", "reward", "train", "update")
        )
        assert made["time"] <= scored["time"] <= scored["time"] + scored["seconds"] <= trained["time"] + 0.01
        assert trained["time"] < sent["time"] and line["time/reward"] >= 0.1
    shares = judge(Record(run.folder).config, metrics, events).shares
    assert shares["reward"] > max(shares["generation"], shares["workflow"])
    for tag in ("reward", "eval/reward"):
        assert scalars(run.folder, tag) == [(x["step"], pytest.approx(x[tag])) for x in metrics if tag in x]


def test_tensorboard_forgets_the_steps_that_a_resumed_run_makes_again(tmp_path):
    run = load_config(write_task(tmp_path, "model", report_to="tensorboard"))
    for start, steps in ((0, (1, 2, 3, 4)), (2, (3,))):
        with Trackers(run) as trackers:
            trackers.show({"kind": "position", "step": start})
            for step in steps:
                trackers.show({"kind": "step", "metrics": {"step": step, "reward": start, "loss": None}})
    assert scalars(tmp_path / "run", "reward") == [(1, 0), (2, 0), (3, 2)]


def test_wandb_gets_the_metrics_under_one_id_and_no_credentials(tmp_path):
    script = """
import sys
from realsys.config.file import load_config
from realsys.runs.trackers import Trackers

for step in (1, 2):
    with Trackers(load_config(sys.argv[1])) as trackers:
        trackers.show({"kind": "step", "metrics": {"step": step, "my/reward": 0.125 * step}})
"""
    config = write_task(tmp_path, "model", report_to="wandb", workers={"rollout_worker": {"env": {"K": "hunter2"}}})
    env = os.environ | OFFLINE | {"HOME": str(tmp_path)}
    done = subprocess.run([sys.executable, "-c", script, config], env=env, capture_output=True, text=True, timeout=120)
    assert done.returncode == 0 and "has failed" not in done.stdout, done.stderr
    files = list((tmp_path / "run" / "logs" / "wandb").glob("offline-run-*/*.wandb"))
    content = b"".join(path.read_bytes() for path in files)
    assert {path.name for path in files} == {f"run-{(tmp_path / 'run/logs/wandb/id').read_text()}.wandb"}
    assert all(word in content for word in (b"my/reward", b"0.125", b"0.25", b"max_staleness"))
    assert b"hunter2" not in content
