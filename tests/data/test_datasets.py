import contextlib
import csv
import datetime
import decimal
import hashlib
import io
import json
import os
import subprocess
import sys
from pathlib import Path

import pyarrow
import pyarrow.parquet
import pytest

from realsys.chat.template import ChatTemplate
from realsys.config import DataConfig, RunConfig
from realsys.config.file import load_config
from realsys.data.checks import check_columns
from realsys.data.dataset import Dataset
from realsys.data.prompts import Prompts
from realsys.data.sources import open_source
from realsys.data.templates import templated_prompt
from realsys.errors import ConfigError
from realsys.runs.preflight import check_inputs
from support.tiny import WORDS, make_tokenizer

ROWS = [{"prompt": 'a, "b";\né', "id": "007"}, {"prompt": "c", "id": ""}]


def table(delimiter=",", rows=ROWS):
    writer = csv.DictWriter(text := io.StringIO(), rows[0], delimiter=delimiter, lineterminator="\n")
    writer.writeheader()
    writer.writerows(rows)
    return text.getvalue()


def lines(rows):
    return "".join(json.dumps(row) + "\n" for row in rows)


def parquet(rows):
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), file := io.BytesIO(), row_group_size=1)
    return file.getvalue()


@pytest.fixture
def saved(tmp_path):
    def save(name, content):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return Dataset(str(tmp_path / name))

    return save


def rows_of(dataset):
    return [dataset[index] for index in range(len(dataset))]


FILES = {
    "a.json": "\ufeff" + json.dumps(ROWS, indent=2),
    "lines.json": lines(ROWS),
    "lines.csv": lines(ROWS),
    "lines.parquet": lines(ROWS),
    "a.PARQUET": parquet(ROWS),
    "a.csv": table(),
    "a.tsv": table("\t"),
    "tabs.csv": table("\t"),
    "EXCEL.CSV": "\ufeff" + table(";").replace("\n", "\r\n") + ";\r\n;\r\n\r\n",
    "stated.csv": "sep=|\n" + table("|"),
    "padded.csv": ',,\n prompt ,id,\n"a, ""b"";\né",007,\n\nc,,',
    "typed.csv": 'prompt, id\n"a, ""b"";\né", 007\nc, \n',
}


@pytest.mark.parametrize("name", FILES)
def test_every_format_gives_the_same_rows(saved, name):
    assert rows_of(saved(name, FILES[name])) == ROWS


def test_a_digest_follows_the_rows_and_that_of_json_lines_is_of_their_text(saved):
    assert saved("a.txt", "\n" + lines(ROWS)).digest == hashlib.sha256(lines(ROWS).encode()).hexdigest()
    assert saved("a.csv", table()).digest == saved("b.csv", FILES["EXCEL.CSV"]).digest
    assert saved("a.csv", table()).digest != saved("b.csv", table(rows=ROWS[::-1])).digest
    assert saved("a.parquet", parquet(ROWS)).digest != saved("b.parquet", parquet(ROWS[::-1])).digest


def test_a_header_with_two_delimiters_is_settled_by_its_rows(saved):
    assert rows_of(saved("a.csv", "prompt;cost, net\na;1\n")) == [{"prompt": "a", "cost, net": "1"}]


def test_parquet_keeps_its_types(saved):
    row = {"prompt": "a", "n": 2**60 + 1, "deep": {"x": [1, None]}, "raw": b"\xff", "day": datetime.date(2020, 1, 2)}
    rows = [row | {"price": decimal.Decimal("1.10")}, dict.fromkeys([*row, "price"])]
    assert rows_of(saved("a.parquet", parquet(rows))) == rows


@pytest.mark.parametrize(
    ("name", "content", "words"),
    [
        ("a.parquet", b"", "a.parquet has no rows"),
        ("a.csv", "prompt,id\n", "a.csv has no rows"),
        ("a.json", "[]", "a.json has no rows"),
        ("a.parquet", parquet(ROWS)[:-9], "a.parquet is not a whole Parquet"),
        ("a.parquet", parquet([*ROWS, {"prompt": None}]), "a.parquet, row 2 has no 'prompt'"),
        ("a.json", '[{"prompt": "a"}, 3]', "a.json, row 1 is not a JSON object"),
        ("a.json", '[{"prompt": "a"},\n?]', "line 2"),
        ("a.json", json.dumps({"data": ROWS}, indent=1), "array of objects"),
        ("a.csv", 'prompt,id\n"a\nb",1\nc, d,2\n', r"line 4 \(row 1\) has 3 cells"),
        ("a.csv", 'prompt,id\na,1\n"b,2\nc,3\n', "line 3: a quote"),
        ("a.csv", "prompt,id,id\na,1,2\n", "two columns are called 'id'"),
        ("a.csv", "prompt;a,b\nc;d,e\n", "sep=;"),
        ("a.csv", "PROMPT\na\n", "did you mean 'PROMPT'"),
        ("a.csv", table().encode("cp1252"), "not UTF-8"),
        ("a.csv", table().encode("utf-16-le"), "not UTF-8"),
        ("a.csv", table(rows=[{"prompt": str([{"role": "user", "content": "a"}])}]), "chat messages in a cell"),
        ("a.jsonl", lines([{"messages": [{"role": "assistant", "content": "a"}]}]), "end with the assistant's"),
        ("a.jsonl", '{"prompt": "a"}\n' + "{}\n" * 7, r"(?s)7 of the 8 rows.*line 2 .*line 6 .*and 2 more"),
    ],
    ids=lambda value: value if isinstance(value, str) and len(value) < 40 else "",
)
def test_unusable_data_gives_clear_errors(saved, name, content, words):
    with pytest.raises(ConfigError, match=words):
        check_columns(saved(name, content), DataConfig(train=""), [], own_workflows=False)


