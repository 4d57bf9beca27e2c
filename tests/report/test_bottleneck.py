import random

import pytest

from realsys.config.file import load_config
from realsys.report.bottleneck import PARTS, judge
from support.made_up_runs import step_line

BASE = {"model": "m", "data": {"train": "rows.jsonl"}, "reward": "math"}


def steady(**times):
    return [step_line(step, **times) for step in range(1, 11)]


SYNC, COLOCATED, FURTHER = "rollout.max_staleness=0", "colocate=true", "rollout.max_staleness=4"
OUTSIDE = "server.backend=vllm server.urls=127.0.0.1:1"
FILTER = "rollout.should_accept=f.py:f"
QUEUES, NO_QUEUE = ({"wait": 3, "time_reward": 2, "time_reward_queue": seconds} for seconds in (1.5, 0))
CHECKPOINTS = {"held": 8, "time_publish": 8, "time_checkpoint": 8}


@pytest.mark.parametrize(
    ("overrides", "times", "bottleneck", "share", "setting"),
    [
        ("", {"wait": 1, "train": 9}, "training", 0.9, "workers.model_worker.count=2"),
        ("trainer.activation_checkpointing=true", {"wait": 0}, "training", 1, "trainer.activation_checkpointing=null"),
        (SYNC, {"wait": 2, "train": 3}, "training", 0.6, "rollout.max_staleness=2"),
        ("", {"wait": 3}, "generation", 0.75, "workers.generation_server.count=2"),
        ("", {"wait": 3, "completions_max_length": 99}, "generation", 0.75, FURTHER),
        ("rollout.max_concurrent=2", {"wait": 3}, "generation", 0.75, "rollout.max_concurrent=null"),
        ("server.max_running=16", {"wait": 3}, "generation", 0.75, "server.max_running=96"),
        ("", QUEUES, "reward", 0.75, "rollout.reward_processes=12"),
        ("", NO_QUEUE, "reward", 0.75, FURTHER),
        ("rollout.max_staleness=50", NO_QUEUE, "reward", 0.75, ""),  # the run does not use the staleness that it has
        ("trainer.algorithm=distill models.teacher=t", NO_QUEUE, "reward", 0.75, "models.teacher.count=2"),
        ("", {"wait": 9, "time_generation": 1, "time_workflow": 8}, "workflow", 0.8, FURTHER),
        (FILTER, {"wait": 9, "time_generation": 1, "time_filter": 8}, "filter", 0.8, FURTHER),
        ("trainer.algorithm=sft", {"wait": 3, "time_workflow": 1}, "workflow", 0.75, "workers.rollout_worker.count=2"),
        ("replay_of=other", {"wait": 3}, "generation", 0.75, ""),
        ("eval.every=1", {"held": 8, "time_eval": 9}, "evaluation", 0.8, "eval.every=32"),
        ("server.drain_for_updates=true", {"held": 8}, "updates", 0.8, "server.drain_for_updates=false"),
        (SYNC, {"wait": 9, "time_update": 8}, "updates", 0.8, "rollout.max_staleness=2"),
        ("checkpoint.every=1", CHECKPOINTS, "checkpoints", 0.8, "checkpoint.every=32"),
        ("checkpoint.best=eval/reward eval.every=1", CHECKPOINTS, "checkpoints", 0.8, "eval.every=32"),
        # Colocated servers share the trainer's GPUs, so more of them or an overlap with training is no remedy.
        (f"{COLOCATED} {SYNC}", {"wait": 2, "train": 3}, "training", 0.6, "workers.model_worker.count=2"),
        (SYNC, {"wait": 2, "train": 3, "time_offload": 0}, "training", 0.6, "workers.model_worker.count=2"),
        (COLOCATED, {"wait": 3}, "generation", 0.75, FURTHER),
        (f"{COLOCATED} workers.model_worker=4", {"wait": 3}, "generation", 0.75, "workers.generation_server.count=4"),
        ("trainer.batch_size=64", {"wait": 3, "time_offload": 0}, "generation", 0.75, ""),
        (COLOCATED, {"held": 8, "time_offload": 8}, "offload", 0.8, "colocate=false"),
        ("", {"held": 8, "time_offload": 8}, "offload", 0.8, "trainer.batch_size=8"),
        # The run can't start more of the servers at `urls`.
        (OUTSIDE, {"wait": 3}, "generation", 0.75, FURTHER),
        (f"{OUTSIDE} trainer.batch_size=64", {"wait": 3}, "generation", 0.75, ""),
        (OUTSIDE, {"held": 8}, "updates", 0.8, "server.updates=broadcast"),
        ("server.backend=sglang", {"held": 8}, "updates", 0.8, "trainer.batch_size=8"),
        ("server.backend=sglang", {"wait": 3}, "generation", 0.75, "workers.generation_server.count=2"),
        # Folders of the first release have no time/offload, time/reward_queue or time/checkpoint.
        (COLOCATED, {"held": 8, "time_update": 1}, "offload", 0.7, "colocate=false"),
        (
            "",
            {"wait": 9, "time_generation": 1, "time_reward": 2},
            "reward",
            0.6,
            f"rollout.reward_processes=12 {FURTHER}",
        ),
        ("checkpoint.every=1", {"held": 8, "time_publish": 8}, "checkpoints", 0.8, "checkpoint.every=32"),
    ],
)
def test_the_largest_part_is_named_with_its_setting(overrides, times, bottleneck, share, setting):
    verdict = judge(load_config(BASE, overrides.split()), steady(**times), [])
    assert (verdict.bottleneck, verdict.setting) == (bottleneck, setting)
    assert verdict.shares[bottleneck] == pytest.approx(share)


