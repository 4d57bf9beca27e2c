"""Several ranks make the step that one makes. The other tests compare one rank's with plain transformers."""

import base64
import io
import os
from itertools import chain

import pytest
import torch
import torch.distributed.checkpoint as dcp
from PIL import Image
from safetensors.torch import load_file

from realsys.models.vision import ImageReader
from realsys.rollout.episode import Episode, Sample
from realsys.weights.transports.process_group import host_store
from support.control import Pythons
from support.families import make_family, save_family
from support.run_folders import unpack_format_1
from support.serving import save_seeing_model
from support.sharded_step import train
from support.tiny import ARCHITECTURES, make_model, save_model, write_task
from support.training import SOURCES, mixed_groups, rough_groups

# Adam would make a whole step of the rounding in a gradient that is 0.
BASE = {"adam_eps": 1e-3, "lr": 1e-3}
MIXED = {"sources": SOURCES, "minibatches": 2, "average": "constant"}
OWN = "support.own_functions"
CASES = {
    "one micro-batch": ("llama", {}),
    "some micro-batches": ("llama", {"micro_batch_tokens": 40, "max_grad_norm": 0.1}),
    "a micro-batch a sample": ("qwen3", {"micro_batch_tokens": 1, "activation_checkpointing": True}),
    "a rank without a group": ("llama", {"minibatches": 4, "algorithm": "gspo", "normalize_advantages": True}),
    "reference": ("gpt2", {"kl_coef": 0.1, "entropy_coef": 0.1, "minibatches": 2}),
    "critic": ("qwen2", {"algorithm": "ppo", "kl_coef": 0.1, "minibatches": 3}),
    "mixed: a teacher and cut-off answers": (
        "llama",
        {"algorithm": "cispo", "distill": {}, "mask_truncated": True, "importance": {"level": "geometric"}} | MIXED,
    ),
    "mixed: own functions": (
        "llama",
        {"advantage": f"{OWN}:by_surprise", "loss": f"{OWN}:weighted", "normalize_advantages": True} | MIXED,
    ),
    "adapter": ("llama", {"lora": {"rank": 3}, "kl_coef": 0.1}),
    "plain path": ("plain", {}),
    "hybrid": ("qwen3_5_text", {"micro_batch_tokens": 40, "activation_checkpointing": True}),
    "frozen tower": ("seeing", {}),
    "trained tower": ("seeing", {"freeze_vision": False}),
    "bfloat16": ("llama", {"dtype": torch.bfloat16}),
    # Short passes leave many experts without a token.
    "experts": ("glm4_moe", {"micro_batch_tokens": 20}),
    # With the same passes on any number of ranks, bfloat16 rounds alike, and no router changes its choice.
    "float32 routers in bfloat16": ("glm4_moe", {"dtype": torch.bfloat16, "micro_batch_tokens": 1, "kl_coef": 0.1}),
    "adapted experts in bfloat16": (
        "glm4_moe",
        {"dtype": torch.bfloat16, "micro_batch_tokens": 1, "lora": {"rank": 2}},
    ),
}
RESUMED = ("bfloat16", "one micro-batch", "critic", "adapter")


def illustrated_groups(folder):
    """Only the first has an image, so only one rank's passes reach the tower."""
    Image.new("RGB", (40, 30), "red").save(file := io.BytesIO(), "PNG")
    pictures = [base64.b64encode(file.getvalue()).decode()]
    prompts = [(ImageReader(folder).read("<image>What?", pictures)[0], pictures), ([5, 6], [])]
    return [
        [Episode([Sample(ids, [7, 8 + n], [1, 1], [-5, -5], [0, 0], "stop", "", images)], n) for n in range(2)]
        for ids, images in prompts
    ]


@pytest.fixture(scope="module", params=[2, pytest.param(3, marks=pytest.mark.slow)])
def outcomes(request, tmp_path_factory):
    folder, size, cases, alone = tmp_path_factory.mktemp("ranks"), request.param, {}, {}
    for name, (kind, settings) in CASES.items():
        (home := folder / name).mkdir()
        if kind == "seeing":
            groups = illustrated_groups(model := save_seeing_model(home))
        else:
            save, make = (save_model, make_model) if kind in ARCHITECTURES else (save_family, make_family)
            model, groups = save(home, kind), (mixed_groups if "mixed" in name else rough_groups)(make(kind))[::-1]
        case = {"model": model, "groups": groups, "settings": BASE | settings}
        alone[name] = train(**case, save=folder / f"{name} by one")
        cases[name] = case | {"save": folder / f"{name} by all"}
        if name in RESUMED:
            cases[f"{name}, resumed"] = case | {"saved": folder / f"{name} by one"}
    old = unpack_format_1(folder / "old")
    cases["format 1"] = cases["one micro-batch"] | {"model": old.parent / "model", "save": None}
    cases["format 1"]["saved"] = old / "checkpoints/step_4"
    alone["format 1"] = train(**cases["format 1"])
    (folder / "task/run").mkdir(parents=True)
    write_task(folder / "task", cases["one micro-batch"]["model"])
    torch.save(cases, folder / "cases.pt")
    store = host_store("127.0.0.1", 0, size, 60)
    with Pythons() as python:
        ranks = [python("-m", "support.sharded_step", folder, store.port, rank, size) for rank in range(size)]
        errors = [rank.communicate(timeout=200)[1] for rank in ranks]
        assert not any(rank.returncode for rank in ranks), "\n".join(errors)
    for name in RESUMED:
        alone[f"{name}, resumed"] = train(**cases[f"{name}, resumed"] | {"saved": folder / f"{name} by all"})
    return alone, torch.load(folder / "results.pt") | {"folder": folder, "size": size}


