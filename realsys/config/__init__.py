"""A run's settings.

The string under a field is its entry in docs/configuration.md, and docs/generate.py copies it there. A last sentence
that begins with `Default:` is shown in place of the default's value.
"""

from realsys.config.data import DataConfig, RewardConfig
from realsys.config.job import Job
from realsys.config.processes import ServerConfig
from realsys.config.rollout import (
    EvalConfig,
    RolloutConfig,
    Sampling,
    WorkflowConfig,
    check_for_vllm,
    output_only_settings,
)
from realsys.config.run import EXTERNAL_START_SECONDS, FORMAT_VERSION, SINGLE_WORKERS, RunConfig
from realsys.config.sources import DataSource
from realsys.config.training import TrainerConfig

__all__ = [
    "EXTERNAL_START_SECONDS",
    "FORMAT_VERSION",
    "SINGLE_WORKERS",
    "DataConfig",
    "DataSource",
    "EvalConfig",
    "Job",
    "RewardConfig",
    "RolloutConfig",
    "RunConfig",
    "Sampling",
    "ServerConfig",
    "TrainerConfig",
    "WorkflowConfig",
    "check_for_vllm",
    "output_only_settings",
]
