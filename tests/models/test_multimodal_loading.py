"""Models with towers keep their architecture, train on text, and resume from checkpoints that held only the decoder."""

import json
from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from realsys.models.loading import load_model
from realsys.models.outline import meta_model, outline, outline_of
from realsys.models.source import find_model, why_no_images
from realsys.rollout.episode import Episode
from realsys.serving.engine.sequence import Sequence
from realsys.training.checkpoint import load_state, save_tensors
from support.tiny import plain_logprobs
from support.training import DEVICE, TEMPERATURE, flat, generate, make_engine, make_trainer, step
from support.vlms import save_vlm

IDS = [20, 31, 42, 53, 64]


def sample_group(folder, policy, lora=None):
    sequences = [Sequence(IDS, 4, TEMPERATURE, seed=seed) for seed in range(3)]
    samples = generate(make_engine(folder, lora=lora), policy, sequences)
    return [[Episode([sample], reward) for reward, sample in enumerate(samples)]]


@pytest.mark.parametrize("name", ["qwen3_vl", "gemma4"])
def test_the_outline_counts_as_vision_what_the_trainer_freezes(tmp_path, name):
    folder = save_vlm(tmp_path, name, processor=False)
    shape, policy = outline_of(meta_model(folder)), make_trainer(folder).policy
    assert shape.parameters - shape.vision == len(flat(policy.trained.values()))
    assert outline(folder).vision == shape.vision
    assert policy.reader is None and "has no processor" in why_no_images(folder)


def test_a_fine_tune_that_dropped_its_tower_loads_as_a_text_model(tmp_path):
    path = Path(save_vlm(tmp_path, "qwen3_5", processor=False), "model.safetensors")
    save_file({name: each for name, each in load_file(path).items() if "visual" not in name}, path)
    assert type(load_model(str(tmp_path), torch.float32, DEVICE)) is transformers.Qwen3_5ForCausalLM


@pytest.mark.parametrize("lora", [None, {"rank": 2}], ids=["full", "lora"])
def test_a_checkpoint_of_only_the_decoder_resumes(tmp_path, lora):
    """Format 1 loaded Qwen3.5 as Qwen3_5ForCausalLM, as a text-only folder still is."""
    folder, text, saved = save_vlm(tmp_path / "whole", "qwen3_5"), tmp_path / "text", tmp_path / "saved"
    transformers.AutoModelForCausalLM.from_pretrained(folder).save_pretrained(text)
    (tokenizer := transformers.AutoTokenizer.from_pretrained(folder)).save_pretrained(text)
    old = make_trainer(text, lora=lora, algorithm="ppo")
    step(old, groups := sample_group(text, old.policy, lora))
    save_tensors(old, tokenizer, folder, saved)
    assert not any("language_model" in name for name in load_file(saved / "trainer/optimizer.safetensors"))

    new = make_trainer(folder, saved=saved, lora=lora, algorithm="ppo")
    load_state(new, saved)
    assert type(new.policy.model) is transformers.Qwen3_5ForConditionalGeneration
    loaded = load_model(find_model(str(saved)), torch.float32, torch.device("cpu"))
    evaluated = plain_logprobs(loaded, IDS[:1], IDS[1:])
    assert evaluated.tolist() == pytest.approx(old.policy.score(IDS), abs=1e-4)
    for trainer in (old, new):  # the next update depends on Adam's state and on the critic
        step(trainer, groups)
    assert new.policy.score(IDS) == pytest.approx(old.policy.score(IDS), abs=1e-4)


def test_optimiser_state_for_a_tower_that_is_now_frozen_is_dropped(tmp_path):
    """Format 1 had Gemma 4's tower in the optimiser, though no image ever reached it."""
    folder, saved = save_vlm(tmp_path / "model", "gemma4", processor=False), tmp_path / "saved"
    old = make_trainer(folder, freeze_vision=False)
    step(old, groups := sample_group(folder, old.policy))
    save_tensors(old, transformers.AutoTokenizer.from_pretrained(folder), folder, saved)
    assert any("vision_tower" in name for name in load_file(saved / "trainer/optimizer.safetensors"))
    load_state(new := make_trainer(folder, saved=saved), saved)
    for trainer in (old, new):
        step(trainer, groups)
    assert new.policy.score(IDS) == pytest.approx(old.policy.score(IDS), abs=1e-4)


def test_a_model_whose_images_are_not_supported_says_so(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "mllama", "vision_config": {"hidden_size": 8}}))
    assert "mllama models train only on text" in why_no_images(tmp_path)
