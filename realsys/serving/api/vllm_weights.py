"""vLLM's native weight routes, through which TRL sends its updates. Each answers when its work is done."""

import asyncio
import base64
import binascii
from dataclasses import dataclass, field
from typing import Annotated, Any, Literal, Self

import torch
from aiohttp import web
from pydantic import Field, model_validator

from realsys.background import in_thread
from realsys.errors import ConfigError
from realsys.models.cuda.nccl import UNIQUE_ID_BYTES
from realsys.protocol import WeightsRefused
from realsys.serving.api.frontend import Frontend
from realsys.serving.api.http import Body, Handler, Refusal, read_body, uninterrupted
from realsys.serving.api.settings import Many, StrictWhole
from realsys.serving.api.sglang_control import Label
from realsys.serving.api.updates import GROUP_SECONDS, Updates, refusing
from realsys.weights import packing
from realsys.weights.transports.process_group import Spec, reach_store
from realsys.weights.transports.vllm_group import VllmGroup

_FOLLOWED_RELEASE = (0, 36)  # of vLLM
_ONLY_NCCL = "this server takes only vLLM's `nccl` weight transfer. Its `ipc` needs pickle, which is never read here"
_BUFFER_DTYPES = {name: getattr(torch, name) for name in ("int64", "int32", "bool")}


class _InitInfo(Body):
    BOOKKEEPING = ("use_load_plan", "metadata")  # they only make vLLM's own loading faster

    master_address: Annotated[str, Field(min_length=1, max_length=253)] | None = None
    master_port: Annotated[int, Field(ge=1, le=65535)] | None = None
    nccl_unique_id_b64: str | None = None
    rank_offset: Annotated[int, Field(ge=1)]
    world_size: Annotated[int, Field(ge=2, le=65536)]
    packed: bool = False
    packed_buffer_size_bytes: Annotated[int, Field(ge=16)] = packing.BUFFER_BYTES
    packed_num_buffers: int = 2  # the sender's own business
    backend: Literal["gloo"] | None = None  # our extension. A server on a CPU always uses gloo

    @model_validator(mode="before")
    @classmethod
    def _refuse_ipc(cls, fields: Any) -> Any:
        if isinstance(fields, dict) and not fields.keys() & {"rank_offset", "world_size"}:
            raise ValueError(f"it describes no group, and {_ONLY_NCCL}")
        return fields

    @model_validator(mode="after")
    def _check(self) -> Self:
        given = [each is not None for each in (self.master_address, self.master_port, self.nccl_unique_id_b64)]
        if given not in ([True, True, False], [False, False, True]):
            raise ValueError("give either master_address and master_port, or nccl_unique_id_b64")
        if self.rank_offset >= self.world_size:
            raise ValueError("rank_offset must be less than world_size")
        return self


class _UpdateInfo(Body):
    BOOKKEEPING = ("packed_num_buffers", "is_checkpoint_format")

    names: Many[str] = []  # without any, those of the last request from `src`
    dtype_names: Many[str] = []
    shapes: Many[Annotated[Many[StrictWhole], Field(max_length=8)]] = []
    src: StrictWhole = 0
    packed: bool | None = None  # only before vLLM 0.28, which moved these two to `init_info`
    packed_buffer_size_bytes: Annotated[int, Field(ge=16)] = packing.BUFFER_BYTES

    @model_validator(mode="before")
    @classmethod
    def _refuse_ipc(cls, fields: Any) -> Any:
        if isinstance(fields, dict) and (keys := [key for key in fields if key.startswith(("ipc_", "num_updates"))]):
            raise ValueError(f"it has {keys[0]:.40}, and {_ONLY_NCCL}")
        return fields

    def specs(self) -> list[Spec]:
        if not len(self.names) == len(self.dtype_names) == len(self.shapes):
            raise ConfigError("update_info: names, dtype_names and shapes must be equally long")
        return [
            Spec(name, _BUFFER_DTYPES[dtype], shape) if dtype in _BUFFER_DTYPES else Spec.parse(name, dtype, shape)
            for name, dtype, shape in zip(self.names, self.dtype_names, self.shapes, strict=True)
        ]


