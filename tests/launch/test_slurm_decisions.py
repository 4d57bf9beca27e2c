"""Which node and GPUs a worker gets, and when a job is requeued. tests/e2e/test_slurm.py has a real Slurm."""

import os
import random
import signal
import subprocess

import pytest

from realsys import make_controller
from realsys.errors import ConfigError, RealsysError
from realsys.launch.node_assignment import NodeAssigner
from realsys.launch.placement import VISIBLE, Demand
from realsys.launch.resources import memory_limits
from realsys.launch.signals import Signalled
from realsys.launch.slurm import scontrol
from realsys.protocol import RunFailed
from realsys.runs.requeue import began_in_this_job, requeuing
from realsys.runs.status import StatusFile
from support.control import TESTS, alive, probes, running, until


def places(*demands):
    return [(demand, index) for demand in demands for index in range(demand.workers)]


def test_a_full_job_gives_each_gpu_once_and_keeps_the_ranks_on_few_nodes():
    for seed in range(200):
        draw = random.Random(seed)
        nodes, width = draw.randint(2, 5), draw.choice([1, 2, 4, 8])
        servers = Demand("servers", draw.randint(1, (nodes * 8 - 1) // width), {"GPU": width})
        ranks = Demand("ranks", nodes * 8 - servers.workers * width, {"GPU": 1}, together=True)
        assigner = NodeAssigner([list("01234567")] * nodes)
        assigner.assign_all(everyone := places(*draw.sample([servers, ranks], 2)))
        given = [(each.node, gpu) for each in map(assigner.assign, everyone) for gpu in each.gpus]
        assert len(given) == len(set(given)) == nodes * 8
        assert len({assigner.assign(place).node for place in places(ranks)}) == -(-ranks.workers // 8)


def test_colocated_ranks_shared_gpus_and_workers_without_any():
    assigner = NodeAssigner([["2", "3"], ["0", "1"], ["5"]], home=1)
    servers = Demand("servers", 2, {"GPU": 2})
    ranks = Demand("ranks", 4, {"GPU": 1}, together=True, colocated_with=servers)
    judges = Demand("judges", 2, {"GPU": 0.5})
    assigner.assign_all(everyone := places(ranks, judges, servers, Demand("one", 1, {}), Demand("many", 3, {})))
    assert list(map(assigner.assign, everyone)) == [
        *[(0, ["2"]), (0, ["3"]), (1, ["0"]), (1, ["1"])],
        *[(2, ["5"]), (2, ["5"])],
        *[(0, ["2", "3"]), (1, ["0", "1"])],
        *[(1, []), (0, []), (1, []), (2, [])],
    ]


def test_workers_that_do_not_fit_are_refused_and_take_nothing():
    assigner = NodeAssigner([list("012"), list("012")])
    with pytest.raises(ConfigError, match=r"no room for wide/2: 3 wide workers need 2 GPU each, .* nodes are 3, 3\."):
        assigner.assign_all(places(Demand("wide", 3, {"GPU": 2})))
    assigner.assign_all(everyone := places(Demand("whole", 2, {"GPU": 3})))
    assigner.vacate(everyone[1])
    assert assigner.assign((Demand("late", 1, {"GPU": 2}), 0)) == (1, ["0", "1"])


@pytest.mark.parametrize(
    ("membership", "folder", "file"),
    [("0::/job/step", "job", "memory.max"), ("4:memory:/job/step", "memory/job", "memory.limit_in_bytes")],
)
def test_a_job_s_memory_limit_is_found_above_its_step_s_cgroup(tmp_path, membership, folder, file):
    (tmp_path / folder / "step").mkdir(parents=True)
    (tmp_path / folder / "step" / file).write_text("max\n")
    (tmp_path / folder / file).write_text("4096\n")
    (tmp_path / "membership").write_text(membership)
    assert list(memory_limits(tmp_path / "membership", tmp_path)) == [4096]


@pytest.fixture
def stand_in(tmp_path, monkeypatch):
    """Puts a shell script on PATH, inside job 7."""
    monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.setenv("SLURM_JOB_ID", "7")
    monkeypatch.setenv("SLURM_JOB_NUM_NODES", "1")

    def write(name, script):
        (tmp_path / name).write_text(f"#!/bin/sh\n{script}\n")
        (tmp_path / name).chmod(0o755)

    return write


class Saved:
    """As much of `Checkpoints` as a requeue reads."""

    path = None

    def latest(self):
        return self.path

    def latest_step(self):
        return 1 if self.path else 0


@pytest.mark.parametrize(
    ("number", "fields", "trains", "outcome"),
    [
        (signal.SIGUSR1, "", True, "requeued"),
        (signal.SIGUSR1, "", False, "failed"),
        (signal.SIGUSR1, "Requeue=0", True, "stopped"),
        (signal.SIGUSR1, "JobState=COMPLETING", True, "stopped"),
        (signal.SIGTERM, "", True, "stopped"),
        (signal.SIGTERM, "PreemptTime=2030-01-01T00:00:00", False, "requeued"),
        (signal.SIGTERM, "PreemptTime=2030-01-01T00:00:00 JobState=COMPLETING", True, "stopped"),
    ],
)
def test_a_job_is_requeued_only_for_its_time_limit_or_a_preemption(stand_in, tmp_path, number, fields, trains, outcome):
    records = f"JobId=7 {fields} JobState=RUNNING Requeue=1 BatchFlag=1 PreemptTime=None"
    stand_in("scontrol", f'if [ "$1" = requeue ]; then touch {tmp_path}/requeued; else echo "{records}"; fi')
    with pytest.raises(RunFailed if outcome == "failed" else Signalled), requeuing(saved := Saved()):
        saved.path = tmp_path if trains else None
        raise Signalled(number)
    assert (tmp_path / "requeued").exists() == (outcome == "requeued")


def test_a_job_of_an_array_requeues_only_itself(stand_in, monkeypatch):
    stand_in("scontrol", 'echo "$@"')
    monkeypatch.setenv("SLURM_ARRAY_JOB_ID", "7")
    monkeypatch.setenv("SLURM_ARRAY_TASK_ID", "2")
    assert scontrol("requeue") == "requeue 7_2\n"


def test_only_a_later_attempt_of_the_same_job_overrules_fresh(stand_in, tmp_path, monkeypatch):
    StatusFile(tmp_path)
    assert not began_in_this_job(tmp_path)
    monkeypatch.setenv("SLURM_RESTART_COUNT", "1")
    assert began_in_this_job(tmp_path) and not began_in_this_job(tmp_path / "new")
    monkeypatch.setenv("SLURM_JOB_ID", "8")
    assert not began_in_this_job(tmp_path)


@pytest.mark.parametrize(
    ("config", "env", "added"),
    [
        (
            "# model_worker: 2",
            {},
            "network.interface=auto workers.model_worker.count=4 workers.generation_server.count=4",
        ),
        ("workers: {model_worker: 32}\nnetwork:\n  interface: ib0", {}, ""),
        (
            "workers: {model_worker: 32}",
            {"RANKS": "2", "INTERFACE": "lo"},
            "network.interface=lo workers.model_worker.count=2",
        ),
    ],
)
def test_the_example_script_keeps_what_the_config_says(stand_in, tmp_path, config, env, added):
    stand_in("realsys", 'printf "%s\\n" "$@"')
    (tmp_path / "a b.yaml").write_text(config)
    argv = ["sh", TESTS.parent / "examples/slurm.sh", "a b.yaml", "my run", "--fresh"]
    words = subprocess.check_output(argv, cwd=tmp_path, env=os.environ | env, text=True).splitlines()
    assert words == ["train", "a b.yaml", "run_dir=my run", "launcher=slurm", *added.split(), "--fresh"]


SRUN = """while [ "${1#--}" != "$1" ]; do shift; done
echo "a prolog's line"
SLURM_PROCID=0 SLURM_LAUNCH_NODE_IPADDR=127.0.0.1 CUDA_VISIBLE_DEVICES=4,6 exec "$@"
"""


def test_the_agent_runs_and_restarts_a_worker_and_ends_with_the_controller(stand_in, tmp_path, monkeypatch):
    stand_in("srun", SRUN)
    monkeypatch.syspath_prepend(TESTS)
    (shared := tmp_path / "shared folder").mkdir()
    with make_controller("slurm", "e", "t", shared_folder=shared, interface="auto") as controller:
        controller.start([probes(kind="Placed", gpus=2, on_failure="restart")])
        os.kill(controller.status()["w/0"].pid, signal.SIGKILL)
        pid = running(controller, "w/0", 1).pid
        assert controller.request("w/0", "env", {"name": VISIBLE}) == "4,6"
        assert [path.stat().st_mode & 0o777 for path in shared.iterdir()] == [0o700]
    until(lambda: not alive(pid))
    assert not list(shared.iterdir())


def test_a_missing_job_and_a_failing_srun_are_explained(stand_in, tmp_path, monkeypatch):
    stand_in("srun", "exit 2")
    with pytest.raises(RealsysError, match="srun ended with code 2 before realsys ran on every node"):
        make_controller("slurm", "e", "t", shared_folder=tmp_path)
    monkeypatch.delenv("SLURM_JOB_ID")
    with pytest.raises(ConfigError, match="Submit the command with sbatch"):
        make_controller("slurm", "e", "t", shared_folder=tmp_path)
