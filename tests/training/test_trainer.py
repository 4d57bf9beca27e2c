import functools
import math
import os
import random
import shutil
import weakref

import pytest
import torch
import transformers
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from realsys import config
from realsys.models import blockwise, cpu, packed_attention
from realsys.models.attention import causal_attention
from realsys.models.attention_options import AttentionOptions
from realsys.models.head import Head, float32_logits
from realsys.protocol import ProbeMismatch, WeightsRefused
from realsys.rollout.episode import Episode, Sample
from realsys.training import logprobs
from realsys.training.advantages import standardised
from realsys.training.checkpoint import load_state, save_tensors
from realsys.training.losses import policy_loss
from realsys.training.packing import Item, pack
from realsys.training.policy import Policy, Reference
from realsys.weights.probe import check_probe
from realsys.weights.shards import LocalShard
from realsys.weights.version import refusing
from support.tiny import ARCHITECTURES, WORDS, make_model, make_tokenizer, plain_logprobs, save_model
from support.training import (
    TEMPERATURE,
    dense_tree_attention,
    make_trainer,
    step,
    tree_attention_and_reference,
    tree_layout,
)
from support.versions import read_version, write_shard

CPU = torch.device("cpu")
needs_kernels = pytest.mark.skipif(not shutil.which("gcc") or torch.cuda.is_available(), reason="needs gcc, and no GPU")


def uneven_groups(model):
    """Stale samples with masked tokens; one group has equal rewards, and one a single episode."""
    rng, groups = random.Random(0), []
    for rewards in ([0, 1, 0.5, 0.2], [1, 1, 1], [3, -1], [2]):
        prompt = rng.choices(range(len(WORDS)), k=rng.randint(1, 12))
        groups.append([])
        for reward, length in zip(rewards, (9, 1, 14, 5), strict=False):
            output = rng.choices(range(len(WORDS)), k=length)
            mask = [1] + [int(rng.random() < 0.8) for _ in output[1:]]
            stale = [value + rng.gauss(0, 1) for value in plain_logprobs(model, prompt, output, TEMPERATURE).tolist()]
            groups[-1].append(Episode([Sample(prompt, output, mask, stale, [0] * length, "stop")], reward))
    return groups


def reference_loss(model, before, groups):
    """The formulas, a token at a time."""
    total, count = 0, 0
    for group in groups:
        rewards = torch.tensor([float(episode.reward) for episode in group])
        advantages = (rewards - rewards.mean()) / (rewards.std() + 1e-4) if len(group) > 1 else [0]
        for (sample,), advantage in zip((episode.samples for episode in group), advantages, strict=True):
            now = plain_logprobs(model, sample.prompt_ids, sample.output_ids, TEMPERATURE)
            then = plain_logprobs(before, sample.prompt_ids, sample.output_ids, TEMPERATURE).tolist()
            for current, proximal, behaviour, mask in zip(now, then, sample.logprobs, sample.loss_mask, strict=True):
                ratio, weight = (current - proximal).exp(), math.exp(proximal - behaviour)
                count += mask
                if mask and weight <= 5:
                    total = total + weight * max(-advantage * ratio, -advantage * ratio.clamp(0.8, 1.2))
    return total / count


def flat(model, part=lambda parameter: parameter):
    return torch.cat([part(parameter).detach().flatten().cpu() for parameter in model.parameters()])


def gradient(model):
    return flat(model, lambda parameter: parameter.grad)


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_the_gradient_matches_the_formulas_for_any_micro_batch_size(tmp_path, architecture):
    folder, reference = save_model(tmp_path, architecture), make_model(architecture)
    groups = uneven_groups(reference)
    (loss := reference_loss(reference, reference, groups)).backward()
    for budget in (1, 24, 2048):
        trainer = make_trainer(folder, micro_batch_tokens=budget, activation_checkpointing=budget == 24)
        metrics = step(trainer, groups)
        assert metrics["loss"] == pytest.approx(loss.item(), abs=1e-5)
        assert metrics["sampling/dropped_ratio"] > 0
        assert (gradient(trainer.policy.master) - gradient(reference)).abs().max() < 1e-5


def wide_model(kind, **sizes):
    """Just wide enough for the compiled kernels."""
    sizes |= {"hidden_size": cpu.NARROWEST, "intermediate_size": 48, "num_hidden_layers": 1, "head_dim": 32}
    sizes |= {"num_attention_heads": 4, "num_key_value_heads": 2, "vocab_size": len(WORDS), "eos_token_id": 0}
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(kind, **sizes))
    for parameter in model.parameters():  # norms start as ones, and biases as zeros, which would hide mistakes
        parameter.data += 0.1 * torch.randn_like(parameter)
    return model.eval()


