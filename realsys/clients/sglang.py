"""An SGLang server, from release 0.4.9 on."""

import asyncio
import base64
import contextlib
import time
import uuid
from collections.abc import AsyncIterator
from typing import Any

from realsys.clients.connection import Refused, Unavailable, events
from realsys.clients.server import PartialResponse, ServerClient
from realsys.clients.slots import requests_in_flight
from realsys.protocol import Announcement, Invitation

TOKENS_PER_EVENT = 16  # each event repeats all before it
_PAUSES = {None: "abort", "cache": "in_place", "recompute": "retract"}


class SGLangServer(ServerClient):
    async def score(self, ids: list[int], adapter: str | None = None) -> list[float]:
        body = {"input_ids": ids, "return_logprob": True, "logprob_start_len": 0}
        body |= {"sampling_params": {"max_new_tokens": 1, "temperature": 1.0}}
        reply = await self.call("/generate", body | self._version_keys("lora_path", adapter))
        return [triple[0] for triple in reply["meta_info"]["input_token_logprobs"][1:]]

    async def load(self, folder: str, version: int) -> None:
        async with self.updating(version):
            options: dict[str, Any] = {"weight_version": str(version), "flush_cache": self.keeping != "cache"}
            await self.command("/update_weights_from_disk", model_path=folder, **options)

    async def add_adapter(self, name: str, folder: str) -> None:
        await self.command("/load_lora_adapter", lora_name=name, lora_path=folder)

    async def remove_adapter(self, name: str) -> None:
        await self.command("/unload_lora_adapter", lora_name=name)

    async def relabel(self, version: int) -> None:
        self.version = None
        body = {"new_version": str(version), "abort_all_requests": False}
        await self.call("/update_weight_version", body, optional=True)
        self.version = version

    async def num_ranks(self) -> int:
        return (await self.call("/get_server_info")).get("tp_size") or 1

    async def join_group(self, invitation: Invitation, seconds: float) -> None:
        host, port, self._group_name = invitation["store"]
        group: dict[str, Any] = {"master_address": host, "master_port": port, "group_name": self._group_name}
        group |= {"rank_offset": 1, "world_size": invitation["size"], "backend": invitation["backend"]}
        await self.command("/init_weights_update_group", timeout=seconds, **group)

    async def receive_buckets(self, announcements: list[Announcement], version: int, seconds: float) -> None:
        options: dict[str, Any] = {"group_name": self._group_name, "load_format": "flattened_bucket"}
        options |= {"weight_version": str(version), "flush_cache": False}  # the pause has flushed it, or keeps it
        await self.command("/begin_weight_update", optional=True)
        for each in announcements:
            await self.command("/update_weights_from_distributed", timeout=seconds, **options, **each)
        await self.command("/end_weight_update", optional=True)

    async def checksums(self) -> Any:
        return (await self.call("/weights_checker", {"action": "checksum"})).get("per_engine_checksum")

    async def command(self, path: str, *, optional: bool = False, timeout: float | None = None, **body: Any) -> None:
        if (reply := await self.call(path, body, optional=optional, timeout=timeout) or {}).get("success") is False:
            raise Refused(f"{self.url}{path} failed: {reply.get('message')}")

    @contextlib.asynccontextmanager
    async def updating(self, version: int) -> AsyncIterator[None]:
        async with self._idle():
            yield
            self._updated(version)

    @contextlib.asynccontextmanager
    async def asleep(self) -> AsyncIterator[None]:
        """The server must have `--enable-weights-cpu-backup`, or its weights come back as garbage."""
        async with self._idle():
            await self.command("/release_memory_occupation", tags=["kv_cache", "weights"])
            try:
                yield
            finally:
                await self.command("/resume_memory_occupation", tags=["kv_cache", "weights"])

    @contextlib.asynccontextmanager
    async def _idle(self) -> AsyncIterator[None]:
        if not self.last_heard:  # 0.4.9 reads no answer from its scheduler until it has once generated
            with contextlib.suppress(Unavailable):  # a trainer that died may have left it paused
                await self.call("/health_generate", timeout=self._silence)
        async with self.paused():
            try:
                await self.command("/pause_generation", mode=_PAUSES[self.keeping])
                if self.keeping != "cache":
                    await self._drain()
                yield
            finally:
                await self.command("/continue_generation")

    async def _drain(self) -> None:
        """Wait until the server is idle, which a successful cache flush shows.

        A pause may return while aborted requests still run, and an update would then crash the server.
        """
        deadline = time.monotonic() + self.timeout
        while True:
            try:
                return await self.command("/flush_cache")
            except Refused as error:
                if error.status != 400 or time.monotonic() > deadline:
                    raise
            await asyncio.sleep(0.02)

    async def _describe(self) -> None:
        await super()._describe()
        self.can_keep = self.is_builtin
        if self.context and not self.is_builtin:
            self.context -= 1  # older releases refuse an exact fit
            with contextlib.suppress(Unavailable, Refused):
                info = await self.call("/get_server_info", timeout=self._silence)
                self.slots.resize(requests_in_flight(info.get("max_running_requests")))
                # Earlier releases may ignore `cache_salt`, and would then reuse the prefixes of an old version.
                major = str(info.get("version")).partition(".")[0]
                self.can_keep = major.isdecimal() and int(major) >= 1

    def _can_continue(self, partial: PartialResponse) -> bool:
        """SGLang's repetition penalty counts only the tokens that this request has sampled."""
        return super()._can_continue(partial) and partial.request.gconfig.repetition_penalty == 1

    def _body(self, partial: PartialResponse, budget: int) -> dict[str, Any]:
        budget, request = self._restart_if_needed(partial, budget), partial.request
        params = partial.settings | {"max_new_tokens": budget, "stream_interval": TOKENS_PER_EVENT}
        params["min_new_tokens"] = min(budget, max(0, params["min_new_tokens"] - partial.num_generated))
        if request.seed is not None:  # 0.4.9 would refuse the key
            params["sampling_seed"] = request.seed + partial.num_generated
        # Use a new id: SGLang refuses one that is still running, and matches aborts by prefix.
        return {"rid": uuid.uuid4().hex, "sampling_params": params}

    async def _stream(self, partial: PartialResponse, budget: int) -> None:
        body, sent, seen = self._body(partial, budget), self.version, 0
        body |= {"input_ids": partial.prompt, "return_logprob": True, "stream": True}
        body |= self._version_keys("lora_path", self.adapter)
        if partial.request.image_data:
            body["image_data"] = partial.request.image_data
        routing: list[bytes] = []  # held back until the last event, since it covers that event's tokens too
        async with self._connections.open(f"{self.url}/generate", body, None) as reply:
            async for event in events(reply):
                if event is None:
                    self.last_heard = time.monotonic()
                    continue
                if "routing" in event:
                    data = base64.b64decode(event["routing"])
                    size = len(data) // event["tokens"]
                    routing += (data[start : start + size] for start in range(0, len(data), size))
                    continue
                # Events are cumulative or not, by the server's flags, and an abort may come without tokens.
                meta = event["meta_info"]
                if (triples := meta.get("output_token_logprobs")) and (count := meta["completion_tokens"]) > seen:
                    versions = self._versions(meta, range(seen, count), sent)
                    logprobs, ids = ([triples[place - count][part] for place in range(seen, count)] for part in (0, 1))
                    partial.response.sampling_mask += meta.get("sampling_mask", [])[seen - count :]
                    partial.add(ids, logprobs, versions)
                    seen, self.last_heard = count, time.monotonic()
                if finish := meta["finish_reason"]:
                    if (status := finish.get("status_code") or 0) >= 500:
                        raise Unavailable(f"{self.url} failed the request: {finish.get('message')}", status == 503)
                    if status >= 400:
                        raise Refused(f"{self.url} refused the request: {finish.get('message')}")
                    partial.response.stop_reason = finish["type"]
                    partial.response.routing += routing

    def _versions(self, meta: dict[str, Any], places: range, sent: int | None) -> list[int]:
        """Each token's version: the server's label if that is a number, and otherwise the version last `sent`."""
        if self.adapter:  # the label is the base model's
            return [sent or 0] * len(places)
        labels: list[Any] = [meta.get("weight_version")] * len(places)
        for span in meta.get("weight_versions") or ():
            for place in range(max(span["start"], places.start), min(span["end"], places.stop)):
                labels[place - places.start] = span["version"]
        numbers = {label: int(label) if str(label).isdecimal() else None for label in set(labels)}
        # "default" is SGLang's label until the first update.
        older = "default" in numbers or any(number < (sent or 0) for number in numbers.values() if number is not None)
        if older and sent and sent == self.version:
            self.behind = True
            raise Unavailable(f"{self.url} has lost version {sent}, as by a restart; send the weights again")
        if self._has_kept:  # a label is of the time when its event was sent, so it may be too new for a kept request
            return [sent or 0] * len(places)
        return [number if (number := numbers[label]) is not None else sent or 0 for label in labels]
