"""`RunConfig`: all of a run's sections, the checks that span them, and what follows from them."""

import math
from typing import Any, ClassVar, Literal, Self

from pydantic import Field, PrivateAttr, field_validator, model_validator

from realsys.config.base import Section, Whole
from realsys.config.data import DataConfig, RewardConfig, as_rewards
from realsys.config.named_models import NamedModelConfig
from realsys.config.plan import Plan
from realsys.config.processes import (
    CheckpointConfig,
    NetworkConfig,
    ProfileConfig,
    RayConfig,
    ServerConfig,
    WatchdogConfig,
    WorkersConfig,
)
from realsys.config.redaction import Origin
from realsys.config.rollout import (
    EvalConfig,
    RolloutConfig,
    Sampling,
    WorkflowConfig,
    check_for_training_on_sglang,
    check_for_vllm,
    check_temperature,
    output_only_settings,
)
from realsys.config.sources import DataSource, sources_of
from realsys.config.training import TrainerConfig
from realsys.control.directory import check_name
from realsys.control.registry import WORKER_TYPES
from realsys.errors import suggestion

FORMAT_VERSION = 1  # of the run folder
EXTERNAL_START_SECONDS = 1800.0  # SGLang and vLLM compile at their start
SINGLE_WORKERS = ("gserver_manager", "master_worker")


_NAMES_IN_OTHER_TRAINERS = {  # what TRL, verl, AReaL and peft call these
    "data.train": "train_files train_dataset dataset_name",
    "data.eval": "val_files eval_dataset valid_dataset",
    "data.max_prompt_tokens": "max_prompt_length",
    "run_dir": "output_dir",
    "report_to": "logger",
    "reward": "reward_funcs reward_weights custom_reward_function",
    "sampling.max_new_tokens": "max_completion_length max_response_length max_tokens",
    "rollout.group_size": "num_generations n n_samples",
    "rollout.max_staleness": "max_head_offpolicyness",
    "trainer.batch_size": "train_batch_size",
    "trainer.steps": "max_steps total_training_steps total_train_steps",
    "trainer.epochs": "num_train_epochs total_epochs total_train_epochs",
    "trainer.lr": "learning_rate",
    "trainer.lr_schedule": "lr_scheduler_type",
    "trainer.kl_coef": "beta kl_loss_coef kl_ctl",
    "trainer.clip": "epsilon clip_ratio eps_clip",
    "trainer.lora.rank": "r lora_rank",
}


