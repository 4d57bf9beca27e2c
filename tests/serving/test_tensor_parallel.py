"""An engine over two processes answers as one does."""

import contextlib
import functools
import itertools
import os
import random
import threading
from unittest import mock

import psutil
import pytest
import torch
from safetensors.torch import load_file

from realsys.config.training import LoraConfig, TrainerConfig
from realsys.control.security import Secret
from realsys.errors import ConfigError, RealsysError
from realsys.models.loading import load_model
from realsys.models.lora import Adapter
from realsys.models.vision import ImageReader
from realsys.serving.engine import Engine
from realsys.serving.engine import weights as weights_module
from realsys.serving.engine.opening import open_engine
from realsys.serving.engine.sequence import Sequence
from realsys.serving.engine.sharded_weights import ScatteringAssembler
from realsys.serving.engine.sleep import PARTS
from realsys.serving.engine.split import Split
from realsys.weights import shards
from realsys.weights.assembler import Assembler
from realsys.weights.sync import Publisher, Receiver
from realsys.weights.version import version_of
from support import simulated_cuda
from support.families import make_family, save_family
from support.serving import Served
from support.tiny import ARCHITECTURES, WORDS, make_model, save_model
from support.vllm_sender import VllmSender
from support.vlms import VLMS, in_base64, picture, save_vlm

CPU, slow = torch.device("cpu"), pytest.mark.slow


@contextlib.contextmanager
def parallel_engine(folder, lora=None):
    with contextlib.ExitStack() as owned:
        trainer = TrainerConfig(lora=lora) if lora else None
        yield open_engine(folder, "float32", owned, tensor_parallel=2, trainer=trainer, kv_cache_tokens=256)[0]


def lone_engine(folder, lora=None):
    model = load_model(folder, torch.float32, CPU)
    if lora:
        Adapter(model, LoraConfig(**lora), True)
    return Engine(model, kv_cache_tokens=256)


def noisy(weights):
    return {name: x + 0.05 * torch.randn_like(x) for name, x in weights.items()}


def same(version, weights):
    return version.keys() == weights.keys() and all(torch.equal(version[name], x) for name, x in weights.items())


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


def check_versions_from_a_trainer(tmp_path, engine, weights):
    """A whole version and then a delta reach the ranks' shards, in blocks that cut across their rows."""
    secret, weights = Secret.for_new_run(tmp_path), noisy(weights)
    (folder := tmp_path / "versions").mkdir()
    with (
        mock.patch.object(shards, "BLOCK_BYTES", 7000),
        mock.patch.object(ScatteringAssembler, "patch", autospec=True, side_effect=Assembler.patch) as patch,
        contextlib.closing(Publisher(str(folder), secret, "127.0.0.1")) as publisher,
        contextlib.closing(Receiver(secret, None)) as receiver,
    ):
        for number in (1, 2):
            for each in weights.values():
                each.view(-1)[::37] += 1e-6
            version = version_of((0, number), [publisher.publish((0, number), shards.LocalShard(weights))])
            new = engine.ranks.weights.stage()
            receiver.receive(version, engine.weights, functools.partial(ScatteringAssembler, new))
            assert not same(engine.ranks.weights.serving(), weights) and patch.called == (number == 2)
            engine.swap(engine.prepare(new), number)
            assert same(engine.ranks.weights.serving(), weights)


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
    with parallel_engine(folder, lora) as parallel:
        alone, ranks = lone_engine(folder, lora), parallel.ranks
        base = {name: x for name, x in alone.weights.items() if "lora_A" not in name}
        assert same({name: ranks.weights.serving()[name] for name in base}, base)
        versions = [noisy(alone.weights) for _ in range(2)]
        (tokens, logprobs), (our_tokens, ours) = (eventful(each, prompts, versions) for each in (alone, parallel))
        assert our_tokens == tokens and ours == pytest.approx(logprobs, abs=1e-4)
        assert {0, 1, 2} == {version for _, versions in tokens for version in versions}
        held = [sum(x.numel() for x in each._model_version.model.parameters()) for each in (alone, parallel)]
        assert held[1] < held[0]
        if kind in ("qwen2", "glm4_moe"):
            check_versions_from_a_trainer(tmp_path, parallel, versions[1])
        ranks.watch((woken := threading.Event()).set)
        ranks.check()
        psutil.Process(ranks._children[0].pid).kill()
        assert woken.wait(60)
        with pytest.raises(RealsysError, match="rank 1 was killed by signal 9"):
            ranks.check()
        with pytest.raises(RealsysError, match="ranks can't go on"):
            parallel._model_version.score([4, 5, 6])


