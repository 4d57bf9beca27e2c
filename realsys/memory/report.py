"""A plan in words: what was chosen, what each device will hold, and which settings would make a run fit."""

import dataclasses
import itertools
from collections.abc import Callable, Iterator
from typing import Any

from realsys.config.training import LoraConfig
from realsys.errors import ConfigError
from realsys.memory.estimate import Device, Need
from realsys.memory.planner import PlanResult, make_plan
from realsys.memory.workload import Workload

Change = tuple[str, Any]  # a key of the config, and its new value
Spelling = Callable[[str, Any], str | None]  # how the user gives a change, or None if the command has no such setting

_SHOWN_REMEDIES = 3
_LEAST_ANSWER = 256  # a shorter budget is not suggested


def as_override(key: str, value: Any) -> str:
    return f"{key}={'null' if value is None else str(value).lower()}"


def checked_plan(work: Workload, devices: list[Device], spell: Spelling = as_override) -> tuple[PlanResult, list[str]]:
    """The plan, and the lines of a warning if it may not fit. Raises ConfigError if it can't."""
    outcome = make_plan(work, devices)
    if outcome.fits:
        return outcome, []
    lines = [f"  {line}" for line in describe_needs([each for each in outcome.needs if each.spare < 0])]
    if remedies := list(itertools.islice(_remedies(work, devices, spell), _SHOWN_REMEDIES)):
        lines += ["Any one of these lines makes it fit:", *(f"  {remedy}" for remedy in remedies)]
    else:
        lines.append("No setting makes it fit on these devices. It takes a smaller model, or more memory.")
    short = [each.device for each in outcome.needs if each.spare < 0 and each.device.is_gpu]
    divisible = work.server.backend != "builtin" or not work.shape.mixers.layers
    if any(device.ranks for device in short):
        lines.append("With more GPUs, workers.model_worker shards the trainer, and servers can have their own.")
    elif short and divisible and (wider := spell("server.tensor_parallel", 2 * work.server.tensor_parallel)):
        lines.append(f"With more GPUs, {wider} shards a server further.")
    for name in dict.fromkeys(name for each in outcome.needs if each.spare < 0 for name in each.device.models):
        lines.append(f"models.{name} takes less with its own dtype, max_context or tensor_parallel, or at a url.")
    size = f"{work.shape.parameters / 1e6:,.0f} million parameters in {work.dtype}"
    sequences = f", with sequences of up to {work.needed_context:,} tokens" if work.needed_context else ""
    if outcome.impossible:
        raise ConfigError("\n".join([f"there is not enough memory for {size}{sequences}:", *lines]))
    return outcome, [f"warning: the memory is probably too small for {size}{sequences}:", *lines]


def describe_choices(work: Workload, outcome: PlanResult) -> str:
    plan, chosen = outcome.plan, list[str]([work.dtype])
    if plan.trainer:
        checkpointing = "with" if plan.trainer.activation_checkpointing else "without"
        chosen.append(f"micro-batches of {plan.trainer.micro_batch_tokens:,} tokens {checkpointing} checkpointing")
    if plan.server:
        chosen.append(f"a KV cache of {plan.server.kv_cache_tokens:,} tokens")
        if plan.server.recurrent_states:
            chosen.append(f"{plan.server.recurrent_states:,} recurrent states")
        limited = plan.server.context < min(work.shape.context, work.server.max_context or 1 << 62)
        if limited and (work.open_ended or plan.server.context < 2 * work.needed_context):  # else not worth a mention
            chosen.append(f"room for a context of only {plan.server.context:,} tokens")
    for name, model in plan.models.items():
        chosen.append(f"{name} in {model.dtype} with a context of {model.context:,} tokens")
    line = f"memory plan: {', '.join(chosen)}"
    if needs := [each for each in outcome.needs if each.device.ranks or each.device.servers]:
        fullest = min(needs, key=lambda each: each.spare)
        line += f"; {fullest.estimate / 1e9:.1f} of {fullest.device.memory.free / 1e9:.1f} GB on {fullest.device.name}"
    return line


def describe_needs(needs: list[Need]) -> Iterator[str]:
    for each in needs:
        memory = each.device.memory
        parts = [f"{name} {size / 1e9:.1f}" for name, size in each.parts.items() if size >= 5e7]
        line = f"{each.device.name}: {each.estimate / 1e9:.1f} GB"
        if each.device.is_gpu:
            line += f" and a reserve of {each.reserve / 1e9:.1f},"
        line += f" of {memory.free / 1e9:.1f} free" + (f" ({', '.join(parts)})" if parts else "")
        if each.device.is_gpu and memory.total - memory.free > max(1.5e9, 0.05 * memory.total):
            line += f". Other programs hold {(memory.total - memory.free) / 1e9:.1f} GB"
        yield line


def _remedies(work: Workload, devices: list[Device], spell: Spelling) -> Iterator[str]:
    """Minimal sets of config changes under which the plan fits, the mildest first."""
    changes = [change for change in _changes(work, devices) if spell(*change)]
    found: list[set[str]] = []
    for count in range(1, 5):
        for chosen in itertools.combinations(changes, count):
            keys = {key for key, _ in chosen}
            if len(keys) < count or any(keys >= earlier for earlier in found):
                continue
            changed = work
            for change in chosen:
                changed = _apply(changed, *change)
            if make_plan(changed, devices).fits:
                found.append(keys)
                yield " ".join(filter(None, itertools.starmap(spell, chosen)))


def _changes(work: Workload, devices: list[Device]) -> Iterator[Change]:
    trains = any(device.ranks for device in devices)
    if trains and work.trainer.micro_batch_tokens:
        yield "trainer.micro_batch_tokens", None
    if trains and work.trainer.trunk_tokens:
        yield "trainer.trunk_tokens", None
    if trains and work.trainer.activation_checkpointing is False:
        yield "trainer.activation_checkpointing", True
    if work.server.kv_cache_tokens:
        yield "server.kv_cache_tokens", None
    if work.server.max_running > 32 and not work.server.urls:
        yield "server.max_running", 32
    if work.dtype == "float32":
        yield "dtype", "bfloat16"
    if work.open_ended and work.server.max_context:
        yield "server.max_context", None
    for divisor in (2, 8):
        if work.answer // divisor >= _LEAST_ANSWER:
            yield "sampling.max_new_tokens", work.answer // divisor
        if work.eval_answer // divisor >= _LEAST_ANSWER and not work.eval_follows:
            yield "eval.max_new_tokens", work.eval_answer // divisor
        if work.prompt // divisor >= _LEAST_ANSWER:
            yield "data.max_prompt_tokens", work.prompt // divisor
    if trains and not work.trainer.lora:
        yield "trainer.lora", True


def _apply(work: Workload, key: str, value: Any) -> Workload:
    section, _, name = key.rpartition(".")
    if section in ("server", "trainer"):
        updated = getattr(work, section).model_copy(update={name: LoraConfig() if name == "lora" else value})
        return dataclasses.replace(work, **{section: updated})
    if section == "sampling" and work.eval_follows:
        return dataclasses.replace(work, answer=value, eval_answer=value)
    field = {"": "dtype", "sampling": "answer", "eval": "eval_answer", "data": "prompt"}[section]
    return dataclasses.replace(work, **{field: value})
