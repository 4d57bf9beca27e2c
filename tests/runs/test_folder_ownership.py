"""realsys deletes and replaces only what it wrote, and a run's folder can be copied or moved."""

import json
import os
import re
import shlex
import shutil
from pathlib import Path

import pytest

from realsys.cli import main
from realsys.config.file import load_config
from realsys.errors import ConfigError
from realsys.runs.folder.history import History
from realsys.runs.folder.run_folder import RunFolder
from realsys.weights.export import Exporter
from support.run_folders import contents, save_step, unpack_format_1
from support.tiny import make_model, write_task


def add_files(folder):
    (folder / "README.md").write_text("a model card")
    (folder / "gguf").mkdir()
    (folder / "gguf/model.gguf").write_bytes(b"GGUF")


def edit(folder):
    (folder / "config.json").write_text('{"mine": 1}')


def replace_the_weights(folder):
    (folder / "model.safetensors").unlink()
    (folder / "model.safetensors").write_bytes(b"quantised")


def link_the_weights(folder):
    elsewhere = shutil.move(folder / "model.safetensors", folder.parent / "elsewhere")
    (folder / "model.safetensors").symlink_to(os.path.relpath(elsewhere, folder))


def link_the_folder(folder):
    folder.symlink_to(folder.rename(folder.with_name("elsewhere")).name)


CHANGES = pytest.mark.parametrize("change", [add_files, edit, replace_the_weights, link_the_weights, link_the_folder])


@CHANGES
def test_a_changed_final_is_kept_whole_when_the_run_is_extended(tmp_path, capsys, change):
    save_step(tmp_path, 1, final=True)
    change(tmp_path / "final")
    before = contents(tmp_path / "final")
    save_step(tmp_path, 2, keep=1, final=True)
    assert contents(tmp_path / "final_step_1") == before and "final_step_1" in capsys.readouterr().out
    assert json.loads((tmp_path / "final/config.json").read_text()) == {"step": 2}


@CHANGES
def test_a_changed_checkpoint_is_not_pruned(tmp_path, change):
    change(first := save_step(tmp_path, 1))
    before = contents(first)
    for step in (2, 3):
        save_step(tmp_path, step, keep=1)
    assert [contents(path) for path in tmp_path.glob("checkpoints/*step_[12]")] == [before]


@CHANGES
def test_a_changed_export_is_kept(tmp_path, tiny_model, change):
    (parent := tmp_path / "server_0").mkdir()
    (parent / "notes.txt").write_text("mine")
    exporter = Exporter(make_model(), Path(tiny_model), parent)
    exporter.write({})
    change(parent / "1")
    before = contents(parent / "1")
    assert [exporter.write({}) for _ in range(3)] == [str(parent / name) for name in "234"]
    assert not (parent / "2").exists()
    successor = Exporter(make_model(), Path(tiny_model), parent)  # replaces the exporter of a killed worker
    assert successor.write({}) == str(parent / "2")
    successor.close()
    assert set(os.listdir(parent)) - {"elsewhere"} == {"1", "notes.txt"} and contents(parent / "1") == before


def test_unchanged_files_are_pruned_even_in_a_copy_with_new_mtimes(tmp_path):
    save_step(tmp_path / "run", 1, final=True)
    copy = shutil.copytree(tmp_path / "run", tmp_path / "copy", copy_function=shutil.copyfile)
    for name in (".step_notes", "step_01", "step_1_best"):
        (copy / "checkpoints" / name).mkdir()
    save_step(copy, 2, keep=1, final=True)
    assert sorted(os.listdir(copy)) == ["checkpoints", "final"]
    assert sorted(os.listdir(copy / "checkpoints")) == [".step_notes", "step_01", "step_1_best", "step_2"]


def test_a_user_s_file_in_a_checkpoint_is_not_copied_to_final(tmp_path):
    add_files(save_step(tmp_path, 1))
    save_step(tmp_path, 1, final=True)
    assert not (tmp_path / "final/README.md").exists()


@pytest.mark.parametrize("change", [add_files, edit])
def test_format_1_checkpoints_are_pruned_unless_changed(tmp_path, change):
    run_dir = unpack_format_1(tmp_path)
    change(run_dir / "checkpoints/step_2")
    save_step(run_dir, 6, keep=1)
    assert sorted(os.listdir(run_dir / "checkpoints")) == ["step_2", "step_6"]


def test_history_that_is_cut_is_named_and_set_aside(tmp_path, capsys):
    history = History(tmp_path)
    for step in (1, 2, 3):
        history.append({"step": step}, {"trained": [step]})
        history.save_rollouts(step, [f"{step}\n"])
        history.save_answers(step, [{"row": step}])
    (tmp_path / "rollouts/step_3_notes.jsonl").write_text("mine")
    before = contents(tmp_path)
    history.rewind(1)
    history.rewind(1)
    aside = tmp_path / "undone/after_step_1"
    assert capsys.readouterr().out.count(str(aside)) == 1 and history.last == {"step": 1}
    kept, undone = contents(tmp_path), contents(aside)
    assert {name: kept.get(name, b"") + undone.get(name, b"") for name in before} == before
    assert kept["metrics.jsonl"] == b'{"step": 1}\n' and "rollouts/step_3_notes.jsonl" in kept and len(undone) == 6
    history.append({"step": 2, "again": True}, None)
    history.rewind(1)
    assert contents(aside) == undone and (tmp_path / "undone/after_step_1-2/metrics.jsonl").exists()