@slow
def test_a_trainer_updates_it_over_http_under_the_checkpoint_s_names(tmp_path):
    folder, new = save_family(tmp_path / "old", "qwen3_moe"), make_family("qwen3_moe")
    new.load_state_dict(noisy(new.state_dict()))
    new.save_pretrained(tmp_path / "new")
    stored = load_file(tmp_path / "new/model.safetensors")
    with (
        parallel_engine(folder) as engine,
        mock.patch("support.serving._Metered", return_value=engine),
        Served() as served,
    ):
        sender = VllmSender(served)
        with pytest.raises(OSError, match="400") as refused:
            sender.update(dict(list(stored.items())[1:]))
        refused.value.close()
        assert served.serves(load_model(folder, torch.float32, CPU))
        sender.update(stored)
        assert served.serves(new) and not engine.ranks.weights.own._staged
        served.call("/update_weights_from_disk", {"model_path": folder})
        assert served.serves(load_model(folder, torch.float32, CPU))


@slow
@pytest.mark.fresh_interpreters
@pytest.mark.skipif(torch.cuda.is_available(), reason="benchmarks/device_checks uses the real ones")
@pytest.mark.parametrize(("kind", "lora"), [("qwen3", None), ("qwen3_moe", {"rank": 3})])
def test_on_simulated_gpus_each_rank_holds_its_shard_and_sleeps_into_pinned_memory(tmp_path, monkeypatch, kind, lora):
    folder, rng = save_family(tmp_path, kind), random.Random(0)
    prompts = [(rng.choices(range(len(WORDS)), k=length), None) for length in (1, 33, 70)]
    versions = [noisy((alone := lone_engine(folder, lora)).weights), noisy(alone.weights)]
    tokens, logprobs = eventful(alone, prompts, versions)
    env = simulated_cuda.environment()
    monkeypatch.setenv(simulated_cuda.VARIABLE, env[simulated_cuda.VARIABLE])
    monkeypatch.syspath_prepend(env["PYTHONPATH"].split(os.pathsep)[0])
    with (
        simulated_cuda.simulate() as card,
        mock.patch.object(torch.cuda, "device_count", lambda: 2),
        mock.patch.object(weights_module, "save_file", side_effect=AssertionError("no file is needed")),
        parallel_engine(folder, lora) as engine,
    ):
        our_tokens, ours = eventful(engine, prompts, versions)
        assert our_tokens == tokens and ours == pytest.approx(logprobs, abs=1e-4)
        assert engine.model.device.type == "cuda" and engine._runner.cache.cuda_kernel
        check_versions_from_a_trainer(tmp_path, engine, versions[1])
        awake, shard = card.used, sum(each.nbytes for each in engine.model.parameters())
        engine.sleep(["weights"])
        assert awake - card.used >= shard and shard < sum(each.nbytes for each in engine.weights.values())
        assert engine.ranks.weights.own.store._host.nbytes <= awake - card.used


def test_any_range_of_a_parameter_finds_its_place_in_each_shard():
    split, rng = Split(make_family("qwen3_moe"), 2), random.Random(0)
    for name, like in split.whole.items():
        whole = torch.randn(like.shape)
        for rank in filter(lambda rank, name=name: split.holds(name, rank), range(2)):
            if name.endswith("gate_up_proj"):
                wanted = torch.cat([half.chunk(2, 1)[rank] for half in whole.chunk(2, 1)], 1)
            else:
                axis = -1 if name.endswith(("o_proj.weight", "down_proj")) else 0
                wanted = whole.chunk(2, axis)[rank] if "_proj" in name else whole
            shard = torch.full(split.shard_shape(name, rank), torch.nan)
            for start, stop in itertools.pairwise(sorted({0, like.numel(), *rng.choices(range(like.numel()), k=5)})):
                for theirs, ours in split.overlaps(name, rank, whole.view(-1)[start:stop], start, shard):
                    ours.copy_(theirs)
            assert torch.equal(shard, wanted), name


def test_a_model_that_cannot_be_divided_is_refused():
    with pytest.raises(ConfigError, match=r"no plan .* GPT2"):
        Split(make_model("gpt2"), 2)
    with pytest.raises(ConfigError, match=r"no plan .* GptOss"):
        Split(make_family("gpt_oss"), 2)
    with pytest.raises(ConfigError, match="3 does not divide"):
        Split(make_model(), 3)
