"""examples/slurm.sh and `launcher: slurm` on a real Slurm, whose nodes are network namespaces with dummy GPUs."""

import json
import sys
import time

import psutil
import pytest
import yaml

from realsys.runs.folder.checkpoints import Checkpoints
from support.control import TESTS, until
from support.runs import Run, check_history
from support.slurm import Slurm, needs_slurm
from support.tiny import write_task

pytestmark = [pytest.mark.slow, needs_slurm, pytest.mark.timeout(1800)]

ENDED = ("COMPLETED", "FAILED", "CANCELLED", "TIMEOUT")
SMALL = {"RANKS": "1", "SERVERS": "1"}
ONE_GPU_A_NODE = "--gpus-per-node=1"


@pytest.fixture
def slurm():
    with Slurm(nodes=3, gpus=4) as slurm:
        yield slurm


class Job(Run):
    """A submitted job, whose run is read as any other."""

    def __init__(self, slurm, folder, *args, env=None):
        self.slurm, self.folder = slurm, folder / "my run"
        self.number = slurm.submit(*args, folder=folder, env=env)
        self._log = folder / f"slurm-{self.number}.out"

    @classmethod
    def of_the_example(cls, slurm, config, *overrides, options=(), env=None):
        script = TESTS.parent / "examples/slurm.sh"
        return cls(slurm, config.parent, *options, script, config.name, "my run", *overrides, env=env)

    def __getitem__(self, field):
        return self.slurm.job(self.number)[field]

    def update(self, *fields):
        self.slurm.run("scontrol", "update", f"JobId={self.number}", *fields)

    def wait_until(self, condition):
        deadline = time.monotonic() + 600
        while not condition():
            assert time.monotonic() < deadline and (self["JobState"] not in ENDED or condition()), self.output
            time.sleep(0.5)

    def wait_for_training(self):
        """Until this attempt has made two steps."""
        target = Checkpoints(self.folder).latest_step() + 2
        self.wait_until(lambda: self["JobState"] == "RUNNING" and (self.folder / "status.json").exists())
        self.wait_until(lambda: self.status["state"] == "running" and self.status["step"] >= target)

    def wait_for_requeue(self, restarts):
        self.wait_until(lambda: (self["JobState"], self["Restarts"]) == ("PENDING", str(restarts)))

    def finish(self, state, code=None, restarts=0):
        self.wait_until(lambda: self["JobState"] in ENDED)
        assert (self["JobState"], self["Restarts"]) == (state, str(restarts)), self.output
        assert code is None or self["ExitCode"] == f"{code}:0", self.output
        assert not [each for each in self.slurm.processes() if each.name().startswith(("python", "realsys", "srun"))]
        assert not list(self.folder.glob(".realsys-*"))
        return self

    def check_stopped_with_every_step_saved(self):
        assert self.status["state"] == "stopped", self.output
        assert Checkpoints(self.folder).latest_step() == self.metrics[-1]["step"] > 0, self.output
        return self.status["step"]


def endless_task(tmp_path, model, **settings):
    (folder := tmp_path / "a task").mkdir()
    return write_task(folder, model, trainer={"steps": 100_000}, checkpoint={"every": None}, **settings)


