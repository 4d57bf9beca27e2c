"""`realsys replay`: whole replays, and what is refused before any worker starts."""

import json
import os
import shutil
import signal

import pytest
import torch
from safetensors.torch import load_file

from realsys.cli import main
from realsys.config.file import read_config
from realsys.runs.replay.replay import Replay
from realsys.runs.replay.settings import replay_config
from support import tiny, vlms
from support.families import save_family
from support.run_folders import contents, unpack_format_1
from support.runs import Run, check_history, lines, train
from support.tiny import save_model, write_task

KEY = "hunter2-hunter2-hunter2"
REWARDS = f"""
def vowels(completions, key, **columns):
    assert key == {KEY!r}
    return [sum(word in "aeiou" for word in text.split()) / 6 for text in completions]
"""
OWN = """
import os, time

def by_row(rewards, row, messages):
    return [row["n"] + len(each[-1]["content"]) for each in messages]

def held(logprobs, advantages):
    while os.path.exists("{folder}/hold") and os.path.exists("{folder}/again/rollouts/step_2.jsonl"):
        time.sleep(0.05)
    return -logprobs * advantages
"""


def start_replay(original, output, *args, **options):
    return Run(original, *args, "--output", output, command="replay", folder=output, **options)


def replay(original, output, *args, **options):
    with start_replay(original, output, *args, **options) as run:
        return run.finish()


def tensors(folder):
    """Of the model, the optimiser and any critic."""
    files = sorted(folder.rglob("*.safetensors"))
    assert files
    return {str(path.relative_to(folder)): load_file(path) for path in files}


def assert_same_bits(again, original):
    torch.testing.assert_close(tensors(again.folder / "final"), tensors(original.folder / "final"), atol=0, rtol=0)
    assert "bit for bit" in again.output.splitlines()[-1]


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    """Asynchronous, and wide enough for the kernels whose sums depend on the number of threads."""
    folder = tmp_path_factory.mktemp("original")
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(tiny.ARCHITECTURES, "wide", ("llama", tiny.ARCHITECTURES["llama"][1] | {"hidden_size": 128}))
        model = save_model(folder / "model", "wide", spread=0.05)
    config = write_task(
        folder,
        model,
        rewards=REWARDS,
        reward=[{"path": "rewards.py:vowels", "args": {"key": KEY}}],
        dtype="auto",
        data={"eval": "test.jsonl"},
        eval={"limit": 1},
        sampling={"top_p": 0.9},
        trainer={"steps": 5, "batch_size": 4, "minibatches": 2, "lr_schedule": "cosine"},
        checkpoint={"every": 3, "best": "eval/reward"},
    )
    run = train(config)
    for name in ("task.yaml", "rewards.py"):  # the only places of the key
        (folder / name).unlink()
    (folder / "own.py").write_text(OWN.format(folder=folder))
    return run


@pytest.fixture
def copy(original, tmp_path):
    return shutil.copytree(original.folder, tmp_path / "copy")


def refusal(capsys, run_dir, output, *args):
    existed = output.exists()
    assert main(["replay", str(run_dir), *args, "--output", str(output)]) == 2
    assert output.exists() == existed
    return capsys.readouterr().err


def test_unchanged_settings_give_the_same_weights_whatever_the_threads(original, tmp_path, capsys):
    before = contents(original.folder)
    again = replay(original.folder, output := tmp_path / "again", env=os.environ | {"OMP_NUM_THREADS": "1"})
    assert_same_bits(again, original)
    assert contents(original.folder) == before and again.samples == original.samples
    check_history(again, 64, 4, 2)
    assert [x["loss"] for x in again.metrics] == [x["loss"] for x in original.metrics[1:]]
    assert set(again.workers()) == {"gserver_manager/0", "master_worker/0", "model_worker/0"}
    assert "no server, reward or evaluation" in again.output and not (output / "eval").exists()
    assert main(["report", str(output)]) == main(["train", str(output / "config.yaml")]) == 0
    assert "already finished" in capsys.readouterr().out
    assert "with another trainer.lr" in refusal(capsys, original.folder, output, "trainer.lr=0.1")
    assert "a replay from step 0" in refusal(capsys, original.folder, output, "--from-step", "3")