@pytest.mark.parametrize(("start", "size"), [(b"[", 1 << 30), (b"{", 8 << 30), (b"PAR1", 8 << 30)])
def test_a_file_past_its_limit_is_refused_unread(tmp_path, start, size):
    (path := tmp_path / "large").write_bytes(start + b" " * (1 << 17))
    os.truncate(path, size + 1)
    with pytest.raises(ConfigError, match=f"over {size >> 30} GiB"):
        Dataset(str(path))


@pytest.mark.parametrize(
    ("role", "fault"),
    [
        *((role, "write 'user'") for role in ("User", "user ", "usr", "human")),
        ("assitant", "write 'assistant'"),
        ("critic", "does not show"),
        ("ipython", None),
    ],
)
def test_a_role_is_refused_if_it_is_misspelt_or_the_template_drops_it(saved, role, fault):
    tokenizer = make_tokenizer()
    tokenizer.chat_template = "{% for m in messages if m.role in ['user', 'ipython'] %}{{ m.content }}{% endfor %}"
    dataset = saved("a", lines([{"prompt": [{"role": role, "content": "a"}]}]))
    with pytest.raises(ConfigError, match=f"line 1.*{fault}") if fault else contextlib.nullcontext():
        assert check_columns(dataset, DataConfig(train=""), [], False, ChatTemplate(tokenizer).traits.drops_role)


def words(row, **settings):
    return " ".join(WORDS[token] for token in Prompts(make_tokenizer(), DataConfig(train="", **settings)).encode(row))


def test_text_and_chat_in_json_lines_and_parquet_give_the_same_tokens(saved):
    chat, parts = [{"role": "user", "content": "a b"}], [{"type": "text", "text": "a b", "image": None}]
    rows = [{"prompt": "a b"}, {"prompt": chat}, {"messages": chat}, {"prompt": [chat[0] | {"content": parts}]}]
    for row in rows:
        assert words(saved("a", lines([row]))[0]) == words(saved("b", parquet([row]))[0]) == "user a b assistant"


def test_a_system_prompt_and_a_template_go_around_text_and_chat():
    settings = {"system_prompt": "s", "template": "{prompt} {more.letter} ?"}
    row, said = {"more": {"letter": "z"}}, {"role": "user", "content": "a"}
    assert words(row | {"prompt": "a"}, **settings) == "system s user a z ? assistant"
    assert words(row | {"prompt": "a"}, **settings, chat=False) == "s a z ?"
    row["prompt"] = [{"role": "system", "content": "o"}, said, {"role": "assistant", "content": "b"}, said]
    assert words(row, **settings) == "system o user a assistant b user a z ? assistant"
    assert said["content"] == "a"


def test_a_template_leaves_latex_and_json_alone():
    kept = r' \boxed{} \boxed{answer} \frac{a}{b} x^{n} x_{i} {"a": {"b": 1}} {1, 2}'
    row = {"question": "{answer}", "answer": 4}
    assert (
        templated_prompt(row, DataConfig(train="", template="{question}" + kept + " {{a}}"))
        == "{answer}" + kept + " {a}"
    )
    with pytest.raises(ValueError, match="did you mean 'question'"):
        templated_prompt(row, DataConfig(train="", template="{qestion}"))


def test_prompt_and_reward_are_optional_only_with_a_workflow(saved, tiny_model):
    dataset = saved("a.jsonl", lines([{"seed": 1}, {"prompt": "a " * 50}]))
    config = {"model": tiny_model, "data": {"train": dataset.path}}
    assert (
        check_inputs(load_config(config | {"workflow": {"path": "agent", "args": {"command": "true"}}})).rows["train"]
        == 2
    )
    prompts = Prompts(make_tokenizer(), DataConfig(train=""))
    assert (prompts.prompt(dataset[0]), prompts.too_long(dataset, 20)) == (None, [1])
    with pytest.raises(ConfigError, match="has no 'prompt'"):
        check_inputs(load_config(config | {"reward": {"path": "regex", "args": {"pattern": "a"}}}))


