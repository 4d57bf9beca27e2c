"""Users' workers in a run."""

import pytest

from support.runs import train
from support.tiny import write_task

WORKERS = """
import realsys

class Monitor(realsys.Worker):
    def configure(self, config):
        print(config["greeting"], self.peers.request("gserver_manager/0", "ping"))

class Broken(realsys.Worker):
    def poll(self):
        raise LookupError("always")

class Rollouts(realsys.load_worker("rollout_worker")):
    async def configure(self, config):
        await super().configure(config)
        print("replaced", config.options)
"""
# Apart, since importing it takes torch.
SERVER = """
import realsys

class Skewed(realsys.load_worker("generation_server")):
    def configure(self, config):
        super().configure(config)
        self.engine.model.lm_head.register_forward_hook(lambda module, args, logits: 1.1 * logits)
"""


def task(folder, model, **workers):
    (folder / "workers.py").write_text(WORKERS)
    (folder / "server.py").write_text(SERVER)
    return write_task(folder, model, workers=workers)


def test_they_join_and_replace(tmp_path, tiny_model):
    monitor = {"class": "workers.py:Monitor", "config": {"greeting": "hello"}}
    run = train(
        task(tmp_path, tiny_model, monitor=monitor, rollout_worker={"class": "workers.py:Rollouts", "config": {"a": 1}})
    )
    assert "[monitor/0] hello pong" in run.output
    assert "[rollout_worker/0] replaced {'a': 1}" in run.output
    assert len(run.metrics) == 4


def test_a_server_that_computes_something_else_stops_the_run(tmp_path, tiny_model):
    run = train(task(tmp_path, tiny_model, generation_server={"class": "server.py:Skewed"}), code=1)
    assert "error: generation_server/0: on version 0, the server's log-probabilities differ" in run.output
    assert run.metrics == []


@pytest.mark.slow
def test_a_worker_that_keeps_failing_ends_the_run_with_its_traceback(tmp_path, tiny_model):
    config = task(tmp_path, tiny_model, broken={"class": "workers.py:Broken", "max_restarts": 2})
    error = train(config, "trainer.steps=100000", code=1).output.partition("error: ")[2]
    assert error.startswith("broken/0 failed: (after 2 restarts in a row) LookupError: always")
    assert "in poll" in error