@pytest.mark.slow
def test_another_advantage_from_a_checkpoint_gets_the_rows_and_messages(original, tmp_path):
    own = f"trainer.advantage={original.folder.parent}/own.py:by_row"
    other = replay(original.folder, tmp_path / "other", own, "--from-step", "3", "rollout.max_saved_bytes=4000")
    assert "differ from the run's, because of: trainer.advantage" in other.output
    assert other.metrics[:4] == original.metrics[:4] and other.metrics[4]["loss"] != original.metrics[4]["loss"]
    assert [x["learning_rate"] for x in other.metrics[1:]] == [x["learning_rate"] for x in original.metrics[1:]]
    samples = other.samples[4] + other.samples[5]
    assert samples and all(x["advantage"] == x["row"] + len(x["text"]) for x in samples)
    assert other.output.count("saved only in part") == 1 and other.metrics[5]["rollouts/needed_bytes"] > 4000
    assert not (other.folder / "batches").exists()


@pytest.mark.parametrize(
    ("args", "message"),
    [
        ("sampling.top_p=1", "sampling.top_p can't be changed in a replay: it decided which rollouts"),
        ("rollout.group_size=2", "rollout.group_size can't"),
        ("rollout.reject_equal=true", "rollout.reject_equal can't"),
        ("seed=1", "seed can't"),
        ("data.train=other.jsonl", "data.train can't"),
        ("data.eval=null", "nothing is evaluated"),
        ("reward=math", "no reward runs"),
        ("model=other/model", "model can't"),
        ("workers.generation_server=2", "no server"),
        ("trainer.batch_size=2", "each step's batch is saved"),
        ("trainer.epochs=2", "give trainer.steps"),
        ("trainer.steps=6", "has rollouts up to step 5"),
        ("trainer.steps=3 --from-step 3", "nothing to replay after step 3"),
        ("trainer.distill.coef=1", "needs a teacher's log-probabilities, and step 1"),
        ("trainer.lora=true --from-step 3", "trainer.lora"),
        ("checkpoint.best=eval/reward", "checkpoint.best does not apply"),
        ("run_dir=elsewhere", "takes it from --output"),
        ("--from-step 2", "--from-step may be 0, 3\n"),
        ("--from-step 5", "--from-step may be 0, 3\n"),
    ],
)
def test_what_a_replay_cannot_honour_is_refused(original, tmp_path, capsys, args, message):
    (output := tmp_path / "again").mkdir()
    assert message in refusal(capsys, original.folder, output, *args.split())
    assert set(os.listdir(output)) <= {".lock"}


def test_an_output_that_holds_something_else_is_refused(original, copy, tmp_path, capsys):
    (tmp_path / "link").symlink_to(original.folder)
    for output in (copy, tmp_path, copy / "run.json"):
        assert "holds something other than a replay" in refusal(capsys, original.folder, output)
    for output in (original.folder, tmp_path / "link/inside"):
        assert "never writes to" in refusal(capsys, original.folder, output)
    assert "is not the folder of a run" in refusal(capsys, tmp_path, tmp_path / "again")


def test_rollouts_that_are_not_all_there_are_refused(copy, tmp_path, capsys):
    def refused():
        return refusal(capsys, copy, tmp_path / "again")

    (path := copy / "rollouts/step_4.jsonl").write_bytes(path.read_bytes()[:-30])
    assert f"{path}, line 16 is damaged" in (message := refused()) and "trainer.steps=3" in message
    (copy / "batches/step_3.msgpack.gz").unlink()
    assert "step 3 are not saved in full" in (message := refused()) and "rollout.max_saved_bytes" in message
    metrics = [
        line | {"rollouts/needed_bytes": 123} if line["step"] == 2 else line for line in lines(copy / "metrics.jsonl")
    ]
    (copy / "metrics.jsonl").write_text("".join(json.dumps(line) + "\n" for line in metrics))
    assert "step 2 were not saved in full: they needed about 123 bytes" in refused()
    shutil.rmtree(copy / "rollouts")
    assert "step 1 are not saved" in refused()