class _InitTransfer(Body):
    init_info: _InitInfo


class _Start(Body):
    is_checkpoint_format: Literal[True] = True  # the other format is that of vLLM's own kernels


class _UpdateWeights(Body):
    update_info: _UpdateInfo


class _Finish(Body):
    UNSUPPORTED = ("baseline",)

    weight_version: Label | None = None


@dataclass
class _Trainer:
    group: VllmGroup
    info: _InitInfo
    last_specs: dict[int, list[Spec]] = field(default_factory=dict)  # by the rank that sent them
    lock: asyncio.Lock = field(default_factory=asyncio.Lock)  # broadcasts are matched by order


class _Routes:
    """Like vLLM, the server has one such group at a time. A new trainer's replaces it."""

    def __init__(self, frontend: Frontend, updates: Updates, trainer_vllm: tuple[int, int] | None) -> None:
        self._engine, self._updates, self._trainer_vllm = frontend.engine, updates, trainer_vllm
        self._trainer: _Trainer | None = None
        self._attempts = 0

    async def init(self, request: web.Request) -> str:
        info = (await read_body(request, _InitTransfer)).init_info
        device = torch.device("cpu") if info.backend else self._engine.device
        unique_id = _unique_id(info.nccl_unique_id_b64, device) if info.nccl_unique_id_b64 is not None else None
        await self.shut_down(request)
        self._attempts = attempt = self._attempts + 1

        def join() -> VllmGroup:
            meeting = unique_id or reach_store(
                str(info.master_address), info.master_port or 0, info.world_size, GROUP_SECONDS
            )
            return VllmGroup(meeting, info.rank_offset, info.world_size, GROUP_SECONDS, device)

        with refusing():
            group = await in_thread(join)
        try:  # refuse only now: TRL reads the reply after the group has formed
            with refusing():
                if attempt != self._attempts:
                    raise WeightsRefused("another trainer has connected meanwhile")
                self._updates.check_room()
                if info.packed and "packed_buffer_size_bytes" not in info.model_fields_set:
                    for itemsize in (2, 4):  # TRL sends the whole model at once, in a dtype that isn't known yet
                        sizes = [itemsize * each.numel() for each in self._engine.weights.values()]
                        self._layout(sizes, packing.BUFFER_BYTES)
        except WeightsRefused:
            await in_thread(group.close)
            raise
        self._trainer = _Trainer(group, info)
        return "Weight transfer initialized"

    async def shut_down(self, request: web.Request) -> str:
        if self._trainer:
            self._updates.discard()
            await self._drop(self._trainer)
        return "Weight transfer shut down"

    async def start(self, request: web.Request) -> str:
        await read_body(request, _Start)
        self._connected()
        self._updates.begin()
        return "Weight update started"

    async def update(self, request: web.Request) -> str:
        """The sender broadcasts without waiting for a reply. So if its tensors aren't taken, the group is dropped."""
        try:
            info = (await read_body(request, _UpdateWeights)).update_info
        except ConfigError:
            await self.shut_down(request)
            raise
        trainer = self._connected()
        async with trainer.lock:
            try:
                specs, layout = self._expected(trainer, info)
            except (ConfigError, WeightsRefused) as error:
                self._updates.invalidate(str(error))
                await self._drop(trainer)
                raise
            with refusing():
                try:
                    await self._updates.receive_all(trainer.group.receive(specs, info.src, layout))
                except RuntimeError:
                    await self._drop(trainer)
                    raise
        return "Weights updated"

    async def finish(self, request: web.Request) -> str:
        label = (await read_body(request, _Finish)).weight_version
        async with self._trainer.lock if self._trainer else asyncio.Lock():
            self._check_started()
            await self._updates.end(label=label, required=True)
        return "Weight update finished"

    async def version(self, request: web.Request) -> dict[str, str]:
        """TRL chooses by this what to ask of a server."""
        return {"version": "{}.{}.0+realsys".format(*_FOLLOWED_RELEASE)}

    def _expected(self, trainer: _Trainer, info: _UpdateInfo) -> tuple[list[Spec], packing.PackedLayout | None]:
        self._check_started()
        if info.src >= trainer.info.rank_offset:
            raise ConfigError(f"update_info.src must be a sender's rank, which is below {trainer.info.rank_offset}")
        specs = trainer.last_specs[info.src] = info.specs() or trainer.last_specs.get(info.src, [])
        self._updates.check_size(specs)
        sizes, limit = [spec.size for spec in specs], trainer.info.packed_buffer_size_bytes
        if sum(sizes) > min(limit, info.packed_buffer_size_bytes) << 20:
            raise ConfigError("packed_buffer_size_bytes is so small that the tensors would take over a million buffers")
        if info.packed is not None:
            return specs, packing.unaligned_layout(sizes, info.packed_buffer_size_bytes) if info.packed else None
        return specs, self._layout(sizes, limit) if trainer.info.packed else None

    def _layout(self, sizes: list[int], limit: int) -> packing.PackedLayout:
        """A wrong guess would scramble the weights without an error, so there is none."""
        aligned, unaligned = packing.aligned_layout(sizes, limit), packing.unaligned_layout(sizes, limit)
        if self._trainer_vllm is None and aligned != unaligned:
            raise WeightsRefused(
                "vLLM packs these tensors in one way up to 0.34 and in another from 0.35, and a trainer does not say "
                "which it uses. Start the server with --trainer-vllm and the version that the trainer has installed"
            )
        return unaligned if self._trainer_vllm and self._trainer_vllm < packing.ALIGNED_SINCE else aligned

    def _connected(self) -> _Trainer:
        if not self._trainer:
            raise WeightsRefused("there is no group, or its sender was lost; call /init_weight_transfer_engine")
        return self._trainer

    def _check_started(self) -> None:
        if not self._updates.bracketed:
            raise WeightsRefused("no update has begun; call /start_weight_update first")

    async def _drop(self, trainer: _Trainer) -> None:
        if self._trainer is trainer:
            self._trainer = None
        await in_thread(trainer.group.close)


