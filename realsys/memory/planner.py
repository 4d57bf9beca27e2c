"""Choosing the fastest settings that fit: the micro-batch and activation checkpointing first, then the KV cache.

Trunks get the room that is left, so they never keep a run from fitting.
"""

import bisect
import functools
from collections.abc import Callable, Iterator
from typing import NamedTuple

from realsys.config.plan import Plan, ServerPlan, TrainerPlan
from realsys.config.training import DEFAULT_MICRO_BATCH_TOKENS
from realsys.memory.estimate import (
    Device,
    Need,
    PlannedSettings,
    cache_bytes_per_token,
    need,
    recurrent_states,
    server_cache,
    server_weights,
    server_working,
    usable_cache,
)
from realsys.memory.workload import Workload

# Micro-batches in the order of preference. On a GPU, a pass under 2,048 tokens loses more time to launches than
# checkpointing does to its second forward pass, and one over 16,384 gains nothing.
_GPU_SIZES = (16384, 8192, 4096, 2048), (1024, 512, 256)
_CPU_SIZES = (DEFAULT_MICRO_BATCH_TOKENS,), (640, 320)
_MOST_ON_CPU = 8192
_LEAST_CACHE, _CACHE_STEP = 128, 16  # tokens
_CPU_CACHE_SHARE = 0.25  # of a host's free memory. Pages of a cache take memory only once they are used


class PlanResult(NamedTuple):
    plan: Plan
    needs: list[Need]
    longest: int  # tokens of the longest sample that the trainer has room for

    @property
    def fits(self) -> bool:
        return all(each.spare >= 0 for each in self.needs)

    @property
    def impossible(self) -> bool:
        return any(each.impossible for each in self.needs)