def test_eight_workers_train_to_the_end_through_a_time_limit_and_a_requeue_onto_other_nodes(
    slurm, tmp_path, tiny_model
):
    config = endless_task(tmp_path, tiny_model, watchdog={"heartbeat_timeout": 120})
    job = Job.of_the_example(slurm, config, "--fresh", options=["--time=60", "--exclude=host2"])

    def check_places(hosts):
        places = {
            name: (each["host"], psutil.Process(each["pid"]).environ()["CUDA_VISIBLE_DEVICES"])
            for name, each in job.workers().items()
            if name.startswith(("model_worker", "generation_server")) and each["state"] == "RUNNING"
        }
        assert sorted(places.values()) == [(host, gpu) for host in hosts for gpu in "0123"]
        assert len({places[f"model_worker/{rank}"][0] for rank in range(4)}) == 1

    job.wait_for_training()
    check_places(["host0", "host1"])
    minutes = int(job["RunTime"].split(":")[1])
    job.update(f"TimeLimit={minutes + 5}")  # so the signal is due
    slurm.run("scontrol", "update", "NodeName=host0", "State=DRAIN", "Reason=test")
    job.wait_for_requeue(1)
    step = job.check_stopped_with_every_step_saved()
    settings = yaml.safe_load(config.read_text())
    settings["trainer"]["steps"] = step + 20
    config.write_text(yaml.safe_dump(settings))
    job.update("TimeLimit=60", "ExcNodeList=", "StartTime=now")
    job.wait_for_training()
    check_places(["host1", "host2"])
    job.finish("COMPLETED", 0, restarts=1)
    print(job.output)
    check_history(job, 64, 4, 2)
    assert job.metrics[-1]["step"] == step + 20
    assert job.output.count(" prompts, in ") == 2 and "in spite of --fresh" in job.output
    assert not (job.folder / "undone").exists() and not list(config.parent.glob("*.old-*"))
    assert (job.folder / "logs/generation_server_3.log").read_text().count("started as pid") == 2


def test_a_job_outlives_a_lost_worker_and_a_preemption_and_scancel_ends_it(slurm, tmp_path, tiny_model):
    config = endless_task(tmp_path, tiny_model, server={"tensor_parallel": 2})
    job = Job.of_the_example(slurm, config, options=["--gpus-per-node=2", "--partition=graceful"], env=SMALL)
    job.wait_for_training()
    job.replace("generation_server/0")
    assert psutil.Process(job.workers()["generation_server/0"]["pid"]).environ()["CUDA_VISIBLE_DEVICES"] == "0,1"
    job.advance(2)
    # host2 is not in the job, as a login node is not.
    assert json.loads(slurm.run("realsys", "status", job.folder, "--json", node=2))["live"]
    steps = [0]
    for restarts in (1, 2):  # with a grace time, and then without
        slurm.submit("--nodes=3", "--exclusive", "--partition=urgent", "--wrap=true", folder=tmp_path)
        job.wait_for_requeue(restarts)
        steps.append(job.check_stopped_with_every_step_saved())
        job.update("Partition=main", "StartTime=now")
        job.wait_for_training()
    slurm.run("scancel", job.number)
    steps.append(job.finish("CANCELLED", restarts=2).check_stopped_with_every_step_saved())
    print(job.output)
    assert steps == sorted(set(steps)) and job.output.count("the job was preempted") == 1


def test_a_job_is_requeued_when_a_node_fails_and_realsys_stop_ends_it(slurm, tmp_path, tiny_model):
    job = Job.of_the_example(slurm, endless_task(tmp_path, tiny_model), options=[ONE_GPU_A_NODE], env=SMALL)
    job.wait_for_training()
    assert job["NodeList"] == "host[0-1]" and job["BatchHost"] == "host0"
    slurm.crash(1)
    job.wait_until(lambda: "failed and will be restarted" in job.output)  # Slurm takes minutes to notice
    slurm.run("scontrol", "update", "NodeName=host1", "State=DOWN", "Reason=test")
    (job.folder / ".realsys-secret-stale").mkdir()  # as a controller that is killed leaves it
    job.wait_for_requeue(1)
    job.update("StartTime=now")
    job.wait_for_training()
    assert {each["host"] for each in job.workers().values()} == {"host0", "host2"}
    slurm.run("realsys", "stop", job.folder)
    job.finish("FAILED", 75, restarts=1).check_stopped_with_every_step_saved()
    print(job.output)