@needs_kernels
@pytest.mark.parametrize(
    ("kind", "sizes", "dtype", "replaced"),
    [
        ("qwen3", {"attention_bias": True}, torch.float32, {"input_layernorm", "self_attn", "mlp"}),
        ("llama", {"tie_word_embeddings": True}, torch.bfloat16, {"input_layernorm", "self_attn", "mlp"}),
        ("gemma", {}, torch.float32, {"input_layernorm", "self_attn"}),  # its norm adds 1, and its gate is a GELU
        ("helium", {"pad_token_id": None}, torch.float32, {"input_layernorm", "mlp"}),  # it rotates neighbours
    ],
)
def test_fused_kernels_replace_only_modules_with_the_same_output(tmp_path, kind, sizes, dtype, replaced):
    (reference := wide_model(kind, **sizes)).save_pretrained(tmp_path)
    groups = uneven_groups(reference)
    reference_loss(reference, reference, groups).backward()
    trainer = make_trainer(tmp_path, dtype, micro_batch_tokens=40, activation_checkpointing=kind == "qwen3")
    step(trainer, groups)
    layer = trainer.policy.model.model.layers[0]
    parts = ("input_layernorm", "self_attn", "mlp")
    assert {name for name in parts if "forward" in vars(getattr(layer, name))} == replaced
    for ours, theirs in zip(trainer.policy.master.parameters(), reference.parameters(), strict=True):
        assert (ours.grad - theirs.grad).norm() < (1e-4 if dtype is torch.float32 else 0.1) * theirs.grad.norm()


@needs_kernels
@pytest.mark.parametrize(
    ("window", "threads", "softcap", "value_size"), [(None, 1, None, 32), (1, 1, None, 32), (37, 3, 4.0, 24)]
)
@pytest.mark.parametrize("has_sinks", [False, True])
def test_compiled_attention_equals_a_dense_mask(request, window, threads, softcap, value_size, has_sinks):
    request.addfinalizer(functools.partial(torch.set_num_threads, torch.get_num_threads()))
    torch.set_num_threads(threads)
    trees = [[70, 101, 0, 1, 33], [1, 0], [1, 5]]
    sizes, options = [(4, 32), (2, 32), (2, value_size)], AttentionOptions(None, window, softcap)
    found, expected = tree_attention_and_reference(trees, sizes, options, has_sinks, torch.float32)
    assert value_size < 32 or "Trees" in found[0].grad_fn.name()
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-4, check_dtype=False)


@pytest.mark.parametrize("kernel", [blockwise.Blockwise, blockwise.CpuFlash])
@pytest.mark.parametrize(
    ("window", "softcap", "has_sinks", "value_size"),
    [(None, None, False, 8), (1, None, True, 8), (11, None, False, 12), (None, None, True, 5), (11, 2.0, True, 8)],
)
def test_attention_by_blocks_equals_a_dense_mask(monkeypatch, kernel, window, softcap, has_sinks, value_size):
    monkeypatch.setattr(blockwise, "QUERIES_AT_ONCE", 8)
    monkeypatch.setattr(packed_attention, "choose_kernel", lambda *shape: kernel)
    trees, options = [[40, 3, 20, 0, *[1] * 8], [1, 0], [1, 5]], AttentionOptions(0.3, window, softcap)
    sizes = [(4, 8), (2, 8), (2, value_size)]
    torch.testing.assert_close(*tree_attention_and_reference(trees, sizes, options, has_sinks, torch.float64))
    q, k, v = (torch.randn(43, *size, dtype=torch.float64) for size in sizes)
    expected = dense_tree_attention([[43]], q, k, v, options)[21:]
    torch.testing.assert_close(causal_attention(q[21:], k, v, options), expected)


class PeakMemory(TorchDispatchMode):
    """The most bytes that were alive at once in the tensors that operators returned. `given` ones don't count."""

    def __init__(self, *given):
        super().__init__()
        self.peak, self._given = 0, [tensor.untyped_storage() for tensor in given]
        self._storages = weakref.WeakSet()

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **kwargs or {})
        self._storages.update(each.untyped_storage() for each in tree_leaves(result) if torch.is_tensor(each))
        self.peak = max(self.peak, sum(each.nbytes() for each in self._storages if each not in self._given))
        return result


