"""The settings of the algorithm and the optimiser."""

import math
from typing import Annotated, Any, Literal, Self

from pydantic import Discriminator, Field, Tag, ValidationInfo, field_validator, model_validator

from realsys.config.base import Count, FunctionConfig, NonNegative, Positive, Section, Whole
from realsys.errors import ConfigError, suggestion
from realsys.loading import split_spec

DEFAULT_MICRO_BATCH_TOKENS = 1280  # suits a CPU
MOST_NESTED_TRUNKS = 3  # enough for a system prompt, a question and shared turns
ADVANTAGES = ("grpo", "dr_grpo", "rloo", "gae", "none")
# Where each algorithm's defaults differ from GRPO's.
ALGORITHMS: dict[str, dict[str, Any]] = {
    "dr_grpo": {"advantage": "dr_grpo", "average": "constant"},
    "rloo": {"advantage": "rloo"},
    "dapo": {"clip_high": 0.28},
    "gspo": {"ratio": "sample", "average": "episodes", "clip": 3e-4},
    "ppo": {"advantage": "gae", "normalize_advantages": True},
    "cispo": {"clip": 1.0, "clip_high": 4.0},
    "distill": {"advantage": "none"},
    "sft": {"advantage": "none", "lr": 2e-5},
}
_BUILT_IN_LOSS_KEYS = ("clip", "clip_high", "dual_clip", "ratio", "importance")

Share = Annotated[NonNegative, Field(le=1)]
Beta = Annotated[NonNegative, Field(lt=1)]
NameOrFunction = Annotated[
    Annotated[str, Tag("<name>")] | Annotated[FunctionConfig, Tag("<function>")],
    Discriminator(lambda value: "<function>" if isinstance(value, dict | FunctionConfig) else "<name>"),
]


class CriticConfig(Section):
    lr: NonNegative = 1e-5
    """The critic's learning rate."""
    clip: Positive = 0.2
    """The value loss's clip range."""
    gamma: Share = 1.0
    """GAE's discount."""
    lam: Share = 0.95
    """GAE's lambda."""


class DistillConfig(Section):
    teacher: str = "teacher"
    """The teacher's name in `models`. It must share the student's tokenizer."""
    coef: Positive = 1.0
    """The weight of the teacher's term in the advantage."""


class ImportanceConfig(Section):
    level: Literal["token", "sequence", "geometric"] = "token"
    """`token` weights each token. `sequence` uses the product over the sample, and `geometric` the geometric mean."""
    mode: Literal["mask", "truncate"] = "mask"
    """`mask` zeroes out-of-bounds weights, and `truncate` clamps them. Their tokens still count in the average."""
    low: Share = 0.0
    """The lower bound."""
    high: Positive = 5.0
    """The upper bound. `importance_cap`, under `trainer`, is an alias."""

    @model_validator(mode="after")
    def _ordered(self) -> Self:
        if self.low > self.high:
            raise ValueError("low is over high")
        return self


class LoraConfig(Section):
    rank: Annotated[Count, Field(le=4096)] = 16
    """The adapter's rank."""
    alpha: Positive = 32.0
    """The adapter's output is scaled by `alpha / rank`."""
    target_modules: Annotated[list[str], Field(min_length=1)] = ["all-linear"]
    """The layers to adapt, such as `[q_proj, v_proj]`. Embeddings and the output head can't be adapted."""
    merge: Literal["final", "always", "never"] = "final"
    """When a merged model is also saved: in the `final` folder, `always` (every checkpoint) or `never`."""

    @field_validator("target_modules", mode="before")
    @classmethod
    def _one_name(cls, value: Any) -> Any:
        return [value] if isinstance(value, str) else value


