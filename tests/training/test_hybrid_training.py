"""Packed training of hybrids, against plain transformers on one sample at a time."""

import random

import pytest
import torch

from realsys import config
from realsys.models import recurrent
from realsys.models.lora import Adapter
from realsys.rollout.episode import Sample
from realsys.training.packing import Item
from realsys.training.policy import Policy
from support.families import make_family, save_family
from support.simulated_cuda import real_or_simulated
from support.tiny import WORDS, plain_logprobs

# Prompts shorter than a convolution, answers with no input token, and lengths that fall into several batches.
GROUPS = [(70, [1, 3, 135]), (1, [2, 66]), (2, [1]), (9, [7, 7])]


def samples():
    rng = random.Random(0)
    for length, answers in GROUPS:
        prompt = rng.choices(range(len(WORDS)), k=length)
        for size in answers:
            yield Sample(prompt, rng.choices(range(len(WORDS)), k=size), [1] * size, [], [], "length")


def packed_gradients(folder, device, settings, adapter=None):
    policy = Policy(folder, torch.float32, device, config.TrainerConfig(**settings))
    for name, weight in adapter.weights.items() if adapter else ():
        policy.weights[name].detach().copy_(weight.detach())
    (batch,) = policy.micro_batches([Item(each) for each in samples()], 1000)
    assert len(batch.ids) == sum(length + sum(answers) - len(answers) for length, answers in GROUPS)
    logprobs = policy.logprobs(batch, 1.0).logprobs
    logprobs.sum().backward()
    return batch, logprobs.detach().cpu(), {name: each.grad.cpu() for name, each in policy.trained.items()}


@pytest.mark.parametrize(
    ("family", "on_gpu", "settings"),
    [
        ("qwen3_5_text", False, {"activation_checkpointing": True, "lora": {"rank": 2}}),
        ("qwen3_5_text", True, {}),
        ("bamba", False, {"activation_checkpointing": True}),
    ],
)
def test_log_probabilities_and_gradients_are_those_of_each_sample_alone(
    tmp_path, monkeypatch, family, on_gpu, settings
):
    monkeypatch.setattr(recurrent, "PIECE_TOKENS", 128)
    folder, model, adapter = save_family(tmp_path, family), make_family(family), None
    if "lora" in settings:
        adapter = Adapter(model, config.TrainerConfig(**settings).lora, True)
        for weight in adapter.weights.values():
            torch.nn.init.normal_(weight, std=0.05)
    if on_gpu:
        with real_or_simulated() as device:
            batch, logprobs, gradients = packed_gradients(folder, device, settings)
    else:
        batch, logprobs, gradients = packed_gradients(folder, torch.device("cpu"), settings, adapter)
    expected = torch.cat(
        [plain_logprobs(model, item.sample.prompt_ids, item.sample.output_ids) for item in batch.items]
    )
    expected.sum().backward()
    torch.testing.assert_close(logprobs, expected.detach(), atol=1e-4, rtol=0)
    trained = {name: each.grad for name, each in model.named_parameters() if each.requires_grad}
    assert trained.keys() == gradients.keys() and any("linear_attn" in name or "mamba" in name for name in trained)
    for name, gradient in trained.items():
        assert (gradients[name] - gradient).norm() <= 1e-3 * gradient.norm(), name
