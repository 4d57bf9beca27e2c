"""Logits that are scaled, soft-capped or biased, against float64 and against transformers."""

import types

import pytest
import torch
import transformers

from realsys.models.attention import FastPath, PlainPath, use_fast_path
from realsys.models.head import Head, LogitTransform, head_of
from realsys.rollout.episode import Sample
from realsys.training import logprobs
from realsys.training.shaped_logprobs import shaped_logprobs
from realsys.training.shaping import Shaping
from support.simulated_cuda import real_or_simulated
from support.tiny import make_model

TOKENS, WORDS, TOP_K = 300, 48, 30


def reference(hidden, weight, bias, transform, targets, top_k):
    logits = transform.scale * (hidden @ weight.T + bias)
    logits = (transform.cap * torch.tanh(logits / transform.cap) if transform.cap else logits) / 0.7
    kept = logits.masked_fill(logits < logits.topk(top_k).values[:, -1:], -torch.inf)
    return kept.log_softmax(1)[range(len(targets)), targets], torch.distributions.Categorical(logits=logits).entropy()


@pytest.mark.parametrize("transform", [LogitTransform(), LogitTransform(0.25), LogitTransform(1.5, 4.0)])
@pytest.mark.parametrize("way", ["chunked", "with entropy", "shaped"])
@pytest.mark.parametrize(("place", "dtype"), [("cpu", torch.float32), ("cuda", torch.bfloat16)])
def test_the_trainer_s_head_equals_float64(monkeypatch, transform, way, place, dtype):
    for name in ("CHUNKS_KEPT", "LOGITS_AT_ONCE", "GPU_CHUNK_BYTES"):  # two chunks, of which one is computed again
        monkeypatch.setattr(logprobs, name, 1)
    torch.manual_seed(0)
    inputs = [torch.randn(size).to(dtype).double().requires_grad_() for size in ((TOKENS, 8), (WORDS, 8), WORDS)]
    targets, factors = (inputs[0] @ inputs[1].T + inputs[2]).topk(3).indices[:, 2], torch.randn(TOKENS)

    def with_gradients(chosen, entropy, leaves):
        loss = (chosen * factors.to(chosen.device) + (0 if way == "chunked" else 0.5 * entropy)).sum()
        return [each.detach().cpu().double() for each in (chosen, entropy, *torch.autograd.grad(loss, leaves))]

    expected = with_gradients(*reference(*inputs, transform, targets, TOP_K if way == "shaped" else WORDS), inputs)
    with real_or_simulated() as gpu:
        device = gpu if place == "cuda" else torch.device("cpu")
        hidden, weight, bias = leaves = [each.detach().to(device, dtype).requires_grad_() for each in inputs]
        given = hidden, Head(weight, bias, transform), targets.to(device), 0.7
        if way == "shaped":
            sample = Sample([1], targets.tolist(), [1] * TOKENS, [0.0] * TOKENS, [0] * TOKENS, "length")
            sample.shaping = [{"start": 0, "length": TOKENS, "earlier": [], "sampling": {"top_k": TOP_K}}]
            masks = (inputs[0] @ inputs[1].T + inputs[2]).topk(TOP_K).indices
            sample.shaping[0]["masks"] = masks.tolist()
            scores = shaped_logprobs(*given, Shaping([sample], types.SimpleNamespace(vocabulary=WORDS, device=device)))
        else:
            scores = logprobs.chosen_logprobs(*given, entropy_grad=way == "with entropy")
        found = with_gradients(*scores[:2], leaves)
    for index, (ours, theirs) in enumerate(zip(found, expected, strict=True)):
        assert (ours - theirs).norm() < (1e-4 if dtype is torch.float32 or index < 2 else 2e-2) * theirs.norm()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(
    ("kind", "settings", "scale", "cap"),
    [
        ("llama", {}, 1, None),
        ("granite", {"logits_scaling": 6.0}, 1 / 6, None),
        ("gemma2", {"final_logit_softcapping": 30.0, "head_dim": 8}, 1, 30),
    ],
)
def test_a_model_s_transform_is_measured(kind, settings, scale, cap, dtype):
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2, "num_key_value_heads": 2}
    config = transformers.AutoConfig.for_model(kind, vocab_size=20, num_hidden_layers=1, **sizes, **settings)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=dtype).eval()
    assert isinstance(use_fast_path(model), FastPath)
    assert head_of(model).transform == (pytest.approx(scale, rel=1e-6), cap)


@pytest.mark.parametrize("change", ["before the head", "after the head"])
def test_any_other_change_to_the_logits_takes_the_plain_path_with_its_soft_cap(change):
    model = make_model("capped")
    model.config._attn_implementation = "sdpa"  # the default in some releases of transformers
    if change == "before the head":
        model.lm_head.register_forward_pre_hook(lambda module, args: args[0].sin())
    else:
        model.register_forward_hook(lambda module, args, out: out.logits[..., 5].sub_(1).numel() and None)
    path = use_fast_path(model)
    assert isinstance(path, PlainPath) and "logits" in path.reason
    assert model.config._attn_implementation == "eager"  # SDPA would drop the cap on the scores
