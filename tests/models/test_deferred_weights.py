"""A rank's rows, read straight from the files, are those of the model that transformers loads."""

from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from realsys.models import stored
from realsys.models.deferred import defer_weights
from realsys.models.loading import load_model
from support.families import FAMILIES, make_family
from support.quantized import save_fp8, save_mxfp4
from support.tiny import save_model

CPU = torch.device("cpu")


def check_shards(folder, dtype, ranks=3):
    expected, deferred = load_model(str(folder), dtype, CPU), defer_weights(str(folder), str(folder), dtype, CPU)
    whole = dict(expected.named_parameters())
    torch.testing.assert_close(dict(deferred.model.named_buffers()), dict(expected.named_buffers()), rtol=0, atol=0)
    assert [each.dtype for each in deferred.model.parameters()] == [each.dtype for each in whole.values()]
    for rank in range(ranks):
        firsts = {name: rank * -(-len(each) // ranks) for name, each in whole.items() if each.ndim > 1}
        rows = {name: whole[name][first : first + -(-len(whole[name]) // ranks)] for name, first in firsts.items()}
        local = {name: torch.full_like(each, torch.nan) for name, each in rows.items()}
        for name, read in deferred.take_readers().items():
            read(firsts[name], local[name])
        torch.testing.assert_close(local, rows, rtol=0, atol=0)
    vectors = {name: each for name, each in deferred.model.named_parameters() if each.ndim < 2}
    torch.testing.assert_close(vectors, {name: whole[name] for name in vectors}, rtol=0, atol=0)


@pytest.mark.parametrize("name", FAMILIES)
def test_each_rank_reads_the_rows_that_transformers_would_load(tmp_path, monkeypatch, name):
    monkeypatch.setattr(stored, "_READ_AT_ONCE", 300)
    make_family(name).save_pretrained(tmp_path, max_shard_size="40KB")
    check_shards(tmp_path, torch.bfloat16)


def test_fused_experts_and_names_without_a_prefix_are_found(tmp_path):
    make_family("qwen3_moe").save_pretrained(tmp_path / "fused", save_original_format=False)
    check_shards(tmp_path / "fused", torch.float32)
    load_model(save_model(tmp_path / "gpt2", "gpt2"), torch.float32, CPU).transformer.save_pretrained(tmp_path / "bare")
    check_shards(tmp_path / "bare", torch.float32)


@pytest.mark.parametrize("save", [save_fp8, save_mxfp4])
def test_quantised_rows_are_dequantised(tmp_path, save):
    save(tmp_path)
    check_shards(tmp_path, torch.bfloat16)


def test_before_it_is_sharded_a_deep_model_holds_one_layers_matrices(tmp_path):
    config = make_family("qwen2").config
    config.num_hidden_layers, config.layer_types = 20, ["full_attention"] * 20
    type(make_family("qwen2"))(config).save_pretrained(tmp_path)
    model = defer_weights(str(tmp_path), str(tmp_path), torch.float32, CPU).model
    matrices = [each for each in model.parameters() if each.ndim > 1]
    assert sum({each.data_ptr(): each.nbytes for each in matrices}.values()) < sum(x.nbytes for x in matrices) / 15


def test_pickled_weights_are_left_to_transformers(tmp_path, caplog):
    file = Path(save_model(tmp_path), "model.safetensors")
    torch.save(load_file(file), tmp_path / "pytorch_model.bin")
    file.unlink()
    assert defer_weights(str(tmp_path), str(tmp_path), torch.float32, CPU) is None
    assert "each rank loads the whole model" in caplog.text
