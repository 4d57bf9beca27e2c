"""vLLM's development routes: pauses, sleep, the prefix cache, and reloading weights."""

from typing import Annotated, Any, Literal

from aiohttp import web
from pydantic import Field

from realsys.errors import ConfigError
from realsys.protocol import WeightsRefused
from realsys.serving.api.frontend import Frontend
from realsys.serving.api.http import Body, Handler, Refusal, read_body, read_query, uninterrupted
from realsys.serving.api.settings import Many
from realsys.serving.api.updates import Updates
from realsys.serving.engine.sleep import PARTS

_PAUSES: dict[str, Any] = {"abort": "abort", "wait": "finish", "keep": "keep"}


class _VllmPause(Body):
    mode: Literal["abort", "wait", "keep"] = "abort"
    clear_cache: bool = True
    wait_for_inflight_requests: bool = False  # the older spelling of `wait`


class _Sleep(Body):
    level: Literal["0", "1", "2"] = "1"
    mode: Literal["abort", "wait", "keep"] = "abort"


class _Reset(Body):
    BOOKKEEPING = ("reset_external",)

    reset_running_requests: bool = False


class _VllmAbort(Body):
    request_ids: Many[str] = []


class _Reload(Body):
    weights_path: Annotated[str, Field(min_length=1)]


class _Rpc(Body):
    UNSUPPORTED = ("args",)
    BOOKKEEPING = ("timeout",)

    method: Literal["reload_weights"]
    kwargs: _Reload


def routes(frontend: Frontend, updates: Updates) -> dict[str, Handler]:
    engine = frontend.engine

    async def clear(running_too: bool) -> None:
        def job() -> None:
            engine.forget_prompts()
            if running_too:
                engine.retract()

        await frontend.between_steps(job)

    async def pause(request: web.Request) -> dict[str, str]:
        query = read_query(request, _VllmPause)
        await frontend.pause(_PAUSES["wait" if query.wait_for_inflight_requests else query.mode])
        if query.clear_cache:
            await clear(running_too=True)
        return {"status": "paused"}

    async def resume(request: web.Request) -> dict[str, str]:
        frontend.resume()
        return {"status": "resumed"}

    async def abort(request: web.Request) -> dict[str, Any]:
        rids = set((await read_body(request, _VllmAbort)).request_ids)
        return {"status": "aborted", "aborted": await frontend.abort(lambda each: not rids or each.rid in rids)}

    async def sleep(request: web.Request) -> dict[str, Any]:
        query = read_query(request, _Sleep)
        await frontend.pause(_PAUSES[query.mode])
        if query.level != "0":
            await frontend.between_steps(lambda: engine.sleep(PARTS))
        return {"status": "sleeping", "level": int(query.level)}

    async def wake(request: web.Request) -> dict[str, Any]:
        tags = request.query.getall("tags", [*PARTS])
        if unknown := set(tags) - {*PARTS, "scheduling"}:
            raise ConfigError(f"tags should be weights or kv_cache, not {unknown.pop()!r:.40}")
        await frontend.between_steps(lambda: engine.wake(tags))
        if not engine.asleep:
            frontend.resume()
        return {"status": "awake", "tags": tags}

    async def reset(request: web.Request) -> dict[str, bool]:
        await clear(read_query(request, _Reset).reset_running_requests)
        return {"success": True}

    async def reload(request: web.Request) -> dict[str, Any]:
        try:
            await updates.from_folder((await read_body(request, _Rpc)).kwargs.weights_path, None)
        except WeightsRefused as error:
            raise Refusal(400, str(error)) from None
        return {"results": [None]}

    async def is_paused(request: web.Request) -> dict[str, bool]:
        return {"is_paused": bool(engine.paused)}

    async def is_sleeping(request: web.Request) -> dict[str, bool]:
        return {"is_sleeping": bool(engine.asleep)}

    async def world_size(request: web.Request) -> dict[str, int]:
        return {"world_size": 1}

    changes: dict[str, Handler] = {
        "POST /pause": pause,
        "POST /resume": resume,
        "POST /abort_requests": abort,
        "POST /sleep": sleep,
        "POST /wake_up": wake,
        "POST /reset_prefix_cache": reset,
        "POST /collective_rpc": reload,
    }
    questions = {"GET /is_paused": is_paused, "GET /is_sleeping": is_sleeping, "GET /get_world_size": world_size}
    return {route: uninterrupted(handler) for route, handler in changes.items()} | questions
