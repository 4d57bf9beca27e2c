"""The standalone server behind `realsys serve`, with the routes of every dialect."""

import contextlib
import threading
from collections.abc import Callable
from typing import Any

from aiohttp import web

from realsys.serving.api import (
    chat,
    openai,
    openrlhf,
    sglang,
    sglang_control,
    trl,
    vllm_control,
    vllm_metrics,
    vllm_tokens,
    vllm_weights,
)
from realsys.serving.api.frontend import MAX_QUEUED, Frontend
from realsys.serving.api.http import Handler, HttpServer, Refusal
from realsys.serving.api.updates import Updates
from realsys.serving.engine import Engine


def _failing_while_asleep(engine: Engine, health: Handler) -> Handler:
    """Make a health check answer 503 while the engine sleeps. A run's own servers sleep routinely, and skip this."""

    async def check(request: web.Request) -> Any:
        if engine.asleep:
            raise Refusal(503, "the server is asleep, and holds requests until /wake_up or /resume_memory_occupation")
        return await health(request)

    return check


class Standalone:
    def __init__(
        self,
        engine: Engine,
        tokenizer: Any,
        http: HttpServer,
        name: str,
        *,
        max_queued: int = MAX_QUEUED,
        partial_updates: bool = False,
        update_refusal: str | None = None,
        tool_format: Any = None,
        sampling_masks: bool = False,
        trainer_vllm: tuple[int, int] | None = None,
    ) -> None:
        self._wakeup, self._closing = threading.Event(), False
        self.wake = self._wakeup.set
        self.frontend = frontend = Frontend(
            engine, tokenizer, http, self._wakeup.set, name, max_queued, tool_format, sampling_masks
        )
        updates, routes = Updates(frontend, partial_updates, update_refusal), dict[str, Handler]()
        for generating in (sglang, openai, chat, openrlhf, vllm_tokens, vllm_metrics):
            routes |= generating.routes(frontend)
        for controlling in (sglang_control, vllm_control, trl):
            routes |= controlling.routes(frontend, updates)
        routes |= vllm_weights.routes(frontend, updates, trainer_vllm)
        routes |= {
            route: _failing_while_asleep(engine, handler) for route, handler in routes.items() if " /health" in route
        }
        if not update_refusal:
            engine.expect_updates()
        http.start(routes)

    def run(self, *other_polls: Callable[[], bool]) -> None:
        """Step the engine until `stop`. Other servers may take turns with it in this thread, and share its `wake`."""
        with contextlib.closing(self.frontend.http):
            while not self._closing:
                busy = [poll() for poll in (self.frontend.poll, *other_polls)]
                if not any(busy):
                    self._wakeup.wait()
                    self._wakeup.clear()

    def stop(self) -> None:
        self._closing = True
        self._wakeup.set()
