import random

import pytest

from realsys.config.file import load_config
from realsys.report.bottleneck import judge
from support.made_up_runs import step_line

BASE = {"model": "m", "data": {"train": "rows.jsonl"}, "reward": "math"}


def steady(**times):
    return [step_line(step, **times) for step in range(1, 11)]


@pytest.mark.parametrize(
    ("overrides", "times", "bottleneck", "share", "setting"),
    [
        ([], {"wait": 1, "train": 9}, "training", 0.9, "workers.model_worker.count=2"),
        (
            ["trainer.activation_checkpointing=true"],
            {"wait": 0},
            "training",
            1,
            "trainer.activation_checkpointing=null",
        ),
        ([], {"wait": 3}, "generation", 0.75, "workers.generation_server.count=2"),
        ([], {"wait": 3, "completions_max_length": 99}, "generation", 0.75, "rollout.max_staleness=4"),
        (["rollout.max_concurrent=2"], {"wait": 3}, "generation", 0.75, "rollout.max_concurrent=12"),
        (["rollout.max_staleness=0"], {"wait": 2, "train": 3}, "training", 0.6, "rollout.max_staleness=2"),
        ([], {"wait": 9, "time_generation": 1, "time_reward": 2}, "reward", 0.6, "rollout.reward_processes=12"),
        (["rollout.reward_processes=12"], {"wait": 3, "time_reward": 2}, "reward", 0.75, "rollout.max_staleness=4"),
        ([], {"wait": 9, "time_generation": 1, "time_workflow": 8}, "workflow", 0.8, "rollout.max_staleness=4"),
        (["eval.every=1"], {"held": 8, "time_eval": 9}, "evaluation", 0.8, "eval.every=4"),
        (["server.drain_for_updates=true"], {"held": 8}, "updates", 0.8, "server.drain_for_updates=false"),
        (["rollout.max_staleness=0"], {"wait": 9, "time_update": 8}, "updates", 0.8, "rollout.max_staleness=2"),
        (["checkpoint.every=1"], {"held": 8, "time_publish": 8}, "checkpoints", 0.8, "checkpoint.every=4"),
    ],
)
def test_the_largest_part_is_named_with_its_setting(overrides, times, bottleneck, share, setting):
    verdict = judge(load_config(BASE, overrides), steady(**times), [])
    assert (verdict.bottleneck, verdict.setting) == (bottleneck, setting)
    assert verdict.shares[bottleneck] == pytest.approx(share)


def test_an_evaluation_holds_up_the_second_step_after_it():
    lines = steady()
    lines[4]["time/eval"], lines[6] = 30, step_line(7, held=29)
    assert judge(load_config(BASE, ["eval.every=5"]), lines, [], last=4).bottleneck == "evaluation"


@pytest.mark.parametrize("kinds", [("pause", "resume"), ("fault", "recovery")])
def test_an_interruption_is_not_taken_for_a_bottleneck(kinds):
    lines = steady(wait=0.5)
    lines[5] = step_line(6, wait=1000)
    events = [{"kind": "train", "time": n + 1000 * (n > 5), "seconds": 0.6, "step": n} for n in range(1, 11)]
    events[5:5] = [{"kind": kinds[0], "time": 5.7, "worker": "w/0"}, {"kind": kinds[1], "time": 1000, "worker": "w/0"}]
    run = load_config(BASE)
    assert (judge(run, lines, []).bottleneck, judge(run, lines, events).bottleneck) == ("generation", "training")


def test_the_shares_sum_to_one_and_the_advice_is_a_valid_config_change():
    rng = random.Random(0)
    choices = ["rollout.max_staleness=0", "rollout.max_staleness=1000", "eval.every=2", "eval.limit=8", "colocate=true"]
    choices += ["checkpoint.every=null", "rollout.max_concurrent=1", "workers.rollout_worker=3", "trainer.lora=true"]
    for _ in range(150):
        run = load_config(BASE, overrides := rng.sample(choices, 2))
        names = [
            "wait",
            "train",
            "held",
            *(f"time_{x}" for x in ("generation", "workflow", "reward", "update", "eval")),
        ]
        verdict = judge(run, steady(**{name: rng.expovariate(1) ** 2 for name in names}), [])
        assert sum(verdict.shares.values()) == pytest.approx(1) and min(verdict.shares.values()) >= 0
        assert load_config(BASE, [*overrides, verdict.setting]) != run or "max_staleness=1000" in verdict.setting


def test_until_the_pipeline_is_full_there_is_no_verdict():
    assert judge(load_config(BASE), [{"step": 0, "eval/reward": 1}, *steady()[:2]], []) is None