def prepared(run_dir, output, *overrides, from_step=None):
    return Replay(read_config(replay_config(str(run_dir), overrides, str(output), from_step)))


def test_another_algorithm_brings_its_defaults_and_the_run_s_own_choices_change_nothing(original, tmp_path):
    trainer = prepared(original.folder, tmp_path, "trainer.algorithm=dr_grpo").run.trainer
    assert (trainer.advantage, trainer.average, trainer.minibatches) == ("dr_grpo", "constant", 2)
    assert prepared(original.folder, tmp_path, "trainer.algorithm=dapo").run.trainer.clip_high == 0.28
    same = prepared(
        original.folder, tmp_path, "trainer.micro_batch_tokens=1280", "trainer.lr=3e-3", "checkpoint.keep=1"
    )
    assert len(same.introduction()) == 1 and KEY not in json.dumps(same.run.plain())


def test_a_setting_that_changed_at_a_resume_must_be_chosen(copy, tmp_path, capsys):
    def resumed_with(change):
        (copy / "changes.jsonl").write_text(json.dumps({"after_step": 3, "changes": [change]}) + "\n")
        return refusal(capsys, copy, tmp_path / "again")

    assert "needs the temperature that sampled" in resumed_with("sampling.temperature: 0.5 -> 1.0")
    assert "Give trainer.lr=VALUE" in resumed_with("trainer.lr: 0.1 -> 0.003")
    assert "trainer.lr after step 3" in prepared(copy, tmp_path / "again", "trainer.lr=3e-3").introduction()[-1]
    assert len(prepared(copy, tmp_path / "again", from_step=3).introduction()) == 1


def test_the_first_release_s_rollouts_are_read_where_they_are_unambiguous(tmp_path, capsys):
    old, output = unpack_format_1(tmp_path), tmp_path / "again"
    assert "steps 1 to 4" in prepared(old, output).introduction()[0]
    (path := old / "rollouts/step_2.jsonl").write_text("".join(path.read_text().splitlines(True)[:-1]))
    assert "step 2 are not saved in full" in refusal(capsys, old, output)
    config = (old / "config.yaml").read_text()
    for before, after, cause in (
        ("top_p: 1.0", "top_p: 0.5", "top-p"),
        ("workflow: null", "workflow: a.py:B", "episode"),
    ):
        (old / "config.yaml").write_text(config.replace(before, after))
        assert "earlier release" in (message := refusal(capsys, old, output)) and cause in message


@pytest.mark.slow
def test_the_first_release_s_run_is_repeated_within_rounding(tmp_path):
    again = replay(old := unpack_format_1(tmp_path), tmp_path / "again")
    weights = (load_file(x / "checkpoints/step_4/model.safetensors") for x in (again.folder, old))
    torch.testing.assert_close(*weights, atol=1e-5, rtol=0)


@pytest.mark.slow
def test_a_replay_from_a_checkpoint_and_a_replay_of_that_are_exact(original, tmp_path):
    again = replay(original.folder, tmp_path / "again", "--from-step", "3")
    assert_same_bits(again, original)
    assert_same_bits(replay(again.folder, tmp_path / "third"), original)


@pytest.mark.slow
def test_a_replay_stays_exact_through_lost_workers_and_a_stop(tmp_path, tiny_model):
    """The run has an adapter and a critic, and was extended under a decaying learning rate."""
    (tmp_path / "own.py").write_text(OWN.format(folder=tmp_path))
    trainer = {"algorithm": "ppo", "lora": True, "loss": "own.py:held", "steps": 3, "lr_schedule": "linear"}
    train(config := write_task(tmp_path, tiny_model, trainer=trainer | {"kl_coef": 0.1}, checkpoint={"every": 1}))
    run, output = train(config, "trainer.steps=6"), tmp_path / "again"
    (tmp_path / "hold").touch()
    with start_replay(run.folder, output) as again:
        again.wait_until(lambda: (output / "checkpoints/step_2").exists())
        for worker in ("gserver_manager/0", "model_worker/0"):
            again.replace(worker)
        assert main(["pause", str(output)]) == main(["resume", str(output)]) == 0
        again.process.send_signal(signal.SIGTERM)
        (tmp_path / "hold").unlink()
        again.finish(75)
    again = replay(run.folder, output)
    assert "going on from the checkpoint" in again.output
    assert_same_bits(again, run)


