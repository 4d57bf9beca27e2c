import os
import subprocess
import sys

import pytest

from realsys.config import Job
from realsys.config.file import load_config
from realsys.launch.resources import THREAD_VARIABLES
from realsys.runs import worker_groups
from support.tiny import write_task

OMP, MKL = THREAD_VARIABLES


def trainers_environment(tmp_path, monkeypatch, shell, own):
    monkeypatch.setattr(worker_groups, "usable_cores", lambda: 8)
    for name in THREAD_VARIABLES:
        monkeypatch.delenv(name, raising=False)
    for name, value in shell.items():
        monkeypatch.setenv(name, value)
    settings = {"rollout": {"max_staleness": 0}, "workers": {"model_worker": {"env": own}}}
    job = Job(run=load_config(write_task(tmp_path, "m", **settings)), model_folder="", weights_folder="", digests={})
    return os.environ | next(group.env for group in worker_groups.worker_groups(job) if group.name == "model_worker")


@pytest.mark.parametrize(
    ("shell", "own", "threads"),
    [
        ({}, {}, "8"),
        ({OMP: "1"}, {}, "1"),
        ({MKL: "1"}, {}, "1"),
        ({}, {OMP: "3"}, "3"),
        ({}, {MKL: "3"}, "3"),
        ({MKL: "6"}, {OMP: "1"}, "1"),
        ({OMP: "6"}, {MKL: "1"}, "1"),
    ],
)
def test_the_users_thread_count_is_respected(tmp_path, monkeypatch, shell, own, threads):
    env = trainers_environment(tmp_path, monkeypatch, shell, own)
    assert {env[name] for name in THREAD_VARIABLES if name in env} == {threads}


@pytest.mark.slow
def test_torch_uses_the_configured_thread_count(tmp_path, monkeypatch):
    env = trainers_environment(tmp_path, monkeypatch, {OMP: "1"}, {})
    argv = [sys.executable, "-c", "import torch; print(torch.get_num_threads())"]
    assert subprocess.check_output(argv, env=env, text=True) == "1\n"
