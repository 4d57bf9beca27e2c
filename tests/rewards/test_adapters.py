import asyncio
import datetime
import decimal
import json

import pytest

from realsys.config import RewardConfig, RunConfig
from realsys.errors import ConfigError
from realsys.masking import MASK, add_secrets
from realsys.rewards.builtin import ExactMatch, Math, Regex
from realsys.rewards.inspection import needed_columns
from realsys.rewards.loader import load_reward
from realsys.rewards.notes import Notes
from realsys.rollout.episode import Episode, Sample
from realsys.rollout.scoring import GroupScorer
from support.control import alive, until

SOURCE = """
import asyncio, os, pathlib, time

def shown(completions, trainer_state, log_metric, log_extra, **columns):
    log_metric("progress", trainer_state.global_step / trainer_state.max_steps)
    log_metric("step", 9)
    log_extra("seen", [repr([each, columns["cell"][0]]) for each in completions])
    return asyncio.run(asyncio.sleep(0, [1] * len(completions)))

def compute_score(data_source, solution_str, ground_truth, extra_info=None, bonus=0):
    right = int(solution_str) == ground_truth
    return {"score": right + bonus, "acc": right, "index": extra_info["index"], "pred": data_source}

def areal(prompt, completions, prompt_ids, completion_ids, answer, **row):
    return [prompt, completions, prompt_ids, completion_ids, row] == ["hi", answer, [1], [7], {"n": 1}]

async def meet(folder, count, num_turns=None):
    (pathlib.Path(folder) / os.urandom(8).hex()).touch()
    while len(os.listdir(folder)) < count:
        await asyncio.sleep(0.02)
    return 1

async def each_meets(solution_str, extra_info):
    return await meet(**extra_info)

async def all_meet(completions, extra_info):
    return [await meet(**extra_info[0])] * len(completions)

async def judge(completions, mood, file):
    await asyncio.sleep(0.1)
    if mood[0] != "well":
        pathlib.Path(file[0]).write_text(str(os.getpid()))
    while mood[0] == "spins":
        pass
    if mood[0] == "exits":
        os._exit(3)
    await asyncio.sleep(300 if mood[0] == "hangs" else 0.1)
    return [1] * len(completions)
"""


@pytest.fixture
def source(tmp_path):
    (tmp_path / "r.py").write_text(SOURCE)
    return f"{tmp_path}/r.py"


@pytest.fixture
def scored(tmp_path):
    """Scores groups side by side. Returns each one's episodes and problems."""
    (tmp_path / "logs").mkdir()

    def run(reward, *rows, texts=("7", "8"), messages=None, timeout=60, then=lambda: None):
        async def score(pool, row):
            samples = [Sample([1], [7] * n, [1] * n, [0.0] * n, [3] * n, "stop", x) for n, x in enumerate(texts, 1)]
            episodes = [Episode([sample], messages=messages) for sample in samples]
            return episodes, await pool.score({"prompt": "hi"} | row, episodes)

        async def main():
            rollout = {"reward_processes": 1, "reward_timeout": timeout}
            settings = {"run_dir": str(tmp_path), "rollout": rollout, "trainer": {"epochs": 2, "batch_size": 5}}
            pool = GroupScorer(RunConfig(model="m", data={"train": "t"}, reward=reward, **settings), rows=30)
            try:
                found = await asyncio.gather(*(score(pool, row) for row in rows))
                then()
                return found
            finally:
                pool.close()

        return asyncio.run(main())

    return run


def rewards(group):
    return [episode.reward for episode in group[0]]


def extras(tmp_path):
    return [json.loads(line) for line in (tmp_path / "logs" / "reward_extras.jsonl").read_text().splitlines()]


def test_a_secret_that_a_reward_logs_as_an_extra_is_masked(tmp_path):
    (tmp_path / "logs").mkdir()
    add_secrets(["sk-Q7zLk29xPw4"])
    Notes(str(tmp_path)).write([{"judge/request": "key=sk-Q7zLk29xPw4"}])
    assert extras(tmp_path) == [{"judge/request": f"key={MASK}"}]


