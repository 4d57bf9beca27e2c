import asyncio
import itertools
import json
import random
import signal
import statistics

import pytest

import realsys
from realsys.cli import main
from realsys.clients.builtin import BuiltinServer
from realsys.clients.connection import Connections
from realsys.config import EvalConfig
from realsys.config.file import load_config
from realsys.rollout.eval_metrics import evaluation_metrics, failed_answers, pass_at
from realsys.rollout.runner import Runner
from realsys.runs.folder.run_folder import RunFolder
from support.control import alive
from support.runs import lines
from support.serving import Served
from support.tiny import make_model, make_tokenizer, write_task


@pytest.fixture(autouse=True)
def sigterm_as_it_was():
    before = signal.getsignal(signal.SIGTERM)
    yield
    signal.signal(signal.SIGTERM, before)


def test_pass_at_k_is_the_share_of_subsets_with_a_pass():
    for samples in range(1, 8):
        for passed, k in itertools.product(range(samples + 1), range(1, samples + 1)):
            subsets = itertools.combinations([True] * passed + [False] * (samples - passed), k)
            assert pass_at(k, samples, passed) == pytest.approx(statistics.fmean(map(any, subsets)))


def test_a_failed_episode_is_a_miss_and_only_none_is_left_out():
    def scored(row, reward):
        return {"row": row, "reward": reward, "stop_reason": "stop", "metrics": {"rewards/a/mean": 2}, "tokens": 1}

    answers = [scored(0, 0.7 + 0.1 + 0.2 - 1e-12), *failed_answers(0, 1, "why"), scored(1, -3), scored(1, 0)]
    answers += [*failed_answers(2, 2, "why"), {"row": 3, "reward": None}, {"row": 3, "reward": None}]
    metrics = evaluation_metrics(answers, EvalConfig(samples=2, temperature=1))
    expected = {"reward": (1 - 3 + 0 - 3 * 3) / 6, "rewards/a/mean": 1, "pass@1": 0.5 / 3, "pass@2": 1 / 3}
    assert {name: metrics[f"eval/{name}"] for name in expected} == pytest.approx(expected)
    assert (metrics["eval/failed"], metrics["eval/unscored"]) == (3, 2)


