"""The built-in server on its own, in every dialect."""

import contextlib
import threading
from typing import Any

from realsys.serving.dialects import chat, openai, openrlhf, sglang, sglang_control, trl, vllm_control
from realsys.serving.engine import Engine
from realsys.serving.frontend import MAX_QUEUED, Frontend
from realsys.serving.http import Handler, HttpServer
from realsys.serving.updates import Updates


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
    ) -> None:
        self._bell, self._closing = threading.Event(), False
        self.frontend = frontend = Frontend(engine, tokenizer, http, self._bell.set, name, max_queued)
        updates, routes = Updates(frontend, partial_updates), dict[str, Handler]()
        for generating in (sglang, openai, chat, openrlhf):
            routes |= generating.routes(frontend)
        for controlling in (sglang_control, vllm_control, trl):
            routes |= controlling.routes(frontend, updates)
        engine.expect_updates()
        http.start(routes)

    def run(self) -> None:
        """Step the engine until `stop`."""
        with contextlib.closing(self.frontend.http):
            while not self._closing:
                if not self.frontend.poll():
                    self._bell.wait()
                    self._bell.clear()

    def stop(self) -> None:
        self._closing = True
        self._bell.set()
