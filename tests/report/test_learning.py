"""Findings about learning, on made-up runs whose groups and evaluations are drawn at random."""

import math
import random
import statistics

import pytest

from realsys.cli import main
from realsys.config.file import load_config
from realsys.report.learning import find_problems
from realsys.report.record import Record
from realsys.report.summary import summarise
from support.made_up_runs import step_line, write_lines, write_run

BASE = {"model": "m", "data": {"train": "rows.jsonl", "eval": "test.jsonl"}, "reward": "math"}
GAP = "sampling/sampling_logp_difference/mean"
ROWS = 300

# Each curve is a function of the share of the run that is done.
HEALTHY = {
    "right": lambda t: 0.25 + 0.4 * t,
    "evaluation": lambda t: 0.3 + 0.3 * min(t, 0.5),
    "entropy": lambda t: 0.9 - 0.55 * t,
    "cut": lambda t: 0.05,
    "gap": lambda t: 0.015 + 0.01 * t,
    "probe": lambda t: 0.01,
}
FAULTS = {
    "no_signal": {"right": lambda t: 0.003},
    "solved": {"right": lambda t: min(0.998, 0.5 + t)},
    "entropy": {"entropy": lambda t: 0.9 * math.exp(-4 * t), "right": lambda t: min(0.25 + t, 0.55 - 0.1 * t)},
    "cut_off": {"cut": lambda t: 0.05 if t < 0.4 else 0.6},
    "gap": {"gap": lambda t: 0.01 * math.exp(3.5 * t)},
    "overfit": {"right": lambda t: 0.1 + 0.6 * t, "evaluation": lambda t: min(0.5 + t, 0.9 - 0.7 * t)},
}


def draw(rng, steps=60, batch=8, every=10, **curves):
    """The metrics of groups of 8 answers that are right or wrong, to prompts of unequal difficulty."""
    curves, lines = HEALTHY | curves, []
    for step in range(steps + 1):
        now = {name: curve(step / steps) for name, curve in curves.items()}
        line = {"step": 0}
        if step:
            chances = [rng.betavariate(3 * now["right"], 3 * (1 - now["right"])) for _ in range(batch)]
            right = [sum(rng.random() < chance for _ in range(8)) for chance in chances]
            cut = statistics.fmean(rng.random() < now["cut"] for _ in range(batch))
            line = step_line(step, reward=sum(right) / 8 / batch, completions_clipped_ratio=cut)
            line |= {"frac_reward_zero_std": statistics.fmean(each in (0, 8) for each in right), "loss": 0.1}
            line |= {"completions/max_length": 256, "staleness/max": min(2, step - 1), "skipped_updates": 0}
            noisy = {"entropy": now["entropy"], GAP: now["gap"] if step > 1 else 0, "logprob_gap": now["probe"]}
            line |= {name: value * rng.lognormvariate(0, 0.25) for name, value in noisy.items()}
        if step % every == 0 or step == steps:
            line["eval/reward"] = rng.gauss(p := now["evaluation"], math.sqrt(p * (1 - p) / ROWS))
        lines.append(line)
    return lines


def find(lines, *overrides, base=BASE, rows=None):
    """The findings. Each one's setting must load and change the config, and its metrics and steps must exist."""
    run = load_config(base, overrides)
    found = find_problems(run, lines, rows or {"eval": ROWS})
    for each in found:
        assert not each.setting or load_config(base, [*overrides, each.setting]).plain() != run.plain()
        assert each.reason and any(each.metrics[0] in line for line in lines)
        assert 0 <= each.steps[0] <= each.steps[1] <= lines[-1]["step"]
    return found


def planted(kind, **options):
    return draw(random.Random(0), **FAULTS[kind] | options)