def test_a_reward_gets_its_columns_untouched_the_conversation_and_trls_helpers(scored, source, tmp_path):
    moment = datetime.datetime(2020, 1, 2, 3, 4, 5, 6, datetime.UTC)
    cell = [
        b"\xff",
        2**70,
        "007",
        "\ud800",
        {"a": None},
        moment,
        moment.date(),
        moment - moment,
        decimal.Decimal("1.0"),
    ]
    turns = [{"role": "assistant", "content": "a"}, {"role": "tool", "content": "b"}]
    row = {"prompt": [{"role": "user", "content": "hi"}], "cell": cell}
    ((episodes, problems),) = scored({"path": f"{source}:shown", "name": "mine"}, row, texts=["a"], messages=turns)
    assert (episodes[0].metrics, problems) == ({"progress": 0.25, "rewards/mine/step": 9, "rewards/mine/mean": 1}, [])
    assert extras(tmp_path) == [{"version": 3, "reward": 1, "text": "a", "mine/seen": repr([turns, cell])}]


def test_verls_function_runs_on_verls_rows_and_one_answer_fails_alone(scored, source, tmp_path):
    row = {"data_source": "sums", "reward_model": {"style": "rule", "ground_truth": 7}, "extra_info": {"index": 4}}
    (group,) = scored({"path": f"{source}:compute_score", "args": {"bonus": 2}}, row, texts=["7", "8", "x"])
    assert rewards(group) == [3, 2, None]
    assert group[0][0].metrics == {
        f"rewards/compute_score/{k}": v for k, v in {"mean": 3, "acc": 1, "index": 4}.items()
    }
    assert ["ValueError" in problem for problem in group[1]] == [True]
    assert extras(tmp_path)[0]["compute_score/pred"] == "sums"


def test_areals_form_and_built_ins_mix_with_weights(scored, source):
    listed = [
        {"path": f"{source}:areal", "form": "areal"},
        {"path": "exact_match", "weight": 10},
        {"path": "regex", "args": {"pattern": "8"}, "weight": 100},
    ]
    assert rewards(scored(listed, {"answer": "7", "n": 1})[0]) == [11, 100]


def test_a_built_in_judges_the_last_reply_and_not_what_a_tool_said(scored):
    turns = [{"role": "assistant", "content": "7"}, {"role": "tool", "content": "8"}]
    groups = scored("exact_match", {"answer": 7}, {"answer": 8}, texts=["7 8"], messages=turns)
    assert [*map(rewards, groups)] == [[1], [0]]


def test_async_rewards_of_all_functions_answers_and_groups_run_at_once(scored, source, tmp_path):
    (tmp_path / "met").mkdir()
    row = {"extra_info": {"folder": str(tmp_path / "met"), "count": 12 * 3}}
    groups = scored([f"{source}:each_meets", f"{source}:all_meet"], *[row] * 12, timeout=20)
    assert [*map(rewards, groups)] == [[2, 2]] * 12


@pytest.mark.parametrize(
    ("mood", "word"),
    [("exits", "code 3"), ("hangs", "reward_timeout"), ("spins", "reward_timeout")],
)
def test_a_failing_async_reward_fails_no_other_group(scored, source, tmp_path, mood, word):
    def killed():
        until(lambda: not alive(int((tmp_path / "pid").read_text())))

    rows = [{"mood": each, "file": str(tmp_path / "pid")} for each in ("well", mood, "well")]
    groups = scored(f"{source}:judge", *rows, timeout=1.5, then=killed)
    assert [*map(rewards, groups)] == [[1, 1], [None, None], [1, 1]]
    assert word in groups[1][1][0]


