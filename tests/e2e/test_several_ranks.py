"""Whole runs with several ranks, shared devices, relayed weights and workers that somebody else starts."""

import os
import signal

import pytest

from support.control import Pythons
from support.families import save_family
from support.runs import Run, check_history, train
from support.tiny import write_task

RANKS = ("model_worker/0", "model_worker/1")


@pytest.mark.timeout(400)
def test_a_lost_rank_restarts_both_and_their_last_checkpoint_resumes_on_one(tmp_path, tiny_model):
    config = write_task(
        tmp_path, tiny_model, trainer={"steps": 10_000}, checkpoint={"every": 3}, workers={"model_worker": 2}
    )
    with Run(config) as run:
        run.reach(4)
        for restarts, name in enumerate(reversed(RANKS), 1):
            run.replace(name)
            run.wait_until(lambda: all(run.workers()[rank]["state"] == "RUNNING" for rank in RANKS))
            assert [run.workers()[rank]["restarts"] for rank in RANKS] == [restarts] * 2
            run.advance(4)
        for pid in (run.process.pid, *(each["pid"] for each in run.workers().values())):  # as a scheduler does
            os.kill(pid, signal.SIGTERM)
        run.finish(75)
    step = run.status["step"]
    assert step >= run.metrics[-1]["step"]
    check_history(train(config, f"trainer.steps={step + 3}", "workers.model_worker=1"), 64, 4, 2)


def test_with_one_gpu_the_server_sleeps_during_each_step(tmp_path):
    """The model has experts, whose routing must outlast each sleep and reach the trainer."""
    model = save_family(tmp_path / "model", "qwen3_moe")
    (tmp_path / "watch.py").write_text(
        "import realsys\n"
        "class Trainer(realsys.load_worker('model_worker')):\n"
        "    def _train(self, *args):\n"
        "        print('asleep:', self.peers.request('generation_server/0', 'info')['asleep'])\n"
        "        return (yield from super()._train(*args))\n"
    )
    workers = {"model_worker": {"class": "watch.py:Trainer"}}
    config = write_task(tmp_path, model, trainer={"steps": 8}, data={"eval": "test.jsonl"}, workers=workers)
    run = train(config, "eval.every=2", env=os.environ | {"CUDA_VISIBLE_DEVICES": "0"})
    assert run.output.count("asleep: True") == 8 and "shares its GPUs" in run.output
    check_history(run, 64, 4, 2)
    rerouted = [line["experts/rerouted"] for line in run.metrics if line["step"]]
    assert rerouted[0] == 0 < max(rerouted) < 0.5  # only stale tokens have other experts than the trainer's


@pytest.mark.slow
@pytest.mark.parametrize("lora", [False, True])
def test_two_ranks_train_float32_routers_in_bfloat16(tmp_path, lora):
    model, trainer = save_family(tmp_path / "model", "deepseek_v3"), {"lora": lora, "activation_checkpointing": True}
    run = train(write_task(tmp_path, model, dtype="bfloat16", trainer=trainer, workers={"model_worker": 2}))
    check_history(run, 64, 4, 2)
    assert all(line["experts/max_load"] >= 1 and line["experts/rerouted"] < 0.5 for line in run.metrics)


@pytest.mark.slow
def test_servers_pass_weights_on_and_unused_gpus_are_named(tmp_path, tiny_model):
    (tmp_path / "watch.py").write_text(
        "import realsys\n"
        "import realsys.dispatch.broadcast_tree\n"
        "class Manager(realsys.load_worker('gserver_manager')):\n"
        "    realsys.dispatch.broadcast_tree.FAN_OUT = 1\n"
        "class Server(realsys.load_worker('generation_server')):\n"
        "    def load(self, version):\n"
        "        print('relayed' if version.get('relays') else 'direct')\n"
        "        return super().load(version)\n"
        "    load = realsys.command(load)\n"
    )
    workers = {"generation_server": {"count": 4, "class": "watch.py:Server"}}
    workers |= {"gserver_manager": {"class": "watch.py:Manager"}, "model_worker": 2}
    config = write_task(tmp_path, tiny_model, dtype="bfloat16", network={"weights": "network"}, workers=workers)
    run = train(config, env=os.environ | {"CUDA_VISIBLE_DEVICES": "0,1,2,3,4,5,6,7"})
    assert run.output.count("relayed") >= 5 and "is passed over" not in run.output
    assert "2 GPUs are left unused" in run.output
    check_history(run, 64, 4, 2)


@pytest.mark.slow
def test_workers_that_a_scheduler_starts_join_the_run(tmp_path, tiny_model):
    workers = {"model_worker": {"count": 2, "external": True}, "generation_server": {"external": True}}
    env = {"REALSYS_NAME_STORE": (tmp_path / "names").as_uri()}
    with Pythons() as python, Run(write_task(tmp_path, tiny_model, workers=workers), env=os.environ | env) as run:
        flags = ["-m", "realsys.run_worker", "--experiment-name=train", "--trial-name=run"]
        started = [
            python(*flags, f"--worker-type={name[:-2]}", f"--worker-name={name}", env=env)
            for name in (*RANKS, "generation_server/0")
        ]
        check_history(run.finish(), 64, 4, 2)
        assert [each.wait(30) for each in started] == [0] * 3
