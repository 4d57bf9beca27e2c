import math

import pytest
import torch
from safetensors.torch import load_file

from realsys.models.loading import load_model
from realsys.models.stored import StoredTensors
from realsys.weights import buckets
from realsys.weights.shards import LocalShard
from support.families import FAMILIES, save_family

QUICK = ("deepseek_v3", "granitemoehybrid")


def broadcasts(monkeypatch, model, folder, count, uniform=False):
    """What the last of `count` ranks sends: each broadcast's announcement and bytes."""
    weights, contributions = dict(model.named_parameters()), []

    def all_gather(gathered, own):
        contributions.append(own.clone())
        if len(contributions) == count:
            gathered.copy_(torch.cat(contributions))
            contributions.clear()

    monkeypatch.setattr(buckets, "_all_gather", all_gather)
    shards = [LocalShard(weights, None, rank, count) for rank in range(count)]
    plan = buckets.Buckets(model, shards[0].layout, StoredTensors(folder))
    gatherers = [plan.gatherer(torch.device("cpu"), fills=rank == count - 1) for rank in range(count)]
    for number, bucket in enumerate(plan.buckets):
        for gatherer, shard in zip(gatherers, shards, strict=True):
            gatherer.gather(bucket, shard)
        filled = gatherers[-1].fill(bucket, number, uniform)
        for start, stop, announced in bucket.broadcasts:
            yield announced, filled[start:stop].clone()


def unpacked(announced, data, alignment):
    """vLLM starts each tensor at a multiple of 16 bytes from 0.35 on. SGLang and earlier releases leave no gaps."""
    end = 0
    for name, dtype, shape in zip(announced["names"], announced["dtypes"], announced["shapes"], strict=True):
        start = end + -end % alignment
        end = start + math.prod(shape) * getattr(torch, dtype).itemsize
        yield name, data[start:end].view(getattr(torch, dtype)).view(shape)
    assert end == len(data)


@pytest.mark.parametrize(
    "family", [name if name in QUICK else pytest.param(name, marks=pytest.mark.slow) for name in FAMILIES]
)
def test_the_buckets_are_the_checkpoint_s_tensors(tmp_path, monkeypatch, family):
    monkeypatch.setattr(buckets, "BUCKET_BYTES", 3000)
    save_family(tmp_path, family)
    stored, model = load_file(tmp_path / "model.safetensors"), load_model(str(tmp_path), torch.bfloat16, "cpu")
    for count, alignment in ((1, 1), (3, 16)):
        sent = list(broadcasts(monkeypatch, model, tmp_path, count))
        tensors = [pair for each in sent for pair in unpacked(*each, alignment)]
        assert len(sent) > 3 and sorted(name for name, _ in tensors) == sorted(stored)
        assert all(torch.equal(tensor, stored[name].to(tensor.dtype)) for name, tensor in tensors)
    for names in (announced["names"] for announced, _ in sent):
        assert all(name.replace("q_a_proj", "kv_a_proj_with_mqa") in names for name in names)
    trial = dict(pair for each in broadcasts(monkeypatch, model, tmp_path, 2, True) for pair in unpacked(*each, 1))
    changed = [trial[name] for name, tensor in tensors if not torch.equal(tensor, trial[name])]
    assert 1 <= len(changed) <= 3 and all(len(each.unique()) == 1 for each in changed)