def make_plan(work: Workload, devices: list[Device]) -> PlanResult:
    """Where nothing fits, the plan has the settings that need least. The user's own settings are never changed."""
    training = [device for device in devices if device.ranks]
    serving = [device for device in devices if device.servers]
    trainer_on_gpu = any(device.is_gpu for device in training)
    choices = list(_trainer_choices(work, trainer_on_gpu))

    def fits(where: list[Device], settings: PlannedSettings) -> bool:
        return all(need(work, device, settings).spare >= 0 for device in where)

    def smallest(context: int) -> PlannedSettings:
        # Running out of memory fails a step on a GPU, so there the trainer needs room for the longest possible sample.
        longest = context if work.open_ended and trainer_on_gpu else min(context, work.longest_sample)
        return PlannedSettings(
            choices[-1], longest, work.server.kv_cache_tokens or _round_up(max(_LEAST_CACHE, context))
        )

    # The context: all that the run can reach, or else as much as the GPUs have room for.
    gpus = [device for device in devices if device.is_gpu]
    reach = work.context if work.open_ended else work.needed_context
    most = min(reach, _host_cache(work, serving) or reach)
    context = _largest(work.needed_context, most, lambda tokens: fits(gpus, smallest(tokens)))
    settings = smallest(context)

    def largest_cache(settings: PlannedSettings) -> int:
        if work.server.kv_cache_tokens or not serving:
            return settings.cache
        wanted = _host_cache(work, serving) or _gpu_cache(work, context)
        on_gpus = [device for device in serving if device.is_gpu]
        return _largest(settings.cache, wanted, lambda tokens: fits(on_gpus, settings._replace(cache=tokens)))

    # Where servers stay awake beside the trainer, larger passes get no more than half of the cache's room.
    settings = settings._replace(cache=max(settings.cache, largest_cache(settings) // 2))
    trainer = next((each for each in choices if fits(training, settings._replace(trainer=each))), choices[-1])
    if trainer_on_gpu and not work.trainer.micro_batch_tokens:  # a pass of the longest sample has room anyway
        size = max(trainer.micro_batch_tokens, min(settings.longest, _GPU_SIZES[0][0]))
        trainer = trainer.model_copy(update={"micro_batch_tokens": size})
    settings = settings._replace(trainer=trainer)
    settings = settings._replace(cache=largest_cache(settings))

    def with_trunks(tokens: int) -> PlannedSettings:
        return settings._replace(trainer=trainer.model_copy(update={"trunk_tokens": tokens}))

    if work.trainer.trunk_tokens is None and work.has_trunks:
        wanted = max(trainer.micro_batch_tokens, settings.longest) if work.open_ended else work.prompt
        settings = with_trunks(_largest(0, wanted, lambda tokens: fits(training, with_trunks(tokens))))

    server = ServerPlan(
        kv_cache_tokens=settings.cache,
        recurrent_states=recurrent_states(work, settings.cache),
        context=min(context if context < reach else work.context, settings.cache),
        static_bytes=round(sum((server_weights(work) | server_cache(work, settings.cache)).values())),
        cache_bytes=round(sum(server_cache(work, settings.cache).values())),
        working_bytes=round(server_working(work)[0]),
    )
    plan = Plan(
        dtype=work.dtype,
        prompt_tokens=work.prompt,
        trainer=settings.trainer if training else None,
        server=server if serving else None,
    )
    return PlanResult(plan, [need(work, device, settings) for device in devices], settings.longest)


def _trainer_choices(work: Workload, on_gpu: bool) -> Iterator[TrainerPlan]:
    """The fastest first. The last needs least memory."""
    size, checkpointing = work.trainer.micro_batch_tokens, work.trainer.activation_checkpointing
    choice = functools.partial(TrainerPlan, trunk_tokens=work.trainer.trunk_tokens or 0)
    # A long prompt needs a pass of several times its size if each micro-batch computes it again. As a trunk, it only
    # needs room for answers beside it.
    is_trunk = work.has_trunks and not work.shape.vision and work.trainer.trunk_tokens != 0
    most = work.prompt + 2 * DEFAULT_MICRO_BATCH_TOKENS if is_trunk else _MOST_ON_CPU
    for_prompt = min(most, 4 * work.prompt) // 256 * 256
    if not (size or on_gpu) and for_prompt > 2 * DEFAULT_MICRO_BATCH_TOKENS:
        yield choice(micro_batch_tokens=for_prompt, activation_checkpointing=bool(checkpointing))
    for sizes in [(size,)] if size else _GPU_SIZES if on_gpu else _CPU_SIZES:
        for recompute in (False, True) if checkpointing is None else (checkpointing,):
            yield from (choice(micro_batch_tokens=each, activation_checkpointing=recompute) for each in sizes)


def _host_cache(work: Workload, serving: list[Device]) -> int | None:
    """The KV cache, in tokens, of servers on a CPU. None if there are none, or the user has set the size."""
    rooms = [_CPU_CACHE_SHARE * host.memory.free / host.servers for host in serving if not host.is_gpu]
    if not rooms or work.server.kv_cache_tokens:
        return None
    return min(1 + int(min(rooms) / cache_bytes_per_token(work)), work.server.max_running * work.context)


def _gpu_cache(work: Workload, context: int) -> int:
    """The KV cache to aim for: no more than the run can use, since a colocated server remaps it after each step."""
    # The second term leaves the context room for a prompt that is longer than the plan took it to be.
    wanted = max(usable_cache(work, context), min(work.context, 2 * context + 1024))
    # The overhead of vLLM and SGLang comes out of the cache.
    return _round_up(wanted if work.server.backend == "builtin" else 2 * wanted)


def _largest(least: int, most: int, holds: Callable[[int], bool]) -> int:
    """The largest number of tokens up to `most` for which `holds` is true, or else `least`."""
    if most <= least or holds(most):
        return max(least, most)
    candidates = range(_round_up(least), most, _CACHE_STEP)
    count = bisect.bisect_left(candidates, True, key=lambda tokens: not holds(tokens))
    return candidates[count - 1] if count else least


def _round_up(tokens: int) -> int:
    return -(-tokens // _CACHE_STEP) * _CACHE_STEP
