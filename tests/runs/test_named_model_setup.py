"""What is decided about named models before a worker starts: refusals, devices, memory and secrets."""

import json
import random
import shutil

import pytest

import realsys
from realsys.cli import main
from realsys.config import Job
from realsys.config.devices import plan_devices
from realsys.config.file import load_config
from realsys.config.recorded import config_text
from realsys.errors import ConfigError
from realsys.launch.hardware import Host, Memory
from realsys.masking import mask
from realsys.memory.entry_points import plan_run
from realsys.models.outline import outline
from realsys.runs import device_survey
from realsys.runs.device_survey import survey_cluster, survey_locally
from realsys.runs.preflight import check_inputs
from realsys.runs.worker_groups import assign_gpus, worker_groups
from support.runs import lines
from support.serving import Served, byte_model, byte_tokenizer
from support.tiny import make_model, make_tokenizer, save_score_model, write_task

GPU = Memory(80 * 10**9, 80 * 10**9, True)


@pytest.fixture(scope="module")
def task(tmp_path_factory, tiny_model):
    folder = tmp_path_factory.mktemp("task")
    save_score_model(folder / "scorer")
    swapped = shutil.copytree(tiny_model, folder / "swapped") / "tokenizer.json"
    words = json.loads(swapped.read_text())
    words["model"]["vocab"] |= {"a": 6, "b": 5}
    swapped.write_text(json.dumps(words))
    padded = make_model()
    padded.resize_token_embeddings(64, mean_resizing=False)
    padded.save_pretrained(folder / "padded")
    make_tokenizer().save_pretrained(folder / "padded")
    return write_task(folder, tiny_model, models={"teacher": "padded"}, trainer={"distill": {}})


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("trainer.distill.teacher=techer", "trainer.distill.teacher: there is no model 'techer'.*mean 'teacher'"),
        (
            "models.teacher.path={}/swapped",
            "models.teacher: .* tokenizer.* 5 is 'a' in the model's, and 'b' in its own",
        ),
        ("models.teacher.path={}/scorer", "models.teacher: .* has a score head"),
        ("models.teacher.path={}/absent", "models.teacher: there is no folder"),
        ("models.teacher.max_context=32 sampling.max_new_tokens=40", "context of 32 tokens is shorter than the run's"),
        ("models.teacher.max_context=999", "models.teacher.max_context is 999"),
        ("models.teacher.tensor_parallel=3", "must divide the 2 key heads"),
        ("models.teacher.url=localhost:1", "either path"),
        ("models.teacher.api_key=secret", "api_key does not apply"),
        ("reward=reward_model", "needs args: {model"),
        ("models.model_worker=a/b", "has workers of that name"),
        ("reward={{path:\treward_model,args:\t{{model:\tteacher}}}}", "a model with a score head"),
        ("reward={{path:\treward_model,args:\t{{model:\ttecher}}}}", "did you mean 'teacher'"),
    ],
)
def test_a_wrong_model_is_refused_with_its_cause(task, overrides, message):
    given = [each.replace("\t", " ") for each in overrides.format(task.parent).split(" ")]
    with pytest.raises(ConfigError, match=message):
        realsys.train(task, given)
    assert not (task.parent / "run").exists()


def test_a_teacher_at_a_url_must_answer_and_have_the_tokenizer(task):
    def check(server, key="a-long-secret-key"):
        run = load_config(task, [f"models.teacher={{url: '{server.url}', api_key: {key}}}"])
        assert key not in config_text(run) + mask(f"the key is {key}") and server.url in config_text(run)
        return check_inputs(run)

    with Served(key="a-long-secret-key") as same, Served(byte_model(), byte_tokenizer()) as other:
        assert check(same).named_folders == {}
        with pytest.raises(ConfigError, match=r"401.*set models\.teacher\.api_key"):
            check(same, "another-secret-key")
        with pytest.raises(ConfigError, match="its server has another"):
            check(other)
    with pytest.raises(ConfigError, match=r"models\.teacher: .*Cannot connect"):
        check(same)


def test_the_dry_run_shows_a_teacher_whose_embedding_is_only_padded(task, capsys):
    realsys.train(task, ["models.teacher.count=2"], dry_run=True)
    shown = " ".join(capsys.readouterr().out.split())
    assert "2 teacher CPU" in shown and "teacher in float32 with a context of 128 tokens" in shown


def test_each_server_is_on_a_gpu_whose_plan_counts_it_and_shares_one_only_if_it_must(task, tiny_model, monkeypatch):
    rng = random.Random(0)
    monkeypatch.setattr(device_survey, "survey_by_id", lambda ids: dict.fromkeys(ids, GPU))
    for _ in range(30):
        gpus, names = rng.randint(1, 5), rng.choice([["teacher"], ["teacher", "scorer"]])
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", ",".join(map(str, range(gpus))))
        run = load_config(task, [f"models.scorer={task.parent}/scorer"] if "scorer" in names else [])
        devices, folders = plan_devices(run, gpus), {name: run.models[name].path for name in names}
        assigned = assign_gpus(run, devices)
        training = {*assigned["model_worker"][0], *assigned["generation_server"][0]}
        assert all((assigned[name][0][0] in training) == (gpus <= len(names)) for name in names)
        node = Host("node", GPU, [GPU] * gpus, {"GPU": gpus})
        for survey in (survey_locally(run, devices), survey_cluster(run, devices, [node])):
            decision = plan_run(run, outline(tiny_model), 20, survey, None, named_folders=folders)
            counted = [(part, need) for need in decision.needs for part in need.parts if part.startswith("models.")]
            assert sorted(part for part, _ in counted) == sorted(f"models.{name}" for name in names)
            assert all(need.device.is_gpu and bool(need.device.servers) == (gpus <= len(names)) for _, need in counted)
            assert decision.plan.models.keys() == set(names)
    groups = worker_groups(Job(run=run, model_folder="", weights_folder="", digests={}), devices)
    assert {(each.on_failure, each.gpus) for each in groups if each.name in names} == {("restart", 1)}


def test_a_run_that_makes_no_episode_starts_no_named_model_and_needs_no_teacher(task):
    run = load_config(task, [f"models.teacher.path={task.parent}/absent"])
    assert "teacher" in run.started_workers
    replay = run.model_copy(update={"replay_of": "a/run"})
    assert "teacher" not in replay.started_workers and check_inputs(replay, with_data=False).named_folders == {}


def test_realsys_eval_serves_a_reward_model(task, tmp_path):
    import torch
    import transformers

    reward = "reward={path: reward_model, args: {model: scorer}}"
    settings = [f"models.scorer={task.parent}/scorer", reward, "--limit", "3", "--output", str(tmp_path / "out.jsonl")]
    assert main(["eval", str(task), *settings]) == 0
    plain = transformers.AutoModelForSequenceClassification.from_pretrained(task.parent / "scorer")
    answers = lines(tmp_path / "out.jsonl")
    assert len(answers) == 3
    for answer in answers:
        ids = make_tokenizer().encode(f"user {answer['prompt']} assistant {answer['text']}")
        assert answer["reward"] == pytest.approx(plain(torch.tensor([ids])).logits.item(), abs=1e-4)
