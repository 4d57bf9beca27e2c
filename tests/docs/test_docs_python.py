"""Each python block of the manual is executed by the test that `covers` it. A block that has none fails."""

import asyncio
import contextlib
import json
import re
from concurrent.futures import Future

import pytest
import torch
import transformers
from pages import ROOT, config_for, matching, snippets, the, write_config

import realsys
from realsys.config.file import load_config
from realsys.loading import load_object
from realsys.models.named import NamedModels
from realsys.name_resolve import open_store
from realsys.rollout.group import run_group
from realsys.rollout.runner import Runner
from realsys.rollout.scoring import GroupScorer
from realsys.rollout.workflows.choice import Workflows
from realsys.rollout.workflows.single_turn import SingleTurn
from realsys.training.checkpoint import add_merged, save_tensors
from support.chat import Scripted, assert_exact, call, whole_text
from support.cluster import QUIET, Loopback
from support.control import Pythons, finished
from support.runs import lines
from support.serving import Served, agree, ask, byte_model, byte_tokenizer
from support.tiny import make_model, make_tokenizer, plain_logprobs, write_task
from support.training import gradient, make_trainer, rough_groups, step

COVERED = []


def covers(page, words):
    """Gives the test, as `snippet`, the python block of that page that has those words."""
    found = matching("python", page, words)
    COVERED.extend(found)
    missing = pytest.param(None, id=f"no block of {page} has {words!r}")  # then the test fails, and the others run
    return pytest.mark.parametrize("snippet", found or [missing], ids=str)


def test_every_block_is_covered():
    assert [str(each) for each in snippets("python") if each not in COVERED] == []


def scored(config, row, *texts):
    """The episodes of a group with these answers, after the config's rewards have run in their processes."""

    async def score():
        with contextlib.closing(GroupScorer(config)) as pool:
            return await run_group(SingleTurn(), pool, row, [Scripted(text) for text in texts])

    group = asyncio.run(score())
    assert group.problems == []
    return group.episodes


def played(config, row, *answers):
    """One episode of the config's workflow, in which the model gives these answers; and all of its text."""

    async def play():
        workflows = Workflows(config)
        try:
            return await run_group(workflows, None, row, [engine])
        finally:
            await workflows.close()

    engine = Scripted(*answers)
    group = asyncio.run(play())
    assert group.problems == []
    assert_exact(engine, episode := group.episodes[0])
    return episode, whole_text(engine, episode.samples[-1])


def output_of(script, **env):
    with Pythons() as python:
        code, out, errors = finished(python(script, cwd=script.parent, env={"PYTHONPATH": str(ROOT)} | env))
    assert code == 0, errors
    return out, errors


@pytest.fixture
def client():
    with Served() as server, realsys.make_client("builtin", server.url) as made:
        yield made


# Rewards

SUM = {"prompt": "What is 2 + 3?", "answer": "5"}


@covers("README.md", "def correct")
def test_the_readmes_reward(snippet, tmp_path):
    assert [each.reward for each in scored(config_for(snippet, tmp_path), SUM, "It is 5.", "Six.")] == [1, 0]


@covers("rewards.md", "def correct")
def test_a_reward_alone_and_in_the_weighted_list(snippet, tmp_path):
    alone = config_for(snippet, tmp_path, "reward: rewards.py:correct")
    assert [each.reward for each in scored(alone, SUM, "It is 5.", "Six.")] == [1, 0]
    episodes = scored(config_for(snippet, tmp_path, "weight:"), SUM, r"\boxed{5}", r"\boxed{6}", "5" + " " * 250)
    assert [each.reward for each in episodes] == pytest.approx([1.3, 0.2, 1.1])
    assert episodes[1].metrics["rewards/boxed/mean"] == 1


@covers("named-models.md", "def polite")
def test_a_reward_that_asks_a_judge(snippet):
    def submit(name, method, questions, options):
        texts = ["Yes." if "please" in each else "No." for each in questions]
        (future := Future()).set_result([{"text": text, "thoughts": "", "stop_reason": "stop"} for text in texts])
        return future

    assert asyncio.run(snippet.run()["polite"](["Go, please.", "Go."], NamedModels(["judge"], submit))) == [1, 0]


