"""A server worker's end of updates through vLLM's and SGLang's own weight transfer. No weights pass through it."""

import asyncio
import contextlib
import json
from collections.abc import Awaitable, Callable, Collection
from pathlib import Path
from typing import Any

import torch

from realsys.clients.connection import Refused, Unavailable
from realsys.clients.server import ServerClient
from realsys.config import Job
from realsys.control.security import Secret
from realsys.launch.local import scratch_in_memory
from realsys.models.adapter_folder import merged_adapter
from realsys.models.saving import copy_files
from realsys.models.source import weight_files
from realsys.models.stored import StoredTensors
from realsys.protocol import Announcement, ProbeMismatch, Version, WeightsRefused
from realsys.weights.endpoint import Connection
from realsys.weights.probe import is_uniform
from realsys.weights.transports.server_group import PEER_SECONDS
from realsys.weights.version import key_of, refusing

# The wait for a bucket covers the trainer's waits for other servers that are lost. The group's watch ends it sooner.
_BUCKET_SECONDS = 10 * PEER_SECONDS
_WHILE_IT_LIVES = 365 * 86400.0  # for a request to the trainer that ends when the trainer does
_STORED_DTYPES = {torch.bfloat16: "BF16", torch.float32: "F32"}

# Holds the server's requests, makes a change to its weights, and returns the probe's gap.
Swap = Callable[[Callable[[], Awaitable[None]]], Awaitable[float]]


class CantBroadcast(Exception):
    """The server still works, and should be sent folders."""


def why_not_broadcast(folder: Path) -> str | None:
    """A server that is broadcast to starts from the model's own folder, so that must hold the trainer's tensors."""
    if not (folder / "config.json").exists() or not any(path.suffix == ".safetensors" for path in weight_files(folder)):
        return "the model is not stored as safetensors"
    if json.loads((folder / "config.json").read_bytes()).get("quantization_config"):
        return "the model is stored quantised"
    return None


def linked_model(source: Path, end_ids: Collection[int], owned: contextlib.ExitStack) -> str:
    """A folder with links to the model's weights, in which generation ends at `end_ids` as it does in an export."""
    folder = Path(scratch_in_memory(0, owned), "model")
    folder.mkdir()
    copy_files(source, folder, end_ids)
    for path in (source / "config.json", *source.glob("*.safetensors"), *source.glob("*.safetensors.index.json")):
        (folder / path.name).symlink_to(path.resolve())
    return str(folder)


