"""`model` names an adapter. Plain peft makes it, and gives the log-probabilities that it must have."""

import json

import huggingface_hub
import peft
import pytest
import torch
from safetensors.torch import load_file

from realsys.config.file import load_config
from realsys.errors import ConfigError
from realsys.manifest import write_manifest
from realsys.models.deferred import defer_weights
from realsys.models.outline import meta_model
from realsys.models.saved_adapter import open_adapter
from realsys.models.source import find_model, model_digest
from realsys.models.tokenizer import load_tokenizer
from realsys.rollout.episode import Sample
from realsys.runs.given_adapter import check_weights, take_adapter
from realsys.training.checkpoint import add_merged, save_tensors
from realsys.training.packing import Item, pack
from realsys.training.policy import Reference
from support.families import load_plainly, make_family, save_family
from support.tiny import make_model, make_tokenizer, plain_logprobs, save_model, write_task
from support.training import make_trainer, rough_groups, step

IDS = list(range(1, 12))


def scores(model):
    return pytest.approx(plain_logprobs(model, IDS[:1], IDS[1:]).tolist(), abs=1e-4)


def save_adapter(folder, family=None, **options):
    """Returns the model with the adapter. Its base is in `folder`/base, and the adapter in `folder`/peft."""
    source = save_family(folder / "base", family) if family else save_model(folder / "base")
    base = make_family(family) if family else make_model()
    base.name_or_path = source
    config = peft.LoraConfig(**{"r": 4, "lora_alpha": 2, "init_lora_weights": False} | options)
    (adapted := peft.get_peft_model(base, config).eval()).save_pretrained(folder / "peft")
    return adapted


def take(folder, lora=True, model="peft"):
    """The model's folder, and the LoRA settings, as a run would have them."""
    run = load_config(write_task(folder, str(folder / model), trainer={"lora": lora}))
    check_weights(found := find_model(run.model, lora=bool(run.trainer.lora)))
    take_adapter(run, found)
    return found, run.trainer.lora and run.trainer.lora.model_dump()


@pytest.mark.parametrize("lora", [True, False])
@pytest.mark.parametrize(
    "options",
    [
        {"target_modules": "all-linear"},
        {"target_modules": ["q_proj", "down_proj"], "layers_to_transform": [1], "use_rslora": True},
        {"target_modules": "all-linear", "family": "qwen3_moe"},
    ],
    ids=["all", "some", "experts"],
)
def test_training_starts_from_the_adapter_which_is_the_kl_s_reference(tmp_path, options, lora):
    theirs = save_adapter(tmp_path, **options)
    folder, settings = take(tmp_path, lora)
    policy = (trainer := make_trainer(folder, lora=settings, kl_coef=0.1)).policy
    assert policy.score(IDS) == scores(theirs)
    with theirs.disable_adapter():
        assert policy.score(IDS) != scores(theirs)
    step(trainer, rough_groups(theirs)[:1])
    batch = pack([Item(Sample(IDS[:1], IDS[1:], [1] * 10, [], [], "length"))], 0)[0]
    assert Reference(policy).logprobs(batch, 1.0).tolist() == scores(theirs) != (trained := policy.score(IDS))

    (saved := tmp_path / "saved").mkdir()
    save_tensors(trainer, make_tokenizer(), str(tmp_path / "peft"), saved)
    if lora:
        before, after = (load_file(each / "adapter_model.safetensors") for each in (tmp_path / "peft", saved))
        assert {name: x.shape for name, x in before.items()} == {name: x.shape for name, x in after.items()}
        assert peft.PeftConfig.from_pretrained(saved).base_model_name_or_path == str(tmp_path / "base")
        assert take(tmp_path, model="saved")[1] == settings
        with policy.adapter.as_at_the_start():  # as the next step's passes may be, while a checkpoint is written
            add_merged(policy, saved)
    assert trained == scores(load_plainly(saved, type(theirs.get_base_model())))
    assert make_trainer(folder, saved=saved, lora=settings).policy.score(IDS) == pytest.approx(trained, abs=1e-5)


