"""The client of the built-in server, which resumes an interrupted request exactly, and needs no pause for an update."""

import contextlib
from collections.abc import AsyncIterator
from typing import Any

from realsys.clients.server import PartialResponse
from realsys.clients.sglang import SGLangServer

TOKENS_PER_EVENT = 8


class BuiltinServer(SGLangServer):
    @contextlib.asynccontextmanager
    async def updating(self, version: int) -> AsyncIterator[None]:
        held, self.version = self.version, None  # during the update, tokens may be of either version
        try:
            yield
            held = version
        finally:
            self.version = held

    def _body(self, partial: PartialResponse, budget: int) -> dict[str, Any]:
        request = partial.request
        params = partial.settings | {"max_new_tokens": budget, "stream_interval": TOKENS_PER_EVENT}
        params |= {
            "min_new_tokens": min(params["min_new_tokens"], partial.num_generated + budget),
            "sampling_seed": request.seed,
        }
        body = {"rid": request.rid, "sampling_params": params, "incremental": True, "earlier": partial.num_generated}
        if request.routing_from is not None:  # tokens from before an interruption keep the routing that they had
            body["routing_from"] = request.routing_from + len(partial.response.routing)
        return body | {"sampling_mask": request.return_sampling_mask}
