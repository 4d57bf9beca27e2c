"""Make `stopped_run.tar.xz`: a task and its run folder, which commit 9a867ee wrote and was stopped in halfway.

    PYTHONPATH=CHECKOUT_OF_9a867ee:tests python tests/runs/format_1/make.py

The checkout needs a link `realsys_workers` to its `workers`. The task's absolute path is replaced by `/moved/task`.
"""

import json
import subprocess
import sys
import tarfile
import tempfile
import time
from pathlib import Path

from support import tiny

HELD = """
import os, time

def vowels(completions, **columns):
    while os.path.exists("hold") and os.path.exists("run/rollouts/step_4.jsonl"):
        time.sleep(0.1)
    return [sum(word in "aeiou" for word in text.split()) / 6 for text in completions]
"""


def anonymous(entry):
    entry.uid, entry.gid, entry.uname, entry.gname = 0, 0, "", ""
    return entry


with tempfile.TemporaryDirectory() as scratch:
    (task := Path(scratch, "task")).mkdir()
    tiny.ARCHITECTURES["llama"][1].update(hidden_size=8, intermediate_size=8, num_hidden_layers=1, head_dim=4)
    tiny.save_model(task / "model")
    settings = {"trainer": {"steps": 8}, "checkpoint": {"every": 2, "keep": 2}, "rollout": {"max_staleness": 0}}
    tiny.write_task(task, "./model", rows=32, rewards=HELD, **settings)
    (task / "hold").touch()
    run = subprocess.Popen([sys.executable, "-m", "realsys", "train", "task.yaml"], cwd=task)
    while run.poll() is None and not (task / "run/checkpoints/step_4").exists():
        time.sleep(0.1)
    run.terminate()
    assert run.wait() == 75
    (task / "hold").unlink()
    (task / "run/.lock").write_text("")
    for log in (task / "run/logs").iterdir():
        log.write_text("")
    for name in ("config.yaml", "run.json"):
        (task / "run" / name).write_text((task / "run" / name).read_text().replace(scratch, "/moved"))
    status = json.loads((task / "run/status.json").read_text())
    for each in (status, *status["workers"]):
        each["host"] = "host"
    (task / "run/status.json").write_text(json.dumps(status | {"secret_file": "/moved/secret"}))
    with tarfile.open(Path(__file__).with_name("stopped_run.tar.xz"), "w:xz") as archive:
        archive.add(task, "task", filter=lambda entry: None if "__pycache__" in entry.name else anonymous(entry))
