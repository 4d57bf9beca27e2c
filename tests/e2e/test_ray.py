"""A real Ray cluster of two nodes. On the second, Ray is told not to set CUDA_VISIBLE_DEVICES."""

import contextlib
import json
import os
import re
import shutil
import signal
import statistics
import subprocess
import sys
from pathlib import Path
from urllib.request import ProxyHandler, Request, build_opener

import psutil
import pytest
import torch
import transformers

import realsys
from realsys.control.security import Secret
from realsys.errors import ConfigError
from realsys.launch.placement import VISIBLE
from support.cluster import QUIET, Hosts, Loopback, can_make_hosts
from support.control import Pythons, alive, finished, probes, refusing_port, running, until
from support.runs import Run, check_history
from support.serving import agree
from support.tiny import REWARDS, write_task

NOT_SET = {"RAY_EXPERIMENTAL_NOSET_CUDA_VISIBLE_DEVICES": "1"}
HOME = """
import os, realsys

class Home(realsys.Worker):
    @realsys.command
    def home(self):
        return os.environ["HOME"]

if __name__ == "__main__":
    for _ in range(2):
        with realsys.RayController("exp", "trial", address="local") as controller:
            controller.start([realsys.WorkerGroup("w", Home)])
            print(controller.request("w/0", "home"), os.environ["HOME"])
"""
DRIVER = """
import sys, realsys
with realsys.make_controller("ray", "exp", "trial", address=sys.argv[1]) as controller:
    controller.start([realsys.WorkerGroup("w", "support.control_workers:Placed", 3)])
    print(*(each.pid for each in controller.status().values()), controller.request("w/0", "child"))
    input()
"""
MIXED = """
import realsys
from realsys.config import Job
class Server(realsys.load_worker("generation_server")):
    def configure(self, job: Job):
        job.run.server.tensor_parallel -= self.worker_index
        super().configure(job)
        print(f"at {self.url} on {job.run.server.tensor_parallel} devices")
"""
# Updates wait for an evaluation, so this keeps the servers on the first version, and later on the last.
HOLDING = """
def holding(completions, n, **columns):
    import pathlib, time
    if n[0] < 0:
        (held := pathlib.Path(__file__).with_name("held")).touch()
        while held.exists():
            time.sleep(0.05)
    return vowels(completions)
"""


@pytest.fixture(scope="module")
def cluster():
    first = {"num_gpus": 3, "env": {VISIBLE: "1,3,5"}}
    with Loopback(first, first | {"env": {VISIBLE: "2,4,6"} | NOT_SET}) as made, pytest.MonkeyPatch.context() as patch:
        for name, value in QUIET.items():
            patch.setenv(name, value)
        yield made


def placed(name, count=1, **options):
    return probes(name, count, kind="Placed", on_failure="restart", **options)


def test_workers_get_what_they_ask_for_and_are_supervised_as_on_one_machine(cluster, tmp_path):
    with realsys.RayController("exp", "trial", address=cluster.address, log_dir=tmp_path, heartbeat_timeout=3) as ray:
        with pytest.raises(
            ConfigError, match="too small: 2 GPU is missing: 4 wide workers need 2 GPU each, and the cluster has 6"
        ):
            ray.start([placed("wide", 4, gpus=2)])
        ray.start([placed("wide", 2, gpus=2), placed("rank", 2, gpus=1, together=True)])
        ray.start([placed("guest", 3, gpus=1, shares_gpus_with="wide")])
        given = {name: ids.split(",") for name, ids in ray.group_request("env", {"name": VISIBLE}).items()}
        assert sorted(each for name, ids in given.items() for each in ids if "guest" not in name) == list("123456")
        assert [given[f"guest/{index}"][0] for index in range(3)] == [*given["wide/0"], given["wide/1"][0]]
        before = {name: each.pid for name, each in ray.status().items()}
        assert all(cluster.node_of(pid) != int(given[name][0]) % 2 for name, pid in before.items())
        with pytest.raises(ConfigError, match=r"no room: 1 GPU is missing.* the rest is in use"):
            ray.start([placed("more", gpus=1)])
        child = ray.request("wide/0", "child")
        os.kill(before["wide/0"], signal.SIGSTOP)
        os.kill(before["rank/1"], signal.SIGKILL)
        psutil.Process(before["guest/2"]).parent().kill()  # its actor
        for name in ("wide/0", "rank/0", "rank/1", "guest/2"):
            running(ray, name, 1)
            assert ray.request(name, "env", {"name": VISIBLE}).split(",") == given[name]
            until(lambda name=name: not alive(before[name]) and not alive(child))
        pids = [each.pid for each in ray.status().values()]
    assert not any(map(alive, pids)) and "SIGKILL" in (tmp_path / "rank_1.log").read_text()


def test_a_node_without_the_files_is_sent_the_code(cluster, tmp_path):
    (work := tmp_path / "work").mkdir()
    (work / "late.py").write_text("VERSION = 1")
    (work / "job.py").write_text(
        "import realsys\nclass W(realsys.Worker):\n @realsys.command\n def version(self):\n"
        "  import late\n  return late.VERSION, late.__file__"
    )
    with realsys.make_controller("ray", "exp", "trial", address=cluster.address) as controller:
        controller._placer._controller_folder = str(tmp_path / "absent")  # so that every node counts as another host
        controller.start([realsys.WorkerGroup("w", f"{work}/job.py:W", 0)])
        shutil.rmtree(work)
        controller.scale("w", 1)
        version, file = controller.request("w/0", "version")
        assert version == 1 and file.endswith(f"/files{work}/late.py") and os.path.isfile(file)