def test_a_rank_reads_its_rows_with_the_adapter_merged_in(tmp_path):
    merged = save_adapter(tmp_path, "qwen3_moe", target_modules="all-linear").merge_and_unload()
    folder = find_model(str(tmp_path / "peft"))
    for name, read in defer_weights(folder, folder, torch.float32, torch.device("cpu")).take_readers().items():
        expected = merged.get_parameter(name)[1:3]
        read(1, rows := torch.empty(expected.shape))
        torch.testing.assert_close(rows, expected)


def test_settings_that_are_given_must_be_the_adapter_s(tmp_path):
    save_adapter(tmp_path, target_modules=["q_proj", "v_proj"])
    expected = {"rank": 4, "alpha": 2, "target_modules": ["q_proj", "v_proj"], "merge": "never"}
    assert take(tmp_path, {"rank": 4, "merge": "never"})[1] == take(tmp_path, expected)[1] == expected
    assert take(tmp_path, {"target_modules": ["v_proj", "self_attn.q_proj"]})[1]["rank"] == 4
    for key, value in {"rank": 16, "alpha": 4, "target_modules": "all-linear"}.items():
        with pytest.raises(ConfigError, match=f"trainer.lora.{key} is .*, and the adapter .* has"):
            take(tmp_path, {key: value})


@pytest.mark.parametrize(
    "options, cause",
    [
        ({"use_dora": True}, "has use_dora"),
        ({"modules_to_save": ["norm"]}, "also holds .*norm"),
        ({"alpha_pattern": {"q_proj": 9}}, "different ranks or scales"),
        ({"init_lora_weights": "pissa"}, "changes the base model"),
    ],
)
def test_what_is_not_plain_lora_is_refused(tmp_path, options, cause):
    save_adapter(tmp_path, **options)
    with pytest.raises(ConfigError, match=f"{cause}.*merge_and_unload"):
        take(tmp_path, lora=False)


def test_another_or_a_missing_base_is_refused(tmp_path):
    save_adapter(tmp_path)
    save_model(tmp_path / "base", "qwen3")
    with pytest.raises(ConfigError, match="does not fit its base model: size mismatch"):
        take(tmp_path)
    (tmp_path / "base").rename(tmp_path / "moved")
    with pytest.raises(ConfigError, match=r"no folder .*base\. It is the base model that .*adapter_config\.json names"):
        take(tmp_path)


def test_an_adapter_on_the_hub_brings_its_own_chat_template(tmp_path, monkeypatch):
    save_adapter(tmp_path)
    (tokenizer := make_tokenizer()).chat_template = "its own"
    tokenizer.save_pretrained(tmp_path / "peft")
    config = tmp_path / "peft/adapter_config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"base_model_name_or_path": "me/base"}))
    monkeypatch.setattr(huggingface_hub, "snapshot_download", lambda name, **options: tmp_path / name[3:])
    assert load_tokenizer(folder := find_model("me/peft")).chat_template == "its own"
    assert model_digest(folder) != model_digest(find_model("me/base"))

    (final := tmp_path / "final").mkdir()  # where the adapter lies beside the merged model, which has the tokenizer
    folder, settings = take(tmp_path)
    trainer = make_trainer(folder, lora=settings)
    save_tensors(trainer, tokenizer, "me/peft", final)
    add_merged(trainer.policy, final)
    write_manifest(final, None)
    assert load_tokenizer(find_model(str(final / "adapter"))).chat_template == "its own"
    assert peft.PeftConfig.from_pretrained(final / "adapter").base_model_name_or_path == "me/base"


def test_an_adapter_that_is_merged_in_bfloat16_keeps_changes_below_the_precision(tmp_path):
    save_adapter(tmp_path, target_modules=["q_proj"])
    adapter = open_adapter(model := meta_model(str(tmp_path / "base")), tmp_path / "peft")
    name, like = next(each for each in model.named_parameters() if "q_proj.weight" in each[0])
    adapter.merge_rows(name, 0, change := torch.zeros(like.shape))
    start = torch.full(like.shape, 1536 * 2 ** change.abs().max().log2().ceil().item(), dtype=torch.bfloat16)
    assert torch.equal((start + change).bfloat16(), start)  # rounded to the nearest, nothing would be left
    adapter.merge_rows(name, 0, whole := start.clone())
    adapter.merge_rows(name, 3, part := start[3:].clone())
    assert ((whole - start) * change).min() >= 0 < ((whole - start) * change).sum() and torch.equal(part, whole[3:])
