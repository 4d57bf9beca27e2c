"""One generation server, as a client sees it. A subclass speaks its protocol."""

import asyncio
import contextlib
import json
import math
import time
import uuid
from collections.abc import AsyncIterator, Callable
from dataclasses import dataclass, field
from typing import Any, Literal

from realsys.clients.connection import Connections, Refused, Unavailable
from realsys.clients.messages import LLMRequest, LLMResponse
from realsys.clients.slots import Slots, requests_in_flight
from realsys.config import output_only_settings
from realsys.protocol import Announcement, Invitation

MAX_SILENCE_SECONDS = 30.0  # then a server is asked for its health, and has as long again to answer

# How running requests outlast an update: with their KV cache, or by computing that again under the new weights.
Keep = Literal["cache", "recompute"]


class _StopStringFound(Exception):
    """Ends an attempt at a stop string that the server can't detect."""


@dataclass
class PartialResponse:
    """A response that is still being generated. Its attempts may go to different servers."""

    request: LLMRequest
    response: LLMResponse
    on_tokens: Callable[[], None] = lambda: None
    began: float = field(default_factory=time.monotonic)
    queued: float = 0.0  # the seconds that its last attempt waited for a slot
    # Whether these output ids end in a stop string. An external server misses one that began before an interruption.
    ends_in_stop: Callable[[list[int]], bool] | None = None

    @property
    def num_generated(self) -> int:
        """How many tokens have been generated so far."""
        return len(self.response.output_tokens)

    @property
    def prompt(self) -> list[int]:
        return self.request.input_ids + self.response.output_tokens

    @property
    def settings(self) -> dict[str, Any]:
        """The sampling settings except `max_new_tokens`, under SGLang's names. Most are vLLM's names too."""
        settings = self.request.gconfig.model_dump(exclude_none=True, exclude={"max_new_tokens"})
        return settings | {name: json.dumps(settings[name]) for name in settings.keys() & {"json_schema"}}

    def add(self, ids: list[int], logprobs: list[float], versions: list[int]) -> None:
        response, stopped = self.response, False
        for token in ids:
            response.output_tokens.append(token)
            if stopped := bool(self.ends_in_stop and self.ends_in_stop(response.output_tokens)):
                break
        count = self.num_generated - len(response.output_logprobs)
        response.output_logprobs += logprobs[:count]
        response.output_versions += versions[:count]
        response.ttft = response.ttft or time.monotonic() - self.began
        self.on_tokens()
        if stopped:
            raise _StopStringFound