@pytest.mark.parametrize(
    "options", [AttentionOptions(), AttentionOptions(None, 100), AttentionOptions(None, None, 5.0, torch.ones(1))]
)
@pytest.mark.parametrize("case", ["long answers", "many answers", "prefill"])
def test_without_the_c_kernels_attention_s_memory_is_linear_in_the_tokens(monkeypatch, case, options):
    monkeypatch.setenv("REALSYS_KERNELS", "0")

    def peak(n):
        x = torch.randn(3 * n, 1, 16, requires_grad=case != "prefill")
        tree = [n, n, n] if case == "long answers" else [2 * n, *[32] * (n // 32)]
        with PeakMemory() as meter:
            if case == "prefill":
                causal_attention(x[n:], x, x, options)
            else:
                tree_layout([tree]).attend(0, x, x, x, options).sum().backward()
        return meter.peak

    packed_attention.choose_kernel(CPU, torch.float32, 1, 1, 16)  # its trial is not to be metered
    assert peak(1024) < 5 * peak(256)  # quadratic growth would give 16


@pytest.mark.parametrize("compiled", ["1", "0"])
def test_a_bfloat16_head_gives_unrounded_logits_without_a_float32_copy_of_itself(monkeypatch, compiled):
    monkeypatch.setenv("REALSYS_KERNELS", compiled)
    torch.manual_seed(0)
    weight = torch.randn(9001, 134).bfloat16().requires_grad_()
    for shape in [(0,), (2, 9), (50,), (290,)]:
        hidden, grad = torch.randn(*shape, 134).bfloat16().requires_grad_(), torch.randn(*shape, 9001)
        found, expected = float32_logits(hidden, weight), hidden.double() @ weight.double().T
        torch.testing.assert_close(found, expected.float(), atol=1e-4, rtol=0)
    grads = (torch.autograd.grad(out, (hidden, weight), grad.to(out)) for out in (found, expected))
    for ours, theirs in zip(*grads, strict=True):
        assert (ours - theirs).norm() < 0.01 * theirs.norm()
    with PeakMemory(weight, hidden) as meter:
        float32_logits(hidden[:2], weight)
    assert meter.peak < weight.nbytes


@pytest.mark.parametrize("architecture", ["llama", "capped", "plain"])
def test_a_bfloat16_policy_does_not_round_its_logits(tmp_path, architecture):
    policy, states = Policy(save_model(tmp_path, architecture), torch.bfloat16, CPU), []
    policy.model.base_model.register_forward_hook(lambda module, args, out: states.append(out[0][0]))
    found = torch.tensor(policy.score(ids := list(range(1, 20))))
    logits = states[0].double() @ policy.model.lm_head.weight.double().T
    logits = 2 * (logits / 2).tanh() if architecture == "capped" else logits
    assert (found - logits.log_softmax(1)[range(18), ids[1:]]).abs().max() < 1e-5


@pytest.mark.parametrize("bonus", [0, 0.5])
def test_logprobs_from_whole_logits_take_one_more_copy_for_the_gradient(monkeypatch, bonus):
    monkeypatch.setattr(logprobs, "LOGITS_AT_ONCE", 7 * 500)
    logits, targets = torch.randn(100, 500), torch.randint(1, 500, (100,))
    logits[:, 0] = -math.inf
    whole = torch.distributions.Categorical(logits=logits.requires_grad_()[:, 1:].double() / 0.7)
    expected = whole.log_prob(targets - 1) + bonus * whole.entropy()
    with PeakMemory(logits) as meter:
        found, entropy = logprobs.from_logits(logits, targets, 0.7, bool(bonus))
        grad = torch.autograd.grad((found := found + bonus * entropy).sum(), logits)
    torch.testing.assert_close((found, grad), (expected.float(), torch.autograd.grad(expected.sum(), logits)))
    assert meter.peak < 1.4 * logits.nbytes


def test_a_bfloat16_adapter_equals_float64_and_keeps_no_float32_activations(tmp_path):
    policy = Policy(save_model(tmp_path), torch.bfloat16, CPU, config.TrainerConfig(lora={"rank": 2, "alpha": 6}))
    layer, x, saved = policy.model.model.layers[0].mlp.up_proj, torch.randn(1, 5, 32).bfloat16().requires_grad_(), []
    layer.lora_B.default.weight.data.normal_()
    with torch.autograd.graph.saved_tensors_hooks(lambda each: saved.append(each.dtype) or each, lambda each: each):
        found = layer(x)
    inputs = x, layer.lora_A.default.weight, layer.lora_B.default.weight
    expected = x.double() @ (layer.base_layer.weight.double() + 3 * inputs[2].double() @ inputs[1].double()).T
    sides = ([out, *torch.autograd.grad(out.square().sum(), inputs)] for out in (found, expected))
    assert all((ours - theirs).norm() < 0.02 * theirs.norm() for ours, theirs in zip(*sides, strict=True))
    assert set(saved) == {torch.bfloat16}
    with policy.adapter.as_at_the_start():
        assert torch.equal(layer(x), layer.base_layer(x))


def test_the_padding_token_s_embedding_is_not_trained(tmp_path):
    (reference := wide_model("qwen2", pad_token_id=5)).save_pretrained(tmp_path)
    groups = uneven_groups(reference)
    groups[0][0].samples[0].output_ids[0] = 5
    reference_loss(reference, reference, groups).backward()
    step(trainer := make_trainer(tmp_path), groups)
    ours, theirs = (model.get_input_embeddings().weight.grad.cpu() for model in (trainer.policy.master, reference))
    assert not ours[5].any() and (ours - theirs).norm() < 1e-4 * theirs.norm()


@pytest.mark.parametrize("settings", [{"lora": {"rank": 2}}, {"algorithm": "ppo"}])
def test_activation_checkpointing_recomputes_layers_and_gives_the_same_step(tmp_path, settings):
    folder, groups, found = save_model(tmp_path), uneven_groups(make_model()), []
    for again in (False, True):
        torch.manual_seed(0)
        trainer, calls = make_trainer(folder, activation_checkpointing=again, **settings), []
        for network in filter(None, (trainer.policy, trainer.critic)):
            network.model.model.layers[0].input_layernorm.register_forward_hook(lambda *_, to=calls: to.append(1))
        found.append(([step(trainer, groups) for _ in range(2)][1], len(calls)))
    assert found[1][0] == pytest.approx(found[0][0], abs=1e-4) and found[1][1] > found[0][1]


def test_a_large_gradient_is_clipped_before_adam_sees_it(tmp_path):
    trainer = make_trainer(save_model(tmp_path), max_grad_norm=0.01)
    assert step(trainer, uneven_groups(make_model()))["grad_norm"] > 0.1
    means = [value.flatten() for name, value in trainer.optimizer.state().items() if name.endswith("/exp_avg")]
    assert float(torch.cat(means).norm()) == pytest.approx(0.01 * (1 - 0.9), rel=1e-3)


def test_a_second_minibatch_is_clipped_against_the_weights_before_the_step(tmp_path):
    reference, before = make_model(), make_model()
    first, _, second, _ = uneven_groups(reference)
    optimizer = torch.optim.AdamW(reference.parameters(), 0.01, weight_decay=0)
    for group in (first, second):
        optimizer.zero_grad()
        reference_loss(reference, before, [group]).backward()
        optimizer.step()
    trainer = make_trainer(save_model(tmp_path), minibatches=2)
    assert step(trainer, [first, second])["clip_ratio/region_mean"] > 0
    assert (gradient(trainer.policy.master) - gradient(reference)).abs().max() < 1e-3


def test_in_bfloat16_small_steps_add_up_in_the_master_weights(tmp_path):
    folder, groups = save_model(tmp_path), uneven_groups(make_model())
    exact, rounded = make_trainer(folder, lr=1e-6), make_trainer(folder, torch.bfloat16, lr=1e-6)
    for trainer in (exact, rounded):
        step(trainer, groups)
    assert torch.cosine_similarity(gradient(exact.policy.master), gradient(rounded.policy.master), 0) > 0.97
    assert (flat(rounded.policy.master) != flat(make_model())).float().mean() > 0.9
    torch.testing.assert_close(flat(rounded.policy.model).float(), flat(rounded.policy.master), atol=0, rtol=2**-7)


@pytest.mark.parametrize(("width", "words"), [(8, 50), (cpu.NARROWEST, 1040)])
def test_chunked_logprobs_equal_unchunked_ones(monkeypatch, width, words):
    monkeypatch.setattr(logprobs, "CHUNKS_KEPT", 2)
    monkeypatch.setattr(logprobs, "LOGITS_AT_ONCE", 1)
    torch.manual_seed(0)
    hidden, head = ((torch.randn(rows, width) * (8 / width) ** 0.25).requires_grad_() for rows in (700, words))
    targets, scale = torch.randint(words, (700,)), torch.randn(700)
    whole = torch.distributions.Categorical(logits=hidden @ head.T / 0.7)
    found, entropy = logprobs.chosen_logprobs(hidden, Head(head), targets, 0.7)
    grads = [torch.autograd.grad(values @ scale, (hidden, head)) for values in (found, whole.log_prob(targets))]
    expected = (whole.log_prob(targets), whole.entropy(), grads[1])
    torch.testing.assert_close((found, entropy, grads[0]), expected, atol=1e-4, rtol=1e-4)


def test_micro_batches_hold_every_sample_once_within_the_budget():
    for seed in range(200):
        rng = random.Random(seed)
        prompts, budget = [[n] * rng.randint(1, 20) for n in range(4)], rng.randint(1, 100)
        outputs = [[9] * rng.randint(1, 20) for _ in range(16)]
        items = [Item(Sample(rng.choice(prompts), each, [1] * len(each), [], [], "stop")) for each in outputs]
        packs = pack(items, budget)
        assert sorted(id(item) for each in packs for item in each.items) == sorted(map(id, items))
        assert all(len(each.ids) <= budget or len(each.items) == 1 for each in packs)


def test_zero_advantages_and_overflow_leave_the_numbers_finite(tmp_path):
    assert standardised([0.1] * 3) == [0, 0, 0]
    current = torch.zeros(1, requires_grad=True)
    policy_loss(current, torch.zeros(1), torch.tensor([-1e3]), torch.ones(1), [1], config.TrainerConfig())[0].backward()
    assert current.grad == 0
    trainer, groups = make_trainer(save_model(tmp_path)), uneven_groups(make_model())
    assert all(map(math.isfinite, step(trainer, groups[1::2]).values()))
    groups[0][0].reward = 0.1
    trainer.policy.master.model.norm.weight.register_hook(lambda grad: grad * math.nan)
    assert step(trainer, groups)["skipped_updates"] == 1
    assert torch.equal(flat(trainer.policy.master), flat(make_model()))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_saved_trainer_resumes_exactly(tmp_path, dtype):
    source, groups = save_model(tmp_path / "model"), uneven_groups(make_model())
    trainer = make_trainer(source, dtype)
    step(trainer, groups)
    save_tensors(trainer, make_tokenizer(), source, tmp_path / "saved")
    resumed = make_trainer(tmp_path / "saved", dtype)
    load_state(resumed, tmp_path / "saved")
    slack = 0 if trainer.policy.device == CPU else 1e-3  # a GPU's sums have no fixed order
    assert step(resumed, groups) == pytest.approx(step(trainer, groups), rel=0, abs=slack)
    assert (flat(resumed.policy.master) - flat(trainer.policy.master)).abs().max() <= slack


@pytest.mark.parametrize("fault", ["truncated", "missing", "altered", "gone"])
def test_a_damaged_version_is_refused(tmp_path, fault):
    weights = dict(make_model().named_parameters())
    shard = write_shard(LocalShard(weights), path := tmp_path / "version")
    version = {"number": 1, "shards": [shard]}
    assert all(torch.equal(value, weights[name]) for name, value in read_version(version, weights).items())
    if fault == "truncated":
        os.truncate(path, os.path.getsize(path) - 1)
    elif fault == "gone":
        os.unlink(path)
    else:
        others = dict(list(weights.items())[1:] if fault == "missing" else make_model(seed=1).named_parameters())
        write_shard(LocalShard(others), path)
    with pytest.raises(WeightsRefused, match="version 1"), refusing(version):
        read_version(version, weights)


@pytest.mark.parametrize("stored", [torch.float32, torch.float16, torch.bfloat16])
def test_in_bfloat16_the_reference_has_the_policy_s_first_weights(tmp_path, stored):
    make_model().to(stored).save_pretrained(tmp_path)
    policy = Policy(str(tmp_path), torch.bfloat16, CPU)
    torch.testing.assert_close(Reference(policy).network.model.state_dict(), policy.model.state_dict(), rtol=0, atol=0)


def test_the_probe_tells_other_weights_from_rounding(tmp_path):
    ids = list(range(1, 20))
    ours, theirs = (Policy(save_model(tmp_path / str(seed), seed=seed), torch.float32, CPU) for seed in (0, 1))
    version = {"number": 3, "probe_logprobs": ours.score(ids)}
    assert check_probe(version, plain_logprobs(make_model(), ids[:1], ids[1:]).tolist(), torch.float32) < 1e-5
    with pytest.raises(ProbeMismatch, match="version 3"):
        check_probe(version, theirs.score(ids), torch.bfloat16)
