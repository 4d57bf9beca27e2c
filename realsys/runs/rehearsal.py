"""`--dry-run`: what a run would do. The output is a config, with all else as its comments."""

import asyncio
import contextlib
import math
import statistics
from typing import Any, cast

import yaml

from realsys.clients.messages import LLMRequest, LLMResponse
from realsys.errors import ConfigError
from realsys.launch.local import LocalLauncher
from realsys.launch.placement import VISIBLE, Demand, LocalPlacer, visible_gpus
from realsys.launch.resources import usable_memory
from realsys.models.outline import Shape, outline
from realsys.models.tokenizer import load_tokenizer
from realsys.rollout.dataset import Row
from realsys.rollout.episode import Engine, Kit
from realsys.rollout.prompts import Prompts
from realsys.rollout.workflows.choice import Workflows
from realsys.runs.config import Job, RunConfig
from realsys.runs.crew import worker_groups
from realsys.runs.devices import Devices, plan_devices
from realsys.runs.memory import HOST, Machine, estimate, remedies
from realsys.runs.preflight import Inputs
from realsys.runs.progress import say

SHOWN_CHARACTERS = 4000


def rehearse(run: RunConfig, inputs: Inputs) -> None:
    say(yaml.safe_dump(run.plain() | {"name_store": run.name_store and "(given)"}, sort_keys=False, allow_unicode=True))
    gpus = len(visible_gpus())
    if gpus and run.launcher == "ray":  # how many the cluster has is known only once the run has joined it
        wanted = plan_devices(run, 1 << 30).gpus
        gpus = math.ceil(sum(each.count * wanted[name] for name, each in run.workers.items()))
    devices = plan_devices(run, gpus)
    _comment(_workers(run, devices))

    shape = outline(inputs.model_folder, run.dtype, run.trainer.lora, run.trainer.freeze_vision)
    tokenizer = load_tokenizer(inputs.model_folder)
    kit = Kit(tokenizer, Prompts(tokenizer, run.data, inputs.model_folder), run.data.chat_template_kwargs)
    try:
        prompts = [asyncio.run(_first_request(run, kit, row)) for row in inputs.first_rows]
    except Exception as error:  # a template raises what it likes
        raise ConfigError(f"a prompt in {run.data.train} can't be encoded: {error}") from None
    _comment(_first_prompt(run, tokenizer, prompts[0], run.prompt_limit(run.server.max_context or shape.context)))
    machine = Machine(usable_memory(), _gpu_memory(), devices.colocated)
    lines, fits = _memory(run, shape, machine, round(statistics.fmean(map(len, prompts))))
    _comment(lines)
    checked = f"The config, the model's files, the reward and {sum(inputs.rows.values())} rows are in order"
    say(f"# {checked}{'.' if fits else ', but the memory is probably too small.'}")


def _workers(run: RunConfig, devices: Devices) -> list[str]:
    groups = worker_groups(Job(run=run, model_folder="", weights_folder="", digests={}), devices)
    demands: dict[str, Demand] = {}
    for group in groups:
        demands[group.name] = group._demand("", demands)
    local, lines = run.launcher == "local", []
    with contextlib.closing(LocalLauncher()) as launcher:
        placer = LocalPlacer(launcher)
        if local:
            placer.check([(each, index) for each in demands.values() for index in range(each.workers)], growing=False)
        for group in groups:
            if group.external:
                where = "started by someone else"
            elif group.env.get(VISIBLE):
                where = f"GPU {group.env[VISIBLE]}"
            elif group.gpus and local:
                where = "; ".join(f"GPU {','.join(placer._assign(demands[group.name], n))}" for n in range(group.count))
            elif group.gpus:
                where = f"{group.gpus:g} GPU each"
            else:
                threads = group.env.get("OMP_NUM_THREADS", "1")
                where = "CPU" + f", {threads} threads each" * (threads != "1")
            lines.append(f"  {group.count:>3} {group.name:<20} {where}")
    lines += ["  The trainer takes turns with the servers on their GPUs."] * devices.colocated
    lines += [f"  {devices.warning}"] * bool(devices.unused)
    return ["Workers:" if local else "Workers, which Ray places. This is for nodes like this machine:", *lines]


