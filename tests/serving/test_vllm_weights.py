"""vLLM's native weight routes. A sender written from vLLM's description of the wire stands in for its trainer side."""

import random
import re

import pytest
import torch
from safetensors.torch import load_file

from realsys.weights import packing
from support.families import make_family
from support.serving import Served, beside
from support.tiny import make_model
from support.vllm_sender import LIMIT, VllmSender, packed


def weights(model):
    return dict(model.named_parameters())


@pytest.mark.parametrize("release", [(0, 34), (0, 35)])
def test_packed_tensors_come_out_as_they_went_in(release):
    rng = random.Random(0)
    for _ in range(40):
        dtypes = rng.choices([torch.bfloat16, torch.float32, torch.int64], k=rng.randint(1, 9))
        tensors = {
            str(n): (100 * torch.randn(rng.randint(1, 6), rng.randint(1, 9))).to(x) for n, x in enumerate(dtypes)
        }
        limit, specs = rng.randint(16, 300), [packing.Spec(n, x.dtype, list(x.shape)) for n, x in tensors.items()]
        plan = packing.aligned_layout if release >= (0, 35) else packing.unaligned_layout
        buffers, sizes = packed(tensors.values(), release, limit), []
        receive = lambda size, buffers=buffers, sizes=sizes: sizes.append(size) or buffers[len(sizes) - 1]  # noqa: E731
        batches = list(packing.unpack(specs, plan([spec.size for spec in specs], limit), receive))
        assert sizes == [len(each) for each in buffers]
        torch.testing.assert_close({k: v for batch in batches for k, v in batch.items()}, tensors, rtol=0, atol=0)


@pytest.mark.parametrize("release", [None, (0, 34), (0, 35)])
def test_an_update_serves_only_once_it_is_finished(release):
    models = [make_model(seed=seed) for seed in range(3)]
    with Served(make_model(), trainer_vllm=release) as served:
        sender, items = VllmSender(served, release), list(weights(models[1]).items())
        served.call("/start_weight_update", {})
        for half in (items[:5], items[5:]):
            sender.send(dict(half)).result()
        assert served.serves(models[0])
        served.call("/finish_weight_update", {"weight_version": "7"})
        assert served.serves(models[1]) and served.call("/weight_info") == {"weight_version": "7"}
        sender.update({name: each.double() for name, each in weights(models[0]).items()})
        sender.update({name: each.double() for name, each in weights(models[2]).items()}, info={})  # as the last one
        assert served.serves(models[2]) and served.call("/weight_info") == {"weight_version": "9"}


def test_a_bad_or_cut_off_update_leaves_the_old_version_and_the_next_one_works():
    old, new = make_model(), make_model(seed=1)
    good, first = weights(new), next(iter(weights(new)))
    with Served(make_model(), trainer_vllm=(0, 35)) as served:
        sender = VllmSender(served, (0, 35))
        for tensors, cause in [({first: good[first] * torch.nan}, "not finite"), ({"x": torch.ones(2)}, "no tensor")]:
            served.call("/start_weight_update", {})
            assert cause in sender.send(tensors | good | tensors, post=served.refusal).result()[1]
            assert cause in served.refusal("/finish_weight_update", {})[1]
        served.call("/start_weight_update", {})
        sender.send({first: good[first]}).result()
        assert "it lacks" in served.refusal("/finish_weight_update", {})[1]

        served.call("/start_weight_update", {})
        reply = sender.send(good, post=served.refusal, most=3)
        del sender
        assert reply.result()[0] == 400 and "transfer failed" in served.refusal("/finish_weight_update", {})[1]
        assert "init_weight_transfer_engine" in served.refusal("/start_weight_update", {})[1]
        assert served.serves(old) and served.engine.version == 0
        VllmSender(served, (0, 35)).update(good)
        assert served.serves(new)


def test_ipc_and_a_packing_that_would_be_a_guess_are_refused(monkeypatch):
    with Served() as served:
        assert "pickle" in served.refusal("/init_weight_transfer_engine", {"init_info": {"packed": False}})[1]
        assert "pickle" in served.refusal("/update_weights", {"update_info": {"ipc_handles_pickled": "gAQu"}})[1]
        VllmSender(served, packed=True).joined.result()  # all in one buffer, so the releases agree
        monkeypatch.setattr(packing, "BUFFER_BYTES", LIMIT)
        with VllmSender(served, packed=True).joined.exception() as refusal:
            assert "--trainer-vllm" in refusal.read().decode()


@pytest.mark.parametrize(
    "family", ["qwen3_moe", *(pytest.param(x, marks=pytest.mark.slow) for x in ("glm4_moe", "mixtral", "deepseek_v3"))]
)
def test_experts_come_fused_or_as_the_checkpoint_has_them(tmp_path, family):
    models = [make_family(family) for _ in range(3)]
    for model in models[1:]:
        for each in model.parameters():
            each.data += 0.05 * torch.randn_like(each)
    models[2].save_pretrained(tmp_path)
    stored = load_file(tmp_path / "model.safetensors")
    assert len(stored) > len(models[2].state_dict())
    with Served(models[0]) as served:
        sender = VllmSender(served)
        sender.update(models[1].state_dict())
        assert served.serves(models[1])
        with pytest.raises(OSError, match="400") as caught:
            sender.update({name: each for name, each in stored.items() if ".experts.1." not in name})
        with caught.value as refusal:
            assert re.search(r"it lacks \S+experts\.1\.", refusal.read().decode())
        sender.update(stored)
        assert served.serves(models[2])


def test_token_ids_with_sampling_masks_and_the_metrics():
    model, prompt = make_model(), [5, 6, 7]
    with Served(make_model(), engine={"kv_cache_tokens": 320}, sampling_masks=True) as served:
        settings = {"n": 2, "top_k": 3, "logprobs": 5, "max_tokens": 4, "ignore_eos": True, "output_kind": 2}
        served.allow(0)
        reply = beside(served.call, "/inference/v1/generate", {"token_ids": prompt, "sampling_params": settings})
        served.run_for(1, requests=2)
        metrics = dict(re.findall(r"^vllm:(\w+)\{.*\} (\S+)", served.call("/metrics").decode(), re.M))
        assert metrics["num_requests_running"] == "2" and float(metrics["kv_cache_usage_perc"]) == 3 * 16 / 320
        served.allow()
        for choice in reply.result()["choices"]:
            logits = model(torch.tensor([prompt + choice["token_ids"]])).logits[0, len(prompt) - 1 : -1]
            for row, mask, entry in zip(logits, choice["sampling_mask"], choice["logprobs"]["content"], strict=True):
                kept = row.topk(3)
                wanted = dict(zip(kept.indices.tolist(), kept.values.log_softmax(0).tolist(), strict=True))
                found = {each["token_id"]: each["logprob"] for each in entry["top_logprobs"]}
                assert set(mask) == set(wanted) and found == pytest.approx(wanted, abs=1e-4)
        assert "top_k" in served.refusal("/inference/v1/generate", {"token_ids": prompt})[1]
        assert "/inference/v1/generate" in served.call("/openapi.json")["paths"]