class RunConfig(Section):
    OTHER_TRAINERS_KEYS: ClassVar = {
        theirs: ours for ours, names in _NAMES_IN_OTHER_TRAINERS.items() for theirs in names.split()
    }

    format_version: Literal[1] = 1
    """The run folder's format. realsys sets it."""
    model: str
    """A [causal language model](models.md): a hub name or a folder."""
    run_dir: str = "runs/run"
    """The [run folder](run-folder.md). Default: `runs/<config file name>`; for a dict, `runs/run`"""
    branch_from: str | None = None
    """Another run's `checkpoints/step_N` or `final` to [continue from](experiments.md#branching)."""
    replay_of: str | None = None
    """The run whose saved rollouts to train on. `realsys replay` sets it."""
    seed: Whole = 0
    """Seeds data shuffling and sampling."""
    dtype: Literal["auto", "float32", "bfloat16"] = "auto"
    """The compute dtype. `auto` picks `bfloat16` if every device supports it, otherwise `float32`."""
    data: DataConfig
    """The [datasets](data.md), and how a row becomes a prompt."""
    reward: list[RewardConfig] = []
    """One [reward](rewards.md), or a list of them."""
    workflow: WorkflowConfig | None = None
    """The [workflow](workflows.md) that produces each episode. Without one, an episode is a single turn."""
    workflows: dict[str, WorkflowConfig] = {}
    """Named workflows that rows can select, each with the keys of `workflow`."""
    models: dict[str, NamedModelConfig] = {}
    """[Frozen models](named-models.md): teachers, judges and reward models."""
    sampling: Sampling = Sampling()
    """How answers are sampled. Only the end tokens come from the model's generation config."""
    rollout: RolloutConfig = RolloutConfig()
    """How episodes are generated and filtered."""
    trainer: TrainerConfig = TrainerConfig()
    """The [algorithm](algorithms.md), batch and optimiser. The defaults shown are GRPO's."""
    eval: EvalConfig = EvalConfig()
    """[Evaluation](evaluation.md), during training and in `realsys eval`."""
    report_to: list[Literal["tensorboard", "wandb"]] = []
    """[Trackers](watching.md) that also receive the metrics."""
    checkpoint: CheckpointConfig = CheckpointConfig()
    """Checkpoints for [resuming](recovery.md)."""
    profile: ProfileConfig = ProfileConfig()
    """[Traces from torch's profiler](experiments.md#profiling)."""
    watchdog: WatchdogConfig = WatchdogConfig()
    """Detection of frozen workers and [stalled runs](recovery.md#stalls)."""
    workers: dict[str, WorkersConfig] = Field({}, validate_default=True)
    """The run's processes: [built-in](how-it-works.md#the-workers) or [your own](workers.md). A number is short for
    `{count: ...}`."""
    server: ServerConfig = ServerConfig()
    """The generation servers."""
    colocate: bool | None = None
    """The trainer and servers [take turns on the same GPUs](clusters.md#devices). Default: if GPUs are too few"""
    launcher: Literal["local", "ray", "slurm"] = "local"
    """Where workers start; see [clusters](clusters.md)."""
    ray: RayConfig = RayConfig()
    """The cluster for `launcher: ray`."""
    name_store: str | None = None
    """The URL of the [store](workers.md#the-name-store) in which processes find each other. Default:
    `REALSYS_NAME_STORE`, else private"""
    network: NetworkConfig = NetworkConfig()
    """How hosts [reach each other](security.md#the-network)."""

    _origin: Origin = PrivateAttr(default_factory=Origin)

    _one_reward = field_validator("reward", mode="before")(as_rewards)

    @field_validator("report_to", mode="before")
    @classmethod
    def _names(cls, value: Any) -> Any:
        """As in transformers, `none` turns them off."""
        return [] if value in (None, "none") else value.replace(",", " ").split() if isinstance(value, str) else value

    @field_validator("sampling")
    @classmethod
    def _samples_differ(cls, sampling: Sampling) -> Sampling:
        return check_temperature(sampling)

    @field_validator("workers", "workflows", "models", mode="before")
    @classmethod
    def _empty_section(cls, value: Any) -> Any:
        return {} if value is None else value

    @field_validator("workers")
    @classmethod
    def _add_builtin_workers(cls, given: dict[str, WorkersConfig]) -> dict[str, WorkersConfig]:
        for name, group in given.items():
            if name not in WORKER_TYPES and group.worker is None:
                raise ValueError(f"{name!r} is not built in and has no class{suggestion(name, WORKER_TYPES)}")
            if name in SINGLE_WORKERS and group.count != 1:
                raise ValueError(f"a run has one {name}, not {group.count}")
        return {**{name: WorkersConfig.model_validate(1) for name in WORKER_TYPES}, **given}

    @model_validator(mode="after")
    def _check_sources(self) -> Self:
        for source in self.sources:
            run, where = source.run, f"data.{source.key}: " if source.is_named else ""
            needs_reward = self.trainer.needs_reward or source.kind == "eval"
            if needs_reward and not (run.reward or run.own_workflows or self.replay_of):
                purpose = "" if self.trainer.needs_reward else ", to score the evaluation"
                raise ValueError(f"{where}reward must be given{purpose}")
            try:
                run._check_sampling_on_backend()
            except ValueError as error:
                raise ValueError(f"{where}{error}") from None
        return self

    def _check_sampling_on_backend(self) -> None:
        backend = self.server.backend
        if backend != "builtin" and (names := output_only_settings(self.sampling)):
            raise ValueError(f"sampling.{names[0]} needs the built-in server: {backend} would lose it at an update")
        if backend == "sglang":
            check_for_training_on_sglang(self.sampling)
        if backend == "vllm":
            check_for_vllm(self.sampling)
            check_for_vllm(self.eval_sampling)

    @model_validator(mode="after")
    def _check_model_names(self) -> Self:
        for name in self.models:
            check_name("a name in `models`", name)
            if name in self.workers:
                raise ValueError(f"models.{name}: the run has workers of that name; choose another")
        return self

    @model_validator(mode="after")
    def _check_supervised(self) -> Self:
        for key, value in {"group_size": 1, "max_staleness": 0}.items() if self.trainer.is_supervised else ():
            if key in self.rollout.model_fields_set and getattr(self.rollout, key) != value:
                raise ValueError(f"rollout.{key} does not apply to sft, which samples nothing; leave it out")
            self.rollout = self.rollout.model_copy(update={key: value})
        return self

    @model_validator(mode="after")
    def _check_rejection(self) -> Self:
        if self.rejects_equal and not self.trainer.needs_reward:
            raise ValueError(f"rollout.reject_equal does not apply to {self.trainer.algorithm}, which needs no reward")
        if self.rejects_equal and self.rollout.group_size == 1:
            raise ValueError("groups with equal rewards are rejected, and with a group_size of 1 that is all of them")
        return self

    @model_validator(mode="after")
    def _fits_the_backend(self) -> Self:
        backend, servers = self.server.backend, self.workers["generation_server"]
        if backend != "builtin" and self.trainer.routing_replay:
            raise ValueError(f"trainer.routing_replay needs the built-in server: {backend}'s routing is not read")
        if urls := self.server.urls:
            if servers.count not in (1, len(urls)):
                raise ValueError(f"there are {servers.count} of generation_server for {len(urls)} server.urls")
            servers.count = len(urls)
        return self

    @model_validator(mode="after")
    def _gpus_fit(self) -> Self:
        for name, least in (("model_worker", 1), ("generation_server", self.server.tensor_parallel)):
            if (gpus := self.workers[name].gpus) and math.ceil(gpus) != least:
                raise ValueError(f"workers.{name}.gpus is for each worker, which uses {least}, not {gpus:g}")
        return self

    @property
    def train_sources(self) -> dict[str, DataSource]:
        """By name. Data that is given as one path is the source `train`."""
        return sources_of(self, "train", self.data.train)

    @property
    def eval_sources(self) -> dict[str, DataSource]:
        """By name. Data that is given as one path is the source `eval`."""
        return sources_of(self, "eval", self.data.eval or {})

    @property
    def sources(self) -> list[DataSource]:
        return [*self.train_sources.values(), *self.eval_sources.values()]

    @property
    def all_workflows(self) -> list[WorkflowConfig]:
        """Those that any source may use."""
        return [*filter(None, (source.run.workflow for source in self.sources)), *self.workflows.values()]

    @property
    def servers(self) -> int:
        """How many generation servers the run starts with: none, if it neither samples nor evaluates."""
        is_idle = self.replay_of or (self.trainer.is_supervised and not self.data.eval)
        return 0 if is_idle else self.workers["generation_server"].count

    @property
    def started_workers(self) -> dict[str, WorkersConfig]:
        """`workers`, without the types that this run has no use for; and a group for each of `served_models`."""
        is_used = {"generation_server": self.servers, "rollout_worker": not self.replay_of}
        groups = {name: group for name, group in self.workers.items() if is_used.get(name, True)}
        return groups | {name: each.workers for name, each in self.served_models.items()}

    @property
    def served_models(self) -> dict[str, NamedModelConfig]:
        """The named models for which the run starts servers. A run that makes no episode would call none."""
        return {name: each for name, each in self.models.items() if each.path and self.servers}

    @property
    def has_external_workers(self) -> bool:
        return any(each.external for each in self.started_workers.values())

    @property
    def own_workflows(self) -> bool:
        """Whether the user's workflows make the episodes, so that rows may lack a prompt and the run a reward."""
        return self.workflow is not None or bool(self.workflows)

    @property
    def has_only_plain_workflows(self) -> bool:
        """Whether episodes are single turns or tool loops: no agent, environment or user's workflow class runs."""
        workflows = filter(None, (self.workflow, *self.workflows.values()))
        return all(x.path in ("single_turn", "multi_turn") and not x.args.get("environment") for x in workflows)

    @property
    def rejects_equal(self) -> bool:
        return self.trainer.algorithm == "dapo" if self.rollout.reject_equal is None else self.rollout.reject_equal

    @property
    def replays_routing(self) -> bool:
        """Whether the servers are asked for their routing. For a model without experts, they give none."""
        return self.server.backend == "builtin" and self.trainer.routing_replay is not False

    @property
    def eval_sampling(self) -> Sampling:
        own = self.eval.model_dump(include=set(Sampling.model_fields), exclude_none=True)
        sampling = self.sampling.model_copy(update=own)
        least = min(sampling.min_new_tokens, sampling.max_new_tokens)
        return sampling.model_copy(update={"top_k": sampling.top_k or None, "min_new_tokens": least})

    @property
    def may_broadcast(self) -> bool:
        """Whether versions may go through SGLang's or vLLM's own weight transfer, unless servers are colocated."""
        server = self.server
        by_default = server.updates == "auto" and not server.urls and self.network.local_transports
        wanted = by_default or server.updates == "broadcast"
        return bool(self.servers) and server.backend != "builtin" and not self.trainer.lora and wanted

    def evaluates(self, step: int) -> bool:
        """Whether that step's weights are evaluated. So are the last ones, if the epochs end the run."""
        is_due = step in (0, self.trainer.steps) or (self.eval.every is not None and step % self.eval.every == 0)
        return bool(self.data.eval) and is_due

    def first_device(self, server: int) -> int:
        """A server's first device index. If a process sees all GPUs, the trainer's ranks have the lowest indices."""
        return self.workers["model_worker"].count + server * self.server.tensor_parallel

    def prompt_limit(self, context: int) -> int:
        return min(context - 1, self.data.max_prompt_tokens or context)

    def with_plan(self, plan: Plan) -> Self:
        """With the plan's dtype and trainer settings in place of `auto` and null."""
        trainer = self.trainer.model_copy(update=plan.trainer.model_dump() if plan.trainer else {})
        return self.model_copy(update={"dtype": plan.dtype, "trainer": trainer})

    def plain(self) -> dict[str, Any]:
        return self.model_dump(mode="json", by_alias=True)
