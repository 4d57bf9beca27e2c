"""What comes before a run: --help, init and --dry-run."""

import json
import shlex
import subprocess
import sys

import pytest
import torch
import transformers
import yaml

from realsys.cli import COMMANDS, main
from realsys.config.file import load_config
from realsys.config.training import LoraConfig, TrainerConfig
from realsys.launch.hardware import Memory
from realsys.memory.estimate import trainer_state
from realsys.memory.workload import run_workload
from realsys.models.outline import outline
from realsys.runs import device_survey
from realsys.training.optimizer import Optimizer
from realsys.training.policy import Policy
from support.runs import lines
from support.tiny import save_model, write_task

SEVEN_B = {"hidden_size": 4096, "intermediate_size": 11008, "num_hidden_layers": 32, "vocab_size": 32000}


def dry_run(capsys, config, *overrides):
    assert main(["train", str(config), "--dry-run", *overrides]) == 0
    return capsys.readouterr().out


@pytest.mark.parametrize("name", COMMANDS)
def test_each_command_s_help_has_an_example_that_it_accepts(name, capsys, monkeypatch):
    with pytest.raises(SystemExit, match="0"):
        main([name, "--help"])
    examples = [shlex.split(line) for line in capsys.readouterr().out.partition("example:\n")[2].splitlines()]
    monkeypatch.setattr(COMMANDS[name], "run", lambda args: 42)
    assert examples and all(line[:2] == ["realsys", name] and main(line[1:]) == 42 for line in examples)


def test_init_writes_a_task_and_overwrites_nothing(tmp_path, tiny_model, capsys):
    folder = tmp_path / "my task"
    assert main(["init", str(folder)]) == 0
    assert shlex.split(capsys.readouterr().out.splitlines()[-3]) == ["realsys", "train", str(folder / "run.yaml")]
    assert "320 rows are in order" in dry_run(capsys, folder / "run.yaml", f"model={tiny_model}")
    assert main(["train", str(folder)]) == main(["eval", str(folder)]) == main(["top", str(folder / "run.yaml")]) == 2
    messages = capsys.readouterr().err
    assert messages.count(f"did you mean {folder}/run.yaml?") == 2 and f"{folder}/runs/first" in messages
    exec((folder / "rewards.py").read_text(), names := {})
    assert names["correct"](["1 + 2 = 3", "3 is", "4", ""], [3] * 4, ["stop", "length"] * 2) == [1, 0.2, 0.2, 0]
    (folder / "run.yaml").unlink()
    (folder / "rewards.py").write_text("mine")
    assert main(["init", str(folder)]) == 2
    assert (folder / "rewards.py").read_text() == "mine" and not (folder / "run.yaml").exists()


@pytest.mark.slow
def test_what_init_writes_trains(tmp_path):
    main(["init", str(tmp_path)])
    subprocess.run([sys.executable, "-m", "realsys", "train", tmp_path / "run.yaml", "trainer.steps=2"], check=True)
    assert [line["step"] for line in lines(tmp_path / "runs" / "first" / "metrics.jsonl")] == [0, 1, 2]


def test_a_dry_run_gives_the_config_back_and_shows_the_first_prompt_without_reading_weights(tmp_path, capsys):
    config = write_task(tmp_path, save_model(tmp_path / "model"), data={"system_prompt": "x y"})
    (tmp_path / "model" / "model.safetensors").write_bytes(b"no weights")
    shown = dry_run(capsys, config)
    assert load_config(yaml.safe_load(shown)) == load_config(config)
    assert "(8 tokens):\n#   | system x y user a a ? assistant\n" in shown
    assert "will be skipped" in dry_run(capsys, config, "data.max_prompt_tokens=7")
    (tmp_path / "tools.py").write_text('def tool() -> int:\n    """Say z z z now."""')
    assert "z z z" in dry_run(
        capsys, config, f"workflow={{path: multi_turn, args: {{tools: '{tmp_path}/tools.py:tool'}}}}"
    )
    assert main(["train", str(config), "--dry-run", "trainer.lora.target_modules=q_prj"]) == 2
    assert "did you mean 'q_proj'" in capsys.readouterr().err


def test_a_dry_run_shows_each_worker_s_gpus_and_what_would_make_the_model_fit(tmp_path, capsys, monkeypatch):
    config = write_task(tmp_path, save_model(tmp_path / "model"), dtype="bfloat16", sampling={"max_new_tokens": 1024})
    transformers.LlamaConfig(**SEVEN_B).save_pretrained(tmp_path / "model")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "4,5,6,7")
    monkeypatch.setattr(device_survey, "survey_by_id", lambda ids: dict.fromkeys(ids, Memory(80e9, 80e9, True)))
    monkeypatch.setattr(device_survey, "host_memory", lambda: Memory(1e12, 1e12, False))
    assert main(["train", str(config), "--dry-run", "server.tensor_parallel=2"]) == 2
    shown, refusal = capsys.readouterr()
    words = " ".join(shown.split())
    assert "generation_server GPU 4,5 #" in words and "model_worker GPU 6 #" in words and "1 GPU is left" in words
    assert "6,738 million parameters" in refusal  # Llama 2's
    assert "GPU 6: " in refusal and "GPU 4" not in refusal and "makes it fit:\n  trainer.lora=true\n" in refusal
    assert dry_run(capsys, config, "server.tensor_parallel=2", "trainer.lora=true").endswith("are in order.\n")
    assert dry_run(capsys, config, "workers.model_worker=3").endswith("are in order.\n")


@pytest.mark.parametrize(("dtype", "lora"), [("float32", None), ("bfloat16", None), ("bfloat16", LoraConfig(rank=4))])
def test_the_estimate_of_the_trainer_s_state_is_what_a_trainer_holds(tmp_path, tiny_model, dtype, lora):
    policy = Policy(tiny_model, getattr(torch, dtype), torch.device("cpu"), TrainerConfig(lora=lora))
    (optimizer := Optimizer(policy, 1e-3, TrainerConfig())).update(1)
    held = {*policy.model.parameters(), *policy.master.parameters(), *(each.grad for each in policy.trained.values())}
    size = sum(each.nbytes for each in (*held, *optimizer.state().values()) if each.dim())
    run = load_config(write_task(tmp_path, tiny_model, dtype=dtype, trainer={"lora": lora and {"rank": 4}}))
    assert sum(trainer_state(run_workload(run, outline(tiny_model), dtype, 4), on_gpu=False).values()) == size


def test_a_mistake_is_named_before_anything_slow_is_imported(tmp_path, tiny_model):
    script = """
import json, sys
from realsys.cli import main

sys.modules["wandb"] = None  # as if it were not installed
codes = [main(["train", sys.argv[1], mistake]) for mistake in sys.argv[2:]]
print(json.dumps([codes, [name for name in ("torch", "transformers", "ray", "datasets") if name in sys.modules]]))
"""
    mistakes = [
        "trainer.stepz=1",
        "data.train=none.jsonl",
        "data.prompt_key=x",
        "reward=math2",
        "report_to=tensorboard,wandb",
    ]
    argv = [sys.executable, "-c", script, write_task(tmp_path, tiny_model), *mistakes]
    done = subprocess.run(argv, capture_output=True, text=True, timeout=120)
    assert json.loads(done.stdout) == [[2] * len(mistakes), []]
    assert "[wandb] extra" in done.stderr
