"""Whole runs: the command, five kinds of worker, and a tiny model."""

import contextlib
import json
import os
import shutil
import signal
import statistics

import psutil
import pytest
import torch
import transformers

from realsys.cli import main
from support.control import until
from support.runs import Run, lines, train
from support.tiny import REWARDS, write_task

STRAGGLERS = (
    REWARDS
    + """
import time

def slow(completions, n):
    time.sleep(0.4 if n[0] % 5 == 0 else 0)
    if n[0] == 7:
        raise KeyError("row seven is bad")
    return vowels(completions)
"""
)


@pytest.fixture(scope="module")
def learnt(tmp_path_factory, tiny_model):
    config = write_task(
        tmp_path_factory.mktemp("learnt"),
        tiny_model,
        rewards=STRAGGLERS,
        reward="rewards.py:slow",
        data={"eval": "test.jsonl"},
        eval={"every": 20, "temperature": 1},
        rollout={"group_size": 8, "max_staleness": 2},
        trainer={"steps": None, "epochs": 3, "batch_size": 4},
        workers={"generation_server": 2, "rollout_worker": 2},
        network={"weights": "network"},
    )
    with open(config.parent / "train.jsonl", "a") as file:
        file.write(json.dumps({"prompt": "a " * 200, "n": 64}))
    return train(config)


def test_a_tiny_model_learns(learnt):
    evaluations = {line["step"]: line["eval/reward"] for line in learnt.metrics if "eval/reward" in line}
    assert list(evaluations) == [0, 20, 40, 48]
    assert evaluations[0] < 0.3 < 0.8 < evaluations[48]


def test_the_staleness_bound_holds_with_stragglers(learnt):
    ages = {step: max(step - 1 - min(each["versions"]) for each in found) for step, found in learnt.samples.items()}
    assert max(ages.values()) == 2
    assert ages == {line["step"]: line["staleness/max"] for line in learnt.metrics[1:]}


def test_each_good_row_is_trained_once_an_epoch_and_the_others_are_named(learnt):
    trained = sorted((each["epoch"], each["row"]) for found in learnt.samples.values() for each in found)
    assert trained == [(epoch, row) for epoch in range(3) for row in range(64) if row != 7 for _ in range(8)]
    assert sorted(place for line in lines(learnt.folder / "ledger.jsonl") for place in line["failed"]) == [
        [0, 7],
        [1, 7],
        [2, 7],
    ]
    assert sum(line["rollouts/failed"] for line in learnt.metrics[1:]) == 3 * 3 * 8
    assert "row seven is bad" in learnt.output
    assert "are skipped. Their rows, from 0: 64" in learnt.output


def test_the_metrics_are_those_of_the_saved_samples(learnt):
    for line, found in zip(learnt.metrics[1:], learnt.samples.values(), strict=True):
        assert line["reward"] == pytest.approx(statistics.fmean(each["reward"] for each in found))
        assert line["tokens_per_second"] == pytest.approx(sum(len(s["output_ids"]) for s in found) / line["time/step"])
        assert line["logprob_gap"] < 1e-4


def test_the_final_model_loads_as_it_is(learnt):
    model = transformers.AutoModelForCausalLM.from_pretrained(learnt.folder / "final")
    tokenizer = transformers.AutoTokenizer.from_pretrained(learnt.folder / "final")
    prompt = tokenizer.apply_chat_template(
        [{"role": "user", "content": "a a ?"}], add_generation_prompt=True, return_tensors="pt"
    )
    answer = tokenizer.decode(model.generate(**prompt, max_new_tokens=4)[0, -4:])
    assert set(answer.split()) <= set("aeiou")


def test_a_finished_run_says_so(learnt, capsys):
    assert main(["train", str(learnt.folder.parent / "task.yaml")]) == 0
    assert main(["status", str(learnt.folder)]) == 0
    out = capsys.readouterr().out
    assert "already finished, at step 48" in out
    assert "finished, at step 48" in out.splitlines()[2]


def test_without_redis_a_synchronous_run_trains_on_what_it_sampled(tmp_path, tiny_model):
    sampling = {"temperature": 0.6, "top_p": 0.8}
    config = write_task(tmp_path, tiny_model, sampling=sampling, rollout={"max_staleness": 0}, trainer={"lr": 0})
    run = train(config, env={**os.environ, "PATH": str(tmp_path)})
    assert "name store: files" in run.output
    model = transformers.AutoModelForCausalLM.from_pretrained(tiny_model)
    assert [line["step"] for line in run.metrics] == [1, 2, 3, 4]
    assert all(line["sampling/sampling_logp_difference/mean"] < 1e-4 for line in run.metrics)
    for step, found in run.samples.items():
        for sample in found:
            assert set(sample["versions"]) == {step - 1}
            prompt, output = sample["prompt_ids"], sample["output_ids"]
            logits = model(torch.tensor([prompt + output])).logits[0, len(prompt) - 1 : -1] / 0.6
            expected = transformers.TopPLogitsWarper(0.8)(None, logits).log_softmax(-1)[range(len(output)), output]
            assert (expected - torch.tensor(sample["logprobs"])).abs().max() < 1e-4


@pytest.mark.fresh_interpreters
def test_nothing_survives_a_sigkill_of_the_controller(tmp_path, tiny_model, capsys):
    def status():
        assert main(["status", str(run.folder), "--json"]) == 0
        return json.loads(capsys.readouterr().out)

    config = write_task(tmp_path, tiny_model, trainer={"steps": 100_000})
    with Run(config) as run:
        run.reach(2)
        assert {worker["state"] for worker in status()["workers"]} == {"RUNNING"}
        assert {worker["pid"] for worker in status()["workers"]} < run.descendants()
        assert len(run.descendants()) >= 7 + bool(shutil.which("redis-server"))  # with a reward's and the reaper
        assert main(["train", str(config)]) == 2
        assert "in use by a live run" in capsys.readouterr().err
        run.process.kill()
    assert status()["state"] == "lost"


def test_with_restarts_off_the_first_death_ends_the_run_with_its_name(tmp_path, tiny_model):
    workers = {"generation_server": {"count": 2, "max_restarts": 0}}
    with Run(write_task(tmp_path, tiny_model, trainer={"steps": 100_000}, workers=workers)) as run:
        run.reach(2)
        second = run.workers()["generation_server/0"]["pid"]
        os.kill(first := run.workers()["generation_server/1"]["pid"], signal.SIGKILL)
        until(lambda: not psutil.pid_exists(first))
        with contextlib.suppress(ProcessLookupError):
            os.kill(second, signal.SIGKILL)
        assert "error: generation_server/1 failed: its process was killed by SIGKILL" in run.finish(1).output


def test_a_reward_that_keeps_raising_ends_the_run_with_its_traceback(tmp_path, tiny_model):
    rewards = "def vowels(completions, n):\n    return [1 / (n[0] < 6)] * len(completions)\n"
    run = train(
        write_task(tmp_path, tiny_model, rewards=rewards, data={"shuffle": False}, trainer={"steps": 20}), code=1
    )
    assert "there is no learning signal" in run.output
    assert 'rewards.py", line 2, in vowels' in run.output.partition("error: ")[2]