class TrainerConfig(Section):
    algorithm: Literal["grpo", "dr_grpo", "rloo", "dapo", "gspo", "ppo", "cispo", "sft", "distill"] = "grpo"
    """Sets the defaults of other `trainer` keys."""
    steps: Count | None = None
    """Stop after this many steps."""
    epochs: Count | None = None
    """Stop after this many epochs, unless `steps` is reached first. Default: 1 without `steps`"""
    batch_size: Annotated[Count, Field(le=1 << 20)] = 4
    """Prompts per step."""
    minibatches: Count = 1
    """Optimiser updates per step. Each gets whole groups."""
    micro_batch_tokens: Count | None = None
    """Tokens per forward pass. It limits memory and does not change the gradient. Default: planned"""
    trunk_tokens: Whole | None = None
    """The longest shared prefix that is computed once across micro-batches. 0 turns this off. Default: planned"""
    activation_checkpointing: bool | None = None
    """Recompute activations in the backward pass to save memory. Default: planned"""

    lr: NonNegative = 1e-6
    """The learning rate."""
    lr_schedule: Literal["constant", "linear", "cosine"] = "constant"
    """The decay after warm-up."""
    warmup_steps: Whole = 0
    """Steps of linear warm-up."""
    min_lr_ratio: Share = 0.0
    """The final learning rate, as a fraction of `lr`."""
    adam_betas: tuple[Beta, Beta] = (0.9, 0.999)
    """AdamW's betas."""
    adam_eps: Positive = 1e-8
    """AdamW's epsilon."""
    weight_decay: NonNegative = 0.0
    """AdamW's weight decay."""
    max_grad_norm: Positive = 1.0
    """The gradient clipping norm."""

    advantage: NameOrFunction = "grpo"
    """`grpo`, `dr_grpo`, `rloo`, `gae`, `none` (for `sft` and `distill`), or your own function, given like `loss`."""
    normalize_advantages: bool = False
    """Normalise the batch's advantages to mean 0 and standard deviation 1, over episodes (or tokens, if they differ per
    token)."""
    overlong_tokens: Whole | None = None
    """A penalty rising from 0 to 1 over the last N allowed tokens. Filters and the `reward` metric exclude it. Default:
    with `dapo`, a fifth of `sampling.max_new_tokens`"""
    critic: CriticConfig | None = None
    """PPO's critic, used when the advantage is `gae`."""

    distill: DistillConfig | None = None
    """[On-policy distillation](algorithms.md#distillation), alone or added to another algorithm."""

    assistant_only: bool = False
    """With `sft`, train only on the assistant's turns."""

    loss: NameOrFunction | None = None
    """[Your own loss](algorithms.md#your-own-advantage-or-loss): `file.py:name` or `{path, args}`."""
    clip: Positive = 0.2
    """The policy ratio is clipped below at `1 - clip`."""
    clip_high: Positive | None = None
    """The policy ratio is clipped above at `1 + clip_high`. Default: `clip`"""
    dual_clip: Annotated[Positive, Field(gt=1)] | None = None
    """Cap a token's loss at this multiple of its absolute advantage."""
    ratio: Literal["token", "sample"] = "token"
    """With `sample`, a sample's tokens share the geometric mean of their policy ratios, as in GSPO."""
    average: Literal["tokens", "episodes", "constant"] = "tokens"
    """`tokens` averages the loss over the minibatch, `episodes` within each episode first, and `constant` divides by
    `max_new_tokens` per episode."""
    mask_truncated: bool = False
    """Leave cut-off episodes out of the loss. Their rewards still count in their group."""
    decoupled: bool = True
    """Clip against the weights before the step, and apply an importance weight. `false` clips against the sampler, as
    in plain PPO."""
    importance: ImportanceConfig = ImportanceConfig()
    """The importance weight, which corrects [the loss](algorithms.md#the-loss) for stale samples."""
    kl_coef: NonNegative = 0.0
    """The weight of the KL penalty to the original model. It costs a forward pass and, without LoRA, a model copy."""
    kl_estimator: Literal["k1", "k2", "k3"] | None = None
    """For the log-ratio `d` to the reference, `k1` is `d` (with `k2`'s gradient), `k2` is `d²/2`, and `k3` is
    `exp(-d)-1+d`. Default: `k1` with `gae`, else `k3`"""
    entropy_coef: NonNegative = 0.0
    """The weight of the entropy bonus."""

    routing_replay: bool | None = None
    """Train each token through the experts that sampled it. Default: on with the built-in server"""
    lora: LoraConfig | None = None
    """Train a [LoRA adapter](algorithms.md#lora) instead of the whole model. `lora: true` uses the defaults."""
    freeze_vision: bool = True
    """Freeze the vision tower and projector."""

    @model_validator(mode="before")
    @classmethod
    def _algorithms_defaults(cls, given: Any) -> Any:
        return ALGORITHMS.get(str(given.get("algorithm")), {}) | given if isinstance(given, dict) else given

    @model_validator(mode="before")
    @classmethod
    def _cap_is_the_upper_bound(cls, given: Any) -> Any:
        """A saved config has every key, so of the two names the one whose value is not the default counts."""
        if not isinstance(given, dict) or "importance_cap" not in given:
            return given
        given, default = dict(given), ImportanceConfig().high
        cap, importance = given.pop("importance_cap"), given.get("importance") or {}
        if cap == default or not isinstance(importance, dict):
            return given
        if importance.get("high", default) not in (default, cap):
            raise ValueError("importance_cap is another name for importance.high, and they differ; give only that")
        return given | {"importance": importance | {"high": cap}}

    @field_validator("lora", mode="before")
    @classmethod
    def _switch(cls, value: Any) -> Any:
        return ({} if value else None) if isinstance(value, bool) else value

    @field_validator("advantage", "loss")
    @classmethod
    def _name_or_path(cls, value: Any, info: ValidationInfo) -> Any:
        if info.field_name == "advantage" and isinstance(value, str) and ":" not in value:
            if value not in ADVANTAGES:
                raise ValueError(f"{value!r} is neither built in nor file.py:name{suggestion(value, ADVANTAGES)}")
        elif value is not None:
            split_spec(value if isinstance(value, str) else value.path)
        return value

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.steps is None and self.epochs is None:
            self.epochs = 1
        if self.minibatches > self.batch_size:
            raise ValueError(f"{self.minibatches} minibatches can't be made of a batch of {self.batch_size} prompts")
        if self.advantage == "gae":
            self.critic = self.critic or CriticConfig()
        else:
            self._refuse(["critic"], f"the advantage {self.advantage}; set algorithm to ppo")
        if self.loss:
            self._refuse(list(_BUILT_IN_LOSS_KEYS), "a loss of your own, which does its own clipping")
        self._check_algorithm()
        if not self.decoupled and self.importance != ImportanceConfig(high=self.importance.high):
            raise ValueError("importance does not apply to `decoupled: false`, under which the weight is always 1")
        if not self.kl_coef:
            self._refuse(["kl_estimator"], "a run whose kl_coef is 0")
        if self.lr_schedule == "constant":
            self._refuse(["min_lr_ratio"], "a constant rate; set lr_schedule")
        return self

    def _check_algorithm(self) -> None:
        name = self.algorithm
        if self.needs_reward and self.advantage == "none":
            raise ValueError(f"{name} learns from rewards, so its advantage can't be none")
        if not self.needs_reward and "advantage" not in self.own_functions:
            hint = "; to add a teacher to RL, give distill with another algorithm" if name == "distill" else ""
            self._refuse(["advantage", "normalize_advantages"], f"{name}, which learns from no reward{hint}")
            if self.overlong_tokens:
                raise ValueError(f"overlong_tokens does not apply to {name}, which learns from no reward")
        if name == "distill" and not self.distill:
            self.distill = DistillConfig()
        if name == "cispo":
            self._refuse(["dual_clip"], "cispo, which clips only its ratio")
        if self.is_supervised:
            of_sampled_tokens = [*_BUILT_IN_LOSS_KEYS, "decoupled", "distill", "mask_truncated", "overlong_tokens"]
            self._refuse(of_sampled_tokens, "sft, which samples nothing")
        else:
            self._refuse(["assistant_only"], f"{name}, which trains only the tokens that the model sampled")

    def _refuse(self, names: list[str], reason: str) -> None:
        """Refuse keys whose value is not the default.

        Whether a key was given can't tell: a saved config has every key.
        """
        for name in names:
            default = ALGORITHMS.get(self.algorithm, {}).get(name, TrainerConfig.model_fields[name].default)
            if getattr(self, name) != default:
                raise ValueError(f"{name} does not apply to {reason}")

    def overlong_buffer(self, max_new_tokens: int) -> int:
        """Over how many of the budget's last tokens the penalty grows. With 0 there is none."""
        if self.overlong_tokens is None:
            return max_new_tokens // 5 if self.penalises_length else 0
        if self.overlong_tokens > max_new_tokens:
            raise ConfigError(f"trainer.overlong_tokens is over sampling.max_new_tokens, which is {max_new_tokens}")
        return self.overlong_tokens

    @property
    def penalises_length(self) -> bool:
        return self.algorithm == "dapo" if self.overlong_tokens is None else self.overlong_tokens > 0

    def last_step(self, prompts: int, closed: int = 0) -> int:
        """The run's last step, with `prompts` per epoch, if no more than `closed` prompts are rejected or given up."""
        if self.epochs is None:
            return self.steps or 1
        return min(self.steps or 1 << 62, math.ceil((self.epochs * prompts - closed) / self.batch_size))

    @property
    def needs_reward(self) -> bool:
        return self.algorithm not in ("sft", "distill")

    @property
    def is_supervised(self) -> bool:
        """Whether the trained tokens come from the rows, so that no version of the model has sampled them."""
        return self.algorithm == "sft"

    @property
    def own_functions(self) -> dict[str, FunctionConfig]:
        """The user's `advantage` and `loss`, where there are any."""
        given = {"advantage": None if self.advantage in ADVANTAGES else self.advantage, "loss": self.loss}
        return {key: FunctionConfig.model_validate(value) for key, value in given.items() if value}

    @property
    def goal(self) -> dict[str, int | None]:
        return {"steps": self.steps, "epochs": self.epochs}

    @property
    def needs_every_sample(self) -> bool:
        """Whether samples with zero advantage still need a forward pass, because the loss has another term."""
        return bool(self.critic or self.kl_coef or self.entropy_coef or self.loss or self.distill or self.is_supervised)

    @property
    def trained_part(self) -> dict[str, Any]:
        """The settings that decide which weights a checkpoint holds, so that a resumed run must keep them."""
        lora = self.lora and self.lora.model_dump(exclude={"merge"})
        return {"lora": lora, "freeze_vision": self.freeze_vision}
