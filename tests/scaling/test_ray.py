"""A real Ray cluster of two nodes. On the second, Ray is told not to set CUDA_VISIBLE_DEVICES."""

import json
import os
import signal
import statistics

import psutil
import pytest
import torch
import transformers

import realsys
from cluster_support import QUIET, Cluster, node_of
from control_support import Pythons, alive, finished, probes, refusing_port, running, until
from realsys.errors import ConfigError
from realsys.launch.placement import VISIBLE
from run_support import Run, check_history
from tiny import plain_logprobs, write_task

NOT_SET = {"RAY_EXPERIMENTAL_NOSET_CUDA_VISIBLE_DEVICES": "1"}
DRIVER = """
import sys, realsys
with realsys.make_controller("ray", "exp", "trial", address=sys.argv[1]) as controller:
    controller.start([realsys.WorkerGroup("w", "control_workers:Placed", 3)])
    print(*(each.pid for each in controller.status().values()), controller.request("w/0", "child"))
    input()
"""


@pytest.fixture(scope="module")
def cluster():
    with Cluster() as made, pytest.MonkeyPatch.context() as patch:
        for name, value in QUIET.items():
            patch.setenv(name, value)
        made.add("--num-gpus=3", '--resources={"first": 8}', env={VISIBLE: "1,3,5"})
        made.add("--num-gpus=3", '--resources={"second": 8}', env={VISIBLE: "2,4,6"} | NOT_SET)
        yield made


def placed(name, count=1, **options):
    return probes(name, count, kind="Placed", on_failure="restart", **options)


def test_workers_get_what_they_ask_for_and_are_supervised_as_on_one_machine(cluster, tmp_path):
    with realsys.RayController("exp", "trial", address=cluster.address, log_dir=tmp_path, heartbeat_timeout=3) as ray:
        with pytest.raises(ConfigError, match="too small: 2 GPU is missing: 4 of wide need 2 GPU each, and it has 6"):
            ray.start([placed("wide", 4, gpus=2)])
        ray.start([placed("wide", 2, gpus=2), placed("rank", 2, gpus=1, together=True)])
        ray.start([placed("guest", 3, gpus=1, shares_gpus_with="wide")])
        given = {name: ids.split(",") for name, ids in ray.group_request("env", {"name": VISIBLE}).items()}
        assert sorted(each for name, ids in given.items() for each in ids if "guest" not in name) == list("123456")
        assert [given[f"guest/{index}"][0] for index in range(3)] == [*given["wide/0"], given["wide/1"][0]]
        before = {name: each.pid for name, each in ray.status().items()}
        assert all(node_of(pid, cluster.nodes) != int(given[name][0]) % 2 for name, pid in before.items())
        with pytest.raises(ConfigError, match=r"no room: 1 GPU is missing.* others hold the rest"):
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
        until(lambda: not any(map(alive, pids)), 20)


def test_an_address_without_a_cluster_is_refused_at_once():
    with refusing_port() as port, pytest.raises(ConfigError, match="no Ray cluster answers"):
        realsys.RayController("exp", "trial", address=f"127.0.0.1:{port}")


@pytest.mark.slow
@pytest.mark.timeout(400)
def test_two_ranks_and_two_tensor_parallel_servers_learn(cluster, tmp_path, tiny_model):
    config = write_task(
        tmp_path,
        tiny_model,
        launcher="ray",
        ray={"address": cluster.address},
        data={"eval": "test.jsonl"},
        rollout={"group_size": 8},
        trainer={"steps": 30, "batch_size": 4},
        workers={"model_worker": 2, "generation_server": 2},
        server={"tensor_parallel": 2},
    )
    with Run(config) as run:
        run.reach(1)
        assert {node_of(run.workers()[f"generation_server/{n}"]["pid"], cluster.nodes) for n in (0, 1)} == {0, 1}
        run.finish()
    check_history(run, 64, 8, 2)
    rewards = [line["reward"] for line in run.metrics[1:]]
    assert statistics.fmean(rewards[-5:]) > statistics.fmean(rewards[:5]) + 0.3
    assert max(line["logprob_gap"] for line in run.metrics) < 1e-4
    for step, folder in ((0, tiny_model), (30, run.folder / "final")):  # greedy, before and after the updates
        model, tokenizer = (
            kind.from_pretrained(folder) for kind in (transformers.AutoModelForCausalLM, transformers.AutoTokenizer)
        )
        for answer in map(json.loads, (run.folder / f"eval/step_{step}.jsonl").read_text().splitlines()):
            ids = tokenizer.encode(f"user {answer['prompt']} assistant", return_tensors="pt")
            made = model.generate(ids, max_new_tokens=6, do_sample=False)[0, ids.shape[1] :]
            assert answer["text"] == tokenizer.decode(made, skip_special_tokens=True)
    first = transformers.AutoModelForCausalLM.from_pretrained(tiny_model)
    for sample in run.samples[1]:
        expected = plain_logprobs(first, sample["prompt_ids"], sample["output_ids"])
        torch.testing.assert_close(torch.tensor(sample["logprobs"]), expected, atol=1e-5, rtol=0)
