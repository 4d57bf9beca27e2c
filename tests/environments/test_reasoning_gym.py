"""The real `reasoning-gym` package, whose own scorer on its own entries is the reference."""

import json
import sys

import pytest
import reasoning_gym

from realsys.environments.reasoning_gym import rows
from realsys.errors import ConfigError
from realsys.rewards.loader import load_reward


@pytest.fixture
def reward():
    return load_reward("reasoning_gym", "gym")._function


def saved(name, **args):
    return json.loads(json.dumps(list(rows(name, **args))))


@pytest.mark.parametrize("name", ["chain_sum", "rearc", "knights_knaves", "countdown"])
def test_saved_rows_are_scored_as_the_package_scores_its_entries(name, reward):
    dataset = reasoning_gym.create_dataset(name, size=2, seed=3_000_000)
    for row, entry in zip(saved(name, size=2, seed=3), dataset, strict=True):
        assert row["prompt"].startswith(entry["question"]) and "<answer>" in row["prompt"]
        assert reward(f"<answer>0</answer> No: <answer>{entry['answer']}</answer>", row) == 1
        for answer in (entry["answer"], f"{entry['answer']} 1", "1"):
            assert reward(answer, row) == dataset.score_answer(answer, entry)


def test_thoughts_are_not_the_answer_and_an_unreadable_one_is_wrong(reward):
    (row,) = saved("prime_factorization", size=1)
    right = f"<answer>{row['answer']}</answer>"
    replies = f"<think>Hmm.</think>{right}", f"<think>{right}</think>No idea.", f"<think>{right}"
    assert [reward(reply, row) for reply in replies] == [1, 0, 0]
    with pytest.raises(ValueError, match="invalid literal"):
        reward("2", row | {"gym_entry": repr({"answer": "damaged"})})


def test_seeds_share_no_rows_and_settings_reach_the_dataset(reward):
    first, second = ({row["prompt"] for row in rows("chain_sum", 20, seed, min_terms=5)} for seed in (1, 2))
    assert len(first | second) == 40
    mixed = saved("composite", size=8, datasets=[{"name": name, "weight": 1} for name in ("gcd", "spell_backward")])
    assert {row["answer"].isdigit() for row in mixed} == {True, False}
    assert all(reward(row["answer"], row) == 1 for row in mixed)


def test_bad_input_is_refused(monkeypatch):
    with pytest.raises(ConfigError, match="did you mean 'chain_sum'"):
        saved("chain_sums")
    with pytest.raises(ConfigError, match="max_term"):
        saved("chain_sum", max_term=2)
    monkeypatch.setitem(sys.modules, "reasoning_gym", None)
    with pytest.raises(ConfigError, match=r"its \[reasoning_gym\] extra"):
        load_reward("reasoning_gym", "gym")