@pytest.mark.slow
def test_trls_own_rewards_run_unchanged(scored, tmp_path):
    listed = {
        "accuracy_reward": None,
        "reasoning_accuracy_reward": None,
        "think_format_reward": None,
        "get_cosine_scaled_reward": {"max_len": 2},
        "get_repetition_penalty_reward": {"ngram_size": 1},
        "get_soft_overlong_punishment": {"max_completion_len": 3, "soft_punish_cache": 2},
    }
    reward = [{"path": f"trl.rewards:{name}", "args": args} for name, args in listed.items()]
    texts = [r"<think>a</think> \boxed{0.5}", r"\boxed{3}"]
    ((episodes, problems),) = scored(reward, {"solution": r"$\frac{1}{2}$"}, texts=texts, timeout=200)
    assert problems == []
    found = [[each.metrics[f"rewards/{name}/mean"] for name in listed] for each in episodes]
    assert found == [[1, 1, 1, 0.75, 0, 0], [0, 0, 0, -0.5, -0.5, -0.5]]
    assert extras(tmp_path)[0]["accuracy_reward/solution"] == r"$\frac{1}{2}$"


def test_trls_factories_are_called_with_or_without_args(scored):
    overlong = {"max_completion_len": 3, "soft_punish_cache": 2}
    reward = [{"path": "trl.rewards:get_soft_overlong_punishment", "args": overlong}]
    reward += ["trl.rewards:get_repetition_penalty_reward", "trl.rewards:think_format_reward"]
    assert rewards(scored(reward, {}, texts=["<think>a</think>b", "b"])[0]) == [1, -0.5]


@pytest.mark.parametrize(
    ("path", "args", "words"),
    [
        ("maths", None, "did you mean 'math'"),
        ("regex", None, "needs args: {pattern"),
        ("regex", {"pattern": "("}, "not a regular expression"),
        ("exact_match", {"colum": "a"}, "did you mean 'column'"),
        ("{}:compute_score", {"bonsu": 1}, "did you mean 'bonus'"),
        ("{}:areal", None, "form: areal"),
    ],
)
def test_a_rewards_settings_are_checked(source, path, args, words):
    with pytest.raises(ConfigError, match=words):
        load_reward(path.format(source), "name", args=args)


def test_the_columns_that_rewards_need_are_known_beforehand(source):
    needs = needed_columns(
        [RewardConfig(path=f"{source}:compute_score"), RewardConfig(path="math", args={"column": "a.b"})]
    )
    assert [(taker, columns[0]) for taker, columns in needs] == [
        ("the reward compute_score", "reward_model.ground_truth"),
        ("the reward math", "a.b"),
    ]


def test_exact_match_and_regex():
    plain, tagged = ExactMatch(), ExactMatch("gold", "<a>(.*?)</a>", ignore_case=True)
    answers = ["7", 7.0, ["6", "7"], "3 + 4\n#### 7", "007", "", None]
    assert [plain(" 7\n", {"answer": each}) for each in answers] == [1, 1, 1, 1, 0, None, None]
    assert [tagged(text, {"gold": "Yes"}) for text in ("<a>no</a><a>YES</a>", "<a>yes</a><a>no</a>", "Yes")] == [
        1,
        0,
        0,
    ]
    assert [Regex("^a.b$")(text, {}) for text in ("a\nb", "cab")] == [1, 0]


def test_maths_is_compared_by_value():
    cases = [
        ("So she has 72 clips.", {"answer": "48/2 = <<48/2=24>>24\n#### 72"}, 1),
        ("So she has 24 clips.", {"answer": "48/2 = <<48/2=24>>24\n#### 72"}, 0),
        ("#### 1080\nNext, 5", {"reward_model": {"ground_truth": "1,080"}}, 1),
        ("#### 1. Add\nIt is 7", {"answer": 7}, 1),
        (r"\boxed{\sqrt{12}}", {"answer": r"2\sqrt{3}"}, 1),
        (r"\boxed{2}", {"answer": r"2\sqrt{3}"}, 0),
        (r"\boxed{0.5}", {"solution": r"Of 2 it is $\boxed{\frac{1}{2}}$."}, 1),
        ("", {"answer": 0}, 0),
        ("5", {"answer": "it is not known"}, None),
    ]
    assert [Math()(text, row) for text, row, _ in cases] == [reward for *_, reward in cases]
