"""What the controller gives to the built-in workers."""

from typing import Self

from pydantic import JsonValue, model_validator

from realsys.config.base import Section
from realsys.config.plan import Plan
from realsys.config.redaction import mask_from_now_on
from realsys.config.run import RunConfig


class Job(Section):
    """The five workers' config: the run's config, and what the controller has derived from it."""

    run: RunConfig
    model_folder: str
    weights_folder: str
    digests: dict[str, str]  # of the inputs, at the run's start
    context: int = 0  # the model's, for a run that has no server to ask
    function_rows: dict[str, str] = {}  # the file of each function's rows, by `DataSource.key`
    named_folders: dict[str, str] = {}  # the folder of each of the run's `served_models`
    colocated_servers: int = 0  # how many servers, from index 0, sleep during a training step
    plan: Plan | None = None
    options: dict[str, JsonValue] = {}  # `workers.<type>.config`, for a class that replaces a built-in one

    @property
    def may_broadcast(self) -> bool:
        """NCCL refuses two ranks on one GPU."""
        return self.run.may_broadcast and not self.colocated_servers

    @property
    def keeps_device_copy(self) -> bool:
        """Whether each trainer rank that has a GPU keeps its shard of the last version there."""
        return self.run.server.takes_device_copies or self.may_broadcast

    @model_validator(mode="after")
    def _worker_masks_secrets(self) -> Self:
        mask_from_now_on(self.run.plain())
        return self