def test_healthy_runs_raise_nothing_at_any_length():
    rng, run = random.Random(0), load_config(BASE)
    for _ in range(40):
        lines = draw(rng, rng.choice([8, 30, 120]), rng.choice([1, 4, 16]), rng.choice([1, 5, 50]))
        for length in (0, 1, 2, *rng.sample(range(3, len(lines)), 4), len(lines)):
            assert find_problems(run, lines[:length], {"eval": ROWS}) == []


@pytest.mark.parametrize("kind", FAULTS)
def test_a_planted_fault_is_found_and_nothing_else(kind):
    rng, run = random.Random(1), load_config(BASE)
    for _ in range(10):
        lines = draw(rng, rng.choice([40, 100]), rng.choice([8, 16]), rng.choice([2, 10]), **FAULTS[kind])
        assert [each.kind for each in find_problems(run, lines, {"eval": ROWS})] == [kind]


@pytest.mark.parametrize(
    ("kind", "curves", "overrides", "setting"),
    [
        ("no_signal", {}, [], "rollout.group_size=16"),
        ("no_signal", {}, ["sampling.temperature=0.2"], "sampling.temperature=1.0"),
        ("solved", {"right": lambda t: 0.97}, [], "rollout.reject_equal=true"),
        ("solved", {"right": lambda t: 1 - 1e-9}, [], ""),  # every group would be rejected
        ("entropy", {}, [], "trainer.entropy_coef=0.005"),
        ("entropy", {}, ["trainer.entropy_coef=0.01"], "trainer.entropy_coef=0.02"),
        ("cut_off", {}, [], "sampling.max_new_tokens=512"),
        ("cut_off", {}, ["sampling.max_new_tokens=999", "server.max_context=512"], "server.max_context=1024"),
        ("gap", {}, [], "rollout.max_staleness=1"),
        ("gap", {}, ["rollout.max_staleness=64"], "rollout.max_staleness=1"),  # the run used only 2
        ("gap", {}, ["rollout.max_staleness=0"], "dtype=float32"),
        ("gap", {"probe": lambda t: 0.003 * math.exp(4 * t)}, [], "dtype=float32"),
        ("gap", {}, ["rollout.max_staleness=0", "trainer.routing_replay=false"], "trainer.routing_replay=true"),
        ("gap", {"probe": lambda t: 1e-6}, ["rollout.max_staleness=0"], "trainer.lr=5e-07"),
        ("overfit", {}, [], "trainer.kl_coef=0.02"),
    ],
)
def test_the_setting_fits_the_cause(kind, curves, overrides, setting):
    assert [(each.kind, each.setting) for each in find(planted(kind, **curves), *overrides)] == [(kind, setting)]


def test_a_finding_has_the_step_at_which_it_began_and_ends_with_the_fault():
    (found,) = find(draw(random.Random(0), 100, 32, cut=lambda t: 0.7 if t > 0.6 else 0.02))
    assert found.steps == (61, 100) and "from step 61 to 100" in found.evidence
    assert find(draw(random.Random(0), 100, cut=lambda t: 0.9 if t < 0.7 else 0.02)) == []


def test_conversations_that_end_at_their_last_turn_get_more_turns():
    for turns, setting in ((5.5, "workflow.args.max_turns=16"), (1.5, "sampling.max_new_tokens=512")):
        lines = [line | {"turns": turns} for line in planted("cut_off")]
        assert find(lines, "workflow.path=multi_turn")[0].setting == setting


def test_one_of_two_rewards_at_its_maximum_is_not_a_solved_task():
    lines = planted("solved")
    assert [each.kind for each in find(lines, base=BASE | {"reward": ["math", "mine.py:form"]})] == ["no_signal"]


def test_low_entropy_on_a_solved_task_is_no_second_finding():
    assert [each.kind for each in find(planted("solved", entropy=FAULTS["entropy"]["entropy"]))] == ["solved"]


def test_falling_entropy_is_no_finding_while_a_reward_rises():
    assert find(planted("entropy", right=lambda t: 0.05 + 0.7 * t, batch=32)) == []
    assert find(planted("entropy", evaluation=lambda t: 0.1 + 0.7 * t)) == []
    assert find(planted("entropy", right=lambda t: 0.9), "trainer.algorithm=ppo") == []  # solved