class BroadcastReceiver:
    """The first update is a trial. The server changes its weights in place, so a failure part-way loses the server."""

    def __init__(self, job: Job, index: int, secret: Secret, host: str) -> None:
        self.host, self._job, self._index = host, job, index
        self._trainer = Connection(secret, None, job.run.watchdog.heartbeat_timeout)
        self._source: str | None = None  # the endpoint of the rank that the server has a group with
        self._closed: asyncio.Task[str] | None = None  # ends with that group, or with that rank
        self._announcements: list[Announcement] = []
        self._on_trial, self._starts_from_model = True, not job.run.server.urls and not merged_adapter(job.model_folder)

    def attach(self, server: ServerClient, dtype: torch.dtype, lose: Callable[[Version, Exception], None]) -> None:
        """`lose` has the server replaced."""
        self._server, self._dtype, self._lose = server, dtype, lose

    async def load(self, version: Version, swap: Swap) -> float:
        """Raises WeightsRefused or CantBroadcast if the server is no worse off, and the server's errors if it is."""
        await self._join(version)
        if not self._on_trial:
            await self._wait_for_turn(version, uniform=False)
            return await swap(lambda: self._receive(version))
        try:
            gap = await self._trial(version, swap)
        except (CantBroadcast, ProbeMismatch) as error:
            await self._leave(version, error)
            raise CantBroadcast(error) from None
        self._on_trial = False
        return gap

    def close(self) -> None:
        self._trainer.close()

    async def _trial(self, version: Version, swap: Swap) -> float:
        server = self._server
        # A server's checksums are of its own fused and sharded tensors, so they compare only with its earlier ones.
        has_version = version["number"] == 0 and server.version is None and self._starts_from_model
        stored = set(StoredTensors(Path(self._job.model_folder)).dtypes.values()) if has_version else None
        is_exact = stored == {_STORED_DTYPES[self._dtype]}
        from_disk = await self._checksums() if is_exact else None
        await self._wait_for_turn(version, uniform=True)
        await self._receive(version)
        if not is_uniform(await server.score(version["probe_ids"])):
            raise CantBroadcast("it goes on with its old weights")
        await self._wait_for_turn(version, uniform=False)
        gap = await swap(lambda: self._receive(version))
        if from_disk and await self._checksums() not in (None, from_disk):
            raise CantBroadcast("the model has other checksums once it is broadcast than it had from disk")
        return gap

    async def _checksums(self) -> Any:
        with contextlib.suppress(Unavailable, Refused):  # older releases have none
            return await self._server.checksums()

    async def _join(self, version: Version) -> None:
        source = version["shards"][self._index % len(version["shards"])]["source"]
        if source == self._source and self._closed and not self._closed.done():
            return
        self._source, self._closed = source, None
        offer = await self._ask(source, "open_group", version, ranks=await self._server.num_ranks())
        if isinstance(offer, str):
            raise CantBroadcast(offer)
        self._announcements, self._closed = offer["announcements"], asyncio.create_task(self._watch(source, version))
        try:
            await self._while_open(self._server.join_group(offer["invitation"], 2 * PEER_SECONDS))
        except (Unavailable, Refused) as error:
            trainer_lives = await self._leave(version, error)
            try:  # it may be waiting for the trainer's rank for ever
                await asyncio.wait_for(self._server.score(version["probe_ids"]), PEER_SECONDS)
            except TimeoutError:
                raise error from None
            raise CantBroadcast(error) if trainer_lives else WeightsRefused(f"the trainer is lost: {error}") from None

    async def _wait_for_turn(self, version: Version, uniform: bool) -> None:
        """The server goes on generating until the trainer is ready to send."""
        leader = version["shards"][0]["source"]
        if refusal := await self._ask(leader, "broadcast", version, extra_seconds=_WHILE_IT_LIVES, uniform=uniform):
            raise CantBroadcast(refusal)

    async def _receive(self, version: Version) -> None:
        server, number = self._server, version["number"]
        async with server.updating(number):
            try:
                await self._while_open(server.receive_buckets(self._announcements, number, _BUCKET_SECONDS))
            except (Unavailable, Refused) as error:
                # The server holds a mixture, and may never answer the call that ends its pause.
                server.interrupt()
                await self._leave(version, error)
                self._lose(version, error)
                raise

    async def _while_open(self, work: Awaitable[None]) -> None:
        """Under NCCL a server does not notice that its sender is lost."""
        assert self._closed
        task = asyncio.ensure_future(work)
        try:
            await asyncio.wait([task, self._closed], return_when=asyncio.FIRST_COMPLETED)
            if not task.done():
                raise Unavailable(f"its group with the trainer has ended: {self._closed.result()}")
            task.result()
        finally:
            task.cancel()

    async def _watch(self, source: str, version: Version) -> str:
        try:
            return await self._ask(source, "watch_group", version, extra_seconds=_WHILE_IT_LIVES)
        except WeightsRefused:
            return "the trainer is lost"

    async def _leave(self, version: Version, error: Exception) -> bool:
        """End the rank's wait for this server. Returns whether that rank is alive."""
        assert self._source
        self._closed, failed_trial = None, str(error) if self._on_trial else None
        with contextlib.suppress(WeightsRefused, TimeoutError):
            await asyncio.wait_for(self._ask(self._source, "close_group", version, failed_trial=failed_trial), 5)
            return True
        return False

    async def _ask(self, source: str, command: str, version: Version, **args: Any) -> Any:
        with refusing(version):
            reply = self._trainer.ask(source, command, key_of(version), server=self._index, **args)
            return await asyncio.wrap_future(reply)