@covers("rewards.md", "def compute_score")
def test_verls_form(snippet, tmp_path):
    snippet.save(tmp_path)
    config = load_config(write_config(the("yaml", "coming-from.md", "my_reward.py:compute_score"), tmp_path))
    episodes = scored(config, {"prompt": "2 + 3?", "reward_model": {"ground_truth": "5"}}, "It is 5 ", "5 or 6")
    assert [(each.reward, each.metrics["rewards/compute_score/acc"]) for each in episodes] == [(1, 1), (0, 0)]


# Algorithms


@covers("algorithms.md", "def by_rank")
def test_an_advantage_and_a_loss_train_as_those_of_the_example_do(snippet, tmp_path, tiny_model):
    ours, example = config_for(snippet, tmp_path).trainer, load_config(ROOT / "examples/own_algorithm.yaml").trainer
    assert load_object(ours.advantage)([0, 5, 1, 1]) == [-0.75, 0.75, 0, 0]
    groups, gradients = rough_groups(make_model())[:2], []
    for settings in (ours, example):
        trainer = make_trainer(tiny_model, advantage=settings.advantage, loss=settings.loss)
        step(trainer, groups)
        gradients.append(gradient(trainer.policy))
    assert gradients[0].norm() > 0.01
    torch.testing.assert_close(*gradients)


@covers("algorithms.md", "AutoPeftModelForCausalLM")
def test_both_ways_load_what_a_lora_run_leaves(snippet, tmp_path, tiny_model):
    import peft

    step(trainer := make_trainer(tiny_model, lora={"rank": 4}), rough_groups(make_model())[:1])
    save_tensors(trainer, make_tokenizer(), tiny_model, tmp_path / "final")
    add_merged(trainer.policy, tmp_path / "final")
    names, ids = snippet.run({"runs/sums_lora": tmp_path}, transformers=transformers, peft=peft), list(range(1, 20))
    trained = pytest.approx(trainer.policy.score(ids), abs=1e-4)
    assert plain_logprobs(make_model(spread=0.05), ids[:1], ids[1:]).tolist() != trained
    for model in (names["merged"], names["adapted"]):
        assert plain_logprobs(model, ids[:1], ids[1:]).tolist() == trained


# Workflows


@covers("workflows.md", "def multiply")
def test_a_tool(snippet, tmp_path):
    config, row = config_for(snippet, tmp_path, "tools.py:multiply"), {"prompt": "What is 123 times 45?"}
    engine = Scripted(call("multiply", a=123, b=45), "It is 5535.")
    assert_exact(engine, episode := asyncio.run(Workflows(config).arun_episode(engine, row)))
    assert [each["content"] for each in episode.messages[1:]] == ["5535", "It is 5535."]
    assert "Multiply two numbers." in engine.tokenizer.decode(episode.samples[0].prompt_ids)


@covers("workflows.md", "class Guessing")
def test_an_environment(snippet, tmp_path):
    episode, text = played(config_for(snippet, tmp_path), {"prompt": "Guess.", "secret": 7}, "3", "7")
    assert (episode.reward, text.count("Try again."), episode.samples[-1].stop_reason) == (1, 1, "stop")


@covers("workflows.md", "def solve")
@pytest.mark.parametrize(("answer", "reward"), [("It is 5.", 1), ("Six.", 0)])
def test_an_agent(snippet, tmp_path, answer, reward):
    episode, text = played(config_for(snippet, tmp_path), SUM, answer)
    assert episode.reward == reward and SUM["prompt"] in text


@covers("workflows.md", "class SecondThought")
def test_a_workflow_of_ones_own_in_a_run_and_in_the_library(snippet, tmp_path, client):
    episode, text = played(config_for(snippet, tmp_path), SUM, "Six.", "It is 5.")
    assert (episode.reward, episode.metrics["changed"], len(episode.samples)) == (1, 1, 1)
    assert "Check it again." in text
    options = {"gconfig": {"max_new_tokens": 4, "ignore_eos": True}, "tokenizer": make_tokenizer()}
    with realsys.RolloutEngine(client, 1, **options) as engine:
        batch = engine.rollout_batch([SUM], snippet.run()["SecondThought"](), timeout=60)
    assert batch["loss_mask"].sum() == 8


