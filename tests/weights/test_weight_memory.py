"""Versions take turns in the same host memory, and none is written over while anything can still read it."""

import collections
import gc
import random
import urllib.error
import weakref

import pytest
import torch
from safetensors.torch import load_file, save_file

from realsys.models.cpu import weight_memory
from realsys.models.cpu.weight_memory import as_weight, empty_weight
from realsys.serving.engine import Engine
from realsys.weights.staging import Staging, read_folder
from support.control import until
from support.serving import Served
from support.tiny import make_model, save_model


@pytest.fixture(autouse=True)
def tiny_tensors_too(monkeypatch):
    gc.collect()  # otherwise an earlier test's weights could be freed into this test's pool
    monkeypatch.setattr(weight_memory, "SMALLEST", 1)
    monkeypatch.setattr(weight_memory, "_spare", collections.defaultdict(list))


def test_memory_is_reused_only_when_its_last_view_is_gone():
    rng, held = random.Random(0), {}
    views = [lambda x: x, lambda x: x[3:5], lambda x: x.numpy()[1:], lambda x: torch.nn.Parameter(x).detach()]
    for number in range(300):
        held[number] = rng.choice(views)(empty_weight([rng.choice([8, 2048])], torch.float32).fill_(number))
        if len(held) > 5:
            del held[rng.choice(list(held))]
        assert all((view == value).all() for value, view in held.items())
    assert spare() + len(held) <= 12


def test_only_a_whole_tensor_of_the_right_dtype_is_kept_without_a_copy():
    own = as_weight(source := torch.arange(8.0), torch.float32)
    assert own.data_ptr() != source.data_ptr() and as_weight(own, torch.float32) is own
    for tensor, dtype in ((own[:4], torch.float32), (own, torch.bfloat16)):
        copy = as_weight(tensor, dtype)
        assert copy.data_ptr() != own.data_ptr() and copy.dtype is dtype and torch.equal(copy.float(), tensor)


def test_a_folder_in_another_dtype_is_cast_as_it_is_read(tmp_path, monkeypatch):
    monkeypatch.setattr("realsys.weights.staging._CAST_AT_ONCE", 1000)
    model, path = make_model(), tmp_path / "model.safetensors"
    save_file({name: each.detach().bfloat16() for name, each in make_model(seed=1).named_parameters()}, path)
    (staging := Staging(model)).add(read_folder(str(tmp_path), dict(model.named_parameters())))
    torch.testing.assert_close(staging.take(False), {k: x.float() for k, x in load_file(path).items()}, rtol=0, atol=0)


def test_the_heap_is_trimmed_when_the_loaded_weights_are_gone_and_at_no_later_update(monkeypatch):
    engine, trims = Engine(make_model(), kv_cache_tokens=64), []
    loaded = [weakref.ref(each.untyped_storage()) for each in engine.weights.values()]
    gc.collect()
    monkeypatch.setattr("realsys.serving.engine.weights.trim_heap", lambda: trims.append([x() for x in loaded]))
    for version in (1, 2):
        engine.swap({name: as_weight(x, x.dtype) for name, x in make_model(seed=version).named_parameters()}, version)
        until(lambda: trims)
    until(lambda: spare() >= len(loaded))
    assert trims == [[None] * len(loaded)]


def spare():
    return sum(map(len, list(weight_memory._spare.values())))


def test_a_refused_update_gives_its_memory_back_without_a_collection(tmp_path):
    tensors = {name: each.detach() for name, each in make_model(seed=1).named_parameters()}
    tensors["model.norm.weight"][0] = torch.nan
    save_file(tensors, tmp_path / "model.safetensors")
    with Served() as server:
        gc.disable()
        try:
            with pytest.raises(urllib.error.HTTPError):
                server.open("/update_weights_from_disk", {"model_path": str(tmp_path)})
            until(lambda: spare() == len(tensors), 10)
        finally:
            gc.enable()
        assert server.serves(make_model())


def test_a_server_maps_no_memory_for_updates_and_frees_the_spare_copy_asleep(tmp_path):
    with Served() as server:
        count = len(server.engine.weights)
        for seed in (1, 2, 3):
            until(lambda: spare() == count)
            reserved = {id(block) for blocks in weight_memory._spare.values() for block in blocks}
            body = {"model_path": str(save_model(tmp_path / str(seed), seed=seed))}
            server.open("/update_weights_from_disk", body).close()
            until(lambda: spare() == count)
            assert reserved.isdisjoint(id(block) for blocks in weight_memory._spare.values() for block in blocks)
            assert server.serves(make_model(seed=seed))
        server.open("/sleep", {}).close()
        assert spare() == 0
        server.open("/wake_up", {}).close()
        assert server.serves(make_model(seed=3))
