"""The settings of the algorithm and the optimiser."""

from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from realsys.runs.config.base import Count, NonNegative, Positive, Section


class Trainer(Section):
    algorithm: Literal["grpo"] = "grpo"
    steps: Count | None = None
    epochs: Count | None = None
    batch_size: Annotated[Count, Field(le=1 << 20)] = 4
    minibatches: Count = 1
    micro_batch_tokens: Count = 2048
    lr: NonNegative = 1e-6
    weight_decay: NonNegative = 0.0
    max_grad_norm: Positive = 1.0
    clip: Positive = 0.2
    decoupled: bool = True
    importance_cap: Positive = 5.0

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.steps is None and self.epochs is None:
            self.epochs = 1
        if self.minibatches > self.batch_size:
            raise ValueError(f"{self.minibatches} minibatches can't be made of a batch of {self.batch_size} prompts")
        return self

    @property
    def goal(self) -> dict[str, int | None]:
        return {"steps": self.steps, "epochs": self.epochs}
