"""Packed training of hybrids, against plain transformers on one sample at a time."""

import contextlib
import functools
import inspect
import random
import sys
import types

import pytest
import torch
from transformers.models.qwen3_5 import modeling_qwen3_5

from realsys import config
from realsys.models import chunked_scans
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


def check_gradients(folder, family, place, **settings):
    """`place` is a context that gives the device."""
    settings, model = config.TrainerConfig(**settings), make_family(family)
    adapter = Adapter(model, settings.lora, True).weights if settings.lora else {}
    with place as device:
        policy = Policy(save_family(folder, family), torch.float32, device, settings)
        for name, weight in adapter.items():
            policy.weights[name].detach().copy_(weight.detach().normal_(std=0.05))
        (batch,) = policy.micro_batches([Item(each) for each in samples()], 1000)
        logprobs = policy.logprobs(batch, 1.0).logprobs
        logprobs.sum().backward()
        logprobs, gradients = logprobs.detach().cpu(), {name: each.grad.cpu() for name, each in policy.trained.items()}
    assert len(batch.ids) == sum(length + sum(answers) - len(answers) for length, answers in GROUPS)
    alone = [item.sample for item in batch.items]
    expected = torch.cat([plain_logprobs(model, each.prompt_ids, each.output_ids) for each in alone])
    expected.sum().backward()
    torch.testing.assert_close(logprobs, expected.detach(), atol=1e-4, rtol=0)
    trained = {name: each.grad for name, each in model.named_parameters() if each.requires_grad}
    assert trained.keys() == gradients.keys() and any("linear_attn" in name or "mamba" in name for name in trained)
    for name, gradient in trained.items():
        assert (gradients[name] - gradient).norm() <= 1e-3 * gradient.norm(), name


@pytest.mark.parametrize(("family", "lora"), [("qwen3_5_text", {"rank": 2}), ("bamba", None)])
def test_log_probabilities_and_gradients_are_those_of_each_sample_alone(tmp_path, monkeypatch, family, lora):
    monkeypatch.setattr(chunked_scans, "PIECE_TOKENS", 128)
    cpu = contextlib.nullcontext(torch.device("cpu"))
    check_gradients(tmp_path, family, cpu, activation_checkpointing=True, lora=lora)


@pytest.mark.parametrize("sound", [True, pytest.param(False, marks=pytest.mark.slow)])
def test_a_gpu_uses_the_maker_s_kernel_unless_it_loses_the_states_gradients(tmp_path, monkeypatch, caplog, sound):
    """flash-linear-attention needs a card, so transformers' own function stands in for it."""
    torch_scan, lengths = inspect.unwrap(modeling_qwen3_5.torch_chunk_gated_delta_rule), []

    @functools.wraps(torch_scan)
    def kernel(q, k, v, initial_state=None, **options):
        lengths.extend([q.shape[1]] if q.is_cuda else [])
        first = initial_state if sound or initial_state is None else initial_state.detach()
        return torch_scan(q, k, v, initial_state=first, **options)

    monkeypatch.setitem(sys.modules, "fla", types.ModuleType("fla"))
    monkeypatch.setattr(modeling_qwen3_5, "torch_chunk_gated_delta_rule", kernel)
    check_gradients(tmp_path, "qwen3_5_text", real_or_simulated(), activation_checkpointing=True)
    assert (134 in lengths) == sound != ("the scan kernel of fla failed" in caplog.text)
