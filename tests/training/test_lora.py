"""LoRA: what travels, what is frozen, and what is saved."""

import contextlib
import json

import pytest
import torch
import transformers
from safetensors.torch import load_file

from realsys import config
from realsys.config.file import load_config
from realsys.errors import ConfigError
from realsys.models.loading import load_model
from realsys.models.lora import Adapter
from realsys.models.source import find_model
from realsys.runs.folder.checkpoints import Checkpoints
from realsys.runs.folder.run_folder import RunFolder
from realsys.serving.api.http import HttpServer, bind
from realsys.serving.backends.builtin import BuiltinBackend
from realsys.serving.engine.sequence import Sequence
from realsys.training.checkpoint import add_merged, save_tensors
from realsys.training.policy import Policy
from support.control import until
from support.runs import check_history, train
from support.serving import Served
from support.tiny import make_model, make_tokenizer, plain_logprobs, save_model, write_task
from support.training import DEVICE, flat, generate, make_engine, make_trainer, rough_groups, step
from support.versions import read_version, write_shard

IDS = list(range(1, 20))
LORA = {"rank": 4}


def scores(model):
    return pytest.approx(plain_logprobs(model.cpu(), IDS[:1], IDS[1:]).tolist(), abs=1e-4)


@pytest.mark.parametrize("architecture", ["llama", "gpt2", "plain"])
def test_the_server_and_the_checkpoints_reflect_the_trained_adapter(tmp_path, architecture):
    source, base = save_model(tmp_path / "base", architecture), make_model(architecture)
    trainer, engine = make_trainer(source, lora=LORA), make_engine(source, lora=LORA)
    step(trainer, rough_groups(base)[:1])
    policy, trained = trainer.policy, trainer.policy.score(IDS)
    assert all("lora_" in name for name in policy.weights) and trained != scores(base)
    assert engine.batched == policy.packs_prompts == (architecture != "plain")
    (sample,) = generate(engine, policy, [Sequence([5, 6], 8)])
    assert sample.logprobs == pytest.approx(policy.score([5, 6, *sample.output_ids])[1:], abs=1e-4)

    save_tensors(trainer, make_tokenizer(), source, saved := tmp_path / "saved")
    assert not (saved / "model.safetensors").exists()
    assert trained == scores(load_model(find_model(str(saved)), torch.float32, DEVICE))
    for _ in range(2):  # the adapter alone, and then merged
        assert trained == scores(transformers.AutoModelForCausalLM.from_pretrained(saved, attn_implementation="eager"))
        add_merged(policy, saved)
    assert Policy(source, torch.float32, DEVICE, config.TrainerConfig(lora=LORA), saved).score(IDS) == trained

    exporter = Adapter(make_model(architecture), config.training.LoraConfig(**LORA), True)
    for _ in range(2):  # an outside server's second version must not hold the first one's changes too
        base.load_state_dict(exporter.merged(policy.weights), strict=False)
    assert trained == scores(base)


def test_the_base_stays_in_bfloat16_and_is_the_reference(tiny_model):
    trainer, groups = make_trainer(tiny_model, torch.bfloat16, lora=LORA, kl_coef=0.1), rough_groups(make_model())[:1]
    policy = trainer.policy
    frozen = [each for name, each in policy.model.named_parameters() if name not in policy.weights]
    before, (first, second) = flat(frozen), (step(trainer, groups) for _ in range(2))
    assert first["kl"] < 1e-4 and second["kl"] > 1e-3 and second["grad_norm"] > 0
    assert policy.master is policy.model and before.dtype is torch.bfloat16 and torch.equal(before, flat(frozen))
    assert all(each.grad is None for each in frozen)
    assert {label.rpartition("/")[0] for label in trainer.optimizer.state()} == policy.weights.keys()
    generate(engine := make_engine(tiny_model, torch.bfloat16, LORA), policy, [])
    assert engine._model_version.score(IDS) == pytest.approx(policy.score(IDS), abs=0.05)


def test_a_run_s_built_in_server_takes_the_adapter_alone(tmp_path, tiny_model):
    run = load_config(write_task(tmp_path, tiny_model, trainer={"lora": LORA}, server={"kv_cache_tokens": 128}))
    step(trainer := make_trainer(tiny_model, lora=LORA), rough_groups(make_model())[:1])
    shard = write_shard(trainer.policy.shard, path := tmp_path / "version")
    probe = {"probe_ids": IDS, "probe_logprobs": trainer.policy.score(IDS)}
    with contextlib.closing(HttpServer(bind("127.0.0.1", 0, "key"), "key")) as http:
        job = config.Job(run=run, model_folder=tiny_model, weights_folder=str(tmp_path), digests={})
        server = BuiltinBackend(
            job, -1, http, lambda: None, read_version, contextlib.ExitStack()
        )  # on the trainer's device
        assert server.engine._model_version.score(IDS) == scores(
            transformers.AutoModelForCausalLM.from_pretrained(tiny_model)
        )
        assert server.engine._model_version.score(IDS) != pytest.approx(probe["probe_logprobs"], abs=0.01)
        gap = server.load({"number": 1, "shards": [shard], **probe})
        until(lambda: server.poll() or gap.done())
    assert gap.result(0) < 1e-4 and all("lora_" in name for name in load_file(path))


