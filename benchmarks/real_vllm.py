"""Checks a run's vLLM backend against a real vLLM and transformers, on tiny models. Started by real_peers.py."""

import contextlib
import json
import sys
import time
import traceback
from pathlib import Path
from typing import Any

import psutil
import torch
import transformers
from safetensors.torch import load_file, save_file

from peer_env import ROOT, vllm_torchvision
from realsys.errors import RealsysError
from realsys.models.loading import load_model

sys.path.append(str(ROOT / "tests"))
from support.control import until
from support.external_backend import Driven, switch_point
from support.families import FAMILIES, make_family
from support.runs import Run, check_history
from support.tiny import make_tokenizer, plain_logprobs, write_task
from support.vlms import VLMS, VOCABULARY, save_vlm

# vLLM's kernels for CPUs take only some head sizes.
SIZES = {"hidden_size": 128, "intermediate_size": 128, "head_dim": 32, "max_position_embeddings": 4096}
SIZES |= {"initializer_range": 0.1}
PROMPT = [5 + 7 * n % 20 for n in range(300)]  # longer than a block of vLLM's prefix cache
TOLERANCE = 2e-3


def save(folder: Path, family: str) -> Any:
    FAMILIES[family].settings.update(SIZES)
    if family == "qwen3_5":
        FAMILIES[family].settings["tie_word_embeddings"] = VLMS[family].outer["tie_word_embeddings"] = True
        FAMILIES[family].settings["rope_parameters"]["mrope_section"] = [8, 4, 4]
        FAMILIES[family].settings.update(linear_key_head_dim=128, linear_value_head_dim=128)
        VLMS[family].outer["vision_config"]["out_hidden_size"] = SIZES["hidden_size"]
    if family in VLMS:
        FAMILIES[family].settings["vocab_size"] = VOCABULARY
        save_vlm(folder, family)  # for its tokenizer and processor
    make_family(family).save_pretrained(folder)
    if family not in VLMS:
        make_tokenizer().save_pretrained(folder)
    return load_model(str(folder), torch.float32, torch.device("cpu"))


