"""TRL's own trainers against our server. support/trl_on_cpu.py lists what a CPU makes us change in them."""

import json

import pytest
import torch

from realsys.models.loading import load_model
from realsys.models.tokenizer import load_tokenizer
from support.control import Pythons
from support.families import save_family
from support.serving import Served
from support.tiny import save_model
from support.trl_on_cpu import RELEASE, STEPS
from support.vlms import save_vlm

pytestmark = pytest.mark.slow
CPU = torch.device("cpu")


def train(kind, model, served, folder):
    with Pythons() as python:
        process = python("-m", "support.trl_on_cpu", kind, model, served.url, folder, env={"HF_HUB_OFFLINE": "1"})
        return process.communicate(timeout=900)[1], process.returncode


@pytest.mark.parametrize("kind", ["grpo", "experts_top_k", "images_top_k", "async", "async_top_k"])
def test_trl_trains_on_what_the_server_samples(tmp_path, kind):
    save, name = {"experts_top_k": (save_family, "qwen3_moe"), "images_top_k": (save_vlm, "gemma3")}.get(
        kind, (save_model, "llama")
    )
    folder = save(tmp_path / "model", name)
    options = {"trainer_vllm": RELEASE, "sampling_masks": kind.endswith("top_k"), "name": folder}
    with Served(load_model(folder, torch.float32, CPU), load_tokenizer(folder), **options) as served:
        before = {name: each.clone() for name, each in served.engine.weights.items()}
        if kind == "grpo":
            errors, code = train("dies", folder, served, tmp_path / "dead")
            assert code == 9, errors
            assert served.engine.version == 0 and served.serves(load_model(folder, torch.float32, CPU))
        errors, code = train(kind, folder, served, tmp_path / "run")
        assert code == 0, errors
        assert served.engine.version == STEPS + 1
        trained = torch.load(tmp_path / "run/weights.pt")
        assert all(torch.equal(each, trained[name]) for name, each in served.engine.weights.items())
        assert max((each - trained[name]).abs().max() for name, each in before.items()) > 0.01
    steps = [each for each in json.loads((tmp_path / "run/log.json").read_text()) if "loss" in each]
    # The trainer's log-probabilities are the server's, in every step that has no stale samples.
    gaps = [each["sampling/sampling_logp_difference/max"] for each in steps if not each.get("sample/staleness_max")]
    assert len(steps) == STEPS and max(gaps) < 1e-4
