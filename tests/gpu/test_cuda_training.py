"""The trainer on CUDA: on the machine's GPU if it has one, and otherwise on the simulated device."""

import logging

import pytest
import torch
import transformers

from realsys import config
from realsys.models import elementwise, packed_attention
from realsys.models.attention_options import AttentionOptions
from realsys.models.cuda import matmul
from realsys.models.cuda.varlen import Flash, MemoryEfficient
from realsys.models.head import Head, float32_logits
from realsys.rollout.episode import Episode, Sample
from realsys.training import linear, logprobs
from realsys.training.policy import Policy
from realsys.training.trainer import Trainer
from support.simulated_cuda import CUDA, real_or_simulated, simulate
from support.simulated_cuda.operators import STAND_INS
from support.tiny import make_model, save_model
from support.training import (
    BUDGET,
    TEMPERATURE,
    gradient,
    rough_groups,
    step,
    tree_attention_and_reference,
    tree_layout,
)
from support.vlms import VLMS, in_base64, picture, save_vlm

CPU = torch.device("cpu")
TRIALS = (
    packed_attention.choose_kernel,
    matmul.has_float32_product,
    matmul.can_add_float32_product,
    logprobs.has_fused_softmax,
    linear.has_fused_swiglu,
    elementwise.has_fused_norm,
)


@pytest.fixture
def fresh_trials():
    for trial in TRIALS:
        trial.cache_clear()
    yield
    for trial in TRIALS:
        trial.cache_clear()


def make_trainer(folder, dtype, device, **settings):
    settings = config.TrainerConfig(
        **{"lr": 0.01, "micro_batch_tokens": 64, "activation_checkpointing": False} | settings
    )
    torch.manual_seed(0)
    sources = {"train": config.Sampling(temperature=TEMPERATURE, max_new_tokens=BUDGET)}
    return Trainer(Policy(str(folder), dtype, device, settings), settings, sources)


def error(found, expected):
    return float((found.detach().cpu().double() - expected.detach()).norm() / expected.detach().norm())


@pytest.mark.parametrize(("dtype", "kernel"), [(torch.bfloat16, Flash), (torch.float32, MemoryEfficient)])
@pytest.mark.parametrize(
    ("sizes", "options", "has_sinks"),
    [
        ([(6, 64), (2, 64), (2, 64)], AttentionOptions(0.1), False),
        ([(2, 96), (2, 96), (2, 96)], AttentionOptions(0.1, 2), False),
        ([(2, 256), (1, 256), (1, 256)], AttentionOptions(0.1, 9), False),
        ([(6, 64), (2, 64), (2, 64)], AttentionOptions(0.1, 20), True),
        ([(2, 192), (2, 192), (2, 128)], AttentionOptions(), False),
        ([(4, 64), (2, 64), (2, 64)], AttentionOptions(0.1, 20, 2.0), False),
    ],
)
def test_varlen_attention_equals_a_dense_mask_in_float64(dtype, kernel, sizes, options, has_sinks):
    trees = [[90, 0, 30, *[2] * 9, 1], [1, 0], [1, 5]]  # the first has too many keys for one call
    with real_or_simulated() as device:
        assert packed_attention.choose_kernel(device, dtype, sizes[0][0], *sizes[1]) is kernel
        sides = tree_attention_and_reference(trees, sizes, options, has_sinks, dtype, device)
        assert max(map(error, *sides)) < (1e-5 if dtype is torch.float32 else 2e-2)


