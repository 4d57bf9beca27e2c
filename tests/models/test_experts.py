"""Mixtures of experts: the grouped products, their trials, and routers that stay in float32."""

import pytest
import torch

from realsys.models import experts
from realsys.models.cpu import experts as cpu
from realsys.models.loading import kept_in_float32, load_model
from realsys.serving.engine.sequence import Sequence
from realsys.training.checkpoint import save_tensors
from support.experts import expert_families
from support.families import make_family, save_family
from support.simulated_cuda import CUDA, real_or_simulated
from support.tiny import make_tokenizer, plain_logprobs
from support.training import generate, make_engine, make_trainer, rough_groups, step
from support.training_kernel_checks import check_grouped_products
from support.versions import read_version, write_shard

CPU = torch.device("cpu")
IDS = list(range(2, 9))


def test_the_cpu_s_grouped_products_agree_with_float64(caplog):
    check_grouped_products("cpu", cpu)
    assert not caplog.text  # so the C kernel compiled


@pytest.mark.parametrize("name", expert_families("gpt_oss", "nemotron_h"))
def test_grouped_experts_give_the_plain_gradients_and_an_idle_expert_gets_zero(name):
    plain, grouped = make_family(name), make_family(name)
    experts.use_grouped_experts(grouped)
    assert grouped.config._experts_implementation == "realsys"
    for model in (plain, grouped):
        plain_logprobs(model, [5], [7]).sum().backward()  # one token, which can't reach all experts
    for (key, ours), theirs in zip(grouped.named_parameters(), plain.parameters(), strict=True):
        if theirs.grad is not None:
            torch.testing.assert_close(ours.grad, theirs.grad, atol=1e-5, rtol=1e-4, msg=key)
    layers = list(filter(experts.is_experts, grouped.modules()))
    assert layers and all(each.down_proj.grad.flatten(1).any(1).sum() == 2 for each in layers)


def test_experts_that_fail_their_trial_stay_transformers_own(monkeypatch, caplog):
    model, right = make_family("qwen3_moe"), experts._grouped_experts
    monkeypatch.setitem(experts.ALL_EXPERTS_FUNCTIONS._global_mapping, "realsys", lambda *args: 1.1 * right(*args))
    experts.use_grouped_experts(model)
    assert model.config._experts_implementation == "eager" and "the grouped experts failed its" in caplog.text


@pytest.mark.parametrize("lora", [None, pytest.param({"rank": 2}, marks=pytest.mark.slow)])
def test_on_a_gpu_experts_decode_in_graphs_and_follow_an_update(tmp_path, lora, caplog):
    source, groups = save_family(tmp_path, "qwen3_moe"), rough_groups(make_family("qwen3_moe"))[:1]
    torch.manual_seed(0)
    step(on_cpu := make_trainer(source, device=CPU, lora=lora, adam_eps=1e-2), groups)
    with real_or_simulated():
        torch.manual_seed(0)
        step(trainer := make_trainer(source, device=CUDA, lora=lora, adam_eps=1e-2), groups)
        engine = make_engine(source, lora=lora, device=CUDA)
        (sample,) = generate(engine, trainer.policy, [Sequence([5, 6], 4)])
        assert engine.graphs.enabled and not caplog.text
    assert sample.logprobs == pytest.approx(on_cpu.policy.score([5, 6, *sample.output_ids])[1:], abs=1e-4)


@pytest.mark.parametrize("name", expert_families("glm4_moe"))
def test_float32_routers_and_their_biases_are_never_rounded(tmp_path, name):
    source, original = save_family(tmp_path / "source", name), make_family(name)
    engine, trainer = make_engine(source, torch.bfloat16), make_trainer(source, torch.bfloat16)
    kept = {key for key, each in engine.weights.items() if each.dtype is torch.float32}
    assert kept == kept_in_float32(original, torch.bfloat16) - dict(original.named_buffers()).keys()
    assert kept or name != "glm4_moe"

    step(trainer, rough_groups(original)[:1])
    version = {"shards": [write_shard(trainer.policy.shard, tmp_path / "version")]}
    engine.swap(read_version(version, engine.weights), 1)
    (saved := tmp_path / "saved").mkdir()
    save_tensors(trainer, make_tokenizer(), source, saved)
    final = load_model(str(saved), torch.float32, CPU)
    for key in kept:
        assert torch.equal(engine.weights[key].cpu(), final.get_parameter(key))
        assert not torch.equal(final.get_parameter(key), original.get_parameter(key))
    for key, bias in ((key, each) for key, each in original.named_buffers() if key.endswith("_bias")):
        for model in (engine.model, trainer.policy.model, final):
            assert torch.equal(model.get_buffer(key).cpu(), bias)
