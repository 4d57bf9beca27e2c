"""The compiled kernels, against plain arithmetic in float64."""

import functools
import random
import shutil
import sys

import pytest
import torch
import transformers

from realsys.models import cpu
from realsys.models.attention import KVShape
from realsys.models.attention_options import AttentionOptions, AttentionShape
from realsys.models.cpu import experts
from realsys.models.cpu.linear import fast_linear, linear, prepacked
from realsys.serving.engine import Engine
from realsys.serving.engine.kv_cache import KVCache
from realsys.serving.engine.paged_layout import PagedLayout
from realsys.serving.engine.sequence import Sequence
from support.attention import masked_attention_reference
from support.tiny import plain_logprobs

pytestmark = pytest.mark.skipif(sys.platform != "linux" or not shutil.which("cc"), reason="the kernels need gcc")


@pytest.mark.parametrize("make", [fast_linear, prepacked])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_linear_layers_of_awkward_sizes(make, dtype):
    torch.manual_seed(0)
    for n, k in [(257, 259), (1009, 67), (48, 1376), (301, 1410)]:
        weight, bias = torch.randn(n, k).to(dtype) / k**0.5, torch.randn(n).to(dtype) if n % 2 else None
        forward = make(weight, bias) or (
            lambda x, weight=weight, bias=bias: torch.nn.functional.linear(x, weight, bias)
        )
        for rows in (0, 1, 4, 15, 17, 33, 48, 49, 64, 70, 131, 192, 200):
            x = torch.randn(1, k, rows).to(dtype).transpose(1, 2)
            expected = x.double() @ weight.double().T + (0 if bias is None else bias)
            assert torch.allclose(forward(x).double(), expected, atol=2e-5 if dtype is torch.float32 else 0.05)


