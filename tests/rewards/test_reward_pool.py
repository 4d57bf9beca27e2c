import asyncio

import pytest

from realsys.config import RewardConfig, RunConfig, Sampling
from realsys.rollout.episode import Episode, Sample, WorkflowEngine
from realsys.rollout.group import run_group
from realsys.rollout.scoring import GroupScorer
from support.control import alive, until

SOURCE = """
import asyncio, os, signal, subprocess, numpy

def echo(prompts, completions, completion_ids, expected, **columns):
    print("a reward may print")
    signal.signal(signal.SIGALRM, signal.SIG_IGN)  # this works only in the main thread
    return [[prompts[0], completions[0], completion_ids[0]] == expected[0]] * 2

async def length(completion_ids):
    await asyncio.sleep(0)
    return numpy.array([len(ids) for ids in completion_ids])

def sometimes(completions):
    return [None, 10]

def evaluated(code):
    return eval(code[0])

def spin(file):
    with open(file, "w") as out:
        out.write(f"{os.getpid()} {subprocess.Popen(['sleep', '300']).pid}")
    while True:
        pass
"""


def episode(length):
    return Episode([Sample([1], [7] * length, [1] * length, [0.0] * length, [0] * length, "stop", "text")])


@pytest.fixture
def with_pool(tmp_path):
    (tmp_path / "r.py").write_text(SOURCE)

    def run(weights, action, timeout=60):
        async def main():
            rewards = [RewardConfig(path=f"{tmp_path}/r.py:{name}", weight=weight) for name, weight in weights.items()]
            limits = {"reward_processes": 1, "reward_timeout": timeout}
            pool = GroupScorer(
                RunConfig(model="m", data={"train": "t", "prompt_key": "q"}, reward=rewards, rollout=limits)
            )
            try:
                return await action(pool)
            finally:
                pool.close()

        return asyncio.run(main())

    return run


async def score(pool, **row):
    episodes = [episode(1), episode(2)]
    problems = await pool.score({"q": "hi", **row}, episodes)
    return [each.reward for each in episodes], problems


def test_a_completion_has_the_form_of_its_prompt(with_pool):
    async def action(pool):
        chat = [{"role": "user", "content": "hi"}]
        assert await score(pool, expected=["hi", "text", [7]]) == ([1, 1], [])
        assert await score(pool, q=chat, expected=[chat, [{"role": "assistant", "content": "text"}], [7]]) == (
            [1, 1],
            [],
        )

    with_pool({"echo": 1}, action)


def test_rewards_are_weighted_and_none_does_not_apply(with_pool):
    assert with_pool({"length": 2, "sometimes": 0.5}, score) == ([2, 9], [])


def test_a_failure_is_left_out_and_not_scored(with_pool):
    cases = {
        "[None, 1]": ([None, 1], "None"),
        "[float('nan'), 1]": ([None, 1], "nan"),
        "[1, float('inf')]": ([1, None], "inf"),
        "['1', 1]": ([None, 1], "'1'"),
        "[1]": ([None, None], "1 values"),
        "1.0": ([None, None], "not a list"),
        "1 / 0": ([None, None], "ZeroDivisionError"),
        "os._exit(3)": ([None, None], "code 3"),
        "[0, True]": ([0, 1], ""),
    }

    async def action(pool):
        for code, (expected, word) in cases.items():
            rewards, problems = await score(pool, code=code)
            assert (rewards, len(problems)) == (expected, expected.count(None))
            assert all(word in problem for problem in problems)

    with_pool({"evaluated": 1}, action)


def test_a_reward_that_spins_is_killed_with_its_children_and_replaced(with_pool, tmp_path):
    async def action(pool):
        rewards, problems = await score(pool, code=f"spin({str(tmp_path / 'pids')!r})")
        assert rewards == [None, None]
        assert "reward_timeout" in problems[0]
        until(lambda: not any(alive(int(pid)) for pid in (tmp_path / "pids").read_text().split()))
        assert await score(pool, code="[1, 2]") == ([1, 2], [])

    with_pool({"evaluated": 1}, action, timeout=1.5)


def test_an_episode_that_raises_is_left_out_of_its_group(with_pool):
    class Workflow:
        async def arun_episode(self, engine, data):
            return episode(6 // engine.divisor) if engine.divisor is not None else None

    engines = [WorkflowEngine(Sampling(), None) for _ in range(4)]
    for engine, divisor in zip(engines, [1, 0, None, 2], strict=True):
        engine.divisor = divisor
    group = with_pool({"length": 1}, lambda pool: run_group(Workflow(), pool, {"q": "hi"}, engines))
    assert [each.reward for each in group.episodes] == [6, 3]
    assert group.report()["failed_episodes"] == 1
    assert "ZeroDivisionError" in group.report()["error"]
