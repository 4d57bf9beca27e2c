"""Whole runs that branch from another, keep their best model, start from an adapter, or are profiled."""

import json
import shutil

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file

from realsys.cli import main
from realsys.runs.folder.best import best_record
from support.run_folders import contents, unpack_format_1
from support.runs import Run, lines, train
from support.tiny import plain_logprobs, write_task

# The sampler's rounding depends on which sequences share a pass, so each is decoded alone.
REPEATABLE = {"rollout": {"max_staleness": 0}, "server": {"max_running": 1}}
TASKS = """
import os, time

def rows():  # others at each call
    return [{{"prompt": " ".join(os.urandom(2).hex())}} for _ in range(16)]

def peaking(completions, trainer_state, **columns):
    step = trainer_state.global_step
    while step == {peak} and not os.path.exists(f"{folder}/run/rollouts/step_{{step + 1}}.jsonl"):
        time.sleep(0.05)  # until the trainer has made the next step
    while step > {peak} and os.path.exists("{folder}/hold"):
        time.sleep(0.05)
    return [-abs(step - {peak})] * len(completions)
"""


def branch(config, folder, checkpoint, *overrides):
    with Run(config, f"run_dir={folder}", f"branch_from={checkpoint}", *overrides) as run:
        run.folder = folder
        return run.finish()


def assert_same_bits(path, other):
    torch.testing.assert_close(load_file(path), load_file(other), atol=0, rtol=0)


def write_peaking_task(folder, model, peak, **settings):
    """Every step is evaluated and checkpointed, and the evaluation of step `peak` is the best."""
    (folder / "tasks.py").write_text(TASKS.format(peak=peak, folder=str(folder)))
    data = {"train": "tasks.py:rows", "eval": {"mine": {"path": "test.jsonl", "reward": "tasks.py:peaking"}}}
    settings = {"checkpoint": {"every": 1, "keep": 9, "best": "eval/mine/reward"}} | settings
    return write_task(folder, model, data=data, eval={"every": 1, "limit": 1}, **settings)


@pytest.fixture(scope="module")
def parent(tmp_path_factory, tiny_model):
    folder, trainer = tmp_path_factory.mktemp("parent"), {"kl_coef": 0.1, "lr_schedule": "linear"}
    return train(write_peaking_task(folder, tiny_model, 1, trainer=trainer, profile={"steps": [3]}, **REPEATABLE))


def test_best_has_the_evaluated_weights_though_the_trainer_was_a_step_ahead(parent):
    best = parent.folder / "best"
    assert best_record(best).items() >= {"step": 1, "metric": "eval/mine/reward", "value": 0}.items()
    assert_same_bits(best / "model.safetensors", parent.folder / "checkpoints/step_1/model.safetensors")
    assert contents(best).keys() == contents(parent.folder / "final").keys() - {"trainer/optimizer.safetensors"}
    assert list(parent.folder.glob("*best*")) == [best] and "was 0, at step 1" in parent.output


def test_only_the_listed_step_is_traced_and_its_phases_are_named(parent):
    traces = {path.name: json.loads(path.read_text()) for path in (parent.folder / "logs/profiles").iterdir()}
    names = {file: {event["name"] for event in trace["traceEvents"]} for file, trace in traces.items()}
    assert names.keys() == {"step_3_rank_0.json", "step_3_server_0.json"}
    assert all({"step 3", "aten::embedding"} <= each for each in names.values())
    assert {"fetch", "passes without gradient", "forward and backward", "optimizer"} <= names["step_3_rank_0.json"]


def test_a_branch_with_unchanged_settings_gives_what_its_parent_gave(parent, tmp_path):
    before = contents(parent.folder)
    run = branch(parent.folder.with_name("task.yaml"), tmp_path, parent.folder / "checkpoints/step_2")
    assert contents(parent.folder) == before and "changed since" not in run.output
    for name in ("final/model.safetensors", "final/trainer/optimizer.safetensors"):
        assert_same_bits(run.folder / name, parent.folder / name)
    assert lines(run.folder / "ledger.jsonl") == lines(parent.folder / "ledger.jsonl")
    assert run.metrics[:3] == parent.metrics[:3] and best_record(run.folder / "best")["step"] == 3
    assert [line["kl"] for line in run.metrics[1:]] == [line["kl"] for line in parent.metrics[1:]]


