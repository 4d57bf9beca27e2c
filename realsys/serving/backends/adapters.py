"""Sends a LoRA run's versions to SGLang or vLLM as adapters, through their own LoRA loading.

Each version is an adapter with a name of its own. So it is probed before any request uses it, a running request
finishes on the version that it began with, and both servers keep the cached prefixes of different versions apart.
"""

import collections
import json
import uuid
from collections.abc import Callable
from pathlib import Path

import torch
from torch import Tensor

from realsys.background import in_thread
from realsys.clients.connection import Refused, Unavailable
from realsys.clients.server import ServerClient
from realsys.config import Job
from realsys.memory.estimate import ADAPTER_SLOTS
from realsys.models.adapter_folder import base_name
from realsys.models.lora import Adapter
from realsys.models.outline import meta_model, outline
from realsys.protocol import Version
from realsys.weights.export import ExportFolders
from realsys.weights.sync import Receive

_VLLM_RANKS = (1, 8, 16, 32, 64, 128, 256, 320, 512)  # the values that `--max-lora-rank` takes
# Model types that the server can start with LoRA enabled. Latent attention is left out on purpose: decoding reads
# `kv_b_proj`'s weight directly, so an adapter could pass the probe, which is a prefill, and still not be sampled from.
_BOTH = {"llama", "mistral", "qwen2", "qwen3", "phi3", "granite", "gemma2", "gemma3_text", "gemma3"}
_BOTH |= {"qwen2_5_vl", "qwen3_vl", "qwen3_moe", "mixtral"}
_MODEL_TYPES = {"sglang": _BOTH, "vllm": _BOTH | {"olmo3", "mistral3", "qwen3_5", "qwen3_5_text"}}
_SGLANG_LAYERS = {"q_proj", "k_proj", "v_proj", "qkv_proj", "o_proj", "gate_proj", "up_proj", "gate_up_proj"}
_SGLANG_LAYERS |= {"down_proj"}
_LEAST_EFFECT = 1e-3  # on a log-probability. The same request on the same weights repeats exactly


def why_merged(job: Job) -> str | None:
    """Why the server can't apply this run's adapter itself, or None if it should be able to."""
    lora, backend, shape = job.run.trainer.lora, job.run.server.backend, outline(job.model_folder)
    assert lora
    model_type = json.loads(Path(job.model_folder, "config.json").read_bytes()).get("model_type")
    adapted = shape.adapted(lora, job.run.trainer.freeze_vision)
    if model_type not in _MODEL_TYPES[backend]:
        return f"its LoRA is not known to be right for {model_type}"
    if adapted.keys() & shape.experts.keys():
        return "the adapter covers experts or routers"
    if adapted.keys() != shape.adapted(lora, freeze_vision=True).keys():
        return "the adapter covers the vision tower"
    if backend == "vllm" and lora.rank > _VLLM_RANKS[-1]:
        return f"it takes ranks up to {_VLLM_RANKS[-1]}"
    if backend == "sglang" and (others := _adapted_layers(job) - _SGLANG_LAYERS):
        return f"it can't adapt {min(others)}"
    return None


def launch_options(job: Job) -> tuple[list[str], dict[str, str]]:
    """The arguments and environment variables with which a server takes this run's adapters."""
    lora = job.run.trainer.lora
    assert lora
    # Naming the layers also keeps vLLM from adapting its head, with which the probe can crash its engine.
    options = ["--enable-lora", "--lora-target-modules", *sorted(_adapted_layers(job))]
    if job.run.server.backend == "vllm":
        options += ["--max-lora-rank", str(next(each for each in _VLLM_RANKS if each >= lora.rank))]
        # vLLM frees an unloaded adapter only by evicting the least recently used. The host's spare slots make sure
        # that it never evicts one that still serves.
        options += ["--max-loras", str(ADAPTER_SLOTS), "--max-cpu-loras", str(2 * ADAPTER_SLOTS)]
        return options, {"VLLM_ALLOW_RUNTIME_LORA_UPDATING": "1"}
    # SGLang's health checks use the base model, which takes a slot.
    return [*options, "--max-lora-rank", str(lora.rank), "--max-loras-per-batch", str(ADAPTER_SLOTS + 1)], {}


