"""Whole runs with a teacher and a judge."""

import os
import signal

import pytest
import torch

from realsys.runs.status import ask_status
from support.cluster import QUIET, Loopback
from support.runs import Run, check_history, train
from support.simulated_cuda import environment
from support.tiny import make_model, make_tokenizer, plain_logprobs, save_model, write_task

REWARDS = """
def vowels(completions, models):
    replies = models["judge"].chat([f"{text} ?" for text in completions], max_new_tokens=3, ignore_eos=True)
    return [sum(map(ord, reply.text)) / 100 for reply in replies]
"""


@torch.no_grad()
def judged(judge, tokenizer, text):
    ids = tokenizer.encode(f"user {text} ? assistant")
    for _ in range(3):
        ids.append(judge(torch.tensor([ids])).logits[0, -1].argmax().item())
    return sum(map(ord, tokenizer.decode(ids[-3:], skip_special_tokens=True))) / 100


def task(folder, model, steps, **settings):
    models = {"teacher": save_model(folder / "teacher", seed=1), "judge": save_model(folder / "judge", seed=2)}
    return write_task(
        folder, model, rewards=REWARDS, models=models, trainer={"steps": steps, "distill": {}}, **settings
    )


def check_scores(run, steps):
    check_history(run, rows=64, group_size=4, max_staleness=2)
    assert not any(line.get("rollouts/failed") for line in run.metrics)
    teacher, judge, tokenizer = make_model(seed=1), make_model(seed=2), make_tokenizer()
    samples = [sample for step in run.samples.values() for sample in step]
    assert len(samples) == steps * 2 * 4
    for sample in samples:
        assert sample["reward"] == pytest.approx(judged(judge, tokenizer, sample["text"]))
        expected = plain_logprobs(teacher, sample["prompt_ids"], sample["output_ids"]).tolist()
        assert sample["per_token"]["teacher_logprobs"] == pytest.approx(expected, abs=1e-4)


def test_killing_a_teacher_and_a_judge_loses_nothing_and_scores_nothing_wrongly(tmp_path, tiny_model):
    def is_scoring():
        return any("in its reward" in line for line in ask_status(run.folder)["waiting"])

    with Run(task(tmp_path, tiny_model, 16)) as run:
        run.reach(1)
        os.kill(run.workers()["teacher/0"]["pid"], signal.SIGSTOP)  # the run stands still, with calls open
        run.wait_until(is_scoring)
        os.kill(run.workers()["judge/0"]["pid"], signal.SIGSTOP)
        run.replace("teacher/0")
        run.wait_until(is_scoring)
        run.replace("judge/0")
        run.finish()
    check_scores(run, 16)
    assert [run.workers()[name]["restarts"] for name in ("teacher/0", "judge/0", "rollout_worker/0")] == [1, 1, 0]


@pytest.mark.slow
def test_under_ray_a_teacher_is_tensor_parallel_and_a_judge_has_a_second_server(tmp_path, tiny_model):
    with Loopback({"env": {}}) as cluster:
        config = task(tmp_path, tiny_model, 12, launcher="ray", ray={"address": cluster.address})
        with Run(config, "models.teacher.tensor_parallel=2", "models.judge.count=2", env=os.environ | QUIET) as run:
            run.reach(1)
            os.kill(run.workers()["judge/0"]["pid"], signal.SIGKILL)
            run.finish()
    check_scores(run, 12)


@pytest.mark.slow
def test_they_share_one_simulated_gpu_with_the_server_and_the_trainer(tmp_path, tiny_model):
    run = train(task(tmp_path, tiny_model, 3, server={"max_running": 8}), env=environment())
    assert "judge in float32 with a context of 128 tokens" in run.output and "shares its GPUs" in run.output
    check_scores(run, 3)
