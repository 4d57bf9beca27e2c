"""Whole runs in which rows, services and gradients fail."""

from realsys.rewards.outcome import is_reserved_metric
from support.runs import lines, train
from support.tiny import REWARDS, write_task

TROUBLE = (
    REWARDS
    + """
import os, pathlib, time

HERE = pathlib.Path(__file__).parent


class Environment:
    def reset(self, n):
        if n == 2:
            os._exit(1)


def judged(completions, n, log_metric):
    down = HERE / "down"
    if n[0] == 10 and not down.exists():
        down.touch()
    if down.exists() and time.time() < down.stat().st_mtime + 4:
        raise RuntimeError("the judge is away")
    for name in ("reward", "loss", "step", "turns"):
        log_metric(name, 77)
    return vowels(completions)
"""
)


def test_a_run_outlives_a_deadly_row_and_an_outage(tmp_path, tiny_model):
    settings = {
        "reward": "rewards.py:judged",
        "workflow": {"path": "multi_turn", "args": {"environment": "rewards.py:Environment"}},
        "data": {"eval": "test.jsonl", "shuffle": False},
        "eval": {"limit": 2},
        "rollout": {"group_size": 2, "max_staleness": 1, "reward_processes": 1},
        "trainer": {"steps": None, "epochs": 1},
        "workers": {"rollout_worker": {"max_restarts": 2}},
    }
    run = train(write_task(tmp_path, tiny_model, rows=13, rewards=TROUBLE, **settings))
    journal = lines(run.folder / "ledger.jsonl")
    assert [row for line in journal for _, row in line["failed"]] == [2]
    assert sorted(row for line in journal for _, row in line["trained"]) == [0, 1, *range(3, 13)]
    assert "row 2 of data.train is given up" in run.output
    assert "a service may be down" in run.output and "the rows work again" in run.output
    last = run.metrics[-1]
    for name in ("reward", "loss", "step", "turns"):
        assert last[f"rewards/judged/{name}"] == last[f"eval/rewards/judged/{name}"] == 77 != last[name]
    unguarded = {name for name in last if not is_reserved_metric(name) and not name.startswith("rewards/")}
    assert unguarded == {"turns"}, "a user's metric of this name would be overwritten"


def test_a_run_whose_every_update_is_skipped_fails(tmp_path, tiny_model):
    code = REWARDS + "\ndef loss(logprobs):\n    return logprobs * float('nan')\n"
    run = train(write_task(tmp_path, tiny_model, rewards=code, trainer={"steps": 2, "loss": "rewards.py:loss"}), code=1)
    assert "not finite in every update of the last 2 steps" in run.output
    assert [line["skipped_updates"] for line in run.metrics] == [1, 1]
    assert not (run.folder / "final").exists()
