"""From a workflow's episode to the rewards' arguments, through real reward processes."""

import asyncio
import contextlib
import json

import openai
import pytest

from realsys.config import RunConfig
from realsys.rewards.inspection import needed_columns
from realsys.rollout.group import run_group
from realsys.rollout.scoring import GroupScorer
from realsys.rollout.workflows.agent import Agent
from realsys.rollout.workflows.multi_turn import MultiTurn
from realsys.rollout.workflows.single_turn import SingleTurn
from support.chat import Scripted, call, tagging_tokenizer

SOURCE = """
import json, time

def show(value):
    with open(__file__ + ".seen", "a") as file:
        file.write(json.dumps(value) + "\\n")

def trl(completions, **_):
    show(completions[0])
    return [1] * len(completions)

def verl(solution_str, extra_info):
    show([solution_str, extra_info])
    return 0

class Counter:
    def reset(self):
        self.count, self.open = 0, True

    def bump(self, by: int) -> int:
        '''Count up.

        Args:
            by: How far.
        '''
        self.count += by
        return self.count

    def get_reward(self):
        return 0.5

    def close(self):
        self.open = False
        show(self.count)

def named(environments, **_):
    return [each.count * (isinstance(each, Counter) and each.open) for each in environments]

async def looked_up(completions, **kwargs):
    return [10 * each.count for each in kwargs["environments"]]

def hidden(**kwargs):
    return [each.count for each in kwargs["environ" + "ments"[:len(kwargs)]]]

def slow(environments):
    while True:
        time.sleep(0.01)
"""
CHAT = [{"role": "user", "content": "Go."}]
heard = []


class Listener:
    def step(self, text):
        heard.append(text)
        return "", None, True


def agent(row, base_url, api_key):
    with openai.OpenAI(base_url=base_url, api_key=api_key) as client:
        heard.append(client.chat.completions.create(model="m", messages=CHAT).choices[0].message.content)


@pytest.fixture
def source(tmp_path):
    (tmp_path / "r.py").write_text(SOURCE)
    return tmp_path / "r.py"


def seen(source):
    return [json.loads(line) for line in source.with_suffix(".py.seen").read_text().splitlines()]


def score(source, rewards, *groups, timeout=60):
    """Each group is a workflow, a row and engines."""
    listed = [f"{source}:{each}" if isinstance(each, str) else each for each in rewards]
    rollout = {"reward_processes": 1, "reward_timeout": timeout}
    run = RunConfig(model="m", data={"train": "t"}, reward=listed, run_dir=str(source.parent), rollout=rollout)

    async def main():
        with contextlib.closing(GroupScorer(run, 1, groups[0][2][0].chat_template)) as scorer:
            return [await run_group(workflow, scorer, row, engines) for workflow, row, engines in groups]

    return asyncio.run(main())


def test_every_workflow_gives_tags_and_stop_strings_as_written(source):
    tokenizer, thought = tagging_tokenizer("qwen3"), "<think>7</think>"
    stop_id = tokenizer.convert_tokens_to_ids("[ARGS]")
    cases = [
        ("<answer>42</answer>", "", {"stop": "</answer>"}),
        ("<|user|>42[ARGS]", "", {"stop": "[ARGS]"}),  # both are special tokens
        ("<|user|>42[ARGS]", "", {"stop_token_ids": [stop_id]}),
        ("<|user|>42[ARGS]", "<|im_end|>", {}),
        ("42 the", "", {"stop": "42 t"}),  # the last token goes on past the stop string
    ]
    rewards = ["trl", "verl", *({"path": "regex", "args": {"pattern": x}} for x in ("<think>7</think>.", "42", "7"))]
    for_agents = Agent(agent=f"{__name__}:agent")
    workflows = [SingleTurn(), MultiTurn(environment=f"{__name__}:Listener"), for_agents]
    groups = [
        (workflow, {"prompt": prompt}, [Scripted(tokenizer.encode(thought + text + end), tokenizer=tokenizer, **stops)])
        for text, end, stops in cases
        for workflow, prompt in zip(workflows, ("Go.", CHAT, CHAT), strict=True)
    ]
    with contextlib.closing(for_agents):
        assert [group.episodes[0].reward for group in score(source, rewards, *groups)] == [3] * len(groups)
    texts = [thought + text for text, _, _ in cases for _ in workflows]
    assert [each if isinstance(each, str) else each[0]["content"] for each in seen(source)[::2]] == texts
    assert seen(source)[1::2] == [[text, {"num_turns": 2}] for text in texts]
    assert heard[::2] == texts[::3]
    assert heard[1::2] == [text for text, _, _ in cases[:-1]] + ["42 t"]


def test_trls_messages_and_verls_turns(source):
    calling = "<think>Hmm.</think>" + call("bump", by=2) + call("bump", by=3)
    tools = [{"type": "function", "function": {"name": "bump", "parameters": {}}}]
    row = {"prompt": CHAT, "extra_info": {"index": 4}}
    score(
        source,
        ["trl", "verl"],
        (MultiTurn(environment=f"{source}:Counter"), row, [Scripted(calling, "5")]),
        (SingleTurn(), row | {"tools": tools}, [Scripted(calling)]),
    )
    _, (asking, *results, answer), (_, extra_info), (single,), _ = seen(source)
    for message in (asking, single):
        functions = [each["function"] for each in message["tool_calls"]]
        assert functions == [{"name": "bump", "arguments": {"by": by}} for by in (2, 3)]
    assert (asking["reasoning_content"], answer) == ("Hmm.", {"role": "assistant", "content": "5"})
    assert [(x["role"], x["name"], x["content"]) for x in results] == [("tool", "bump", "2"), ("tool", "bump", "5")]
    assert extra_info == {"index": 4, "num_turns": 4}


def counting(source, *amounts):
    engines = [Scripted(call("bump", by=by), "done") for by in amounts]
    return MultiTurn(environment=f"{source}:Counter"), {"prompt": "Go."}, engines


def test_rewards_get_the_open_environments_and_add_to_get_reward(source):
    single = (SingleTurn(), {"prompt": "Go."}, [Scripted("a")])
    group, without = score(source, ["named", "looked_up"], counting(source, 2, 3), single)
    assert [episode.reward for episode in group.episodes] == [22.5, 33.5]
    assert group.episodes[0].metrics["rewards/Counter/mean"] == 0.5
    assert sorted(seen(source)) == [2, 3]  # both were closed
    assert "this row's workflow has none" in without.problems[0]
    assert needed_columns(RunConfig(model="m", data={"train": "t"}, reward=f"{source}:named").reward) == []


@pytest.mark.parametrize(("reward", "message"), [("hidden", "a parameter that is called"), ("slow", "took over 0.5 s")])
def test_if_a_reward_fails_then_get_reward_alone_is_no_score(source, reward, message):
    (group,) = score(source, [reward], counting(source, 2), timeout=0.5 if reward == "slow" else 60)
    assert (group.episodes, [message in each for each in group.problems], seen(source)) == ([], [True], [2])
