"""The trainer's side of an update over a process group, in SGLang's layout: it is rank 0, and hosts the store."""

import asyncio
import contextlib
import itertools
import urllib.parse
import uuid
from collections.abc import Awaitable, Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from realsys.addresses import address_towards
from realsys.background import in_thread
from realsys.clients.connection import Unavailable
from realsys.clients.sglang import SGLangServer
from realsys.weights.transports.process_group import (
    WeightUpdateGroup,
    buckets,
    check_backend,
    default_backend,
    host_store,
)


class Broadcaster:
    """Discard it after any failure, since the ranks may then disagree on which broadcast comes next."""

    def __init__(self, servers: list[SGLangServer]) -> None:
        self.servers = servers
        self._name = f"realsys-{uuid.uuid4().hex[:12]}"  # SGLang refuses a name that a dead trainer has left behind
        self._group: WeightUpdateGroup | None = None
        self._thread: asyncio.Future[Any] | None = None

    async def open(
        self, device: torch.device, backend: str | None = None, host: str | None = None, port: int = 0
    ) -> None:
        first = self.servers[0]
        if not backend:  # a trainer on a GPU may have servers without one
            backend = "gloo" if (await first.call("/get_server_info")).get("device") == "cpu" else default_backend()
        check_backend(backend)
        *offsets, size = itertools.accumulate([await server.num_ranks() for server in self.servers], initial=1)
        host = host or address_towards(urllib.parse.urlsplit(first.url).hostname or "")
        store = host_store(host, port, size, first.timeout)
        body = {"master_address": host, "master_port": store.port, "world_size": size, "backend": backend}
        self._group, *_ = await _gather(
            self._in_thread(WeightUpdateGroup, store, self._name, 0, size, backend, first.timeout, device),
            *(
                server.command("/init_weights_update_group", group_name=self._name, rank_offset=offset, **body)
                for server, offset in zip(self.servers, offsets, strict=True)
            ),
        )

    async def send(self, tensors: Mapping[str, Tensor], version: int, bucket_bytes: int) -> None:
        assert self._group
        async with contextlib.AsyncExitStack() as stack:
            for server in self.servers:
                await stack.enter_async_context(server.updating(version))
            await self._command_all("/begin_weight_update", optional=True)
            try:
                for bucket in buckets(tensors, bucket_bytes):
                    await _gather(
                        self._announce(bucket, version), self._in_thread(self._group.send, bucket.values(), 0)
                    )
                await self._command_all("/end_weight_update", optional=True)
            except BaseException:
                for server in self.servers:
                    server.behind |= not server.is_builtin  # an external server may now hold a mix of two versions
                raise

    async def close(self) -> None:
        self._group, body = None, {"group_name": self._name}
        leaving = (server.call("/destroy_weights_update_group", body, timeout=5) for server in self.servers)
        await asyncio.gather(*leaving, return_exceptions=True)
        if self._thread:  # the thread wakes when the servers leave; torch aborts if the process is exiting by then
            await asyncio.wait([self._thread], timeout=2)

    def _in_thread(self, function: Callable[..., Any], *args: Any) -> Awaitable[Any]:
        self._thread = asyncio.ensure_future(in_thread(function, *args))
        self._thread.add_done_callback(lambda done: done.cancelled() or done.exception())
        return asyncio.shield(self._thread)

    async def _announce(self, bucket: Mapping[str, Tensor], version: int) -> None:
        await self._command_all(
            "/update_weights_from_distributed",
            names=list(bucket),
            dtypes=[str(tensor.dtype).removeprefix("torch.") for tensor in bucket.values()],
            shapes=[list(tensor.shape) for tensor in bucket.values()],
            group_name=self._name,
            weight_version=str(version),
        )

    async def _command_all(self, path: str, **body: Any) -> None:
        await _gather(*(server.command(path, **body) for server in self.servers))


async def _gather(*work: Awaitable[Any]) -> list[Any]:
    """Gather `work`, and cancel the rest at the first failure, since they would wait for the failed rank."""
    tasks = [asyncio.ensure_future(each) for each in work]
    try:
        return await asyncio.gather(*tasks)
    except (RuntimeError, OSError) as error:
        raise Unavailable(f"the process group failed: {error}") from None
    finally:
        for task in tasks:
            task.cancel()
