"""SGLang's control routes for trainers: pauses, weight updates, memory release, and server information."""

import importlib.metadata
import uuid
from typing import Annotated, Any, Literal

from aiohttp import web
from pydantic import BeforeValidator, Field

from realsys.background import in_thread
from realsys.errors import ConfigError
from realsys.protocol import WeightsRefused
from realsys.serving.api.callers import from_browser
from realsys.serving.api.frontend import Frontend
from realsys.serving.api.http import Handler, LenientBody, Refusal, read_body, uninterrupted
from realsys.serving.api.settings import Many, StrictWhole
from realsys.serving.api.updates import GROUP_SECONDS, Updates
from realsys.serving.engine.sleep import PARTS
from realsys.weights.transports.process_group import Spec, check_backend, reach_store

Label = Annotated[str, Field(min_length=1, max_length=200), BeforeValidator(lambda v: str(v) if type(v) is int else v)]
_PAUSES: dict[str, Any] = {"abort": "abort", "retract": "retract", "in_place": "keep"}


class _Pause(LenientBody):
    mode: Literal["abort", "retract", "in_place"] = "abort"


class _Abort(LenientBody):
    rid: str = ""
    abort_all: bool = False


class _Update(LenientBody):
    abort_all_requests: bool = False
    allow_interrupt: bool = False  # AReaL 0.3's name for it
    weight_version: Label | None = None


class _FromDisk(_Update):
    model_path: Annotated[str, Field(min_length=1)]
    load_format: Literal["auto", "safetensors"] = "auto"


class _InGroup(LenientBody):
    group_name: str = "weight_update_group"


class _Init(_InGroup):
    master_address: Annotated[str, Field(min_length=1, max_length=253)]
    master_port: Annotated[int, Field(ge=1, le=65535, strict=False)]  # AReaL sends it as text
    rank_offset: Annotated[int, Field(ge=1)]
    world_size: Annotated[int, Field(ge=2, le=65536)]
    backend: str = "nccl"


class _Bucket(_Update, _InGroup):
    names: Many[str]
    dtypes: Many[str]
    shapes: Many[Annotated[Many[StrictWhole], Field(max_length=8)]]
    load_format: Literal["flattened_bucket"] | None = None


class _Relabel(_Update):
    new_version: Label


class _Memory(LenientBody):
    tags: Many[Literal["kv_cache", "weights", "cuda_graph"]] = []

    @property
    def parts(self) -> set[str]:
        return set(self.tags or PARTS) & set(PARTS)


def routes(frontend: Frontend, updates: Updates) -> dict[str, Handler]:
    engine = frontend.engine

    async def interrupt(body: _Update) -> None:
        if body.abort_all_requests or body.allow_interrupt:  # but spare requests that a pause has kept waiting
            await frontend.abort(lambda sequence: not engine.paused or bool(sequence.output))

    async def pause(request: web.Request) -> dict[str, str]:
        mode = (await read_body(request, _Pause)).mode
        if not updates.bracketed:
            updates.discard()
        await frontend.pause(_PAUSES[mode])
        return {"message": "paused", "status": "ok"}

    async def resume(request: web.Request) -> dict[str, str]:
        try:
            if not updates.bracketed:
                await updates.end()
        except WeightsRefused as error:
            raise Refusal(400, str(error)) from None
        finally:
            frontend.resume()
        return {"message": "continued", "status": "ok"}

    async def abort(request: web.Request) -> web.Response:
        body = await read_body(request, _Abort)
        await frontend.abort(lambda sequence: body.abort_all or sequence.rid == body.rid)
        return web.Response()

    async def flush(request: web.Request) -> web.Response:
        if request.method == "GET" and from_browser(request):  # slime and SGLang's own tools flush by GET
            raise Refusal(403, "a browser may not flush the cache by GET, since any link or image could cause one")
        await frontend.between_steps(engine.forget_prompts)
        return web.Response(text="Cache flushed.\n")

    async def from_disk(request: web.Request) -> dict[str, int]:
        body = await read_body(request, _FromDisk)
        await interrupt(body)
        await updates.from_folder(body.model_path, body.weight_version)
        return {"num_paused_requests": 0}

    async def join(request: web.Request) -> None:
        body = await read_body(request, _Init)
        check_backend(body.backend)
        updates.check_room()
        if body.rank_offset >= body.world_size:
            raise ConfigError("rank_offset must be less than world_size")
        try:
            store = await in_thread(reach_store, body.master_address, body.master_port, body.world_size, GROUP_SECONDS)
        except RuntimeError as error:
            raise ConfigError(f"no store answers at master_address and master_port: {error}") from None
        await updates.join(body.group_name, store, body.rank_offset, body.world_size, body.backend, sender=0)

    async def leave(request: web.Request) -> None:
        if not updates.leave(name := (await read_body(request, _InGroup)).group_name):
            raise ConfigError(f"group_name: there is no group named {name!r:.80}")

    async def begin(request: web.Request) -> None:
        updates.begin()

    async def bucket(request: web.Request) -> None:
        body = await read_body(request, _Bucket)
        if not len(body.names) == len(body.dtypes) == len(body.shapes):
            raise ConfigError("names, dtypes and shapes must be equally long")
        specs = list(map(Spec.parse, body.names, body.dtypes, body.shapes))
        await updates.receive(body.group_name, specs, body.weight_version, bool(body.load_format))
        await interrupt(body)

    async def end(request: web.Request) -> None:
        await updates.end()

    async def relabel(request: web.Request) -> dict[str, str]:
        body = await read_body(request, _Relabel)
        await interrupt(body)
        await updates.relabel(body.new_version)
        return {"new_version": body.new_version}

    async def release(request: web.Request) -> None:
        parts = (await read_body(request, _Memory)).parts
        await frontend.between_steps(lambda: engine.sleep(parts))

    async def occupy(request: web.Request) -> None:
        parts = (await read_body(request, _Memory)).parts
        await frontend.between_steps(lambda: engine.wake(parts))

    changes: dict[str, Handler] = {
        "POST /pause_generation": pause,
        "POST /continue_generation": resume,
        "POST /abort_request": abort,
        "GET POST /flush_cache": flush,
        "POST /update_weights_from_disk": _result(from_disk),
        "POST /init_weights_update_group": _result(join),
        "POST /destroy_weights_update_group": _result(leave),
        "POST /begin_weight_update": _result(begin),
        "POST /update_weights_from_distributed": _result(bucket),
        "POST /end_weight_update": _result(end),
        "POST /update_weight_version": _result(relabel),
        "POST /release_memory_occupation": release,
        "POST /resume_memory_occupation": occupy,
    }
    return {route: uninterrupted(handler) for route, handler in changes.items()} | _information(frontend)


