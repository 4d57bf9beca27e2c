"""Runs of a tiny model in which one part is made slow by sleeping, so that the bottleneck is known."""

import contextlib
import json
import time
from typing import NamedTuple

from support.serving import Served
from support.tiny import REWARDS, write_task

USERS_CODE = f"""
import asyncio, time
{REWARDS}
def sleeps(completions, **columns):
    time.sleep(0.3)
    return vowels(completions)

async def awaits(completions, **columns):
    await asyncio.sleep(1)
    return vowels(completions)

def sleeps_in_evaluation(completions, held_out, **columns):
    time.sleep(0.7 * held_out[0])
    return vowels(completions)

def slow_filter(episodes):
    time.sleep(1)
    return True

class SlowEnvironment:
    def step(self, text):
        time.sleep(1)
        return "a", vowels([text])[0], True
"""
SLOW_WORKERS = """
import os, time
from realsys.serving.engine import Engine
from realsys.training.checkpoint_writer import RankFiles
from realsys_workers.generation_server import GenerationServer
from realsys_workers.model_worker import ModelWorker

def slow(owner, name, seconds, applies=lambda self: True):
    method = getattr(owner, name)
    setattr(owner, name, lambda self, *args: time.sleep(seconds * applies(self)) or method(self, *args))

slow(RankFiles, "save", 0.5)
slow(Engine, "sleep", float(os.environ.get("OFFLOAD_SECONDS", 0)))
slow(Engine, "step", float(os.environ.get("DECODE_SECONDS", 0)), lambda self: self.busy)
"""


def _server(**seconds):
    return {"generation_server": {"class": "slow.py:GenerationServer", "env": seconds}}


class KnownBottleneck(NamedTuple):
    settings: dict
    bottleneck: str
    key: str  # of the setting that should be advised


_SYNCHRONOUS, _EVALUATES = {"rollout": {"max_staleness": 0}}, {"data": {"eval": "test.jsonl"}, "eval": {"every": 1}}
_STALENESS = "rollout.max_staleness"
CASES = {
    "filter": KnownBottleneck({"rollout": {"should_accept": "rewards.py:slow_filter"}}, "filter", _STALENESS),
    "async-reward": KnownBottleneck({"reward": "rewards.py:awaits"}, "reward", _STALENESS),
    "sync-reward": KnownBottleneck(
        {"reward": "rewards.py:sleeps", "rollout": {"reward_processes": 1}}, "reward", "rollout.reward_processes"
    ),
    "environment": KnownBottleneck(
        {"workflow": {"path": "multi_turn", "args": {"environment": "rewards.py:SlowEnvironment"}}},
        "workflow",
        _STALENESS,
    ),
    "checkpoints": KnownBottleneck(
        {"checkpoint": {"every_seconds": 0.001}, "workers": {"model_worker": {"class": "slow.py:ModelWorker"}}},
        "checkpoints",
        "checkpoint.every_seconds",
    ),
    "evaluation-reward": KnownBottleneck(
        _SYNCHRONOUS | _EVALUATES | {"reward": "rewards.py:sleeps_in_evaluation", "eval": {"every": 1, "limit": 4}},
        "evaluation",
        "eval.every",
    ),
    "evaluation-server": KnownBottleneck(
        _SYNCHRONOUS | _EVALUATES | {"workers": _server(DECODE_SECONDS="0.02"), "server": {"max_running": 4}},
        "evaluation",
        "eval.every",
    ),
    "colocated-offload": KnownBottleneck(
        {"colocate": True, "workers": _server(OFFLOAD_SECONDS="0.3")}, "offload", "colocate"
    ),
    "colocated-generation": KnownBottleneck(
        _SYNCHRONOUS | {"colocate": True, "workers": _server(DECODE_SECONDS="0.1")}, "generation", _STALENESS
    ),
    "outside-server": KnownBottleneck({"server": {"backend": "sglang"}}, "generation", _STALENESS),
}


@contextlib.contextmanager
def slow_run(name, folder, model, steps):
    """Yield the config of a case. In place of SGLang, the built-in server runs in this process, with slow steps."""
    with contextlib.ExitStack() as stack:
        settings = CASES[name].settings | {"trainer": {"steps": steps}}
        if name == "outside-server":
            server = stack.enter_context(Served())
            step = server.engine.step
            server.engine.step = lambda: time.sleep(0.15 * server.engine.busy) or step()
            settings["server"] = settings["server"] | {"urls": [server.url]}
        config = write_task(folder, model, rewards=USERS_CODE, **settings)
        (folder / "slow.py").write_text(SLOW_WORKERS)
        for file in (folder / "train.jsonl", folder / "test.jsonl"):
            rows = (json.loads(line) | {"held_out": file.stem == "test"} for line in file.read_text().splitlines())
            file.write_text("".join(json.dumps(row) + "\n" for row in rows))
        yield config
