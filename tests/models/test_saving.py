"""What comes out is what went in: the original's architecture, tensors and files. Or the model is refused."""

import json

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import realsys
from realsys.errors import ConfigError
from realsys.models.loading import load_model
from realsys.training.checkpoint import add_merged, save_tensors
from realsys.weights.export import Exporter
from support.families import save_family
from support.quantized import save_fp8, save_mxfp4
from support.tiny import EOS, make_model, make_tokenizer, save_model, write_task
from support.training import make_trainer, rough_groups, step

CPU, IDS = torch.device("cpu"), torch.tensor([[5, 9, 7, 11, 6]])
WEIGHTS = "model.safetensors"


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def edit_tensors(folder, change):
    save_file(tensors := change(load_file(folder / WEIGHTS)), folder / WEIGHTS, {"format": "pt"})
    return tensors


def train_and_save(source, folder, **settings):
    trainer = make_trainer(source, **settings)
    step(trainer, rough_groups(make_model()))
    save_tensors(trainer, make_tokenizer(), str(source), folder)
    if trainer.policy.adapter:
        add_merged(trainer.policy, folder)
    reloaded = transformers.AutoModelForCausalLM.from_pretrained(folder)
    expected = reloaded(IDS).logits[0, :-1].log_softmax(-1).gather(1, IDS[0, 1:, None]).flatten()
    assert trainer.policy.score(IDS[0].tolist()) == pytest.approx(expected.tolist(), abs=1e-4)
    return load_file(folder / WEIGHTS)


@pytest.mark.parametrize("settings", [{}, {"lora": {}}], ids=["whole", "lora"])
def test_tensors_and_files_that_transformers_ignores_are_kept(tmp_path, settings):
    source, saved = tmp_path / "source", tmp_path / "saved"
    make_model().bfloat16().save_pretrained(source)
    make_tokenizer().save_pretrained(source)
    # Qwen3's small models store their tied head too.
    extra = {"mtp.fc.weight": torch.randn(4, 4).bfloat16(), "lm_head.weight": make_model().lm_head.weight.bfloat16()}
    before = edit_tensors(source, lambda tensors: tensors | extra)
    edit_json(source / "config.json", a_key_for_vllm=[1], torch_dtype="bfloat16")
    kept = ["LICENSE", "modeling_mine.py", "video_preprocessor_config.json", "additional_chat_templates/tools.jinja"]
    stale = ["consolidated.safetensors", "model.gguf", "optimizer.pt", ".env"]
    (source / "additional_chat_templates").mkdir()
    for name in kept + stale:
        (source / name).write_text("{}")

    after = train_and_save(source, saved, **settings)
    assert after.keys() == before.keys() and torch.equal(after["mtp.fc.weight"], before["mtp.fc.weight"])
    assert torch.equal(after["lm_head.weight"], after["model.embed_tokens.weight"])
    config, original = (json.loads((folder / "config.json").read_text()) for folder in (saved, source))
    assert config == original | {"dtype": "float32", "torch_dtype": "float32"}
    for name in [*kept, "tokenizer.json", "tokenizer_config.json", "chat_template.jinja", "generation_config.json"]:
        assert (saved / name).read_bytes() == (source / name).read_bytes()
    assert not any((saved / name).exists() for name in stale)


def test_tensors_saved_without_the_base_models_prefix_are_trained_under_their_own_names(tmp_path):
    save_model(source := tmp_path / "source", "gpt2")
    before = edit_tensors(source, lambda tensors: {key.removeprefix("transformer."): x for key, x in tensors.items()})
    after = train_and_save(source, tmp_path / "saved")
    assert after.keys() == before.keys() and not torch.equal(after["wte.weight"], before["wte.weight"])


def test_an_original_with_pickled_weights_is_saved_as_safetensors(tmp_path):
    save_model(source := tmp_path / "source")
    torch.save(before := load_file(source / WEIGHTS), source / "pytorch_model.bin")
    (source / WEIGHTS).unlink()
    assert train_and_save(source, tmp_path / "saved").keys() == before.keys()
    assert not (tmp_path / "saved" / "pytorch_model.bin").exists()


