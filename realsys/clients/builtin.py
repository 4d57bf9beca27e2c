"""Generating on the built-in server. Tokens are streamed, so a server that dies loses none that it has sent."""

import asyncio
import json
import time
from collections.abc import Awaitable, Callable
from typing import NamedTuple

import aiohttp

from realsys.clients.messages import GenerationFailed, LLMRequest, LLMResponse

TOKENS_PER_EVENT = 8
MAX_PAUSE_SECONDS = 2.0


class Place(NamedTuple):
    url: str
    context: int


Router = Callable[[str | None], Awaitable[Place]]  # given the URL that has just failed, if one has


class BuiltinClient:
    """`timeout` is how long a request may go without progress. Being queued on a server that works is progress."""

    def __init__(self, token: str, timeout: float) -> None:
        self._timeout = timeout
        self._session = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0),
            headers={"Authorization": f"Bearer {token}"},
            timeout=aiohttp.ClientTimeout(sock_connect=timeout, sock_read=timeout),
            read_bufsize=1 << 24,  # also the longest event
        )

    async def close(self) -> None:
        await self._session.close()

    async def generate(self, request: LLMRequest, seed: int, route: Router) -> LLMResponse:
        """Generate until the answer is whole, going on from its last token wherever `route` says."""
        response, failed, wasted, pause = LLMResponse(request.input_ids), None, 0.0, 0.01
        while True:
            place = await route(failed)
            started, had = time.monotonic(), len(response.output_tokens)
            budget = min(request.gconfig.max_new_tokens, place.context - len(request.input_ids)) - had
            if budget <= 0:
                response.stop_reason = "length"
                return response
            if place.url == failed:  # the manager knows of no other, and may not have heard of this one's end yet
                await asyncio.sleep(pause := min(2 * pause, MAX_PAUSE_SECONDS))
            problem = "the server ended it early"
            try:
                await self._stream(place.url, request, response, budget, seed)
            except (aiohttp.ClientError, TimeoutError) as error:
                problem = str(error) or type(error).__name__
            if response.stop_reason != "abort":
                return response
            failed, wasted = place.url, 0 if len(response.output_tokens) > had else wasted + time.monotonic() - started
            if wasted >= self._timeout:
                raise GenerationFailed(f"no token came for {self._timeout:g} s (rollout.timeout): {problem}")

    async def _stream(self, url: str, request: LLMRequest, response: LLMResponse, budget: int, seed: int) -> None:
        params = request.gconfig.model_dump(exclude_none=True)
        body = {
            "rid": request.rid,
            "input_ids": request.input_ids + response.output_tokens,
            "sampling_params": params
            | {"max_new_tokens": budget, "sampling_seed": seed, "stream_interval": TOKENS_PER_EVENT},
            "return_logprob": True,
            "stream": True,
            "incremental": True,
        }
        async with self._session.post(f"{url}/generate", json=body) as reply:
            if 400 <= reply.status < 500:
                raise GenerationFailed(f"{url} refused the request: {await reply.text()}")
            reply.raise_for_status()
            async for line in reply.content:
                if not line.startswith(b"data: {") or not line.endswith(b"\n"):
                    continue
                event = json.loads(line[6:])
                if "error" in event:
                    raise GenerationFailed(f"{url}: {event['error']['message']}")
                meta = event["meta_info"]
                response.output_tokens += event["output_ids"]
                response.output_logprobs += [entry[0] for entry in meta["output_token_logprobs"]]
                for span in meta["weight_versions"]:
                    response.output_versions += [int(span["version"])] * (span["end"] - span["start"])
                if meta["finish_reason"]:
                    response.stop_reason = meta["finish_reason"]["type"]
