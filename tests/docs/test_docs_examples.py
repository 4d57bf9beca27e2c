"""Everything in examples/ loads, with a tiny model in place of the hub's."""

import json
import runpy
import shlex
import shutil
import subprocess

import huggingface_hub
import pytest
from pages import ROOT

import realsys
from realsys.config.data import could_be_on_hub
from realsys.config.file import load_config
from realsys.rollout.workflows.choice import Workflows
from support.serving import save_seeing_model

EXAMPLES = ROOT / "examples"
HUB_ROWS = {"openai/gsm8k": {"question": "What is 2 + 3?", "answer": "2 + 3 = 5\n#### 5"}}


def named(pattern):
    return sorted(str(path.relative_to(EXAMPLES)) for path in EXAMPLES.glob(pattern))


@pytest.fixture(scope="module")
def copy(tmp_path_factory):
    """A copy in which every script has been imported, so that those that prepare an example have done so."""
    folder = tmp_path_factory.mktemp("checkout") / "examples"
    shutil.copytree(EXAMPLES, folder, ignore=shutil.ignore_patterns("*.jsonl"))
    seeing = tmp_path_factory.mktemp("seeing")
    save_seeing_model(seeing)
    pictures = json.loads((seeing / "processor_config.json").read_text())["image_processor"]
    (seeing / "preprocessor_config.json").write_text(json.dumps(pictures))  # where SmolVLM has them
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(huggingface_hub, "snapshot_download", lambda name, **options: str(seeing))
        for script in named("**/*.py"):
            runpy.run_path(str(folder / script))
    return folder


def test_the_scripts_import_and_make_the_data_that_is_checked_in(copy):
    assert len(data := named("**/*.jsonl")) >= 4
    assert [name for name in data if (copy / name).read_bytes() != (EXAMPLES / name).read_bytes()] == []


@pytest.mark.parametrize("name", named("**/*.yaml"))
def test_a_config_passes_the_dry_run(name, copy, tiny_model, tmp_path, capsys):
    config = load_config(copy / name)
    is_elsewhere = could_be_on_hub(config.model) or config.model.endswith("/final")  # another example's result
    overrides = [f"model={tiny_model}"] if is_elsewhere else []
    overrides += [f"models.{name}.path={tiny_model}" for name in config.served_models]
    if config.server.tensor_parallel > 1:
        overrides += ["server.tensor_parallel=2", "server.backend=builtin"]  # the tiny model has two key heads
    for source in config.sources:
        if could_be_on_hub(source.path):
            (tmp_path / "rows.jsonl").write_text(json.dumps(HUB_ROWS[source.path]))
            overrides.append(f"data.{source.key}={tmp_path / 'rows.jsonl'}")
    assert realsys.train(copy / name, overrides, dry_run=True) == copy.parent / "runs" / name.removesuffix(".yaml")
    assert "rows are in order" in capsys.readouterr().out
    Workflows(config)  # a dry run imports a class of one's own, but does not make it


def test_the_overrides_in_a_configs_comments_apply():
    comments = [line for line in (EXAMPLES / "gsm8k.yaml").read_text().splitlines() if line.startswith("#")]
    overrides = [word for line in comments for word in shlex.split(line[1:]) if "=" in word]
    assert len(overrides) > 5 and load_config(EXAMPLES / "gsm8k.yaml", overrides).trainer.steps == 5


@pytest.mark.parametrize("name", named("**/*.sh"))
def test_a_shell_script_is_sh(name):
    subprocess.run(["sh", "-n", EXAMPLES / name], check=True)
