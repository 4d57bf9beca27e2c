"""The plan's entry points: for a run's controller, for a worker, and for a server outside a run."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from realsys.config import Job, RunConfig, ServerConfig, TrainerConfig
from realsys.config.devices import TRAINER
from realsys.config.plan import DType, NamedModelPlan, Plan
from realsys.launch.hardware import Memory, gpu_memory, host_memory
from realsys.memory.estimate import Device, Need, Survey
from realsys.memory.named_models import longest_sequence, plan_named_model, plan_named_models
from realsys.memory.planner import make_plan
from realsys.memory.report import Spelling, as_override, checked_plan, describe_choices
from realsys.memory.workload import Workload, decide_dtype, run_workload
from realsys.models.outline import Shape, outline


class Decision(NamedTuple):
    plan: Plan
    needs: list[Need]
    summary: str
    warning: list[str]  # empty if the plan fits
    update_refusal: str | None = None  # why a standalone server takes no weight update

    @property
    def lines(self) -> list[str]:
        return [self.summary, *self.warning]


def plan_run(
    run: RunConfig,
    shape: Shape,
    prompt_tokens: int,
    survey: Survey,
    earlier: DType | None,
    eval_rows: int = 0,
    named_folders: Mapping[str, str] | None = None,
) -> Decision:
    """`earlier` is the dtype in which a resumed run has trained, which `auto` keeps on any hardware."""
    dtype = decide_dtype(earlier if earlier and run.dtype == "auto" else run.dtype, survey.bfloat16)
    broadcasts = run.may_broadcast and not any(device.colocated_servers for device in survey.devices)
    work = run_workload(run, shape, dtype, prompt_tokens, eval_rows)
    return _decide_with_named(
        run, dataclasses.replace(work, broadcasts=broadcasts), survey.devices, named_folders or {}
    )


def plan_in_worker(job: Job, worker_type: str, index: int, ask: Callable[[], tuple[Memory, bool]]) -> Plan:
    """The run's plan. If that does not cover this worker, a plan for the worker's own device.

    `ask` returns that device's memory, and whether it is a GPU.
    """
    run, plan, trains = job.run, job.plan, worker_type == TRAINER
    added_later = index >= run.workers[worker_type].count  # by `realsys scale`
    if plan and (plan.trainer if trains else plan.server) and not added_later:
        return plan
    memory, is_gpu = ask()
    width = 1 if is_gpu else run.server.tensor_parallel
    device = Device("this worker's device", is_gpu, memory, ranks=int(trains), servers=0 if trains else width)
    if is_gpu and index < job.colocated_servers * (run.server.tensor_parallel if trains else 1):
        # Colocated trainer and server must reach the same plan, so ignore memory that the other has already taken.
        device = device._replace(memory=memory._replace(free=memory.total), ranks=1, servers=1, colocated_servers=1)
    dtype = plan.dtype if plan else decide_dtype(run.dtype, memory.bfloat16)
    work = run_workload(run, outline(job.model_folder), dtype, plan.prompt_tokens if plan else 0)
    if plan and plan.server:  # keep the run's context limit, which the trainer's memory may have set
        work = dataclasses.replace(work, shape=work.shape._replace(context=plan.server.context))
    decision = _decide(dataclasses.replace(work, broadcasts=job.may_broadcast), [device])
    print(*decision.lines, sep="\n", flush=True)
    return decision.plan


def plan_named_in_worker(job: Job, name: str, folder: str) -> NamedModelPlan:
    """The run's plan for a named model. If it has none, a plan for this worker's own device."""
    if job.plan and name in job.plan.models:
        return job.plan.models[name]
    memory, is_gpu = own_memory(0)
    return plan_named_model(job.run, name, folder, [Device("", is_gpu, memory, models=(name,))], 0)[0]


def plan_evaluation(
    run: RunConfig, folder: str, prompt_tokens: int, with_adapter: bool, named_folders: Mapping[str, str] | None = None
) -> Decision:
    """The named models in `named_folders` share the policy's device."""
    memory, is_gpu = own_memory(0)
    work = run_workload(run, outline(folder), decide_dtype(run.dtype, memory.bfloat16), prompt_tokens)
    work = dataclasses.replace(
        work,
        trainer=run.trainer if with_adapter else TrainerConfig(),
        sequences=0,
        answer=0,
        eval_answer=max(x.run.eval_sampling.max_new_tokens for x in (run.eval_sources or run.train_sources).values()),
        eval_follows=False,
        updates=False,
    )
    device = _server_device(memory, is_gpu, 1)._replace(models=tuple(named_folders or ()))
    return _decide_with_named(run, work, [device], named_folders or {})


def plan_server(folder: str, dtype: str, server: ServerConfig, spell: Spelling) -> Decision:
    """For `realsys serve`, whose requests may be of any length."""
    memory, is_gpu = own_memory(0)
    shape = outline(folder).with_context(server.max_context, "--max-context")
    decided = decide_dtype(dtype, memory.bfloat16)
    work = Workload(shape, decided, server, TrainerConfig(), sequences=server.max_running, open_ended=True)
    devices = [_server_device(memory, is_gpu, server.tensor_parallel)]
    if make_plan(work, devices).fits or not is_gpu:
        return _decide(work, devices, spell)
    # It may never be sent an update, so try without.
    decision = _decide(dataclasses.replace(work, updates=False), devices, spell)
    reason = "the GPU has no room for a second copy of the weights; use a larger one, or more with --tensor-parallel"
    return decision._replace(warning=[*decision.warning, f"weight updates are off: {reason}"], update_refusal=reason)


def own_memory(index: int) -> tuple[Memory, bool]:
    """The memory of the device that `choose_device` gives, and whether it is a GPU.

    This initialises CUDA, so a controller must not call it.
    """
    from realsys.models.loading import choose_device

    device = choose_device(index)
    return (gpu_memory(device.index), True) if device.type == "cuda" else (host_memory(), False)


def engine_options(plan: Plan, server: ServerConfig) -> dict[str, Any]:
    """The keyword arguments of `open_engine`."""
    assert plan.server
    options = server.model_dump(include={"tensor_parallel", "max_running", "recompute_kv"})
    options |= plan.server.model_dump(include={"kv_cache_tokens", "recurrent_states"})
    return options | {"max_context": plan.server.context}


def _server_device(memory: Memory, is_gpu: bool, width: int) -> Device:
    return (
        Device("the GPU", True, memory, servers=1) if is_gpu else Device("this machine", False, memory, servers=width)
    )


def _decide_with_named(run: RunConfig, work: Workload, devices: list[Device], folders: Mapping[str, str]) -> Decision:
    plans, needs = plan_named_models(run, folders, devices, longest_sequence(work))
    return _decide(dataclasses.replace(work, named=needs), devices, models=plans)


def _decide(
    work: Workload, devices: list[Device], spell: Spelling = as_override, models: Mapping[str, NamedModelPlan] = {}
) -> Decision:
    outcome, warning = checked_plan(work, devices, spell)
    outcome.plan.models = dict(models)
    return Decision(outcome.plan, outcome.needs, describe_choices(work, outcome), warning)