def spans(kind, start, seconds):
    return [{"kind": kind, "step": step, "time": 10 * step + start, "seconds": seconds} for step in range(1, 11)]


@pytest.mark.parametrize("recorded", [{}, {"time_checkpoint": 8}])
def test_checkpoints_that_the_clock_makes_due_are_named(recorded):
    run, lines = load_config(BASE, ["checkpoint.every_seconds=1"]), steady(held=8, time_publish=8, **recorded)
    verdict = judge(run, lines, spans("checkpoint", 0, 8))
    assert (verdict.bottleneck, verdict.setting) == ("checkpoints", "checkpoint.every_seconds=64")


def test_a_filter_that_was_not_timed_is_found_from_the_timeline():
    events = spans("batch", 0, 9) + spans("generation", 0, 0.5) + spans("reward", 0.5, 0.5)
    lines = steady(wait=9, time_generation=0.5, time_reward=0.5)
    assert judge(load_config(BASE, [FILTER]), lines, events).shares["filter"] == pytest.approx(0.8)


def test_an_evaluation_is_charged_for_the_servers_and_reward_processes_that_it_occupies():
    run = load_config(BASE, [SYNC, "data.eval=test.jsonl", "eval.every=1"])
    lines = [line | {"eval/completions/mean_length": 8} for line in steady(wait=9, time_eval=9)]
    for rows, share in ((64, 0.8), (1, 0.1)):  # training has 8 answers of that length a step
        assert judge(run, lines, [], eval_rows={"eval": rows}).shares["evaluation"] == pytest.approx(share)
    lines = steady(wait=9, time_eval=9, time_generation=0.5, time_reward=8.5, time_reward_queue=8)
    assert judge(run, lines, []).shares["evaluation"] == pytest.approx(0.8)


def test_only_steps_with_the_present_settings_and_workers_are_judged():
    run, lines = load_config(BASE), steady(wait=99)[:5] + steady(wait=0.1)[5:]
    for change, bottleneck in (("trainer.steps: 5 -> 10", "generation"), ("rollout.max_staleness: 0 -> 2", "training")):
        assert judge(run, lines, [], [{"after_step": 5, "changes": [change]}]).bottleneck == bottleneck
    events = [*spans("train", 0, 1)[:5], {"kind": "scale", "time": 55, "worker": "generation_server", "count": 3}]
    assert judge(run, lines, events).bottleneck == "training"
    assert judge(run, steady(wait=3), events).setting == "workers.generation_server.count=6"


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
    rng, named = random.Random(0), set()
    kinds = [
        "",
        SYNC,
        "rollout.max_staleness=1000",
        "trainer.algorithm=sft",
        "trainer.algorithm=distill models.teacher=t",
    ]
    servers = ["", COLOCATED, OUTSIDE, "server.backend=sglang", "server.tensor_parallel=2", "network.weights=network"]
    others = [
        "eval.every=2",
        "eval.limit=8",
        "checkpoint.every=null",
        "checkpoint.every=1",
        "trainer.lora=true",
        FILTER,
    ]
    others += ["checkpoint.every_seconds=1", "rollout.max_concurrent=1", "workers.rollout_worker=3"]
    phases = ("generation", "workflow", "reward", "reward_queue", "filter")
    names = [f"time_{x}" for x in (*phases, "update", "eval", "publish", "checkpoint", "offload")]
    for _ in range(100):
        overrides = " ".join([rng.choice(kinds), rng.choice(servers), rng.choice(others)]).split()
        times = {name: rng.expovariate(1) ** 2 for name in ["wait", "train", "held", *rng.sample(names, 7)]}
        times["wait"] *= rng.choice([1, 10])  # it is shared among four parts
        verdict = judge(run := load_config(BASE, overrides), steady(**times), [])
        assert sum(verdict.shares.values()) == pytest.approx(1) and min(verdict.shares.values()) >= 0
        assert not verdict.setting or load_config(BASE, overrides + verdict.setting.split()).plain() != run.plain()
        named.add(verdict.bottleneck)
    assert named == set(PARTS)


def test_until_the_pipeline_is_full_there_is_no_verdict():
    assert judge(load_config(BASE), [{"step": 0, "eval/reward": 1}, *steady()[:2]], []) is None
