import json

import pytest

from realsys.cli import main
from realsys.config import DataConfig
from realsys.config.file import load_config
from realsys.data.dataset import Dataset
from realsys.data.prompts import Prompts
from realsys.errors import ConfigError
from realsys.runs.folder.run_folder import RunFolder
from realsys.runs.preflight import check_inputs
from realsys.runs.worker_groups import thread_budgets
from support.tiny import WORDS, make_tokenizer, write_task


@pytest.fixture
def task(tmp_path, tiny_model):
    return write_task(tmp_path, tiny_model)


@pytest.mark.parametrize(
    ("override", "file", "content", "words"),
    [
        ("trainer.stepz=3", None, None, ["stepz", "'steps'"]),
        ("trainer.steps=0", None, None, ["trainer.steps"]),
        ("workers.rollout_workr=2", None, None, ["'rollout_worker'"]),
        ("steps", None, None, ["key=value"]),
        ("data.train=nowhere.jsonl", None, None, ["nowhere.jsonl"]),
        ("model=./nowhere", None, None, ["no folder", "nowhere"]),
        ("data.prompt_key=promt", None, None, ["line 1", "'prompt'"]),
        ("reward=no_such_module:f", None, None, ["no_such_module"]),
        ("workers.mine.class=nowhere.py:Mine", None, None, ["workers.mine.class", "nowhere.py"]),
        ("rollout.group_size=1", None, None, ["rollout.group_size", "no learning signal"]),
        ("ray.address=local", None, None, ["ray.address", "launcher: ray"]),
        ("workers.rollout_worker.resources.sandbox=1", None, None, ["rollout_worker.resources", "launcher: ray"]),
        ("network.interface=auto", None, None, ["launcher: ray"]),
        ("seed=0", "task.yaml", "modle: x\ndata: {train: a}\nreward: a:b", ["modle", "'model'"]),
        ("seed=0", "task.yaml", "seed: 1\nseed: 2", ["line 2", "twice"]),
        ("seed=0", "train.jsonl", "", ["train.jsonl", "no rows"]),
        ("seed=0", "train.jsonl", '{"prompt": "a"}\n\n{"prompt": "b"', ["train.jsonl, line 3", "not JSON"]),
        ("seed=0", "train.jsonl", '{"prompt": 4}', ["line 1", "text or a list"]),
        ("seed=0", "train.jsonl", '{"prompt": [{"role": "user"}]}', ["line 1", "content"]),
        ("seed=0", "rewards.py", "import absent_package", ["rewards.py", "absent_package"]),
        ("seed=0", "rewards.py", "def vowels(:", ["SyntaxError"]),
        ("seed=0", "rewards.py", "def vowel(): pass", ["'vowel'"]),
        ("seed=0", "rewards.py", "def vowels(completions, answer): pass", ["line 1", "'answer'", "vowels"]),
    ],
)
def test_bad_input_gets_one_message_before_anything_starts(task, capsys, override, file, content, words):
    if file:
        (task.parent / file).write_text(content)
    assert main(["train", str(task), override]) == 2
    message = capsys.readouterr().err
    assert message.startswith("error: ")
    assert all(word in message for word in words), message
    assert not (task.parent / "run").exists()


def test_a_dry_run_prints_the_config_and_writes_nothing(task, capsys):
    assert main(["train", str(task), "--dry-run", "trainer.lr=1e-7"]) == 0
    assert "lr: 1.0e-07" in capsys.readouterr().out
    assert not (task.parent / "run").exists()


def test_a_dry_run_imports_the_user_s_workers(task, capsys):
    (task.parent / "mine.py").write_text("import absent_package")
    assert main(["train", str(task), "--dry-run", f"workers.mine.class={task.parent}/mine.py:Mine"]) == 2
    assert "absent_package" in capsys.readouterr().err