@pytest.mark.parametrize("has_generation_config", [True, False])
def test_the_saved_model_stops_where_training_did(tmp_path, has_generation_config):
    save_model(source := tmp_path / "source")
    edit_json(source / "config.json", eos_token_id=9, bos_token_id=3)
    edit_json(source / "generation_config.json", eos_token_id=9, bos_token_id=3)
    if not has_generation_config:
        (source / "generation_config.json").unlink()
    train_and_save(source, tmp_path / "saved")
    found = transformers.GenerationConfig.from_pretrained(tmp_path / "saved")
    assert (found.eos_token_id, found.bos_token_id) == ([9, EOS], 3)  # only the tokenizer declares EOS


def test_an_fp8_model_is_dequantised_to_train_and_to_export(tmp_path):
    exact = save_fp8(source := tmp_path / "source")
    (source / "hf_quant_config.json").write_text("{}")
    export = Exporter(load_model(str(source), torch.float32, CPU), source, tmp_path / "exports").write({})
    torch.testing.assert_close(load_file(f"{export}/{WEIGHTS}"), exact, rtol=1e-2, atol=0)
    assert not hasattr(transformers.AutoConfig.from_pretrained(export), "quantization_config")
    assert not list((tmp_path / "exports").glob("*/hf_quant_config.json"))
    assert train_and_save(source, tmp_path / "saved").keys() == exact.keys()


def test_gpt_oss_in_mxfp4_is_dequantised_and_its_experts_train(tmp_path):
    names, experts = save_mxfp4(source := tmp_path / "source"), "model.layers.0.mlp.experts.down_proj"
    after = train_and_save(source, tmp_path / "saved", lr=1e-3)
    moved = (after[experts] - load_model(str(source), torch.float32, CPU).get_parameter(experts)).abs().max()
    assert after.keys() == names and 0 < moved < 2e-3


@pytest.mark.parametrize("untie", [False, True])
def test_an_export_is_untied_only_on_request(tmp_path, untie):
    save_family(source := tmp_path / "source", "gemma3_text")
    exporter = Exporter(load_model(str(source), torch.float32, CPU), source, tmp_path / "exports", untie)
    new = torch.randn_like(exporter.weights["model.embed_tokens.weight"])
    export = exporter.write({"model.embed_tokens.weight": new})
    added = load_file(f"{export}/{WEIGHTS}").keys() - load_file(source / WEIGHTS).keys()
    assert added == ({"lm_head.weight"} if untie else set())
    reloaded = transformers.AutoModelForCausalLM.from_pretrained(export)
    assert reloaded.config.tie_word_embeddings != untie and torch.equal(reloaded.lm_head.weight, new)


@pytest.mark.parametrize(
    ("config", "words"),
    [
        ({"model_type": "bert", "architectures": ["BertForMaskedLM"]}, "bidirectional encoder"),
        ({"model_type": "gemma3_text", "use_bidirectional_attention": True}, "bidirectional encoder"),
        ({"model_type": "bart"}, "encoder-decoder"),
        ({"model_type": "vit"}, "not a causal language model"),
        ({"model_type": "llama", "architectures": ["LlamaForSequenceClassification"]}, "not a causal language model"),
        ({"model_type": "llama", "quantization_config": {"quant_method": "awq"}}, "quantised with awq"),
        ({"model_type": "brand_new"}, "Upgrade transformers"),
        ({"model_type": "brand_new", "auto_map": {"AutoConfig": "mine.Config"}}, "runs no code"),
        ({"model_type": "llama", "hidden_size": "wide"}, "hidden_size"),
    ],
)
def test_the_dry_run_refuses_a_model_that_cannot_be_trained_in_two_lines(tmp_path, config, words):
    save_model(source := tmp_path / "source")
    (source / "config.json").write_text(json.dumps(config))
    with pytest.raises(ConfigError, match=words) as refusal:
        realsys.train(write_task(tmp_path, str(source)), dry_run=True)
    assert str(refusal.value).count("\n") == 1 and len(str(refusal.value)) < 600