@pytest.mark.parametrize("seed", range(50))
def test_a_failure_never_improves_a_metric(seed):
    rng = random.Random(seed)
    answers = [
        {"row": n // 4, "reward": rng.choice([0, 0.5, 1, 2]), "stop_reason": "stop", "tokens": 1} for n in range(24)
    ]
    answers = [each | {"metrics": {"rewards/a/mean": each["reward"]}} for each in answers]
    broken = answers[:1] + [failed_answers(x["row"], 1, "why")[0] if rng.random() < 0.5 else x for x in answers[1:]]
    before, after = (evaluation_metrics(each, EvalConfig(samples=4, temperature=1)) for each in (answers, broken))
    assert all(
        after[f"eval/{name}"] <= before[f"eval/{name}"] for name in ("reward", "rewards/a/mean", "pass@1", "pass@4")
    )


MOSTLY_BROKEN = """
import os, pathlib

def vowels(completions, n, log_metric):
    log_metric("reward", 7), log_metric("failed", 8)
    if n[0] == 1 and not (tried := pathlib.Path(__file__).with_name("tried")).exists():
        tried.touch()
        raise RuntimeError("only once")
    if n[0] == 19:
        return [None]
    return [1 / (n[0] < 2)]
"""


def test_rows_that_raise_or_are_too_long_are_misses(tmp_path, tiny_model):
    settings = {"data": {"eval": "test.jsonl", "max_prompt_tokens": 20}, "rollout": {"reward_processes": 1}}
    config = write_task(tmp_path, tiny_model, rewards=MOSTLY_BROKEN, **settings)
    with open(tmp_path / "test.jsonl", "a") as file:
        file.write(json.dumps({"prompt": "a " * 30, "n": 0}) + "\n")
    assert main(["eval", str(config), "--metrics", str(tmp_path / "metrics.json")]) == 0
    metrics = json.loads((tmp_path / "metrics.json").read_text())
    names = ("reward", "rewards/vowels/mean", "failed", "unscored", "rewards/vowels/reward", "rewards/vowels/failed")
    assert [metrics[f"eval/{name}"] for name in names] == [0.1, 0.1, 18, 1, 7, 8]


def test_eval_shows_answers_before_any_training(tmp_path, tiny_model, capsys):
    own = {"samples": 3, "temperature": 1, "max_new_tokens": 4, "pass_reward": 0.1}
    config, out = write_task(tmp_path, tiny_model, eval=own), tmp_path / "answers.jsonl"
    argv = ["eval", str(config), "--limit", "8", "--output", str(out), "--metrics", str(tmp_path / "metrics.json")]
    assert main(argv) == 0
    shown, answers = capsys.readouterr().out, lines(out)
    assert [each["row"] for each in answers] == sorted([*range(8)] * 3)
    assert max(each["tokens"] for each in answers) == 4
    assert all(each["columns"] == {"n": each["row"]} for each in answers)
    assert all(each["reward"] == sum(word in "aeiou" for word in each["text"].split()) / 6 for each in answers)
    assert f"prompt     a a ?\n  assistant  {answers[0]['text']}\n" in shown
    cut = statistics.fmean(each["stop_reason"] == "length" for each in answers)
    assert f"on 8 prompts; {cut:.0%} of the answers were cut off" in shown
    any_passed = len({each["row"] for each in answers if each["reward"]}) / 8
    assert json.loads((tmp_path / "metrics.json").read_text())["eval/pass@3"] == any_passed
    assert not (tmp_path / "run").exists()
    assert main(argv) == 2
    assert "exists already" in capsys.readouterr().err


def test_eval_fails_with_the_traceback_if_every_episode_does(tmp_path, tiny_model, capsys):
    config = write_task(tmp_path, tiny_model, rewards="def vowels(completions):\n    raise KeyError('\\x1b[2J')")
    assert main(["eval", str(config), "--limit", "2"]) == 1
    out, err = capsys.readouterr()
    assert "row 1: failed" in out and "in vowels" in err and "\x1b" not in out + err


DEADLY = """
import os, pathlib, subprocess

class Environment:
    def reset(self, n):
        with open(pathlib.Path(__file__).with_name("pids"), "a") as pids:
            for daemon in (False, True):
                print(subprocess.Popen(["sleep", "300"], start_new_session=daemon).pid, file=pids)
        if n == 1:
            os._exit(0)

    def get_reward(self):
        return 1
"""


def test_a_row_that_kills_the_process_is_a_miss_and_no_tools_child_is_left(tmp_path, tiny_model, capsys):
    workflow = {"path": "multi_turn", "args": {"environment": "rewards.py:Environment"}}
    config = write_task(tmp_path, tiny_model, rewards=DEADLY, workflow=workflow, reward=None)
    assert main(["eval", str(config), "--limit", "4", "launcher=slurm", "network.interface=auto"]) == 0
    shown = capsys.readouterr().out
    assert "row 1: failed" in shown and "reward 0.750 on 4 prompts" in shown
    children = [int(pid) for pid in (tmp_path / "pids").read_text().split()]
    assert len(children) >= 8 and not any(map(alive, children))


class Greeter:
    def reset(self):
        return " b c"

    def get_reward(self):
        return 1


def test_eval_shows_what_the_model_saw_from_a_checkpoint(tmp_path, tiny_model, capsys):
    workflow = {"path": "multi_turn", "args": {"environment": f"{__name__}:Greeter"}}
    config = load_config(write_task(tmp_path, tiny_model, workflow=workflow, data={"system_prompt": "s"}))
    (run := RunFolder(config.run_dir)).begin(config, {})
    model = make_model(seed=1)
    run.checkpoints.save({"step": 1}, model.save_pretrained, 1)
    assert main(["eval", str(run.checkpoints.latest()), "--limit", "1"]) == 0
    tokenizer = make_tokenizer()
    prompt = tokenizer("system s user a a ? b c assistant", return_tensors="pt").input_ids
    expected = tokenizer.decode(model.generate(prompt, max_new_tokens=6)[0, 9:], skip_special_tokens=True)
    assert f"  system     s\n  prompt     a a ? b c\n  assistant  {expected}\n" in capsys.readouterr().out
    assert main(["eval", config.run_dir, "model=other"]) == 2
    assert "its own weights" in capsys.readouterr().err


class Own:
    def __init__(self, sampling=None, metrics=None, rewards=(0, 1)):
        self.sampling, self.metrics, self.rewards = sampling or {}, metrics or {}, itertools.cycle(rewards)

    async def arun_episode(self, engine, data):
        request = realsys.LLMRequest(input_ids=[5], gconfig=engine.gconfig.model_copy(update=self.sampling))
        sample = realsys.Sample.from_response(await engine.agenerate(request))
        return realsys.Episode([sample], next(self.rewards), self.metrics)


def undecided(episodes):
    pass


@pytest.mark.parametrize(
    ("args", "settings", "outcome", "error"),
    [
        ({"sampling": {"max_new_tokens": 2}}, {"trainer": {"algorithm": "dapo"}}, "finished", ""),
        ({"rewards": [1]}, {"trainer": {"algorithm": "dapo"}}, "rejected", ""),
        ({"rewards": [1]}, {}, "finished", ""),
        ({"sampling": {"temperature": 0.5}}, {}, "failed", "Only the run's config decides how to sample"),
        ({"metrics": {"step": 1}}, {}, "finished", ""),
        ({"metrics": {"mood": "good"}}, {}, "failed", "should be numbers"),
        ({}, {"rollout": {"should_accept": f"{__name__}:undecided"}}, "failed", "should return True or False"),
    ],
)
def test_what_a_run_makes_of_a_group(tmp_path, tiny_model, args, settings, outcome, error):
    workflow = {"path": f"{__name__}:Own", "args": args}
    runner = Runner(
        load_config(write_task(tmp_path, tiny_model, workflow=workflow, reward=None, **settings)), tiny_model
    )

    async def group(url):
        connections = Connections(None)
        try:
            return await runner.train_group(
                "train", 0, lambda *_: asyncio.sleep(0, BuiltinServer(url, connections, 60)), "", ""
            )
        finally:
            await connections.close()

    with Served() as server:
        report = asyncio.run(group(server.url)).report()
    assert report["outcome"] == outcome
    assert error in (report["error"] or "")