@covers("workflows.md", "def mixed")
def test_a_filter(snippet, tmp_path, tiny_model):
    def accepts(*rewards):
        return asyncio.run(runner._accepts([realsys.Episode([], reward) for reward in rewards]))

    (tmp_path / "train.jsonl").write_text(json.dumps(SUM))
    runner = Runner(config_for(snippet, tmp_path), tiny_model)
    assert [accepts(0, 0), accepts(0, 1), accepts(1, 1)] == [False, True, False]


@covers("data.md", "class Unsolved")
def test_a_curriculum_prefers_the_unsolved_rows(snippet):
    sampler = snippet.run()["Unsolved"]({"a": {0: {}, 2: {}}}, seed=0)
    sampler.update("a", 0, [1.0, 1.0])
    resumed = snippet.run()["Unsolved"]({"a": {0: {}, 2: {}}}, seed=0)
    resumed.load_state_dict(json.loads(json.dumps(sampler.state_dict())))
    drawn = [sampler.next_row() for _ in range(200)]
    assert drawn == [resumed.next_row() for _ in range(200)] and 5 < drawn.count(("a", 0)) < 35


# The library


@covers("library.md", "class Brief")
def test_a_workflow_on_ids_gives_the_batch_that_the_page_describes(snippet, client):
    with realsys.RolloutEngine(client, 2, group_size=3, gconfig={"max_new_tokens": 20}) as engine:
        batch = engine.rollout_batch([{"ids": [5, 6]}, {"ids": [7]}], snippet.run(realsys=realsys)["Brief"](), 60)
    table = snippet.page.read_text().partition("### Batches")[2].partition("\n## ")[0]
    assert set(batch) == set(re.findall(r"`(\w+)`", table))
    assert batch["rewards"].tolist() == (-batch["loss_mask"].sum(1)).tolist()
    assert batch["groups"].tolist() == [0, 0, 0, 1, 1, 1] and (batch["versions"][~batch["loss_mask"]] == -1).all()


@covers("library.md", "prepare_batch(")
def test_the_loop_trains_the_server_to_be_brief(snippet):
    def train(model, batch):
        mask, ids, rewards = batch["loss_mask"][:, 1:], batch["input_ids"], batch["rewards"]
        assert len(rewards) == 4 * 8
        assert len(history) - 2 <= batch["versions"][batch["loss_mask"]].min() <= len(history)
        logprobs = model(ids).logits[:, :-1].log_softmax(-1).gather(2, ids[:, 1:, None])[..., 0]
        optimizer.zero_grad()
        (-((rewards - rewards.mean())[:, None] * logprobs)[mask].mean()).backward()
        optimizer.step()
        history.append(rewards.mean())

    model, history = make_model(seed=1, spread=0.02), []
    optimizer = torch.optim.Adam(model.parameters(), 1e-2)
    workflow = the("python", "library.md", "class Brief").run(realsys=realsys)["Brief"]()
    names = {"realsys": realsys, "model": model, "rows": [{"ids": [5, 6]}], "workflow": workflow, "train": train}
    with Served(engine={"max_context": 32}) as server:
        snippet.run({"127.0.0.1:30000": server.url}, **names)["client"].close()
        assert server.serves(model)
    assert len(history) == 30 and history[-1] > history[0] / 2


@covers("library.md", "sample.loss_mask +=")
def test_two_turns_are_joined_by_hand(snippet, client):
    first, tool_ids = ask(client, 5), [9, 10, 11]
    with realsys.RolloutEngine(client, 1, gconfig={"max_new_tokens": 4, "ignore_eos": True}) as engine:
        sample = snippet.run(realsys=realsys, engine=engine, first=first, rid="one", tool_ids=tool_ids)["sample"]
    assert sample.loss_mask == [1] * 5 + [0] * 3 + [1] * 4 and len(sample.versions) == 12
    expected = plain_logprobs(make_model(), sample.prompt_ids, sample.output_ids) * torch.tensor(sample.loss_mask)
    assert sample.logprobs == pytest.approx(expected.tolist(), abs=1e-4)