def _result(handler: Handler) -> Handler:
    async def answer(request: web.Request) -> web.Response:
        try:
            return web.json_response({"success": True, "message": "done", **(await handler(request) or {})})
        except (WeightsRefused, ConfigError) as error:
            return web.json_response({"success": False, "message": str(error)}, status=400)

    return answer


def _information(frontend: Frontend) -> dict[str, Handler]:
    engine, config = frontend.engine, frontend.engine.model.config
    dtype = str(engine.model.dtype)

    async def model(request: web.Request) -> dict[str, Any]:
        return {
            **dict.fromkeys(("model_path", "tokenizer_path"), engine.model.name_or_path),
            "served_model_name": frontend.name,
            "is_generation": True,
            "weight_version": str(engine.version),
            "model_type": config.model_type,
            "architectures": config.architectures,
            "has_image_understanding": bool(frontend.preparer.reader),
        }

    instance_id = f"realsys-{uuid.uuid4().hex}"  # lets a client detect a restart

    async def server(request: web.Request) -> dict[str, Any]:
        model_config = {"dtype": dtype, "max_model_len": engine.context, "logprobs_mode": "processed_logprobs"}
        vllm_config = {
            "model_config": model_config | {"return_sampling_mask": frontend.sampling_masks},
            "parallel_config": {"data_parallel_size": 1},
            "weight_transfer_config": {"backend": "nccl"},
            "lora_config": None,
            "instance_id": instance_id,
        }
        return await model(request) | {
            **dict.fromkeys(("tp_size", "dp_size", "pp_size"), 1),
            "dtype": dtype.removeprefix("torch."),
            "device": engine.device.type,
            "context_length": engine.context,
            "version": f"realsys {importlib.metadata.version('realsys')}",
            "internal_states": (await loads(request))["loads"],
            # vLLM has this route too, and its reply shares no key with SGLang's.
            "vllm_config": vllm_config,
            "vllm_env": {},
            "system_env": {},
        }

    async def loads(request: web.Request) -> dict[str, Any]:
        return {"loads": [{"num_running_reqs": len(engine.running), "num_waiting_reqs": len(engine.waiting)}]}

    async def version(request: web.Request) -> dict[str, str]:
        return {"weight_version": str(engine.version)}

    async def workers(request: web.Request) -> dict[str, Any]:
        return {"workers": [{"url": str(request.url.origin())}]}  # slime expects a router

    return {
        **dict.fromkeys(("GET /model_info", "GET /get_model_info"), model),
        **dict.fromkeys(("GET /server_info", "GET /get_server_info"), server),
        **dict.fromkeys(("GET /get_weight_version", "GET /weight_info"), version),
        "GET /v1/loads": loads,
        "GET /workers": workers,
    }