def test_a_step_s_file_is_not_overwritten(tmp_path):
    (tmp_path / "eval").mkdir()
    (tmp_path / "eval/step_5.jsonl").write_text("mine")
    History(tmp_path).save_answers(5, [])
    assert (tmp_path / "undone/step_5/eval/step_5.jsonl").read_text() == "mine"


@pytest.fixture
def begun(tmp_path):
    config = load_config(write_task(tmp_path, "some/model"))
    (folder := RunFolder(config.run_dir)).begin(config, {})
    return folder


def test_an_edited_config_is_kept(begun):
    path = begun.path / "config.yaml"
    begun.begin(load_config(path), {})
    path.write_text(edited := path.read_text() + "# why I chose this\n")
    for _ in range(2):
        begun.begin(load_config(path), {})
    assert [each.read_text() for each in begun.path.glob("config_edited*")] == [edited]


def test_the_config_of_a_copied_or_moved_folder_means_that_folder(begun, tmp_path):
    inside = shutil.copy(tmp_path / "rewards.py", begun.path)
    begun.begin(load_config(tmp_path / "task.yaml", [f"reward={inside}:vowels"]), {})
    copy = shutil.copytree(begun.path, tmp_path / "elsewhere/copy")
    for path in (copy / "config.yaml", shutil.copy(copy / "config.yaml", copy / "longer.yaml")):
        config = load_config(path)
        assert (config.run_dir, config.reward[0].path) == (str(copy), f"{copy}/rewards.py:vowels")
        assert config.data.train == str(tmp_path / "train.jsonl")
    aside = begun.set_aside()
    assert load_config(aside / "config.yaml").run_dir == str(aside)


def test_a_run_dir_that_the_user_gives_is_respected(begun, tmp_path):
    path, other = begun.path / "config.yaml", str(tmp_path / "other")
    assert load_config(path, [f"run_dir={other}"]).run_dir == other
    assert load_config(shutil.copy(path, tmp_path / "config.yaml")).run_dir == str(begun.path)
    path.write_text(path.read_text().replace(f"run_dir: {begun.path}", f"run_dir: {other}"))
    assert load_config(path).run_dir == other


@pytest.mark.parametrize("fresh", [[], ["--fresh"]])
@pytest.mark.parametrize("given", ["run/checkpoints/step_4", "link", "links"])
def test_a_run_can_t_start_from_its_own_checkpoint_and_the_advice_works(tmp_path, capsys, given, fresh):
    task = (run_dir := unpack_format_1(tmp_path)).parent
    (task / "link").symlink_to(saved := run_dir / "checkpoints/step_4")
    (task / "links").mkdir()
    for path in saved.glob("*.*"):
        (task / "links" / path.name).symlink_to(path)
    command, before = ["train", str(task / "task.yaml"), f"model={task / given}"], contents(run_dir)
    assert main([*command, *fresh]) == 2
    advice = re.search(r"model is read from .* as with (\S+),", capsys.readouterr().err)[1]
    assert contents(run_dir) | {".lock": b""} == before
    config = load_config(command[1], [command[2], *shlex.split(advice)])
    RunFolder(config.run_dir).check(config, {}, bool(fresh))
    assert not os.path.exists(config.run_dir)


@pytest.mark.parametrize(
    ("override", "needs_fresh"),
    [
        ("model=RUN/final", False),
        ("data.train=RUN/rollouts/step_1.jsonl", False),
        ("data.eval=RUN/eval/mine.jsonl", True),
        ("reward=RUN/logs/mine.py:score", True),
        ("reward={path: 'rewards.py:vowels', args: {judge: RUN/final}}", False),
    ],
)
def test_no_input_may_lie_in_what_would_be_moved(begun, tmp_path, override, needs_fresh):
    save_step(begun.path, 1, final=True)
    History(begun.path).save_rollouts(1, [])
    for name in ("eval", "logs"):
        (begun.path / name).mkdir()
    config = load_config(tmp_path / "task.yaml", [override.replace("RUN", str(begun.path))])
    with pytest.raises(ConfigError, match=f"^{override.partition('=')[0]}.* would move or replace"):
        begun.check(config, {}, fresh=needs_fresh)
    if needs_fresh:
        begun.begin(config, digests := {"model": "m", "data.train": "d"})
        begun.check(config, digests, fresh=False)


def test_a_report_replaces_only_an_unedited_report(tmp_path, capsys):
    run_dir = unpack_format_1(tmp_path)
    (link := run_dir / "report.html").symlink_to(page := tmp_path / "page.html")
    assert [main(["report", str(run_dir)]) for _ in range(2)] == [0, 0] and link.is_symlink()
    page.write_text(edited := page.read_text().replace("</title>", " for the team</title>"))
    assert main(["report", str(run_dir)]) == 2
    assert "has been edited" in capsys.readouterr().err and page.read_text() == edited


def test_eval_s_outputs_replace_nothing(tmp_path, tiny_model, capsys):
    task, output = str(write_task(tmp_path, tiny_model)), tmp_path / "answers.jsonl"
    assert main(["eval", task, "--output", str(output), "--metrics", str(output)]) == 2
    output.symlink_to("not-mounted")
    assert main(["eval", task, "--output", str(output)]) == 2
    assert re.search("(?s)its own file.*exists already", capsys.readouterr().err)


def test_another_program_s_lock_file_is_left_alone(tmp_path):
    (tmp_path / ".lock").write_text("mine")
    with pytest.raises(ConfigError, match="not realsys's"), RunFolder(tmp_path).held():
        pass
    assert (tmp_path / ".lock").read_text() == "mine"
