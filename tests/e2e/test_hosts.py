"""A Ray cluster of three hosts, which share the run's folder, the data and the model, and nothing else."""

import os
import time

import pytest

from support.cluster import Cluster, Hosts, can_make_hosts
from support.control import alive, until
from support.runs import Run, check_history
from support.tiny import REWARDS, write_task

pytestmark = [pytest.mark.slow, pytest.mark.skipif(not can_make_hosts(), reason="it needs root, unshare and ip")]


@pytest.mark.timeout(900)
def test_a_run_outlives_a_partition_and_the_loss_of_a_node(tmp_path, tmp_path_factory, tiny_model):
    code, scratch = tmp_path_factory.mktemp("code"), tmp_path_factory.mktemp("t")
    (code / "rewards.py").write_text("from neighbour import vowels\n")
    (code / "neighbour.py").write_text(REWARDS)
    config = write_task(
        tmp_path,
        tiny_model,
        reward=f"{code}/rewards.py:vowels",
        launcher="ray",
        rollout={"timeout": 15},
        trainer={"steps": 100_000},
        watchdog={"heartbeat_timeout": 4},
        workers={
            "generation_server": {"count": 2, "resources": {"generation": 1}},
            "rollout_worker": {"count": 2, "resources": {"rollout": 1}},
        },
    )
    with Hosts(3, [code, scratch]) as hosts, Cluster(hosts) as cluster:
        cluster.add(0)
        nodes = {number: cluster.add(number, generation=1, rollout=1) for number in (1, 2)}
        options = {"inside": hosts.inside(0), "env": os.environ | cluster.env | {"TMPDIR": str(scratch)}}
        with Run(config, **options) as closed:
            assert "Set network.interface=auto" in closed.finish(2).output
        with Run(config, "network.interface=auto", **options) as run:

            def on(number):
                return {name: each for name, each in run.workers().items() if each["host"] == f"host{number}"}

            def serving(number):
                return [each["state"] for each in on(number).values()] == ["RUNNING"] * 2

            run.reach(3)
            assert serving(1) and serving(2)
            cut_off = [each["pid"] for each in on(2).values()]
            hosts.connect(2, False)  # for less than a heartbeat, which costs nobody its life
            time.sleep(1)
            hosts.connect(2, True)
            run.advance(6)
            assert [each["pid"] for each in on(2).values()] == cut_off
            hosts.connect(2, False)
            run.wait_until(lambda: not any(each["state"] == "RUNNING" for each in on(2).values()))
            run.advance(6)  # so the version that it holds is too old for any lease
            hosts.connect(2, True)
            until(lambda: not any(map(alive, cut_off)))
            until(lambda: serving(2) or nodes[2].exited.done(), 90)
            if nodes[2].exited.done():  # Ray keeps a node through a short partition, and ends it after a long one
                cluster.add(2, generation=1, rollout=1)
            run.wait_until(lambda: serving(2))
            hosts.connect(1, False)
            nodes[1].kill_tree()
            run.wait_until(lambda: not any(each["state"] == "RUNNING" for each in on(1).values()))
            run.advance(6)  # on the host that has come back, alone
            hosts.connect(1, True)
            cluster.add(1, generation=1, rollout=1)
            run.wait_until(lambda: serving(1))
            run.advance(6)
            run.process.terminate()
            print(run.finish(75).output)
        steps = f"trainer.steps={run.status['step'] + 2}"
        with Run(config, steps, "launcher=local", "workers.generation_server=1", "workers.rollout_worker=1") as run:
            check_history(run.finish(), 64, 4, 2)
        gaps = [line["logprob_gap"] for line in run.metrics if line["logprob_gap"] is not None]
        assert len(gaps) >= len(run.metrics) - 2  # the stop may come before the last two versions are probed
        assert max(gaps) < 1e-4
        assert not any(line["rollouts/failed"] for line in run.metrics)