@pytest.mark.skipif(torch.backends.cpu.get_cpu_capability() not in ("AVX2", "AVX512"), reason="needs AVX2")
@pytest.mark.parametrize("threads", [1, 3])
def test_the_avx2_product_at_ragged_edges(threads, request):
    """Each array is followed by NaNs, which a read beyond its end would spread and a write would replace."""
    request.addfinalizer(functools.partial(torch.set_num_threads, torch.get_num_threads()))
    torch.set_num_threads(threads)
    rng, _ = random.Random(0), torch.manual_seed(0)
    run = cpu.kernels_for("linear_avx2", torch.ones(1))
    for m in [*range(1, 18), 191, 193, 401]:
        n, k = rng.randint(1, 210), rng.choice([2, 6, 70, 1410, 9000 if m < 20 else 34])
        sizes = m * k, n * k, m * n, (m + 7) // 8 * 8 * k
        arrays = [torch.full((size + 64,), torch.nan) for size in sizes]
        x, w = arrays[0][: m * k].view(m, k).normal_(), arrays[1][: n * k].view(n, k).normal_(std=k**-0.5)
        run("linear", *arrays, m, n, k // 2)
        assert torch.allclose(arrays[2][: m * n].view(m, n).double(), x.double() @ w.double().T, atol=2e-5)
        assert all(array[size:].isnan().all() for array, size in zip(arrays, sizes, strict=True))


@pytest.mark.parametrize(("n", "k"), [(100, 160), (203, 70)])
def test_experts_with_no_few_and_many_rows(n, k):
    torch.manual_seed(0)
    counts = torch.tensor([0, 1, 5, 0, 8, 13, 201, 4, 0])
    rows, weight = torch.randn(int(counts.sum()), k), torch.randn(len(counts), n, k) / k**0.5
    expected = torch.cat([x.double() @ w.double().T for x, w in zip(rows.split(counts.tolist()), weight, strict=True)])
    assert torch.allclose(experts.product(rows, weight, counts.cumsum(0).int()).double(), expected, atol=2e-5)


def test_linear_reads_the_present_weights_and_leaves_graphs_to_torch():
    x, weight, bias = torch.randn(2, 5, 256), torch.randn(300, 256, requires_grad=True), torch.randn(300)
    for _ in range(2):
        with torch.no_grad():
            expected = x.double() @ weight.normal_().double().T + bias
            assert torch.allclose(linear(x, weight, bias).double(), expected, atol=1e-4)
    linear(x, weight, bias).sum().backward()
    assert torch.allclose(weight.grad, x.sum((0, 1)).expand(300, -1), atol=1e-5)


@pytest.mark.parametrize(
    ("dtype", "shape", "compiled"),
    [
        (torch.float32, AttentionShape(6, 2, 32, 32), True),
        (torch.bfloat16, AttentionShape(6, 2, 80, 80), True),
        (torch.float32, AttentionShape(6, 2, 32, 16), True),
        (torch.float32, AttentionShape(3, 1, 48, 32, latent=True), True),
        (torch.float32, AttentionShape(6, 2, 12, 20), False),
        (torch.bfloat16, AttentionShape(3, 1, 20, 12, latent=True), False),
    ],
)
def test_attention_reads_scattered_pages_and_nothing_beyond_a_sequence(dtype, shape, compiled):
    torch.manual_seed(0)
    lengths, tables = [1, 15, 16, 17, 40, 64], torch.randperm(24).view(6, 4)
    cache = KVCache(KVShape({3: shape}, {}), 24, dtype, torch.device("cpu"))
    assert bool(cache.cpu_kernels) == compiled
    pages = cache.layers[3].pages.fill_(torch.nan)
    cache.allocate(24)
    histories = [torch.randn(length, shape.kv_heads, shape.width).to(dtype) for length in lengths]
    for table, history in zip(tables, histories, strict=True):
        for position, token in enumerate(history[:-1]):
            pages[table[position // 16], :, position % 16] = token
    q, sinks = 8 * torch.randn(6, shape.query_heads, shape.key_size).to(dtype), 4 + torch.randn(shape.query_heads)
    k, v = shape.split(torch.stack([each[-1] for each in histories]))
    layout = PagedLayout(cache, list(zip(tables.tolist(), lengths, strict=True)), [])
    for settings in [(0,), (1, None, sinks), (7, 5.0), (16,), (30, 5.0, sinks.to(dtype))]:
        options = AttentionOptions(0.2, *settings)
        for query, history, out in zip(q, histories, layout.attend(3, q, k, v, options), strict=True):
            keys, values = shape.split(history[-options.window :])
            (expected,) = masked_attention_reference(query[None], keys, values, torch.tensor(False), options)
            assert torch.allclose(out.double(), expected, atol=1e-5 if dtype is torch.float32 else 0.02)
    assert layout.attend(3, q, k * torch.nan, v, AttentionOptions(0.2)).isnan().all()


@pytest.mark.parametrize(
    ("dtype", "shape"),
    [
        (torch.float32, AttentionShape(6, 2, 32, 32)),
        (torch.bfloat16, AttentionShape(14, 2, 64, 64)),
        (torch.float32, AttentionShape(3, 1, 48, 32, latent=True)),
    ],
)
def test_attention_over_a_tree_of_shared_pages(dtype, shape):
    """A system prompt, questions on it, and answers that end anywhere, also inside the pages that others share."""
    rng, _ = random.Random(0), torch.manual_seed(0)
    cache = KVCache(KVShape({0: shape}, {}), 128, dtype, torch.device("cpu"))
    pages, system, rows = cache.layers[0].pages.normal_(), cache.allocate(3), []
    for prompt, count in [
        (system + cache.allocate(2), 13),
        (system + cache.allocate(1), 5),
        (cache.allocate(4), 4),
        ([], 2),
    ]:
        rows += [(prompt + cache.allocate(2), 16 * len(prompt) + rng.randint(1, 32)) for _ in range(count)]
    rows.append((rows[0][0], 70))
    rows.sort(key=lambda row: row[1])
    q, k, v = (
        3 * torch.randn(len(rows), shape.query_heads, shape.key_size).to(dtype),
        *shape.split(torch.randn(len(rows), shape.kv_heads, shape.width).to(dtype)),
    )
    layout, sinks = PagedLayout(cache, rows, []), 4 + torch.randn(shape.query_heads)
    assert layout._decodes[0]._span_count >= 3
    for settings in [(0,), (200, 5.0, sinks), (40,)]:
        options = AttentionOptions(0.2, *settings)
        for query, (table, length), out in zip(q, rows, layout.attend(0, q, k, v, options), strict=True):
            keys, values = shape.split(pages[table].transpose(1, 2).flatten(0, 1)[:length][-options.window :])
            (expected,) = masked_attention_reference(query[None], keys, values, torch.tensor(False), options)
            assert torch.allclose(out.double(), expected, atol=1e-5 if dtype is torch.float32 else 0.02)


def wide_model(seed):
    """The usual tiny models are too narrow for the kernels."""
    sizes = {"hidden_size": 256, "intermediate_size": 256, "num_attention_heads": 8, "num_key_value_heads": 4}
    windows = {"use_sliding_window": True, "sliding_window": 21, "max_window_layers": 1}
    torch.manual_seed(seed)
    config = transformers.Qwen2Config(
        vocab_size=700, num_hidden_layers=2, tie_word_embeddings=True, initializer_range=0.08, **sizes, **windows
    )
    return transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager").eval()


@pytest.mark.parametrize("compiler", ["cc", "no-such-compiler"])
def test_the_engine_equals_transformers_before_and_after_an_update(monkeypatch, caplog, compiler, request):
    if compiler != "cc":
        monkeypatch.setenv("CC", compiler)
        cpu._compiled.cache_clear()
        request.addfinalizer(cpu._compiled.cache_clear)
    engine, rng = Engine(wide_model(0), kv_cache_tokens=400), random.Random(0)
    engine.prefill_tokens = 23
    assert ("will be slower" in caplog.text) == (compiler != "cc")
    prompts = [rng.choices(range(700), k=length) for length in (1, 16, 45)]
    for version in range(2):
        reference = wide_model(version).requires_grad_(False)
        engine.swap(dict(reference.named_parameters()), version)
        for sequence in (sequences := [Sequence(prompts[seed % 3], 40, seed=seed) for seed in range(12)]):
            engine.submit(sequence)
        while engine.busy:
            engine.step()
        for each in sequences:
            assert each.logprobs == pytest.approx(
                plain_logprobs(reference, each.prompt, each.output).tolist(), abs=1e-4
            )
    assert engine.preempted