def quantize(folder: Path) -> None:
    """Store the linear layers in FP8, as blocks with scales."""
    tensors, config = load_file(folder / "model.safetensors"), json.loads((folder / "config.json").read_text())
    for name in [name for name in tensors if name.endswith("_proj.weight")]:
        tensors[f"{name}_scale_inv"] = torch.full([size // 32 for size in tensors[name].shape], 0.5)
        tensors[name] = (2 * tensors[name]).to(torch.float8_e4m3fn)
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    config["quantization_config"] = {"quant_method": "fp8", "weight_block_size": [32, 32]}
    (folder / "config.json").write_text(json.dumps(config))


def serves(driven: Driven, model: Any, number: int) -> None:
    """Each call has the same prompt, so a prefix that an earlier version left in the cache would show."""
    reply = driven.ask(16, PROMPT).result()
    assert switch_point(reply, model, model, False, TOLERANCE) == 16 and set(reply.output_versions) == {number}


def running(driven: Driven, tokens: int) -> Any:
    """The future of a long request that has begun to generate."""
    before = driven.backend.info()["generated"]
    future = driven.ask(tokens, PROMPT)
    until(lambda: driven.backend.info()["generated"] > before, 120)
    return future


def check_updates(folder: Path, server: dict[str, Any], family: str, fp8: bool = False, recompute: bool = False) -> str:
    old = save(folder / "model", family)
    if fp8:
        quantize(folder / "model")
        old = load_model(str(folder / "model"), torch.float32, torch.device("cpu"))
    new = make_family(family, seed=1)
    with Driven(folder, folder / "model", server=server | {"recompute_kv": recompute}) as driven:
        driven.load(old, 0).result()
        serves(driven, old, 0)
        future = running(driven, 600)
        driven.load(new, 1).result()
        point = switch_point(reply := future.result(), old, new, not recompute, TOLERANCE)
        assert point and point < 600 and set(reply.output_versions) == {0}, point
        serves(driven, new, 1)
        driven.backend.sleep().result()
        driven.backend.wake_up()
        serves(driven, new, 1)
        notices_a_dead_engine(driven)
    return f"a request was kept through an update after {point} tokens"


def notices_a_dead_engine(driven: Driven) -> None:
    future = running(driven, 3000)
    (engine,) = (each for each in psutil.Process().children(recursive=True) if "EngineCor" in each.name())
    engine.kill()
    with contextlib.suppress(RealsysError):
        for _ in range(600):
            driven.backend.poll()
            time.sleep(0.1)
        raise AssertionError("the backend goes on without its engine")
    assert not future.done(), "the request was refused, where it should wait for another server"


def check_adapters(folder: Path, server: dict[str, Any], family: str) -> str:
    base = save(folder / "model", family)
    with Driven(folder, folder / "model", server=server, trainer={"lora": {"rank": 4}}) as driven:
        models = [driven.adapted(base, seed) for seed in range(7)]
        driven.load(models[0], 0).result()
        future = running(driven, 300)
        driven.load(models[1], 1).result()
        assert not future.done(), "the request ended before the update"
        assert switch_point(reply := future.result(), models[0], models[1], False, TOLERANCE) == 300
        assert set(reply.output_versions) == {0}
        future = running(driven, 1500)
        for number in range(2, 7):
            driven.load(models[number], number).result()
            serves(driven, models[number], number)
        versions = sorted(set(future.result().output_versions))
        assert len(versions) > 1, versions
        assert list(folder.glob("weights/server_0_adapters/*/adapter_model.safetensors"))
        assert len(list(folder.glob("weights/server_0/*"))) == 1
    return f"seven adapters, and a request that went on through the versions {versions}"


def check_in_bfloat16(folder: Path, server: dict[str, Any], family: str, lora: bool) -> str:
    """For linear attention, which vLLM has on a CPU only in bfloat16. Rounding hides where a kept request switched."""
    base = save(folder / "model", family)
    trainer = {"lora": {"rank": 4}} if lora else {}
    with Driven(folder, folder / "model", server=server, trainer=trainer, dtype="bfloat16") as driven:
        old, new = (driven.adapted(base, seed) if lora else make_family(family, seed) for seed in range(2))
        driven.load(old, 0).result()
        future = running(driven, 300)
        driven.load(new, 1).result()
        assert not future.done() and set(future.result().output_versions) == {0}
        reply = driven.ask(32, PROMPT).result()
        assert bool(list(folder.glob("weights/server_0_adapters/*"))) == lora
        assert len(list(folder.glob("weights/server_0/*"))) == (1 if lora else 2)
    got = torch.tensor(reply.output_logprobs)
    far, near = (
        float((plain_logprobs(each, PROMPT, reply.output_tokens).detach() - got).abs().mean()) for each in (old, new)
    )
    assert near < 0.1 and 5 * near < far, (near, far)
    return f"log-probabilities are {near:.3f} from the new version's, and {far:.2f} from the old one's"


def check_lora_run(folder: Path, server: dict[str, Any]) -> str:
    """A whole run, in which answers are rewarded for their vowels."""
    save(folder / "model", "llama")
    trainer = {"steps": 20, "batch_size": 4, "lr": 1e-2, "lora": {"rank": 4}}
    with Run(write_task(folder, str(folder / "model"), 128, server=server, trainer=trainer)) as run:
        run.process.wait()
        run.finish()
    check_history(run, 128, 4, 2)
    rewards, gap = [line["reward"] for line in run.metrics], max(line["logprob_gap"] for line in run.metrics)
    assert "merged weights" not in run.output and sum(rewards[-4:]) > 2 * sum(rewards[:4]), rewards
    assert (folder / "run/logs/vllm_0.log").read_text().count("Loaded new LoRA adapter") > 20
    return f"the reward went from {rewards[0]:.2f} to {rewards[-1]:.2f}, and the probe's gap was at most {gap:.1g}"


CHECKS: dict[str, tuple[Any, ...]] = {
    "llama": (check_updates, "llama"),
    "fp8-recompute": (check_updates, "qwen3", True, True),
    "gemma2": (check_updates, "gemma2"),
    "gemma3": (check_updates, "gemma3"),
    "qwen3_5": (check_in_bfloat16, "qwen3_5", False),
    "lora-llama": (check_adapters, "llama"),
    "lora-run": (check_lora_run,),
    "lora-gemma3": (check_adapters, "gemma3"),
    "lora-qwen3_5": (check_in_bfloat16, "qwen3_5", True),
}


def check(folder: Path, server: dict[str, Any], names: list[str]) -> None:
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    # With metadata under vLLM's own name, this build is started as an official one is, by `vllm serve`.
    (metadata := folder / "site/vllm-0.32.0+cpu.dist-info").mkdir(parents=True)
    (metadata / "METADATA").write_text("Metadata-Version: 2.1\nName: vllm\nVersion: 0.32.0+cpu\n")
    server["env"]["PYTHONPATH"] = f"{folder / 'site'}:{vllm_torchvision()}"
    failed = []
    for name in names or CHECKS:
        function, *arguments = CHECKS[name]
        try:
            print(f"ok  {name}: {function(folder / name, server, *arguments)}", flush=True)
        except Exception:  # go on, since each check takes a minute
            traceback.print_exc()
            for log in (folder / name).glob("run/logs/vllm_*.log"):
                print(*log.read_text().splitlines()[-40:], sep="\n", flush=True)
            failed.append(name)
    assert not failed, f"failed: {failed}"
