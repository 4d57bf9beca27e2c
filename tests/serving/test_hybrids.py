"""A hybrid's recurrent states in the engine: forks, snapshots, eviction, updates and sleep, on a CPU and a GPU."""

import contextlib
import random

import pytest
import torch

from realsys.errors import ConfigError
from realsys.models import stateful
from realsys.models.attention import use_fast_path
from realsys.serving.engine import Engine
from realsys.serving.engine.parallel import TensorParallelRanks
from realsys.serving.engine.sequence import Sequence
from realsys.serving.engine.sleep import PARTS
from support.families import make_family
from support.kernel_checks import check_recurrent_steps
from support.simulated_cuda import CUDA, real_or_simulated, simulate
from support.simulated_cuda.operators import STAND_INS
from support.tiny import WORDS, plain_logprobs

TEXT = random.Random(0).choices(range(len(WORDS)), k=120)


@pytest.fixture(autouse=True)
def kernels_at_any_size(monkeypatch):
    monkeypatch.setattr(stateful, "_SMALLEST", 0)
    stateful._tried_kernel.cache_clear()
    yield
    stateful._tried_kernel.cache_clear()


def run(engine, *sequences):
    for sequence in sequences:
        engine.submit(sequence)
    while engine.busy:
        engine.step()
    return sequences


def weights_of(model):
    return {name: value.detach() for name, value in model.named_parameters()}


@torch.no_grad()
def gap(model, sequence):
    return (plain_logprobs(model, sequence.prompt, sequence.output) - torch.tensor(sequence.logprobs)).abs().max()


def converse(engine, count):
    """Groups, next turns and prompts with a common start. Some are cancelled, and the engine sleeps once."""
    rng, engine.prefill_tokens = random.Random(1), 40
    sequences = list(run(engine, *(Sequence(TEXT[:110], 20, seed=n) for n in range(4))))
    while len(sequences) < count:
        turns = [each.prompt + each.output for each in sequences if each.finish and each.length < 140]
        start = rng.choice(turns[-2:] if turns and rng.random() < 0.6 else [[], TEXT[:15], TEXT[:70]])
        prompt = start + rng.choices(range(len(WORDS)), k=rng.randint(1, 3))
        for _ in range(rng.choice([1, 1, 3])):
            sequences.append(Sequence(prompt, rng.randint(1, 22), stop_ids=frozenset({4, 5}), seed=len(sequences)))
            engine.submit(sequences[-1])
        for _ in range(rng.randint(1, 8)):
            engine.step()
        if rng.random() < 0.2:
            sequences[-1].cancelled = engine.has_cancelled = True
    engine.sleep(PARTS)
    engine.wake(PARTS)
    run(engine)
    return [each for each in sequences if each.output]


@pytest.mark.parametrize(
    ("family", "on_gpu", "states", "count"),
    [
        ("qwen3_5_text", False, 9, 22),
        ("lfm2", False, 2, 8),
        ("bamba", True, 9, 12),
        pytest.param("qwen3_5_text", True, 9, 40, marks=pytest.mark.slow),
    ],
)
def test_conversations_in_a_tight_cache_match_transformers_and_leak_nothing(family, on_gpu, states, count, caplog):
    with real_or_simulated() if on_gpu else contextlib.nullcontext(torch.device("cpu")) as device:
        engine = Engine(make_family(family), device=device, kv_cache_tokens=240, max_running=8, recurrent_states=states)
        runner, blocks = engine._runner, engine._runner.cache.free
        sequences = converse(engine, count)
        engine.forget_prompts()
        assert (runner.pool.free, runner.cache.free) == (states, blocks) and engine.graphs.enabled == on_gpu
    model = make_family(family)
    assert max(gap(model, each) for each in sequences) < 1e-4 and "failed its start-up trial" not in caplog.text
    if count > 10:
        assert engine.preempted and any(0 < each.cached_tokens < len(each.prompt) for each in sequences)


def test_groups_next_turns_and_a_common_start_are_computed_once_for_each_version():
    old, new = make_family("qwen3_5_text"), make_family("qwen3_5_text", seed=1)
    engine = Engine(make_family("qwen3_5_text"), kv_cache_tokens=1024)

    def cached(model, *prompts, **options):
        sequences = run(engine, *(Sequence(prompt, 3, **options) for prompt in prompts))
        assert max(gap(model, each) for each in sequences) < 1e-4
        return [each.cached_tokens for each in sequences]

    first, second = run(engine, Sequence(TEXT[:70], 5), Sequence(TEXT[:70], 5))
    assert (first.cached_tokens, second.cached_tokens) == (0, 70)
    turn = [*first.prompt, *first.output, 7]
    assert cached(old, turn) == [74] and cached(old, turn, salt="another") == [0]
    # No state was kept inside the first prompt. The first one that parts from it leaves a snapshot for the next.
    assert cached(old, [*TEXT[:66], 2, 2]) + cached(old, [*TEXT[:66], 3, 3]) == [0, 64]

    engine.submit(straddling := Sequence(TEXT[:70], 4))
    engine.step()
    engine.swap(weights_of(new), 1)
    run(engine)
    assert straddling.versions == [0, 1, 1, 1]
    assert cached(new, [*straddling.prompt, *straddling.output, 7]) == [0]


def test_the_probe_reads_the_states_that_decoding_writes(monkeypatch):
    engine, step = Engine(make_family("bamba"), kv_cache_tokens=128), stateful.step
    expected = torch.tensor(engine.probe(TEXT[:24]))
    monkeypatch.setattr(stateful, "step", lambda operation, states, slots: step(operation, states.clone(), slots))
    assert (torch.tensor(engine.probe(TEXT[:24])) - expected).abs().max() > 0.01


def test_on_a_gpu_a_step_is_two_graphs_which_serve_the_next_version():
    new = make_family("qwen3_5_text", seed=1)
    with simulate() as card:
        engine = Engine(make_family("qwen3_5_text"), device=CUDA, kv_cache_tokens=128, max_running=4)
        run(engine, Sequence(TEXT[:9], 2))
        engine.swap(weights_of(new), 1)
        engine.submit(sequence := Sequence(TEXT[:9], 9))
        for _ in range(3):
            engine.step()
        card.reset_counts()
        torch.cuda.set_sync_debug_mode("error")
        for _ in range(4):
            engine.step()
        assert card.launches["graph"] == 2 * 4 and card.launches.total() <= 12 * 4
        run(engine)
    assert gap(new, sequence) < 1e-4


def test_on_a_gpu_a_wrong_kernel_gives_way_to_torch(monkeypatch, caplog):
    for name in ("realsys::scan_step", "realsys::convolve_step"):
        monkeypatch.setitem(STAND_INS, name, lambda out, *_: out.zero_())
    with simulate():
        engine = Engine(make_family("bamba"), device=CUDA, kv_cache_tokens=128, max_running=4)
        (sequence,) = run(engine, Sequence(TEXT[:9], 4))
        assert engine.graphs.enabled and caplog.text.count("a recurrent layer's kernel failed") == 2
    assert gap(make_family("bamba"), sequence) < 1e-4


def test_the_cpu_kernels_and_torch_s_steps_agree_with_float64(caplog):
    check_recurrent_steps("cpu", stateful.step, values=[16])
    assert stateful._tried_kernel.cache_info().currsize and not caplog.text
    check_recurrent_steps("cpu", stateful._torch_step)


def test_a_tensor_parallel_server_refuses_a_hybrid():
    model = make_family("lfm2")
    with pytest.raises(ConfigError, match="Lfm2ForCausalLM has recurrent layers"):
        TensorParallelRanks.start(None, model, use_fast_path(model))