@pytest.mark.parametrize(
    ("architecture", "dtype", "settings"),
    [
        ("llama", torch.float32, {"activation_checkpointing": True, "entropy_coef": 0.1}),
        ("partly-sliding", torch.float32, {"algorithm": "ppo", "kl_coef": 0.1}),
        ("qwen2", torch.bfloat16, {"kl_coef": 0.1}),
        ("qwen2", torch.bfloat16, {"lora": {"rank": 2}, "activation_checkpointing": True}),
        ("capped", torch.bfloat16, {}),
        ("plain", torch.bfloat16, {}),
    ],
)
def test_a_step_gives_the_cpu_s_numbers(tmp_path, caplog, architecture, dtype, settings):
    folder, groups = save_model(tmp_path, architecture), rough_groups(make_model(architecture), turns=1)[:2]

    def run(dtype, device):
        trainer = make_trainer(folder, dtype, device, **settings)
        metrics = step(trainer, groups)
        return metrics, [gradient(network) for network in (trainer.policy, trainer.critic) if network]

    metrics, expected = run(torch.float32, CPU)
    with real_or_simulated() as device:
        found_metrics, found = run(dtype, device)
    tolerance = 1e-4 if dtype is torch.float32 else 0.1
    assert max(map(error, found, expected)) < tolerance
    assert found_metrics == pytest.approx(metrics, rel=tolerance, abs=tolerance)
    assert "trial" not in caplog.text


@pytest.mark.parametrize(("name", "freeze"), [("qwen3_vl", True), ("gemma3", False)])
def test_a_step_with_images_gives_the_cpu_s_gradient(tmp_path, name, freeze):
    folder, pictures = save_vlm(tmp_path, name), [in_base64(picture(40, 30))]

    def run(device):
        trainer = make_trainer(folder, torch.float32, device, freeze_vision=freeze, micro_batch_tokens=2048)
        ids = trainer.policy.reader.read(f"{VLMS[name].mark}What is it?", pictures)[0]
        samples = [Sample(ids, [n, 7, 8], [1] * 3, [-4] * 3, [0] * 3, "stop", "", pictures) for n in (5, 6)]
        step(trainer, [[Episode([each], reward) for reward, each in enumerate(samples)]])
        return gradient(trainer.policy)

    expected = run(CPU)
    with real_or_simulated() as device:
        assert error(run(device), expected) < 1e-3


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("bonus", [0, 0.5])
def test_the_chunked_head_equals_float64(monkeypatch, dtype, bonus):
    monkeypatch.setattr(logprobs, "CHUNKS_KEPT", 1)
    monkeypatch.setattr(logprobs, "GPU_CHUNK_BYTES", 1)
    torch.manual_seed(0)
    hidden, head = (torch.randn(rows, 32).to(dtype).double().requires_grad_() for rows in (600, 70))
    targets, scale = torch.randint(70, (600,)), torch.randn(600)
    whole = torch.distributions.Categorical(logits=hidden @ head.T / 0.7)
    (whole.log_prob(targets) * scale + bonus * whole.entropy()).sum().backward()
    with real_or_simulated() as device:
        states, weight = (x.detach().to(device, dtype).requires_grad_() for x in (hidden, head))
        total = torch.ones(70, 32, device=device)
        found, entropy = logprobs.chosen_logprobs(states, Head(weight), targets.to(device), 0.7, bool(bonus), total)
        (found * scale.to(device) + bonus * entropy).sum().backward()
        assert error(found, whole.log_prob(targets)) < 1e-5 and error(entropy, whole.entropy()) < 1e-4
        tolerance = 1e-4 if dtype is torch.float32 else 1e-2
        assert error(states.grad, hidden.grad) < tolerance and error(total - 1, head.grad) < tolerance


def test_a_pass_never_waits_for_the_device_and_calls_flash_once_a_layer(tmp_path):
    folder, groups = save_model(tmp_path), rough_groups(make_model(), turns=1)[:2]
    with simulate() as card:
        trainer = make_trainer(folder, torch.bfloat16, CUDA, micro_batch_tokens=2048)
        step(trainer, groups)
        card.reset_counts()
        next(trainer.step(groups))
    assert not card.blocking
    assert card.launches["aten::_flash_attention_forward"] == card.launches["aten::_flash_attention_backward"] == 2
    assert card.launches["aten::addmm.dtype_out"] == 2 * 7 + 1  # each linear layer's gradient, and the head's