class ServerClient:
    """Its methods raise Unavailable or Refused."""

    def __init__(
        self, url: str, connections: Connections, timeout: float, context: int | None = None, silence: float = math.inf
    ) -> None:
        self.url, self.context, self.timeout = url, context, timeout
        self.version: int | None = None  # the version that this client last loaded on the server
        self.behind = False  # the server lacks that version, or may hold a mix of two
        self.adapter: str | None = None  # the name of the LoRA adapter that holds that version, if one does
        self.can_keep = False  # whether the server can hold its running requests through an update
        self.keeping: Keep | None = None  # how it holds them during the current pause
        self.is_builtin = False  # whether it is the built-in server, whichever API this client uses
        self.last_heard = 0.0  # when the server last sent a token or a keep-alive, on any request
        self.accepting = asyncio.Event()  # cleared while this client holds requests back for an update
        self.accepting.set()
        self.slots = Slots(requests_in_flight(None))
        self._failed = 0.0  # when a request last failed while the server showed no sign of work
        self._connections, self._silence = connections, min(MAX_SILENCE_SECONDS, timeout / 3, silence)
        self._attempts: dict[asyncio.Task[None], str | None] = {}  # and the adapter that each began with
        self._has_kept = False
        self._cache_salt: str | None = None  # keeps requests from the prefixes that earlier versions left in the cache
        self._checking: asyncio.Task[Unavailable | Refused | None] | None = None

    async def call(self, path: str, body: Any = None, *, optional: bool = False, timeout: float | None = None) -> Any:
        """With `optional`, a route that this release of the server lacks gives an empty answer."""
        try:
            return await self._connections.call(self.url + path, body, timeout or self.timeout)
        except Refused as error:
            if optional and error.status == 404:
                return {}
            raise

    async def check(self) -> None:
        """Raise unless the server is healthy. Concurrent callers share one health request."""

        async def ask() -> Unavailable | Refused | None:
            try:
                await self.call("/health", timeout=max(self._silence, 2))  # SGLang takes a second
                if self.context is None:
                    await self._describe()
            except (Unavailable, Refused) as error:
                return error
            return None

        if not self._checking or self._checking.done():
            self._checking = asyncio.create_task(ask())
        if error := await asyncio.shield(self._checking):
            raise error.with_traceback(None)

    async def generate(self, partial: PartialResponse, timeout: float) -> None:
        """One attempt. If the answer's `stop_reason` is still "abort" afterwards, it has to be continued."""
        partial.queued = 0.0
        if self.context is None:
            await self.check()
        arrived = time.monotonic()
        async with self.slots, self._connections.slots:
            if self._failed > max(arrived, self.last_heard):  # fail now, or each queued request would time out in turn
                raise Unavailable(f"{self.url} failed the requests before this one", queued=True)
            partial.queued = time.monotonic() - arrived
            try:
                await self._attempt(partial, timeout)
            except Unavailable:
                if time.monotonic() - self.last_heard >= self._silence:
                    self._failed = time.monotonic()
                raise

    async def _attempt(self, partial: PartialResponse, timeout: float) -> None:
        assert self.context is not None
        request, started = partial.request, time.monotonic()
        budget = min(request.gconfig.max_new_tokens, self.context - len(request.input_ids)) - partial.num_generated
        if budget <= 0:
            partial.response.stop_reason = "length"
            return
        if not self.accepting.is_set():
            return
        attempt, adapter = asyncio.create_task(self._stream(partial, budget)), self.adapter
        self._attempts[attempt] = adapter
        period, silent = min(timeout, self._silence), 0.0
        try:
            # Check health after a silence, so that a vanished host is noticed with time left to try another server.
            while not (await asyncio.wait([attempt], timeout=period - silent % period))[0]:
                if not self.accepting.is_set():  # a kept request is silent for as long as the update takes
                    started = time.monotonic()
                if (silent := time.monotonic() - max(started, self.last_heard)) >= timeout:
                    raise Unavailable(f"{self.url} is silent", queued=True)
                if silent >= self._silence:
                    await self._check_during(attempt)
            if not attempt.cancelled():
                attempt.result()
        except _StopStringFound:
            partial.response.stop_reason = "stop"
        except Refused as error:
            if adapter and adapter in str(error):
                self.behind = True
                raise Unavailable(f"{self.url} has lost its adapter, as by a restart: {error}") from None
            raise
        except (KeyError, TypeError, IndexError) as error:
            raise Refused(f"{self.url} does not speak this backend's protocol ({error!r} in its answer)") from None
        finally:
            del self._attempts[attempt]
            attempt.cancel()

    async def _check_during(self, attempt: "asyncio.Task[None]") -> None:
        try:
            await self.check()
        except Unavailable:
            if not attempt.done() and self.accepting.is_set():  # a paused SGLang fails its health check
                raise

    @contextlib.asynccontextmanager
    async def paused(self, keep: Keep | None = None) -> AsyncIterator[None]:
        """Hold new attempts back, and cancel the running ones, so that none spans two versions.

        With `keep`, running attempts stay, and an update within this block has the server hold them. All tokens of
        such an attempt get the version that it began with, which is never newer than the one that sampled them.
        """
        if not self.accepting.is_set():  # the outermost block decides
            yield
            return
        self.accepting.clear()
        self.keeping, self._has_kept = keep, self._has_kept or bool(keep)
        try:
            if not keep:
                self.interrupt()
            yield
        finally:
            self.keeping = None
            self.accepting.set()

    def interrupt(self, adapter: str | None = None) -> None:
        """End the running attempts, or only those that use `adapter`. Their callers continue them."""
        for attempt, used in self._attempts.items():
            if adapter in (None, used):
                attempt.cancel()

    def asleep(self) -> contextlib.AbstractAsyncContextManager[None]:
        """Hold requests back, and have the server release its device memory meanwhile."""
        raise NotImplementedError

    async def score(self, ids: list[int], adapter: str | None = None) -> list[float]:
        """The log-probability of each token after the first."""
        raise NotImplementedError

    async def load(self, folder: str, version: int) -> None:
        raise NotImplementedError

    def updating(self, version: int) -> contextlib.AbstractAsyncContextManager[None]:
        """Pause the server for a block that changes its weights to `version`."""
        raise NotImplementedError

    async def num_ranks(self) -> int:
        """How many ranks the server takes in a process group."""
        raise NotImplementedError

    async def join_group(self, invitation: Invitation, seconds: float) -> None:
        raise NotImplementedError

    async def receive_buckets(self, announcements: list[Announcement], version: int, seconds: float) -> None:
        """Within `updating`: take all weights from the group that was last joined. Each bucket has `seconds`."""
        raise NotImplementedError

    async def checksums(self) -> Any:
        """Of the weights as the server holds them."""
        raise NotImplementedError

    async def add_adapter(self, name: str, folder: str) -> None:
        """Load a peft adapter, for the requests that name it."""
        raise NotImplementedError

    async def remove_adapter(self, name: str) -> None:
        raise NotImplementedError

    async def relabel(self, version: int) -> None:
        self.version = version

    def _updated(self, version: int) -> None:
        """Record that the server's weights have changed. A cache that running requests use could not be flushed."""
        self.version = version
        if self.keeping == "cache":
            self._cache_salt = uuid.uuid4().hex

    def _version_keys(self, adapter_key: str, adapter: str | None) -> dict[str, str]:
        """The keys of a request that choose its adapter and its part of the prefix cache."""
        return {key: value for key, value in ((adapter_key, adapter), ("cache_salt", self._cache_salt)) if value}

    async def _stream(self, partial: PartialResponse, budget: int) -> None:
        raise NotImplementedError

    async def _describe(self) -> None:
        cards = (await self.call("/v1/models", optional=True)).get("data") or [{}]
        self.context = cards[0].get("max_model_len") or 1 << 62
        self.is_builtin = cards[0].get("owned_by") == "realsys"
        self.slots.resize(requests_in_flight(cards[0].get("max_running")))

    def _can_continue(self, partial: PartialResponse) -> bool:
        """An external server treats the tokens so far as a prompt, to which some sampling settings don't apply."""
        sampling = partial.request.gconfig
        return not output_only_settings(sampling) and (not sampling.stop or partial.ends_in_stop is not None)

    def _restart_if_needed(self, partial: PartialResponse, budget: int) -> int:
        if self._can_continue(partial):
            return budget
        budget, response = budget + partial.num_generated, partial.response
        response.output_tokens, response.output_logprobs, response.output_versions = [], [], []
        return budget