@pytest.mark.parametrize("name", [*CASES, *(f"{name}, resumed" for name in RESUMED), "format 1"])
def test_gradients_and_checkpoints_do_not_depend_on_the_number_of_ranks(outcomes, name):
    alone, together = (each[name] for each in outcomes)
    tolerance, relative = (5e-2, 2e-2) if "bfloat16" in name else (1e-5, 0)  # bfloat16 rounds in proportion to size
    assert alone["metrics"]["grad_norm"] > 1e-2
    for part in ("gradients", "weights"):
        torch.testing.assert_close(together[part], alone[part], atol=tolerance, rtol=relative)
    assert together["metrics"] == pytest.approx(alone["metrics"], rel=10 * tolerance, abs=tolerance)
    assert together["advantages"] == pytest.approx(alone["advantages"], abs=10 * tolerance)
    assert together["saved"] == alone["saved"] and all(lines for lines, _ in alone["saved"]) and alone["saved"][1][1]


def test_in_bfloat16_the_passes_the_servers_and_the_saved_model_have_the_same_weights(outcomes):
    for who, results in zip(("one", "all"), outcomes, strict=True):
        files = (outcomes[1]["folder"] / f"bfloat16 by {who}").glob("model*.safetensors")
        saved, published = {k: x for path in files for k, x in load_file(path).items()}, results["bfloat16"]["weights"]
        torch.testing.assert_close(saved, published, atol=0, rtol=0)
        assert any(torch.equal(results["bfloat16"]["computed head"], each) for each in published.values())


def test_in_bfloat16_the_kl_starts_at_0_with_a_float32_original(outcomes):
    for first, second in (results["float32 routers in bfloat16"]["kl"] for results in outcomes):
        assert first < 1e-7 < second


def test_a_rank_that_fetched_no_group_is_passed_episodes(outcomes):
    alone, together = (each["a rank without a group"]["tokens"] for each in outcomes)
    assert sum(together) == sum(alone) and min(together) > 0


@pytest.mark.parametrize("name", CASES)
def test_each_rank_writes_a_file_of_the_model_that_one_rank_saves(outcomes, name):
    one, several = (outcomes[1]["folder"] / f"{name} by {who}" for who in ("one", "all"))
    files = [load_file(path) for path in several.glob("model*.safetensors")]
    assert len(files) == outcomes[1]["size"] and sum(map(len, files)) == len(load_file(one / "model.safetensors"))
    merged = {key: tensor for file in files for key, tensor in file.items()}
    tolerance, relative = (5e-3, 2**-7) if "bfloat16" in name else (1e-5, 0)  # a weight may round the other way
    torch.testing.assert_close(merged, load_file(one / "model.safetensors"), atol=tolerance, rtol=relative)


def test_torch_s_own_reader_joins_the_optimiser_s_shards(outcomes):
    one, several = (outcomes[1]["folder"] / f"one micro-batch by {who}/trainer" for who in ("one", "all"))
    expected = load_file(one / "optimizer.safetensors")
    del expected["random_state"]
    found = {name: torch.full_like(tensor, 9) for name, tensor in expected.items()}
    dcp.load(found, storage_reader=dcp.HuggingFaceStorageReader(str(several)), no_dist=True)
    torch.testing.assert_close(found, expected, atol=1e-5, rtol=0)


def test_each_rank_hashes_its_own_files_and_verifies_a_share(outcomes):
    found, size = outcomes[1]["run folder"], outcomes[1]["size"]
    own = [[f"{stem}-{n + 1:05}-of-{size:05}.safetensors" for stem in ("model", "optimizer")] for n in range(size)]
    assert found["hashed by step 1"] == own
    assert sorted(chain(*found["verified"])) == sorted(chain(*own)) and {*map(len, found["verified"])} == {2}


def test_one_rank_s_failed_write_or_damaged_file_leaves_the_checkpoint_before(outcomes):
    found, last = outcomes[1]["run folder"], outcomes[1]["size"] - 1
    ends_the_run, reason = found["failure"]
    assert ends_the_run and "step 3 can't be written" in reason and f"File too large, on rank {last}" in reason
    assert found["recovered"] == ["step_2", "step_1"]
    assert sorted(os.listdir(outcomes[1]["folder"] / "task/run/checkpoints")) == ["damaged_step_2", "step_1"]


def test_ranks_that_do_not_share_the_run_folder_are_all_refused(outcomes):
    (refusal,) = set(outcomes[1]["run folder"]["refusals"])
    assert f"rank {outcomes[1]['size'] - 1}, on " in refusal and "storage that the hosts share" in refusal
    assert not list(outcomes[1]["folder"].glob("task/*/.rank_*"))