def test_each_failed_trial_is_named_in_one_line_and_the_plain_path_takes_over(
    tmp_path, monkeypatch, caplog, fresh_trials
):
    def missing(*args, **options):
        raise RuntimeError("no kernel image is available\nfor this device")

    def ignore_the_window(*args, flash=STAND_INS["aten::_flash_attention_forward"], **options):
        return flash(*args, **options | {"window_size_left": -1})

    monkeypatch.setitem(STAND_INS, "aten::_flash_attention_forward", ignore_the_window)
    monkeypatch.setitem(STAND_INS, "aten::mm.dtype", lambda a, b, dtype: (a @ b).to(dtype))  # it rounds
    broken = ["aten::_efficient_attention_backward", "aten::addmm.dtype_out", "simulated::rms_norm"]
    for name in [*broken, "realsys::softmax_gradient", "realsys::swiglu_backward"]:
        monkeypatch.setitem(STAND_INS, name, missing)
    folder, groups = save_model(tmp_path, "sliding"), rough_groups(make_model("sliding"), turns=1)[:2]
    step(expected := make_trainer(folder, torch.float32, CPU), groups)
    with simulate(), caplog.at_level(logging.WARNING, "realsys"):
        trainer = make_trainer(folder, torch.bfloat16, CUDA)
        lines = list(caplog.messages)
        step(trainer, groups)
        assert error(gradient(trainer.policy), gradient(expected.policy)) < 0.1
    assert caplog.messages == lines  # all trials ran at start-up
    assert len({line.partition(" failed its start-up trial")[0] for line in lines}) == len(lines) == 7
    assert not any("\n" in line for line in lines)


@pytest.mark.parametrize(("dtype", "size"), [(torch.bfloat16, 64), (torch.float32, 64), (torch.float32, 6)])
@pytest.mark.parametrize("trees", [lambda n: [[100, n, n]], lambda n: [[n, *[128] * (n // 128)]]], ids=["long", "wide"])
def test_attention_s_memory_is_linear_in_the_tokens(fresh_trials, caplog, dtype, size, trees):
    """Flash attention, the memory-efficient kernel, and a head size that only the plain kernel takes."""

    def peak(tokens):
        card.reset_counts()
        lengths = trees(tokens)
        q, k, v = (
            torch.empty(sum(lengths[0]), 4, size, dtype=dtype, device=CUDA, requires_grad=True) for _ in range(3)
        )
        tree_layout(lengths).attend(0, q, k, v, AttentionOptions(None, None)).backward(q)
        return card.peak

    with simulate(numbers=False) as card:
        assert peak(4096) < 4.4 * peak(1024)
    assert not caplog.messages


def test_loading_puts_no_more_on_the_device_than_stays_there(tmp_path, fresh_trials):
    sizes = {"hidden_size": 256, "intermediate_size": 512, "num_attention_heads": 4, "num_key_value_heads": 2}
    model = transformers.Qwen2ForCausalLM(transformers.Qwen2Config(vocab_size=8192, num_hidden_layers=1, **sizes))
    model.save_pretrained(tmp_path)
    with simulate() as card:
        trainer = make_trainer(tmp_path, torch.bfloat16, CUDA)
        stays = 10 * trainer.policy.model.num_parameters()  # bfloat16, the float32 master and its gradient
        assert stays <= card.used <= card.peak < 1.05 * stays + 8.5e6  # the thresholds for rounding, and a temporary


@pytest.mark.parametrize("fused", [True, False])
def test_float32_logits_can_be_captured_in_a_graph(monkeypatch, fresh_trials, fused):
    if not fused:
        monkeypatch.delitem(STAND_INS, "aten::mm.dtype")
    torch.manual_seed(0)
    hidden, weight = torch.randn(2, 3, 32).bfloat16(), torch.randn(50, 32).bfloat16()
    with real_or_simulated() as device, torch.inference_mode(), torch.cuda.stream(torch.cuda.Stream()):
        buffer, head, graph = torch.zeros_like(hidden).to(device), weight.to(device), torch.cuda.CUDAGraph()
        float32_logits(buffer, head)
        graph.capture_begin()
        logits = float32_logits(buffer, head)
        graph.capture_end()
        buffer.copy_(hidden)
        graph.replay()
        assert error(logits, hidden.double() @ weight.double().T) < 1e-6
