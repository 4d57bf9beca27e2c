"""LoRA on mixtures of experts, against plain peft."""

import peft
import pytest
import torch
from safetensors.torch import load_file, save_file

from realsys.config.training import LoraConfig
from realsys.errors import ConfigError
from realsys.models.adapter_folder import ADAPTER_WEIGHTS
from realsys.models.lora import Adapter
from realsys.models.outline import outline
from realsys.serving.engine.sequence import Sequence
from realsys.training.checkpoint import add_merged, load_state, save_tensors
from realsys.training.packing import Item, pack
from realsys.training.policy import Reference
from support.experts import expert_families
from support.families import load_plainly, make_family, save_family
from support.tiny import make_tokenizer, plain_logprobs
from support.training import generate, make_engine, make_trainer, rough_groups, step

IDS = list(range(1, 12))
LORA = {"rank": 2}


def scores(model):
    return pytest.approx(plain_logprobs(model, IDS[:1], IDS[1:]).tolist(), abs=1e-4)


def adapter_shapes(model):
    return {name: each.shape for name, each in model.named_parameters() if "lora_" in name}


def save(trainer, source, folder):
    folder.mkdir()
    save_tensors(trainer, make_tokenizer(), source, folder)
    return folder


@pytest.mark.parametrize("name", expert_families("deepseek_v3", "gpt_oss"))
def test_the_default_adapter_trains_the_experts_and_is_peft_s(tmp_path, name):
    source, base = save_family(tmp_path / "base", name), make_family(name)
    trainer, groups = make_trainer(source, lora=LORA, kl_coef=0.1), rough_groups(base)[:1]
    assert abs(step(trainer, groups)["kl"]) < 1e-5 < step(trainer, groups)["kl"]
    policy, trained = trainer.policy, trainer.policy.score(IDS)
    planned = outline(source).adapter_parameters(LoraConfig(**LORA), True)
    assert planned == pytest.approx(sum(each.numel() for each in policy.weights.values()), rel=0.1)
    (sample,) = generate(make_engine(source, lora=LORA), policy, [Sequence([5, 6], 4)])
    assert sample.logprobs == pytest.approx(policy.score([5, 6, *sample.output_ids])[1:], abs=1e-4)
    reference = Reference(policy).logprobs(pack([Item(sample)], 0)[0], 1.0)
    assert reference.tolist() == pytest.approx(plain_logprobs(base, [5, 6], sample.output_ids).tolist(), abs=1e-4)

    # Plain peft loads it on the original class, and gives the same log-probabilities and gradients.
    saved = save(trainer, source, tmp_path / "saved")
    theirs = peft.PeftModel.from_pretrained(make_family(name), saved, is_trainable=True).get_base_model().eval()
    assert trained == scores(theirs) and trained != scores(base)
    plain_logprobs(theirs, [5, 6], sample.output_ids).sum().backward()
    trainer.optimizer.zero_grad()
    policy.logprobs(pack([Item(sample)], 0)[0], 1.0).logprobs.sum().backward()
    assert adapter_shapes(theirs).keys() == policy.weights.keys()
    for key, each in policy.weights.items():
        if (grad := theirs.get_parameter(key).grad) is None:  # Jamba reads one layer's weight, and never calls it
            grad = torch.zeros(each.shape)
        torch.testing.assert_close(each.grad.cpu(), grad, atol=1e-4, rtol=1e-3, msg=key)

    assert make_trainer(source, saved=saved, lora=LORA).policy.score(IDS) == trained
    add_merged(policy, saved)
    merged = load_plainly(saved, type(base))
    assert trained == scores(merged)
    stacked = [key for key, each in base.named_parameters() if ".experts." in key and each.ndim == 3]
    assert stacked and not any(torch.equal(base.get_parameter(key), merged.get_parameter(key)) for key in stacked)
    base.load_state_dict(Adapter(make_family(name), LoraConfig(**LORA), True).merged(policy.weights), strict=False)
    assert trained == scores(base)


@pytest.mark.parametrize(
    ("name", "targets"),
    [
        ("qwen3_moe", "all-linear"),
        ("mixtral", "all-linear"),
        ("deepseek_v3", "all-linear"),
        ("deepseek_v3", ["gate_proj", "up_proj"]),
        ("qwen3_moe", ["gate", "down_proj"]),
    ],
)
def test_the_targets_are_those_that_peft_would_choose(name, targets):
    Adapter(ours := make_family(name), LoraConfig(rank=2, target_modules=targets), True)
    peft.get_peft_model(theirs := make_family(name), peft.LoraConfig(r=2, target_modules=targets))
    assert adapter_shapes(ours) == adapter_shapes(theirs) and any(".experts." in key for key in adapter_shapes(ours))


def test_mamba_s_output_projection_is_left_out_where_peft_refuses_it():
    model = make_family("falcon_h1")
    with pytest.raises(ConfigError, match="'out_proj' is no linear layer that can be adapted"):
        Adapter(model, LoraConfig(target_modules="out_proj"), True)
    names = " ".join(Adapter(model, LoraConfig(), True).weights)
    assert "mamba.in_proj" in names and "out_proj" not in names


def test_a_checkpoint_without_adapters_for_the_experts_resumes(tmp_path, caplog):
    """The first release wrote such checkpoints."""
    source, groups = save_family(tmp_path / "base", "qwen3_moe"), rough_groups(make_family("qwen3_moe"))[:1]
    attention = LORA | {"target_modules": ["q_proj", "k_proj", "v_proj", "o_proj"]}
    step(old := make_trainer(source, lora=attention, algorithm="ppo"), groups)
    saved = save(old, source, tmp_path / "old")
    load_state(resumed := make_trainer(source, saved=saved, lora=LORA, algorithm="ppo"), saved)
    assert resumed.policy.score(IDS) == pytest.approx(old.policy.score(IDS), abs=1e-5)
    assert "no adapters for the experts" in caplog.text
    step(resumed, groups)
    assert all(each.any() for each in resumed.policy.weights.values())

    saved = save(resumed, source, tmp_path / "new")
    save_file(
        {key: each for key, each in load_file(saved / ADAPTER_WEIGHTS).items() if "experts" not in key}, saved / "cut"
    )
    (saved / "cut").replace(saved / ADAPTER_WEIGHTS)
    with pytest.raises(ConfigError, match=r"lacks .*experts"):
        make_trainer(source, saved=saved, lora=LORA)
