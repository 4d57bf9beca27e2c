"""vLLM's OpenAI server. Updates need its development routes."""

import asyncio
import base64
import contextlib
import functools
import json
import math
import time
from collections.abc import AsyncIterator
from pathlib import Path
from typing import Any, NamedTuple

from realsys.clients.connection import Refused, Unavailable, events
from realsys.clients.server import PartialResponse, ServerClient
from realsys.config import Sampling, check_for_vllm
from realsys.protocol import Announcement, Invitation

_TIED = (
    "with tied embeddings, vLLM on a CPU keeps the old output head at a reload. Save with `tie_word_embeddings: false` "
    "and a copy of the embeddings as `lm_head.weight`, and start vLLM from such a folder too"
)
# `clear_cache` would make kept requests compute their KV cache again.
_PAUSES = {None: "abort&clear_cache=true", "cache": "keep&clear_cache=false", "recompute": "keep&clear_cache=true"}
_FINISHES = {"stop": "stop", "length": "length", "repetition": "length"}
_PACKED_BYTES = 1 << 40  # vLLM cuts a request's tensors into broadcasts of this size, so each request is one
RESTART_SECONDS = 1.0  # no vLLM restarts faster, so an answer about its instance holds for this long
# In vLLM these model types have no head of their own, and compute their logits from the embeddings.
_WITHOUT_HEAD = ("gemma", "gemma2", "cohere", "cohere2")


def needs_untied_head(model_type: str | None) -> bool:
    """Whether vLLM on a CPU keeps a packed copy of this model's tied head, which a reload does not replace."""
    return model_type not in _WITHOUT_HEAD


class _Loaded(NamedTuple):
    version: int | None
    instance: str | None  # the vLLM instance that loaded this version
    time: float  # by the server's clock