@covers("library.md", "TRLClient(")
def test_the_trl_client(snippet):
    model, tokenizer = byte_model(seed=1), byte_tokenizer()
    with Served(byte_model(), tokenizer) as server:
        ids = snippet.run({"http://127.0.0.1:30000": server.url}, realsys=realsys, model=model)["ids"]
        after = server.generate()
    texts = tokenizer.batch_decode(ids, skip_special_tokens=True)  # to the grammar, any script's digits are digits
    assert len(texts) == 4 and all(re.fullmatch(r" [0-9\x80-\U0010ffff]+", text) for text in texts), texts
    logprobs = [each[0] for each in after["meta_info"]["output_token_logprobs"]]
    assert agree(logprobs, model, [5, 6], after["output_ids"])


# Workers and whole runs


@covers("workers.md", "open_store(")
def test_the_name_store(snippet, tmp_path, capsys):
    snippet.run({"file:///tmp/names": tmp_path.as_uri()})
    assert capsys.readouterr().out == "10.0.0.5:8000\n['10.0.0.5:8000']\n"
    with open_store(tmp_path.as_uri()) as store:
        assert store.get_subtree("servers") == []


@covers("workers.md", "class Counter")
def test_the_first_worker_prints_what_its_comments_say(snippet, tmp_path):
    (tmp_path / "first.py").write_text(snippet.text)
    assert output_of(tmp_path / "first.py") == ("".join(re.findall(r"print\(.*# (.*\n)", snippet.text)), "")


@pytest.mark.slow
@covers("workers.md", "class Monitor")
def test_workers_join_a_run_and_replace_a_type(snippet, tmp_path, tiny_model):
    workers = config_for(snippet, tmp_path).plain()["workers"]
    run_dir = realsys.train(write_task(tmp_path, tiny_model, workers=workers))
    logs = "".join(path.read_text() for path in (run_dir / "logs").glob("*.log"))
    assert "hello pong" in logs and "mine makes groups of 4" in logs
    assert len(lines(run_dir / "metrics.jsonl")) == 4


@pytest.mark.slow
@covers("configuration.md", "realsys.train(")
def test_a_run_from_python(snippet, tmp_path, tiny_model, monkeypatch):
    config = the("yaml", "configuration.md", "# run.yaml").adapted({"HuggingFaceTB/SmolLM2-135M-Instruct": tiny_model})
    (tmp_path / "run.yaml").write_text(config)
    (tmp_path / "train.jsonl").write_text('{"prompt": "a ?", "answer": "b"}\n' * 120)
    monkeypatch.chdir(tmp_path)
    run_dir = snippet.run(realsys=realsys)["run_dir"]
    assert run_dir == tmp_path / "runs" / "run" and (run_dir / "final" / "config.json").exists()
    assert [line["learning_rate"] for line in lines(run_dir / "metrics.jsonl")] == [1e-5] * 30


RANK = """
import os, realsys

class Rank(realsys.Worker):
    def configure(self, config):
        open(f"{os.path.dirname(%r)}/gpu-{os.environ['CUDA_VISIBLE_DEVICES']}", "x").close()
"""


@pytest.mark.slow
@covers("clusters.md", 'make_controller("ray"')
def test_ranks_on_ray_get_a_gpu_each(snippet, tmp_path):
    (tmp_path / "jobs.py").write_text(RANK % str(tmp_path / "jobs.py"))
    env = {"CUDA_VISIBLE_DEVICES": "0,1,2,3,4,5,6,7"}
    with Loopback({"num_gpus": 8, "env": env}) as cluster:
        (tmp_path / "main.py").write_text("import realsys\n" + snippet.adapted({"10.0.0.1:6379": cluster.address}))
        output_of(tmp_path / "main.py", **QUIET)
    assert sorted(path.name for path in tmp_path.glob("gpu-*")) == [f"gpu-{number}" for number in range(8)]
