"""Training on prompts with images."""

import base64
import dataclasses
import io

import pytest
import torch
import transformers
from PIL import Image

from realsys.errors import ConfigError
from realsys.models.vision import ImageReader
from realsys.rollout.episode import Episode, Sample
from realsys.serving.engine.sequence import Sequence
from realsys.training import network
from realsys.training.checkpoint import save_tensors
from support.serving import save_seeing_model
from support.training import TEMPERATURE, generate, make_engine, make_trainer, step

TEXT = "<image>What is it?"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save_seeing_model(tmp_path_factory.mktemp("seeing"))


def encoded(colour):
    Image.new("RGB", (40, 30), colour).save(file := io.BytesIO(), "PNG")
    return base64.b64encode(file.getvalue()).decode()


def sample_groups(engine, policy):
    """The first two prompts differ only in their images. The last still has its placeholder."""
    groups, reader = [], policy.reader
    for colour in ("red", "blue", "green"):
        ids, images = reader.read(TEXT, pictures := [encoded(colour)])
        samples = generate(engine, policy, [Sequence(ids, 4, TEMPERATURE, seed=n, images=images) for n in range(3)])
        prompt = reader.processor.tokenizer.encode(TEXT) if colour == "green" else ids
        samples = [dataclasses.replace(each, prompt_ids=prompt, images=pictures) for each in samples]
        groups.append([Episode([each], reward) for each, reward in zip(samples, (0, 1, 3), strict=True)])
    return groups


@pytest.mark.parametrize("fast", [True, False], ids=["fast", "plain"])
@pytest.mark.parametrize("freeze", [True, False], ids=["frozen", "trained"])
def test_the_gradient_is_that_of_transformers_own_forward(folder, monkeypatch, fast, freeze):
    if not fast:
        monkeypatch.setattr(network, "use_fast_path", lambda model: None)
    trainer, reader = (
        make_trainer(folder, freeze_vision=freeze, algorithm="rloo", average="tokens"),
        ImageReader(folder),
    )
    groups = sample_groups(make_engine(folder), trainer.policy)
    model = transformers.AutoModelForImageTextToText.from_pretrained(folder)
    for group in groups:
        for (sample,), advantage in zip((each.samples for each in group), (-2, -0.5, 2.5), strict=True):
            ids, images = reader.read(TEXT, sample.images)
            ((_, image),) = images.placed
            logits = model(torch.tensor([ids + sample.output_ids]), **image.tensors).logits[0, -5:-1] / TEMPERATURE
            (-advantage * logits.log_softmax(-1)[range(4), sample.output_ids].sum() / 36).backward()
    looks = []
    trainer.policy.model.model.vision_model.register_forward_hook(lambda *_: looks.append(1))
    assert step(trainer, groups)["sampling/sampling_logp_difference/mean"] < 1e-5
    assert len(looks) == (3 if fast or freeze else 9) and trainer.policy.packs_prompts == fast
    assert any("vision_model" in name for name in trainer.policy.trained) != freeze
    for name, parameter in trainer.policy.trained.items():
        torch.testing.assert_close(parameter.grad.cpu(), model.get_parameter(name).grad, atol=1e-4, rtol=1e-3)


@pytest.mark.parametrize("lora", [None, {"rank": 2}])
def test_sampler_and_trainer_agree_after_an_update_and_a_checkpoint_has_the_processor(folder, tmp_path, lora):
    trainer = make_trainer(folder, algorithm="ppo", kl_coef=0.1, lora=lora)
    engine, policy = make_engine(folder, lora=lora), trainer.policy
    for _ in range(2):
        metrics = step(trainer, groups := sample_groups(engine, policy))
        assert metrics["sampling/sampling_logp_difference/mean"] < 1e-5
    assert abs(metrics["kl"]) > 1e-3 and not any("vision_model" in name for name in policy.trained)
    save_tensors(trainer, transformers.AutoTokenizer.from_pretrained(folder), folder, tmp_path)
    processed = transformers.AutoProcessor.from_pretrained(tmp_path)(text=TEXT, images=[Image.new("RGB", (40, 30))])
    assert list(processed["input_ids"][0]) == groups[0][0].samples[0].prompt_ids
    resumed = make_trainer(folder, saved=tmp_path, lora=lora).policy
    assert resumed.score([4, 5, 6, 7]) == pytest.approx(policy.score([4, 5, 6, 7]), abs=1e-6)


def test_a_sampled_image_token_is_only_a_token(folder, monkeypatch):
    found = []
    for _ in ("fast", "plain"):
        trainer = make_trainer(folder)
        ids, mark = trainer.policy.reader.read(TEXT, [encoded("red")])[0], trainer.policy.model.config.image_token_id
        samples = [Sample(ids, [mark, n], [1, 1], [-5, -5], [0, 0], "stop", "", [encoded("red")]) for n in (5, 6)]
        found.append(step(trainer, [[Episode([each], n) for n, each in enumerate(samples)]])["grad_norm"])
        monkeypatch.setattr(network, "use_fast_path", lambda model: None)
    assert found[0] == pytest.approx(found[1], rel=1e-4)


def test_a_text_model_refuses_what_is_for_images(tiny_model):
    with pytest.raises(ConfigError, match="freeze_vision"):
        make_trainer(tiny_model, freeze_vision=False)
    with pytest.raises(ConfigError, match="has images"):
        step(make_trainer(tiny_model), [[Episode([Sample([1], [2], [1], [-1], [0], "stop", "", [encoded("red")])], 1)]])
