"""Generating until an answer is whole. Tokens are streamed, so a server that dies loses none that it has sent."""

import asyncio
import random
import time
from collections.abc import Awaitable, Callable

from realsys.clients.connection import Refused, Unavailable
from realsys.clients.messages import GenerationFailed, LLMRequest, LLMResponse
from realsys.clients.server import PartialResponse, ServerClient

FIRST_PAUSE_SECONDS, MAX_PAUSE_SECONDS = 0.02, 2.0

Router = Callable[[ServerClient | None], Awaitable[ServerClient]]  # given the server that has just failed, if one has


async def generate(request: LLMRequest, route: Router, timeout: float, setting: str = "timeout") -> LLMResponse:
    """`timeout` runs from the last progress. Being queued on a server that works, or held, is progress."""
    partial = PartialResponse(request, LLMResponse(request.input_ids, input_images=request.image_data or []))
    wasted, pause = 0.0, FIRST_PAUSE_SECONDS
    failed: ServerClient | None = None
    tried: set[ServerClient] = set()
    while True:
        server = await route(failed)
        await server.gate.wait()
        started, had, failed = time.monotonic(), partial.made, None
        if server in tried:  # there is no other that is better
            await asyncio.sleep(min(pause * random.uniform(0.5, 1), timeout - wasted))
            pause = min(2 * pause, MAX_PAUSE_SECONDS)
        problem = Unavailable(f"{server.url} ended it early", queued=True)
        try:
            await server.generate(partial, timeout - wasted)
        except Refused as error:
            raise GenerationFailed(str(error)) from None
        except Unavailable as error:
            problem, failed = error, server
        if partial.response.stop_reason != "abort":
            partial.response.latency = time.monotonic() - partial.began
            return partial.response
        if partial.made > had or (not failed and not server.gate.is_set()):
            wasted, pause, tried = 0.0, FIRST_PAUSE_SECONDS, set()
            continue
        failed = server
        tried.add(server)
        wasted += time.monotonic() - started - partial.queued
        if problem.queued:
            wasted = min(wasted, time.monotonic() - server.heard)
        if wasted >= timeout:
            raise GenerationFailed(f"no token came for {timeout:g} s ({setting}): {problem}")
