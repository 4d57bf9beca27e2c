"""An engine over two processes answers as one does."""

import contextlib
import random
import threading

import psutil
import pytest
import torch

from realsys.config.training import LoraConfig
from realsys.errors import ConfigError, RealsysError
from realsys.models.loading import load_model
from realsys.models.lora import Adapter
from realsys.models.vision import ImageReader
from realsys.serving.engine import Engine
from realsys.serving.engine.parallel import TensorParallelRanks
from realsys.serving.engine.sequence import Sequence
from realsys.serving.engine.sleep import PARTS
from realsys.serving.engine.split import Split
from support.families import make_family, save_family
from support.tiny import ARCHITECTURES, WORDS, make_model, save_model
from support.vlms import VLMS, in_base64, picture, save_vlm

CPU, slow = torch.device("cpu"), pytest.mark.slow


@contextlib.contextmanager
def engines(folder, lora=None):
    models = [load_model(folder, torch.float32, CPU) for _ in range(2)]
    for model in models if lora else ():
        Adapter(model, LoraConfig(**lora), True)
    recipe = {"folder": folder, "lora": lora, "freeze_vision": True}
    with contextlib.closing(TensorParallelRanks(models[1], 2, CPU, 0, recipe)) as ranks:
        yield Engine(models[0], kv_cache_tokens=256), Engine(models[1], kv_cache_tokens=256, ranks=ranks), ranks


def eventful(engine, prompts, versions):
    """Greedy answers, through chunked prompts, a full cache, updates and a sleep."""
    sequences, engine.prefill_tokens = [Sequence(ids, 24, 0.0, images=images) for ids, images in prompts * 2], 20
    engine.waiting.extend(sequences)
    for number, weights in enumerate(versions, 1):
        for _ in range(9):
            engine.step()
        engine.swap(weights, number)
    engine.sleep(PARTS)
    engine.wake(PARTS)
    while engine.busy:
        engine.step()
    logprobs = [value for each in sequences for value in each.logprobs]
    return [(each.output, each.versions) for each in sequences], logprobs + engine._model_version.score([4, 5, 6, 7, 8])


@pytest.mark.parametrize(
    ("kind", "lora"),
    [
        ("qwen2", {"rank": 3}),
        pytest.param("qwen3_moe", {"rank": 3}, marks=slow),
        pytest.param("glm4_moe", None, marks=slow),
        *(pytest.param(kind, None, marks=slow) for kind in ("llama", "qwen3", "sliding", "qwen3_vl", "gemma3")),
        *(pytest.param(kind, None, marks=slow) for kind in ("gemma2", "gemma4_text")),
        pytest.param("deepseek_v3", {"rank": 3, "target_modules": ["kv_b_proj", "q_b_proj"]}, marks=slow),
    ],
)
def test_tokens_and_logprobs_equal_those_of_one_process(tmp_path, kind, lora):
    rng = random.Random(0)
    save = save_vlm if kind in VLMS else save_model if kind in ARCHITECTURES else save_family
    folder = save(tmp_path, kind)
    prompts = [(rng.choices(range(len(WORDS)), k=length), None) for length in (1, 15, 16, 33, 70)]
    if kind in VLMS:
        prompts[1] = ImageReader(folder).read(f"Look: {VLMS[kind].mark} what?", [in_base64(picture(48, 24))])
    with engines(folder, lora) as (alone, parallel, ranks):
        noisy = [{name: x + 0.05 * torch.randn_like(x) for name, x in alone.weights.items()} for _ in range(2)]
        (tokens, logprobs), (our_tokens, ours) = (eventful(each, prompts, noisy) for each in (alone, parallel))
        assert our_tokens == tokens and ours == pytest.approx(logprobs, abs=1e-4)
        assert {0, 1, 2} == {version for _, versions in tokens for version in versions}
        held = [sum(x.numel() for x in each._model_version.model.parameters()) for each in (alone, parallel)]
        assert held[1] < held[0]
        ranks.watch((woken := threading.Event()).set)
        ranks.check()
        psutil.Process(ranks._children[0].pid).kill()
        assert woken.wait(60)
        with pytest.raises(RealsysError, match="rank 1 was killed by signal 9"):
            ranks.check()
        with pytest.raises(RealsysError, match="ranks can't go on"):
            parallel._model_version.score([4, 5, 6])


def test_a_model_that_cannot_be_divided_is_refused():
    with pytest.raises(ConfigError, match=r"no plan .* GPT2"):
        Split(make_model("gpt2"), 2)
    with pytest.raises(ConfigError, match=r"no plan .* GptOss"):
        Split(make_family("gpt_oss"), 2)
    with pytest.raises(ConfigError, match="3 does not divide"):
        Split(make_model(), 3)
