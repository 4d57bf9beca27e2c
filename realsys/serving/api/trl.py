"""The routes of TRL 0.22's `trl vllm-serve`. Each ends in a slash, and weights come over a torch process group."""

import asyncio
import contextlib
from collections.abc import Awaitable, Callable
from typing import Annotated, Any

from aiohttp import web
from pydantic import Field

from realsys.errors import ConfigError
from realsys.protocol import WeightsRefused
from realsys.serving.api.answers import finish, prepare
from realsys.serving.api.frontend import Frontend
from realsys.serving.api.http import Body, Handler, LenientBody, Refusal, read_body, read_json
from realsys.serving.api.prompts import RequestPrompt
from realsys.serving.api.settings import Many, SamplingParams, StrictWhole
from realsys.serving.api.updates import GROUP_SECONDS, Updates
from realsys.validation import validate
from realsys.weights.transports.process_group import TRL_GROUP, Spec, check_backend, host_store


class _TrlGenerate(SamplingParams):
    UNSUPPORTED = ("truncate_prompt_tokens",)

    prompts: Many[str]
    images: Many[str | None] = []
    regex: str | None = Field(None, alias="guided_decoding_regex")


class _InitCommunicator(LenientBody):
    port: Annotated[int, Field(ge=0, le=65535)]
    world_size: Annotated[int, Field(ge=2, le=2)]
    backend: str | None = None  # our extension


class _Tensor(Body):
    name: str
    dtype: str
    shape: Many[StrictWhole]
    more: bool = False  # our extension: further tensors belong to this update


class _DeferredWork:
    """Runs work in order, after its request has been answered.

    TRL's client waits for the HTTP response before it joins the group or broadcasts, so the handler can't wait for it.
    """

    def __init__(self) -> None:
        self._last: asyncio.Task[None] | None = None

    def add(self, work: Callable[[], Awaitable[None]], *, first: bool = False) -> None:
        async def run(before: asyncio.Task[None] | None) -> None:
            if before:
                await before  # if the earlier work failed, the whole update fails
            await work()

        self._last = asyncio.create_task(run(None if first else self._last))
        self._last.add_done_callback(lambda task: task.cancelled() or task.exception())  # already logged

    async def wait(self) -> None:
        """Wait for all deferred work. A failure is raised only once."""
        if last := self._last:
            await asyncio.wait([last])
            if last is self._last:
                self._last = None
                if error := last.exception():
                    raise Refusal(400, str(error))


def routes(frontend: Frontend, updates: Updates) -> dict[str, Handler]:
    deferred = _DeferredWork()

    async def health(request: web.Request) -> dict[str, str]:
        return {"status": "ok"}

    async def world_size(request: web.Request) -> dict[str, int]:
        return {"world_size": 1}

    async def generate(request: web.Request) -> dict[str, Any]:
        fields = await read_json(request)
        if not isinstance(more := fields.pop("generation_kwargs", None) or {}, dict):
            raise ConfigError("generation_kwargs should be a JSON object")
        body = validate(_TrlGenerate, fields | more)
        if len(images := body.images or [None] * len(body.prompts)) != len(body.prompts):
            raise ConfigError(f"images has {len(images)} entries for {len(body.prompts)} prompts")
        pairs = zip(body.prompts, images, strict=True)
        answers = await prepare(
            frontend, [RequestPrompt(text, body, "prompts", (x,) if x else ()) for text, x in pairs]
        )
        with contextlib.suppress(Refusal):  # after a failed update, the old version keeps serving
            await deferred.wait()
        await finish(frontend, answers, may_abort=False)
        return {
            "completion_ids": [answer.sequence.output for answer in answers],
            "logprobs": [answer.sequence.logprobs for answer in answers],
            "prompt_ids": [answer.sequence.prompt for answer in answers[:: body.n]],
        }

    async def join(request: web.Request) -> dict[str, Any]:
        body = await read_body(request, _InitCommunicator)
        if (backend := body.backend) is None:
            raise ConfigError(
                "backend must be given: TRL's own communicator is unsupported; use TRL 1.20, or realsys.TRLClient"
            )
        check_backend(backend)
        updates.check_room()
        updates.leave(TRL_GROUP)  # the old group's store may still hold the port
        try:
            store = host_store(frontend.http.host, body.port, 2, GROUP_SECONDS)
        except OSError as error:
            raise ConfigError(f"port: {body.port} can't be used: {error.strerror}") from None
        deferred.add(lambda: updates.join(TRL_GROUP, store, 0, 2, backend, sender=1), first=True)
        return {"message": "the group is being set up", "port": store.port}

    async def tensor(request: web.Request) -> dict[str, str]:
        async def receive() -> None:
            if not updates.bracketed:
                updates.begin()
            await updates.receive(TRL_GROUP, [spec])
            if not body.more:
                await updates.end(partial=True)

        try:
            body = await read_body(request, _Tensor)
            await deferred.wait()
            updates.check(TRL_GROUP, spec := Spec.parse(body.name, body.dtype, body.shape))
        except (WeightsRefused, ConfigError, Refusal) as error:
            updates.discard()
            raise Refusal(400, str(error)) from None
        deferred.add(receive)
        return {"message": "send the tensor"}

    async def reset(request: web.Request) -> dict[str, str]:
        await deferred.wait()
        await frontend.between_steps(frontend.engine.forget_prompts)
        return {"message": "the prefix cache is empty"}

    async def leave(request: web.Request) -> dict[str, str]:
        with contextlib.suppress(Refusal):
            await deferred.wait()
        if updates.leave(TRL_GROUP):
            updates.discard()
        return {"message": "the group is closed"}

    return {
        "GET /health/": health,
        "GET /get_world_size/": world_size,
        "POST /generate/": generate,
        "POST /init_communicator/": join,
        "POST /update_named_param/": tensor,
        "POST /reset_prefix_cache/": reset,
        "POST /close_communicator/": leave,
    }