def _adapted_layers(job: Job) -> set[str]:
    assert job.run.trainer.lora
    adapted = outline(job.model_folder).adapted(job.run.trainer.lora, job.run.trainer.freeze_vision)
    return {name.rpartition(".")[2] for name in adapted}


class AdapterSender:
    """Holds only the adapter's tensors. The model that names them is on the meta device."""

    def __init__(self, job: Job, parent: Path, receive: Receive) -> None:
        assert job.run.trainer.lora
        self._adapter = Adapter(meta_model(job.model_folder), job.run.trainer.lora, job.run.trainer.freeze_vision)
        self._adapter.weights = {name: torch.zeros(each.shape) for name, each in self._adapter.weights.items()}
        self._base, self._receive = base_name(job.model_folder, job.run.model), receive
        self._scale = job.run.trainer.lora.alpha / job.run.trainer.lora.rank
        # One more folder than slots: vLLM may read an adapter again until the abort of its last request arrives.
        self._folders = ExportFolders(parent, keep=ADAPTER_SLOTS + 1)
        self._loaded = collections.deque[str]()  # the names on the server, oldest first

    async def trial(self, server: ServerClient, ids: list[int]) -> str | None:
        """Returns why the server can't be sent adapters, or None if it can.

        Both servers may skip a layer that they don't know. A young adapter is too small for the probe to show that,
        so each kind of layer gets a large adapter in turn, which must change the log-probabilities of `ids`.
        """
        try:
            unchanged = await server.score(ids)
            for layer in sorted({_layer_of(name) for name in self._adapter.weights}):
                name = await self._add(server, await in_thread(self._write, self._large_adapter(layer)))
                logprobs = await server.score(ids, name)
                await server.remove_adapter(self._loaded.pop())
                if all(abs(new - old) < _LEAST_EFFECT for new, old in zip(logprobs, unchanged, strict=True)):
                    return f"it ignores an adapter on {layer}"
        except (Refused, Unavailable) as error:  # vLLM refuses an adapter with status 500
            await server.check()
            return str(error)
        return None

    async def send(self, server: ServerClient, version: Version, check: Callable[[list[float]], float]) -> float:
        """Load `version`, and serve it once `check` has accepted its probe. Returns what `check` returns."""
        folder = await in_thread(self._export, version)
        async with server.paused(keep="cache"):  # new and interrupted requests wait here; the server itself goes on
            name = await self._add(server, folder)
            try:
                gap = check(await server.score(version["probe_ids"], name))
            except Exception:
                await server.remove_adapter(self._loaded.pop())
                raise
            server.adapter, server.version = name, version["number"]
        return gap

    def close(self) -> None:
        self._folders.close()

    async def _add(self, server: ServerClient, folder: str) -> str:
        if len(self._loaded) >= ADAPTER_SLOTS:
            server.interrupt(self._loaded[0])  # its requests continue on the new version
            await server.remove_adapter(self._loaded.popleft())
        await server.add_adapter(name := f"realsys-{uuid.uuid4().hex}", folder)
        self._loaded.append(name)
        return name

    def _export(self, version: Version) -> str:
        return self._write(self._receive(version, self._adapter.weights))

    def _write(self, weights: dict[str, Tensor]) -> str:
        self._adapter.weights = weights
        return self._folders.add(lambda folder: self._adapter.save(folder, self._base))

    def _large_adapter(self, layer: str) -> dict[str, Tensor]:
        """Random factors for the layers named `layer`, whose output is as large as their input. Zeros elsewhere."""
        generator, weights = torch.Generator().manual_seed(0), {}
        for name, each in self._adapter.weights.items():
            deviation = (each.shape[1] * self._scale) ** -0.5 if _layer_of(name) == layer else 0.0
            weights[name] = deviation * torch.randn(each.shape, generator=generator)
        return weights


def _layer_of(name: str) -> str:
    """`q_proj`, for `model.layers.0.self_attn.q_proj.lora_A.default.weight`."""
    return name.partition(".lora_")[0].rpartition(".")[2]