def test_rejected_groups_count_as_groups_without_a_signal():
    for rejected, kinds in ((4, []), (60, ["no_signal"])):
        lines = [line | {"rollouts/rejected": rejected, "reward": 0.2} for line in draw(random.Random(0))[1:]]
        assert [each.kind for each in find(lines, "trainer.algorithm=dapo", "trainer.batch_size=8")] == kinds


def test_an_evaluation_that_falls_along_with_the_training_reward_is_not_overfitting():
    assert find(planted("overfit", right=lambda t: 0.7 - 0.5 * t)) == []


def test_a_small_evaluation_set_needs_a_larger_fall():
    assert find(planted("overfit"), rows={"eval": 8}) == []


def test_each_source_and_evaluation_set_is_judged_by_itself():
    good, hard, gamed = draw(random.Random(0)), planted("no_signal", cut=lambda t: 0.9), planted("overfit")
    lines = [dict(line) for line in good]
    for name, own in (("good", good), ("hard", hard), ("gamed", gamed)):
        for line, of_source in zip(lines, own, strict=True):
            line |= {f"sources/{name}/{key}": x for key, x in of_source.items() if not key.startswith("eval/")}
            line |= {f"eval/{name}/reward": of_source["eval/reward"]} if "eval/reward" in line else {}
    train = {"good": "a.jsonl", "hard": {"path": "b.jsonl", "sampling": {"max_new_tokens": 99}}, "gamed": "c.jsonl"}
    base = BASE | {"data": {"train": train, "eval": {"good": "d.jsonl", "gamed": "e.jsonl"}}}
    assert [(each.title, each.metrics[0], each.setting) for each in find(lines, base=base, rows={"gamed": ROWS})] == [
        ("Training reward rises while evaluation falls (set gamed)", "eval/gamed/reward", "trainer.kl_coef=0.02"),
        (
            "Answers are cut off (source hard)",
            "sources/hard/completions/clipped_ratio",
            "data.train.hard.sampling.max_new_tokens=198",
        ),
        (
            "Most groups give no learning signal (source hard)",
            "sources/hard/frac_reward_zero_std",
            "rollout.group_size=16",
        ),
    ]


@pytest.mark.parametrize(
    ("algorithm", "kinds"),
    [
        ("sft", ["skipped"]),
        ("distill", ["skipped", "gap", "cut_off"]),
        ("ppo", ["skipped", "gap", "cut_off", "entropy"]),
    ],
)
def test_an_algorithm_gets_only_the_findings_that_apply_to_it(algorithm, kinds):
    lines = planted("no_signal", entropy=FAULTS["entropy"]["entropy"], **FAULTS["cut_off"], **FAULTS["gap"])
    lines[5]["loss"] = None
    assert [each.kind for each in find(lines, f"trainer.algorithm={algorithm}")] == kinds


def test_top_and_the_report_show_the_same_findings(tmp_path, capsys):
    lines = planted("overfit")
    for line in lines[4:8]:
        line |= {"loss": None, "skipped_updates": 1}
    run = write_run(tmp_path, lines, data=BASE["data"])
    write_lines(run / "eval" / "step_60.jsonl", [{"row": row // 2} for row in range(2 * ROWS)])
    summary = summarise(record := Record(run))
    assert record.eval_rows() == {"eval": ROWS} and summary["skipped"] == [4, 5, 6, 7]
    assert [each["kind"] for each in summary["findings"]] == ["skipped", "overfit"]
    assert "in 4 of 60 steps, from step 4 to 7" in summary["findings"][0]["evidence"]
    assert main(["top", str(run)]) == 0
    shown = " ".join(capsys.readouterr().out.split())
    assert all("{title}. {evidence} Try {setting}: {reason}".format(**each) in shown for each in summary["findings"])
