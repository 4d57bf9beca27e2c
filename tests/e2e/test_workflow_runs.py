"""Whole runs whose episodes are the user's."""

import collections
import json
import subprocess
import sys

import pytest
import torch
import transformers

from realsys.cli import main
from support.runs import lines, train
from support.tiny import plain_logprobs, write_task

SOURCE = """
import asyncio, itertools, os, pathlib, realsys

resets, episodes = itertools.count(1), itertools.count(1)

class Parrot:
    def reset(self):
        self.fails, self.turns = next(resets) % 10 == 0, 0

    def step(self, text):
        self.turns += 1
        if self.fails and self.turns == 2:
            raise OSError("the sandbox is down")
        return "z z z", 1 + text.count("a"), self.turns == 3

class Own:
    def __init__(self, hangs_every):
        self.hangs_every = hangs_every

    async def arun_episode(self, engine, data):
        data["prompt"] = "y"
        if next(episodes) % self.hangs_every == 0:
            await asyncio.Event().wait()
        chat = realsys.Conversation(engine)
        await chat.reply(engine.messages(data))
        return chat.episode(metrics={"own": 1})

class Tiring:
    async def arun_episode(self, engine, data):
        response = await engine.agenerate(realsys.LLMRequest(input_ids=[5], gconfig=engine.gconfig))
        return realsys.Episode([realsys.Sample.from_response(response)], 1 / (response.output_versions[0] < 2))

def first_worker_rejects(episodes):
    mark = pathlib.Path(__file__).with_name("first")
    try:
        mark.symlink_to(str(os.getpid()))
    except FileExistsError:
        pass
    return os.readlink(mark) != str(os.getpid())

def never(episodes):
    return False
"""


def task(folder, model, **settings):
    (folder / "mine.py").write_text(SOURCE)
    return write_task(folder, model, **settings)


def rewrite(path, change):
    path.write_text("".join(json.dumps(change(row)) + "\n" for row in lines(path)))


@pytest.fixture(scope="module")
def mixed(tmp_path_factory, tiny_model):
    config = task(
        tmp_path_factory.mktemp("mixed"),
        tiny_model,
        workflows={
            "game": {"path": "multi_turn", "args": {"environment": "mine.py:Parrot"}},
            "own": {"path": "mine.py:Own", "args": {"hangs_every": 20}},
        },
        data={"shuffle": False},
        rollout={"max_staleness": 0, "timeout": 3, "should_accept": "mine.py:first_worker_rejects"},
        trainer={"steps": 10, "lr": 0},
        workers={"rollout_worker": 2},
    )
    rewrite(config.parent / "train.jsonl", lambda row: row | {"workflow": ["game", "own", None][row["n"] % 3]})
    return train(config)


def test_steps_finish_though_one_worker_rejects_all_and_episodes_raise_or_hang(mixed):
    assert [line["step"] for line in mixed.metrics] == list(range(1, 11))
    assert sum(line["rollouts/rejected"] for line in mixed.metrics) >= 9
    assert sum(line["rollouts/failed"] for line in mixed.metrics) >= 3
    assert "the sandbox is down" in mixed.output
    assert "neither generated nor ended for 3 s (rollout.timeout)" in mixed.output


def test_each_row_has_its_workflow_and_a_failure_is_no_score(mixed):
    kinds = collections.defaultdict(list)
    for sample in (sample for found in mixed.samples.values() for sample in found):
        kinds[sample["row"] % 3].append(sample)
    assert len(kinds) == 3
    assert all(sample["reward"] >= 3 and sample["text"].count("user z z z assistant") == 2 for sample in kinds[0])
    assert {tuple(sample["prompt_ids"]) for sample in kinds[1]} == {(2, 29, 3)}  # user y assistant
    assert all(len(sample["prompt_ids"]) == 5 and all(sample["loss_mask"]) for sample in kinds[2])


def test_the_trainer_agrees_with_the_sampler_across_turns(mixed, tiny_model):
    model = transformers.AutoModelForCausalLM.from_pretrained(tiny_model)
    assert all(line["sampling/sampling_logp_difference/mean"] < 1e-4 for line in mixed.metrics)
    for sample in (sample for found in mixed.samples.values() for sample in found):
        gap = plain_logprobs(model, sample["prompt_ids"], sample["output_ids"]) - torch.tensor(sample["logprobs"])
        assert (gap * torch.tensor(sample["loss_mask"])).abs().max() < 1e-4


def test_a_filter_that_rejects_everything_stops_the_run(tmp_path, tiny_model):
    rollout = {"should_accept": "mine.py:never", "group_size": 2}
    run = train(task(tmp_path, tiny_model, rollout=rollout, sampling={"max_new_tokens": 1}), code=1)
    assert "all rejected, so nothing is trained. Look at rollout.should_accept" in run.output


def test_episodes_that_all_raise_from_step_3_end_the_run_with_their_traceback(tmp_path, tiny_model):
    config = task(
        tmp_path, tiny_model, workflow="mine.py:Tiring", reward=None, rollout={"max_staleness": 0, "outage_timeout": 1}
    )
    rewrite(tmp_path / "train.jsonl", lambda row: {"n": row["n"]})
    run = train(config, code=1)
    assert len(run.metrics) == 2
    error = run.output.partition("error: ")[2]
    assert "mine.py" in error and "ZeroDivisionError" in error


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"workflow": "multiturn"}, "did you mean 'multi_turn'"),
        ({"workflow": "mine.py:Parrot"}, "should be a class with `async def arun_episode"),
        ({"workflow": {"path": "mine.py:Own", "args": {"hangs": 1}}}, "args don't fit Own"),
        ({"workflows": {"gam": "mine.py:Tiring"}}, "(row 0) names the workflow 'game', which is not in workflows"),
        ({"workflows": {"game": "single_turn"}, "reward": None}, "is a single turn, so reward must be given"),
        ({"rollout": {"should_accept": "mine.py:nevr"}}, "did you mean 'never'"),
        ({"rollout": {"reject_equal": True, "group_size": 1}}, "group_size of 1"),
        ({"rollout": {"should_accept": "mine.py:Tiring"}}, "should take one argument"),
        ({"trainer": {"learning_rate": 1}}, "did you mean 'trainer.lr'"),
        ({"eval": {"samples": 4}}, "set eval.temperature"),
    ],
)
def test_mistakes_are_named_before_any_worker_starts(tmp_path, tiny_model, capsys, settings, message):
    config = task(tmp_path, tiny_model, **settings)
    rewrite(tmp_path / "train.jsonl", lambda row: row | {"workflow": "game"})
    assert main(["train", str(config)]) == 2
    assert message in capsys.readouterr().err
    assert not (tmp_path / "run").exists()


def test_files_beside_the_users_code_shadow_nothing(tmp_path, tiny_model):
    config = task(tmp_path, tiny_model, workflow="mine:Tiring", rollout={"should_accept": "mine.py:never"})
    for name in ("tokenize", "signal", "realsys"):
        (tmp_path / f"{name}.py").write_text("raise SystemExit('shadowed')")
    argv = [sys.executable, "-P", "-m", "realsys", "train", config, "--dry-run"]
    done = subprocess.run(argv, cwd=tmp_path, capture_output=True, text=True, timeout=60)
    assert "rows are in order" in done.stdout, done.stderr