@pytest.mark.slow
@pytest.mark.parametrize("lora", [None, {"merge": "final"}, {"merge": "always"}], ids=str)
def test_best_on_two_ranks_goes_back_with_a_rollback(tmp_path, tiny_model, lora):
    checkpoint = {"every": 3, "best": "eval/mine/reward"}
    settings = {"trainer": {"steps": 7, "lora": lora}, "workers": {"model_worker": 2}, "checkpoint": checkpoint}
    (tmp_path / "hold").touch()
    with Run(write_peaking_task(tmp_path, tiny_model, 4, **settings), "profile.steps=4") as run:
        run.reach(4)
        run.replace("model_worker/1")
        (tmp_path / "hold").unlink()
        run.finish()
    assert len(list(run.folder.glob("logs/profiles/step_4_rank_[01].json"))) == 2
    best = run.folder / "best"
    assert best_record(run.folder / "undone/best_step_4") and best_record(best)["step"] == 4
    assert main(["eval", str(best), "--output", str(tmp_path / "again"), "--limit=1"]) == 0
    assert lines(tmp_path / "again")[0]["text"] == lines(run.folder / "eval/step_4.jsonl")[0]["text"]
    if lora:
        merged = peft.AutoPeftModelForCausalLM.from_pretrained(best / "adapter").merge_and_unload()
        torch.testing.assert_close(type(merged).from_pretrained(best).state_dict(), merged.state_dict())


@pytest.mark.slow
@pytest.mark.parametrize("lora, ranks", [(True, 1), (True, 2), (False, 2)])
def test_a_run_and_an_evaluation_start_from_peft_s_adapter(tmp_path, tiny_model, lora, ranks):
    settings = peft.LoraConfig(r=4, target_modules=["q_proj", "up_proj"], init_lora_weights=False, lora_dropout=0.1)
    theirs = peft.get_peft_model(transformers.AutoModelForCausalLM.from_pretrained(tiny_model), settings).eval()
    theirs.save_pretrained(tmp_path / "peft")
    trainer, data = {"lora": lora, "kl_coef": 0.1, "steps": 2}, {"eval": "test.jsonl"}
    config = write_task(tmp_path, "peft", trainer=trainer, data=data, workers={"model_worker": ranks})
    assert main(["eval", str(config), "--output", str(tmp_path / "answers")]) == 0
    run = train(config)
    assert lines(tmp_path / "answers") == lines(run.folder / "eval/step_0.jsonl")
    for sample in run.samples[1]:
        expected = plain_logprobs(theirs, sample["prompt_ids"], sample["output_ids"]).tolist()
        assert sample["logprobs"] == pytest.approx(expected, abs=1e-4)
    assert run.metrics[1]["kl"] < 1e-9 < run.metrics[2]["kl"]
    train(config, "trainer.steps=3")
    assert lines(run.folder / "changes.jsonl") == [{"after_step": 2, "changes": ["trainer.steps: 2 -> 3"]}]
    if lora:
        saved = peft.PeftConfig.from_pretrained(run.folder / "final/adapter")
        assert (saved.r, saved.lora_alpha, saved.base_model_name_or_path) == (4, 8, tiny_model)


@pytest.mark.slow
def test_a_metric_that_the_first_evaluation_lacks_ends_the_run(tmp_path, tiny_model):
    run = train(write_peaking_task(tmp_path, tiny_model, 0), "checkpoint.best=eval/mine/rewards/peeking/mean", code=1)
    assert "did you mean 'eval/mine/rewards/peaking/mean'?" in run.output


@pytest.mark.slow
def test_a_branch_from_format_1_trains_on_two_ranks_and_goes_on_without_its_parent(tmp_path):
    parent = unpack_format_1(tmp_path)
    arguments = parent.with_name("task.yaml"), tmp_path / "branch", parent / "checkpoints/step_2"
    run = branch(*arguments, "workers.model_worker=2", "trainer.steps=3")
    assert "workers.model_worker.count: 1 -> 2" in run.output
    shutil.rmtree(parent)
    run = branch(*arguments, "trainer.steps=4")
    assert [line["step"] for line in run.metrics] == [1, 2, 3, 4]
    assert load_file(run.folder / "final/trainer/optimizer.safetensors")["model.norm.weight/step"] == 4


@pytest.mark.slow
def test_a_branch_from_a_lora_final_that_has_left_its_run_goes_on_as_the_run_does(tmp_path, tiny_model):
    config = write_task(tmp_path, tiny_model, trainer={"lora": True}, **REPEATABLE)
    copy = shutil.copytree(train(config).folder / "final", tmp_path / "elsewhere")
    run, extended = branch(config, tmp_path / "branch", copy, "trainer.steps=6"), train(config, "trainer.steps=6")
    assert_same_bits(run.folder / "final/model.safetensors", extended.folder / "final/model.safetensors")
    assert [line["step"] for line in run.metrics] == [3, 4, 5, 6]