def _unique_id(encoded: str, device: torch.device) -> bytes:
    if device.type != "cuda":
        raise ConfigError("nccl_unique_id_b64 is for NCCL, which needs a GPU; give master_address and master_port")
    try:
        if len(unique_id := base64.b64decode(encoded, validate=True)) == UNIQUE_ID_BYTES:
            return unique_id
    except (binascii.Error, ValueError):
        pass
    raise ConfigError(f"nccl_unique_id_b64 should be the standard base64 of {UNIQUE_ID_BYTES} bytes")


def _with_message(handler: Handler) -> Handler:
    async def answer(request: web.Request) -> dict[str, str]:
        try:
            return {"message": await handler(request)}
        except WeightsRefused as error:
            raise Refusal(400, str(error)) from None  # TRL would repeat the request after a 500

    return uninterrupted(answer)


def routes(frontend: Frontend, updates: Updates, trainer_vllm: tuple[int, int] | None) -> dict[str, Handler]:
    """`trainer_vllm` is the release of vLLM whose code packs the trainer's tensors."""
    handlers = _Routes(frontend, updates, trainer_vllm)
    changes = {
        "POST /init_weight_transfer_engine": handlers.init,
        "POST /shutdown_weight_transfer_engine": handlers.shut_down,
        "POST /start_weight_update": handlers.start,
        "POST /update_weights": handlers.update,
        "POST /finish_weight_update": handlers.finish,
    }
    return {route: _with_message(handler) for route, handler in changes.items()} | {"GET /version": handlers.version}
