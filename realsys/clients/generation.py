"""Retrying and resuming a request until it completes. Tokens are streamed, so a server's death loses none."""

import asyncio
import random
import time
from collections.abc import Awaitable, Callable

from realsys.clients.connection import Refused, Unavailable
from realsys.clients.messages import GenerationFailed, LLMRequest, LLMResponse
from realsys.clients.server import PartialResponse, ServerClient

FIRST_PAUSE_SECONDS, MAX_PAUSE_SECONDS = 0.02, 2.0

# Its arguments are the prompt's ids, and the server that just failed, if any.
Router = Callable[[list[int], ServerClient | None], Awaitable[ServerClient]]


async def generate(request: LLMRequest, route: Router, timeout: float, setting: str = "timeout") -> LLMResponse:
    """`timeout` runs from the last progress. Waiting in a healthy server's queue, or for an update, counts as such."""
    partial = PartialResponse(request, LLMResponse(request.input_ids, input_images=request.image_data or []))
    stalled, pause = 0.0, FIRST_PAUSE_SECONDS
    failed: ServerClient | None = None
    tried: set[ServerClient] = set()
    while True:
        server = await route(request.input_ids, failed)
        await server.accepting.wait()
        started = time.monotonic()
        tokens_before = partial.num_generated
        failed = None
        if server in tried:  # the router has no better server, so back off
            await asyncio.sleep(min(pause * random.uniform(0.5, 1), timeout - stalled))
            pause = min(2 * pause, MAX_PAUSE_SECONDS)
        problem = Unavailable(f"{server.url} ended it early", queued=True)
        try:
            await server.generate(partial, timeout - stalled)
        except Refused as error:
            raise GenerationFailed(str(error)) from None
        except Unavailable as error:
            problem, failed = error, server
        if partial.response.stop_reason != "abort":
            partial.response.latency = time.monotonic() - partial.began
            return partial.response
        if partial.num_generated > tokens_before or (not failed and not server.accepting.is_set()):
            stalled, pause, tried = 0.0, FIRST_PAUSE_SECONDS, set()
            continue
        failed = server
        tried.add(server)
        stalled += time.monotonic() - started - partial.queued
        if problem.queued:
            stalled = min(stalled, time.monotonic() - server.last_heard)
        if stalled >= timeout:
            raise GenerationFailed(f"no token came for {timeout:g} s ({setting}): {problem}")
