"""A whole run with a teacher and a judge, in which each is killed while calls to it are open."""

import os
import signal

import pytest
import torch

from realsys.runs.status import ask_status
from support.runs import Run, check_history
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


def test_killing_a_teacher_and_a_judge_loses_nothing_and_scores_nothing_wrongly(tmp_path, tiny_model):
    models = {"teacher": save_model(tmp_path / "teacher", seed=1), "judge": save_model(tmp_path / "judge", seed=2)}
    config = write_task(tmp_path, tiny_model, rewards=REWARDS, models=models, trainer={"steps": 16, "distill": {}})

    def is_scoring():
        return any("in its reward" in line for line in ask_status(run.folder)["waiting"])

    with Run(config) as run:
        run.reach(1)
        os.kill(run.workers()["teacher/0"]["pid"], signal.SIGSTOP)  # the run stands still, with calls open
        run.wait_until(is_scoring)
        os.kill(run.workers()["judge/0"]["pid"], signal.SIGSTOP)
        run.replace("teacher/0")
        run.wait_until(is_scoring)
        run.replace("judge/0")
        run.finish()
    check_history(run, rows=64, group_size=4, max_staleness=2)
    assert [run.workers()[name]["restarts"] for name in ("teacher/0", "judge/0", "rollout_worker/0")] == [1, 1, 0]
    assert not any(line.get("rollouts/failed") for line in run.metrics)
    teacher, judge, tokenizer = make_model(seed=1), make_model(seed=2), make_tokenizer()
    samples = [sample for step in run.samples.values() for sample in step]
    assert len(samples) == 16 * 2 * 4
    for sample in samples:
        assert sample["reward"] == pytest.approx(judged(judge, tokenizer, sample["text"]))
        expected = plain_logprobs(teacher, sample["prompt_ids"], sample["output_ids"]).tolist()
        assert sample["per_token"]["teacher_logprobs"] == pytest.approx(expected, abs=1e-4)
