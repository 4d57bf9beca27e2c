"""Where a model's context ends, and that the sampler, the trainer and transformers agree up to there."""

import json

import pytest
import torch
import transformers

from realsys.cli import main
from realsys.config.file import load_config
from realsys.errors import ConfigError
from realsys.memory.workload import run_workload
from realsys.models.context import context_range
from realsys.models.loading import load_model
from realsys.models.outline import meta_model, outline, outline_of
from realsys.serving.engine import Engine
from realsys.serving.engine.sequence import Sequence
from realsys.training.policy import Policy
from support.simulated_cuda import real_or_simulated
from support.tiny import make_model, make_tokenizer, plain_logprobs, write_task

CPU = torch.device("cpu")
LONGROPE = {"rope_type": "longrope", "short_factor": [1, 1.1, 1.2, 1.3], "long_factor": [2, 4, 8, 16]}
# The model's type, its RoPE, the other settings, and the default and the longest context.
CASES = {
    "longrope": ("phi3", LONGROPE, {"max_position_embeddings": 256, "original_max_position_embeddings": 40}, 40, 40),
    "dynamic": ("llama", {"rope_type": "dynamic", "factor": 4.0}, {"max_position_embeddings": 40}, 40, 40),
    "yarn": (
        "qwen2",
        {"rope_type": "yarn", "factor": 2.0, "original_max_position_embeddings": 32},
        {"max_position_embeddings": 32},
        32,
        64,
    ),
}


def save_case(folder, name):
    kind, rope, settings, *_ = CASES[name]
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 4, "num_key_value_heads": 2}
    tokens = {"vocab_size": 32, "bos_token_id": None, "eos_token_id": 0, "pad_token_id": None}
    config = transformers.AutoConfig.for_model(
        kind, num_hidden_layers=1, initializer_range=0.3, rope_parameters=dict(rope), **sizes, **tokens, **settings
    )
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager").eval()
    model.save_pretrained(folder)
    make_tokenizer().save_pretrained(folder)
    return model.requires_grad_(False)


@pytest.mark.parametrize("name", CASES)
def test_sampler_and_trainer_agree_up_to_the_end_of_the_context(tmp_path, name, caplog):
    original, folder, (default, limit) = save_case(tmp_path, name), str(tmp_path), CASES[name][3:]
    for shape in (outline(folder), outline_of(meta_model(folder))):
        assert (shape.context, shape.with_context(limit).context) == (default, limit)
    assert Engine(load_model(folder, torch.float32, CPU), max_running=1).context == default
    with pytest.raises(ConfigError, match=f"max_context is {limit + 1}, .* ends at {limit} tokens"):
        Engine(load_model(folder, torch.float32, CPU), max_context=limit + 1)
    with real_or_simulated() as device:
        engine = Engine(load_model(folder, torch.float32, CPU), device=device, max_running=2, max_context=limit)
        assert engine.context == limit and engine.graphs.enabled and "trial" not in caplog.text
        engine.submit(sequence := Sequence([3 + i % 20 for i in range(limit - 10)], 10, seed=0))
        while engine.busy:
            engine.step()
    expected = pytest.approx(plain_logprobs(original, sequence.prompt, sequence.output).tolist(), abs=1e-4)
    assert len(sequence.output) == 10 and sequence.logprobs == expected
    assert Policy(folder, torch.float32, CPU).score(sequence.prompt + sequence.output)[-10:] == expected


def test_a_context_that_the_model_lacks_is_refused_by_its_key(tmp_path, capsys):
    save_case(model := tmp_path / "model", "yarn")
    assert main(["serve", str(model), "--max-context", "65"]) == 2
    assert "--max-context is 65, but the model's context ends at 64 tokens" in capsys.readouterr().err
    run = load_config(write_task(tmp_path, str(model)), ["server.max_context=64"])
    assert run_workload(run, outline(str(model)), "float32", 9).context == 64
    run.server.max_context = 65
    with pytest.raises(ConfigError, match=r"server\.max_context is 65"):
        run_workload(run, outline(str(model)), "float32", 9)


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        # As Phi-3.5's and Qwen3's model cards write them, with the keys of transformers 4.
        ('{"original_max_position_embeddings": 4096, "rope_scaling": {"type": "su", "long_factor": [1]}}', (4096,) * 2),
        ('{"rope_scaling": {"type": "yarn", "factor": 4, "original_max_position_embeddings": 32768}}', (40960, 131072)),
        ('{"rope_scaling": {"rope_type": "llama3", "factor": 8, "original_max_position_embeddings": 8}}', (40960,) * 2),
        ('{"rope_parameters": {"a": {"rope_type": "yarn", "factor": 2}, "b": {"rope_type": "dynamic"}}}', (40960,) * 2),
        ('{"rope_scaling": null}', (40960, 40960)),
    ],
)
def test_the_context_is_read_from_config_json(settings, expected):
    assert context_range({"max_position_embeddings": 40960} | json.loads(settings)) == expected


def test_a_model_that_declares_no_context_takes_any():
    model = make_model("plain")
    del model.config.max_position_embeddings
    assert outline_of(model).with_context(9000).context == Engine(model, max_context=9000).context == 9000
