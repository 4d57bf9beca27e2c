"""Two trainer ranks on the simulated device, over gloo, make the step that one makes on a CPU."""

import pytest
import torch

from realsys.weights.transports.process_group import host_store
from support import simulated_cuda
from support.control import Pythons
from support.families import make_family, save_family
from support.sharded_step import train
from support.training import rough_groups

SETTINGS = {"adam_eps": 1e-3, "lr": 1e-3, "activation_checkpointing": True}
CASES = {"qwen3": {"kl_coef": 0.1}, "qwen3_5_moe_text": {}, "gpt_oss": {"lora": {"rank": 2}}}


@pytest.mark.slow
@pytest.mark.skipif(torch.cuda.is_available(), reason="with a real GPU, tests/training/test_sharding.py uses it")
def test_two_simulated_gpus_give_the_gradients_of_one_cpu(tmp_path):
    cases = {
        name: {"model": save_family(tmp_path / name, name), "groups": rough_groups(make_family(name))}
        | {"settings": SETTINGS | settings}
        for name, settings in CASES.items()
    }
    torch.save(cases, tmp_path / "cases.pt")
    store, env = host_store("127.0.0.1", 0, 2, 600), simulated_cuda.environment()
    with Pythons() as python:
        ranks = [python("-m", "support.sharded_step", tmp_path, store.port, rank, 2, env=env) for rank in range(2)]
        errors = [rank.communicate(timeout=600)[1] for rank in ranks]
        assert not any(rank.returncode for rank in ranks), "\n".join(errors)
    assert "failed its start-up trial" not in errors[0] and "whole model" not in errors[0]
    for name, together in torch.load(tmp_path / "results.pt").items():
        assert together["device"] == "cuda"
        torch.testing.assert_close(together["gradients"], train(**cases[name])["gradients"], atol=1e-4, rtol=0)
