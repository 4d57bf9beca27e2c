"""Supervised fine-tuning: against TRL's SFTTrainer, which tokens are trained, which rows are refused, and a run."""

import asyncio
import base64
import io
import json

import pytest
import torch
from PIL import Image

from realsys.config import DataConfig, TrainerConfig
from realsys.config.file import load_config
from realsys.data.dataset import Dataset
from realsys.data.demonstrations import Demonstrations
from realsys.data.prompts import Prompts
from realsys.errors import ConfigError
from realsys.models.tokenizer import load_tokenizer
from realsys.rollout.group import run_group
from realsys.rollout.workflows.demonstration import Demonstration
from realsys.runs.preflight import check_inputs
from support.chat import Scripted, merging_tokenizer, tagging_tokenizer
from support.runs import train
from support.serving import save_seeing_model
from support.tiny import make_model, write_task
from support.training import flat, gradient, make_trainer, step

TOOL = {"type": "function", "function": {"name": "add", "description": "Adds.", "parameters": {"type": "object"}}}
CALL = {
    "role": "assistant",
    "content": "",
    "tool_calls": [{"type": "function", "function": {"name": "add", "arguments": {"a": 4}}}],
}


def chat(*texts):
    return [{"role": ("user", "assistant")[at % 2], "content": text} for at, text in enumerate(texts)]


WITH_CALL = [*chat("add"), CALL, {"role": "tool", "content": "42"}, {"role": "assistant", "content": "It is 42."}]
CONVERSATIONS = [chat("Who?", "the sea"), chat("a", "b", "and then?", "these 42"), chat("Who?", "nobody")]
FORMS = {
    "messages": ([{"messages": each} for each in CONVERSATIONS], {}),
    "messages with tools": ([{"messages": WITH_CALL, "tools": json.dumps([TOOL])}], {}),
    "assistant only": ([{"messages": each} for each in CONVERSATIONS], {}),
    "chat completion": ([{"prompt": each[:-1], "completion": each[-1:]} for each in CONVERSATIONS], {}),
    # In the first row a token spans the end of the prompt.
    "text": ([{"prompt": "It is 4", "completion": "2."}, {"prompt": "a", "completion": " b<eos>"}], {"chat": False}),
}


def rows_of(tokenizer, assistant_only=False, folder=None, **data):
    settings = DataConfig(train="", **data)
    return Demonstrations(Prompts(tokenizer, settings, folder), settings, assistant_only)


def episodes_of(rows, row):
    group = asyncio.run(run_group(Demonstration(rows), None, row, [Scripted()], trainer=TrainerConfig(algorithm="sft")))
    assert group.problems == [] and group.report()["oldest"] is None
    return group.episodes


def trained_texts(tokenizer, sequences):
    return [tokenizer.decode([i for i, kept in zip(*each[:2], strict=True) if kept]) for each in sequences]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    model, tokenizer = make_model(spread=0.05), tagging_tokenizer("qwen2_5")
    model.resize_token_embeddings(len(tokenizer), mean_resizing=False)
    model.config.max_position_embeddings = 2048
    for each in (model, tokenizer):
        each.save_pretrained(path := tmp_path_factory.getbasetemp() / "sft_model")
    return str(path)


@pytest.mark.parametrize("form", FORMS)
def test_the_loss_and_the_gradient_match_trl(folder, tmp_path, form):
    import datasets
    import trl

    (rows, data), assistant_only = FORMS[form], form == "assistant only"
    args = {"use_cpu": True, "bf16": False, "report_to": "none", "max_length": None}
    args = trl.SFTConfig(tmp_path, assistant_only_loss=assistant_only, **args)
    theirs = trl.SFTTrainer(folder, args, train_dataset=datasets.Dataset.from_list(rows))
    batch = theirs.data_collator(list(theirs.train_dataset))
    (loss := theirs.compute_loss(theirs.model, batch)).backward()
    expected = flat(each.grad for each in theirs.model.parameters())

    ours = rows_of(load_tokenizer(folder), assistant_only, **data)
    trainer = make_trainer(folder, algorithm="sft", micro_batch_tokens=100)  # whose temperature of 0.7 must not count
    assert step(trainer, [episodes_of(ours, row) for row in rows])["loss"] == pytest.approx(loss.item(), abs=1e-5)
    torch.testing.assert_close(gradient(trainer.policy), expected, atol=1e-5, rtol=0)
    assert expected.abs().max() > 0.01


def test_a_text_prompt_has_the_ids_that_it_has_in_rl():
    rows, row = (
        rows_of(tokenizer := merging_tokenizer(), completion_key="n", template="Say {n}.", system_prompt="Hi"),
        {"n": 0},
    )
    ((sample,),) = (episode.samples for episode in episodes_of(rows, row))
    assert sample.prompt_ids == rows.prompts.encode(row) and tokenizer.decode(sample.output_ids) == "0<end>\n"


def test_only_the_assistant_is_trained_and_a_rewritten_turn_gets_a_sample_of_its_own():
    tokenizer = tagging_tokenizer("qwen2_5")
    (text,) = trained_texts(tokenizer, rows_of(tokenizer, True).encode({"messages": WITH_CALL, "tools": [TOOL]}))
    assert text.startswith("<tool_call>") and text.endswith("</tool_call><|im_end|>\nIt is 42.<|im_end|>\n")
    tokenizer, messages = (
        tagging_tokenizer("qwen3"),
        chat("a", "<think>\nb\n</think>\n\nc", "d", "<think>\ne\n</think>\n\nf"),
    )
    sequences = rows_of(tokenizer, True).encode({"messages": messages})
    assert trained_texts(tokenizer, sequences) == [each["content"] + "<|im_end|>\n" for each in messages[1::2]]