def test_a_job_that_fails_or_gets_nowhere_is_not_requeued(slurm, tmp_path, tiny_model):
    config = endless_task(tmp_path, tiny_model)
    job = Job.of_the_example(slurm, config, "workers.model_worker=9", "colocate=false")
    assert "free on the job's nodes are 4, 4" in job.finish("FAILED", 2).output
    job = Job(slurm, config.parent, "--nodes=2", "--gpus=6", f"--wrap=realsys train {config.name} launcher=slurm")
    assert "as many GPUs as the others" in job.finish("FAILED", 1).output
    job = Job.of_the_example(slurm, config, "network.interface=null")
    assert "Set network.interface=auto" in job.finish("FAILED", 2).output
    job = Job.of_the_example(slurm, config, f"run_dir={slurm.folder}/tmp/run")
    assert "must be on storage that all of the job's nodes share" in job.finish("FAILED", 2).output
    (config.parent / "rewards.py").write_text("import time\ndef vowels(completions, **columns): time.sleep(1000)\n")
    job = Job.of_the_example(slurm, config, options=["--time=5", ONE_GPU_A_NODE], env=SMALL)
    assert "Raise sbatch's --time" in job.finish("FAILED", 1).output


PROGRAM = """
import json, realsys
with realsys.make_controller("slurm", "e", "t", interface="auto") as controller:
    controller.start([realsys.WorkerGroup("w", "support.control_workers:Placed", 2, gpus=controller.gpus() // 2)])
    print("GPUs", json.dumps(controller.group_request("env", {"name": "CUDA_VISIBLE_DEVICES"})))
"""


@pytest.mark.parametrize(
    "options",
    [
        "--gpus=8 --exclusive",
        "--gres=gpu:4 --mem=2G --export=NONE",
        "--ntasks-per-node=4 --gpus-per-task=1 --cpus-per-task=2 --mem-per-cpu=100M",
        "--gpus-per-node=4 --cpus-per-gpu=2 --mem-per-gpu=1G --gpu-bind=single:1",
    ],
)
def test_workers_get_all_of_the_job_s_gpus_however_it_asks_for_them(slurm, tmp_path, options):
    (tmp_path / "program.py").write_text(PROGRAM)
    command = f"--wrap=PYTHONPATH='{TESTS}:{TESTS.parent}' '{sys.executable}' program.py"
    job = Job(slurm, tmp_path, "--nodes=2", *options.split(), command).finish("COMPLETED", 0)
    assert 'GPUs {"w/0": "0,1,2,3", "w/1": "0,1,2,3"}' in job.output, job.output


def test_the_controller_may_run_on_a_login_node_under_salloc(slurm, tmp_path):
    (tmp_path / "program.py").write_text(PROGRAM)
    argv = [
        "env",
        f"--chdir={tmp_path}",
        "salloc",
        "--nodelist=host0,host1",
        "--gpus-per-node=2",
        "python",
        "program.py",
    ]
    output = slurm.run(*argv, env={"PYTHONPATH": f"{TESTS}:{TESTS.parent}"}, node=2)
    assert 'GPUs {"w/0": "0,1", "w/1": "0,1"}' in output


def test_the_last_job_of_an_array_requeues_only_itself(slurm, tmp_path):
    (tmp_path / "program.py").write_text(
        "import os, time\n"
        "from realsys.launch.slurm import job_fields, scontrol\n"
        "if job_fields()['ArrayTaskId'] == '1' and job_fields()['JobState'] == 'RUNNING':\n"
        "    scontrol('requeue', 'Incomplete')\n"
        "time.sleep(600)\n"
    )
    array = slurm.submit("--array=0-1", "--mem=1G", "--requeue", "--wrap=exec python program.py", folder=tmp_path)
    until(lambda: slurm.job(f"{array}_1")["Restarts"] == "1", 120)
    assert slurm.job(f"{array}_1")["JobId"] == array
    assert [slurm.job(f"{array}_0")[field] for field in ("JobState", "Restarts")] == ["RUNNING", "0"]
