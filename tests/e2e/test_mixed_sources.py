"""One run of two sources, stopped in the middle and resumed."""

import collections
import signal

from support.runs import Run, lines, train
from support.tiny import REWARDS, write_task

OWN = """
import os

def rows():
    return [{"question": f"b {letter} ?", "worth": 10 + os.getpid() % 7 + n} for n, letter in enumerate("xyz")]

def worth(completions, worth):
    return [each + (-1) ** n for n, each in enumerate(worth)]  # they differ, so the group is trained
"""


def test_each_source_has_its_share_its_reward_and_its_sampling_across_a_resume(tmp_path, tiny_model):
    made = {"path": "rewards.py:rows", "prompt_key": "question", "reward": "rewards.py:worth"}
    made["sampling"] = {"max_new_tokens": 2, "temperature": 0.5}
    data = {"train": {"file": {"path": "train.jsonl", "weight": 3}, "made": made}}
    data["eval"] = {"file": "test.jsonl", "made": "rewards.py:rows"}
    settings = {"trainer": {"steps": 10**6, "batch_size": 4}, "eval": {"limit": 4, "samples": 2, "temperature": 1}}
    config = write_task(
        tmp_path, tiny_model, rewards=REWARDS + OWN, data=data, rollout={"max_staleness": 0}, **settings
    )
    with Run(config) as run:
        run.reach(3)
        run.process.send_signal(signal.SIGTERM)
        run.finish(75)
    steps = run.status["step"] + 4
    run = train(config, f"trainer.steps={steps}")

    trained = [tuple(entry) for line in lines(run.folder / "ledger.jsonl") for entry in line["trained"]]
    assert len(set(trained)) == len(trained)
    assert collections.Counter(source for _, _, source in trained) == {"file": 3 * steps, "made": steps}
    assert [epoch for epoch, _, source in trained if source == "made"] == [step // 3 for step in range(steps)]
    (kept,) = map(lines, (run.folder / "rows").glob("train.made-*"))
    made_rows = [row for _, row, source in trained if source == "made"]
    for line, row in zip(run.metrics[1:], made_rows, strict=True):
        assert (line["sources/file/prompts"], line["sources/made/prompts"]) == (3, 1)
        assert line["sources/made/reward"] == kept[row]["worth"] and line["sources/file/reward"] <= 1
        assert line["sources/made/completions/mean_length"] <= 2
        assert line["sampling/sampling_logp_difference/mean"] < 1e-4
    assert max(line["sources/file/completions/mean_length"] for line in run.metrics[1:]) > 2

    last = run.metrics[-1]
    assert last["eval/made/reward"] == run.metrics[0]["eval/made/reward"] >= 11 and last["eval/made/pass@2"] == 1
    assert last["eval/reward"] == (last["eval/made/reward"] + last["eval/file/reward"]) / 2
    answers = lines(run.folder / "eval" / f"step_{steps}.jsonl")
    assert [answer["source"] for answer in answers] == ["file"] * 8 + ["made"] * 6
    assert f"evaluation at step {steps}: made: reward 1" in run.output
