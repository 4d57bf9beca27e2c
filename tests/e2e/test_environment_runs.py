"""A whole run on other projects' environments."""

import pytest

from support.runs import train
from support.tiny import write_task

ENVIRONMENTS = """
import datasets, verifiers as vf
from openenv.core import Action, Environment, Observation, State

def load_environment(letter):
    def count(completion):
        return completion[-1]["content"].count(letter)

    def longest(completions) -> list[float]:
        return [len(each[-1]["content"]) == max(len(x[-1]["content"]) for x in completions) for each in completions]

    rows = datasets.Dataset.from_list([{"question": each} for each in "abcdefgh"])
    return vf.SingleTurnEnv(dataset=rows, eval_dataset=rows, rubric=vf.Rubric([count, longest]))

class Say(Action):
    text: str

class Heard(Observation):
    text: str

class Echo(Environment):
    state = State()

    def reset(self, seed):
        return Heard(text="a b ?")

    def step(self, action: Say):
        return Heard(text=action.text, reward=1 + action.text.count("a"))
"""


@pytest.mark.slow
def test_one_run_trains_on_all_three(tmp_path, tiny_model):
    (tmp_path / "envs.py").write_text(ENVIRONMENTS)
    letters = {"environment": "envs.py:load_environment", "args": {"letter": "a"}}

    def source(package, args, **keys):
        return {"path": f"realsys.environments.{package}:rows", "args": args, **keys}

    rubric = {"workflow": {"path": "verifiers", "args": letters}, "reward": []}
    echo = {"workflow": {"path": "openenv", "args": {"environment": "envs.py:Echo", "max_turns": 2}}, "reward": []}
    sources = {
        "letters": source("verifiers", letters, **rubric),
        "echo": source("openenv", {"size": 8}, **echo),
        "gym": source("reasoning_gym", {"name": "spell_backward", "size": 8}, reward="reasoning_gym"),
    }
    data = {"train": sources, "eval": {"letters": source("verifiers", letters | {"split": "eval"}, **rubric)}}
    run = train(write_task(tmp_path, tiny_model, data=data, trainer={"steps": 2, "batch_size": 3}))
    samples = [each for step in run.samples.values() for each in step]
    assert sorted(each["source"] for each in samples) == sorted([*sources] * 8)
    assert all(each["reward"] >= 2 for each in samples if each["source"] == "echo")
    assert run.metrics[-1]["eval/letters/reward"] >= 1 and "fail" not in run.output