class _Asked(Exception):
    """Carries a request out of the workflow that made it."""


class _Listener(Engine):
    def __init__(self, run: RunConfig, kit: Kit) -> None:
        self.gconfig, self._given_kit = run.sampling, kit

    async def agenerate(self, request: LLMRequest) -> LLMResponse:
        raise _Asked(request.input_ids)


async def _first_request(run: RunConfig, kit: Kit, row: Row) -> list[int]:
    if not _foreseeable(run):
        return kit.prompts.encode(row) if kit.prompts.prompt(row) else []
    try:
        await Workflows(run).arun_episode(_Listener(run, kit), row)
    except _Asked as asked:
        return cast(list[int], asked.args[0])
    return []


def _foreseeable(run: RunConfig) -> bool:
    """Whether an episode's first request can be had without running an agent, an environment or a user's workflow."""
    workflows = filter(None, (run.workflow, *run.workflows.values()))
    return all(each.path in ("single_turn", "multi_turn") and not each.args.get("environment") for each in workflows)


def _first_prompt(run: RunConfig, tokenizer: Any, ids: list[int], limit: int) -> list[str]:
    if not ids:
        return ["The first row has no prompt, so the workflow makes one. `realsys eval` shows it."]
    text, half = tokenizer.decode(ids), SHOWN_CHARACTERS // 2
    text = text if len(text) <= SHOWN_CHARACTERS else f"{text[:half]} [...] {text[-half:]}"
    lines = [f"The first prompt, as the model will see it ({len(ids)} tokens):"]
    lines += [f"  | {line}" for line in text.split("\n")]
    if not _foreseeable(run):
        lines.append("  The workflow may change it, and is not run here. `realsys eval` shows what it asks.")
    return lines + [f"  warning: it is over {limit} tokens, and will be skipped."] * (len(ids) > limit)


def _memory(run: RunConfig, shape: Shape, machine: Machine, prompt: int) -> tuple[list[str], bool]:
    """And whether it will do."""
    needs = estimate(run, shape, machine, prompt)
    lines = [f"Memory, roughly, for {shape.parameters / 1e6:,.0f} million parameters in {shape.dtype}:"]
    for place, need in needs.items():
        parts = ", ".join(f"{name} {size / 1e9:.1f}" for name, size in need.parts.items() if size >= 5e7)
        lines.append(
            f"  {place}: {need.total / 1e9:.1f} GB of {need.room / 1e9:.1f} free" + f" ({parts})" * bool(parts)
        )
    if HOST in needs and (run.launcher == "ray" or run.has_external_workers):
        lines.append(f"  The figure for {HOST} is for all workers together, and other hosts will take their share.")
    if all(need.fits for need in needs.values()):
        return lines, True
    lines.append("  warning: it probably won't fit. Each line adds a change to those above it:")
    for override, fullest in remedies(run, shape, machine, prompt):
        lines.append(f"    {override:<40} {fullest.total / 1e9:.1f} GB of {fullest.room / 1e9:.1f}")
        if fullest.fits:
            return lines, False
    return [*lines, "    No setting makes it fit: it takes a smaller model, or more memory."], False


def _gpu_memory() -> int | None:
    import torch

    sizes = (torch.cuda.get_device_properties(index).total_memory for index in range(torch.cuda.device_count()))
    return min(sizes, default=None)


def _comment(lines: list[str]) -> None:
    # YAML also ends a comment at the Unicode line separators, so those are shown as escapes.
    escapes = {ord(char): ascii(char)[1:-1] for char in "\u2028\u2029\ufffe\uffff"}
    say("".join(f"# {line}".rstrip().translate(escapes) + "\n" for line in lines))
