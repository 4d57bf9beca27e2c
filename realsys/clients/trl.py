"""A blocking client of TRL 0.22's routes, with the methods of TRL's `VLLMClient`. Weights go over a torch group."""

import asyncio
import atexit
import contextlib
import os
import time
import urllib.parse
from collections.abc import Iterator
from typing import Any, Self

import torch
from torch import Tensor

from realsys.background import Background
from realsys.clients.address import server_url
from realsys.clients.connection import Connections, Refused, Unavailable
from realsys.clients.generation import FIRST_PAUSE_SECONDS, MAX_PAUSE_SECONDS
from realsys.clients.messages import GenerationFailed, inline
from realsys.protocol import WeightsRefused
from realsys.weights.transports.process_group import (
    TRL_GROUP,
    WeightUpdateGroup,
    default_backend,
    named_tensors,
    reach_store,
    sending_device,
)


class TRLClient:
    """It waits `connection_timeout` for the server to come up. `timeout` bounds each later call, retries included."""

    def __init__(
        self,
        base_url: str | None = None,
        host: str = "127.0.0.1",
        server_port: int = 30000,
        group_port: int = 0,
        connection_timeout: float = 0.0,
        *,
        api_key: str | None = None,
        timeout: float = 600.0,
    ) -> None:
        self._url = server_url(base_url or f"{host}:{server_port}")
        self._group_port, self._timeout = group_port, timeout
        self._group: WeightUpdateGroup | None = None
        self._background = Background("client")
        self._connections = Connections(api_key or os.environ.get("REALSYS_API_KEY"))
        atexit.register(self.close)
        try:
            self._call("/get_world_size/", None, retry_for=connection_timeout)  # unlike /health, this checks the key
        except BaseException:
            self.close()
            raise

    def generate(
        self,
        prompts: list[str],
        images: list[Any] | None = None,
        n: int = 1,
        repetition_penalty: float = 1.0,
        temperature: float = 1.0,
        top_p: float = 1.0,
        top_k: int = -1,
        min_p: float = 0.0,
        max_tokens: int = 16,
        guided_decoding_regex: str | None = None,
        generation_kwargs: dict[str, Any] | None = None,
    ) -> list[list[int]]:
        """The token ids of `n` completions of each prompt, in the prompts' order."""
        body = {name: value for name, value in locals().items() if name != "self"}
        body["images"] = images and [None if image is None else inline(image) for image in images]
        try:
            return self._call("/generate/", body, retry_for=self._timeout)["completion_ids"]
        except (Unavailable, Refused) as error:
            raise GenerationFailed(str(error)) from None

    def init_communicator(self, device: torch.device | str | int | None = None) -> None:
        """Over NCCL if `device` is a GPU, as by default it is where there is one; else over gloo."""
        self._group = None
        on_gpu = default_backend() == "nccl" and (device is None or torch.device(device).type == "cuda")
        backend, where = "nccl" if on_gpu else "gloo", torch.device("cuda" if device is None else device)
        if on_gpu and where.index is None:
            where = sending_device()
        with self._sending():
            body = {"port": self._group_port, "world_size": 2, "backend": backend}
            port, host = self._call("/init_communicator/", body)["port"], urllib.parse.urlsplit(self._url).hostname
            store = reach_store(host or "", port, 2, self._timeout)
            self._group = WeightUpdateGroup(store, TRL_GROUP, 1, 2, backend, self._timeout, where)

    def update_named_param(self, name: str, weights: Tensor) -> None:
        """One tensor, as a version of its own. The server uses it once this returns."""
        self.update_model_params({name: weights})

    def update_model_params(self, model: Any) -> None:
        """A module, or tensors by name, as one version. The server uses it once this returns."""
        if not self._group:
            raise WeightsRefused("there is no communicator; call init_communicator first")
        tensors = named_tensors(model)
        with self._sending():
            for count, (name, tensor) in enumerate(tensors.items(), 1):
                body = {"name": name, "dtype": str(tensor.dtype), "shape": list(tensor.shape)}
                self._call("/update_named_param/", body | {"more": count < len(tensors)})
                self._group.send([tensor], 1)
            self.reset_prefix_cache()  # its response reports whether the update succeeded

    def reset_prefix_cache(self) -> None:
        self._call("/reset_prefix_cache/", {})

    def close_communicator(self) -> None:
        if self._group:
            self._group = None
            with contextlib.suppress(Unavailable):
                self._background.run(self._connections.call(f"{self._url}/close_communicator/", {}, 5))

    def close(self) -> None:
        atexit.unregister(self.close)
        self.close_communicator()
        self._background.close(self._connections.close)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()

    @contextlib.contextmanager
    def _sending(self) -> Iterator[None]:
        try:
            yield
        except Refused as error:
            raise WeightsRefused(str(error)) from None
        except (Unavailable, RuntimeError) as error:
            self._group = None
            raise WeightsRefused(f"{error}; call init_communicator again") from None

    def _call(self, path: str, body: Any, retry_for: float = 0.0) -> Any:
        async def call() -> Any:
            started, pause = time.monotonic(), FIRST_PAUSE_SECONDS
            while True:
                try:
                    left = max(self._timeout, retry_for) - (time.monotonic() - started)
                    return await self._connections.call(self._url + path, body, max(left, pause))
                except Unavailable:
                    if time.monotonic() - started + pause > retry_for:
                        raise
                await asyncio.sleep(pause)
                pause = min(2 * pause, MAX_PAUSE_SECONDS)

        return self._background.run(call())
