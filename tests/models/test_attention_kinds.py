"""Sinks, soft caps, latent attention and shared KV in whole models. test_families.py has their plainest use."""

import pytest
import torch

from realsys import config
from realsys.models.attention import use_fast_path
from realsys.models.loading import load_model
from realsys.models.outline import outline
from realsys.serving.engine import Engine
from realsys.serving.engine.kv_cache import bytes_per_token
from realsys.serving.engine.sequence import Sequence
from realsys.serving.engine.sleep import PARTS
from realsys.training.packing import Item, pack
from realsys.training.policy import Policy
from support.families import make_family, save_family
from support.simulated_cuda import real_or_simulated
from support.tiny import plain_logprobs
from support.training import generate, make_engine, make_trainer, rough_groups

CPU = torch.device("cpu")
PROMPT = [3 + 7 * i % 25 for i in range(21)]


@pytest.mark.parametrize(
    ("name", "numbers"),
    [
        ("deepseek_v3", 2 * (16 + 16)),  # a latent and a rotary key; expanded, each layer would have 4 * 48
        ("gemma4_text", 2 * 2 * (16 + 32)),  # two of its four layers have keys, of 16 and of 32 numbers
        ("kimi_linear", 16 + 16),  # its linear layer has a `k_proj` too
        ("phi3", 2 * 2 * 2 * 8),  # with one projection for queries, keys and values
        ("nemotron_h", 2 * 2 * 16),
    ],
)
def test_the_cache_holds_only_what_it_must_and_the_plan_knows_its_size(tmp_path, name, numbers):
    (model := make_family(name)).save_pretrained(tmp_path)
    shape = use_fast_path(model, decoding=True).kv
    assert bytes_per_token(shape, torch.float32) == 4 * outline(str(tmp_path)).cached == 4 * numbers


@pytest.mark.parametrize("name", ["gpt_oss", "deepseek_v3", "gemma2", "gemma4_text"])
def test_cuda_graphs_follow_an_update_and_a_sleep(tmp_path, name, caplog):
    model, new = load_model(save_family(tmp_path, name), torch.float32, CPU), make_family(name, seed=1)
    new.load_state_dict(dict(model.named_buffers()), strict=False)
    with real_or_simulated() as device:
        engine = Engine(model, device=device, kv_cache_tokens=128, max_running=2)
        assert engine.graphs.enabled and "trial" not in caplog.text
        engine.swap({key: each.detach() for key, each in new.named_parameters()}, 1)
        engine.sleep(PARTS)
        engine.wake(PARTS)
        engine.waiting.extend(sequences := [Sequence(PROMPT[:length], 4, seed=0) for length in (2, 14)])
        while engine.busy:
            engine.step()
    for each in sequences:
        assert each.logprobs == pytest.approx(plain_logprobs(new, each.prompt, each.output).tolist(), abs=1e-4)


@pytest.mark.parametrize("name", ["gpt_oss", "gemma4_text"])
def test_training_on_cuda_with_activation_checkpointing_gives_transformers_gradient(tmp_path, name):
    original = make_family(name)
    samples = [episode.samples[0] for episode in rough_groups(original, turns=1)[1]]
    for each in samples:
        (plain_logprobs(original, each.prompt_ids, each.output_ids) * torch.tensor(each.loss_mask)).sum().backward()
    with real_or_simulated() as device:
        settings = config.TrainerConfig(activation_checkpointing=True)
        policy = Policy(save_family(tmp_path, name), torch.float32, device, settings)
        (batch,) = pack([Item(each) for each in samples], 1000)
        policy.logprobs(batch, 1.0).logprobs.sum().backward()
        for key, each in original.named_parameters():
            assert (policy.trained[key].grad.cpu() - each.grad).norm() <= 1e-3 * each.grad.norm() + 1e-5, key


def test_decoding_from_the_latent_sees_an_adapter_on_its_expansion(tmp_path):
    folder, lora = save_family(tmp_path, "deepseek_v3"), {"rank": 3, "alpha": 5, "target_modules": ["kv_b_proj"]}
    policy, engine = make_trainer(folder, lora=lora).policy, make_engine(folder, lora=lora)
    assert all(layer.latent for layer in engine.path.kv.layers.values())
    before = policy.score(PROMPT)
    for each in policy.weights.values():
        each.data.normal_(std=0.2)
    assert policy.score(PROMPT) != pytest.approx(before, abs=0.1)
    (sample,) = generate(engine, policy, [Sequence(PROMPT, 8)])
    assert sample.logprobs == pytest.approx(policy.score(PROMPT + sample.output_ids)[-8:], abs=1e-4)