class VLLMServer(ServerClient):
    _logprobs_mode: str | None = None  # None if the server does not tell
    _device: str | None = None
    _lora: dict[str, Any] | None = None  # its `lora_config`
    _instance: str | None = None  # vLLM's `instance_id`, which is new at each start
    _identified = -math.inf  # when those were last asked for
    _loaded = _Loaded(None, None, 0)

    async def score(self, ids: list[int], adapter: str | None = None) -> list[float]:
        body = {"prompt": ids, "max_tokens": 1, "prompt_logprobs": 0}
        reply = await self.call("/v1/completions", body | self._version_keys("model", adapter))
        scored = zip(ids[1:], reply["choices"][0]["prompt_logprobs"][1:], strict=True)
        return [entry[str(token)]["logprob"] for token, entry in scored]

    async def load(self, folder: str, version: int) -> None:
        self._check_folder(Path(folder))
        async with self.updating(version):
            await self.call("/collective_rpc", {"method": "reload_weights", "kwargs": {"weights_path": folder}})

    @contextlib.asynccontextmanager
    async def updating(self, version: int) -> AsyncIterator[None]:
        async with self.paused():
            try:
                loaded = await self._load_record(version)
                await self.call(f"/pause?mode={_PAUSES[self.keeping]}", {})
                yield
                self._loaded = loaded
                self._updated(version)
            except Unavailable:
                self.behind = True  # vLLM keeps answering 200, and dies at the next completion
                raise
            except Refused as error:
                hint = "; start vLLM with VLLM_SERVER_DEV_MODE=1" if error.status == 404 else ""
                raise Refused(f"{error}{hint}") from None
            finally:
                await self.call("/resume", {}, optional=True)

    async def num_ranks(self) -> int:
        return (await self.call("/get_world_size"))["world_size"]

    async def join_group(self, invitation: Invitation, seconds: float) -> None:
        info: dict[str, Any] = {"rank_offset": 1, "world_size": invitation["size"]}
        info |= {"packed": True, "packed_buffer_size_bytes": _PACKED_BYTES}
        if "unique_id" in invitation:
            info["nccl_unique_id_b64"] = base64.b64encode(invitation["unique_id"]).decode()
        elif self.is_builtin:
            info |= {"master_address": invitation["store"][0], "master_port": invitation["store"][1], "backend": "gloo"}
        else:
            raise Refused("vLLM's weight transfer needs a trainer on GPUs")
        await self.call("/init_weight_transfer_engine", {"init_info": info}, timeout=seconds)

    async def receive_buckets(self, announcements: list[Announcement], version: int, seconds: float) -> None:
        await self.call("/start_weight_update", {})
        for each in announcements:
            info = {"names": each["names"], "dtype_names": each["dtypes"], "shapes": each["shapes"]}
            await self.call("/update_weights", {"update_info": info}, timeout=seconds)
        await self.call("/finish_weight_update", {"weight_version": str(version)})

    async def checksums(self) -> Any:
        return (await self.call("/weight_checker", {"action": "checksum"})).get("checksums")

    async def add_adapter(self, name: str, folder: str) -> None:
        if not self._lora or self._lora["max_loras"] < 2:  # with one, a version would wait for all earlier requests
            raise Refused(f"{self.url} was started without --enable-lora and --max-loras 2")
        # Where its head can be adapted, scoring a prompt beside other requests may crash the engine.
        if not self._lora.get("target_modules") and self._lora.get("enable_embedding_modules", True):
            raise Refused(f"{self.url} was started without --lora-target-modules")
        await self.call("/v1/load_lora_adapter", {"lora_name": name, "lora_path": folder})

    async def remove_adapter(self, name: str) -> None:
        await self.call("/v1/unload_lora_adapter", {"lora_name": name})

    @contextlib.asynccontextmanager
    async def asleep(self) -> AsyncIterator[None]:
        async with self.paused():
            await self.call("/sleep?level=1&mode=abort", {})
            try:
                yield
            finally:
                await self.call("/wake_up", {})

    def _check_folder(self, folder: Path) -> None:
        """Check the folder before sending it, since a failed reload crashes the server."""
        from safetensors import SafetensorError, safe_open

        try:
            config, names = json.loads((folder / "config.json").read_bytes()), set()
            for path in folder.glob("*.safetensors"):
                with safe_open(path, "numpy") as file:
                    names.update(file.keys())
        except (OSError, ValueError, SafetensorError) as error:
            raise Refused(f"{folder} can't be read ({error})") from None
        if not names:
            raise Refused(f"{folder} has no safetensors")
        on_cpu = not self.is_builtin and self._device in (None, "cpu")
        if on_cpu and config.get("tie_word_embeddings") and needs_untied_head(config.get("model_type")):
            raise Refused(f"{folder}: {_TIED}")

    async def _describe(self) -> None:
        await self._identify()
        await super()._describe()
        self.can_keep = True  # a release that has no pause modes aborts its requests, which are then continued

    async def _identify(self) -> None:
        asked = time.monotonic()
        config = (await self.call("/server_info?config_format=json", optional=True)).get("vllm_config")
        config = config if isinstance(config, dict) else {}  # older releases give its repr
        self._logprobs_mode = config.get("model_config", {}).get("logprobs_mode")
        self._device = config.get("device_config", {}).get("device_type")
        self._lora = config.get("lora_config")
        self._instance, self._identified = config.get("instance_id"), asked

    async def _load_record(self, version: int) -> _Loaded:
        await self._identify()
        card = ((await self.call("/v1/models", optional=True)).get("data") or [{}])[0]
        return _Loaded(version, self._instance, card.get("created") or 0)  # vLLM sets `created` to the current time

    @functools.cached_property
    def _identifying(self) -> asyncio.Lock:
        return asyncio.Lock()

    async def _check_for_restart(self) -> None:
        """A vLLM that has restarted serves the weights that it was started with, and its answers don't say so."""
        if self.version is None:
            return
        async with self._identifying:
            if self._loaded.version != self.version:  # as when another rank has sent the weights
                self._loaded = await self._load_record(self.version)
            elif time.monotonic() - self._identified >= RESTART_SECONDS:
                await self._identify()
        # The id is a start time in nanoseconds. Each of a vLLM's several API processes has its own.
        is_sibling = str(self._instance).isdecimal() and int(self._instance or 0) / 1e9 < self._loaded.time
        if self._instance != self._loaded.instance and not is_sibling:
            self.behind = True
            raise Unavailable(f"{self.url} has lost version {self.version} by a restart; send the weights again")

    def check_sampling(self, sampling: Sampling) -> None:
        try:
            check_for_vllm(sampling)
        except ValueError as error:
            raise Refused(str(error)) from None
        mode = self._logprobs_mode
        if self.is_builtin or mode == "processed_logprobs":
            return
        raw_is_exact = sampling.temperature == 0 or (sampling.temperature == 1 and not sampling.is_shaped)
        if mode not in (None, "raw_logprobs") or not raw_is_exact:
            fault = f"gives {mode}, not" if mode else "has no /server_info, so it may not give"
            raise Refused(
                f"{self.url} {fault} the log-probabilities that it samples with; "
                "start it with VLLM_SERVER_DEV_MODE=1 and --logprobs-mode processed_logprobs"
            )

    async def _stream(self, partial: PartialResponse, budget: int) -> None:
        # Read these together, before any wait: an update may come before the request is sent.
        request, version, keys = partial.request, self.version or 0, self._version_keys("model", self.adapter)
        if request.image_data:
            raise Refused("vLLM's completions take no images; use the sglang or builtin backend")
        await self._check_for_restart()
        self.check_sampling(request.gconfig)
        budget = self._restart_if_needed(partial, budget)
        # Send every setting, since vLLM fills omitted ones from the model's generation config.
        body: dict[str, Any] = partial.settings | {"top_k": -1, "max_tokens": budget, "prompt": partial.prompt}
        body["min_tokens"] = min(budget, max(0, body.pop("min_new_tokens") - partial.num_generated))
        guidance = {"regex": body.pop("regex", None), "json": body.pop("json_schema", None)}
        if any(guidance.values()):
            body["structured_outputs"] = {kind: text for kind, text in guidance.items() if text}
        if body["ignore_eos"]:
            body["stop_token_ids"] = []  # as the other backends have it
        if request.seed is not None:
            body["seed"] = request.seed + partial.num_generated
        # vLLM looks for stop strings in its decoded text, which by default lacks special tokens.
        body |= {"skip_special_tokens": False, "spaces_between_special_tokens": False}
        body |= keys | {"logprobs": 0, "return_token_ids": True, "stream": True}
        async with self._connections.open(f"{self.url}/v1/completions", body, None) as reply:
            async for event in events(reply):
                if event is None:
                    self.last_heard = time.monotonic()
                    continue
                for choice in event["choices"]:
                    if ids := choice["token_ids"]:
                        partial.add(ids, choice["logprobs"]["token_logprobs"], [version] * len(ids))
                        self.last_heard = time.monotonic()
                    if finish := choice["finish_reason"]:
                        partial.response.stop_reason = _FINISHES.get(finish, "abort")