def test_a_worker_that_fails_to_import_gives_its_own_error(cluster, tmp_path):
    (tmp_path / "broken.py").write_text("import no_such_package\n")
    with (
        realsys.make_controller("ray", "exp", "trial", address=cluster.address) as controller,
        pytest.raises(realsys.WorkerFailed, match=r"(?s)w/0.*no_such_package") as failure,
    ):
        controller.start([realsys.WorkerGroup("w", f"{tmp_path}/broken.py:W")])
    assert "broken.py" in str(failure.value) and "TemporaryActor" not in str(failure.value)


@pytest.mark.parametrize("own", [False, pytest.param(True, marks=pytest.mark.slow)], ids=["cluster", "local"])
def test_everything_goes_when_the_driver_is_killed(cluster, own):
    with Pythons() as python:
        driver = python("-c", DRIVER, "local" if own else cluster.address)
        pids = list(map(int, driver.stdout.readline().split()))
        assert pids, finished(driver)
        pids += [psutil.Process(pids[0]).ppid(), *(each.pid for each in psutil.Process(driver.pid).children(True))]
        driver.kill()
        with contextlib.suppress(AssertionError):
            until(lambda: not any(map(alive, pids)), 10)
        assert not [psutil.Process(pid).cmdline() for pid in pids if alive(pid)]


@pytest.mark.slow
@pytest.mark.skipif(not can_make_hosts() or not shutil.which("strace"), reason="it needs namespaces and strace")
def test_a_ray_of_our_own_contacts_no_other_host_and_leaves_workers_their_home(tmp_path):
    (tmp_path / "home.py").write_text(HOME)
    with Hosts(1, []) as hosts:
        argv = [*hosts.inside(0), "strace", "-f", "--seccomp-bpf", "-e", "trace=connect", "-o", tmp_path / "calls"]
        env = os.environ | {"HOME": str(tmp_path)}
        done = subprocess.run([*argv, sys.executable, tmp_path / "home.py"], env=env, capture_output=True, timeout=200)
    assert done.stdout.decode().split() == [str(tmp_path)] * 4, done.stderr.decode()
    calls = (tmp_path / "calls").read_text()
    assert "127.0.0.1" in calls and "169.254" not in calls


def test_an_address_without_a_cluster_is_refused_at_once():
    with refusing_port() as port, pytest.raises(ConfigError, match="no Ray cluster answers"):
        realsys.RayController("exp", "trial", address=f"127.0.0.1:{port}")


def check_answers(run, secret, folder):
    """Both servers' greedy tokens and their log-probabilities are those of transformers."""
    model, prompts = transformers.AutoModelForCausalLM.from_pretrained(folder), [[2, 5 + n, 31, 3] for n in range(8)]
    settings = {"temperature": 0, "max_new_tokens": 12, "ignore_eos": True}
    body = json.dumps({"input_ids": prompts, "sampling_params": settings, "return_logprob": True}).encode()
    urls = re.findall(r"at (http://\S+) on (\d) devices", run.output)
    assert sorted(size for _, size in urls) == ["1", "2"]
    for url, _ in urls:
        request = Request(f"{url}/generate", body, {"Authorization": f"Bearer {Secret(secret).http_token}"})
        with build_opener(ProxyHandler({})).open(request, timeout=60) as reply:
            answers = json.load(reply)
        for prompt, answer in zip(prompts, answers, strict=True):
            output, logprobs = answer["output_ids"], [each[0] for each in answer["meta_info"]["output_token_logprobs"]]
            assert output == model(torch.tensor([prompt + output])).logits[0, len(prompt) - 1 : -1].argmax(-1).tolist()
            assert len(output) == 12 and agree(logprobs, model, prompt, output)


@pytest.mark.slow
@pytest.mark.timeout(400)
def test_two_ranks_learn_with_two_servers_of_which_one_is_tensor_parallel(cluster, tmp_path, tiny_model):
    (tmp_path / "mixed.py").write_text(MIXED)
    (secret := tmp_path / "secret").write_text(os.urandom(16).hex())
    config = write_task(
        tmp_path,
        tiny_model,
        rewards=REWARDS + HOLDING,
        reward="rewards.py:holding",
        launcher="ray",
        ray={"address": cluster.address},
        data={"eval": "test.jsonl"},
        rollout={"group_size": 8},
        trainer={"steps": 30, "batch_size": 4},
        checkpoint={"every": 30},
        workers={"model_worker": 2, "generation_server": {"count": 2, "class": "mixed.py:Server"}},
        server={"tensor_parallel": 2},
    )
    (tmp_path / "test.jsonl").write_text('{"prompt": "a ?", "n": -1}')
    with Run(config, env=os.environ | {"REALSYS_SECRET_FILE": str(secret)}) as run:
        for folder in (Path(tiny_model), run.folder / "checkpoints/step_30"):
            run.wait_until(lambda folder=folder: (tmp_path / "held").exists() and folder.exists())
            assert {cluster.node_of(run.workers()[f"generation_server/{n}"]["pid"]) for n in (0, 1)} == {0, 1}
            check_answers(run, secret, folder)
            (tmp_path / "held").unlink()
        run.finish()
    check_history(run, 64, 8, 2)
    rewards = [line["reward"] for line in run.metrics[1:]]
    assert statistics.fmean(rewards[-5:]) > statistics.fmean(rewards[:5]) + 0.3
    assert max(line["logprob_gap"] for line in run.metrics) < 1e-4