def test_only_the_named_layers_are_adapted(tiny_model):
    weights = make_trainer(tiny_model, lora={"target_modules": ["q_proj", "1.mlp.up_proj"]}).policy.weights
    assert len(weights) == 2 * 3
    for name, words in (("qproj", "did you mean 'q_proj'"), ("lm_head", "no linear layer that can be adapted")):
        with pytest.raises(ConfigError, match=words):
            make_trainer(tiny_model, lora={"target_modules": name})


def test_a_run_cannot_resume_with_other_lora_settings(tmp_path):
    path = write_task(tmp_path, "model")
    folder, adapted = RunFolder(tmp_path / "run"), load_config(path, ["trainer.lora.rank=4"])
    state = {"step": 1, "ledger": None, "recent": []}
    Checkpoints(folder.path).save(state | {"trained_part": load_config(path).trainer.trained_part}, lambda _: None, 1)
    digests = {"model": "m", "data.train": "d"}
    folder.begin(load_config(path), digests)
    folder.check(load_config(path), digests, fresh=False)
    with pytest.raises(ConfigError, match=r"trainer\.lora is .* trained with null"):
        folder.check(adapted, digests, fresh=False)
    Checkpoints(folder.path).save(state | {"step": 2, "trained_part": adapted.trainer.trained_part}, lambda _: None, 1)
    folder.check(load_config(path, ["trainer.lora.rank=4", "trainer.lora.merge=never"]), digests, fresh=False)
    for overrides in ([], ["trainer.lora.rank=8"], ["trainer.lora.rank=4", "trainer.lora.alpha=1"]):
        with pytest.raises(ConfigError, match="can't be resumed"):
            folder.check(load_config(path, overrides), digests, fresh=False)


def lora_task(tmp_path, model, **settings):
    trainer = {"algorithm": "ppo", "lora": LORA, "kl_coef": 0.01, "lr": 0.02, "lr_schedule": "linear"}
    rollout = {"max_staleness": 0}
    return write_task(tmp_path, model, 8, trainer=trainer | {"steps": None, "epochs": 1}, rollout=rollout, **settings)


@pytest.mark.slow
def test_a_run_s_server_follows_the_adapter_and_not_the_frozen_base(tmp_path, tiny_model):
    run = train(lora_task(tmp_path, tiny_model, checkpoint={"every": 3}))
    check_history(run, 8, 4, 0)
    assert [line["learning_rate"] for line in run.metrics] == pytest.approx([0.02, 0.015, 0.01, 0.005])
    assert max(line["logprob_gap"] for line in run.metrics) < 1e-4
    load, sample = transformers.AutoModelForCausalLM.from_pretrained, run.samples[4][0]
    for folder, sampled_it in ((run.folder / "checkpoints/step_3", True), (tiny_model, False)):
        expected = plain_logprobs(load(folder), sample["prompt_ids"], sample["output_ids"]).tolist()
        assert (sample["logprobs"] == pytest.approx(expected, abs=1e-4)) == sampled_it
    final = run.folder / "final"
    assert plain_logprobs(load(final), IDS[:1], IDS[1:]).tolist() == scores(load(final / "adapter"))
    assert json.loads((final / "adapter/adapter_config.json").read_text())["base_model_name_or_path"] == tiny_model
    assert load_file(final / "trainer/critic.safetensors")["value_head.weight"].any()


@pytest.mark.slow
def test_a_resumed_run_keeps_its_adapter_reference_and_schedule(tmp_path, tiny_model):
    path = lora_task(tmp_path, tiny_model)
    train(path, "trainer.lora.merge=always")
    assert "can't be resumed" in train(path, "trainer.epochs=2", "trainer.lora.rank=8", code=2).output
    run = train(path, "trainer.epochs=2", "trainer.lora.merge=never")
    check_history(run, 8, 4, 0)
    assert [line["learning_rate"] for line in run.metrics[4:]] == pytest.approx([0.01, 0.0075, 0.005, 0.0025])
    assert abs(run.metrics[4]["kl"]) > 1e-3
    assert (run.folder / "checkpoints/step_4/model.safetensors").exists()
    assert not (run.folder / "final/model.safetensors").exists()


@pytest.mark.slow
def test_an_external_server_gets_merged_weights(tmp_path, tiny_model):
    settings = make_model().config
    settings.tie_word_embeddings = False
    with Served(transformers.AutoModelForCausalLM.from_config(settings).eval()) as server:
        run = train(lora_task(tmp_path, tiny_model, server={"backend": "vllm", "urls": [server.url]}))
    assert max(line["logprob_gap"] for line in run.metrics) < 1e-4
    assert max(line["sampling/sampling_logp_difference/mean"] for line in run.metrics) < 1e-4
    assert abs(run.metrics[-1]["kl"]) > 1e-3
