"""`--dry-run`: what a run would do. The output is a valid config, with everything else as YAML comments."""

import asyncio
import itertools
import math
from typing import Any, cast

from realsys.clients.messages import LLMRequest, LLMResponse
from realsys.config import DataSource, Job, RunConfig
from realsys.config.devices import Devices, plan_devices
from realsys.config.plan import DType
from realsys.config.recorded import config_text
from realsys.data.dataset import Row
from realsys.data.demonstrations import Demonstrations, MaskedIds
from realsys.data.prompts import Prompts
from realsys.errors import ConfigError
from realsys.launch.hardware import Host, host_memory, survey_gpus
from realsys.launch.placement import VISIBLE, visible_gpus
from realsys.memory.entry_points import plan_run
from realsys.memory.estimate import Survey
from realsys.memory.report import describe_needs
from realsys.models.outline import Shape, meta_model, outline
from realsys.models.tokenizer import load_tokenizer
from realsys.rollout.episode import WorkflowContext, WorkflowEngine
from realsys.rollout.workflows.choice import Workflows
from realsys.runs.device_survey import survey_cluster, survey_locally
from realsys.runs.preflight import Inputs
from realsys.runs.worker_groups import assign_gpus, worker_groups
from realsys.terminal import say, shortened

SHOWN_CHARACTERS = 4000


def print_dry_run(run: RunConfig, inputs: Inputs, trained_dtype: DType | None) -> None:
    _check_architecture(run, inputs.model_folder)
    say(config_text(run))
    gpus = len(visible_gpus())
    if gpus and run.launcher != "local":  # the cluster's GPUs are unknown before the run joins it
        wanted = plan_devices(run, 1 << 30).gpus
        gpus = math.ceil(sum(each.count * wanted[name] for name, each in run.started_workers.items()))
    devices = plan_devices(run, gpus)
    _comment(_workers(run, devices))

    shape = outline(inputs.model_folder)
    tokenizer = load_tokenizer(inputs.model_folder)
    for name, rows in inputs.first_rows.items():
        source = run.train_sources[name]
        lines = _try_prompts(source, rows, tokenizer, inputs.model_folder, run.server.max_context or shape.context)
        _comment([f"The source {name}:", *lines] if source.is_named else lines)
    lines, fits = _memory(run, inputs, shape, devices, trained_dtype)
    _comment(lines)
    checked = f"The config, the model's files, the reward and {sum(inputs.rows.values())} rows are in order"
    say(f"# {checked}{'.' if fits else ', but the memory is probably too small.'}")


def _try_prompts(source: DataSource, rows: list[Row], tokenizer: Any, model_folder: str, context: int) -> list[str]:
    """Encode a source's first rows. Returns the lines that show the first."""
    run, limit = source.run, source.run.prompt_limit(context)
    workflow_context = WorkflowContext(tokenizer, Prompts(tokenizer, run.data, model_folder))
    if source.is_supervised:
        sequence = Demonstrations(workflow_context.prompts, run.data, run.trainer.assistant_only).encode(rows[0])[-1]
        return _first_demonstration(tokenizer, sequence, limit)
    try:
        prompts = [
            None
            if workflow_context.prompts.surely_too_long(row, limit)
            else asyncio.run(_first_request(run, workflow_context, row))
            for row in rows
        ]
    except Exception as error:  # a chat template may raise anything
        raise ConfigError(f"a prompt in {source.path} can't be encoded: {error}") from None
    return _first_prompt(run, tokenizer, prompts[0], limit)


def _memory(
    run: RunConfig, inputs: Inputs, shape: Shape, devices: Devices, trained_dtype: DType | None
) -> tuple[list[str], bool]:
    """Returns the lines to print, and whether the run fits. Raises ConfigError if it surely does not."""
    survey = _survey(run, devices)
    try:
        eval_rows = inputs.rows.get("eval", 0)
        decision = plan_run(run, shape, inputs.prompt_tokens, survey, trained_dtype, eval_rows, inputs.named_folders)
    except ConfigError as refusal:
        if run.launcher == "local" or run.ray.address == "local" or any(each.is_gpu for each in survey.devices):
            raise
        lines = ["warning: unless the cluster's nodes are larger than this machine, which has no GPU,"]
        return lines + str(refusal).splitlines(), False
    lines = [f"Memory, for {shape.parameters / 1e6:,.0f} million parameters:"]
    lines += [f"  {line}" for line in describe_needs(decision.needs)]
    if not decision.plan.trainer or not (decision.plan.server or run.server.urls or not run.servers):
        lines.append("  Workers whose devices are not known here will each plan for their own.")
    return [*lines, *decision.lines], not decision.warning


