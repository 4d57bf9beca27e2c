"""The settings of the algorithm and the optimiser. docs/algorithms.md describes each."""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, field_validator, model_validator

from realsys.errors import ConfigError, suggestion
from realsys.loading import split_spec
from realsys.runs.config.base import Count, NonNegative, Positive, Section, Whole

ADVANTAGES = ("grpo", "dr_grpo", "rloo", "gae")
# Where each algorithm's defaults differ from GRPO's.
ALGORITHMS: dict[str, dict[str, Any]] = {
    "dr_grpo": {"advantage": "dr_grpo", "average": "constant"},
    "rloo": {"advantage": "rloo"},
    "dapo": {"clip_high": 0.28},
    "gspo": {"ratio": "sample", "average": "episodes", "clip": 3e-4},
    "ppo": {"advantage": "gae", "normalize_advantages": True},
}
_OF_THE_BUILT_IN_LOSS = ("clip", "clip_high", "dual_clip", "ratio", "importance_cap")

Share = Annotated[NonNegative, Field(le=1)]
Beta = Annotated[NonNegative, Field(lt=1)]


class Critic(Section):
    lr: NonNegative = 1e-5
    clip: Positive = 0.2
    gamma: Share = 1.0
    lam: Share = 0.95


class Lora(Section):
    rank: Annotated[Count, Field(le=4096)] = 16
    alpha: Positive = 32.0
    target_modules: Annotated[list[str], Field(min_length=1)] = ["all-linear"]
    merge: Literal["final", "always", "never"] = "final"

    @field_validator("target_modules", mode="before")
    @classmethod
    def _one_name(cls, value: Any) -> Any:
        return [value] if isinstance(value, str) else value


class Trainer(Section):
    algorithm: Literal["grpo", "dr_grpo", "rloo", "dapo", "gspo", "ppo"] = "grpo"
    steps: Count | None = None
    epochs: Count | None = None
    batch_size: Annotated[Count, Field(le=1 << 20)] = 4
    minibatches: Count = 1
    micro_batch_tokens: Count = 1280
    activation_checkpointing: bool = False

    lr: NonNegative = 1e-6
    lr_schedule: Literal["constant", "linear", "cosine"] = "constant"
    warmup_steps: Whole = 0
    min_lr_ratio: Share = 0.0
    adam_betas: tuple[Beta, Beta] = (0.9, 0.999)
    adam_eps: Positive = 1e-8
    weight_decay: NonNegative = 0.0
    max_grad_norm: Positive = 1.0

    advantage: str = "grpo"
    normalize_advantages: bool = False
    overlong_tokens: Whole | None = None
    critic: Critic | None = None

    loss: str | None = None
    clip: Positive = 0.2
    clip_high: Positive | None = None
    dual_clip: Annotated[Positive, Field(gt=1)] | None = None
    ratio: Literal["token", "sample"] = "token"
    average: Literal["tokens", "episodes", "constant"] = "tokens"
    decoupled: bool = True
    importance_cap: Positive = 5.0
    kl_coef: NonNegative = 0.0
    kl_estimator: Literal["k1", "k2", "k3"] | None = None
    entropy_coef: NonNegative = 0.0

    lora: Lora | None = None
    freeze_vision: bool = True

    @model_validator(mode="before")
    @classmethod
    def _algorithms_defaults(cls, given: Any) -> Any:
        return ALGORITHMS.get(str(given.get("algorithm")), {}) | given if isinstance(given, dict) else given

    @field_validator("lora", mode="before")
    @classmethod
    def _switch(cls, value: Any) -> Any:
        return ({} if value else None) if isinstance(value, bool) else value

    @field_validator("advantage")
    @classmethod
    def _name_or_path(cls, value: str) -> str:
        if ":" not in value and value not in ADVANTAGES:
            raise ValueError(f"{value!r} is neither built in nor file.py:name{suggestion(value, ADVANTAGES)}")
        return value

    @field_validator("loss")
    @classmethod
    def _path(cls, value: str | None) -> str | None:
        if value is not None:
            split_spec(value)
        return value

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.steps is None and self.epochs is None:
            self.epochs = 1
        if self.minibatches > self.batch_size:
            raise ValueError(f"{self.minibatches} minibatches can't be made of a batch of {self.batch_size} prompts")
        if self.advantage == "gae":
            self.critic = self.critic or Critic()
        else:
            self._refuse(["critic"], f"the advantage {self.advantage}; set algorithm to ppo")
        if self.loss:
            self._refuse(list(_OF_THE_BUILT_IN_LOSS), "a loss of your own, which does its own clipping")
        if not self.kl_coef:
            self._refuse(["kl_estimator"], "a run whose kl_coef is 0")
        if self.lr_schedule == "constant":
            self._refuse(["min_lr_ratio"], "a constant rate; set lr_schedule")
        return self

    def _refuse(self, names: list[str], reason: str) -> None:
        """Judged by value, not by whether the key was given: a resolved config has every key."""
        for name in names:
            if getattr(self, name) != ALGORITHMS.get(self.algorithm, {}).get(name, Trainer.model_fields[name].default):
                raise ValueError(f"{name} does not apply to {reason}")

    def overlong_stretch(self, max_new_tokens: int) -> int:
        """Over how many of the budget's last tokens the penalty grows. With 0 there is none."""
        if self.overlong_tokens is None:
            return max_new_tokens // 5 if self.algorithm == "dapo" else 0
        if self.overlong_tokens > max_new_tokens:
            raise ConfigError(f"trainer.overlong_tokens is over sampling.max_new_tokens, which is {max_new_tokens}")
        return self.overlong_tokens

    @property
    def goal(self) -> dict[str, int | None]:
        return {"steps": self.steps, "epochs": self.epochs}

    @property
    def passes_all(self) -> bool:
        """Whether the loss has a term that needs no advantage, so that samples without one need a pass too."""
        return bool(self.critic or self.kl_coef or self.entropy_coef or self.loss)

    @property
    def trained_part(self) -> dict[str, Any]:
        """The settings that decide which weights a checkpoint holds, so that a resumed run must keep them."""
        lora = self.lora and self.lora.model_dump(exclude={"merge"})
        return {"lora": lora, "freeze_vision": self.freeze_vision}