def test_a_mistyped_file_is_not_taken_for_a_hub_name(tmp_path, monkeypatch):
    (tmp_path / "data").mkdir()
    (tmp_path / "cwd" / "openai").mkdir(parents=True)
    monkeypatch.chdir(tmp_path / "cwd")

    def train(name):
        (tmp_path / "c.yaml").write_text(json.dumps({"model": "m", "reward": "math", "data": {"train": name}}))
        return load_config(tmp_path / "c.yaml").data.train

    assert [train("openai/gsm8k"), train("a/b-v1.5")] == ["openai/gsm8k", "a/b-v1.5"]
    for name in ("dta/train.JSONL", "data/trian", "train"):
        with pytest.raises(ConfigError, match=f"{tmp_path / name} can't be read: no such file"):
            Dataset(train(name))


def test_the_files_of_workflows_and_algorithms_are_relative_to_the_config(tmp_path):
    (tmp_path / "c.yaml").write_text(
        "{model: m, data: {train: t}, rollout: {should_accept: 'a.py:f'}, workflow: 'a.py:f', workflows: "
        "{x: 'a.py:f', y: {path: 'a.py:f', args: {tools: ['a.py:f'], environment: 'a.py:f', agent: 'a.py:f'}}}, "
        "trainer: {advantage: 'a.py:f', loss: 'a.py:f'}}"
    )
    assert json.dumps(load_config(tmp_path / "c.yaml").plain()).count(f'"{tmp_path}/a.py:f"') == 9


def test_a_template_survives_yaml():
    config = {"model": "m", "reward": "math", "data": {"train": "t"}}
    assert load_config(config, [r"data.template={q}: \boxed{} #1"]).data.template == r"{q}: \boxed{} #1"
    with pytest.raises(ConfigError, match="single quotes"):
        load_config(config, [r'data.template="{q} \boxed{}"'])


def hub_layout(folder):
    """As openai/gsm8k is laid out."""
    (folder / "main").mkdir(parents=True)
    for split in ("train", "test"):
        (folder / "main" / f"{split}.parquet").write_bytes(parquet([{"question": split, "answer": "#### 7"}]))
    files = [{"split": split, "path": f"main/{split}*"} for split in ("train", "test")]
    (folder / "README.md").write_text(
        f"---\nconfigs: {json.dumps([{'config_name': 'main', 'data_files': files}])}\n---\n"
    )
    return str(folder)


def test_a_folder_loads_through_datasets_with_subset_and_splits(tmp_path, monkeypatch):
    import datasets

    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)  # or datasets would report the load to Hugging Face
    folder = hub_layout(tmp_path / "sums")
    run = RunConfig(model="m", reward="exact_match", data={"train": folder, "eval": folder, "subset": "main"})
    assert [open_source(each, {})[0]["question"] for each in run.sources] == ["train", "test"]
    with pytest.raises(ConfigError, match=r"tset.*'test'"):
        Dataset(folder, "main", "tset")

    rows = [{"prompt": "a", "info": {"x": 1}}, {"prompt": "b", "info": {"y": ["z"]}}]
    features = datasets.Features(prompt=datasets.Value("string"), info=datasets.Json())
    datasets.DatasetDict(train=datasets.Dataset.from_list(rows, features)).save_to_disk(tmp_path / "saved")
    assert rows_of(Dataset(str(tmp_path / "saved"))) == rows


@pytest.mark.slow
def test_the_gsm8k_example_reads_from_a_hub_without_torch(tmp_path, tiny_model):
    from support.hub import serving

    script = f"""
import sys, datasets
datasets.config.USE_PARQUET_EXPORT = False  # it would ask a second host
from realsys.data.dataset import Dataset
from realsys.data.sources import open_source
from realsys.data.prompts import Prompts
from transformers import PreTrainedTokenizerFast
from realsys.config.file import load_config
run = load_config({str(Path(__file__).parents[2] / "examples" / "gsm8k.yaml")!r})
data = [open_source(each, {{}}) for each in run.sources]
prompts = Prompts(PreTrainedTokenizerFast.from_pretrained({tiny_model!r}), run.data, {tiny_model!r})
print([prompts.prompt(each[0]).split()[0] for each in data], "torch" in sys.modules)
Dataset("openai/gsm9k")
"""
    with serving("openai/gsm8k", Path(hub_layout(tmp_path / "hub"))) as url:
        env = {"HF_ENDPOINT": url, "HF_HOME": str(tmp_path / "home"), "HF_UPDATE_DOWNLOAD_COUNTS": "0"}
        done = subprocess.run([sys.executable, "-c", script], env=env, capture_output=True, text=True, timeout=200)
    assert done.stdout == "['train', 'test'] False\n", done.stderr
    assert "openai/gsm9k is no file here, and the hub did not supply it" in done.stderr
    assert "or give a local path. If it is private or gated, run `hf auth login`" in done.stderr