def _survey(run: RunConfig, devices: Devices) -> Survey:
    if run.launcher == "local":
        return survey_locally(run, devices)
    resources = {name: math.inf for each in run.started_workers.values() for name in ("GPU", *each.resources)}
    node = Host("a node like this machine", host_memory(), survey_gpus(visible_gpus()[:1]), resources)
    return survey_cluster(run, devices, [node])


def _workers(run: RunConfig, devices: Devices) -> list[str]:
    local, lines = run.launcher == "local", []
    assigned = assign_gpus(run, devices) if local else {}
    for group in worker_groups(Job(run=run, model_folder="", weights_folder="", digests={}), devices):
        if group.external:
            where = "started by someone else"
        elif group.env.get(VISIBLE):
            where = f"GPU {group.env[VISIBLE]}"
        elif group.gpus and local:
            where = "; ".join(f"GPU {','.join(ids or ())}" for ids in assigned[group.name])
        elif group.gpus:
            where = f"{group.gpus:g} GPU each"
        else:
            threads = group.env.get("OMP_NUM_THREADS", "1")
            where = "CPU" if threads == "1" else f"CPU, {threads} threads each"
        lines.append(f"  {group.count:>3} {group.name:<20} {where}")
    if devices.colocated:
        lines.append("  The trainer takes turns with the servers on their GPUs.")
    if devices.unused:
        lines.append(f"  {devices.warning}")
    where = "which Ray places" if run.launcher == "ray" else "on the job's nodes"
    return ["Workers:" if local else f"Workers, {where}. This is for nodes like this machine:", *lines]


def _check_architecture(run: RunConfig, folder: str) -> None:
    from realsys.models.experts import is_experts
    from realsys.models.lora import checked_targets

    model = meta_model(folder)
    if run.trainer.routing_replay and not any(map(is_experts, model.modules())):
        raise ConfigError(f"trainer.routing_replay: {run.model} has no experts; leave the key out")
    if run.trainer.lora:
        checked_targets(model, run.trainer.lora.target_modules, run.trainer.freeze_vision)


class _FirstRequest(Exception):
    """Raised to stop a workflow at its first request, whose ids it carries."""


class _RequestInterceptor(WorkflowEngine):
    def __init__(self, run: RunConfig, workflow_context: WorkflowContext) -> None:
        super().__init__(run.sampling, workflow_context)

    async def agenerate(self, request: LLMRequest) -> LLMResponse:
        raise _FirstRequest(request.input_ids)


async def _first_request(run: RunConfig, workflow_context: WorkflowContext, row: Row) -> list[int]:
    if not run.has_only_plain_workflows:
        return workflow_context.prompts.encode(row) if workflow_context.prompts.prompt(row) else []
    try:
        await Workflows(run).arun_episode(_RequestInterceptor(run, workflow_context), row)
    except _FirstRequest as request:
        return cast(list[int], request.args[0])
    return []


def _first_prompt(run: RunConfig, tokenizer: Any, ids: list[int] | None, limit: int) -> list[str]:
    if ids is None:
        return [f"warning: the first prompt is far over {limit} tokens, and will be skipped."]
    if not ids:
        return ["The first row has no prompt, so the workflow makes one. `realsys eval` shows it."]
    lines = [f"The first prompt, as the model will see it ({len(ids)} tokens):", *_quoted(tokenizer.decode(ids))]
    if not run.has_only_plain_workflows:
        lines.append("  The workflow may change it, and is not run here. `realsys eval` shows what it asks.")
    if len(ids) > limit:
        lines.append(f"  warning: it is over {limit} tokens, and will be skipped.")
    return lines


def _first_demonstration(tokenizer: Any, sequence: MaskedIds, limit: int) -> list[str]:
    runs = itertools.groupby(zip(sequence.ids, sequence.loss_mask, strict=True), lambda pair: pair[1])
    texts = ((trained, tokenizer.decode([token for token, _ in run])) for trained, run in runs)
    lines = [f"The first row ({len(sequence.ids)} tokens), with what is trained between [[ and ]]:"]
    lines += _quoted("".join(f"[[{text}]]" if trained else text for trained, text in texts))
    if len(sequence.ids) > limit:
        lines.append(f"  warning: it is over {limit} tokens, and will be skipped.")
    return lines


def _quoted(text: str) -> list[str]:
    text = shortened(text, SHOWN_CHARACTERS)
    return [f"  | {line}" for line in text.split("\n")]


def _comment(lines: list[str]) -> None:
    # YAML also ends a comment at the Unicode line separators, so those are shown as escapes.
    escapes = {ord(char): ascii(char)[1:-1] for char in "\u2028\u2029\ufffe\uffff"}
    say("".join(f"# {line}".rstrip().translate(escapes) + "\n" for line in lines))
