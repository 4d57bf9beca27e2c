"""Puts an external server behind the `/generate` route that a run's rollout workers call.

Every request passes through here, so an update can hold or abort them all. A request that the server keeps through an
update goes on before the new weights have passed the probe, so its tokens wait here until they have.
"""

import asyncio
import contextlib
import time
from collections.abc import Callable
from typing import Any

from aiohttp import web

from realsys.clients.connection import Refused, Unavailable
from realsys.clients.messages import LLMRequest, LLMResponse
from realsys.clients.server import PartialResponse, ServerClient
from realsys.serving.api.answers import BUSY, DONE, KEEPALIVE_SECONDS, encode, event_stream
from realsys.serving.api.http import Refusal, read_json
from realsys.serving.text import StopStrings


class GenerateProxy:
    def __init__(self, server: ServerClient, tokenizer: Any, on_failure: Callable[[str], None]) -> None:
        self.serving = False  # true only while the server's weights have passed the probe
        self.running = self.generated = 0
        self._server, self._tokenizer, self._on_failure = server, tokenizer, on_failure

    async def generate(self, request: web.Request) -> web.StreamResponse:
        partial, progress, response = _partial_response(await read_json(request)), asyncio.Event(), event_stream()
        earlier = sent = partial.num_generated
        partial.on_tokens = progress.set
        if partial.request.gconfig.stop:
            partial.ends_in_stop = _spanning_stops(partial, self._tokenizer)
        (attempt := asyncio.create_task(self._attempt(partial))).add_done_callback(lambda _: progress.set())
        self.running += 1
        try:
            with contextlib.suppress(ConnectionError):  # the client has gone
                await response.prepare(request)
                while not attempt.done():
                    with contextlib.suppress(TimeoutError):
                        await asyncio.wait_for(progress.wait(), KEEPALIVE_SECONDS)
                    progress.clear()
                    if partial.num_generated > sent and self.serving:
                        event = _event(partial, earlier, sent)
                        self.generated += partial.num_generated - sent
                        sent = partial.num_generated
                        await response.write(encode([event]))
                    elif (
                        not self._server.accepting.is_set()
                        or time.monotonic() - self._server.last_heard < KEEPALIVE_SECONDS
                    ):
                        await response.write(BUSY)
                if not self.serving:  # drop the tokens that are left, and the client continues from those it has
                    await response.write_eof(DONE)
                    return response
                last = attempt.result() or _event(partial, earlier, sent, partial.response.stop_reason)
                self.generated += partial.num_generated - sent
                await response.write_eof(encode([last]) + DONE)
            return response
        finally:
            self.running -= 1
            attempt.cancel()

    async def _attempt(self, partial: PartialResponse) -> dict[str, Any] | None:
        """Generate until the end or an interruption. Returns an error event if a retry can't help."""
        await self._server.accepting.wait()
        try:
            if self.serving:
                await self._server.generate(partial, self._server.timeout)
        except Refused as error:
            return Refusal(400, str(error)).body
        except Unavailable as error:
            if self._server.behind:
                await self._give_up(error)
            await self._server.accepting.wait()  # a paused SGLang fails its health check
            try:
                await self._server.check()
            except (Unavailable, Refused) as failure:
                await self._give_up(failure)
        if not self.serving:
            await self._server.accepting.wait()  # for the probe's result
        return None

    async def _give_up(self, error: Exception) -> None:
        """Report that the server is lost, and hold the request until the worker ends. Its client would come back."""
        self._on_failure(str(error))
        await asyncio.Future()


def _partial_response(body: dict[str, Any]) -> PartialResponse:
    """Rebuild the original request and its tokens so far, from the continuation that `BuiltinServer` sent."""
    settings, earlier = body["sampling_params"], body["earlier"]
    del settings["stream_interval"], settings["sampling_seed"]  # a seed would take vLLM off its fast sampler
    settings["max_new_tokens"] += earlier
    ids, split = body["input_ids"], len(body["input_ids"]) - earlier
    request = LLMRequest(body["rid"], ids[:split], settings, body.get("image_data"))
    return PartialResponse(request, LLMResponse(ids[:split], ids[split:], [0.0] * earlier, [0] * earlier))


def _spanning_stops(partial: PartialResponse, tokenizer: Any) -> Callable[[list[int]], bool]:
    """Finds a stop string that began before the interruption. The server itself finds all later ones."""
    sampling, earlier = partial.request.gconfig, partial.num_generated
    stops = StopStrings(sampling.stop, tokenizer)
    lengths = range(sampling.min_new_tokens, earlier + stops.window if earlier else 0)
    return lambda ids: len(ids) in lengths and stops.find(ids) is not None


def _event(partial: PartialResponse, earlier: int, sent: int, finish: str | None = None) -> dict[str, Any]:
    response = partial.response
    pairs = zip(response.output_logprobs[sent:], response.output_tokens[sent:], strict=True)
    meta = {"output_token_logprobs": list(pairs), "completion_tokens": partial.num_generated - earlier}
    version = str(response.output_versions[-1]) if partial.num_generated else None  # an attempt stamps one
    return {"meta_info": meta | {"weight_version": version, "finish_reason": finish and {"type": finish}}}