def test_images_are_read_and_their_tokens_are_not_trained(tmp_path):
    Image.new("RGB", (40, 30), "red").save(file := io.BytesIO(), "PNG")
    url = "data:image/png;base64," + base64.b64encode(file.getvalue()).decode()
    tokenizer = load_tokenizer(model := save_seeing_model(tmp_path))
    rows, row = (
        rows_of(tokenizer, folder=model),
        {"messages": chat("<image>a", "b", "<image>c", "d"), "images": [url] * 2},
    )
    (sequence,) = rows.encode(row)
    assert len(sequence.images) == 2 and sequence.ids.count(tokenizer.convert_tokens_to_ids("<image>")) == 8
    assert "image" not in trained_texts(tokenizer, [sequence])[0]
    assert step(make_trainer(model, algorithm="sft"), [episodes_of(rows, row)])["grad_norm"] > 0


def test_exactly_the_rows_over_the_limit_are_too_long(tmp_path):
    lines = [{"messages": chat("a" * (n * 7 % 30 + 1), "the " * (n % 11 + 1))} for n in range(60)]
    (tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, lines)))
    rows = rows_of(tokenizer := merging_tokenizer())
    lengths = [len(tokenizer.apply_chat_template(line["messages"])["input_ids"]) for line in lines]
    for limit in (30, 50, 60, 500):
        expected = [index for index, length in enumerate(lengths) if length > limit]
        assert rows.too_long(Dataset(str(tmp_path / "rows.jsonl")), limit) == expected


def write_sft(folder, model, rows, **settings):
    path = write_task(folder, model, **{"reward": None, "rollout": None, "sampling": None} | settings)
    (folder / "train.jsonl").write_text("\n".join(map(json.dumps, rows)))
    return path


@pytest.mark.parametrize(
    ("row", "words"),
    [
        ({"prompt": "a", "completions": "b"}, "nothing to train: no 'completion'.*did you mean 'completions'"),
        ({"prompt": "a", "completion": " "}, "empty 'completion'"),
        ({"prompt": "a", "completion": {"b": 1}}, "should be text or a list"),
        ({"prompt": "a", "completion": chat("b")}, "no reply of the assistant's"),
        ({"messages": chat("a", "")}, "no reply of the assistant's"),
        ({"messages": [*chat("a"), {"role": "gpt", "content": "b"}]}, "write 'assistant'"),
        ({"prompt": "a", "completion": [*chat("a", "b"), {"role": "critic", "content": "c"}]}, "role"),
        ({"completion": "b"}, "no 'prompt'"),
    ],
)
def test_a_bad_row_is_refused_before_a_worker_starts(tmp_path, tiny_model, row, words):
    path = write_sft(tmp_path, tiny_model, [{"messages": chat("a", "b")}, row], trainer={"algorithm": "sft"})
    with pytest.raises(ConfigError, match=f"line 2 .*{words}"):
        check_inputs(load_config(path))


@pytest.mark.parametrize("override", ["rollout.group_size=4", "rollout.max_staleness=1", "rollout.reject_equal=true"])
def test_settings_of_sampled_groups_are_refused(tmp_path, override):
    with pytest.raises(ConfigError, match=override.partition("=")[0]):
        load_config(write_sft(tmp_path, "model", [], trainer={"algorithm": "sft"}), [override])


def test_a_run_learns_its_rows_and_skips_a_long_one(tmp_path, tiny_model):
    rows = [{"prompt": f"{letter} ?", "completion": "x y <eos>"} for letter in "abcdefgh"]
    rows.append({"prompt": "a ?", "completion": "z " * 200})
    (tmp_path / "own.py").write_text(
        "def loss(logprobs, row, messages, scale):\n"
        "    return -scale * logprobs, {'same': row['completion'].startswith(messages[0]['content'])}\n"
    )
    trainer = {"algorithm": "sft", "steps": 6, "batch_size": 4, "lr": 0.01, "loss": "own.py:loss"}
    run = train(write_sft(tmp_path, tiny_model, rows, trainer=trainer), "trainer.loss.args.scale=1")
    first, last = run.metrics[0], run.metrics[-1]
    assert last["step"] == 6 and last["loss"] < first["loss"] - 1 and last["loss/same"] == 1
    assert "reward" not in last and last["staleness/max"] == 0 and last["completions/tokens"] == 8
    assert "are skipped. Their rows, from 0: 8" in run.output
    assert {line["row"] for lines in run.samples.values() for line in lines} == set(range(8))


@pytest.mark.slow
def test_a_run_on_two_ranks_evaluates_by_its_reward(tmp_path, tiny_model):
    rows = [{"messages": chat(f"{letter} ?", "a e i o u a")} for letter in "abcdefgh"]
    trainer = {"algorithm": "sft", "steps": 10, "batch_size": 4, "lr": 0.01, "assistant_only": True}
    settings = {"reward": "rewards.py:vowels", "sampling": {"max_new_tokens": 6}, "workers": {"model_worker": 2}}
    run = train(write_sft(tmp_path, tiny_model, rows, data={"eval": "test.jsonl"}, trainer=trainer, **settings))
    first, last = run.metrics[0], run.metrics[-1]
    assert first["eval/reward"] < 0.5 and last["eval/reward"] > 0.9 and "reward" not in last
    assert {line["advantage"] for line in run.samples[10]} == {1}
