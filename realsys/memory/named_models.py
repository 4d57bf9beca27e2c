"""The memory of named models. Their settings are fixed first, and the trainer and the servers plan in what is left."""

import collections
import dataclasses
from collections.abc import Mapping
from typing import NamedTuple

from realsys.config import RunConfig, ServerConfig, TrainerConfig
from realsys.config.plan import NamedModelPlan
from realsys.errors import ConfigError
from realsys.memory.estimate import (
    Device,
    cache_bytes_per_token,
    gpu_reserve,
    recurrent_states,
    score_working,
    server_cache,
    server_weights,
    server_working,
)
from realsys.memory.workload import NamedNeed, Workload, decide_dtype
from realsys.models.outline import Shape, outline
from realsys.models.score_head import has_score_head, load_score_model

_SHARED_CACHE_SHARE = 0.1  # of a device's free memory, for the KV caches of all the named models that share it
_LEAST_CONTEXT = 2048  # a context is not cut below this to save memory


class NamedShape(NamedTuple):
    shape: Shape
    score_head: bool


def named_shape(run: RunConfig, name: str, folder: str) -> NamedShape:
    """Its context is the one that the config asks for."""
    score_head, wanted = has_score_head(folder), run.models[name].max_context
    shape = outline(folder, lambda _: load_score_model(folder, weights=False)) if score_head else outline(folder)
    shape.with_context(wanted, f"models.{name}.max_context")
    return NamedShape(shape._replace(context=wanted or shape.context), score_head)


def plan_named_model(
    run: RunConfig, name: str, folder: str, devices: list[Device], sequence_tokens: int
) -> tuple[NamedModelPlan, NamedNeed]:
    """`devices` are those that its servers use. A teacher gets room for `sequence_tokens`, the run's longest sample."""
    settings, (shape, score_head) = run.models[name], named_shape(run, name, folder)
    dtype = decide_dtype(settings.dtype or run.dtype, all(device.memory.bfloat16 for device in devices))
    server = ServerConfig(**settings.model_dump(include={"tensor_parallel", "max_running"}))
    work = Workload(shape, dtype, server, TrainerConfig(), settings.max_running, open_ended=True, updates=False)
    weights, on_gpu = server_weights(work)["server's weights"], any(device.is_gpu for device in devices)
    if score_head:
        plan = NamedModelPlan(dtype=dtype, context=shape.context)
        return plan, NamedNeed(weights, score_working(work), 0, 1)

    working = server_working(work)[0] if on_gpu else 0
    teaches = bool(run.trainer.distill and run.trainer.distill.teacher == name)
    least = min(shape.context, settings.max_context or max(_LEAST_CONTEXT, sequence_tokens if teaches else 0))
    room = min(_cache_room(device, weights + working, settings.tensor_parallel) for device in devices)
    if shape.mixers.layers:  # recurrent states may take as much as the cache
        room /= 2
    most = min(int(room / cache_bytes_per_token(work)), settings.max_running * shape.context)
    cache = settings.kv_cache_tokens or max(128, least, most)
    context = min(shape.context, cache)
    work = dataclasses.replace(work, shape=shape._replace(context=context))
    plan = NamedModelPlan(
        dtype=dtype, context=context, kv_cache_tokens=cache, recurrent_states=recurrent_states(work, cache)
    )
    return plan, NamedNeed(weights, working, sum(server_cache(work, cache).values()), settings.tensor_parallel)


def plan_named_models(
    run: RunConfig, folders: Mapping[str, str], devices: list[Device], sequence_tokens: int
) -> tuple[dict[str, NamedModelPlan], dict[str, NamedNeed]]:
    """For those whose devices are known."""
    used = collections.defaultdict[str, list[Device]](list)
    for device in devices:
        for name in device.models:
            used[name].append(device)
    planned = {name: plan_named_model(run, name, folders[name], used[name], sequence_tokens) for name in used}
    return {name: plan for name, (plan, _) in planned.items()}, {name: need for name, (_, need) in planned.items()}


def longest_sequence(work: Workload) -> int:
    """The most tokens in a sample that a run trains on."""
    return work.context if work.open_ended else work.longest_sample


def check_teacher_context(run: RunConfig, context: int, sequence_tokens: int) -> None:
    if run.trainer.distill and context < sequence_tokens:
        raise ConfigError(
            f"models.{run.trainer.distill.teacher}: its context of {context:,} tokens is shorter than the run's "
            f"sequences, which may have {sequence_tokens:,}. Limit those with server.max_context={context}, or give "
            "the teacher more"
        )


def _cache_room(device: Device, taken: float, ranks: int) -> float:
    """The bytes for one server's cache, where its weights and working memory have `taken` so many."""
    if device.is_gpu and len(device.models) == 1 and not (device.ranks or device.servers):
        return device.memory.free - taken - gpu_reserve(device, int(ranks > 1))
    return _SHARED_CACHE_SHARE * device.memory.free / len(device.models)