@pytest.mark.parametrize("url", ["redis://me:hunter2@head", "unix://:hunter2@/tmp/s", "rediss://head?password=hunter2"])
def test_a_name_store_s_password_is_not_written_down(task, url):
    run = load_config(task, [f"name_store={url}"])
    RunFolder(run.run_dir).begin(run, {})
    assert "hunter2" not in (task.parent / "run" / "config.yaml").read_text()


def test_a_folder_with_someone_elses_files_is_left_alone(task, capsys):
    (task.parent / "run" / "final").mkdir(parents=True)
    assert main(["train", str(task), "--fresh"]) == 2
    assert "not a run's folder" in capsys.readouterr().err


def test_paths_are_relative_to_the_file_and_overrides_to_the_working_directory(task, tmp_path_factory, monkeypatch):
    monkeypatch.chdir(elsewhere := tmp_path_factory.mktemp("cwd"))
    config = load_config(task, ["data.eval=held.jsonl"])
    assert (config.data.train, config.data.eval) == (f"{task.parent}/train.jsonl", f"{elsewhere}/held.jsonl")
    assert config.reward[0].path == f"{task.parent}/rewards.py:vowels"


def test_a_dataset_as_people_save_it_reads_like_a_clean_one(tmp_path):
    rows = [json.dumps({"prompt": text}, ensure_ascii=False) for text in ("é", "a\u2028b")]
    (tmp_path / "clean").write_bytes("".join(row + "\n" for row in rows).encode())
    (tmp_path / "windows").write_bytes("\r\n\r\n".join(rows).encode("utf-8-sig"))
    clean, windows = Dataset(str(tmp_path / "clean")), Dataset(str(tmp_path / "windows"))
    assert [windows[0], windows[1], len(windows), windows.digest] == [clean[0], clean[1], 2, clean.digest]


def test_text_and_chat_prompts_give_the_same_tokens():
    def words(prompt, **settings):
        return [
            WORDS[token]
            for token in Prompts(make_tokenizer(), DataConfig(train="", **settings)).encode({"prompt": prompt})
        ]

    assert words("a b") == words([{"role": "user", "content": "a b"}]) == ["user", "a", "b", "assistant"]
    assert words("a b", chat=False) == ["a", "b"]


def test_long_prompts_are_found_and_one_that_the_template_refuses_is_named(tmp_path):
    prompts, path = Prompts(make_tokenizer(), DataConfig(train="")), tmp_path / "rows.jsonl"
    path.write_text("".join(json.dumps({"prompt": "a " * length}) + "\n" for length in (1, 38, 39, 500)))
    assert prompts.too_long(Dataset(str(path)), 40) == [2, 3]
    path.write_text(json.dumps({"prompt": [{"role": "robot", "content": "a"}]}))
    with pytest.raises(ConfigError, match=r"line 1.*odd role"):
        prompts.too_long(Dataset(str(path)), 40)


def test_workers_that_run_side_by_side_share_the_cores(task):
    beside, in_turn = (load_config(task, [f"rollout.max_staleness={n}", "workers.generation_server=2"]) for n in (1, 0))
    assert thread_budgets(beside, 8) == {"model_worker": 4, "generation_server": 2}
    assert thread_budgets(in_turn, 8) == {"model_worker": 8, "generation_server": 4}


@pytest.mark.parametrize("args", ["tools: 'FILE:add'", "environment: 'FILE:Game'"])
def test_a_misspelt_prompt_key_is_refused_where_no_reset_could_give_the_prompt(task, args):
    (file := task.parent / "game.py").write_text(
        'def add():\n    """Add."""\n\nclass Game:\n    def step(self, text): ...\n'
    )
    workflow = f"workflow={{path: multi_turn, args: {{{args.replace('FILE', str(file))}}}}}"
    with pytest.raises(ConfigError, match=r"line 1 .* has no 'promt' for data\.prompt_key.*did you mean 'prompt'"):
        check_inputs(load_config(task, [workflow, "data.prompt_key=promt"]))