@pytest.mark.slow
def test_experts_on_two_ranks_in_bfloat16(tmp_path):
    model, trainer = save_family(tmp_path / "model", "qwen3_moe"), {"steps": 6, "batch_size": 5, "minibatches": 2}
    run = train(write_task(tmp_path, model, dtype="bfloat16", trainer=trainer, workers={"model_worker": 2}))
    assert max(line["experts/rerouted"] for line in run.metrics) > 0
    assert_same_bits(replay(run.folder, tmp_path / "again"), run)


@pytest.mark.slow
def test_images_from_rows_and_from_an_environment(tmp_path, capsys):
    code = (
        "import random\nfrom pictures import picture\n"
        "class Screen:\n"
        "    def reset(self, n):\n        self.turns = 0\n"
        "    def step(self, text):\n"
        "        self.turns += 1\n"
        "        return [picture(32, 16, random.randrange(99)), 'Next.'], random.random(), self.turns == 2\n"
    )
    workflow = {"path": "multi_turn", "args": {"environment": "rewards.py:Screen"}}
    model, trainer = vlms.save_vlm(tmp_path / "model", "qwen3_vl"), {"steps": 2, "freeze_vision": False}
    config = write_task(tmp_path, model, rewards=code, reward=[], workflow=workflow, trainer=trainer)
    shutil.copy(vlms.__file__, tmp_path / "pictures.py")
    vlms.picture(40, 24).save(tmp_path / "shown.png")
    rows = [{"prompt": "Go.", "n": n, "image": "shown.png"} for n in range(4)]
    (tmp_path / "train.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    run = train(config)
    assert all(vlms.IMAGE in x["prompt_ids"] and vlms.IMAGE in x["output_ids"] for x in run.samples[1])
    (tmp_path / "own.py").write_text(OWN.format(folder=tmp_path))
    own = f"trainer.advantage={tmp_path}/own.py:by_row"
    assert "takes `messages`" in refusal(capsys, run.folder, tmp_path / "again", own)
    for name in ("train.jsonl", "shown.png"):
        (tmp_path / name).unlink()
    assert_same_bits(replay(run.folder, tmp_path / "again"), run)


@pytest.mark.slow
def test_distillation_from_two_sources_needs_no_teacher(tmp_path, tiny_model, capsys):
    teacher = save_model(tmp_path / "teacher", seed=1)
    data = {"train": {"cool": {"path": "train.jsonl", "sampling": {"temperature": 0.5}}, "plain": "test.jsonl"}}
    trainer = {"algorithm": "distill", "batch_size": 4}
    run = train(write_task(tmp_path, tiny_model, reward=[], data=data, models={"teacher": teacher}, trainer=trainer))
    shutil.rmtree(teacher)
    assert_same_bits(replay(run.folder, tmp_path / "again"), run)
    assert "grpo needs rewards" in refusal(capsys, run.folder, tmp_path / "other", "trainer.algorithm=grpo")


@pytest.mark.slow
def test_supervised_fine_tuning_that_the_epochs_end(tmp_path, tiny_model):
    trainer = {"algorithm": "sft", "steps": None, "lr_schedule": "cosine"}
    config = write_task(tmp_path, tiny_model, reward=[], rollout={"group_size": 1}, trainer=trainer)
    rows = [{"prompt": f"{letter} ?", "completion": f" {letter} a"} for letter in "abcdefg"]
    (tmp_path / "train.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    run = train(config)
    assert_same_bits(replay(run.folder, tmp_path / "again"), run)
